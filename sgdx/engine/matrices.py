"""Runs a rule of matrix scope: leaves become batches of matrices, divided among the devices."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._propagation import is_shared, sharded_by_uses, sharded_like, unaffected_by_uses
from sgdx._trees import PyTree, promoted
from sgdx.engine import deferral, passes
from sgdx.engine.passes import Bound, Leaf, Stored, call_compiled
from sgdx.engine.scalars import narrowed
from sgdx.engine.updates import Trees, Updates
from sgdx.kernel.fuse import RESULT, Arrays
from sgdx.kernel.portable import flat_index
from sgdx.rules.orthogonal import Orthogonalizing
from sgdx.rules.plan import Matrix
from sgdx.rules.rule import Rule, Shape
from sgdx.state.layout import Layout
from sgdx.state.moments import Rounding, StoredMoments, stored_moments
from sgdx.state.rounding import Noise, Seeds
from sgdx.state.shardings import by_matrix, moments_by_matrix

# From this many elements, one CPU is faster on each matrix alone than on a batch.
_LARGE = 256 * 256
# A batch is padded to a multiple of the devices, but to no more than this many times its length.
_MOST_PADDING = 4
# An accelerator takes matrices of about this many elements in all at once. More need more memory.
_AT_ONCE = 2**22


class Operands(NamedTuple):
    """The arrays of a leaf, of a stack of matrices, or of one matrix.

    `stored` are shaped like the weight, and `own_shaped` as the rule's `shapes` say.
    """

    x: Array
    w: Array | None
    stored: Arrays
    own_shaped: Arrays


# A stack of matrices, with each matrix's leaf and its place in that leaf.
_Batch: TypeAlias = tuple[Operands, ArrayLike]
# A function of a batch and of the scalars that its matrices share.
_Mapped: TypeAlias = Callable[[_Batch, PyTree], Operands]
# For each axis of a stack, the axes of the mesh that split it.
_Split: TypeAlias = tuple[tuple[str, ...], ...]


class Job(NamedTuple):
    """What the leaves of a step share. `function` is the stage to run on each matrix."""

    layout: Layout
    function: Bound
    scalars: Any
    seeds: Seeds
    when: Array | None


def run(
    updates: Updates, layout: Layout, function: Bound, scalars: Any, trees: Trees
) -> tuple[Updates, Trees]:
    """Apply a stage to each matrix of each moving leaf, now: the new updates and stored trees."""
    rule, job = layout.rule, Job(layout, function, scalars, updates.seeds, updates.when)
    if isinstance(rule.function, Orthogonalizing):
        in_place = {name: tree for name, tree in trees.items() if name not in rule.shapes}
        updates, unwritten = updates.add(function, scalars, in_place)
        own_shaped = {name: trees[name] for name in rule.shapes}
        updates, own_shaped = _orthogonalized(updates, job, rule.function, own_shaped)
        return updates.scaled(-scalars["lr"]), {**unwritten, **own_shaped}
    updates, stored = updates.evaluated()[0], dict(updates.by_leaf(trees))

    def operands(leaf: Leaf) -> Operands:
        arrays = stored[leaf.position]
        return Operands(
            leaf.x.astype(leaf.dtype),
            # On a mesh the weight would have to travel, so it is left out unless it is read.
            leaf.w.astype(leaf.dtype) if rule.takes("w") and leaf.w is not None else None,
            {name: x for name, x in arrays.items() if name not in rule.shapes},
            {name: x for name, x in arrays.items() if name in rule.shapes},
        )

    def on_batch(batch: list[Leaf]) -> list[Leaf]:
        after = advance(job, batch, list(map(operands, batch)))
        for leaf, new in zip(batch, after, strict=True):
            stored[leaf.position] = new.stored | new.own_shaped
        return [leaf.changed(x=new.x) for leaf, new in zip(batch, after, strict=True)]

    done = in_batches(on_batch, updates.moving, layout, stored)
    return updates.with_leaves(done), _trees.as_trees([*stored.values()], updates.treedef, trees)


def _orthogonalized(
    updates: Updates, job: Job, parts: Orthogonalizing, own_shaped: Trees
) -> tuple[Updates, dict[str, PyTree]]:
    """For each batch, a pass updates the momentum where it lies, and only its result travels."""
    job = job._replace(function=Bound(_on_matrix, (job.layout.rule, parts)))
    stored = dict(updates.by_leaf(own_shaped))

    def on_batch(batch: list[Leaf]) -> list[Leaf]:
        finish = Bound(_as_type, (parts.iterates_in(batch[0].dtype),))
        # The write follows, and must not round with the same noise.
        batch = passes.run(batch, finish, updates.seeds.shifted(0x2545F491))
        after = advance(job, batch, [Operands(x.x, None, {}, stored[x.position]) for x in batch])
        for leaf, new in zip(batch, after, strict=True):
            stored[leaf.position] = new.own_shaped
        return [leaf.changed(x=new.x) for leaf, new in zip(batch, after, strict=True)]

    updates = updates.with_leaves(in_batches(on_batch, updates.moving, job.layout, stored))
    return updates, _trees.as_trees([*stored.values()], updates.treedef, own_shaped)


def in_batches(
    on_batch: Callable[[list[Leaf]], list[Leaf]],
    leaves: Sequence[Leaf],
    layout: Layout,
    stored: Stored,
) -> list[Leaf]:
    """Advances each batch after the one before, so that only one at a time holds temporaries."""
    if deferral.current():
        # `train_step` forms the batches later, of the leaves that it steps together.
        dtypes = dict.fromkeys(leaf.dtype for leaf in leaves)
        return [y for dtype in dtypes for y in on_batch([x for x in leaves if x.dtype == dtype])]
    done: list[list[Leaf]] = []
    for batch in _batches(leaves, layout, stored):
        if done and isinstance(batch[0].x, jax.core.Tracer) and not _is_one_cpu(batch[0].x):
            done[-1], batch = _together(done[-1], batch)
        done.append(on_batch(batch))
    return [*itertools.chain(*done)]


def _together(*batches: list[Leaf]) -> list[list[Leaf]]:
    """Makes the uses of each batch's `x` wait until all of them are ready."""
    arrays = lax.optimization_barrier([[leaf.x for leaf in batch] for batch in batches])
    return [
        [leaf.changed(x=x) for leaf, x in zip(batch, own, strict=True)]
        for batch, own in zip(batches, arrays, strict=True)
    ]


