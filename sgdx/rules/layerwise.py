"""The rules that look at a whole leaf: LAMB, LARS and Adafactor, with torch's and Keras's forms.

`norm_of` measures an array in a pass of its own, so the rest of a rule can stay elementwise.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx.rules import arithmetic
from sgdx.rules.rule import Decay, Kind, Moments, Rule, Shape, sqrt, square, sum_along

Norm: TypeAlias = Callable[[Array], Array]
# From the shape of a weight, the axes that Adafactor's `v_row` and `v_col` average over.
Axes: TypeAlias = Callable[[Shape], tuple[int, int]]


def trust_ratio(
    weight: Array, step: Array, coefficient: ArrayLike = 1.0, eps: ArrayLike = 0.0
) -> Array:
    """The ratio of two norms; 1 if either is zero, so that a leaf of zeros can start to move."""
    is_zero = (weight == 0) | (step == 0)
    return jnp.where(is_zero, 1, coefficient * weight / jnp.where(is_zero, 1, step + eps))


def optax_trust_ratio(
    g: Array, s: Moments, w: Array, trust_coefficient: Array, eps: Array, norm_of: Norm
) -> Array:
    """A direction: the update, scaled to the length of the weight."""
    return trust_ratio(norm_of(w), norm_of(g), trust_coefficient, eps) * g


def lamb(
    g: Array,
    s: Moments,
    w: Array,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    eps_root: ArrayLike,
    weight_decay: Array | None,
    norm_of: Norm,
    cautious_decay: bool = False,
) -> Array:
    s.m = b1.average(s.m, g)
    s.v = b2.average(s.v, square(g))
    u = b1.debias(s.m) / (sqrt(b2.debias(s.v) + eps_root) + eps)
    u = arithmetic.with_decay(u, w, weight_decay, cautious_decay)
    return -lr * trust_ratio(norm_of(w), norm_of(u)) * u


def lars(
    g: Array,
    s: Moments,
    w: Array,
    lr: Array,
    momentum: Decay,
    trust_coefficient: Array,
    eps: Array,
    nesterov: bool,
    weight_decay: Array | None,
    norm_of: Norm,
    adapts: ArrayLike = 1,
    cautious_decay: bool = False,
) -> Array:
    u = arithmetic.with_decay(g, w, weight_decay, cautious_decay)
    ratio = jnp.where(adapts, trust_ratio(norm_of(w), norm_of(u), trust_coefficient, eps), 1)
    return (arithmetic.nesterov if nesterov else arithmetic.momentum)(u, s, lr * ratio, momentum)


def _mean(x: Array, axis: int) -> Array:
    return sum_along(x, axis) / max(x.shape[axis], 1)


def _rms(x: Array, norm_of: Norm) -> Array:
    return norm_of(x) / max(x.size, 1) ** 0.5


def largest_axes(shape: Shape) -> tuple[int, int]:
    order = np.argsort(shape, kind="stable")
    return int(order[-1]), int(order[-2])


def optax_axes(shape: Shape) -> tuple[int, int]:
    """optax's sort is not stable, so its choice among equal axes depends on the processor."""
    order = np.argsort(shape)
    return int(order[-1]), int(order[-2])


def last_axes(shape: Shape) -> tuple[int, int]:
    return len(shape) - 1, len(shape) - 2


def _root_factors(
    squares: Array, s: Moments, rest: Array, axes: Axes, least_mean: ArrayLike = 0.0
) -> tuple[ArrayLike, Array]:
    """Averages the squares into the state, and gives two factors of the root of that average."""
    if s.v.shape == squares.shape:
        s.v = (1 - rest) * s.v + rest * squares
        return 1.0, sqrt(s.v)
    across, down = axes(squares.shape)
    s.v_row = (1 - rest) * s.v_row + rest * _mean(squares, across)
    s.v_col = (1 - rest) * s.v_col + rest * _mean(squares, down)
    row, column = jnp.expand_dims(s.v_row, across), jnp.expand_dims(s.v_col, down)
    mean = (row / max(row.shape[down], 1)).sum(down, keepdims=True)
    # Roots first: the product of two means near ε, or their ratio to a large one, would underflow.
    return sqrt(row) / sqrt(jnp.maximum(mean, least_mean)), sqrt(column)


def _normalized(g: Array, s: Moments, rest: Array, eps: Array, axes: Axes) -> Array:
    row, column = _root_factors(square(g) + eps, s, rest, axes)
    return g * (1 / row) * (1 / column) if jnp.ndim(row) else g / column


def _clipped(u: Array, threshold: Array | None, norm_of: Norm) -> Array:
    return u if threshold is None else u * (1 / jnp.maximum(1, _rms(u, norm_of) / threshold))


