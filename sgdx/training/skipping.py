"""Optimizers that skip a batch whose gradient is not finite, as `apply_if_finite` does."""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from optax import ApplyIfFiniteState, MultiStepsState

from sgdx._trees import PyTree, is_trainable
from sgdx.training.stepping import find, replace_each

T = TypeVar("T")


def skips_bad_batches(state: PyTree) -> bool:
    """Whether the optimizer has an `apply_if_finite`, or a `MultiSteps` that can skip."""
    reports = [x.skip_state for x in find(state, MultiStepsState)]
    can_skip = any(isinstance(report, dict) and "should_skip" in report for report in reports)
    return can_skip or bool(find(state, ApplyIfFiniteState))


class Verdict(NamedTuple):
    """Whether a batch was finite, and whether the optimizer has let a bad one reach the weights."""

    is_good: Array
    gave_up: Array


def verdict(
    value: Array, state: PyTree, weights: PyTree, grads: PyTree, releases_gradients: bool
) -> Verdict | None:
    """From the new state and weights. None if the optimizer never skips."""
    if not skips_bad_batches(state):
        return None
    is_good = jnp.isfinite(value) & _gradient_was_finite(state, grads)
    skipping = [x.notfinite_count > 0 for x in find(state, ApplyIfFiniteState)]
    is_suspect = jnp.any(jnp.array([~is_good, *skipping]))
    check = functools.partial(_are_ruined, weights, grads)
    if releases_gradients:
        # A conditional would keep every gradient until the end. So would a comparison of elements
        # under `MultiSteps`, which moves the weights only after the backward pass.
        return Verdict(is_good, is_suspect & check(by_leaf=bool(find(state, MultiStepsState))))
    # Reading every weight is costly, so it is done only after a bad batch.
    return Verdict(is_good, jax.lax.cond(is_suspect, check, lambda: jnp.array(False)))


def _gradient_was_finite(state: PyTree, grads: PyTree) -> Array:
    """Whether the gradient that led to `state` was finite. The state tells, where it can."""
    # Inside `MultiSteps`, `last_finite` describes the last update and not this batch.
    wrappers = find(state, (ApplyIfFiniteState, MultiStepsState))
    if any(isinstance(x, MultiStepsState) and skips_bad_batches(x) for x in wrappers):
        return jnp.all(jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]))
    return jnp.all(jnp.array([x.last_finite for x in find(state, ApplyIfFiniteState)]))


def _are_ruined(weights: PyTree, grads: PyTree, by_leaf: bool = False) -> Array:
    def is_ruined(w: Array, g: Array) -> Array:
        # An infinite weight alone is no proof: an attention mask has them on purpose.
        if by_leaf:
            return jnp.isnan(w).any() | (jnp.isinf(w).any() & jnp.isinf(g).any())
        overflowed = jnp.isinf(w) & jnp.isinf(g) if g.shape == w.shape else False
        return jnp.any(jnp.isnan(w) | overflowed)

    pairs = zip(jax.tree.leaves(weights), jax.tree.leaves(grads), strict=True)
    return jnp.any(jnp.array([is_ruined(w, g) for w, g in pairs]))


def clear_accumulators(state: PyTree) -> PyTree:
    """optax empties its accumulators by multiplying by zero, which would keep a NaN for good."""

    def cleared(x: MultiStepsState) -> MultiStepsState:
        def clear(total: Array) -> Array:
            return jnp.where((x.mini_step == 0) & ~jnp.isfinite(total), 0, total)

        if not find(x.inner_opt_state, ApplyIfFiniteState):
            return x
        return x._replace(acc_grads=jax.tree.map(clear, x.acc_grads))

    return replace_each(state, MultiStepsState, map(cleared, find(state, MultiStepsState)))


def statistics_if(is_good: Array, old: T, new: T) -> T:
    """The new statistics after a good batch, or else the old. Keys and counters always advance."""
    return jax.tree.map(lambda x, y: jnp.where(is_good, y, x) if is_trainable(x) else y, old, new)
