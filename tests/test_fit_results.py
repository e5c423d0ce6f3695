"""What `fit` and `sweep` record and return describes one and the same model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
import sgdx.ports.optax
from tests.test_fit import DATA, W, X, Y, dropped_squares, squares
from tests.test_fit_stream import BATCHES, Loader

pytestmark = pytest.mark.usefixtures("quick_compilation")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_dtype_promotion("standard"):  # optax's wrappers mix dtypes
        yield


def test_patience_on_the_training_loss_returns_the_weights_that_scored_it():
    result = sgdx.fit(lambda w, _: w**2, 1.0, None, sgdx.momentum(0.1), steps=100, patience=2)
    assert result.history["loss"].min() == pytest.approx(float(result.params) ** 2, 1e-5)
    assert result.history["loss"].min() == pytest.approx(0.062**2, 1e-4)


@pytest.mark.parametrize(
    ("options", "monitor"),
    [({"data": DATA, "batch_size": 4}, "error"), ({"data": Loader(BATCHES)}, "loss")],
)
def test_patience_measures_the_loss_and_its_outputs_over_all_batches(options, monitor):
    def loss(w, batch, key=None):
        return dropped_squares(w, batch, key), {"error": jnp.mean(abs(batch[0] @ w - batch[1]))}

    stopping = {"epochs": 30, "key": 0, "patience": 2, "monitor": monitor}
    result = sgdx.fit(loss, W, optimizer=sgdx.nesterov(0.05), **stopping, **options)
    value, outputs = jax.jit(loss)(result.params, DATA)
    assert result.history[monitor].min() == pytest.approx(float(outputs.get(monitor, value)), 1e-5)


def test_patience_on_the_training_loss_of_an_iterator_is_refused():
    with pytest.raises(ValueError, match="Pass validation="):
        sgdx.fit(squares, W, batches := iter(BATCHES), sgdx.sgd(0.1), steps=5, patience=1)
    assert next(batches) is BATCHES[0]


def test_patience_copes_with_a_required_key_and_a_skipped_batch():
    def loss(w, x, key):
        return jnp.mean((w - x) ** 2)

    data, optimizer = np.float32([1, np.nan, 1]), sgdx.apply_if_finite(sgdx.sgd(0.25), 5)
    result = sgdx.fit(loss, 0.0, data, optimizer, batch_size=1, epochs=2, key=0, patience=0)
    assert list(result.history["loss"]) == [1 / 16, 1 / 256]


def slope(w, x):
    return -jnp.sum(w) * jnp.mean(x)


SLOPES, SGD = np.float32([[1], [2], [6]]), optax.sgd(1.0)
HALVE = optax.scale(0.5)


@pytest.mark.parametrize(
    "library", [sgdx, pytest.param(optax, marks=slow)], ids=lambda library: library.__name__
)
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o: o.MultiSteps(SGD, 4), 3),
        pytest.param(lambda o: o.MultiSteps(SGD, 1), 9, marks=slow),
        pytest.param(lambda o: o.MultiSteps(SGD, lambda n: 2 + 5 * n), 7.5, marks=slow),
        pytest.param(lambda o: o.MultiSteps(SGD, 7, use_grad_mean=False), 9, marks=slow),
        pytest.param(lambda o: o.MultiSteps(sgdx.adam(0.1), 4), 0.1, marks=slow),
        pytest.param(lambda o: o.apply_if_finite(o.MultiSteps(SGD, 4), 1), 3, marks=slow),
        pytest.param(lambda o: optax.chain(HALVE, o.MultiSteps(SGD, 5)), 1.5, marks=slow),
        pytest.param(lambda o: o.MultiSteps(optax.polyak_sgd(1, f_min=-99), 4), 3, marks=slow),
    ],
)
def test_waiting_gradients_make_a_last_step(make, expected, library):
    result = sgdx.fit(slope, 0.0, iter(SLOPES), make(library), steps=3, validation=SLOPES[0])
    assert result.params == pytest.approx(expected, 1e-5)
    assert result.history["val_loss"][-1] == pytest.approx(-expected, 1e-5)


PORT = sgdx.ports.optax
LIBRARIES = [sgdx, pytest.param(PORT, marks=slow), pytest.param(optax, marks=slow)]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("takes_mean", "expected"), [(True, 3.5), (False, 8.5)])
def test_an_earlier_link_adds_nothing_to_that_step(library, takes_mean, expected):
    accumulator = library.MultiSteps(SGD, 4, use_grad_mean=takes_mean)
    optimizer = library.chain(optax.add_decayed_weights(0.5), accumulator)
    result = sgdx.fit(slope, 1.0, iter(SLOPES), optimizer, steps=3)
    assert result.params == pytest.approx(expected, 1e-5)


def test_apply_every_steps_on_waiting_gradients():
    optimizer = optax.chain(optax.sgd(1.0, 0.5), optax.apply_every(4))
    assert sgdx.fit(slope, 0.0, iter(SLOPES), optimizer, steps=3).params == 1 + 2.5 + 7.25


@pytest.mark.parametrize("library", LIBRARIES)
def test_nested_accumulators_step_on_all_that_waits(library):
    optimizer = library.MultiSteps(library.MultiSteps(SGD, 3), 2)
    result, found = 0.0, []
    for x in np.float32([[2], [4], [9], [1], [1], [1], [5]]):
        result = sgdx.fit(slope, result, iter([x]), optimizer, steps=1)
        found.append(result.params)
    np.testing.assert_allclose(found, [2, 3, 6, 4, 3, 3, 3 + 5], rtol=1e-6)


def root(w, x):
    """At w = 0 and x = 0 it is finite, and its gradient is not."""
    return jnp.sqrt(w + jnp.sum(x))


ROOTS, FIVE_STEPS = np.float32([[0.25], [0], [1], [1]]), sgdx.MultiSteps(SGD, 5)


def test_a_pending_step_that_breaks_the_weights_is_a_divergence():
    with pytest.raises(sgdx.DivergenceError, match="at step 4") as caught:
        sgdx.fit(root, 0.0, iter(ROOTS), FIVE_STEPS, steps=4, record_every=1)
    recovered = caught.value.recover()
    assert (recovered.params, recovered.checkpoint.step, recovered.state.mini_step) == (0, 3, 0)

    seen = []
    with pytest.raises(sgdx.DivergenceError, match="at step 2") as caught:
        sgdx.fit(root, 0.0, iter(ROOTS), FIVE_STEPS, steps=4, record_every=1, callback=seen.append)
    assert [result.params for result in seen] == [caught.value.recover().params] == [-1]


def test_a_sweep_marks_a_pending_step_that_breaks_the_weights():
    def make(rate):
        return sgdx.MultiSteps(optax.sgd(rate), 4)

    runs = sgdx.sweep(lambda w, _: 1e30 * w, 0.0, None, make, {"rate": [1.0, 1e30]}, steps=3)
    assert runs.diverged_at.tolist() == [0, 3]


@pytest.mark.parametrize("kind", ["arrays", "iterator", pytest.param("sweep", marks=slow)])
def test_a_record_of_skipped_batches_is_no_divergence(kind):
    def loss(w, x):
        return slope(w, x), {"error": jnp.mean(x)}

    data, optimizer = np.float32([[1], [np.nan], [1]]), sgdx.apply_if_finite(SGD, 5)
    options = {"steps": 3, "record_every": 1, "monitor": "error"}
    if kind == "iterator":
        result = sgdx.fit(loss, 0.0, iter(data), optimizer, **options)
    elif kind == "arrays":
        result = sgdx.fit(loss, 0.0, data, optimizer, batch_size=1, key=0, **options)
    else:
        result = sgdx.sweep(loss, 0.0, data, lambda: optimizer, batch_size=1, key=[0, 1], **options)
        assert not result.diverged_at.any()
    assert np.all(result.params == 2)
    assert np.all(np.isnan(result.history["error"]).sum(axis=-1) == 1)


def test_the_port_records_a_rate_only_if_it_is_injected():
    plain, injected = PORT.sgd(0.5), PORT.inject_hyperparams(PORT.sgd)(lambda step: 0.5)
    assert "learning_rate" not in sgdx.fit(slope, 0.0, SLOPES, plain).history
    assert sgdx.fit(slope, 0.0, SLOPES, injected).history["learning_rate"] == [0.5]


@pytest.mark.parametrize("library", [sgdx, pytest.param(optax, marks=slow)])
def test_only_the_groups_that_accumulate_take_that_step(library):
    groups = {"a": library.MultiSteps(SGD, 4), "b": library.MultiSteps(optax.sgd(1.0, 0.5), 3)}
    groups = {name: x.gradient_transformation() for name, x in groups.items()}
    optimizer = library.partition(groups | {"c": optax.sgd(1.0, 0.5)}, ["a", "b", "c"])
    result = sgdx.fit(lambda w, x: -sum(w) * x[0], [0.0] * 3, iter(SLOPES), optimizer, steps=3)
    np.testing.assert_allclose(result.params, [3, 3, 1 + 2.5 + 7.25], rtol=1e-6)


def test_a_sweep_steps_on_waiting_gradients_in_16_bits():
    def make(k):
        return sgdx.MultiSteps(sgdx.sgd(1.0), k)

    w = jnp.zeros((), jnp.bfloat16)
    runs = sgdx.sweep(lambda w, _: -w, w, None, make, {"k": [1, 2, 4]}, steps=3)
    assert runs.params.tolist() == [3, 2, 1]


@pytest.mark.parametrize("library", [sgdx, pytest.param(optax, marks=slow)])
@pytest.mark.parametrize("inside", [True, pytest.param(False, marks=slow)])
def test_only_the_bad_batch_is_missing_from_the_history(library, inside):
    optimizer = library.MultiSteps(library.apply_if_finite(SGD, 5), 2)
    expected = [0, np.nan, 0, 0, -1, -1]
    if not inside:
        optimizer = library.MultiSteps(SGD, 2, should_skip_update_fn=optax.skip_not_finite)
        expected = [0, np.nan, 0, -1, -1, -2]
    data = np.float32([1, np.nan, 1, 1, 1, 1])[:, None]
    result = sgdx.fit(slope, 0.0, iter(data), optimizer, steps=6, record_every=1)
    np.testing.assert_array_equal(result.history["loss"], expected)


@pytest.mark.parametrize("library", [sgdx, pytest.param(optax, marks=slow)])
def test_a_run_diverges_at_the_step_where_apply_if_finite_gives_up(library):
    def make(most):
        return library.apply_if_finite(SGD, most)

    w, optimizer = jnp.ones(()), make(2)
    for data in np.float32([[np.nan], [np.inf]]):
        runs = sgdx.sweep(slope, w, data, make, {"most": [2, 9, 99]}, epochs=50)
        assert runs.diverged_at.tolist() == [3, 10, 0]
        with pytest.raises(sgdx.DivergenceError, match="at step 3"):
            sgdx.fit(slope, w, data, optimizer, epochs=50)


def normed(w, batch, model_state, key=None):
    """Its state is a running mean, a running total and a constant."""
    outputs = batch[0] @ w + model_state["shift"]
    new = {
        "mean": 0.99 * model_state["mean"] + 0.01 * outputs.mean(),
        "seen": model_state["seen"] + len(outputs),
    }
    mean = model_state["mean"] if key is None else outputs.mean()
    return jnp.mean((outputs - mean - batch[1]) ** 2), model_state | new


SHIFTED = X + 3, Y
NORMED = {"model_state": {"mean": 0.0, "seen": 0.0, "shift": 2.0}, "key": 0, "steps": 20}
NORMED |= {"validation": SHIFTED}


@pytest.mark.parametrize("options", [{"data": (X + 3, Y), "batch_size": 2}, {"data": "loader"}])
def test_every_batch_counts_the_same_in_the_statistics(options):
    def loss(w, batch, model_state):
        return squares(w, batch), 0.5 * model_state + 0.5 * jnp.mean(batch[0] @ w)

    if options["data"] == "loader":
        options = {"data": Loader([(X[i : i + 2] + 3, Y[i : i + 2]) for i in range(0, 22, 2)])}
    optimizer = averaged(0.1)
    result = sgdx.fit(loss, W, optimizer=optimizer, epochs=1, key=0, model_state=0.0, **options)
    assert result.model_state == pytest.approx(float(np.mean((X + 3) @ result.params)), abs=1e-5)


def averaged(rate):
    return sgdx.chain(sgdx.adam(rate), sgdx.average_weights(0.9))


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (averaged, "arrays"),
        pytest.param(averaged, "loader", marks=slow),
        pytest.param(averaged, "sweep", marks=slow),
        pytest.param(sgdx.schedule_free_adamw, "arrays", marks=slow),
        pytest.param(optax.contrib.schedule_free_adamw, "arrays", marks=slow),
    ],
)
def test_statistics_are_measured_at_averaged_weights(make, kind):
    if kind == "sweep":
        result = sgdx.sweep(normed, W, SHIFTED, lambda: make(0.1), **NORMED)
    else:
        data = Loader([SHIFTED]) if kind == "loader" else SHIFTED
        result = sgdx.fit(normed, W, data, make(0.1), **NORMED)
        assert abs(result.checkpoint.model_state["mean"] - result.model_state["mean"]) > 0.5
    state = result.model_state
    assert state["mean"] == pytest.approx(float(np.mean(SHIFTED[0] @ result.params)) + 2, abs=5e-3)
    assert (state["seen"], state["shift"]) == (20 * 22, 2)
    expected = float(normed(result.params, SHIFTED, state)[0])
    assert result.history["val_loss"][-1] == pytest.approx(expected, 1e-5)