def _as_type(dtype: np.dtype, x: Array, *_: object) -> Arrays:
    return {RESULT: x.astype(dtype)}


def _on_matrix(
    rule: Rule, parts: Orthogonalizing, x: Array, w: None, stored: Arrays, values: Any, noise: Noise
) -> tuple[Array, Arrays]:
    dtype = promoted(jnp.float32, x.dtype)
    s = StoredMoments(rule, stored, dtype, Rounding(noise, values["count"]))
    with jax.numpy_dtype_promotion("standard"):
        step = parts.on_matrix(x, s, narrowed(values, dtype))
    return step.astype(x.dtype), stored_moments(s)


def _batches(leaves: Sequence[Leaf], layout: Layout, stored: Stored) -> Iterator[list[Leaf]]:
    """Leaves whose matrices are alike, in batches just large enough to keep the devices busy."""
    groups: dict[tuple[Shape, Hashable], list[tuple[Leaf, int]]] = defaultdict(list)
    # The same weight of different layers is probably sharded alike, so those go together.
    for leaf in sorted(leaves, key=lambda leaf: re.sub(r"\d", "", "/".join(leaf.path))):
        matrix = layout.matrix(leaf.path, leaf.x.shape)
        shape = matrix.shape(leaf.x.shape)
        is_large = math.prod(shape[1:]) >= _LARGE
        is_alone = is_large if _is_one_cpu(leaf.x) else _own_split(leaf, layout)
        types = tuple((name, x.dtype) for name, x in stored[leaf.position].items())
        kind = leaf.dtype, types, leaf.position if is_alone else None
        groups[shape[1:], kind].append((leaf, shape[0]))
    # The largest go first, while the results of the others do not yet take up memory.
    for (sides, _), group in sorted(groups.items(), key=lambda x: -math.prod(x[0][0])):
        mesh = jax.typeof(group[0][0].x).sharding.mesh
        devices = mesh.size if is_shared(mesh) else 1
        batch, count, left = [], 0, sum(own for _, own in group)
        for leaf, own in group:
            batch.append(leaf)
            count, left = count + own, left - own
            padding = -count % devices
            is_full = count + padding >= devices * _at_once(sides)
            pads_little = padding <= count / 3 and min(count, left) >= devices
            # Another such stack would not fit in the padding, nor leave less of it in all.
            saves_nothing = padding < own <= left and padding + -left % devices < devices
            if (is_full and (pads_little or saves_nothing)) or leaf is group[-1][0]:
                yield batch
                batch, count = [], 0


