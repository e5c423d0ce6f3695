"""The curvature and the noise at one point."""

from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize

from sgdx._trees import PyTree
from sgdx.theory.flat_loss import FlatLoss
from sgdx.theory.lanczos import Eigenpair, extreme_eigenpairs
from sgdx.theory.response import Response
from sgdx.training.stacking import examples_in

_AHEAD_ITERATIONS = 20


class Scaled(NamedTuple):
    """A loss near a point, in the coordinates in which an optimizer has a rate of 1."""

    flat: FlatLoss
    data: PyTree
    point: np.ndarray
    response: Response

    def hessian(self, direction: np.ndarray) -> np.ndarray:
        """D^½ H D^½ times a vector, for the preconditioner D. It has DH's eigenvalues."""
        root = np.sqrt(self.response.scales)
        return root * self.flat.finite_derivatives(self.data, self.point, root * direction)[2]

    def noise(
        self, direction: np.ndarray, draws: int, rng: np.random.Generator
    ) -> list[list[np.ndarray]]:
        """Draws of the noise in the gradient and in `hessian(direction)`, up to a common factor.

        Each is the difference between a bootstrap sample of the data and the data themselves.
        """
        unscaled, root = np.sqrt(self.response.scales) * direction, np.sqrt(self.response.rates)
        means = self.flat.derivatives(self.data, self.point, unscaled)[1:]
        count = examples_in(self.data)

        def draw(rows: np.ndarray) -> list[np.ndarray]:
            sample = jax.tree.map(lambda leaf: leaf[rows], self.data)
            own = self.flat.derivatives(sample, self.point, unscaled)[1:]
            return [root * (x - mean) for x, mean in zip(own, means, strict=True)]

        return list(map(draw, rng.integers(count, size=(draws, count))))


class Measurement(NamedTuple):
    """The constants at one point. Here M is the whole variance of one example's gradient."""

    L: float
    c: float
    M: float
    M_V: float
    point: np.ndarray
    loss: float
    squared_gradient: float
    sharpest: Eigenpair
    greatest: float  # the greatest eigenvalue, which is L unless −c is larger
    c_converged: bool


def measure(scaled: Scaled, rng: np.random.Generator, iterations: int) -> Measurement:
    flat, data, point, response = scaled
    start = rng.standard_normal(point.size).astype(flat.start.dtype)
    least, greatest = extreme_eigenpairs(scaled.hessian, start, iterations)
    sharpest = max(greatest, least, key=lambda pair: abs(pair.value))
    direction = np.sqrt(response.scales) * sharpest.vector
    loss, gradient, _, *variances = flat.statistics(data, point, direction)
    squared, M, growth = (
        float(np.sum(response.rates * x, dtype=float))
        for x in (np.square(gradient, dtype=float), *variances)
    )
    L = abs(sharpest.value)
    M_V = growth / L**2 if L else 0.0
    return Measurement(
        L, least.value, M, M_V, point, loss, squared, sharpest, greatest.value, least.converged
    )


def look_ahead(scaled: Scaled, rng: np.random.Generator) -> Measurement | None:
    """Measure where a short descent ends, unless the loss is flat or unbounded there."""

    def value_and_grad(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, _ = scaled.flat.derivatives(scaled.data, point, scaled.point)
        return value.item(), gradient.astype(float)

    # With tolerances of zero, how far the descent goes does not depend on the loss's scale.
    options = {"maxiter": _AHEAD_ITERATIONS, "maxfun": _AHEAD_ITERATIONS, "ftol": 0, "gtol": 0}
    start = scaled.point.astype(float)
    end = scipy.optimize.minimize(
        value_and_grad, start, jac=True, method="L-BFGS-B", options=options | {"maxcor": 5}
    )
    if not np.isfinite(end.fun):
        return None
    there = measure(scaled._replace(point=end.x), rng, _AHEAD_ITERATIONS)
    return there if there.L > 0 else None
