"""How a leaf's moments are held: each as a floating-point array, or two as 8-bit codes."""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx._trees import is_16_bit
from sgdx.rules.rule import Kind, Rule
from sgdx.rules.variants import OPTAX_TRACE
from sgdx.state.rounding import NEAREST, Noise, as_bits, from_bits, rounded

Precision = Literal["auto", "32bit", "16bit", "8bit"]
# The 8-bit codes have a key of their own, so that they cannot be restored as if they were a moment.
CODES = "codes"
_EXPONENT = np.uint32(0x7F800000)


def is_signed(kind: Kind) -> bool:
    return kind in ("mean", "signed")


def has_codes(rule: Rule) -> bool:
    pairs = (("mean", "square"), ("mean", "peak"))
    return tuple(rule.moments.values()) in pairs and not rule.shapes


def _saturate(x: Array) -> Array:
    """Caps a moment below infinity, with room to be rounded up."""
    cap = 2.0 ** (jnp.finfo(x.dtype).maxexp - 1)
    return jnp.where(x > cap, cap, x)


def _noise_for(kind: Kind, new: Array, old: Array, noise: Noise) -> Array:
    # Random rounding would bias a running maximum upwards, so a rise is rounded to the nearest.
    odds = noise.independent()
    return jnp.where(new > old, NEAREST, odds) if kind == "peak" else odds


def encode(
    rule: Rule, name: str, new: Array, old: Array, dtype: np.dtype, noise: Noise, count: Array
) -> Array:
    """A moment's new value in the type that it is held in."""
    kind = rule.moments[name]
    if not is_16_bit(dtype):
        return new.astype(dtype) if is_signed(kind) else _saturate(new.astype(dtype))
    if kind == "square" and "peak" in rule.moments.values():
        # AMSGrad's maximum would pick out the high points of a random walk in v.
        odds = noise.evenly_spread(count)
    elif rule == OPTAX_TRACE:
        # optax's momentum may have no count, so the noise has to change with the value.
        odds = noise.mixed_with(new, dropped=0)
    else:
        odds = _noise_for(kind, new, old, noise)
    return rounded(new if is_signed(kind) else _saturate(new), dtype, odds)


def _offset(kind: Kind, second: Array) -> Array:
    """The bits of a power of two near an eighth of the gradients' size, √v or u."""
    if kind == "peak":
        return as_bits(second * 2**-2.5 + jnp.finfo(jnp.float32).tiny) & _EXPONENT
    # Halving a float's bits halves its exponent, which roughly takes its square root.
    return ((as_bits(second) >> 1) + (122 << 22)) & _EXPONENT


def from_codes(rule: Rule, codes: Array) -> dict[str, Array]:
    """A mean and its scale from a uint16: ten bits of scale, a sign, and a level of five bits.

    The level counts floats from an offset up to offset + |mean|, four to an octave for six octaves
    and then one to an octave. There is no scale shared by a block, so coding is elementwise.
    """
    (first, _), (name, kind) = rule.moments.items()
    codes = codes.astype(jnp.uint32)
    second, level = from_bits(codes >> 6 << 21), codes & 31
    offset = _offset(kind, second)
    distance = jnp.maximum(level + 72, level << 2) - 72
    magnitude = from_bits(offset + (distance << 21)) - from_bits(offset)
    return {first: from_bits(as_bits(magnitude) | (codes >> 5 << 31)), name: second}


def to_codes(rule: Rule, new: Mapping[str, Array], old: Mapping[str, Array], noise: Noise) -> Array:
    (first, _), (name, kind) = rule.moments.items()
    mean, second = (_without_derivative(new[x].astype(jnp.float32)) for x in (first, name))
    odds = _noise_for(kind, new[name], old[name], noise)
    # A NaN in either moment makes the scale NaN. The minimum stops the noise from overflowing that.
    bits = jnp.minimum(as_bits(_saturate(abs(second + 0 * mean))), np.uint32(0x7FC00000))
    code = (bits + (odds >> 11)) >> 21
    # Measured against the scale as stored, the mean is unbiased however that was rounded.
    offset, odds = _offset(kind, from_bits(code << 21)), noise.independent()
    distance = as_bits(abs(mean) + from_bits(offset)) - offset
    fine, coarse = (distance + (odds >> 11)) >> 21, ((distance + (odds >> 9)) >> 23) + 18
    level = jnp.where(distance < 6 << 23, fine, jnp.minimum(coarse, 31))
    return ((code << 6) | (as_bits(mean) >> 31 << 5) | (level & 31)).astype(jnp.uint16)


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "cannot differentiate through 8-bit moments, which are stored as integers; "
        'give the optimizer state_precision="16bit" or "32bit"'
    )
