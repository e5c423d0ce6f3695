"""The host's loop in `fit`: the history, divergence, early stopping and the callback."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sgdx.training import driver
from sgdx.training.arrays import Arrays
from sgdx.training.batches import mesh_sharding
from sgdx.training.loop import Carry
from sgdx.training.records import History, Records, Table, progress_bar
from sgdx.training.results import Checkpoint, DivergenceError, FitResult
from sgdx.training.stepping import Optimizer, eval_params, plateau_modes
from sgdx.training.stopping import Snapshot, packed
from sgdx.training.stream import Stream

# A spare copy costs less than one dense step, but as much as hundreds of steps on a table's rows.
_STEPS_PER_SPARE, _ROW_STEPS_PER_SPARE = 100, 10_000


@dataclasses.dataclass(frozen=True)
class Run:
    source: Arrays | Stream
    validation: Any
    mode: driver.Mode | None
    patience: int | None
    callback: Callable[[FitResult], Any] | None
    progress: bool

    def train(
        self,
        start: Snapshot,
        epochs: int | None,
        steps: int | None,
        before: History | None = None,
        best: Snapshot | None = None,
        failures: int = 0,
    ) -> FitResult:
        """Train from `start`, adding to the records that came `before`.

        `best` is the best of the earlier records, and `failures` is how many have come since.
        """
        monitor, stopping = self.source.loop.monitor, self.patience is not None
        watched = stopping or self.callback is not None
        carry, plateaus = _first_carry(self.source.optimizer, start.carry)
        sign = -1 if driver.maximises(monitor, self.mode, plateaus, stopping) else 1
        table, least = Table(before), None
        now, spare = start._replace(carry=carry), start
        best = _own(best or now) if stopping and start.position.step else None
        if self._out_of_patience(failures):
            return self._result(best or now, table.history())
        with progress_bar(None, self.progress) as bar:
            for records in self.source.records(carry, now.position, epochs, steps, watched, bar):
                table.extend(records.rows)
                now = Snapshot(records.carry, records.position, records.recent)
                if bad_step := int(records.diverged_at):
                    raise self._divergence(bad_step, table, start, spare, best)
                if not len(records.rows["step"]):  # a run of no steps
                    break
                if least is None:  # no sooner, since an iterator has no recent batches until now
                    best, least = self._earlier_best(best, now, sign)
                score = sign * records.rows[monitor][-1]
                improved = stopping and score < least
                if (
                    improved
                    or self.callback is not None
                    or self._spare_is_due(start, spare, records)
                ):
                    if driver.is_broken(now.carry.model, start.carry.model):
                        break
                    spare = now._replace(carry=driver.own_copy(now.carry))
                    spare = spare if self.callback is None else self._with_predictor(spare)
                failures += 1
                if improved:
                    least, best, failures = score, spare, 0
                if self._callback_stops(spare, table, best, failures):
                    break
                if self._out_of_patience(failures):
                    break
        # No loss comes after the last update to show that it went wrong.
        if driver.is_broken(now.carry.model, start.carry.model):
            raise self._divergence(now.position.step, table, start, spare, best)
        return self._result(best or now, table.history())

    def _out_of_patience(self, failures: int) -> bool:
        return self.patience is not None and failures > self.patience

    def _earlier_best(
        self, best: Snapshot | None, now: Snapshot, sign: int
    ) -> tuple[Snapshot | None, float]:
        """The record to beat and its score, measured anew: the data or the monitor may differ."""
        if best is None:
            return None, math.inf
        model = best.predictor or self.source.predict(best.carry, now.recent)
        row = self.source.measure(model, best.carry, best.position)
        value = float(row.get(self.source.loop.monitor, math.nan))
        # Another program may round differently, and a tie must stay a tie.
        value = best.metric if math.isclose(value, best.metric, rel_tol=1e-5) else value
        if not math.isfinite(value):
            return None, math.inf
        return best._replace(predictor=model), sign * value

    def _with_predictor(self, snapshot: Snapshot) -> Snapshot:
        model = snapshot.predictor or self.source.predict(snapshot.carry, snapshot.recent)
        return snapshot._replace(predictor=model)

    def _spare_is_due(self, start: Snapshot, spare: Snapshot, records: Records) -> bool:
        step = records.position.step
        gap = min(_STEPS_PER_SPARE, (step - start.position.step) // 10)
        if self.source.loop.tables is not None:
            gap = _ROW_STEPS_PER_SPARE
        return not records.last and step - spare.position.step >= gap

    def _callback_stops(
        self, now: Snapshot, table: Table, best: Snapshot | None, failures: int
    ) -> bool:
        if self.callback is None:
            return False
        memory = None if self.patience is None else packed(now.metric, best or now, failures)
        answer = self.callback(self._result(now, table.history(), memory))
        # True would be ambiguous: Orbax's `CheckpointManager.save` returns it for a save.
        if isinstance(answer, bool | np.bool_ | jax.Array):
            raise TypeError(f'callback returned {answer}; return "stop" to end the run, or None')
        return isinstance(answer, str) and answer == "stop"

    def _result(
        self, snapshot: Snapshot, history: History, memory: dict[str, Any] | None = None
    ) -> FitResult:
        carry, (epoch, offset, step), _, predictor = self._with_predictor(snapshot)
        assert predictor is not None
        join, model = self.source.loop.objective.skeleton.join, carry.model
        params, metric = join(model.weights, model.fixed), memory or snapshot.metric
        checkpoint = Checkpoint(params, carry.state, epoch, metric, step, offset, model.model_state)
        return FitResult(join(*predictor[:2]), history, checkpoint, predictor.model_state)

    def _divergence(
        self, step: int, table: Table, start: Snapshot, spare: Snapshot, best: Snapshot | None
    ) -> DivergenceError:
        monitor = self.source.loop.monitor
        cause = "the loss or a number in the model is not finite"
        advice = "Lower the learning rate, clip the gradients, or look for NaN in the data"
        if step == start.position.step + 1:
            advice = "That is the first step: look for NaN in the data, the parameters and the loss"
        last = {name: column[-1:] for name, column in table.history(step).items()}
        if step in last["step"] and np.isfinite(last["loss"]) and not np.isfinite(last[monitor]):
            if not len(table.history(step - 1)["step"]):  # bad data would show at once
                driver.blame_validation(self.validation, monitor)
            cause = f"{monitor} is not finite"
        error = DivergenceError(
            f"training diverged at step {step}: {cause}. {advice}. This error's .history has the "
            "records so far, and .recover() gives the run at its last sound record"
        )
        error.step, error.history = step, table.history(step - 1)
        error.recover = functools.partial(self._recover, step, table, start, spare)
        if best is not None:
            error.recover = functools.partial(self._result, best, error.history)
        return error

    def _recover(self, bad_step: int, table: Table, start: Snapshot, spare: Snapshot) -> FitResult:
        """The spare copy, moved on to the last sound record if the data can be read again."""
        steps = 0
        if isinstance(self.source, Arrays):
            # The weights after bad_step - 2 updates are the last whose loss is known to be finite.
            sound = table.history(bad_step - 2)["step"].max(initial=start.position.step)
            spare = spare if spare.position.step <= sound else start
            steps = int(sound) - spare.position.step
        again = dataclasses.replace(self, patience=None, callback=None)
        try:
            return again.train(spare, None, steps, table.history(spare.position.step))
        except DivergenceError as sooner:  # an accelerator need not repeat its arithmetic exactly
            return sooner.recover()


def _own(snapshot: Snapshot) -> Snapshot:
    """A copy on the devices, whatever restored it."""
    carry, predictor = driver.own_copy(driver.place((snapshot.carry, snapshot.predictor)))
    return snapshot._replace(carry=carry, predictor=predictor)


def _first_carry(optimizer: Optimizer, start: Carry) -> tuple[Carry, list[jax.Array]]:
    """A carry that may be donated, and `plateau_modes` of the optimizer."""
    if not any(map(mesh_sharding, jax.tree.leaves(start.model))):
        return _begin(optimizer, start)
    if start.state is None:  # under jit, `zeros_like` would replicate the moments
        start = start._replace(state=optimizer.init(driver.own_copy(start.model.weights)))
    return _begin(optimizer, driver.place(start))


@functools.partial(jax.jit, static_argnums=0)
def _begin(optimizer: Optimizer, start: Carry) -> tuple[Carry, list[jax.Array]]:
    fresh = optimizer.init(driver.own_copy(start.model.weights))
    eval_params(optimizer, fresh, start.model.weights)  # so that it refuses before any training
    state = fresh if start.state is None else start.state
    expected: Any = jax.tree.structure(fresh)
    if expected != jax.tree.structure(state):
        raise ValueError(
            "the state to carry on from does not fit this optimizer and these parameters: "
            f"it is {jax.tree.structure(state)}, and they need {expected}"
        )
    return driver.own_copy(start._replace(state=state)), plateau_modes(fresh)
