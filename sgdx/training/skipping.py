"""The batches that an optimizer skips, as `apply_if_finite` does, and when it stops skipping."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sgdx._trees import PyTree
from sgdx.training.objective import Model
from sgdx.training.stepping import find, replace_each

_WRAPPERS = (optax.ApplyIfFiniteState, optax.MultiStepsState)


def skips_bad_batches(state: Any) -> bool:
    """Whether the state is that of `apply_if_finite`, or of a `MultiSteps` that can skip."""
    reports = [x.skip_state for x in find(state, optax.MultiStepsState)]
    can_skip = any(isinstance(report, dict) and "should_skip" in report for report in reports)
    return can_skip or bool(find(state, optax.ApplyIfFiniteState))


def gradient_was_finite(state: Any, grads: PyTree) -> jax.Array:
    """Whether the gradient that led to `state` was finite."""
    wrappers = [x for x in find(state, _WRAPPERS) if skips_bad_batches(x)]
    if all(isinstance(x, optax.ApplyIfFiniteState) for x in wrappers):
        return jnp.all(jnp.array([x.last_finite for x in wrappers]))
    # Inside `MultiSteps`, `last_finite` describes the last update and not this batch.
    return jnp.all(jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]))


def is_float(x: jax.Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def gave_up(sound: jax.Array, state: Any, weights: PyTree, grads: PyTree) -> jax.Array:
    """Whether a bad gradient has reached the weights. They are read only after a bad batch."""

    def spoilt(w: jax.Array, g: jax.Array) -> jax.Array:
        # A weight may be infinite on purpose, as in an attention mask.
        overflowed = jnp.isinf(w) & jnp.isinf(g) if g.shape == w.shape else False
        return jnp.any(jnp.isnan(w) | overflowed)

    def check() -> jax.Array:
        pairs = zip(jax.tree.leaves(weights), jax.tree.leaves(grads), strict=True)
        return jnp.any(jnp.array([spoilt(w, g) for w, g in pairs]))

    streaks = [x.notfinite_count > 0 for x in find(state, optax.ApplyIfFiniteState)]
    return jax.lax.cond(jnp.any(jnp.array([~sound, *streaks])), check, lambda: jnp.array(False))


def without_stale_sums(state: Any) -> Any:
    """optax empties its accumulators by multiplying by zero, which would keep a NaN for good."""

    def emptied(x: optax.MultiStepsState) -> optax.MultiStepsState:
        def empty(total: jax.Array) -> jax.Array:
            return jnp.where((x.mini_step == 0) & ~jnp.isfinite(total), 0, total)

        if not find(x.inner_opt_state, optax.ApplyIfFiniteState):
            return x
        return x._replace(acc_grads=jax.tree.map(empty, x.acc_grads))

    kind = optax.MultiStepsState
    return replace_each(state, kind, map(emptied, find(state, kind)))


def statistics_if(sound: jax.Array, old: Model, new: Model) -> Model:
    """`new`, but with the old statistics after a bad batch. Random streams and counters move on."""

    def keep(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(sound, new, old) if is_float(old) else new

    return Model(new.weights, *jax.tree.map(keep, old[1:], new[1:]))
