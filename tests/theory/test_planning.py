import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgdx import theory
from sgdx.theory import Constants

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
# 200 random problems at once.
L, SHARE, M, M_V, MU, TARGET = 10 ** RNG.uniform(-2, 0, (6, 200))
MANY = Constants(10 * L, 10 * L * SHARE, M, 10 * M_V, MU, 1.5 * MU)


def test_a_fixed_step_plan_is_certified_and_has_no_step_too_many():
    step, steps, samples = theory.fixed_step_plan(MANY, 5, TARGET, batch_size=8)
    batch = MANY.batched(8)
    assert (theory.fixed_step_gap(batch, step, 5, steps) <= TARGET).all()
    assert (theory.fixed_step_gap(batch, step, 5, steps - 1) > TARGET).all()
    assert_allclose(samples, 8 * steps)
    at_cap = step == theory.max_step(batch)
    assert 0 < at_cap.sum() < 200
    assert_allclose(theory.noise_floor(batch, step)[~at_cap], TARGET[~at_cap] / 2)


def test_a_diminishing_plan_is_certified_and_has_no_step_too_many():
    schedule, steps, samples = theory.diminishing_plan(MANY, 5, TARGET, batch_size=8)
    batch, beta, gamma = MANY.batched(8), schedule.beta, schedule.gamma
    assert (theory.diminishing_step_gap(batch, beta, gamma, 5, steps) <= TARGET).all()
    assert (theory.diminishing_step_gap(batch, beta, gamma, 5, steps - 1) > TARGET).all()
    assert_allclose(schedule(0), theory.max_step(batch), rtol=1e-6)
    assert_allclose(samples, 8 * steps)


def test_steps_needed_at_the_edges():
    assert theory.steps_needed(Constants(2, 1, 1, 0), 0.1, initial_gap=0.01, target_gap=1) == 0
    assert theory.steps_needed(Constants(2, 2, 0, 0), 0.5, initial_gap=9, target_gap=1e-9) == 1
    with pytest.raises(ValueError, match=r"noise floor, 0\.1, got 0\.05"):
        theory.steps_needed(Constants(2, 1, 1, 0), 0.1, 1, 0.05)


@pytest.mark.parametrize("M_V", [0, 20])
def test_work_is_equal_up_to_the_largest_useful_batch_and_then_grows(M_V):
    constants = Constants(L=100, c=1, M=1, M_V=M_V)
    useful = theory.largest_useful_batch(constants, 2**-7)
    assert useful == 128 - M_V
    step, _, samples = theory.fixed_step_plan(
        constants, 1, 2**-7, batch_size=useful * np.array([1 / useful, 0.5, 1, 8])
    )
    assert_allclose(samples[1:3], samples[0], rtol=0.01)
    assert_allclose(step[2], theory.max_step(constants.batched(useful)))
    assert samples[3] > 5 * samples[0]


def test_without_additive_noise_the_largest_useful_batch_doubles_the_work():
    constants = Constants(L=100, c=1, M=0, M_V=50)
    batches = np.array([1, theory.largest_useful_batch(constants, 0.01)])
    samples = theory.fixed_step_plan(constants, 1, 0.01, batch_size=batches).samples
    assert_allclose(samples[1] / samples[0], 2, rtol=0.03)


def test_plans_can_be_traced():
    def answers(constants, target):
        return (
            theory.fixed_step_plan(constants, 5, target, batch_size=4).samples,
            theory.diminishing_plan(constants, 5, target, batch_size=4).samples,
            theory.largest_useful_batch(constants, target),
            theory.suggest(constants, batch_size=4, steps=100)(70),
        )

    constants = Constants(10, 1, 3, 2)
    assert_allclose(jax.jit(answers)(constants, 0.013), answers(constants, 0.013), rtol=1e-4)
