"""Links that run on sgdx's engine but keep their state in optax's own classes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.links.chain import Chain
from sgdx.state.format import State


class OptaxDirection(Link):
    """A direction whose state is one of optax's records, such as `ScaleByAdamState`.

    Attributes:
        direction: its layout's keys are the record's fields. It needs no scalar but the count.
        record: the class of the state.
        constants: the values of the record's other fields, which are never read.
    """

    direction: Direction
    record: type = static()
    constants: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    always_counts = False

    def first_state(self, params: PyTree) -> PyTree:
        constants = {name: jnp.array(x) for name, x in self.constants.items()}
        return self._as_record(self.direction.first_state(params), constants)

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        own = self._as_state(state)
        own = own._replace(moments=self._widened(own.moments, updates))
        updates, own = self.direction.apply(updates, own)
        return updates, self._as_record(own, {k: getattr(state, k) for k in self.constants})

    def like_weights(self, state: PyTree) -> PyTree:
        layout, moments = self.direction.layout, self._as_state(state).moments
        special = {*layout.dtypes, *layout.wide, *layout.rule.shapes}
        plain = [layout.key(name) for name in layout.rule.moments if name not in special]
        return moments[plain[-1]] if plain and layout.precision == "auto" else None

    def _as_record(self, state: State, constants: Mapping[str, Array]) -> PyTree:
        count = {"count": state.count} if "count" in self.record.__match_args__ else {}  # type: ignore[attr-defined]
        return self.record(**count, **state.moments, **constants)

    def _as_state(self, record: Any) -> State:
        keys = self.direction.layout.keys.values()
        if keys and not isinstance(record, self.record):
            raise TypeError(
                f"state must be what init returned, a {self.record.__name__}, not "
                f"{type(record).__name__}. The arguments are (grads, state, params), and "
                "sgdx.convert_state takes over a state from sgdx 0.1 or 0.2, or one restored "
                "without a template"
            )
        count = record.count if "count" in getattr(record, "_fields", ()) else 0
        moments = {key: getattr(record, key) for key in keys}
        # A direction never reads `narrowest`.
        count = jnp.asarray(count)
        return State(count, moments, None, None, None, narrowest=count, missed=None)

    def _widened(self, moments: dict[str, PyTree], updates: Updates) -> dict[str, PyTree]:
        """optax holds moments in the weights' type, which in 16 bits is not always enough."""
        if not _trees.has_16_bits(moments):
            return moments
        layout = self.direction.layout
        stored = _trees.by_leaf(layout.under_names(moments), updates.treedef)
        for leaf, arrays in zip(updates.leaves, stored, strict=True):
            for name, x in arrays.items():
                if _trees.is_16_bit(x.dtype):
                    like = x if leaf.w is None else leaf.w
                    shape = jax.numpy.shape(leaf.given)  # type: ignore[arg-type]
                    arrays[name] = x.astype(layout.dtypes_for(like.dtype, shape)[name])
        return layout.under_keys(_trees.as_trees(stored, updates.treedef, layout.rule.moments))


class OptaxChain(Chain):
    """A chain whose state has no item but its links', unless 16-bit weights need a counter."""

    always_counts = False


class OptaxOptimizer(OptaxChain):
    """One of optax's optimizers. Each is a chain; earlier releases kept one `State` for it."""
