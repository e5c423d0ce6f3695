"""A leaf's moments as a rule sees them: attributes to read and assign."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._trees import Path, promoted
from sgdx.kernel.portable import flat_index
from sgdx.rules.rule import Rule
from sgdx.state import storage
from sgdx.state.format import zeros_like
from sgdx.state.propagation import sharded_like, unaffected_by_uses
from sgdx.state.rounding import Noise, salts
from sgdx.state.storage import CODES


class StoredMoments:
    """The `s` of a rule. After an assignment, `s.m` returns the value as rounded for storage.

    A step can therefore be worked out again from the new state alone, so `update` need not hold it
    in memory. The two moments that share 8-bit codes are stored once both have been assigned.
    """

    _rule: Rule
    _stored: dict[str, Array]
    _old: dict[str, Array]
    _unsaved: set[str]
    _dtype: np.dtype
    _rounding: tuple[Noise, Array]

    def __init__(
        self,
        rule: Rule,
        stored: Mapping[str, Array],
        dtype: np.dtype,
        rounding: tuple[Noise, Array] | None = None,
    ) -> None:
        """`rounding` is the noise and the count of steps; without it, moments can only be read."""
        vars(self).update(_rule=rule, _stored={}, _old={}, _unsaved=set())
        vars(self).update(_dtype=np.dtype(dtype), _rounding=rounding)
        for key, array in stored.items():
            self._hold(key, array)

    def __getattr__(self, name: str) -> Array:
        raise AttributeError(f"the rule reads s.{name} but declares only {[*self._old]}")

    def __setattr__(self, name: str, value: Array) -> None:
        if name not in self._old:
            raise AttributeError(f"the rule assigns s.{name} but declares only {[*self._old]}")
        old, value = self._old[name], jnp.asarray(value)
        if value.shape != old.shape:
            raise ValueError(
                f"the rule assigns shape {value.shape} to s.{name}, which has shape {old.shape}; "
                f"give it a shape of its own with Rule(..., shapes={{{name!r}: ...}})"
            )
        if name in self._rule.shapes and self._rule.scope == "leaf":
            # A sum along one axis inherits the others' sharding, but a state must keep its own.
            value = sharded_like(self._stored[name], value)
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
        if key in self._rule.shapes and self._rule.scope == "leaf":
            array = unaffected_by_uses(array)
        values = storage.from_codes(self._rule, array) if key == CODES else {key: array}
        for name, value in values.items():
            is_signed = storage.is_signed(self._rule.moments[name])
            dtype = self._dtype if is_signed else jnp.finfo(self._dtype).dtype
            value = value if dtype.kind == "c" else value.real
            vars(self)[name] = self._old[name] = value.astype(dtype)


def stored_moments(s: StoredMoments) -> dict[str, Array]:
    """The arrays to keep in the state. Not a method, since a moment may have any name."""
    if s._unsaved:
        s._hold(CODES, storage.to_codes(s._rule, vars(s), s._old, s._rounding[0]))
        s._unsaved.clear()
    return s._stored


@functools.partial(jax.jit, static_argnums=0)
def decoded(rule: Rule, stored: dict[str, Array]) -> dict[str, Array]:
    """A leaf's moments in float32 or wider."""
    floats = [x.dtype for x in stored.values() if _trees.is_trainable(x)]
    s = StoredMoments(rule, stored, promoted(jnp.float32, *floats))
    return {name: getattr(s, name) for name in rule.moments if stored}


def assigned(
    rule: Rule, stored: dict[str, Array], values: Mapping[str, ArrayLike], path: Path
) -> dict[str, Array]:
    """A leaf's arrays with these moments set, rounded as a step would round them."""
    return _assigned(rule, stored, dict(values), salts([(*path, "assigned")])[0])


@functools.partial(jax.jit, static_argnums=0)
def _assigned(
    rule: Rule, stored: dict[str, Array], values: dict[str, Array], salt: Array
) -> dict[str, Array]:
    if not stored:
        return stored
    if any(jax.typeof(x).memory_space == jax.memory.Space.Host for x in stored.values()):
        on_device = jax.device_put(stored, jax.memory.Space.Device)
        return jax.device_put(_assigned(rule, on_device, values, salt), jax.memory.Space.Host)
    like = next((x for x in stored.values() if x.dtype.itemsize == 2), jnp.zeros(()))
    floats = [x.dtype for x in (*stored.values(), *values.values()) if _trees.is_trainable(x)]
    noise = Noise(flat_index(like.shape), salt, jnp.uint32(0))
    s = StoredMoments(rule, stored, promoted(jnp.float32, *floats), (noise, jnp.int32(0)))
    for name, value in values.items():
        old = getattr(s, name)
        # Added to zeros, so that it is sharded like them.
        setattr(s, name, zeros_like(old, old.dtype) + value.astype(old.dtype))
    return stored_moments(s)
