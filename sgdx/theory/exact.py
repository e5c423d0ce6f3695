"""Constants that hold everywhere, for linear models. They form a features × features matrix."""

import numpy as np
from numpy.typing import ArrayLike

from sgdx.theory.arguments import at_least
from sgdx.theory.constants import Constants


def least_squares(features: ArrayLike, targets: ArrayLike, l2: float = 0.0) -> Constants:
    """Global constants for the mean of ½(xᵀw − y)², plus ½·l2·‖w‖².

    L and c are the Hessian's extreme eigenvalues. M is the variance at the minimum and M_V its
    fastest growth with ‖∇f‖², both times the same 1 + ρ ≤ 2, which covers their cross term.

    >>> constants = least_squares([[2.0, 0.0], [0.0, 1.0]], [1.0, 1.0])
    >>> constants.L, constants.c
    (2.0, 0.5)
    """
    x, y = _matrix(features), np.asarray(targets, float)
    if y.shape != x.shape[:1] or not np.isfinite(y).all():
        raise ValueError(f"targets must be {len(x)} finite numbers, got shape {y.shape}")
    moments, axes = np.linalg.eigh(x.T @ x / len(x))
    moments[moments < moments[-1] * len(moments) * np.finfo(float).eps] = 0.0
    curvatures = moments + at_least(0, "l2", l2)
    x = x @ axes  # Every Hessian below is now diagonal.
    inverse = np.divide(1, curvatures, out=np.zeros_like(curvatures), where=curvatures > 0)
    residuals = x @ (inverse * (y @ x) / len(x)) - y
    gradients = x * residuals[:, None]
    noise = gradients - gradients.mean(0)

    # With u = ∇f(w), the variance at w is exactly floor + 2·crossᵀu + uᵀ·growth·u.
    floor = np.mean(np.sum(noise**2, 1))
    cross = inverse * (np.sum(x * noise, 1) @ x) / len(x)
    fourth = (x.T * np.sum(x**2, 1)) @ x / len(x)
    growth = (fourth - np.diag(moments**2)) * np.outer(inverse, inverse)
    slope = max(np.linalg.eigvalsh(growth)[-1], 0.0)
    rho = min(np.linalg.norm(cross) / np.sqrt(floor * slope), 1.0) if floor * slope > 0 else 0.0
    return Constants(curvatures[-1], curvatures[0], (1 + rho) * floor, (1 + rho) * slope)


def logistic_regression(features: ArrayLike, l2: float, *, softmax: bool = False) -> Constants:
    """Global constants for the mean cross-entropy of a linear model, plus ½·l2·‖w‖².

    With λ the largest eigenvalue of E[xxᵀ]: L = λ/4 + l2, c = l2, M = E‖x‖² and M_V = 0, whatever
    the labels. With `softmax` (one weight vector a class), L = λ/2 + l2 and M = 2E‖x‖². An
    intercept counts as a feature that is always 1, and must be penalised like the others.

    >>> logistic_regression([[2.0, 0.0], [0.0, 1.0]], l2=0.25)
    Constants(L=0.75, c=0.25, M=2.5, M_V=0.0, mu=1.0, mu_G=1.0)
    """
    x, l2 = _matrix(features), at_least(0, "l2", l2)
    moments = np.linalg.eigvalsh(x.T @ x / len(x))
    scale = 2 if softmax else 1
    return Constants(scale * moments[-1] / 4 + l2, l2, scale * moments.sum(), 0.0)


def _matrix(features: ArrayLike) -> np.ndarray:
    x = np.asarray(features, float)
    if x.ndim != 2 or x.size == 0 or not np.isfinite(x).all():
        raise ValueError(f"features must be a finite examples × features matrix, got {x.shape}")
    return x