def _at_once(sides: Shape) -> int:
    """How many such matrices an accelerator takes at once."""
    return max(_AT_ONCE // max(math.prod(sides), 1), 1)


def _is_one_cpu(x: Array) -> bool:
    return jax.default_backend() == "cpu" and jax.typeof(x).sharding.mesh.size <= 1


def advance(job: Job, batch: Sequence[Leaf], before: list[Operands]) -> list[Operands]:
    """A stage on each matrix of a batch's operands."""
    if later := deferral.current():
        return later.advance(job, batch, before)
    axes = tuple(job.layout.matrix(leaf.path, leaf.x.shape) for leaf in batch)
    split = _own_split(batch[0], job.layout) if len(batch) == 1 else None
    moments_stay = bool(split) and _has_moments_by_matrix(batch[0], job.layout)
    positions = tuple(leaf.position for leaf in batch)
    one_batch = Bound(_one_batch, (job.function, axes, positions, split, moments_stay))
    weights = [leaf.x if leaf.w is None else leaf.w for leaf in batch]
    gated = Bound(_keeping_shardings, (one_batch,))
    return call_compiled(gated, job.seeds, before, weights, job.scalars, job.when)


def _keeping_shardings(
    one_batch: Bound,
    seeds: Seeds,
    before: list[Operands],
    weights: list[Array],
    own_scalars: PyTree,
    when: Array | None,
) -> list[Operands]:
    """A batch's results, sharded like its operands. Unless `when` holds, no work is done."""
    scalars = own_scalars, seeds

    def gated(before: list[Operands], scalars: PyTree, when: Array | None) -> list[Operands]:
        if when is None:
            return one_batch(before, scalars)
        return lax.cond(when, one_batch, lambda before, _: before, before, scalars)

    mesh = jax.typeof(before[0].x).sharding.mesh
    likes = [old._replace(x=w) for old, w in zip(before, weights, strict=True)]
    if when is not None:
        # XLA would replicate the result of the conditional pass before this.
        before = [y._replace(x=sharded_like(w, y.x)) for y, w in zip(before, weights, strict=True)]
    # The batch's sharding must not spread to the moments, nor to the weights.
    operands = jax.tree.map(unaffected_by_uses, before)
    if mesh.explicit_axes:
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding.update(mesh=mesh), before)
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(gated, out_sharding=shardings)
            after = automatic(operands, scalars, when)
    else:
        after = gated(operands, scalars, when)
    return jax.tree.map(sharded_like, likes, after)


def _one_batch(
    function: Bound,
    axes: Sequence[Matrix],
    positions: Sequence[int],
    split: _Split | None,
    moments_stay: bool,
    leaves: Sequence[Operands],
    scalars: PyTree,
) -> list[Operands]:
    """One batch, made of the matrices of leaves that are alike, or of one stack with a `split`.

    With `moments_stay`, that stack's moments already lie where the split sends its matrices.
    """
    counts = [matrix.shape(leaf.x.shape)[0] for leaf, matrix in zip(leaves, axes, strict=True)]
    places = np.array(
        [(leaf, i) for leaf, count in zip(positions, counts, strict=True) for i in range(count)],
        np.uint32,
    ).reshape(-1, 2)
    on_matrix = functools.partial(_one_matrix, function)
    if split and len(split) > 1:
        stack = _as_stack(leaves[0], axes[0], is_flat=False)
        whole = stack, places.reshape(*stack.x.shape[:-2], 2)
        on_share = functools.partial(_map_share, on_matrix)
        stack = _on_devices(on_share, split, whole, scalars, moments_stay)
        return [_as_leaf(stack, leaves[0], axes[0])]
    stacks = map(_as_stack, leaves, axes)
    # The batch takes the first leaf's sharding. XLA would replicate it if given several.
    batch = jax.tree.map(lambda x, *ys: jnp.concatenate([x, *map(sharded_by_uses, ys)]), *stacks)
    batch = _map(on_matrix, (batch, places), scalars, moments_stay)
    first, *rest = (
        jax.tree.map(lambda x, a=end - count, b=end: x[a:b], batch)
        for count, end in zip(counts, np.cumsum(counts), strict=True)
    )
    return list(map(_as_leaf, [first, *jax.tree.map(unaffected_by_uses, rest)], leaves, axes))


