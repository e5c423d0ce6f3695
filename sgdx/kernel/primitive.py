"""The JAX primitive for a pass. Only its lowering for one CPU device is not the jaxprs' own."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from sgdx.kernel import plan, support
from sgdx.kernel.portable import Pass, through_xla

# A leaf this large has a call to itself, which can start as soon as its gradient is there.
LARGE = 2**16
_LEAVES_A_CALL = 32

pass_p = Primitive("sgdx_pass")
pass_p.multiple_results = True


def _portable(*operands: Array, spec: Pass, bodies: Sequence[Any], runs: Any) -> list[Array]:
    # Jitted, so that leaves of one shape are lowered once.
    functions = {body: jax.jit(jaxpr_as_fun(body.jaxpr)) for body in set(bodies)}
    function = functools.partial(through_xla, spec, [functions[body] for body in bodies])
    for _ in runs:
        function = jax.vmap(function)  # type: ignore[assignment]
    return function(*operands)


@pass_p.def_impl
def _eagerly(*operands: Array, **params: Any) -> list[Array]:
    """Reached only under `jax.disable_jit`."""
    return _portable(*operands, **params)


@pass_p.def_abstract_eval
def _shapes(*avals: Any, spec: Pass, bodies: Sequence[Any], runs: Any) -> list[Any]:
    if not spec.writes:
        return [jax.core.ShapedArray(runs, jnp.result_type(*{body.dtype for body in bodies}))]
    return [leaf[place] for leaf in spec.split(avals)[3] for place in spec.writes]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def function(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        return _portable(*(given.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _vmap(operands: Sequence[Any], axes: Sequence[Any], runs: Any, **params: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    if isinstance(size, int) and not any(jax.typeof(x).sharding.mesh.size > 1 for x in operands):
        operands = [
            jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        results = pass_p.bind(*operands, runs=(size, *runs), **params)
    else:
        results = jax.vmap(functools.partial(_portable, runs=runs, **params), tuple(axes))(
            *operands
        )
    return results, [0] * len(results)


def _natively(*operands: Array, spec: Pass, bodies: Sequence[Any], runs: Any) -> list[Array]:
    """Native calls: one for each large leaf, and one for many small leaves of one program."""
    from sgdx.kernel import compiler

    when, ids, scalars, leaves = spec.split(operands)
    vectors = frozenset(i for i, x in enumerate(scalars) if x.ndim > len(runs))
    kernels = {
        body: plan.Kernel(body.program, spec.writes, spec.tables, vectors) for body in bodies
    }
    targets = {body: compiler.target(kernel) for body, kernel in kernels.items()}
    if None in targets.values() or 0 in runs:
        return _portable(*operands, spec=spec, bodies=bodies, runs=runs)

    def call(members: list[int]) -> dict[int, Sequence[Array]]:
        kernel, pieces = kernels[bodies[members[0]]], []
        for leaf, i in enumerate(members):
            table_rows = leaves[i][min(spec.tables)].shape[len(runs)] if spec.tables else None
            pieces += plan.cut(leaf, spec.positions[i], bodies[i].shape, table_rows)
        length = max((scalars[i].shape[-1] for i in vectors), default=0)
        first = [plan.encode(pieces, math.prod(runs), length), when, ids]
        first += [scalars[i] for i in kernel.scalars]
        places = kernel.arrays
        given = first + [leaves[i][place] for i in members for place in places]
        written = [
            len(first) + leaf * len(places) + places.index(place)
            for leaf in range(len(members))
            for place in spec.writes
        ]
        partial_sums = jax.ShapeDtypeStruct((*runs, len(pieces)), bodies[members[0]].dtype)
        results = jax.ffi.ffi_call(
            str(targets[bodies[members[0]]]),
            [jax.typeof(given[i]) for i in written] or [partial_sums],
            input_output_aliases={operand: result for result, operand in enumerate(written)},
        )(*given)
        each = len(spec.writes)
        return (
            {i: results[n * each : (n + 1) * each] for n, i in enumerate(members)}
            if each
            else {members[0]: results}
        )

    groups = defaultdict(list)
    for i, body in enumerate(bodies):
        size = math.prod(body.shape)
        # A sum waits for every gradient anyway.
        own_call = size >= LARGE and spec.writes
        if size:
            groups[targets[body], i if own_call else None].append(i)
    results: dict[int, Sequence[Array]] = {}
    for members in groups.values():
        for start in range(0, len(members), _LEAVES_A_CALL):
            results |= call(members[start : start + _LEAVES_A_CALL])
    if not spec.writes:
        dtype = jnp.result_type(*{body.dtype for body in bodies})
        parts: list[Any] = [
            np.zeros((*runs, 1), dtype),
            *(x.astype(dtype) for (x,) in results.values()),
        ]
        return [jnp.concatenate(parts, -1).sum(-1)]
    unchanged = [[leaf[place] for place in spec.writes] for leaf in leaves]
    return [x for i, arrays in enumerate(unchanged) for x in results.get(i, arrays)]


def _lower_for_cpu(ctx: Any, *operands: Any, **params: Any) -> Any:
    function = _natively if support.is_supported(ctx.module_context) else _portable
    return mlir.lower_fun(function)(ctx, *operands, **params)


ad.primitive_jvps[pass_p] = _jvp
batching.primitive_batchers[pass_p] = _vmap
mlir.register_lowering(pass_p, mlir.lower_fun(_portable))
mlir.register_lowering(pass_p, _lower_for_cpu, platform="cpu")
