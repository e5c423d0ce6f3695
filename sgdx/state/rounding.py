"""Stochastic rounding. Its noise is a hash, so the state holds no key and runs repeat exactly."""

import functools
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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


def salts(paths: Iterable[Path]) -> np.ndarray:
    """A number for each leaf that is the same in every process."""
    return np.array([zlib.crc32("/".join(path).encode()) for path in paths], np.uint32)


def step_key(counts: Iterable[Array]) -> Array:
    """Counts of steps, mixed so that successive steps share no pattern."""
    key = jnp.uint32(0)
    for count in counts:
        key = key * _MIX_2 + jnp.asarray(count).astype(jnp.uint32) + _GOLDEN
    key = (key ^ (key >> 16)) * _MIX_1
    key = (key ^ (key >> 13)) * _MIX_2
    return key ^ (key >> 16)


class Noise:
    """The noise of one leaf at one step. Each draw is a uint32 an element; use the high bits."""

    def __init__(self, index: Array, salt: Array, key: Array, gradient: Array) -> None:
        self._index, self._salt, self._key, self._gradient = index, salt, key, gradient
        self._draws = 0

    @functools.cached_property
    def _place(self) -> Array:
        return self._index * _GOLDEN

    @functools.cached_property
    def _hash(self) -> Array:
        # The gradient's bits keep apart two optimizers that count alike on the same paths. Unlike
        # the step's, they are the same on every back end.
        bits = as_bits(self._gradient.real.astype(jnp.float32))
        x = (self._index ^ (self._salt ^ self._key) ^ bits) * _MIX_1
        return x ^ (x >> 15)

    def _next(self) -> np.uint32:
        self._draws += 1
        return np.uint32(pow(_MULTIPLIER, self._draws, 2**32))

    def independent(self) -> Array:
        return self._hash * self._next()

    def evenly_spread(self, count: Array) -> Array:
        """A golden-ratio sequence over the steps, for a value that creeps by less than its spacing.

        Such a value then moves at nearly regular intervals. Independent draws would make it a
        random walk, and Adam's step, which is convex in v, would come out too long.
        """
        return self._place + (self._salt * self._next() + count.astype(jnp.uint32) * _GOLDEN)


def round_bits(x: Array, dropped: int, noise: Array) -> Array:
    """The high bits of a float32, rounded up in magnitude with the odds of the dropped ones.

    Noise can carry a NaN's payload over into zero, so callers must put NaNs back.
    """
    return (as_bits(x) + (noise >> (32 - dropped))) >> dropped


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round(dtype: Any, x: Array, noise: Array) -> Array:
    if dtype == jnp.bfloat16:
        code = jnp.where(jnp.isnan(x), np.uint32(0xFFFF), round_bits(x, 16, noise))
        return lax.bitcast_convert_type(code.astype(jnp.uint16), dtype)
    # Subnormals are spaced like the first normal binade, so they are rounded there.
    tiny = _FLOAT16_SMALLEST_NORMAL
    # 0 · x is what puts a NaN back.
    lift = jnp.where(abs(x) < tiny, jnp.copysign(tiny, x), 0 * x)
    return (from_bits(round_bits(x + lift, 13, noise) << 13) - lift).astype(dtype)


@_round.defjvp
def _straight_through(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _round(dtype, *primals), tangents[0].astype(dtype)


def rounded(x: Array, dtype: Any, noise: Array) -> Array:
    """`x` in another type. In 16 bits that is one of its two neighbours, and right on average."""
    return _round(dtype, x.astype(jnp.float32), noise) if is_16_bit(dtype) else x.astype(dtype)


def add_to_weight(w: Array, step: Array, noise: Noise) -> Array:
    """w + step in the weight's own type."""
    exact = w.astype(step.dtype) + step
    return rounded(exact, w.dtype, noise.independent()) if is_16_bit(w.dtype) else exact


def as_update(w: Array, step: Array, noise: Noise, dtype: Any) -> Array:
    """What to hand to a plain addition so that it lands where `add_to_weight` does.

    The difference is exact unless the step is about as large as the weight itself.
    """
    if is_16_bit(w.dtype):
        step = add_to_weight(w, step, noise).astype(step.dtype) - w.astype(step.dtype)
        if dtype == jnp.bfloat16:
            # To the nearest, in fewer instructions than a conversion takes on a CPU.
            return rounded(step, dtype, jnp.asarray(NEAREST))
    return step.astype(dtype)
