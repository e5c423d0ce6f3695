"""`apply_if_finite`: skips the steps whose gradients are not finite."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.links.foreign import as_link
from sgdx.links.wrapper import Wrapper


class Skipping(NamedTuple):
    inner: Link
    most: Any


class ApplyIfFinite(Wrapper):
    settings: Skipping
    state_type, inner_field = optax.ApplyIfFiniteState, "inner_state"

    def start(self, params: PyTree) -> optax.ApplyIfFiniteState:
        zeros = [jnp.zeros((), jnp.int32) for _ in range(2)]
        return optax.ApplyIfFiniteState(
            zeros[0], jnp.array(True), zeros[1], self.settings.inner.start(params)
        )

    def apply(self, flow: Flow, state: Any) -> Finish:
        inner_state = self.inner_state(state)
        is_finite = ~jnp.isnan(flow.norm())
        running = jnp.where(is_finite, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(
            is_finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        gives_up = running.astype(float) > jnp.asarray(self.settings.most, float)
        finish = self.settings.inner.apply(flow.under(is_finite | gives_up), inner_state)
        counts = flow.unless_skipped((running, is_finite, total), state[:3])
        return lambda: optax.ApplyIfFiniteState(*counts, finish())


def apply_if_finite(inner: Any, max_consecutive_errors: ArrayLike) -> Link:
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
    return ApplyIfFinite(Skipping(as_link(inner), max_consecutive_errors))
