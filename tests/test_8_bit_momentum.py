"""A single moment as a byte an element, with a scale for each row."""

import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from sgdx import ports
from sgdx.convert import format_2
from tests.common import cpu_mesh, make, normal, repeat, run, through_xla, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

EIGHT = {"state_precision": "8bit"}
MOMENTUM = sgdx.momentum(1.0, **EIGHT)
WEIGHTS = {"kernel": jnp.ones((64, 64), jnp.bfloat16), "bias": jnp.ones(3)}
GRADS = {k: np.cos(np.arange(x.size, dtype="f")).reshape(x.shape) for k, x in WEIGHTS.items()}


def average(g, s, lr, b):
    s.scales = b.average(s.scales, g)
    return -lr * s.scales


OPTIMIZERS = {
    "muon": lambda **k: sgdx.muon(0.01, **k),
    "port": lambda **k: ports.optax.sgd(0.01, 0.9, **k),
    "lars": lambda **k: sgdx.lars(1.0, **k),
    "torch": lambda **k: ports.torch.SGD(0.01, momentum=0.9, **k),
    "own": lambda **k: sgdx.from_rule(
        sgdx.Rule(average, {"scales": "signed"}, ("b",), is_linear=True), 1, b=0.9, **k
    ),
    "wrapped": lambda **k: sgdx.apply_if_finite(sgdx.MultiSteps(sgdx.nesterov(0.01, **k), 2), 1),
}


def distance(found, wanted):
    return np.linalg.norm(wide(found) - wide(wanted)) / np.linalg.norm(wide(wanted))


def momentum_in(state):
    return next(x for x in jax.tree.leaves(state) if x.shape == (64, 64))


def test_only_large_real_leaves_with_long_rows_have_codes():
    w = [jnp.ones(x) for x in [(2, 16, 128), (5000,), (512, 8), (8, 64)]]
    w.append(jnp.ones((64, 64), "complex64"))
    moments = jax.eval_shape(MOMENTUM.init, w).moments
    assert moments["v"][0] is None
    assert [x.dtype for x in moments["v"][1:]] == [*["bfloat16"] * 3, "complex64"]
    (codes,), (scales,) = (jax.tree.leaves(moments[x]) for x in ("v_codes", "v_scales"))
    assert (codes.dtype, codes.shape, scales.shape) == ("uint8", (2, 16, 128), (2, 16))


def test_a_stored_moment_is_unbiased_and_close_at_any_scale_of_row_and_column():
    columns = np.append(np.logspace(0, -10, 31), 0) * np.resize([1, -1], 32)
    exact = np.float32(np.logspace(-25, 37, 5)[:, None] * columns)
    g = jnp.broadcast_to(exact, (4000, *exact.shape))
    found = wide(MOMENTUM.moments(MOMENTUM.step(g, MOMENTUM.init(g), g)[0])["v"])
    spacing = np.ptp(found, axis=0)
    assert (abs(found.mean(0) - exact) <= 0.035 * spacing + 1e-6 * abs(exact)).all()
    for smallest, share in [(1e-3, 1 / 8), (2e-9, 1 / 2)]:
        assert (spacing <= share * abs(exact))[:, abs(columns) >= smallest].all()


def test_the_codes_mean_what_the_format_says():
    sizes = [(1 + i / 2) * 2.0**e for e in range(-30, -11) for i in range(2)]
    sizes += [(1 + i / 8) * 2.0**e for e in range(-11, 0) for i in range(8)]
    sizes = np.array([0, *sizes, 1])
    codes = jnp.tile(jnp.arange(256, dtype="uint8"), (16, 1))
    moments = {"v": None, "v_codes": codes, "v_scales": jnp.full(16, 4.0)}
    found = MOMENTUM.moments(MOMENTUM.init(jnp.ones(codes.shape))._replace(moments=moments))
    assert_array_equal(found["v"][0], 4 * np.append(sizes, -sizes))


def test_it_neither_sticks_at_0_99_nor_after_a_spike():
    opt, w = sgdx.momentum(1.0, 0.99, **EIGHT), jnp.zeros((64, 64))
    grads = jnp.ones((3000, 1, 64)).at[0, :, 0].set(1e8)
    state, _ = run(opt, w, grads, step=lambda g, *rest: opt.step(g + w, *rest))
    assert_allclose(opt.moments(state)["v"].mean(), 100, rtol=0.01)


