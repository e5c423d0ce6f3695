"""Stochastic rounding, with noise that is a hash of step, leaf, slot and element."""

import functools
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sgdx._trees import is_16_bit

_GOLDEN = 0x9E3779B1
_MIX_1, _MIX_2 = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
# In place of noise, this rounds to the nearest.
NEAREST = np.uint32(2**31)


def as_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def salt(name: str) -> np.uint32:
    """A number for a leaf's path or a slot's name that is the same in every process."""
    return np.uint32(zlib.crc32(name.encode()))


def step_key(count: Array) -> Array:
    """The step count, mixed so that successive steps share no pattern."""
    key = count.astype(jnp.uint32) + np.uint32(_GOLDEN)
    key = (key ^ (key >> 16)) * _MIX_1
    key = (key ^ (key >> 13)) * _MIX_2
    return key ^ (key >> 16)


def leaf_salts(path: tuple[str, ...]) -> np.ndarray:
    return np.array([salt("/".join((*path, suffix))) for suffix in "01"])


def leaf_key(step: Array, salts: Any) -> Array:
    """The key of one leaf at one step.

    A lone salt would be compiled into the leaf's loops. One that is looked up stays an argument,
    so leaves of one shape share their machine code, which compiles five times as fast.
    """
    return step ^ lax.dynamic_index_in_dim(salts, step & 1, keepdims=False)


class Noise(NamedTuple):
    """The rounding noise of one leaf at one step; `rows` says which of its rows are at hand."""

    key: Array
    shape: tuple[int, ...]
    rows: Array | None = None

    def draw(self, slot: str) -> Array:
        """A uint32 for each element, of which the high bits are the well mixed ones."""
        x = self.key ^ salt(slot)
        stride = _GOLDEN
        for axis in reversed(range(len(self.shape))):
            if axis == 0 and self.rows is not None:
                index = lax.broadcast_in_dim(self.rows.astype(jnp.uint32), self.shape, (0,))
            else:
                index = lax.broadcasted_iota(jnp.uint32, self.shape, axis)
            x = x + index * np.uint32(stride)
            stride = stride * self.shape[axis] % 2**32
        # One round only: the step is close to being bound by arithmetic rather than memory.
        return (x ^ (x >> 15)) * _MIX_1


def redraw(noise: Array) -> Array:
    """A second draw from a first, for the price of one multiplication."""
    return noise * _MIX_2


def round_bits(x: Array, dropped: int, noise: Array) -> Array:
    """The high bits of a float32, rounded up in magnitude with the odds of the dropped ones.

    Noise can carry a NaN's payload over into zero, so callers must put NaNs back.
    """
    return (as_bits(x) + (noise >> (32 - dropped))) >> dropped


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_weight(dtype: Any, x: Array, noise: Array) -> Array:
    """A float32 as one of its two neighbours in a 16-bit type, equal to it on average."""
    if dtype == jnp.bfloat16:
        code = jnp.where(jnp.isnan(x), 0x7FC0, round_bits(x, 16, noise))
        return lax.bitcast_convert_type(code.astype(jnp.uint16), dtype)
    # Subnormals are spaced like the first normal binade, so they are rounded there.
    tiny = _FLOAT16_SMALLEST_NORMAL
    # 0 · x is what puts a NaN back.
    lift = jnp.where(abs(x) < tiny, jnp.copysign(tiny, x), 0 * x)
    return (as_float(round_bits(x + lift, 13, noise) << 13) - lift).astype(dtype)


@round_weight.defjvp
def _straight_through(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return round_weight(dtype, *primals), tangents[0].astype(dtype)


def add_to_weight(w: Array, step: Array, noise: Noise) -> Array:
    """w + step in the weight's own type."""
    exact = w.astype(step.dtype) + step
    return round_weight(w.dtype, exact, noise.draw("weight")) if is_16_bit(w.dtype) else exact


def as_update(w: Array, step: Array, noise: Noise, dtype: Any) -> Array:
    """What to hand to a plain addition so that it lands where `add_to_weight` does.

    The difference is exact unless the step is about as large as the weight itself.
    """
    if is_16_bit(w.dtype):
        step = add_to_weight(w, step, noise).astype(step.dtype) - w.astype(step.dtype)
        if dtype == jnp.bfloat16:
            # To the nearest, in fewer instructions than a conversion takes on a CPU.
            return round_weight(dtype, step, jnp.asarray(NEAREST))
    return step.astype(dtype)
