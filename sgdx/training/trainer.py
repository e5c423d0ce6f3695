"""The compiled parts of every run, whatever its data: the start, a step, and a record.

A record is one row of the history: means over the steps since the last one, and what is measured
on the model at that point.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from sgdx._static import Static
from sgdx._trees import PyTree
from sgdx.convert.unscaling import in_16_bits
from sgdx.links.foreign import Transformation
from sgdx.release.program import Program
from sgdx.release.schedule import Schedule
from sgdx.rows.row_grad import row_value_and_grad
from sgdx.training import arguments, skipping, stepping
from sgdx.training.convolutions import with_channels_last
from sgdx.training.loss import Auxiliary, Loss, LossAndMetrics, Metrics, Scalars, merge, wrap
from sgdx.training.model import Model, refuse_state_in_params
from sgdx.training.processes import spanning_mesh

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")

NEVER = np.iinfo(np.int32).max
STATIC = {"static": True}
# Folded into the user's key, so that the loss's keys differ from any that the user splits off it.
_LOSS_TAG = 0x5D6_0002


class Carry(NamedTuple):
    """All that changes from step to step. It holds no NaN, so that `jax_debug_nans` can be on."""

    model: Model
    state: PyTree  # the optimizer's; None before a new run has begun
    metric: Array | np.ndarray  # the monitored value at the last record; one for each run
    pending: Array | np.ndarray  # whether `on_plateau` has yet to see that value

    @classmethod
    def of(cls, model: Model, state: PyTree = None, metric: float = math.nan) -> "Carry":
        pending = not math.isnan(metric)
        return cls(model, state, np.array(float(metric) if pending else 0.0), np.array(pending))

    @property
    def pending_metric(self) -> float:
        """The monitored value that `on_plateau` has yet to see, or NaN."""
        return float(self.metric) if self.pending else math.nan


class Sums(NamedTuple):
    """Sums over batches, from which a record takes its means."""

    totals: Scalars  # of the loss and its outputs, each times its batch's share
    shares: Array  # a whole batch counts 1, and a short one less
    first_bad: Array  # the index in the epoch of the first step that diverged, or NEVER

    def plus(self, other: "Sums", minimum: Callable[..., Array] = jnp.minimum) -> "Sums":
        totals = {name: total + other.totals[name] for name, total in self.totals.items()}
        return Sums(totals, self.shares + other.shares, minimum(self.first_bad, other.first_bad))

    def counted_if(self, is_good: Array) -> "Sums":
        totals, shares = jax.tree.map(lambda x: jnp.where(is_good, x, 0), self[:2])
        return Sums(totals, shares, self.first_bad)

    def means(self) -> Scalars:
        return {name: total / self.shares for name, total in self.totals.items()}


@dataclasses.dataclass(frozen=True)
class GivenOptimizer:
    """`lambda: optimizer`, but equal for equal optimizers, so that compiled code is reused."""

    optimizer: Transformation

    def __call__(self) -> Transformation:
        return self.optimizer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trainer:
    """All that stays the same through a run, apart from the data. A pytree.

    In a sweep it can stand for many runs: `key` may have an axis of seeds, and each of the
    `hyperparameters` an axis of settings. `for_each_run` then maps over both.
    """

    functions: LossAndMetrics = dataclasses.field(metadata=STATIC)
    make_optimizer: Callable[..., Transformation] = dataclasses.field(metadata=STATIC)
    tables: Static | None = dataclasses.field(metadata=STATIC)  # the mask for `row_grad`
    monitor: str = dataclasses.field(metadata=STATIC)
    # Whether `patience` follows a value on the training data. A mean over steps belongs to no one
    # set of weights, so each record then measures the training loss again.
    stops_on_training: bool = dataclasses.field(metadata=STATIC)
    releases_gradients: bool = dataclasses.field(metadata=STATIC)  # as `train_step` does
    key: Array
    hyperparameters: Mapping[str, Array | np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def optimizer(self) -> Transformation:
        return self.make_optimizer(**self.hyperparameters)

    @property
    def is_sweep(self) -> bool:
        """Whether there are hyperparameters to trace, or seeds to map over."""
        return bool(self.hyperparameters or self.key.ndim)

    @property
    def shared_mesh(self) -> Mesh | None:
        """The run's mesh, if it spans several processes. `to_devices` has put the key there."""
        return spanning_mesh(self.key)

    def for_each_run(self, function: Callable[["Trainer", T, U], V], per_run: T, per_seed: U) -> V:
        """`function(trainer, per_run, per_seed)` for each run, under `vmap` if there are several.

        `per_run` and the result have the axes of settings and of seeds. `per_seed` has only that
        of seeds, so that all settings share a seed's starting point and batches.
        """

        def one(values: Mapping[str, object], key: Array, per_run: T, per_seed: U) -> V:
            made = GivenOptimizer(self.make_optimizer(**values))
            trainer = dataclasses.replace(self, make_optimizer=made, hyperparameters={}, key=key)
            return function(trainer, per_run, per_seed)

        mapped = jax.vmap(one, (None, 0, 0, 0)) if self.key.ndim else one
        if any(values.ndim for values in self.hyperparameters.values()):
            mapped = jax.vmap(mapped, (0, None, 0, None))
        return mapped(self.hyperparameters, self.key, per_run, per_seed)

    def begin(self, start: Carry) -> tuple[Carry, list[Array]]:
        """A copy of `start` with the optimizer's state, and `stepping.plateau_maximises` of it."""
        if any(map(arguments.mesh_sharding, jax.tree.leaves(start.model))):
            if start.state is None and not self.is_sweep:  # under jit, moments would be replicated
                start = start._replace(state=self.optimizer.init(own_copy(start.model.weights)))
            start = arguments.to_devices(start)
        return _begin(self, start)

    def step(
        self, carry: Carry, batch: PyTree, epoch: ArrayLike, index: ArrayLike, share: float = 1.0
    ) -> tuple[Carry, Sums]:
        """One update, from a batch that counts as `share` of a whole one."""
        key = functools.reduce(jax.random.fold_in, (_LOSS_TAG, epoch, index), self.key)

        # The mean over a short batch gives each example more weight, and its share undoes that.
        def loss(weights: PyTree) -> tuple[Array, Auxiliary]:
            value, aux = self.functions.train(carry.model._replace(weights=weights), batch, key)
            return value * share, aux

        def update(
            returned: Any, grads: PyTree, state: PyTree, weights: PyTree, **extras: object
        ) -> tuple[PyTree, PyTree, Any]:
            value, aux = returned
            model = carry.model._replace(weights=weights).updated(aux.changes, aux.model_state)
            state, weights = stepping.take_step(
                self.optimizer,
                grads,
                state,
                model.weights,
                value=value,
                grad=grads,
                # optax's line searches refuse a keyword that value_fn does not take.
                value_fn=lambda weights, metric=None: loss(weights)[0],
                metric=jnp.where(carry.pending, carry.metric, jnp.nan),
                **extras,
            )
            verdict = skipping.verdict(value, state, weights, grads, self.releases_gradients)
            return state, weights, (value, aux.outputs, model.statistics, verdict)

        if self.releases_gradients:
            state, weights, rest = with_channels_last(
                lambda *given: Schedule(Program(loss, update, *given)).run(),
                carry.state,
                carry.model.weights,
            )
        else:
            differentiate = functools.partial(self._differentiate, loss)
            returned, grads, extras = with_channels_last(differentiate, carry.model.weights)
            state, weights, rest = update(
                returned, grads, carry.state, carry.model.weights, **extras
            )
        value, outputs, statistics, verdict = rest
        totals = {"loss": value.astype(float)} | {k: x * share for k, x in outputs.items()}
        diverged = ~jnp.isfinite(value) if verdict is None else verdict.gave_up
        sums = Sums(totals, jnp.asarray(share, float), jnp.where(diverged, jnp.int32(index), NEVER))
        if verdict is not None:
            # A batch that is skipped must not reach the statistics or the history either.
            sums = sums.counted_if(verdict.is_good)
            statistics = skipping.statistics_if(verdict.is_good, carry.model.statistics, statistics)
            state = skipping.clear_accumulators(state)
        pending = carry.pending & stepping.plateau_missed_metric(carry.state, state)
        return Carry(Model(weights, *statistics), state, carry.metric, pending), sums

    def record(
        self, carry: Carry, sums: Sums, measured: Scalars, offset: Array, scheduled: Array | bool
    ) -> tuple[Carry, Scalars, Array]:
        """The carry, the history's row, and `Sums.first_bad`, for a record `offset` into an epoch.

        A monitored value that is not finite makes the last step a bad one. A finite one goes to
        `on_plateau` only if the record is `scheduled`: one that is made just because the run ends
        would not be in a longer run.
        """
        # A training loss that was measured on the model takes the place of the steps' mean.
        row = sums.means() | measured if "loss" in measured else merge(sums.means(), measured)
        row |= stepping.learning_rate(carry.state)
        self.check_monitor(row)
        finite, first_bad = jnp.isfinite(row[self.monitor]), sums.first_bad
        if self.monitor != "loss":
            is_fine = finite
            if self.monitor not in measured and skipping.skips_bad_batches(carry.state):
                is_fine |= sums.shares == 0  # every batch was skipped, so there is no mean
            first_bad = jnp.where(is_fine, first_bad, jnp.minimum(first_bad, offset - 1))
        is_new = scheduled & finite
        metric = jnp.where(is_new, row[self.monitor], carry.metric)
        return carry._replace(metric=metric, pending=is_new | carry.pending), row, first_bad

    def check_monitor(self, names: Collection[str]) -> None:
        if self.monitor not in names:
            raise ValueError(
                f"monitor={self.monitor!r} is not in the history, which has {sorted(names)}"
            )

    def _differentiate(
        self, loss: Callable[[PyTree], tuple[Array, Auxiliary]], weights: PyTree
    ) -> tuple[tuple[Array, Auxiliary], PyTree, dict[str, PyTree]]:
        """What the loss returns, the gradient, and any further keywords for the optimizer."""
        if self.tables is None:
            returned, grads = jax.value_and_grad(loss, has_aux=True)(weights)
            extras = {}
        else:
            returned, (grads, rows) = row_value_and_grad(loss, self.tables.value, True)(weights)
            extras = {"rows": rows}
        # For complex weights, JAX's gradient is the conjugate of the direction of steepest ascent.
        return returned, jax.tree.map(jnp.conj, grads), extras


