"""`convert_state` on whole recipes of optax, live or restored without a template."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import sgdx
from sgdx.ports import optax as port
from tests.common import normal, via_update

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]

WEIGHTS = {"body": [normal((3, 2), 1), normal(2, 2)], "head": normal(2, 3)}
GRADS = [jax.tree.map(lambda w, n=n: normal(w.shape, n), WEIGHTS) for n in range(4, 12)]
MATRICES = {"body": [True, False], "head": False}
RATE = optax.linear_schedule(0.1, 0.01, 8)

# A link of a user's own, whose state is a bare array.
TALLY = optax.GradientTransformation(
    lambda params: jnp.ones(()), lambda g, n, params=None: (optax.tree.scale(1 / n, g), n + 1)
)

# Each is a function of `optax` or the port.
RECIPES = {
    "accumulated": lambda o: o.MultiSteps(
        o.apply_if_finite(
            o.chain(o.clip_by_global_norm(1.0), o.adamw(RATE, weight_decay=RATE, mask=MATRICES)), 3
        ),
        2,
        should_skip_update_fn=o.skip_not_finite,
    ),
    "groups": lambda o: o.partition(
        {
            "a": o.sgd(RATE, 0.9),
            "b": o.rmsprop(0.1, centered=True, momentum=0.5),
            "c": o.set_to_zero(),
        },
        {"body": ["a", "b"], "head": "c"},
    ),
    "injected": lambda o: o.named_chain(
        ("freeze", o.freeze({"body": False, "head": True})),
        ("opt", o.inject_hyperparams(o.amsgrad)(RATE, b1=0.8)),
        ("smooth", o.masked(o.ema(0.5), MATRICES)),
    ),
    "by hand": lambda o: o.chain(o.trace(0.5), o.scale_by_adam(), o.yogi(RATE)),
    "no count": lambda o: o.chain(TALLY, o.add_decayed_weights(0.1, MATRICES), o.fromage(0.1)),
    "cyclic count": lambda o: o.chain(o.apply_every(2), o.sgd(RATE)),
}


def stepper(opt):
    step = jax.jit(via_update(opt))
    return lambda grads, *carry: functools.reduce(lambda c, g: step(g, *c), grads, carry)


def restored(state, folder):
    """The state as it is, and as Flax and Orbax give it back without a template."""
    serialization = pytest.importorskip("flax.serialization")
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "1", {"state": state})
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(folder / "1")["state"]
    # Flax cannot write the OrderedDict of `named_chain`.
    written = serialization.to_bytes(dict(state) if isinstance(state, dict) else state)
    return state, serialization.msgpack_restore(written), by_orbax


@pytest.mark.parametrize("name", RECIPES)
def test_a_whole_recipe_carries_on(name, tmp_path):
    theirs, ours = RECIPES[name](optax), RECIPES[name](port)
    their_steps = stepper(theirs)
    with jax.numpy_dtype_promotion("standard"):
        state, w = their_steps(GRADS[:3], theirs.init(WEIGHTS), WEIGHTS)
    live, *others = (sgdx.convert_state(x, ours, w) for x in restored(state, tmp_path))
    chex.assert_trees_all_equal(live, *others)
    chex.assert_trees_all_equal_shapes_and_dtypes(live, ours.init(w))
    found, wanted = stepper(ours)(GRADS[3:], live, w), their_steps(GRADS[3:], state, w)
    chex.assert_trees_all_close(found[1], wanted[1], atol=1e-5)
    for own in restored(found[0], tmp_path / "ours")[1:]:
        chex.assert_trees_all_close(sgdx.convert_state(own, ours, w), found[0], rtol=1e-6)


def test_native_links_take_over_from_optaxs():
    def recipe(o):
        inner = o.chain(o.clip_by_global_norm(1.0), o.adamw(0.1))
        groups = {"train": inner, "freeze": optax.set_to_zero()}
        return o.MultiSteps(o.partition(groups, {"body": "train", "head": "freeze"}), 2)

    theirs, ours = recipe(optax), recipe(sgdx)
    their_steps = stepper(theirs)
    state, w = their_steps(GRADS[:3], theirs.init(WEIGHTS), WEIGHTS)
    found = stepper(ours)(GRADS[3:], sgdx.convert_state(state, ours, w), w)[1]
    chex.assert_trees_all_close(found, their_steps(GRADS[3:], state, w)[1], atol=1e-5)


def test_groups_of_plain_sgd_have_nothing_to_take_over():
    theirs, ours = (o.selective_transform(o.sgd(0.1), freeze_mask=MATRICES) for o in (optax, port))
    found = sgdx.convert_state(theirs.init(WEIGHTS), ours, WEIGHTS)
    chex.assert_trees_all_equal(found, ours.init(WEIGHTS))


def test_hyperparameters_that_optax_rounded_to_16_bits_are_mended():
    w = jnp.ones(2, jnp.bfloat16)
    state = optax.inject_hyperparams(optax.nadam)(0.1).init(w)
    state.hyperparams["learning_rate"] = jnp.bfloat16(0.5)
    assert state.hyperparams["b2"] == 1
    found = sgdx.convert_state(state, port.inject_hyperparams(sgdx.nadam)(0.1), w).hyperparams
    assert (found["learning_rate"], found["b2"], found["schedule_decay"]) == (0.5, 0.999, 0.004)


def test_a_state_moves_between_a_native_optimizer_and_the_port():
    w, native, ported = jnp.ones(2), sgdx.adam(0.1), port.adam(0.1)
    state = native.step(w, native.init(w), w)[0]
    there = sgdx.convert_state(state, ported, w)
    chex.assert_trees_all_equal(there[0].nu, state.moments["v"])
    chex.assert_trees_all_close(sgdx.convert_state(there, native, w), state)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (optax.chain(optax.adam(0.1), optax.ema(0.5)), port.adam(0.1), "would be lost"),
        (optax.adam(0.1), port.MultiSteps(port.adam(0.1), 2), "needs a MultiStepsState"),
        (optax.adabelief(0.1), port.adam(0.1), "needs a ScaleByAdamState"),
        (optax.adabelief(0.1), sgdx.adam(0.1), "no moments of adam"),
        (optax.adam(0.1), port.adabelief(0.1), "needs a ScaleByBeliefState"),
        (optax.sgd(0.1), sgdx.sgd(0.1, 0.9), "holds the moments"),
        (
            optax.partition({"a": optax.adam(0.1)}, "a"),
            port.partition({"b": port.adam(0.1)}, "b"),
            "has the groups",
        ),
    ],
)
def test_another_recipe_is_refused(theirs, ours, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sgdx.convert_state(theirs.init(WEIGHTS), ours, WEIGHTS)


@pytest.mark.parametrize("mu", [0.8, optax.linear_schedule(0.5, 0.9, 4)])
@pytest.mark.parametrize("first", ["m", "mean"])
def test_a_rule_of_your_own_may_use_nadams_and_rmsprops_names(first, mu):
    def adam(g, s, lr, mu, b2):
        setattr(s, first, mu.average(getattr(s, first), g))
        s.v = b2.average(s.v, g * g)
        return -lr * mu.debias(getattr(s, first)) / jnp.sqrt(b2.debias(s.v))

    rule = sgdx.Rule(adam, {first: "mean", "v": "square"}, ("mu", "b2"))
    ours, w = sgdx.from_rule(rule, 0.1, mu=mu, b2=0.9), jnp.ones(2)
    state = ours.init(w)
    for seed in range(3):
        state = ours.update(normal(2, seed), state, w)[1]
    saved = optax.ScaleByAdamState(state.count, state.moments[first], state.moments["v"])
    found = sgdx.convert_state(saved, ours, w)
    chex.assert_trees_all_close(ours.update(w, found, w), ours.update(w, state, w), rtol=1e-5)


def test_a_moment_of_your_own_named_trace_is_not_taken_for_a_velocity():
    def rule(g, s, lr):
        s.trace, s.v = s.trace + g, s.v + g * g
        return -lr * s.trace / jnp.sqrt(s.v)

    ours, w = sgdx.from_rule(sgdx.Rule(rule, {"trace": "signed", "v": "square"}), 0.1), jnp.ones(2)
    state = ours.update(w, ours.init(w), w)[1]
    chex.assert_trees_all_equal(sgdx.convert_state(state, ours, w), state)
