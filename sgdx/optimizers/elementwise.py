"""The optimizers. η is the learning rate, g the gradient and θ a weight; moments start at zero.

Each has its paper's arithmetic and defaults, and takes optax's arguments in optax's order. A
hyperparameter is a number or a schedule. The keywords of `from_rule` are spelled out, for editors
and `optax.inject_hyperparams` to see.
"""

from typing import Any

from jax.typing import ArrayLike, DTypeLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.optimizers.factory import (
    LearningRate,
    either_mask,
    from_rule,
    from_variant,
    keywords,
    with_dtype,
)
from sgdx.rules import arithmetic, variants
from sgdx.rules.variants import is_zero
from sgdx.schedules import nadam_momentum
from sgdx.state.storage import Precision


def sgd(
    learning_rate: LearningRate,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Gradient descent, with optax's momentum if you ask for it.

    θ ← θ − ηg, or with momentum  v ← γv + g;  θ ← θ − ηv

    The optimizers `momentum` and `nesterov` keep the rate inside the velocity instead, which makes
    a difference only when the rate changes.

    Args:
        momentum: γ, the share of the velocity that is kept.
        nesterov: whether the step is −η(g + γv), which looks a step ahead.
        accumulator_dtype: the type in which v is held, whatever `state_precision` says.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Robbins and Monro, "A Stochastic Approximation Method", 1951.

    >>> opt = sgd(0.25, momentum=0.9)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.500
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    if momentum is None:
        return from_rule(arithmetic.SGD, **shared)
    own = {"momentum": momentum, "nesterov": bool(nesterov)}
    return with_dtype(from_variant(variants.TRACE, **shared, **own), "v", accumulator_dtype)


def momentum(
    learning_rate: LearningRate,
    momentum: Hyperparameter = 0.9,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Momentum, with the rate inside the velocity.

    v ← γv + ηg;  θ ← θ − v

    Args:
        momentum: γ, the share of the velocity that is kept.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Polyak, "Some methods of speeding up the convergence of iteration methods", 1964.

    >>> opt = momentum(0.25)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.500
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return from_rule(arithmetic.MOMENTUM, **shared, momentum=momentum)


def nesterov(
    learning_rate: LearningRate,
    momentum: Hyperparameter = 0.9,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Nesterov's accelerated gradient.

    v ← γv + η∇f(θ − γv);  θ ← θ − v

    The weights that you hold are the look-ahead point θ − γv, where the gradient is taken.
    `eval_params` gives θ.

    Args:
        momentum: γ, the share of the velocity that is kept.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Nesterov, "A method of solving a convex programming problem with convergence rate O(1/k²)",
        1983.

    >>> opt = nesterov(0.25)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f} {opt.eval_params(state, w):.3f}")
    0.050 0.500
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return from_rule(arithmetic.NESTEROV, **shared, momentum=momentum)


def adagrad(
    learning_rate: LearningRate = 0.01,
    initial_accumulator_value: ArrayLike = 0.0,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Adagrad: each weight's rate falls with the sum of its squared gradients.

    G ← G + g²;  θ ← θ − ηg / √(G + ε)

    Args:
        initial_accumulator_value: the first value of G. optax's default is 0.1.
        eps: ε, which keeps the divisor above zero.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization", 2011.

    >>> opt = adagrad(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.900
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    initial = None if is_zero(initial_accumulator_value) else {"G": initial_accumulator_value}
    return from_rule(arithmetic.ADAGRAD, initial=initial, **shared, eps=eps)


def adadelta(
    learning_rate: LearningRate = 1.0,
    rho: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-6,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    weight_decay_mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Adadelta: the size of past steps takes the place of a rate.

    E ← ρE + (1 − ρ)g²;  Δ = −g √(D + ε) / √(E + ε);  D ← ρD + (1 − ρ)Δ²;  θ ← θ + ηΔ

    Args:
        rho: ρ, the decay rate of E and D.
        eps: ε, which sets the size of the first steps.
        weight_decay: λ: adds −ηλθ to each step. optax's Adadelta adds λθ to g instead.
        weight_decay_mask: optax's name for `mask`.
        learning_rate, mask, multipliers, state_precision, cautious_decay: as for `from_rule`.

    References:
        Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.

    >>> opt = adadelta()
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.997
    """
    mask = either_mask(weight_decay_mask, mask)
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return from_rule(arithmetic.ADADELTA, **shared, rho=rho, eps=eps)


def rmsprop(
    learning_rate: LearningRate = 1e-3,
    decay: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Hyperparameter | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """RMSprop: each gradient is divided by its recent size.

    E ← ρE + (1 − ρ)g²;  θ ← θ − ηg / √(E + ε)

    Args:
        decay: ρ, the decay rate of E.
        eps: ε, which keeps the divisor above zero.
        initial_scale: the first value of E.
        eps_in_sqrt: whether the divisor is √(E + ε), or √E + ε.
        centered: whether E is the variance of g, in place of its mean square (Graves, 2013).
        momentum: γ: the steps pass through a velocity, v ← γv + step.
        nesterov: whether that velocity looks a step ahead.
        bias_correction: whether E is corrected for its start at zero, as Adam's v is.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Tieleman and Hinton, lecture 6.5 of "Neural Networks for Machine Learning", 2012.

    >>> opt = rmsprop(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.684
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    initial = None if is_zero(initial_scale) else {"E": initial_scale}
    if eps_in_sqrt and is_zero(momentum) and not (centered or bias_correction):
        return from_rule(arithmetic.RMSPROP, initial=initial, **shared, decay=decay, eps=eps)
    _checks.check_hyperparameters(_checks.FRACTION if centered else _checks.DECAY, decay=decay)
    switches = map(bool, (centered, eps_in_sqrt, bias_correction, nesterov))
    rule, own = variants.rmsprop(decay, eps, momentum, *switches)
    return from_rule(rule, initial=initial, **shared, **own)


def adam(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Adam: the gradients' recent mean over their recent size.

    m ← β₁m + (1 − β₁)g;  v ← β₂v + (1 − β₂)g²;  θ ← θ − ηm̂ / (√v̂ + ε)

    m̂ is m / (1 − β₁ᵗ) and v̂ is v / (1 − β₂ᵗ); under a schedule, βᵗ is the product of the βs used.

    Args:
        b1: β₁, the decay rate of m.
        b2: β₂, the decay rate of v.
        eps: ε, which keeps the divisor above zero.
        eps_root: added under the square root, as in optax.
        mu_dtype: the type in which m is held, whatever `state_precision` says.
        nesterov: whether m̂ looks a step ahead, as in `nadam` but with no momentum schedule.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> opt = adam(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.900
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    own: dict[str, Any] = {"b1": b1, "b2": b2, "eps": eps}
    if is_zero(eps_root) and not nesterov:
        return with_dtype(from_rule(arithmetic.ADAM, **shared, **own), "m", mu_dtype)
    own |= {"eps_root": eps_root, "nesterov": bool(nesterov)}
    return with_dtype(from_rule(variants.ADAM, **shared, **own), "m", mu_dtype)


def adamw(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparameter | None = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = False,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """AdamW: `adam` with its weight decay on by default.

    The arguments are those of `adam`. The decay adds −ηλθ to each step.

    References:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> opt = adamw(0.1, weight_decay=0.5)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.850
    """
    return adam(
        *(learning_rate, b1, b2, eps, eps_root, mu_dtype),
        nesterov=nesterov,
        weight_decay=weight_decay,
        mask=mask,
        multipliers=multipliers,
        state_precision=state_precision,
        cautious_decay=cautious_decay,
    )


def adamax(
    learning_rate: LearningRate = 2e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Adamax: Adam with a decaying maximum for the gradients' size.

    m ← β₁m + (1 − β₁)g;  u ← max(β₂u, |g|);  θ ← θ − ηm̂ / (u + ε), with m̂ as in `adam`

    Args:
        b1: β₁, the decay rate of m.
        b2: β₂, the decay rate of u.
        eps: ε, which keeps the divisor above zero.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> opt = adamax(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.900
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return from_rule(arithmetic.ADAMAX, **shared, b1=b1, b2=b2, eps=eps)


def nadam(
    learning_rate: LearningRate = 2e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    schedule_decay: Hyperparameter = 0.004,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Nadam: Adam with Nesterov's look-ahead, and the momentum schedule that optax's lacks.

    μₜ = β₁(1 − ½·0.96^(ψt));  Πₜ = μ₁⋯μₜ;  m ← μₜm + (1 − μₜ)g;  v and v̂ are as in `adam`

    θ ← θ − η[(1 − μₜ)g / (1 − Πₜ) + μₜ₊₁m / (1 − Πₜ₊₁)] / (√v̂ + ε)

    Args:
        b1: β₁, the limit of the decay rate of m.
        b2: β₂, the decay rate of v.
        eps: ε, which keeps the divisor above zero.
        eps_root: added under the square root, as in optax.
        mu_dtype: the type in which m is held, whatever `state_precision` says.
        nesterov: False leaves out the look-ahead and its schedule, which gives `adam`.
        schedule_decay: ψ, how fast μₜ rises from β₁ / 2 to β₁.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

    >>> opt = nadam(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.869
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    own: dict[str, Any] = {"b2": b2, "eps": eps}
    own |= {"mu": nadam_momentum(b1, schedule_decay)} if nesterov else {"b1": b1}
    rule = arithmetic.NADAM if nesterov else arithmetic.ADAM
    if not is_zero(eps_root):
        rule = variants.ROOTED_NADAM if nesterov else variants.ADAM
        own["eps_root"] = eps_root
    return with_dtype(from_rule(rule, **shared, **own), "m", mu_dtype)


def nadamw(
    learning_rate: LearningRate = 2e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparameter | None = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = True,
    schedule_decay: Hyperparameter = 0.004,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """NadamW: `nadam` with its weight decay on by default.

    The arguments are those of `nadam`. The decay adds −ηλθ to each step.

    References:
        Dozat, "Incorporating Nesterov Momentum into Adam", 2016. Loshchilov and Hutter, "Decoupled
        Weight Decay Regularization", 2019.

    >>> opt = nadamw(0.1, weight_decay=0.5)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.819
    """
    return nadam(
        *(learning_rate, b1, b2, eps, eps_root, mu_dtype),
        nesterov=nesterov,
        schedule_decay=schedule_decay,
        weight_decay=weight_decay,
        mask=mask,
        multipliers=multipliers,
        state_precision=state_precision,
        cautious_decay=cautious_decay,
    )


def amsgrad(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """AMSGrad: Adam with a divisor that never falls.

    v_max ← max(v_max, v̂);  θ ← θ − ηm̂ / (√v_max + ε), with m̂ and v̂ as in `adam`

    Args:
        b1: β₁, the decay rate of m.
        b2: β₂, the decay rate of v.
        eps: ε, which keeps the divisor above zero.
        eps_root: added under the square root, as in optax.
        mu_dtype: the type in which m is held, whatever `state_precision` says.
        bias_correction_mu: whether the step uses m̂, or m.
        bias_correction_nu: whether v_max follows v̂, or v.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Reddi, Kale and Kumar, "On the Convergence of Adam and Beyond", 2018.

    >>> opt = amsgrad(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.900
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    own: dict[str, Any] = {"b1": b1, "b2": b2, "eps": eps}
    if is_zero(eps_root) and bias_correction_mu and bias_correction_nu:
        return with_dtype(from_rule(arithmetic.AMSGRAD, **shared, **own), "m", mu_dtype)
    own |= {"debias_m": bool(bias_correction_mu), "debias_v": bool(bias_correction_nu)}
    optimizer = from_rule(variants.OPTAX_AMSGRAD, **shared, eps_root=eps_root, **own)
    return with_dtype(optimizer, "m", mu_dtype)


def radam(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    threshold: Hyperparameter = 5.0,
    *,
    nesterov: bool = False,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Rectified Adam: the step of `adam` times rₜ once ρₜ ≥ `threshold`, and −ηm̂ before.

    ρ∞ = 2 / (1 − β₂) − 1;  ρₜ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)

    rₜ = √[(ρₜ − 4)(ρₜ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρₜ)]

    Args:
        b1: β₁, the decay rate of m.
        b2: β₂, the decay rate of v.
        eps: ε, which keeps the divisor above zero.
        eps_root: added under the square root, as in optax.
        threshold: the least ρₜ at which the step is adaptive.
        nesterov: whether m̂ looks a step ahead, as in `nadam` but with no momentum schedule.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

    >>> opt = radam(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.800
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    own: dict[str, Any] = {"b1": b1, "b2": b2, "eps": eps}
    if is_zero(eps_root) and isinstance(threshold, int | float) and threshold == 5 and not nesterov:
        return from_rule(arithmetic.RADAM, **shared, **own)
    own |= {"eps_root": eps_root, "eps_uncorrected": False, "nesterov": bool(nesterov)}
    return from_rule(variants.RADAM, **shared, threshold=threshold, **own)


def lion(
    learning_rate: LearningRate = 1e-4,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparameter | None = 1e-3,
    mask: PyTree = None,
    *,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Lion: steps of one size, with one moment. The default weight decay is optax's.

    θ ← θ − η[sign(β₁m + (1 − β₁)g) + λθ];  m ← β₂m + (1 − β₂)g

    Args:
        b1: β₁, the share of m in the step.
        b2: β₂, the decay rate of m.
        mu_dtype: the type in which m is held, whatever `state_precision` says.
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `from_rule`.

    References:
        Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.

    >>> opt = lion(0.1)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(f"{w:.3f}")
    0.900
    """
    shared = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return with_dtype(from_rule(arithmetic.LION, **shared, b1=b1, b2=b2), "m", mu_dtype)
