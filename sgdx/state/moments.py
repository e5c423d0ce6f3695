"""A leaf's moments as a rule sees them: attributes to read and assign."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._propagation import sharded_like, unaffected_by_uses
from sgdx._trees import Path, promoted
from sgdx.kernel.portable import flat_index
from sgdx.rules.rule import Kind, Rule
from sgdx.state import paired_codes, scaled_codes, storage
from sgdx.state.format import zeros_like
from sgdx.state.rounding import Noise, salts
from sgdx.state.storage import CODES, SCALES


class Rounding(NamedTuple):
    """What it takes to round moments for storage.

    Attributes:
        noise: the leaf's.
        steps: how many have been taken.
        peak_decay: for a peak in 8 bits that decays as Adamax's does.
    """

    noise: Noise
    steps: Array
    peak_decay: paired_codes.PeakDecay | None = None


class StoredMoments:
    """The `s` of a rule. After an assignment, `s.m` returns the value as rounded for storage.

    A step can therefore be worked out again from the new state alone, so `update` need not hold it
    in memory. A moment that has 8-bit codes returns the value assigned, since decoding it again
    would take an eighth of the step's time. Two that share codes are stored once both are assigned.
    """

    _rule: Rule
    _stored: dict[str, Array]
    _old: dict[str, Array]
    _unsaved: set[str]
    _dtype: np.dtype
    _rounding: Rounding

    def __init__(
        self,
        rule: Rule,
        stored: Mapping[str, Array],
        dtype: np.dtype,
        rounding: Rounding | None = None,
    ) -> None:
        """Without `rounding`, moments can only be read."""
        vars(self).update(_rule=rule, _stored={}, _old={}, _unsaved=set())
        vars(self).update(_dtype=np.dtype(dtype), _rounding=rounding)
        self._hold(stored)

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
        if name in self._stored:
            dtype, (noise, count, _) = self._stored[name].dtype, self._rounding
            self._hold({name: storage.encode(self._rule, name, value, old, dtype, noise, count)})
            return
        vars(self)[name] = value.astype(old.dtype)
        self._unsaved.add(name)
        if self._unsaved == self._rule.weight_shaped.keys():
            stored_moments(self)

    def _hold(self, arrays: Mapping[str, Array]) -> None:
        self._stored.update(arrays)
        rule = self._rule
        own_shaped = [SCALES] if CODES in arrays else rule.shapes if rule.scope == "leaf" else ()
        values = {k: unaffected_by_uses(x) if k in own_shaped else x for k, x in arrays.items()}
        for name, value in (_from_codes(rule, values) if CODES in values else values).items():
            is_signed = storage.is_signed(rule.moments[name])
            dtype = self._dtype if is_signed else jnp.finfo(self._dtype).dtype
            value = value if dtype.kind == "c" else value.real
            vars(self)[name] = self._old[name] = value.astype(dtype)


def stored_moments(s: StoredMoments) -> dict[str, Array]:
    """The arrays to keep in the state. Not a method, since a moment may have any name."""
    if not s._unsaved:
        return s._stored
    kinds = s._rule.weight_shaped
    new = [_without_derivative(vars(s)[name].astype(jnp.float32)) for name in kinds]
    # A peak is read as rounded: the maximum has undone only those roundings that went down.
    exact = {name: vars(s)[name] for name, kind in kinds.items() if kind != "peak"}
    if SCALES in s._stored:
        codes, scales = scaled_codes.encode(new[0], s._rounding.noise)
        s._hold({CODES: codes, SCALES: sharded_like(s._stored[SCALES], scales)})
    else:
        name, kind = [*kinds.items()][1]
        s._hold({CODES: _paired(kind, new, s._old[name].astype(jnp.float32), s._rounding)})
    vars(s).update(exact)
    s._unsaved.clear()
    return s._stored


def _from_codes(rule: Rule, arrays: Mapping[str, Array]) -> dict[str, Array]:
    if SCALES in arrays:
        moment = scaled_codes.decode(arrays[CODES], arrays[SCALES])
        own_shaped = {name: x for name, x in arrays.items() if name in rule.shapes}
        return dict.fromkeys(rule.weight_shaped, moment) | own_shaped
    pair = paired_codes.decode([*rule.moments.values()][1], arrays[CODES])
    return dict(zip(rule.moments, pair, strict=True))


def _paired(kind: Kind, new: list[Array], old_second: Array, rounding: Rounding) -> Array:
    (mean, second), (noise, _, peak_decay) = new, rounding
    if peak_decay:
        second, odds = paired_codes.peak_to_round(second, old_second, peak_decay, noise)
    else:
        second = paired_codes.square_to_round(second, old_second) if kind == "square" else second
        odds = storage.odds_for(kind, second, old_second, noise)
    return paired_codes.encode(kind, mean, second, odds, noise)


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "cannot differentiate through 8-bit moments, which are stored as integers; "
        'give the optimizer state_precision="16bit" or "32bit"'
    )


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
    like = next((x for x in stored.values() if x.dtype.itemsize <= 2), jnp.zeros(()))
    floats = [x.dtype for x in (*stored.values(), *values.values()) if _trees.is_trainable(x)]
    noise = Noise(flat_index(like.shape), salt, jnp.uint32(0))
    s = StoredMoments(rule, stored, promoted(jnp.float32, *floats), Rounding(noise, jnp.int32(0)))
    for name, value in values.items():
        old = getattr(s, name)
        # Added to zeros, so that it is sharded like them.
        setattr(s, name, zeros_like(old, old.dtype) + value.astype(old.dtype))
    return stored_moments(s)
