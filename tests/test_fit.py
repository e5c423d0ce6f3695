import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sgdx
import sgdx.ports.optax
from sgdx.schedules import on_plateau
from tests.common import cpu_mesh

RNG = np.random.default_rng(0)
X = RNG.normal(size=(22, 8)).astype(np.float32)
Y = RNG.normal(size=22).astype(np.float32)
DATA = (X, Y)
W = np.zeros(8, np.float32)
SGD = optax.sgd(0.05)
COUNTER = optax.sgd(1.0)


pytestmark = pytest.mark.usefixtures("quick_compilation")


def squares(w, batch):
    x, y = batch
    return jnp.mean((x @ w - y) ** 2)


def dropped_squares(w, batch, key=None):
    x, y = batch
    return squares(w, (x if key is None else x * jax.random.uniform(key, x.shape), y))


def uses(w, ids):
    """Under SGD at rate 1, w[i] ends as example i's total weight in the gradients."""
    return -jnp.mean(w[ids])


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_full_batch_is_gradient_descent():
    w, losses = np.zeros(8), []
    for _ in range(1500):  # more records than one compiled call holds
        losses.append(np.mean((X @ w - Y) ** 2))
        w -= 0.05 * 2 * X.T @ (X @ w - Y) / len(X)
    result = sgdx.fit(squares, W, DATA, SGD, epochs=1500)
    np.testing.assert_allclose(result.params, w, atol=1e-5)
    np.testing.assert_allclose(result.history["loss"], losses, rtol=1e-5)
    assert_same(result.history["step"], np.arange(1, 1501))


@pytest.mark.parametrize(("size", "every"), [(1, None), (4, 5), (21, 1)])
def test_each_example_has_the_same_weight(size, every):
    result = sgdx.fit(
        uses, np.zeros(22), np.arange(22), COUNTER,
        batch_size=size, epochs=3, key=0, record_every=every,
    )  # fmt: skip
    np.testing.assert_allclose(result.params, 3 / size, rtol=1e-6)
    assert result.history["step"][-1] == 3 * -(-22 // size)


def test_each_epoch_and_key_has_its_own_order():
    def orders(key):
        result = sgdx.fit(
            first_id, 0.0, np.arange(22.0), SGD, batch_size=1, epochs=2, key=key, record_every=1
        )
        return result.history["loss"].reshape(2, 22)

    def first_id(w, ids):
        return ids[0] + 0 * w

    first, second = orders(0)
    assert sorted(first) == sorted(second) == list(range(22))
    assert list(first) != list(second)
    assert list(first) != list(orders(1)[0])
    assert_same(orders(jax.random.PRNGKey(0)), orders(jax.random.key(0)))


def test_independent_draws_are_uniform_with_replacement():
    result = sgdx.fit(
        uses, np.zeros(2000), np.arange(2000), COUNTER,
        batch_size=8, key=0, sampling="independent",
    )  # fmt: skip
    counts = np.asarray(result.params) * 8
    assert counts.sum() == 2000
    assert np.mean(counts == 0) == pytest.approx(np.exp(-1), abs=0.03)


def test_each_step_has_its_own_key_and_validation_has_none():
    def noise(w, batch, key=None):
        return 0 * w + (-1.0 if key is None else jax.random.uniform(key))

    history = sgdx.fit(
        noise, 0.0, Y, SGD, batch_size=5, epochs=3, key=0, record_every=1, validation=Y
    ).history
    assert len(set(history["loss"])) == 15
    assert set(history["val_loss"]) == {-1}


def test_records_within_an_epoch_do_not_change_the_run():
    options = {"batch_size": 4, "epochs": 2, "key": 0}
    plain = sgdx.fit(dropped_squares, W, DATA, SGD, **options)
    close = sgdx.fit(
        dropped_squares, W, DATA, SGD, record_every=4, validation=(X[:5], Y[:5]),
        metrics=lambda w, batch: {"worst": jnp.max(batch[0] @ w)}, **options,
    )  # fmt: skip
    np.testing.assert_allclose(close.params, plain.params, atol=1e-6)
    assert list(close.history["step"]) == [4, 6, 10, 12]
    outputs = X[:5] @ np.asarray(close.params)
    assert close.history["val_worst"][-1] == pytest.approx(outputs.max(), 1e-5)
    assert close.history["val_loss"][-1] == pytest.approx(np.mean((outputs - Y[:5]) ** 2), 1e-5)


def test_the_metric_reaches_exactly_one_update():
    def update(grads, seen, params=None, *, metric, **others):
        return jax.tree.map(lambda g: -0.05 * g, grads), jnp.append(seen[1:], metric)

    spy = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(9), update)
    result = sgdx.fit(squares, W, DATA, spy, batch_size=8, epochs=3, key=0, validation=DATA)
    expected = np.full(9, np.nan, np.float32)
    expected[[3, 6]] = result.history["val_loss"][:2]
    assert_same(result.state, expected)
    assert result.checkpoint.metric == result.history["val_loss"][2]


