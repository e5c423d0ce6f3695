"""The limits that curvature and noise set on the rate and on the useful size of a batch."""

import math

import numpy as np
import scipy.optimize

from sgdx.theory.lanczos import spectral_weights
from sgdx.theory.measurement import Measurement, Scaled

_DRAWS, _ITERATIONS = 4, 8
# Curvature that comes from k of n examples has an M_V of about n/k.
_FEWEST_SOURCES = 10


def check_representative(here: Measurement, examples: int) -> None:
    """Refuse a sharpest direction that is a saddle in a few examples' losses.

    It arises in weights that have had almost no gradient, to which an adaptive optimizer gives a
    huge rate. Their first real gradient lowers that rate, so it does not limit the run.
    """
    is_saddle = here.c < -here.L / 2
    if is_saddle and _FEWEST_SOURCES <= examples / _FEWEST_SOURCES < here.M_V:
        raise ValueError(
            f"the sharpest direction is a saddle that comes from fewer than {_FEWEST_SOURCES} "
            f"of the {examples} examples, so it says nothing about the run. That is usual "
            "while an adaptive optimizer has seen few gradients: train for 100 more steps, "
            "and pass the state"
        )


def edge_of_stability(
    scaled: Scaled, here: Measurement, noise_share: float, rng: np.random.Generator
) -> float:
    """The rate over the greatest rate at which the weights' variance stays bounded.

    A batch's Hessian differs from the mean, so a displacement makes gradient noise, which makes
    more displacement. The run is stable while the gain of that loop is below 1. For least squares
    with Gaussian features, that is nearly exact. `noise_share` is about 1/batch size.
    """
    momentum, sharpness = scaled.response.momentum, max(here.greatest, 0.0)
    noiseless, noise = sharpness / momentum.threshold, noise_share * here.L * here.M_V
    if noise <= 1e-6 * here.L:
        return noiseless

    # Noise is amplified most in sharp directions, so find how it is spread over the curvatures.
    draws = [product for _, product in scaled.noise(here.sharpest.vector, _DRAWS, rng)]
    spectra = [spectral_weights(scaled.hessian, x, _ITERATIONS) for x in draws if x.any()]
    curvatures, weights = np.hstack(spectra) if spectra else np.array([[sharpness], [1.0]])
    curvatures, weights = np.clip(curvatures, 0, sharpness), noise * weights / weights.sum()

    def excess(edge: float) -> float:
        return float(weights @ momentum.noise_gain(curvatures / edge)) - edge

    # The gain is infinite at the noiseless edge, so the search starts just above it.
    low = high = noiseless + 1e-6 * (noiseless + noise)
    while excess(high) > 0:
        high *= 2
    return noiseless if high == low else scipy.optimize.brentq(excess, low, high, xtol=1e-6 * low)


def critical_batch_size(
    scaled: Scaled,
    here: Measurement,
    sampling_share: float,
    noise_share: float,
    rng: np.random.Generator,
) -> float:
    """The B in steps ∝ 1 + B/batch size, when each batch size has its best rate.

    It has two parts. Noise that grows with the gradient limits the stable rate more than L does,
    up to a batch of M_V·threshold/2. The second part is the batch size at which the remaining
    noise halves the gain of a step of 1/L: M/‖∇f‖² times the mean curvature along the noise over L.

    `sampling_share` is the share of M that measuring on a sample has added to ‖∇f‖².
    `noise_share` is about 1/batch size for a run that is under way, and otherwise 0.
    """
    threshold = scaled.response.momentum.threshold
    squared = max(here.squared_gradient - sampling_share * here.M, 0.0)
    remaining = max(here.M - here.M_V * squared, 0.0)
    unstable = here.M_V * threshold / 2
    if not remaining:
        return unstable
    # A run's gradient fluctuates, and may be small here by chance. So the second part is at most
    # the batch size at which the greatest stable rate would give the run's present noise floor.
    most = threshold / (here.L * noise_share) if noise_share else math.inf
    if not squared:
        return unstable + most
    draws = [x for x, _ in scaled.noise(here.sharpest.vector, _DRAWS, rng) if x.any()]
    units = [x / np.linalg.norm(x) for x in draws]
    curvature = float(np.mean([x @ scaled.hessian(x) for x in units] or here.L))
    return unstable + min(remaining / squared * max(curvature, 0.0) / here.L, most)
