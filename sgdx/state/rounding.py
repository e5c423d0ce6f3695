"""Stochastic rounding. Its noise is a hash, so the state holds no key and runs repeat exactly."""

import functools
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sgdx import _trees
from sgdx._trees import Path, is_16_bit

_GOLDEN = np.uint32(0x9E3779B1)
_MIX_1, _MIX_2 = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)
# A multiplier of a 32-bit congruential generator with a good lattice (Steele and Vigna, 2022).
_MULTIPLIER = 0x93D765DD
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
# In place of noise, this rounds to the nearest.
NEAREST = np.uint32(2**31)


def as_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def high_half(bits: Array) -> Array:
    """The first 16 bits of a uint32, as an int16."""
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.int16)


def from_high_half(half: Array) -> Array:
    """The float32 that starts with the bits of an int16, and ends in zeros."""
    return from_bits(lax.bitcast_convert_type(half, jnp.uint16).astype(jnp.uint32) << 16)


def shifted_right(half: Array, places: int) -> Array:
    """`half >> places` with zeros shifted in, even if the int16 is negative."""
    return lax.shift_right_logical(half, np.int16(places))


def salts(paths: Iterable[Path]) -> np.ndarray:
    """A number for each leaf that is the same in every process."""
    return np.array([zlib.crc32("/".join(path).encode()) for path in paths], np.uint32)


@jax.jit
def step_key(counts: list[Array]) -> Array:
    """Counts of steps, mixed so that successive steps share no pattern."""
    key = jnp.uint32(0)
    for count in counts:
        key = key * _MIX_2 + jnp.asarray(count).astype(jnp.uint32) + _GOLDEN
    key = (key ^ (key >> 16)) * _MIX_1
    key = (key ^ (key >> 13)) * _MIX_2
    return key ^ (key >> 16)


class Seeds(NamedTuple):
    """What a step's noise is drawn from: its key, and a salt for each leaf."""

    key: Array
    salts: Array | np.ndarray

    def shifted(self, offset: int) -> "Seeds":
        return self._replace(key=self.key + np.uint32(offset))


class Noise:
    """The noise of one leaf at one step. Each draw is a uint32 an element; use the high bits."""

    def __init__(self, index: Array, salt: Array | np.ndarray, key: Array) -> None:
        self._index, self._salt, self._key = index, salt, key
        self._draws = 0

    @functools.cached_property
    def _hash(self) -> Array:
        x = (self._index ^ (self._salt ^ self._key)) * _MIX_1
        return x ^ (x >> 15)

    def _next(self) -> np.uint32:
        self._draws += 1
        return np.uint32(pow(_MULTIPLIER, self._draws, 2**32))

    def independent(self) -> Array:
        return self._hash * self._next()

    def mixed_with(self, x: Array, dropped: int = 8) -> Array:
        """Noise that also depends on `x`, the value to round.

        Two optimizers with equal counts and paths then round independently. The last bits of `x`
        are dropped, since back ends may differ in them.
        """
        return (self._hash ^ (as_bits(x.astype(jnp.float32)) >> dropped)) * self._next()

    def evenly_spread(self, count: Array, stride: np.uint32 = _GOLDEN) -> Array:
        """Noise that advances by `stride` a step, for a value that creeps by less than its spacing.

        Such a value then moves at nearly regular intervals, where independent draws would make it
        a random walk. The price is a bias of part of one spacing, which does not add up.
        """
        start = self._salt * self._next() + count.astype(jnp.uint32) * stride
        return self._index * _GOLDEN + start


def spread_over_elements(index: Array, key: Array, step: Array) -> Array:
    """Noise in three instructions: a golden-ratio sequence over the elements, from a random start.

    Of many elements with one step, nearly the exact share rounds up, so some always move.
    """
    return (index + key + as_bits(step)) * _GOLDEN


def round_bits(x: Array, dropped: int, noise: Array) -> Array:
    """A float32's high bits, rounded away from zero with a probability given by the dropped bits.

    Adding the noise can turn a NaN into zero, so callers must put NaNs back.
    """
    return (as_bits(x) + (noise >> (32 - dropped))) >> dropped


def _as_bfloat16(code: Array, is_nan: Array) -> Array:
    code = jnp.where(is_nan, np.uint32(0xFFFF), code)
    return lax.bitcast_convert_type(code.astype(jnp.uint16), jnp.bfloat16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round(dtype: np.dtype, x: Array, noise: Array) -> Array:
    if dtype == jnp.bfloat16:
        return _as_bfloat16(round_bits(x, 16, noise), jnp.isnan(x))
    # Subnormals are spaced like the first normal binade, so they are rounded there.
    tiny = _FLOAT16_SMALLEST_NORMAL
    lift = jnp.where(abs(x) < tiny, jnp.copysign(tiny, x), 0)
    near = from_bits(round_bits(x + lift, 13, noise) << 13) - lift
    return jnp.where(jnp.isnan(x), x, near).astype(dtype)


@_round.defjvp
def _straight_through(
    dtype: np.dtype, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    return _round(dtype, *primals), tangents[0].astype(dtype)


def rounded(x: Array, dtype: np.dtype, noise: Array) -> Array:
    """`x` in another type. In 16 bits that is one of its two neighbours, and right on average."""
    return _round(dtype, x.astype(jnp.float32), noise) if is_16_bit(dtype) else x.astype(dtype)


def add_to_weight(w: Array, step: Array, noise: Noise) -> Array:
    """w + step in the weight's own type."""
    exact = w.astype(step.dtype) + step
    return rounded(exact, w.dtype, noise.mixed_with(exact)) if is_16_bit(w.dtype) else exact


def as_update(w: Array, step: Array, noise: Noise, dtype: np.dtype) -> Array:
    """What to hand to a plain addition so that it lands where `add_to_weight` does.

    The difference is exact unless the step is about as large as the weight itself.
    """
    if w.dtype == dtype == jnp.bfloat16:
        exact = w.astype(jnp.float32) + step
        return _bfloat16_update(w, exact, noise.mixed_with(exact))
    if is_16_bit(w.dtype):
        step = _moved(w, add_to_weight(w, step, noise).astype(step.dtype))
    return step.astype(dtype)


def _moved(old: Array, new: Array) -> Array:
    """new − old, which is 0 for a weight that is infinite on purpose, as in an attention mask."""
    old = old.astype(new.dtype)
    return jnp.where(jnp.isinf(old), 0, new - old)


@jax.custom_jvp
def _bfloat16_update(w: Array, exact: Array, noise: Array) -> Array:
    """`as_update` in fewer instructions: XLA's loop for `update` on a CPU is bound by them."""
    difference = _moved(w, from_bits(round_bits(exact, 16, noise) << 16))
    return _as_bfloat16(round_bits(difference, 16, jnp.asarray(NEAREST)), jnp.isnan(exact))


@_bfloat16_update.defjvp
def _difference(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _bfloat16_update(*primals), tangents[1].astype(jnp.bfloat16) - tangents[0]


def unrounded(saved: Array, own: Array) -> Array:
    """A saved setting in the type of `own`, or `own` itself if the saved one is its rounding."""
    if not _trees.has_16_bits(saved) or jnp.shape(saved) != jnp.shape(own):
        return saved
    own = jnp.asarray(own)
    return jnp.where(own.astype(saved.dtype) == saved, own, saved.astype(own.dtype))
