"""Each port beside the real library, for 100 steps in float64 on a noisy quadratic."""

import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from sgdx import ports, schedules
from tests.common import run, via_update

pytestmark = pytest.mark.usefixtures("quick_compilation")

os.environ.setdefault("KERAS_BACKEND", "torch")

NOISE = np.random.default_rng(0).standard_normal((100, 5)) * np.logspace(-6, 0, 5)
START = np.logspace(-6, 0, 5)
# With the gradients above, an ε in the wrong place shows.
BETAS, KERAS_BETAS, B = (
    {"betas": (0.8, 0.95)},
    {"beta_1": 0.8, "beta_2": 0.95},
    {"b1": 0.8, "b2": 0.95},
)
TORCH_ALL = {"weight_decay": 0.1, "maximize": True}

TORCH = {
    "SGD": [TORCH_ALL, {"momentum": 0.8, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True}],
    "Adagrad": [TORCH_ALL | {"lr_decay": 0.1, "eps": 1e-6}, {"initial_accumulator_value": 0.5}],
    "Adadelta": [TORCH_ALL | {"rho": 0.8, "eps": 1e-4}],
    "RMSprop": [TORCH_ALL | {"alpha": 0.8, "momentum": 0.5}, {"centered": True, "eps": 1e-6}],
    "Adam": [TORCH_ALL | BETAS | {"eps": 1e-6}, BETAS | {"amsgrad": True, "fused": True}],
    "AdamW": [TORCH_ALL | BETAS | {"amsgrad": True}],
    "Adamax": [TORCH_ALL | BETAS | {"eps": 1e-6}],
    "NAdam": [
        TORCH_ALL | BETAS | {"momentum_decay": 0.1},
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 1e-6},
    ],
    "RAdam": [TORCH_ALL | BETAS, {"weight_decay": 0.1, "decoupled_weight_decay": True}],
}
KERAS_ALL = {"weight_decay": 0.1, "epsilon": 1e-6}
KERAS = {
    "SGD": [{"momentum": 0.8, "weight_decay": 0.1}, {"momentum": 0.8, "nesterov": True}],
    "Adagrad": [KERAS_ALL | {"initial_accumulator_value": 0.0}],
    "Adadelta": [KERAS_ALL | {"rho": 0.8}],
    "RMSprop": [KERAS_ALL | {"rho": 0.8, "momentum": 0.5}, {"centered": True, "momentum": 0.5}],
    "Adam": [KERAS_ALL | KERAS_BETAS | {"amsgrad": True}],
    "AdamW": [KERAS_ALL | KERAS_BETAS],
    "Adamax": [KERAS_ALL | KERAS_BETAS],
    "Nadam": [KERAS_ALL | KERAS_BETAS],
    "Lion": [KERAS_BETAS | {"weight_decay": 0.1}],
}
OPTAX_ALL = B | {"eps": 1e-6, "eps_root": 1e-11}
OPTAX = {
    "sgd": [{"momentum": 0.8}, {"momentum": 0.8, "nesterov": True}],
    "adagrad": [{"initial_accumulator_value": 0.0, "eps": 1e-10}],
    "adadelta": [{"rho": 0.8, "eps": 1e-4, "weight_decay": 0.1, "weight_decay_mask": True}],
    "rmsprop": [
        {"decay": 0.8, "eps_in_sqrt": False, "momentum": 0.5, "nesterov": True},
        {"centered": True, "bias_correction": True, "initial_scale": 0.1},
        {"bias_correction": True, "momentum": 0.5},
    ],
    "adam": [OPTAX_ALL | {"nesterov": True}],
    "adamw": [OPTAX_ALL | {"weight_decay": 0.1}, {"weight_decay": 0.1, "mask": lambda _: False}],
    "amsgrad": [OPTAX_ALL, {"bias_correction_mu": False, "bias_correction_nu": False}],
    "adamax": [B | {"eps": 1e-6}],
    "adamaxw": [B | {"weight_decay": 0.1}],
    "nadam": [OPTAX_ALL],
    "nadamw": [OPTAX_ALL | {"weight_decay": 0.1}],
    "radam": [OPTAX_ALL | {"threshold": 8.0, "nesterov": True}],
    "lion": [B | {"weight_decay": 0.1}],
}


