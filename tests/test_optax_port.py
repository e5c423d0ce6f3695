"""`from sgdx.ports import optax`, beside optax itself."""

import ast
import inspect
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx.ports import optax as port
from tests.common import normal, run, via_update

pytestmark = [
    pytest.mark.usefixtures("quick_compilation", "standard_promotion"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

MODULES = [
    (port, optax),
    (port.contrib, optax.contrib),
    (port.transforms, optax.transforms),
    (port.schedules, optax.schedules),
]


def public(module):
    return [name for name in dir(module) if not name.startswith("_")]


@pytest.mark.parametrize(("ours", "theirs"), MODULES, ids=lambda module: module.__name__)
def test_every_name_is_there_with_optaxs_arguments_and_editors_see_it(ours, theirs):
    tree = ast.parse(Path(ours.__file__).read_text())
    seen = {x.name for x in ast.walk(tree) if isinstance(x, ast.alias)} | vars(ours).keys()
    assert {*public(theirs)} <= seen | {*getattr(theirs, "__all__", public(theirs))}
    assert {*public(theirs)} <= {*dir(ours)}
    for name in public(theirs):
        found, wanted = getattr(ours, name), getattr(theirs, name)
        if found is not wanted and not inspect.ismodule(found):
            own, others = (inspect.signature(f).parameters for f in (found, wanted))
            assert [x for x in own if x != "state_precision"] == [*others], name
            for key in others:
                assert (own[key].kind, own[key].default) == (others[key].kind, others[key].default)
    assert port.apply_updates is sgdx.apply_updates and port.__version__ == optax.__version__
    assert not hasattr(ours, "no_such_name")


def is_optimizer(name, factory):
    """Whether it is a whole optimizer, found by its signature so that a new one is not missed."""
    if not (callable(factory) and name.islower()) or name.startswith("scale_by"):
        return False
    takes = inspect.signature(factory).parameters
    return any(x.endswith(("learning_rate", "optimizer")) for x in takes)


OPTIMIZERS = [
    f"{prefix}{name}"
    for prefix, module in (("", optax), ("contrib.", optax.contrib))
    for name in public(module)
    if is_optimizer(name, getattr(module, name))
]
REFUSED = {"lbfgs", "contrib.dog", "contrib.dowg", "contrib.mechanize", "contrib.prodigy"}
START = jnp.asarray(np.random.default_rng(0).uniform(1, 1.5, (48, 48)), jnp.bfloat16)
GOAL = START.astype(float) + 1 + 0.3 * normal(START.shape)


def build(lib, name):
    """With steps so small that rounding to the nearest would lose them."""
    sgd = lib.sgd(1e-3)
    arguments = {
        "adadelta": {"learning_rate": 0.3},
        "lars": {"learning_rate": 0.1},
        "lookahead": {"fast_optimizer": sgd, "sync_period": 3, "slow_step_size": 0.8},
        "noisy_sgd": {"learning_rate": 1e-3, "key": 0},
        "polyak_sgd": {"max_learning_rate": 1e-3},
        "rprop": {"learning_rate": 1e-4, "max_step_size": 1e-3},
        "selective_transform": {"optimizer": sgd, "freeze_mask": False},
        "contrib.cocob": {},
        "contrib.dadapt_adamw": {},
        "contrib.dog": {},
        "contrib.prodigy": {},
        "contrib.dpsgd": {
            "learning_rate": 1e-3,
            "l2_norm_clip": 40,
            "noise_multiplier": 0.01,
            "key" if "key" in inspect.signature(optax.contrib.dpsgd).parameters else "seed": 0,
        },
        "contrib.galore": {"learning_rate": 3e-3, "rank": 4},
        "contrib.mechanize": {"base_optimizer": lib.sgd(1.0)},
        "contrib.muon": {"learning_rate": 0.05},
        "contrib.sam": {"optimizer": lib.sgd(2e-3), "adv_optimizer": sgd},
        "contrib.schedule_free": {"base_optimizer": sgd, "learning_rate": 1e-3},
        "contrib.simplified_ademamix": {"learning_rate": 1e-4},
    }.get(name, {"learning_rate": 1e-3})
    module = lib.contrib if name.startswith("contrib.") else lib
    return getattr(module, name.removeprefix("contrib."))(**arguments)


def loss(w):
    return jnp.sum((w.astype(float) - GOAL) ** 2) / 2


def contender(lib, name, dtype):
    """A first (state, params), and the step."""
    opt, w = build(lib, name), START.astype(dtype)
    params = lib.LookaheadParams.init_synced(w) if name == "lookahead" else w

    def step(state, params):
        value, g = jax.value_and_grad(loss)(getattr(params, "fast", params))
        extra = {"value": value} if any(x in name for x in ("polyak", "momo", "lbfgs")) else {}
        extra |= {"grad": g, "value_fn": loss} if name == "lbfgs" else {}
        extra |= {"obj_fn": loss} if "sophia" in name else {}
        updates, state = opt.update(g[None] if "dpsgd" in name else g, state, params, **extra)
        return state, lib.apply_updates(params, updates)

    return (opt.init(params), params), step


def distances(name, runs):
    """One loop for all the runs, since compiling is nearly all of the time."""
    starts, steps = zip(*(contender(lib, name, dtype) for lib, dtype in runs), strict=True)

    def advance(_, carries):
        return tuple(step(*carry) for step, carry in zip(steps, carries, strict=True))

    ends = [getattr(w, "slow", w) for _, w in jax.lax.fori_loop(0, 60, advance, starts)]
    return [w.astype(float) - START.astype(float) for w in ends]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_follows_optax_in_float32_and_travels_as_far_in_bfloat16(name):
    runs = [(optax, "float32"), (port, "float32"), (port, "bfloat16")][: 3 - (name in REFUSED)]
    wanted, wide, *narrow = map(np.asarray, jax.jit(lambda: distances(name, runs))())
    assert wanted.mean() > 1e-9
    first, theirs = (jax.eval_shape(lambda o=o: contender(o, name, "f")[0]) for o in (port, optax))
    assert jax.tree.structure(first) == jax.tree.structure(theirs)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, theirs)
    assert_allclose(wide, wanted, rtol=1e-3, atol=1e-4 * abs(wanted).max())
    if name in REFUSED:
        with pytest.raises(ValueError, match="rounding would falsify"):
            build(port, name).init(START)
    else:
        assert_allclose(narrow[0].mean(), wanted.mean(), rtol=0.05)


WEIGHTS = {"a": normal((3, 2), 1), "b": normal(2, 2)}
GRADS = {"a": normal((6, 3, 2), 3), "b": normal((6, 2), 4)}
FIRST = jax.tree.map(lambda x: x[0], GRADS)
ONLY_A = {"a": True, "b": False}
RECIPES = {
    "by hand": lambda o: o.chain(
        o.clip_by_global_norm(1.0),
        o.scale_by_adam(),
        o.masked(o.add_decayed_weights(0.1), lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
        o.scale_by_schedule(o.linear_schedule(-0.1, 0, 9)),
        o.ema(0.5),
    ),
    "named": lambda o: o.named_chain(("clip", o.clip(0.5)), ("opt", o.sgd(-0.1, 0.9))),
    "frozen": lambda o: o.chain(o.freeze({"a": np.True_, "b": jnp.array(False)}), o.adamw(0.1)),
    "selective": lambda o: o.selective_transform(o.adadelta(), freeze_mask=ONLY_A),
    "masked": lambda o: o.masked(o.rmsprop(0.1, momentum=0.5), ONLY_A),
    "injected": lambda o: o.MultiSteps(
        o.inject_hyperparams(o.adamw, "mask")(o.linear_schedule(0.1, 0, 4), mask=lambda _: ONLY_A),
        2,
    ),
    "flat": lambda o: o.multi_transform(
        {0: o.flatten(o.lion(0.1)), 1: o.yogi(0.1)}, {"a": 0, "b": 1}
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_follows_optax_and_has_step(name):
    ours, theirs = RECIPES[name](port), RECIPES[name](optax)
    found, wanted = run(ours, WEIGHTS, GRADS, step=ours.step), run(theirs, WEIGHTS, GRADS)
    chex.assert_trees_all_close(found, wanted, atol=1e-5)
    assert isinstance(ours, optax.GradientTransformationExtraArgs)


def test_gradients_of_another_shape_go_through_a_chain():
    def private(o):
        return o.chain(o.contrib.differentially_private_aggregate(1.0, 0.1, 0), o.adam(0.1))

    def lookahead(o):
        return o.chain(o.clip_by_global_norm(1.0), o.lookahead(o.sgd(0.1), 1, 0.5))

    synced = optax.LookaheadParams.init_synced(WEIGHTS)
    for recipe, params, grads in [(private, WEIGHTS, GRADS), (lookahead, synced, FIRST)]:
        found, wanted = (
            jax.jit(via_update(opt))(grads, opt.init(params), params)[1]
            for opt in map(recipe, (port, optax))
        )
        chex.assert_trees_all_close(found, wanted, atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_state_goes_through_the_tools_that_scripts_use(tmp_path):
    serialization = pytest.importorskip("flax.serialization")
    ocp = pytest.importorskip("orbax.checkpoint")
    opt = port.chain(port.masked(port.inject_hyperparams(port.adam)(0.1), ONLY_A), port.yogi(0.1))
    fresh = opt.init(WEIGHTS)
    state = opt.update(FIRST, fresh, WEIGHTS)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "1", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "1", fresh)
    by_flax = serialization.from_bytes(fresh, serialization.to_bytes(state))
    chex.assert_trees_all_equal(state, by_orbax, by_flax)
    shapes = optax.tree_map_params(opt, lambda x: str(x.shape), state)
    assert shapes[0].inner_state.inner_state[0].nu["a"] == "(3, 2)"


def test_complex128_weights_follow_optax():
    with jax.enable_x64():
        w = jnp.array([1 + 2j, -3j])
        found, wanted = (o.adam(0.1).update(w, o.adam(0.1).init(w))[0] for o in (port, optax))
        assert_allclose(found, wanted, rtol=1e-9)


def test_keywords_reach_a_masked_optimizer():
    found, wanted = (
        opt.update(FIRST, opt.init(WEIGHTS), WEIGHTS, value=0.1)[0]
        for opt in (o.masked(o.polyak_sgd(), ONLY_A) for o in (port, optax))
    )
    chex.assert_trees_all_close(found, wanted, atol=1e-7)


def test_a_clip_can_be_called_on_its_own():
    assert port.clip_by_global_norm(1.0).update(jnp.array([4.0]), None) == (1, None)


def test_injected_hyperparameters_stay_float32_and_can_be_set():
    w = jnp.zeros((4, 2), jnp.bfloat16)
    opt = port.chain(port.clip_by_global_norm(9.0), port.inject_hyperparams(port.adam)(1.0))
    state = opt.init(w)
    assert state[1].hyperparams["b2"] == np.float32(0.999)
    assert state[-1].inner_state[0].mu.dtype == jnp.bfloat16
    state[1].hyperparams["learning_rate"] = 0.25
    state, w = opt.step(jnp.ones((1, 2)), state, w, rows=jnp.array([1]))
    assert_allclose(w.astype(float), [[0, 0], [-0.25, -0.25], [0, 0], [0, 0]], atol=0.005)
    assert optax.tree.get(state, "learning_rate") == 0.25


def test_the_weights_to_evaluate_show_through_the_wrappers():
    inner = port.inject_hyperparams(sgdx.nesterov)(0.25)
    opt = port.named_chain(("opt", port.masked(inner, True)))
    state, w = opt.step(2.0, opt.init(1.0), 1.0)
    assert_allclose([w, opt.eval_params(state, w)], [0.05, 0.5], atol=1e-6)


def test_optaxs_schedule_free_is_evaluated_at_its_average():
    opt = port.chain(port.clip(9.0), port.contrib.schedule_free_sgd(0.25))
    state, y = run(opt, jnp.ones(()), jnp.full(2, 2.0))
    assert_allclose([y, opt.eval_params(state, y)], [0.225, 0.25], atol=1e-6)


def test_an_average_of_16_bit_weights_moves_or_is_refused():
    ema, w = port.ema(0.999, debias=False), jnp.ones(3, jnp.bfloat16)
    start = ema.init(w), w
    average = jax.lax.fori_loop(0, 3000, lambda _, c: ema.update(w, c[0])[::-1], start)[1]
    assert_allclose(average.astype(float), 1 - 0.999**3000, rtol=0.005)
    with pytest.raises(ValueError, match="stops moving"):
        port.incremental_update(2 * w, w, 0.001)
    assert_allclose(port.incremental_update(2 * w, w.astype(float), 0.125), 1.125)


def flax_train_state(o, x, error):
    linen = pytest.importorskip("flax.linen")
    from flax.training.train_state import TrainState

    model = linen.Dense(2)
    tx = o.chain(o.clip_by_global_norm(1.0), o.adamw(o.cosine_decay_schedule(0.1, 9)))
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=tx)

    @jax.jit
    def step(state):
        return state.apply_gradients(
            grads=jax.grad(lambda p: error(model.apply(p, x)))(state.params)
        )

    state = step(step(step(state)))
    return state.params, state.opt_state[1][0].nu, state.opt_state[1][-1].count


def flax_nnx(o, x, error):
    try:
        from flax import nnx
    except (ImportError, AttributeError):
        pytest.skip("NNX does not import with this JAX")
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, o.inject_hyperparams(o.adam)(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: error(model(x)))(model))

    for _ in range(3):
        step(model, optimizer)
        optimizer.opt_state.hyperparams["learning_rate"][...] *= 0.5
    return model(x), jax.tree.leaves(optimizer.opt_state.inner_state[0].mu)


def equinox(o, x, error):
    eqx = pytest.importorskip("equinox")
    model, opt = (
        eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)),
        o.chain(o.clip(1.0), o.sgd(0.1, 0.9)),
    )
    state = opt.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        updates, state = opt.update(eqx.filter_grad(lambda m: error(jax.vmap(m)(x)))(model), state)
        return eqx.apply_updates(model, updates), state

    return eqx.filter(step(*step(*step(model, state)))[0], eqx.is_array)


def numpyro_svi(o, x, error):
    numpyro = pytest.importorskip("numpyro")

    def model():
        numpyro.factor("fit", -error(x @ numpyro.param("w", jnp.zeros((3, 2)))))

    opt = o.chain(o.clip(10.0), o.adam(0.1))
    svi = numpyro.infer.SVI(model, lambda: None, opt, numpyro.infer.Trace_ELBO())
    return svi.run(jax.random.key(0), 3, progress_bar=False).params


@pytest.mark.parametrize("script", [flax_train_state, flax_nnx, equinox, numpyro_svi])
def test_a_script_runs_with_only_the_import_changed(script):
    def error(predicted):
        return optax.l2_loss(predicted, normal((5, 2), 1)).sum()

    found, wanted = (script(o, normal((5, 3)), error) for o in (port, optax))
    chex.assert_trees_all_close(found, wanted, rtol=1e-4, atol=1e-6)
