import math

import numpy as np
import pytest

from sgdx.theory import classify_rate

K = np.arange(1, 201)
NOISE = np.exp(np.random.default_rng(0).normal(0, 0.2, K.size))


def root_errors(advance, dtype=float):
    """The errors of an iteration for √2, run on into rounding noise."""
    x = [dtype(4), dtype(3)]
    for _ in range(15):
        x.append(advance(x[-1], x[-2]))
    return [abs(float(value) - math.sqrt(2)) for value in x[1:]]


def newton(x, _):
    return (x + 2 / x) / 2


@pytest.mark.parametrize(
    ("errors", "kind", "rate"),
    [
        (1 / K, "sublinear", 1),
        (1 / K[:6], "sublinear", 1),
        (1e-9 / K**0.5, "sublinear", 0.5),
        (K**-4.0, "sublinear", 4),
        (NOISE / K**2, "sublinear", 2),
        (0.5 ** K[:4], "linear", 0.5),
        (0.99**K, "linear", 0.99),
        (0.9999**K, "linear", 0.9999),
        (0.9**K * NOISE, "linear", 0.9),
        (0.9**K * K, "linear", 0.9),
        (0.5**K + 1e-3 * 0.95**K, "linear", 0.95),
        (0.7**K + 1e-8 * NOISE, "linear", 0.7),
        (np.append(0.7 ** K[:40], [0, -1e-8, 1e-8]), "linear", 0.7),
        ([1 / math.factorial(k) for k in range(1, 30)], "superlinear", 1.01),
        (root_errors(lambda x, y: (x * y + 2) / (x + y)), "superlinear", 1.618),
        (0.5 ** (2.0 ** K[:12]), "quadratic", 2),
        (root_errors(newton), "quadratic", 2),
        (root_errors(newton, np.float32), "quadratic", 2),
    ],
)
def test_known_sequences(errors, kind, rate):
    assert classify_rate(errors) == (kind, pytest.approx(rate, rel=0.05))


@pytest.mark.parametrize("seed", range(20))
def test_a_noise_floor_is_sublinear(seed):
    floor = 1e-3 * np.exp(np.random.default_rng(seed).normal(0, 0.1, K.size))
    assert classify_rate(0.7**K + floor) == ("sublinear", pytest.approx(0, abs=0.1))


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ([1, 0.5], "at least 4"),
        ([1, 0.5, np.nan, 0.1], "finite"),
        ([1, 0.5, -0.2, 0.1], "negative"),
        (1.1**K, "do not converge"),
        ([1, 0, 0, 0], "reach zero"),
    ],
)
def test_bad_sequences_are_explained(errors, message):
    with pytest.raises(ValueError, match=message):
        classify_rate(errors)
