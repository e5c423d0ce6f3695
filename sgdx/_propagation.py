"""Keeps an array's sharding as it is on an automatic mesh, where tracing cannot see it.

There the compiler spreads each sharding to neighbouring arrays, and nothing holds a replicated axis
in place. Shardy has a barrier that shardings cross in one direction only. JAX does not offer it.
"""

from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

# The values of Shardy's `PropagationDirection`.
_FORWARD, _BACKWARD = 1, 2


def is_shared(mesh: Any) -> bool:
    """Whether it is left to JAX to share arrays out among several devices."""
    return mesh.size > 1 and not mesh.manual_axes


def varying_axes(x: object) -> frozenset[str]:
    """The axes of a `shard_map` along which devices may hold different values."""
    kind: Any = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def unaffected_by_uses(x: Array) -> Array:
    """`x`, for uses whose shardings must not spread back to it."""
    return _barrier_p.bind(x, direction=_FORWARD) if _is_automatic(x) else x


def sharded_by_uses(x: Array) -> Array:
    """`x`, for uses that its own sharding must not spread to."""
    return _barrier_p.bind(x, direction=_BACKWARD) if _is_automatic(x) else x


def sharded_like(old: Array, new: Array) -> Array:
    """`new`, sharded as `old` is, however it was computed. They have one shape."""
    sharding = jax.typeof(old).sharding
    if sharding.mesh.explicit_axes:
        new = jax.sharding.reshard(new, sharding)
    return lying_like(old, sharded_by_uses(new)) if _is_automatic(old) else new


def lying_like(old: Array, new: Array) -> Array:
    """`new`, to which `old`'s sharding spreads on an automatic mesh. They have one shape.

    The results of a conditional need this. Without it, XLA for GPUs replicates them.
    """
    if not isinstance(old, jax.core.Tracer) or not _is_automatic(old) or not old.ndim:
        return new
    # A select passes the sharding on. XLA can fold it away only once shardings have spread.
    never = _barrier_p.bind(np.False_, direction=_FORWARD)
    return lax.select(never, old.astype(new.dtype), new)


def _is_automatic(x: Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return bool(mesh.auto_axes) and is_shared(mesh)


def _lower(ctx: mlir.LoweringRuleContext, x: ir.Value, direction: int) -> list[ir.Value]:
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return [x]
    allowed = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), direction)
    return [sdy.propagation_barrier(x, allowed)]


def _transpose(cotangent: Array, x: object, direction: int) -> list[Array]:
    return [cotangent]


_barrier_p = Primitive("sgdx_propagation_barrier")
_barrier_p.def_impl(lambda x, direction: x)
_barrier_p.def_abstract_eval(lambda x, direction: x)
ad.deflinear2(_barrier_p, _transpose)
batching.defvectorized(_barrier_p)
mlir.register_lowering(_barrier_p, _lower)
