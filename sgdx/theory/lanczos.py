"""The extreme eigenvalues of a symmetric matrix that is known only by its products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]

_TOLERANCE = 0.01
_BASIS_BYTES = 2**27
_FEWEST_VECTORS = 8
# Stopping sooner could miss an eigenvector that is nearly orthogonal to the start.
_FEWEST_ITERATIONS = 20
_CHECK_EVERY = 5


class Eigenpair(NamedTuple):
    """If `converged`, an eigenvalue lies within 1% of `value`, or within rounding error of it."""

    value: float
    vector: np.ndarray
    converged: bool


def extreme_eigenpairs(product: Product, start: np.ndarray, iterations: int) -> list[Eigenpair]:
    """The least and the greatest eigenpair, from at most `iterations` + 2 products.

    A value that rounding cannot tell from zero is exactly zero.
    """
    values, vectors = _lanczos(product, start, iterations)
    # The recurrence's own residuals assume exact products, so measure the real ones.
    residuals = [
        np.linalg.norm(product(v) - float(x) * v) for x, v in zip(values, vectors, strict=True)
    ]
    converged = _has_converged(values, np.array(residuals), start.dtype)
    values = np.where(np.abs(values) > _resolution(values, start.dtype), values, 0.0)
    return list(map(Eigenpair, values.tolist(), vectors, converged.tolist()))


def spectral_weights(product: Product, start: np.ndarray, iterations: int) -> np.ndarray:
    """Two rows: eigenvalues, and how much of ‖start‖² lies near each. This is Gauss quadrature."""
    length = np.linalg.norm(start)
    basis, projected = [start / length], np.zeros((iterations, iterations))
    for size in range(1, iterations + 1):
        projected[size - 1, :size], vector = _orthogonalise(product(basis[-1]), np.stack(basis))
        if np.linalg.norm(vector) <= _resolution(projected, start.dtype):
            break
        basis.append(vector / np.linalg.norm(vector))
    values, mixes = np.linalg.eigh(projected[:size, :size], UPLO="L")
    return np.stack([values, (length * mixes[0]) ** 2])


def _lanczos(product: Product, start: np.ndarray, iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """Lanczos with full reorthogonalisation, and thick restarts to bound the basis's memory."""
    capacity = min(start.size, iterations, max(_FEWEST_VECTORS, _BASIS_BYTES // start.nbytes))
    basis = np.empty((capacity, start.size), start.dtype)
    projected = np.zeros((capacity, capacity))
    vector, size, ends = start / np.linalg.norm(start), 0, [0, -1]
    for iteration in range(1, iterations + 1):
        basis[size] = vector
        size += 1
        overlaps, vector = _orthogonalise(product(vector), basis[:size])
        projected[size - 1, :size] = overlaps
        length = np.linalg.norm(vector)
        exhausted = size == start.size or length <= _resolution(projected, start.dtype) / 8
        last = exhausted or iteration == iterations
        if last or size == capacity or iteration % _CHECK_EVERY == 0:
            values, mixes = np.linalg.eigh(projected[:size, :size], UPLO="L")
            converged = _has_converged(values[ends], length * np.abs(mixes[-1, ends]), start.dtype)
            if last or (iteration >= _FEWEST_ITERATIONS and converged.all()):
                break
        if size == capacity:
            keep = np.r_[: capacity // 4, -(capacity // 4) : 0]
            size = len(keep)
            basis[:size] = mixes[:, keep].T.astype(start.dtype) @ basis
            projected[:size, :size] = np.diag(values[keep])
        vector = vector / length
    return values[ends], mixes[:, ends].T.astype(start.dtype) @ basis[:size]


def _orthogonalise(vector: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates in the basis, and the remainder. It projects twice, to undo rounding error."""
    first = basis @ vector
    vector = vector - first @ basis
    second = basis @ vector
    return first + second, vector - second @ basis


def _resolution(values: np.ndarray, dtype: np.dtype) -> float:
    return float(8 * np.finfo(dtype).eps * np.abs(values).max())


def _has_converged(values: np.ndarray, residuals: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return residuals <= np.maximum(_TOLERANCE * np.abs(values), _resolution(values, dtype))
