"""Finds the step counts in a state, which seed the rounding noise, and adds one if it has none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sgdx._optax import contrib, optax
from sgdx.state.format import records
from sgdx.state.rounding import step_key

_COUNTS = ("count", "step_count", "gradient_step", "mini_step", "roundings")
# The `count` of these goes back to zero.
_CYCLIC = (contrib.ReduceLROnPlateauState, optax.ApplyEvery)


class Counted(NamedTuple):
    """A count for a recipe that has none: after a chain's states, or around any other state."""

    wrapped: Any
    roundings: Array

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


def _counts(state: Any) -> list[Array]:
    return [
        getattr(record, field)
        for record in records(state)
        if type(record).__module__.startswith(("optax.", "sgdx."))
        and not isinstance(record, _CYCLIC)
        for field in _COUNTS
        if field in record._fields and getattr(getattr(record, field), "shape", None) == ()
    ]


def noise_key(state: Any) -> Array:
    return step_key(_counts(state))


def with_counter(state: Any) -> Any:
    if _counts(state):
        return state
    zero = jnp.zeros((), jnp.int32)
    return (*state, Counted(None, zero)) if type(state) is tuple else Counted(state, zero)


def detach(state: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The state without what `with_counter` added, and a function that adds it one step on."""
    if isinstance(state, Counted):
        return state.wrapped, lambda new: Counted(new, optax.safe_increment(state.roundings))
    if (
        type(state) is tuple
        and state
        and isinstance(state[-1], Counted)
        and state[-1].wrapped is None
    ):
        return state[:-1], lambda new: (*new, detach(state[-1])[1](None))
    return state, lambda new: new
