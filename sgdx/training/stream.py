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
from sgdx.training.loop import NEVER, Carry, Loop, Tally, evaluated, repeat
from sgdx.training.objective import Scalars, merge
from sgdx.training.records import Position, Records, show_loss
from sgdx.training.stacking import as_array, stacks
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
                carry, tally, taken = self._train(carry, some, epoch, offset, bar)
                offset, step, exhausted = offset + taken, step + taken, taken < wanted
                if not taken:
                    break
                row = self._row(carry, tally)
                finished = exhausted or offset == size
                if (finished or offset % stride == 0) and np.isfinite(row[self.loop.monitor]):
                    carry = _with_metric(carry, row[self.loop.monitor])
                bad = 0 if tally.first_bad == NEVER else step - offset + int(tally.first_bad) + 1
                rows = {name: np.array([x]) for name, x in ({"step": step} | row).items()}
                here = Position(epoch + 1, 0, step) if finished else Position(epoch, offset, step)
                show_loss(bar, rows["loss"])
                yield Records(carry, here, rows, np.array([bad]), step == end)
            if step == end:
                return
            if step == began:
                return _ran_out(step - position.step)
            epoch, offset = epoch + 1, 0

    def _train(
        self, carry: Carry, batches: Iterator[Any], epoch: int, start: int, bar: tqdm
    ) -> tuple[Carry, Tally, int]:
        """The steps of one record, or those until a loss is seen not to be finite."""
        sums, stop = _LateSum(), start
        # Flat, because flattening a model at each call can take longer than a step.
        leaves, tree = jax.tree.flatten(carry)
        steps = _compile_steps(self.loop, self.optimizer, tree)
        for data, count in stacks(batches):
            span = np.array([epoch, stop, stop := stop + (count or 1)], np.int32)
            leaves, tally = steps(count > 0, leaves, data, self.key, span)
            sums.add(tally)
            bar.update(count or 1)
            if sums.diverged:
                break
        return jax.tree.unflatten(tree, leaves), sums.total(), stop - start

    def _row(self, carry: Carry, tally: Tally) -> dict[str, Any]:
        with np.errstate(invalid="ignore"):  # every batch may have been skipped
            row = {name: total / tally.shares for name, total in tally.totals.items()}
        row = merge(row, self._validate(carry))
        row |= jax.device_get(_learning_rate(carry.state))
        self.loop.check_monitor(row)
        return row

    def _check_validation(self, carry: Carry) -> None:
        """Trace it now, so that a mistake does not wait for the first record."""
        if self.validation is None:
            return
        batch = next(_validation_batches(self.validation), None)
        if batch is None:
            raise ValueError("validation is empty: it gave no batch")
        names = _validate.eval_shape(self.loop, self.optimizer, carry, batch)
        if self.loop.monitor.startswith("val_"):
            self.loop.check_monitor(names)

    def _validate(self, carry: Carry) -> dict[str, Any]:
        """Means over the validation batches, each weighted by its examples."""
        if self.validation is None:
            return {}
        totals: dict[str, float] = {}
        examples = 0
        for batch in _validation_batches(self.validation):
            size = next((len(x) for x in jax.tree.leaves(batch) if x.ndim), 1)
            examples += size
            for name, value in _validate(self.loop, self.optimizer, carry, batch).items():
                totals[name] = totals.get(name, 0) + size * float(value)
        return {name: carry.metric.dtype.type(total / examples) for name, total in totals.items()}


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


def _validation_batches(validation: Iterable[Any]) -> Iterator[Any]:
    for batch in validation:
        check_integers("validation", arrays := jax.tree.map(as_array, batch))
        yield arrays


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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _validate(loop: Loop, optimizer: Optimizer, carry: Carry, batch: Any) -> Scalars:
    return loop.objective.validate(evaluated(optimizer, carry), batch)


_learning_rate = jax.jit(stepping.learning_rate)
_with_metric = jax.jit(functools.partial(Carry.with_metric, wanted=True), donate_argnums=0)
