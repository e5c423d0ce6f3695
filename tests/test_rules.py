"""Each rule against its paper."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from tests.common import ADAPTIVE, RULES, make, normal, repeat, run, via_update, wide
from tests.reference import DEFAULTS, descend

pytestmark = pytest.mark.usefixtures("quick_compilation")

STEPS = 40
CURVATURE = np.linspace(0.5, 2, 6)
NOISE = np.random.default_rng(0).standard_normal((STEPS, 6))
START = np.linspace(-1, 1, 6)


def solve(opt, start, step=None):
    """A noisy quadratic, whose gradient depends on where it is taken."""
    step, w = step or opt.step, jnp.asarray(start)

    def noisy_step(noise, state, w):
        return step(jnp.asarray(CURVATURE, w.dtype) * w + noise, state, w)

    return opt.eval_params(*run(opt, w, jnp.asarray(NOISE, w.dtype), step=noisy_step))


def expected(rule, start, **settings):
    return descend(rule, lambda w, n: CURVATURE * w + NOISE[n], start, STEPS, **settings)


@pytest.mark.parametrize("rule", RULES)
def test_float32_at_the_defaults_through_update(rule):
    opt = make(rule, 0.05)
    found = solve(opt, START, via_update(opt))
    assert_allclose(found, expected(rule, START, learning_rate=0.05), atol=1e-5)


@pytest.mark.parametrize("rule", RULES)
def test_float64_with_every_hyperparameter_scheduled(rule):
    constants = DEFAULTS[rule] | {"learning_rate": 0.05, "weight_decay": 0.1}
    settings = {k: lambda n, x=x: x * (1 - 0.2 / (n + 2.0)) for k, x in constants.items()}
    with jax.enable_x64():
        found = solve(make(rule, **settings), START)
    assert found.dtype == np.float64
    assert_allclose(found, expected(rule, START, **settings), atol=1e-12)


@pytest.mark.parametrize("rule", RULES)
def test_complex_weights(rule):
    start = START * (1 - 2j)
    found = solve(make(rule, 0.05), start)
    assert_allclose(found, expected(rule, start, learning_rate=0.05), atol=1e-5)


def test_adadelta_follows_an_imaginary_gradient_with_real_moments():
    opt, w = sgdx.adadelta(), jnp.complex64(0)
    state, w = opt.step(jnp.complex64(2j), opt.init(w), w)
    assert_allclose(w, -0.00316j, rtol=1e-3)
    assert {x.dtype for x in opt.moments(state).values()} == {np.dtype("float32")}


@pytest.mark.parametrize(("steps", "moved"), [(1, 1.310443), (10, 10.450722)])
def test_nadams_known_values(steps, moved):
    assert_allclose(repeat(sgdx.nadam(1.0), 0.0, 1.0, steps)[1], -moved, rtol=1e-6)


@pytest.mark.parametrize("rule", ["adam", "adamax", "amsgrad"])
@pytest.mark.parametrize("beta", [0.0, 0.999999])
def test_extreme_decay_rates(rule, beta):
    assert_allclose(repeat(make(rule, 1.0, b1=beta, b2=beta), 0.0, 1.0, 3)[1], -3, rtol=2e-6)


def test_the_bias_correction_holds_over_a_million_steps():
    state, _ = repeat(sgdx.adam(b2=lambda _: 1 - 2**-20), 0.0, 1.0, 10**6)
    assert_allclose(state.log_products[1, 0], 10**6 * np.log(1 - 2**-20), rtol=1e-6)


@pytest.mark.parametrize("rule", ADAPTIVE)
def test_scale_by_forms_give_the_direction(rule):
    grads, w = normal((8, 5)), jnp.zeros(5)
    link = getattr(sgdx, f"scale_by_{rule}")()
    state, found = run(optax.chain(link, optax.scale_by_learning_rate(0.1)), w, grads)
    assert_allclose(found, descend(rule, lambda _, n: wide(grads[n]), wide(w), 8, 0.1), atol=1e-5)
    assert optax.tree.get(state, "count") == 8
    assert link.moments(state[0])


@pytest.mark.parametrize("rule", ["adamw", "lion", "amsgrad"])
def test_defaults_are_those_of_optax(rule):
    grads, w = normal((20, 5)), normal(5, 1)
    found, wanted = (run(getattr(lib, rule)(0.1), w, grads)[1] for lib in (sgdx, optax))
    assert_allclose(found, wanted, atol=2e-5)


def test_nadamw_is_nadam_with_decay():
    assert sgdx.nadamw() == sgdx.nadam(weight_decay=1e-4)


@pytest.mark.parametrize(
    "mask",
    [{"a": True, "b": False}, {"a": [True], "b": [False]}, lambda p: {k: k == "a" for k in p}],
)
def test_the_mask_picks_the_weights_that_decay(mask):
    opt, w = sgdx.adam(0.5, weight_decay=0.5, mask=mask), {"a": [1.0], "b": [1.0]}
    assert opt.step({"a": [0.0], "b": [0.0]}, opt.init(w), w)[1] == {"a": [0.75], "b": [1.0]}


@pytest.mark.parametrize("rule", RULES)
def test_each_leaf_gets_its_own_rate(rule):
    grads = normal((8, 3))
    opt = make(rule, 0.1, multipliers={"a": 1.0, "b": 0.25})
    w = {"a": jnp.zeros(3), "b": {"c": jnp.zeros(3)}}
    found = opt.eval_params(*run(opt, w, {"a": grads, "b": {"c": grads}}))
    for leaf, rate in zip(jax.tree.leaves(found), [0.1, 0.025], strict=True):
        assert_allclose(leaf, descend(rule, lambda _, n: wide(grads[n]), 0.0, 8, rate), atol=1e-5)


def test_moments_by_name():
    opt, w = sgdx.adam(), {"narrow": jnp.ones(2, jnp.bfloat16), "wide": jnp.ones(2), "n": 3}
    moments = opt.moments(opt.step(w, opt.init(w), w)[0])
    for name, value in {"m": 0.1, "v": 0.001}.items():
        wanted = {"narrow": jnp.full(2, value), "wide": jnp.full(2, value), "n": None}
        chex.assert_trees_all_close(moments[name], wanted, rtol=2**-7)


def yogi(g, s, lr, b1, b2, eps):
    s.m = b1.average(s.m, g)
    s.v = s.v - b2.rest * jnp.sign(s.v - g * g) * g * g
    return -lr * b1.debias(s.m) / (sgdx.sqrt(b2.debias(s.v)) + eps)


@pytest.mark.parametrize(("precision", "error"), [("auto", 1e-4), ("16bit", 0.01), ("8bit", 0.2)])
def test_a_rule_of_ones_own_gets_every_precision(precision, error):
    rule = sgdx.Rule(yogi, {"m": "mean", "v": "square"}, decays=("b1", "b2"))
    settings = {"b1": 0.9, "b2": 0.999, "eps": 1e-3, "initial": {"m": 1e-6, "v": 1e-6}}
    opt = sgdx.from_rule(rule, 0.01, state_precision=precision, **settings)
    grads, w = normal((30, 500)), jnp.zeros(500)
    found, wanted = run(opt, w, grads)[1], run(optax.yogi(0.01), w, grads)[1]
    assert np.linalg.norm(found - wanted) < error * np.linalg.norm(wanted)


def test_a_rule_that_leaves_a_coded_moment_alone_still_stores_the_other():
    def partial(g, s, lr, w):
        s.b = s.b + g
        return -lr * w

    opt = sgdx.from_rule(
        sgdx.Rule(partial, {"a": "mean", "b": "square"}), 0.5, state_precision="8bit"
    )
    one = jnp.bfloat16(1)
    state, w = repeat(opt, one, one, 2)
    assert (opt.moments(state), float(w)) == ({"a": 0, "b": 2}, 0.25)
