"""Lowers a pass to FFI calls of the native loop: one for each large leaf, one for many small."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from sgdx.kernel import compiler, cost, pieces
from sgdx.kernel.loop import Kernel
from sgdx.kernel.portable import FIRST_SCALAR, WHEN, BatchAxes, PassSpec, flat_index
from sgdx.kernel.program import Body, Op

_MOST_LEAVES_PER_CALL = 32


class _Target(NamedTuple):
    """A compiled loop, and the scalars and the arrays of each leaf that it is to read."""

    name: str
    scalars: tuple[int, ...]
    arrays: tuple[int, ...]


def native_calls(
    spec: PassSpec, bodies: Sequence[Body], batch: BatchAxes, operands: Sequence[Array]
) -> list[Array] | None:
    """The same results as `through_xla` gives; None if some leaf's loop cannot be compiled."""
    if cost.merges_batch(spec, bodies, batch):
        bodies, operands = _merge_batch(spec, bodies, batch, operands)
        batch = BatchAxes()
    when, ids, scalars, leaves = spec.split(operands)
    per_leaf = _per_leaf_scalars(bodies, batch, scalars)
    positions = max((scalars[i].shape[-1] for i in per_leaf), default=0)
    targets = {}
    for body in set(bodies):
        if spec.tables and body.program.is_by_rows and len(body.shape) > 2:
            # The loop has one kind of row, and here an id picks several along the last axis.
            return None
        kernel = Kernel(body.program, spec.writes, spec.tables, spec.norms, per_leaf, batch.batched)
        if (name := compiler.target(kernel)) is None:
            return None
        targets[body] = _Target(name, kernel.scalars, kernel.arrays)

    # An empty leaf is in no call, and keeps its arrays.
    written, sums = {n: [leaf[i] for i in spec.writes] for n, leaf in enumerate(leaves)}, []
    for target, members in _group_leaves(spec, bodies, targets):
        work, arrays = [], [leaves[n] for n in members]
        for i, n in enumerate(members):
            table_rows = next((leaves[n][k].shape[len(batch.shape)] for k in spec.tables), None)
            cut = pieces.cut_between_rows if bodies[n].program.is_by_rows else pieces.cut
            work += cut(i, spec.positions[n], bodies[n].shape, table_rows)
        work_list = pieces.work_list(work, math.prod(batch.shape), positions)
        shared: list[ArrayLike] = [work_list, when, ids, *(scalars[i] for i in target.scalars)]
        if spec.writes:
            results = _call_in_place(spec, target, shared, arrays, work)
            written.update(zip(members, results, strict=True))
        else:
            by_piece = jax.ShapeDtypeStruct((*batch.shape, len(work)), bodies[0].dtype)
            call = jax.ffi.ffi_call(target.name, [by_piece] * spec.num_outputs)
            sums.append(call(*shared, *(leaf[i] for leaf in arrays for i in target.arrays)))
    if not spec.writes:
        return [jnp.concatenate(parts, -1).sum(-1) for parts in zip(*sums, strict=True)]
    return [x for outputs in written.values() for x in outputs]


def _merge_batch(
    spec: PassSpec, bodies: Sequence[Body], batch: BatchAxes, operands: Sequence[Array]
) -> tuple[list[Body], list[Array]]:
    """Bodies and operands that count the batch axes as part of each leaf, to fill the vectors.

    The batched scalars and the elements' indices then vary along a leaf, so they become arrays.
    """
    _, _, scalars, leaves = spec.split(operands)
    varying = dict.fromkeys(
        op
        for body in bodies
        for op in body.program.ops
        if op.name == "index"
        or (op.name == "scalar" and FIRST_SCALAR + op.argument in batch.batched)
    )

    def as_array(op: Op, position: int, shape: tuple[int, ...]) -> Array:
        if op.name == "index":
            return lax.broadcast(flat_index(shape), batch.shape)
        x = scalars[op.argument]
        x = x[..., position] if x.ndim > len(batch.shape) else x
        return lax.broadcast_in_dim(x, batch.shape + shape, range(x.ndim))

    new_operands = list(operands[: spec.first_array])
    for body, position, arrays in zip(bodies, spec.positions, leaves, strict=True):
        new_operands += [*arrays, *(as_array(op, position, body.shape) for op in varying)]
    added = {op: len(leaves[0]) + i for i, op in enumerate(varying)}
    merged = {
        x: dataclasses.replace(x, program=x.program.with_arrays(added), shape=batch.shape + x.shape)
        for x in set(bodies)
    }
    return [merged[body] for body in bodies], new_operands


