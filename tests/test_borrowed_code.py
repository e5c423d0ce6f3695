"""Code that was written for optax or torch, on the native optimizers and the ports."""

import gc
import inspect
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx import ports
from tests.common import normal, repeat, run

pytestmark = pytest.mark.usefixtures("quick_compilation")

W, GRADS = jnp.ones(4), normal((12, 4)) * jnp.logspace(-3, 0, 4)[None]
PORTED = {*vars(ports.optax.optimizers), *vars(ports.optax.directions)}
SHARED = [name for name in sgdx.__all__ if name.islower() and name in PORTED]


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("sgd", (0.9, True), {}),
        ("adagrad", (0.1, 1e-7), {}),
        ("rmsprop", (0.8, 1e-4, 0.1, False, True, 0.5, True, True), {}),
        ("adamw", (0.8, 0.9, 1e-4, 1e-5, None, 0.1, True), {"nesterov": True}),
        ("amsgrad", (0.8, 0.9, 1e-4, 1e-5, None, False, False), {}),
        ("radam", (0.8, 0.9, 1e-4, 1e-5, 7.0), {"nesterov": True}),
        ("nadamw", (0.8, 0.9, 1e-4, 1e-5, None, 0.1), {"nesterov": False}),
        ("lion", (0.9, 0.0, None, 0.1), {}),
    ],
)
def test_optaxs_arguments_have_optaxs_meaning(name, arguments, keywords):
    rate = sgdx.schedules.step_decay(0.1, 0.5, 5)
    ours, theirs = (getattr(o, name)(rate, *arguments, **keywords) for o in (sgdx, optax))
    assert_allclose(run(ours, W, GRADS)[1], run(theirs, W, GRADS)[1], atol=2e-5)


def test_nadams_fifth_argument_is_eps_root():
    # So fast a schedule is over at once, which leaves optax's Nadam.
    ours = sgdx.nadam(0.1, 0.9, 0.999, 1e-8, 1e-4, schedule_decay=1e4)
    theirs = optax.nadam(0.1, 0.9, 0.999, 1e-8, 1e-4)
    assert_allclose(run(ours, W, GRADS)[1], run(theirs, W, GRADS)[1], atol=2e-5)


@pytest.mark.parametrize("name", [name for name in SHARED if hasattr(optax, name)])
def test_every_keyword_is_taken_and_no_position_means_something_else(name):
    ours, theirs = (inspect.signature(getattr(o, name)).parameters for o in (sgdx, optax))
    positional = [key for key, p in ours.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == [*theirs][: len(positional)]
    assert theirs.keys() - ours.keys() <= {"mode", "smooth_beta"}


def test_one_moment_may_have_a_type_of_its_own():
    state = run(sgdx.adam(mu_dtype=jnp.bfloat16), W, GRADS)[0]
    exact = run(sgdx.adam(), W, GRADS)[0].moments
    assert (state.moments["m"].dtype, state.moments["v"].dtype) == (jnp.bfloat16, jnp.float32)
    assert (abs(state.moments["m"].astype(float) - exact["m"]) < 0.02 * abs(GRADS).max(0)).all()


@pytest.mark.parametrize(
    "opt", [sgdx.sgd(0.5), sgdx.adam(0.5), ports.optax.sign_sgd(0.5), ports.optax.adam(0.5)]
)
def test_16_bit_gradients_of_float32_weights_need_no_weights(opt):
    updates, _ = opt.update(W.astype(jnp.bfloat16), opt.init(W))
    assert_allclose(updates.astype(float), -0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("factory", "rate"),
    [(getattr(ports.torch, name), "lr") for name in ports.torch.__all__]
    + [(getattr(ports.keras, name), "learning_rate") for name in ports.keras.__all__],
)
@pytest.mark.slow
def test_inject_hyperparams_takes_every_port(factory, rate):
    options = {"momentum": 0.5, "nesterov": True} if factory.__name__ == "SGD" else {}
    if "options" in inspect.signature(factory).parameters:
        options |= {"maximize": True} if rate == "lr" else {"name": "mine"}
    opt = optax.inject_hyperparams(factory)(**{rate: 1.0}, **options)
    plain = factory(0.125, **options)

    @jax.jit
    def both(g, w):
        state = opt.init(w)
        state.hyperparams[rate] = 0.125
        return opt.update(g, state, w)[0], plain.update(g, plain.init(w), w)[0]

    assert_allclose(*both(normal((2, 2)), W.reshape(2, 2)), rtol=1e-4)


def test_torch_counts_the_steps_of_each_weight():
    opt, w = ports.torch.Adam(0.01), {"early": jnp.zeros(()), "late": jnp.zeros(())}
    state, w = repeat(opt, w, {"early": 1.0, "late": None}, 2000)
    w = run(opt, w, {"early": jnp.ones(20), "late": jnp.ones(20)}, state)[1]
    assert_allclose([w["early"], w["late"]], [-20.2, -0.2], rtol=1e-4)


def test_replace_gives_a_sound_transformation():
    base = sgdx.sgd(0.25)
    opt = base._replace(update=lambda g, *rest, **extra: base.update(2 * g, *rest, **extra))
    assert opt in {opt} and "update" in repr(opt)
    result = sgdx.fit(lambda w, _: w.sum(), W, None, opt, epochs=1, progress=False)
    assert_allclose(result.params, 0.5)


@pytest.mark.parametrize("factory", [sgdx.adamw, ports.optax.adamw])
def test_a_mask_of_numbers_is_refused(factory):
    opt, w = factory(0.1, mask={"b": 0.1}), {"b": W}
    with pytest.raises(TypeError, match="True or False at 'b'"):
        opt.update(w, opt.init(w), w)


def test_schedules_made_anew_are_not_kept_for_ever():
    made, state = [], sgdx.sgd(1.0).init(1.0)
    for n in range(40):
        schedule = optax.constant_schedule(n)
        made.append(weakref.ref(schedule))
        assert sgdx.sgd(schedule).update(1.0, state)[0] == -n
    gc.collect()
    assert [ref() for ref in made[:3]] == [None] * 3


def test_rows_follow_dense_adam_and_with_keras_epsilon_torchs_sparse_adam():
    torch = pytest.importorskip("torch")
    table, g = jnp.zeros((2, 1)), jnp.full((1, 1), 1e-7)
    weight = torch.zeros(2, 1, requires_grad=True)
    torch.nn.functional.embedding(torch.tensor([1]), weight, sparse=True).backward(
        torch.tensor(np.array(g))
    )
    torch.optim.SparseAdam([weight], 0.1).step()
    native, keras = (
        opt.step(g, opt.init(table), table, rows=jnp.array([1]))[1]
        for opt in (sgdx.adam(0.1), ports.keras.Adam(0.1, epsilon=1e-8))
    )
    chex.assert_trees_all_close(keras, weight.detach().numpy(), rtol=1e-5)
    assert_allclose(native[1], -0.1 * 1e-7 / (1e-7 + 1e-8), rtol=1e-5)
