"""The optimizers of optax that run on sgdx's engine, with optax's defaults, arithmetic and state.

Each is the same chain as in optax, whose links here run as one pass. Each also takes
`state_precision`. The native optimizer of the same name documents the arguments.
"""

import math

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from sgdx import _checks, _trees
from sgdx._optax import optax
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.scalars import Hyperparameter
from sgdx.links.chain import Chain
from sgdx.links.foreign import as_link, is_scalar_or_schedule
from sgdx.links.optax_state import OptaxOptimizer
from sgdx.links.simple import AddDecayedWeights, Identity, Scale
from sgdx.optimizers import elementwise, layerwise
from sgdx.optimizers.factory import LearningRate
from sgdx.ports.optax import directions
from sgdx.ports.optax.combining import masked
from sgdx.rules.layerwise import factored as factored_rule
from sgdx.rules.layerwise import optax_axes
from sgdx.rules.variants import is_zero
from sgdx.state.storage import Precision


def _optimizer(*links: Link) -> Link:
    return OptaxOptimizer(links)


def rate_link(learning_rate: LearningRate, sign: int = -1) -> Link:
    """`optax.scale_by_learning_rate`, which here also takes `on_plateau` or a tree of rates."""
    if learning_rate is None:
        return Identity()
    if isinstance(learning_rate, Link) or not (
        _trees.is_function(learning_rate) or _trees.is_single(learning_rate)
    ):
        descent = elementwise.sgd(learning_rate)
        return descent if sign < 0 else Chain((descent, Scale(-1.0)))
    is_array = isinstance(learning_rate, complex) or hasattr(learning_rate, "shape")
    if is_scalar_or_schedule(learning_rate) or not is_array:
        _checks.check_hyperparameters(_checks.FINITE, learning_rate=learning_rate)
    return Scale(learning_rate, sign)


def decay_link(weight_decay: Hyperparameter | None, mask: PyTree) -> Link:
    """`optax.add_decayed_weights`."""
    link: Link = Identity()
    if weight_decay is not None and not is_scalar_or_schedule(weight_decay):
        link = as_link(optax.add_decayed_weights(weight_decay))
    elif weight_decay is not None and not is_zero(weight_decay):
        _checks.check_hyperparameters(_checks.FINITE, weight_decay=weight_decay)
        link = AddDecayedWeights(weight_decay)
    return link if mask is None else masked(link, mask)


def _trace(
    momentum: Hyperparameter | None, nesterov: bool, dtype: DTypeLike | None, precision: Precision
) -> Link:
    return (
        Identity() if momentum is None else directions.trace(momentum, nesterov, dtype, precision)
    )


def sgd(
    learning_rate: LearningRate,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """v ← momentum·v + g;  θ ← θ − ηv."""
    direction = _trace(momentum, nesterov, accumulator_dtype, state_precision)
    return _optimizer(direction, rate_link(learning_rate))


def adagrad(
    learning_rate: LearningRate,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: Hyperparameter = 1e-7,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """G ← G + g², from `initial_accumulator_value`;  θ ← θ − ηg / √(G + ε)."""
    direction = directions.scale_by_rss(initial_accumulator_value, eps, state_precision)
    return _optimizer(direction, rate_link(learning_rate))


def adadelta(
    learning_rate: LearningRate = None,
    rho: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    weight_decay_mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """`sgdx.adadelta`, with the decay added to the gradient. With no rate, a direction."""
    direction = directions.scale_by_adadelta(rho, eps, state_precision=state_precision)
    return _optimizer(
        decay_link(weight_decay, weight_decay_mask), direction, rate_link(learning_rate)
    )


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
) -> Link:
    """v ← momentum·v + ηg / √(E + ε);  θ ← θ − v. If centred, E is the variance of g."""
    own = decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered, state_precision
    velocity = _trace(momentum, nesterov, None, state_precision)
    return _optimizer(directions.scale_by_rms(*own), rate_link(learning_rate), velocity)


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
) -> Link:
    """θ ← θ − ηm̂ / (√(v̂ + eps_root) + ε)."""
    direction = directions.scale_by_adam(
        b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, state_precision=state_precision
    )
    return _optimizer(direction, rate_link(learning_rate))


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
) -> Link:
    """`adam`, and θ ← θ − η·weight_decay·θ."""
    direction = directions.scale_by_adam(
        b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, state_precision=state_precision
    )
    return _optimizer(direction, decay_link(weight_decay, mask), rate_link(learning_rate))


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
) -> Link:
    """`adam` with the look-ahead of `sgdx.nadam` at μ = β₁: no momentum schedule."""
    own = learning_rate, b1, b2, eps, eps_root, mu_dtype
    return adam(*own, nesterov=nesterov, state_precision=state_precision)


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
) -> Link:
    """`nadam`, and θ ← θ − η·weight_decay·θ."""
    own = learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask
    return adamw(*own, nesterov=nesterov, state_precision=state_precision)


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
) -> Link:
    """v_max ← max(v_max, v̂);  θ ← θ − ηm̂ / (√(v_max + eps_root) + ε)."""
    own = b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu
    direction = directions.scale_by_amsgrad(*own, state_precision=state_precision)
    return _optimizer(direction, rate_link(learning_rate))


