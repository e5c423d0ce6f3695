"""`suggest`: a schedule to use in practice. Unlike the plans, it carries no guarantee."""

import jax

from sgdx._trees import PyTree
from sgdx.optimizers.elementwise import sgd
from sgdx.theory.arguments import Number, at_least, backend, real
from sgdx.theory.bounds import max_step
from sgdx.theory.constants import Constants
from sgdx.theory.estimation import Estimate
from sgdx.theory.schedule import SuggestedSchedule
from sgdx.theory.trials import Factory, search_rate
from sgdx.training.loss import Loss

# As shares of the run's steps.
_LEAST_HOLD, _COOL_DOWN = 0.1, 0.4
# The peak is at most this over L. A quadratic's sharpest direction diverges at 2/L.
_EDGE = 1.8
# The peak over the step that is stable at the start. On separable data, the curvature near the
# minimum is nearly zero, and would allow far too large a step.
_MOST_GROWTH = 8.0
# If the initial gap is unknown, hold until the slowest direction has shrunk by e to this power.
_USUAL_E_FOLDS = 3.0
# Under heavy noise the best step is about distance/√(M·steps), and the distance is understated.
_REACH = 2.0
_TINY = 1e-30
_WITH_LOSS = "write suggest(loss, params, data, sgdx.adam, batch_size=..., steps=..., key=...)"


def suggest(
    problem: Loss | Constants,
    params: PyTree = None,
    data: PyTree = None,
    optimizer: Factory | None = None,
    *,
    batch_size: Number | None,
    steps: Number,
    **options: object,
) -> SuggestedSchedule:
    """A learning-rate schedule for `steps` updates. It is zero after that.

    `suggest(loss, params, data, optimizer, ...)` suits any model and optimizer. It chooses the peak
    by short trial runs, which together take at most 2.5 times `steps` if that is 48 or more.

    >>> def loss(w, x):
    ...     return jnp.mean((jnp.tanh(w * x) - jnp.tanh(3 * x)) ** 2)
    >>> x = jnp.linspace(-1, 1, 64)
    >>> schedule = suggest(loss, 0.0, x, sgdx.adam, batch_size=8, steps=96, key=0)
    >>> result = sgdx.fit(loss, 0.0, x, sgdx.adam(schedule), batch_size=8, steps=96, key=0)
    >>> print(f"{loss(result.params, x):.2f}", schedule.trial_steps <= 2.5 * 96)
    0.00 True

    `suggest(constants, ...)` is for `sgd` on a convex loss, and runs nothing. It holds a step just
    inside the edge of stability until the noise floor, decays as 2/(ct), and cools to zero.

    >>> schedule = suggest(Constants(L=1, c=0, M=1, M_V=0), batch_size=32, steps=1000)
    >>> [round(float(schedule(count)), 3) for count in (0, 600, 800, 1000)]
    [1.8, 1.8, 0.9, 0.0]

    Args:
        problem: the loss, as for `sgdx.fit`; or one example's constants. An `Estimate` does
            better than worst-case constants. With c < 0 the peak is `max_step`, which is safe
            but slow: pass the loss instead.
        params, data: as for `sgdx.fit`, with a loss.
        optimizer: with a loss, a function from a schedule to an optimizer. By default `sgdx.sgd`.
        batch_size: examples per step; None is the full batch, or a loader's own batches.
        steps: the length of the run, in updates.
        options: with a loss, further keywords for the trials' `sgdx.fit`, such as `key`,
            `model_state` and `sampling`.
    """
    if not isinstance(problem, Constants):
        factory = sgd if optimizer is None else optimizer
        options["batch_size"] = batch_size
        return search_rate(problem, params, data, factory, steps, options)
    if options or any(given is not None for given in (params, data, optimizer)):
        raise TypeError(f"constants take only batch_size and steps. For trial runs, {_WITH_LOSS}")
    if isinstance(problem, Estimate) and problem.edge is not None:
        raise ValueError(
            "this estimate includes an optimizer's rate, so it can only judge that rate: read its "
            f"`edge`. For a schedule, {_WITH_LOSS}"
        )
    return _from_constants(problem, batch_size, at_least(1, "steps", steps))


def _from_constants(
    constants: Constants, batch_size: Number | None, steps: Number
) -> SuggestedSchedule:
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
    # Curvature measured early often overstates c, so the peak is always held for a while.
    hold = xp.clip(e_folds / xp.maximum(rate, _TINY), _LEAST_HOLD * steps, steps)
    cool_down = xp.where((there.M > 0) | (c < 0), xp.maximum(_COOL_DOWN * steps, 1.0), 1.0)
    return SuggestedSchedule(*map(real, (first, peak, hold, rate / 2, cool_down, steps)))


def _batched(constants: Constants, batch_size: Number | None) -> Constants:
    if batch_size is None:
        return Constants(constants.L, constants.c, 0, 0, constants.mu, constants.mu_G)
    return constants.batched(batch_size)


def _edge_step(k: Constants) -> Number:
    """2/(L + c), but safely below 2/L. It tends to `max_step` as M_V comes to dominate."""
    curvature = backend(k.L, k.c).maximum(k.L / _EDGE, (k.L + k.c) / 2)
    return k.mu / (curvature * k.mu_G**2 + k.L * k.M_V)
