"""Which rows a `gather` or a slice reads, and how its result's gradient maps back to those rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """Slices, or windows, read from a table. Inside a scan, the three arrays gain a first axis."""

    result: Array
    starts: Array  # along the last axis, the index in the table at which each window starts
    kept: Array  # False for a window whose gradient JAX drops
    table: int = dataclasses.field(metadata={"static": True})
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    strides: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    # The result's axes that run within a window, counted from the end.
    window_axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def is_lookup(eqn: JaxprEqn) -> bool:
    """Whether an equation reads some rows of its first operand, and not a part of every row."""
    if eqn.primitive is primitives.gather_p:
        if 0 not in eqn.params["dimension_numbers"].start_index_map:
            return False
    elif eqn.primitive not in (primitives.dynamic_slice_p, primitives.slice_p):
        return False
    table: Any = eqn.invars[0].aval
    return _window_sizes(eqn)[0] < table.shape[0]


def _window_sizes(eqn: JaxprEqn) -> tuple[int, ...]:
    result: Any = eqn.outvars[0].aval
    return tuple(eqn.params.get("slice_sizes", result.shape))


def describe(
    eqn: JaxprEqn, indices: Sequence[Array], result: Array, table: int, shape: tuple[int, ...]
) -> Lookup:
    """The lookup that an equation makes into table number `table`, of the given shape."""
    sizes, window_axes, drops = _window_sizes(eqn), range(result.ndim), False
    if eqn.primitive is primitives.gather_p:
        numbers = eqn.params["dimension_numbers"]
        corner, window_axes = _gather_corner(numbers, indices[0], len(shape)), numbers.offset_dims
        # By default an id past the end reads the last row, but gives it no gradient.
        drops = eqn.params["mode"] != lax.GatherScatterMode.CLIP
    else:
        corner = [jnp.asarray(start) for start in eqn.params.get("start_indices", indices)]
    starts, kept = [], jnp.ones(corner[0].shape, bool)
    for start, length, size in zip(corner, shape, sizes, strict=True):
        inside = jnp.clip(start, 0, min(length - size, jnp.iinfo(start.dtype).max))
        starts.append(inside.astype(jnp.int32))
        if drops:
            kept &= inside == start
    strides = tuple(eqn.params.get("strides") or [1] * len(shape))
    from_end = tuple(axis - result.ndim for axis in window_axes)
    return Lookup(result, jnp.stack(starts, axis=-1), kept, table, sizes, strides, from_end)


def _gather_corner(numbers: lax.GatherDimensionNumbers, indices: Array, ndim: int) -> list[Array]:
    """For each axis of the table, where each window starts."""
    indices = _replicated(indices)
    batch = indices.shape[:-1]
    corner = [jnp.zeros(batch, jnp.int32)] * ndim
    for column, axis in enumerate(numbers.start_index_map):
        corner[axis] = indices[..., column]
    batched = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, batch_axis in batched:
        corner[axis] = lax.broadcasted_iota(jnp.int32, batch, batch_axis)
    return corner


@jax.jit
def as_rows(lookup: Lookup, grad: Array, table: Array) -> tuple[Array, Array]:
    """The ids that a lookup read and a row of gradient for each, from its result's gradient."""
    count, (height, *widths), row = lookup.kept.size, lookup.sizes, table.shape[1:]
    starts = _replicated(lookup.starts).reshape(count, table.ndim)
    kept = _replicated(lookup.kept).reshape(count)
    last_axes = range(-len(lookup.window_axes), 0)
    grad = jnp.moveaxis(_replicated(grad), lookup.window_axes, tuple(last_axes))
    grad = grad.reshape(count, *lookup.sizes).astype(table.dtype)
    if tuple(widths) != row:  # a window covers part of a row, so fill the rest with zeros
        gaps = [(0, 0, stride - 1) for stride in (1, 1, *lookup.strides[1:])]
        grad = lax.pad(grad, jnp.zeros((), grad.dtype), gaps)
        blank = jnp.zeros((count, height, *row), grad.dtype)
        grad = jax.vmap(lax.dynamic_update_slice)(blank, grad, starts.at[:, 0].set(0))
    ids = starts[:, :1] + lookup.strides[0] * jnp.arange(height, dtype=jnp.int32)[None]
    ids = jnp.where(kept[:, None], ids, -1)
    grad = jnp.where(jnp.expand_dims(kept, range(1, grad.ndim)), grad, 0)
    return ids.reshape(count * height), grad.reshape(count * height, *row)


def _replicated(x: Array) -> Array:
    """On an explicit mesh, an axis must be unsharded before it is reshaped or concatenated."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(x).sharding.mesh if mesh.empty else mesh
    if not mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))
