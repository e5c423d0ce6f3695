"""A pass in plain JAX, which works on any back end. The native loop must give the same results."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sgdx._propagation import lying_like

T = TypeVar("T")
# From one leaf's `(*scalars, *arrays, index)` to its outputs, which are taken in flattened order.
FlatFunction: TypeAlias = Callable[..., Sequence[Array] | Mapping[str, Array]]

# A pass's operands are its condition, its row ids, its scalars, and then each leaf's arrays.
WHEN, IDS, FIRST_SCALAR = range(3)
# Up to this many elements are added one by one, without a reduction.
TINY = 16
# XLA sums at most this many elements in one block of GPU threads, and so in one kernel.
_ONE_BLOCK = 8192
# A partial sum of fewer elements than this is not worth storing.
_SHORTEST_SUM = 128


class PassSpec(NamedTuple):
    """What a pass does with its operands. A leaf's arrays are numbered from 0, its gradient."""

    num_scalars: int
    positions: tuple[int, ...]  # each leaf's index in those scalars that have a value per leaf
    num_outputs: int  # how many of the function's first outputs are used
    writes: tuple[int, ...]  # the array that each output replaces; empty if the outputs are summed
    tables: frozenset[int] = frozenset()  # the arrays that the ids index; never the gradient
    is_conditional: bool = False  # whether the condition can be false, so that nothing changes
    follows_sum: bool = False  # whether a sum has read the gradients, so that they are in memory
    # The written arrays that are scalars. Each gets the square root of the sum of its output.
    norms: frozenset[int] = frozenset()

    @property
    def first_array(self) -> int:
        """The index of the first operand that belongs to a leaf."""
        return FIRST_SCALAR + self.num_scalars

    def split(self, operands: Sequence[T]) -> tuple[T, T, Sequence[T], list[Sequence[T]]]:
        """The condition, the ids, the scalars, and the arrays of each leaf."""
        arrays = operands[self.first_array :]
        each = len(arrays) // len(self.positions)
        leaves = [arrays[i : i + each] for i in range(0, len(arrays), each)]
        return operands[WHEN], operands[IDS], operands[FIRST_SCALAR : self.first_array], leaves


class BatchAxes(NamedTuple):
    """The leading axes that `vmap` has added. Every array of every leaf has them all."""

    shape: tuple[int, ...] = ()
    batched: frozenset[int] = frozenset()  # the other operands that have them; the rest have none


def through_xla(spec: PassSpec, functions: Sequence[FlatFunction], *operands: Array) -> list[Array]:
    """Run a pass with a function for each leaf. Gives the written arrays by leaf, or the sums."""
    when, ids, scalars, leaves = spec.split(operands)

    def run_leaf(function: FlatFunction, position: int, arrays: Sequence[Array]) -> list[Array]:
        own = _scalars_of_leaf(scalars, np.uint32(position))
        picked = [take(x, ids) if i in spec.tables else x for i, x in enumerate(arrays)]
        index = flat_index(arrays[0].shape, ids if spec.tables else None)
        outputs = jax.tree.leaves(function(*own, *picked, index))[: spec.num_outputs]
        if not spec.writes:
            return outputs
        written = dict(zip(spec.writes, outputs, strict=True))
        sums = _each_sum([written[i] for i in sorted(spec.norms)])
        written.update(zip(sorted(spec.norms), map(jnp.sqrt, sums), strict=True))
        return [_put(arrays[i], ids, x) if i in spec.tables else x for i, x in written.items()]

    def run() -> list[Array]:
        by_leaf = list(map(run_leaf, functions, spec.positions, leaves))
        if not spec.writes:
            return [_total(arrays) for arrays in zip(*by_leaf, strict=True)]
        return [x for outputs in by_leaf for x in outputs]

    def skip() -> list[Array]:
        if not spec.writes:
            return [jnp.zeros_like(x) for x in jax.eval_shape(run)]
        return [leaf[i] for leaf in leaves for i in spec.writes]

    def placed(results: list[Array]) -> list[Array]:
        olds = [(leaf, i) for leaf in leaves for i in spec.writes]
        return [_placed(*old, x) for old, x in zip(olds, results, strict=True)] if olds else results

    if not spec.is_conditional:
        return run()
    # Without the barrier, XLA would turn a conditional of cheap operations into a select.
    # The results are placed in the branch too, where a constant one would be replicated.
    return placed(lax.cond(when, lambda: lax.optimization_barrier(placed(run())), skip))


