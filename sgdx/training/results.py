"""What `fit` returns and raises."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sgdx.training import stopping
from sgdx.training.objective import Model
from sgdx.training.records import History, Position
from sgdx.training.skeleton import split


class Checkpoint(NamedTuple):
    """Where a run stands. Give it to `fit` in place of `params` to carry on.

    `Checkpoint(params, state, step=steps_so_far)` takes over from a loop of your own.

    >>> optimizer, w = sgdx.momentum(0.1), jnp.ones(2)
    >>> start = sgdx.Checkpoint(w, optimizer.init(w), step=10)
    >>> sgdx.fit(lambda w, _: w @ w, start, None, optimizer, steps=2).history["step"].tolist()
    [11, 12]

    Attributes:
        params: the parameters that the optimizer steps from (for Nesterov, the look-ahead point).
        state: the optimizer's state.
        epoch: the number of epochs done, which decides the next shuffle and dropout keys.
        metric: the monitored value that the plateau rule has yet to see, or NaN. What a callback
            gets under `patience=` has a dict here, with that value as `"pending"`, the arrays of
            the best record, and the number of records since.
        step: the number of steps done, from which `history["step"]` goes on.
        offset: how many of them belong to an epoch that is not finished.
        model_state: the model's state, if `fit` was given one.
    """

    params: Any
    state: Any
    epoch: int = 0
    metric: float | dict[str, Any] = math.nan
    step: int = 0
    offset: int = 0
    model_state: Any = None

    def with_best(self) -> "Checkpoint":
        """Itself with room for the best record, as a callback gets it under `patience=`.

        Orbax needs this as the template to restore such a checkpoint.

        >>> optimizer, w = sgdx.momentum(0.1), jnp.ones(2)
        >>> sorted(sgdx.Checkpoint(w, optimizer.init(w)).with_best().metric)
        ['best', 'failures', 'pending']
        """
        if isinstance(self.metric, dict):
            return self
        model = Model(*split(self.params)[:2], self.model_state)
        position = Position(self.epoch, self.offset, self.step)
        best = stopping.Snapshot.of(model, self.state, self.metric, position)
        return self._replace(metric=stopping.packed(self.metric, best._replace(predictor=model), 0))


@dataclasses.dataclass(frozen=True)
class FitResult:
    """What `fit` returns, and hands to its callback at each record.

    >>> result = sgdx.fit(lambda w, _: w**2, 1.0, None, sgdx.sgd(0.25), steps=2)
    >>> float(result.params), result.history["loss"].tolist(), result.checkpoint.step
    (0.25, [1.0, 0.25], 2)

    Attributes:
        params: the trained parameters, to predict with (`optimizer.eval_params` has been applied).
            They include a step on any gradients that wait in a `MultiSteps`.
        history: NumPy arrays with an entry for each record: `"step"` (updates so far), `"loss"`
            and the loss's extra outputs (means since the last record), `"learning_rate"` if the
            state has one, `"val_loss"` with validation data, and the metrics.
        checkpoint: all that is needed to carry on.
        measured_state: the model's state as it goes with `params`; read it as `model_state`.
    """

    params: Any
    history: History
    checkpoint: Checkpoint = dataclasses.field(repr=False)
    measured_state: Any = dataclasses.field(default=None, repr=False)

    @property
    def state(self) -> Any:
        """The optimizer's state."""
        return self.checkpoint.state

    @property
    def model_state(self) -> Any:
        """The model's state, such as its batch statistics, to use with `params`."""
        return self.checkpoint.model_state if self.measured_state is None else self.measured_state


class DivergenceError(FloatingPointError):
    """The training loss, the monitored value or a number in the model stopped being finite.

    >>> try:
    ...     sgdx.fit(lambda w, _: jnp.log(w), 2.0, None, sgdx.sgd(2.0), steps=10)
    ... except sgdx.DivergenceError as error:
    ...     print(error.step, error.recover().params)
    3 1.0

    Attributes:
        step: the step, counted from 1, at which that was first seen.
        history: the records before that step.
        recover: `error.recover()` gives the `FitResult` of the last sound record, or with
            `patience=` of the best one.
    """

    step: int
    history: History
    recover: Callable[[], FitResult]
