"""A pass: one sweep over some leaves' memory, which runs all the stages that they have waiting."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree, promoted
from sgdx.engine import deferral
from sgdx.kernel.fuse import RESULT, Arrays, Fused, NotElementwiseError
from sgdx.rules.rule import Squares
from sgdx.state.rounding import Noise, Seeds

# Each leaf's arrays of state, by its position in the whole tree.
Stored: TypeAlias = Mapping[int, Arrays]
# The end of a pass: its outputs, from the update, the weight, the gradient's type and the noise.
Finish: TypeAlias = Callable[[Array, Array | None, np.dtype, Noise], Arrays]


class StageFunction(Protocol):
    """Must be hashable: a module-level function, or a `Bound` one."""

    def __call__(
        self, x: Array, w: Any, stored: Arrays, scalars: Any, noise: Noise, /
    ) -> tuple[Array, Arrays]:
        """One leaf's new update and stored arrays. `x` and `w` (or None) are float32 or wider."""


@dataclasses.dataclass(frozen=True)
class Bound:
    """A function with its first arguments. Unlike `functools.partial`, it compares by value."""

    function: Callable[..., Any]
    arguments: tuple[object, ...]

    def __call__(self, *rest: object, **keywords: object) -> Any:
        return self.function(*self.arguments, *rest, **keywords)


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A link's work on each leaf.

    Attributes:
        function: the arithmetic.
        scalars: a tree of scalars. One that is a vector has a value for each position.
        stored: the arrays of state that it reads and replaces.
        when: the condition under which the link runs; None for always.
        stores_norms: whether its stored arrays are scalars. The function then gives squares for
            each, and the pass stores the square root of their sum.
    """

    function: StageFunction
    scalars: PyTree
    stored: Stored
    when: Array | None
    stores_norms: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """One weight during a step. Its update is `stages` applied to `x` if `when`, and else zero.

    Attributes:
        position: its place in the whole tree.
        path: its keys.
        given: the weight or, without the weights, the gradient, whatever its type.
        x: at first the gradient; None if the weight is to stay as it is.
        w: the weight, if it is given and is floating point.
        ids: the distinct rows of `w` that `x` is for, if it is not for all.
        dtype: the type of its arithmetic.
        gradient_dtype: the type of the gradient that came in.
        stages: those that have yet to run.
        last_stages: those that are to run after all others, in the write.
        written: the new stored arrays of each stage that has run.
        when: the condition under which the stages run; None for always.
        is_frozen: whether `x` is None because a link set it to zero, not for want of a gradient.
        is_measured: whether the norm of all the updates has been taken.
    """

    position: int
    path: Path
    given: object
    x: Any
    w: Any
    ids: Array | None
    dtype: np.dtype
    gradient_dtype: np.dtype
    stages: tuple[Stage, ...] = ()
    last_stages: tuple[Stage, ...] = ()
    written: Mapping[Stage, Arrays] = dataclasses.field(default_factory=dict)
    when: Array | None = None
    is_frozen: bool = False
    is_measured: bool = False

    def changed(self, **fields: object) -> Self:
        # Much faster than `dataclasses.replace`, which matters with thousands of leaves.
        leaf = object.__new__(type(self))
        vars(leaf).update(vars(self), **fields)
        return leaf

    def arrays(self) -> Arrays:
        arrays = {"x": self.x} if self.w is None else {"x": self.x, "w": self.w}
        for i, stage in enumerate(self.stages):
            arrays |= {f"{i}/{k}": x for k, x in stage.stored.get(self.position, {}).items()}
        return arrays


def run(leaves: Iterable[Leaf], finish: Finish, seeds: Seeds) -> list[Leaf]:
    """The leaves after their stages, each with the output of `finish`, if any, as its `x`."""
    done = []
    for group in _groups(leaves):
        first = group[0]
        is_idle = finish is _nothing and first.arrays().keys() <= {"x", "w"}
        try:
            found = {} if is_idle else _call(_apply, finish, group, seeds)
        except NotElementwiseError:
            raise ValueError(
                f"rows= needs a rule that treats each element alone, but the one for "
                f"{_trees.name(first.path)} uses the whole leaf or its shape; pass a dense gradient"
            ) from None
        for leaf in group:
            outputs, written = found.get(leaf.position, {}), dict(leaf.written)
            for i, stage in enumerate(leaf.stages):
                written[stage] = _of_stage(outputs, i)
            x = outputs.get("w", outputs.get(RESULT))
            done.append(leaf.changed(x=x, stages=(), written=written))
    return done


def evaluate(leaves: Iterable[Leaf], seeds: Seeds) -> list[Leaf]:
    """The leaves with their updates worked out, in float32 or wider."""
    # The write follows, and must not round with the same noise.
    return run(leaves, _unrounded, seeds.shifted(0x632BE5AB))


def store(leaves: Iterable[Leaf], seeds: Seeds) -> list[Leaf]:
    """The leaves after their stages have run for the sake of their stored arrays alone."""
    return run(leaves, _nothing, seeds.shifted(0xC657CB56))


def norm(leaves: Iterable[Leaf], seeds: Seeds) -> Array:
    """The norm of all the leaves' updates together. It is NaN exactly if one is not finite."""
    sums = [_call(_sums, _squares, group, seeds) for group in _groups(leaves)]
    return _root(sums) if sums else jnp.zeros(())


def norms(leaves: Iterable[Leaf], seeds: Seeds) -> dict[int, Array]:
    """Each leaf's own norm, by its position."""
    found = (_call(_each_norm, _squares, group, seeds) for group in _groups(leaves))
    return {position: x for group in found for position, x in group.items()}


