"""`Updates`: the gradients on their way through the links of a recipe.

A link does not loop over the leaves: it adds a stage. Stages wait until the write, or until a link
needs their result, and then run together as one pass. Every method gives a new `Updates`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._propagation import varying_axes
from sgdx._trees import PyTree, TreeDef
from sgdx.engine import passes
from sgdx.engine.passes import Leaf, Stage, StageFunction, Stored
from sgdx.engine.scalars import narrowed
from sgdx.kernel.fuse import Arrays
from sgdx.state.rounding import Noise, Seeds

# Parts of a state that are shaped like the weights, by name.
Trees: TypeAlias = Mapping[str, PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Unwritten:
    """Stands in a link's new state for a tree that a stage has yet to write. It cannot be read."""

    stage: Stage
    name: str
    treedef: TreeDef
    positions: tuple[int, ...]

    def tree(self, leaves: Mapping[int, Leaf]) -> PyTree:
        """The tree itself, after the write. Where the stage did not run, the old arrays stay."""
        stage = self.stage
        found = (stage.stored[i] | leaves[i].written.get(stage, {}) for i in self.positions)
        return self.treedef.unflatten([arrays.get(self.name) for arrays in found])


@dataclasses.dataclass(frozen=True, eq=False)
class Updates:
    """Some leaves of a step, as a link sees them.

    Attributes:
        treedef: their structure, in which None is a leaf.
        leaves: in that order.
        params: the weights as the user gave them, or None.
        keywords: the extra arguments of `update` or `step`.
        seeds: those of the rounding noise.
        when: the condition under which this part of the recipe runs; None for always.
        known_norm: the updates' norm, if a link has just measured it.
    """

    treedef: TreeDef
    leaves: Sequence[Leaf]
    params: PyTree
    keywords: Mapping[str, Any]
    seeds: Seeds
    when: Array | None = None
    known_norm: Array | None = None

    @property
    def moving(self) -> list[Leaf]:
        """The leaves that have an update."""
        return [leaf for leaf in self.leaves if leaf.x is not None]

    def with_leaves(self, leaves: Iterable[Leaf]) -> Self:
        """These leaves in place of those at the same positions."""
        if not (new := {leaf.position: leaf for leaf in leaves}):
            return self
        leaves = [new.get(leaf.position, leaf) for leaf in self.leaves]
        return dataclasses.replace(self, leaves=leaves, known_norm=None)

    # Methods that add stages, which run later.

    def add(
        self,
        function: StageFunction,
        scalars: PyTree,
        stored: Trees | None = None,
        stores_norms: bool = False,
    ) -> tuple[Self, dict[str, Unwritten]]:
        """Add a stage to each moving leaf. Also gives what the `stored` trees will become."""
        for x in jax.tree.leaves(scalars):
            if jnp.shape(x) not in ((), (max(len(self.seeds.salts), 1),)):
                raise ValueError(f"a stage takes scalars, or what per_leaf gives, not {x.shape}")
        stage = Stage(
            function, scalars, self.by_leaf(stored) if stored else {}, self.when, stores_norms
        )
        ready = self._with_own_condition()
        leaves = (leaf.changed(stages=(*leaf.stages, stage)) for leaf in ready.moving)
        return ready.with_leaves(leaves), self._unwritten(stage, stored or {})

    def add_last(
        self, function: StageFunction, scalars: PyTree, stored: Trees
    ) -> tuple[Self, dict[str, Unwritten]]:
        """Like `add`, for a stage that reads each leaf's whole step, whatever links come later."""
        stage = Stage(function, scalars, self.by_leaf(stored), self.when)
        leaves = (
            leaf.changed(last_stages=(*leaf.last_stages, stage))
            for leaf in self.leaves
            if stage.stored[leaf.position]
        )
        return self.with_leaves(leaves), self._unwritten(stage, stored)

    def scaled(self, factor: Array) -> Self:
        return self.add(_scaled, factor)[0]

    def frozen(self) -> Self:
        """Updates of zero, which cost nothing: the weights are neither read nor written."""
        leaves = passes.store(self.moving, self.seeds)
        return self.with_leaves(leaf.changed(is_frozen=True) for leaf in leaves)

    def with_zeros(self) -> Self:
        """Real zeros at the frozen leaves, for a link that can move a weight with no gradient."""
        return self.with_leaves(
            leaf.changed(
                x=jnp.zeros_like(leaf.given, leaf.dtype),  # type: ignore[arg-type]
                ids=None,
                when=self.when,
                is_frozen=False,
            )
            for leaf in self.leaves
            if leaf.is_frozen
        )

    # Results that a link needs at once. Each takes a pass.

    def evaluated(self) -> tuple[Self, list[Array | None]]:
        """Each leaf's update so far, in float32 or wider."""
        done = self._run(x for x in self.moving if x.stages or x.when is not self.when)
        return done, [None if x.x is None else x.x.astype(x.dtype) for x in done.leaves]

    def replaced(self, arrays: Sequence[Array | None], source: str) -> Self:
        """Other updates in place of those that `evaluated` gave. `source` is named in errors."""
        leaves = []
        for leaf, x in zip(self.leaves, arrays, strict=True):
            assert leaf.x is None or not leaf.stages, "call evaluated first"
            if leaf.x is not None and x is not None and x.shape != leaf.x.shape:
                raise ValueError(
                    f"{source} gave an update of shape {x.shape} at {_trees.name(leaf.path)}, "
                    f"where the weight has shape {leaf.x.shape}"
                )
            leaves.append(leaf.changed(x=None if leaf.x is None else x))
        return self.with_leaves(leaves)

    def stored_in(self, tree: PyTree, function: StageFunction, scalars: PyTree) -> tuple[Self, Any]:
        """Run a stage that stores a new `tree`, under the name "x". That becomes the updates."""
        added, unwritten = self.add(function, scalars, {"x": tree})
        stage, leaves = unwritten["x"].stage, []
        for leaf in passes.store(added.moving, self.seeds):
            x = leaf.written[stage].get("x")
            leaves.append(leaf.changed(x=x, is_frozen=x is None))
        done = added.with_leaves(leaves)
        return done, unwritten["x"].tree({leaf.position: leaf for leaf in done.leaves})

    def norm(self) -> tuple[Self, Array]:
        """The norm of all the updates, which is NaN exactly if one is not finite.

        Its pass stores nothing, so the stages so far still wait, and will run again.
        """
        if self.known_norm is not None:
            return self, self.known_norm
        self._require_unsplit_weights()
        ready = self._with_own_condition()
        norm = passes.norm(ready.moving, self.seeds)
        ready = ready.with_leaves(leaf.changed(is_measured=True) for leaf in ready.moving)
        return dataclasses.replace(ready, known_norm=norm), norm

    def norms(self) -> tuple[Self, Array]:
        """Each update's own norm, as a scalar for a stage."""
        self._require_unsplit_weights()
        ready = self._with_own_condition()
        norms, zero = passes.norms(ready.moving, self.seeds), jnp.zeros(())
        return ready, self.per_leaf([norms.get(x.position, zero) for x in self.leaves] or [zero])

    # For the links that run other links. `with_leaves` takes in the leaves that those return.

    def part(self, kept: PyTree, keywords: Mapping[str, object]) -> Self:
        """The leaves at which a prefix of their tree is true, with `MaskedNode`s elsewhere."""
        treedef = _trees.flatten(masked(self.given(), kept))[1]
        by_path = {leaf.path: leaf for leaf in self.leaves}
        leaves = [by_path[path] for path in _trees.paths(treedef)]
        params = None if self.params is None else masked(self.params, kept)
        return type(self)(treedef, leaves, params, keywords, self.seeds, self.when)

    def under(self, condition: Array) -> Self:
        """The same updates, for links that are to run only if `condition` holds.

        If it does not, their state stays as it is and their updates are zero.
        """
        # A stage that stores something has to run whether or not the new condition holds.
        ready = self._run(
            leaf
            for leaf in self.moving
            if leaf.when is not self.when or any(stage.stored for stage in leaf.stages)
        )
        when = condition if self.when is None else self.when & condition
        leaves = [leaf.changed(when=when) for leaf in ready.leaves]
        return dataclasses.replace(ready, leaves=leaves, when=when)

    def unless_skipped(self, new: Any, old: PyTree) -> Any:
        """The new scalars of a link's state if the link runs, each in the type that it had."""

        def choose(new: Array, old: Array) -> Array:
            new = jnp.asarray(new).astype(jnp.result_type(old))
            return new if self.when is None else jnp.where(self.when, new, old)

        return jax.tree.map(choose, new, old)

    # Trees and leaves.

    def given(self) -> PyTree:
        """The weights or, without them, the gradients."""
        return self.treedef.unflatten([leaf.given for leaf in self.leaves])

    def by_leaf(self, trees: Trees) -> Stored:
        positions = (leaf.position for leaf in self.leaves)
        return dict(zip(positions, _trees.by_leaf(trees, self.treedef), strict=True))

    def per_leaf(self, values: Array | Sequence[ArrayLike]) -> Array:
        """Pack a value for each leaf into a vector. A stage receives only its leaf's entry."""
        places = np.zeros(len(self.seeds.salts), np.int32)
        places[[leaf.position for leaf in self.leaves]] = range(len(self.leaves))
        vector = jnp.asarray(values)
        return vector if len(places) == len(self.leaves) else vector[places]

    # What a link may need to refuse.

    def require_weights(self, link: str) -> None:
        if self.params is None:
            raise ValueError(f"{link} needs the weights: call update(grads, state, params)")

    def require_dense(self, link: str) -> None:
        for leaf in self.moving:
            if leaf.ids is not None:
                raise ValueError(
                    f"{link} cannot work on some rows of {_trees.name(leaf.path)}. Use "
                    "sgdx.partition to keep that table out of it, or pass a dense gradient"
                )

    def require_unsplit(self, work: str) -> None:
        """Raise inside a `shard_map` that gives each device only a part of a weight.

        Replicas are allowed, since their gradients are equal. So are separate runs, which can be
        told by their separate counts of steps.
        """
        for leaf in self.moving:
            axes = varying_axes(leaf.x) & varying_axes(leaf.given) - varying_axes(self.seeds.key)
            if axes:
                raise ValueError(
                    f"{work} needs all of {_trees.name(leaf.path)}, but shard_map has split it "
                    f"over {sorted(axes)}. Take the step outside shard_map, where jit keeps the "
                    "shardings. If each device has whole weights, give shard_map check_vma=False"
                )

    def _require_unsplit_weights(self) -> None:
        # Without the weights, these may be a replica's own gradients, to be clipped before a mean.
        if self.params is not None:
            self.require_unsplit("a norm")

    def _unwritten(self, stage: Stage, names: Iterable[str]) -> dict[str, Unwritten]:
        positions = tuple(leaf.position for leaf in self.leaves)
        return {name: Unwritten(stage, name, self.treedef, positions) for name in names}

    def _with_own_condition(self) -> Self:
        """Runs the stages that wait under another link's condition, since a pass has only one."""
        return self._run(leaf for leaf in self.moving if leaf.when is not self.when)

    def _run(self, leaves: Iterable[Leaf]) -> Self:
        if not (leaves := list(leaves)):
            return self
        done = passes.evaluate(leaves, self.seeds)
        return self.with_leaves(leaf.changed(when=self.when) for leaf in done)


def masked(tree: PyTree, kept: PyTree) -> PyTree:
    """As optax masks a tree, so that states have the same structure."""
    return jax.tree.map(lambda keep, branch: branch if keep else optax.MaskedNode(), kept, tree)


def _scaled(x: Array, w: Array, stored: Arrays, by: Array, noise: Noise) -> tuple[Array, Arrays]:
    return x * narrowed(by, x.dtype).astype(x.dtype), stored
