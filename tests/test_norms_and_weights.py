"""`record_norms`, and `MultiSteps` with weights."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from tests.common import cpu_mesh, normal, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHAPES = {"large": (300, 250), "small": (37,), "scalar": (), "empty": (0, 3)}


def norms(tree):
    return jax.tree.map(lambda x: np.linalg.norm(wide(x).ravel()), tree)


@pytest.mark.parametrize(("dtype", "by_update"), [("bfloat16", False), ("float32", True)])
def test_the_norms_are_those_of_the_gradients_and_the_unrounded_steps(dtype, by_update):
    w, g = ({k: normal(x, seed, dtype) for k, x in SHAPES.items()} for seed in (0, 1))
    links = sgdx.clip_by_global_norm(1.0), sgdx.sgd(1e-3, weight_decay=1e-3)
    opt = sgdx.chain(sgdx.record_norms(), *links, sgdx.record_norms())
    (first, *_, last), _ = (via_update(opt) if by_update else opt.step)(g, opt.init(w), w)
    total = np.linalg.norm([*norms(g).values()])
    steps = jax.tree.map(lambda g, w: 1e-3 * (wide(g) / total + 1e-3 * wide(w)), g, w)
    found = jax.tree.map(wide, (first.update_norms, last.update_norms, last.weight_norms))
    chex.assert_trees_all_close(found, (norms(g), norms(steps), norms(w)), rtol=1e-4)


@pytest.mark.usefixtures("on_a_cpu")
def test_recording_takes_no_pass_and_changes_no_step():
    w = normal(SHAPES["large"], 0, "bfloat16")
    plain, opt = sgdx.adam(0.1), sgdx.chain(sgdx.adam(0.1), sgdx.record_norms())
    lowered = jax.jit(opt.step).lower(w, opt.init(w), w)
    assert lowered.as_text().count("stablehlo.custom_call") == 1
    found, wanted = lowered.compile()(w, opt.init(w), w)[1], plain.step(w, plain.init(w), w)[1]
    # float32's last bit may differ, and now and then that sends a weight to its other neighbour.
    assert (found != wanted).mean() < 1e-3
    assert_allclose(wide(found), wide(wanted), rtol=2**-7, atol=1e-7)


def test_each_run_keeps_its_last_real_step_and_a_frozen_weight_is_measured():
    groups = sgdx.partition({0: sgdx.sgd(0.5), 1: optax.set_to_zero()}, [0, 1])
    opt = sgdx.apply_if_finite(sgdx.chain(groups, sgdx.record_norms()), 3)
    w = [jnp.ones((2, 900)), jnp.full((2, 4), 3.0)]
    step = jax.jit(jax.vmap(opt.step))
    state, w = step(w, jax.vmap(opt.init)(w), w)
    state, _ = step([w[0].at[0, 0].set(jnp.nan), w[1]], state, w)
    found = state.inner_state[-1]
    assert_allclose(found.update_norms, [[15, 7.5], [0, 0]], rtol=1e-5)
    assert_allclose(found.weight_norms, [[30, 15], [6, 6]], rtol=1e-5)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_norms_are_those_of_whole_weights_on_a_mesh(kind):
    opt, whole = sgdx.chain(sgdx.sgd(0.5), sgdx.record_norms()), normal((8, 6))
    w = jax.device_put(whole, jax.NamedSharding(cpu_mesh((4,), ("x",), kind), jax.P("x")))
    state, _ = opt.step(w, opt.init(w), w)
    assert_allclose(state[-1], [norms(whole) / 2, norms(whole)], rtol=1e-5)


@pytest.mark.parametrize("takes_mean", [True, False])
def test_weighted_micro_batches_add_up_to_one_batch(takes_mean):
    opt = sgdx.apply_if_finite(sgdx.MultiSteps(sgdx.sgd(1.0), 3, takes_mean, weighted=True), 9)
    grads, weights = normal((7, 5)).at[1].set(jnp.nan), np.array([0, 4, 9, 1, 2, 0, 7])
    state, w = opt.init(grads[0]), jnp.zeros(5)
    for g, weight in zip(grads, weights.tolist(), strict=True):
        state, w = opt.step(g, state, w, batch_weight=weight)
    rounds = [(weights[i], wide(grads)[i]) for i in ([0, 2, 3], [4, 5, 6])]
    assert_allclose(w, -sum(n @ g / (n.sum() if takes_mean else 1) for n, g in rounds), rtol=1e-5)


def test_nested_rounds_are_weighed_by_their_totals_and_padding_adds_nothing():
    inner = sgdx.MultiSteps(sgdx.sgd(1.0), 2, weighted=True)
    opt = sgdx.MultiSteps(inner, 2, weighted=True)
    state, w = opt.init(0.0), jnp.zeros(())
    for g, weight in [(jnp.nan, 0.0), (1.0, 1.0), (0.0, 4.0), (2.0, 5.0)]:
        state, w = opt.step(g, state, w, batch_weight=weight)
    assert_allclose(w, -1.1, rtol=1e-6)


@pytest.mark.parametrize(("weighted", "keywords"), [(True, {}), (False, {"batch_weight": 2})])
def test_a_weight_is_neither_assumed_nor_ignored(weighted, keywords):
    opt = sgdx.MultiSteps(sgdx.sgd(1.0), 2, weighted=weighted)
    with pytest.raises(ValueError, match="give both"):
        opt.step(1.0, opt.init(0.0), 0.0, **keywords)