@functools.lru_cache(maxsize=128)
def _jitted(function: Bound) -> Callable[..., Any]:
    return jax.jit(lambda *operands: function(*operands))


def call_compiled(function: Bound, seeds: Seeds, *operands: PyTree) -> Any:
    """`function(seeds, *operands)`. In a step that is not compiled whole, it is compiled alone."""
    is_traced = isinstance(seeds.key, jax.core.Tracer)
    return (function if is_traced else _jitted(function))(seeds, *operands)


def _groups(leaves: Iterable[Leaf]) -> Iterable[list[Leaf]]:
    """Leaves that differ only in shape share a pass. A table that is updated by rows is alone."""
    groups = defaultdict(list)
    for leaf in leaves:
        types = tuple((name, x.dtype) for name, x in leaf.arrays().items())
        key = types, leaf.dtype, leaf.gradient_dtype, id(leaf.when), leaf.is_measured, leaf.stages
        groups[key, None if leaf.ids is None else leaf.position].append(leaf)
    return groups.values()


@dataclasses.dataclass(frozen=True)
class _Arithmetic:
    """What a pass does to one leaf: the function that the kernel fuses."""

    stages: tuple[StageFunction, ...]
    finish: Finish
    dtype: np.dtype
    gradient_dtype: np.dtype

    def __call__(self, scalars: Any, arrays: Arrays, index: Array) -> Arrays:
        seeds, by_stage = scalars
        x, w = arrays["x"].astype(self.dtype), arrays.get("w")
        wide = None if w is None else w.astype(self.dtype)
        noise, outputs = Noise(index, seeds.salts, seeds.key), Arrays()
        for i, (function, own) in enumerate(zip(self.stages, by_stage, strict=True)):
            x, stored = function(x, wide, _of_stage(arrays, i), own, noise)
            for name, y in stored.items():
                if y.dtype != (wanted := arrays[f"{i}/{name}"].dtype):
                    raise TypeError(
                        f"a stage gave {name!r} as {y.dtype}, but it is stored as {wanted}"
                    )
            outputs |= {f"{i}/{name}": y for name, y in stored.items()}
        if self.finish is _unrounded and outputs:
            # Make an infinite step NaN, so that a later clip cannot hide an infinite moment.
            x = x + 0 * x
        finished = self.finish(x, w, self.gradient_dtype, noise)
        return finished if self.finish is _squares else outputs | finished


def _of_stage(arrays: Arrays, index: int) -> Arrays:
    prefix = f"{index}/"
    return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}


def _call(use: Callable[..., PyTree], finish: Finish, group: list[Leaf], seeds: Seeds) -> Any:
    """Build the group's fused pass, and call `use` on it and the leaves' arrays."""
    leaf, arrays = group[0], {leaf.position: leaf.arrays() for leaf in group}
    stages = tuple(stage.function for stage in leaf.stages)
    arithmetic = _Arithmetic(stages, finish, leaf.dtype, leaf.gradient_dtype)
    of_norms = tuple(f"{i}/" for i, stage in enumerate(leaf.stages) if stage.stores_norms)
    static = use, arithmetic, tuple(arrays[leaf.position]), of_norms, leaf.is_measured
    scalars = [stage.scalars for stage in leaf.stages]
    return call_compiled(Bound(_with_fused, static), seeds, scalars, arrays, leaf.when, leaf.ids)


def _with_fused(
    use: Callable[..., PyTree],
    arithmetic: _Arithmetic,
    names: tuple[str, ...],
    of_norms: tuple[str, ...],
    is_measured: bool,
    seeds: Seeds,
    scalars: PyTree,
    arrays: Stored,
    when: Array | None,
    ids: Array | None,
) -> PyTree:
    tables = () if ids is None else names[1:]
    norms = [name for name in names if name.startswith(of_norms)]
    if ids is None and (later := deferral.current()):
        fused = later.fused(arithmetic, (seeds, scalars), names, when, is_measured, norms)
    else:
        fused = Fused(arithmetic, (seeds, scalars), names, when, ids, tables, is_measured, norms)
    return use(fused, arrays, not arithmetic.stages and when is None and ids is None)


def _apply(fused: Fused, arrays: Stored, is_plain: bool) -> Stored:
    # With nothing to do but add and round, XLA can fuse the pass with the optax link before it.
    return fused.apply(arrays, native=not is_plain)


def _sums(fused: Fused, arrays: Stored, is_plain: bool) -> Arrays:
    return fused.totals(arrays)


def _each_norm(fused: Fused, arrays: Stored, is_plain: bool) -> dict[int, Array]:
    return {i: _root([fused.totals({i: own})], own["x"].size) for i, own in arrays.items()}


@functools.partial(jax.jit, static_argnums=1)
def _root(sums: list[Arrays], size: int = 0) -> Array:
    def total(name: str) -> Array:
        return functools.reduce(jnp.add, (x[name].astype(float) for x in sums))

    return Squares(*map(total, Squares._fields)).root(size)


def _nothing(x: Array, w: Array | None, gradient_dtype: np.dtype, noise: Noise) -> Arrays:
    return {}


def _unrounded(x: Array, w: Array | None, gradient_dtype: np.dtype, noise: Noise) -> Arrays:
    return {RESULT: x.astype(promoted(jnp.float32, x.dtype))}


def _squares(x: Array, w: Array | None, gradient_dtype: np.dtype, noise: Noise) -> Arrays:
    return Squares.of(x)._asdict()
