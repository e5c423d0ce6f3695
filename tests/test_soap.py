"""SOAP where its covariances have low rank, are stale, or are near the limits of float32."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from tests.common import normal, run, via_update, wide
from tests.matrix_reference import authors_soap

pytestmark = pytest.mark.usefixtures("quick_compilation")


def rank_one(steps, side=16):
    return normal((steps, side, 1)) * normal((steps, 1, side), 1)


def moments(state):
    return state.inner_states["matrices"].inner_state.moments


def test_ten_gradients_of_rank_one_move_a_weight_about_ten_rates():
    w = run(sgdx.soap(1e-3), jnp.zeros((16, 16)), rank_one(10))[1]
    assert 0.003 < abs(w).max() < 0.02


def test_momentum_is_not_carried_to_where_the_second_moment_is_zero():
    """Without a floor on v, a few rotated elements would take up the whole of a step."""
    w, g = jnp.zeros((16, 16)), jnp.concatenate([rank_one(1), jnp.zeros((9, 16, 16))])
    found = moments(run(sgdx.soap(1e-3), w, g)[0])
    assert (found["m"] ** 2 <= 10 * found["v"]).all()


@pytest.mark.parametrize("size", [1e19, 3e38])
def test_one_huge_gradient_leaves_it_finite_and_moving(size):
    g = normal((30, 16, 16)).at[12].set(size * jnp.sign(normal((16, 16), 1)))
    opt = sgdx.soap(1e-3, weight_decay=None)
    state, w = run(opt, jnp.zeros((16, 16)), g)
    chex.assert_tree_all_finite((state, w))
    assert abs(opt.step(g[12], state, w)[1] - w).max() > 1e-4


@pytest.mark.parametrize("size", [1e-6, 1e12])
def test_the_bases_stay_orthonormal_through_the_qr_that_a_tpu_uses(size, on_a_cpu):
    opt, w = sgdx.soap(1e-3), jnp.zeros((16, 16))
    train = jax.jit(lambda g: moments(run(opt, w, g)[0])["A"])
    # Lowered for a TPU, the decomposition is XLA's own, which a CPU can run too.
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    g = size * rank_one(12)
    exported = jax.export.export(train, platforms=["tpu"], disabled_checks=anywhere)(g)
    assert "lapack" not in exported.mlir_module()
    basis = wide(exported.call(g))
    assert abs(basis.T @ basis - np.eye(16)).max() < 1e-5


def _loss(layers, images, labels):
    x = images.reshape(len(images), -1)
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"][None])
    logits = x @ layers[-1]["w"] + layers[-1]["b"][None]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("width", "batch"), [(128, 1), (128, 8), (512, 32), (128, 128)])
def test_it_trains_the_digits_as_well_as_its_authors_algorithm(width, batch):
    from experiments import data, models

    (images, labels), held_out = data.digits()
    first, rate = models.mlp(jax.random.key(0), [64, width, 128, 10]), 3e-3
    picks = np.random.default_rng(0).integers(len(labels), size=(200, batch))
    grad = jax.jit(jax.grad(_loss))

    def train(opt):
        state, w = opt.init(first), first
        for i in picks:
            before, (state, w) = w, opt.step(grad(w, images[i], labels[i]), state, w)
            for k in 0, 1:
                assert np.mean((wide(w[k]["w"]) - wide(before[k]["w"])) ** 2) ** 0.5 < 1.5 * rate
        return w

    adam = optax.adam(rate, 0.95, 0.95)
    state, theirs, matrices = adam.init(first), first, [authors_soap(rate) for _ in range(2)]
    adam_step = jax.jit(via_update(adam))
    for i in picks:
        g = grad(theirs, images[i], labels[i])
        before, (state, theirs) = theirs, adam_step(g, state, theirs)
        for k, step in enumerate(matrices):
            theirs[k]["w"] = jnp.float32(step(wide(before[k]["w"]), wide(g[k]["w"])))
    alike = train(sgdx.soap(rate, 0.95, 0.95, shampoo_beta=0.95, nesterov=False, weight_decay=None))
    target = _loss(theirs, *held_out)
    assert _loss(alike, *held_out) < 1.1 * target
    # The defaults remember longer and decay the weights, which costs a little in so short a run.
    assert _loss(train(sgdx.soap(rate)), *held_out) < target + 0.025
