"""The model to predict with: the optimizer's `eval_params`, and statistics that match them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx._trees import PyTree, promoted
from sgdx._trees import is_trainable as is_float
from sgdx.links.averaging import AverageState
from sgdx.state.format import State
from sgdx.training.accumulated import accumulates, after_pending_step
from sgdx.training.convolutions import with_channels_last
from sgdx.training.model import Model
from sgdx.training.skipping import statistics_if
from sgdx.training.stepping import eval_params, find
from sgdx.training.trainer import Carry, Trainer

# Running statistics are updated until their old values make up only this share of them.
_FORGOTTEN = 1e-3
# The upper limit is what a momentum of 0.999 needs.
_FEWEST_PASSES, _MOST_PASSES, _MOST_BAD_BATCHES = 20, 7000, 32


class SampleBatches(NamedTuple):
    """Some training batches: `take(i)` for each i below `length`."""

    take: Callable[[Array | int], PyTree]
    length: int


def needs_batches(carry: Carry) -> bool:
    """Whether `eval_model` has a use for training batches."""
    return _has_stale_statistics(carry) or accumulates(carry.state)


def eval_model(trainer: Trainer, carry: Carry, batches: SampleBatches | None) -> Model:
    """The model as it would be returned if the run ended here. The run itself is not changed."""
    model, optimizer = carry.model, trainer.optimizer

    def loss(weights: PyTree, metric: object = None) -> Array:
        if batches is None:
            return jnp.zeros(())
        moved = model._replace(weights=weights)
        return trainer.functions.train(moved, batches.take(0), trainer.key)[0]

    if accumulates(carry.state):
        extras = {"value": loss(model.weights), "value_fn": loss, "metric": jnp.array(jnp.nan)}
        weights = after_pending_step(optimizer, carry.state, model.weights, **extras)
    else:
        weights = eval_params(optimizer, carry.state, model.weights)
    # If the optimizer returns the very weights that it trains, the statistics match them already.
    if batches is None or weights is model.weights or not _has_stale_statistics(carry):
        return model._replace(weights=weights)
    measure = functools.partial(_with_new_statistics, trainer, batches)
    return with_channels_last(measure, model._replace(weights=weights))


def _has_stale_statistics(carry: Carry) -> bool:
    """Whether the model has statistics and its weights are averaged, as Schedule-Free's are too.

    Nesterov's weights to evaluate are only one step away, and running statistics lag by more.
    """
    averages = find(carry.state, (AverageState, optax.contrib.ScheduleFreeState))
    is_averaged = bool(averages) or any(x.tallies for x in find(carry.state, State))
    return is_averaged and any(map(is_float, jax.tree.leaves(carry.model.statistics)))


def _with_new_statistics(trainer: Trainer, batches: SampleBatches, model: Model) -> Model:
    """The model after enough forward passes in training mode to replace its running statistics.

    They are then averaged over one more round of the batches, so that each batch counts the same.
    """

    @jax.jit  # so that its three uses share one trace
    def forward(statistics: Any, number: Array) -> PyTree:
        given, batch = Model(model.weights, *statistics), batches.take(number % batches.length)
        aux = trainer.functions.train(given, batch, jax.random.fold_in(trainer.key, number))[1]
        return given.updated(aux.changes, aux.model_state).statistics

    momenta = _momenta(forward, model.statistics)
    is_kept = abs(momenta - 1) < 1e-5  # a constant or a running total, which keeps its value
    slowest = jnp.max(momenta, where=~is_kept & (momenta < 1), initial=_FORGOTTEN)
    passes = jnp.clip(math.log(_FORGOTTEN) / jnp.log(slowest), _FEWEST_PASSES, _MOST_PASSES)
    passes = passes.astype(jnp.int32)

    def add_batch(number: Array, last: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        old, means = last
        new = forward(old, number)
        new = statistics_if(_stays_finite(old, new), old, new)
        count = jnp.maximum(number - passes + 1, 1)

        def average(mean: Array, x: Array) -> Array:
            # A counter takes its latest value, since a layer may debias its statistics by it.
            return mean + (_widened(x) - mean) / count.astype(mean.dtype) if is_float(x) else x

        return new, jax.tree.map(average, means, new)

    total = jnp.where(is_kept.all(), 0, passes + batches.length)
    first = model.statistics, jax.tree.map(_widened, model.statistics)
    measured = jax.lax.fori_loop(jnp.int32(0), total, add_batch, first)[1]
    kept = iter(is_kept)

    def choose(old: Array, new: Array) -> Array:
        return jnp.where(next(kept), old, new.astype(old.dtype)) if is_float(old) else new

    return Model(model.weights, *jax.tree.map(choose, model.statistics, measured))


def _widened(x: Array) -> Array:
    return x.astype(promoted(jnp.float32, x.dtype)) if is_float(x) else x


def _stays_finite(old: PyTree, new: PyTree) -> Array:
    """Whether all that was finite still is. A constant may be infinite on purpose."""
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    ruined = [jnp.any(jnp.isfinite(x) & ~jnp.isfinite(y)) for x, y in pairs if is_float(x)]
    return ~jnp.any(jnp.array(ruined))


def _momenta(forward: Callable[[PyTree, Array], PyTree], statistics: PyTree) -> Array:
    """Each floating-point leaf's momentum: the share of a nudge to it that outlasts one pass."""

    def nudge(old: Array, new: Array) -> Array:
        # Other statistics may depend on a constant, so a leaf that did not change is left alone.
        if not is_float(old):
            return old
        return jnp.where(jnp.any(new != old), old + (1 + abs(old)).astype(old.dtype), old)

    def momentum(old: Array, nudged: Array, new: Array, nudged_new: Array) -> Array:
        before, after = (abs(x).sum(dtype=float) for x in (nudged - old, nudged_new - new))
        return jnp.where(jnp.all(nudged == old), 1, after / before)

    def try_batch(last: tuple[Array, Array]) -> tuple[Array, Array]:
        new = forward(statistics, last[0])
        nudged = jax.tree.map(nudge, statistics, new)
        trees = statistics, nudged, new, forward(nudged, last[0])
        rows = zip(*map(jax.tree.leaves, trees), strict=True)
        return last[0] + 1, jnp.stack([momentum(*row) for row in rows if is_float(row[0])])

    def batch_was_bad(last: tuple[Array, Array]) -> Array:
        return (last[0] < _MOST_BAD_BATCHES) & ~jnp.isfinite(last[1]).all()

    unknown = jnp.full(sum(map(is_float, jax.tree.leaves(statistics))), jnp.inf, float)
    return jax.lax.while_loop(batch_was_bad, try_batch, (jnp.int32(0), unknown))[1]
