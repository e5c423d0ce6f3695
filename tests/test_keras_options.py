"""The arguments that all of Keras's optimizers share, beside real Keras."""

import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx.ports import keras as port
from tests.common import normal, repeat, run, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

os.environ.setdefault("KERAS_BACKEND", "torch")

START = [normal((3, 2)), normal(4, 1)]
# Some steps are clipped and some are not.
GRADS = [normal((14, 3, 2), 2), 0.4 * normal((14, 4), 3)]
EMA = {"use_ema": True, "ema_momentum": 0.7}


def rate(n):
    return 0.1 / (1 + n)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"clipnorm": 1.0, "momentum": 0.5} | EMA),
        ("RMSprop", {"clipvalue": 0.5, "gradient_accumulation_steps": 2}),
        ("AdamW", {"global_clipnorm": 1.5, "gradient_accumulation_steps": 3} | EMA),
    ],
)
def test_keras_takes_the_same_steps(name, options):
    pytest.importorskip("torch")
    keras = pytest.importorskip("keras")
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 1.0)
    peer = getattr(keras.optimizers, name)(schedule, **options)
    variables = [keras.Variable(np.array(w)) for w in START]
    for grads in zip(*map(np.array, GRADS), strict=True):
        peer.apply(list(map(keras.ops.convert_to_tensor, grads)), variables)
    opt = getattr(port, name)(rate, **options)
    assert pickle.loads(pickle.dumps(opt)) == opt
    state, params = run(opt, START, GRADS)
    for found in (params, opt.eval_params(state, params)):
        for ours, theirs in zip(found, variables, strict=True):
            assert_allclose(ours, theirs.numpy(), atol=2e-6)
        peer.finalize_variable_values(variables)


def test_the_options_lose_no_steps_in_bfloat16():
    opt = port.SGD(2.0**-9, clipvalue=0.5, gradient_accumulation_steps=2, **EMA)
    w = jnp.full(2000, 1.5, jnp.bfloat16)
    state, w = repeat(opt, w, w, 200)
    assert_allclose(1.5 - wide(w).mean(), 100 * 2.0**-10, rtol=0.02)
    assert_allclose(1.5 - wide(opt.eval_params(state, w)).mean(), 99 * 2.0**-10, rtol=0.02)


def test_options_that_are_off_leave_a_plain_optimizer():
    opt = port.Adam(clipnorm=None, use_ema=False, ema_momentum=0.5, loss_scale_factor=None)
    assert opt == port.Adam() and isinstance(opt.init(START), sgdx.State)
    assert opt.moments(opt.init(START)).keys() == {"m", "v"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clipnorm": 1.0, "clipvalue": 1.0}, "only one of clipnorm and clipvalue"),
        ({"global_clipnorm": -1.0}, "global_clipnorm must be at least 0"),
        ({"use_ema": True, "ema_momentum": 1.5}, "ema_momentum must be"),
        ({"use_ema": True, "ema_overwrite_frequency": 4}, "eval_params"),
        ({"gradient_accumulation_steps": 2.5}, "gradient_accumulation_steps must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        port.Adam(**options)


@pytest.mark.parametrize("name", port.__all__)
def test_inject_hyperparams(name):
    factory, w = getattr(port, name), START[0]
    options = {"clipvalue": 0.5, "use_ema": True} if name == "AdamW" else {}
    injected, plain = optax.inject_hyperparams(factory)(0.5, **options), factory(0.1, **options)

    @jax.jit
    def both(grads):
        state = optax.tree.set(injected.init(w), learning_rate=jnp.float32(0.1))
        return via_update(injected)(grads, state, w)[1], plain.step(grads, plain.init(w), w)[1]

    assert_allclose(*both(GRADS[0][0]), atol=2e-5)
