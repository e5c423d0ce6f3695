"""The adaptive rules without a learning rate, for the middle of a chain.

Each gives its optimizer's step at η = −1, so that it points along the gradient, as optax's do. Put
it in an `sgdx.chain` that ends with `optax.scale_by_learning_rate`. The optimizer of the same name
has the moments' formulas and the paper.
"""

from jax.typing import DTypeLike

from sgdx.engine.optimizer import Direction
from sgdx.engine.scalars import Hyperparameter
from sgdx.optimizers import elementwise
from sgdx.optimizers.factory import direction_of
from sgdx.state.storage import Precision


def scale_by_adagrad(
    eps: Hyperparameter = 1e-8, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `adagrad`: g / √(G + ε).

    The arguments are as for that optimizer.

    >>> link = scale_by_adagrad()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    1.000
    """
    return direction_of(elementwise.adagrad(1.0, eps=eps, state_precision=state_precision))


def scale_by_adadelta(
    rho: Hyperparameter = 0.9, eps: Hyperparameter = 1e-6, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `adadelta`: g √(D + ε) / √(E + ε).

    The arguments are as for that optimizer.

    >>> link = scale_by_adadelta()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    0.003
    """
    return direction_of(elementwise.adadelta(1.0, rho, eps, state_precision=state_precision))


def scale_by_rmsprop(
    decay: Hyperparameter = 0.9, eps: Hyperparameter = 1e-8, *, state_precision: Precision = "auto"
) -> Direction:
    """The direction of `rmsprop`: g / √(E + ε).

    The arguments are as for that optimizer.

    >>> link = scale_by_rmsprop()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    3.162
    """
    return direction_of(elementwise.rmsprop(1.0, decay, eps, state_precision=state_precision))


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
    """The direction of `adam`: m̂ / (√v̂ + ε).

    The arguments are as for that optimizer.

    >>> link = scale_by_adam()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    1.000
    """
    optimizer = elementwise.adam(
        1.0, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, state_precision=state_precision
    )
    return direction_of(optimizer)


def scale_by_adamax(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `adamax`: m̂ / (u + ε).

    The arguments are as for that optimizer.

    >>> link = scale_by_adamax()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    1.000
    """
    return direction_of(elementwise.adamax(1.0, b1, b2, eps, state_precision=state_precision))


def scale_by_nadam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    schedule_decay: Hyperparameter = 0.004,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `nadam`: [(1 − μₜ)g / (1 − Πₜ) + μₜ₊₁m / (1 − Πₜ₊₁)] / (√v̂ + ε).

    The arguments are as for that optimizer.

    >>> link = scale_by_nadam()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    1.310
    """
    optimizer = elementwise.nadam(
        *(1.0, b1, b2, eps, eps_root, mu_dtype),
        schedule_decay=schedule_decay,
        state_precision=state_precision,
    )
    return direction_of(optimizer)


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
    """The direction of `amsgrad`: m̂ / (√v_max + ε).

    The arguments are as for that optimizer.

    >>> link = scale_by_amsgrad()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    1.000
    """
    optimizer = elementwise.amsgrad(
        *(1.0, b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        state_precision=state_precision,
    )
    return direction_of(optimizer)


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
    """The direction of `radam`: rₜm̂ / (√v̂ + ε), or m̂ at first.

    The arguments are as for that optimizer.

    >>> link = scale_by_radam()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    2.000
    """
    optimizer = elementwise.radam(
        1.0, b1, b2, eps, eps_root, threshold, nesterov=nesterov, state_precision=state_precision
    )
    return direction_of(optimizer)


def scale_by_lion(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    state_precision: Precision = "auto",
) -> Direction:
    """The direction of `lion`: sign(β₁m + (1 − β₁)g).

    The arguments are as for that optimizer.

    >>> link = scale_by_lion()
    >>> print(f"{link.update(2.0, link.init(1.0))[0]:.3f}")
    1.000
    """
    return direction_of(elementwise.lion(1.0, b1, b2, mu_dtype, state_precision=state_precision))
