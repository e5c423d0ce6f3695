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


def with_everything():
    adam = sgdx.adam(on_plateau(0.05, 0.9, patience=0))
    return sgdx.MultiSteps(sgdx.chain(adam, sgdx.average_weights(0.5)), 3)


# Each is an optimizer and options for `fit`. Those without a batch size read an iterator.
RECIPES = {
    "everything, on arrays": (
        with_everything(),
        {"batch_size": 5, "patience": 6, "validation": HALFWAY},
    ),
    "everything, on an iterator": (with_everything(), {"patience": 5, "validation": HALFWAY}),
    "patience on the training loss": (
        sgdx.nesterov(on_plateau(0.05, 0.9, patience=0)),
        {"batch_size": 5, "patience": 4, "sampling": "independent"},
    ),
    "no patience": (
        sgdx.chain(sgdx.momentum(0.05), sgdx.average_weights(0.5)),
        {"validation": HALFWAY},
    ),
}


def through_orbax(checkpoint, template, path):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(path, checkpoint)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, template)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if "everything" in x else pytest.mark.slow) for x in RECIPES]
)
def test_a_resumed_run_ends_as_the_unbroken_one(name, tmp_path):
    optimizer, options = RECIPES[name]
    is_stream = "batch_size" not in options
    options = options | {"key": int(is_stream), "model_state": np.float32(0), "record_every": 2}

    def data(steps_done):
        return itertools.islice(itertools.cycle(BATCHES), steps_done, None) if is_stream else DATA

    seen, steps = [], 60 if "patience" in options else 16
    whole = sgdx.fit(centred, W, data(0), optimizer, steps=steps, callback=seen.append, **options)
    saved = [result.checkpoint for result in seen if result.checkpoint.step < steps]
    plain = sgdx.Checkpoint(W, optimizer.init(W), model_state=np.zeros((), np.float32))
    template = plain.with_best() if "patience" in options else plain
    late = saved[-2]
    restored = [
        through_orbax(late, template, tmp_path / "run"),
        serialization.from_bytes(plain, serialization.to_bytes(late)),
        pickle.loads(pickle.dumps(late)),
    ]
    if "everything" in name:
        assert late.metric["failures"] >= 2 and whole.checkpoint.step > 2
        assert whole.history["learning_rate"][-1] < 0.05
    for checkpoint in saved[::2] + restored:
        step = checkpoint.step
        rest = sgdx.fit(centred, checkpoint, data(step), optimizer, steps=steps - step, **options)
        for part in ("params", "model_state", "checkpoint"):
            assert_same(getattr(rest, part), getattr(whole, part))
        later = whole.history["step"] > step
        assert_same(rest.history["step"], whole.history["step"][later])
        assert_same(rest.history, {key: whole.history[key][later] for key in rest.history})
    if not is_stream:  # with `patience`, a result goes back to its best, which an iterator cannot

        def stop(result):
            return "stop" if result.checkpoint.step == late.step else None

        part = sgdx.fit(centred, W, DATA, optimizer, steps=steps, callback=stop, **options)
        left = steps - part.checkpoint.step
        rest = sgdx.fit(centred, part, DATA, optimizer, steps=left, **options)
        assert_same((rest.params, rest.checkpoint), (whole.params, whole.checkpoint))


PEAK = {"metrics": height, "monitor": "score", "mode": "max", "patience": 2}


def test_a_run_that_carries_on_from_its_best_has_that_to_beat():
    first = sgdx.fit(climb, 0.0, None, COUNTER, epochs=4, **PEAK)
    rest = sgdx.fit(climb, first, None, COUNTER, epochs=100, **PEAK)
    assert (first.params, rest.params, list(rest.history["step"])) == (3, 3, [4, 5, 6])


def test_a_run_that_is_out_of_patience_goes_on_only_from_step_zero():
    seen = []
    whole = sgdx.fit(climb, 0.0, None, COUNTER, epochs=100, callback=seen.append, **PEAK)
    last = seen[-1].checkpoint
    ended = sgdx.fit(climb, last, None, COUNTER, epochs=100, **PEAK)
    assert ended.params == 3
    assert_same(ended.history, {name: column[:0] for name, column in whole.history.items()})
    afresh = sgdx.fit(climb, last._replace(step=0), None, COUNTER, epochs=100, **PEAK)
    assert (afresh.params, list(afresh.history["step"])) == (7, [1, 2, 3, 4])


def test_the_best_is_measured_again_when_the_monitor_changes():
    seen = []
    sgdx.fit(climb, 0.0, None, COUNTER, epochs=4, callback=seen.append, **PEAK)
    further = PEAK | {"metrics": lambda w, _: {"score": -100 - (w - 7) ** 2}}
    assert sgdx.fit(climb, seen[-1], None, COUNTER, epochs=100, **further).params == 7
    assert sgdx.fit(climb, seen[-1], None, COUNTER, epochs=2).params == 6


@pytest.mark.parametrize("saver", ["pickle", "msgpack", "orbax"])
@pytest.mark.slow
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
