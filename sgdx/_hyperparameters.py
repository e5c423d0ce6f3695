"""Hyperparameters as users give them, and their values at one step."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from sgdx import _checks
from sgdx._rule import Decay, Rule

Schedule: TypeAlias = Callable[[Any], Any]
Hyperparameter: TypeAlias = ArrayLike | Schedule

# The parameters of a rule that the engine fills in.
_FILLED = ("lr", "t", "w")


class _ConstantDecay(NamedTuple):
    value: float
    rest: float


def as_float(x: Any) -> Array:
    """In the widest float type that JAX is set to use."""
    return jnp.asarray(x, dtype=float)


def value_at(hyperparameter: Any, count: Array, name: str = "a hyperparameter") -> Array:
    if not callable(hyperparameter):
        return as_float(hyperparameter)
    # optax's schedules multiply the integer count by floats.
    with jax.numpy_dtype_promotion("standard"):
        value = as_float(hyperparameter(count))
    if value.ndim != 0:
        raise ValueError(f"the schedule for {name} must give a scalar, not shape {value.shape}")
    return value


def prepare(rule: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check a rule's hyperparameters, and take each 1 − β while β is still a double."""
    takes = [name for name in list(signature(rule.function).parameters)[2:] if name not in _FILLED]
    if set(takes) != set(given) or not set(takes).issuperset(rule.decays):
        raise TypeError(
            f"the rule {rule.name} takes {takes}, with the decays {list(rule.decays)}, "
            f"but was given {list(given)}"
        )
    prepared = dict(given)
    for name, value in given.items():
        if name in rule.decays:
            _checks.check_hyperparameters(_checks.DECAY, **{name: value})
            if isinstance(value, float):
                prepared[name] = _ConstantDecay(float(value), 1 - float(value))
        elif not isinstance(value, bool):
            allowed = _checks.NON_NEGATIVE if name == "eps" else _checks.FINITE
            _checks.check_hyperparameters(allowed, **{name: value})
    return prepared


def _decay_at(given: Any, count: Array, log_product: Array, name: str) -> tuple[Decay, Array]:
    """β at one step, and the log of the product of all βs so far as (sum, lost to rounding)."""
    if isinstance(given, _ConstantDecay):
        value, rest = map(as_float, given)
    else:
        value = value_at(given, count, name)
        rest = 1 - value
    before, lost = as_float(log_product)
    # Kahan's summation: in plain float32, a million terms of 1e-6 add up percents off.
    term = jnp.log1p(-jnp.minimum(rest, 1 - jnp.finfo(rest.dtype).epsneg)) + lost
    total = before + term
    after = jnp.stack([total, term - (total - before)]).astype(log_product.dtype)
    return Decay(value, rest, -1 / jnp.expm1(total)), after


def evaluate(
    rule: Rule, prepared: Mapping[str, Any], count: Array, log_products: Mapping[str, Array]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The keywords for a rule after `count` steps, and the log products one step on."""
    values: dict[str, Any] = {"t": as_float(count) + 1}
    after = {}
    for name, given in prepared.items():
        if name in rule.decays:
            now, after[name] = _decay_at(given, count, log_products[name], name)
            coming, _ = _decay_at(given, optax.safe_increment(count), after[name], name)
            values[name] = now._replace(next=coming)
        else:
            values[name] = given if isinstance(given, bool) else value_at(given, count, name)
    if "eps" in values:
        # With ε = 0, a gradient of 0 must still give a step of 0.
        values["eps"] = values["eps"] + jnp.finfo(values["eps"].dtype).tiny
    return values, after


def log_products_after(rule: Rule, prepared: Mapping[str, Any], count: Array) -> dict[str, Array]:
    """The log products that a run would hold after `count` steps."""

    def advance(n: Array, log_products: dict[str, Array]) -> dict[str, Array]:
        return evaluate(rule, prepared, n, log_products)[1]

    start = {name: jnp.zeros(2) for name in rule.decays}
    return jax.lax.fori_loop(jnp.zeros_like(count), count, advance, start)
