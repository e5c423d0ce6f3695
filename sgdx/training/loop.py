"""The compiled steps that every run is made of, whether its data are arrays or an iterator."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdx._trees import Static
from sgdx.training import stepping
from sgdx.training.convolutions import with_channels_last
from sgdx.training.objective import Model, Objective, Pass, Scalars
from sgdx.training.row_grad import row_value_and_grad
from sgdx.training.skeleton import apply_changes
from sgdx.training.stepping import Optimizer

NEVER = np.iinfo(np.int32).max
# Keeps the loss's keys apart from keys that the caller splits off the same key.
_LOSS_TAG = 0x5D6_0002


class Carry(NamedTuple):
    """All that changes from step to step. It holds no NaN, so that `jax_debug_nans` can be on."""

    model: Model
    state: Any
    metric: Any  # the monitored value at the last record
    pending: Any  # whether the plateau rule has yet to see it

    def with_metric(self, metric: Any, wanted: Any) -> "Carry":
        fresh = wanted & jnp.isfinite(metric)
        metric = jnp.where(fresh, metric, self.metric)
        return self._replace(metric=metric, pending=fresh | self.pending)


class Tally(NamedTuple):
    """Sums over steps."""

    totals: Scalars  # of the loss and its outputs, each times its batch's share
    shares: Any  # a whole batch counts 1
    first_bad: Any  # the index in the epoch of the first loss that is not finite, or NEVER

    def plus(self, other: "Tally", minimum: Callable[..., Any] = jnp.minimum) -> "Tally":
        totals = {name: total + other.totals[name] for name, total in self.totals.items()}
        return Tally(totals, self.shares + other.shares, minimum(self.first_bad, other.first_bad))


@dataclasses.dataclass(frozen=True)
class Loop:
    """All that is static in a run, apart from the optimizer and the data's layout."""

    objective: Objective
    monitor: str
    tables: Static | None  # a mask of the weights that are updated by rows

    def step(
        self,
        optimizer: Optimizer,
        carry: Carry,
        batch: Any,
        key: jax.Array,
        epoch: Any,
        index: Any,
        share: float = 1.0,
    ) -> tuple[Carry, Tally]:
        """One update, from a batch that counts as `share` of a whole one."""
        for number in (_LOSS_TAG, epoch, index):
            key = jax.random.fold_in(key, number)

        # A short batch's mean gives each example more weight; its share undoes that.
        def loss(weights: Any) -> tuple[jax.Array, Pass]:
            value, rest = self.objective.train(carry.model._replace(weights=weights), batch, key)
            return value * share, rest

        differentiate = functools.partial(self._differentiate, loss)
        (value, rest), grads, extras = with_channels_last(differentiate, carry.model.weights)
        weights, fixed = (apply_changes(tree, rest.changes) for tree in carry.model[:2])
        state, weights = stepping.take_step(
            optimizer,
            grads,
            carry.state,
            weights,
            value=value,
            grad=grads,
            # optax's line searches refuse a keyword that value_fn does not take.
            value_fn=lambda weights, metric=None: loss(weights)[0],
            metric=jnp.where(carry.pending, carry.metric, jnp.nan),
            **extras,
        )
        model = Model(weights, fixed, rest.model_state)
        totals = {"loss": value.astype(float)} | {k: x * share for k, x in rest.outputs.items()}
        finite = jnp.isfinite(value)
        tally = Tally(totals, jnp.asarray(share, float), jnp.where(finite, NEVER, jnp.int32(index)))
        for guard in stepping.find(state, optax.ApplyIfFiniteState):
            model, tally = _skip_unless(finite & guard.last_finite, carry.model, model, tally)
        pending = carry.pending & stepping.held_back(carry.state, state)
        return Carry(model, state, carry.metric, pending), tally

    def _differentiate(self, loss: Callable[[Any], Any], weights: Any) -> tuple[Any, Any, Any]:
        if self.tables is None:
            returned, grads = jax.value_and_grad(loss, has_aux=True)(weights)
            extras = {}
        else:
            returned, (grads, rows) = row_value_and_grad(loss, self.tables.value, True)(weights)
            extras = {"rows": rows}
        # JAX gives the conjugate of the steepest ascent.
        return returned, jax.tree.map(jnp.conj, grads), extras

    def check_monitor(self, names: Collection[str]) -> None:
        if self.monitor not in names:
            raise ValueError(
                f"monitor={self.monitor!r} is not in the history, which has {sorted(names)}"
            )


def repeat(
    step: Callable[[Carry, Any], tuple[Carry, Tally]], carry: Carry, start: Any, stop: Any
) -> tuple[Carry, Tally]:
    """`step(carry, index)` for each index from `start` to `stop`, as a compiled loop."""
    traced = jax.jit(step)  # so that eval_shape and the loop share one trace

    def add_step(index: jax.Array, sums: tuple[Carry, Tally]) -> tuple[Carry, Tally]:
        carry, tally = traced(sums[0], index)
        return carry, sums[1].plus(tally)

    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(carry, start)[1])
    empty = zeros._replace(first_bad=jnp.int32(NEVER))
    return jax.lax.fori_loop(start, stop, add_step, (carry, empty))


def evaluated(optimizer: Optimizer, carry: Carry) -> Model:
    """The model to predict with."""
    weights = stepping.eval_params(optimizer, carry.state, carry.model.weights)
    return carry.model._replace(weights=weights)


def _skip_unless(sound: jax.Array, old: Model, new: Model, tally: Tally) -> tuple[Model, Tally]:
    """A batch that `apply_if_finite` skips must not reach the statistics or the history either."""

    def keep(old: jax.Array, new: jax.Array) -> jax.Array:
        # Random streams and counters move on.
        return jnp.where(sound, new, old) if jnp.issubdtype(old.dtype, jnp.inexact) else new

    totals, shares = jax.tree.map(lambda x: jnp.where(sound, x, 0), tally[:2])
    model = Model(new.weights, *jax.tree.map(keep, old[1:], new[1:]))
    return model, Tally(totals, shares, jnp.int32(NEVER))
