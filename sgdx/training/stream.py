"""Training on an iterator of batches. The host loads while the device works."""

import dataclasses
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from sgdx.training import stepping
from sgdx.training.batches import check_integers
from sgdx.training.loop import NEVER, Carry, Loop, Tally, repeat
from sgdx.training.objective import Model, Scalars, merge
from sgdx.training.prediction import Cycle, needs_batches, predictor
from sgdx.training.records import Position, Records, show_loss
from sgdx.training.skipping import skips_bad_batches
from sgdx.training.stacking import Recent, as_array, examples_in, stacks
from sgdx.training.stepping import Optimizer

_DEFAULT_STRIDE = 100


def is_stream(data: Any) -> bool:
    """Tell an iterable of batches from an array, a tensor, or a pytree of those."""
    is_object = not hasattr(data, "shape") and not isinstance(data, str)
    return is_object and isinstance(data, Iterable) and jax.tree_util.all_leaves([data])


def length(data: Iterable[Any]) -> int:
    """The batches in a pass over a loader, or 0 if that is unknown."""
    return 0 if isinstance(data, Iterator) else operator.length_hint(data)


@dataclasses.dataclass(frozen=True)
class Stream:
    """The records of one run of `fit`, which come singly."""

    loop: Loop
    optimizer: Optimizer
    data: Iterable[Any]
    validation: Iterable[Any] | None
    key: jax.Array
    record_every: int | None

    def records(
        self,
        carry: Carry,
        position: Position,
        epochs: int | None,
        steps: int | None,
        singly: bool,
        bar: tqdm,
    ) -> Iterator[Records]:
        """Train for some passes or some steps, taking no batch that is not trained on."""
        self._check_validation(carry)
        epoch, offset, step = position
        if offset and not isinstance(self.data, Iterator):
            epoch, offset = epoch + 1, 0  # a loader cannot be entered halfway
        size, end = length(self.data), NEVER if steps is None else step + steps
        stride = self.record_every or size or _DEFAULT_STRIDE
        bar.total = steps or size * (epochs or 0) or None
        for _ in itertools.count() if epochs is None else range(epochs):
            batches, began, exhausted = iter(self.data), step, False
            while step < end and not exhausted:
                wanted = min(stride - offset % stride, end - step)
                some = itertools.islice(batches, wanted)
                carry, tally, taken, recent = self._train(carry, some, epoch, offset, bar)
                offset, step, exhausted = offset + taken, step + taken, taken < wanted
                if not taken:
                    break
                row = self._row(carry, tally, recent)
                finished = exhausted or offset == size
                if (finished or offset % stride == 0) and np.isfinite(row[self.loop.monitor]):
                    carry = _with_metric(carry, row[self.loop.monitor])
                bad = 0 if tally.first_bad == NEVER else step - offset + int(tally.first_bad) + 1
                if not bad and self.loop.monitor != "loss":
                    bad = 0 if np.isfinite(row[self.loop.monitor]) else step
                rows = {name: np.array([x]) for name, x in ({"step": step} | row).items()}
                here = Position(epoch + 1, 0, step) if finished else Position(epoch, offset, step)
                show_loss(bar, rows["loss"])
                yield Records(carry, here, rows, np.array(bad), step == end, recent)
            if step == end:
                return
            if step == began:
                return _ran_out(step - position.step)
            epoch, offset = epoch + 1, 0

    def predict(self, carry: Carry, recent: Any) -> Model:
        """The model to predict with."""
        function = _compiled_predict if needs_batches(carry) else _predict
        return function(self.loop, self.optimizer, carry, recent, self.key)

    def measure(self, model: Model, carry: Carry, position: Position | None = None) -> Scalars:
        """What a record would measure on the model."""
        row = {}
        if self.loop.stops_on_training:
            scores = _over(self.data, lambda batch: _score(self.loop, model, batch, self.key))
            skips = skips_bad_batches(carry.state)
            row = _means(x for x in scores if not skips or np.isfinite(x[1]["loss"]))
        if self.validation is not None:
            row |= _means(_over(self.validation, functools.partial(_validate, self.loop, model)))
        return {name: carry.metric.dtype.type(x) for name, x in row.items()}

    def _train(
        self, carry: Carry, batches: Iterator[Any], epoch: int, start: int, bar: tqdm
    ) -> tuple[Carry, Tally, int, Any]:
        """The steps of one record, or those until a loss is seen not to be finite."""
        sums, stop = _LateSum(), start
        recent, keeps = Recent(), needs_batches(carry)
        # Flat, because flattening a model at each call can take longer than a step.
        leaves, tree = jax.tree.flatten(carry)
        steps = _compile_steps(self.loop, self.optimizer, tree)
        for data, count in stacks(batches):
            span = np.array([epoch, stop, stop := stop + (count or 1)], np.int32)
            leaves, tally = steps(count > 0, leaves, data, self.key, span)
            sums.add(tally)
            if keeps:
                recent.add(data, count)
            bar.update(count or 1)
            if sums.diverged:
                break
        return jax.tree.unflatten(tree, leaves), sums.total(), stop - start, recent.stacked()

    def _row(self, carry: Carry, tally: Tally, recent: Any) -> dict[str, Any]:
        with np.errstate(invalid="ignore"):  # every batch may have been skipped
            row = tally.means()
        if self.loop.stops_on_training:
            row |= self.measure(self.predict(carry, recent), carry)
        elif self.validation is not None:
            row = merge(row, self.measure(self.predict(carry, recent), carry))
        row |= jax.device_get(_learning_rate(carry.state))
        self.loop.check_monitor(row)
        return row

    def _check_validation(self, carry: Carry) -> None:
        """Trace it now, so that a mistake does not wait for the first record."""
        if self.validation is None:
            return
        batch = next(_as_arrays(self.validation), None)
        if batch is None:
            raise ValueError("validation is empty: it gave no batch")
        names = _validate.eval_shape(self.loop, carry.model, batch)
        if self.loop.monitor.startswith("val_"):
            self.loop.check_monitor(names)


