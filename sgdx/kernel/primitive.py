"""The JAX primitive for a pass, with its rules for differentiation, `vmap` and lowering.

It is a primitive so that the choice between the native loop and XLA can wait until lowering, when
the platform and the batch axes are known.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from sgdx.kernel import cost, support
from sgdx.kernel.portable import BatchAxes, PassSpec, through_xla
from sgdx.kernel.program import Body

# One for each leaf. The primitive's parameters are `spec`, `bodies` and `batch`.
_Bodies: TypeAlias = Sequence[Body]

pass_p = Primitive("sgdx_pass")
pass_p.multiple_results = True


def _portable(*operands: Array, spec: PassSpec, bodies: _Bodies, batch: BatchAxes) -> list[Array]:
    # Jitted, so that leaves of one shape are lowered once.
    jitted = {body: jax.jit(jaxpr_as_fun(body.jaxpr)) for body in set(bodies)}
    run: Callable[..., list[Array]]
    run = functools.partial(through_xla, spec, [jitted[body] for body in bodies])
    axes = [0 if i in batch.batched else None for i in range(spec.first_array)]
    axes += [0] * len(operands[spec.first_array :])
    for _ in batch.shape:
        run = jax.vmap(run, tuple(axes))
    return run(*operands)


def _native(*operands: Array, spec: PassSpec, bodies: _Bodies, batch: BatchAxes) -> list[Array]:
    try:
        # Imported here, so that LLVM is loaded only if it is used.
        from sgdx.kernel.calls import native_calls

        if (results := native_calls(spec, bodies, batch, operands)) is not None:
            return results
    except (ImportError, OSError) as error:
        support.warn_once(f"llvmlite does not work here ({error})")
    return _portable(*operands, spec=spec, bodies=bodies, batch=batch)


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: Any) -> Any:
    pays = cost.native_pays(params["spec"], params["bodies"], params["batch"])
    run = _native if pays and support.is_supported(ctx.module_context) else _portable
    return mlir.lower_fun(run)(ctx, *operands, **params)


def _abstract_eval(
    *avals: ShapedArray, spec: PassSpec, bodies: _Bodies, batch: BatchAxes
) -> list[ShapedArray]:
    if not spec.writes:
        return [ShapedArray(batch.shape, bodies[0].dtype)] * spec.num_outputs
    *_, leaves = spec.split(avals)
    return [leaf[i] for leaf in leaves for i in spec.writes]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], **params: Any
) -> tuple[list[Array], list[Array]]:
    nonzero = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def function(*values: Array) -> list[Array]:
        given = dict(zip(nonzero, values, strict=True))
        return _portable(*(given.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(function, [primals[i] for i in nonzero], [tangents[i] for i in nonzero])


def _vmap(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    spec: PassSpec,
    bodies: _Bodies,
    batch: BatchAxes,
) -> tuple[list[Array], list[int]]:
    """Bind the primitive again with one more batch axis, unless it is symbolic or on a mesh."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    if not isinstance(size, int) or any(jax.typeof(x).sharding.mesh.size > 1 for x in operands):
        function = functools.partial(_portable, spec=spec, bodies=bodies, batch=batch)
        results = jax.vmap(function, tuple(axes))(*operands)
        return results, [0] * len(results)
    batched = batch.batched | {i for i in range(spec.first_array) if axes[i] is not None}

    def with_batch_axes(i: int, x: Array, axis: int | None) -> Array:
        if i < spec.first_array and i not in batched:
            return x
        if axis is None:
            return lax.broadcast(x, (size,))
        x = jnp.moveaxis(x, axis, 0)
        if i in batched - batch.batched:
            # An operand has all the batch axes or none, so this one needs the inner axes too.
            return jnp.moveaxis(lax.broadcast(x, batch.shape), len(batch.shape), 0)
        return x

    operands = [with_batch_axes(i, x, axes[i]) for i, x in enumerate(operands)]
    outer = BatchAxes((size, *batch.shape), batched)
    results = pass_p.bind(*operands, spec=spec, bodies=bodies, batch=outer)
    return results, [0] * len(results)


pass_p.def_impl(_portable)  # reached only under `jax.disable_jit`
pass_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[pass_p] = _jvp
batching.primitive_batchers[pass_p] = _vmap
mlir.register_lowering(pass_p, mlir.lower_fun(_portable))
mlir.register_lowering(pass_p, _lower_for_cpu, platform="cpu")