@pytest.mark.parametrize("accumulate", [optax.MultiSteps, sgdx.MultiSteps])
def test_the_plateau_rule_cuts_once_for_each_failure(accumulate):
    optimizer = accumulate(sgdx.sgd(on_plateau(1.0, patience=0)), 2)
    with jax.numpy_dtype_promotion("standard"):  # MultiSteps mixes dtypes
        result = sgdx.fit(
            lambda w, _: 0 * w + 1, 0.0, Y[:4], optimizer, batch_size=1, epochs=4, key=0
        )
    assert list(result.history["learning_rate"]) == [1, 1, 0.5, 0.25]


def test_a_16_bit_run_in_two_halves_is_identical():
    def loss(w, batch, key=None):
        return dropped_squares(w.astype(jnp.float32), batch, key)

    optimizer = sgdx.nesterov(on_plateau(0.02, patience=0))
    options = {"key": 5, "validation": (X, -Y)}
    whole = sgdx.fit(loss, W.astype(jnp.bfloat16), DATA, optimizer, epochs=6, **options)
    half = sgdx.fit(loss, W.astype(jnp.bfloat16), DATA, optimizer, epochs=3, **options)
    saved = jax.device_get(half.checkpoint)
    rest = sgdx.fit(loss, saved, DATA, optimizer, epochs=3, **options)
    assert whole.history["learning_rate"][3] < whole.history["learning_rate"][2]
    assert_same((rest.params, rest.checkpoint), (whole.params, whole.checkpoint))
    assert_same(rest.history, {name: rows[3:] for name, rows in whole.history.items()})


@pytest.mark.parametrize("every", [None, 2])
def test_a_run_can_be_cut_at_any_step(every):
    optimizer = sgdx.momentum(on_plateau(0.02, patience=0))
    options = {"batch_size": 5, "key": 5, "validation": (X, -Y), "record_every": every}
    whole = sgdx.fit(dropped_squares, W, DATA, optimizer, epochs=4, **options)
    assert whole.history["learning_rate"][-1] < 0.02
    for seed in range(5):
        cuts = np.sort(np.random.default_rng(seed).integers(20, size=4))
        result = W
        for steps in np.diff([0, *cuts, 20]):
            result = sgdx.fit(dropped_squares, result, DATA, optimizer, steps=steps, **options)
        assert_same(result.checkpoint, whole.checkpoint)
    part = sgdx.fit(dropped_squares, W, DATA, optimizer, steps=7, **options)
    rest = sgdx.fit(dropped_squares, part, DATA, optimizer, epochs=3, **options)
    assert (part.history["step"][-1], rest.history["step"][-1]) == (7, 20)