def adamax(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """u ← max(β₂u, |g| + ε);  θ ← θ − ηm̂ / u."""
    direction = directions.scale_by_adamax(b1, b2, eps, state_precision=state_precision)
    return _optimizer(direction, rate_link(learning_rate))


def adamaxw(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-4,
    mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """`adamax`, and θ ← θ − η·weight_decay·θ."""
    direction = directions.scale_by_adamax(b1, b2, eps, state_precision=state_precision)
    return _optimizer(direction, decay_link(weight_decay, mask), rate_link(learning_rate))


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
) -> Link:
    """The step of `adam`, rectified as in `sgdx.radam` once ρₜ ≥ `threshold`."""
    own = b1, b2, eps, eps_root, threshold
    direction = directions.scale_by_radam(*own, nesterov=nesterov, state_precision=state_precision)
    return _optimizer(direction, rate_link(learning_rate))


def lion(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparameter = 1e-3,
    mask: PyTree = None,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """θ ← θ − η[sign(β₁m + (1 − β₁)g) + λθ];  m ← β₂m + (1 − β₂)g."""
    direction = directions.scale_by_lion(b1, b2, mu_dtype, state_precision=state_precision)
    return _optimizer(direction, decay_link(weight_decay, mask), rate_link(learning_rate))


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
) -> Link:
    """u = m̂ / (√v̂ + ε) + weight_decay·θ;  θ ← θ − η (‖θ‖ / ‖u‖) u."""
    direction = directions.scale_by_adam(b1, b2, eps, eps_root, state_precision=state_precision)
    trust = directions.scale_by_trust_ratio()
    return _optimizer(direction, decay_link(weight_decay, mask), trust, rate_link(learning_rate))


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
) -> Link:
    """u = g + weight_decay·θ;  v ← momentum·v + η (τ‖θ‖ / (‖u‖ + ε)) u;  θ ← θ − v."""
    return _optimizer(
        decay_link(weight_decay, weight_decay_mask),
        masked(directions.scale_by_trust_ratio(trust_coefficient, eps), trust_ratio_mask),
        rate_link(learning_rate),
        _trace(momentum, nesterov, None, state_precision),
    )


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
) -> Link:
    """The rule of `sgdx.adafactor`. Its momentum is float32 unless `dtype_momentum` says not."""
    own = (
        min_dim_size_to_factor,
        decay_rate,
        decay_offset,
        multiply_by_parameter_scale,
        clipping_threshold,
    )
    native = layerwise.adafactor(
        1.0, *own, eps=eps, factored=factored, state_precision=state_precision
    )
    rule = factored_rule(
        native.rule.function, optax_axes, min_dim_size_to_factor if factored else math.inf
    )
    hyperparameters = {**native.hyperparameters, "like_optax": True}
    native = native.with_layout(rule=rule).changed(hyperparameters=hyperparameters)
    # The rule clips and scales by the weights' size itself, so those two links only hold a place.
    links = [
        directions.with_record(native, optax.FactoredState, v_row="v_row", v_col="v_col", v="v")
    ]
    links += [] if clipping_threshold is None else [Identity()]
    links += [] if learning_rate is None else [rate_link(learning_rate, sign=1)]
    links += [Identity()] if multiply_by_parameter_scale else []
    links += [] if momentum is None else [directions.ema(momentum, dtype_momentum, state_precision)]
    links += [] if weight_decay_rate is None else [decay_link(weight_decay_rate, weight_decay_mask)]
    return _optimizer(*links, Scale(-1.0))
