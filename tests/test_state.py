"""Saving, resuming and converting."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from tests.common import normal, run, wide
from tests.reference import descend

pytestmark = pytest.mark.usefixtures("quick_compilation")

PRECISIONS = ["auto", "32bit", "16bit", "8bit"]
GRADS = np.cos(np.arange(10 * 12).reshape(10, 3, 4), dtype=np.float32) + 0.5
WEIGHTS = {"wide": jnp.ones((3, 4)), "narrow": jnp.ones((3, 4), jnp.bfloat16), "n": jnp.int32(1)}


def grads(steps):
    return {"wide": GRADS[steps], "narrow": GRADS[steps], "n": None}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_resumed_run_is_bit_identical(precision):
    def new_optimizer():
        return sgdx.nadam(sgdx.schedules.inverse_sqrt(0.1), state_precision=precision)

    state, w = jax.device_get(run(new_optimizer(), WEIGHTS, grads(slice(5))))
    resumed = run(new_optimizer(), w, grads(slice(5, 10)), state)
    chex.assert_trees_all_equal(resumed, run(new_optimizer(), WEIGHTS, grads(slice(10))))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (optax.sgd(0.1, 0.9), sgdx.momentum(0.1)),
        (optax.sgd(0.1, 0.9, nesterov=True), sgdx.nesterov({"w": 0.1})),
        (optax.sgd(optax.linear_schedule(1, 0, 9)), sgdx.sgd(optax.linear_schedule(1, 0, 9))),
        (optax.sgd(0.1, 0.9), sgdx.ports.optax.sgd(0.1, 0.9)),
        (optax.adagrad(0.1), sgdx.adagrad(0.1, eps=1e-7)),
        (optax.adadelta(1.0), sgdx.adadelta()),
        (optax.rmsprop(0.1), sgdx.rmsprop(0.1)),
        (optax.rmsprop(0.1, momentum=0.5), sgdx.ports.optax.rmsprop(0.1, momentum=0.5)),
        (optax.chain(optax.clip(9.0), optax.adamw(0.1, mask={"w": True})), sgdx.adamw(0.1)),
        (optax.inject_hyperparams(optax.adam)(0.1), sgdx.adam(0.1)),
        (optax.adamax(0.1), sgdx.adamax(0.1)),
        (optax.nadam(0.1), sgdx.nadam(0.1, schedule_decay=1e4)),
        (optax.amsgrad(0.1), sgdx.amsgrad(0.1)),
        (optax.lion(0.1), sgdx.lion(0.1)),
    ],
)
def test_a_run_carries_on_from_optax(theirs, ours):
    state, w = run(theirs, {"w": jnp.ones((3, 4))}, {"w": GRADS[:5]})
    found = run(ours, w, {"w": GRADS[5:]}, sgdx.convert_state(state, ours, w))[1]
    assert_allclose(found["w"], run(theirs, w, {"w": GRADS[5:]}, state)[1]["w"], atol=2e-5)


def test_a_run_carries_on_through_every_precision():
    g, w = normal((40, 2000)) + 1, jnp.zeros(2000)
    state = sgdx.adam().init(w)
    for part, precision in zip(np.split(g, 4), ["32bit", "8bit", "16bit", "auto"], strict=True):
        opt = sgdx.adam(state_precision=precision)
        state, w = run(opt, w, part, sgdx.convert_state(state, opt, w))
    assert state.count == 40
    wanted = descend("adam", lambda _, n: wide(g[n]), 0.0, 40, 1e-3)
    assert_allclose(w.mean(), wanted.mean(), rtol=0.01)


@pytest.mark.parametrize(
    ("source", "size", "message"),
    [
        (optax.rmsprop(0.1), 3, "the optimizer is adam"),
        (sgdx.adamax(), 3, "the optimizer is adam"),
        (optax.MultiSteps(optax.adam(0.1), 2), 3, "cannot convert a MultiStepsState"),
        (optax.adam(0.1), 2, r"no moments of shape \(3,\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(source, size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sgdx.convert_state(source.init(jnp.ones(size)), sgdx.adam(), jnp.ones(3))