def test_steps_go_on_with_data_of_another_size():
    first = sgdx.fit(squares, W, DATA, SGD, epochs=10)
    then = sgdx.fit(squares, first, (X[:4], Y[:4]), SGD, batch_size=2, key=0)
    assert list(then.history["step"]) == [12]
    halfway = sgdx.Checkpoint(W, SGD.init(W), step=7, offset=7)
    then = sgdx.fit(squares, halfway, (X[:4], Y[:4]), SGD, batch_size=2, key=0)
    assert list(then.history["step"]) == [9]


def test_the_loss_and_its_extra_outputs_are_means_over_examples():
    def loss(w, batch):
        return squares(w, batch), {"positive": jnp.mean(batch[1] > 0, dtype=float)}

    options = {"batch_size": 7, "key": 0, "validation": (X[:5], Y[:5])}
    history = sgdx.fit(loss, W, DATA, optax.set_to_zero(), **options).history
    np.testing.assert_allclose(history["loss"], [np.mean(Y**2)], rtol=1e-6)
    np.testing.assert_allclose(history["positive"], [np.mean(Y > 0)], rtol=1e-6)
    np.testing.assert_allclose(history["val_positive"], [np.mean(Y[:5] > 0)], rtol=1e-6)


def test_records_within_an_epoch_do_not_revisit_all_the_data(monkeypatch):
    shuffles, draw = [], sgdx.training.arrays._order
    monkeypatch.setattr(sgdx.training.arrays, "_order", lambda *a: shuffles.append(1) or draw(*a))
    history = sgdx.fit(
        lambda w, x: w * x.mean(), 0.0, np.zeros(12_000), SGD, batch_size=1000, epochs=2, key=0,
        record_every=4, metrics=lambda w, x: {"rows": len(x)}, callback=lambda _: None,
    ).history  # fmt: skip
    assert len(shuffles) == 2
    assert list(history["rows"]) == [10_000, 10_000, 12_000] * 2


def height(w, _):
    return {"score": -((w - 3) ** 2)}


def climb(w, _):
    return -w


def test_early_stopping_returns_the_best_record():
    options = {"metrics": height, "monitor": "score", "mode": "max", "epochs": 10**6}
    result = sgdx.fit(climb, 0.0, None, COUNTER, patience=2, **options)
    assert list(result.history["score"]) == [-4, -1, 0, -1, -4, -9]
    assert (result.params, result.checkpoint.params, result.checkpoint.step) == (3, 3, 3)
    assert sgdx.fit(climb, 0.0, None, COUNTER, patience=0, **options | {"mode": "min"}).params == 1


def test_a_callback_may_keep_its_results_and_stop_the_run():
    seen = []

    def callback(result):
        seen.append(result)
        return "stop" if result.params == 5 else None

    result = sgdx.fit(climb, 0.0, None, COUNTER, epochs=100, callback=callback)
    assert result.params == 5
    assert [float(r.params) for r in seen] == [1, 2, 3, 4, 5]
    assert [list(r.history["loss"]) for r in seen[:3]] == [[0], [0, -1], [0, -1, -2]]
    assert sgdx.fit(climb, seen[1], None, COUNTER, epochs=2).params == 4


def test_the_plateau_rule_can_follow_a_rising_metric():
    optimizer = sgdx.sgd(on_plateau(1.0, patience=0, mode="max"))
    result = sgdx.fit(climb, 0.0, None, optimizer, epochs=5, metrics=height, monitor="score")
    assert list(result.history["learning_rate"]) == [1, 1, 1, 1, 0.5]


def test_a_plateau_rule_and_polyak_steps_each_get_their_own_value():
    optimizer = optax.chain(optax.polyak_sgd(10.0), on_plateau(1.0, patience=0))
    options = {"metrics": lambda w, _: {"error": 1.0}, "monitor": "error"}
    # Polyak's step halves w; from the third step on, the rule halves the step each time.
    result = sgdx.fit(lambda w, _: w**2, 1.0, None, optimizer, epochs=4, **options)
    assert result.params == pytest.approx(0.5 * 0.5 * 0.75 * 0.875)