def test_a_bad_gradient_spoils_its_own_row_alone():
    w = jnp.ones((64, 64))
    g = w.at[:4, 0].set(jnp.array([np.nan, np.inf, -np.inf, 1e38]))
    found = repeat(MOMENTUM, w, g, 2)[1]
    assert_array_equal(np.isnan(found).mean(1), np.arange(64) < 3)
    assert np.isfinite(found[3]).all()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "own" else pytest.mark.slow) for x in OPTIMIZERS]
)
def test_steps_follow_those_in_32_bits_and_states_convert_both_ways(name):
    opt, exact = (OPTIMIZERS[name](state_precision=x) for x in ("8bit", "32bit"))
    w = optax.tree.cast(WEIGHTS, jnp.float32)
    grads = {k: normal((6, *x.shape)) + 1 for k, x in w.items()}
    (state, found), (exact_state, wanted) = (
        run(opt, w, grads, step=via_update(opt)),
        run(exact, w, grads),
    )
    assert [x.size for x in jax.tree.leaves(state) if x.dtype == "uint8"] == [4096]
    assert distance(found["kernel"] - 1, wanted["kernel"] - 1) < 0.15
    widened = sgdx.convert_state(state, exact, w)
    assert distance(momentum_in(widened), momentum_in(exact_state)) < 0.1
    again = sgdx.convert_state(widened, opt, w)
    chex.assert_trees_all_equal_shapes_and_dtypes(again, state)
    chex.assert_trees_all_equal(sgdx.convert_state(again, exact, w), widened)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_orbax_restores_it_and_optax_takes_it_over(tmp_path):
    state, _ = MOMENTUM.step(GRADS, MOMENTUM.init(WEIGHTS), WEIGHTS)
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored, bare = (checkpointer.restore(tmp_path / "state", x) for x in (state, None))
    chex.assert_trees_all_equal(restored, state)
    theirs = sgdx.convert_state(bare, optax.sgd(1.0, 0.9), WEIGHTS)
    assert_array_equal(wide(theirs[0].trace["kernel"]), MOMENTUM.moments(state)["v"]["kernel"])
    cast = optax.tree.cast(state, jnp.float32)
    with pytest.raises(ValueError, match=r"8-bit codes .*cast"):
        MOMENTUM.step(GRADS, cast, WEIGHTS)
    with pytest.raises(ValueError, match=r"8-bit codes .*cast"):
        sgdx.convert_state(cast, MOMENTUM, WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "port"])
def test_a_state_that_0_2_held_in_16_bits_carries_on(name):
    """Release 0.2.0 wrote the file, after three steps with `GRADS` under "8bit"."""
    path = Path(__file__).parent / "saved_states" / "format_2_8bit_momentum.pickle"
    saved, opt = pickle.loads(path.read_bytes())[name], OPTIMIZERS[name](**EIGHT)
    chex.assert_trees_all_equal_shapes_and_dtypes(format_2.template(opt, WEIGHTS), saved)
    state = sgdx.convert_state(saved, opt, WEIGHTS)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, opt.init(WEIGHTS))
    exact = OPTIMIZERS[name](state_precision="32bit")
    found, before = (momentum_in(sgdx.convert_state(x, exact, WEIGHTS)) for x in (state, saved))
    assert distance(found, before) < 0.05
    if name == "muon":
        # As it is, it goes on in 16 bits.
        assert momentum_in(opt.step(GRADS, saved, WEIGHTS)[0]).dtype == jnp.bfloat16


def test_a_rule_that_8_bits_would_bias_keeps_16_or_is_refused():
    assert momentum_in(jax.eval_shape(sgdx.lion(**EIGHT).init, WEIGHTS)).dtype == jnp.bfloat16
    opt, w = sgdx.adamax(**EIGHT), jnp.ones((3, 2))
    with pytest.raises(ValueError, match="8-bit moments cannot work on some rows"):
        opt.step(w[:1], opt.init(w), w, rows=np.array([0]))


