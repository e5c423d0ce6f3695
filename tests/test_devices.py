"""Eight simulated devices, and lowering for accelerators."""

import contextlib
import functools
import re

import chex
import jax
import jax.numpy as jnp
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import sgdx
from tests.common import RULES, cpu_mesh, make, normal, through_xla

pytestmark = pytest.mark.usefixtures("on_a_cpu", "quick_compilation")

SPECS = {"wide": P("x", "y"), "narrow": P("x", None), "half": P(None, ("x", "y"))}
DTYPES = {"wide": "float32", "narrow": "bfloat16", "half": "float16"}
WEIGHTS = {name: normal((32, 128), 0, dtype) for name, dtype in DTYPES.items()}
GRADS = {name: normal((32, 128), 1, dtype) for name, dtype in DTYPES.items()}
MESHES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


def shardings_on(kind):
    mesh = cpu_mesh((4, 2), ("x", "y"), kind)
    return mesh, {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}


def assert_follows(state, shardings):
    for path, x in jax.tree.leaves_with_path(
        state.moments if isinstance(state, sgdx.State) else state[0]
    ):
        assert x.sharding.is_equivalent_to(shardings[path[-1].key], x.ndim)


@MESHES
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
@pytest.mark.parametrize("set_mesh", [jax.set_mesh, contextlib.nullcontext])
def test_state_starts_sharded_like_the_weights(kind, jit, set_mesh):
    mesh, shardings = shardings_on(kind)
    w = jax.device_put(WEIGHTS, shardings)
    with set_mesh(mesh):
        for opt in (sgdx.amsgrad(), sgdx.ports.optax.adagrad(0.1)):
            assert_follows(jit(opt.init)(w), shardings)


@MESHES
@pytest.mark.parametrize(
    ("rule", "precision"),
    [("adam", "auto"), ("adam", "8bit"), ("adadelta", "auto"), ("nesterov", "16bit")],
)
def test_a_sharded_step_is_the_same_and_needs_no_collective(kind, rule, precision):
    opt, (_, shardings) = make(rule, state_precision=precision), shardings_on(kind)
    g, w = jax.device_put((GRADS, WEIGHTS), (shardings, shardings))
    found = opt.step(g, opt.init(w), w)
    compiled = jax.jit(opt.step).lower(g, *found).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    found = compiled(g, *found)
    assert_follows(found[0], shardings)
    with through_xla():
        step = jax.jit(lambda *arguments: opt.step(*arguments))
        wanted = step(GRADS, *step(GRADS, opt.init(WEIGHTS), WEIGHTS))
    chex.assert_trees_all_equal(*jax.device_get((found, wanted)))


@MESHES
def test_rows_of_sharded_tables_with_sharded_ids(kind):
    opt, (mesh, shardings) = sgdx.adam(0.1), shardings_on(kind)
    ids = jnp.array([3, 30, 3, -1, 9, 17, 40, 0])

    @jax.jit
    def train(w, ids):
        rows = dict.fromkeys(w, ids)
        return opt.step(sgdx.gather_rows(w, rows), opt.init(w), w, rows=rows)

    with jax.set_mesh(mesh):
        found = train(jax.device_put(WEIGHTS, shardings), jax.device_put(ids, P("x")))
    chex.assert_trees_all_equal(*jax.device_get((found, train(WEIGHTS, ids))))


@pytest.mark.parametrize("precision", ["auto", "8bit"])
def test_state_shardings_gives_the_specs_for_shard_map(precision):
    opt, (mesh, shardings) = sgdx.adam(0.1, state_precision=precision), shardings_on(AxisType.Auto)
    placed = sgdx.state_shardings(opt, jax.device_put(WEIGHTS, shardings))
    specs = jax.tree.map(lambda sharding: sharding.spec, placed)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(SPECS, SPECS), out_specs=(specs, SPECS))
    def train(g, w):
        return opt.step(g, opt.init(w), w)

    state, found = train(*jax.device_put((GRADS, WEIGHTS), (shardings, shardings)))
    assert_follows(state, shardings)
    # A shard cannot know its place, so its rounding noise is not that of the whole array.
    wanted = opt.step(GRADS, opt.init(WEIGHTS), WEIGHTS)[1]
    found, wanted = jax.tree.map(lambda x: jax.device_get(x.astype(float)), (found, wanted))
    chex.assert_trees_all_close(found, wanted, atol=0.08)
    chex.assert_trees_all_close(*jax.tree.map(jnp.mean, (found, wanted)), atol=2e-3)


