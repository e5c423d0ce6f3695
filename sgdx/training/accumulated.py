"""The step that a `MultiSteps`, sgdx's or optax's, would take on the gradients it has so far.

It may be nested anywhere in an optimizer, where only its state can be reached. So that state is
edited to make the next gradient the last of its round, and that gradient is zero.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from optax import MultiStepsState

from sgdx._trees import PyTree
from sgdx.training.stepping import OptimizerLike, eval_params, find, replace_each, take_step

# So many gradients that one more leaves their mean as it is.
_VERY_MANY = 2**30
# Far larger than what an earlier link may add to a zero gradient, and exact in 16 bits.
_PROBE = 1024


def after_pending_step(
    optimizer: OptimizerLike, state: PyTree, weights: PyTree, **extras: object
) -> PyTree:
    """The weights to evaluate, if each accumulator took a step on what it holds."""
    waiting, zeros = find(state, MultiStepsState), jax.tree.map(jnp.zeros_like, weights)

    def step(accumulators: Iterable[MultiStepsState]) -> tuple[PyTree, PyTree]:
        changed = replace_each(state, MultiStepsState, accumulators)
        return take_step(optimizer, zeros, changed, weights, grad=zeros, **extras)

    probed = find(step(map(_probe, waiting))[0], MultiStepsState)
    stepped = eval_params(optimizer, *step(map(_about_to_step, waiting, probed)))
    # Under `partition`, an accumulator holds only its own group of weights.
    all_paths = _paths(weights)
    is_due: dict[KeyPath, jax.Array] = {}
    for x in waiting:
        is_due |= dict.fromkeys(_paths(x.acc_grads) & all_paths or all_paths, x.mini_step > 0)
    return jax.tree.map_with_path(
        lambda path, old, new: jnp.where(is_due[path], new, old) if path in is_due else old,
        eval_params(optimizer, state, weights),
        stepped,
    )


def _paths(tree: PyTree) -> set[KeyPath]:
    return {path for path, _ in jax.tree.leaves_with_path(tree)}


def _probe(x: MultiStepsState) -> MultiStepsState:
    """A state whose next step shows the round's length k, and whether it takes a mean or a sum.

    optax counts modulo k, so its count goes from −2 to k − 1; sgdx's goes to −1. At a count of −2,
    a zero gradient doubles a running mean, and leaves a sum as it is.
    """
    sums = jax.tree.map(lambda total: jnp.full_like(total, _PROBE), x.acc_grads)
    return x._replace(mini_step=jnp.full_like(x.mini_step, -2), acc_grads=sums)


def _about_to_step(x: MultiStepsState, probed: MultiStepsState) -> MultiStepsState:
    # sgdx steps at any count from k − 1 on, and optax only at k − 1.
    count = jnp.where(probed.mini_step < 0, _VERY_MANY, probed.mini_step)
    totals = (total for total in jax.tree.leaves(probed.acc_grads) if total.size)
    is_mean = next(totals, jnp.zeros(())).real.max() > 1.5 * _PROBE
    # The zero gradient will shrink a mean, so enlarge it first by as much.
    gain = jnp.where(is_mean, 1 + 1 / jnp.maximum(count, 1).astype(float), 1)
    with jax.numpy_dtype_promotion("standard"):
        sums = jax.tree.map(lambda total: (total * gain).astype(total.dtype), x.acc_grads)
    return x._replace(mini_step=count, acc_grads=sums)