def test_a_healthy_run_passes_the_check_for_nans():
    optimizer = sgdx.sgd(on_plateau(0.05))
    with jax.debug_nans(True):
        first = sgdx.fit(squares, W, DATA, optimizer, steps=0, validation=DATA)
        result = sgdx.fit(squares, first, DATA, optimizer, epochs=3, validation=DATA)
        result = sgdx.fit(squares, result, iter([DATA]), optimizer, steps=1, validation=DATA)
        runs = sgdx.sweep(squares, W, DATA, sgdx.sgd, {"learning_rate": [0.05]}, epochs=4)
    np.testing.assert_allclose(result.params, runs.params[0], atol=1e-6)


def test_tables_are_updated_by_rows():
    def loss(params, ids):
        return jnp.mean((params["table"][ids] @ params["head"] - 1) ** 2)

    params, ids = {"table": X, "head": Y[:8]}, np.array([3, 3, 5, 20, 7, 5])
    dense = sgdx.fit(loss, params, ids, optax.adagrad(0.1), steps=3)
    optimizer = sgdx.ports.optax.adagrad(0.1)
    by_rows = sgdx.fit(loss, params, ids, optimizer, tables={"table": True}, steps=3)
    np.testing.assert_allclose(by_rows.params["table"], dense.params["table"], atol=1e-6)
    with pytest.raises(ValueError, match="used whole"):
        sgdx.fit(lambda w, _: jnp.sum(w**2), X, None, optimizer, tables=True)


def test_nesterov_is_evaluated_at_its_true_iterate():
    w, velocity = np.zeros(8), np.zeros(8)
    for _ in range(4):
        velocity = 0.9 * velocity + 0.05 * 2 * X.T @ (X @ (w - 0.9 * velocity) - Y) / len(X)
        w -= velocity
    result = sgdx.fit(squares, W, DATA, sgdx.nesterov(0.05), epochs=4, validation=DATA)
    np.testing.assert_allclose(result.params, w, atol=1e-6)
    assert result.history["val_loss"][-1] == pytest.approx(np.mean((X @ w - Y) ** 2), 1e-5)


def test_a_chain_gives_the_true_iterate_or_is_refused():
    alone = sgdx.fit(squares, W, DATA, sgdx.nesterov(0.05), epochs=4)
    links = optax.clip_by_global_norm(1e3), sgdx.nesterov(0.05)
    chained = sgdx.fit(squares, W, DATA, sgdx.chain(*links), epochs=4)
    np.testing.assert_allclose(chained.params, alone.params, atol=1e-6)
    for data in (DATA, batches := iter([DATA])):
        with pytest.raises(ValueError, match=r"sgdx\.chain"):
            sgdx.fit(squares, W, data, optax.chain(*links), steps=1)
    assert next(batches) is DATA
    with pytest.raises(ValueError, match=r"sgdx\.chain"):
        sgdx.sweep(squares, W, DATA, lambda: optax.chain(*links))


def test_optax_schedule_free_is_evaluated_at_its_average():
    with jax.numpy_dtype_promotion("standard"):  # it mixes dtypes
        result = sgdx.fit(squares, W, DATA, optax.contrib.schedule_free_sgd(0.1), epochs=5)
        expected = optax.contrib.schedule_free_eval_params(result.state, result.checkpoint.params)
    assert not np.allclose(expected, result.checkpoint.params)
    np.testing.assert_allclose(result.params, expected, atol=1e-6)


