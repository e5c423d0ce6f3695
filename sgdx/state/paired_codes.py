"""Two moments in one uint16: a second moment of ten bits, and a mean measured against it.

No scale is shared between elements, so coding is elementwise. The arithmetic is on the high halves
of the floats where it can be, since a CPU takes twice as many of those at once.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sgdx.rules.rule import Kind
from sgdx.state.rounding import (
    Noise,
    as_bits,
    from_bits,
    from_high_half,
    high_half,
    shifted_right,
)
from sgdx.state.storage import saturated

# The second moment's values are four to an octave. In a float32's bits, they are this far apart.
_SPACING = 2**21
# The parts of a float32's high half.
_SIGN, _EXPONENT, _SECOND = np.int16(-0x8000), np.int16(0x7F80), np.int16(0x7FE0)


def _offset(kind: Kind, second: Array) -> Array:
    """A power of two near an eighth of the gradients' size, √v or u. Both are high halves."""
    if kind == "peak":
        size = from_high_half(second) * 2**-2.5 + jnp.finfo(jnp.float32).tiny
        return high_half(as_bits(size)) & _EXPONENT
    # Halving a float's bits halves its exponent, which roughly takes its square root.
    return (shifted_right(second, 1) + (122 << 6)) & _EXPONENT


def decode(kind: Kind, codes: Array) -> tuple[Array, Array]:
    """The mean and the second moment, from ten bits of the latter, a sign and a level of five bits.

    The level counts floats from an offset up to offset + |mean|, four to an octave for six octaves
    and then one to an octave.
    """
    codes = lax.bitcast_convert_type(codes, jnp.int16)
    second, level = shifted_right(codes, 1) & _SECOND, codes & 31
    offset = _offset(kind, second) | ((codes << 10) & _SIGN)
    places = jnp.maximum(level, (level << 2) - 72)
    return from_high_half(offset + (places << 5)) - from_high_half(offset), from_high_half(second)


def encode(kind: Kind, mean: Array, second: Array, odds: Array, noise: Noise) -> Array:
    """The codes of two float32 moments. `odds` is the noise with which to round the second."""
    # A NaN in either moment makes the second NaN. The minimum keeps noise from overflowing that.
    bits = jnp.minimum(as_bits(saturated(second + 0 * mean)), np.uint32(0x7FC00000))
    second, sign = high_half(bits + (odds >> 11)) & _SECOND, high_half(as_bits(mean)) & _SIGN
    # Measured against the second moment as stored, the mean is unbiased however that was rounded.
    offset = from_high_half(_offset(kind, second) | sign)
    distance = as_bits(mean + offset) - as_bits(offset)
    level = jnp.minimum(distance, (distance >> 2) + 18 * _SPACING) + (noise.independent() >> 11)
    level = jnp.minimum(shifted_right(high_half(level), 5), 31)
    return lax.bitcast_convert_type((second << 1) | shifted_right(sign, 10) | level, jnp.uint16)


def square_to_round(new: Array, old: Array) -> Array:
    """A mean square, raised by as much as keeps 1 / √v right on average once it has been rounded.

    Rounding makes v wander, and the mean of 1 / √v is then too large. To cancel that, each step
    must add 3/8 of its rounding's variance, divided by v. That variance is the change times the
    spacing, about v / 6, until the change nears the spacing itself. The factors for a rise and a
    fall are thus near 1/16. They were fitted to noisy, heavy-tailed and spiky gradients.
    """
    rise = new - old
    fall, most = -1.36 * rise, 0.045 * old
    # Unlike `jnp.maximum` and `jnp.minimum`, each of these is one instruction on a CPU.
    change = jnp.where(rise > fall, rise, fall)
    return new + 0.055 * jnp.where(change < most, change, most)


class PeakDecay(NamedTuple):
    """How a peak decays at one step, in a float32's bits, on average over an octave.

    Attributes:
        rate: the factor by which it decays.
        fall: how far its bits fall.
        fallen: the sum of all falls so far. Only the remainder after whole spacings matters.
    """

    rate: Array
    fall: Array
    fallen: Array

    @classmethod
    def of(cls, rate: Array, log_rate: Array, count: Array, log_product: Array | None) -> Self:
        """`log_product` is that of all rates so far, or None if they have all been this one."""
        per_log = -4 / math.log(2)

        def in_bits(spacings: Array) -> Array:
            return jnp.round(spacings * _SPACING).astype(jnp.uint32)

        fall = in_bits(log_rate * per_log)
        if log_product is None:
            return cls(rate.astype(jnp.float32), fall, count.astype(jnp.uint32) * fall)
        return cls(rate.astype(jnp.float32), fall, in_bits(log_product * per_log % 1))


def peak_to_round(new: Array, old: Array, decay: PeakDecay, noise: Noise) -> tuple[Array, Array]:
    """A decaying maximum and its odds, such that the errors of rounding it do not add up.

    The odds rise at each step by just what the peak falls, so their sum stays as it was. However
    long ago the peak was set, it is then off by a single rounding.
    """
    has_decayed = (new == decay.rate * old) & (as_bits(old) > decay.fall)
    # The factor makes that one rounding unbiased in 1 / u.
    bits = jnp.where(has_decayed, as_bits(old) - decay.fall, as_bits(new * 1.005))
    return from_bits(bits), noise.evenly_spread(decay.fallen, np.uint32(2**32 // _SPACING))
