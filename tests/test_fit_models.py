"""`fit` carries a model's state as a hand-written loop does, or refuses the model."""

import itertools
import re

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from sgdx.training.convolutions import with_channels_last
from tests.test_fit import DATA, SGD, W, X, Y, assert_same, squares

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|equinox)"),
]

slow = pytest.mark.slow

SHIFTED = (3 * X + 5, Y)  # far from the statistics that a batch norm starts with
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.05))
STEPS = 4


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def nnx():
    # It reaches into JAX's internals, and can lag behind the newest release.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def error(outputs, batch):
    return jnp.mean((outputs[:, 0] - batch[1]) ** 2)


def check_against_a_loop(loss, params, model_state):
    @jax.jit
    def step(params, model_state, state):
        differentiate = jax.grad(loss, has_aux=True)
        grads, model_state = differentiate(params, SHIFTED, model_state, jax.random.key(0))
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), model_state, state

    def metrics(params, batch, model_state):
        return {"again": loss(params, batch, model_state)[0]}

    options = {"model_state": model_state, "key": 0, "validation": SHIFTED, "metrics": metrics}
    result = sgdx.fit(loss, params, SHIFTED, OPTIMIZER, steps=1, **options)
    result = sgdx.fit(loss, result, SHIFTED, OPTIMIZER, steps=STEPS - 1, **options)
    carry = params, model_state, OPTIMIZER.init(params)
    for _ in range(STEPS):
        carry = step(*carry)
    found = jax.tree.leaves((result.params, result.model_state))
    chex.assert_trees_all_close(found, jax.tree.leaves(carry[:2]), rtol=1e-4, atol=1e-5)
    expected = float(jax.jit(loss)(carry[0], SHIFTED, carry[1])[0])
    assert result.history["val_loss"][-1] == pytest.approx(expected, 1e-4)
    assert result.history["val_again"][-1] == pytest.approx(expected, 1e-4)


def test_linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(1)(nn.BatchNorm(not train, momentum=0.5)(x))

    def loss(params, batch, model_state, key=None):
        variables = {"params": params, **model_state}
        outputs, new = Net().apply(variables, batch[0], key is not None, mutable=["batch_stats"])
        return error(outputs, batch), new

    variables = jax.jit(Net().init, static_argnums=2)(jax.random.key(0), X, False)
    with pytest.raises(TypeError, match=r"params\['batch_stats'\].*model_state="):
        sgdx.fit(squares, variables, SHIFTED, OPTIMIZER)
    check_against_a_loop(loss, variables.pop("params"), variables)


def test_equinox():
    def make():
        norm = eqx.nn.BatchNorm(8, "batch", momentum=0.5, mode="batch")
        return eqx.nn.Sequential([norm, eqx.nn.Linear(8, 1, key=jax.random.key(0))])

    model, model_state = eqx.nn.make_with_state(make)()
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, batch, model_state, key=None):
        net = eqx.nn.inference_mode(eqx.combine(params, static), key is None)
        outputs, new = jax.vmap(net, (0, None), (0, None), "batch")(batch[0], model_state)
        return error(outputs, batch), new

    with pytest.raises(TypeError, match=r"params\[1\].*model_state="):
        sgdx.fit(squares, (model, model_state), SHIFTED, OPTIMIZER)
    check_against_a_loop(loss, params, model_state)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=slow), 1, pytest.param(2, marks=slow)])
@pytest.mark.usefixtures("on_a_cpu")
def test_convolutions_in_any_layout(seed):
    """On a CPU, `fit` transposes them to the one layout that XLA runs fast in a loop."""
    rng = np.random.default_rng(seed)
    spatial = "HWD"[: 1 + seed % 3]
    layouts = ["".join(rng.permutation(list(axes + spatial))) for axes in ("NC", "OI", "NC")]
    sizes = {"N": 3, "C": 4, "O": 6, "I": 2}
    images, kernel = (
        rng.normal(size=[sizes.get(axis, length) for axis in layout]).astype(np.float32)
        for layout, length in zip(layouts, (7, 2), strict=False)
    )

    @jax.checkpoint
    def loss(params, _):
        strides = (2, 1, 3)[: len(spatial)]
        options = {"dimension_numbers": tuple(layouts), "feature_group_count": 2}
        outputs = jax.lax.conv_general_dilated(*params, strides, "SAME", **options)
        return jnp.mean(outputs**2 * jnp.arange(outputs.size).reshape(outputs.shape) / outputs.size)

    params = images, kernel
    rewritten = jax.jit(lambda p: with_channels_last(jax.grad(loss), p, None)).lower(params)
    assert set(re.findall(r"dim_numbers = \[b[, \d]+f\]x|dim_numbers", rewritten.as_text())) == {
        f"dim_numbers = [b, {', '.join('012'[: len(spatial)])}, f]x"
    }
    expected = jax.jit(lambda p: jax.tree.map(jnp.subtract, p, jax.grad(loss)(p, None)))(params)
    found = sgdx.fit(loss, params, None, optax.sgd(1.0)).params
    chex.assert_trees_all_close(found, expected, atol=1e-5)


def nnx_loss(model, batch):
    return error(model(batch[0]), batch)


