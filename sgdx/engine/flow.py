"""The gradients on their way through a recipe.

A link does no work on a leaf: it adds a stage. The stages pile up until the write, or until
something needs their result, and then run as one pass.
"""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine import leaf as passes
from sgdx.engine.leaf import Ending, Leaf, Stage, StageFunction, Stored
from sgdx.engine.scalars import narrowed
from sgdx.kernel.cost import LARGE
from sgdx.state.rounding import Noise, salts


class Flow:
    """Some leaves of a step, as a link sees them.

    Attributes:
        treedef: their structure, in which None is a leaf.
        leaves: in that order. Links change them in place.
        params: the weights as the user gave them, or None.
        keywords: the extra arguments of `update` or `step`.
        when: the condition on which this part of the recipe runs; None for always.
        seeds: of the rounding noise: this step's key, and a salt for each position.
    """

    def __init__(
        self,
        treedef: Any,
        leaves: Sequence[Leaf],
        params: PyTree,
        keywords: dict[str, Any],
        key: Array,
    ) -> None:
        self.treedef, self.leaves, self.params, self.keywords = treedef, leaves, params, keywords
        self.when: Array | None = None
        self.seeds = key, salts(leaf.path for leaf in leaves)
        self._sums: dict[Any, tuple[Array, Any]] = {}

    @property
    def moving(self) -> list[Leaf]:
        """The leaves that have an update."""
        return [leaf for leaf in self.leaves if leaf.x is not None]

    def part(self, kept: PyTree, keywords: dict[str, Any]) -> Self:
        """The leaves at which a prefix of their tree is true, with `MaskedNode`s elsewhere."""
        part = copy.copy(self)
        tree = self.treedef.unflatten([leaf.given for leaf in self.leaves])
        part.treedef = _trees.flatten(masked(tree, kept))[1]
        by_path = {leaf.path: leaf for leaf in self.leaves}
        part.leaves = [by_path[path] for path in _trees.paths(part.treedef)]
        part.params = None if self.params is None else masked(self.params, kept)
        part.keywords = keywords
        return part

    def under(self, condition: Array) -> Self:
        """The same leaves, for links that are to run only if `condition` holds.

        If it does not, their state stays as it is and their updates are zero.
        """
        self._settle(leaf for leaf in self.moving if not self._is_repeatable(leaf))
        inner = copy.copy(self)
        inner.when = condition if self.when is None else self.when & condition
        for leaf in self.leaves:
            leaf.when = inner.when
        return inner

    def unless_skipped(self, new: PyTree, old: PyTree) -> PyTree:
        """The scalars of a link's state, each in the type that it had."""

        def choose(new: Array, old: Array) -> Array:
            new = jnp.asarray(new).astype(jnp.result_type(old))
            return new if self.when is None else jnp.where(self.when, new, old)

        return jax.tree.map(choose, new, old)

    def add(self, function: StageFunction, scalars: PyTree, stored: Stored | None = None) -> Stage:
        """Give each leaf that has an update a stage; `stored` holds its arrays by position."""
        self._settle(leaf for leaf in self.moving if leaf.when is not self.when)
        stage = Stage(function, scalars, stored or {}, self.when)
        for leaf in self.moving:
            leaf.stages.append(stage)
        return stage

    def watch(self, function: StageFunction, scalars: PyTree, stored: Stored) -> Stage:
        """Add a stage that sees each leaf's whole step, whatever links are yet to come."""
        stage = Stage(function, scalars, stored, self.when)
        for leaf in self.leaves:
            if stored[leaf.position]:
                leaf.watchers.append(stage)
        return stage

    def scale(self, factor: Array) -> None:
        self.add(_scaled, factor)

    def by_leaf(self, values: Array | Sequence[Any]) -> Array:
        """A value for each of these leaves, as the scalar of a stage."""
        places = np.zeros(len(self.seeds[1]), np.int32)
        places[[leaf.position for leaf in self.leaves]] = range(len(self.leaves))
        return (
            jnp.asarray(values) if len(places) == len(self.leaves) else jnp.asarray(values)[places]
        )

    def split(self, trees: Mapping[str, PyTree]) -> Stored:
        """Trees of a state as each leaf's arrays, by name."""
        stored: Stored = {leaf.position: {} for leaf in self.leaves}
        for name, tree in trees.items():
            arrays = _trees.align(tree, self.treedef, "state", "params")
            for leaf, x in zip(self.leaves, arrays, strict=True):
                if x is not None:
                    stored[leaf.position][name] = x
        return stored

    def join(self, stored: Stored, name: str) -> PyTree:
        """One of the trees that `split` took."""
        return self.treedef.unflatten([stored[leaf.position].get(name) for leaf in self.leaves])

    def require_whole(self, link: str) -> None:
        for leaf in self.moving:
            if leaf.ids is not None:
                raise ValueError(
                    f"{link} cannot work on some rows of {_trees.name(leaf.path)}. Use "
                    "sgdx.partition to keep that table out of it, or pass a dense gradient"
                )

    def require_unsplit(self, work: str) -> None:
        """Raise inside a `shard_map` that gives each device only a part of a weight.

        Replicas have the same gradient, and separate runs have their own counts of steps.
        """
        for leaf in self.moving:
            axes = _varying_axes(leaf.x) & _varying_axes(leaf.given) - _varying_axes(self.seeds[0])
            if axes:
                raise ValueError(
                    f"{work} needs all of {_trees.name(leaf.path)}, but shard_map has split it "
                    f"over {sorted(axes)}. Take the step outside shard_map, where jit keeps the "
                    "shardings. If each device has whole weights, give shard_map check_vma=False"
                )

    def norm(self) -> Array:
        """Of all the updates; NaN exactly if one is not finite. Links in a row share the pass."""
        self.require_unsplit("a norm")
        self._settle(leaf for leaf in self.moving if not self._is_repeatable(leaf))
        self._mark_measured()
        key = tuple((id(leaf.x), *leaf.stages) for leaf in self.moving)
        if key not in self._sums:
            # The arrays are kept, so that their ids are not used again.
            arrays = [leaf.x for leaf in self.moving]
            self._sums[key] = passes.norm(self.moving, self.seeds), arrays
        return self._sums[key][0]

    def norms(self, *trials: Stage) -> Array:
        """Each update's norm, as the scalar of a stage. `trials` run first, and store nothing."""
        self.require_unsplit("a norm")
        self._settle(leaf for leaf in self.moving if not self._is_repeatable(leaf))
        self._mark_measured()
        leaves = [dataclasses.replace(x, stages=[*x.stages, *trials]) for x in self.moving]
        norms, zero = passes.norms_by_leaf(leaves, self.seeds), jnp.zeros(())
        return self.by_leaf([norms.get(x.position, zero) for x in self.leaves] or [zero])

    def updates(self) -> list[Array | None]:
        """The updates so far, in float32 or wider."""
        self._settle(leaf for leaf in self.moving if leaf.stages or leaf.when is not self.when)
        return [None if leaf.x is None else leaf.x.astype(leaf.dtype) for leaf in self.leaves]

    def absorb(self) -> None:
        """Run the stages for their stored arrays alone, which leaves no updates."""
        passes.run(self.moving, "nothing", self.seeds)

    def freeze(self) -> None:
        """Set the updates to zero, at no cost."""
        for leaf in self.moving:
            leaf.is_zeroed = True
        self.absorb()

    def thaw(self) -> None:
        """Give frozen leaves real zeros, for a link that may move a weight without a gradient."""
        for leaf in self.leaves:
            if leaf.is_zeroed:
                leaf.x = jnp.zeros_like(leaf.given, leaf.dtype)
                leaf.ids, leaf.when, leaf.is_zeroed = None, self.when, False

    def write(
        self, ending: Ending, unrounded: Collection[Path], adds_apart: bool
    ) -> list[Array | None]:
        """Run all that is left: each leaf's new weight or update, or None if it has not moved.

        The updates of the `unrounded` leaves are for a later link of optax's chain to round. With
        `adds_apart`, XLA adds the updates to large float32 weights, unless a sum has already made
        the write wait for every gradient.
        """
        late = []
        for leaf in self.leaves:
            for watcher in leaf.watchers:
                is_in_step = leaf.x is not None and watcher.when is leaf.when
                leaf.stages.append(watcher) if is_in_step else late.append((watcher, leaf))
        adds_apart = adds_apart and ending == "weight" and not self._sums
        groups: dict[Ending, list[Leaf]] = {ending: [], "direction": [], "wide": []}
        for leaf in self.moving:
            is_apart = adds_apart and _is_large_float32(leaf)
            groups[
                "direction" if leaf.path in unrounded else "wide" if is_apart else ending
            ].append(leaf)
        for own_ending, leaves in groups.items():
            passes.run(leaves, own_ending, self.seeds)
        for leaf in groups["wide"]:
            leaf.x = leaf.w + leaf.x
        for watcher in dict.fromkeys(watcher for watcher, _ in late):
            leaves = [_after(leaf, watcher, ending) for own, leaf in late if own is watcher]
            passes.run(leaves, "nothing", self.seeds)
        return [leaf.x for leaf in self.leaves]

    def _mark_measured(self) -> None:
        for leaf in self.moving:
            leaf.is_measured = True

    def _is_repeatable(self, leaf: Leaf) -> bool:
        """Whether a leaf's stages can run more than once, or under a further condition."""
        return leaf.when is self.when and not any(stage.stored for stage in leaf.stages)

    def _settle(self, leaves: Iterable[Leaf]) -> None:
        passes.run(leaves := list(leaves), "wide", self.seeds)
        for leaf in leaves:
            leaf.when = self.when


