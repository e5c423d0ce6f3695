"""Every rule under seeded gradients that are far from white noise, or near float32's limits."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from sgdx import ports

pytestmark = pytest.mark.usefixtures("quick_compilation")

STEPS, ROWS, COLUMNS = 300, 12, 16


def streams(seed):
    """Gradients of a matrix for each kind of trouble, stacked: (kind, step, row, column)."""
    rng = np.random.default_rng(seed)

    def noise(*shape):
        return rng.standard_normal((STEPS, *shape))

    def every(period):
        return (np.arange(STEPS) % period == rng.integers(period))[:, None, None]

    low_rank = noise(ROWS, 1) @ noise(1, COLUMNS)
    spiky = noise(ROWS, COLUMNS) * np.where(every(140), 1e4, 1)
    rare = every(50) * low_rank
    # Steady for 37 steps at a time, in a new subspace of rank 2 each time.
    left, right = (noise(*x).repeat(37, 0)[:STEPS] for x in ((ROWS, 2), (2, COLUMNS)))
    moving = left @ (1 + noise(2, 2) / 3) @ right
    return np.array([low_rank, spiky, rare, every(50) * noise(ROWS, COLUMNS), moving])


@functools.cache
def compiled(make):
    """From stacked streams to each one's last state and all its updates, at weights of 1."""
    opt, w = make(), jnp.ones((ROWS, COLUMNS))

    def one(grads):
        return jax.lax.scan(lambda state, g: opt.update(g, state, w)[::-1], opt.init(w), grads)

    return jax.jit(functools.partial(jax.lax.map, one))


def at_rate_one(factory, **settings):
    return functools.partial(factory, 1.0, **settings)


# The most that a step's root mean square may be, in rates. With the default βs, Adam's bound is
# (1 − β₁) / √((1 − β₂)(1 − β₁² / β₂)), and RMSprop's 1 / √(1 − ρ).
BOUNDS = {
    "adagrad": (at_rate_one(sgdx.adagrad), 1),
    "rmsprop": (at_rate_one(sgdx.rmsprop), 3.17),
    "adam": (at_rate_one(sgdx.adam), 7.3),
    "8-bit adam": (at_rate_one(sgdx.adam, state_precision="8bit"), 7.3),
    "adamax": (at_rate_one(sgdx.adamax), 1.01),
    "nadam": (at_rate_one(sgdx.nadam), 26),
    "amsgrad": (at_rate_one(sgdx.amsgrad), 7.3),
    "lion": (at_rate_one(sgdx.lion, weight_decay=None), 1),
    "lamb": (at_rate_one(sgdx.lamb), 1),
    "lars": (at_rate_one(sgdx.lars, trust_coefficient=0.1), 1),
    "adafactor": (at_rate_one(sgdx.adafactor), 1),
    "schedule-free": (at_rate_one(sgdx.schedule_free_adamw), 31.7),
    "muon": (at_rate_one(sgdx.muon, weight_decay=None), 0.23),
    "normuon": (at_rate_one(sgdx.normuon, weight_decay=None), 0.23),
    "mousse": (at_rate_one(sgdx.mousse, weight_decay=None), 0.23),
    "soap": (at_rate_one(sgdx.soap, weight_decay=None), 1.4),
    "16-bit soap": (at_rate_one(sgdx.soap, weight_decay=None, state_precision="16bit"), 1.4),
    "one-sided soap": (at_rate_one(sgdx.soap, weight_decay=None, longest_side=ROWS), 1.4),
}
OTHERS = {
    # Their steps are not in units of the rate: RAdam's first few are plain momentum.
    "adadelta": at_rate_one(sgdx.adadelta),
    "radam": at_rate_one(sgdx.radam),
    "centred rmsprop": at_rate_one(sgdx.rmsprop, centered=True, momentum=0.9),
    "clipping": functools.partial(sgdx.clip_by_global_norm, 1.0),
    "torch's adafactor": at_rate_one(ports.torch.Adafactor),
    "torch's muon": at_rate_one(ports.torch.Muon, weight_decay=0),
    "optax's muon": at_rate_one(ports.optax.contrib.muon),
    "keras's adafactor": at_rate_one(ports.keras.Adafactor),
    "keras's clipnorm": at_rate_one(ports.keras.SGD, clipnorm=1e-20),
}
ALL = {name: make for name, (make, _) in BOUNDS.items()} | OTHERS


