"""A step on the gradients that wait in a `MultiSteps`, sgdx's or optax's, anywhere in a recipe.

Only its state can be reached from outside. So it gets one more gradient, of zero, in a state that
is set to make that the last of the round.
"""

from typing import Any

import jax
import jax.numpy as jnp
from optax import MultiStepsState

from sgdx._trees import PyTree
from sgdx.training.stepping import Optimizer, eval_params, find, replace_each, take_step

# So many gradients that one more leaves their mean as it is.
_VERY_MANY = 2**30
# Large beside anything that an earlier link adds to a zero gradient, and exact in 16 bits.
_PROBE = 1024


def after_pending_step(optimizer: Optimizer, state: Any, weights: PyTree, **extras: Any) -> PyTree:
    """The weights to evaluate, had each accumulator taken a step on what it holds."""
    waiting, zeros = find(state, MultiStepsState), jax.tree.map(jnp.zeros_like, weights)

    def step(accumulators: Any) -> tuple[Any, PyTree]:
        changed = replace_each(state, MultiStepsState, accumulators)
        return take_step(optimizer, zeros, changed, weights, grad=zeros, **extras)

    probed = find(step(map(_probe, waiting))[0], MultiStepsState)
    stepped = eval_params(optimizer, *step(map(_about_to_step, waiting, probed)))
    # Under `partition`, an accumulator holds only its own group of weights.
    everywhere = _paths(weights)
    is_due: dict[jax.tree_util.KeyPath, jax.Array] = {}
    for x in waiting:
        is_due |= dict.fromkeys(_paths(x.acc_grads) & everywhere or everywhere, x.mini_step > 0)
    return jax.tree.map_with_path(
        lambda path, old, new: jnp.where(is_due[path], new, old) if path in is_due else old,
        eval_params(optimizer, state, weights),
        stepped,
    )


def _paths(tree: PyTree) -> set[jax.tree_util.KeyPath]:
    return {path for path, _ in jax.tree.leaves_with_path(tree)}


def _probe(x: MultiStepsState) -> MultiStepsState:
    """A state whose next step reveals the settings.

    optax counts modulo k, so from −2 it goes to k − 1, where sgdx goes to −1. At that count a zero
    gradient doubles a running mean, and leaves a sum as it is.
    """
    sums = jax.tree.map(lambda total: jnp.full_like(total, _PROBE), x.acc_grads)
    return x._replace(mini_step=jnp.full_like(x.mini_step, -2), acc_grads=sums)


def _about_to_step(x: MultiStepsState, probed: MultiStepsState) -> MultiStepsState:
    # sgdx steps at any count from k − 1 on, and optax at that one alone.
    count = jnp.where(probed.mini_step < 0, _VERY_MANY, probed.mini_step)
    first = next(
        (total for total in jax.tree.leaves(probed.acc_grads) if total.size), jnp.zeros(())
    )
    is_mean = first.real.max() > 1.5 * _PROBE
    # Undo in advance the zero gradient's share of the mean.
    gain = jnp.where(is_mean, 1 + 1 / jnp.maximum(count, 1).astype(float), 1)
    with jax.numpy_dtype_promotion("standard"):
        sums = jax.tree.map(lambda total: (total * gain).astype(total.dtype), x.acc_grads)
    return x._replace(mini_step=count, acc_grads=sums)
