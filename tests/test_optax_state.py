"""The port's state is optax's own: either library carries on from the other."""

import functools
import importlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx.ports import optax as port
from tests.common import normal, run, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")

WEIGHTS = {"a": normal((4, 4), 1), "b": {"c": normal(3, 2)}, "d": normal((2, 5), 3)}
ONES = jnp.ones(2)


def gradient(seed):
    return jax.tree.map(lambda w: normal(w.shape, seed + w.size), WEIGHTS)


def random_optimizer(o, rng):
    rate = [0.05, optax.cosine_decay_schedule(0.1, 20)][rng.integers(2)]
    decay = [0.0, 0.1, optax.linear_schedule(0.1, 0.0, 9)][rng.integers(3)]

    def on():
        return bool(rng.integers(2))

    def matrices(w):
        return jax.tree.map(lambda x: x.ndim > 1, w)

    mask = matrices if on() else None
    choices = [
        lambda: o.sgd(rate, 0.8 if on() else None, on()),
        lambda: o.adagrad(rate),
        lambda: o.adadelta(rate, weight_decay=decay, weight_decay_mask=mask),
        lambda: o.rmsprop(rate, 0.8, 1e-3, centered=on(), momentum=0.5, bias_correction=on()),
        lambda: o.rmsprop(rate, eps_in_sqrt=on()),
        lambda: o.adamw(rate, weight_decay=decay, mask=mask, nesterov=on()),
        lambda: o.adamaxw(rate, weight_decay=decay, mask=mask),
        lambda: o.amsgrad(rate),
        lambda: o.radam(rate, b2=0.9),
        lambda: o.lion(rate, weight_decay=decay, mask=mask),
        lambda: o.lamb(rate, weight_decay=decay, mask=mask),
        lambda: o.lars(rate, decay, trust_ratio_mask=mask or True, nesterov=on()),
        lambda: o.adafactor(rate, 2, momentum=0.5 if on() else None, weight_decay_rate=0.01),
        lambda: o.contrib.muon(rate, weight_decay=0.1),
        lambda: o.yogi(rate),
        lambda: o.inject_hyperparams(o.adam)(rate),
        lambda: o.chain(o.scale_by_adam(), o.add_decayed_weights(0.1), o.scale(-0.05)),
        lambda: o.chain(o.trace(0.5), o.scale_by_learning_rate(rate)),
    ]
    return choices[rng.integers(len(choices))]()


def random_recipe(o, rng, depth):
    """The same draws give the same recipe from optax or the port."""
    if not depth:
        return random_optimizer(o, rng)
    inner = random_recipe(o, rng, depth - 1)

    def by_rank(w):
        return jax.tree.map(lambda x: {4: "own", 3: "other", 2: "frozen"}[len(x)], w)

    others = {"other": random_optimizer(o, rng), "frozen": o.set_to_zero()}
    choices = [
        lambda: o.MultiSteps(inner, 2, bool(rng.integers(2))).gradient_transformation(),
        lambda: o.apply_if_finite(inner, 2),
        lambda: o.chain(o.clip_by_global_norm(2.0), inner),
        lambda: o.chain(o.clip(1.0), inner, o.ema(0.5)),
        lambda: o.partition({"own": inner} | others, by_rank),
        lambda: o.masked(inner, lambda w: jax.tree.map(lambda x: len(x) > 2, w)),
    ]
    return choices[rng.integers(len(choices))]()


def through_flax(state, template, path):
    serialization = pytest.importorskip("flax.serialization")
    return serialization.from_bytes(template, serialization.to_bytes(state))