def _varying_axes(x: Array) -> frozenset[str]:
    """The axes of a `shard_map` along which devices may hold different values."""
    kind: Any = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def _is_large_float32(leaf: Leaf) -> bool:
    is_plain = leaf.ids is None and leaf.when is None and leaf.w.dtype == np.float32
    return is_plain and isinstance(leaf.w.size, int) and leaf.w.size >= LARGE


def masked(tree: PyTree, kept: PyTree) -> PyTree:
    """As optax masks a tree, so that states have the same structure."""
    return jax.tree.map(lambda keep, branch: branch if keep else optax.MaskedNode(), kept, tree)


def _scaled(x: Array, w: Any, stored: Any, factor: Array, noise: Noise) -> tuple[Array, Any]:
    return x * narrowed(factor, x.dtype).astype(x.dtype), stored


_STILL = Stage(lambda x, w, stored, scalars, noise: (jnp.zeros_like(x), stored), (), {}, None)


def _after(leaf: Leaf, watcher: Stage, ending: Ending) -> Leaf:
    """A leaf for a pass of the watcher's own, once the step has been taken."""
    if leaf.x is not None and ending != "weight":
        return dataclasses.replace(leaf, stages=[watcher], when=watcher.when)
    w = leaf.w if leaf.x is None else leaf.x
    return dataclasses.replace(leaf, x=w, w=w, stages=[_STILL, watcher], when=watcher.when)
