"""Clipping. A norm takes one pass to measure, and gives a factor for the pass that follows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.engine.scalars import as_float, narrowed
from sgdx.state.rounding import Noise


class ClipState(NamedTuple):
    """`grad_norm` is the norm last seen, before clipping."""

    grad_norm: Array


class ClipByGlobalNorm(Link):
    settings: Any

    def start(self, params: PyTree) -> ClipState:
        return ClipState(jnp.zeros(()))

    def apply(self, flow: Flow, state: ClipState) -> Finish:
        norm = flow.norm()
        flow.scale(_factor(norm, as_float(self.settings)))
        # Finite gradients can have a norm that is too large for the type.
        norm = jnp.minimum(norm, jnp.finfo(jnp.result_type(state.grad_norm)).max)
        return lambda: flow.unless_skipped(ClipState(norm), state)


class ClipByLeafNorm(Link):
    """Keras's `clipnorm`."""

    def start(self, params: PyTree) -> optax.EmptyState:
        return optax.EmptyState()

    def apply(self, flow: Flow, state: optax.EmptyState) -> Finish:
        flow.scale(_factor(flow.norms(), as_float(self.settings)))
        return lambda: state


class ClipByValue(Link):
    """Keras's `clipvalue`."""

    def start(self, params: PyTree) -> optax.EmptyState:
        return optax.EmptyState()

    def apply(self, flow: Flow, state: optax.EmptyState) -> Finish:
        flow.add(_clipped, as_float(self.settings))
        return lambda: state


def _factor(norm: Array, limit: Array) -> Array:
    is_within = norm <= limit
    return jnp.where(is_within, 1, limit / jnp.where(is_within, 1, norm))


def _clipped(g: Array, w: Any, stored: Any, limit: Array, noise: Noise) -> tuple[Array, Any]:
    limit = narrowed(limit, g.dtype)
    return jnp.clip(g, -limit, limit), stored


def clip_by_global_norm(max_norm: ArrayLike) -> Link:
    """Scale the gradients down together until their norm is at most `max_norm` (Pascanu, 2013).

    g ← g · min(1, max_norm / ‖g‖)

    The norm is summed in float32, after duplicate rows, and the state holds it as `grad_norm`.

    Args:
        max_norm: the limit.

    >>> opt = sgdx.chain(clip_by_global_norm(1.0), sgdx.sgd(1.0))
    >>> state, w = opt.step(jnp.array([0.0, 4.0]), opt.init(jnp.zeros(2)), jnp.zeros(2))
    >>> print(w, optax.tree.get(state, "grad_norm"))
    [ 0. -1.] 4.0
    """
    _checks.check_numbers(_checks.LIMIT, max_norm=max_norm)
    return ClipByGlobalNorm(max_norm)
