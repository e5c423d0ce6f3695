"""Keras 3's optimizers. `weight_decay` is decoupled in all of them, as in Keras.

Clipping, `use_ema` and `gradient_accumulation_steps` make the optimizer an `sgdx.chain`, with a
chain's state. `eval_params` gives the average, which Keras's `fit` leaves in the model at its end.

>>> opt = SGD(learning_rate=0.25, momentum=0.9, clipvalue=1.0)
>>> print(opt.step(2.0, opt.init(1.0), 1.0)[1])
0.75
"""

from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from sgdx import _checks, _trees
from sgdx.engine.link import Link
from sgdx.engine.scalars import Hyperparameter, Schedule, as_float
from sgdx.engine.settings import static
from sgdx.links.accumulation import MultiSteps
from sgdx.links.averaging import AverageWeights
from sgdx.links.chain import chain
from sgdx.links.clipping import ClipByGlobalNorm, ClipByLeafNorm, ClipByValue
from sgdx.optimizers.factory import Extras, LearningRate, from_variant
from sgdx.rules import arithmetic, layerwise, variants
from sgdx.rules.rule import Rule
from sgdx.schedules import nadam_momentum

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Lion",
    "Nadam",
    "RMSprop",
]

_CLIPS: dict[str, Callable[[ArrayLike], Link]] = {
    "clipnorm": ClipByLeafNorm,
    "clipvalue": ClipByValue,
    "global_clipnorm": ClipByGlobalNorm,
}
_UNSUPPORTED = {
    "ema_overwrite_frequency": "set params = opt.eval_params(state, params) at those steps",
    "loss_scale_factor": "put optax.scale(1 / factor) before the optimizer in sgdx.chain",
}


class Options(Extras, total=False):
    """The arguments that all of Keras's optimizers have.

    Attributes:
        clipnorm: the limit on the norm of each weight's gradient.
        clipvalue: the limit on each element of the gradients.
        global_clipnorm: the limit on the norm of all the gradients together.
        use_ema: whether to keep a moving average of the weights, for `eval_params`.
        ema_momentum: its decay, by default 0.99.
        ema_overwrite_frequency: must be None.
        loss_scale_factor: must be None.
        gradient_accumulation_steps: how many gradients are averaged for each step. As in Keras,
            the average of the weights and a schedule of rates move on with every gradient.
        name: only a label, in Keras too.
    """

    clipnorm: ArrayLike | None
    clipvalue: ArrayLike | None
    global_clipnorm: ArrayLike | None
    use_ema: bool
    ema_momentum: ArrayLike
    ema_overwrite_frequency: None
    loss_scale_factor: None
    gradient_accumulation_steps: int | None
    name: str | None


def _port(
    rule: Rule,
    learning_rate: LearningRate,
    weight_decay: Hyperparameter | None,
    options: Options,
    **hyperparameters: object,
) -> Link:
    # `optax.inject_hyperparams` hands `**options` back as one keyword of that name.
    given: dict[str, Any] = dict(options)
    given |= given.pop("options", {})
    for name, value in given.items():
        if name not in Options.__annotations__:
            raise TypeError(f"Keras's optimizer has no argument {name}")
        if name in _UNSUPPORTED and value is not None:
            raise ValueError(f"{name} is not supported here; {_UNSUPPORTED[name]}")
    every = given.get("gradient_accumulation_steps") or 1
    _checks.check_numbers(_checks.COUNTING, gradient_accumulation_steps=every)
    if every > 1 and _trees.is_function(learning_rate):
        learning_rate = Partial(_at_last_gradient, learning_rate, every)
    extras = {k: v for k, v in given.items() if k in Extras.__annotations__}
    link: Link = from_variant(rule, learning_rate, weight_decay, **extras, **hyperparameters)
    clips = {name: given[name] for name in _CLIPS if not variants.is_zero(given.get(name))}
    if len(clips) > 1:
        raise ValueError(f"give only one of {' and '.join(clips)}, as in Keras")
    _checks.check_numbers(_checks.LIMIT, **clips)
    for name, limit in clips.items():
        link = chain(_CLIPS[name](limit), link)
    if every > 1:
        link = MultiSteps(link, every)
    if given.get("use_ema"):
        decay = given.get("ema_momentum", 0.99)
        _checks.check_numbers(_checks.DECAY, ema_momentum=decay)
        link = chain(link, _Average(None, 1 - decay, every))
    return link


def _at_last_gradient(schedule: Schedule, every: int, count: Array) -> ArrayLike:
    return schedule((count + 1) * every - 1)


class _Average(AverageWeights):
    """Keras's average is not debiased. It starts from the weights as the first step leaves them."""

    every: int = static()

    def share(self, count: Array) -> Array:
        assert self.rest is not None
        return jnp.where(count < self.every, 1, as_float(self.rest))


