"""Hyperparameters as users give them, and their values at one step."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx import _checks, _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.counting import incremented
from sgdx.rules.rule import Decay, Rule

Schedule: TypeAlias = Callable[[Any], ArrayLike]
Hyperparameter: TypeAlias = ArrayLike | Schedule
# The hyperparameters that a rule gets as Python bools.
Switches: TypeAlias = tuple[tuple[str, bool], ...]
# The others at one step, by name: each an array or a `Decay`.
Values: TypeAlias = dict[str, Any]

# The parameters of a rule that the engine fills in.
_FILLED = ("lr", "t", "w", "weight_decay", "norm_of")


class Held(NamedTuple):
    """A decay rate whose bias correction is 1 − βᵗ even if β changes, as in other libraries."""

    beta: "Prepared"


class _Constant(NamedTuple):
    """β, and 1 − β taken while β is still a double."""

    value: float
    rest: float


Prepared: TypeAlias = Hyperparameter | Held | _Constant


def as_float(x: ArrayLike) -> Array:
    """In the widest float type that JAX is set to use."""
    return jnp.asarray(x, dtype=float)


def narrowed(values: PyTree, dtype: np.dtype) -> Any:
    """Scalars at the width of a leaf's arithmetic."""
    return jax.tree.map(lambda x: x.astype(jnp.finfo(dtype).dtype), values)


def value_at(hyperparameter: Hyperparameter, count: Array, name: str = "a hyperparameter") -> Array:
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


def prepare(rule: Rule, given: Mapping[str, Prepared]) -> dict[str, Prepared]:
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


def _prepare_decay(name: str, beta: Prepared) -> Prepared:
    if isinstance(beta, Held):
        return Held(_prepare_decay(name, beta.beta))
    _checks.check_hyperparameters(_checks.DECAY, **{name: beta})
    return _Constant(float(beta), 1 - float(beta)) if isinstance(beta, int | float) else beta


def switches(prepared: Mapping[str, Prepared]) -> Switches:
    return tuple((name, value) for name, value in prepared.items() if isinstance(value, bool))


def with_products(rule: Rule, prepared: Mapping[str, Prepared]) -> list[str]:
    """The decay rates of which the state keeps the product, in its order."""
    return [name for name in rule.decays if not isinstance(prepared[name], Held)]


def _beta(given: Prepared, count: Array, name: str) -> tuple[ArrayLike, ArrayLike]:
    """β and 1 − β."""
    if isinstance(given, Held):
        return _beta(given.beta, count, name)
    if isinstance(given, _Constant):
        return given
    value = value_at(given, count, name)
    return value, 1 - value


def log_decay(rest: Array) -> Array:
    """log β from 1 − β, kept finite at β = 0."""
    return jnp.log1p(-jnp.minimum(rest, 1 - jnp.finfo(rest.dtype).epsneg))


def _correction(log_product: Array) -> Array:
    """1 / (1 − eˣ). This form has no cancellation either, and costs XLA half of `expm1`."""
    return 0.5 - 0.5 / jnp.tanh(log_product / 2)


@jax.jit
def _steady(beta: tuple[ArrayLike, ArrayLike], t: Array) -> tuple[Decay, Array]:
    """β with the correction 1 / (1 − βᵗ), and t log β."""
    value, rest = map(as_float, beta)
    log = log_decay(rest)
    coming = Decay(value, rest, _correction((t + 1) * log))
    return Decay(value, rest, _correction(t * log), coming), jnp.stack([t * log, 0 * t])


@jax.jit
def _changing(
    beta: tuple[ArrayLike, ArrayLike], count: Array, log_product: Array
) -> tuple[Decay, Array]:
    """β at one step, and the log of the product of all βs so far as (sum, lost to rounding)."""
    value, rest = map(as_float, beta)
    log = log_decay(rest)
    # A run whose count has been set to 0 starts again.
    before, lost = (jnp.where(count == 0, 0, x) for x in as_float(log_product))
    # Kahan's summation: in plain float32, a million terms of 1e-6 add up percents off.
    total = before + (log + lost)
    after = jnp.stack([total, (log + lost) - (total - before)])
    return Decay(value, rest, _correction(total)), after


def evaluate(
    rule: Rule,
    prepared: Mapping[str, Prepared],
    count: Array,
    own: Array,
    log_products: Array | None,
) -> tuple[Values, Array | None]:
    """A rule's numeric keywords after `count` steps, and the log products one step on.

    `own` is the count again or, where each leaf counts its own steps, a vector of those.
    """
    # t comes from the incremented count, so that XLA can update the count in place.
    following = incremented(own)
    t = as_float(following)
    values: Values = {"t": t}
    kept, after = with_products(rule, prepared), {}
    for name, given in prepared.items():
        if isinstance(given, Held | _Constant):
            values[name], after[name] = _steady(tuple(_beta(given, count, name)), t)
        elif name in rule.decays:
            assert log_products is not None
            before = log_products[kept.index(name)]
            now, after[name] = _changing(_beta(given, own, name), own, before)
            coming, _ = _changing(_beta(given, following, name), following, after[name])
            values[name] = now._replace(next=coming)
        elif not isinstance(given, bool):
            values[name] = value_at(given, count, name)
    if "eps" in values:
        # With ε = 0, a gradient of 0 must still give a step of 0.
        values["eps"] = values["eps"] + jnp.finfo(values["eps"].dtype).tiny
    if log_products is None:
        return values, None
    return values, jnp.stack([after[name] for name in kept]).astype(log_products.dtype)


def mask(given: PyTree, params: PyTree) -> Array:
    """A user's mask as a vector, with a bool for each leaf."""
    found = _trees.setting_by_leaf(given, params, "mask")
    for path, x in zip(_trees.by_path(params), found, strict=True):
        is_bool = x is None or np.result_type(x).kind == "b" or (type(x) is int and x in (0, 1))
        if not is_bool:
            raise TypeError(
                f"mask must be True or False at {_trees.name(path)}, not a number; "
                "for a decay of its own, give a group its own optimizer with sgdx.partition"
            )
    return jnp.array([False if x is None else x for x in found] or [False], bool)


def multipliers(given: PyTree, params: PyTree) -> Array:
    """A user's multipliers as a vector, with a number for each leaf."""
    what = "a tree of rates (if it is a schedule, wrap it in a function)"
    found = _trees.setting_by_leaf(given, params, what)
    check_multipliers(dict(zip(_trees.by_path(params), found, strict=True)))
    return jnp.stack([as_float(0 if x is None else x) for x in found] or [0.0])


def check_multipliers(by_path: Mapping[Path, object]) -> None:
    rates = {f"the rate at {_trees.name(path)}": x for path, x in by_path.items() if x is not None}
    _checks.check_numbers(_checks.NON_NEGATIVE, **rates)