@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.parametrize(
    "shape", [(128, 43), pytest.param((128, 2, 32), marks=pytest.mark.slow)], ids=str
)
def test_rows_get_the_dense_result_and_the_native_loop_that_of_xla(shape):
    w, ids = normal(shape, 0, "bfloat16"), jnp.array([100, 3, -1])
    g = jnp.zeros(shape).at[ids[:2]].set(normal((2, *shape[1:]), 1))
    # The products are exact at this momentum, so fused multiply-adds change nothing.
    opt = sgdx.momentum(1.0, 0.5, **EIGHT)
    step = jax.jit(opt.step).lower(g, opt.init(w), w)
    assert "custom_call @sgdx_" in step.as_text()
    start = step.compile()(normal(shape, 2), opt.init(w), w)
    dense = step.compile()(g, *start)
    with through_xla():
        chex.assert_trees_all_equal(jax.jit(lambda: opt.step(g, *start))(), dense)
    found = opt.step(g[ids], *start, rows=ids)
    is_touched = np.isin(np.arange(128), ids)
    trees = (jax.tree.leaves((state.moments, w)) for state, w in (found, dense, start))
    for new, wanted, old in zip(*trees, strict=True):
        assert_array_equal(new[is_touched], wanted[is_touched])
        assert_array_equal(new[~is_touched], old[~is_touched])


@pytest.mark.slow
def test_each_run_under_vmap_is_as_if_alone():
    w, grads = jnp.zeros((16, 300)), normal((2, 16, 300)) * jnp.array([1e-9, 1.0])[:, None, None]
    found = jax.vmap(lambda g: repeat(MOMENTUM, w, g, 1))(grads)
    chex.assert_trees_all_equal(
        jax.tree.map(lambda x: x[1], found), repeat(MOMENTUM, w, grads[1], 1)
    )


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("over", [None, "x"])
def test_on_a_mesh_the_scales_lie_with_their_rows(kind, over):
    sharding = jax.NamedSharding(
        cpu_mesh((2, 2), ("x", "y"), kind), jax.P(None if over else "x", "y")
    )
    opt, alone = make("nesterov", **EIGHT), normal((64, 64))
    w = jax.device_put(alone, sharding)
    placed = sgdx.state_shardings(opt, w, over=over)
    assert placed.moments["v_scales"].shard_shape((64,)) == (32,)
    outputs = {"out_shardings": (placed, sharding)} if over else {}
    first = jax.device_put(opt.init(w), placed) if over else opt.init(w)
    found = jax.jit(opt.step, **outputs)(w, first, w)
    for x, y, wanted in zip(*map(jax.tree.leaves, (first, found[0], placed)), strict=True):
        assert all(z.sharding.is_equivalent_to(wanted, z.ndim) for z in (x, y))
    chex.assert_trees_all_close(
        *jax.device_get((found, opt.step(alone, opt.init(alone), alone))), atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_cpu")
def test_shard_map_may_divide_the_rows_but_not_split_one():
    mesh, rows = cpu_mesh((4,), ("x",)), jax.P("x")
    w = jax.device_put(normal((64, 64)), jax.NamedSharding(mesh, rows))
    specs = jax.tree.map(lambda x: x.spec, sgdx.state_shardings(MOMENTUM, w))
    step = jax.shard_map(
        MOMENTUM.step, mesh=mesh, in_specs=(rows, specs, rows), out_specs=(specs, rows)
    )
    state, _ = jax.jit(step)(w, MOMENTUM.init(w), w)
    assert distance(MOMENTUM.moments(state)["v"], w) < 0.05
    columns = jax.P(None, "x")
    w = jax.device_put(w, jax.NamedSharding(mesh, columns))
    specs = jax.tree.map(lambda x: x.spec, sgdx.state_shardings(MOMENTUM, w))
    step = jax.shard_map(
        MOMENTUM.step, mesh=mesh, in_specs=(columns, specs, columns), out_specs=(specs, columns)
    )
    with pytest.raises(ValueError, match="split the last axis"):
        jax.eval_shape(step, w, MOMENTUM.init(w), w)


@pytest.mark.slow
def test_fit_resumes_a_run_whose_momentum_0_2_held_in_16_bits():
    def run(start, precision, steps):
        opt = sgdx.momentum(0.1, state_precision=precision)
        return sgdx.fit(lambda w, x: (w * x).sum(), start, jnp.ones((1, 64)), opt, steps=steps)

    resumed = run(run(jnp.zeros((64, 64)), "16bit", 1), "8bit", 2)
    assert distance(resumed.state.moments["v"], jnp.full((64, 64), 0.1 + 0.09 + 0.081)) < 0.01
