"""`torch.optim`'s optimizers, without the `params` argument: those go to `init` and `step`.

`weight_decay` is added to the gradient, as in torch, except where it is called decoupled.

>>> opt = Adam(lr=0.5, betas=(0.9, 0.99), maximize=True)
>>> print(f"{opt.step(3.0, opt.init(1.0), 1.0)[1]:.3f}")
1.500
"""

from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array

from sgdx import _checks, _frameworks
from sgdx._trees import Path, PyTree
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.optimizers.factory import Extras, LearningRate, from_variant
from sgdx.rules import arithmetic, layerwise, variants
from sgdx.rules.matrix_variants import muon_rule
from sgdx.rules.plan import Matrix
from sgdx.rules.rule import Rule, Shape
from sgdx.rules.variants import is_zero
from sgdx.schedules import nadam_momentum
from sgdx.state.storage import Precision

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
]

Betas = tuple[Hyperparameter, Hyperparameter]


class Options(Extras, total=False):
    """`maximize`, and torch's choices of implementation, none of which changes a trajectory.

    The step here is always fused, capturable and differentiable.
    """

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


def _real(g: Array) -> Array:
    if jnp.iscomplexobj(g):
        raise TypeError(
            "torch adapts the two parts of a complex weight separately; hold them as real weights"
        )
    return g


def _real_ascent(g: Array) -> Array:
    return -_real(g)


def _port(
    rule: Rule,
    lr: LearningRate,
    weight_decay: Hyperparameter,
    options: Options,
    decoupled: bool = False,
    **hyperparameters: object,
) -> Optimizer:
    # `optax.inject_hyperparams` hands `**options` back as one keyword of that name.
    given: dict[str, Any] = dict(options)
    given |= given.pop("options", {})
    if unknown := given.keys() - Options.__annotations__.keys():
        raise TypeError(f"torch's optimizer has no argument {', '.join(sorted(unknown))}")
    extras = {k: v for k, v in given.items() if k in Extras.__annotations__}
    is_linear = rule in (arithmetic.SGD, variants.TRACE)
    descend, ascend = (None, jnp.negative) if is_linear else (_real, _real_ascent)
    counts = rule.takes("t") or "b1" in rule.decays
    rule = variants.on_gradient(rule, not decoupled, ascend if given.get("maximize") else descend)
    optimizer = from_variant(rule, lr, weight_decay, **extras, **hyperparameters)
    return optimizer.changed(counts_each_leaf=counts)


def _split(betas: Betas) -> dict[str, Any]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ValueError(f"betas must be a pair, not {betas!r}")
    _checks.check_hyperparameters(_checks.DECAY, **{"betas[0]": betas[0], "betas[1]": betas[1]})
    return {"b1": betas[0], "b2": betas[1]}


