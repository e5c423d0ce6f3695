"""The JAX primitive for a pass. Only its lowering for one CPU device is not the jaxprs' own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from sgdx.kernel import cost, support
from sgdx.kernel.portable import Pass, Runs, through_xla
from sgdx.kernel.program import Body

# Its parameters are a `Pass`, a `Body` for each leaf, and the `Runs` of `vmap`.
pass_p = Primitive("sgdx_pass")
pass_p.multiple_results = True


def _portable(*operands: Array, spec: Pass, bodies: Sequence[Body], runs: Runs) -> list[Array]:
    # Jitted, so that leaves of one shape are lowered once.
    functions = {body: jax.jit(jaxpr_as_fun(body.jaxpr)) for body in set(bodies)}
    function = functools.partial(through_xla, spec, [functions[body] for body in bodies])
    axes = [0 if i in runs.mapped or i >= spec.first_array else None for i in range(len(operands))]
    for _ in runs.shape:
        function = jax.vmap(function, tuple(axes))  # type: ignore[assignment]
    return function(*operands)


@pass_p.def_impl
def _eagerly(*operands: Array, **params: Any) -> list[Array]:
    """Reached only under `jax.disable_jit`."""
    return _portable(*operands, **params)


@pass_p.def_abstract_eval
def _shapes(*avals: Any, spec: Pass, bodies: Sequence[Body], runs: Runs) -> list[Any]:
    if not spec.writes:
        return [jax.core.ShapedArray(runs.shape, bodies[0].dtype) for _ in spec.outputs]
    return [leaf[place] for leaf in spec.split(avals)[3] for place in spec.writes]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def function(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        return _portable(*(given.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _vmap(
    operands: Sequence[Any], axes: Sequence[Any], spec: Pass, bodies: Sequence[Body], runs: Runs
) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    if not isinstance(size, int) or any(jax.typeof(x).sharding.mesh.size > 1 for x in operands):
        function = functools.partial(_portable, spec=spec, bodies=bodies, runs=runs)
        results = jax.vmap(function, tuple(axes))(*operands)
        return results, [0] * len(results)
    mapped = runs.mapped | {i for i in range(spec.first_array) if axes[i] is not None}

    def with_all_axes(place: int, x: Array) -> Array:
        if place < spec.first_array and place not in mapped:
            return x
        if axes[place] is None:
            return lax.broadcast(x, (size,))
        x = jnp.moveaxis(x, axes[place], 0)
        if place in mapped - runs.mapped:
            return jnp.moveaxis(lax.broadcast(x, runs.shape), len(runs.shape), 0)
        return x

    operands = [with_all_axes(place, x) for place, x in enumerate(operands)]
    results = pass_p.bind(
        *operands, spec=spec, bodies=bodies, runs=Runs((size, *runs.shape), mapped)
    )
    return results, [0] * len(results)


def _natively(*operands: Array, spec: Pass, bodies: Sequence[Body], runs: Runs) -> list[Array]:
    try:
        # Here, so that LLVM is loaded only where it is used.
        from sgdx.kernel.calls import native_calls

        found = native_calls(spec, bodies, runs, operands)
    except (ImportError, OSError) as error:
        support.warn_once(f"llvmlite does not work here ({error})")
        found = None
    return _portable(*operands, spec=spec, bodies=bodies, runs=runs) if found is None else found


def _lower_for_cpu(ctx: Any, *operands: Any, spec: Pass, bodies: Sequence[Body], runs: Runs) -> Any:
    is_native = cost.native_pays(spec, bodies, runs) and support.is_supported(ctx.module_context)
    lower = mlir.lower_fun(_natively if is_native else _portable)
    return lower(ctx, *operands, spec=spec, bodies=bodies, runs=runs)


ad.primitive_jvps[pass_p] = _jvp
batching.primitive_batchers[pass_p] = _vmap
mlir.register_lowering(pass_p, mlir.lower_fun(_portable))
mlir.register_lowering(pass_p, _lower_for_cpu, platform="cpu")
