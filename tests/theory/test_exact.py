import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

from sgdx import theory

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2)) @ [[1, 0.5], [0, 0.3]] + 0.2
Y = X[:, 0] ** 2 + RNG.normal(size=40)


@pytest.mark.parametrize(("x", "l2"), [(X, 0), (X, 0.3), (np.c_[X, X[:, 0]], 0)])
def test_least_squares_constants_hold_everywhere_and_are_nearly_attained(x, l2):
    k = theory.least_squares(x, Y, l2)
    exact = np.linalg.eigvalsh(x.T @ x / len(x)) + l2
    assert_allclose([k.c, k.L], exact[[0, -1]], atol=1e-12)
    w = RNG.normal(size=(5000, x.shape[1])) * 10 ** RNG.uniform(-1, 2, (5000, 1))
    gradients = (w @ x.T - Y)[:, :, None] * x + l2 * w[:, None]
    ratios = gradients.var(1).sum(1) / (k.M + k.M_V * (gradients.mean(1) ** 2).sum(1))
    assert 0.85 < ratios.max() <= 1


def test_logistic_constants_hold_and_are_attained():
    k = theory.logistic_regression(X, 0.1)
    for w in RNG.normal(size=(50, 2)) * 3:
        p = expit(X @ w)
        least, greatest = np.linalg.eigvalsh((X.T * p * (1 - p)) @ X / 40) + 0.1
        assert k.c <= least and greatest <= k.L
        assert (X * (p - (Y > 1))[:, None]).var(0).sum() <= k.M
    assert_allclose(k.L, np.linalg.norm(X, 2) ** 2 / 40 / 4 + 0.1)


@pytest.mark.parametrize("multiclass", [False, True])
def test_logistic_noise_is_attained_when_every_example_is_confidently_wrong(multiclass):
    x = np.array([[2.0, 0], [-2, 0], [0, 1], [0, -1]])
    # With the labels all wrong, p − y is ±1 for each weight vector.
    errors = np.array([1, -1] if multiclass else [1])
    gradients = x[:, :, None] * errors
    assert gradients.var(0).sum() == theory.logistic_regression(x, 0, softmax=multiclass).M


def test_softmax_smoothness_is_attained_between_two_classes():
    p = softmax([0, 0, -50])
    hessian = np.kron(np.diag(p) - np.outer(p, p), X.T @ X / 40)
    k = theory.logistic_regression(X, 0.1, softmax=True)
    assert_allclose(k.L, np.linalg.eigvalsh(hessian)[-1] + 0.1)


def test_bad_input_is_explained():
    with pytest.raises(ValueError, match="targets must be 40"):
        theory.least_squares(X, Y[:, None])
    with pytest.raises(ValueError, match="features"):
        theory.logistic_regression(Y, 0.1)
    with pytest.raises(ValueError, match="l2"):
        theory.logistic_regression(X, -1)
