"""The optimizers of optax that run on sgdx's engine, with optax's defaults and arithmetic.

Each also takes `state_precision`. The native optimizer of the same name documents the arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction, Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.ports.optax import states
from sgdx.ports.optax.widening import Filter, ported
from sgdx.rules import arithmetic, layerwise_optimizers, variants
from sgdx.rules import optimizers as native
from sgdx.rules.directions import direction_of
from sgdx.rules.factory import LearningRate, from_rule
from sgdx.state.storage import Precision

# For a rule's moments, optax's record and its names for them.
_RECORDS: dict[tuple[str, ...], tuple[type[states.OptaxState], tuple[str, ...]]] = {
    (): (states.OptaxState, ()),
    ("v",): (states.TraceState, ("trace",)),
    ("G",): (states.ScaleByRssState, ("sum_of_squares",)),
    ("E", "D"): (states.ScaleByAdaDeltaState, ("e_g", "e_x")),
    ("E",): (states.ScaleByRmsState, ("nu",)),
    ("E", "v"): (states.ScaleByRmsState, ("nu", "v")),
    ("mean", "E"): (states.ScaleByRStdDevState, ("mu", "E")),
    ("mean", "E", "v"): (states.ScaleByRStdDevState, ("mu", "E", "v")),
    ("m",): (states.ScaleByLionState, ("mu",)),
    ("m", "v"): (states.ScaleByAdamState, ("mu", "nu")),
    ("m", "u"): (states.ScaleByAdamState, ("mu", "nu")),
    ("m", "v", "v_max"): (states.ScaleByAmsgradState, ("mu", "nu", "nu_max")),
    ("v_row", "v_col", "v"): (states.FactoredState, ("v_row", "v_col", "v")),
    ("v_row", "v_col", "v", "m"): (states.FactoredState, ("v_row", "v_col", "v", "m")),
}


def _port(
    factory: Callable[..., Optimizer],
    rate: Any,
    precision: Precision,
    *arguments: Any,
    **keywords: Any,
) -> Optimizer:
    """A native optimizer with optax's rates, bias correction and names in the state."""
    # With no rate, optax leaves the direction as it is.
    rate = -1.0 if rate is None else rate
    is_number = isinstance(rate, int | float | np.number | np.ndarray | jax.Array)
    is_number &= not isinstance(rate, bool)
    size = abs(rate) if is_number else rate
    optimizer = factory(size, *arguments, **keywords, state_precision=precision)
    moments = tuple(optimizer.settings.rule.moments)
    state_type, names = _RECORDS[moments]
    return variants.with_held_decays(optimizer).changed(
        learning_rate=rate if is_number else optimizer.settings.learning_rate,
        may_ascend=True,
        state_type=state_type,
        keys=dict(zip(moments, names, strict=True)),
    )