def SGD(
    lr: LearningRate = 1e-3,
    momentum: Hyperparameter = 0,
    dampening: Hyperparameter = 0,
    weight_decay: Hyperparameter = 0,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """v ← momentum·v + (1 − dampening)·g, from v = g;  θ ← θ − lr·v."""
    is_damped = isinstance(dampening, int | float) and dampening != 0
    if nesterov and (is_zero(momentum) or is_damped):
        raise ValueError("nesterov=True needs a momentum and no dampening, as in torch")
    if is_zero(momentum):
        return _port(arithmetic.SGD, lr, weight_decay, options)
    own = {"momentum": momentum, "nesterov": nesterov}
    own |= {} if is_zero(dampening) else {"dampening": dampening}
    return _port(variants.TRACE, lr, weight_decay, options, False, **own)


def Adagrad(
    lr: LearningRate = 1e-2,
    lr_decay: Hyperparameter = 0,
    weight_decay: Hyperparameter = 0,
    initial_accumulator_value: float = 0,
    eps: Hyperparameter = 1e-10,
    **options: Unpack[Options],
) -> Optimizer:
    """θ ← θ − lr / (1 + (t − 1)·lr_decay) · g / (√G + ε)."""
    _checks.check_hyperparameters(_checks.NON_NEGATIVE, lr_decay=lr_decay)
    own = {"lr_decay": lr_decay, "eps": eps, "initial": {"G": initial_accumulator_value}}
    return _port(variants.TORCH_ADAGRAD, lr, weight_decay, options, False, **own)


def Adadelta(
    lr: LearningRate = 1.0,
    rho: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0,
    **options: Unpack[Options],
) -> Optimizer:
    """The rule of `sgdx.adadelta`."""
    return _port(arithmetic.ADADELTA, lr, weight_decay, options, rho=rho, eps=eps)


def RMSprop(
    lr: LearningRate = 1e-2,
    alpha: Hyperparameter = 0.99,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    momentum: Hyperparameter = 0,
    centered: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """v ← momentum·v + g / (√E + ε);  θ ← θ − lr·v. If centred, E is the variance of g."""
    _checks.check_hyperparameters(_checks.FRACTION if centered else _checks.DECAY, alpha=alpha)
    rule, own = variants.rmsprop(
        alpha, eps, momentum, centered, eps_in_sqrt=False, rate_in_velocity=False
    )
    return _port(rule, lr, weight_decay, options, **own)


def Adam(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """The rule of `sgdx.adam`. AMSGrad takes the maximum of v before correcting its bias."""
    rule, own = variants.adam(amsgrad, eps_uncorrected=False)
    return _port(
        rule, lr, weight_decay, options, decoupled_weight_decay, eps=eps, **_split(betas), **own
    )


def AdamW(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-2,
    amsgrad: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """`Adam` with decoupled weight decay: θ ← θ − lr·weight_decay·θ."""
    return Adam(lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)


def Adamax(
    lr: LearningRate = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    **options: Unpack[Options],
) -> Optimizer:
    """u ← max(β₂u, |g| + ε);  θ ← θ − lr·m̂ / u."""
    return _port(variants.INNER_EPS_ADAMAX, lr, weight_decay, options, eps=eps, **_split(betas))


def NAdam(
    lr: LearningRate = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    momentum_decay: Hyperparameter = 4e-3,
    decoupled_weight_decay: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """The rule of `sgdx.nadam`, but m ← β₁m + (1 − β₁)g."""
    own = _split(betas) | {"eps": eps, "mu": nadam_momentum(betas[0], momentum_decay)}
    return _port(variants.STEADY_NADAM, lr, weight_decay, options, decoupled_weight_decay, **own)


def RAdam(
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
    decoupled_weight_decay: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """The rule of `sgdx.radam`, with ε added to √v before its bias is corrected."""
    own = _split(betas) | {"eps": eps, "eps_root": 0.0, "threshold": 5.0}
    own |= {"eps_uncorrected": True, "nesterov": False}
    return _port(variants.RADAM, lr, weight_decay, options, decoupled_weight_decay, **own)


def Adafactor(
    lr: LearningRate = 1e-2,
    beta2_decay: Hyperparameter = -0.8,
    eps: tuple[Hyperparameter | None, Hyperparameter] = (None, 1e-3),
    d: Hyperparameter = 1.0,
    weight_decay: Hyperparameter = 0.0,
    **options: Unpack[Options],
) -> Optimizer:
    """The rule of `sgdx.adafactor`, on the last two axes of every matrix, at a rate min(lr, 1/√t).

    `eps` holds the floors of √v and of the weight's rms. The first is by default the precision of
    the arithmetic, which is float32's for 16-bit weights. The weight decay is decoupled.
    """
    if not isinstance(eps, tuple | list) or len(eps) != 2:
        raise ValueError(f"eps must be a pair, not {eps!r}")
    _checks.check_hyperparameters(_checks.NON_POSITIVE, beta2_decay=beta2_decay)
    _checks.check_hyperparameters(_checks.POSITIVE, d=d)
    own: dict[str, Any] = {"beta2_decay": beta2_decay, "d": d, "eps2": eps[1]}
    own |= {} if eps[0] is None else {"eps1": eps[0]}
    return _port(layerwise.TORCH_ADAFACTOR, lr, weight_decay, options, decoupled=True, **own)


def Muon(
    lr: LearningRate = 1e-3,
    weight_decay: Hyperparameter = 0.1,
    momentum: Hyperparameter = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
    eps: Hyperparameter = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Muon for 2-D weights only. torch iterates in bfloat16 and this in float32.

    A weight is (outputs, inputs), as in torch and Equinox, unless it is named `kernel` or `w`.
    `sgdx.by_plan(Muon(...), AdamW(...))` trains a whole model.
    """
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(
            f'adjust_lr_fn must be "original" or "match_rms_adamw", not {adjust_lr_fn!r}'
        )
    rule, own = muon_rule(ns_coefficients, ns_steps, is_torch=True)
    _checks.check_hyperparameters(_checks.DECAY, momentum=momentum)
    own |= {"beta": momentum, "eps": eps, "nesterov": bool(nesterov)}
    own |= {"rms": 0.2} if adjust_lr_fn == "match_rms_adamw" else {}
    shared = lr, weight_decay, mask, multipliers, state_precision
    return from_variant(rule, *shared, **own).with_layout(axes=_layout)


def _layout(path: Path, shape: Shape) -> Matrix | None:
    if len(shape) != 2:
        return None
    return Matrix(0, 1) if _frameworks.unboxed(path)[-1:] in (("kernel",), ("w",)) else Matrix(1, 0)