def test_polyak_steps_get_the_loss_of_the_batch():
    w = np.zeros(8)
    for _ in range(3):
        grad = 2 * X.T @ (X @ w - Y) / len(X)
        w -= min(np.mean((X @ w - Y) ** 2) / (grad @ grad), 100) * grad
    optimizer = optax.chain(optax.scale_by_polyak(0.0, 100.0), sgdx.sgd(1.0))
    result = sgdx.fit(squares, W, DATA, optimizer, epochs=3, validation=(X, -Y))
    np.testing.assert_allclose(result.params, w, rtol=1e-3)


def test_line_searches_work():
    with jax.numpy_dtype_promotion("standard"):  # optax's line search mixes dtypes
        result = sgdx.fit(squares, W, DATA, optax.lbfgs(), epochs=15)
    np.testing.assert_allclose(result.params, np.linalg.lstsq(X, Y)[0], atol=1e-3)


def test_losses_add_up_in_float32():
    def three(w, batch):
        return 3 + 0 * w

    weight = jnp.zeros((), jnp.bfloat16)
    result = sgdx.fit(three, weight, np.zeros(3000), SGD, batch_size=1, key=0)
    assert result.history["loss"] == [3]
    assert result.params.dtype == jnp.bfloat16


def test_complex_weights_descend():
    result = sgdx.fit(lambda w, _: jnp.abs(w - 2j) ** 2, 1 + 0j, None, optax.sgd(0.25), epochs=20)
    assert complex(result.params) == pytest.approx(2j, abs=1e-5)


def test_only_the_float_arrays_of_a_module_are_trained():
    def loss(model, batch):
        return jnp.mean((jax.vmap(model["net"])(batch[0])[:, 0] + model["bias"] - batch[1]) ** 2)

    net = eqx.filter_jit(eqx.nn.MLP)(8, 1, 4, 1, key=jax.random.key(0))
    model = {"net": net, "bias": 0.0, "drop": eqx.nn.Dropout(0.5), "ids": jnp.arange(3), "n": "a"}
    result = sgdx.fit(loss, model, DATA, sgdx.adam(0.05, weight_decay=0.1), epochs=30)
    assert eqx.filter_jit(loss)(result.params, DATA) < result.history["loss"][0] / 2
    assert result.params["bias"] != 0
    assert (result.params["drop"].p, result.params["n"]) == (0.5, "a")
    assert_same(result.params["ids"], np.arange(3))


def test_arrays_stay_intact_and_nothing_compiles_twice():
    traces = []

    def loss(w, batch):
        traces.append(1)
        return squares(w, batch)

    w = jnp.ones(8)
    first = sgdx.fit(loss, w, DATA, sgdx.adam(), batch_size=11, epochs=3, key=0)
    sgdx.fit(loss, w, (2 * X, Y), sgdx.adam(), batch_size=11, epochs=50, key=1)
    again = [sgdx.fit(loss, first, DATA, sgdx.adam(), batch_size=11, key=0) for _ in range(2)]
    assert len(traces) == 1
    assert_same(w, np.ones(8))
    assert_same(again[0].checkpoint, again[1].checkpoint)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.slow
def test_sharded_weights_and_data(axis_type):
    def loss(w, batch):
        return jnp.mean((jnp.sum(batch[0] * w[None], axis=1) - batch[1]) ** 2)

    mesh = cpu_mesh((2, 4), ("data", "model"), axis_type)
    w = jax.device_put(W, NamedSharding(mesh, P("model")))
    data = jax.device_put(DATA, NamedSharding(mesh, P("data")))
    options = {"batch_size": 7 if axis_type == AxisType.Auto else 6, "epochs": 2, "key": 0}
    optimizer = sgdx.momentum(0.05)
    result = sgdx.fit(loss, w, data, optimizer, **options)
    expected = sgdx.fit(loss, W, DATA, optimizer, **options)
    np.testing.assert_allclose(result.params, expected.params, atol=1e-5)
    assert result.params.sharding.is_equivalent_to(w.sharding, 1)


def cliff(w, batch):
    return -w + jnp.where(w > 6.5, jnp.nan, 0.0)


