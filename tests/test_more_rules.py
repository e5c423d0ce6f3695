"""LAMB, LARS, Adafactor and Schedule-Free, beside the papers in float64 and other libraries."""

import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx import ports
from tests.common import cpu_mesh, normal, repeat, run, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

os.environ.setdefault("KERAS_BACKEND", "torch")

STEPS = 12
RNG = np.random.default_rng(0)
# The vector starts at zero, where a trust ratio is 1 and Adafactor's scale is at its floor.
START = {"b": np.zeros(3), "w": RNG.standard_normal((5, 2, 4))}
GROWTH = np.linspace(0.1, 3, STEPS)
GRADS = {k: (RNG.standard_normal((*w.shape, STEPS)) * GROWTH) for k, w in START.items()}
GRADS = {k: np.moveaxis(g, -1, 0) for k, g in GRADS.items()}
ONLY_W = {"b": False, "w": True}
norm = np.linalg.norm


def rate(n):
    return 0.1 + 0.02 * n - 0.002 * n * n


def paper_lamb(w, grads, decay, rate=rate):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + decay * w
        w = w - rate(t - 1) * (norm(w) / norm(u) or 1) * u
    return w


def paper_lars(w, grads, decay, rate=rate):
    v = 0
    for n, g in enumerate(grads):
        u = g + decay * w
        v = 0.9 * v + rate(n) * (0.001 * norm(w) / norm(u) or 1) * u
        w = w - v
    return w


def paper_adafactor(w, grads, decay, rate=rate):
    r = c = v = 0
    for t, g in enumerate(grads, 1):
        beta = 1 - t**-0.8
        if w.ndim > 1:
            r = beta * r + (1 - beta) * (g**2).sum(2, keepdims=True)
            c = beta * c + (1 - beta) * (g**2).sum(0, keepdims=True)
            v = r * c / r.sum(0)
        else:
            v = beta * v + (1 - beta) * g**2
        u, root = g / np.sqrt(v), np.sqrt(w.size)
        w = w - rate(t - 1) * (max(1e-3, norm(w) / root) * u / max(1, norm(u) / root) + decay * w)
    return w


def paper_schedule_free(w, grads, decay, rate=rate):
    x = z = w
    v = total = largest = 0
    for t, g in enumerate(grads, 1):
        y, lr = 0.9 * x + 0.1 * z, rate(t - 1) * min(1, t / 3)
        v = 0.999 * v + 0.001 * g**2
        z = z - lr * (g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + decay * y)
        largest = max(largest, lr)
        total += largest**2
        x = x + largest**2 / total * (z - x)
    return x


PAPERS = {
    "lamb": (paper_lamb, {}),
    "lars": (paper_lars, {}),
    "adafactor": (paper_adafactor, {"min_dim_size_to_factor": 4}),
    "schedule_free_adamw": (paper_schedule_free, {"warmup_steps": 3}),
}


def make(name, learning_rate=rate, **options):
    return getattr(sgdx, name)(learning_rate, **PAPERS[name][1] | options)


def arrays(tree, part=slice(None)):
    return jax.tree.map(lambda x: jnp.asarray(x[part]), tree)


def assert_close(found, wanted, tolerance):
    for name, w in START.items():
        distance = abs(np.asarray(wanted[name]) - w).max()
        assert_allclose(found[name], wanted[name], rtol=0, atol=tolerance * distance)