def sgd(
    learning_rate: LearningRate,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """v ← momentum·v + g;  θ ← θ − ηv."""
    return _port(native.sgd, learning_rate, state_precision, momentum, nesterov, accumulator_dtype)


def adagrad(
    learning_rate: LearningRate,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: Hyperparameter = 1e-7,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """G ← G + g², from `initial_accumulator_value`;  θ ← θ − ηg / √(G + ε)."""
    return _port(native.adagrad, learning_rate, state_precision, initial_accumulator_value, eps)


def adadelta(
    learning_rate: LearningRate = None,
    rho: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    weight_decay_mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`sgdx.adadelta`, with the decay added to the gradient. With no rate, a direction."""
    decay = {"weight_decay": weight_decay, "mask": weight_decay_mask}
    optimizer = _port(native.adadelta, learning_rate, state_precision, rho, eps, **decay)
    return optimizer.changed(rule=variants.on_gradient(arithmetic.ADADELTA, coupled=True))


def rmsprop(
    learning_rate: LearningRate,
    decay: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """v ← momentum·v + ηg / √(E + ε);  θ ← θ − v. If centred, E is the variance of g."""
    # Always the general rule, whose decay rates are part of the states that 0.1 saved.
    _checks.check_hyperparameters(_checks.FRACTION if centered else _checks.DECAY, decay=decay)
    switches = map(bool, (centered, eps_in_sqrt, bias_correction, nesterov))
    rule, own = variants.rmsprop(decay, eps, momentum, *switches)
    factory = functools.partial(from_rule, rule, initial={"E": initial_scale})
    return _port(factory, learning_rate, state_precision, **own)


def adam(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Optimizer:
    """θ ← θ − ηm̂ / (√(v̂ + eps_root) + ε)."""
    own = b1, b2, eps, eps_root, mu_dtype
    return _port(native.adam, learning_rate, state_precision, *own, nesterov=nesterov)


def adamw(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparameter = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`adam`, and θ ← θ − η·weight_decay·θ."""
    own = b1, b2, eps, eps_root, mu_dtype, weight_decay, mask
    optimizer = _port(native.adamw, learning_rate, state_precision, *own, nesterov=nesterov)
    return optimizer.changed(state_type=states.AdamwState)


def nadam(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`adam` with the look-ahead of `sgdx.nadam` at μ = β₁: no momentum schedule."""
    own = b1, b2, eps, eps_root, mu_dtype
    return _port(native.adam, learning_rate, state_precision, *own, nesterov=nesterov)


def nadamw(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparameter = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = True,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`nadam`, and θ ← θ − η·weight_decay·θ."""
    own = b1, b2, eps, eps_root, mu_dtype, weight_decay, mask
    optimizer = _port(native.adamw, learning_rate, state_precision, *own, nesterov=nesterov)
    return optimizer.changed(state_type=states.AdamwState)


def amsgrad(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """v_max ← max(v_max, v̂);  θ ← θ − ηm̂ / (√(v_max + eps_root) + ε)."""
    own = b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu
    return _port(native.amsgrad, learning_rate, state_precision, *own)


def adamax(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """u ← max(β₂u, |g| + ε);  θ ← θ − ηm̂ / u."""
    optimizer = _port(native.adamax, learning_rate, state_precision, b1, b2, eps)
    return optimizer.changed(rule=variants.INNER_EPS_ADAMAX)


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
    decay = {"weight_decay": weight_decay, "mask": mask}
    optimizer = _port(native.adamax, learning_rate, state_precision, b1, b2, eps, **decay)
    return optimizer.changed(rule=variants.INNER_EPS_ADAMAX, state_type=states.AdamwState)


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
    """The step of `adam`, rectified as in `sgdx.radam` once ρₜ ≥ `threshold`."""
    own = b1, b2, eps, eps_root, threshold
    return _port(native.radam, learning_rate, state_precision, *own, nesterov=nesterov)


def lion(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparameter = 1e-3,
    mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """θ ← θ − η[sign(β₁m + (1 − β₁)g) + λθ];  m ← β₂m + (1 − β₂)g."""
    return _port(native.lion, learning_rate, state_precision, b1, b2, mu_dtype, weight_decay, mask)


def lamb(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-6,
    eps_root: Hyperparameter = 0.0,
    weight_decay: Hyperparameter = 0.0,
    mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """u = m̂ / (√v̂ + ε) + weight_decay·θ;  θ ← θ − η (‖θ‖ / ‖u‖) u."""
    own = b1, b2, eps, eps_root, weight_decay, mask
    optimizer = _port(layerwise_optimizers.lamb, learning_rate, state_precision, *own)
    return optimizer.changed(state_type=states.LambState)


def lars(
    learning_rate: LearningRate,
    weight_decay: Hyperparameter = 0.0,
    weight_decay_mask: PyTree = True,
    trust_coefficient: Hyperparameter = 0.001,
    eps: Hyperparameter = 0.0,
    trust_ratio_mask: PyTree = True,
    momentum: Hyperparameter = 0.9,
    nesterov: bool = False,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """u = g + weight_decay·θ;  v ← momentum·v + η (τ‖θ‖ / (‖u‖ + ε)) u;  θ ← θ − v."""
    own = weight_decay, weight_decay_mask, trust_coefficient, eps, trust_ratio_mask, momentum
    optimizer = _port(layerwise_optimizers.lars, learning_rate, state_precision, *own, nesterov)
    # This velocity has the rate in it, so it is not stored as a trace.
    return optimizer.changed(keys={}, state_type=states.LarsState)


def adafactor(
    learning_rate: LearningRate = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Hyperparameter = 0.8,
    decay_offset: Hyperparameter = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Hyperparameter | None = 1.0,
    momentum: Hyperparameter | None = None,
    dtype_momentum: DTypeLike | None = jnp.float32,
    weight_decay_rate: Hyperparameter | None = None,
    eps: Hyperparameter = 1e-30,
    factored: bool = True,
    weight_decay_mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Optimizer:
    """The rule of `sgdx.adafactor`. Its momentum is float32 unless `dtype_momentum` says not."""
    own = min_dim_size_to_factor, decay_rate, decay_offset, multiply_by_parameter_scale
    rest = clipping_threshold, momentum, dtype_momentum, weight_decay_rate, eps, factored
    rate = 1.0 if learning_rate is None else learning_rate
    factory = layerwise_optimizers.adafactor
    return _port(factory, rate, state_precision, *own, *rest, weight_decay_mask)


def scale_by_adadelta(
    rho: Hyperparameter = 0.9, eps: Hyperparameter = 1e-6, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `adadelta`, with no rate."""
    return direction_of(_port(native.adadelta, 1.0, state_precision, rho, eps))


def scale_by_adam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `adam`, with no rate."""
    own = b1, b2, eps, eps_root, mu_dtype
    return direction_of(adam(1.0, *own, nesterov=nesterov, state_precision=state_precision))


def scale_by_adamax(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `adamax`, with no rate."""
    return direction_of(adamax(1.0, b1, b2, eps, state_precision=state_precision))


def scale_by_amsgrad(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `amsgrad`, with no rate."""
    own = b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu
    return direction_of(amsgrad(1.0, *own, state_precision=state_precision))


def scale_by_radam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    threshold: Hyperparameter = 5.0,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `radam`, with no rate."""
    own = b1, b2, eps, eps_root, threshold
    return direction_of(radam(1.0, *own, nesterov=nesterov, state_precision=state_precision))


def scale_by_lion(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    mode: str = "hard",
    smooth_beta: float = 1.0,
    state_precision: Precision = "auto",
) -> Link:
    """The direction of `lion`, with no rate. The other modes are optax's own, in float32."""
    if mode != "hard":
        build = ported(optax.scale_by_lion, Filter)
        return build(b1, b2, mu_dtype, mode=mode, smooth_beta=smooth_beta)
    return direction_of(lion(1.0, b1, b2, mu_dtype, state_precision=state_precision))
