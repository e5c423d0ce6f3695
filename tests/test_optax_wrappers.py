"""With 16-bit weights, each wrapper of optax around an sgdx link is right or refused."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optax import contrib

import sgdx
from tests.common import normal, repeat, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

# An eighth of the spacing of bfloat16 above 1, so that rounding to the nearest loses every step.
RATE = 2.0**-10
SGD, ROUND, SCALE = sgdx.sgd(RATE), sgdx.round_stochastically(), optax.scale(0.3)
A, B = {"a": True, "b": False}, {"a": False, "b": True}


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def weights(a=jnp.bfloat16, b=jnp.bfloat16):
    return {"a": jnp.full((40, 40), 1.5, a), "b": jnp.full((40, 40), 1.5, b)}


def trace(opt, params, **keywords):
    return jax.eval_shape(lambda w: opt.update(w, opt.init(w), w, **keywords), params)


def distances(opt, params, wrap=lambda w: w):
    grads = jax.tree.map(jnp.ones_like, params)
    found = jax.jit(lambda w: repeat(opt, w, grads, 120, via_update(opt))[1])(wrap(params))
    return np.array([1.5 - wide(x).mean() for x in jax.tree.leaves(found)])


def logger():
    def update(updates, state, params=None):
        return updates, optax.tree.norm(updates).astype(float)

    return optax.GradientTransformation(lambda _: jnp.zeros(()), update)


def jitted(opt):
    return optax.GradientTransformation(opt.init, jax.jit(opt.update))


def always(step):
    return step >= 0


def injected(factory, *arguments):
    return optax.inject_hyperparams(factory, hyperparam_dtype=jnp.float32)(*arguments)


def schedule_free(opt, **options):
    return contrib.schedule_free(opt, RATE, **options)


def galore():
    return contrib.scale_by_galore(2, base_optimizer=sgdx.scale_by_adam())


# Each row nests several wrappers, since compiling is what takes the time.
RIGHT = {
    "last in nested chains": optax.chain(
        optax.clip(2.0), optax.named_chain(("s", SCALE), ("o", optax.chain(SGD)))
    ),
    "MultiSteps, apply_if_finite, inject_hyperparams": optax.MultiSteps(
        optax.apply_if_finite(injected(sgdx.sgd, RATE), 3), 2, accumulator_dtype=jnp.bfloat16
    ),
    "conditionals, split_real_and_imaginary, flatten": optax.conditionally_mask(
        optax.conditionally_transform(contrib.split_real_and_imaginary(optax.flatten(SGD)), always),
        always,
    ),
    "harmless followers": optax.chain(
        optax.masked(SGD, A),
        optax.with_extra_args_support(optax.identity()),
        optax.zero_nans(),
        logger(),
        optax.keep_params_nonnegative(),
        optax.masked(optax.chain(SCALE, SGD), B),
        sgdx.average_weights(0.9),
    ),
    "frozen": optax.chain(
        optax.selective_transform(SGD, freeze_mask=B), optax.apply_if_finite(optax.freeze(B), 1)
    ),
    "rounded in an outer chain": optax.chain(
        optax.partition({"a": optax.chain(SGD, SCALE), "b": SGD}, {"a": "a", "b": "b"}),
        jitted(ROUND),
    ),
    "a direction": optax.chain(sgdx.scale_by_adam(), optax.scale(-RATE), ROUND),
    "sam": contrib.sam(SGD, optax.chain(contrib.normalize(), sgdx.sgd(0.05))),
    "optax's adam in sgdx.chain": optax.chain(sgdx.chain(optax.scale_by_adam()), SGD),
    "sgdx.chain": sgdx.chain(optax.chain(SGD, SCALE)),
    "schedule_free in sgdx.chain": sgdx.chain(schedule_free(SGD)),
}

# The share of plain SGD's distance that each leaf should travel, where that is not 1.
# Schedule-Free's y is a tenth of z and nine tenths of z's average.
SHARES = {
    "last in nested chains": 0.3,
    "MultiSteps, apply_if_finite, inject_hyperparams": 0.5,
    "harmless followers": (1, 0.3),
    "frozen": (1, 0),
    "rounded in an outer chain": (0.3, 1),
    "sam": 0.5,
    "sgdx.chain": 0.3,
    "schedule_free in sgdx.chain": 0.55,
}


@pytest.mark.parametrize("name", RIGHT)
def test_right(name):
    shares = distances(RIGHT[name], weights()) / (120 * RATE)
    assert_allclose(shares, SHARES.get(name, 1), rtol=0.04)


def test_flatten_with_mixed_types_is_right_once_something_rounds():
    for opt in (sgdx.chain(optax.flatten(SGD)), optax.chain(optax.flatten(SGD), ROUND)):
        assert_allclose(distances(opt, weights(b=jnp.float32)), 120 * RATE, rtol=0.04)


def test_lookahead_is_right_with_the_advised_rounding():
    opt, synced = optax.lookahead(SGD, 2, 0.3), optax.LookaheadParams.init_synced
    w = synced(weights())
    with pytest.raises(ValueError, match=r"optax.lookahead\(...\), sgdx.round_stochastically"):
        jax.eval_shape(opt.update, w.fast, opt.init(w), w)
    stuck = optax.chain(optax.lookahead(optax.adam(RATE), 2, 0.3), ROUND)
    with pytest.raises(ValueError, match="keeps its moments in 16 bits"):
        jax.eval_shape(stuck.update, w.fast, stuck.init(w), w)
    found = distances(optax.chain(opt, ROUND), weights(), synced)
    assert_allclose(found, 0.3 * 120 * RATE, rtol=0.04)
    inner = optax.chain(optax.lookahead(optax.chain(SGD, SCALE), 2, 0.3), ROUND)
    with pytest.raises(ValueError, match=r"sgdx.chain in place"):
        jax.eval_shape(inner.update, w.fast, inner.init(w), w)


SCALED = optax.chain(SGD, SCALE)
REFUSED = {
    "scale": SCALED,
    "schedule": optax.chain(sgdx.adam(), optax.scale_by_schedule(lambda _: 0.3)),
    "optax's plateau": optax.chain(SGD, contrib.reduce_on_plateau()),
    "our plateau": optax.chain(SGD, sgdx.schedules.on_plateau(1.0), SCALE),
    "decay": optax.chain(SGD, optax.add_decayed_weights(-0.1)),
    "clip": optax.chain(SGD, optax.clip(1e-3)),
    "our clip": optax.chain(SGD, sgdx.clip_by_global_norm(1.0)),
    "ema": optax.chain(SGD, optax.ema(0.9)),
    "apply_every": optax.chain(SGD, optax.apply_every(2)),
    "direction": optax.chain(sgdx.scale_by_adam(), optax.scale_by_learning_rate(1e-3)),
    "chained direction": optax.chain(sgdx.chain(sgdx.scale_by_adam()), SCALE),
    "after rounding": optax.chain(optax.sgd(1.0), ROUND, SCALE),
    "one leaf scaled": optax.chain(SGD, optax.masked(SCALE, B)),
    "one leaf rounded": optax.chain(SCALED, optax.masked(ROUND, A)),
    "sometimes scaled": optax.chain(SGD, optax.conditionally_transform(SCALE, always)),
    "sometimes rounded": optax.chain(SCALED, optax.conditionally_transform(ROUND, always)),
    "outer chain": optax.chain(optax.masked(optax.chain(optax.clip(1.0), SGD), A), SCALE),
    "under MultiSteps": optax.MultiSteps(SCALED, 2),
    "after MultiSteps": optax.chain(optax.MultiSteps(SGD, 2), SCALE),
    "after flatten": optax.chain(optax.flatten(SGD), optax.masked(SCALE, B)),
    "injected": injected(lambda rate: optax.chain(sgdx.sgd(rate), SCALE), 0.1),
    "named_chain": optax.named_chain(("o", SGD), ("s", SCALE)),
    "schedule_free": schedule_free(sgdx.adam()),
    "schedule_free, rounded": optax.chain(schedule_free(SGD), ROUND),
    "schedule_free, float32 z": schedule_free(SGD, state_dtype=float),
    # Its sum of the steps' weights is 16-bit too, and stops growing after 256 steps.
    "schedule_free, float32 z, rounded": optax.chain(schedule_free(SGD, state_dtype=float), ROUND),
    "mechanize": contrib.mechanize(SGD),
    "mechanize, rounded": optax.chain(contrib.mechanize(SGD), ROUND),
    "optax's adam, rounded": optax.chain(optax.adam(1e-4), ROUND),
    "optax's sums of squares": optax.chain(optax.scale_by_rss(), SGD),
    "optax's momentum, named": optax.named_chain(("t", optax.trace(0.99)), ("o", SGD)),
    "optax's moments, further out": optax.chain(optax.scale_by_rms(), optax.masked(SGD, A)),
    "optax's moments, flat": optax.chain(optax.scale_by_rms(), optax.flatten(SGD)),
    "optax's moments beside ours": optax.chain(
        optax.partition({"a": SGD, "b": optax.lion(1e-4)}, {"a": "a", "b": "b"}), ROUND
    ),
    "ema, rounded": optax.chain(SGD, optax.ema(0.99), ROUND),
    "galore": contrib.galore(RATE, 2, base_optimizer=sgdx.scale_by_adam()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(ValueError, match=r"lose the small steps of 16-bit weights.*sgdx\.chain"):
        trace(REFUSED[name], weights(), value=jnp.ones(()))


@pytest.mark.parametrize("opt", [SGD, sgdx.chain(optax.sgd(1.0)), injected(sgdx.sgd, 1.0)])
def test_flatten_is_refused_if_it_hides_16_bit_weights(opt):
    with pytest.raises(ValueError, match="flatten would lose"):
        trace(optax.flatten(opt), weights(b=jnp.float32))
    opt, w = optax.chain(optax.flatten(opt)), weights(b=jnp.float32)
    with pytest.raises(ValueError, match="flatten would lose"):
        jax.eval_shape(opt.update, optax.tree.cast(w, jnp.float32), opt.init(w), w)


def test_refused_outside_jit_in_float16_and_without_the_weights():
    w = weights(jnp.float16, jnp.float32)
    with pytest.raises(ValueError, match=r"at 'a'.*Write sgdx.chain in place of optax.chain"):
        SCALED.update(w, SCALED.init(w), w)
    opt = REFUSED["direction"]
    with pytest.raises(ValueError, match=r"Write sgdx.chain"):
        opt.update(weights(jnp.float32, jnp.float32), opt.init(w))


@pytest.mark.parametrize(
    ("opt", "b"),
    [
        (optax.chain(SGD, optax.masked(SCALE, B)), jnp.float32),
        (optax.chain(optax.masked(SGD, A), optax.masked(optax.sgd(0.1), B)), jnp.bfloat16),
        (optax.chain(sgdx.clip_by_global_norm(1.0), optax.sgd(0.1)), jnp.bfloat16),
        (optax.chain(galore(), optax.scale(-RATE), ROUND), jnp.bfloat16),
        (optax.chain(optax.monitor({"step": SGD}), optax.sgd(0.1)), jnp.bfloat16),
        (optax.chain(optax.masked(optax.adam(0.1), B), optax.masked(SGD, A)), jnp.bfloat16),
        (optax.chain(optax.masked(optax.scale_by_adam(), B), SGD), jnp.float32),
        (optax.chain(optax.snapshot("seen", lambda updates: updates), SGD), jnp.bfloat16),
        (optax.chain(sgdx.MultiSteps(sgdx.adam(), 2), SCALE, ROUND), jnp.bfloat16),
    ],
    ids=[
        "float32 leaf",
        "optax's leaf",
        "no steps of ours",
        "galore",
        "monitor",
        "moments of optax's leaf",
        "moments of a float32 leaf",
        "a copy is no moment",
        "our moments and accumulators",
    ],
)
def test_what_loses_no_step_of_ours_is_let_through(opt, b):
    assert trace(opt, weights(b=b))[0]["a"].dtype == jnp.bfloat16


def test_init_does_not_change_the_optimizer():
    opt, w = sgdx.chain(optax.sgd(0.5)), jnp.ones(2)
    opt.init(weights())
    assert_array_equal(opt.update(w, opt.init(w))[0], -0.5)


def test_an_update_that_is_compiled_already_goes_unseen_but_sgdxs_apply_updates_mends_it():
    compiled, w = jitted(SGD), weights()
    grads, opt = jax.tree.map(jnp.ones_like, w), optax.chain(compiled, SCALE)
    state = (compiled.update(grads, SGD.init(w), w)[1], optax.EmptyState())
    for _ in range(120):
        updates, state = opt.update(grads, state, w)
        w = sgdx.apply_updates(w, updates)
    assert_allclose(1.5 - wide(w["a"]).mean(), 0.3 * 120 * RATE, rtol=0.04)


@pytest.mark.parametrize("is_future", [False, True])
def test_the_guard_sees_through_jaxs_calls(is_future, request):
    if is_future:
        request.getfixturevalue("future_jax")(scan=True)

    def in_calls(function):
        custom = jax.custom_jvp(lambda x: function(x))
        custom.defjvp(lambda x, t: (function(*x), t[0]))
        return optax.stateless(lambda u, _: jax.tree.map(jax.checkpoint(custom), u))

    for opt in (*RIGHT.values(), optax.chain(SGD, in_calls(lambda x: x))):
        assert trace(opt, weights())[0]["a"].dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="lose the small steps"):
        trace(optax.chain(SGD, in_calls(lambda x: x / 3)), weights())


def test_an_update_without_the_weights_is_refused_if_the_state_is_for_16_bits():
    with pytest.raises(ValueError, match="needs the weights"):
        SGD.update(weights(jnp.float32, jnp.float32), SGD.init(weights()))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_average_must_see_the_whole_step(dtype):
    average, w = sgdx.average_weights(0.9), weights(dtype, dtype)
    for links in ([average, SGD], [average, optax.sgd(0.1)], [SGD, average, SCALE, ROUND]):
        with pytest.raises(ValueError, match="Put it last"):
            trace(optax.chain(*links), w)
    assert trace(optax.chain(SCALED, average, optax.zero_nans(), ROUND), w)[0].keys() == w.keys()


def test_a_link_does_not_quantize_the_gradient_of_a_later_optimizer():
    seen = optax.snapshot("seen", lambda updates: updates)
    opt = optax.chain(sgdx.chain(optax.scale(2.0**-12)), seen, optax.masked(SGD, A))
    w, g = weights(), {name: normal((40, 40), dtype=jnp.bfloat16) for name in "ab"}
    found = optax.tree.get(jax.jit(opt.update)(g, opt.init(w), w)[1], "seen")
    assert_array_equal(wide(found["a"]), wide(g["a"]) * 2.0**-12)
    assert set(abs(wide(found["b"])).ravel()) == {0, 2.0**-7}


def test_every_wrapper_of_optax_is_tested_here():
    source = inspect.getsource(inspect.getmodule(trace))
    functions = [x for m in (optax, contrib) for _, x in inspect.getmembers(m, inspect.isfunction)]
    wrappers = {
        x.__name__
        for x in functions
        for parameter in inspect.signature(x).parameters.values()
        if "GradientTransformation" in str(parameter.annotation)
    }
    # A deprecated name of inject_hyperparams, and those that take a line search or an estimator.
    wrappers -= {"inject_stateful_hyperparams", "lbfgs", "sophia", "scale_by_sophia"}
    assert len(wrappers) > 15 and not {name for name in wrappers if name not in source}
