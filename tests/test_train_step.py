"""`train_step` against `jax.grad` and `opt.step`, and what it holds in memory."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import sgdx
from experiments import decoder
from sgdx.ports import optax as port
from sgdx.release import holding, passes
from sgdx.release.schedule import Schedule
from sgdx.training import trainer
from tests import layered_models as models
from tests.common import cpu_mesh, normal, via_update, wide
from tests.layered_models import BODIES, STACKED, TOKENS

pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(holding, "SMALL_MODEL", 0)
    monkeypatch.setattr(holding, "SMALL_SHARE", 0)
    # The matrices are then written in place, and the gains through slices.
    monkeypatch.setattr(passes, "WORTH_A_CALL", 40)


def clipped(*links, library=sgdx):
    return library.chain(library.clip_by_global_norm(0.5), *links)


def centred(g, s, lr):
    return -lr * (g - g.mean())


def by_size(g, s, lr):
    return -lr * g * g.size / 100


def unit_rows(g, s, lr):
    return -lr * g / (1 + abs(g).max(-1, keepdims=True)) if g.ndim > 2 else -lr * g


def adam(**settings):
    # With a tiny eps, Adam would magnify the rounding error of a gradient near zero.
    return sgdx.adamw(0.01, eps=1e-3, **settings)


def frozen_gains(params):
    return jax.tree.map_with_path(lambda path, _: "gain" in str(path), params)


# For each recipe: a function of the plan, its backward passes, and whether it takes single layers.
RECIPES = {
    "adamw": (lambda _: adam(), 1, True),
    "clip": (lambda _: clipped(adam(), sgdx.average_weights(0.5)), 2, True),
    "skip": (lambda _: sgdx.apply_if_finite(clipped(adam(), sgdx.record_norms()), 2), 2, True),
    "accumulate": (lambda _: sgdx.MultiSteps(sgdx.apply_if_finite(clipped(adam()), 2), 2), 1, True),
    "port": (lambda _: port.MultiSteps(clipped(port.sgd(0.1, 0.9), library=port), 2), 1, True),
    "optax": (lambda _: clipped(optax.nadam(0.01, eps=1e-3), library=optax), 2, True),
    "in optax": (lambda _: optax.chain(optax.clip(0.1), sgdx.nesterov(0.1)), 1, True),
    "groups": (
        lambda _: sgdx.partition({True: optax.set_to_zero(), False: adam()}, frozen_gains),
        1,
        True,
    ),
    "muon": (lambda plan: sgdx.muon(0.01, adam_eps=1e-3, plan=plan), 1, True),
    "muon, clip": (lambda plan: sgdx.chain(sgdx.muon(0.1, plan=plan), clipped()), 2, True),
    "soap": (lambda plan: sgdx.soap(0.01, eps=0.1, plan=plan), 1, True),
    "rows": (lambda _: sgdx.from_rule(sgdx.Rule(unit_rows), 0.1), 1, True),
    "centred": (lambda _: sgdx.from_rule(sgdx.Rule(centred), 0.1), 1, False),
    "by size": (lambda _: sgdx.from_rule(sgdx.Rule(by_size), 0.1), 1, False),
    "lamb": (lambda _: clipped(sgdx.lamb(0.01, eps=1e-3)), 1, False),
    "adafactor": (lambda _: sgdx.adafactor(0.01), 1, False),
    "normuon": (lambda plan: sgdx.normuon(0.01, adam_eps=1e-3, plan=plan), 1, True),
    "mousse": (lambda plan: sgdx.mousse(0.01, adam_eps=1e-3, plan=plan), 1, True),
}


def reference(loss, opt):
    """What `train_step(loss, opt, has_aux=True)` must give."""

    @jax.jit
    def step(state, params, *args, **keywords):
        returned, grads = jax.value_and_grad(loss, has_aux=True)(params, *args)
        if hasattr(opt, "step"):
            return *opt.step(grads, state, params, **keywords), returned
        search = {"value": returned[0], "grad": grads, "value_fn": lambda w: loss(w, *args)[0]}
        return *via_update(opt)(grads, state, params, **search), returned

    return step


def assert_agree(loss, opt, params, *args, steps=2, state=None, atol=2e-5, **keywords):
    step, wanted = sgdx.train_step(loss, opt, has_aux=True), reference(loss, opt)
    ours = theirs = (jax.jit(opt.init)(params) if state is None else state), params
    for _ in range(steps):
        ours, theirs = (f(*x[:2], *args, **keywords) for f, x in ((step, ours), (wanted, theirs)))
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(wide(found), wide(expected), rtol=1e-4, atol=atol)
    assert any(
        np.any(x != y) for x, y in zip(*map(jax.tree.leaves, (ours[1], params)), strict=True)
    )
    return step, ours


def check(body, recipe, is_tied, penalty):
    params, loss = models.build(body, is_tied=is_tied, penalty=penalty)
    make, count, takes_layers = RECIPES[recipe]
    matrix = sgdx.Matrix(0, 2) if body == "axis 1" else sgdx.Matrix()
    opt = make({"*/gain": "adamw", "*/up": matrix, "*/down": matrix})
    # The inverse root of a covariance of low rank magnifies rounding errors.
    atol = 5e-4 if recipe == "mousse" else 2e-5
    step, (state, *_) = assert_agree(loss, opt, params, TOKENS, atol=atol)
    found = step.explain(state, params, TOKENS)
    if takes_layers and BODIES[body][1]:
        assert found.held.keys() == ({"embedding"} if is_tied else set())
        assert found.backward_passes == count
    elif body != "unrolled":
        assert found.held.keys() >= STACKED - {"layers/gain"}


@pytest.mark.parametrize(
    "seed", [pytest.param(i, marks=pytest.mark.slow if i > 1 else ()) for i in range(len(RECIPES))]
)
def test_each_recipe_on_a_random_model(seed):
    rng = np.random.default_rng(seed)
    # Every body comes up, and the recipes that take single layers meet models that have them.
    bodies = [*BODIES][7:10] if 13 <= seed < 16 else [*BODIES][:7]
    check(bodies[seed % len(bodies)], [*RECIPES][seed], *(rng.random(2) < 0.5) * [1, 0.01])


@pytest.mark.parametrize("body", [name for name, (_, is_freed) in BODIES.items() if not is_freed])
def test_a_stack_whose_gradient_exists_whole_is_reported(body):
    (params, loss), opt = models.build(body), clipped(sgdx.sgd(0.1))
    step = sgdx.train_step(loss, opt, has_aux=True)
    found = step.explain(jax.eval_shape(opt.init, params), params, TOKENS)
    assert found.held["layers/up"] in (holding.SHARED, holding.WHOLE)
    assert found.held["lm_head"] == holding.TOO_FEW and found.backward_passes == 1


@pytest.mark.parametrize(
    ("rule", "precision"),
    [
        (lambda g: jnp.sign(g) if len(g) > 1 else g, "auto"),
        (lambda g: g / abs(g).max(min(len(g), 2), keepdims=True), "auto"),
        (lambda g: -g if g.ndim > 2 else g, "8bit"),
    ],
)
def test_a_rule_that_branches_on_the_shape_sees_that_of_the_stack(rule, precision):
    def function(g, s, lr):
        s.m = g
        return -lr * rule(g)

    def loss(w):
        return lax.scan(lambda total, w: (total + (w**2).sum(), None), 0.0, w)[0], 0

    own = sgdx.Rule(function, {"m": "mean"}, is_linear=True)
    opt = sgdx.from_rule(own, 0.1, state_precision=precision)
    assert_agree(loss, opt, normal((2, 64, 32)), steps=1)


@pytest.mark.parametrize("body", ["scan", "axis 1"])
def test_layers_round_independently(body):
    """Equal layers take equal steps of a tenth of their spacing, and must round them apart."""
    axis, shape = (0, (2, 40, 50)) if body == "scan" else (1, (40, 2, 50))

    def loss(w):
        layers = jnp.moveaxis(w, axis, 0)
        return lax.scan(lambda total, w: (total + w.astype("float32").sum(), None), 0.0, layers)[0]

    opt, w = sgdx.sgd(0.1 / 256), jnp.ones(shape, jnp.bfloat16)
    step = sgdx.train_step(loss, opt)
    assert not step.explain(opt.init(w), w).held
    first, second = np.moveaxis(wide(step(opt.init(w), w)[1]) < 1, axis, 0)
    assert [first.mean(), second.mean()] == pytest.approx([0.1, 0.1], abs=0.025)
    assert (first & second).mean() == pytest.approx(0.01, abs=0.01)


def test_16_and_8_bits_round_as_the_step_does():
    def loss(w, x):
        # The gradient is exact, so the results can differ only in their noise.
        return lax.scan(lambda total, w: (total + (w * x).sum(dtype="float32"), None), 0.0, w)[0], 0

    w, x = normal((2, 40, 128), dtype="bfloat16"), normal((40, 128), 1, "bfloat16")
    opt = sgdx.chain(
        sgdx.scale_by_adam(state_precision="8bit"), sgdx.momentum(0.01, state_precision="8bit")
    )
    step, (state, *_) = assert_agree(loss, opt, w, x, atol=0)
    assert not step.explain(state, w, x).held


def test_a_line_search_gets_the_loss_and_the_plateau_rule_does_not():
    def loss(w):
        return jnp.sum(w**2), ()

    search = optax.scale_by_backtracking_linesearch(3)
    assert_agree(loss, optax.chain(optax.sgd(4.0), search), jnp.ones(2), steps=1)
    opt = sgdx.chain(optax.clip(1.0), sgdx.sgd(sgdx.schedules.on_plateau(0.1)))
    assert assert_agree(loss, opt, jnp.ones(2), steps=1)[1][0][1].plateau.observed == 0


def test_a_bad_batch_changes_no_layer():
    params, plain = models.build()
    opt = sgdx.apply_if_finite(sgdx.MultiSteps(adam(), 1, weighted=True), 2)

    def loss(params, scale):
        return scale * plain(params, TOKENS)[0]

    step = jax.jit(sgdx.train_step(loss, opt))
    state, moved, _ = step(opt.init(params), params, 1.0, batch_weight=2.0)
    after, kept, value = step(state, moved, np.inf, batch_weight=2.0)
    chex.assert_trees_all_equal((after.inner_state, kept), (state.inner_state, moved))
    assert after.total_notfinite == 1 and np.isinf(value)
    assert (moved["layers"]["up"] != params["layers"]["up"]).all()


def test_a_side_effect_happens_once():
    seen = []

    @jax.custom_vjp
    def noted(x):
        return x

    noted.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g) or g,))
    opt, w = clipped(sgdx.sgd(0.1)), {"a": jnp.ones(3), "b": jnp.ones(2)}

    def loss(w):
        return lax.scan(lambda x, w: (noted(x) * w, None), w["b"].sum(), w["a"])[0]

    step = sgdx.train_step(loss, opt)
    jax.block_until_ready(step(opt.init(w), w))
    jax.effects_barrier()
    assert len(seen) == 3
    assert "side effect" in str(step.explain(opt.init(w), w))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind, on_a_cpu):
    mesh = cpu_mesh((2, 2), ("data", "model"), kind)
    rows = P("data") if kind is AxisType.Explicit else None
    params = {"kernel": normal((3, 4, 8)), "down": normal((3, 8, 4), 1)}

    def loss(params, x):
        def block(x, w):
            return x + jnp.matmul(jnp.tanh(x @ w["kernel"]), w["down"], out_sharding=rows), None

        return jnp.mean(lax.scan(block, x, params)[0] ** 2), ()

    plan = {"kernel": sgdx.Matrix(split=(4, 4)), "down": sgdx.Matrix()}
    opt = sgdx.apply_if_finite(clipped(sgdx.muon(0.1, plan=plan), sgdx.record_norms()), 2)
    specs = {"kernel": P(None, None, "model"), "down": P(None, "model")}
    with jax.set_mesh(mesh):
        params = jax.device_put(params, jax.tree.map(lambda x: NamedSharding(mesh, x), specs))
        x = jax.device_put(normal((6, 4), 2), P("data"))
        step, (state, found, _) = assert_agree(loss, opt, params, x, steps=1, atol=1e-4)
        assert not step.explain(state, params, x).held
    assert all(found[k].sharding.is_equivalent_to(params[k].sharding, 3) for k in params)


@pytest.mark.slow
def test_a_state_split_over_an_explicit_axis_holds_nothing(on_a_cpu):
    def loss(w):
        return lax.scan(lambda total, w: (total + (w**2).sum(), None), 0.0, w)[0]

    opt, w = sgdx.momentum(0.1), normal((3, 2, 4))
    wanted, step = opt.step(2 * w, opt.init(w), w)[1], sgdx.train_step(loss, opt)
    with jax.set_mesh(cpu_mesh((2,), ("data",), AxisType.Explicit)):
        w = jax.device_put(w, P())
        state = jax.jit(opt.init, out_shardings=sgdx.state_shardings(opt, w, over="data"))(w)
        assert not step.explain(state, w).held
        found = step(state, w)[1]
    assert found.sharding.is_fully_replicated
    np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.slow
def test_a_shard_map_in_each_layer_holds_nothing(on_a_cpu):
    mesh, rows = cpu_mesh((2,), ("data",)), P("data")
    layer = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(rows, P()), out_specs=rows)

    def loss(w, x):
        return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0].sum()

    opt, w = sgdx.sgd(0.1), normal((3, 2, 2))
    assert not sgdx.train_step(loss, opt).explain(opt.init(w), w, w[0]).held


@pytest.mark.slow
def test_inside_shard_map_and_vmap(on_a_cpu):
    def loss(w, x):
        return lax.scan(lambda x, w: (jnp.tanh(x * w), None), x, w)[0].sum(), ()

    opt, w, xs = clipped(sgdx.sgd(1.0)), normal((3, 1, 4)), normal((2, 1, 4), 1)
    step, state = sgdx.train_step(loss, opt, has_aux=True), opt.init(w)
    each = jax.jit(jax.vmap(lambda x: step(state, w, x)[1]))(xs)
    np.testing.assert_allclose(each[1], reference(loss, opt)(state, w, xs[1])[1], atol=1e-6)
    # The gradient of a replicated weight is summed over the devices.
    replicas = jax.shard_map(
        lambda *given: step(*given)[1],
        mesh=cpu_mesh((2,), ("data",)),
        in_specs=(P(), P(), P("data")),
        out_specs=P(),
    )
    wanted = reference(loss, opt)(state, w, xs[:, 0])[1]
    np.testing.assert_allclose(jax.jit(replicas)(state, w, xs[:, 0]), wanted, atol=1e-6)


@pytest.mark.slow
def test_flax_scan_and_remat():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(4)(nn.tanh(nn.LayerNorm()(x))), None

    model = nn.scan(nn.remat(Block), {"params": 1}, split_rngs={"params": True}, length=3)()
    x = normal((5, 4))
    params = jax.jit(model.init)(jax.random.key(0), x, None)

    def loss(params, x):
        return jnp.mean(model.apply(params, x, None)[0] ** 2), ()

    step, (state, *_) = assert_agree(loss, adam(), params, x)
    assert not step.explain(state, params, x).held


def test_an_equinox_model_keeps_its_settings():
    layers = eqx.nn.Linear(3, 3, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)
    model, x = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.5, inference=True)]), normal(3)

    def loss(model, x):
        return model(x).sum(), model[1]

    opt = sgdx.sgd(0.5)
    step, state = sgdx.train_step(loss, opt, True), opt.init(eqx.filter(model, eqx.is_array))
    wanted = model[0].weight - 0.5 * eqx.filter_grad(loss, has_aux=True)(model, x)[0][0].weight
    for call in step, eqx.filter_jit(step):
        _, found, (_, aux) = call(state, model, x)
        assert aux.fn is jnp.tanh
        np.testing.assert_allclose(found[0].weight, wanted, atol=1e-6)
        assert found[2].p == 0.5 and type(found[2].p) is float


@pytest.mark.slow
def test_fit_gives_the_same_run():
    params, plain = models.build()
    tokens = np.where(np.arange(4)[:, None] == 2, -1, np.tile(TOKENS, (2, 1)))

    def loss(params, tokens):
        return plain(params, tokens)[0] * jnp.where(tokens.min() < 0, jnp.nan, 1)

    opt = sgdx.apply_if_finite(clipped(adam()), 2)
    ours, theirs = (
        sgdx.fit(loss, params, tokens, opt, batch_size=1, key=0, release_gradients=releases)
        for releases in (True, False)
    )
    assert ours.state.total_notfinite == 1
    chex.assert_trees_all_close(*((x.params, x.history) for x in (ours, theirs)), atol=2e-5)
    with pytest.raises(ValueError, match="tables="):
        sgdx.fit(loss, params, tokens, opt, tables=True, release_gradients=True)


@pytest.mark.slow
def test_fit_skips_and_accumulates_in_one_backward_pass(monkeypatch):
    schedules = []
    monkeypatch.setattr(
        trainer, "Schedule", lambda x: schedules.append(Schedule(x)) or schedules[-1]
    )

    def loss(w, x):
        return lax.scan(lambda x, w: (w * x, None), x.sum(), w)[0]

    # With no patience, the infinite gradient reaches the weights.
    opt = sgdx.MultiSteps(sgdx.apply_if_finite(sgdx.sgd(0.1), 0), 1)
    with pytest.raises(sgdx.DivergenceError):
        sgdx.fit(loss, jnp.ones(2), jnp.full(1, np.inf), opt, steps=1, release_gradients=True)
    assert [bool(x.backward) for x in schedules[0].sweeps] == [True, False]
    assert not schedules[0].held


@pytest.mark.slow
@pytest.mark.parametrize("is_scanned", [True, False])
def test_the_whole_gradient_is_never_in_memory(is_scanned, on_a_cpu, monkeypatch):
    monkeypatch.undo()
    jax.config.update("jax_disable_most_optimizations", False)

    def loss(layers, x):
        def block(x, w):
            return jnp.tanh(x @ w), None

        if is_scanned:
            return lax.scan(block, x, layers)[0].sum()
        for w in layers:
            x = block(x, w)[0]
        return x.sum()

    shape = (12, 256, 256) if is_scanned else (256, 256)
    layers = jax.ShapeDtypeStruct(shape, "float32")
    layers, opt = layers if is_scanned else [layers] * 12, clipped(adam())
    step = jax.jit(sgdx.train_step(loss, opt), donate_argnums=(0, 1))
    memory = step.lower(jax.eval_shape(opt.init, layers), layers, normal((2, 256))).compile()
    assert memory.memory_analysis().temp_size_in_bytes < 0.4 * 12 * 256 * 256 * 4


def test_what_is_held_in_a_large_model(monkeypatch):
    monkeypatch.undo()
    params, opt = decoder.Decoder(4, 256, 64, 512, 1000).abstract("bfloat16"), clipped(adam())
    given = jax.eval_shape(opt.init, params), params, jax.ShapeDtypeStruct((1, 9), "int32")
    found = sgdx.train_step(decoder.loss, opt).explain(*given)
    assert found.held == dict.fromkeys(["layers/attention_norm", "layers/mlp_norm"], holding.SMALL)
    assert found.backward_passes == 2 and found.held_share < 0.001


def test_mistakes_are_named():
    opt, w = sgdx.sgd(0.1), jnp.ones(2)
    with pytest.raises(TypeError, match="has_aux=True"):
        sgdx.train_step(lambda w: (w.sum(), w), opt)(opt.init(w), w)
    with pytest.raises(TypeError, match=r"\(a real scalar, aux\)"):
        sgdx.train_step(jnp.sum, opt, has_aux=True)(opt.init(w), w)
    with pytest.raises(TypeError, match=r"\(state, params, \*args\)"):
        sgdx.train_step(jnp.sum, opt)(w, opt.init(w))
    with pytest.raises(TypeError, match=r"\(loss, opt\)"):
        sgdx.train_step(opt, jnp.sum)
