"""`apply_if_finite`: skips the steps whose gradients are not finite."""

from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.counting import incremented
from sgdx.engine.link import Link
from sgdx.engine.updates import Updates
from sgdx.links.foreign import Transformation, as_link
from sgdx.links.wrapper import Wrapper


class ApplyIfFinite(Wrapper):
    link: Link
    max_consecutive_errors: ArrayLike
    state_type, inner_field = optax.ApplyIfFiniteState, "inner_state"

    def first_state(self, params: PyTree) -> optax.ApplyIfFiniteState:
        in_a_row, total = (jnp.zeros((), jnp.int32) for _ in range(2))
        inner_state = self.link.first_state(params)
        return optax.ApplyIfFiniteState(in_a_row, jnp.array(True), total, inner_state)

    def apply(self, updates: Updates, state: Any) -> tuple[Updates, PyTree]:
        inner_state = self.inner_state(state)
        updates, norm = updates.norm()
        is_finite = ~jnp.isnan(norm)
        in_a_row = jnp.where(is_finite, 0, incremented(state.notfinite_count))
        total = jnp.where(is_finite, state.total_notfinite, incremented(state.total_notfinite))
        gives_up = in_a_row.astype(float) > jnp.asarray(self.max_consecutive_errors, float)
        inner, inner_state = self.link.apply(updates.under(is_finite | gives_up), inner_state)
        counts = updates.unless_skipped((in_a_row, is_finite, total), state[:3])
        return updates.with_leaves(inner.leaves), optax.ApplyIfFiniteState(*counts, inner_state)


def apply_if_finite(inner: Transformation, max_consecutive_errors: ArrayLike) -> Link:
    """`optax.apply_if_finite`: a step with a NaN or infinite gradient changes nothing.

    The check shares its pass over the gradients with a `clip_by_global_norm` that comes first
    inside it. The state is an `optax.ApplyIfFiniteState`.

    Args:
        inner: a transformation of sgdx or optax.
        max_consecutive_errors: after more bad steps than this in a row, the next is let through.

    >>> opt = apply_if_finite(sgdx.sgd(1.0), 3)
    >>> state, w = opt.step(jnp.inf, opt.init(1.0), 1.0)
    >>> print(w, state.total_notfinite)
    1.0 1
    """
    _checks.check_numbers(_checks.LIMIT, max_consecutive_errors=max_consecutive_errors)
    return ApplyIfFinite(as_link(inner), max_consecutive_errors)
