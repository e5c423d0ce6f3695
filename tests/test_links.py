"""Chains, clipping, groups, accumulation, skipping and averaging, beside optax's."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from tests.common import normal, repeat, run, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

W = {"a": normal((3, 4)), "b": {"c": normal(5, 1)}, "d": normal(2, 2)}
LABELS = {"a": "first", "b": "second", "d": "frozen"}
STEPS = 24


def gradients(seed, bad=()):
    grads = jax.tree.map(lambda w: normal((STEPS, *w.shape), seed + w.size), W)
    return grads | {"a": grads["a"].at[np.array(bad, int), 0, 0].set(jnp.inf)}


def peer_average(decay):
    ema = optax.ema(decay, debias=True)

    def update(updates, state, params):
        average, own = ema.update(optax.apply_updates(params, updates), state["own"])
        return updates, {"peer": average, "own": own}

    return optax.GradientTransformation(lambda w: {"peer": w, "own": ema.init(w)}, update)


def random_recipe(lib, rng, depth):
    """The same draws give the same recipe from sgdx or optax."""
    if depth == 0:
        rate = optax.cosine_decay_schedule(rng.uniform(0.05, 0.2), 30)
        return [lib.adamw, lib.lion, lambda rate: optax.sgd(rate, 0.5)][rng.integers(3)](rate)
    inner, kind = random_recipe(lib, rng, depth - 1), rng.integers(7)
    if kind == 0:
        k = [2, lambda n: 1 + n % 3][rng.integers(2)]
        return lib.MultiSteps(inner, k, bool(rng.integers(2))).gradient_transformation()
    if kind == 1:
        return lib.apply_if_finite(inner, 2)
    if kind == 2:
        return lib.chain(lib.clip_by_global_norm(2.0), inner)
    if kind == 3:
        return lib.chain(inner, lib.clip_by_global_norm(0.3))
    if kind == 4:
        return lib.chain(optax.clip(1.0), inner, optax.add_decayed_weights(-0.01))
    if kind == 5:
        return lib.chain(lib.scale_by_adam(), inner)
    groups = {"first": inner, "second": random_recipe(lib, rng, 0), "frozen": optax.set_to_zero()}
    return lib.partition(groups, lambda tree: jax.tree.map(label, tree))


def label(w):
    return {12: "first", 5: "second", 2: "frozen"}[w.size]


@pytest.mark.parametrize("seed", range(16))
def test_any_nesting_follows_optax(seed):
    ours, theirs = (random_recipe(lib, np.random.default_rng(seed), 4) for lib in (sgdx, optax))
    ours, theirs = (
        sgdx.chain(sgdx.average_weights(0.8), ours),
        optax.chain(theirs, peer_average(0.8)),
    )
    bad = [3, 9, 10] if seed % 2 else []
    if bad:
        ours, theirs = sgdx.apply_if_finite(ours, 5), optax.apply_if_finite(theirs, 5)
    state, found = run(ours, W, gradients(seed, bad), step=via_update(ours) if seed % 3 else None)
    their_state, wanted = run(theirs, W, gradients(seed, bad))
    chex.assert_trees_all_close(found, wanted, atol=3e-5, rtol=1e-4)
    average = optax.tree.get(their_state, "peer")
    chex.assert_trees_all_close(ours.eval_params(state, found), average, atol=3e-5, rtol=1e-4)


def test_skipping_counts_and_gives_up_as_optax_does():
    grads = gradients(0, [2, 5, 6, 23])
    ours, theirs = (run(lib.apply_if_finite(lib.sgd(0.1), 1), W, grads) for lib in (sgdx, optax))
    chex.assert_trees_all_equal(ours[0][:3], theirs[0][:3])
    chex.assert_trees_all_close(ours[1]["b"], theirs[1]["b"], atol=1e-6)
    assert not np.isfinite(ours[1]["a"][0, 0])


def test_a_finite_gradient_whose_square_overflows_is_not_skipped():
    opt = sgdx.apply_if_finite(sgdx.adam(0.5), 1)
    assert_allclose(opt.step(1e30, opt.init(0.0), 0.0)[1], -0.5, rtol=1e-6)


def test_accumulation_leaves_out_what_it_is_told_to():
    def recipe(lib):
        return lib.MultiSteps(lib.adam(0.1), 3, should_skip_update_fn=optax.skip_not_finite)

    grads, ours = gradients(0, [1, 2, 8]), recipe(sgdx)
    (state, found), (their_state, wanted) = run(ours, W, grads), run(recipe(optax), W, grads)
    chex.assert_trees_all_close(found, wanted, atol=1e-5)
    assert state[:2] == their_state[:2] == (0, 7) and ours.has_updated(state)


def test_an_average_inside_accumulation_follows_only_the_real_steps():
    opt = sgdx.MultiSteps(sgdx.chain(sgdx.sgd(1.0), sgdx.average_weights(0.5)), 2)
    state, w = repeat(opt, 0.0, 1.0, 5)
    assert_allclose([w, opt.eval_params(state, w)], [-2, -5 / 3], rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("decay", "weights"),
    [
        (0.9999, 0.9999 ** np.arange(1000)[::-1]),
        (0.99, 0.99 ** np.arange(1000)[::-1]),
        (lambda n: 0.9999, np.ones(1000)),
        (lambda n: n / (n + 2), np.arange(1, 1001)),
    ],
)
def test_the_first_weights_have_no_part_in_the_average(decay, weights, dtype):
    opt, w = sgdx.chain(sgdx.sgd(1e-3), sgdx.average_weights(decay)), jnp.zeros(2000, dtype)
    found = wide(opt.eval_params(*repeat(opt, w, w - 1, 1000))).mean()
    wanted = np.average(np.arange(1, 1001) / 1000, weights=weights)
    assert_allclose(found, wanted, rtol=1e-4 if dtype == jnp.float32 else 0.01)


def test_nesterovs_iterate_is_found_through_every_link():
    bare = sgdx.nesterov(0.1)
    inner = sgdx.chain(sgdx.clip_by_global_norm(1e9), sgdx.partition({0: bare}, 0))
    opt = sgdx.apply_if_finite(sgdx.MultiSteps(inner, 1), 1)
    found, wanted = (x.eval_params(*run(x, W, gradients(0))) for x in (opt, bare))
    chex.assert_trees_all_close(found, wanted, atol=1e-6)
    hidden = sgdx.chain(optax.chain(bare))
    with pytest.raises(ValueError, match=r"write sgdx\.chain"):
        hidden.eval_params(hidden.init(W), W)


NARROW_RECIPES = {
    "scaled": lambda: sgdx.chain(sgdx.adam(1e-3), optax.scale(0.3)),
    "plateau": lambda: sgdx.chain(sgdx.adam(1e-3), sgdx.schedules.on_plateau(0.7)),
    "direction": lambda: sgdx.chain(sgdx.scale_by_adam(), optax.scale_by_learning_rate(1e-3)),
    "optax's adam": lambda: sgdx.chain(optax.adam(1e-3)),
    "no count": lambda: sgdx.chain(optax.clip(1.0), optax.sgd(1e-3)),
    "no count, skipping": lambda: sgdx.apply_if_finite(optax.sgd(1e-3), 1),
    "whole": lambda: sgdx.MultiSteps(
        sgdx.chain(sgdx.clip_by_global_norm(20.0), sgdx.sgd(4e-3), sgdx.average_weights(0.99)), 4
    ),
}


@pytest.mark.parametrize("name", NARROW_RECIPES)
def test_16_bit_weights_travel_as_far_as_float32(name):
    opt = NARROW_RECIPES[name]()
    w = [jnp.ones(4000, dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)]
    stepped, updated = (repeat(opt, w, w, 400, step) for step in (opt.step, via_update(opt)))
    for result in (stepped, updated):
        wanted, *found = (1 - wide(x).mean() for x in opt.eval_params(*result))
        assert wanted > 0.02
        assert_allclose(found, wanted, rtol=0.015)
    with pytest.raises(ValueError, match="needs the weights"):
        opt.update(w, opt.init(w))


def test_a_chain_of_optax_links_keeps_optaxs_state():
    links = optax.clip(1.0), optax.adam(0.1)
    chex.assert_trees_all_equal(sgdx.chain(*links).init(W), optax.chain(*links).init(W))


@pytest.mark.slow
def test_a_line_search_gets_its_keywords_afresh():
    opt, target = sgdx.chain(optax.lbfgs()), [1.0]

    def loss(w):
        return jnp.sum((w - target[0]) ** 2)

    for target[0] in (1.0, 30.0):
        w = jnp.zeros(2)
        value, grad = jax.value_and_grad(loss)(w)
        keywords = {"value": value, "grad": grad, "value_fn": loss}
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            wanted = optax.lbfgs().update(grad, optax.lbfgs().init(w), w, **keywords)[0]
        assert_allclose(opt.step(grad, opt.init(w), w, **keywords)[1], wanted, rtol=1e-5)


def test_a_frozen_group_costs_no_state_and_no_traffic():
    groups = {"first": sgdx.adam(state_precision="8bit"), "frozen": optax.set_to_zero()}
    inner = sgdx.partition(groups, {"small": "first", "large": "frozen"})
    opt = sgdx.MultiSteps(sgdx.chain(inner, sgdx.average_weights(0.9)), 2)
    w = {"small": jnp.ones(1000, jnp.bfloat16), "large": jnp.ones(10**5, jnp.bfloat16)}
    state = opt.init(w)
    assert 6000 < sum(x.nbytes for x in jax.tree.leaves(state)) < 6100
    assert opt.step(w, state, w)[1]["large"] is w["large"]
    assert opt.eval_params(state, w)["large"] is w["large"]


@pytest.mark.parametrize("label", [float, np.float32, int, bool])
def test_labels_may_be_numbers(label):
    def recipe(lib):
        groups = {label(0): lib.sgd(0.1), label(1): lib.adam(0.1)}
        return lib.partition(groups, {"a": label(0), "b": label(1), "d": label(0)})

    ours, theirs = (run(recipe(lib), W, gradients(0)) for lib in (sgdx, optax))
    chex.assert_trees_all_close(ours[1], theirs[1], atol=1e-5)
    assert ours[0].inner_states.keys() == theirs[0].inner_states.keys()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda opt: opt,
        lambda opt: sgdx.chain(optax.clip(9.0), opt, sgdx.average_weights(0.0)),
        lambda opt: sgdx.apply_if_finite(
            sgdx.MultiSteps(sgdx.chain(sgdx.clip_by_global_norm(9.0), opt), 1), 1
        ),
        lambda opt: sgdx.ports.optax.inject_hyperparams(lambda x: opt)(1.0),
    ],
)
def test_a_float8_weight_can_be_frozen_but_not_trained(wrap):
    w = {"a": jnp.ones(2), "q": jnp.ones(2, jnp.float8_e4m3fn)}
    opt = wrap(sgdx.partition({0: sgdx.sgd(0.5), 1: optax.set_to_zero()}, {"a": 0, "q": 1}))
    for step in (opt.step, via_update(opt)):
        found = opt.eval_params(*step(w, opt.init(w), w))
        chex.assert_trees_all_equal(found, w | {"a": w["a"] / 2}, strict=True)
    trains = wrap(sgdx.chain(optax.sgd(0.5)))
    with pytest.raises(TypeError, match="'q' is float8_e4m3fn"):
        trains.step(w, trains.init(w), w)


def test_the_norm_is_of_summed_rows_without_padding():
    opt = sgdx.chain(sgdx.clip_by_global_norm(1.0), sgdx.adagrad(0.1, eps=1.0))
    opt = sgdx.apply_if_finite(sgdx.partition({0: opt}, 0), 1)
    w, ids = {"table": normal((6, 2)), "bias": normal(2)}, jnp.array([4, 1, 4, -1])
    g = {"table": normal((4, 2), 1).at[3].set(jnp.nan), "bias": normal(2, 2)}
    dense = g | {"table": jnp.zeros((6, 2)).at[ids[:3]].add(g["table"][:3])}
    found = opt.step(g, opt.init(w), w, rows={"table": ids})
    chex.assert_trees_all_close(found, opt.step(dense, opt.init(w), w), rtol=1e-6)
    assert_allclose(optax.tree.get(found[0], "grad_norm"), optax.tree.norm(dense), rtol=1e-6)


def test_a_link_after_the_optimizer_on_rows():
    opt, table = sgdx.chain(sgdx.adam(1.0), sgdx.clip_by_global_norm(1.0)), jnp.zeros((3, 2))
    found = opt.step(jnp.ones((3, 2)), opt.init(table), table, rows=jnp.array([2, 0, 7]))[1]
    assert_allclose(found, [[-0.5] * 2, [0] * 2, [-0.5] * 2], rtol=1e-6)


def normalised(g, s, lr):
    return -lr * g / jnp.linalg.norm(g)


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (sgdx.MultiSteps(sgdx.sgd(1.0), 2), "MultiSteps cannot work on some rows of 'a'"),
        (sgdx.chain(sgdx.sgd(1.0), sgdx.average_weights(0.9)), "average_weights cannot work"),
        (sgdx.chain(optax.clip(1.0), sgdx.sgd(1.0)), "an optax link cannot work"),
        (sgdx.from_rule(sgdx.Rule(normalised), 1.0), "treats each element alone"),
        (sgdx.from_rule(sgdx.Rule(lambda g, s, lr: g / len(g)), 1.0), "treats each element alone"),
    ],
)
def test_what_cannot_work_on_rows_is_refused(opt, message):
    with pytest.raises(ValueError, match=message):
        opt.step(W | {"a": W["a"][:2]}, opt.init(W), W, rows={"a": jnp.array([0, 0])})


def test_leaves_that_are_not_trained_pass_through_every_link():
    links = (
        sgdx.clip_by_global_norm(9.0),
        optax.scale(2.0),
        sgdx.sgd(1.0),
        sgdx.average_weights(0.0),
    )
    opt = sgdx.apply_if_finite(sgdx.MultiSteps(sgdx.chain(*links), 1), 1)
    w = {"w": jnp.ones(2), "act": jax.nn.relu, "n": jnp.int32(3), "p": 0.5, "none": None}
    state, found = opt.step(dict.fromkeys(w) | {"w": jnp.ones(2)}, opt.init(w), w)
    assert all(found[name] is w[name] for name in ("act", "n", "p", "none"))
    assert_array_equal([found["w"], opt.eval_params(state, found)["w"]], -np.ones((2, 2)))


def test_a_recipe_is_equal_to_its_copy_and_maps_its_specs():
    def build():
        groups = {"first": sgdx.adam(), "second": sgdx.sgd(0.1), "frozen": optax.set_to_zero()}
        inner = sgdx.chain(sgdx.clip_by_global_norm(1.0), sgdx.partition(groups, LABELS))
        return sgdx.apply_if_finite(sgdx.MultiSteps(inner, 2), 1)

    assert len({build(), build(), pickle.loads(pickle.dumps(build()))}) == 1
    state = build().init(optax.tree.cast(W, jnp.bfloat16))
    marks = optax.tree_map_params(build(), lambda _: 1, state, transform_non_params=lambda _: 0)
    assert sum(jax.tree.leaves(marks)) == 3 + 2


SGD = sgdx.sgd(1.0)
MISTAKES = {
    "a link must have init and update": lambda: sgdx.chain(sgdx.adam),
    "max_norm must be at least 0": lambda: sgdx.clip_by_global_norm(-1.0),
    "decay must be at least 0 and below 1": lambda: sgdx.average_weights(1.0),
    "every_k_schedule must be a whole number": lambda: sgdx.MultiSteps(SGD, 0),
    "the label at 'b' is 'second'": lambda: sgdx.partition({"first": SGD}, LABELS).init(W),
    "a tuple for 2 links": lambda: sgdx.chain(SGD, SGD).step(W, SGD.init(W), W),
    "a MultiStepsState, not State": lambda: sgdx.MultiSteps(SGD, 2).step(W, SGD.init(W), W),
    "no gradient to accumulate at 'a'": lambda: (opt := sgdx.MultiSteps(SGD, 2)).step(
        W | {"a": None}, opt.init(W), W
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_settings_that_are_changed_in_place_do_not_reach_another_recipes_cache():
    def step(labels, factor, size):
        groups = sgdx.partition({"x": sgdx.sgd(1.0), "y": optax.set_to_zero()}, labels)
        opt, w = sgdx.chain(groups, optax.clip(factor)), {"a": jnp.ones(size)}
        return opt.step(w, opt.init(w), w)[1]["a"][0]

    labels, limit = {"a": "x"}, np.array(0.25, np.float32)
    assert step(labels, limit, 1) == 0.75
    labels["a"], limit[...] = "y", 0.5
    assert step({"a": "x"}, np.array(0.25, np.float32), 2) == 0.75
    assert step({"a": "x"}, limit, 1) == 0.5


def test_a_function_of_the_weights_sees_their_python_numbers_as_they_are():
    def labels(w):
        return jax.tree.map(lambda x: "x" if isinstance(x, jax.Array) else "y", w)

    opt = sgdx.partition({"x": sgdx.adam(0.5), "y": optax.set_to_zero()}, labels)
    w = [jnp.ones(()), True, 0.25]
    assert_allclose(opt.step([1.0, None, None], opt.init(w), w)[1], [0.5, True, 0.25], rtol=1e-6)


def test_a_link_can_be_an_attribute_of_a_linen_module():
    class Inner(pytest.importorskip("flax.linen").Module):
        opt: object

        def __call__(self, w):
            return self.opt.update(w, self.opt.init(w))[0]

    assert Inner(sgdx.sgd(0.5)).apply({}, 2.0) == -1
