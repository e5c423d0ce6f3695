"""A point of a run, and how a checkpoint holds the best one for early stopping."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from sgdx.training.loop import Carry
from sgdx.training.objective import Model
from sgdx.training.records import Position


class Snapshot(NamedTuple):
    """A point of a run, in arrays that are never donated. At the start its state may be None."""

    carry: Carry
    position: Position
    recent: Any = None  # as in `Records`
    predictor: Model | None = None  # the model to predict with, once it has been worked out

    @classmethod
    def of(cls, model: Model, state: Any, metric: float, position: Position) -> "Snapshot":
        pending = not math.isnan(metric)
        carry = Carry(model, state, float(metric) if pending else 0.0, pending)
        return cls(carry, Position(*map(int, position)))

    @property
    def metric(self) -> float:
        """The monitored value that the plateau rule has yet to see, or NaN."""
        return float(self.carry.metric) if self.carry.pending else math.nan


def packed(pending: float, best: Snapshot, failures: int) -> dict[str, Any]:
    """A checkpoint's `metric` under `patience=`. Users save it, so this is a stored format.

    It is not a further field, because Orbax and Flax would then refuse older checkpoints. The best
    record is a flat list, which comes back whole from a serializer that has no template for it.
    """
    parts = best.carry.model, best.carry.state, best.metric, best.position, best.predictor
    return {"pending": pending, "failures": failures, "best": jax.tree.leaves(parts)}


def unpacked(metric: Any, model: Model, state: Any) -> tuple[float, Snapshot | None, int]:
    """The arguments of `packed`, from any checkpoint's `metric`, model and state."""
    if not isinstance(metric, Mapping):
        return metric, None, 0
    leaves = metric["best"]
    if isinstance(leaves, Mapping):  # Flax saves a list as a dict
        leaves = [leaves[key] for key in sorted(leaves, key=int)]
    own, tree = jax.tree.flatten((model, state, 0.0, Position(0, 0, 0), model))
    if len(own) != len(leaves):
        raise ValueError(
            "the checkpoint's best record does not fit its parameters and state. To carry on "
            'without it, pass checkpoint._replace(metric=checkpoint.metric["pending"])'
        )
    *parts, predictor = jax.tree.unflatten(tree, leaves)
    best = Snapshot.of(*parts)._replace(predictor=predictor)
    return metric["pending"], best, int(metric["failures"])
