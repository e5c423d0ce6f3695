"""NorMuon and Mousse: Muon, with each step reshaped by statistics of the earlier ones.

Their statistics come from the direction that Muon makes orthogonal, so on a mesh nothing more has
to travel. A matrix has a row for each input.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from sgdx._trees import promoted
from sgdx.rules.matrix import muon, soap_rule
from sgdx.rules.orthogonal import Orthogonalizing, adjoint, normalized, product, symmetric
from sgdx.rules.roots import inverse_fourth_root
from sgdx.rules.rule import Decay, Moments, Rule, Shape, sqrt, square

# Muon's step has a fixed size, so this need not follow the size of the gradients.
_NEURON_EPS = 1e-10


@dataclasses.dataclass(frozen=True)
class _NorMuon(Orthogonalizing):
    __name__ = "normuon"

    def __call__(
        self, g: Array, s: Moments, momentum: Decay, nesterov: bool, neuron_beta: Decay
    ) -> Array:
        return muon(g, s, momentum, nesterov)

    def on_matrix(self, x: Array, s: Moments, values: Mapping[str, Any]) -> Array:
        step = muon.on_matrix(x, s, values)
        s.v = values["neuron_beta"].average(s.v, square(step).mean(axis=0))
        return _as_long_as(step, step / (sqrt(s.v)[None] + _NEURON_EPS))


@dataclasses.dataclass(frozen=True)
class _Mousse(Orthogonalizing):
    __name__ = "mousse"

    def __call__(
        self,
        g: Array,
        s: Moments,
        momentum: Decay,
        nesterov: bool,
        shampoo_beta: Decay,
        refresh_every: Array,
    ) -> Array:
        return muon(g, s, momentum, nesterov)

    def on_matrix(self, x: Array, s: Moments, values: Mapping[str, Any]) -> Array:
        direction = normalized(x.astype(promoted(jnp.float32, x.dtype)))
        left, right = _times_left(s.A, direction), _times_right(direction, s.B)
        step = muon.on_matrix(_times_right(left, s.B).astype(x.dtype), s, values)
        step = _as_long_as(step, _times_right(_times_left(s.A, step), s.B))
        # As in KL-Shampoo, each side is measured after the other's root has been applied.
        beta, is_due = values["shampoo_beta"], _is_due(values["t"], values["refresh_every"])
        s.L, s.A = _advanced(s.L, s.A, right, beta, is_due)
        s.R, s.B = _advanced(s.R, s.B, adjoint(left), beta, is_due)
        return step


def _is_due(t: Array, refresh_every: Array) -> Array:
    """The first covariances change fast, so the roots are also found at steps 1, 2, 4, 8 and 16."""
    return (t == jnp.array([1, 2, 4, 8, 16], t.dtype)).any() | (t % refresh_every == 0)


def _advanced(
    covariance: Array, root: Array, x: Array, beta: Decay, is_due: Array
) -> tuple[Array, Array]:
    """One side's average of XXᵀ and its inverse root, one step on."""
    if len(covariance) == 1:
        return covariance, root
    # With a norm of 1, no square overflows or underflows, and no spike swamps the average.
    x = normalized(x)
    covariance = beta.average(covariance, symmetric(x, x))
    return covariance, lax.cond(is_due, lambda: inverse_fourth_root(covariance), lambda: root)


def _times_left(root: Array, x: Array) -> Array:
    """A root is all zeros until it is first computed, and until then stands for the identity."""
    return x if len(root) == 1 else jnp.where(root[0, 0] == 0, x, product(root, x))


def _times_right(x: Array, root: Array) -> Array:
    return x if len(root) == 1 else jnp.where(root[0, 0] == 0, x, product(x, root))


def _as_long_as(model: Array, x: Array) -> Array:
    """`x`, scaled to the norm of `model`."""
    return normalized(x) * sqrt(square(model).sum())


def _for_each_output(shape: Shape) -> Shape:
    return shape[1:]


NORMUON = Rule(
    _NorMuon(),
    {"m": "signed", "v": "square"},
    ("momentum", "neuron_beta"),
    shapes={"v": _for_each_output},
    scope="matrix",
)


def mousse_rule(longest: int) -> Rule:
    """Mousse. As in SOAP, a side longer than `longest` has only 1 x 1 placeholders."""
    return Rule(
        _Mousse(),
        dict.fromkeys(["m", "L", "R", "A", "B"], "signed"),
        ("momentum", "shampoo_beta"),
        shapes=soap_rule(longest).shapes,
        scope="matrix",
    )