def through_orbax(state, template, path):
    ocp = pytest.importorskip("orbax.checkpoint")
    # Orbax refuses a tree with no arrays.
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, {"state": state, "step": 0})
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, {"state": template, "step": 0})["state"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))]
)
def test_a_run_that_changes_hands_is_the_unbroken_optax_run(seed, tmp_path):
    theirs, ours = (random_recipe(o, np.random.default_rng(seed), 2) for o in (optax, port))
    their_step = jax.jit(via_update(theirs))
    our_step = jax.jit(ours.step if seed % 2 else via_update(ours))
    handovers = [lambda state, *_: state, through_flax, through_orbax]
    wanted = found = theirs.init(WEIGHTS), WEIGHTS
    for turn, length in enumerate([2, 3, 1, 3]):
        opt, step = (theirs, their_step) if turn % 2 else (ours, our_step)
        state = handovers[(seed + turn) % 3](found[0], opt.init(WEIGHTS), tmp_path / str(turn))
        found = jax.device_get(state), found[1]
        for n in range(length):
            grads = gradient(10 * turn + n)
            found, wanted = step(grads, *found), their_step(grads, *wanted)
        assert jax.tree.structure(found) == jax.tree.structure(wanted)
        chex.assert_trees_all_equal_dtypes(found, wanted)
        chex.assert_trees_all_close(found, wanted, rtol=2e-4, atol=5e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "recipe",
    [
        lambda o: o.adamw(1e-2, eps=1e-4),
        lambda o: o.sgd(1e-2, 0.5),
        lambda o: o.rmsprop(1e-2, eps=1e-4, centered=True),
        lambda o: o.adafactor(1e-2, 2, eps=1e-4),
        lambda o: o.adabelief(1e-2, eps=1e-4, eps_root=1e-4),
    ],
)
@pytest.mark.slow
def test_an_optax_run_on_16_bit_weights_carries_on(recipe, dtype):
    w, grads = jnp.ones((40, 50), dtype), 1 + normal((6, 40, 50), 0, dtype) / 4
    theirs, ours = recipe(optax), recipe(port)
    state, middle = run(theirs, w, grads[:3])
    wide_state = jax.tree.map(lambda x: x.astype(float) if x.ndim else x, state)
    wanted = run(theirs, middle.astype(float), grads[3:].astype(float), wide_state)[1]
    for start in state, sgdx.convert_state(state, ours, w):
        found = start, middle
        for g in grads[3:]:
            found = ours.step(g, *found)
        chex.assert_trees_all_equal_shapes_and_dtypes(found[0], ours.init(w))
        assert_allclose(wide(found[1] - middle).mean(), (wanted - middle).mean(), rtol=0.03)


def test_only_16_bit_weights_with_no_count_get_a_counter():
    narrow = ONES.astype(jnp.bfloat16)
    for recipe, extra in [(lambda o: o.adam(0.1), 0), (lambda o: o.sgd(0.1, 0.9), 1)]:
        ours, theirs = recipe(port).init(narrow), recipe(optax).init(narrow)
        assert len(ours) == len(theirs) + extra
        chex.assert_trees_all_equal_shapes_and_dtypes(ours[: len(theirs)], theirs)


def test_a_16_bit_trace_with_no_count_is_unbiased():
    opt, grads = port.sgd(0.0, 0.999, accumulator_dtype=jnp.bfloat16), 1 + normal((3000, 200)) / 8
    assert_allclose(wide(run(opt, grads[0], grads)[0][0].trace).mean(), 950.3, rtol=0.01)


def edited(state, kind, **fields):
    def is_kind(x):
        return isinstance(x, kind)

    return jax.tree.map(lambda x: x._replace(**fields) if is_kind(x) else x, state, is_leaf=is_kind)


def test_each_count_has_its_own_meaning():
    rate = optax.linear_schedule(1.0, 0.0, 100)
    opt = port.sgd(rate, 0.9)
    state = edited(opt.init(ONES), optax.ScaleByScheduleState, count=90)
    assert_allclose(opt.update(ONES, state)[0], -0.1, rtol=1e-5)
    opt = port.adam(rate)
    state = edited(
        run(opt, ONES, jnp.ones((50, 2)))[0],
        optax.ScaleByAdamState,
        count=0,
        mu=0 * ONES,
        nu=0 * ONES,
    )
    assert_allclose(opt.update(ONES, state)[0], -0.5, rtol=1e-4)


def test_a_state_is_a_tuple_to_take_apart():
    opt = port.adam(0.1)
    adam, rate = state = opt.init(ONES)
    assert [state[i] for i in range(len(state))] == [adam, rate]
    mine = (adam._replace(mu=-ONES, nu=ONES), *state[1:])
    chex.assert_trees_all_close(
        opt.update(ONES, mine), optax.adam(0.1).update(ONES, mine), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("recipe", "w"),
    [
        (lambda o: o.adam(jnp.array([0.1])), ONES),
        (lambda o: o.sgd(lambda n: jnp.array([0.1, 0.2])), ONES),
        (lambda o: o.sgd(0.1 + 0.2j), jnp.array([1 + 1j, 2j])),
        (lambda o: o.adamw(0.1, weight_decay=-0.5), ONES),
        (lambda o: o.sgd(0.1, 1.0), ONES),
    ],
)
def test_unusual_settings_are_as_in_optax(recipe, w):
    found, wanted = (opt.update(w, opt.init(w), w) for opt in map(recipe, (port, optax)))
    chex.assert_trees_all_close(found, wanted, rtol=1e-4)


def test_a_stateful_schedule_may_change_its_type():
    class Growing:
        def init(self):
            return 0

        def update(self, state, **extra):
            return state + 0.3

        def __call__(self, state, **extra):
            return state

    opt = port.inject_hyperparams(port.sgd)(Growing())
    state = opt.init(ONES)
    for _ in range(3):
        updates, state = opt.update(ONES, state)
    assert_allclose(updates, -0.6, rtol=1e-6)


