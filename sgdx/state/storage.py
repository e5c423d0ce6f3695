"""How a leaf's moments are held: each as a floating-point array, or two as 8-bit codes."""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx._trees import is_16_bit
from sgdx.rules.rule import Kind, Rule
from sgdx.state.rounding import NEAREST, Noise, as_bits, from_bits, round_bits, rounded

Precision = Literal["auto", "32bit", "16bit", "8bit"]
# The key of the 8-bit codes. Having their own, they cannot be restored into a moment's place.
CODES = "codes"
_POLE = 31.25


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


def _noise_for(kind: Kind, new: Array, old: Array, noise: Noise, count: Array) -> Array:
    if is_signed(kind):
        return noise.independent()
    even = noise.evenly_spread(count)
    # A maximum would keep each round up and undo each round down, so it rises to the nearest.
    return jnp.where(new > old, NEAREST, even) if kind == "peak" else even


def encode(
    kind: Kind, new: Array, old: Array, dtype: np.dtype, noise: Noise, count: Array
) -> Array:
    """A moment's new value in the type that it is held in."""
    if is_16_bit(dtype):
        new = new if is_signed(kind) else _saturate(new)
        return rounded(new, dtype, _noise_for(kind, new, old, noise, count))
    return new.astype(dtype) if is_signed(kind) else _saturate(new.astype(dtype))


def _scale(kind: Kind, code: Array) -> tuple[Array, Array]:
    """The second moment from its ten bits, and the size of gradient that it stands for."""
    second = from_bits(code << 21)
    return second, jnp.sqrt(second) if kind == "square" else second


def from_codes(rule: Rule, codes: Array) -> dict[str, Array]:
    """A mean and its scale from a uint16: ten bits of scale, a sign, and five bits of ratio.

    Level c stands for a mean of c / (31.25 − c) scales: steps of 0.03 near zero, up to 124. With
    no statistic of a block to find, the codes are elementwise and fit in the one pass.
    """
    (first, _), (name, kind) = rule.moments.items()
    codes = codes.astype(jnp.uint32)
    second, scale = _scale(kind, codes >> 6)
    level = (codes & 31).astype(jnp.int32).astype(jnp.float32)
    magnitude = scale * (level / (_POLE - level))
    return {first: from_bits(as_bits(magnitude) | (codes >> 5 << 31)), name: second}


def to_codes(
    rule: Rule, new: Mapping[str, Array], old: Mapping[str, Array], noise: Noise, count: Array
) -> Array:
    (first, _), (name, kind) = rule.moments.items()
    mean, second = (_without_derivative(new[x].astype(jnp.float32)) for x in (first, name))
    code = round_bits(
        _saturate(abs(second)), 21, _noise_for(kind, new[name], old[name], noise, count)
    )
    # Measured against the scale as stored, the mean is unbiased however that was rounded.
    total = abs(mean) + _scale(kind, code)[1] + jnp.finfo(jnp.float32).tiny
    exact = _POLE * (abs(mean) / total)
    exact = jnp.where(exact < 31, exact, 31)
    below = jnp.floor(exact)
    # These odds interpolate between the values of the two levels, not between the levels.
    uniform = from_bits((noise.independent() >> 9) | np.float32(1).view(np.uint32)) - 1
    up = uniform * (_POLE - exact) < (exact - below) * (_POLE - 1 - below)
    level = as_bits(jnp.where(up, below + 1, below) + 2.0**23) & 31
    codes = (code << 6) | (as_bits(mean) >> 31 << 5) | level
    # All ones is NaN.
    return jnp.where(jnp.isnan(mean + second), np.uint32(0xFFFF), codes).astype(jnp.uint16)


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "cannot differentiate through 8-bit moments, which are stored as integers; "
        'give the optimizer state_precision="16bit" or "32bit"'
    )
