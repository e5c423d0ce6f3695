"""Helpers for code that reads jaxprs: which equations are calls, and how to rebind or rewrite one.

JAX plans to turn on `jax_custom_jvp3`, `jax_custom_vjp3`, `jax_remat3` and `jax_scan3`. Under them,
those operations all share one primitive, whose parameter is an object that describes the operation.
To handle both forms, use `name(eqn)` and `params(eqn)`, not `eqn.primitive.name` and `eqn.params`.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

_Jaxpr = TypeVar("_Jaxpr", bound=Jaxpr | ClosedJaxpr)
_Replace: TypeAlias = Callable[[JaxprEqn], JaxprEqn]

# Calls that compute their body, and are differentiated as their body is.
PLAIN_CALLS = frozenset({"jit", "closed_call"})
# All calls that compute their body, including those with their own rules for differentiation.
CALLS = PLAIN_CALLS | {"checkpoint", "custom_jvp_call", "custom_vjp_call"}
COPIES = {"copy", "stop_gradient", "name", "reshard"}
ELEMENTWISE = set(
    """abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter
    not or pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor""".split()  # noqa: SIM905
)

# The parameter in which the shared primitive keeps its object.
_OBJECT = "_prim"
# The name that this module gives to each class of object, or to a primitive.
_NAMES = {
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
    "Scan3": "scan",
    "remat2": "checkpoint",
}


def name(eqn: JaxprEqn) -> str:
    """The name of an equation's operation, the same in every release and setting of JAX."""
    found = type(eqn.params[_OBJECT]).__name__ if _OBJECT in eqn.params else eqn.primitive.name
    return _NAMES.get(found, found)


def params(eqn: JaxprEqn) -> Mapping[str, Any]:
    """The parameters of an equation's operation."""
    return eqn.params[_OBJECT].params if _OBJECT in eqn.params else eqn.params


def body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr from a call's operands to its results; None if the equation is not in `CALLS`."""
    if name(eqn) not in CALLS:
        return None
    given = params(eqn)
    found = given.get("jaxpr", given.get("call_jaxpr")) or given["traced"].jaxpr
    found = found if isinstance(found, ClosedJaxpr) else ClosedJaxpr(found, ())
    # A call with a custom derivative may have extra operands, which only the derivative reads.
    return found if len(found.in_avals) == len(eqn.invars) else None


def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's operands or results have the same rank in its body."""
    return sum(var.aval.ndim == aval.ndim for var, aval in zip(outer, inner, strict=True))


def bind(eqn: JaxprEqn, operands: Sequence[object]) -> Sequence[jax.Array]:
    """Apply an equation's operation to other operands, and return its results."""
    given = eqn.primitive.get_bind_params(eqn.params)
    # jax 0.8 returns a call's functions separately from its parameters.
    functions, given = given if isinstance(given, tuple) else ((), given)
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *operands, **given)
    return result if eqn.primitive.multiple_results else [result]


def rewrite(jaxpr: _Jaxpr, replace: _Replace) -> _Jaxpr:
    """A jaxpr with `replace` applied to each equation, inside calls, loops and branches too.

    A replacement must keep the types and effects. If nothing is replaced, the result is `jaxpr`.
    """
    if isinstance(jaxpr, Jaxpr):
        eqns = [replace(_rewrite_bodies(eqn, replace)) for eqn in jaxpr.eqns]
        return jaxpr if _same(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)
    inner = rewrite(jaxpr.jaxpr, replace)
    return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)


def names_in(jaxpr: ClosedJaxpr) -> set[str]:
    """The names of a jaxpr's operations, inside calls, loops and branches too."""
    found = set()

    def note(eqn: JaxprEqn) -> JaxprEqn:
        found.add(name(eqn))
        return eqn

    rewrite(jaxpr, note)
    return found


def current_trace() -> object:
    """A value that equals another only if both were taken in the same trace."""
    # In jax 0.8 this is not yet in `jax.extend`.
    module: Any = core if hasattr(core, "get_opaque_trace_state") else jax.core
    return module.get_opaque_trace_state(None)


def _rewrite_param(value: object, replace: _Replace) -> object:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return rewrite(value, replace)
    if isinstance(value, jax.stages.Traced):
        jaxpr = rewrite(value.jaxpr, replace)
        return value if jaxpr is value.jaxpr else _retrace(value, jaxpr)
    if type(value) is tuple:
        items = tuple(_rewrite_param(x, replace) for x in value)
        return value if _same(items, value) else items
    return value


def _rewrite_bodies(eqn: JaxprEqn, replace: _Replace) -> JaxprEqn:
    old = params(eqn)
    new = {key: _rewrite_param(value, replace) for key, value in old.items()}
    if _same([*new.values()], [*old.values()]):
        return eqn
    if _OBJECT not in eqn.params:
        return eqn.replace(params=new)
    # The object has each of its parameters as an attribute too.
    operation = copy.copy(eqn.params[_OBJECT])
    vars(operation).update(new, params=new)
    return eqn.replace(params=eqn.params | {_OBJECT: operation})


def _retrace(traced: jax.stages.Traced, jaxpr: ClosedJaxpr) -> jax.stages.Traced:
    """A traced function with the signature of `traced`, and `jaxpr` as its body."""

    def function(*args: object) -> object:
        return traced.out_tree.unflatten(core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))

    return jax.jit(function).trace(*traced.in_avals[0])


def _same(new: Sequence[object], old: Sequence[object]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