@pytest.mark.parametrize("name", PAPERS)
@pytest.mark.slow
def test_the_papers_arithmetic_through_a_sharded_chain(name):
    wanted = {k: PAPERS[name][0](w, GRADS[k], 0.3 * ONLY_W[k]) for k, w in START.items()}
    opt = make(name, weight_decay=0.3, mask=ONLY_W)
    assert pickle.loads(pickle.dumps(opt)) == opt
    with jax.enable_x64():
        assert_close(opt.eval_params(*run(opt, arrays(START), arrays(GRADS))), wanted, 1e-11)
    # Each gradient comes twice, and the steps in between must leave every norm and tally alone.
    opt = sgdx.MultiSteps(sgdx.chain(sgdx.clip_by_global_norm(1e3), opt), 2)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    specs = {"b": jax.P(), "w": jax.P(None, None, "x")}
    w = {k: jax.device_put(x, jax.NamedSharding(mesh, specs[k])) for k, x in arrays(START).items()}
    twice = arrays(GRADS, np.arange(2 * STEPS) // 2)
    state, w = run(opt, w, twice, step=via_update(opt))
    assert w["w"].sharding.spec == specs["w"]
    assert_close(opt.eval_params(state, w), wanted, 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lamb", {"b1": 0.8, "b2": 0.9, "eps_root": 0.01, "weight_decay": 0.1, "mask": ONLY_W}),
        ("lars", {"weight_decay": 0.1, "trust_ratio_mask": ONLY_W, "eps": 0.5, "nesterov": True}),
        ("adafactor", {"min_dim_size_to_factor": 4, "momentum": 0.5, "weight_decay_rate": 0.01}),
        ("adafactor", {"multiply_by_parameter_scale": False, "clipping_threshold": None}),
        ("schedule_free_adamw", {"b1": 0.8, "weight_decay": 0.1, "weight_lr_power": 1.5}),
    ],
)
@pytest.mark.slow
def test_taking_over_from_optax_keeps_its_trajectory(name, options):
    is_free = name == "schedule_free_adamw"
    peer = getattr(optax.contrib if is_free else optax, name)(0.1 if is_free else rate, **options)
    opt = getattr(sgdx, name)(0.1 if is_free else rate, **options)
    first, second = arrays(GRADS, slice(STEPS // 2)), arrays(GRADS, slice(STEPS // 2, None))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        half = jax.jit(lambda state, w, grads: run(peer, w, grads, state))
        state, w = half(peer.init(arrays(START)), arrays(START), first)
        wanted = half(state, w, second)[1]
    ours = jax.jit(lambda state, w, grads: run(opt, w, grads, state))
    assert_close(ours(opt.init(w), arrays(START), first)[1], w, 1e-4)
    converted = sgdx.convert_state(sgdx.convert_state(state, opt, w), opt, w)
    assert_close(ours(converted, w, second)[1], wanted, 1e-4)


def test_adafactor_takes_over_equal_axes_in_whichever_order_optax_sorted_them():
    w, g = normal((3, 3, 2, 2)), normal((3, 3, 2, 2), 1)
    peer, opt = optax.adafactor(0.1, 3), sgdx.adafactor(0.1, 3)
    with jax.numpy_dtype_promotion("standard"):
        state = jax.jit(peer.update)(g, peer.init(w), w)[1]
    found = sgdx.convert_state(state, opt, w).moments
    assert_allclose(found["v_row"], (wide(g) ** 2).mean(1), rtol=1e-5)


@pytest.mark.parametrize("name", PAPERS)
def test_bfloat16_weights_lose_no_small_step(name):
    small, w = 0.02 if name == "lars" else 2e-4, jnp.full((40, 1, 50), 1.5, jnp.bfloat16)
    opt = make(name, small)
    exact = 1.5 - PAPERS[name][0](np.full(1, 1.5), np.ones((400, 1)), 0, lambda _: small)
    state, w = repeat(opt, w, jnp.ones_like(w), 400)
    assert exact > 0.03
    assert_allclose(1.5 - wide(opt.eval_params(state, w.astype(float))).mean(), exact, rtol=0.03)


@pytest.mark.usefixtures("on_a_cpu")
def test_adafactors_state_keeps_its_type_on_an_explicit_mesh():
    opt = make("adafactor")
    with jax.set_mesh(cpu_mesh((2,), ("x",), jax.sharding.AxisType.Explicit)):
        w = jax.device_put(np.ones((8, 4), np.float32), jax.P("x"))
        assert jax.eval_shape(lambda w: repeat(opt, w, w, 2)[1], w).shape == w.shape


def test_moments_shaped_like_the_weights_follow_state_precision():
    w = {"factored": jnp.ones((4, 5), jnp.bfloat16), "whole": jnp.ones((2, 5), jnp.bfloat16)}
    for precision, dtype in (("auto", jnp.bfloat16), ("32bit", jnp.float32)):
        opt = make("adafactor", momentum=0.9, state_precision=precision)
        moments = jax.eval_shape(lambda w, opt=opt: opt.step(w, opt.init(w), w)[0].moments, w)
        assert moments["v"]["whole"].dtype == moments["m"]["factored"].dtype == dtype
        assert moments["v_row"]["factored"] == jax.ShapeDtypeStruct((4,), jnp.float32)
        assert moments["v"]["factored"].size == 1
    codes = jax.eval_shape(make("lamb", state_precision="8bit").init, w).moments
    assert [x.dtype for x in jax.tree.leaves(codes)] == [jnp.uint16] * 2


@pytest.mark.parametrize(("name", "passes"), [("schedule_free_adamw", 1), ("lamb", 3), ("lars", 3)])
@pytest.mark.usefixtures("on_a_cpu")
def test_they_run_in_the_kernel(name, passes):
    opt, w = make(name, weight_decay=0.1), jnp.ones(2000, jnp.bfloat16)
    text = jax.jit(opt.step).lower(w, jax.eval_shape(opt.init, w), w).as_text()
    assert text.count("stablehlo.custom_call") == passes


@pytest.mark.parametrize("name", PAPERS)
def test_rows_are_refused(name):
    opt, w = make(name), jnp.ones((6, 4))
    with pytest.raises(ValueError, match="pass a dense gradient"):
        jax.eval_shape(lambda: opt.step(w[:2], opt.init(w), w, rows=jnp.arange(2)))


def test_adafactor_survives_rows_without_a_gradient_and_squares_that_overflow():
    opt, w, places = make("adafactor"), jnp.ones((4, 4)), np.diag([1.0, 1, 1, 0])
    for size in (1e8, 1e30):
        state, moved = opt.step(jnp.array(size * places), opt.init(w), w)
        assert_allclose(np.sign(1 - moved), places)
        assert all(np.isfinite(x).all() for x in state.moments.values())
    assert np.isnan(opt.step(w.at[0, 0].set(np.inf), state, w)[1][0, 0])


W = jnp.ones(2)
REFUSED = {
    "lamb needs the weights": lambda: sgdx.lamb(0.1).update(W, sgdx.lamb(0.1).init(W)),
    "b1 must be above 0": lambda: sgdx.schedule_free_adamw(b1=0),
    "b1 must be a real number": lambda: sgdx.schedule_free_adamw(b1=rate),
    "not both": lambda: sgdx.adafactor(weight_decay=0.1, weight_decay_rate=0.1),
    "give only one": lambda: sgdx.lars(0.1, 0.1, False, mask=False),
    "static_args": lambda: optax.inject_hyperparams(sgdx.adafactor)(0.1).init(W),
    "has no v_row": lambda: sgdx.convert_state(optax.adam(0.1).init(W), sgdx.adafactor(), W),
    "another b1": lambda: sgdx.convert_state(
        optax.contrib.schedule_free_adamw(b1=0.5).init(W), sgdx.schedule_free_adamw(), W
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_torchs_adafactor():
    torch = pytest.importorskip("torch")
    options = {"lr": 0.5, "d": 1.1, "eps": (0.3, 0.01), "weight_decay": 0.1, "maximize": True}
    wanted = {k: torch.tensor(w) for k, w in START.items()}
    peer = torch.optim.Adafactor(wanted.values(), **options)
    for n in range(STEPS):
        for k, w in wanted.items():
            w.grad = torch.tensor(GRADS[k][n])
        peer.step()
    found = run(ports.torch.Adafactor(**options), arrays(START), arrays(GRADS))[1]
    assert_close(found, {k: w.numpy() for k, w in wanted.items()}, 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["Lamb", "Adafactor"])
def test_kerass(name):
    pytest.importorskip("torch")
    keras = pytest.importorskip("keras")
    wanted = {k: keras.Variable(w, dtype="float32") for k, w in START.items()}
    peer = getattr(keras.optimizers, name)(0.4, weight_decay=0.2)
    for n in range(STEPS):
        grads = [keras.ops.convert_to_tensor(GRADS[k][n], "float32") for k in wanted]
        peer.apply(grads, list(wanted.values()))
    opt = getattr(ports.keras, name)(0.4, weight_decay=0.2)
    found = run(opt, arrays(START), arrays(GRADS))[1]
    assert_close(found, {k: w.numpy() for k, w in wanted.items()}, 1e-4)