def cases(table):
    """Each optimizer at its defaults, then with each set of options and a changing rate."""
    return [(name, options) for name, sets in table.items() for options in [{}, *sets]]


def rate(n):
    return 2.0**-6 * 0.5 ** (n // 30)


def final(opt):
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        step = getattr(opt, "step", None) or via_update(opt)
        start, noise = jnp.asarray(START), jnp.asarray(NOISE)
        state, w = run(opt, start, noise, step=lambda x, state, w: step(w + x, state, w))
        return np.asarray(opt.eval_params(state, w) if hasattr(opt, "step") else w)


def assert_same(found, wanted, tolerance):
    assert_allclose(found - START, wanted - START, rtol=tolerance, atol=1e-15)


def torch_final(name, options, changes):
    torch = pytest.importorskip("torch")
    w = torch.tensor(START)
    peer = getattr(torch.optim, name)([w], **options)
    for n, noise in enumerate(NOISE):
        peer.param_groups[0].update(changes(n))
        w.grad = w + torch.tensor(noise)
        peer.step()
    return w.numpy()


@pytest.mark.parametrize(("name", "options"), cases(TORCH))
def test_torch(name, options):
    wanted = torch_final(name, options, lambda n: {"lr": rate(n)} if options else {})
    found = final(getattr(ports.torch, name)(**options, **({"lr": rate} if options else {})))
    # torch keeps NAdam's product in float32.
    assert_same(found, wanted, 1e-5 if name == "NAdam" else 1e-9)


def test_torch_with_a_changing_momentum():
    def beta(n):
        return 0.95 - 0.004 * n

    wanted = torch_final("Adam", {}, lambda n: {"betas": (beta(n), 0.999)})
    assert_same(final(ports.torch.Adam(betas=(beta, 0.999))), wanted, 1e-9)
    wanted = torch_final(
        "SGD", {"momentum": 0.9, "nesterov": True}, lambda n: {"momentum": beta(n)}
    )
    assert_same(final(ports.torch.SGD(momentum=beta, nesterov=True)), wanted, 1e-9)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("name", "options"), cases(KERAS))
def test_keras(name, options):
    pytest.importorskip("torch")
    keras = pytest.importorskip("keras")
    w, peer = keras.Variable(START, dtype="float64"), getattr(keras.optimizers, name)(**options)
    for n, noise in enumerate(NOISE):
        if options:
            peer.learning_rate = rate(n)
        peer.apply([keras.ops.convert_to_tensor(w.numpy() + noise, "float64")], [w])
    found = final(getattr(ports.keras, name)(*([rate] if options else []), **options))
    # Keras keeps its rate and its products in float32, whatever the variable's type.
    assert_allclose(found - START, w.numpy() - START, rtol=2e-5, atol=2e-8)


@pytest.mark.parametrize(("name", "options"), [case for case in cases(OPTAX) if case[1]])
def test_optax(name, options):
    found, wanted = (final(getattr(lib, name)(rate, **options)) for lib in (ports.optax, optax))
    assert_same(found, wanted, 1e-8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("port", "library"),
    [(ports.torch, "torch.optim"), (ports.keras, "keras.optimizers")],
)
def test_positional_arguments_and_defaults_are_the_librarys(port, library):
    pytest.importorskip("torch")
    peer = pytest.importorskip(library)
    for name in port.__all__:
        ours, theirs = (
            [
                (p.name, p.default)
                for p in inspect.signature(getattr(module, name)).parameters.values()
                if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "params"
            ]
            for module in (port, peer)
        )
        assert ours == theirs[: len(ours)]


