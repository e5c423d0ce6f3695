"""Clipping. A norm takes one pass to measure, and gives a factor for the pass that follows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.scalars import as_float, narrowed
from sgdx.engine.updates import Updates
from sgdx.kernel.fuse import Arrays
from sgdx.state.rounding import Noise


class ClipState(NamedTuple):
    """`grad_norm` is the norm last seen, before clipping."""

    grad_norm: Array


class ClipByGlobalNorm(Link):
    max_norm: ArrayLike
    is_memoryless = True

    def first_state(self, params: PyTree) -> ClipState:
        return ClipState(jnp.zeros(()))

    def apply(self, updates: Updates, state: ClipState) -> tuple[Updates, ClipState]:
        updates, norm = updates.norm()
        # Finite gradients can have a norm that is too large for the type.
        seen = ClipState(jnp.minimum(norm, jnp.finfo(jnp.result_type(state.grad_norm)).max))
        return clipped(updates, norm, self.max_norm), updates.unless_skipped(seen, state)


class StatelessClip(Link):
    """What the other libraries' clips have in common."""

    limit: ArrayLike
    is_memoryless = True

    def first_state(self, params: PyTree) -> optax.EmptyState:
        return optax.EmptyState()


class ClipByLeafNorm(StatelessClip):
    """Keras's `clipnorm`."""

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        return clipped(*updates.norms(), self.limit), state


class ClipByValue(StatelessClip):
    """Keras's `clipvalue`."""

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        return updates.add(_clamped, as_float(self.limit))[0], state


def clipped(updates: Updates, norm: Array, limit: ArrayLike) -> Updates:
    return updates.scaled(_factor(norm, as_float(limit)))


@jax.jit
def _factor(norm: Array, limit: Array) -> Array:
    is_within = norm <= limit
    return jnp.where(is_within, 1, limit / jnp.where(is_within, 1, norm))


def _clamped(
    g: Array, w: Array, stored: Arrays, limit: Array, noise: Noise
) -> tuple[Array, Arrays]:
    limit = narrowed(limit, g.dtype)
    return jnp.clip(g, -limit, limit), stored


def clip_by_global_norm(max_norm: ArrayLike) -> Link:
    """Scale the gradients down together until their norm is at most `max_norm` (Pascanu, 2013).

    g ← g · min(1, max_norm / ‖g‖)

    The norm is taken in float32, after duplicate rows are summed. The state has it as `grad_norm`.

    Args:
        max_norm: the limit.

    >>> opt = sgdx.chain(clip_by_global_norm(1.0), sgdx.sgd(1.0))
    >>> state, w = opt.step(jnp.array([0.0, 4.0]), opt.init(jnp.zeros(2)), jnp.zeros(2))
    >>> print(w, optax.tree.get(state, "grad_norm"))
    [ 0. -1.] 4.0
    """
    _checks.check_numbers(_checks.LIMIT, max_norm=max_norm)
    return ClipByGlobalNorm(max_norm)