def _per_leaf_scalars(
    bodies: Sequence[Body], batch: BatchAxes, scalars: Sequence[Array]
) -> frozenset[int]:
    """The scalars that are read and have a value per leaf, along an axis after the batch axes."""
    read = {op.argument for body in set(bodies) for op in body.program.inputs("scalar")}
    batch_ndim = {i: len(batch.shape) if FIRST_SCALAR + i in batch.batched else 0 for i in read}
    return frozenset(i for i in read if scalars[i].ndim > batch_ndim[i])


def _group_leaves(
    spec: PassSpec, bodies: Sequence[Body], targets: dict[Body, _Target]
) -> Iterator[tuple[_Target, list[int]]]:
    """The target of each call, and the indices of its leaves."""
    groups = defaultdict(list)
    for n, body in enumerate(bodies):
        # A call of its own can start as soon as the leaf's gradient is ready. A sum has to wait
        # for every gradient anyway.
        is_alone = body.size >= cost.LARGE and spec.writes
        if body.size:
            groups[targets[body], n if is_alone else None].append(n)
    for (target, _), members in groups.items():
        for start in range(0, len(members), _MOST_LEAVES_PER_CALL):
            yield target, members[start : start + _MOST_LEAVES_PER_CALL]


def _call_in_place(
    spec: PassSpec,
    target: _Target,
    shared: Sequence[ArrayLike],
    leaves: Sequence[Sequence[Array]],
    work: Sequence[pieces.Piece],
) -> list[list[Array]]:
    """Each leaf's written arrays. One that is also an operand aliases that operand's buffer."""
    inputs = [(n, i) for n in range(len(leaves)) for i in target.arrays]
    outputs = [(n, i) for n in range(len(leaves)) for i in spec.writes]
    if spec.is_conditional or spec.tables:
        # The loop may skip elements, which must keep their values, so every output is aliased.
        inputs += [x for x in outputs if x not in inputs and x[1] not in spec.norms]
    aliases = {len(shared) + k: outputs.index(x) for k, x in enumerate(inputs) if x in outputs}
    # For a norm, the loop gives a sum for each piece of the call, of which only the leaf's are set.
    types = [
        jax.ShapeDtypeStruct((*x.shape, len(work)) if i in spec.norms else x.shape, x.dtype)
        for x, i in ((leaves[n][i], i) for n, i in outputs)
    ]
    call = jax.ffi.ffi_call(target.name, types, input_output_aliases=aliases)
    results = call(*shared, *(leaves[n][i] for n, i in inputs))
    by_leaf: list[list[Array]] = [[] for _ in leaves]
    for (n, i), x in zip(outputs, results, strict=True):
        if i in spec.norms:
            own = [k for k, piece in enumerate(work) if piece.leaf == n]
            norm = jnp.sqrt(x[..., own[0] : own[-1] + 1].sum(-1))
            by_leaf[n].append(jnp.where(shared[1 + WHEN], norm, leaves[n][i]))
        else:
            by_leaf[n].append(x if (n, i) in inputs else _force_fusion(x))
    return by_leaf


def _force_fusion(update: Array) -> Array:
    """Multiply by a 1 that XLA cannot remove, so that the sum in `apply_updates` is a fusion.

    jax 0.10 runs an addition that stands alone at a third of the speed of a fused one.
    """
    if jax.version.__version_info__[:2] != (0, 10):
        return update
    return update * lax.optimization_barrier(jnp.ones((), update.dtype))