def rms(updates):
    return np.sqrt(np.mean(np.float64(updates) ** 2, axis=(-2, -1)))


@pytest.mark.parametrize("name", ALL)
def test_steps_are_bounded_and_finite_gradients_leave_a_finite_state(name):
    run = compiled(ALL[name])
    for seed, largest in enumerate([1.0, 1e4, 1e8, 1e-38, 1e-20, 1e19, 1e25, 3e38]):
        grads = streams(seed)
        grads *= largest / abs(grads).max((1, 2, 3), keepdims=True)
        state, updates = run(jnp.float32(grads))
        chex.assert_tree_all_finite((state, updates))
        if name in BOUNDS:
            least = 0.01 if 1 <= largest <= 1e25 else 0
            assert least <= rms(updates).max() <= 1.0001 * BOUNDS[name][1]


def clipped_to(limit):
    return sgdx.chain(sgdx.clip_by_global_norm(limit), optax.scale(1 / limit))


# Each with the least and the greatest scale at which it takes the same steps. A rule that stores
# squares counts a gradient as at most 2⁶².
SCALE_FREE = {
    "lion": (ALL["lion"], 1e-15, 1e25),
    "lars": (ALL["lars"], 1e-15, 1e25),
    **{name: (ALL[name], 1e-20, 1e25) for name in ("muon", "normuon", "mousse")},
    "torch's muon": (ALL["torch's muon"], 1e-5, 1e25),
    "optax's muon": (ALL["optax's muon"], 1e-3, 1e25),
    "adamax": (at_rate_one(sgdx.adamax, eps=0.0), 1e-15, 1e25),
    "clipping": (functools.partial(clipped_to, 1e-9), 1e-9, 1e25),
    **{
        name: (at_rate_one(getattr(sgdx, name), eps=0.0), 1e-15, 1e17)
        for name in ("adagrad", "rmsprop", "adam", "nadam", "amsgrad", "lamb", "adafactor")
    },
    "soap": (at_rate_one(sgdx.soap, eps=0.0, weight_decay=None), 1e-15, 1e16),
}


@pytest.mark.parametrize("name", SCALE_FREE)
def test_the_scale_of_the_gradients_changes_nothing(name):
    make, least, greatest = SCALE_FREE[name]
    g = np.random.default_rng(0).standard_normal((STEPS, ROWS, COLUMNS))
    # Powers of two, which change no rounding.
    scales = 2 ** np.log2([1, least, greatest**0.5, greatest, 1e25]).round()
    expected, *same, huge = compiled(make)(jnp.float32(np.multiply.outer(scales, g)))[1]
    for updates in same:
        # Rounding decides the part of SOAP's first bases that no gradient has reached yet.
        if name == "soap":
            np.testing.assert_allclose(rms(updates)[20:], rms(expected)[20:], rtol=0.3)
        else:
            assert rms(updates - expected).max() < 2e-3 * rms(expected).max()
    assert rms(huge).mean() > rms(expected).mean() / 2


@pytest.mark.parametrize("shape", [(), (4,), (100,), (5000,)])
def test_a_gradient_too_large_to_square_is_clipped_and_not_skipped(shape):
    opt = sgdx.apply_if_finite(sgdx.chain(sgdx.clip_by_global_norm(1.0), sgdx.sgd(1.0)), 1)
    w = jnp.zeros(shape)
    state, w = opt.step(jnp.full(shape, 1e30), opt.init(w), w)
    assert np.linalg.norm(w) == pytest.approx(1, rel=1e-5)
    assert optax.tree.get(state, "grad_norm") == pytest.approx(1e30 * w.size**0.5, rel=1e-5)


def test_a_later_clip_cannot_hide_an_infinite_velocity():
    opt = sgdx.chain(sgdx.momentum(0.1), optax.clip(1.0))
    assert jnp.isnan(opt.step(jnp.inf, opt.init(0.0), 0.0)[1])
