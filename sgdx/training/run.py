"""The host's loop for `fit` and `sweep`: a run's start, its history, and its divergence."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from sgdx._trees import is_trainable
from sgdx.training.arguments import is_stream
from sgdx.training.arrays import ArraySource
from sgdx.training.model import Model
from sgdx.training.records import HistoryBuffer, Report, Snapshot
from sgdx.training.stream import StreamSource
from sgdx.training.trainer import NEVER

Mode = Literal["min", "max"]


class Run:
    """One run of `fit`, or the runs of a sweep that train together.

    Attributes:
        start: where it began. These arrays are never donated.
        now: where it stands.
        maximises: whether the monitored value should rise.
        diverged_at: for each run, the step at which it diverged, counted from 1; or else 0.
    """

    def __init__(
        self,
        source: ArraySource | StreamSource,
        start: Snapshot,
        mode: Mode | None,
        stopping: bool = False,
        expected_records: int = 0,
    ) -> None:
        carry, plateaus = source.trainer.begin(start.carry)
        self.source, self.start, self.mode = source, start, mode
        self.now = start._replace(carry=carry)
        self.maximises = _maximises(source.trainer.monitor, mode, plateaus, stopping)
        self.history = HistoryBuffer(expected_records)
        self.diverged_at = np.zeros(carry.metric.shape, np.int64)

    def train(
        self,
        epochs: int | None,
        steps: int | None,
        bar: tqdm,
        should_stop: Callable[[Report], bool] = lambda report: False,
        each_record: bool = False,
    ) -> None:
        """Train to the end, or until every run has diverged, or `should_stop` says so.

        That is asked at each report. With `each_record`, no report has more than one record.
        """
        for report in self.source.reports(self.now, epochs, steps, each_record, bar):
            step, self.now = self.now.position.step, report.now
            self.history.extend(report.rows)
            if not len(report.rows["step"]):  # a run of no steps
                break
            if not bar.disable:  # of many runs, show the least loss
                least = np.fmin.reduce(report.rows["loss"][-1], None)
                bar.set_postfix(loss=f"{least:.4g}", refresh=False)
            if (diverged := report.diverged_after != NEVER).any():
                self._mark_diverged(diverged, step + report.diverged_after.astype(np.int64))
                if self.diverged_at.all():
                    return
            if should_stop(report):
                break
        # No loss is computed after the last update, so only the model can show that it went wrong.
        self._mark_diverged(self.is_broken(self.now.carry.model), self.now.position.step)

    def eval_model(self, at: Snapshot) -> Model:
        """The model to predict with."""
        return at.eval_model or self.source.eval_model(at)

    def checked_eval_model(self, at: Snapshot) -> Model:
        """As `eval_model`. If that is broken, as by a pending step, the run has diverged there."""
        model = self.eval_model(at)
        self._mark_diverged(self.is_broken(model), at.position.step)
        return model

    def is_broken(self, model: Model) -> np.ndarray:
        """For each run, whether more of the model's numbers are not finite than at the start."""
        # They are counted because a model may hold infinities on purpose, as in an attention mask.
        now, start = self.now.carry, self.start.carry
        count = np.asarray(_count_not_finite(model, now.metric.ndim))
        if not count.any():
            return count > 0
        return count > np.asarray(_count_not_finite(start.model, start.metric.ndim))

    def check_validation_is_finite(self) -> None:
        """Raise if the validation data explain why the monitored value is not finite."""
        validation, monitor = self.source.validation, self.source.trainer.monitor
        if validation is None or not monitor.startswith("val_"):
            return
        if self.source.trainer.shared_mesh:  # no process can read all the rows
            return
        for number, batch in enumerate(validation if is_stream(validation) else [validation]):
            for path, leaf in jax.tree.leaves_with_path(batch):
                leaf = np.atleast_1d(np.asarray(leaf))
                if is_trainable(leaf) and not (finite := np.isfinite(leaf)).all():
                    where = jax.tree_util.keystr(path) + f" in batch {number}" * is_stream(
                        validation
                    )
                    raise ValueError(
                        f"{monitor} is not finite, and neither is row {np.argwhere(~finite)[0, 0]} "
                        f"of validation{where}; drop that row or fill it in"
                    )

    def _mark_diverged(self, diverged: np.ndarray, step: np.ndarray | int) -> None:
        self.diverged_at = np.where(diverged & (self.diverged_at == 0), step, self.diverged_at)


def progress_bar(steps: int | None, show: bool) -> tqdm:
    return tqdm(total=steps, unit="step", disable=not show, delay=1, leave=False)


def _maximises(monitor: str, mode: Mode | None, plateaus: list[Array], stopping: bool) -> bool:
    """Whether the monitored value should rise. `plateaus` has each `on_plateau`'s own answer."""
    if mode not in (None, "min", "max"):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}')
    rising = {bool(np.all(x)) for x in plateaus}
    if mode is None and monitor.endswith(("loss", "error")):
        mode = "min"
    elif mode is None and rising == {True}:  # not on_plateau's default, so the user chose it
        mode = "max"
    elif mode is None and (rising or stopping):
        raise ValueError(
            f'should {monitor} fall or rise? Pass mode="min" or mode="max", and the same to '
            "on_plateau if you use it"
        )
    if rising - {mode == "max"}:
        raise ValueError(
            f"monitor={monitor!r} should {'rise' if mode == 'max' else 'fall'}, but on_plateau "
            f'waits for the opposite; give it mode="{mode}", or change monitor= or mode= here'
        )
    return mode == "max"


@functools.partial(jax.jit, static_argnums=1)
def _count_not_finite(model: Model, run_axes: int) -> Array | int:
    leaves = filter(is_trainable, jax.tree.leaves(model))
    return sum(jnp.sum(~jnp.isfinite(x), axis=tuple(range(run_axes, x.ndim))) for x in leaves)