def test_nnx_with_statistics_dropout_and_a_shared_layer(nnx):
    rngs = nnx.Rngs(0)
    shared = nnx.Linear(8, 8, rngs=rngs)
    norm, drop = nnx.BatchNorm(8, momentum=0.5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    model = nnx.Sequential(norm, shared, drop, shared, nnx.Linear(8, 1, rngs=rngs))
    result = sgdx.fit(nnx_loss, model, SHIFTED, OPTIMIZER, steps=1, validation=SHIFTED)
    result.params.eval()
    result = sgdx.fit(nnx_loss, result, SHIFTED, OPTIMIZER, steps=STEPS - 1, validation=SHIFTED)
    assert_same(norm.mean[...], np.zeros(8))
    assert result.params.layers[1].kernel is result.params.layers[3].kernel

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(nnx_loss)(model, SHIFTED))

    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    for _ in range(STEPS):
        step(model, optimizer)
    kinds = (nnx.Param, nnx.BatchStat, nnx.RngCount)
    found, expected = (jax.tree.leaves(nnx.state(m, kinds)) for m in (result.params, model))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)
    model.eval()
    expected = float(nnx.jit(nnx_loss)(model, SHIFTED))
    assert result.history["val_loss"][-1] == pytest.approx(expected, 1e-4)


def counter(nnx):
    class Counter(nnx.Module):
        def __init__(self):
            self.w, self.calls, self.bare = nnx.Param(0.0), nnx.Variable(0), jnp.zeros(())

    return Counter()


def test_nnx_variables_of_any_kind_are_carried(nnx):
    def loss(model, _):
        model.calls[...] += 1
        model.w[...] = model.w[...] + 10  # as nnx.grad does, the step starts from here
        model.seen = nnx.Intermediate(model.w[...])
        return model.w[...]

    trained = sgdx.fit(loss, counter(nnx), None, optax.sgd(1.0), steps=3).params
    assert (trained.calls[...], trained.w[...]) == (3, 27)
    runs = sgdx.sweep(loss, counter(nnx), None, optax.sgd, {"learning_rate": [1, 2]}, steps=3)
    assert (runs.params.calls[...].tolist(), runs.params.w[...].tolist()) == ([3, 3], [27, 24])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("late", lambda nnx: nnx.Variable(jnp.ones(1)), r"added or removed params\.late"),
        ("calls", lambda nnx: nnx.Variable(jnp.ones(2, int)), "keeps its shape"),
        ("bare", lambda nnx: jnp.ones(()), "wrap it in nnx.Variable"),
    ],
)
def test_nnx_state_that_cannot_be_carried_is_refused(nnx, name, value, message):
    def loss(model, _):
        setattr(model, name, value(nnx))
        return model.w[...]

    with pytest.raises(TypeError, match=message):
        sgdx.fit(loss, counter(nnx), None, SGD)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"loss": squares}, r"must take \(params, batch, model_state\)"),
        ({"loss": lambda w, model_state, batch: 0.0}, "must take"),
        ({"model_state": None}, "if and only if"),
        ({"loss": lambda w, batch, model_state: w[0]}, "then the new model_state"),
        ({"loss": lambda w, batch, model_state: (w[0], w)}, r"float32\[\] became float32\[8\]"),
        ({"validation": DATA}, "use the running statistics"),
        ({"metrics": lambda w, batch: {}}, r"\(params, batch, model_state\) -> dict"),
        (
            {"model_state": None, "loss": lambda w, _: (w[0], {"stats": {"mean": w}})},
            "model_state=",
        ),
    ],
)
def test_a_mistake_is_named(mistake, message):
    def loss(w, batch, model_state):
        return squares(w, batch), model_state

    arguments = {"loss": loss, "params": W, "data": DATA, "optimizer": SGD, "model_state": 0.0}
    with pytest.raises(TypeError, match=message):
        sgdx.fit(**arguments | mistake)


@pytest.mark.parametrize(
    "framework",
    ["nnx", *(pytest.param(x, marks=slow) for x in ["equinox batch", "equinox ema"])],
)
def test_batch_norm_is_measured_at_the_averaged_weights(framework, request):
    """With the right statistics, the whole data score the same in either mode."""
    key, model_state = jax.random.key(0), None
    if framework == "nnx":
        nnx = request.getfixturevalue("nnx")
        rngs, loss = nnx.Rngs(0), nnx_loss
        params = nnx.Sequential(nnx.Linear(8, 1, rngs=rngs), nnx.BatchNorm(1, rngs=rngs))
    else:

        def make():
            norms = [eqx.nn.BatchNorm(n, "batch", mode=framework.split()[1]) for n in (4, 1)]
            linear = [eqx.nn.Linear(*shape, key=key) for shape in [(8, 4), (4, 1)]]
            return eqx.nn.Sequential([linear[0], norms[0], linear[1], norms[1]])

        def loss(model, batch, model_state, key=None):
            net = eqx.nn.inference_mode(model, key is None)
            outputs, new = jax.vmap(net, (0, None), (0, None), "batch")(batch[0], model_state)
            return error(outputs, batch), new

        params, model_state = eqx.nn.make_with_state(make)()
    optimizer = sgdx.chain(sgdx.adam(0.05), sgdx.average_weights(0.95))
    options = {"model_state": model_state, "key": 0, "validation": SHIFTED, "record_every": 30}
    result = sgdx.fit(loss, params, itertools.repeat(SHIFTED), optimizer, steps=30, **options)
    if framework == "nnx":
        expected = nnx.jit(loss)(result.params, SHIFTED)
    else:

        def train(state, _):
            return loss(result.params, SHIFTED, state, key)[::-1]

        # "ema" trains on its running statistics, so they must settle first.
        passes = 1000 if framework == "equinox ema" else 1
        expected = jax.lax.scan(train, result.model_state, length=passes)[1][-1]
    assert result.history["val_loss"][-1] == pytest.approx(float(expected), 0.02)