def test_optaxs_submodules_can_be_imported():
    assert importlib.import_module("sgdx.ports.optax.tree_utils") is optax.tree_utils


WRAPPERS = [
    lambda o, inner: inner,
    lambda o, inner: o.MultiSteps(o.chain(o.clip_by_global_norm(9.0), inner), 1),
    lambda o, inner: o.apply_if_finite(o.partition({0: inner}, 0), 1),
]


@pytest.mark.parametrize("library", [port, sgdx])
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_without_jit_a_users_code_runs_as_python_at_every_step(wrap, library):
    rate, norms = {"now": 1.0}, []

    def log(updates, state, params=None):
        norms.append(float(optax.tree.norm(updates)))
        return updates, state

    sgd = library.sgd(lambda count: rate["now"] if count < 2 else 0.0)
    opt = wrap(library, library.chain(sgd, optax.GradientTransformation(lambda _: (), log)))
    state = opt.init(1.0)
    for rate["now"], wanted in [(1.0, -1.0), (0.5, -0.5), (0.5, 0.0)]:
        update, state = opt.update(1.0, state)
        assert update == wanted
    assert norms == [1.0, 0.5, 0.0]


@pytest.mark.parametrize(
    "recipe",
    [
        lambda rate: port.chain(port.clip(1.0), port.adamw(port.cosine_decay_schedule(0.1, 9))),
        lambda rate: port.chain(port.scale_by_adam(), port.scale(-rate), port.yogi(rate)),
        lambda rate: port.lamb(lambda n: rate, mask=lambda w: jax.tree.map(lambda x: True, w)),
        lambda rate: sgdx.muon(lambda n: rate),
    ],
)
def test_without_jit_a_recipe_that_is_built_anew_is_not_compiled_anew(recipe, caplog):
    state = recipe(0.1).init(WEIGHTS)
    for rate in 0.1, 0.2:
        state = recipe(rate).update(WEIGHTS, state, WEIGHTS)[1]
    with jax.log_compiles():
        recipe(0.3).update(WEIGHTS, state, WEIGHTS)
    assert "Compiling" not in caplog.text


def test_an_injected_run_on_16_bit_weights_carries_on_with_exact_hyperparameters():
    w = jnp.ones(3, jnp.bfloat16)
    state = optax.inject_hyperparams(optax.adamw)(0.01).init(w)
    state.hyperparams["learning_rate"] = jnp.bfloat16(0.5)
    updates, state = port.inject_hyperparams(port.adamw)(0.01).update(w, state, w)
    assert state.hyperparams["b2"] == np.float32(0.999)
    np.testing.assert_allclose(np.float32(updates), -0.5, rtol=0.02)


def test_the_injection_state_of_earlier_optax_releases_carries_on():
    opt = port.inject_hyperparams(port.sgd)(optax.linear_schedule(0.0, 4.0, 4))
    first = opt.init(1.0)
    state = optax.InjectHyperparamsState(jnp.int32(2), first.hyperparams, first.inner_state)
    assert opt.update(1.0, state, 1.0)[0] == -2


def test_without_jit_what_a_user_edits_is_read_at_each_step():
    def run(library):
        config, cuts, mask = {1: 1.0}, {0: 0.5}, {"a": True, "b": False}
        rates = functools.partial(config.get, 1), functools.partial(np.add, 1.0)
        recipes = [
            *map(library.sgd, (*rates, library.piecewise_constant_schedule(1.0, cuts))),
            library.chain(library.sgd(1.0), library.freeze(mask)),
        ]
        w, found = {"a": jnp.ones(()), "b": jnp.ones(())}, []
        for _ in range(2):
            found += [opt.update(w, opt.init(w))[0] for opt in recipes]
            config[1], cuts[0], mask["a"] = 2.0, 0.25, False
        return found

    chex.assert_trees_all_equal(run(port), run(optax), strict=True)


def test_without_jit_a_users_state_keeps_its_python_numbers():
    counting = optax.GradientTransformation(
        lambda w: {"n": 0}, lambda g, s, w=None: (g * {0: 3.0}[s["n"]], {"n": s["n"] + 1})
    )
    opt = port.chain(counting, port.sgd(1.0))
    updates, state = opt.update(jnp.ones(()), opt.init(jnp.ones(())))
    assert updates == -3 and type(state[0]["n"]) is int


def test_an_edit_to_the_accumulator_counts_as_in_optax():
    def run(library):
        opt, w = library.MultiSteps(library.sgd(1.0), 1, use_grad_mean=False), jnp.ones(())
        return opt.update(w, opt.init(w)._replace(acc_grads=w), w)[0]

    assert run(port) == run(optax) == -2