def _betas(beta_1: Hyperparameter, beta_2: Hyperparameter) -> dict[str, Hyperparameter]:
    _checks.check_hyperparameters(_checks.DECAY, beta_1=beta_1, beta_2=beta_2)
    return {"b1": beta_1, "b2": beta_2}


def SGD(
    learning_rate: LearningRate = 0.01,
    momentum: Hyperparameter = 0.0,
    nesterov: bool = False,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.sgd`, `sgdx.momentum` or `sgdx.nesterov`."""
    if variants.is_zero(momentum):
        return _port(arithmetic.SGD, learning_rate, weight_decay, options)
    rule = variants.KERAS_NESTEROV if nesterov else arithmetic.MOMENTUM
    return _port(rule, learning_rate, weight_decay, options, momentum=momentum)


def Adagrad(
    learning_rate: LearningRate = 1e-3,
    initial_accumulator_value: float = 0.1,
    epsilon: Hyperparameter = 1e-7,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.adagrad`, with G starting at `initial_accumulator_value`."""
    initial = {"G": initial_accumulator_value}
    return _port(
        arithmetic.ADAGRAD, learning_rate, weight_decay, options, eps=epsilon, initial=initial
    )


def Adadelta(
    learning_rate: LearningRate = 1e-3,
    rho: Hyperparameter = 0.95,
    epsilon: Hyperparameter = 1e-7,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.adadelta`."""
    return _port(arithmetic.ADADELTA, learning_rate, weight_decay, options, rho=rho, eps=epsilon)


def RMSprop(
    learning_rate: LearningRate = 1e-3,
    rho: Hyperparameter = 0.9,
    momentum: Hyperparameter = 0.0,
    epsilon: Hyperparameter = 1e-7,
    centered: bool = False,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """v ← momentum·v + ηg / √(E + ε);  θ ← θ − v. If centred, E is the variance of g."""
    _checks.check_hyperparameters(_checks.FRACTION if centered else _checks.DECAY, rho=rho)
    rule, own = variants.rmsprop(rho, epsilon, momentum, centered)
    return _port(rule, learning_rate, weight_decay, options, **own)


def Adam(
    learning_rate: LearningRate = 1e-3,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-7,
    amsgrad: bool = False,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """θ ← θ − η √(1 − β₂ᵗ) m̂ / (√v + ε). AMSGrad puts the maximum of v so far in its place."""
    rule, own = variants.adam(amsgrad, eps_uncorrected=True)
    return _port(
        rule, learning_rate, weight_decay, options, eps=epsilon, **_betas(beta_1, beta_2), **own
    )


def AdamW(
    learning_rate: LearningRate = 1e-3,
    weight_decay: Hyperparameter = 0.004,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-7,
    amsgrad: bool = False,
    **options: Unpack[Options],
) -> Link:
    """`Adam`, and θ ← θ − η·weight_decay·θ."""
    return Adam(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, **options)


def Adamax(
    learning_rate: LearningRate = 1e-3,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-7,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.adamax`."""
    own = _betas(beta_1, beta_2) | {"eps": epsilon}
    return _port(arithmetic.ADAMAX, learning_rate, weight_decay, options, **own)


def Nadam(
    learning_rate: LearningRate = 1e-3,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-7,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.nadam` with ψ = 1, but m ← β₁m + (1 − β₁)g."""
    own = _betas(beta_1, beta_2) | {"eps": epsilon, "mu": nadam_momentum(beta_1, 1.0)}
    return _port(variants.STEADY_NADAM, learning_rate, weight_decay, options, **own)


def Lion(
    learning_rate: LearningRate = 1e-3,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.99,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.lion`."""
    return _port(arithmetic.LION, learning_rate, weight_decay, options, **_betas(beta_1, beta_2))


def Lamb(
    learning_rate: LearningRate = 1e-3,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-7,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.lamb`, but the weight decays first, apart from the trust ratio."""
    own = _betas(beta_1, beta_2) | {"eps": epsilon}
    return _port(layerwise.KERAS_LAMB, learning_rate, weight_decay, options, **own)


def Adafactor(
    learning_rate: LearningRate = 1e-3,
    beta_2_decay: Hyperparameter = -0.8,
    epsilon_1: Hyperparameter = 1e-30,
    epsilon_2: Hyperparameter = 1e-3,
    clip_threshold: Hyperparameter = 1.0,
    relative_step: bool = True,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Link:
    """The rule of `sgdx.adafactor`, on the last two axes of every matrix, at a rate min(η, 1/√t).

    As in Keras, that limit holds whatever `relative_step` says.
    """
    _checks.check_hyperparameters(_checks.NON_POSITIVE, beta_2_decay=beta_2_decay)
    _checks.check_hyperparameters(_checks.POSITIVE, clip_threshold=clip_threshold)
    own = {"beta_2_decay": beta_2_decay, "clip_threshold": clip_threshold}
    own |= {"epsilon_1": epsilon_1, "epsilon_2": epsilon_2}
    return _port(layerwise.KERAS_ADAFACTOR, learning_rate, weight_decay, options, **own)
