"""The model to predict with: the weights that the optimizer evaluates, and statistics that fit."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdx._trees import promoted
from sgdx.links.averaging import AverageState
from sgdx.state.format import State
from sgdx.training.accumulated import after_pending_step
from sgdx.training.convolutions import with_channels_last
from sgdx.training.loop import Carry
from sgdx.training.objective import Model, Objective
from sgdx.training.skeleton import apply_changes
from sgdx.training.skipping import is_float, statistics_if
from sgdx.training.stepping import Optimizer, eval_params, find

# Statistics are measured until the old ones have this share in them.
_FORGOTTEN = 1e-3
# The most is what a momentum of 0.999 needs.
_FEWEST_PASSES, _MOST_PASSES, _MOST_BAD_BATCHES = 20, 7000, 32


class Cycle(NamedTuple):
    """Training batches to go round: `take(i)` for each i below `length`."""

    take: Callable[[Any], Any]
    length: int


def needs_batches(carry: Carry) -> bool:
    """Whether `predictor` has a use for training batches."""
    return _has_stale_statistics(carry) or bool(find(carry.state, optax.MultiStepsState))


def predictor(
    objective: Objective, optimizer: Optimizer, carry: Carry, batches: Cycle | None, key: jax.Array
) -> Model:
    """The model as it would be returned if the run ended here. The run itself is not changed."""
    model = carry.model

    def loss(weights: Any, metric: Any = None) -> jax.Array:
        if batches is None:
            return jnp.zeros(())
        return objective.train(model._replace(weights=weights), batches.take(0), key)[0]

    if find(carry.state, optax.MultiStepsState):
        extras = {"value": loss(model.weights), "value_fn": loss, "metric": jnp.array(jnp.nan)}
        weights = after_pending_step(optimizer, carry.state, model.weights, **extras)
    else:
        weights = eval_params(optimizer, carry.state, model.weights)
    # Handed back untouched, they are the weights at which the statistics were measured.
    if batches is None or weights is model.weights or not _has_stale_statistics(carry):
        return model._replace(weights=weights)
    measure = functools.partial(_with_own_statistics, objective, batches, key)
    return with_channels_last(measure, model._replace(weights=weights))


def _has_stale_statistics(carry: Carry) -> bool:
    """Whether the model has statistics and its weights are averaged, as Schedule-Free's are too.

    Nesterov's iterate is one step away, which is less than running statistics lag in any case.
    """
    averages = find(carry.state, (AverageState, optax.contrib.ScheduleFreeState))
    is_averaged = bool(averages) or any(x.tallies for x in find(carry.state, State))
    return is_averaged and any(map(is_float, jax.tree.leaves(carry.model[1:])))


def _with_own_statistics(
    objective: Objective, batches: Cycle, key: jax.Array, model: Model
) -> Model:
    """The model after enough passes in training mode to replace its running statistics.

    They are then averaged over one more round of the batches, so that each counts the same.
    """

    @jax.jit  # so that its three uses share one trace
    def forward(statistics: Any, number: jax.Array) -> Any:
        given = Model(model.weights, *statistics)
        batch = batches.take(number % batches.length)
        rest = objective.train(given, batch, jax.random.fold_in(key, number))[1]
        return apply_changes(given.fixed, rest.changes), rest.model_state

    momenta = _momenta(forward, model[1:])
    is_kept = abs(momenta - 1) < 1e-5  # a constant or a running total
    slowest = jnp.max(momenta, where=~is_kept & (momenta < 1), initial=_FORGOTTEN)
    passes = jnp.clip(math.log(_FORGOTTEN) / jnp.log(slowest), _FEWEST_PASSES, _MOST_PASSES)
    passes = passes.astype(jnp.int32)

    def add_batch(number: jax.Array, last: tuple[Any, Any]) -> tuple[Any, Any]:
        old, means = last
        new = forward(old, number)
        new = statistics_if(_is_sound(old, new), Model(None, *old), Model(None, *new))[1:]
        count = jnp.maximum(number - passes + 1, 1)

        def average(mean: jax.Array, x: jax.Array) -> jax.Array:
            # Counters move on with the statistics, which may be debiased by them.
            return mean + (_widened(x) - mean) / count.astype(mean.dtype) if is_float(x) else x

        return new, jax.tree.map(average, means, new)

    total = jnp.where(is_kept.all(), 0, passes + batches.length)
    first = model[1:], jax.tree.map(_widened, model[1:])
    measured = jax.lax.fori_loop(jnp.int32(0), total, add_batch, first)[1]
    kept = iter(is_kept)

    def choose(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(next(kept), old, new.astype(old.dtype)) if is_float(old) else new

    return Model(model.weights, *jax.tree.map(choose, model[1:], measured))


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(promoted(jnp.float32, x.dtype)) if is_float(x) else x


def _is_sound(old: Any, new: Any) -> jax.Array:
    """Whether all that was finite still is. A constant may be infinite on purpose."""
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    spoilt = [jnp.any(jnp.isfinite(x) & ~jnp.isfinite(y)) for x, y in pairs if is_float(x)]
    return ~jnp.any(jnp.array(spoilt))


def _momenta(forward: Callable[[Any, jax.Array], Any], statistics: Any) -> jax.Array:
    """For each floating-point leaf, the share of a change in it that outlasts one pass."""

    def nudge(old: jax.Array, new: jax.Array) -> jax.Array:
        # Other statistics may depend on a constant, so it is left alone.
        if not is_float(old):
            return old
        return jnp.where(jnp.any(new != old), old + (1 + abs(old)).astype(old.dtype), old)

    def momentum(old: jax.Array, nudged: jax.Array, new: jax.Array, other: jax.Array) -> jax.Array:
        before, after = (abs(x).sum(dtype=float) for x in (nudged - old, other - new))
        return jnp.where(jnp.all(nudged == old), 1, after / before)

    def attempt(last: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        new = forward(statistics, last[0])
        nudged = jax.tree.map(nudge, statistics, new)
        trees = statistics, nudged, new, forward(nudged, last[0])
        rows = zip(*map(jax.tree.leaves, trees), strict=True)
        return last[0] + 1, jnp.stack([momentum(*row) for row in rows if is_float(row[0])])

    def failed(last: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (last[0] < _MOST_BAD_BATCHES) & ~jnp.isfinite(last[1]).all()

    unknown = jnp.full(sum(map(is_float, jax.tree.leaves(statistics))), jnp.inf, float)
    return jax.lax.while_loop(failed, attempt, (jnp.int32(0), unknown))[1]
