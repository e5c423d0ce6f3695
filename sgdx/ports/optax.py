"""optax's optimizers with optax's arithmetic, and with `step`, 16-bit weights and `rows=`.

>>> opt = sgd(0.25, momentum=0.9)
>>> print(opt.step(2.0, opt.init(1.0), 1.0)[1])
0.5
"""

from typing import Any

import jax.numpy as jnp

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.rules import arithmetic, optimizers, variants
from sgdx.rules.factory import LearningRate
from sgdx.state.storage import Precision

__all__ = [
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "amsgrad",
    "lion",
    "nadam",
    "nadamw",
    "radam",
    "rmsprop",
    "sgd",
]


def _precision(dtype: Any, state_precision: Precision) -> Precision:
    """What `mu_dtype` or `accumulator_dtype` asks for."""
    if dtype is None:
        return state_precision
    if jnp.dtype(dtype) != jnp.float32 or state_precision not in ("auto", "32bit"):
        raise ValueError(
            f"a moment dtype of {jnp.dtype(dtype)} with state_precision={state_precision!r} is not "
            'supported; for small moments leave the dtype out and pass state_precision="16bit"'
        )
    return "32bit"


def sgd(
    learning_rate: LearningRate,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """v ← momentum·v + g;  θ ← θ − ηv."""
    precision = _precision(accumulator_dtype, state_precision)
    if momentum is None:
        return variants.ported(arithmetic.SGD, learning_rate, state_precision=precision)
    own: dict[str, Any] = {"momentum": momentum, "dampening": 0.0, "nesterov": nesterov}
    return variants.ported(variants.TRACE, learning_rate, state_precision=precision, **own)


def adagrad(
    learning_rate: LearningRate,
    initial_accumulator_value: float = 0.1,
    eps: Hyperparameter = 1e-7,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """The rule of `sgdx.adagrad`, with G starting at `initial_accumulator_value`."""
    initial = {"G": initial_accumulator_value}
    return variants.ported(
        arithmetic.ADAGRAD, learning_rate, state_precision=state_precision, initial=initial, eps=eps
    )


def adadelta(
    learning_rate: LearningRate = None,
    rho: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    weight_decay_mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """The rule of `sgdx.adadelta`, with the weight decay added to the gradient."""
    if learning_rate is None:
        raise ValueError(
            "without a learning_rate optax's adadelta climbs the loss; Zeiler's is 1.0"
        )
    rule = variants.on_gradient(arithmetic.ADADELTA, coupled=True)
    return variants.ported(
        rule,
        learning_rate,
        weight_decay,
        weight_decay_mask,
        None,
        state_precision,
        rho=rho,
        eps=eps,
    )


def rmsprop(
    learning_rate: LearningRate,
    decay: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """v ← momentum·v + ηg / √(E + ε);  θ ← θ − v. If centred, E is the variance of g."""
    _checks.check_hyperparameters(_checks.FRACTION if centered else _checks.DECAY, decay=decay)
    rule, own = variants.rmsprop(
        decay, eps, momentum, centered, eps_in_sqrt, bias_correction, nesterov
    )
    return variants.ported(
        rule, learning_rate, state_precision=state_precision, initial={"E": initial_scale}, **own
    )


def adam(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Optimizer:
    """θ ← θ − ηm̂ / (√(v̂ + eps_root) + ε)."""
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        0,
        nesterov=nesterov,
        state_precision=state_precision,
    )


def nadam(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`adam` with the look-ahead of `sgdx.nadam` at μ = β₁: no momentum schedule."""
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        0,
        nesterov=nesterov,
        state_precision=state_precision,
    )


def adamw(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    weight_decay: Hyperparameter = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`adam`, and θ ← θ − η·weight_decay·θ."""
    precision = _precision(mu_dtype, state_precision)
    own: dict[str, Any] = {"eps_root": eps_root, "eps_uncorrected": False, "nesterov": nesterov}
    return variants.ported(
        variants.ADAM,
        learning_rate,
        weight_decay,
        mask,
        None,
        precision,
        b1=b1,
        b2=b2,
        eps=eps,
        **own,
    )


def nadamw(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    weight_decay: Hyperparameter = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = True,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`nadam`, and θ ← θ − η·weight_decay·θ."""
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        weight_decay,
        mask,
        nesterov=nesterov,
        state_precision=state_precision,
    )


def amsgrad(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """v_max ← max(v_max, v̂);  θ ← θ − ηm̂ / (√(v_max + eps_root) + ε)."""
    precision = _precision(mu_dtype, state_precision)
    own: dict[str, Any] = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    own |= {"debias_m": bias_correction_mu, "debias_v": bias_correction_nu}
    return variants.ported(variants.OPTAX_AMSGRAD, learning_rate, state_precision=precision, **own)


def adamax(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """u ← max(β₂u, |g| + ε);  θ ← θ − ηm̂ / u."""
    return adamaxw(learning_rate, b1, b2, eps, 0, state_precision=state_precision)


def adamaxw(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-4,
    mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`adamax`, and θ ← θ − η·weight_decay·θ."""
    rule = variants.INNER_EPS_ADAMAX
    return variants.ported(
        rule, learning_rate, weight_decay, mask, None, state_precision, b1=b1, b2=b2, eps=eps
    )


def radam(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    threshold: Hyperparameter = 5.0,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Optimizer:
    """The rule of `sgdx.radam` on the step of `adam`, rectified once ρₜ ≥ `threshold`."""
    own: dict[str, Any] = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    own |= {"threshold": threshold, "eps_uncorrected": False, "nesterov": nesterov}
    return variants.ported(variants.RADAM, learning_rate, state_precision=state_precision, **own)


def lion(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: Any = None,
    weight_decay: Hyperparameter = 1e-3,
    mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """The rule of `sgdx.lion`."""
    precision = _precision(mu_dtype, state_precision)
    return optimizers.lion(
        learning_rate, b1, b2, weight_decay=weight_decay, mask=mask, state_precision=precision
    )
