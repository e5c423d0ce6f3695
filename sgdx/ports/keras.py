"""Keras 3's optimizers. `weight_decay` is decoupled in all of them, as in Keras.

>>> opt = SGD(learning_rate=0.25, momentum=0.9)
>>> print(opt.step(2.0, opt.init(1.0), 1.0)[1])
0.5
"""

from typing import Any, Unpack

from sgdx import _checks
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.rules import arithmetic, variants
from sgdx.rules.factory import Extras, LearningRate
from sgdx.rules.rule import Rule
from sgdx.schedules import nadam_momentum

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Lion", "Nadam", "RMSprop"]

# Keras's arguments that are not part of a rule: each one's default, and what does its job in JAX.
_ELSEWHERE = {
    "clipnorm": (None, "a clip of each gradient before the step"),
    "clipvalue": (None, "optax.clip in a chain"),
    "global_clipnorm": (None, "optax.clip_by_global_norm in a chain"),
    "use_ema": (False, "optax.ema on the weights"),
    "ema_momentum": (0.99, "optax.ema on the weights"),
    "ema_overwrite_frequency": (None, "optax.ema on the weights"),
    "loss_scale_factor": (None, "optax.scale in a chain"),
    "gradient_accumulation_steps": (None, "optax.MultiSteps"),
}


class Options(Extras, total=False):
    """`name` is only a label in Keras too."""

    name: str | None


def _port(
    rule: Rule, learning_rate: Any, weight_decay: Any, options: Options, **hyperparameters: Any
) -> Optimizer:
    for name, value in options.items():
        if name in _ELSEWHERE and value != _ELSEWHERE[name][0]:
            raise ValueError(f"{name} is not supported here; use {_ELSEWHERE[name][1]}")
        if name not in _ELSEWHERE and name not in Options.__annotations__:
            raise TypeError(f"Keras's optimizer has no argument {name}")
    extras: dict[str, Any] = {k: v for k, v in options.items() if k in Extras.__annotations__}
    return variants.ported(rule, learning_rate, weight_decay, **extras, **hyperparameters)


def _betas(beta_1: Any, beta_2: Any) -> dict[str, Any]:
    _checks.check_hyperparameters(_checks.DECAY, beta_1=beta_1, beta_2=beta_2)
    return {"b1": beta_1, "b2": beta_2}


def SGD(
    learning_rate: LearningRate = 0.01,
    momentum: Hyperparameter = 0.0,
    nesterov: bool = False,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Optimizer:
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
) -> Optimizer:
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
) -> Optimizer:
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
) -> Optimizer:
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
) -> Optimizer:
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
) -> Optimizer:
    """`Adam`, and θ ← θ − η·weight_decay·θ."""
    return Adam(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, **options)


def Adamax(
    learning_rate: LearningRate = 1e-3,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-7,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Optimizer:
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
) -> Optimizer:
    """The rule of `sgdx.nadam` with ψ = 1, but m ← β₁m + (1 − β₁)g."""
    own = _betas(beta_1, beta_2) | {"eps": epsilon, "mu": nadam_momentum(beta_1, 1.0)}
    return _port(variants.STEADY_NADAM, learning_rate, weight_decay, options, **own)


def Lion(
    learning_rate: LearningRate = 1e-3,
    beta_1: Hyperparameter = 0.9,
    beta_2: Hyperparameter = 0.99,
    weight_decay: Hyperparameter | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """The rule of `sgdx.lion`."""
    return _port(arithmetic.LION, learning_rate, weight_decay, options, **_betas(beta_1, beta_2))
