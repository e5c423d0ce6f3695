"""Inside optax's wrappers and under JAX's transformations."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from tests.common import RULES, make, normal, repeat, run, via_update, wide
from tests.reference import descend

pytestmark = pytest.mark.usefixtures("quick_compilation")

GRADS = normal((6, 3))
ZEROS = jnp.zeros(3)


def expected(rule, grads=GRADS, rate=0.01):
    return descend(rule, lambda _, n: wide(grads)[n], 0.0, len(grads), rate)


def close(found, wanted):
    assert_allclose(found, wanted, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("rule", ["sgd", "momentum", "adadelta", "adam", "nadam"])
class TestOptaxWrappers:
    def test_chain(self, rule):
        state, w = run(optax.chain(optax.clip(0.5), make(rule)), ZEROS, GRADS)
        close(w, expected(rule, np.clip(GRADS, -0.5, 0.5)))
        assert optax.tree.get(state, "count") == 6
        close(optax.tree.get(state, "last_rate"), 0.01)

    def test_partition_and_masked(self, rule):
        groups = {"a": make(rule), "b": sgdx.rmsprop(0.01), "unused": make(rule)}
        w, grads = {"a": ZEROS, "b": ZEROS}, {"a": GRADS, "b": GRADS}
        found = run(optax.partition(groups, {"a": "a", "b": "b"}), w, grads)[1]
        close(found["a"], expected(rule))
        close(found["b"], expected("rmsprop"))
        found = run(optax.masked(make(rule), {"a": True, "b": False}), w, grads)[1]
        close(found["a"], expected(rule))
        close(found["b"], GRADS.sum(0))

    def test_multi_steps(self, rule):
        found = run(optax.MultiSteps(make(rule), 2), ZEROS, GRADS)[1]
        close(found, expected(rule, GRADS.reshape(3, 2, 3).mean(1)))

    def test_apply_if_finite(self, rule):
        grads = jnp.insert(GRADS, 2, jnp.inf, axis=0)
        close(run(optax.apply_if_finite(make(rule), 3), ZEROS, grads)[1], expected(rule))

    def test_inject_hyperparams(self, rule):
        opt = optax.inject_hyperparams(getattr(sgdx, rule))(learning_rate=1.0)
        state = opt.init(ZEROS)
        state.hyperparams["learning_rate"] = jnp.float32(0.01)
        close(run(opt, ZEROS, GRADS, state)[1], expected(rule))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda opt: optax.MultiSteps(opt, 1),
        lambda opt: optax.apply_if_finite(opt, 1),
        lambda opt: optax.masked(opt, True),
        lambda _: optax.inject_hyperparams(sgdx.adam, hyperparam_dtype=jnp.float32)(1e-3),
    ],
)
def test_wrappers_keep_small_bfloat16_steps(wrap):
    opt, w = wrap(sgdx.adam(1e-3)), jnp.ones(2000, jnp.bfloat16)
    assert_allclose(wide(repeat(opt, w, w, 200, via_update(opt))[1]).mean(), 0.8, atol=0.005)


def test_injected_hyperparameters_may_not_be_narrow():
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(sgdx.adam)(1e-3).init(jnp.ones(2, jnp.bfloat16))


@pytest.mark.parametrize("precision", ["auto", "16bit", "8bit"])
def test_sam_can_blend_the_state(precision):
    opt, w = sgdx.adam(state_precision=precision), jnp.ones(3)
    sam = optax.contrib.sam(opt, optax.sgd(0.0), sync_period=2)
    state, _ = run(sam, w, GRADS)
    chex.assert_trees_all_close(state.opt_state, run(opt, w, GRADS[1::2])[0], rtol=1e-6)


def test_keywords_for_other_links_are_ignored():
    opt = sgdx.sgd(1.0)
    assert opt.update(1.0, opt.init(0.0), 0.0, value_fn=print, value="?")[0] == -1


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_vmap_and_grad_over_the_rate(rule):
    """The first element's gradient is exactly 0, where the root has no slope."""
    curvature, start = np.array([0.0, 1.0, 3.0]), np.array([1.0, -2.0, 0.5])

    def outcome(rate):
        opt = make(rule, rate)

        def step(_, state, w):
            return opt.step(jnp.float32(curvature) * w, state, w)

        return jnp.sum(opt.eval_params(*run(opt, jnp.float32(start), GRADS, step=step)) ** 2)

    def exact(rate):
        return np.sum(descend(rule, lambda w, _: curvature * w, start, 6, rate) ** 2)

    rates = [0.01, 0.03]
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(outcome)))(jnp.array(rates))
    close(values, [exact(rate) for rate in rates])
    assert_allclose(slopes, [(exact(x + 1e-7) - exact(x - 1e-7)) / 2e-7 for x in rates], rtol=1e-3)


