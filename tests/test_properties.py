"""Seeded random trees, types, shapes, hyperparameters and gradients."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import RULES, make, run, wide
from tests.reference import DEFAULTS

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHAPES = [(), (0,), (1,), (5,), (3, 0), (2, 3), (2, 1, 4)]
DTYPES = ["float32", "bfloat16", "float16", "complex64", "int32"]
PRECISIONS = ["auto", "32bit", "16bit", "8bit"]


def random_tree(rng, depth=2):
    if depth == 0:
        return jnp.ones(SHAPES[rng.integers(len(SHAPES))], rng.choice(DTYPES))
    branches = [random_tree(rng, rng.integers(depth)), random_tree(rng, depth - 1), None]
    return [branches, tuple(branches), dict(zip("abc", branches, strict=True))][rng.integers(3)]


def random_optimizer(rng, rule, precision):
    settings = {name: rng.uniform(0.01, 0.999) for name in DEFAULTS[rule]}
    if "eps" in settings:
        settings["eps"] = 10 ** rng.uniform(-12, -2)
    return make(rule, 10 ** rng.uniform(-4, 0), state_precision=precision, **settings)


@pytest.mark.parametrize("seed", range(2 * len(RULES)))
def test_types_are_stable_and_moments_finite(seed):
    rng = np.random.default_rng(seed)
    opt = random_optimizer(rng, RULES[seed // 2], rng.choice(PRECISIONS))
    w = random_tree(rng)

    def gradients(x):
        shape = (20, *x.shape)
        return jnp.float32(rng.choice([-1, 1], shape) * 10 ** rng.uniform(-30, 30, shape))

    state, found = run(opt, w, jax.tree.map(gradients, w))
    chex.assert_trees_all_equal_shapes_and_dtypes((state, found), (opt.init(w), w))
    chex.assert_tree_all_finite(opt.moments(state))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("precision", ["auto", "8bit"])
def test_no_finite_gradient_freezes_a_weight(rule, precision):
    """Whatever size of gradient came before, one as large still moves a weight at zero."""
    sizes = 10.0 ** np.arange(-30 if precision == "auto" else -15, 31, 5)
    g = jnp.float32(np.tile(sizes, (8, 1)))
    w = [jnp.zeros(g.shape, dtype) for dtype in ("float32", "bfloat16")]
    opt = make(rule, state_precision=precision)
    state, _ = run(opt, w, [jnp.stack([g] * 50)] * 2)
    for leaf in opt.step([g, g], state, w)[1]:
        assert (wide(leaf).mean(0) < 0).all()
        assert np.isfinite(wide(leaf)).all()
