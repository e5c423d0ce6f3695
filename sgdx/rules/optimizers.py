"""The optimizers. η is the learning rate, g the gradient and θ a weight; moments start at zero.

Each spells out the keywords of `from_rule`, for editors and `optax.inject_hyperparams` to see.
"""

from sgdx._trees import PyTree
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.rules import arithmetic
from sgdx.rules.factory import LearningRate, from_rule
from sgdx.schedules import nadam_momentum
from sgdx.state.storage import Precision


def sgd(
    learning_rate: LearningRate,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Gradient descent: θ ← θ − ηg.

    The keywords, which every optimizer has, are described at `from_rule`.

    >>> opt = sgd(0.25)
    >>> state, w = opt.step(2.0, opt.init(1.0), 1.0)
    >>> print(w, state.count)
    0.5 1
    """
    return from_rule(
        arithmetic.SGD, learning_rate, weight_decay, mask, multipliers, state_precision
    )


def momentum(
    learning_rate: LearningRate,
    momentum: Hyperparameter = 0.9,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Momentum (Polyak, 1964), with the rate inside the velocity.

    v ← γv + ηg;  θ ← θ − v
    """
    return from_rule(
        arithmetic.MOMENTUM,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        momentum=momentum,
    )


def nesterov(
    learning_rate: LearningRate,
    momentum: Hyperparameter = 0.9,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Nesterov's accelerated gradient (1983).

    v ← γv + η∇f(θ − γv);  θ ← θ − v

    The weights that you hold are the look-ahead point θ − γv, where the gradient is taken.
    `eval_params` gives θ.
    """
    return from_rule(
        arithmetic.NESTEROV,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        momentum=momentum,
    )


def adagrad(
    learning_rate: LearningRate = 0.01,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Adagrad (Duchi, Hazan and Singer, 2011).

    G ← G + g²;  θ ← θ − ηg / √(G + ε)
    """
    return from_rule(
        arithmetic.ADAGRAD, learning_rate, weight_decay, mask, multipliers, state_precision, eps=eps
    )


def adadelta(
    learning_rate: LearningRate = 1.0,
    rho: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-6,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Adadelta (Zeiler, 2012).

    E ← ρE + (1 − ρ)g²;  Δ = −g √(D + ε) / √(E + ε);  D ← ρD + (1 − ρ)Δ²;  θ ← θ + ηΔ
    """
    return from_rule(
        arithmetic.ADADELTA,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        rho=rho,
        eps=eps,
    )


def rmsprop(
    learning_rate: LearningRate = 1e-3,
    decay: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """RMSprop (Tieleman and Hinton, 2012), with `decay` as ρ.

    E ← ρE + (1 − ρ)g²;  θ ← θ − ηg / √(E + ε)
    """
    return from_rule(
        arithmetic.RMSPROP,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        decay=decay,
        eps=eps,
    )


def adam(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Adam (Kingma and Ba, 2015).

    m ← β₁m + (1 − β₁)g;  v ← β₂v + (1 − β₂)g²;  θ ← θ − ηm̂ / (√v̂ + ε)

    m̂ is m / (1 − β₁ᵗ) and v̂ is v / (1 − β₂ᵗ); under a schedule, βᵗ is the product of the βs used.
    """
    return from_rule(
        arithmetic.ADAM,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        b1=b1,
        b2=b2,
        eps=eps,
    )


def adamw(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = 1e-4,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """AdamW (Loshchilov and Hutter, 2019): `adam`, and θ ← θ − ηλθ with λ = `weight_decay`."""
    return from_rule(
        arithmetic.ADAM,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        b1=b1,
        b2=b2,
        eps=eps,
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
) -> Optimizer:
    """Adamax (Kingma and Ba, 2015), with m̂ as in `adam`.

    u ← max(β₂u, |g|);  θ ← θ − ηm̂ / (u + ε)
    """
    return from_rule(
        arithmetic.ADAMAX,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        b1=b1,
        b2=b2,
        eps=eps,
    )


def nadam(
    learning_rate: LearningRate = 2e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    schedule_decay: Hyperparameter = 0.004,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Nadam (Dozat, 2016) with its momentum schedule; v̂ is as in `adam`, ψ is `schedule_decay`.

    μₜ = β₁(1 − ½·0.96^(ψt));  Πₜ = μ₁⋯μₜ;  m ← μₜm + (1 − μₜ)g
    θ ← θ − η[(1 − μₜ)g / (1 − Πₜ) + μₜ₊₁m / (1 − Πₜ₊₁)] / (√v̂ + ε)
    """
    mu = nadam_momentum(b1, schedule_decay)
    return from_rule(
        arithmetic.NADAM,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        mu=mu,
        b2=b2,
        eps=eps,
    )


def nadamw(
    learning_rate: LearningRate = 2e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    schedule_decay: Hyperparameter = 0.004,
    *,
    weight_decay: Hyperparameter | None = 1e-4,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """`nadam`, and θ ← θ − ηλθ with λ = `weight_decay`."""
    mu = nadam_momentum(b1, schedule_decay)
    return from_rule(
        arithmetic.NADAM,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        mu=mu,
        b2=b2,
        eps=eps,
    )


def amsgrad(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """AMSGrad (Reddi, Kale and Kumar, 2018) on the corrected moments of `adam`, as in optax.

    v_max ← max(v_max, v̂);  θ ← θ − ηm̂ / (√v_max + ε)
    """
    return from_rule(
        arithmetic.AMSGRAD,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        b1=b1,
        b2=b2,
        eps=eps,
    )


def radam(
    learning_rate: LearningRate = 1e-3,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Rectified Adam (Liu et al., 2020): the step of `adam` times rₜ once ρₜ ≥ 5, and −ηm̂ before.

    ρ∞ = 2 / (1 − β₂) − 1;  ρₜ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
    rₜ = √[(ρₜ − 4)(ρₜ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρₜ)]
    """
    return from_rule(
        arithmetic.RADAM,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        b1=b1,
        b2=b2,
        eps=eps,
    )


def lion(
    learning_rate: LearningRate = 1e-4,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    *,
    weight_decay: Hyperparameter | None = 1e-3,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Optimizer:
    """Lion (Chen et al., 2023), with optax's default weight decay λ.

    θ ← θ − η[sign(β₁m + (1 − β₁)g) + λθ];  m ← β₂m + (1 − β₂)g
    """
    return from_rule(
        arithmetic.LION,
        learning_rate,
        weight_decay,
        mask,
        multipliers,
        state_precision,
        b1=b1,
        b2=b2,
    )
