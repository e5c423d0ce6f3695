"""Runs a rule of matrix scope: leaves become stacks of matrices, which devices share out."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sgdx.engine.flow import Flow
from sgdx.engine.leaf import Leaf, StageFunction, Stored
from sgdx.kernel.fuse import Arrays
from sgdx.kernel.portable import flat_index
from sgdx.rules.plan import Matrix
from sgdx.state.rounding import Noise

# One CPU is faster at matrices of this many elements one by one than as a batch.
_LARGE = 256 * 256
# A batch is padded to a multiple of the devices, but to no more than this many times its length.
_MOST_PADDING = 4


class _Operands(NamedTuple):
    """The arrays of a leaf, of a stack of matrices, or of one matrix."""

    x: Array
    w: Array | None
    stored: Arrays
    own_shaped: Arrays


def run(
    flow: Flow,
    function: StageFunction,
    scalars: Any,
    stored: Stored,
    axes: Mapping[int, Matrix],
    own_shaped: Collection[str],
    reads_weight: bool,
) -> None:
    """Apply a stage to each matrix of each moving leaf, and replace its update and stored arrays.

    Args:
        axes: each leaf's, by position.
        own_shaped: the stored arrays whose shape is the stack's, followed by their own.
        reads_weight: whether the stage needs `w`, which is otherwise not worth moving about.
    """
    flow.updates()
    groups: dict[Any, list[Leaf]] = defaultdict(list)
    for leaf in flow.moving:
        sides = axes[leaf.position].shape(leaf.x.shape)[1:]
        is_alone = math.prod(sides) >= _LARGE and _is_one_cpu(leaf.x)
        types = tuple((name, x.dtype) for name, x in stored[leaf.position].items())
        groups[sides, leaf.dtype, types, is_alone and leaf.position].append(leaf)

    def operands(leaf: Leaf) -> _Operands:
        arrays = stored[leaf.position]
        return _Operands(
            leaf.x.astype(leaf.dtype),
            leaf.w.astype(leaf.dtype) if reads_weight and leaf.w is not None else None,
            {name: x for name, x in arrays.items() if name not in own_shaped},
            {name: x for name, x in arrays.items() if name in own_shaped},
        )

    # Compiled, so that it is traced once for each shape.
    one_matrix = jax.jit(functools.partial(_one_matrix, function))
    for group in groups.values():
        advance = functools.partial(
            _advance,
            one_matrix,
            [axes[leaf.position] for leaf in group],
            [leaf.position for leaf in group],
        )
        before = [operands(leaf) for leaf in group]
        after = _keeping_shardings(advance, before, (scalars, flow.seeds), flow.when)
        for leaf, new in zip(group, after, strict=True):
            leaf.x, stored[leaf.position] = new.x, new.stored | new.own_shaped


def _is_one_cpu(x: Array) -> bool:
    return jax.default_backend() == "cpu" and jax.typeof(x).sharding.mesh.size <= 1


def _keeping_shardings(
    advance: Callable[..., Any], before: list[_Operands], scalars: Any, when: Array | None
) -> list[_Operands]:
    """`advance(before, scalars)`, sharded like `before`. Unless `when` holds, no work is done."""

    def gated(before: Any, scalars: Any, when: Array | None) -> Any:
        if when is None:
            return advance(before, scalars)
        return lax.cond(when, advance, lambda before, _: before, before, scalars)

    mesh = jax.typeof(before[0].x).sharding.mesh
    if mesh.explicit_axes:
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding.update(mesh=mesh), before)
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(gated, out_sharding=shardings)
            return automatic(before, scalars, when)
    after = gated(before, scalars, when)
    if mesh.size <= 1:
        return after
    # A select passes its operands' sharding on. The barrier keeps XLA from folding it away first.
    never = lax.optimization_barrier(np.False_)
    return jax.tree.map(functools.partial(lax.select, never), before, after)


def _advance(
    one_matrix: Callable[..., _Operands],
    axes: Sequence[Matrix],
    positions: Sequence[int],
    leaves: Sequence[_Operands],
    scalars: Any,
) -> list[_Operands]:
    """One batch, made of the matrices of leaves that are alike."""
    stacks = [_as_stack(leaf, matrix) for leaf, matrix in zip(leaves, axes, strict=True)]
    counts = [len(stack.x) for stack in stacks]
    batch = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *stacks)
    # Each matrix's leaf, and its place in that leaf.
    places = np.array(
        [(leaf, i) for leaf, count in zip(positions, counts, strict=True) for i in range(count)],
        np.uint32,
    ).reshape(-1, 2)
    batch = _map(one_matrix, (batch, places), scalars)
    ends = np.cumsum(counts)
    return [
        _as_leaf(jax.tree.map(lambda x, a=end - count, b=end: x[a:b], batch), leaf, matrix)
        for leaf, matrix, count, end in zip(leaves, axes, counts, ends, strict=True)
    ]


def _map(function: Callable[..., _Operands], batch: Any, shared: Any) -> _Operands:
    """`function(item, shared)` over a batch. On a mesh, each device takes a part of it."""
    x = batch[0].x
    if len(x) == 1:
        return jax.tree.map(
            lambda y: y[None], function(jax.tree.map(lambda y: y[0], batch), shared)
        )

    def mapped(batch: Any, shared: Any) -> _Operands:
        # On a CPU a loop is as fast, and jaxlib's batched LAPACK calls can deadlock its threads.
        if jax.default_backend() == "cpu":
            return lax.map(lambda item: function(item, shared), batch)
        return jax.vmap(function, (0, None))(batch, shared)

    mesh, devices = jax.typeof(x).sharding.mesh, 1
    names: list[str] = []
    for name, size in () if mesh.manual_axes else mesh.shape.items():
        if devices < len(x) and devices * size <= _MOST_PADDING * len(x):
            names, devices = [*names, name], devices * size
    if devices == 1:
        return mapped(batch, shared)
    padding = (0, -len(x) % devices)
    batch = jax.tree.map(lambda y: jnp.pad(y, [padding] + [(0, 0)] * (y.ndim - 1)), batch)
    spec = jax.P(tuple(names))
    return jax.shard_map(
        mapped, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec, check_vma=False
    )(batch, shared)


def _one_matrix(function: StageFunction, item: tuple[_Operands, Array], shared: Any) -> _Operands:
    (matrix, (position, place)), (scalars, (key, salts)) = item, shared
    index = flat_index(matrix.x.shape) + place * np.uint32(matrix.x.size)
    # Inverted, to differ from the noise of the pass that writes the weight.
    noise = Noise(index, ~jnp.asarray(salts)[position], key)
    own = jax.tree.map(lambda x: x[position] if x.ndim else x, scalars)
    x, stored = function(matrix.x, matrix.w, matrix.stored | matrix.own_shaped, own, noise)
    return _Operands(
        x, None, {k: stored[k] for k in matrix.stored}, {k: stored[k] for k in matrix.own_shaped}
    )


def _as_stack(leaf: _Operands, matrix: Matrix) -> _Operands:
    stack, inputs, outputs = matrix.axes(leaf.x.shape)
    shape = matrix.shape(leaf.x.shape)
    x, w, stored = jax.tree.map(
        lambda y: y.transpose(*stack, *inputs, *outputs).reshape(shape), tuple(leaf[:3])
    )
    own = {k: y.reshape(shape[0], *y.shape[len(stack) :]) for k, y in leaf.own_shaped.items()}
    return _Operands(x, w, stored, own)


def _as_leaf(stack: _Operands, like: _Operands, matrix: Matrix) -> _Operands:
    order = sum(matrix.axes(like.x.shape), ())
    shape = [like.x.shape[axis] for axis in order]
    x, stored = jax.tree.map(
        lambda y: y.reshape(shape).transpose(np.argsort(order)), (stack.x, stack.stored)
    )
    own = {k: y.reshape(like.own_shaped[k].shape) for k, y in stack.own_shaped.items()}
    return _Operands(x, like.w, stored, own)
