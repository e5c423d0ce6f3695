"""`sgdx.apply_updates`: optax's, but for the rounding of 16-bit sums."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from sgdx.ports import optax as port
from tests.common import cpu_mesh, normal, repeat, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")
NARROW = [jnp.bfloat16, jnp.float16]


def test_all_but_16_bit_weights_are_as_in_optax():
    w = {"a": normal(99), "c": jnp.full(3, 1j), "n": jnp.int32(3), "p": 0.5, "none": None}
    updates = {"a": normal(99, 1), "c": w["c"], "n": jnp.int32(1), "p": 0.25, "none": None}
    for more in ({}, {"narrow": jnp.ones(2, jnp.bfloat16)}):
        found, wanted = (lib.apply_updates(w | more, updates | more) for lib in (sgdx, optax))
        chex.assert_trees_all_equal(found, wanted, strict=True)


@pytest.mark.parametrize("dtype", NARROW)
def test_an_exact_sum_is_unchanged(dtype):
    w = np.arange(2**16, dtype=np.uint16).view(dtype)
    w = jnp.asarray(w[~(abs(w.astype(np.float32)) < 1e-37)])
    assert_array_equal(np.float32(sgdx.apply_updates(w, jnp.zeros_like(w))), np.float32(w))
    opt, w = sgdx.adam(1e-3), 4 + normal(5000, dtype=dtype)
    updates, _ = opt.update(w, opt.init(w), w)
    chex.assert_trees_all_equal(sgdx.apply_updates(w, updates), optax.apply_updates(w, updates))


@pytest.mark.parametrize(("dtype", "factor"), [(jnp.bfloat16, 0.3), (jnp.float16, 0.6)])
def test_updates_scaled_by_hand_move_every_weight_by_that_share(dtype, factor):
    spacing = float(jnp.finfo(dtype).eps)
    opt = port.sgd(spacing / 8)
    w = {"matrix": jnp.full((90, 90), 1.9, dtype), "scalar": jnp.full((), 1.9, dtype)}

    def step(grads, state, w):
        updates, state = opt.update(grads, state, w)
        return state, port.apply_updates(w, jax.tree.map(lambda x: factor * x, updates))

    found = repeat(opt, w, jax.tree.map(jnp.ones_like, w), 2000, step)[1]
    matrix, scalar = ((wide(w[x]) - wide(found[x])) / (250 * spacing) for x in w)
    assert_allclose(matrix.mean(), factor, rtol=0.01)
    assert min(matrix.min(), scalar) > factor / 2


@pytest.mark.parametrize("shape", [(64,), (10_000,), (100, 100)])
def test_an_update_that_repeats_freezes_no_weight(shape):
    w = jnp.full(shape, 1.0, jnp.bfloat16)
    update = jnp.full_like(w, 2.0**-12)
    found = wide(jax.lax.fori_loop(0, 3000, lambda _, w: sgdx.apply_updates(w, update), w)) - 1
    assert_allclose(found.mean(), 3000 * 2.0**-12, rtol=0.02)
    assert found.min() > 0.4


def test_a_lone_weight_under_one_update_moves_at_once_or_never():
    w, update = jnp.ones((), jnp.bfloat16), jnp.float32(1e-5)
    assert jax.lax.fori_loop(0, 10_000, lambda _, w: sgdx.apply_updates(w, update), w) == 1


def test_the_derivative_passes_through_the_rounding():
    w = jnp.ones(3, jnp.bfloat16)
    assert jax.grad(lambda x: sgdx.apply_updates(w, x).astype(float).sum())(1e-4) == 3


@pytest.mark.usefixtures("on_a_cpu")
def test_on_a_mesh_weights_keep_their_sharding_and_replicas_agree():
    mesh = cpu_mesh((2,), ("x",), jax.sharding.AxisType.Explicit)
    specs = [jax.P(None, "x"), jax.P(None, None)]

    def nudged(w):
        return sgdx.apply_updates(w, [jnp.full_like(x, 1e-3) for x in w])

    with jax.set_mesh(mesh):
        w = [jax.device_put(normal((80, 80), dtype=jnp.bfloat16), spec) for spec in specs]
        for apply in (nudged, jax.shard_map(nudged, out_specs=specs)):
            for old, new in zip(w, jax.jit(apply)(w), strict=True):
                assert new.sharding.is_equivalent_to(old.sharding, 2)
                assert_allclose((wide(new) - wide(old)).mean(), 1e-3, rtol=0.1)
