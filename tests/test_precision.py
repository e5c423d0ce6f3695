"""16-bit weights, and 16-bit and 8-bit moments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from tests.common import ADAPTIVE, RULES, make, repeat, run, via_update, wide
from tests.reference import descend

NARROW = [jnp.bfloat16, jnp.float16]


@pytest.mark.parametrize("rule", RULES)
def test_small_steps_add_up_in_every_narrow_type(rule):
    """Each step is far below the spacing of the weights."""
    steps, rate = 500, {"adadelta": 0.1, "momentum": 1e-4, "nesterov": 1e-4}.get(rule, 1e-3)
    w = [jnp.ones(2000, dtype) for dtype in NARROW]
    moved = 1 - descend(rule, lambda *_: 1.0, 1.0, steps, rate)
    opt = make(rule, rate)
    stepped = opt.eval_params(*repeat(opt, w, w, steps))
    updated = opt.eval_params(*repeat(opt, w, w, steps, via_update(opt)))
    for a, b in zip(stepped, updated, strict=True):
        assert_allclose(1 - wide(a).mean(), moved, rtol=0.02)
        assert np.mean(wide(a) == wide(b)) > 0.99


@pytest.mark.parametrize("rule", ADAPTIVE)
def test_float16_gradients_neither_underflow_nor_overflow(rule):
    g = jnp.array([0, 1e-3, 300], jnp.float16)
    opt, w = make(rule, 1e-3), {"narrow": jnp.zeros(3, jnp.float16), "wide": jnp.zeros(3)}
    updates, _ = opt.update({"narrow": g, "wide": g}, opt.init(w), w)
    wanted = descend(rule, lambda *_: wide(g), 0.0, 1, 1e-3)
    assert_allclose(updates["wide"], wanted, rtol=1e-5)
    assert_allclose(wide(updates["narrow"]), wanted, rtol=0.01, atol=2**-24)
    assert [x.dtype for x in updates.values()] == [jnp.float16, jnp.float32]


@pytest.mark.parametrize(
    ("rule", "precision", "name", "wanted"),
    [("adam", "auto", "v", 0.9933), ("adam", "8bit", "v", 0.9933), ("adagrad", "auto", "G", 5000)],
)
def test_moments_do_not_stick(rule, precision, name, wanted):
    opt, w = make(rule, state_precision=precision), jnp.ones(2000, jnp.bfloat16)
    assert_allclose(opt.moments(repeat(opt, w, w, 5000)[0])[name].mean(), wanted, rtol=0.01)


@pytest.mark.parametrize("precision", ["16bit", "8bit"])
def test_stored_moments_are_unbiased_at_any_ratio_and_scale(precision):
    ratios = np.array([-100, -7.3, -0.4, 0.001, 0.02, 0.23, 1, 15])
    v = np.tile(10.0 ** np.linspace(-30, 30, 8), (100_000, 1))
    w, opt = jnp.zeros(v.shape), sgdx.adam(state_precision=precision)
    exact = sgdx.adam().init(w)
    exact.moments.update(m=jnp.float32(ratios * np.sqrt(v)), v=jnp.float32(v))
    stored = opt.moments(sgdx.convert_state(exact, opt, w))
    for name, values in exact.moments.items():
        found, wanted = wide(stored[name]), wide(values)[0]
        assert (abs(found.mean(0) - wanted) <= 4 * found.std(0) / 300 + 1e-6 * abs(wanted)).all()


@pytest.mark.parametrize("dtype", NARROW)
def test_weights_round_to_their_neighbours_without_bias(dtype):
    values = np.float32([1e-9, -3e-7, 6e-5, 6.2e-5, 0.99999, 1.0, 1.0001, -2.7, 60001.0])
    w, opt = jnp.zeros((50_000, 9), dtype), sgdx.sgd(1.0)
    found = wide(opt.step(jnp.broadcast_to(-values, w.shape), opt.init(w), w)[1])
    low, high = found.min(0), found.max(0)
    assert_array_equal(np.nextafter(low.astype(dtype), high.astype(dtype)), high.astype(dtype))
    assert (abs(found.mean(0) - values) <= 0.01 * (high - low)).all()


@pytest.mark.parametrize("shape", [(40_000,), (200, 200), (10, 20, 8, 25)])
def test_noise_is_independent_between_leaves_steps_and_neighbours(shape):
    w = {name: jnp.ones(shape, jnp.bfloat16) for name in "abc"}
    g, opt = {name: jnp.full(shape, -(2.0**-8)) for name in w}, sgdx.sgd(1.0)
    state, coins = opt.init(w), []
    for _ in range(8):
        state, new = opt.step(g, state, w)
        coins += [wide(x).ravel() > 1 for x in new.values()]
    coins += [np.roll(coins[0], shift) for shift in (1, 2, 25, 200)]
    assert abs(np.corrcoef(coins) - np.eye(len(coins))).max() < 0.03


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    "first", [optax.sgd(1e-4), optax.chain(sgdx.sgd(1e-3), optax.scale(0.1))], ids=["optax", "ours"]
)
def test_round_stochastically_makes_any_chain_unbiased(dtype, first):
    opt = optax.chain(first, sgdx.round_stochastically())
    w = {"narrow": jnp.ones(2000, dtype), "wide": jnp.ones(3)}
    found = repeat(opt, w, w, 1000, via_update(opt))[1]
    assert_allclose(wide(found["narrow"]).mean(), 0.9, atol=0.002)
    assert_allclose(found["wide"], 0.9, atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "size"), [("auto", 4), ("32bit", 8), ("16bit", 4), ("8bit", 2)]
)
def test_bytes_of_state_for_a_bfloat16_weight(precision, size):
    w = [jnp.zeros(shape, jnp.bfloat16) for shape in [(), (7,), (3, 5, 2)]]
    state = sgdx.adam(state_precision=precision).init(w)
    assert sum(x.nbytes for x in jax.tree.leaves(state.moments)) == 38 * size


@pytest.mark.parametrize("rule", RULES)
def test_a_bad_gradient_stays_visible(rule):
    w = [jnp.ones(4, dtype) for dtype in (jnp.float32, *NARROW)]
    payload = np.uint32(0x7FFFFFFF).view(np.float32)
    g = [jnp.array([np.inf, -np.inf, payload, 1])] * 3
    opt = make(rule, state_precision="8bit" if rule in ("adam", "adamax") else "auto")
    for leaf in opt.step(g, opt.init(w), w)[1]:
        assert np.isfinite(wide(leaf)).tolist() == [False, False, False, True]


@pytest.mark.parametrize("rule", ADAPTIVE)
def test_a_huge_gradient_gives_the_usual_step(rule):
    g, w = jnp.array([1e25, -3e38]), jnp.zeros(2)
    state, found = repeat(opt := make(rule), w, g, 1)
    if rule != "radam":  # whose first steps are not scaled
        assert_allclose(found, descend(rule, lambda *_: wide(g), 0.0, 1, 0.01), rtol=1e-5)
    assert all(np.isfinite(x).all() for x in opt.moments(state).values())


def test_adagrads_sum_saturates_and_the_weight_moves_on():
    opt = sgdx.adagrad(1.0)
    state, w = repeat(opt, 0.0, 1e30, 100)
    assert np.isfinite(opt.moments(state)["G"])
    assert opt.step(1e30, state, w)[1] < w


@pytest.mark.parametrize("rule", [rule for rule in ADAPTIVE if rule != "lion"])
def test_zero_gradient_with_zero_eps(rule):
    assert repeat(make(rule, eps=0.0), 1.0, 0.0, 7)[1] == 1


def test_a_double_keeps_its_range_and_its_neighbours_keep_their_types():
    with jax.enable_x64():
        w = [jnp.zeros(2, dtype) for dtype in ("float64", "float32", "bfloat16")]
        grads = [jnp.array([[1e100, 1e90], [1e99, 1e91]]), *[jnp.ones((2, 2), "float64")] * 2]
        found = run(sgdx.adam(), w, grads)[1]
        assert_allclose(found[0], descend("adam", lambda _, n: wide(grads[0][n]), 0.0, 2, 1e-3))
        assert [x.dtype for x in found] == [x.dtype for x in w]


@pytest.mark.parametrize(
    ("rule", "b2"),
    [("adam", 0.999), ("adamax", 0.99), ("nadam", 0.95), ("adamax", lambda _: 0.999)],
)
def test_8_bit_moments_travel_as_far_as_exact_ones_under_noise_and_spikes(rule, b2):
    rng, shape = np.random.default_rng(0), (2000, 1024)
    spiky = np.where(rng.random(shape) < 0.001, 100, 1)
    grads = np.stack([1 + 3 * rng.standard_normal(shape), spiky], 1) * np.logspace(-3, 3, 1024)
    grads, w = jnp.float32(grads), jnp.zeros(grads.shape[1:])
    found, wanted = (
        run(make(rule, b2=b2, state_precision=x), w, grads)[1] for x in ("8bit", "auto")
    )
    assert_allclose(found.mean(1), wanted.mean(1), rtol=0.01)


def test_a_ports_8_bit_adamax_refuses_a_schedule_for_b2():
    opt = sgdx.ports.optax.adamax(0.1, b2=lambda _: 0.999, state_precision="8bit")
    with pytest.raises(ValueError, match="without bias"):
        opt.step(1.0, opt.init(1.0), 1.0)


@pytest.mark.parametrize("rule", ["adam", "adamax"])
def test_every_8_bit_code_means_what_the_format_says(rule):
    codes = np.arange(2**13, 2**16 - 2**13, dtype=np.uint32)
    second = wide((codes >> 6 << 21).view(np.float32))
    offset = 2 ** np.floor(np.log2(np.sqrt(second) if rule == "adam" else second) - 2.5)
    places = np.maximum(level := codes.astype(int) & 31, 4 * level - 72)
    size = offset * ((1 + places % 4 / 4) * 2.0 ** (places // 4) - 1)
    opt = make(rule, state_precision="8bit")
    state = opt.init(jnp.zeros(len(codes)))
    found = opt.moments(state._replace(moments=dict.fromkeys(state.moments, np.uint16(codes))))
    assert_array_equal([*found.values()], [np.where(codes & 32, -size, size), second])


def test_a_weight_made_from_a_python_float_keeps_its_width():
    opt, w = sgdx.adam(1e-5), jnp.asarray(1.0)
    _, found = via_update(opt)(jnp.float16(1e-3), opt.init(w), w)
    assert found.dtype == jnp.float32 and found == np.float32(1 - 1e-5)
    with jax.enable_x64():
        assert opt.step(1.0, opt.init(1.0), 1.0)[1].dtype == jnp.float64


def test_an_infinite_weight_that_does_not_decay_stays_infinite():
    w = [jnp.array([-np.inf, 1], dtype) for dtype in (jnp.float32, *NARROW)]
    opt, g = sgdx.adamw(0.5, mask=False), [jnp.array([0, 1], x.dtype) for x in w]
    for step in (opt.step, via_update(opt)):
        for leaf in step(g, opt.init(w), w)[1]:
            assert_allclose(wide(leaf), [-np.inf, 0.5], atol=0.01)
