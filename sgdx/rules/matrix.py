"""The rules that treat a weight as a matrix. `g` has a row for each input."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from sgdx._trees import promoted
from sgdx.rules.arithmetic import adam, nadam
from sgdx.rules.orthogonal import (
    POLAR_EXPRESS,
    Orthogonalizing,
    adjoint,
    normalized,
    orthogonalize,
    orthonormal_columns,
    product,
    symmetric,
)
from sgdx.rules.rule import Decay, Moments, Rule, Shape, sqrt, square

# SOAP's bases start from the identity, so they are refreshed at each of its first steps.
_SETTLING_STEPS = 10
# The most that SOAP steps, in units of the rate. Adam goes further only when the gradients jump.
_LARGEST_RMS = 1.4


@dataclasses.dataclass(frozen=True)
class _Muon(Orthogonalizing):
    __name__ = "muon"

    def __call__(self, g: Array, s: Moments, momentum: Decay, nesterov: bool) -> Array:
        s.m = momentum.average(s.m, g)
        return momentum.average(s.m, g) if nesterov else s.m

    def on_matrix(self, x: Array, s: Moments, values: Mapping[str, Array]) -> Array:
        x = orthogonalize(normalized(x, to=1 / 1.01), POLAR_EXPRESS)
        # The elements then have a root mean square of 0.2, as is typical of AdamW's.
        return 0.2 * math.sqrt(max(x.shape)) * x.astype(promoted(jnp.float32, x.dtype))


muon = _Muon()


def soap(
    g: Array,
    s: Moments,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    shampoo_beta: Decay,
    refresh_every: Array,
    nesterov: bool,
    t: Array,
) -> Array:
    # Refresh before this gradient is accumulated. Bases fitted to a gradient of low rank would put
    # all of it, and the momentum, in directions where v is still about 0.
    is_due = (t <= _SETTLING_STEPS) | (t % refresh_every == 0)
    refresh = functools.partial(_refreshed, s.L, s.R, b1.correction**2 / b2.correction)
    s.A, s.B, s.m, s.v = lax.cond(is_due, refresh, lambda *old: old, s.A, s.B, s.m, s.v)
    s.L = _accumulated(s.L, g, shampoo_beta)
    s.R = _accumulated(s.R, adjoint(g), shampoo_beta)
    rotated = _between(adjoint(s.A), g, s.B)
    u = (nadam if nesterov else adam)(rotated, s, jnp.ones_like(lr), b1, b2, eps)
    u = u / jnp.maximum(1, sqrt(square(u).mean()) / _LARGEST_RMS)
    return lr * _between(s.A, u, adjoint(s.B))


def _refreshed(
    L: Array, R: Array, debias: Array, A: Array, B: Array, m: Array, v: Array
) -> tuple[Array, ...]:
    """New bases, with Adam's moments carried into them."""
    (new_A, rows), (new_B, columns) = _power_step(L, A), _power_step(R, B)
    m = _between(adjoint(new_A), _between(A, m, adjoint(B)), new_B)
    # v is only reordered, not rotated, so it may be too small for m. But v̂ ≥ m̂² always holds.
    return new_A, new_B, m, jnp.maximum(v[rows][:, columns], debias * square(m))


def _power_step(covariance: Array, basis: Array) -> tuple[Array, Array | slice]:
    """A step of orthogonal iteration, and the order in which it took the old basis's columns."""
    if _is_left_out(basis):
        return basis, slice(None)
    basis = jnp.where(basis.any(), basis, jnp.eye(len(basis), dtype=basis.dtype))
    image = product(covariance, basis)
    order = jnp.argsort(-jnp.sum(basis.conj() * image, axis=0).real)
    return orthonormal_columns(image[:, order]), order


def _accumulated(covariance: Array, g: Array, beta: Decay) -> Array:
    return covariance if _is_left_out(covariance) else beta.average(covariance, symmetric(g, g))


def _between(left: Array, x: Array, right: Array) -> Array:
    x = x if _is_left_out(left) else product(left, x)
    return x if _is_left_out(right) else product(x, right)


def _is_left_out(side: Array) -> bool:
    """A side that is not rotated has 1 x 1 placeholders, since Orbax refuses empty arrays."""
    return len(side) == 1


@dataclasses.dataclass(frozen=True)
class _Side:
    """The shape of one side's covariance and basis."""

    axis: int
    longest: int

    def __call__(self, shape: Shape) -> Shape:
        return (shape[self.axis],) * 2 if shape[self.axis] <= self.longest else (1, 1)


def soap_rule(longest: int) -> Rule:
    """SOAP, leaving any side longer than `longest` unrotated."""
    rows, columns = _Side(0, longest), _Side(1, longest)
    return Rule(
        soap,
        {"m": "signed", "v": "square", "L": "signed", "R": "signed", "A": "signed", "B": "signed"},
        ("b1", "b2", "shampoo_beta"),
        shapes={"L": rows, "R": columns, "A": rows, "B": columns},
        scope="matrix",
    )


MUON = Rule(muon, {"m": "signed"}, ("momentum",), scope="matrix")