def _has_moments_by_matrix(leaf: Leaf, layout: Layout) -> bool:
    """Whether `init` gives each device all the moments of some of this leaf's matrices."""
    mesh, shape = jax.typeof(leaf.x).sharding.mesh, leaf.x.shape
    return moments_by_matrix(mesh, shape, layout.divided_axes(leaf.path, shape)) is not None


def _own_split(leaf: Leaf, layout: Layout) -> _Split | None:
    """How to divide a stack among all the devices, if it needs no padding and is best taken alone.

    It is if its moments are already divided so, or if it has several axes, as experts in scanned
    layers do: to flatten those, XLA would have to gather all but the first.
    """
    shape = leaf.x.shape
    stack = layout.matrix(leaf.path, shape).axes(shape)[0]
    if len(stack) < 2 and not _has_moments_by_matrix(leaf, layout):
        return None
    if (sharding := by_matrix(jax.typeof(leaf.x).sharding.mesh, shape, stack)) is None:
        return None
    names = dict(enumerate(sharding.spec))
    return tuple(tuple(jax.tree.leaves(names.get(axis))) for axis in stack)


def _map(
    function: Callable[..., Operands], batch: _Batch, shared: PyTree, moments_stay: bool
) -> Operands:
    """`function(item, shared)` over a batch. On a mesh, each device takes a part of it."""
    x = batch[0].x
    if len(x) == 1:
        return jax.tree.map(
            lambda y: y[None], function(jax.tree.map(lambda y: y[0], batch), shared)
        )
    mesh, devices = jax.typeof(x).sharding.mesh, 1
    mapped = functools.partial(_each, function)
    if mesh.manual_axes:
        return mapped(batch, shared)
    names: tuple[str, ...] = ()
    for name, size in mesh.shape.items():
        if devices < len(x) and devices * size <= _MOST_PADDING * len(x):
            names, devices = (*names, name), devices * size
    if devices > 1:
        mapped = functools.partial(_on_devices, mapped, (names,), moments_stay=moments_stay)
    # Padding is added and removed where the stack is not yet split, so that it sends nothing.
    if padding := -len(x) % devices:
        batch = jax.tree.map(lambda y: jnp.pad(y, [(0, padding)] + [(0, 0)] * (y.ndim - 1)), batch)
    return _in_rounds(mapped, batch, shared, devices)


def _map_share(function: Callable[..., Operands], batch: _Batch, shared: PyTree) -> Operands:
    """`function(item, shared)` over one device's share of a stack, which has several axes."""
    shape = batch[0].x.shape[:-2]
    flat = jax.tree.map(lambda y: lax.collapse(y, 0, len(shape)), batch)
    done = _in_rounds(functools.partial(_each, function), flat, shared, devices=1)
    return jax.tree.map(lambda y: y.reshape(*shape, *y.shape[1:]), done)


def _each(function: Callable[..., Operands], batch: _Batch, shared: PyTree) -> Operands:
    # On a CPU a loop is as fast, and jaxlib's batched LAPACK calls can deadlock its threads.
    if jax.default_backend() == "cpu":
        return lax.map(lambda item: function(item, shared), batch)
    return jax.vmap(lambda item: function(item, shared))(batch)


def _on_devices(
    function: _Mapped, split: _Split, batch: _Batch, shared: PyTree, moments_stay: bool
) -> Operands:
    """Sends whole matrices to the devices, runs `function` on each, and sends its results back."""
    mesh, free = jax.typeof(batch[0].x).sharding.mesh, jax.P.UNCONSTRAINED
    # One axis of the mesh moves at a time, by an all-to-all. Given more, XLA would replicate.
    route = [
        jax.P(*(x or free for x in split[:axis]), names[: i + 1], *[free] * (len(split) - axis + 1))
        for axis, names in enumerate(split)
        for i in range(len(names))
    ]
    shardings = [jax.NamedSharding(mesh, spec) for spec in route]
    spec = jax.P(*(names or None for names in split))
    on_each = jax.shard_map(
        function, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec, check_vma=False
    )
    stack = _moved(jax.tree.map(unaffected_by_uses, batch[0]), shardings, moments_stay)
    stack = _moved(on_each((stack, batch[1]), shared), shardings[::-1], moments_stay)
    return jax.tree.map(sharded_by_uses, stack)


