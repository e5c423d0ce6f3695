"""The rounding noise is seeded by a state's counts of steps. A state that has none is given one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdx._optax import contrib, optax
from sgdx._trees import PyTree
from sgdx.state.format import records
from sgdx.state.rounding import step_key

_COUNTS = ("count", "step_count", "gradient_step", "mini_step", "roundings")
# The `count` of these goes back to zero.
_CYCLIC = (contrib.ReduceLROnPlateauState, optax.ApplyEvery)

# Compiled, since outside `jit` it would be five operations.
incremented = jax.jit(optax.safe_increment)


class Counted(NamedTuple):
    """An added counter: the last item of a chain's state, or a wrapper around any other state."""

    wrapped: PyTree
    roundings: Array

    def __getattr__(self, name: str) -> PyTree:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


def _counts(state: PyTree) -> list[Array]:
    return [
        getattr(record, field)
        for record in records(state)
        if type(record).__module__.startswith(("optax.", "sgdx."))
        and not isinstance(record, _CYCLIC)
        for field in _COUNTS
        if field in record._fields and _is_scalar(getattr(record, field))
    ]


def _is_scalar(x: object) -> bool:
    return isinstance(x, int) or getattr(x, "shape", None) == ()


def noise_key(state: PyTree, counter: Array | None) -> Array:
    return step_key(_counts(state) if counter is None else [*_counts(state), counter])


def first_counter(state: PyTree) -> Array | None:
    """Zero, or None if the state has a count of its own."""
    return None if _counts(state) else jnp.zeros((), jnp.int32)


def joined(state: PyTree, counter: Array | None) -> PyTree:
    if counter is None:
        return state
    return (*state, Counted(None, counter)) if type(state) is tuple else Counted(state, counter)


def split(state: Any) -> tuple[PyTree, Array | None]:
    """The arguments of `joined`."""
    if isinstance(state, Counted):
        return state.wrapped, state.roundings
    last = state[-1] if type(state) is tuple and state else None
    if isinstance(last, Counted) and last.wrapped is None:
        return state[:-1], last.roundings
    return state, None
