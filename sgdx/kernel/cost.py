"""Which passes the native loop makes faster. `python -m experiments.benchmark --only small` checks.

A call to it costs about 200 ns, and XLA can fuse nothing across one: neither the gradient, which
must then be stored, nor a whole small `scan`, which it otherwise compiles as one function.
"""

import math
from collections.abc import Sequence

from sgdx.kernel.plan import LARGE
from sgdx.kernel.portable import FEW, Pass, Runs
from sgdx.kernel.program import Body

# From this many elements, wider vectors make up for the call.
LEAST_ELEMENTS = 1000
# From this many, they also make up for storing a gradient that XLA would have fused.
_MANY_ELEMENTS = 2**18
# One call is also faster than this many of XLA's loops, of which it has one for each result.
_MOST_LOOPS = 24
# Under `vmap`, a leaf this long fills the vectors by itself.
_LONG = 512


def native_pays(spec: Pass, bodies: Sequence[Body], runs: Runs) -> bool:
    sizes = [math.prod(body.shape) for body in bodies]
    elements = math.prod(runs.shape) * sum(sizes)
    if not elements:
        return False
    if spec.tables or len(bodies) * len(spec.outputs) >= _MOST_LOOPS:
        return True
    # XLA vectorizes along a leaf and not across runs, so it is slow on many tiny leaves.
    is_tiny = bool(runs.shape) and max(sizes) <= FEW
    if runs.shape and sum(sizes) <= FEW and not joins_runs(spec, bodies, runs):
        return False
    used = {op.name for body in set(bodies) for op in body.program.ops if not op.is_uniform}
    rounds, divides = "index" in used, bool(used & {"sqrt", "div"})
    if not spec.writes or rounds or (divides and (is_tiny or spec.follows_sum)):
        return elements >= LEAST_ELEMENTS
    if divides:
        return elements >= _MANY_ELEMENTS
    # Memory is the limit, so only saving a pass over a large leaf gains anything.
    return max(sizes) >= LARGE and (len(spec.outputs) > 1 or spec.is_gated)


def joins_runs(spec: Pass, bodies: Sequence[Body], runs: Runs) -> bool:
    """Whether the loop takes each leaf of all the runs as one array."""
    is_short = all(math.prod(body.shape) < _LONG for body in bodies)
    runs_alike = not spec.tables and not runs.skip_separately
    return bool(runs.shape and spec.writes) and is_short and runs_alike
