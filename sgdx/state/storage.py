"""How a leaf's moments are held: each as a floating-point array, or as 8-bit codes."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx._trees import is_16_bit
from sgdx.rules.layerwise import LARS
from sgdx.rules.orthogonal import Orthogonalizing
from sgdx.rules.rule import Kind, Rule
from sgdx.rules.variants import OPTAX_TRACE
from sgdx.state.rounding import NEAREST, Noise, rounded

Precision = Literal["auto", "32bit", "16bit", "8bit"]
# The 8-bit codes have a key of their own, so that they cannot be restored as if they were a moment.
CODES = "codes"
# The codes of a single moment come with a scale for each row. No moment can have this name.
SCALES = "row scales"


def is_signed(kind: Kind) -> bool:
    return kind in ("mean", "signed")


def has_codes(rule: Rule) -> bool:
    """Whether the rule has a pair of moments that can share a 16-bit code."""
    pairs = (("mean", "square"), ("mean", "peak"))
    return tuple(rule.moments.values()) in pairs and not rule.shapes


def has_scaled_codes(rule: Rule) -> bool:
    """Whether the rule has one moment shaped like the weight, signed and updated in that shape.

    Rounding is unbiased, and so is a step that is linear in the moment. Lion's sign is not.
    """
    is_linear = rule.scope == "leaf" and not rule.shapes and (rule.is_linear or rule == LARS)
    in_place = is_linear or isinstance(rule.function, Orthogonalizing)
    return [*map(is_signed, rule.weight_shaped.values())] == [True] and in_place


def saturated(x: Array) -> Array:
    """Caps a moment below infinity, with room to be rounded up."""
    cap = 2.0 ** (jnp.finfo(x.dtype).maxexp - 1)
    return jnp.where(x > cap, cap, x)


def odds_for(kind: Kind, new: Array, old: Array, noise: Noise) -> Array:
    # Random rounding would bias a running maximum upwards, so a rise is rounded to the nearest.
    odds = noise.independent()
    return jnp.where(new > old, NEAREST, odds) if kind == "peak" else odds


def encode(
    rule: Rule, name: str, new: Array, old: Array, dtype: np.dtype, noise: Noise, count: Array
) -> Array:
    """A moment's new value in the type that it is held in."""
    kind = rule.moments[name]
    if not is_16_bit(dtype):
        return new.astype(dtype) if is_signed(kind) else saturated(new.astype(dtype))
    if kind == "square" and "peak" in rule.moments.values():
        # AMSGrad's maximum would pick out the high points of a random walk in v.
        odds = noise.evenly_spread(count)
    elif rule == OPTAX_TRACE:
        # optax's momentum may have no count, so the noise has to change with the value.
        odds = noise.mixed_with(new, dropped=0)
    else:
        odds = odds_for(kind, new, old, noise)
    return rounded(new if is_signed(kind) else saturated(new), dtype, odds)
