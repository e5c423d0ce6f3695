"""optax's simplest transformations as stages, so that they join their neighbours' pass.

Each keeps optax's state. `rounds` is True, because its output may be the final step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.counting import incremented
from sgdx.engine.dependence import Effect
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.scalars import Hyperparameter, narrowed, value_at
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.kernel.fuse import Arrays
from sgdx.state.rounding import Noise


class Identity(Link):
    """`optax.identity`."""

    def first_state(self, params: PyTree) -> PyTree:
        return optax.EmptyState()

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        return updates, state

    @property
    def rounds(self) -> bool:
        return True

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        return found


class Frozen(Identity):
    """`optax.set_to_zero`, without the zeros: the weights are neither read nor written."""

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        return updates.frozen(), state

    @property
    def rounds(self) -> bool:
        return False

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        return set(_trees.by_path(params))

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        return found.after(params, Effect.UNRELATED, optax.tree.zeros_like)


class AddDecayedWeights(Identity):
    """`optax.add_decayed_weights`, without a mask."""

    weight_decay: Hyperparameter

    def first_state(self, params: PyTree) -> PyTree:
        if not callable(self.weight_decay):
            return optax.EmptyState()
        return optax.add_decayed_weights(self.weight_decay).init(params)

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        updates.require_weights("weight_decay")
        count, state = _counted(self.weight_decay, updates, state)
        decay = value_at(self.weight_decay, count, "weight_decay")
        return updates.with_zeros().add(_decayed, decay)[0], state


def _decayed(x: Array, w: Array, own: Arrays, decay: Array, noise: Noise) -> tuple[Array, Arrays]:
    return x + narrowed(decay, x.dtype).astype(x.dtype) * w, own


class Scale(Identity):
    """`optax.scale`, or `optax.scale_by_schedule` for a schedule. `sign` multiplies the factor."""

    factor: Hyperparameter
    sign: int = static(default=1)

    def first_state(self, params: PyTree) -> PyTree:
        if not callable(self.factor):
            return optax.EmptyState()
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def _factor(self, count: Array) -> Array:
        # optax's schedules multiply the integer count by floats.
        with jax.numpy_dtype_promotion("standard"):
            factor = self.factor(count) if callable(self.factor) else self.factor
            return self.sign * jnp.asarray(factor, complex if jnp.iscomplexobj(factor) else float)

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        count, state = _counted(self.factor, updates, state)
        factor = self._factor(count)
        if factor.shape == () and not jnp.iscomplexobj(factor):
            return updates.scaled(factor), state
        updates = updates.evaluated()[0]
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            products = [None if leaf.x is None else factor * leaf.x for leaf in updates.leaves]
        return updates.replaced(products, "a factor"), state

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        if not found.pending(params):
            return found
        return found.scaled(params, self._factor(state.count if callable(self.factor) else _ZERO))


_ZERO: Any = np.int32(0)


def _counted(setting: Hyperparameter, updates: Updates, state: Any) -> tuple[Array, PyTree]:
    """The count for a setting, and the state one step on. Only a schedule keeps a count."""
    if not callable(setting):
        return _ZERO, state
    if "count" not in getattr(state, "_fields", ()):
        raise TypeError(
            f"a schedule's state must have a count, but this is {type(state).__name__}. "
            "sgdx.convert_state takes over the state of another recipe"
        )
    count = jnp.asarray(state.count)
    return count, state._replace(count=updates.unless_skipped(incremented(count), count))
