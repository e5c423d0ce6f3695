"""`suggest` against the exact expected gap of SGD on quadratics. The study tries real losses."""

import dataclasses

import numpy as np
import pytest

import sgdx
from sgdx import theory
from sgdx.theory import Constants

pytestmark = pytest.mark.usefixtures("quick_compilation")

FLAGS = {"L_converged": True, "c_converged": True, "examples": 9, "sampled": False, "passes": 1}


def final_gaps(curvatures, noise, step_sizes):
    """For ½Σλw² from w = 1, with gradient noise of variance `noise`·λ; one gap a column."""
    squares = np.ones((step_sizes.shape[1], curvatures.size))
    for step in step_sizes[:, :, None]:
        squares = (1 - step * curvatures) ** 2 * squares + step**2 * noise * curvatures
    return squares @ curvatures / 2


def sizes(constants, batch_size, steps):
    return np.asarray(
        theory.suggest(constants, batch_size=batch_size, steps=steps)(np.arange(steps))
    )


@pytest.mark.parametrize("condition", [1, 30, 1e4])
@pytest.mark.parametrize("noise", [0.01, 1])
@pytest.mark.parametrize("steps", [200, 2000])
def test_it_rivals_the_best_constant_step_on_noisy_quadratics(condition, noise, steps):
    curvatures = np.geomspace(1 / condition, 1, 10)
    exact = 1, 1 / condition, 4 * noise * curvatures.sum(), 0
    found = theory.Estimate(
        *exact, ahead=Constants(*exact), decrease=curvatures.sum() / 2, distance=10**0.5, **FLAGS
    )
    grid = np.tile(np.geomspace(1e-3, 1.9, 30), (steps, 1))
    gaps = final_gaps(
        curvatures, noise, np.c_[sizes(found, 4, steps), sizes(found.ahead, 4, steps), grid]
    )
    assert gaps[0] <= 1.25 * gaps[2:].min()
    assert gaps[1] <= 2 * gaps[2:].min()  # Bare constants do not say how far there is to go.


def test_without_noise_it_is_the_best_constant_step():
    np.testing.assert_allclose(sizes(Constants(3, 1, 5, 5), None, 200), 2 / (3 + 1))


def test_negative_curvature_warms_up_to_the_certified_step_and_cools():
    constants = Constants(4, -1, 1, 8)
    steps = sizes(constants, 8, 200)
    assert steps.max() == theory.max_step(constants.batched(8))
    assert 0 < steps[0] < steps.max() / 5 and 0 < steps[-1] < steps.max() / 50


@pytest.mark.parametrize(
    ("L_ahead", "first", "peak"), [(9, 0.2, 0.2), (0.5, 1.8, 3.6), (1e-9, 1.8, 14.4)]
)
def test_it_follows_the_curvature_ahead(L_ahead, first, peak):
    found = theory.Estimate(
        1, 0, 1, 0, ahead=Constants(L_ahead, 0, 1, 0), decrease=1, distance=1e3, **FLAGS
    )
    steps = sizes(found, 1, 200)
    assert (steps[0], steps.max()) == pytest.approx((first, peak))


def test_it_is_a_hashable_schedule_that_ends_at_its_budget():
    schedule = theory.suggest(Constants(1, 0.1, 1, 0), batch_size=1, steps=1)
    assert schedule(0) > 0 and schedule(1) == schedule(5) == 0
    assert hash(schedule) == hash(dataclasses.replace(schedule))
    with pytest.raises(ValueError, match="steps"):
        theory.suggest(Constants(1, 0.1, 1, 0), batch_size=1, steps=0)


def test_sgd_takes_both_kinds_of_schedule():
    constants, w = Constants(4, 1, 1, 0), np.ones(2, np.float32)
    suggested = theory.suggest(constants, batch_size=1, steps=9)
    for schedule, first in [(suggested, 0.4), (theory.diminishing_schedule(constants), 0.25)]:
        optimizer = sgdx.sgd(schedule)
        np.testing.assert_allclose(optimizer.update(w, optimizer.init(w), w)[0], -first)
