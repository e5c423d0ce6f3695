"""One signed moment in a byte an element, with a scale for each row along the last axis.

A code is a sign and one of 127 sizes up to the scale: eight to an octave for eleven octaves, and
then two to an octave down to 2⁻³⁰ of it. So small elements keep their detail beside an outlier.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx.state.rounding import (
    Noise,
    as_bits,
    from_bits,
    from_high_half,
    high_half,
    shifted_right,
)

# A size's place is its exponent and three bits of mantissa. From level 39 up, it is the level plus
# the first of these, and below that four times the level plus the second.
_FINE, _COARSE = 127 * 8 - 127, 97 * 8 - 4
# The size of level 1. Level 0 is zero, though its place is that of three quarters of this.
_LEAST = 2.0**-30
# The bits of the least and the greatest power of two whose reciprocal is a normal float32.
_LEAST_SCALE, _GREATEST_SCALE = np.uint32(1 << 23), np.uint32(253 << 23)
_MANTISSA, _INFINITY = np.uint32(0x007FFFFF), np.uint32(0x7F800000)


def decode(codes: Array, scales: Array) -> Array:
    """The moment in float32."""
    codes = codes.astype(jnp.int16)
    level, sign = codes & 127, shifted_right(codes, 7) << 15
    place = jnp.minimum(level + _FINE, (level << 2) + _COARSE) * jnp.minimum(level, 1)
    return from_high_half((place << 4) | sign) * scales.astype(jnp.float32)[..., None]


def encode(moment: Array, noise: Noise) -> tuple[Array, Array]:
    """The codes and the scales of a float32 moment, rounded stochastically.

    A scale is a power of two, so it seldom changes, and a moment that stands still is not rounded
    again. It is NaN if any element of its row is not finite.
    """
    largest = as_bits(abs(moment)).max(-1)
    bits = jnp.clip((largest + _MANTISSA) & ~_MANTISSA, _LEAST_SCALE, _GREATEST_SCALE)
    scales = jnp.where(largest < _INFINITY, from_bits(bits), np.float32(np.nan))
    size = abs(moment) * (1 / scales)[..., None]
    # Sizes from zero to the least are spread between the places of levels 0 and 1.
    size = jnp.maximum(as_bits(size), as_bits(0.25 * size + 0.75 * _LEAST))
    # Where the levels are four places apart, the bits are made to rise a quarter as fast.
    size = jnp.maximum(size, (size >> 2) + ((4 * _FINE - _COARSE) << 18))
    place = shifted_right(high_half(size + (noise.independent() >> 12)), 4)
    level = jnp.minimum(place - _FINE, 127)
    sign = shifted_right(high_half(as_bits(moment)), 15) << 7
    return (level | sign).astype(jnp.uint8), scales
