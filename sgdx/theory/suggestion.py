"""A schedule to really use: shaped by the theory, but not certified by it."""

import dataclasses

import jax
import jax.numpy as jnp

from sgdx.theory.arguments import Number, at_least, backend, real
from sgdx.theory.bounds import max_step
from sgdx.theory.constants import Constants
from sgdx.theory.estimation import Estimate

# Shares of the budget.
_WARM_UP, _LEAST_HOLD, _COOL_DOWN = 0.05, 0.1, 0.4
# A quadratic's sharpest direction diverges at 2/L.
_EDGE = 1.8
# Curvature can vanish ahead, as on separable data, and then says nothing about the way there.
_MOST_GROWTH = 8.0
# The e-folds of the slowest direction to hold for, when the initial gap is unknown.
_USUAL_E_FOLDS = 3.0
# Under heavy noise the best step is about distance/√(M·steps), and the distance is understated.
_REACH = 2.0
_TINY = 1e-30


@dataclasses.dataclass(frozen=True)
class SuggestedSchedule:
    """Rises from `first` to `peak`, holds until update `hold`, then falls as 1/(1 + decay·t).

    Over the last `cool_down` of the `steps` updates, it also falls linearly to zero.
    """

    first: Number
    peak: Number
    hold: Number
    decay: Number
    cool_down: Number
    steps: Number

    def __call__(self, count: Number) -> jax.Array:
        t = jnp.asarray(count, float)
        cold = jnp.maximum(1 - t / (_WARM_UP * self.steps), 0)
        cooling = jnp.clip((self.steps - t) / self.cool_down, 0, 1)
        slowing = 1 + self.decay * jnp.maximum(t - self.hold, 0)
        return self.peak * (self.first / self.peak) ** cold * cooling / slowing


def suggest(constants: Constants, *, batch_size: Number | None, steps: Number) -> SuggestedSchedule:
    """A schedule for `steps` updates of `sgd`, from one example's constants. Zero after that.

    It holds a step just inside the edge of stability until the noise floor is reached, decays as
    2/(ct), and cools to zero. With no noise (`batch_size=None`, the full batch) it does not decay.
    With negative curvature it warms up to `max_step`, holds, and cools. Give it an `Estimate`:
    worst-case constants make it slow, and only an estimate knows what lies ahead.

    >>> schedule = suggest(Constants(L=1, c=0, M=1, M_V=0), batch_size=32, steps=1000)
    >>> [round(float(schedule(count)), 3) for count in (0, 600, 800, 1000)]
    [1.8, 1.8, 0.9, 0.0]
    """
    steps = at_least(1, "steps", steps)
    ahead, decrease, distance = constants, 0.0, 0.0
    if isinstance(constants, Estimate) and constants.ahead is not None:
        ahead, decrease, distance = constants.ahead, constants.decrease, constants.distance
    here, there = _batched(constants, batch_size), _batched(ahead, batch_size)
    xp = backend(steps, *jax.tree.leaves((here, there)))
    c, noise = xp.minimum(here.c, there.c), xp.maximum(there.M, _TINY)

    stable, stable_ahead = (xp.where(c < 0, max_step(k), _edge_step(k)) for k in (here, there))
    reach = xp.where(distance > 0, _REACH * distance / xp.sqrt(noise * steps), xp.inf)
    peak = xp.minimum(xp.minimum(stable_ahead, _MOST_GROWTH * stable), reach)
    first = xp.minimum(stable, peak) * xp.where(c < 0, 0.1, 1.0)

    # A quadratic's gap falls twice as fast as its slowest direction, to a floor of about αM/4.
    to_floor = (xp.log(xp.maximum(decrease, _TINY)) - xp.log(noise) - xp.log(peak / 4)) / 2
    e_folds = xp.where(decrease > 0, to_floor, _USUAL_E_FOLDS)
    rate = xp.where(there.M > 0, peak * here.mu * xp.maximum(c, 0.0), 0.0)
    # Curvature measured early often overstates c, so part of the budget is always held.
    hold = xp.clip(e_folds / xp.maximum(rate, _TINY), _LEAST_HOLD * steps, steps)
    cool_down = xp.where((there.M > 0) | (c < 0), xp.maximum(_COOL_DOWN * steps, 1.0), 1.0)
    return SuggestedSchedule(*map(real, (first, peak, hold, rate / 2, cool_down, steps)))


def _batched(constants: Constants, batch_size: Number | None) -> Constants:
    if batch_size is None:
        return Constants(constants.L, constants.c, 0, 0, constants.mu, constants.mu_G)
    return constants.batched(batch_size)


def _edge_step(k: Constants) -> Number:
    """2/(L + c), kept inside the edge, and nearing `max_step` as M_V comes to dominate."""
    curvature = backend(k.L, k.c).maximum(k.L / _EDGE, (k.L + k.c) / 2)
    return k.mu / (curvature * k.mu_G**2 + k.L * k.M_V)
