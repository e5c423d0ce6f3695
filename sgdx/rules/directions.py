"""The adaptive rules without a learning rate, for the middle of a chain.

Each gives its optimizer's step at η = −1, so that it points along the gradient, as optax's do. Put
it in an `sgdx.chain` that ends with `optax.scale_by_learning_rate`.
"""

from sgdx.engine.optimizer import Direction, Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.rules import optimizers
from sgdx.state.storage import Precision


def _direction_of(optimizer: Optimizer) -> Direction:
    return Direction(optimizer.settings._replace(learning_rate=None, weight_decay=None))


def scale_by_adagrad(
    eps: Hyperparameter = 1e-8, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `adagrad`: g / √(G + ε)."""
    return _direction_of(optimizers.adagrad(1.0, eps, state_precision=state_precision))


def scale_by_adadelta(
    rho: Hyperparameter = 0.9, eps: Hyperparameter = 1e-6, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `adadelta`: g √(D + ε) / √(E + ε)."""
    return _direction_of(optimizers.adadelta(1.0, rho, eps, state_precision=state_precision))


def scale_by_rmsprop(
    decay: Hyperparameter = 0.9, eps: Hyperparameter = 1e-8, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `rmsprop`: g / √(E + ε)."""
    return _direction_of(optimizers.rmsprop(1.0, decay, eps, state_precision=state_precision))


def scale_by_adam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `adam`: m̂ / (√v̂ + ε)."""
    return _direction_of(optimizers.adam(1.0, b1, b2, eps, state_precision=state_precision))


def scale_by_adamax(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `adamax`: m̂ / (u + ε)."""
    return _direction_of(optimizers.adamax(1.0, b1, b2, eps, state_precision=state_precision))


def scale_by_nadam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    schedule_decay: Hyperparameter = 0.004,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `nadam`: [(1 − μₜ)g / (1 − Πₜ) + μₜ₊₁m / (1 − Πₜ₊₁)] / (√v̂ + ε)."""
    return _direction_of(
        optimizers.nadam(1.0, b1, b2, eps, schedule_decay, state_precision=state_precision)
    )


def scale_by_amsgrad(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `amsgrad`: m̂ / (√v_max + ε)."""
    return _direction_of(optimizers.amsgrad(1.0, b1, b2, eps, state_precision=state_precision))


def scale_by_radam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `radam`: rₜm̂ / (√v̂ + ε), or m̂ at first."""
    return _direction_of(optimizers.radam(1.0, b1, b2, eps, state_precision=state_precision))


def scale_by_lion(
    b1: Hyperparameter = 0.9, b2: Hyperparameter = 0.99, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `lion`: sign(β₁m + (1 − β₁)g)."""
    return _direction_of(optimizers.lion(1.0, b1, b2, state_precision=state_precision))
