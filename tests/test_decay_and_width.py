"""Cautious weight decay, and the multipliers that carry a rate to a wider model."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgdx
from tests.common import RULES, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

FACTORIES = [
    name
    for name in sgdx.__all__
    if inspect.isfunction(x := getattr(sgdx, name))
    and "weight_decay" in inspect.signature(x).parameters
    and name != "from_rule"
]


def first_step(opt, grads, params):
    return jax.jit(lambda g, w: opt.step(g, opt.init(w), w)[1])(grads, params)


def test_every_optimizer_passes_cautious_decay_on():
    def rules(link):
        return [link] if isinstance(link, sgdx.Direction) else link.children

    assert {*RULES, "muon", "lamb"} <= {*FACTORIES}
    variants = [("sgd", {"momentum": 0.9}), ("rmsprop", {"centered": True})]
    variants += [(name, {"eps_root": 1e-3}) for name in ("adam", "amsgrad", "radam")]
    for name, settings in [*((name, {}) for name in FACTORIES), *variants]:
        opt = getattr(sgdx, name)(0.1, weight_decay=0.1, cautious_decay=True, **settings)
        assert all(rule.cautious_decay for rule in rules(opt)), name


@pytest.mark.parametrize("name", ["adamw", "muon", "adafactor", "schedule_free_adamw"])
def test_only_what_the_step_shrinks_decays(name):
    w, g = ({"kernel": normal((4, 4), seed)} for seed in (0, 1))
    make = getattr(sgdx, name)
    none, full, cautious = (
        first_step(make(0.1, weight_decay=decay, cautious_decay=careful), g, w)["kernel"]
        for decay, careful in [(None, False), (0.5, False), (0.5, True)]
    )
    shrinks = (none - w["kernel"]) * w["kernel"] <= 0
    assert 0 < shrinks.sum() < 16
    np.testing.assert_allclose(cautious, np.where(shrinks, full, none), atol=1e-6)


def test_cautious_decay_on_tiny_and_complex_numbers():
    opt = sgdx.sgd(1.0, weight_decay=0.5, cautious_decay=True)
    w = [jnp.array([1e-30, -1e-30]), jnp.array([2j, 2j])]
    tiny, turned = first_step(opt, [jnp.full(2, -1e-30), jnp.array([1j, -1j])], w)
    np.testing.assert_allclose(tiny, [2e-30, 0.5e-30], rtol=1e-6)
    np.testing.assert_allclose(turned, [0, 3j])


def test_cautious_decay_needs_a_decay_that_it_can_change():
    with pytest.raises(ValueError, match="there is none"):
        sgdx.adam(cautious_decay=True)
    own = sgdx.Rule(lambda g, s, lr, w, weight_decay: -lr * (g + weight_decay * w))
    with pytest.raises(ValueError, match="applies its weight decay itself"):
        sgdx.from_rule(own, 0.1, 0.1, cautious_decay=True)


def model(width):
    shapes = {"embedding": (9, width), "scale": (width,), "lm_head": (width, 9)}
    shapes |= {"first": {"kernel": (3, width)}, "down": {"kernel": (2 * width, width)}}
    return jax.tree.map(normal, shapes, is_leaf=lambda x: isinstance(x, tuple))


@pytest.mark.parametrize(("name", "hidden"), [("adam", 1 / 4), ("muon", 1 / 2)])
def test_each_rule_takes_its_own_power_of_the_width(name, hidden):
    w, make = model(8), getattr(sgdx, name)
    plain, carried = (
        jax.tree.map(jnp.subtract, first_step(make(0.1, multipliers=x), w, w), w)
        for x in (None, sgdx.width_multipliers(w, jax.eval_shape(lambda: model(2))))
    )
    found = jax.tree.map(lambda x, y: round(float(abs(x).sum() / abs(y).sum()), 3), carried, plain)
    wanted = {"embedding": 1, "scale": 1, "lm_head": 1 / 4}
    assert found == wanted | {"first": {"kernel": 1}, "down": {"kernel": hidden}}


def test_the_width_of_an_equinox_model():
    wide, narrow = (
        eqx.filter_eval_shape(eqx.nn.MLP, 3, 2, n, 2, key=jax.random.key(0)) for n in (32, 4)
    )
    found = sgdx.width_multipliers(wide, narrow).elementwise
    assert [(x.weight, x.bias) for x in found.layers] == [(1, 1), (1 / 8, 1), (1 / 8, 1)]


def test_widths_that_cannot_be_compared_are_refused():
    with pytest.raises(ValueError, match="same weights"):
        sgdx.width_multipliers(model(8), {"embedding": normal((9, 2))})
    with pytest.raises(ValueError, match="a head or a table"):
        sgdx.width_multipliers(model(8), model(2), plan={"lm_head": "adamw"})
    with pytest.raises(ValueError, match="does not suit lamb"):
        sgdx.lamb(0.1, multipliers=sgdx.width_multipliers(model(8), model(2)))