class _LateSum:
    """Adds up tallies one call late, which keeps the device busy and bounds the calls in flight."""

    def __init__(self) -> None:
        self._sum: Any = None
        self._running: Tally | None = None

    def add(self, tally: Tally | None) -> None:
        finished, self._running = jax.tree.map(np.asarray, self._running), tally
        if finished is not None:
            with np.errstate(all="ignore"):  # a diverging run overflows, and is reported later
                self._sum = finished if self._sum is None else self._sum.plus(finished, min)

    @property
    def diverged(self) -> bool:
        return self._sum is not None and self._sum.first_bad != NEVER

    def total(self) -> Tally:
        self.add(None)
        return self._sum


def _as_arrays(loader: Iterable[Any]) -> Iterator[Any]:
    for batch in loader:
        check_integers("validation", arrays := jax.tree.map(as_array, batch))
        yield arrays


def _over(loader: Iterable[Any], score: Callable[[Any], Scalars]) -> Iterator[tuple[int, Scalars]]:
    """Each batch's size and scores."""
    return ((examples_in(batch), score(batch)) for batch in _as_arrays(loader))


def _means(scores: Iterable[tuple[int, Scalars]]) -> dict[str, float]:
    """Means over batches, each weighted by its examples."""
    totals: dict[str, float] = {}
    examples = 0
    for size, row in scores:
        examples += size
        for name, value in row.items():
            totals[name] = totals.get(name, 0) + size * float(value)
    return {name: total / examples for name, total in totals.items()}


def _ran_out(steps: int) -> None:
    if not steps:
        raise ValueError("data is empty: it gave no batch. An iterator can be used only once")
    warnings.warn(
        f"data ran out after {steps} steps, so fit stopped there; pass a loader that can start "
        "again, or an endless iterator",
        stacklevel=5,
    )


@functools.lru_cache(maxsize=32)
def _compile_steps(loop: Loop, optimizer: Optimizer, tree: Any) -> Callable[..., Any]:
    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def steps(stacked: bool, leaves: list[Any], data: Any, key: jax.Array, span: Any) -> Any:
        epoch, start, stop = span

        def step(carry: Carry, index: jax.Array) -> tuple[Carry, Tally]:
            batch = jax.tree.map(lambda column: column[index - start], data) if stacked else data
            return loop.step(optimizer, carry, batch, key, epoch, index)

        carry = tree.unflatten(leaves)
        carry, tally = repeat(step, carry, start, stop) if stacked else step(carry, start)
        return tree.flatten_up_to(carry), tally

    return steps


@functools.partial(jax.jit, static_argnums=0)
def _validate(loop: Loop, model: Model, batch: Any) -> Scalars:
    return loop.objective.validate(model, batch)


@functools.partial(jax.jit, static_argnums=0)
def _score(loop: Loop, model: Model, batch: Any, key: jax.Array) -> Scalars:
    return loop.objective.score(model, batch, key)


def _predict(loop: Loop, optimizer: Optimizer, carry: Carry, recent: Any, key: jax.Array) -> Model:
    def take(index: Any) -> Any:
        return jax.tree.map(lambda column: column[index], recent)

    cycle = None if recent is None else Cycle(take, examples_in(recent))
    return predictor(loop.objective, optimizer, carry, cycle, key)


_compiled_predict = jax.jit(_predict, static_argnums=(0, 1))
_learning_rate = jax.jit(stepping.learning_rate)
_with_metric = jax.jit(functools.partial(Carry.with_metric, wanted=True), donate_argnums=0)
