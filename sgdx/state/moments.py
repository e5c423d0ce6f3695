"""A leaf's moments as a rule sees them: attributes to read and assign."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx.rules.rule import Rule
from sgdx.state import storage
from sgdx.state.rounding import Noise
from sgdx.state.storage import CODES


class Moments:
    """The `s` of a rule, in the type of its arithmetic. What is assigned reads back as stored.

    So a step can be worked out again from the new state alone, which is how `update` avoids
    holding it in memory. The two moments of 8-bit codes are stored once both are assigned.
    """

    _rule: Rule
    _stored: dict[str, Array]
    _old: dict[str, Array]
    _unsaved: set[str]
    _dtype: np.dtype
    _rounding: Any

    def __init__(
        self,
        rule: Rule,
        stored: Mapping[str, Array],
        dtype: Any,
        rounding: tuple[Noise, Array] | None = None,
    ) -> None:
        """`rounding` is the noise and the count of steps; without it, moments can only be read."""
        vars(self).update(_rule=rule, _stored={}, _old={}, _unsaved=set())
        vars(self).update(_dtype=np.dtype(dtype), _rounding=rounding)
        for key, array in stored.items():
            self._hold(key, array)

    def __setattr__(self, name: str, value: Array) -> None:
        if name not in self._old:
            raise AttributeError(f"the rule assigns s.{name} but declares only {[*self._old]}")
        old, value = self._old[name], jnp.asarray(value)
        if value.shape != old.shape:
            raise ValueError(
                f"the rule assigns shape {value.shape} to s.{name}, which has shape {old.shape}; "
                f"give it a shape of its own with Rule(..., shapes={{{name!r}: ...}})"
            )
        sharding = jax.typeof(old).sharding
        if name in self._rule.shapes and self._rule.scope == "leaf" and sharding.mesh.explicit_axes:
            # A sum along one axis inherits the others' sharding, but a state must keep its type.
            value = jax.sharding.reshard(value, sharding)
        if CODES not in self._stored:
            dtype = self._stored[name].dtype
            self._hold(name, storage.encode(self._rule, name, value, old, dtype, *self._rounding))
            return
        vars(self)[name] = value
        self._unsaved.add(name)
        if len(self._unsaved) == len(self._old):
            stored_moments(self)

    def _hold(self, key: str, array: Array) -> None:
        self._stored[key] = array
        values = storage.from_codes(self._rule, array) if key == CODES else {key: array}
        for name, value in values.items():
            is_signed = storage.is_signed(self._rule.moments[name])
            dtype = self._dtype if is_signed else jnp.finfo(self._dtype).dtype
            value = value if dtype.kind == "c" else value.real
            vars(self)[name] = self._old[name] = value.astype(dtype)


def stored_moments(s: Moments) -> dict[str, Array]:
    """The arrays to keep in the state. Not a method, since a moment may have any name."""
    if s._unsaved:
        s._hold(CODES, storage.to_codes(s._rule, vars(s), s._old, s._rounding[0]))
        s._unsaved.clear()
    return s._stored
