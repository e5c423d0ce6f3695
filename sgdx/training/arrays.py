"""Training on data that are held on the device: many records in each call."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from sgdx.training import stepping
from sgdx.training.batches import Batches
from sgdx.training.convolutions import with_channels_last
from sgdx.training.loop import NEVER, Carry, Loop, Tally, repeat
from sgdx.training.objective import Model, Scalars, merge
from sgdx.training.prediction import Cycle, needs_batches, predictor
from sgdx.training.records import Position, Records, show_loss
from sgdx.training.skipping import skips_bad_batches
from sgdx.training.stepping import Optimizer
from sgdx.training.stream import is_stream

# A call fills a buffer of records. How many is an argument and not a shape, so one compilation
# serves any number of epochs. The buffer is shorter the more runs share it, to stay in the cache.
_MOST_RECORDS, _FEWEST_RECORDS, _MOST_VALUES = 2**14, 16, 2**18
# Long enough to hide the cost of a call, short enough for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 0.5
_LEAST_SAMPLE = 10_000
_MOST_BATCHES_FOR_STATISTICS = 128


class Inputs(NamedTuple):
    data: Any
    validation: Any
    key: jax.Array

    @classmethod
    def of(cls, data: Any, validation: Any, key: jax.Array) -> "Inputs":
        if is_stream(validation):
            raise TypeError("validation must be arrays, unless data is an iterator or a loader too")
        return cls(data, validation, key)


@dataclasses.dataclass(frozen=True)
class Arrays:
    """The records of one run of `fit`."""

    loop: Loop
    optimizer: Optimizer
    batches: Batches
    inputs: Inputs

    def records(
        self,
        carry: Carry,
        position: Position,
        epochs: int | None,
        steps: int | None,
        singly: bool,
        bar: tqdm,
    ) -> Iterator[Records]:
        def compiled(carry: Carry, call: Call) -> Any:
            return _advance(self.loop, self.batches, self.optimizer, carry, self.inputs, call)

        if position.offset >= self.batches.steps:  # the data are fewer than they were
            position = position._replace(epoch=position.epoch + 1, offset=0)
        bar.total = self.batches.steps_in(epochs, position.offset) if steps is None else int(steps)
        key = self.inputs.key
        return run(compiled, self.batches, key, carry, position, bar.total, singly, bar)

    def predict(self, carry: Carry, recent: None) -> Model:
        """The model to predict with."""
        function = _predict if needs_batches(carry) else predict
        return function(self.loop, self.batches, self.optimizer, carry, self.inputs)

    def measure(self, model: Model, carry: Carry, position: Position) -> Scalars:
        """What a record at that position would measure on the model."""
        order = _draw(self.batches, self.inputs.key, position.epoch)
        stop, skips = position.offset or self.batches.steps, skips_bad_batches(carry.state)
        return _measure(self.loop, self.batches, skips, self.inputs, order, stop, model)


class Call(NamedTuple):
    """What one compiled call is to do."""

    extent: Any  # the epoch and the offset at which to start, and how many steps to take
    order: Any  # the examples' order, if all the records are in one epoch; else None


# From a carry and (epoch, start, stop): the carry, a row of history, and `Tally.first_bad`.
Record: TypeAlias = Callable[[Carry, jax.Array], tuple[Carry, Scalars, jax.Array]]


def record(
    loop: Loop,
    batches: Batches,
    optimizer: Optimizer,
    inputs: Inputs,
    order: jax.Array | None,
    carry: Carry,
    span: Any,
) -> tuple[Carry, Scalars, jax.Array]:
    """A `Record`. If the monitored value is not finite, its last step counts as bad."""
    epoch, start, stop = span
    drawn = batches.draw(inputs.key, epoch) if order is None else order

    def steps(carry: Carry, start: Any, stop: Any, size: int) -> tuple[Carry, Tally]:
        def step(carry: Carry, index: Any) -> tuple[Carry, Tally]:
            batch = batches.take(inputs.data, drawn, index * batches.size, size)
            share = size / batches.size
            return loop.step(optimizer, carry, batch, inputs.key, epoch, index, share)

        return step(carry, 0) if batches.steps == 1 else repeat(step, carry, start, stop)

    whole = jnp.minimum(stop, batches.whole)
    carry, tally = steps(carry, start, whole, batches.size)
    if batches.rest:
        carry, short = steps(carry, whole, stop, batches.rest)
        tally = tally.plus(short)
    model = predict(loop, batches, optimizer, carry, inputs)
    skips = skips_bad_batches(carry.state)
    row = _row(loop, batches, skips, inputs, drawn, stop, model, tally.means())
    row |= stepping.learning_rate(carry.state)
    loop.check_monitor(row)
    monitored, first_bad = row[loop.monitor], tally.first_bad
    if loop.monitor != "loss":
        first_bad = jnp.where(jnp.isfinite(monitored), first_bad, jnp.minimum(first_bad, stop - 1))
    # A record that is there only because the run ends would not be in a longer run.
    regular = batches.steps == 1 or (stop % batches.stride == 0) | (stop == batches.steps)
    return carry.with_metric(monitored, regular), row, first_bad


def _capacity(carry: Carry) -> int:
    return min(max(_MOST_VALUES // carry.metric.size, _FEWEST_RECORDS), _MOST_RECORDS)


def advance(
    record: Record, batches: Batches, carry: Carry, extent: jax.Array
) -> tuple[Carry, Scalars, jax.Array]:
    """Train through some records: their rows, and each run's first bad step, from 1, or NEVER."""
    traced = jax.jit(record)  # so that eval_shape and the loop share one trace
    epoch, offset, steps = extent

    def add_record(last: Any) -> Any:
        index, done, carry, rows, first_bad = last
        if batches.steps == 1:
            span = epoch + index, 0, 1
        else:
            epochs, start = divmod(offset + done, batches.steps)
            stop = jnp.minimum(start - start % batches.stride + batches.stride, batches.steps)
            span = epoch + epochs, start, jnp.minimum(stop, start + steps - done)
        carry, row, bad = traced(carry, jax.tree.map(jnp.int32, span))
        rows = {
            k: x.at[index].set(row[k], mode="promise_in_bounds", wrap_negative_indices=False)
            for k, x in rows.items()
        }
        is_first = (bad != NEVER) & (first_bad == NEVER)
        first_bad = jnp.where(is_first, done + bad - span[1] + 1, first_bad)
        return index + 1, done + span[2] - span[1], carry, rows, first_bad

    _, row, bad = traced.eval_shape(carry, (epoch, offset, steps))
    rows = {k: jnp.zeros((_capacity(carry), *x.shape), x.dtype) for k, x in row.items()}
    first = jnp.int32(0), jnp.int32(0), carry, rows, jnp.full(bad.shape, NEVER, bad.dtype)
    return lax.while_loop(lambda last: last[1] < steps, add_record, first)[2:]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _advance(
    loop: Loop, batches: Batches, optimizer: Optimizer, carry: Carry, inputs: Inputs, call: Call
) -> tuple[Carry, Scalars, jax.Array]:
    one = functools.partial(record, loop, batches, optimizer, inputs, call.order)
    return advance(one, batches, carry, call.extent)


