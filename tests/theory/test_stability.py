"""`estimate` with an optimizer, against closed forms and against runs on both sides of the edge."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx import theory
from sgdx.ports import keras, torch

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(2048, 12)) / np.sqrt(np.arange(1, 13))).astype(np.float32)
DATA = X, np.zeros(len(X), np.float32)
HESSIAN = X.T.astype(float) @ X / len(X)
SHARPNESS = np.linalg.eigvalsh(HESSIAN)[-1]
START = {"a": np.ones((2, 2), np.float32), "b": np.ones(8, np.float32)}


def flat(tree):
    return jnp.concatenate([tree["a"].ravel(), tree["b"]])


def loss(w, batch):
    return jnp.mean((batch[0] @ flat(w).astype(jnp.float32) - batch[1]) ** 2) / 2


def measure(optimizer, state=None, params=START, **options):
    return theory.estimate(loss, params, DATA, optimizer, state, key=0, **options)


def quick_first(cases):
    """The cases, with all but the first marked slow."""
    first, *others = cases
    rows = (case if isinstance(case, tuple) else (case,) for case in others)
    return [first, *(pytest.param(*row, marks=pytest.mark.slow) for row in rows)]


def two_groups(rate):
    groups = {"a": optax.sgd(rate), "b": optax.sgd(4 * rate, momentum=0.8)}
    return optax.partition(groups, {"a": "a", "b": "b"})


LINEAR = {
    "nesterov": sgdx.nesterov,
    "torch's damped momentum": lambda rate: torch.SGD(rate, momentum=0.9, dampening=0.5),
    "optimistic": optax.optimistic_gradient_descent,
    "two groups": two_groups,
}


@pytest.mark.parametrize("name", quick_first(LINEAR))
def test_runs_converge_just_inside_the_edge_and_grow_just_outside(name):
    make = LINEAR[name]
    state = make(0.1).update(START, make(0.1).init(START), START)[1]  # some skip a first step

    def final_loss(rate):
        def step(_, carry):
            updates, state = make(rate).update(jax.grad(loss)(carry[0], DATA), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return loss(jax.lax.fori_loop(0, 400, step, (START, state))[0], DATA)

    limit = 0.1 / measure(make(0.1), state).edge
    inside, outside = jax.jit(jax.vmap(final_loss))(limit * jnp.array([0.98, 1.02]))
    assert inside < 1e-3 and not outside < 1e3


def after_steps(optimizer, params=START):
    """The state after 300 gradients whose magnitudes are those at `START`, with random signs."""
    grads = jax.tree.map(lambda g, w: g.astype(w.dtype), jax.grad(loss)(START, DATA), params)

    def step(state, flip):
        signed = jax.tree.map(lambda g: jnp.where(flip, -g, g), grads)
        return optimizer.update(signed, state, params)[1], None

    flips = np.random.default_rng(1).random(300) < 0.5
    with jax.numpy_dtype_promotion("standard"):  # which optax needs
        return jax.lax.scan(step, optimizer.init(params), flips)[0]


def adams_sharpness(rate):
    root = np.abs(HESSIAN.sum(1)) ** -0.5
    return rate * np.linalg.eigvalsh(root[:, None] * HESSIAN * root)[-1]


ADAMS = {
    "sgdx": lambda: sgdx.adamw(0.01, weight_decay=0.1),
    "keras": lambda: keras.Adam(0.01),
    "optax, clipped": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01, b2=0.9)),
    "scheduled": lambda: optax.adam(optax.linear_schedule(0, 0.02, 600)),
}


@pytest.mark.parametrize("name", quick_first(ADAMS))
def test_adams_edge_is_at_a_preconditioned_sharpness_of_38(name):
    optimizer = ADAMS[name]()
    found = measure(optimizer, after_steps(optimizer))
    sharpness = adams_sharpness(0.01)
    expected = [sharpness / 38, sharpness, 38]
    assert_allclose([found.edge, found.L, found.threshold], expected, rtol=0.01)
    assert f"The rate is {found.edge:.3g} times the edge" in str(found)


def test_16_bit_weights_and_moments():
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), START)
    optimizer = sgdx.adam(1e-4)
    found = measure(optimizer, after_steps(optimizer, params), params)
    assert_allclose(found.edge, adams_sharpness(1e-4) / 38, rtol=0.05)


def test_8_bit_moments_in_large_and_small_leaves():
    def bowl(w, batch):
        return jnp.mean(batch) * (w["large"] @ w["large"] + w["small"] @ w["small"]) / 2

    w = {"large": np.linspace(1, 2, 4000, dtype=np.float32), "small": np.float32([3, 4, 5, 6] * 8)}
    optimizer = sgdx.adam(0.01, state_precision="8bit")
    found = theory.estimate(bowl, w, np.ones(2, np.float32), optimizer, key=0)
    # A fresh Adam's first step is 0.01/|g|, and the least gradient is 1.
    # The edge is the greatest of many rates, each blurred by rounding.
    assert_allclose(found.edge, 0.01 / 1.9 / 2, rtol=0.25)
    assert_allclose(found.threshold, 38, rtol=0.05)


def test_frozen_weights_do_not_count():
    groups = {"a": optax.set_to_zero(), "b": optax.sgd(0.5)}
    found = measure(optax.partition(groups, {"a": "a", "b": "b"}))
    assert_allclose(found.edge, 0.5 * np.linalg.eigvalsh(HESSIAN[4:, 4:])[-1] / 2, rtol=0.01)


def growth_of_variance(rate, beta, nesterov, batch_size):
    """The exact factor per step of the second moments of (weights, velocity)."""
    x, eye = X.astype(float), np.eye(12)
    by_gradient = np.vstack([-rate * (1 + beta * nesterov) * eye, eye])
    coast = np.block([[eye, -rate * beta ** (1 + nesterov) * eye], [0 * eye, beta * eye]])
    mean = coast + by_gradient @ np.hstack([HESSIAN, 0 * eye])
    outers = (x[:, :, None] * x[:, None] - HESSIAN).reshape(len(x), -1)
    fourth = (outers.T @ outers / len(x)).reshape(12, 12, 12, 12)
    share = (len(x) - batch_size) / (batch_size * (len(x) - 1))
    moments = np.eye(24)
    for _ in range(500):
        noise = share * np.einsum("ijkl,jl->ik", fourth, moments[:12, :12])
        moments = mean @ moments @ mean.T + by_gradient @ noise @ by_gradient.T
        moments /= (factor := np.trace(moments))
        yield np.log(factor)


@pytest.mark.parametrize(("beta", "nesterov"), quick_first([(0.9, True), (0, False), (0.9, False)]))
def test_the_edge_under_noise_matches_the_exact_second_moments(beta, nesterov):
    optimizer = optax.sgd(0.1, beta, nesterov)
    for batch_size in (1, 8, 128):
        limit = 0.1 / measure(optimizer, batch_size=batch_size).edge
        inside, outside = (
            np.mean(list(growth_of_variance(limit * x, beta, nesterov, batch_size))[250:])
            for x in (0.85, 1.25)
        )
        assert inside < 0 < outside, batch_size


def test_momentum_raises_the_critical_batch_size_of_an_exact_fit():
    at_minimum = jax.tree.map(np.zeros_like, START)
    plain = np.trace(HESSIAN) / SHARPNESS + 1  # for Gaussian features
    for optimizer, factor in [(None, 1), (optax.sgd(0.1, 0.9), 19)]:
        found = measure(optimizer, params=at_minimum)
        assert_allclose(found.critical_batch_size, factor * plain, rtol=0.15)


def test_the_critical_batch_size_of_a_round_bowl_is_its_noise_scale():
    def bowl(w, points):
        return jnp.mean(jnp.sum((w[None] - points) ** 2, 1))

    points, w = X - X.mean(0), np.full(12, 0.1, np.float32)
    found = theory.estimate(bowl, w, points, key=0)
    assert_allclose(found.critical_batch_size, points.var(0).sum() / (w @ w), rtol=0.01)
    # At the minimum, a run at a tenth of the greatest rate could use ten times its batch.
    found = theory.estimate(bowl, 0 * w, points, optax.sgd(0.1), batch_size=8, key=0)
    assert_allclose(found.critical_batch_size, 80, rtol=0.01)


REFUSED = {
    "lion": (lambda: sgdx.lion(0.1), "take a sign"),
    "muon": (lambda: optax.contrib.muon(0.1), r"params\['a'\] is not each weight's own"),
    "accumulating": (lambda: optax.MultiSteps(optax.sgd(0.1), 2), "pass the inner optimizer"),
    "ended": (lambda: optax.sgd(lambda count: 0.0), "schedule is at zero"),
    "direction": (optax.identity, "uphill"),
    "two momenta": (lambda: optax.chain(optax.trace(0.9), optax.sgd(0.1, 0.9)), "geometrically"),
    "schedule-free": (lambda: optax.contrib.schedule_free_sgd(0.1), "geometrically"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_kinds_of_optimizer_are_refused_with_the_reason(name):
    make, message = REFUSED[name]
    state = after_steps(make())
    with pytest.raises(ValueError, match=message):
        measure(make(), state)


def test_a_state_needs_its_own_optimizer():
    state = optax.adam(0.1).init(START)
    with pytest.raises(TypeError, match="without its optimizer"):
        measure(None, state)
    with pytest.raises(ValueError, match="does not fit"):
        measure(optax.sgd(0.1), state)


def test_a_saddle_in_one_example_is_refused():
    def rare_product(w, is_rare):
        return jnp.mean(is_rare) * w[0] * w[1] + (w[2] - 1) ** 2

    is_rare, w = np.float32(np.arange(200) == 0), np.float32([1e-4, 1e-4, 0])
    with pytest.raises(ValueError, match="has seen few gradients"):
        theory.estimate(rare_product, w, is_rare, sgdx.adam(0.01), batch_size=8, key=0)
