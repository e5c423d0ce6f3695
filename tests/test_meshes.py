"""A state's shardings, and the matrix rules on meshes and accelerators."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import sgdx
from experiments.benchmark import hlo, meshes
from sgdx.engine import matrices
from sgdx.rules.matrix import muon
from tests import matrix_reference as reference
from tests.common import cpu_mesh, normal, wide

pytestmark = pytest.mark.usefixtures("on_a_cpu", "quick_compilation")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# Twelve layers, which eight devices do not divide, and a stack that only one axis splits.
SHAPES = {"layers": (12, 8, 4), "experts": (8, 4, 4), "gain": (8,)}
SPECS = {"layers": P(None, "x", "y"), "experts": P(None, None, "y"), "gain": P()}
PLAN = {"layers": sgdx.Matrix(), "experts": sgdx.Matrix()}
MUON = sgdx.muon(0.1, plan=PLAN)
# "y" divides the first part, but not the others.
SPLIT = sgdx.muon(0.1, plan=PLAN | {"layers": sgdx.Matrix(split=(2, 1, 1))})
# A large ε hides the rounding errors in the null space of a first covariance.
SOAP = sgdx.soap(0.1, eps=1e-2, plan=PLAN)


def model(seed=0):
    return {name: normal(shape, seed + i) for i, (name, shape) in enumerate(SHAPES.items())}


def on_mesh(kind=AUTO):
    mesh = cpu_mesh((4, 2), ("x", "y"), kind)
    return {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}


def described(shardings):
    return {k: jax.ShapeDtypeStruct(x, "float32", sharding=shardings[k]) for k, x in SHAPES.items()}


def assert_placed(tree, shardings):
    pairs = zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(shardings), strict=True)
    assert [path for (path, x), own in pairs if not x.sharding.is_equivalent_to(own, x.ndim)] == []


@pytest.fixture
def as_on_a_gpu(on_a_cpu, monkeypatch):
    """The CPU runs what an accelerator would, a few matrices at a time."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(matrices, "_AT_ONCE", 64)
    with jax.default_matmul_precision(None):
        yield


@pytest.mark.parametrize(
    ("opt", "kind"),
    [
        (SOAP, AUTO),
        pytest.param(sgdx.mousse(0.1, plan=PLAN), AUTO, marks=pytest.mark.slow),
        (SPLIT, EXPLICIT),
        (sgdx.apply_if_finite(SPLIT, 1), AUTO),
        (sgdx.adafactor(0.1, min_dim_size_to_factor=4), AUTO),
    ],
)
def test_a_step_matches_one_device_and_leaves_the_state_where_it_began(opt, kind):
    shardings, traces = on_mesh(kind), []
    g, w = jax.device_put((model(5), model()), (shardings, shardings))

    @jax.jit
    def step(*arguments):
        traces.append(None)
        return opt.step(*arguments)

    first = opt.init(w), w
    found = step(g, *step(g, *first))
    assert len(traces) == 1
    for each in first, found:
        assert_placed(each, (sgdx.state_shardings(opt, w), shardings))
    if opt is not SOAP:
        wanted = opt.step(model(5), *opt.step(model(5), opt.init(model()), model()))
    else:
        # From the second step on, rounding decides the bases of a covariance of low rank.
        found, wanted = step(g, *first), opt.step(model(5), opt.init(model()), model())
    chex.assert_trees_all_close(*jax.device_get((found, wanted)), atol=1e-4, rtol=2e-4)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_soaps_bases_are_split_over_the_whole_mesh_from_the_start(kind):
    w = jax.device_put(model(), on_mesh(kind))
    state = jax.jit(SOAP.init)(w)
    assert_placed(state, sgdx.state_shardings(SOAP, w))
    moments = state.inner_states["matrices"].inner_state.moments
    shares = {k: [moments[k][name].addressable_data(0).shape for name in PLAN] for k in "Am"}
    # m joins the bases only where each device has whole matrices.
    assert shares == {"A": [(3, 4, 8), (1, 4, 4)], "m": [(12, 2, 2), (1, 4, 4)]}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_the_parts_of_a_kernel_are_sharded_like_it(kind):
    w = jax.device_put(model(), on_mesh(kind))
    placed = sgdx.state_shardings(SPLIT, w)
    parts = placed.inner_states["matrices"].inner_state.moments["m"]["layers"]
    assert [x.spec for x in parts] == [SPECS["layers"], P(None, "x", None), P(None, "x", None)]
    assert_placed(jax.jit(SPLIT.init)(w), placed)