def predict(
    loop: Loop, batches: Batches, optimizer: Optimizer, carry: Carry, inputs: Inputs
) -> Model:
    count = min(batches.whole, _MOST_BATCHES_FOR_STATISTICS)
    order = batches.sample(inputs.key, count * batches.size) if needs_batches(carry) else None

    def take(index: Any) -> Any:
        assert order is not None
        return batches.take(inputs.data, order, index * batches.size, batches.size)

    return predictor(loop.objective, optimizer, carry, Cycle(take, count), inputs.key)


_predict = jax.jit(predict, static_argnums=(0, 1, 2))


def _row(
    loop: Loop,
    batches: Batches,
    skips: bool,
    inputs: Inputs,
    order: jax.Array,
    stop: jax.Array,
    model: Model,
    means: Scalars | None = None,
) -> Scalars:
    """The steps' means, and what is measured on the model."""
    row = with_channels_last(
        functools.partial(_evaluate, loop, batches, inputs, order, stop), model
    )
    if loop.stops_on_training and loop.monitor not in row:
        score = functools.partial(_training_loss, loop, batches, skips, inputs)
        means = with_channels_last(score, model)
    return merge(means or {}, row)


_measure = jax.jit(_row, static_argnums=(0, 1, 2))


def _training_loss(
    loop: Loop, batches: Batches, skips: bool, inputs: Inputs, model: Model
) -> Scalars:
    """The loss and its outputs, a batch at a time, on the same examples at every record."""
    count = min(_sample_size(batches), batches.examples)
    order = jnp.arange(count) if count == batches.examples else batches.sample(inputs.key, count)

    def add(size: int, _: None, index: Any) -> tuple[None, Tally]:
        batch = batches.take(inputs.data, order, index * batches.size, size)
        row = loop.objective.score(model, batch, jax.random.fold_in(inputs.key, index))
        share = jnp.asarray(size / batches.size, float)
        tally = Tally({name: x * share for name, x in row.items()}, share, jnp.int32(NEVER))
        return None, tally.counted_if(jnp.isfinite(row["loss"])) if skips else tally

    size = min(batches.size, count)
    whole, rest = divmod(count, size)
    tally = repeat(functools.partial(add, size), None, 0, whole)[1]
    return (tally.plus(add(rest, None, whole)[1]) if rest else tally).means()


