"""A state under the tools that treat it as a tree of numbers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx import ports
from tests.common import normal, repeat, run, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

GRADS = normal((5, 2000)) + 1
ZEROS = {dtype: jnp.zeros(2000, dtype) for dtype in ("float32", "bfloat16")}
OPTIMIZERS = {
    "adam": sgdx.adam(0.1),
    "momentum": sgdx.momentum(0.1),
    "nadam": sgdx.nadam(0.1),
    "torch": ports.torch.NAdam(0.1),
}
EACH = pytest.mark.parametrize("opt", OPTIMIZERS.values(), ids=OPTIMIZERS)


def next_step(opt, state, dtype="float32"):
    return wide(opt.step(GRADS[0], state, ZEROS[dtype])[1])


def assert_alike(found, wanted):
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.fixture
def restore(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")

    def restore(state, *template):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "1", state, force=True)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "1", *template)

    return restore


@EACH
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_orbax_restores_into_the_other_width_or_no_template(opt, restore):
    for saved, used in [("float32", "bfloat16"), ("bfloat16", "float32")]:
        state = run(opt, ZEROS[saved], GRADS)[0]
        restored = restore(state, opt.init(ZEROS[used]))
        assert_alike(next_step(opt, restored, used), next_step(opt, state, saved))
    chex.assert_trees_all_equal(sgdx.convert_state(restore(state), opt, ZEROS[saved]), state)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_codes_and_moments_cannot_be_mistaken_for_each_other(restore):
    w, small = ZEROS["bfloat16"], sgdx.adam(state_precision="8bit")
    for saved, used in [(sgdx.adam(), small), (small, sgdx.adam())]:
        with pytest.raises((ValueError, KeyError)):
            restore(saved.init(w), used.init(w))
    state = run(small, w, GRADS)[0]
    chex.assert_trees_all_equal(sgdx.convert_state(restore(state), small, w), state)
    for use in (functools.partial(small.step, w), lambda s, w: sgdx.convert_state(s, small, w)):
        with pytest.raises(ValueError, match=r"8-bit codes .*cast"):
            use(optax.tree.cast(state, jnp.float32), w)
    with pytest.raises(ValueError, match="the optimizer is adamax"):
        sgdx.adamax(state_precision="8bit").step(w, state, w)


@EACH
@pytest.mark.slow
def test_casting_averaging_and_zeroing_mean_what_they_say(opt):
    w = ZEROS["bfloat16"]
    state, other = run(opt, w, GRADS)[0], run(opt, w, GRADS[::-1])[0]
    assert {x.dtype for x in jax.tree.leaves(state.moments)} == {w.dtype}
    assert_alike(next_step(opt, optax.tree.cast(state, jnp.float32)), next_step(opt, state))
    with jax.numpy_dtype_promotion("standard"):
        mean = jax.tree.map(lambda *x: sum(x) / 2, state, other)
    exact = [run(opt, ZEROS["float32"], g)[0] for g in (GRADS, GRADS[::-1])]
    moments = jax.tree.map(lambda *x: sum(x) / 2, *(x.moments for x in exact))
    assert_alike(next_step(opt, mean), next_step(opt, exact[0]._replace(moments=moments)))
    zeroed = state._replace(moments=optax.tree.zeros_like(state.moments))
    restarted = optax.tree.set(zeroed, count=jnp.int32(0))
    assert_allclose(next_step(opt, restarted), next_step(opt, opt.init(w)))


def test_no_field_shadows_a_hyperparameter():
    state = optax.inject_hyperparams(sgdx.adam)(0.5, b1=0.25).init(1.0)
    assert [optax.tree.get(state, name) for name in ("learning_rate", "b1")] == [0.5, 0.25]
    with pytest.raises(KeyError):
        optax.tree.set(sgdx.adam().init(1.0), learning_rate=0.001)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_init_takes_shapes_refs_and_host_memory(dtype):
    inner, w = sgdx.chain(ports.optax.adagrad(0.1), sgdx.average_weights(0.9)), jnp.zeros(3, dtype)
    ours, mixed = sgdx.MultiSteps(inner, 2), sgdx.chain(optax.scale_by_adam(), inner)
    on_host = jax.device_put(w, w.sharding.with_memory_kind("pinned_host"))
    shape = jax.ShapeDtypeStruct(w.shape, w.dtype)
    for opt, like in [(ours, shape), (mixed, shape), (ours, jax.new_ref(w)), (ours, on_host)]:
        chex.assert_trees_all_equal(*jax.device_get((opt.init(like), opt.init(w))))
    assert sgdx.adam().init(on_host).moments["m"].sharding == on_host.sharding


def test_a_state_belongs_to_no_function():
    def rule(g, s, lr, gain):
        s.m = s.m + g
        return -lr * gain * s.m

    partial = sgdx.from_rule(sgdx.Rule(functools.partial(rule, gain=2), {"m": "signed"}), 1.0)
    assert repeat(partial, 0.0, 1.0, 2)[1] == -6
    state, port = run(sgdx.adam(0.1), ZEROS["float32"], GRADS)[0], ports.optax.adam(0.1)
    converted = sgdx.convert_state(state, port, ZEROS["float32"])
    assert_allclose(next_step(port, converted), next_step(sgdx.adam(0.1), state), rtol=1e-5)


def test_two_optimizers_on_the_same_paths_do_not_share_their_noise():
    adam, follower = sgdx.adam(1e-4), sgdx.sgd(0.01)

    def step(_, carry):
        trained, (state, average) = carry
        trained = adam.step(jnp.ones(len(average)), *trained)
        return trained, follower.step(
            average.astype(float) - trained[1].astype(float), state, average
        )

    def moved(w):
        start = (adam.init(w), w), (follower.init(w), w)
        return 1 - wide(jax.lax.fori_loop(0, 100, step, start)[1][1]).mean()

    assert_allclose(*(moved(jnp.ones(20_000, x)) for x in ("bfloat16", "float32")), rtol=0.03)


def test_a_moment_of_another_shape_must_be_declared():
    def by_rows(g, s, lr):
        s.G = s.G + jnp.mean(g * g, axis=1)
        return -lr * g / sgdx.sqrt(s.G)[:, None]

    g = jnp.array([[3.0, 3.0], [-2.0, -2.0]], jnp.bfloat16)
    opt = sgdx.from_rule(sgdx.Rule(by_rows, {"G": "square"}, shapes={"G": lambda x: x[:1]}), 1.0)
    state, w = opt.step(g, opt.init(g), g)
    assert (state.moments["G"].tolist(), w[:, 0].tolist()) == ([9, 4], [2, -1])
    opt = sgdx.from_rule(sgdx.Rule(lambda g, s, lr: setattr(s, "G", g[0]), {"G": "square"}), 1.0)
    with pytest.raises(ValueError, match=r"shape \(2,\) to s\.G.*shapes="):
        opt.step(g, opt.init(g), g)
