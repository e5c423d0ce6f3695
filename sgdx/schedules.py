"""Schedules for any hyperparameter: functions of a count that starts at 0, as in optax.

Their arguments may be traced, so they can be vmapped and differentiated. Warm-up and cosine decay
are in optax.
"""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from sgdx import _checks
from sgdx.engine.scalars import Hyperparameter, Schedule, as_float, value_at
from sgdx.links.plateau import on_plateau

__all__ = [
    "accelerated",
    "exponential",
    "inverse_sqrt",
    "inverse_time",
    "momentum_ramp",
    "nadam_momentum",
    "on_plateau",
    "per_epoch",
    "step_decay",
]

# Each schedule is a `Partial` of a module-level function, so that an optimizer that holds it can
# be compared and pickled.


def step_decay(init: ArrayLike, factor: ArrayLike, every: ArrayLike) -> Schedule:
    """init · factor^⌊n / every⌋.

    >>> print(step_decay(1.0, 0.5, every=10)(25))
    0.25
    """
    _checks.check_numbers(_checks.NON_NEGATIVE, init=init, factor=factor)
    _checks.check_numbers(_checks.COUNTING, every=every)
    return per_epoch(Partial(_geometric, init, factor), every)


def _geometric(init: ArrayLike, factor: ArrayLike, n: Array) -> Array:
    return as_float(init) * as_float(factor) ** as_float(n)


def exponential(init: ArrayLike, k: ArrayLike) -> Schedule:
    """init · e^(−kn)."""
    _checks.check_numbers(_checks.NON_NEGATIVE, init=init, k=k)
    return Partial(_exponential, init, k)


def _exponential(init: ArrayLike, k: ArrayLike, n: Array) -> Array:
    return as_float(init) * jnp.exp(-as_float(k) * as_float(n))


def inverse_time(init: ArrayLike, k: ArrayLike) -> Schedule:
    """init / (1 + kn)."""
    _checks.check_numbers(_checks.NON_NEGATIVE, init=init, k=k)
    return Partial(_inverse_time, init, k)


def _inverse_time(init: ArrayLike, k: ArrayLike, n: Array) -> Array:
    return as_float(init) / (1 + as_float(k) * as_float(n))


def inverse_sqrt(init: ArrayLike) -> Schedule:
    """init / √(n + 1)."""
    _checks.check_numbers(_checks.NON_NEGATIVE, init=init)
    return Partial(_inverse_sqrt, init)


def _inverse_sqrt(init: ArrayLike, n: Array) -> Array:
    return as_float(init) / jnp.sqrt(as_float(n) + 1)


def per_epoch(schedule: Schedule, steps_per_epoch: ArrayLike) -> Schedule:
    """`schedule` with its count in whole epochs: schedule(⌊n / steps_per_epoch⌋).

    >>> halve_every_5_epochs = per_epoch(step_decay(0.5, 0.5, 5), steps_per_epoch=600)
    >>> print(halve_every_5_epochs(2999), halve_every_5_epochs(3000))
    0.5 0.25
    """
    if not callable(schedule):
        raise TypeError(f"schedule must be a function of the count, not {schedule!r}")
    _checks.check_numbers(_checks.COUNTING, steps_per_epoch=steps_per_epoch)
    return Partial(_per_epoch, schedule, steps_per_epoch)


def _per_epoch(schedule: Schedule, steps: ArrayLike, n: Array) -> Array:
    # In integers: float32 cannot tell counts apart beyond 2²⁴.
    return value_at(schedule, jnp.int32(n) // jnp.int32(steps))


def momentum_ramp(steps: ArrayLike, start: ArrayLike = 0.5, end: ArrayLike = 0.9) -> Schedule:
    """A momentum of start + (end − start) · min(n / steps, 1)."""
    _checks.check_numbers(_checks.POSITIVE, steps=steps)
    _checks.check_numbers(_checks.DECAY, start=start, end=end)
    return Partial(_momentum_ramp, steps, start, end)


def _momentum_ramp(steps: ArrayLike, start: ArrayLike, end: ArrayLike, n: Array) -> Array:
    share = jnp.minimum(as_float(n) / as_float(steps), 1)
    return (1 - share) * as_float(start) + share * as_float(end)


def accelerated() -> Schedule:
    """A momentum of 1 − 3 / (n + 5), which gives `nesterov` its O(1/T²) rate."""
    return Partial(_accelerated)


def _accelerated(n: Array) -> Array:
    return 1 - 3 / (as_float(n) + 5)


def nadam_momentum(b1: Hyperparameter = 0.9, schedule_decay: Hyperparameter = 0.004) -> Schedule:
    """Nadam's μₜ = b1 · (1 − ½ · 0.96^(schedule_decay · t)), at t = n + 1."""
    _checks.check_hyperparameters(_checks.DECAY, b1=b1)
    _checks.check_hyperparameters(_checks.NON_NEGATIVE, schedule_decay=schedule_decay)
    return Partial(_nadam_momentum, b1, schedule_decay)


def _nadam_momentum(b1: Hyperparameter, schedule_decay: Hyperparameter, n: Array) -> Array:
    return value_at(b1, n) * (1 - 0.5 * 0.96 ** (value_at(schedule_decay, n) * (as_float(n) + 1)))