def _sample_size(batches: Batches) -> int:
    # All the training data at every record within an epoch would take quadratic time.
    return max(_LEAST_SAMPLE, batches.stride * batches.size)


def _evaluate(
    loop: Loop, batches: Batches, inputs: Inputs, order: jax.Array, stop: jax.Array, model: Model
) -> Scalars:
    def on_all() -> Scalars:
        return loop.objective.measure(model, inputs.data)

    def on_sample() -> Scalars:
        return loop.objective.measure(model, batches.take(inputs.data, order, 0, sample))

    if inputs.validation is not None:
        return loop.objective.validate(model, inputs.validation)
    sample = _sample_size(batches)
    if loop.objective.metrics is None or sample >= batches.examples:
        return on_all()
    return jax.lax.cond(stop == batches.steps, on_all, on_sample)


def run(
    compiled: Callable[[Carry, Call], Any],
    batches: Batches,
    key: jax.Array,
    carry: Carry,
    position: Position,
    steps: int,
    singly: bool,
    bar: tqdm,
) -> Iterator[Records]:
    """Take `steps` steps through `compiled`, which is `advance` with its other arguments bound."""
    end, count, drawn, order = position.step + steps, 1, None, None
    while True:
        if batches.records > 1 and drawn != position.epoch:
            drawn, order = position.epoch, _draw(batches, key, position.epoch)
        ends = batches.ends(position.offset, end - position.step, count)
        taken = int(ends[-1]) if len(ends) else 0
        started = time.perf_counter()
        call = Call(np.array([position.epoch, position.offset, taken], np.int32), order)
        carry, columns, bad = compiled(carry, call)
        rows = {name: np.asarray(column)[: len(ends)] for name, column in columns.items()}
        in_time = int(count * _SECONDS_PER_CALL / (time.perf_counter() - started))
        count = 1 if singly else min(max(in_time, 1), _capacity(carry))

        rows, bad = {"step": position.step + ends} | rows, np.asarray(bad).astype(np.int64)
        diverged_at = np.where(bad == NEVER, 0, position.step + bad)
        epochs, offset = divmod(position.offset + taken, batches.steps)
        position = Position(position.epoch + epochs, offset, position.step + taken)
        show_loss(bar, rows["loss"])
        bar.update(taken * carry.metric.size)
        yield Records(carry, position, rows, diverged_at, position.step == end)
        if position.step == end:
            return


@functools.partial(jax.jit, static_argnums=0)
def _draw(batches: Batches, key: jax.Array, epoch: int) -> jax.Array:
    """An epoch's order, for one key or for each of several."""
    if key.ndim:
        return jax.vmap(batches.draw, (0, None))(key, epoch)
    return batches.draw(key, epoch)
