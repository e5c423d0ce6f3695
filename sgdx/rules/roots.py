"""The inverse root of a covariance, by matrix products alone."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from sgdx.rules.orthogonal import adjoint, normalized

# The share of a covariance's norm that is added to each eigenvalue. It bounds the condition number,
# so a fixed number of steps is enough.
DAMPING = 1e-4
_STEPS = 6


def _coefficients() -> list[tuple[float, float]]:
    """For each step, the (a, b) with which m ← (a − bm)⁴m raises the least eigenvalue most.

    Both ends of the eigenvalues' range go to the same value, and the peak between them goes to 1.
    """
    found, least = [], DAMPING / (1 + DAMPING)
    for _ in range(_STEPS):
        ratio = (1 - least ** (5 / 4)) / (1 - least ** (1 / 4))
        peak = ratio / 5
        b = 1 / (peak ** (1 / 4) * (ratio - peak))
        found.append((ratio * b, b))
        least *= (b * (ratio - least)) ** 4
    return found


def inverse_fourth_root(covariance: Array) -> Array:
    """(C / ‖C‖ + DAMPING · I)^(−1/4) to about 0.1%, by a coupled Newton iteration.

    The result is the identity if C is so far from positive semidefinite that the iteration fails.
    """
    # In TF32, rounding errors would exceed the damping and make eigenvalues negative.
    times = functools.partial(jnp.matmul, precision="highest")
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    *earlier, (a, b) = _coefficients()

    def step(carry: tuple[Array, Array], coefficients: Array) -> tuple[tuple[Array, Array], None]:
        # `rest` is root⁴ times the damped covariance, and tends to the identity.
        root, rest = carry
        factor = coefficients[0] * identity - coefficients[1] * rest
        squared = times(factor, factor)
        return (times(root, factor), times(times(squared, squared), rest)), None

    damped = (normalized(covariance) + DAMPING * identity) / (1 + DAMPING)
    root, rest = lax.scan(step, (identity, damped), jnp.array(earlier, covariance.dtype))[0]
    root = times(root, a * identity - b * rest)
    has_converged = (abs(rest - identity) < 1).all()
    return jnp.where(has_converged, (root + adjoint(root)) / 2, identity)
