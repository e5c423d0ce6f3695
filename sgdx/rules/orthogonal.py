"""Matrix products for the matrix rules, and the iteration that makes a matrix orthogonal."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from sgdx.rules.rule import Moments, sqrt, square

# (a, b, c) for each step of X ← aX + b(XXᵀ)X + c(XXᵀ)²X.
Coefficients: TypeAlias = Sequence[Sequence[float]]

# Amsel, Persson, Musco and Gower (2025). Singular values in [1e-3, 1] end in [0.86, 1.13].
POLAR_EXPRESS = (
    (8.237312490496, -23.157747414558, 16.680568411446),
    (4.082441999065, -2.893047735333, 0.525284925698),
    (3.926347992255, -2.854746803477, 0.531802242289),
    (3.298218713309, -2.424541981027, 0.486320083588),
    (2.297036943455, -1.636625581259, 0.400262845595),
)
# Below this many rows, saving a quarter of a symmetric product costs more than it gains.
_HALVE_FROM = 256
# The values of `jax_default_matmul_precision` that are finer than these rules need.
_ABOVE_HIGH = {"highest", "float32", "F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3"}
_ABOVE_HIGH |= {"BF16_BF16_F32_X6", "BF16_BF16_F32_X9"}


class Orthogonalizing(abc.ABC):
    """A rule's function in two parts, so that on a mesh its momentum need not travel.

    The call is elementwise: it updates the moments that are shaped like the weight, and returns a
    direction. It names all the hyperparameters, those of `on_matrix` too. `on_matrix` updates the
    moments that have shapes of their own. The step is −lr · `on_matrix(direction)`.
    """

    __call__: Callable[..., Array]

    @abc.abstractmethod
    def on_matrix(self, x: Array, s: Moments, values: Mapping[str, Any]) -> Array:
        """From one matrix of the direction, in the type `iterates_in`, and the hyperparameters."""

    def iterates_in(self, dtype: np.dtype) -> np.dtype:
        """The type of the iteration, given that of the other arithmetic."""
        is_faster = dtype == np.float32 and jax.default_backend() != "cpu"
        return np.dtype(jnp.bfloat16) if is_faster and not _wants_full_precision() else dtype


def _wants_full_precision() -> bool:
    return jax.config.values["jax_default_matmul_precision"] in _ABOVE_HIGH


def product(*matrices: Array) -> Array:
    """From left to right. A TPU's default precision is bfloat16, too coarse for these rules."""
    precision = None if _wants_full_precision() else "high"
    return functools.reduce(functools.partial(jnp.matmul, precision=precision), matrices)


def adjoint(x: Array) -> Array:
    return x.T.conj()


def symmetric(x: Array, y: Array) -> Array:
    """XYᵀ when that is known to be symmetric: its lower left block is copied, not computed."""
    if len(x) < _HALVE_FROM:
        return product(x, adjoint(y))
    half = len(x) // 2
    top, corner = product(x[:half], adjoint(y)), product(x[half:], adjoint(y[half:]))
    return jnp.block([[top], [adjoint(top[:, half:]), corner]])


def orthonormal_columns(x: Array) -> Array:
    """The Q of a QR decomposition. It counts as a constant, as it has no derivative at low rank."""

    def q(x: Array) -> Array:
        return jnp.linalg.qr(x).Q

    # On a CPU, batched decompositions wait for the thread pool from inside it, and can deadlock.
    in_turn = jax.custom_batching.sequential_vmap(q)
    # XLA's own QR, which a TPU uses, squares the columns as they are, and may underflow.
    columns = lax.stop_gradient(x / _largest(x, axis=0))
    return (in_turn if jax.default_backend() == "cpu" else q)(columns)


def normalized(x: Array, floor: ArrayLike = 0.0, eps: ArrayLike = 0.0, to: float = 1.0) -> Array:
    """to · x / (max(‖x‖, floor) + eps), for x of any size. Zeros stay zeros."""
    if x.dtype == jnp.bfloat16:
        return normalized(x.astype(jnp.float32), floor, eps, to).astype(x.dtype)
    unit = _largest(x)
    x = x / unit
    norm = jnp.maximum(sqrt(square(x).sum()), floor / unit.real) + eps / unit.real
    return x / jnp.where(norm == 0, 1, norm / to)


def _largest(x: Array, axis: int | None = None) -> Array:
    """A divisor after which the squares of x neither overflow nor underflow."""
    largest, tiny = abs(x).max(axis, keepdims=True, initial=0), jnp.finfo(x.dtype).tiny
    # XLA may multiply by the reciprocal, which must be a normal number too.
    return lax.stop_gradient(jnp.clip(largest, tiny, 1 / tiny)).astype(x.dtype)


def orthogonalize(x: Array, coefficients: Coefficients) -> Array:
    """Newton-Schulz steps, which move singular values in (0, 1] towards 1."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T, coefficients).T
    if x.dtype == jnp.bfloat16:
        # A loop is compiled once, and XLA cannot keep float32 copies from one turn to the next.
        return lax.scan(_bfloat16_step, x, jnp.array(coefficients, jnp.float32))[0]
    # The Gram form saves work on a wide matrix. Rounding gives XXᵀ negative eigenvalues, which
    # the steps magnify, so it starts afresh after two steps and then after every three.
    is_wide = x.shape[1] >= 1.5 * x.shape[0]
    starts = [0, *range(2, len(coefficients), 3)] if is_wide else range(len(coefficients))
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        x = product(_factor(symmetric(x, x), coefficients[start:end]), x)
    return x


def _bfloat16_step(x: Array, coefficients: Array) -> tuple[Array, None]:
    """The plain form, as bfloat16 is too coarse for the Gram form."""
    a, b, c = coefficients
    times = functools.partial(jnp.matmul, precision="default", preferred_element_type=jnp.float32)
    gram = times(x, x.T).astype(x.dtype)
    terms = (b * gram.astype(jnp.float32) + c * times(gram, gram)).astype(x.dtype)
    # In float32 this product would be the step's largest temporary.
    change = jnp.matmul(terms, x, precision="default")
    return (a * x.astype(jnp.float32) + change.astype(jnp.float32)).astype(x.dtype), None


def _factor(gram: Array, coefficients: Coefficients) -> Array:
    """What some steps multiply X by. Polynomials in XXᵀ commute, so all is symmetric."""
    (a, b, c), *rest = coefficients
    factor = a * jnp.eye(len(gram), dtype=gram.dtype) + b * gram + c * symmetric(gram, gram)
    if not rest:
        return factor
    return symmetric(factor, _factor(symmetric(symmetric(factor, gram), factor), rest))