def test_each_weight_keeps_its_own_rate_and_decay_beside_a_split_kernel():
    w = {"a": normal((4, 4)), "b": normal((4, 4), 1), "c": normal((4, 4), 2), "d": jnp.ones(2)}
    plan = {"a": sgdx.Matrix(split=(2, 2)), "[bc]": sgdx.Matrix()}
    rates = {"a": 1.0, "b": 2.0, "c": 3.0, "d": 4.0}
    opt = sgdx.muon(0.1, plan=plan, multipliers=rates, mask={k: k != "b" for k in w})
    found = jax.jit(opt.step)(jax.tree.map(jnp.zeros_like, w), opt.init(w), w)[1]
    for name, kept in {"a": 0.99, "b": 1, "c": 0.97, "d": 0.96}.items():
        np.testing.assert_allclose(found[name], kept * w[name], rtol=1e-5)
    with pytest.raises(ValueError, match="one value for the whole of the fused kernel at 'a'"):
        sgdx.muon(0.1, plan=plan, multipliers=rates | {"a": (1.0, 2.0)}).init(w)


def by_column(matrix):
    def function(g, s, w):
        s.m, s.size = s.m + g, s.size + g.sum(0)
        return s.m * s.size[None] + w.sum()

    moments, shapes = dict.fromkeys(["m", "size"], "signed"), {"size": lambda shape: shape[1:]}
    rule = sgdx.Rule(function, moments, shapes=shapes, scope="matrix")
    return sgdx.by_plan(sgdx.from_rule(rule, 1.0), sgdx.sgd(1.0), {"": matrix})


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_moments_stay_with_their_matrices_and_may_also_lie_like_the_weight(kind):
    opt, whole = by_column(sgdx.Matrix(0, 2)), normal((4, 8, 2))
    w = jax.device_put(whole, on_mesh(kind)["layers"].update(spec=P("x", None, "y")))
    state = opt.init(w)
    program = jax.jit(opt.step).lower(w, state, w).compile()
    # The gradient, the weight and the step: shares of 8 float32s, of which 3/4 and then 1/2 leave.
    assert hlo.sent(program.as_text(), 8) == 3 * 8 * 4 * (3 / 4 + 1 / 2)
    restored = jax.tree.map(lambda x: jax.device_put(x, w.sharding) if x.ndim == 3 else x, state)
    wanted = whole * (1 + whole.sum(0, keepdims=True)) + whole.sum((0, 2), keepdims=True)
    for step, before in (program, state), (opt.step, restored):
        after, found = step(w, before, w)
        assert_placed(after, jax.tree.map(lambda x: x.sharding, before))
        np.testing.assert_allclose(found, wanted, atol=1e-5)
        np.testing.assert_array_equal(
            after.inner_states["matrices"].inner_state.moments["m"], whole
        )


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("stack", "kind"), [((12,), AUTO), ((16,), EXPLICIT), ((6, 4), AUTO)])
def test_accelerators_take_a_stack_in_rounds(stack, kind, monkeypatch):
    monkeypatch.setattr(matrices, "_AT_ONCE", 32)
    opt = by_column(sgdx.Matrix())
    sharding = on_mesh(kind)["layers"]
    g, w = (jax.device_put(normal((*stack, 8, 4), seed), sharding) for seed in (1, 2))
    state, found = jax.jit(opt.step)(g, opt.init(w), w)
    assert_placed((state, found), (sgdx.state_shardings(opt, w), w.sharding))
    g, w = wide(g), wide(w)
    wanted = w + g * g.sum(-2, keepdims=True) + w.sum((-2, -1), keepdims=True)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    size = state.inner_states["matrices"].inner_state.moments["size"]
    np.testing.assert_allclose(size, g.sum(-2), atol=1e-5)


OTHERS = {
    "8-bit": sgdx.adam(state_precision="8bit"),
    "links": sgdx.MultiSteps(sgdx.chain(sgdx.lamb(0.1), sgdx.average_weights(0.9)), 2),
    "partition": sgdx.partition(
        {"a": sgdx.adam(), "b": optax.lion(0.1)}, {"layers": "b", "experts": "a", "gain": "a"}
    ),
    "torch": sgdx.ports.torch.Adam(),
    "port": sgdx.ports.optax.adamw(0.1),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1),
    "lbfgs": optax.lbfgs(),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.usefixtures("standard_promotion")
def test_every_array_like_a_weight_is_sharded_like_it(name):
    opt, shardings = OTHERS[name], on_mesh()
    w = described(shardings)
    found, state = sgdx.state_shardings(opt, w), jax.eval_shape(opt.init, w)
    assert jax.tree.structure(found) == jax.tree.structure(state)
    shares = {SHAPES[k]: x.shard_shape(SHAPES[k]) for k, x in shardings.items()}
    for x, sharding in zip(*map(jax.tree.leaves, (state, found)), strict=True):
        assert sharding.mesh == shardings["gain"].mesh
        assert sharding.shard_shape(x.shape)[-3:] == shares.get(x.shape[-3:], x.shape)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_over_splits_the_state_further(kind):
    opt, shardings = sgdx.apply_if_finite(sgdx.adam(0.1), 1), on_mesh(kind)
    g, w = jax.device_put((model(5), model()), (shardings, shardings))
    placed = sgdx.state_shardings(opt, w, over="x")
    shares = {k: x.shard_shape(SHAPES[k]) for k, x in placed.inner_state.moments["v"].items()}
    assert shares == {"layers": (12, 2, 2), "experts": (8, 1, 2), "gain": (2,)}
    only_layers = jax.ShapeDtypeStruct((8, 3, 3), "float32", sharding=shardings["gain"])
    assert sgdx.state_shardings(sgdx.adam(), only_layers, over="x").moments["v"].spec == P("x")
    state = jax.jit(opt.init, out_shardings=placed)(w)
    found = jax.jit(opt.step, out_shardings=(placed, shardings))(g, state, w)
    wanted = opt.step(model(5), opt.init(model()), model())
    chex.assert_trees_all_close(*jax.device_get((found, wanted)), atol=1e-6)