def test_a_centred_variance_stays_positive_in_16_bits():
    opt, w = ports.torch.RMSprop(centered=True), jnp.zeros(500, jnp.bfloat16)
    grads = 1 + 0.01 * jnp.float32(np.random.default_rng(0).standard_normal((1500, 500)))
    found, wanted = (run(opt, x, grads)[1].astype(float).mean() for x in (w, w.astype(float)))
    assert_allclose(found, wanted, rtol=0.1)


def test_the_schedules_that_the_docs_pair_with_torchs():
    torch = pytest.importorskip("torch")
    theirs = torch.optim.lr_scheduler
    pairs = [
        (schedules.step_decay(1.0, 0.1, 4), lambda o: theirs.StepLR(o, 4, 0.1)),
        (schedules.step_decay(1.0, 0.9, 1), lambda o: theirs.ExponentialLR(o, 0.9)),
        (optax.piecewise_constant_schedule(1.0, {3: 0.1}), lambda o: theirs.MultiStepLR(o, [3])),
        (optax.cosine_decay_schedule(1.0, 9, 0.1), lambda o: theirs.CosineAnnealingLR(o, 9, 0.1)),
        (optax.linear_schedule(0.2, 1.0, 5), lambda o: theirs.LinearLR(o, 0.2, 1.0, 5)),
        (optax.polynomial_schedule(1.0, 0.0, 2, 7), lambda o: theirs.PolynomialLR(o, 7, 2)),
    ]
    for ours, build in pairs:
        scheduler = build(torch.optim.SGD([torch.zeros(1)], 1.0))
        for n in range(10):
            with jax.numpy_dtype_promotion("standard"):
                assert_allclose(ours(n), scheduler.get_last_lr()[0], atol=1e-6)
            scheduler.optimizer.step()
            scheduler.step()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_schedules_that_the_docs_pair_with_keras():
    pytest.importorskip("torch")
    theirs = pytest.importorskip("keras").optimizers.schedules
    pairs = [
        (schedules.step_decay(1.0, 0.1, 4), theirs.ExponentialDecay(1.0, 4, 0.1, staircase=True)),
        (schedules.exponential(1.0, -np.log(0.5) / 4), theirs.ExponentialDecay(1.0, 4, 0.5)),
        (schedules.inverse_time(1.0, 0.5 / 4), theirs.InverseTimeDecay(1.0, 4, 0.5)),
        (
            optax.piecewise_constant_schedule(1.0, {3: 0.1}),
            theirs.PiecewiseConstantDecay([2], [1.0, 0.1]),
        ),
        (optax.cosine_decay_schedule(1.0, 7, 0.1), theirs.CosineDecay(1.0, 7, 0.1)),
        (optax.polynomial_schedule(1.0, 0.0, 2, 7), theirs.PolynomialDecay(1.0, 7, 0.0, 2)),
    ]
    for ours, peer in pairs:
        with jax.numpy_dtype_promotion("standard"):
            assert_allclose(
                [ours(n) for n in range(10)], [float(peer(n)) for n in range(10)], atol=1e-6
            )


COMPLEX = jnp.ones(2, complex)
REFUSED = {
    "optax.scale": lambda: ports.keras.Adam(loss_scale_factor=2.0),
    "no argument lr": lambda: ports.keras.Adam(lr=1.0),
    "no argument learning_rate": lambda: ports.torch.Adam(learning_rate=1.0),
    r"betas\[1\] must be": lambda: ports.torch.Adam(betas=(0.9, 1.0)),
    "needs a momentum": lambda: ports.torch.SGD(nesterov=True),
    "the weights go to opt.init": lambda: ports.torch.SGD([jnp.ones(2)]),
    "two parts": lambda: ports.torch.Adam().update(COMPLEX, ports.torch.Adam().init(COMPLEX)),
    "must be floating point": lambda: ports.optax.adam(0.1, mu_dtype=jnp.int8),
    "own format": lambda: ports.optax.adam(0.1, mu_dtype="float32", state_precision="8bit"),
    "learning_rate must be finite": lambda: ports.optax.adam(np.nan),
    "mask must be True or False": lambda: ports.optax.freeze({"b": 0.1}).init({"b": 1.0}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_an_error(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()
