"""What `fit` adds to the host's loop: early stopping, the callback, and divergence errors."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from sgdx.training.accumulated import emptied
from sgdx.training.arguments import to_devices
from sgdx.training.arrays import ArraySource
from sgdx.training.processes import exchange, failing_together, is_first_process
from sgdx.training.records import History, Report, Snapshot
from sgdx.training.results import Checkpoint, DivergenceError, FitResult, pack_best
from sgdx.training.run import Run, progress_bar
from sgdx.training.trainer import own_copy

# A backup costs less than one dense step, but as much as hundreds of steps on a table's rows.
_STEPS_PER_BACKUP, _ROW_STEPS_PER_BACKUP = 100, 10_000


class Supervisor:
    """Watches the records of one run.

    Attributes:
        best: under `patience`, the best record so far, which may come from a checkpoint.
        failures: the number of records since that one.
        backup: a recent copy of the run, to recover from if it diverges.
    """

    def __init__(
        self,
        run: Run,
        progress: bool,
        callback: Callable[[FitResult], object] | None = None,
        patience: int | None = None,
        best: Snapshot | None = None,
        failures: int = 0,
    ) -> None:
        self.run, self.progress, self.callback, self.patience = run, progress, callback, patience
        self.mesh = run.source.trainer.shared_mesh
        self.best: Snapshot | None = None
        self.failures, self.backup = 0, run.start
        if patience is not None and run.start.position.step:
            best = best or run.now
            carry, eval_model = own_copy(to_devices((best.carry, best.eval_model)))
            self.best = best._replace(carry=carry, eval_model=eval_model)
            self.failures = failures
        self._best_score: float | None = None  # measured at the first record; lower is better

    def train(self, epochs: int | None, steps: int | None) -> FitResult:
        if self._is_out_of_patience():
            epochs, steps = None, 0
        self._run(epochs, steps)
        run, end = self.run, self.best or self.run.now
        if not run.diverged_at:
            end = end._replace(eval_model=run.checked_eval_model(end))
        if run.diverged_at:
            raise self._divergence(int(run.diverged_at))
        return self._result(end, run.history.read())

    def _run(self, epochs: int | None, steps: int | None) -> None:
        each_record = self.patience is not None or self.callback is not None
        with progress_bar(None, self.progress and is_first_process(self.mesh)) as bar:
            self.run.train(epochs, steps, bar, self._should_stop, each_record)

    def _should_stop(self, report: Report) -> bool:
        """Update the backup and the best record, and call the callback."""
        if self._best_score is None:  # no sooner, since an iterator has no recent batches until now
            self._best_score = self._measure_best(report.now)
        score = self._score(report.rows[self.run.source.trainer.monitor][-1])
        improved = self.patience is not None and score < self._best_score
        if improved or self.callback is not None or self._backup_is_due(report):
            if self.run.is_broken(report.now.carry.model):
                return True
            copy = report.now._replace(carry=own_copy(report.now.carry))
            if self.callback is not None:
                copy = copy._replace(eval_model=self.run.checked_eval_model(copy))
                if self.run.diverged_at:
                    return True
            self.backup = copy
        self.failures += 1
        if improved:
            self.best, self._best_score, self.failures = self.backup, score, 0
        return self._callback_stops() or self._is_out_of_patience()

    def _score(self, value: float) -> float:
        return -value if self.run.maximises else value

    def _is_out_of_patience(self) -> bool:
        return self.patience is not None and self.failures > self.patience

    def _measure_best(self, now: Snapshot) -> float:
        """Score a checkpoint's best record anew, since the data or the monitor may have changed."""
        if self.best is None:
            return math.inf
        source, saved = self.run.source, self.best.carry.pending_metric
        model = self.run.eval_model(self.best._replace(recent=now.recent))
        value = float(source.measure(model, self.best).get(source.trainer.monitor, math.nan))
        # This compiled program may round otherwise than the one that saved it, and break a tie.
        value = saved if math.isclose(value, saved, rel_tol=1e-5) else value
        self.best = self.best._replace(eval_model=model) if math.isfinite(value) else None
        return math.inf if self.best is None else self._score(value)

    def _backup_is_due(self, report: Report) -> bool:
        step = report.now.position.step
        gap = min(_STEPS_PER_BACKUP, (step - self.run.start.position.step) // 10)
        if self.run.source.trainer.tables is not None:
            gap = _ROW_STEPS_PER_BACKUP
        return not report.is_last and step - self.backup.position.step >= gap

    def _callback_stops(self) -> bool:
        if self.callback is None:
            return False
        now, packed = self.backup, None
        if self.patience is not None:
            packed = pack_best(now.carry.pending_metric, self.best or now, self.failures)
        result = self._result(now, self.run.history.read(), packed)
        with failing_together(self.mesh):
            answer = self.callback(result)
            # True is ambiguous: Orbax's `CheckpointManager.save` returns it when it has saved.
            if isinstance(answer, bool | np.bool_ | jax.Array):
                raise TypeError(
                    f'callback returned {answer}; return "stop" to end the run, or None'
                )
        return any(exchange(self.mesh, isinstance(answer, str) and answer == "stop"))

    def _result(
        self, at: Snapshot, history: History, packed_best: dict[str, object] | None = None
    ) -> FitResult:
        join, model = self.run.source.trainer.functions.skeleton.join, self.run.eval_model(at)
        carry, (epoch, offset, step) = at.carry, at.position
        metric, model_state = packed_best or carry.pending_metric, carry.model.model_state
        saved = Checkpoint(join(carry.model), carry.state, epoch, metric, step, offset, model_state)
        return FitResult(join(model), history, saved, model.model_state)

    def _divergence(self, step: int) -> DivergenceError:
        run, monitor = self.run, self.run.source.trainer.monitor
        before = run.history.read(step - 1)
        cause = "the loss or a number in the model is not finite"
        advice = "Lower the learning rate, clip the gradients, or look for NaN in the data"
        if step == run.start.position.step + 1:
            advice = "That is the first step: look for NaN in the data, the parameters and the loss"
        last = {name: column[-1:] for name, column in run.history.read(step).items()}
        if step in last["step"] and np.isfinite(last["loss"]) and not np.isfinite(last[monitor]):
            if not len(before["step"]):  # bad validation data would show at the first record
                run.check_validation_is_finite()
            cause = f"{monitor} is not finite"
        error = DivergenceError(
            f"training diverged at step {step}: {cause}. {advice}. This error's .history has the "
            "records so far, and .recover() gives the run at its last finite record"
        )
        error.step, error.history = step, before
        error.recover = functools.partial(self._recover, step)
        if self.best is not None:
            error.recover = functools.partial(self._finite_result, self.best, before)
        return error

    def _recover(self, bad_step: int) -> FitResult:
        """The backup, trained on to the last finite record if the data can be read again."""
        run, start, steps = self.run, self.backup, 0
        if isinstance(run.source, ArraySource):
            # The weights after bad_step - 2 updates are the last whose loss is known to be finite.
            last = int(run.history.read(bad_step - 2)["step"].max(initial=run.start.position.step))
            start = start if start.position.step <= last else run.start
            steps = last - start.position.step
        again = Run(run.source, start, run.mode)
        again.history.extend(run.history.read(start.position.step))
        replay = Supervisor(again, self.progress)
        replay._run(None, steps)
        if again.diverged_at:  # an accelerator need not repeat its arithmetic exactly
            return replay._recover(int(again.diverged_at))
        return replay._finite_result(again.now, again.history.read())

    def _finite_result(self, at: Snapshot, history: History) -> FitResult:
        """The result at that point. Waiting gradients are dropped if their step is not finite."""
        model = self.run.eval_model(at)
        if self.run.is_broken(model):
            carry = at.carry._replace(state=emptied(at.carry.state))
            return self._result(at._replace(carry=carry, eval_model=None), history)
        return self._result(at._replace(eval_model=model), history)
