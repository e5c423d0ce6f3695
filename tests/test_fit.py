import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sgdx
from sgdx.schedules import on_plateau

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


@pytest.mark.parametrize(("size", "every"), [(1, None), (4, None), (4, 5), (21, 1)])
def test_each_example_has_the_same_weight(size, every):
    result = sgdx.fit(
        uses, np.zeros(22), np.arange(22), COUNTER,
        batch_size=size, epochs=3, key=0, record_every=every,
    )  # fmt: skip
    np.testing.assert_allclose(result.params, 3 / size, rtol=1e-6)
    assert result.history["step"][-1] == 3 * -(-22 // size)


def test_the_recorded_loss_is_the_mean_over_examples():
    result = sgdx.fit(squares, W, DATA, optax.set_to_zero(), batch_size=7, key=0)
    np.testing.assert_allclose(result.history["loss"], [np.mean(Y**2)], rtol=1e-6)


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
    def update(grads, seen, params=None, *, value=None):
        if value is not None:
            seen = jnp.append(seen[1:], value)
        return jax.tree.map(lambda g: -0.05 * g, grads), seen

    spy = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(9), update)
    result = sgdx.fit(squares, W, DATA, spy, batch_size=8, epochs=3, key=0, validation=DATA)
    expected = np.full(9, np.nan, np.float32)
    expected[[3, 6]] = result.history["val_loss"][:2]
    assert_same(result.state, expected)
    assert result.checkpoint.metric == result.history["val_loss"][2]


@pytest.mark.parametrize("accumulate", [False, True])
def test_the_plateau_rule_cuts_once_for_each_failure(accumulate):
    optimizer = sgdx.sgd(on_plateau(1.0, patience=0))
    optimizer = optax.MultiSteps(optimizer, 2) if accumulate else optimizer
    with jax.numpy_dtype_promotion("standard"):  # MultiSteps mixes dtypes
        result = sgdx.fit(
            lambda w, _: 0 * w + 1, 0.0, Y[:4], optimizer, batch_size=1, epochs=4, key=0
        )
    assert list(result.history["learning_rate"]) == [1, 1, 0.5, 0.25]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_run_in_two_halves_is_identical(dtype):
    def loss(w, batch, key=None):
        return dropped_squares(w.astype(jnp.float32), batch, key)

    optimizer = sgdx.nesterov(on_plateau(0.02, patience=0))
    options = {"batch_size": 8, "key": 5, "validation": (X, -Y)}
    whole = sgdx.fit(loss, W.astype(dtype), DATA, optimizer, epochs=6, **options)
    half = sgdx.fit(loss, W.astype(dtype), DATA, optimizer, epochs=3, **options)
    saved = jax.device_get(half.checkpoint)
    rest = sgdx.fit(loss, saved, DATA, optimizer, epochs=3, **options)
    assert whole.history["learning_rate"][3] < whole.history["learning_rate"][2]
    assert_same((rest.params, rest.checkpoint), (whole.params, whole.checkpoint))
    assert_same(rest.history, {name: rows[3:] for name, rows in whole.history.items()})


def test_nesterov_is_evaluated_at_its_true_iterate():
    w, velocity = np.zeros(8), np.zeros(8)
    for _ in range(4):
        velocity = 0.9 * velocity + 0.05 * 2 * X.T @ (X @ (w - 0.9 * velocity) - Y) / len(X)
        w -= velocity
    result = sgdx.fit(squares, W, DATA, sgdx.nesterov(0.05), epochs=4, validation=DATA)
    np.testing.assert_allclose(result.params, w, atol=1e-6)
    assert result.history["val_loss"][-1] == pytest.approx(np.mean((X @ w - Y) ** 2), 1e-5)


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

    net = eqx.nn.MLP(8, 1, 4, 1, key=jax.random.key(0))
    model = {"net": net, "bias": 0.0, "drop": eqx.nn.Dropout(0.5), "ids": jnp.arange(3), "n": "a"}
    result = sgdx.fit(loss, model, DATA, sgdx.adam(0.05, weight_decay=0.1), epochs=30)
    assert loss(result.params, DATA) < loss(model, DATA) / 2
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
def test_sharded_weights_and_data(axis_type):
    def loss(w, batch):
        return jnp.mean((jnp.sum(batch[0] * w[None], axis=1) - batch[1]) ** 2)

    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)
    w = jax.device_put(W, NamedSharding(mesh, P("model")))
    data = jax.device_put(DATA, NamedSharding(mesh, P("data")))
    options = {"batch_size": 7 if axis_type == AxisType.Auto else 6, "epochs": 2, "key": 0}
    optimizer = sgdx.adam(0.05)
    result = sgdx.fit(loss, w, data, optimizer, **options)
    expected = sgdx.fit(loss, W, DATA, optimizer, **options)
    np.testing.assert_allclose(result.params, expected.params, atol=1e-5)
    assert result.params.sharding.is_equivalent_to(w.sharding, 1)


def test_divergence_gives_its_step_and_the_run_before_it():
    def loss(w, batch):
        return -w + jnp.where(w > 6.5, jnp.nan, 0.0)

    with pytest.raises(sgdx.DivergenceError, match="at step 8") as caught:
        sgdx.fit(loss, 0.0, np.zeros(3), COUNTER, batch_size=1, epochs=10**6, key=0)
    assert caught.value.step == 8
    assert list(caught.value.history["loss"]) == [-1, -4]
    assert caught.value.recover().params == 6


def test_a_last_update_that_breaks_the_weights_is_a_divergence():
    with pytest.raises(sgdx.DivergenceError, match="first step") as caught:
        sgdx.fit(lambda w, _: jnp.sqrt(w), 0.0, None, SGD)
    assert caught.value.recover().params == 0


def test_apply_if_finite_may_skip_bad_batches():
    data = np.array([1, np.nan, 1, 1])
    optimizer = optax.apply_if_finite(COUNTER, 5)
    result = sgdx.fit(lambda w, x: -w * x[0], 0.0, data, optimizer, batch_size=1, epochs=2, key=0)
    assert result.params == 6


PLATEAU = optax.chain(SGD, optax.contrib.reduce_on_plateau())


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
        ({"optimizer": optax.chain(optax.polyak_sgd(), on_plateau(1.0))}, "one of the two"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    arguments = {"loss": squares, "params": W, "data": DATA, "optimizer": SGD} | mistake
    with pytest.raises((TypeError, ValueError), match=message):
        sgdx.fit(**arguments)


def test_fit_under_jit_is_refused():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda w: sgdx.fit(squares, w, DATA, SGD).params)(W)
