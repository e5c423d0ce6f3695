"""Decides whether the native loop or XLA is faster for a pass.

A native call costs about 200 ns, and XLA cannot fuse across it. So the gradient must be stored, and
a small `scan` is no longer compiled as one function. To check the thresholds, run
`python -m experiments.benchmark --only small`.
"""

import math
from collections.abc import Sequence

from sgdx.kernel.portable import TINY, WHEN, BatchAxes, PassSpec
from sgdx.kernel.program import Body

# From this many elements, a leaf gets a call of its own, and avoiding a copy of it pays.
LARGE = 2**16
# From this many elements in a pass, the native loop's wider vectors make up for the call.
_ELEMENTS_FOR_A_CALL = 1000
# From this many, they also make up for storing a gradient that XLA would have fused.
_ELEMENTS_FOR_STORING = 2**18
# XLA runs a loop for each output of each leaf. One call is faster than this many of them.
_MOST_XLA_LOOPS = 24
# Under `vmap`, a leaf of this size fills the vectors without help from the batch axes.
_FILLS_VECTORS = 512


def native_pays(spec: PassSpec, bodies: Sequence[Body], batch: BatchAxes) -> bool:
    """Whether the native loop would run this pass faster than XLA."""
    sizes = [body.size for body in bodies]
    elements = math.prod(batch.shape) * sum(sizes)
    if not elements:
        return False
    if spec.tables or len(bodies) * spec.num_outputs >= _MOST_XLA_LOOPS:
        return True
    if batch.shape and sum(sizes) <= TINY and not merges_batch(spec, bodies, batch):
        return False
    # XLA vectorizes along a leaf and not along batch axes, so it is slow on batches of tiny leaves.
    is_tiny_batch = bool(batch.shape) and max(sizes) <= TINY
    used = {op.name for body in set(bodies) for op in body.program.ops if not op.is_uniform}
    # Stochastic rounding hashes each element's index.
    rounds, divides = "index" in used, bool(used & {"sqrt", "div"})
    if not spec.writes or rounds or (divides and (is_tiny_batch or spec.follows_sum)) or spec.norms:
        return elements >= _ELEMENTS_FOR_A_CALL
    if divides:
        return elements >= _ELEMENTS_FOR_STORING
    # Such cheap arithmetic is bound by memory. The only gain is to read a large leaf less often.
    return max(sizes) >= LARGE and (spec.num_outputs > 1 or spec.is_conditional)


def merges_batch(spec: PassSpec, bodies: Sequence[Body], batch: BatchAxes) -> bool:
    """Whether the native loop should treat a leaf with its batch axes as one long array."""
    is_short = all(body.size < _FILLS_VECTORS for body in bodies)
    can_merge = not spec.tables and not spec.norms and WHEN not in batch.batched
    return bool(batch.shape and spec.writes) and is_short and can_merge
