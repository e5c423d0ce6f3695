"""What a pass means, in plain JAX. Every back end but one CPU device runs this."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The most elements that XLA has one block of GPU threads sum, and the fewest worth a partial sum.
_ONE_BLOCK, _SHORTEST_SUM = 8192, 128
# The most elements that are summed one by one.
FEW = 16


class Pass(NamedTuple):
    """How a pass treats its operands: `when`, the ids, the scalars, then each leaf's arrays.

    Attributes:
        scalars: how many there are. One that is a vector has a value for each position.
        positions: each leaf's place in those vectors.
        outputs: the outputs of the body that are kept.
        writes: the array that each of them replaces. If none, each output is summed.
        tables: the arrays of which the ids pick rows. A leaf's first array is never one.
        is_gated: whether `when` can be false, which leaves every array as it was.
        follows_sum: whether a sum has read the same leaves, which are therefore in memory.
    """

    scalars: int
    positions: tuple[int, ...]
    outputs: tuple[int, ...]
    writes: tuple[int, ...]
    tables: frozenset[int]
    is_gated: bool
    follows_sum: bool = False

    @property
    def first_array(self) -> int:
        """The place among the operands at which the leaves' arrays begin."""
        return 2 + self.scalars

    def split(self, operands: Sequence[Any]) -> tuple[Any, Any, Sequence[Any], list[Sequence[Any]]]:
        when, ids, *rest = operands
        arrays = rest[self.scalars :]
        each = len(arrays) // len(self.positions)
        leaves: list[Sequence[Any]] = [arrays[i : i + each] for i in range(0, len(arrays), each)]
        return when, ids, rest[: self.scalars], leaves


class Runs(NamedTuple):
    """The axes that `vmap` has added to a pass.

    Attributes:
        shape: their sizes. They come first in each leaf's arrays.
        mapped: the places of the other operands that have them too. The runs share the rest.
    """

    shape: tuple[int, ...] = ()
    mapped: frozenset[int] = frozenset()

    @property
    def skip_separately(self) -> bool:
        """Whether each run has its own `when`."""
        return 0 in self.mapped


def through_xla(spec: Pass, bodies: Sequence[Callable[..., Any]], *operands: Array) -> list[Array]:
    """The written arrays of each leaf in turn, or else the sums."""
    when, ids, scalars, leaves = spec.split(operands)

    def run() -> list[Array]:
        results: list[Array] = []
        for body, position, arrays in zip(bodies, spec.positions, leaves, strict=True):
            own = _own(scalars, np.uint32(position))
            picked = [take(x, ids) if i in spec.tables else x for i, x in enumerate(arrays)]
            outputs = body(*own, *picked, flat_index(arrays[0].shape, ids if spec.tables else None))
            kept = [outputs[i] for i in spec.outputs]
            for place, x in zip(spec.writes, kept, strict=False):
                results.append(_put(arrays[place], ids, x) if place in spec.tables else x)
            if not spec.writes:
                results += kept
        count = len(spec.outputs)
        return results if spec.writes else [_total(results[i::count]) for i in range(count)]

    def skip() -> list[Array]:
        if not spec.writes:
            return [jnp.zeros_like(x) for x in jax.eval_shape(run)]
        return [leaf[place] for leaf in leaves for place in spec.writes]

    if not spec.is_gated:
        return run()
    # Without the barrier, XLA turns a conditional of cheap operations into a select.
    return lax.cond(when, lambda: lax.optimization_barrier(run()), skip)


@jax.jit
def _own(scalars: Sequence[Array], position: Array) -> list[Array]:
    """One leaf's scalars.

    The barrier keeps its position, and so its salt, from being compiled in as a constant. Leaves of
    one shape then share their machine code.
    """
    index = lax.optimization_barrier(position)
    return [lax.dynamic_index_in_dim(x, index, keepdims=False) if x.ndim else x for x in scalars]


def _total(arrays: Sequence[Array]) -> Array:
    """The sum of all elements. A large array takes a GPU two kernels, so they share the second."""
    with jax.numpy_dtype_promotion("standard"):
        are_plain = all(map(is_plain, arrays))
        if are_plain and 0 < sum(x.size for x in arrays) <= FEW:
            # A reduction is a kernel of its own, and under `vmap` a slow one.
            return functools.reduce(jnp.add, (y for x in arrays for y in jnp.unstack(x.ravel())))
        if len(arrays) == 1 or not are_plain:
            return functools.reduce(jnp.add, (x.sum() for x in arrays))
        # Without the barrier, XLA would split this into a sum for each array again.
        return lax.optimization_barrier(jnp.concatenate(list(map(_partial_sums, arrays)))).sum()


@jax.jit
def _partial_sums(x: Array) -> Array:
    """Over as many of the last axes as one kernel can sum, unless that would leave too much."""
    first = next(i for i in range(x.ndim + 1) if math.prod(x.shape[i:]) <= _ONE_BLOCK)
    first = first if math.prod(x.shape[first:]) >= _SHORTEST_SUM else 0
    return x.sum(range(first, x.ndim)).ravel()


def is_plain(x: Array) -> bool:
    """Whether an array's type is just a fixed shape and a dtype, with no mesh to follow."""
    mesh = jax.typeof(x).sharding.mesh
    has_mesh = mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes
    return not has_mesh and all(isinstance(length, int) for length in x.shape)


@functools.partial(jax.jit, static_argnums=0)
def flat_index(shape: tuple[int, ...], ids: Array | None = None) -> Array:
    """Each element's place in its leaf, or in its table, as a uint32."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        if axis == 0 and ids is not None:
            along = lax.broadcast_in_dim(ids.astype(jnp.uint32), shape, (0,))
        else:
            along = lax.broadcasted_iota(jnp.uint32, shape, axis)
        index = index * jnp.asarray(length, jnp.uint32) + along
    return index


def rows_sharding(x: Array, axes: int = 1) -> Any:
    """On an explicit mesh, the sharding of rows picked from `x`; elsewhere None."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return sharding.update(spec=jax.P(*[None] * axes, *sharding.spec[1:]))


def take(table: Array, ids: Array, mode: str = "clip") -> Array:
    return table.at[ids].get(mode=mode, fill_value=0, out_sharding=rows_sharding(table, ids.ndim))


def _put(table: Array, ids: Array, rows: Array) -> Array:
    sharding = jax.typeof(table).sharding if rows_sharding(table) else None
    return table.at[ids].set(rows, mode="drop", unique_indices=True, out_sharding=sharding)
