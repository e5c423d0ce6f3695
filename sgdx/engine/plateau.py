"""The arithmetic of the rule that cuts a rate when a metric stops improving."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from sgdx.engine.scalars import as_float
from sgdx.state.format import PlateauState


class Plateau(NamedTuple):
    """The arguments of `schedules.on_plateau`. `sign` is 1 for "min" and −1 for "max"."""

    init: ArrayLike
    factor: ArrayLike
    patience: ArrayLike
    sign: ArrayLike
    threshold: ArrayLike
    cooldown: ArrayLike
    floor: ArrayLike

    def start(self) -> PlateauState:
        # Not infinity: optax's `sam` blends states arithmetically.
        worst = as_float(self.sign) * as_float(jnp.finfo(jnp.float32).max)
        return PlateauState(as_float(1), worst, *(jnp.zeros((), jnp.int32) for _ in range(3)))

    def rate(self, state: PlateauState) -> Array:
        return jnp.maximum(as_float(self.init) * as_float(state.scale), as_float(self.floor))

    def observe(self, state: PlateauState, keywords: Mapping[str, Any]) -> PlateauState:
        """The state after the metric among an update's keywords, if there is one."""
        metric = keywords.get("metric", keywords.get("value"))
        if metric is None:
            return state
        if jnp.ndim(metric) != 0:
            raise ValueError(f"value must be a scalar metric, but has shape {jnp.shape(metric)}")
        sign, metric, best = as_float(self.sign), as_float(metric), as_float(state.best)
        improved = sign * metric < sign * best - as_float(self.threshold) * abs(best)
        failures = jnp.where(improved | (state.cooldown_left > 0), 0, state.failures + 1)
        cut = failures.astype(jnp.int32) > jnp.int32(self.patience)
        cooldown_left = jnp.maximum(state.cooldown_left - 1, 0).astype(jnp.int32)
        seen = PlateauState(
            scale=as_float(state.scale) * jnp.where(cut, as_float(self.factor), 1),
            best=jnp.where(improved, metric, best),
            failures=jnp.where(cut, 0, failures),
            cooldown_left=jnp.where(cut, jnp.int32(self.cooldown), cooldown_left),
            observed=optax.safe_increment(state.observed),
        )
        return jax.tree.map(
            lambda old, new: jnp.where(jnp.isnan(metric), old, new.astype(old.dtype)), state, seen
        )
