"""`average_weights`: a moving average of the weights, to evaluate in their place."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sgdx import _checks, _trees
from sgdx._trees import PyTree
from sgdx.engine.counting import incremented
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.scalars import Hyperparameter, Schedule, as_float, log_decay, narrowed, value_at
from sgdx.engine.updates import Updates
from sgdx.kernel.fuse import Arrays
from sgdx.state.format import zeros_like
from sgdx.state.rounding import Noise, rounded


class AverageState(NamedTuple):
    """`averaged` counts the steps. It is not called `count`, which is the optimizer's."""

    averaged: Array
    average: PyTree


class AverageWeights(Link):
    """`decay` is a schedule. A constant is held as `rest`, 1 − decay, taken in double precision."""

    decay: Schedule | None
    rest: ArrayLike | None

    @property
    def keeps_updates(self) -> bool:
        return True

    def first_state(self, params: PyTree) -> AverageState:
        def copy(w: Array) -> Array | None:
            if not _trees.is_trainable(w):
                return None
            if isinstance(w, jax.ShapeDtypeStruct):
                return zeros_like(w, w.dtype)
            return jnp.array(w[...] if isinstance(w, jax.Ref) else w, _trees.dtype_of(w))

        return AverageState(jnp.zeros((), jnp.int32), jax.tree.map(copy, params))

    def share(self, count: Array) -> Array:
        """The share of the newest weights in the average, after `count` earlier steps."""
        t = as_float(count) + 1
        if self.decay is not None:
            # Debiasing would need the product of the decays, which the state does not keep.
            return jnp.maximum(1 - value_at(self.decay, count, "decay"), 1 / t)
        assert self.rest is not None
        rest = as_float(self.rest)
        return jnp.where(count == 0, 1, rest / -jnp.expm1(t * log_decay(rest)))

    def apply(self, updates: Updates, state: AverageState) -> tuple[Updates, AverageState]:
        updates.require_weights("average_weights")
        updates.require_dense("average_weights")
        count = state.averaged.astype(jnp.int32)
        scalars = self.share(count), count
        updates, new = updates.add_last(_average, scalars, {"average": state.average})
        averaged = updates.unless_skipped(incremented(count), state.averaged)
        return updates, AverageState(averaged, new["average"])

    def evaluate(self, state: AverageState, params: PyTree, found: Evaluation) -> Evaluation:
        treedef = _trees.flatten(params)[1]
        averages = _trees.align(state.average, treedef, "state", "params")
        pairs = zip(_trees.paths(treedef), averages, strict=True)
        own = {path: x for path, x in pairs if x is not None}
        return found._replace(averages={**found.averages, **own})


def _average(
    step: Array, w: Array, stored: Arrays, scalars: tuple[Array, Array], noise: Noise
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
    return AverageWeights(decay, None) if callable(decay) else AverageWeights(None, 1 - decay)
