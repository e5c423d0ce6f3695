"""A pass as native calls: one for each large leaf, and one for many small leaves."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sgdx.kernel import compiler, cost, plan
from sgdx.kernel.portable import Pass, Runs, flat_index
from sgdx.kernel.program import Body, Op

_LEAVES_A_CALL = 32


def native_calls(
    spec: Pass, bodies: Sequence[Body], runs: Runs, operands: Sequence[Array]
) -> list[Array] | None:
    """The results of `through_xla`; None if the kernel lacks an operation that they need."""
    if cost.joins_runs(spec, bodies, runs):
        return _as_one_run(spec, bodies, runs, operands)
    return _run_by_run(spec, bodies, runs, operands)


def _as_one_run(
    spec: Pass, bodies: Sequence[Body], runs: Runs, operands: Sequence[Array]
) -> list[Array] | None:
    """Takes a leaf of all the runs as one array, so that short leaves still fill the vectors.

    What differs from run to run, and each element's index within its run, become arrays too.
    """
    when, ids, scalars, leaves = spec.split(operands)
    first_scalar = spec.first_array - spec.scalars
    varying = dict.fromkeys(
        op
        for body in bodies
        for op in body.program.ops
        if op.name == "index" or (op.name == "scalar" and first_scalar + op.detail in runs.mapped)
    )

    def as_array(op: Op, position: int, shape: tuple[int, ...]) -> Array:
        if op.name == "index":
            return lax.broadcast(flat_index(shape), runs.shape)
        x = scalars[op.detail]
        x = x[..., position] if x.ndim > len(runs.shape) else x
        return lax.broadcast_in_dim(x, runs.shape + shape, range(x.ndim))

    joined = [when, ids, *scalars]
    for body, position, arrays in zip(bodies, spec.positions, leaves, strict=True):
        joined += [*arrays, *(as_array(op, position, body.shape) for op in varying)]
    places = {op: len(leaves[0]) + i for i, op in enumerate(varying)}
    wider = {
        x: dataclasses.replace(x, program=x.program.with_arrays(places), shape=runs.shape + x.shape)
        for x in set(bodies)
    }
    return _run_by_run(spec, [wider[body] for body in bodies], Runs(), joined)


def _run_by_run(
    spec: Pass, bodies: Sequence[Body], runs: Runs, operands: Sequence[Array]
) -> list[Array] | None:
    when, ids, scalars, leaves = spec.split(operands)
    read = {op.detail for body in set(bodies) for op in body.program.inputs("scalar")}
    first_scalar, axes = spec.first_array - spec.scalars, len(runs.shape)
    vectors = frozenset(
        i for i in read if scalars[i].ndim > (axes if first_scalar + i in runs.mapped else 0)
    )
    length = max((scalars[i].shape[-1] for i in vectors), default=0)
    kernels = {
        x: plan.Kernel(x.program, spec.writes, spec.tables, vectors, runs.mapped)
        for x in set(bodies)
    }
    targets = {body: compiler.target(kernel) for body, kernel in kernels.items()}
    if None in targets.values():
        return None
    arrays, sums = [list(leaf) for leaf in leaves], []
    for target, members in _calls([targets[body] for body in bodies], bodies, spec):
        kernel, pieces = kernels[bodies[members[0]]], []
        for leaf, i in enumerate(members):
            table_rows = leaves[i][min(spec.tables)].shape[axes] if spec.tables else None
            pieces += plan.cut(leaf, spec.positions[i], bodies[i].shape, table_rows)
        given: list[Any] = [plan.encode(pieces, math.prod(runs.shape), length), when, ids]
        given += [scalars[i] for i in kernel.scalars]
        slots = [(i, place) for i in members for place in kernel.arrays]
        if not spec.writes:
            each_task = jax.ShapeDtypeStruct((*runs.shape, len(pieces)), bodies[0].dtype)
            given += [leaves[i][place] for i, place in slots]
            sums.append(jax.ffi.ffi_call(target, [each_task] * len(spec.outputs))(*given))
            continue
        written = [(i, place) for i in members for place in spec.writes]
        if spec.is_gated or spec.tables:
            # What the loop leaves unwritten must keep its value.
            slots += [slot for slot in written if slot not in slots]
        aliases = {len(given) + n: written.index(x) for n, x in enumerate(slots) if x in written}
        given += [leaves[i][place] for i, place in slots]
        types = [jax.typeof(leaves[i][place]) for i, place in written]
        results = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(*given)
        for (i, place), x in zip(written, results, strict=True):
            arrays[i][place] = x if (i, place) in slots else _for_adding(x)
    if not spec.writes:
        return [jnp.concatenate(parts, -1).sum(-1) for parts in zip(*sums, strict=True)]
    return [leaf[place] for leaf in arrays for place in spec.writes]


def _for_adding(update: Array) -> Array:
    """jax 0.10 runs a lone addition, as in `apply_updates`, at a third of a fused one's speed."""
    if jax.version.__version_info__[:2] != (0, 10):
        return update
    return update * lax.optimization_barrier(jnp.ones((), update.dtype))


def _calls(targets: Sequence[Any], bodies: Sequence[Body], spec: Pass) -> Iterator[tuple[str, Any]]:
    """The target and the leaves of each call. Empty leaves have none."""
    groups = defaultdict(list)
    for i, (target, body) in enumerate(zip(targets, bodies, strict=True)):
        if size := math.prod(body.shape):
            # A sum has to wait for every gradient anyway.
            groups[target, i if size >= plan.LARGE and spec.writes else None].append(i)
    for (target, _), members in groups.items():
        for start in range(0, len(members), _LEAVES_A_CALL):
            yield target, members[start : start + _LEAVES_A_CALL]