def _in_rounds(function: _Mapped, batch: _Batch, shared: PyTree, devices: int) -> Operands:
    """`function` on a few matrices for each device at a time, so that only those hold temporaries.

    The results replace the operands. `lax.map` would need a second stack for them.
    """
    each, most = len(batch[0].x) // devices, _at_once(batch[0].x.shape[1:])
    if each < 2 * most or jax.default_backend() == "cpu":
        return function(batch, shared)
    size = max(n for n in range(1, 2 * most) if each % n == 0)

    def by_device(y: Array) -> Array:
        # If the stack is already split among the devices, a round takes some from every share.
        return y.reshape(devices, len(y) // devices, *y.shape[1:])

    def joined(y: Array) -> Array:
        return lax.collapse(y, 0, 2)

    stack, places = jax.tree.map(by_device, batch)

    def one_round(i: Array, done: Operands) -> Operands:
        take = functools.partial(lax.dynamic_slice_in_dim, slice_size=size, axis=1)
        part = jax.tree.map(lambda y: joined(take(y, i * size)), (done._replace(w=stack.w), places))
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=i * size, axis=1)
        return jax.tree.map(put, done, jax.tree.map(by_device, function(part, shared)))

    return jax.tree.map(joined, lax.fori_loop(0, each // size, one_round, stack._replace(w=None)))


def _moved(stack: Operands, route: Sequence[jax.NamedSharding], moments_stay: bool) -> Operands:
    """The arrays that are sharded like the weights, after each of these shardings in turn."""
    travelling = stack.x, stack.w, {} if moments_stay else stack.stored
    x, w, stored = functools.reduce(lax.with_sharding_constraint, route, travelling)
    return Operands(x, w, stack.stored | stored, stack.own_shaped)


# Compiled, so that it is traced once for each shape.
@functools.partial(jax.jit, static_argnums=0)
def _one_matrix(function: Bound, item: tuple[Operands, Array], shared: Any) -> Operands:
    (matrix, (position, place)), (scalars, (key, salts)) = item, shared
    index = flat_index(matrix.x.shape) + place * np.uint32(matrix.x.size)
    # Inverted, to differ from the noise of the pass that writes the weight.
    noise = Noise(index, ~jnp.asarray(salts)[position], key)
    own = jax.tree.map(lambda x: x[position] if x.ndim else x, scalars)
    x, stored = function(matrix.x, matrix.w, matrix.stored | matrix.own_shaped, own, noise)
    return Operands(
        x, None, {k: stored[k] for k in matrix.stored}, {k: stored[k] for k in matrix.own_shaped}
    )


def _as_stack(leaf: Operands, matrix: Matrix, is_flat: bool = True) -> Operands:
    stack, inputs, outputs = matrix.axes(leaf.x.shape)
    count, *sides = matrix.shape(leaf.x.shape)
    leading = [count] if is_flat else [leaf.x.shape[axis] for axis in stack]
    x, w, stored = jax.tree.map(
        lambda y: y.transpose(*stack, *inputs, *outputs).reshape(*leading, *sides), tuple(leaf[:3])
    )
    own = {k: y.reshape(*leading, *y.shape[len(stack) :]) for k, y in leaf.own_shaped.items()}
    return Operands(x, w, stored, own)


def _as_leaf(stack: Operands, like: Operands, matrix: Matrix) -> Operands:
    order = sum(matrix.axes(like.x.shape), ())
    shape = [like.x.shape[axis] for axis in order]
    x, stored = jax.tree.map(
        lambda y: y.reshape(shape).transpose(np.argsort(order)), (stack.x, stack.stored)
    )
    own = {k: y.reshape(like.own_shaped[k].shape) for k, y in stack.own_shaped.items()}
    return Operands(x, like.w, stored, own)
