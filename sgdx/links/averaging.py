"""`average_weights`: a moving average of the weights, to evaluate in their place."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx import _checks, _trees
from sgdx._trees import PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.engine.scalars import Hyperparameter, as_float, narrowed, value_at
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

    def share(self, count: Array) -> Array:
        """The share of the newest weights in the average, after `count` earlier steps."""
        t, given = as_float(count) + 1, value_at(self.settings, count, "decay")
        if callable(self.settings):
            # The state has no room for the product of the decays.
            return jnp.maximum(1 - given, 1 / t)
        log_decay = jnp.log1p(-jnp.minimum(given, 1 - jnp.finfo(given.dtype).epsneg))
        return jnp.where(count == 0, 1, given / -jnp.expm1(t * log_decay))

    def apply(self, flow: Flow, state: AverageState) -> Finish:
        if flow.params is None:
            raise ValueError("average_weights needs the weights: call update(grads, state, params)")
        flow.require_whole("average_weights")
        count = state.averaged.astype(jnp.int32)
        stored = flow.split({"average": state.average})
        stage = flow.watch(_average, (self.share(count), count), stored)
        averaged = flow.unless_skipped(optax.safe_increment(count), state.averaged)
        return lambda: AverageState(averaged, flow.join(stage.stored, "average"))

    def evaluate(self, state: AverageState, params: PyTree, found: Evaluation) -> Evaluation:
        treedef = _trees.flatten(params)[1]
        averages = _trees.align(state.average, treedef, "state", "params")
        pairs = zip(_trees.paths(treedef), averages, strict=True)
        own = {path: x for path, x in pairs if x is not None}
        return found._replace(averages={**found.averages, **own})


def _average(
    step: Array, w: Array, stored: Arrays, scalars: Any, noise: Noise
) -> tuple[Array, Arrays]:
    share, count = scalars
    old, new = stored["average"].astype(w.dtype), w + step
    moved = old + narrowed(share, w.dtype).astype(w.dtype) * (new - old)
    # A weight may be infinite on purpose, as in an attention mask.
    moved = jnp.where(new == old, old, moved)
    return step, {"average": rounded(moved, stored["average"].dtype, noise.evenly_spread(count))}


def average_weights(decay: Hyperparameter) -> Link:
    """Keep a moving average of the weights (Polyak and Juditsky, 1992), which `eval_params` gives.

    θ̄ ← θ̄ + c·(θ − θ̄), where at step t, from 1, c = (1 − decay) / (1 − decayᵗ)

    That is debiased as Adam's moments are, so the first weights have no part in it. Under a
    schedule c is 1 − decay, but at least 1 / t: a plain mean until the schedule's window is full.

    It follows the weights as they are written, wherever it stands in an `sgdx.chain`. The average
    has the weights' own type, and in 16 bits is rounded stochastically.

    Args:
        decay: a number or a schedule.

    >>> opt = sgdx.chain(sgdx.sgd(1.0), average_weights(0.75))
    >>> state, w = opt.step(4.0, opt.init(0.0), 0.0)
    >>> state, w = opt.step(7.0, state, w)
    >>> print(f"{w:.1f} {opt.eval_params(state, w):.1f}")
    -11.0 -8.0
    """
    _checks.check_hyperparameters(_checks.DECAY, decay=decay)
    return AverageWeights(decay if callable(decay) else 1 - decay)