def adafactor(
    g: Array,
    s: Moments,
    w: Array,
    lr: Array,
    t: Array,
    decay_rate: Array,
    decay_offset: Array,
    eps: Array,
    momentum: Decay,
    relative: bool,
    decay_has_rate: bool,
    weight_decay: Array | None,
    norm_of: Norm,
    threshold: Array | None = None,
    like_optax: bool = False,
    cautious_decay: bool = False,
) -> Array:
    rest = jnp.maximum(t - decay_offset, 1) ** -decay_rate
    u = _clipped(
        _normalized(g, s, rest, eps, optax_axes if like_optax else largest_axes), threshold, norm_of
    )
    u = u * (lr * jnp.maximum(_rms(w, norm_of), 1e-3) if relative else lr)
    if hasattr(s, "m"):
        s.m = momentum.average(s.m, u)
        u = s.m
    if decay_has_rate and weight_decay is not None:
        weight_decay = lr * weight_decay
    return -arithmetic.with_decay(u, w, weight_decay, cautious_decay)


def _relative_rate(lr: Array, t: Array, scale: Array, least_scale: Array) -> Array:
    return jnp.minimum(lr, 1 / sqrt(t)) * jnp.maximum(scale, least_scale)


def torch_adafactor(
    g: Array,
    s: Moments,
    w: Array,
    lr: Array,
    t: Array,
    beta2_decay: Array,
    eps2: Array,
    d: Array,
    norm_of: Norm,
    eps1: Array | None = None,
) -> Array:
    """torch puts a floor under the root, where others add ε to the squares."""
    floor = jnp.finfo(g.dtype).eps if eps1 is None else eps1
    row, column = _root_factors(square(g), s, t**beta2_decay, last_axes, least_mean=floor)
    u = _clipped(g / jnp.maximum(row * column, floor), d, norm_of)
    return -_relative_rate(lr, t, _rms(w, norm_of), eps2) * u


def _shrinkage(lr: Array, weight_decay: Array | None) -> Array:
    """Keras decays a weight before the rule measures it."""
    return jnp.zeros_like(lr) if weight_decay is None else lr * weight_decay


def keras_adafactor(
    g: Array,
    s: Moments,
    w: Array,
    lr: Array,
    t: Array,
    beta_2_decay: Array,
    epsilon_1: Array,
    epsilon_2: Array,
    clip_threshold: Array,
    weight_decay: Array | None,
    norm_of: Norm,
) -> Array:
    lost = _shrinkage(lr, weight_decay)
    u = _clipped(_normalized(g, s, t**beta_2_decay, epsilon_1, last_axes), clip_threshold, norm_of)
    return -_relative_rate(lr, t, abs(1 - lost) * _rms(w, norm_of), epsilon_2) * u - lost * w


def keras_lamb(
    g: Array,
    s: Moments,
    w: Array,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    weight_decay: Array | None,
    norm_of: Norm,
) -> Array:
    lost = _shrinkage(lr, weight_decay) * w
    return lamb(g, s, w - lost, lr, b1, b2, eps, 0.0, None, norm_of) - lost


@dataclasses.dataclass(frozen=True)
class _FactorShape:
    """The shape of one of Adafactor's moments. As in optax, one that is not in use has (1,)."""

    name: str
    axes: Axes
    smallest_factored: float

    def __call__(self, shape: Shape) -> Shape | None:
        axes = self.axes(shape) if len(shape) > 1 else None
        if axes is None or shape[axes[1]] < self.smallest_factored:
            return None if self.name == "v" else (1,)
        if self.name == "v":
            return (1,)
        return tuple(n for axis, n in enumerate(shape) if axis != axes[self.name == "v_col"])


def factored(
    function: Callable[..., Array],
    axes: Axes = last_axes,
    smallest_factored: float = 0,
    mean: bool = False,
) -> Rule:
    """One of the Adafactors, with a mean of its steps if asked."""
    shapes = {x: _FactorShape(x, axes, smallest_factored) for x in ("v_row", "v_col", "v")}
    moments: dict[str, Kind] = dict.fromkeys(shapes, "square")
    if mean:
        moments["m"] = "signed"
    return Rule(function, moments, ("momentum",) if function is adafactor else (), shapes=shapes)


LAMB = Rule(lamb, arithmetic.ADAM.moments, arithmetic.ADAM.decays)
LARS = Rule(lars, arithmetic.MOMENTUM.moments, arithmetic.MOMENTUM.decays)
OPTAX_TRUST_RATIO = Rule(optax_trust_ratio)
KERAS_LAMB = dataclasses.replace(LAMB, function=keras_lamb)
KERAS_ADAFACTOR = factored(keras_adafactor)
TORCH_ADAFACTOR = factored(torch_adafactor)
