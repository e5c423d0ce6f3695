"""Choose a net's learning rate by short runs of `fit`, each a small copy of the whole schedule."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdx._trees import PyTree
from sgdx.theory.arguments import Number
from sgdx.theory.schedule import SuggestedSchedule
from sgdx.training import stepping
from sgdx.training.arguments import check_count
from sgdx.training.fit import fit
from sgdx.training.loss import Loss, StaticFunction
from sgdx.training.model import split
from sgdx.training.results import Checkpoint, DivergenceError, FitResult

Factory = Callable[[SuggestedSchedule], stepping.Transformation]

# The warm-up and the cool-down as shares of the run, and the first rate as a share of the peak.
_WARM_UP, _COOL_DOWN, _FIRST = 0.25, 0.5, 0.1
# Trials are a twelfth of the run and then a third. All together take at most 30 twelfths.
_SHORT, _LONG, _BUDGET = 12, 3, 30
_FEWEST_STEPS = 4
_MOST_SHORT_TRIALS = 14
_FIRST_GUESS = 1e-3
# Short trials at low rates differ little, so a rise of less than this does not end the search.
_CLEAR_RISE = 0.02
# A longer run is best at a slightly lower rate, and too high a rate costs more than too low.
_CAUTION = 0.8


def search_rate(
    loss: Loss, params: PyTree, data: PyTree, factory: Factory, steps: int, options: dict[str, Any]
) -> SuggestedSchedule:
    """The schedule whose peak did best in trials. `options` go to `fit`."""
    steps = check_count("steps", steps)
    if hasattr(factory, "update") or not callable(factory):
        raise TypeError(
            "optimizer must be a function from a schedule to an optimizer, such as sgdx.adam or "
            f"lambda rate: sgdx.adamw(rate, weight_decay=0.1); got {factory!r:.80}"
        )
    optimizer = _Adjustable(StaticFunction(factory))
    options = {"progress": False} | options
    train = functools.partial(fit, loss, data=data, optimizer=optimizer, **options)
    weights, trials = split(params)[0].weights, []

    def score(length: int, peak: float) -> float:
        start = Checkpoint(params, optimizer.init(weights, peak, length))
        trials.append((peak, *_trial(train, start, length)))
        return trials[-1][-1]

    short, long = (max(steps // parts, _FEWEST_STEPS) for parts in (_SHORT, _LONG))
    rough = _search(
        functools.partial(score, short), _FIRST_GUESS, 4, _MOST_SHORT_TRIALS, _CLEAR_RISE
    )
    left = (_BUDGET - len(trials)) * _LONG // _SHORT
    peak = _search(functools.partial(score, long), rough, 2, left, 0)
    return dataclasses.replace(_schedule(_CAUTION * peak, steps), trials=tuple(trials))


def _schedule(peak: Number, steps: Number) -> SuggestedSchedule:
    return SuggestedSchedule(_FIRST * peak, peak, steps, 0.0, _COOL_DOWN * steps, steps, _WARM_UP)


def _trial(train: Callable[..., FitResult], start: Checkpoint, length: int) -> tuple[int, float]:
    """The steps taken, and the mean loss over the last quarter of them: infinite if it diverged.

    A batch's loss is taken before the update, so within the first epoch it is a held-out loss.
    """
    last = length // 4
    try:
        history = train(train(start, steps=length - last), steps=last).history
    except DivergenceError:
        return length, math.inf
    spans = np.diff(history["step"], prepend=length - last)
    return length, float(np.average(history["loss"].astype(float), weights=spans))


def _search(
    score: Callable[[float], float], guess: float, factor: int, most: int, rise: float
) -> float:
    """The best rate. From `guess`, it tries rates `factor` apart until a minimum is bracketed."""
    rates, losses = [guess], [score(guess)]
    while len(rates) < most:
        best = int(np.argmin(losses))
        if losses[-1] <= losses[best] + rise * abs(losses[best]) < math.inf:
            rates.append(rates[-1] * factor)
            losses.append(score(rates[-1]))
        elif best == 0:
            rates.insert(0, rates[0] / factor)
            losses.insert(0, score(rates[0]))
        else:
            break
    best = int(np.argmin(losses))
    if losses[best] == math.inf:
        raise FloatingPointError(
            f"every trial run diverged, down to a rate of {rates[0]:.2g}: look for NaN in the "
            "data, the parameters and the loss"
        )
    if len(set(losses)) == 1 and rise:
        raise ValueError(
            f"the loss was {losses[0]:.6g} at every rate from {rates[0]:.2g} to {rates[-1]:.2g}: "
            "the optimizer ignores its schedule, or the gradient is zero"
        )
    if best in (0, len(rates) - 1):
        return rates[best]
    # The minimum of a parabola in the rate's logarithm. If the next rate up diverged, this gives
    # half a step down.
    below, above = (losses[side] - losses[best] for side in (best - 1, best + 1))
    return rates[best] * factor ** (below / (below + above) - 0.5)


class _TrialState(NamedTuple):
    peak: jax.Array
    length: jax.Array
    inner: PyTree


@dataclasses.dataclass(frozen=True)
class _Adjustable:
    """An optimizer that holds its schedule in its state, so that all trials compile once."""

    factory: Factory

    def init(self, weights: PyTree, peak: float = 1.0, length: int = 1) -> _TrialState:
        inner = self.factory(_schedule(peak, length)).init(weights)
        return _TrialState(jnp.array(peak, float), jnp.array(length, float), inner)

    def update(
        self, grads: PyTree, state: _TrialState, weights: PyTree, **extras: object
    ) -> tuple[PyTree, PyTree]:
        optimizer = optax.with_extra_args_support(self._inner(state))
        updates, inner = optimizer.update(grads, state.inner, weights, **extras)
        return updates, state._replace(inner=inner)

    def step(
        self, grads: PyTree, state: _TrialState, weights: PyTree, **extras: object
    ) -> tuple[PyTree, PyTree]:
        inner, weights = stepping.take_step(
            self._inner(state), grads, state.inner, weights, **extras
        )
        return state._replace(inner=inner), weights

    def eval_params(self, state: _TrialState, weights: PyTree) -> PyTree:
        """Trials are scored by their training loss, so they need no other weights."""
        return weights

    def _inner(self, state: _TrialState) -> stepping.Transformation:
        return self.factory(_schedule(state.peak, state.length))
