"""The step that an accumulator, `MultiSteps` or `apply_every`, would take on what it has so far.

It may be nested anywhere in an optimizer, where only its state can be reached. So that state is
edited to make the next gradient the last of its round, and that gradient is zero. An earlier link,
such as a weight decay, may turn the zero into something else, which is measured and taken out.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath
from optax import MultiStepsState

from sgdx._optax import optax
from sgdx._trees import PyTree
from sgdx.links.foreign import Transformation
from sgdx.training.stepping import eval_params, find, replace_each, take_step

_ACCUMULATORS = (MultiStepsState, optax.ApplyEvery)
# So many gradients that one more leaves their mean as it is.
_VERY_MANY = 2**30
# Large enough to show beside what an earlier link adds, and exact in 16 bits.
_PROBE = 1024


class _Held(NamedTuple):
    """What an accumulator holds."""

    gradients: Array  # how many
    totals: PyTree  # their mean or their sum


def accumulates(state: PyTree) -> bool:
    return bool(find(state, _ACCUMULATORS))


def emptied(state: PyTree) -> PyTree:
    """The state without the gradients that are waiting in it."""
    return _holding(state, iter(jax.tree.map(jnp.zeros_like, _held(state))))


def after_pending_step(
    optimizer: Transformation, state: PyTree, weights: PyTree, **extras: object
) -> PyTree:
    """The weights to evaluate, if each accumulator took a step on what it holds."""
    held, zeros = _held(state), jax.tree.map(jnp.zeros_like, weights)

    def step(held: list[_Held]) -> tuple[PyTree, PyTree]:
        changed = _holding(state, iter(held))
        return take_step(optimizer, zeros, changed, weights, grad=zeros, **extras)

    # Under `partition`, an accumulator holds only its own group of weights.
    all_paths = _paths(weights)
    groups = [_paths(x.totals) & all_paths or all_paths for x in held]
    # One accumulator may feed another, whose depth is then greater.
    feeders = [[j for j in range(i) if groups[j] & group] for i, group in enumerate(groups)]
    depths: list[int] = []
    for earlier in feeders:
        depths.append(max((depths[j] + 1 for j in earlier), default=0))

    is_due = [x.gradients > 0 for x in held]
    for depth in range(max(depths) + 1):
        here = [i for i in range(len(held)) if depths[i] == depth]
        empty, full = (
            [_probe(x, value) if i in here else x for i, x in enumerate(held)]
            for value in (0, _PROBE)
        )
        full = _held(step(full)[0])
        if depth or not isinstance(state, _ACCUMULATORS):  # or else no link comes before it
            empty = _held(step(empty)[0])
        for i in here:
            is_fed = jnp.stack([is_due[j] for j in feeders[i]]).any() if feeders[i] else False
            is_due[i] |= is_fed
            with jax.numpy_dtype_promotion("standard"):
                held[i] = _about_to_step(held[i], empty[i], full[i], is_fed)

    due_at = {path: due for group, due in zip(groups, is_due, strict=True) for path in group}
    return jax.tree.map_with_path(
        lambda path, old, new: jnp.where(due_at[path], new, old) if path in due_at else old,
        eval_params(optimizer, state, weights),
        eval_params(optimizer, *step(held)),
    )


def _held(state: PyTree) -> list[_Held]:
    """What each accumulator holds, in the order in which a gradient reaches them."""
    held = []
    for x in find(state, _ACCUMULATORS):
        if isinstance(x, MultiStepsState):
            held += [_Held(x.mini_step, x.acc_grads), *_held(x.inner_opt_state)]
        else:
            held.append(_Held(x.count, x.grad_acc))
    return held


def _holding(state: PyTree, held: Iterator[_Held]) -> PyTree:
    """The state, with `held` in place of what `_held` gives."""

    def changed(x: Any) -> PyTree:
        count, totals = next(held)
        if not isinstance(x, MultiStepsState):
            return x._replace(count=count, grad_acc=totals)
        inner = _holding(x.inner_opt_state, held)
        return x._replace(mini_step=count, acc_grads=totals, inner_opt_state=inner)

    return replace_each(state, _ACCUMULATORS, map(changed, find(state, _ACCUMULATORS)))


def _paths(tree: PyTree) -> set[KeyPath]:
    return {path for path, _ in jax.tree.leaves_with_path(tree)}


def _probe(x: _Held, value: int) -> _Held:
    """Contents whose next step shows the round's length k, its kind, and the gradient g that came.

    optax counts modulo k, so its count goes from −2 to k − 1; sgdx's goes to −1. At a count of −2,
    a running mean becomes 2 · value − g, and a sum becomes value + g.
    """
    totals = jax.tree.map(lambda total: jnp.full_like(total, value), x.totals)
    return _Held(jnp.full_like(x.gradients, -2), totals)


def _about_to_step(x: _Held, empty: _Held, full: _Held, is_fed: Array | bool) -> _Held:
    """Contents that step next on what `x` holds. `empty` and `full` are what its probes became.

    The gradient that comes counts only if `is_fed`: if it is an earlier accumulator's step.
    """
    # sgdx steps at any count from k − 1 on, and optax only at k − 1.
    count = jnp.where(full.gradients < 0, _VERY_MANY, full.gradients)
    pairs = zip(jax.tree.leaves(full.totals), jax.tree.leaves(empty.totals), strict=True)
    gap = next((high - low for high, low in pairs if high.size), jnp.zeros(()))
    is_mean = gap.real.max() > 1.5 * _PROBE

    def edited(total: Array, probed: Array) -> Array:
        coming, wanted = jnp.where(is_mean, -probed, probed), total
        if is_fed is not False:
            old = jnp.where(x.gradients > 0, total, 0)  # sgdx leaves the last round's there
            share = 1 / (x.gradients + 1).astype(float)
            new = old + jnp.where(is_mean, (coming - old) * share, coming)
            wanted = jnp.where(is_fed, new, total)
        # Undo in advance what the coming gradient will do to a mean, or to a sum.
        mean = wanted + (wanted - coming) / jnp.maximum(count, 1).astype(float)
        return jnp.where(is_mean, mean, wanted - coming).astype(total.dtype)

    return _Held(count, jax.tree.map(edited, x.totals, empty.totals))