def test_grad_over_a_decay_rate():
    slope = jax.grad(lambda b1: run(sgdx.adam(0.1, b1), ZEROS, GRADS)[1].sum())(0.8)
    ends = [
        descend("adam", lambda _, n: wide(GRADS[n]), 0.0, 6, 0.1, b1=b) for b in (0.8, 0.800001)
    ]
    assert_allclose(slope, (ends[1] - ends[0]).sum() / 1e-6, rtol=1e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_grad_passes_through_rounded_weights_and_moments_but_not_codes(dtype):
    def outcome(rate, precision):
        opt = sgdx.adam(rate, state_precision=precision)
        w = jnp.ones(4, dtype)
        _, w = run(opt, w, jnp.arange(2), step=lambda _, state, w: opt.step(w, state, w))
        return w.astype(float).mean()

    for precision in ("auto", "32bit"):
        assert_allclose(jax.grad(outcome)(0.01, precision), -2, rtol=0.02)
    with pytest.raises(TypeError, match='state_precision="16bit" or "32bit"'):
        jax.grad(outcome)(0.01, "8bit")


@pytest.mark.parametrize(
    "build",
    [
        lambda: sgdx.adamw(mask={"w": True}),
        lambda: sgdx.nadam(sgdx.schedules.step_decay(0.1, 0.5, 3)),
        lambda: sgdx.sgd(sgdx.schedules.on_plateau(0.1)),
        lambda: sgdx.ports.torch.RMSprop(momentum=0.9),
        sgdx.scale_by_adam,
        sgdx.round_stochastically,
    ],
)
def test_equal_optimizers_hash_pickle_and_compile_as_one(build):
    traces, w = [], {"w": ZEROS}

    @functools.partial(jax.jit, static_argnums=0)
    def update(opt, state):
        traces.append(opt)
        return opt.update(w, state, w)

    copies = [build(), build(), pickle.loads(pickle.dumps(build()))]
    for opt in copies:
        assert isinstance(opt, optax.GradientTransformationExtraArgs)
        update(opt, update(opt, opt.init(w))[1])
    assert len(traces) == len(set(copies)) == 1
    assert copies[0] != sgdx.adam(0.5)


def test_outside_jit_a_rule_is_traced_once_a_shape_whatever_the_numbers():
    shapes = []

    def counted(g, s, lr, b):
        shapes.append(g.shape)
        return -lr * b.value * g

    w = [jnp.ones(2), jnp.ones(2), jnp.ones(3), jnp.ones(2)]
    for number in (0.1, 0.2, 0.3):
        opt = sgdx.from_rule(sgdx.Rule(counted, decays=("b",)), number, b=number)
        updates, _ = opt.update(w, opt.update(w, opt.init(w), w)[1], w)
        close(updates[0], -(number**2))
    assert shapes == [(2,), (3,)]


def test_donation_spares_what_the_caller_still_holds():
    rate = jnp.float32(0.1)
    opt, w = sgdx.amsgrad(rate), jnp.ones(3)
    jax.jit(opt.step, donate_argnums=(1, 2))(ZEROS, opt.init(w), w)
    assert w.is_deleted() and not rate.is_deleted()
