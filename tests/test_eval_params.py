"""`eval_params` through chains, and that regrouping a chain changes nothing."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx.ports import optax as port
from sgdx.schedules import on_plateau
from tests.common import normal, run, via_update

pytestmark = pytest.mark.usefixtures("quick_compilation")

W = {"a": normal(3), "b": normal(2, 1)}
NOISE = {"a": normal((12, 3), 2), "b": normal((12, 2), 3)}
ONLY_B = {"a": False, "b": True}
RULES = [sgdx.nesterov, sgdx.schedule_free_adamw]


def descend(opt, step=None):
    """(state, params) on a noisy quadratic."""

    def one(noise, state, w):
        return (step or opt.step)(jax.tree.map(jnp.add, w, noise), state, w, value=jnp.ones(()))

    return run(opt, W, NOISE, step=one)


def evaluated(opt):
    return opt.eval_params(*descend(opt))


FACTORS = {
    "on_plateau": on_plateau(0.01, patience=99),
    "schedule": optax.scale_by_schedule(lambda _: 0.01),
    "several": sgdx.chain(
        optax.zero_nans(),
        port.inject_hyperparams(optax.scale)(0.1),
        optax.contrib.reduce_on_plateau(patience=99),
        sgdx.apply_if_finite(optax.flatten(optax.scale(0.1)), 1),
    ),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.slow
def test_a_factor_after_the_rule_is_as_one_on_its_rate(rule, name):
    found = evaluated(sgdx.chain(rule(1.0), FACTORS[name]))
    chex.assert_trees_all_close(found, evaluated(rule(0.01)), atol=2e-6)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("freeze", [port.freeze, optax.freeze])
def test_a_weight_that_is_frozen_after_the_rule_is_its_own_iterate(rule, freeze):
    found = evaluated(sgdx.chain(rule(0.1), freeze(ONLY_B)))
    chex.assert_trees_all_close(found, evaluated(rule(0.1)) | {"b": W["b"]}, atol=1e-6)


def test_a_decay_after_nesterov_is_as_its_own():
    found = evaluated(sgdx.chain(sgdx.nesterov(0.1), optax.add_decayed_weights(-0.05)))
    chex.assert_trees_all_close(found, evaluated(sgdx.nesterov(0.1, weight_decay=0.5)), atol=1e-6)


@pytest.mark.parametrize("clip", [sgdx.clip_by_global_norm, optax.clip])
def test_nesterovs_look_ahead_is_clipped_as_its_steps_are(clip):
    for limit, wanted in [(9.0, -1.0), (0.25, 0.0)]:
        opt = sgdx.chain(sgdx.nesterov(1.0, 0.5), clip(limit))
        assert_allclose(opt.eval_params(*opt.step(1.0, opt.init(0.0), 0.0)), wanted)


@pytest.mark.parametrize(
    "links",
    [
        (sgdx.nesterov(0.1), optax.ema(0.9)),
        (sgdx.nesterov(0.1), sgdx.scale_by_adam()),
        (sgdx.nesterov(0.1), sgdx.nesterov(0.1)),
        (sgdx.nesterov(0.1), sgdx.MultiSteps(optax.identity(), 2)),
        (sgdx.schedule_free_adamw(), sgdx.clip_by_global_norm(0.1)),
        (sgdx.schedule_free_adamw(), optax.masked(optax.clip(0.1), ONLY_B)),
        (port.contrib.schedule_free_sgd(1.0), optax.scale(0.1)),
    ],
)
def test_an_iterate_that_cannot_be_known_is_refused_unless_an_average_replaces_it(links):
    opt = sgdx.chain(*links)
    with pytest.raises(ValueError, match=r"cannot find the iterate.*before the optimizer"):
        jax.eval_shape(opt.eval_params, opt.init(W), W)
    opt = sgdx.chain(sgdx.average_weights(0.9), *links)
    chex.assert_trees_all_equal(opt.eval_params(opt.init(W), W), W)


def random_links(rng):
    """Some links on the gradient, a rule, some links on the step, and perhaps averages."""

    def some(*links):
        return [links[i] for i in rng.permutation(len(links))[: rng.integers(3)]]

    rule = [*RULES, *RULES, sgdx.adamw, optax.adam][rng.integers(6)]
    before = some(sgdx.clip_by_global_norm(1.0), optax.clip(0.7), sgdx.scale_by_rmsprop())
    after = some(
        on_plateau(0.5, patience=3),
        optax.scale(0.3),
        optax.add_decayed_weights(-0.01),
        port.freeze(ONLY_B),
        sgdx.round_stochastically(),
    )
    links = [*before, rule(0.1), *after]
    for decay in some(0.5, 0.9):
        links.insert(rng.integers(len(links) + 1), sgdx.average_weights(decay))
    return links


def regrouped(links, rng, depth=2):
    if depth:
        cuts = [0, *sorted(rng.integers(len(links) + 1, size=2)), len(links)]
        parts = [links[i:j] for i, j in itertools.pairwise(cuts) if i < j]
        links = [regrouped(part, rng, depth - 1) for part in parts]
    return [
        lambda: sgdx.chain(*links),
        lambda: port.named_chain(*((str(-i), link) for i, link in enumerate(links))),
        lambda: sgdx.partition({0: sgdx.chain(*links)}, 0),
        lambda: port.masked(sgdx.chain(*links), True),
        lambda: sgdx.apply_if_finite(sgdx.chain(*links), 1),
        lambda: sgdx.MultiSteps(sgdx.chain(*links), 1),
        lambda: port.inject_hyperparams(lambda unused: sgdx.chain(*links))(0.0),
    ][rng.integers(7)]()


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 20))]
)
def test_regrouping_a_chain_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    links = random_links(rng)
    flat, nested = sgdx.chain(*links), regrouped(links, rng)
    wanted, found = descend(flat), descend(nested, via_update(nested) if seed % 2 else None)
    chex.assert_trees_all_close(found[1], wanted[1], atol=1e-5)
    chex.assert_trees_all_close(nested.eval_params(*found), flat.eval_params(*wanted), atol=1e-5)


def test_an_average_in_an_inner_chain_replaces_a_later_iterate():
    average, rule = sgdx.average_weights(0.5), sgdx.nesterov(0.1)
    opt = sgdx.chain(sgdx.chain(average), rule)
    state, w = descend(opt)
    chex.assert_trees_all_equal(opt.eval_params(state, w), state[0][0].average)
