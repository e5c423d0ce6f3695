"""A pass as native calls: one for each large leaf, and one for many small leaves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sgdx.kernel import compiler, plan
from sgdx.kernel.portable import Pass
from sgdx.kernel.program import Body

_LEAVES_A_CALL = 32


def native_calls(
    spec: Pass, bodies: Sequence[Body], runs: tuple[int, ...], operands: Sequence[Array]
) -> list[Array] | None:
    """The results of `through_xla`; None if the kernel lacks an operation that they need."""
    when, ids, scalars, leaves = spec.split(operands)
    vectors = frozenset(i for i, x in enumerate(scalars) if x.ndim > len(runs))
    length = max((scalars[i].shape[-1] for i in vectors), default=0)
    kernels = {x: plan.Kernel(x.program, spec.writes, spec.tables, vectors) for x in set(bodies)}
    targets = {body: compiler.target(kernel) for body, kernel in kernels.items()}
    if None in targets.values() or 0 in runs:
        return None
    arrays, sums = [list(leaf) for leaf in leaves], [jnp.zeros((*runs, 1), bodies[0].dtype)]
    for target, members in _calls([targets[body] for body in bodies], bodies, spec):
        kernel, pieces = kernels[bodies[members[0]]], []
        for leaf, i in enumerate(members):
            table_rows = leaves[i][min(spec.tables)].shape[len(runs)] if spec.tables else None
            pieces += plan.cut(leaf, spec.positions[i], bodies[i].shape, table_rows)
        given: list[Any] = [plan.encode(pieces, math.prod(runs), length), when, ids]
        given += [scalars[i] for i in kernel.scalars]
        slots = [(i, place) for i in members for place in kernel.arrays]
        written = {len(given) + n: slot for n, slot in enumerate(slots) if slot[1] in spec.writes}
        given += [leaves[i][place] for i, place in slots]
        if not spec.writes:
            each_task = jax.ShapeDtypeStruct((*runs, len(pieces)), bodies[0].dtype)
            sums.append(jax.ffi.ffi_call(target, each_task)(*given))
            continue
        aliases = {operand: result for result, operand in enumerate(written)}
        types = [jax.typeof(given[operand]) for operand in written]
        results = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(*given)
        for (i, place), x in zip(written.values(), results, strict=True):
            arrays[i][place] = x
    if not spec.writes:
        return [jnp.concatenate(sums, -1).sum(-1)]
    return [leaf[place] for leaf in arrays for place in spec.writes]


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
