"""One pass over some leaves: widen, run their stages, and end in a write, an update or a sum."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._trees import is_16_bit, promoted
from sgdx.kernel.fuse import RESULT, Arrays, Fused, NotElementwiseError
from sgdx.rules.rule import Squares
from sgdx.state.rounding import Noise, add_to_weight, as_update

# Each leaf's arrays of state, by its position in the whole tree.
Stored: TypeAlias = dict[int, Arrays]
# "update" is rounded so that `apply_updates` lands where "weight" does. "direction" is for a
# further link of optax's chain, and "wide" for one of ours.
Ending: TypeAlias = Literal["weight", "update", "direction", "wide", "sum", "nothing"]
_EARLY = {"wide": 0x632BE5AB, "nothing": 0xC657CB56}


class StageFunction(Protocol):
    def __call__(
        self, x: Array, w: Any, stored: Arrays, scalars: Any, noise: Noise, /
    ) -> tuple[Array, Arrays]:
        """One leaf's new update and stored arrays. `x` and `w` (or None) are float32 or wider."""


@dataclasses.dataclass(eq=False)
class Stage:
    """A link's work on each leaf. Running it replaces the arrays in `stored`."""

    function: StageFunction
    scalars: Any
    stored: Stored
    when: Array | None


@dataclasses.dataclass(eq=False)
class Leaf:
    """A leaf during one step. Its update is `stages` applied to `x` if `when`, and else zero.

    Attributes:
        position: its place in the whole tree.
        path: its keys.
        given: the weight or, without the weights, the gradient, whatever its type.
        x: at first the gradient; None if the weight is to stay as it is.
        w: the weight, if it is given and is floating point.
        ids: the distinct rows of `w` that `x` is for, if it is not for all.
        dtype: the type of its arithmetic.
        gradient_dtype: the type of the gradient that came in.
        watchers: stages to run last.
        is_zeroed: whether `x` is None because a link set it to zero, not for want of a gradient.
        is_measured: whether a norm has read `x`.
    """

    position: int
    path: _trees.Path
    given: Any
    x: Any
    w: Any
    ids: Array | None
    dtype: np.dtype
    gradient_dtype: Any
    stages: list[Stage] = dataclasses.field(default_factory=list)
    watchers: list[Stage] = dataclasses.field(default_factory=list)
    when: Array | None = None
    is_zeroed: bool = False
    is_measured: bool = False

    def arrays(self) -> Arrays:
        arrays = {"x": self.x} if self.w is None else {"x": self.x, "w": self.w}
        for i, stage in enumerate(self.stages):
            arrays |= {f"{i}/{k}": x for k, x in stage.stored.get(self.position, {}).items()}
        return arrays


def run(leaves: Sequence[Leaf], ending: Ending, seeds: Any) -> None:
    """Run the leaves' stages, and leave each one's new weight, update or None in its `x`."""
    for fused, group in _passes(leaves, ending, seeds):
        arrays = {leaf.position: leaf.arrays() for leaf in group}
        first = group[0]
        # What an optax link has just given is best fused with that link's own arithmetic.
        native = bool(first.stages) or first.when is not None or first.ids is not None
        is_idle = ending == "nothing" and arrays[first.position].keys() <= {"x", "w"}
        try:
            found = {place: {} for place in arrays} if is_idle else fused.apply(arrays, native)
        except NotElementwiseError:
            raise ValueError(
                f"rows= needs a rule that treats each element alone, but the one for "
                f"{_trees.name(first.path)} uses the whole leaf or its shape; pass a dense gradient"
            ) from None
        for leaf in group:
            outputs = found[leaf.position]
            leaf.x = outputs.pop("w" if ending == "weight" else RESULT, None)
            for key, x in outputs.items():
                place, name = key.split("/", 1)
                leaf.stages[int(place)].stored[leaf.position][name] = x
            leaf.stages = []


def norm(leaves: Sequence[Leaf], seeds: Any) -> Array:
    """The norm of all the leaves' updates together. It is NaN exactly if one is not finite."""
    sums = [
        fused.totals({leaf.position: leaf.arrays() for leaf in group})
        for fused, group in _passes(leaves, "sum", seeds)
    ]
    return _added(sums).root() if sums else jnp.zeros(())


def norms_by_leaf(leaves: Sequence[Leaf], seeds: Any) -> dict[int, Array]:
    """Each leaf's own norm, by its position."""
    return {
        leaf.position: _added([fused.totals({leaf.position: leaf.arrays()})]).root(leaf.x.size)
        for fused, group in _passes(leaves, "sum", seeds)
        for leaf in group
    }


def _added(sums: Sequence[Arrays]) -> Squares:
    def total(name: str) -> Array:
        return functools.reduce(jnp.add, (x[name].astype(float) for x in sums))

    return Squares(*map(total, Squares._fields))


def _passes(leaves: Sequence[Leaf], ending: Ending, seeds: Any) -> Iterator[tuple[Fused, Any]]:
    """The leaves in groups that differ only in shape, each with its pass."""
    groups = defaultdict(list)
    for leaf in leaves:
        types = tuple((name, x.dtype) for name, x in leaf.arrays().items())
        key = (types, leaf.dtype, leaf.gradient_dtype, id(leaf.when), id(leaf.ids), *leaf.stages)
        groups[key, leaf.ids is None or leaf.position].append(leaf)
    for group in groups.values():
        leaf = group[0]
        names, stages = list(leaf.arrays()), [stage.function for stage in leaf.stages]
        function = functools.partial(_one_pass, stages, ending, leaf.dtype, leaf.gradient_dtype)
        scalars = (seeds, [stage.scalars for stage in leaf.stages])
        tables = [] if leaf.ids is None else names[1:]
        yield Fused(function, scalars, names, leaf.when, leaf.ids, tables, leaf.is_measured), group


def _one_pass(
    stages: Sequence[StageFunction],
    ending: Ending,
    dtype: np.dtype,
    gradient_dtype: np.dtype,
    scalars: Any,
    arrays: Arrays,
    index: Array,
) -> Arrays:
    (key, salt), own_scalars = scalars
    x, w = arrays["x"].astype(dtype), arrays.get("w")
    wide = None if w is None else w.astype(dtype)
    # A pass that ends early is followed by another, which must not repeat its noise.
    noise = Noise(index, salt, key + np.uint32(_EARLY.get(ending, 0)))
    outputs: Arrays = {}
    for i, (function, own) in enumerate(zip(stages, own_scalars, strict=True)):
        prefix = f"{i}/"
        stored = {k.removeprefix(prefix): y for k, y in arrays.items() if k.startswith(prefix)}
        x, stored = function(x, wide, stored, own, noise)
        outputs |= {prefix + name: y for name, y in stored.items()}
    if ending == "nothing":
        return outputs
    if ending == "sum":
        return Squares.of(x)._asdict()
    if w is None:
        is_narrow = ending == "direction" and is_16_bit(gradient_dtype)
        return outputs | {RESULT: x.astype(gradient_dtype) if is_narrow else x}
    if ending == "weight":
        return outputs | {"w": add_to_weight(w, x, noise)}
    narrow = dtype if ending == "wide" else promoted(gradient_dtype, w.dtype)
    x = as_update(w, x, noise, narrow) if ending == "update" else x.astype(narrow)
    return outputs | {RESULT: x}
