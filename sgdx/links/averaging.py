"""`average_weights`: a moving average of the weights, to evaluate in their place."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx import _checks, _trees
from sgdx._trees import PyTree
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.engine.scalars import Hyperparameter, narrowed, value_at
from sgdx.kernel.fuse import Arrays
from sgdx.state.format import zeros_like
from sgdx.state.rounding import Noise, rounded


class AverageState(NamedTuple):
    """`averaged` counts the steps. It is not called `count`, which is the optimizer's."""

    averaged: Array
    average: PyTree


class AverageWeights(Link):
    """Its setting is a schedule of decays, or 1 − decay, taken while that is still a double."""

    settings: Any

    @property
    def only_watches(self) -> bool:
        return True

    def start(self, params: PyTree) -> AverageState:
        def copy(w: Any) -> Array | None:
            if isinstance(w, jax.ShapeDtypeStruct):
                return zeros_like(w, w.dtype) if _trees.is_trainable(w) else None
            return (
                jnp.array(w[...] if isinstance(w, jax.Ref) else w, _trees.dtype_of(w))
                if _trees.is_trainable(w)
                else None
            )

        return AverageState(jnp.zeros((), jnp.int32), jax.tree.map(copy, params))

    def apply(self, flow: Flow, state: AverageState) -> Finish:
        if flow.params is None:
            raise ValueError("average_weights needs the weights: call update(grads, state, params)")
        flow.require_whole("average_weights")
        count = state.averaged.astype(jnp.int32)
        rest = value_at(self.settings, count, "decay")
        rest = 1 - rest if callable(self.settings) else rest
        stage = flow.watch(_average, (rest, count), flow.split({"average": state.average}))
        averaged = flow.unless_skipped(optax.safe_increment(count), state.averaged)
        return lambda: AverageState(averaged, flow.join(stage.stored, "average"))

    def evaluate(self, state: AverageState, params: PyTree) -> PyTree:
        leaves, treedef = _trees.flatten(params)
        pairs = zip(leaves, _trees.align(state.average, treedef, "state", "params"), strict=True)
        return treedef.unflatten(
            [w if x is None or w is None else x.astype(_trees.dtype_of(w)) for w, x in pairs]
        )


def _average(
    step: Array, w: Array, stored: Arrays, scalars: Any, noise: Noise
) -> tuple[Array, Arrays]:
    rest, count = scalars
    old, new = stored["average"].astype(w.dtype), w + step
    moved = old + narrowed(rest, w.dtype).astype(w.dtype) * (new - old)
    # A weight may be infinite on purpose, as in an attention mask.
    moved = jnp.where(new == old, old, moved)
    return step, {"average": rounded(moved, stored["average"].dtype, noise.evenly_spread(count))}


def average_weights(decay: Hyperparameter) -> Link:
    """Keep a moving average of the weights (Polyak and Juditsky, 1992), which `eval_params` gives.

    θ̄ ← decay·θ̄ + (1 − decay)·θ, from θ̄ = θ

    It follows the weights as they are written, wherever it stands in an `sgdx.chain`. The average
    has the weights' own type, and in 16 bits is rounded stochastically.

    Args:
        decay: a number or a schedule.

    >>> opt = sgdx.chain(sgdx.sgd(1.0), average_weights(0.75))
    >>> state, w = opt.step(4.0, opt.init(0.0), 0.0)
    >>> print(w, opt.eval_params(state, w))
    -4.0 -1.0
    """
    _checks.check_hyperparameters(_checks.DECAY, decay=decay)
    return AverageWeights(decay if callable(decay) else 1 - decay)
