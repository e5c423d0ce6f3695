"""`apply_updates`, which rounds a 16-bit sum stochastically though it has no count of steps.

Its noise is seeded by the weights, so it is drawn afresh whenever one of them has moved.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.kernel.portable import flat_index, is_plain
from sgdx.state.rounding import rounded, spread_over_elements, step_key

# About how many weights seed the noise, or one of each row. All would cost another pass.
_SAMPLE = 4096


def apply_updates(params: PyTree, updates: PyTree) -> Any:
    """`optax.apply_updates`, but a sum that does not fit in 16 bits is rounded stochastically.

    So updates that are scaled by hand still move 16-bit weights by the right amount on average.
    Wider weights, and sums that are exact, are as in optax.

    Equal arguments give equal results. So an update that repeats exactly, and is so small that it
    moves no weight of the tree, never will. An optimizer's own rounding has no such limit.

    Args:
        params: the weights.
        updates: a tree like them.

    >>> w = jnp.ones(10_000, jnp.bfloat16)
    >>> print(f"{apply_updates(w, jnp.full_like(w, -1e-3)).astype(float).mean():.3f}")
    0.999
    """
    weights, treedef = _trees.flatten(params)
    if not _trees.has_16_bits(weights):
        return optax.apply_updates(params, updates)
    pairs = list(zip(weights, treedef.flatten_up_to(updates), strict=True))
    narrow = {
        i: (w, u)
        for i, (w, u) in enumerate(pairs)
        if _trees.is_16_bit(getattr(w, "dtype", None))
        and jax.tree_util.all_leaves([u])
        and not jnp.iscomplexobj(u)
    }
    sums = _rounded_sums(narrow) if narrow else {}
    return treedef.unflatten(
        [sums[i] if i in sums else optax.apply_updates(*pair) for i, pair in enumerate(pairs)]
    )


@jax.jit
def _rounded_sums(pairs: dict[int, tuple[Array, Array]]) -> dict[int, Array]:
    samples = {i: _sample(w, _SAMPLE // len(pairs)) for i, (w, _) in pairs.items()}
    shared = _checksum(jnp.concatenate(list(samples.values())))
    # Inside `shard_map`, a seed from a split leaf would make the copies of a replicated one differ.
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    sums = {}
    for i, (w, update) in pairs.items():
        step = update.astype(jnp.float32)
        exact = w.astype(jnp.float32) + step
        key = step_key([_checksum(samples[i]) if is_manual else shared, jnp.uint32(i)])
        index = flat_index(exact.shape)
        noise = spread_over_elements(index, key, lax.broadcast_to_rank(step, exact.ndim))
        sums[i] = rounded(exact, w.dtype, noise)
    return sums


def _sample(w: Array, size: int) -> Array:
    """The bits of a weight's first columns, so that every row counts. On a mesh, a checksum."""
    if is_plain(w) and w.size > max(size, 1):
        w = w[..., : max(1, size * w.shape[-1] // w.size)]
    bits = lax.bitcast_convert_type(w, jnp.uint16).astype(jnp.uint32)
    return bits.ravel() if is_plain(w) else _checksum(bits)[None]


def _checksum(bits: Array) -> Array:
    return (bits * (2 * flat_index(bits.shape) + 1)).sum(dtype=jnp.uint32)
