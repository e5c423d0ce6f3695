"""LAMB, LARS and Adafactor, with optax's arguments and arithmetic. A norm is that of one leaf."""

import math
import numbers
from typing import Any

from jax.typing import DTypeLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.optimizers.factory import LearningRate, either_mask, from_rule, keywords, with_dtype
from sgdx.rules import layerwise
from sgdx.state.storage import Precision


def lamb(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-6,
    eps_root: Hyperparameter = 0.0,
    weight_decay: Hyperparameter | None = 0.0,
    mask: PyTree = None,
    *,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """LAMB: Adam's direction, with each leaf's step η times as long as the leaf.

    u = m̂ / (√v̂ + ε) + λθ;  θ ← θ − η (‖θ‖ / ‖u‖) u

    m̂ and v̂ are those of `adam`. The ratio is 1 if either norm is zero.

    Args:
        b1: β₁, the decay rate of m.
        b2: β₂, the decay rate of v.
        eps: ε, which keeps the divisor above zero.
        eps_root: added under the square root.
        weight_decay: λ, which joins u before it is measured.
        learning_rate, mask, multipliers, state_precision, cautious_decay: as for `from_rule`.

    References:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2020.

    >>> opt = lamb(0.1)
    >>> state, w = opt.step(2.0, opt.init(5.0), 5.0)
    >>> print(f"{w:.3f}")
    4.500
    """
    own: dict[str, Any] = {"b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return from_rule(layerwise.LAMB, **shared, **own)


def lars(
    learning_rate: LearningRate,
    weight_decay: Hyperparameter | None = 0.0,
    weight_decay_mask: PyTree = True,
    trust_coefficient: Hyperparameter = 0.001,
    eps: Hyperparameter = 0.0,
    trust_ratio_mask: PyTree = True,
    momentum: Hyperparameter = 0.9,
    nesterov: bool = False,
    *,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """LARS: momentum, with each leaf's gradient scaled to the length of the leaf.

    u = g + λθ;  v ← γv + η (τ‖θ‖ / (‖u‖ + ε)) u;  θ ← θ − v

    The ratio is 1 if either norm is zero.

    Args:
        weight_decay: λ, which joins the gradient before it is measured.
        weight_decay_mask: which weights decay: a tree of bools, a prefix of one, or a function
            that gives one.
        trust_coefficient: τ.
        eps: ε.
        trust_ratio_mask: which weights get the ratio, in the same forms. The rest get momentum.
        momentum: γ.
        nesterov: whether the step looks ahead. As in optax, `eval_params` does not undo that.
        mask: another name for `weight_decay_mask`.
        state_precision: how v is held: "auto", "32bit" or "16bit".
        learning_rate, multipliers, cautious_decay: as for `from_rule`.

    References:
        You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", 2017.

    >>> opt = lars(10.0)
    >>> state, w = opt.step(2.0, opt.init(5.0), 5.0)
    >>> print(f"{w:.3f}")
    4.950
    """
    _checks.check_hyperparameters(_checks.NON_NEGATIVE, trust_coefficient=trust_coefficient)
    own: dict[str, Any] = {"momentum": momentum, "trust_coefficient": trust_coefficient}
    own |= {"eps": eps, "nesterov": bool(nesterov)}
    mask = either_mask(weight_decay_mask, mask)
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    optimizer = from_rule(layerwise.LARS, **shared, **own)
    is_everywhere = trust_ratio_mask is None or trust_ratio_mask is True
    return optimizer if is_everywhere else optimizer.changed(masks={"adapts": trust_ratio_mask})


def adafactor(
    learning_rate: LearningRate | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Hyperparameter = 0.8,
    decay_offset: Hyperparameter = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Hyperparameter | None = 1.0,
    momentum: Hyperparameter | None = None,
    dtype_momentum: DTypeLike | None = None,
    weight_decay_rate: Hyperparameter | None = None,
    eps: Hyperparameter = 1e-30,
    factored: bool = True,
    weight_decay_mask: PyTree = None,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Adafactor: RMSprop that keeps only the means of a matrix's rows and of its columns.

    β = 1 − t⁻ᶜ;  r ← βr + (1 − β) rowmean(g² + ε), and k likewise for the columns
    u = g / √(r kᵀ / mean r);  θ ← θ − η max(rms θ, 0.001) u / max(1, rms u / d)

    A leaf is factored along its two largest axes. One that is not keeps the whole average, v.

    Args:
        learning_rate: η: a number, a schedule, `schedules.on_plateau`, or a tree of numbers. None
            means 1, as in optax, which is for a later link to scale; 0.01 is usual.
        min_dim_size_to_factor: how long both axes must be for a leaf to be factored.
        decay_rate: the power c.
        decay_offset: the step at which t starts, for fine-tuning from a saved state.
        multiply_by_parameter_scale: whether the step has the factor max(rms θ, 0.001).
        clipping_threshold: d, or None for no clipping.
        momentum: the decay rate of a moving average of the steps, m, which is then taken instead.
        dtype_momentum: the type in which m is held, whatever `state_precision` says.
        weight_decay_rate: adds −λθ to each step, without the learning rate, as in optax.
        eps: ε.
        factored: whether any leaf is factored.
        weight_decay_mask: which weights decay: a tree of bools, a prefix of one, or a function
            that gives one.
        weight_decay: adds −ηλθ instead, as in the other optimizers.
        mask: another name for `weight_decay_mask`.
        state_precision: how m and v are held: "auto", "32bit" or "16bit". r and k are never
            narrower than float32.
        multipliers, cautious_decay: as for `from_rule`.

    References:
        Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.

    >>> opt, w = adafactor(0.01), jnp.full((128, 256), 5.0)
    >>> state, w = opt.step(w, opt.init(w), w)
    >>> print(f"{w[0, 0]:.3f}", state.moments["v_row"].shape, state.moments["v_col"].shape)
    4.950 (128,) (256,)
    """
    if not isinstance(min_dim_size_to_factor, numbers.Integral):
        raise TypeError(
            "min_dim_size_to_factor decides the state's shapes, so it must be an int; give "
            'optax.inject_hyperparams static_args="min_dim_size_to_factor"'
        )
    if weight_decay is not None and weight_decay_rate is not None:
        raise ValueError("give weight_decay (−ηλθ) or weight_decay_rate (−λθ), not both")
    _checks.check_hyperparameters(_checks.NON_NEGATIVE, decay_rate=decay_rate)
    own: dict[str, Any] = {"decay_rate": decay_rate, "decay_offset": decay_offset, "eps": eps}
    own |= {"momentum": 0.0 if momentum is None else momentum}
    own |= {
        "relative": bool(multiply_by_parameter_scale),
        "decay_has_rate": weight_decay is not None,
    }
    if clipping_threshold is not None:
        _checks.check_hyperparameters(_checks.POSITIVE, clipping_threshold=clipping_threshold)
        own["threshold"] = clipping_threshold
    smallest = min_dim_size_to_factor if factored else math.inf
    optimizer = from_rule(
        layerwise.factored(
            layerwise.adafactor, layerwise.largest_axes, smallest, mean=momentum is not None
        ),
        1.0 if learning_rate is None else learning_rate,
        weight_decay_rate if weight_decay is None else weight_decay,
        either_mask(weight_decay_mask, mask),
        multipliers,
        state_precision,
        cautious_decay=cautious_decay,
        **own,
    )
    return optimizer if momentum is None else with_dtype(optimizer, "m", dtype_momentum)
