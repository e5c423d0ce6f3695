"""How a leaf's moments are held: each as a floating-point array, or two as 8-bit codes."""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx._trees import is_16_bit
from sgdx.rules.rule import Kind, Rule
from sgdx.state.rounding import NEAREST, Noise, as_bits, from_bits, rounded

Precision = Literal["auto", "32bit", "16bit", "8bit"]
# The key of the 8-bit codes. Having their own, they cannot be restored into a moment's place.
CODES = "codes"
_EXPONENT = np.uint32(0x7F800000)


def is_signed(kind: Kind) -> bool:
    return kind in ("mean", "signed")


def has_codes(rule: Rule) -> bool:
    pairs = (("mean", "square"), ("mean", "peak"))
    return tuple(rule.moments.values()) in pairs and not rule.shapes


def layout(rule: Rule, precision: Precision, weight: np.dtype) -> dict[str, np.dtype]:
    """The arrays that hold the moments of a weight of this type."""
    is_complex = weight.kind == "c"
    if precision == "8bit" and has_codes(rule) and not is_complex:
        return {CODES: np.dtype("uint16")}
    wide = (
        np.dtype("float32")
        if precision == "32bit" or is_16_bit(weight)
        else jnp.finfo(weight).dtype
    )
    is_narrow = precision in ("16bit", "8bit") or (precision == "auto" and is_16_bit(weight))

    def dtype(name: str, kind: Kind) -> np.dtype:
        if is_complex:
            return np.promote_types(wide, np.complex64) if is_signed(kind) else wide
        return np.dtype(jnp.bfloat16) if is_narrow and name not in rule.shapes else wide

    return {name: dtype(name, kind) for name, kind in rule.moments.items()}


def _saturate(x: Array) -> Array:
    """Keep a moment that only finite gradients have fed finite, even if it is rounded up."""
    cap = 2.0 ** (jnp.finfo(x.dtype).maxexp - 1)
    return jnp.where(x > cap, cap, x)


def _noise_for(kind: Kind, new: Array, old: Array, noise: Noise) -> Array:
    # A maximum would keep each round up and undo each round down, so it rises to the nearest.
    odds = noise.independent()
    return jnp.where(new > old, NEAREST, odds) if kind == "peak" else odds


def encode(
    rule: Rule, name: str, new: Array, old: Array, dtype: np.dtype, noise: Noise, count: Array
) -> Array:
    """A moment's new value in the type that it is held in."""
    kind = rule.moments[name]
    if not is_16_bit(dtype):
        return new.astype(dtype) if is_signed(kind) else _saturate(new.astype(dtype))
    # AMSGrad's maximum would pick out the high points of a random walk in v.
    is_watched = kind == "square" and "peak" in rule.moments.values()
    odds = noise.evenly_spread(count) if is_watched else _noise_for(kind, new, old, noise)
    return rounded(new if is_signed(kind) else _saturate(new), dtype, odds)


def _offset(kind: Kind, second: Array) -> Array:
    """The bits of a power of two near an eighth of the gradients' size, √v or u."""
    if kind == "peak":
        return as_bits(second * 2**-2.5 + jnp.finfo(jnp.float32).tiny) & _EXPONENT
    # Halving the bits of a float takes its root, near enough.
    return ((as_bits(second) >> 1) + (122 << 22)) & _EXPONENT


def from_codes(rule: Rule, codes: Array) -> dict[str, Array]:
    """A mean and its scale from a uint16: ten bits of scale, a sign, and a level of five bits.

    The level counts floats from an offset up to offset + |mean|, four to an octave for six octaves
    and then one. With no statistic of a block to find, the codes fit in the one pass.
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
    # A NaN in either shows in the scale, as one whose payload the noise cannot carry over.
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
