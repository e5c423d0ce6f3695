"""The rule that cuts a rate when a metric stops improving."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sgdx import _checks, _trees
from sgdx._hyperparameters import as_float
from sgdx._transformation import Transformation


class PlateauState(NamedTuple):
    """What the plateau rule has seen. `best` is negated in "max" mode."""

    scale: Array
    best: Array
    failures: Array
    cooldown_left: Array


def start() -> PlateauState:
    # Not infinity: optax's `sam` blends states arithmetically.
    best = as_float(jnp.finfo(jnp.float32).max)
    return PlateauState(as_float(1), best, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


class Plateau(NamedTuple):
    init: Any
    factor: Any
    patience: Any
    sign: Any
    threshold: Any
    cooldown: Any
    floor: Any

    def rate(self, state: PlateauState) -> Array:
        return jnp.maximum(as_float(self.init) * as_float(state.scale), as_float(self.floor))

    def observe(self, state: PlateauState, value: Any) -> PlateauState:
        if value is None:
            return state
        if jnp.ndim(value) != 0:
            raise ValueError(f"value must be a scalar metric, but has shape {jnp.shape(value)}")
        value, best = as_float(self.sign) * as_float(value), as_float(state.best)
        improved = value < best - as_float(self.threshold) * abs(best)
        failures = jnp.where(improved | (state.cooldown_left > 0), 0, state.failures + 1)
        cut = failures > jnp.int32(self.patience)
        seen = PlateauState(
            scale=as_float(state.scale) * jnp.where(cut, as_float(self.factor), 1),
            best=jnp.where(improved, value, best),
            failures=jnp.where(cut, 0, failures),
            cooldown_left=jnp.where(
                cut, jnp.int32(self.cooldown), jnp.maximum(state.cooldown_left - 1, 0)
            ),
        )
        return jax.tree.map(
            lambda old, new: jnp.where(jnp.isnan(value), old, new.astype(old.dtype)), state, seen
        )


@jax.jit
def _scale(rule: Plateau, updates: Any, state: PlateauState, value: Any) -> Any:
    state = rule.observe(state, value)

    def scale(u: Array) -> Array:
        if not _trees.is_trainable(u):
            return u
        with jax.numpy_dtype_promotion("standard"):
            return (u * rule.rate(state)).astype(u.dtype)

    return jax.tree.map(scale, updates), state


class OnPlateau(Transformation):
    """What `schedules.on_plateau` returns: a learning rate, or a link of a chain."""

    settings: Plateau

    def _init(self, params: Any) -> PlateauState:
        return start()

    def _update(self, updates: Any, state: Any, params: Any, **extra_args: Any) -> Any:
        return _scale(self.settings, updates, state, extra_args.get("value"))


def on_plateau(
    init: ArrayLike,
    factor: ArrayLike = 0.5,
    patience: ArrayLike = 10,
    *,
    mode: Literal["min", "max"] = "min",
    threshold: ArrayLike = 1e-4,
    cooldown: ArrayLike = 0,
    floor: ArrayLike = 0.0,
) -> OnPlateau:
    """A rate that is cut by `factor` when a metric fails to improve over `patience` times running.

    Pass it as a learning rate, or put it in a chain, where it multiplies the updates by the rate.
    Feed it with `update(..., value=metric)`; no value, or NaN, leaves it as it is.

    Args:
        init: the first rate.
        factor: what a cut multiplies the rate by.
        patience: the failures in a row that are let pass.
        mode: whether the metric should fall ("min") or rise ("max").
        threshold: the share of the best value by which a new one must beat it.
        cooldown: the values after a cut that cannot count as failures.
        floor: the lowest rate.

    >>> opt = sgdx.sgd(on_plateau(1.0, patience=0))
    >>> state = opt.init(0.0)
    >>> for loss in [3.0, 2.0, 2.0]:
    ...     _, state = opt.update(1.0, state, value=loss)
    >>> print(state.learning_rate)
    0.5
    """
    _checks.check_numbers(_checks.NON_NEGATIVE, init=init, floor=floor)
    _checks.check_numbers(_checks.FRACTION, factor=factor)
    _checks.check_numbers(_checks.DECAY, threshold=threshold)
    _checks.check_numbers(_checks.WHOLE, patience=patience, cooldown=cooldown)
    if mode not in ("min", "max"):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}')
    sign = 1.0 if mode == "min" else -1.0
    return OnPlateau(Plateau(init, factor, patience, sign, threshold, cooldown, floor))