def _placed(arrays: Sequence[Array], written: int, new: Array) -> Array:
    """A conditional's result, sharded like the one of a leaf's arrays that it replaces."""
    old = jax.typeof(arrays[written]).sharding
    if old.mesh.explicit_axes and jax.typeof(new).sharding != old:
        # The branches must agree, though a state may be split further than its weight.
        new = jax.sharding.reshard(new, old)
    new = lying_like(arrays[written], new)
    # The last array may be zeros that only receive the result, and have no sharding of their own.
    may_be_zeros = written == len(arrays) - 1 and arrays[0].shape == new.shape
    return lying_like(arrays[0], new) if may_be_zeros else new


@jax.jit
def _scalars_of_leaf(scalars: Sequence[Array], position: Array) -> list[Array]:
    # The barrier keeps XLA from compiling in the position, and with it the leaf's random seed, as
    # a constant. Leaves of one shape can then share their machine code.
    index = lax.optimization_barrier(position)
    return [lax.dynamic_index_in_dim(x, index, keepdims=False) if x.ndim else x for x in scalars]


def _each_sum(arrays: Sequence[Array]) -> Sequence[Array]:
    """The sum of each of these arrays, which have one shape."""
    if len(arrays) < 2 or jax.default_backend() == "cpu":
        return [x.sum() for x in arrays]
    # XLA for GPUs copies a weight that enters two reductions, so the sums share one.
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(
        list(arrays), zeros, lambda a, b: [*map(lax.add, a, b)], range(arrays[0].ndim)
    )


def _total(arrays: Sequence[Array]) -> Array:
    """The sum of all elements of all arrays."""
    with jax.numpy_dtype_promotion("standard"):
        are_plain = all(map(is_plain, arrays))
        if are_plain and 0 < sum(x.size for x in arrays) <= TINY:
            # XLA compiles a reduction as a separate loop, which is slow under `vmap`.
            return functools.reduce(jnp.add, (y for x in arrays for y in jnp.unstack(x.ravel())))
        if len(arrays) == 1 or not are_plain:
            return functools.reduce(jnp.add, (x.sum() for x in arrays))
        # A GPU sums a large array in two kernels, and here all the arrays share the second one.
        # Without the barrier, XLA would split it into a sum for each array again.
        return lax.optimization_barrier(jnp.concatenate(list(map(_partial_sums, arrays)))).sum()


@jax.jit
def _partial_sums(x: Array) -> Array:
    """Sums over as many trailing axes as fit one GPU kernel, or over all if those are too short."""
    first = next(i for i in range(x.ndim + 1) if math.prod(x.shape[i:]) <= _ONE_BLOCK)
    first = first if math.prod(x.shape[first:]) >= _SHORTEST_SUM else 0
    return x.sum(range(first, x.ndim)).ravel()


def is_plain(x: Array) -> bool:
    """Whether an array has no symbolic dimension, and no mesh in its type."""
    mesh = jax.typeof(x).sharding.mesh
    has_mesh = mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes
    return not has_mesh and all(isinstance(length, int) for length in x.shape)


@functools.partial(jax.jit, static_argnums=0)
def flat_index(shape: tuple[int, ...], ids: Array | None = None) -> Array:
    """Each element's row-major index, as a uint32. With `ids`, row `i` counts as row `ids[i]`."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        if axis == 0 and ids is not None:
            along = lax.broadcast_in_dim(ids.astype(jnp.uint32), shape, (0,))
        else:
            along = lax.broadcasted_iota(jnp.uint32, shape, axis)
        index = index * jnp.asarray(length, jnp.uint32) + along
    return index


def rows_sharding(x: Array, axes: int = 1) -> jax.NamedSharding | None:
    """The sharding of `x[ids]` for ids with this many axes; None unless the mesh is explicit."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return sharding.update(spec=jax.P(*[None] * axes, *sharding.spec[1:]))


def take(table: Array, ids: Array, mode: str = "clip") -> Array:
    """`table[ids]`, on any mesh. With `mode="fill"`, an id that is out of range gives zeros."""
    return table.at[ids].get(mode=mode, fill_value=0, out_sharding=rows_sharding(table, ids.ndim))


def _put(table: Array, ids: Array, rows: Array) -> Array:
    sharding = jax.typeof(table).sharding if rows_sharding(table) else None
    return table.at[ids].set(rows, mode="drop", unique_indices=True, out_sharding=sharding)
