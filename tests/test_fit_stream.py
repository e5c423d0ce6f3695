"""`fit` on iterators and loaders."""

import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from sgdx.schedules import on_plateau
from tests.common import Loader, cpu_mesh
from tests.test_fit import COUNTER, DATA, SGD, W, X, Y, assert_same, cliff, dropped_squares, squares

pytestmark = pytest.mark.usefixtures("quick_compilation")

BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in range(0, 22, 4)]  # the last is short


def refilled(batches):
    x, y = np.zeros((4, 8), np.float32), np.zeros(4, np.float32)
    for batch in batches:
        size = len(batch[0])
        x[:size], y[:size] = batch
        yield x[:size], y[:size]


def by_hand(steps):
    w, losses = np.zeros(8), []
    for x, y in itertools.islice(itertools.cycle(BATCHES), steps):
        losses.append(np.mean((x @ w - y) ** 2))
        w -= 0.05 * 2 * x.T @ (x @ w - y) / len(x)
    return w, losses


@pytest.mark.parametrize("wrap", [iter, refilled, lambda batches: map(jax.device_put, batches)])
def test_an_iterator_trains_as_a_loop_does(wrap):
    result = sgdx.fit(squares, W, wrap(itertools.cycle(BATCHES)), SGD, steps=250)
    w, losses = by_hand(250)
    np.testing.assert_allclose(result.params, w, atol=1e-5)
    assert list(result.history["step"]) == [100, 200, 250]
    expected = [np.mean(part) for part in np.split(np.array(losses), [100, 200])]
    np.testing.assert_allclose(result.history["loss"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "records"),
    [
        ({"epochs": 2}, [6, 12]),
        ({"steps": 14}, [6, 12, 14]),
        ({"epochs": 2, "record_every": 4}, [4, 6, 10, 12]),
        ({"epochs": 2, "record_every": 3}, [3, 6, 9, 12]),
    ],
)
def test_a_loader_starts_again(options, records):
    result = sgdx.fit(squares, W, Loader(BATCHES), SGD, validation=Loader(BATCHES), **options)
    w, _ = by_hand(records[-1])
    assert list(result.history["step"]) == records
    np.testing.assert_allclose(result.params, w, atol=1e-6)
    assert result.history["val_loss"][-1] == pytest.approx(np.mean((X @ w - Y) ** 2), 1e-5)


def test_a_run_carries_on_where_the_iterator_stands():
    optimizer = sgdx.momentum(on_plateau(0.02, patience=0))
    options = {"key": 0, "validation": (X, -Y), "record_every": 3}
    whole = sgdx.fit(
        dropped_squares, W, itertools.cycle(BATCHES[:5]), optimizer, steps=20, **options
    )
    batches, result = itertools.cycle(BATCHES[:5]), W
    for steps in (4, 0, 5, 11):
        result = sgdx.fit(dropped_squares, result, batches, optimizer, steps=steps, **options)
    assert whole.history["learning_rate"][-1] < 0.02
    assert_same(result.checkpoint, whole.checkpoint)


def test_batches_are_neither_kept_nor_read_ahead_of_a_callback():
    made, alive = [], []

    def batches():
        while True:
            x = np.ones(3, np.float32)
            made.append(weakref.ref(x))
            alive.append(sum(ref() is not None for ref in made))
            yield x

    def callback(result):
        assert len(made) == result.checkpoint.step

    sgdx.fit(lambda w, x: w * x[0], 0.0, batches(), SGD, steps=250, callback=callback)
    assert len(made) == 250 and max(alive) <= 3


def test_divergence_leaves_a_copy_from_before_it():
    endless = itertools.repeat(np.zeros(1, np.float32))
    with pytest.raises(sgdx.DivergenceError, match="at step 8") as caught:
        sgdx.fit(cliff, 0.0, endless, COUNTER, steps=10**9, record_every=3)
    recovered = caught.value.recover()
    assert (recovered.params, list(recovered.history["loss"])) == (6, [-1, -4])


def test_data_that_run_out_end_the_run():
    with pytest.warns(UserWarning, match="ran out after 6 steps") as caught:
        result = sgdx.fit(squares, W, iter(BATCHES), SGD, steps=50)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(result.params, by_hand(6)[0], atol=1e-6)


@pytest.mark.usefixtures("on_a_cpu")
def test_sharded_batches_are_taken_as_they_are():
    mesh = cpu_mesh((2,), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    batches = (jax.device_put(batch, sharding) for batch in BATCHES[:5])
    result = sgdx.fit(squares, jnp.zeros(8), batches, SGD, epochs=1)
    np.testing.assert_allclose(result.params, by_hand(5)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"steps": None}, "may never end"),
        ({"steps": None, "epochs": 2}, "only once"),
        ({"batch_size": 4}, "are for arrays"),
        ({"data": iter([])}, "data is empty"),
        ({"validation": Loader([])}, "validation is empty"),
        ({"data": DATA, "validation": Loader(BATCHES)}, "validation must be arrays"),
        ({"metrics": lambda w, batch: {}}, "metrics need validation"),
        ({"monitor": "val_accuracy", "validation": DATA}, "not in the history"),
        ({"loss": dropped_squares}, "pass key="),
        ({"data": iter([(X, np.full(22, 2**31))])}, r"data\[1\] holds 2147483648"),
        ({"validation": Loader([DATA, (X * np.nan, Y)])}, r"row 0 of validation\[0\] in batch 1"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    arguments = {"loss": squares, "params": W, "data": iter(BATCHES), "optimizer": SGD, "steps": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        sgdx.fit(**arguments | mistake)


def test_sweep_refuses_an_iterator():
    with pytest.raises(TypeError, match="call fit for each run"):
        sgdx.sweep(squares, W, iter(BATCHES), optax.sgd, {"learning_rate": [0.1]})