NEED_WHOLE_WEIGHTS = {
    "clipping": sgdx.chain(sgdx.clip_by_global_norm(1.0), sgdx.sgd(1.0)),
    "muon": sgdx.muon(0.1),
    "soap": sgdx.soap(0.1),
    "lamb": sgdx.lamb(0.1),
    "adafactor": sgdx.adafactor(0.1),
    "skipping": sgdx.apply_if_finite(sgdx.sgd(1.0), 1),
}


@pytest.mark.parametrize("name", NEED_WHOLE_WEIGHTS)
def test_a_part_of_a_weight_is_refused_where_the_whole_is_needed(name):
    opt = NEED_WHOLE_WEIGHTS[name]
    split = jax.shard_map(
        lambda w: opt.step(w, opt.init(w), w)[1],
        mesh=cpu_mesh((2,), ("x",)),
        in_specs=P("x"),
        out_specs=P("x"),
    )
    with pytest.raises(ValueError, match=r"shard_map has split it over \['x'\].*outside"):
        jax.jit(split).trace(normal((8, 4)))


@pytest.mark.parametrize("name", ["clipping", "muon"])
def test_replicas_and_separate_runs_have_whole_weights(name):
    opt, mesh, w = NEED_WHOLE_WEIGHTS[name], cpu_mesh((2,), ("x",)), normal((2, 4, 3))
    on_each = functools.partial(jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=P("x"))

    def step(g, w):
        return opt.step(g, opt.init(w), w)[1]

    def replica(g, w):
        return step(jax.lax.pmean(g, "x"), w)

    copies, wanted = jnp.stack([w[0]] * 2), jnp.stack([step(w.mean(0), w[0])] * 2)
    in_pmap = jax.pmap(replica, "x", devices=jax.devices("cpu")[:2])
    for mapped in in_pmap, jax.jit(on_each(jax.vmap(replica))):
        chex.assert_trees_all_close(*jax.device_get((mapped(w, copies), wanted)), atol=1e-5)
    runs, states = jax.vmap(opt.step), jax.vmap(opt.init)(w)
    found, wanted = jax.jit(on_each(runs))(w, states, w), runs(w, states, w)
    chex.assert_trees_all_close(*jax.device_get((found, wanted)), atol=1e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("precision", ["32bit", "16bit", "8bit"])
@pytest.mark.slow
def test_lowers_for_gpu_and_tpu(rule, precision):
    opt = make(rule, state_precision=precision)
    w = WEIGHTS | {"table": jax.ShapeDtypeStruct((2**16, 2), jnp.bfloat16)}
    step = jax.jit(lambda g, state, w, ids: opt.step(g, state, w, rows={"table": ids}))
    arguments = (GRADS | {"table": jnp.ones((3, 2))}, jax.eval_shape(opt.init, w), w, jnp.arange(3))
    if (rule, precision) == ("adamax", "8bit"):
        # It refuses rows.
        step, arguments = jax.jit(opt.step), (w, arguments[1], w)
    exported = jax.export.export(step, platforms=["cuda", "tpu"])(*arguments)
    # On a GPU, each turn of a loop would be a launch.
    assert not re.search("custom_call|stablehlo.while", exported.mlir_module())


@pytest.mark.parametrize("with_weights", [True, False])
def test_each_replica_may_clip_its_own_gradient(with_weights):
    clip = sgdx.ports.optax.clip_by_global_norm(1.0)

    @jax.jit
    @jax.shard_map(mesh=cpu_mesh((2,), ("x",)), in_specs=(P("x"), P()), out_specs=P())
    def mean_of_clipped(g, w):
        return jax.lax.pmean(clip.update(g, None, w if with_weights else None)[0], "x")

    assert mean_of_clipped(jnp.array([4.0, 0.5]), jnp.zeros(1)) == 0.75
