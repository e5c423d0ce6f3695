"""Training on an iterator or a loader. The host loads batches while the device works."""

import dataclasses
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from sgdx._trees import PyTree
from sgdx.training.arguments import check_integers, is_stream
from sgdx.training.loss import LossAndMetrics, Scalars
from sgdx.training.model import Model
from sgdx.training.prediction import SampleBatches, eval_model, needs_batches
from sgdx.training.processes import spanning_mesh
from sgdx.training.records import Position, Report, Snapshot
from sgdx.training.skipping import skips_bad_batches
from sgdx.training.stacking import RecentBatches, as_array, examples_in, stacks
from sgdx.training.trainer import NEVER, Carry, Sums, Trainer, repeat

_DEFAULT_STRIDE = 100

_record = jax.jit(Trainer.record, donate_argnums=1)
_score = jax.jit(LossAndMetrics.score, static_argnums=0)
_validate = jax.jit(LossAndMetrics.validate, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class StreamSource:
    """Trains one run on an iterator or a loader of batches."""

    trainer: Trainer
    data: Iterable[PyTree]
    validation: Any  # arrays, a loader, or None
    record_every: int | None

    @property
    def length(self) -> int:
        """The batches in a pass over the data, or 0 if that is unknown."""
        return 0 if isinstance(self.data, Iterator) else operator.length_hint(self.data)

    def check(self, epochs: int | None, steps: int | None) -> None:
        """Raise if the run asks for something that these data cannot give."""
        if epochs is None and steps is None:
            raise ValueError(
                "an iterator may never end: pass steps=, or epochs= for whole passes over the data"
            )
        if isinstance(self.data, Iterator) and (epochs or 0) > 1:
            raise ValueError(
                f"an iterator can be read only once, not for epochs={epochs}; pass a loader that "
                "can start again, or chain the passes and give steps="
            )
        if self.trainer.functions.metrics is not None and self.validation is None:
            raise ValueError(
                "metrics need validation= when data is an iterator; to measure the training "
                "batches, let the loss return (value, {'accuracy': ...})"
            )
        if self.trainer.stops_on_training and (self.record_every or not self.length):
            raise ValueError(
                f"patience must measure {self.trainer.monitor} on the training data at each "
                "record, and these data cannot be read again there. Pass validation=, which may be "
                "some training examples, and monitor a val_ entry. Or pass a loader that has a "
                "len, with no record_every"
            )

    def reports(
        self, start: Snapshot, epochs: int | None, steps: int | None, each_record: bool, bar: tqdm
    ) -> Iterator[Report]:
        """Train, and always report at each record. Every batch that is read is trained on."""
        carry, (epoch, offset, step) = start.carry, start.position
        self._trace_validation(carry.model)
        if offset and not isinstance(self.data, Iterator):
            epoch, offset = epoch + 1, 0  # a loader cannot be entered halfway
        size, end = self.length, NEVER if steps is None else step + steps
        stride = self.record_every or size or _DEFAULT_STRIDE
        bar.total = steps or size * (epochs or 0) or None
        for _ in itertools.count() if epochs is None else range(epochs):
            batches, first_step, exhausted = iter(self.data), step, False
            while step < end and not exhausted:
                wanted = min(stride - offset % stride, end - step)
                some = itertools.islice(batches, wanted)
                carry, sums, taken, recent = self._train(carry, some, epoch, offset, bar)
                if not taken:
                    break
                first_offset, offset, step = offset, offset + taken, step + taken
                exhausted = taken < wanted
                finished = exhausted or offset == size
                here = Position(epoch + 1, 0, step) if finished else Position(epoch, offset, step)
                now, measured = Snapshot(carry, here, recent), {}
                if self.trainer.stops_on_training or self.validation is not None:
                    measured = self.measure(self.eval_model(now), now)
                scheduled = finished or offset % stride == 0
                carry, row, bad = _record(self.trainer, carry, sums, measured, offset, scheduled)
                rows = {name: np.asarray(x)[None] for name, x in ({"step": step} | row).items()}
                diverged_after = NEVER if int(bad) == NEVER else int(bad) - first_offset + 1
                yield Report(now._replace(carry=carry), rows, np.array(diverged_after), step == end)
            if step == end:
                return
            if step == first_step:
                return _ran_out(step - start.position.step)
            epoch, offset = epoch + 1, 0

    def eval_model(self, at: Snapshot) -> Model:
        """The model to predict with."""
        if needs_batches(at.carry):
            return _eval_model(self.trainer, at.carry, at.recent)
        return eval_model(self.trainer, at.carry, None)

    def measure(self, model: Model, at: Snapshot) -> Scalars:
        """The validation loss and the metrics, and the training loss if `patience` follows it."""
        functions, row = self.trainer.functions, {}
        if self.trainer.stops_on_training:
            score = functools.partial(_score, functions, model, key=self.trainer.key)
            row = _mean_over(_as_arrays(self.data), score, skips_bad_batches(at.carry.state))
        if self.validation is not None:
            validate = functools.partial(_validate, functions, model)
            row |= _mean_over(self._validation_batches(), validate, skips_bad=False)
        return {name: at.carry.metric.dtype.type(x) for name, x in row.items()}

    def _train(
        self, carry: Carry, batches: Iterator[PyTree], epoch: int, start: int, bar: tqdm
    ) -> tuple[Carry, Sums | None, int, PyTree]:
        """Train on the batches, or until the run is seen to diverge.

        Gives the carry, the sums, the number of steps, and `Snapshot.recent`.
        """
        sums, stop = _LaggingSums(), start
        recent, keeps_recent = RecentBatches(), needs_batches(carry)
        # The carry stays flat, because flattening a model at each call can take longer than a step.
        leaves, tree = jax.tree.flatten(carry)
        steps = _compile_steps(tree)
        for data, count in stacks(batches):
            if stop == start and spanning_mesh(data) and not self.trainer.shared_mesh:
                raise ValueError(
                    "the batches span several processes, but params do not; put params on the "
                    "batches' mesh with jax.device_put"
                )
            span = np.array([epoch, stop, stop := stop + (count or 1)], np.int32)
            leaves, latest = steps(count > 0, leaves, self.trainer, data, span)
            sums.add(latest)
            if keeps_recent:
                recent.add(data, count)
            bar.update(count or 1)
            if sums.total is not None and sums.total.first_bad != NEVER:
                break
        sums.add(None)
        return jax.tree.unflatten(tree, leaves), sums.total, stop - start, recent.stacked()

    def _validation_batches(self) -> Iterator[PyTree]:
        return _as_arrays(self.validation if is_stream(self.validation) else [self.validation])

    def _trace_validation(self, model: Model) -> None:
        """Show a mistake in the validation now, and not at the first record."""
        if self.validation is None:
            return
        batch = next(self._validation_batches(), None)
        if batch is None:
            raise ValueError("validation is empty: it gave no batch")
        names = _validate.eval_shape(self.trainer.functions, model, batch)
        if self.trainer.monitor.startswith("val_"):
            self.trainer.check_monitor(names)


class _LaggingSums:
    """Adds up each call's sums on the host, once the next call has been started.

    That keeps the device busy, and keeps the host at most one call ahead of it.
    """

    def __init__(self) -> None:
        self.total: Sums | None = None
        self._running: Sums | None = None

    def add(self, sums: Sums | None) -> None:
        finished, self._running = jax.tree.map(np.asarray, self._running), sums
        if finished is not None:
            with np.errstate(all="ignore"):  # a diverging run overflows, and is reported later
                self.total = finished if self.total is None else self.total.plus(finished, min)


def _as_arrays(loader: Iterable[PyTree]) -> Iterator[PyTree]:
    for batch in loader:
        check_integers("validation", arrays := jax.tree.map(as_array, batch))
        yield arrays


def _mean_over(
    batches: Iterable[PyTree], score: Callable[[PyTree], Scalars], skips_bad: bool
) -> dict[str, float]:
    """The means of the batches' scores, each weighted by its examples."""
    totals: dict[str, float] = {}
    examples = 0
    for batch in batches:
        size, row = examples_in(batch), score(batch)
        if not skips_bad or np.isfinite(row["loss"]):
            examples += size
            totals = {name: totals.get(name, 0) + size * float(x) for name, x in row.items()}
    return {name: total / examples for name, total in totals.items()}


def _ran_out(steps: int) -> None:
    if not steps:
        raise ValueError("data is empty: it gave no batch. An iterator can be used only once")
    warnings.warn(
        f"data ran out after {steps} steps, so fit stopped there; pass a loader that can start "
        "again, or an endless iterator",
        stacklevel=7,  # the line that called fit
    )


@functools.lru_cache(maxsize=32)
def _compile_steps(tree: Any) -> Callable[..., tuple[list[Array], Sums]]:
    """The steps on a batch or a stack of batches, for the leaves of a carry of this structure."""

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def steps(
        stacked: bool, leaves: list[Array], trainer: Trainer, data: PyTree, span: Array
    ) -> tuple[list[Array], Sums]:
        epoch, start, stop = span

        def step(carry: Carry, index: Array) -> tuple[Carry, Sums]:
            batch = jax.tree.map(lambda column: column[index - start], data) if stacked else data
            return trainer.step(carry, batch, epoch, index)

        carry = tree.unflatten(leaves)
        carry, sums = repeat(step, carry, start, stop) if stacked else step(carry, start)
        return tree.flatten_up_to(carry), sums

    return steps


@jax.jit
def _eval_model(trainer: Trainer, carry: Carry, recent: PyTree) -> Model:
    def take(index: Array | int) -> PyTree:
        return jax.tree.map(lambda column: column[index], recent)

    batches = None if recent is None else SampleBatches(take, examples_in(recent))
    return eval_model(trainer, carry, batches)
