import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from tests.test_fit import DATA, W, dropped_squares, squares

pytestmark = pytest.mark.usefixtures("quick_compilation")


OPTIONS = {"batch_size": 11, "epochs": 6, "validation": DATA}


def random_weights(key):
    return jax.random.normal(key, (8,))


@functools.cache
def fit_alone():
    """With the seed 4, a healthy run, and the step at which another diverges."""
    start = random_weights(jax.random.key(4))
    healthy = sgdx.fit(dropped_squares, start, DATA, optax.sgd(0.05, 0.5), key=4, **OPTIONS)
    with pytest.raises(sgdx.DivergenceError) as caught:
        sgdx.fit(dropped_squares, start, DATA, optax.sgd(1e4, 0.0), key=4, **OPTIONS)
    return healthy, caught.value.step


# On a CPU, a weight of three axes is taken for a convolution's, and the runs then go in turn.
@pytest.mark.parametrize("shape", [(1,), (1, 1, 1)], ids=["together", "in turn"])
def test_each_run_is_that_of_fit_and_one_may_diverge(shape):
    traces = []

    def init(key):
        return {"w": random_weights(key), "unused": jnp.zeros(shape), "id": jnp.array(7)}

    def loss(params, batch, key=None):
        traces.append(key is not None)
        return dropped_squares(params["w"], batch, key)

    grid = {"learning_rate": [0.01, 1e4, 0.05], "momentum": [0.0, 0.5]}
    runs = sgdx.sweep(loss, init, DATA, optax.sgd, grid, key=[3, 4], **OPTIONS)
    assert sum(traces) == 1
    assert runs.history["loss"].shape == (3, 2, 2, 6)
    assert runs.params["id"].shape == (3, 2, 2)
    assert (runs.diverged_at > 0).sum(axis=(1, 2)).tolist() == [0, 4, 0]
    assert np.isnan(runs.history["loss"][1, ..., -1]).all()

    alone, bad_step = fit_alone()
    np.testing.assert_allclose(np.asarray(runs.params["w"])[2, 1, 1], alone.params, atol=1e-5)
    np.testing.assert_allclose(runs.history["val_loss"][2, 1, 1], alone.history["val_loss"], 1e-5)
    np.testing.assert_array_equal(runs.history["step"], alone.history["step"])
    assert runs.diverged_at[1, 0, 1] == bad_step


def test_seeds_alone_with_steps_and_model_state():
    def loss(w, batch, model_state):
        return squares(w, batch), model_state + batch[1].sum()

    keys = jax.random.split(jax.random.key(0), 3)
    options = {"batch_size": 2, "steps": 15, "record_every": 4, "model_state": 0.0}
    runs = sgdx.sweep(loss, W, DATA, lambda: optax.sgd(0.1), key=keys, **options)
    assert len(set(runs.history["loss"][:, 0])) == 3
    alone = sgdx.fit(loss, W, DATA, optax.sgd(0.1), key=keys[1], **options)
    assert list(runs.history["step"]) == list(alone.history["step"]) == [4, 8, 11, 15]
    np.testing.assert_allclose(runs.model_state[1], alone.model_state, rtol=1e-5)
    np.testing.assert_allclose(runs.params[1], alone.params, atol=1e-5)


def test_a_grid_may_hold_infinity():
    def clipped(limit):
        return optax.chain(optax.clip(limit), optax.sgd(1.0))

    runs = sgdx.sweep(lambda w, _: -2 * w, 0.0, None, clipped, {"limit": [0.5, np.inf]})
    assert runs.params.tolist() == [0.5, 2]


def test_unsigned_seeds_are_not_taken_for_one_key():
    def first_draws(key):
        runs = sgdx.sweep(squares, random_weights, DATA, optax.set_to_zero, key=key, epochs=0)
        return runs.params.tolist()

    seeds = np.array([5, 6, 7], np.uint32)
    expected = [random_weights(jax.random.key(int(seed))).tolist() for seed in seeds]
    assert first_draws(seeds) == expected
    assert first_draws(list(seeds[:2])) == expected[:2]
    assert first_draws([jax.random.PRNGKey(5), jax.random.PRNGKey(6)]) == expected[:2]
    with pytest.raises(ValueError, match="two seeds or one"):
        first_draws(seeds[:2])


@pytest.mark.parametrize(
    ("optimizer", "grid", "message"),
    [
        (optax.sgd(0.1), None, "a function that makes the optimizer"),
        (optax.sgd, [0.1], "grid must be a dict"),
        (optax.sgd, {"learning_rate": 0.1}, "list of numbers"),
        (optax.sgd, {"learning_rate": []}, "list of numbers"),
        (optax.sgd, {"lr": [0.1]}, "'lr'"),
    ],
)
def test_a_mistake_is_named(optimizer, grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sgdx.sweep(squares, W, DATA, optimizer, grid)
