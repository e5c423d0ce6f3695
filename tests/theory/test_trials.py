import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from sgdx import theory
from sgdx.theory import trials

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.random.default_rng(0).normal(size=(256, 3)).astype(np.float32)
DATA = X, np.tanh(X @ np.float32([2, -1, 0.5]))
START = {"in": np.full(3, 0.1, np.float32), "out": np.float32(0.1)}
BUDGET = {"batch_size": 8, "steps": 96}
TRACES = []


def loss(w, batch):
    TRACES.append(None)
    return jnp.mean((w["out"] * jnp.tanh(batch[0] @ w["in"]) - batch[1]) ** 2)


@pytest.mark.parametrize("best", [1e-8, 3e-4, 1e-3, 0.7, 2e3])
def test_the_search_finds_the_vertex_of_a_parabola(best):
    found = trials._search(lambda rate: 1 + math.log(rate / best) ** 2, 1e-3, 4, 14, 0.02)
    assert found == pytest.approx(best)


def test_the_search_crosses_a_flat_start_and_keeps_clear_of_divergence():
    def score(rate):
        return 1 + rate if rate < 0.01 else 0.5 if rate < 0.02 else math.inf

    assert trials._search(score, 1e-3, 4, 14, 0.02) == pytest.approx(0.008)


def test_trials_compile_once_and_keep_to_their_budget():
    TRACES.clear()
    schedule = theory.suggest(loss, START, DATA, key=0, **BUDGET)
    assert len(TRACES) <= 2 < len(schedule.trials)
    assert {steps for _, steps, _ in schedule.trials} == {8, 32}
    assert 0 < schedule.trial_steps <= 2.5 * 96
    assert schedule(0) < schedule(30) == pytest.approx(schedule.peak) and schedule(96) == 0


def test_an_estimate_and_its_copies_give_one_schedule():
    found = theory.estimate(loss, START, DATA, key=0)
    schedule = theory.suggest(found, **BUDGET)
    assert found.negative_curvature
    assert schedule.peak == pytest.approx(theory.max_step(found.batched(8)))
    for copy in (pickle.loads(pickle.dumps(found)), jax.tree.map(lambda x: x, found)):
        assert theory.suggest(copy, **BUDGET) == schedule


def averaged(rate):
    return sgdx.chain(sgdx.nesterov(rate), sgdx.average_weights(0.8))


@pytest.mark.parametrize(
    "make", [averaged, pytest.param(sgdx.schedule_free_adamw, marks=pytest.mark.slow)]
)
def test_optimizers_with_weights_of_their_own_to_evaluate_get_a_good_rate(make):
    schedule = theory.suggest(loss, START, DATA, make, batch_size=None, steps=96)
    result = sgdx.fit(loss, START, DATA, make(schedule), steps=96)
    assert loss(result.params, DATA) < loss(START, DATA) / 50


def test_bad_input_is_explained():
    with pytest.raises(FloatingPointError, match="every trial run diverged"):
        theory.suggest(loss, START, (X * np.nan, DATA[1]), key=0, **BUDGET)
    with pytest.raises(ValueError, match="ignores its schedule, or the gradient is zero"):
        theory.suggest(loss, START, (X * 0, DATA[1]), key=0, **BUDGET)
    with pytest.raises(TypeError, match="function from a schedule"):
        theory.suggest(loss, START, DATA, sgdx.adam(0.1), key=0, **BUDGET)
    with pytest.raises(TypeError, match="only batch_size and steps"):
        theory.suggest(theory.Constants(1, 0, 1, 0), optimizer=sgdx.adam, **BUDGET)
    with pytest.raises(ValueError, match="includes an optimizer's rate"):
        theory.suggest(theory.estimate(loss, START, DATA, optax.sgd(0.1), key=0), **BUDGET)
