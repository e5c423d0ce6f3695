"""Training on data that are held on the device. Each compiled call makes many records."""

import dataclasses
import functools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from tqdm import tqdm

from sgdx._trees import PyTree
from sgdx.training.arguments import is_stream, require_key
from sgdx.training.batches import Batches
from sgdx.training.convolutions import with_channels_last
from sgdx.training.loss import Scalars, merge
from sgdx.training.model import Model
from sgdx.training.prediction import SampleBatches, eval_model, needs_batches
from sgdx.training.processes import exchange
from sgdx.training.records import Position, Report, Snapshot
from sgdx.training.skipping import skips_bad_batches
from sgdx.training.trainer import NEVER, STATIC, Carry, Sums, Trainer, repeat

# A call writes its records into a buffer of fixed size, so one compilation serves any number of
# epochs. The more runs share the buffer, the fewer records it holds, so that it stays in the cache.
_MOST_RECORDS, _FEWEST_RECORDS, _MOST_VALUES = 2**14, 16, 2**18
# Long enough to hide the cost of a call, short enough for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 0.5
_LEAST_SAMPLE = 10_000
_MOST_BATCHES_FOR_STATISTICS = 128

# A record's epoch, and the offsets in it at which its steps start and stop.
_Span = tuple[Array, Array, Array]
# While a call runs: the records made, the steps taken, the carry, the buffer and the divergences.
_Progress = tuple[Array, Array, Carry, Scalars, Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ArraySource:
    """Trains one run, or many under `vmap`, on arrays. A pytree."""

    trainer: Trainer
    data: PyTree
    validation: PyTree
    batches: Batches = dataclasses.field(metadata=STATIC)

    def check(self, key: object) -> None:
        """Raise if the user's `key` or the validation data do not suit these batches."""
        if self.batches.sampling is not None:
            require_key(key)
        if is_stream(self.validation):
            raise TypeError("validation must be arrays, unless data is an iterator or a loader too")

    def reports(
        self, start: Snapshot, epochs: int | None, steps: int | None, each_record: bool, bar: tqdm
    ) -> Iterator[Report]:
        """Train, and report after each call. With `each_record`, a call makes only one record."""
        batches, carry, (epoch, offset, step) = self.batches, start.carry, start.position
        if offset >= batches.steps:  # the run is resumed on fewer examples than it had
            epoch, offset = epoch + 1, 0
        steps = batches.steps_in(epochs, offset) if steps is None else steps
        bar.total = bar.total or steps
        end, records, order, order_epoch = step + steps, 1, None, None
        mesh = self.trainer.shared_mesh
        while True:
            # If an epoch has several records, shuffle it once here and not in each of them.
            if batches.records > 1 and order_epoch != epoch:
                order, order_epoch = _order(batches, self.trainer.key, epoch), epoch
            ends = batches.record_ends(offset, end - step, records)
            taken = int(ends[-1]) if len(ends) else 0
            started = time.perf_counter()
            extent = np.array([epoch, offset, taken], np.int32)
            carry, columns, diverged_after = self._advance(carry, order, extent)
            rows = {name: np.asarray(column)[: len(ends)] for name, column in columns.items()}
            in_time = int(records * _SECONDS_PER_CALL / (time.perf_counter() - started))
            records = 1 if each_record else min(max(in_time, 1), _capacity(carry))
            if mesh and not each_record:  # each process has timed the call by its own clock
                records = min(exchange(mesh, records))

            rows = {"step": step + ends} | rows
            finished, offset = divmod(offset + taken, batches.steps)
            epoch, step = epoch + finished, step + taken
            now = Snapshot(carry, Position(epoch, offset, step))
            yield Report(now, rows, np.asarray(diverged_after), step == end)
            bar.update(taken * carry.metric.size)
            if step == end:
                return

    def eval_model(self, at: Snapshot) -> Model:
        """The model to predict with."""
        if self.trainer.is_sweep or needs_batches(at.carry):
            return self._eval_models(at.carry)
        return eval_model(self.trainer, at.carry, None)

    def measure(self, model: Model, at: Snapshot) -> Scalars:
        """What the record at that point would measure on the model."""
        order = _order(self.batches, self.trainer.key, at.position.epoch)
        stop = at.position.offset or self.batches.steps
        return _compiled_measure(self, model, at.carry, order, stop)

    @functools.partial(jax.jit, donate_argnums=1)
    def _advance(
        self, carry: Carry, order: Array | None, extent: Array
    ) -> tuple[Carry, Scalars, Array]:
        """From an epoch and an offset, take some steps: `extent` holds the three numbers.

        Gives the carry, the buffer of records, and `Report.diverged_after`.
        """
        batches, (epoch, offset, steps) = self.batches, extent

        # `vmap` is inside the loop over records, so that the runs' values lie side by side in each.
        @jax.jit  # so that eval_shape and the loop share one trace
        def record(carry: Carry, span: _Span) -> tuple[Carry, Scalars, Array]:
            return self.trainer.for_each_run(
                lambda one, carry, order: self.with_trainer(one)._record(carry, order, span),
                carry,
                order,
            )

        def add_record(progress: _Progress) -> _Progress:
            index, done, carry, rows, diverged_after = progress
            span: tuple[Array, Array | int, Array | int]
            if batches.steps == 1:
                span = epoch + index, 0, 1
            else:
                epochs, start = divmod(offset + done, batches.steps)
                stop = jnp.minimum(start - start % batches.stride + batches.stride, batches.steps)
                span = epoch + epochs, start, jnp.minimum(stop, start + steps - done)
            carry, row, bad = record(carry, jax.tree.map(jnp.int32, span))
            rows = {
                k: x.at[index].set(row[k], mode="promise_in_bounds", wrap_negative_indices=False)
                for k, x in rows.items()
            }
            is_first = (bad != NEVER) & (diverged_after == NEVER)
            diverged_after = jnp.where(is_first, done + bad - span[1] + 1, diverged_after)
            return index + 1, done + span[2] - span[1], carry, rows, diverged_after

        _, row, bad = record.eval_shape(carry, (epoch, offset, steps))
        rows = {k: jnp.zeros((_capacity(carry), *x.shape), x.dtype) for k, x in row.items()}
        first = jnp.int32(0), jnp.int32(0), carry, rows, jnp.full(bad.shape, NEVER, bad.dtype)
        return lax.while_loop(lambda progress: progress[1] < steps, add_record, first)[2:]

    def with_trainer(self, trainer: Trainer) -> "ArraySource":
        return dataclasses.replace(self, trainer=trainer)

    def _record(
        self, carry: Carry, given_order: Array | None, span: _Span
    ) -> tuple[Carry, Scalars, Array]:
        """One run's steps up to a record, and what `Trainer.record` makes of them."""
        trainer, batches, (epoch, start, stop) = self.trainer, self.batches, span
        order = batches.order(trainer.key, epoch) if given_order is None else given_order

        def steps(carry: Carry, start: Array, stop: Array, size: int) -> tuple[Carry, Sums]:
            def step(carry: Carry, index: Array | int) -> tuple[Carry, Sums]:
                batch = batches.take(self.data, order, index, size)
                return trainer.step(carry, batch, epoch, index, size / batches.size)

            return step(carry, 0) if batches.steps == 1 else repeat(step, carry, start, stop)

        whole = jnp.minimum(stop, batches.whole)
        carry, sums = steps(carry, start, whole, batches.size)
        if batches.rest:
            carry, short = steps(carry, whole, stop, batches.rest)
            sums = sums.plus(short)
        measured = self._measure(self._eval_model(carry), carry, order, stop)
        scheduled = batches.steps == 1 or (stop % batches.stride == 0) | (stop == batches.steps)
        return trainer.record(carry, sums, measured, stop, scheduled)

    @jax.jit
    def _eval_models(self, carry: Carry) -> Model:
        return self.trainer.for_each_run(
            lambda one, carry, _: self.with_trainer(one)._eval_model(carry), carry, None
        )

    def _eval_model(self, carry: Carry) -> Model:
        if not needs_batches(carry):
            return eval_model(self.trainer, carry, None)
        count = min(self.batches.whole, _MOST_BATCHES_FOR_STATISTICS)
        order = self.batches.sample(self.trainer.key, count * self.batches.size)
        take = functools.partial(self.batches.take, self.data, order, size=self.batches.size)
        return eval_model(self.trainer, carry, SampleBatches(take, count))

    def _measure(self, model: Model, carry: Carry, order: Array, stop: Array) -> Scalars:
        """The validation loss and the metrics, and the training loss if `patience` follows it."""
        row = with_channels_last(functools.partial(self._evaluate, order, stop), model)
        if not self.trainer.stops_on_training or self.trainer.monitor in row:
            return row
        score = functools.partial(self._training_loss, skips_bad_batches(carry.state))
        return merge(with_channels_last(score, model), row)

    def _evaluate(self, order: Array, stop: Array, model: Model) -> Scalars:
        functions, batches = self.trainer.functions, self.batches
        if self.validation is not None:
            return functions.validate(model, self.validation)
        size = _sample_size(batches)
        if functions.metrics is None or size >= batches.examples:
            return functions.measure(model, self.data)
        return lax.cond(
            stop == batches.steps,
            lambda: functions.measure(model, self.data),
            lambda: functions.measure(model, batches.take(self.data, order, 0, size)),
        )

    def _training_loss(self, skips_bad: bool, model: Model) -> Scalars:
        """The loss and its outputs, a batch at a time, on the same examples at every record."""
        batches, key = self.batches, self.trainer.key
        count = min(_sample_size(batches), batches.examples)
        order = jnp.arange(count) if count == batches.examples else batches.sample(key, count)

        def score(size: int, _: None, index: Array | int) -> tuple[None, Sums]:
            batch = batches.take(self.data, order, index, size)
            row = self.trainer.functions.score(model, batch, jax.random.fold_in(key, index))
            share = jnp.asarray(size / batches.size, float)
            sums = Sums({name: x * share for name, x in row.items()}, share, jnp.int32(NEVER))
            return None, sums.counted_if(jnp.isfinite(row["loss"])) if skips_bad else sums

        size = min(batches.size, count)
        whole, rest = divmod(count, size)
        sums = repeat(functools.partial(score, size), None, 0, whole)[1]
        return (sums.plus(score(rest, None, whole)[1]) if rest else sums).means()


_compiled_measure = jax.jit(ArraySource._measure)


def _capacity(carry: Carry) -> int:
    """How many records a call's buffer holds."""
    return min(max(_MOST_VALUES // carry.metric.size, _FEWEST_RECORDS), _MOST_RECORDS)


def _sample_size(batches: Batches) -> int:
    """How many training examples a record within an epoch reads. All would take quadratic time."""
    return max(_LEAST_SAMPLE, batches.stride * batches.size)


@functools.partial(jax.jit, static_argnums=0)
def _order(batches: Batches, key: Array, epoch: ArrayLike) -> Array:
    """`Batches.order`, for one key or for each of several."""
    return (jax.vmap(batches.order, (0, None)) if key.ndim else batches.order)(key, epoch)
