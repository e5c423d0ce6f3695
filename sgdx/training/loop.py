"""The compiled steps that every run is made of, whether its data are arrays or an iterator."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sgdx._trees import Static
from sgdx.training import skipping, stepping
from sgdx.training.convolutions import with_channels_last
from sgdx.training.objective import Model, Objective, Pass, Scalars
from sgdx.training.row_grad import row_value_and_grad
from sgdx.training.skeleton import apply_changes
from sgdx.training.stepping import Optimizer

T = TypeVar("T")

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

    def counted_if(self, sound: jax.Array) -> "Tally":
        totals, shares = jax.tree.map(lambda x: jnp.where(sound, x, 0), self[:2])
        return Tally(totals, shares, self.first_bad)

    def means(self) -> Scalars:
        return {name: total / self.shares for name, total in self.totals.items()}


@dataclasses.dataclass(frozen=True)
class Loop:
    """All that is static in a run, apart from the optimizer and the data's layout."""

    objective: Objective
    monitor: str
    tables: Static | None  # a mask of the weights that are updated by rows
    # Whether `patience` follows a value on the training data. A mean over the steps is not that of
    # any one set of weights, so the loss is then measured again at each record.
    stops_on_training: bool = False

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
        if skipping.skips_bad_batches(state):
            # A batch that is skipped must not reach the statistics or the history either.
            sound = finite & skipping.gradient_was_finite(state, grads)
            broken = skipping.gave_up(sound, state, weights, grads)
            first_bad = jnp.where(broken, jnp.int32(index), NEVER)
            tally = tally.counted_if(sound)._replace(first_bad=first_bad)
            model = skipping.statistics_if(sound, carry.model, model)
            state = skipping.without_stale_sums(state)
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
    step: Callable[[T, Any], tuple[T, Tally]], carry: T, start: Any, stop: Any
) -> tuple[T, Tally]:
    """`step(carry, index)` for each index from `start` to `stop`, as a compiled loop."""
    traced = jax.jit(step)  # so that eval_shape and the loop share one trace

    def add_step(index: jax.Array, sums: tuple[T, Tally]) -> tuple[T, Tally]:
        carry, tally = traced(sums[0], index)
        return carry, sums[1].plus(tally)

    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(carry, start)[1])
    empty = zeros._replace(first_bad=jnp.int32(NEVER))
    return jax.lax.fori_loop(start, stop, add_step, (carry, empty))
