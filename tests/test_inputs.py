"""Unusual leaves, and mistakes, which must be named."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import sgdx
from tests.common import RULES, make
from tests.reference import DEFAULTS

pytestmark = pytest.mark.usefixtures("quick_compilation")

W = {"layer": {"w": jnp.ones(3)}}
NARROW = {"layer": {"w": jnp.ones(3, jnp.bfloat16)}}


@pytest.mark.parametrize("rule", RULES)
def test_leaves_without_a_gradient_stay_as_they_are(rule):
    opt = make(rule, weight_decay=0.1)
    w = {"count": jnp.int32(50), "flag": jnp.array(True), "a": jnp.ones(2), "b": [jnp.ones(2)]}
    state, w = opt.step(w | {"count": 1.0}, opt.init(w), w)
    grads = {"count": np.zeros((), jax.dtypes.float0), "flag": None, "a": jnp.ones(2), "b": None}
    updates, after = opt.update(grads, state, w)
    found = optax.apply_updates(w, updates)
    assert found["count"] == 50 and (found["a"] < w["a"]).all()
    chex.assert_trees_all_equal(found["b"], w["b"])
    for old, new in zip(opt.moments(state).values(), opt.moments(after).values(), strict=True):
        chex.assert_trees_all_equal(old["b"], new["b"])


def test_leaves_that_are_not_arrays_pass_through():
    opt, w = sgdx.adam(), {"w": np.ones(2), "act": jax.nn.relu, "key": jax.random.key(0), "p": 0.5}
    _, found = opt.step({"w": np.ones(2), "act": None, "key": None, "p": None}, opt.init(w), w)
    assert all(found[name] is w[name] for name in ("act", "key", "p"))


def test_gaps_without_the_weights():
    opt, w = sgdx.adam(0.5), {"n": jnp.int32(2**24 + 1), "a": jnp.ones(2), "b": jnp.ones(2)}
    for counter in (np.zeros((), jax.dtypes.float0), jnp.ones(())):
        grads = {"n": counter, "a": jnp.ones(2), "b": None}
        found = optax.apply_updates(w, opt.update(grads, opt.init(w))[0])
        chex.assert_trees_all_close(found, w | {"a": jnp.full(2, 0.5)})
        assert found["n"] == w["n"]


@pytest.mark.parametrize("tree", [{}, (), None])
def test_an_empty_tree(tree):
    opt = sgdx.adam()
    updates, state = opt.update(tree, opt.init(tree), tree)
    assert updates == tree and state.count == 1


@pytest.mark.parametrize("rule", RULES)
def test_bad_gradients_are_named(rule):
    opt = make(rule)
    state = opt.init(W)
    with pytest.raises(ValueError, match=r"'layer/w' has shape \(3, 1\).* shape \(3,\)"):
        opt.step({"layer": {"w": jnp.ones((3, 1))}}, state, W)
    with pytest.raises(ValueError, match="only params has 'layer/w'; only grads has 'layer/v'"):
        opt.update({"layer": {"v": jnp.ones(3)}}, state, W)
    with pytest.raises(TypeError, match="is complex"):
        opt.step({"layer": {"w": jnp.ones(3, complex)}}, state, W)
    with pytest.raises(ValueError, match=r"16-bit update needs the weights"):
        opt.update(NARROW, opt.init(NARROW))
    sparse = BCOO((jnp.ones(1), jnp.zeros((1, 1), int)), shape=(3,))
    for params in (W, None):
        with pytest.raises(TypeError, match=r"'layer/w' is a sparse BCOO.*rows="):
            opt.update({"layer": {"w": sparse}}, state, params)


@pytest.mark.parametrize("rule", RULES)
def test_bad_hyperparameters_are_named(rule):
    for name in ["learning_rate", "weight_decay", *DEFAULTS[rule]]:
        is_decay = name in ("momentum", "rho", "decay", "b1", "b2")
        for value in [-0.1, np.nan, np.inf, np.float32(-1), np.ones(2)] + [1] * is_decay:
            with pytest.raises(ValueError, match=f"^{name} must be"):
                make(rule, **{name: value})
        with pytest.raises(TypeError, match=f"^{name} must be a real number"):
            make(rule, **{name: "0.1"})


@pytest.mark.parametrize("rule", RULES)
def test_a_state_with_other_moments_is_refused(rule):
    kin = next(
        (x for x in ({"momentum", "nesterov"}, {"adam", "nadam", "radam"}) if rule in x), {rule}
    )
    for other in set(RULES) - kin:
        with pytest.raises(ValueError, match=f"holds the moments.*the optimizer is {rule}"):
            make(rule).update(W, make(other).init(W), W)


def step_with(opt, state=None, params=W):
    return opt.step(params, opt.init(params) if state is None else state, params)


def undeclared(g, s, lr):
    s.q = g


ADAM = sgdx.adam()
MISTAKES = {
    r"arguments are \(grads, state, params\)": lambda: ADAM.step(W, W, ADAM.init(W)),
    "convert_state takes over": lambda: step_with(ADAM, optax.adam(1e-3).init(W)),
    "unexpected keyword argument 'lr'": lambda: sgdx.adam(lr=0.1),
    "the weights go to opt.init": lambda: sgdx.adam(W),
    "learning_rate must be a real number": lambda: sgdx.sgd(None),
    "state_precision must be one of": lambda: sgdx.adam(state_precision="4bit"),
    "not state_precision='8bit'": lambda: step_with(
        sgdx.adam(state_precision="8bit"), ADAM.init(W)
    ),
    "only state has 'x'": lambda: step_with(ADAM, ADAM.init(W | {"x": 1.0})),
    r"its state has shape \(2,\)": lambda: step_with(ADAM, ADAM.init(jnp.ones(2)), jnp.ones(3)),
    "weight_decay needs the weights": lambda: sgdx.adamw().update(W, ADAM.init(W)),
    "16-bit update": lambda: ADAM.update(W, ADAM.init(NARROW)),
    "step needs the weights": lambda: ADAM.step(W, ADAM.init(W), None),
    "there is no weight_decay": lambda: sgdx.adam(mask={"layer": True}),
    "learning_rate must be finite": lambda: sgdx.adam(optax.constant_schedule(-1.0)).init(W),
    "an optimizer without a learning rate": lambda: step_with(ADAM, sgdx.scale_by_adam().init(W)),
    "mask must have one scalar": lambda: step_with(sgdx.adamw(mask={"layr": True})),
    "the rate at 'layer/w' must be": lambda: step_with(sgdx.adam(multipliers=lambda _: -1.0)),
    "the rate at 'layer' must be": lambda: sgdx.adam({"layer": -1.0}),
    "mask must be True or False at 'layer/w'": lambda: step_with(sgdx.adamw(mask={"layer": 0.1})),
    "must give a scalar": lambda: step_with(sgdx.adam(b1=lambda n: jnp.ones(2))),
    "is float8_e5m2": lambda: ADAM.init(jnp.ones(2, jnp.float8_e5m2)),
    "only as the learning_rate": lambda: sgdx.adam(b1=sgdx.schedules.on_plateau(0.9)),
    "round_stochastically needs": lambda: sgdx.round_stochastically().update(W, None),
    "has kind 'big'": lambda: sgdx.Rule(undeclared, {"q": "big"}),
    r"assigns s\.q": lambda: step_with(sgdx.from_rule(sgdx.Rule(undeclared), 0.1)),
    r"was given \['b1'\]": lambda: sgdx.from_rule(sgdx.Rule(undeclared), 0.1, b1=0.9),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        MISTAKES[message]()


def test_without_the_weights_the_state_tells_their_type():
    opt, w = sgdx.momentum(1.0, 0.5), jnp.zeros((), complex)
    _, state = opt.update(jnp.complex64(2j), opt.init(w))
    assert opt.update(jnp.int32(1), state)[0] == -1 - 1j
    with pytest.raises(TypeError, match="is complex"):
        opt.update(w, opt.init(0.0))
