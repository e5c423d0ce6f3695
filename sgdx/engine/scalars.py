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
from sgdx.rules.rule import Decay, Rule

Schedule: TypeAlias = Callable[[Any], Any]
Hyperparameter: TypeAlias = ArrayLike | Schedule

# The parameters of a rule that the engine fills in.
_FILLED = ("lr", "t", "w", "weight_decay", "norm_of")


class Held(NamedTuple):
    """A decay rate as other libraries take it: as if it always had, and will have, its value."""

    beta: Any


class _Constant(NamedTuple):
    """β, and 1 − β taken while β is still a double."""

    value: float
    rest: float


def as_float(x: Any) -> Array:
    """In the widest float type that JAX is set to use."""
    return jnp.asarray(x, dtype=float)


def narrowed(values: Any, dtype: Any) -> Any:
    """Scalars at the width of a leaf's arithmetic."""
    return jax.tree.map(lambda x: x.astype(jnp.finfo(dtype).dtype), values)


def value_at(hyperparameter: Any, count: Array, name: str = "a hyperparameter") -> Array:
    if not callable(hyperparameter):
        return as_float(hyperparameter)
    if jnp.ndim(count):
        return jax.vmap(lambda count: value_at(hyperparameter, count, name))(count)
    # optax's schedules multiply the integer count by floats.
    with jax.numpy_dtype_promotion("standard"):
        value = as_float(hyperparameter(count))
    if value.ndim != 0:
        raise ValueError(f"the schedule for {name} must give a scalar, not shape {value.shape}")
    return value


def prepare(rule: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """A rule's hyperparameters, checked."""
    parameters = list(signature(rule.function).parameters.values())[2:]
    takes = {p.name: p.default is p.empty for p in parameters if p.name not in _FILLED}
    required = {name for name, is_required in takes.items() if is_required}.union(rule.decays)
    if not required <= given.keys() <= takes.keys():
        raise TypeError(
            f"the rule {rule.name} takes {list(takes)}, with the decays {list(rule.decays)}, "
            f"but was given {list(given)}"
        )
    prepared = dict(given)
    for name, value in given.items():
        if name in rule.decays:
            prepared[name] = _prepare_decay(name, value)
        elif not isinstance(value, bool):
            allowed = _checks.NON_NEGATIVE if name.startswith("eps") else _checks.FINITE
            _checks.check_hyperparameters(allowed, **{name: value})
    return prepared


def _prepare_decay(name: str, beta: Any) -> Any:
    if isinstance(beta, Held):
        return Held(_prepare_decay(name, beta.beta))
    _checks.check_hyperparameters(_checks.DECAY, **{name: beta})
    return _Constant(float(beta), 1 - float(beta)) if isinstance(beta, int | float) else beta


def switches(prepared: Mapping[str, Any]) -> dict[str, bool]:
    """The hyperparameters that a rule gets as Python bools."""
    return {name: value for name, value in prepared.items() if isinstance(value, bool)}


def with_products(rule: Rule, prepared: Mapping[str, Any]) -> list[str]:
    """The decay rates of which the state keeps the product, in its order."""
    return [name for name in rule.decays if not isinstance(prepared[name], Held)]


def _beta(given: Any, count: Array, name: str) -> tuple[Array, Array, Array]:
    """β, 1 − β and log β."""
    if isinstance(given, _Constant):
        value, rest = map(as_float, given)
    else:
        value = value_at(given, count, name)
        rest = 1 - value
    return value, rest, jnp.log1p(-jnp.minimum(rest, 1 - jnp.finfo(rest.dtype).epsneg))


def _correction(log_product: Array) -> Array:
    """1 / (1 − eˣ). This form has no cancellation either, and costs XLA half of `expm1`."""
    return 0.5 - 0.5 / jnp.tanh(log_product / 2)


def _steady(given: Any, count: Array, t: Array, name: str) -> tuple[Decay, Array]:
    """β with the correction 1 / (1 − βᵗ), and t log β."""
    value, rest, log = _beta(given, count, name)
    coming = Decay(value, rest, _correction((t + 1) * log))
    return Decay(value, rest, _correction(t * log), coming), jnp.stack([t * log, 0 * t])


def _changing(given: Any, count: Array, log_product: Array, name: str) -> tuple[Decay, Array]:
    """β at one step, and the log of the product of all βs so far as (sum, lost to rounding)."""
    value, rest, log = _beta(given, count, name)
    # A run whose count has been set to 0 starts again.
    before, lost = (jnp.where(count == 0, 0, x) for x in as_float(log_product))
    # Kahan's summation: in plain float32, a million terms of 1e-6 add up percents off.
    total = before + (log + lost)
    after = jnp.stack([total, (log + lost) - (total - before)])
    return Decay(value, rest, _correction(total)), after


def evaluate(
    rule: Rule, prepared: Mapping[str, Any], count: Array, own: Array, log_products: Array | None
) -> tuple[dict[str, Any], Array | None]:
    """A rule's numeric keywords after `count` steps, and the log products one step on.

    `own` is the count again or, where each leaf counts its own steps, a vector of those.
    """
    # From the new count, so that XLA need not keep a copy of the old one.
    t = as_float(optax.safe_increment(own))
    values: dict[str, Any] = {"t": t}
    kept, after = with_products(rule, prepared), {}
    for name, given in prepared.items():
        if isinstance(given, Held | _Constant):
            beta = given.beta if isinstance(given, Held) else given
            values[name], after[name] = _steady(beta, count, t, name)
        elif name in rule.decays:
            assert log_products is not None
            now, after[name] = _changing(given, own, log_products[kept.index(name)], name)
            coming, _ = _changing(given, optax.safe_increment(own), after[name], name)
            values[name] = now._replace(next=coming)
        elif not isinstance(given, bool):
            values[name] = value_at(given, count, name)
    if "eps" in values:
        # With ε = 0, a gradient of 0 must still give a step of 0.
        values["eps"] = values["eps"] + jnp.finfo(values["eps"].dtype).tiny
    if log_products is None:
        return values, None
    return values, jnp.stack([after[name] for name in kept]).astype(log_products.dtype)
