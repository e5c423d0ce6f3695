"""What `fit` returns and raises. Users' pickles name this module."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from sgdx._trees import PyTree
from sgdx.training.model import Model, split
from sgdx.training.records import History, Position, Snapshot
from sgdx.training.trainer import Carry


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
        metric: the monitored value that `schedules.on_plateau` has yet to see, or NaN. Under
            `patience=`, the checkpoint that a callback gets has a dict here: that value as
            `"pending"`, the arrays of the best record, and the number of records since the best.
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
        """This checkpoint with room for the best record, as a callback gets it under `patience=`.

        Orbax needs this as the template to restore such a checkpoint.

        >>> optimizer, w = sgdx.momentum(0.1), jnp.ones(2)
        >>> sorted(sgdx.Checkpoint(w, optimizer.init(w)).with_best().metric)
        ['best', 'failures', 'pending']
        """
        if isinstance(self.metric, dict):
            return self
        model, _ = split(self.params, self.model_state)
        best = _snapshot(model, self.state, self.metric, _position(self), model)
        return self._replace(metric=pack_best(self.metric, best, 0))


@dataclasses.dataclass(frozen=True)
class FitResult:
    """What `fit` returns, and hands to its callback at each record.

    >>> result = sgdx.fit(lambda w, _: w**2, 1.0, None, sgdx.sgd(0.25), steps=2)
    >>> float(result.params), result.history["loss"].tolist(), result.checkpoint.step
    (0.25, [1.0, 0.25], 2)

    Attributes:
        params: the trained parameters, to predict with (`optimizer.eval_params` has been applied).
            They include a step on any gradients that wait in `MultiSteps` or `apply_every`.
        history: NumPy arrays with an entry for each record: `"step"` (updates so far), `"loss"`
            and the loss's extra outputs (means since the last record), `"learning_rate"` if the
            state has one, `"val_loss"` with validation data, and the metrics.
        checkpoint: all that is needed to carry on.
        measured_state: the model's state that matches `params`; read it as `model_state`.
    """

    params: Any
    history: History
    checkpoint: Checkpoint = dataclasses.field(repr=False)
    measured_state: PyTree = dataclasses.field(default=None, repr=False)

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
        recover: `error.recover()` gives the `FitResult` of the last finite record, or with
            `patience=` of the best one.
    """

    step: int
    history: History
    recover: Callable[[], FitResult]


def pack_best(pending: float, best: Snapshot, failures: int) -> dict[str, object]:
    """A checkpoint's `metric` under `patience=`. Users save it, so its layout must not change.

    A new field of `Checkpoint` would make Orbax and Flax refuse older checkpoints. The best record
    is a flat list, because a serializer can restore that without a template.
    """
    carry = best.carry
    parts = carry.model, carry.state, carry.pending_metric, best.position, best.eval_model
    return {"pending": pending, "failures": failures, "best": jax.tree.leaves(parts)}


def unpack(checkpoint: Checkpoint, model: Model) -> tuple[Snapshot, Snapshot | None, int]:
    """Where a checkpoint stands, its best record if it has one, and the records since that."""
    state, metric, position = checkpoint.state, checkpoint.metric, _position(checkpoint)
    if not isinstance(metric, Mapping):
        return _snapshot(model, state, metric, position), None, 0
    leaves = metric["best"]
    if isinstance(leaves, Mapping):  # Flax saves a list as a dict
        leaves = [leaves[key] for key in sorted(leaves, key=int)]
    expected, tree = jax.tree.flatten((model, state, 0.0, position, model))
    if len(expected) != len(leaves):
        raise ValueError(
            "the checkpoint's best record does not fit its parameters and state. To carry on "
            'without it, pass checkpoint._replace(metric=checkpoint.metric["pending"])'
        )
    best = _snapshot(*jax.tree.unflatten(tree, leaves))
    return _snapshot(model, state, metric["pending"], position), best, int(metric["failures"])


def _position(checkpoint: Checkpoint) -> Position:
    return Position(checkpoint.epoch, checkpoint.offset, checkpoint.step)


def _snapshot(
    model: Model, state: PyTree, metric: float, position: Position, eval_model: Model | None = None
) -> Snapshot:
    # A serializer may restore the position's numbers as arrays.
    return Snapshot(Carry.of(model, state, metric), Position(*map(int, position)), None, eval_model)
