"""Which of JAX's primitives are calls, where their bodies are, and how to apply one again.

With `jax_custom_jvp3`, `jax_custom_vjp3`, `jax_remat3` and `jax_scan3`, which JAX means to turn on,
these calls all become one primitive that holds an object. This module makes both forms look alike,
so use `name(eqn)` and `params(eqn)` in place of `eqn.primitive.name` and `eqn.params`.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# Calls that have their body's value and its derivative.
PLAIN_CALLS = frozenset({"jit", "closed_call"})
# Calls that have their body's value. The others have their own rules for derivatives.
CALLS = PLAIN_CALLS | {"checkpoint", "custom_jvp_call", "custom_vjp_call"}

# The parameter that holds the object, and the usual name for each class of object or primitive.
_OBJECT = "_prim"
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
    # A custom derivative may have operands that only its rules read.
    return found if len(found.in_avals) == len(eqn.invars) else None


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of an equation's operation on other operands."""
    given: Any = eqn.primitive.get_bind_params(eqn.params)
    # jax 0.8 passes the functions of a call apart from its parameters.
    functions, given = given if isinstance(given, tuple) else ((), given)
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *operands, **given)
    return result if eqn.primitive.multiple_results else [result]


def rewrite(value: Any, replace: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """A jaxpr with `replace` applied to each equation, in every call, loop and branch too.

    A replacement must have the same types and effects. If none differs, the result is `value`
    itself. `value` may also be any parameter of an equation.
    """
    if isinstance(value, Jaxpr):
        eqns = [replace(_rewrite_bodies(eqn, replace)) for eqn in value.eqns]
        return value if _same(eqns, value.eqns) else value.replace(eqns=eqns)
    if isinstance(value, ClosedJaxpr):
        jaxpr = rewrite(value.jaxpr, replace)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, jax.stages.Traced):
        jaxpr = rewrite(value.jaxpr, replace)
        return value if jaxpr is value.jaxpr else _retrace(value, jaxpr)
    if type(value) is tuple:
        items = tuple(rewrite(x, replace) for x in value)
        return value if _same(items, value) else items
    return value


def _rewrite_bodies(eqn: JaxprEqn, replace: Callable[[JaxprEqn], JaxprEqn]) -> JaxprEqn:
    old = params(eqn)
    new = {key: rewrite(value, replace) for key, value in old.items()}
    if _same([*new.values()], [*old.values()]):
        return eqn
    if _OBJECT not in eqn.params:
        return eqn.replace(params=new)
    # The object has each of its parameters as an attribute too.
    operation = copy.copy(eqn.params[_OBJECT])
    vars(operation).update(new, params=new)
    return eqn.replace(params=eqn.params | {_OBJECT: operation})


def _retrace(traced: Any, jaxpr: ClosedJaxpr) -> jax.stages.Traced:
    """A traced function with the signature of `traced`, and `jaxpr` as its body."""

    def function(*args: Any) -> Any:
        return traced.out_tree.unflatten(core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))

    return jax.jit(function).trace(*traced.in_avals[0])


def _same(new: Sequence[object], old: Sequence[object]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