def test_neither_a_split_gradient_nor_converting_moves_a_state():
    opt, shardings = sgdx.adam(0.1), on_mesh()
    w = jax.device_put(normal((8,)), shardings["gain"])
    state = sgdx.convert_state(jax.device_get(opt.init(w)), opt, w)
    g = jax.device_put(w, shardings["gain"].update(spec=P("x")))
    for found in (state, w), jax.jit(opt.step)(g, state, w):
        assert_placed(found, (sgdx.state_shardings(opt, w), w.sharding))


def test_orbax_restores_onto_a_mesh(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    w, state = described(on_mesh()), jax.tree.map(np.ones_like, SOAP.init(model()))
    placed = sgdx.state_shardings(SOAP, w)
    target = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), state, placed
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", target)
    assert_placed(restored, placed)
    chex.assert_trees_all_equal(jax.device_get(restored), state)


def test_one_device_and_mistakes():
    w = jnp.ones(3)
    assert set(jax.tree.leaves(sgdx.state_shardings(sgdx.adam(), w))) == {w.sharding}
    with pytest.raises(ValueError, match="needs weights that have shardings"):
        sgdx.state_shardings(sgdx.adam(), jax.ShapeDtypeStruct((3,), "float32"))
    with pytest.raises(ValueError, match=r"over='data' must name axes.*'x', 'y'"):
        sgdx.state_shardings(sgdx.adam(), described(on_mesh()), over="data")


@pytest.mark.parametrize("shape", [(128, 128), (320, 96)])
def test_the_bfloat16_iteration_is_near_the_exact_one(shape):
    u, _, vh = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    scale = 0.2 * max(shape) ** 0.5
    iterate = jax.jit(lambda x: muon.on_matrix(x.astype("bfloat16"), None, {}) / scale)
    for sigma in np.ones(len(vh)), np.geomspace(1e-20, 1e-22, len(vh)):
        x = (u * sigma) @ vh
        found, exact = wide(iterate(x.astype("f"))), reference.polar_express(x / sigma[0])
        assert np.vdot(found, exact) > 0.99 * np.linalg.norm(found) * np.linalg.norm(exact)
        values = np.linalg.svd(found, compute_uv=False)
        assert values.min() > 0.8 and values.max() < 1.16


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_an_accelerator_records_the_norms_of_whole_weights(kind):
    opt, whole = sgdx.chain(sgdx.sgd(0.25), sgdx.record_norms()), model() | {"gain": jnp.ones(())}
    w = jax.device_put(whole, on_mesh(kind))
    found = jax.jit(opt.step)(w, opt.init(w), w)[0][-1]
    for name, x in whole.items():
        norm = np.linalg.norm(wide(x))
        np.testing.assert_allclose([y[name] for y in found], [norm / 4, norm], rtol=1e-5)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_an_accelerator_iterates_in_bfloat16_unless_asked_for_more():
    opt = sgdx.muon(0.1, plan={"*": sgdx.Matrix()}, weight_decay=None)
    g = [normal((6, 16, 4))]
    exact = -0.08 * np.stack([reference.polar_express(x) for x in wide(g[0])])

    def error():
        found = opt.update(g, opt.init(g), g)[0][0]
        return np.linalg.norm(wide(found) - exact) / np.linalg.norm(exact)

    assert 1e-3 < error() < 0.1
    with jax.default_matmul_precision("highest"):
        assert error() < 1e-4


@pytest.mark.parametrize("may_skip", [False, True])
def test_unscanned_layers_send_little_more_than_a_direction_and_a_step(may_skip):
    mesh = cpu_mesh((4, 2), ("fsdp", "tensor"))
    w = jax.ShapeDtypeStruct((8, 16), "float32", sharding=NamedSharding(mesh, P("fsdp", "tensor")))
    opt, w = meshes.optimizer("muon", sgdx), [w] * 7
    opt = sgdx.apply_if_finite(opt, 1) if may_skip else opt
    state = jax.tree.map(
        lambda x, sharding: x.update(sharding=sharding),
        jax.eval_shape(opt.init, w),
        sgdx.state_shardings(opt, w),
    )
    text = jax.jit(opt.step).lower(w, state, w).compile().as_text()
    # Eight shares of 16 float32s, there and back, of which 3/4 and then 1/2 leave the device.
    least = 8 * 16 * 4 * 2 * (3 / 4 + 1 / 2)
    assert least <= hlo.sent(text, 8) <= least * (1.5 if may_skip else 1)