def prepare(
    loss: Loss,
    params: PyTree,
    make_optimizer: Callable[..., Transformation],
    *,
    key: object,
    model_state: PyTree,
    tables: PyTree,
    validation: PyTree,
    metrics: Metrics | None,
    monitor: str | None,
    stopping: bool = False,
    release_gradients: bool = False,
) -> tuple[Trainer, Model]:
    """The trainer and the model's arrays, from the arguments that `fit` and `sweep` share."""
    functions, model = wrap(loss, params, model_state, metrics, validation is not None)
    refuse_state_in_params(model)
    arguments.check_integers("params", model.fixed)
    arguments.check_integers("model_state", model_state)
    arguments.check_validation(validation)
    if functions.takes_key:
        arguments.require_key(key)
    if release_gradients and tables is not None:
        raise ValueError(
            "release_gradients=True cannot update tables= by rows. Leave one of them out"
        )
    mask = None if tables is None else Static(tables)
    monitor = monitor or ("loss" if validation is None else "val_loss")
    on_training = stopping and not monitor.startswith("val_")
    keys = arguments.as_keys(key)
    static = functions, make_optimizer, mask, monitor, on_training, bool(release_gradients)
    return Trainer(*static, keys), model


def repeat(
    step: Callable[[T, Array], tuple[T, Sums]], carry: T, start: ArrayLike, stop: ArrayLike
) -> tuple[T, Sums]:
    """`step(carry, index)` for each index from `start` to `stop`, as a compiled loop."""
    traced = jax.jit(step)  # so that eval_shape and the loop share one trace

    def add_step(index: Array, so_far: tuple[T, Sums]) -> tuple[T, Sums]:
        carry, sums = traced(so_far[0], index)
        return carry, so_far[1].plus(sums)

    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(carry, start)[1])
    empty = zeros._replace(first_bad=jnp.int32(NEVER))
    return jax.lax.fori_loop(start, stop, add_step, (carry, empty))


@jax.jit
def own_copy(tree: T) -> T:
    """New buffers, which may be donated. Weak types are dropped, since they cause a recompile."""
    return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.asarray(x).dtype), tree)


@jax.jit
def _begin(trainer: Trainer, start: Carry) -> tuple[Carry, list[Array]]:
    def begin(trainer: Trainer, _: None, start: Carry) -> tuple[Carry, list[Array]]:
        fresh = trainer.optimizer.init(own_copy(start.model.weights))
        # If this is going to raise, let it do so before any training.
        stepping.eval_params(trainer.optimizer, fresh, start.model.weights)
        state = fresh if start.state is None else start.state
        # 0.2 held a single moment in 16 bits under "8bit", and such a state still steps.
        as_in_0_2: object = jax.tree.structure(in_16_bits(fresh))
        if as_in_0_2 != jax.tree.structure(state):
            stepping.check_state(state, fresh)
        return own_copy(start._replace(state=state)), stepping.plateau_maximises(fresh)

    return trainer.for_each_run(begin, None, start)
