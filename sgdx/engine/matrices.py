"""Runs a rule of matrix scope: leaves become batches of matrices, divided among the devices."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.passes import Bound, Leaf, call_compiled
from sgdx.engine.updates import Trees, Updates
from sgdx.kernel.fuse import Arrays
from sgdx.kernel.portable import flat_index
from sgdx.rules.plan import Matrix
from sgdx.state.layout import Layout
from sgdx.state.rounding import Noise, Seeds

# From this many elements, one CPU is faster on each matrix alone than on a batch.
_LARGE = 256 * 256
# A batch is padded to a multiple of the devices, but to no more than this many times its length.
_MOST_PADDING = 4


class _Operands(NamedTuple):
    """The arrays of a leaf, of a stack of matrices, or of one matrix.

    `stored` are shaped like the weight, and `own_shaped` as the rule's `shapes` say.
    """

    x: Array
    w: Array | None
    stored: Arrays
    own_shaped: Arrays


def run(
    updates: Updates, layout: Layout, function: Bound, scalars: PyTree, trees: Trees
) -> tuple[Updates, Trees]:
    """Apply a stage to each matrix of each moving leaf, now: the new updates and stored trees."""
    updates, stored, rule = updates.evaluated()[0], dict(updates.by_leaf(trees)), layout.rule
    axes = {leaf.position: layout.matrix(leaf.path, leaf.x.shape) for leaf in updates.moving}
    groups: dict[Hashable, list[Leaf]] = defaultdict(list)
    for leaf in updates.moving:
        sides = axes[leaf.position].shape(leaf.x.shape)[1:]
        is_alone = math.prod(sides) >= _LARGE and _is_one_cpu(leaf.x)
        types = tuple((name, x.dtype) for name, x in stored[leaf.position].items())
        groups[sides, leaf.dtype, types, leaf.position if is_alone else None].append(leaf)

    def operands(leaf: Leaf) -> _Operands:
        arrays = stored[leaf.position]
        return _Operands(
            leaf.x.astype(leaf.dtype),
            # On a mesh the weight would have to travel, so it is left out unless it is read.
            leaf.w.astype(leaf.dtype) if rule.takes("w") and leaf.w is not None else None,
            {name: x for name, x in arrays.items() if name not in rule.shapes},
            {name: x for name, x in arrays.items() if name in rule.shapes},
        )

    done = []
    for group in groups.values():
        positions = tuple(leaf.position for leaf in group)
        batch = Bound(_one_batch, (function, tuple(map(axes.get, positions)), positions))
        before = [operands(leaf) for leaf in group]
        gated = Bound(_keeping_shardings, (batch,))
        after = call_compiled(gated, updates.seeds, before, scalars, updates.when)
        for leaf, new in zip(group, after, strict=True):
            stored[leaf.position] = new.stored | new.own_shaped
            done.append(leaf.changed(x=new.x))
    return updates.with_leaves(done), _trees.as_trees([*stored.values()], updates.treedef, trees)


def _is_one_cpu(x: Array) -> bool:
    return jax.default_backend() == "cpu" and jax.typeof(x).sharding.mesh.size <= 1


def _keeping_shardings(
    advance: Bound, seeds: Seeds, before: list[_Operands], own_scalars: PyTree, when: Array | None
) -> list[_Operands]:
    """A batch's results, sharded like its operands. Unless `when` holds, no work is done."""
    scalars = own_scalars, seeds

    def gated(before: list[_Operands], scalars: PyTree, when: Array | None) -> list[_Operands]:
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


def _one_batch(
    function: Bound,
    axes: Sequence[Matrix],
    positions: Sequence[int],
    leaves: Sequence[_Operands],
    scalars: PyTree,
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
    batch = _map(functools.partial(_one_matrix, function), (batch, places), scalars)
    ends = np.cumsum(counts)
    return [
        _as_leaf(jax.tree.map(lambda x, a=end - count, b=end: x[a:b], batch), leaf, matrix)
        for leaf, matrix, count, end in zip(leaves, axes, counts, ends, strict=True)
    ]


def _map(
    function: Callable[..., _Operands], batch: tuple[_Operands, ArrayLike], shared: PyTree
) -> _Operands:
    """`function(item, shared)` over a batch. On a mesh, each device takes a part of it."""
    x = batch[0].x
    if len(x) == 1:
        return jax.tree.map(
            lambda y: y[None], function(jax.tree.map(lambda y: y[0], batch), shared)
        )

    def mapped(batch: tuple[_Operands, ArrayLike], shared: PyTree) -> _Operands:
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


# Compiled, so that it is traced once for each shape.
@jax.jit(static_argnums=0)
def _one_matrix(function: Bound, item: tuple[_Operands, Array], shared: PyTree) -> _Operands:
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
