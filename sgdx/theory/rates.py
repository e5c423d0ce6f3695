"""Name the rate at which an observed error sequence converges."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_FEWEST = 4
# An error this far below the largest may be rounding noise.
_ROUNDING = 1e-6
# How the slope of log(error) changes from the second quarter to the second half: 0.5 for a power
# law, 1 for a geometric sequence, and above 1.15 for 1/k!.
_SLOWING, _QUICKENING = 0.8, 1.1
_QUADRATIC_ORDER = 1.85


class Rate(NamedTuple):
    """A kind of convergence, and its fitted `rate`.

    The rate is p in εₖ ∝ k⁻ᵖ if sublinear, r in εₖ ∝ rᵏ if linear, and the order q in
    εₖ₊₁ ∝ εₖ^q if superlinear or quadratic (which stands for any order from about 2 up).
    """

    kind: Literal["sublinear", "linear", "superlinear", "quadratic"]
    rate: float


def classify_rate(errors: ArrayLike) -> Rate:
    """Classify errors ε₁, ε₂, ..., one an iteration, by their last three quarters.

    A tail that has reached zero or rounding noise is left out. Average a stochastic method's
    errors over many runs first.

    >>> kind, rate = classify_rate([0.8**k for k in range(40)])
    >>> kind, round(rate, 3)
    ('linear', 0.8)
    """
    logs = np.log(_before_the_floor(errors))
    last = len(logs) - 1
    middle = last // 2
    early, late = np.arange(last // 4, middle + 1), np.arange(middle, last + 1)
    early_slope, late_slope = (np.polyfit(k, logs[k], 1)[0] for k in (early, late))
    drops = -np.diff(logs[middle:])
    if late_slope < _QUICKENING * early_slope and (drops > 0).all():
        order = float(drops[-1] / drops[-2])
        return Rate("quadratic" if order >= _QUADRATIC_ORDER else "superlinear", order)
    # If the fall is smaller than the noise, the errors are on a plateau, whatever the slopes say.
    falling = logs[early].mean() - logs[late].mean() > 2 * np.std(logs[late] - late_slope * late)
    if falling and late_slope < _SLOWING * early_slope < 0:
        return Rate("linear", float(np.exp(late_slope)))
    tail = np.arange(last // 4, last + 1)
    return Rate("sublinear", float(-np.polyfit(np.log(tail + 1), logs[tail], 1)[0]))


def _before_the_floor(errors: ArrayLike) -> np.ndarray:
    values = np.asarray(errors, float)
    if values.ndim != 1 or len(values) < _FEWEST or not np.isfinite(values).all():
        raise ValueError(f"errors must be a sequence of at least {_FEWEST} finite numbers")
    noise = _ROUNDING * values.max()
    if values.min() < -noise:
        raise ValueError(f"errors must not be negative, got {values.min():g}")
    if values[-1] >= values[0]:
        raise ValueError(f"errors do not converge: they go from {values[0]:g} to {values[-1]:g}")
    values = values[np.logical_and.accumulate(values > 0)]
    if len(values) < _FEWEST:
        raise ValueError(f"errors reach zero after {len(values)} values; a rate needs {_FEWEST}")
    if values.min() > noise:
        return values
    return values[: max(_FEWEST, int(np.argmax(values <= 4 * values.min())))]
