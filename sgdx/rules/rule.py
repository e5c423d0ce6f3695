"""The vocabulary in which a rule is written."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Kind = Literal["mean", "signed", "square", "peak"]
Shape = tuple[int, ...]
# After this factor, the squares of 2⁴⁰ of the largest float32s still have a finite sum.
_SHRINK = 2.0**-85


class Moments(Protocol):
    """The `s` of a rule: each of its moments is an attribute, to read and to assign."""

    def __getattr__(self, name: str) -> Array: ...
    def __setattr__(self, name: str, value: Array) -> None: ...


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's arithmetic on one array; `from_rule` turns it into an optimizer.

    Attributes:
        function: `function(g, s, lr, ...)` assigns each new moment to its attribute of `s` and
            returns the step to add to the weight. Further parameters are hyperparameters, but for
            `t` (the step, from 1, as a float) and `w` (the weight), which are filled in. A
            function that takes `weight_decay` is given it, and applies it itself. It sees a whole
            leaf, so it may mix elements. One that takes `norm_of` is given a function for the
            Euclidean norm, with which it runs as fast as if it were elementwise.
        moments: each moment's name and kind, which decides how it is stored. A "square" is a sum
            or mean of squares; a "peak" is a running maximum; a "mean" is an average of gradients
            that stays within 100 times the root of the square (or the peak) declared after it;
            anything else is "signed".
        decays: the hyperparameters in [0, 1) that `function` receives as a `Decay`.
        iterate: `iterate(w, s, ...)` gives the point to evaluate, if that is not the weight.
        shapes: for each moment that is not shaped like its weight, a function from the weight's
            shape to its own. Such a moment is never held in fewer than 32 bits, but for the leaves
            for which the function gives None: there it is shaped and held like any other.
        scope: with "matrix", `function` and `shapes` see one matrix at a time, with a row for each
            input. `by_plan` finds the matrices in a model.
        is_linear: whether the step is linear in the gradients. An infinite gradient then reaches
            the weight by itself, so the engine need not check for one. A single signed moment can
            then be held in 8 bits.

    >>> def heavy_sign(g, s, lr, b):
    ...     s.m = b.average(s.m, g)
    ...     return -lr * jnp.sign(s.m)
    >>> opt = sgdx.from_rule(Rule(heavy_sign, {"m": "signed"}, decays=("b",)), 0.25, b=0.9)
    >>> print(opt.step(3.0, opt.init(1.0), 1.0)[1])
    0.75
    """

    function: Callable[..., Array]
    moments: Mapping[str, Kind] = dataclasses.field(default_factory=dict, hash=False)
    decays: tuple[str, ...] = ()
    iterate: Callable[..., Array] | None = None
    shapes: Mapping[str, Callable[[Shape], Shape | None]] = dataclasses.field(
        default_factory=dict, hash=False
    )
    scope: Literal["leaf", "matrix"] = "leaf"
    is_linear: bool = False

    def __post_init__(self) -> None:
        for name, kind in self.moments.items():
            if kind not in get_args(Kind):
                raise ValueError(f"moment {name!r} has kind {kind!r}; use one of {get_args(Kind)}")
        if unknown := self.shapes.keys() - self.moments.keys():
            raise ValueError(f"shapes has {sorted(unknown)}, but the moments are {[*self.moments]}")
        if self.scope not in ("leaf", "matrix"):
            raise ValueError(f'scope must be "leaf" or "matrix", not {self.scope!r}')
        if self.scope == "matrix" and self.iterate:
            raise ValueError('a rule whose scope is "matrix" cannot have an iterate')

    @property
    def name(self) -> str:
        """What errors call it."""
        function = getattr(self.function, "func", self.function)
        return getattr(function, "__name__", type(function).__name__)

    @property
    def weight_shaped(self) -> dict[str, Kind]:
        """The moments that have no shape of their own."""
        return {name: kind for name, kind in self.moments.items() if name not in self.shapes}

    def takes(self, name: str) -> bool:
        return name in self._parameters

    @functools.cached_property
    def _parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)


def call(function: Callable[..., Array], array: Array, s: Moments, **offered: object) -> Array:
    """Call one of a rule's functions with those of the offered values that it names."""
    names = inspect.signature(function).parameters
    # Real scalars meet complex gradients here, whatever promotion mode the caller has set.
    with jax.numpy_dtype_promotion("standard"):
        return function(array, s, **{k: v for k, v in offered.items() if k in names})


class Decay(NamedTuple):
    """A decay rate β at one step, as a rule receives it, whether constant or scheduled.

    Attributes:
        value: β.
        rest: 1 − β, without the cancellation of a float32 subtraction.
        correction: 1 / (1 − β₁⋯βₜ), which is 1 / (1 − βᵗ) for a constant β.
        next: the same for the coming step.
    """

    value: Array
    rest: Array
    correction: Array
    next: Any = None

    def average(self, old: Array, new: Array) -> Array:
        """β·old + (1 − β)·new."""
        return old - self.rest * old + self.rest * new

    def debias(self, average: Array) -> Array:
        """An average that began at zero, corrected for that start."""
        return average * self.correction


def square(x: Array) -> Array:
    """|x|², real for a complex x."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


class Squares(NamedTuple):
    """Squares to be summed for a norm, also at a smaller scale, where their sum cannot overflow."""

    plain: Array
    shrunk: Array

    @classmethod
    def of(cls, x: Array) -> "Squares":
        # 0 · x makes an infinite element NaN, which tells it from a sum that overflows. It also
        # stops XLA from squaring the factor first, which would give zero.
        return cls(square(x), square(x * _SHRINK + 0 * x))

    def root(self, size: int = 0) -> Array:
        """The norm, once each field has been summed.

        Given the number of elements, it allows for squares that underflowed, so that it is safe to
        divide by.
        """
        plain, overflowed = self.plain, jnp.isinf(self.plain)
        if isinstance(size, int) and size:
            plain = jnp.where(plain == 0, 0, plain + size * float(np.finfo(np.float32).tiny))
        root = sqrt(jnp.where(overflowed, self.shrunk, plain))
        return jnp.where(overflowed, root / _SHRINK, root)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sum_along(x: Array, axis: int) -> Array:
    """`x.sum(axis)`, in a form that XLA's CPU back end fuses with the arithmetic before it.

    XLA writes the operand of a plain sum to memory if anything else uses it. It does not do that
    for a reduction of two arrays, so this sums `x` twice.
    """
    if jax.typeof(x).sharding.mesh.size > 1:
        return x.sum(axis)
    # A few rows at a time, since walking down a whole column misses the cache.
    shape, zero = x.shape, jnp.zeros((), x.dtype)
    run = shape[axis] if axis == x.ndim - 1 else math.gcd(shape[axis], 16)
    x = x.reshape(*shape[:axis], shape[axis] // max(run, 1), run, *shape[axis + 1 :])
    both = lax.reduce((x, x), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (axis + 1,))
    return (both[0] / 2 + both[1] / 2).sum(axis)


@sum_along.defjvp
def _sum_along_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return sum_along(primals[0], axis), tangents[0].sum(axis)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """√x with slope 0 at 0, so that a gradient of exactly 0 leaves meta-gradients finite."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = sqrt(primals[0])
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / jnp.where(root == 0, 1, root))
