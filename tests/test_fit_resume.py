"""`fit`, stopped and resumed at any record, ends as the unbroken run does."""

import itertools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import sgdx
from sgdx.schedules import on_plateau
from tests.test_fit import COUNTER, DATA, W, X, Y, assert_same, climb, height
from tests.test_fit_stream import BATCHES

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).parent / "saved_states"
STEPS = 60
# Targets that the weights fit best on their way, so that the best record is in mid-run.
HALFWAY = X, (X - X.mean(0)) @ np.linalg.lstsq(X - X.mean(0), Y)[0] * 0.6


def centred(w, batch, model_state, key=None):
    """Least squares with dropout, on outputs that are centred as by a batch norm."""
    x, y = batch
    if key is None:
        return jnp.mean((x @ w - model_state - y) ** 2), model_state
    outputs = (x * jax.random.uniform(key, x.shape, minval=0.5, maxval=1.5)) @ w
    value = jnp.mean((outputs - outputs.mean() - y) ** 2)
    return value, 0.5 * model_state + 0.5 * outputs.mean()


def recipe(seed):
    """An optimizer, `fit`'s options, and the data as they stand after some steps."""
    rng = np.random.default_rng(seed)
    is_stream, has_everything = seed % 2, seed < 2

    def maybe():
        return has_everything or rng.random() < 0.6

    rate = on_plateau(0.05, 0.9, patience=0) if maybe() else 0.05
    optimizer = [sgdx.adam, sgdx.nesterov, sgdx.momentum][seed // 2 % 3](rate)
    if maybe():
        optimizer = sgdx.chain(optimizer, sgdx.average_weights(0.5))
    if maybe():
        optimizer = sgdx.MultiSteps(optimizer, 3)
    options = {"key": seed, "model_state": np.float32(0), "record_every": 2, "progress": False}
    options |= {"patience": int(rng.integers(4, 7))} if maybe() else {}
    options |= {"validation": HALFWAY} if is_stream or maybe() else {}
    if is_stream:
        return optimizer, options, lambda n: itertools.islice(itertools.cycle(BATCHES), n, None)
    sampling = "shuffle" if maybe() else "independent"
    return optimizer, options | {"batch_size": 5, "sampling": sampling}, lambda _: DATA


def through_orbax(checkpoint, template, path):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(path, checkpoint)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, template)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
)
def test_a_run_resumed_at_any_record_ends_as_the_unbroken_one(seed, tmp_path):
    optimizer, options, data = recipe(seed)
    seen = []
    whole = sgdx.fit(centred, W, data(0), optimizer, steps=STEPS, callback=seen.append, **options)
    saved = [result.checkpoint for result in seen if result.checkpoint.step < STEPS]
    plain = sgdx.Checkpoint(W, optimizer.init(W), model_state=np.zeros((), np.float32))
    template = plain.with_best() if "patience" in options else plain
    late = saved[-2]
    restored = [
        through_orbax(late, template, tmp_path / "run"),
        serialization.from_bytes(plain, serialization.to_bytes(late)),
        pickle.loads(pickle.dumps(late)),
    ]
    if seed < 2:
        assert late.metric["failures"] >= 2 and whole.checkpoint.step > 2
        assert whole.history["learning_rate"][-1] < 0.05
    for checkpoint in saved + restored:
        step = checkpoint.step
        rest = sgdx.fit(centred, checkpoint, data(step), optimizer, steps=STEPS - step, **options)
        for part in ("params", "model_state", "checkpoint"):
            assert_same(getattr(rest, part), getattr(whole, part))
        later = whole.history["step"] > step
        assert_same(rest.history["step"], whole.history["step"][later])
        assert_same(rest.history, {name: whole.history[name][later] for name in rest.history})
    if seed % 2 == 0:  # with `patience`, a result goes back to its best, which an iterator cannot

        def stop(result):
            return "stop" if result.checkpoint.step == late.step else None

        part = sgdx.fit(centred, W, DATA, optimizer, steps=STEPS, callback=stop, **options)
        left = STEPS - part.checkpoint.step
        rest = sgdx.fit(centred, part, DATA, optimizer, steps=left, **options)
        assert_same((rest.params, rest.checkpoint), (whole.params, whole.checkpoint))


PEAK = {"metrics": height, "monitor": "score", "mode": "max", "patience": 2}


def test_a_run_that_carries_on_from_its_best_has_that_to_beat():
    first = sgdx.fit(climb, 0.0, None, COUNTER, epochs=4, **PEAK)
    rest = sgdx.fit(climb, first, None, COUNTER, epochs=100, **PEAK)
    assert (first.params, rest.params, list(rest.history["step"])) == (3, 3, [4, 5, 6])


def test_the_best_is_measured_again_when_the_monitor_changes():
    seen = []
    sgdx.fit(climb, 0.0, None, COUNTER, epochs=4, callback=seen.append, **PEAK)
    further = PEAK | {"metrics": lambda w, _: {"score": -100 - (w - 7) ** 2}}
    assert sgdx.fit(climb, seen[-1], None, COUNTER, epochs=100, **further).params == 7
    assert sgdx.fit(climb, seen[-1], None, COUNTER, epochs=2).params == 6


@pytest.mark.parametrize("saver", ["pickle", "msgpack", "orbax"])
def test_a_checkpoint_of_release_0_2_carries_on(saver):
    """Its callback saved it after three epochs under `patience=4`."""

    def loss(w, x):
        return jnp.mean((w[0] * x / 5 + w[1] - 1) ** 2)

    w, data, path = jnp.zeros(2), np.arange(6, dtype=np.float32), SAVED / f"checkpoint_0_2.{saver}"
    optimizer = sgdx.momentum(on_plateau(0.1, patience=0))
    options = {"batch_size": 2, "key": 0, "validation": data[:3]}
    empty = sgdx.fit(loss, w, data, optimizer, steps=0, patience=4, **options)
    for template in (sgdx.Checkpoint(w, optimizer.init(w)), empty.checkpoint):
        if saver == "pickle":
            saved = pickle.loads(path.read_bytes())
        elif saver == "msgpack":
            saved = serialization.from_bytes(template, path.read_bytes())
        else:
            with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
                saved = checkpointer.restore(path, template)
        rest = sgdx.fit(loss, saved, data, optimizer, epochs=3, **options)
        assert list(rest.history["step"]) == [12, 15, 18]
        np.testing.assert_allclose(rest.params, [-0.28507724, 0.63368702], rtol=1e-5)
    stopped = sgdx.fit(loss, saved, data, optimizer, epochs=3, patience=4, **options)
    assert loss(stopped.params, data[:3]) <= saved.metric * (1 + 1e-5)


def test_the_step_on_waiting_gradients_is_not_in_the_checkpoint():
    optimizer = sgdx.MultiSteps(optax.sgd(1.0), 4)
    part = sgdx.fit(climb, 0.0, None, optimizer, steps=3)
    assert (part.params, part.checkpoint.params) == (1, 0)
    assert sgdx.fit(climb, part, None, optimizer, steps=5).params == 2
