"""Score any optax-style optimizer against tuned SGD."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from experiments.studies.unit_tests import suite

Factory = Callable[[Any], Any]

DIMENSIONS = (1, 2, 10)
SGD_RATES = np.geomspace(1e-10, 1, 34)
GRADES = ("diverged", "poor", "fair", "good", "excellent")


def score(
    optimizer: Factory, rates: Sequence[float], dimensions: Sequence[int] = DIMENSIONS
) -> np.ndarray:
    """Median progress over that of the best SGD rate, as [rate, test]; NaN if it diverged.

    `optimizer(rate)` makes the optimizer from a traced rate. `suite.labels` names the tests.
    """
    return np.hstack([progress(optimizer, rates, size) / _reference(size) for size in dimensions])


def grade(scores: Any) -> np.ndarray:
    """Indices into `GRADES`. The bands end at 0.1, 0.5 and 2."""
    return np.where(np.isnan(scores), 0, 1 + np.digitize(scores, [0.1, 0.5, 2], right=True))


def progress(optimizer: Factory, rates: Any, dimensions: int) -> np.ndarray:
    """The median fall in height over the repeats, as [rate, test].

    It is NaN, diverged, if a repeat is not finite or the median climbs ten units of slope.
    """
    falls = np.asarray(_falls(optimizer, np.asarray(rates, np.float32), *_tests(dimensions)), float)
    median = np.median(np.where(np.isfinite(falls), falls, np.nan), axis=-1)
    return np.where(median > -10 * _slopes(dimensions), median, np.nan)


def _slopes(dimensions: int) -> np.ndarray:
    return np.array([suite.SLOPES[label.slope] for label in suite.labels(dimensions)])


_tests = functools.cache(suite.build)


@functools.cache
def _sgd_progress(dimensions: int) -> np.ndarray:
    return progress(sgdx.sgd, SGD_RATES, dimensions)


def sgd_is_tuned(dimensions: int) -> np.ndarray:
    """The tests on which SGD's best rate is below the top of its grid."""
    return np.nanargmax(_sgd_progress(dimensions), axis=0) < len(SGD_RATES) - 1


def _reference(dimensions: int) -> np.ndarray:
    best = np.nanmax(_sgd_progress(dimensions), axis=0)
    # Noise can defeat every rate, and dividing by a negative would reward going uphill.
    return np.maximum(best, 1e-4 * _slopes(dimensions))


@functools.partial(jax.jit, static_argnums=0)
def _falls(make: Factory, rates: jax.Array, landscapes: Any, weather: Any) -> jax.Array:
    over_repeats = jax.vmap(functools.partial(_fall, make), (None, None, 0))
    over_tests = jax.vmap(over_repeats, (None, 0, 0))
    return jax.vmap(over_tests, (0, None, None))(rates, landscapes, weather)


def _fall(make: Factory, rate: jax.Array, land: suite.Landscape, weather: suite.Weather) -> Any:
    """One run. Curl and drift make this no fixed loss, so `sgdx.fit` does not apply."""
    optimizer = make(rate)
    update = optax.with_extra_args_support(optimizer).update

    def step(carry: Any, now: suite.Weather) -> Any:
        def height(x: jax.Array) -> jax.Array:
            return land.height(x - now.shift)

        x, state = carry
        value, gradient = jax.value_and_grad(height)(x)
        seen = now.factor * (land.curl @ gradient) + now.offset
        updates, state = update(seen, state, x, value=value, grad=seen, value_fn=height)
        return (optax.apply_updates(x, updates), state), None

    start = jnp.zeros_like(land.slopes)
    (end, state), _ = jax.lax.scan(step, (start, optimizer.init(start)), weather)
    if hasattr(optimizer, "eval_params"):
        end = optimizer.eval_params(state, end)
    return land.height(start - weather.shift[-1]) - land.height(end - weather.shift[-1])
