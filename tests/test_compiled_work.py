"""What XLA makes of a step where there is no native loop: its kernels, and the bytes they move.

The tests for H100s are skipped without the h100 extra. With SGDX_REQUIRE_H100=1 they fail instead.
"""

import importlib.util
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from experiments.benchmark import h100, hlo, meshes, releasing
from tests.common import normal, through_xla

pytestmark = pytest.mark.usefixtures("on_a_cpu", "quick_compilation")
needs_h100_extra = pytest.mark.skipif(
    not (os.environ.get("SGDX_REQUIRE_H100") or importlib.util.find_spec("jax_cuda12_plugin")),
    reason="needs the h100 extra",
)


def text_of(function, *arguments, donate=()):
    return jax.jit(function, donate_argnums=donate).lower(*arguments).compile().as_text()


def test_the_count_of_programs_whose_work_is_known():
    x, ids = jax.ShapeDtypeStruct((1000, 8), "float32"), np.arange(4, dtype=np.int32)
    assert hlo.work(text_of(lambda x, y: x * y + x, x, x)) == (3 * 32_000, 1, 0)
    assert hlo.work(text_of(lambda x, i: x[i] * 2, x, ids)).moved < 1000
    growing = text_of(lambda n: jax.lax.while_loop(lambda x: x < 9, jnp.exp, n), 1.0)
    assert hlo.work(growing).loops == 1
    five = text_of(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), x), x, donate=0)
    assert hlo.work(five).moved == pytest.approx(5 * 2 * 32_000, rel=0.01)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_that_only_accumulates_touches_nothing_else(dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA copies two 16-bit moments on a CPU")
    opt, w = h100.RECIPES["accumulating"](sgdx), jax.ShapeDtypeStruct((512, 512), dtype)
    with through_xla():
        text = text_of(opt.step, w, jax.eval_shape(opt.init, w), w, donate=(1, 2))
    passes = [hlo.work(text, side).moved / (w.size * w.dtype.itemsize) for side in (min, max)]
    assert passes[0] == pytest.approx(3, abs=0.01)
    assert passes[1] > 10


def test_the_norm_of_leaves_that_are_summed_in_different_ways():
    shapes = [(), (0, 200), (5,), (9000,), (3, 200), (70, 9, 20), (5000, 2)]
    grads = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    opt = sgdx.clip_by_global_norm(1.0)
    with through_xla():
        state = opt.update(grads, opt.init(grads))[1]
    wanted = np.linalg.norm(np.concatenate([np.ravel(g) for g in grads]).astype(float))
    assert state.grad_norm == pytest.approx(wanted, rel=1e-6)


def on_an_h100(name, library, quick=False):
    with jax.numpy_dtype_promotion("standard"):
        return h100.measure(name, library, h100.weights(name, "bfloat16", quick))[0]


@needs_h100_extra
def test_clipped_adamw_on_an_h100():
    ours, theirs = (on_an_h100("clipped adamw", library) for library in (sgdx, optax))
    assert ours.moved <= 0.54 * theirs.moved
    assert ours.kernels <= theirs.kernels


@needs_h100_extra
def test_accumulating_and_rows_on_an_h100():
    size = sum(w.size for w in jax.tree.leaves(h100.weights("accumulating", "bfloat16", True)))
    assert on_an_h100("accumulating", sgdx, quick=True).moved < 6.1 * size
    rows = on_an_h100("rows", sgdx)
    assert rows.loops == 0 and rows.moved < 2 * 10**7


@needs_h100_extra
def test_init_shards_the_state_on_h100s():
    w = meshes.weights(meshes.LLAMA_3_8B, h100.mesh_of(fsdp=8, tensor=8))
    # On each of 64 devices: AdamW's 4 bytes a weight, and for SOAP 39 GB of bases as well.
    for name, gigabytes in ("adamw", 0.436), ("soap", 0.436 + 0.612):
        opt = meshes.optimizer(name, sgdx)
        found = h100.compile_for_h100(jax.jit(opt.init), w).output_shardings
        trees = jax.eval_shape(opt.init, w), found, sgdx.state_shardings(opt, w)
        held = 0
        for x, own, wanted in zip(*map(jax.tree.leaves, trees), strict=True):
            assert own.is_equivalent_to(wanted, x.ndim)
            held += math.prod(own.shard_shape(x.shape)) * x.dtype.itemsize
        assert held / 1e9 == pytest.approx(gigabytes, abs=0.002)


def step_on_h100s(opt, method="step"):
    """Checks that a step leaves its arrays sharded. Gives its temporaries, in bytes a weight."""
    w = meshes.weights(meshes.Decoder(1, 2048, 2048, 2048), h100.mesh_of(fsdp=8))["q"]
    state = jax.tree.map(
        lambda x, sharding: x.update(sharding=sharding),
        jax.eval_shape(opt.init, w),
        sgdx.state_shardings(opt, w),
    )
    jitted = jax.jit(getattr(opt, method), donate_argnums=(1, 2) if method == "step" else 1)
    step = h100.compile_for_h100(jitted, w if method == "step" else w.update(dtype="f"), state, w)
    like = (state, w) if method == "step" else (w, state)
    for found, x in zip(*map(jax.tree.leaves, (step.output_shardings, like)), strict=True):
        assert found.is_equivalent_to(x.sharding, x.ndim)
    assert hlo.sent(step.as_text(), 8) < 1000
    return step.memory_analysis().temp_size_in_bytes / (w.size / 8)


@needs_h100_extra
@pytest.mark.parametrize(
    ("opt", "method"),
    [
        (sgdx.apply_if_finite(sgdx.adam(1e-3), 3), "step"),
        (sgdx.apply_if_finite(optax.adam(1e-3), 3), "step"),
        (sgdx.ports.optax.MultiSteps(sgdx.ports.optax.sgd(1e-3), 2), "step"),
        (sgdx.MultiSteps(sgdx.clip_by_global_norm(1.0), 2), "update"),
        (sgdx.apply_if_finite(optax.adam(1e-3), 3), "update"),
    ],
)
def test_a_step_that_may_be_skipped_stays_sharded_on_h100s(opt, method):
    # A whole float32 array on each device would make 32.
    assert step_on_h100s(opt, method) < 16


@needs_h100_extra
def test_recording_norms_copies_no_weight_on_h100s():
    assert step_on_h100s(sgdx.chain(sgdx.adamw(1e-3), sgdx.record_norms())) < 0.1


@needs_h100_extra
def test_muon_holds_and_sends_little_on_h100s():
    # Nine layers, which eight devices do not divide.
    w = meshes.weights(meshes.LLAMA_3_8B._replace(layers=9), h100.mesh_of(fsdp=4, tensor=2))
    with jax.default_matmul_precision(None):
        cost = meshes.measure(meshes.optimizer("muon", sgdx), w)
    assert cost.temporaries <= 4.5
    # Two bytes there and back, of which 3/4 and then 1/2 leave the device, and the padding.
    assert 5 <= cost.sent <= 10


@needs_h100_extra
def test_train_step_holds_no_whole_stack_on_an_h100(monkeypatch, standard_promotion):
    monkeypatch.setattr(releasing, "TOKENS", 8)
    opt, model = releasing.RECIPES["8-bit muon"](), releasing.LARGE._replace(words=1000)
    with jax.default_matmul_precision(None):
        assert releasing.peak_on_h100(releasing.released(opt), opt.init, model) < 3.4
