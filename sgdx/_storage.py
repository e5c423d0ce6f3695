"""How a leaf's moments are held: each array of the state is a word of one or two moments."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx._rounding import NEAREST, Noise, as_bits, as_float, redraw, round_bits
from sgdx._rule import Kind, Rule
from sgdx._trees import is_16_bit

Precision = Literal["auto", "32bit", "16bit", "8bit"]
Values = Sequence[Array]


def is_signed(kind: Kind) -> bool:
    return kind in ("mean", "signed")


def _saturate(x: Array) -> Array:
    """Keep a moment that only finite gradients have fed finite, even if it is rounded up."""
    cap = 2.0 ** (jnp.finfo(x.dtype).maxexp - 1)
    # Unlike `minimum`, a choice is something that XLA stores rather than works out twice.
    return jnp.where(x > cap, cap, x)


@dataclasses.dataclass(frozen=True)
class Word:
    """Moments that share an array, which the state holds under the first one's name."""

    names: tuple[str, ...]
    kinds: tuple[Kind, ...]
    dtype: np.dtype

    def decode(self, word: Array) -> Values:
        raise NotImplementedError

    def encode(self, new: Values, old: Values, noise: Noise) -> Array:
        raise NotImplementedError


class Exact(Word):
    """One moment as an ordinary floating-point array."""

    def decode(self, word: Array) -> Values:
        return (word,)

    def encode(self, new: Values, old: Values, noise: Noise) -> Array:
        word = new[0].astype(self.dtype)
        return word if is_signed(self.kinds[0]) else _saturate(word)


class Packed(Word):
    """Moments as integer codes, rounded stochastically."""

    def encode(self, new: Values, old: Values, noise: Noise) -> Array:
        new, old = ([x.astype(jnp.float32) for x in xs] for xs in (new, old))
        return _pack(self, new, old, noise.draw(self.names[0]))

    def pack(self, new: Values, old: Values, noise: Array) -> Array:
        raise NotImplementedError

    def unsigned(self, index: int, new: Values, old: Values, noise: Array, bits: int) -> Array:
        """A moment that needs no sign, with all eight exponent bits."""
        if self.kinds[index] == "peak":
            # A maximum would keep each round up and undo each round down: rise to the nearest.
            noise = jnp.where(new[index] > old[index], NEAREST, noise)
        return round_bits(_saturate(abs(new[index])), 31 - bits, noise)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pack(word: Packed, new: Values, old: Values, noise: Array) -> Array:
    code = word.pack(new, old, noise).astype(word.dtype)
    # All ones is NaN in every layout. Choosing last, in the narrow type, also stops XLA from
    # working the word out again, from a copy of the old one, wherever it is read.
    is_nan = functools.reduce(jnp.logical_or, map(jnp.isnan, new))
    return jnp.where(is_nan, ~np.zeros((), word.dtype), code)


@_pack.defjvp
def _refuse_derivative(word: Packed, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "cannot differentiate through 16-bit or 8-bit moments, which are stored as integers; "
        'give the optimizer state_precision="32bit"'
    )


class Halves(Packed):
    """One moment in a uint16, or two in a uint32 with the first in the high half.

    XLA's CPU back end writes one array a loop, so a shared word saves a pass over the gradient.
    """

    def decode(self, word: Array) -> Values:
        word = word.astype(jnp.uint32)
        codes = (word >> 16, word & 0xFFFF) if len(self.names) == 2 else (word,)
        shifts = (16 if is_signed(kind) else 15 for kind in self.kinds)
        return [as_float(code << shift) for code, shift in zip(codes, shifts, strict=True)]

    def pack(self, new: Values, old: Values, noise: Array) -> Array:
        def half(index: int, noise: Array) -> Array:
            if is_signed(self.kinds[index]):
                return round_bits(new[index], 16, noise)
            return self.unsigned(index, new, old, noise, bits=16)

        first = half(0, noise)
        return (first << 16) | half(1, redraw(noise)) if len(self.names) == 2 else first


class Ratio(Packed):
    """A mean and its scale in a uint16: ten bits of scale, a sign, and five bits of ratio.

    Level c stands for a mean of c / (31.25 − c) scales: steps of 0.03 near zero, up to 124.
    With no statistic of a block to find, encoding is elementwise and fuses into one loop.
    """

    POLE: ClassVar[float] = 31.25

    def _scale(self, code: Array) -> tuple[Array, Array]:
        second = as_float(code.astype(jnp.uint32) << 21)
        return second, jnp.sqrt(second) if self.kinds[1] == "square" else second

    def decode(self, word: Array) -> Values:
        word = word.astype(jnp.uint32)
        second, scale = self._scale(word >> 6)
        level = (word & 31).astype(jnp.int32).astype(jnp.float32)
        magnitude = scale * (level / (self.POLE - level))
        return as_float(as_bits(magnitude) | (word >> 5 << 31)), second

    def pack(self, new: Values, old: Values, noise: Array) -> Array:
        code = self.unsigned(1, new, old, noise, bits=10)
        magnitude = abs(new[0])
        # Measured against the scale as stored, the mean is unbiased however that was rounded.
        total = magnitude + self._scale(code)[1] + jnp.finfo(jnp.float32).tiny
        exact = jnp.minimum(self.POLE * (magnitude / total), 31)
        below = jnp.floor(exact)
        # These odds interpolate between the values of the two levels, not between the levels.
        uniform = as_float((redraw(noise) >> 9) | as_bits(jnp.float32(1))) - 1
        up = uniform * (self.POLE - exact) < (exact - below) * (self.POLE - 1 - below)
        level = as_bits(jnp.where(up, below + 1, below) + 2.0**23) & 31
        return (code << 6) | (as_bits(new[0]) >> 31 << 5) | level


@functools.cache
def layout(rule: Rule, precision: Precision, weight_dtype: np.dtype) -> tuple[Word, ...]:
    """The words that hold the moments of a weight of this type."""
    names, kinds = tuple(rule.moments), tuple(rule.moments.values())
    is_complex = jnp.issubdtype(weight_dtype, jnp.complexfloating)
    if precision == "auto" and is_16_bit(weight_dtype):
        precision = "16bit"
    if precision in ("auto", "32bit") or is_complex:
        real = np.dtype("float32") if precision == "32bit" else jnp.finfo(weight_dtype).dtype
        signed = np.promote_types(real, np.complex64) if is_complex else real
        return tuple(
            Exact((name,), (kind,), signed if is_signed(kind) else real)
            for name, kind in rule.moments.items()
        )
    if precision == "8bit" and kinds in (("mean", "square"), ("mean", "peak")):
        return (Ratio(names, kinds, np.dtype("uint16")),)
    pairs = [(names[i : i + 2], kinds[i : i + 2]) for i in range(0, len(names), 2)]
    return tuple(Halves(n, k, np.dtype(f"uint{16 * len(n)}")) for n, k in pairs)


def layout_of(rule: Rule, stored: Mapping[str, Array]) -> tuple[Word, ...] | None:
    """The layout that these arrays are in, which their names and types tell; None if none."""
    dtypes = {name: array.dtype for name, array in stored.items()}
    candidates = [layout(rule, precision, np.dtype("float32")) for precision in ("16bit", "8bit")]
    candidates += [layout(rule, "auto", np.dtype(code)) for code in "fdFD"]
    return next((c for c in candidates if {w.names[0]: w.dtype for w in c} == dtypes), None)