def test_divergence_gives_its_step_and_the_run_before_it():
    with pytest.raises(sgdx.DivergenceError, match="at step 8") as caught:
        sgdx.fit(cliff, 0.0, np.zeros(3), COUNTER, batch_size=1, epochs=10**6, key=0)
    assert caught.value.step == 8
    assert list(caught.value.history["loss"]) == [-1, -4]
    recovered = caught.value.recover()
    assert (recovered.params, list(recovered.history["step"])) == (6, [3, 6])


def test_memory_follows_the_records_made():
    def diverge(epochs):
        with pytest.raises(sgdx.DivergenceError):
            sgdx.fit(cliff, 0.0, None, COUNTER, epochs=epochs)
        runs = sgdx.sweep(cliff, 0.0, None, optax.sgd, {"learning_rate": [1.0]}, epochs=epochs)
        assert runs.diverged_at.tolist() == [8]

    diverge(10)
    tracemalloc.start()
    diverge(30_000_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6


def test_recovery_does_not_need_the_run_to_repeat():
    edge = np.array(6.5, np.float32)

    def loss(w, _):
        now = jax.pure_callback(edge.copy, jax.ShapeDtypeStruct((), np.float32))
        return -w + jnp.where(w > now, jnp.nan, 0.0)

    with pytest.raises(sgdx.DivergenceError, match="at step 8") as caught:
        sgdx.fit(loss, 0.0, None, COUNTER, epochs=1000)
    edge[...] = 3.5
    recovered = caught.value.recover()
    assert 3 <= recovered.params <= 6
    assert list(recovered.history["step"]) == list(range(1, int(recovered.params) + 1))


def test_early_stopping_recovers_the_best_record():
    options = {"metrics": height, "monitor": "score", "mode": "max", "patience": 50}
    with pytest.raises(sgdx.DivergenceError) as caught:
        sgdx.fit(cliff, 0.0, None, COUNTER, epochs=50, **options)
    assert caught.value.recover().params == 3


def test_a_monitored_value_that_is_not_finite_is_an_error():
    with_nan = X, np.where(np.arange(22) == 13, np.nan, Y)
    with pytest.raises(ValueError, match=r"row 13 of validation\[1\]"):
        sgdx.fit(squares, W, DATA, SGD, epochs=3, validation=with_nan)
    with pytest.raises(ValueError, match=r"row 13 of validation\[1\]"):
        sgdx.sweep(squares, W, DATA, lambda: SGD, epochs=3, validation=with_nan)
    options = {"metrics": lambda w, _: {"root": jnp.sqrt(2.5 - w)}, "monitor": "root"}
    with pytest.raises(sgdx.DivergenceError, match="at step 3: root is not finite"):
        sgdx.fit(climb, 0.0, None, COUNTER, epochs=5, **options)


def test_a_last_update_that_breaks_the_weights_is_a_divergence():
    with pytest.raises(sgdx.DivergenceError, match="first step") as caught:
        sgdx.fit(lambda w, _: jnp.sqrt(w), 0.0, None, SGD)
    assert caught.value.recover().params == 0


@pytest.mark.parametrize("library", [optax, sgdx])
def test_apply_if_finite_may_skip_bad_batches(library):
    data = np.array([1, np.nan, 1, 1])
    optimizer = library.apply_if_finite(COUNTER, 5)

    def loss(w, x, model_state):
        return -w * x[0], model_state + x[0], {"x": x[0]}

    result = sgdx.fit(loss, 0.0, data, optimizer, batch_size=1, epochs=2, key=0, model_state=0.0)
    assert (result.params, result.model_state) == (6, 6)
    assert (list(result.history["loss"]), list(result.history["x"])) == ([-1, -4], [1, 1])


PLATEAU = optax.chain(SGD, optax.contrib.reduce_on_plateau())
RISING = {"metrics": lambda w, batch: {"accuracy": w[0]}, "monitor": "accuracy"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"loss": W, "params": squares}, "loss must be a function"),
        ({"data": SGD, "optimizer": DATA}, "order of the arguments"),
        ({"params": DATA, "data": W}, r"calls loss\(params, batch\)"),
        ({"optimizer": optax.sgd}, "must have init and update"),
        ({"params": np.arange(8)}, "no floating-point array"),
        ({"data": (X, Y[:5])}, r"unequal lengths.*data\[1\]': 5"),
        ({"data": (X, Y.tolist())}, "np.asarray"),
        ({"data": (X[:0], Y[:0])}, "data is empty"),
        ({"validation": (X[:0], Y[:0])}, "validation is empty"),
        ({"batch_size": 23}, "larger than the data"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"epochs": 2.5}, "epochs must be"),
        ({"batch_size": 4}, "pass key="),
        ({"key": [0, 1]}, "one key"),
        ({"sampling": "random"}, "sampling must be"),
        ({"sampling": "independent"}, "needs a batch_size"),
        ({"loss": lambda w, batch: batch[0] @ w}, r"scalar.*float32\[22\]"),
        ({"loss": lambda w, batch: (w[0], w[1])}, "scalar"),
        ({"loss": lambda w, x, y: 0.0}, r"must take \(params, batch\)"),
        ({"loss": lambda w, batch, rng=None: 0.0}, "the name `key` matters"),
        ({"loss": lambda w, batch, key: 0.0, "validation": DATA}, "key=None"),
        ({"metrics": squares}, "dict of scalars"),
        ({"metrics": lambda w, batch: {"loss": 0.0}}, "has already"),
        ({"monitor": "val_loss"}, "not in the history"),
        ({"params": sgdx.Checkpoint(W, optax.adam(1.0).init(W))}, "does not fit this optimizer"),
        ({"optimizer": PLATEAU}, "use sgdx.schedules.on_plateau"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"steps": -1}, "steps must be"),
        ({"record_every": True}, "record_every must be"),
        ({"patience": 0.5}, "patience must be"),
        ({"mode": "up"}, "mode must be"),
        (RISING | {"optimizer": sgdx.sgd(on_plateau(0.1))}, "fall or rise"),
        (RISING | {"patience": 3}, "fall or rise"),
        (
            RISING | {"optimizer": sgdx.sgd(on_plateau(0.1)), "mode": "max"},
            "waits for the opposite",
        ),
        ({"optimizer": sgdx.sgd(on_plateau(0.1, mode="max"))}, "waits for the opposite"),
        ({"callback": "log"}, "callback must be"),
        ({"callback": lambda result: True}, 'return "stop"'),
        ({"data": (X, np.full(22, 3_000_000_000))}, r"data\[1\] holds 3000000000"),
        ({"validation": (X, np.full(22, -(2**31) - 1))}, r"validation\[1\] holds"),
        ({"params": {"w": W, "id": np.uint64(2**32)}}, r"params\['id'\] holds"),
        ({"params": {"w": W, "b": 0}}, r"params\['b'\] is the int 0.*0\.0"),
        ({"params": {"w": jax.new_ref(W)}}, "is a jax.Ref"),
        ({"tables": True}, "tables= needs"),
        ({"validation": iter([DATA])}, "only once"),
        ({"data": [DATA, DATA, DATA]}, r"iter\(data\)"),
        ({"loss": lambda w, batch: (w[0], {"loss": w[0]})}, "has already"),
        (RISING | {"loss": lambda w, batch: (w[0], {"accuracy": w[0]})}, "both have"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    arguments = {"loss": squares, "params": W, "data": DATA, "optimizer": SGD} | mistake
    with pytest.raises((TypeError, ValueError), match=message):
        sgdx.fit(**arguments)


def test_fit_under_jit_is_refused():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda w: sgdx.fit(squares, w, DATA, SGD).params)(W)
