"""`by_plan`: one optimizer for a model's hidden matrices, and another for the rest."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import optax

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.links.foreign import Transformation, as_link
from sgdx.links.fused import Fused, part_paths
from sgdx.links.groups import Group, Partition
from sgdx.rules.matrix import soap
from sgdx.rules.plan import Matrix, Overrides, Treatment
from sgdx.rules.plan.table import check_overrides, entries, transposed_as_named, vectors
from sgdx.state.format import State


class PlannedState(optax.PartitionState):
    """A partition's state with `count` and `learning_rate`, which its two groups share."""

    # On the result of `init` alone, how each matrix is read, for `convert_state`. Never saved.
    matrices: Mapping[Path, Matrix] | None = None

    def __getstate__(self) -> None:
        return None

    @property
    def count(self) -> jax.Array:  # type: ignore[override]
        return self.inner_states["matrices"].inner_state.count

    @property
    def learning_rate(self) -> jax.Array:
        return self.inner_states["matrices"].inner_state.learning_rate


class Planned(Partition):
    """Two groups, the matrices first. `labels` has the plan's overrides, as ordered pairs."""

    decays_no_vectors: bool = static(default=False)

    def treatments(self, params: PyTree) -> list[Treatment | None]:
        """For each leaf; None for one that is not trained."""
        found = [entry for _, entry in entries(params, dict(self.labels))]
        if isinstance(link := self.links[0], Direction) and link.rule.function is soap:
            # SOAP steps a matrix and its transpose alike, but keeps their bases in each other's
            # places. With one order, a state made by names carries on under a traced plan.
            found = transposed_as_named(params, found)
        return [entry and entry.treatment for entry in found]

    def groups(self, tree: Any) -> Iterator[Group]:
        if not jax.tree.leaves(tree):
            yield from super().groups(tree)
            return
        treatments, treedef = self.treatments(tree), jax.tree.structure(tree)
        whole = _matrices(tree, treatments)
        axes = {part: x.unsplit for path, x in whole.items() for part in part_paths(path, x)}
        fused = {path: x for path, x in whole.items() if x.split}

        def with_axes(link: Link) -> Link:
            if not isinstance(link, Direction):
                return link
            link = link.with_layout(axes=lambda path, _: axes.get(path))
            return Fused(link, fused) if fused else link

        matrices, others = self.links
        if self.decays_no_vectors:
            # From the whole tree, since only its neighbours show that a weight is stacked vectors.
            others = others.changed(
                mask=jax.tree.unflatten(treedef, [not x for x in vectors(tree, dict(self.labels))])
            )
        # A leaf that is not trained is in both groups, so that it does not matter if it is None.
        is_matrix = jax.tree.unflatten(treedef, [x != "adamw" for x in treatments])
        is_other = jax.tree.unflatten(treedef, [not isinstance(x, Matrix) for x in treatments])
        yield Group(self.names[0], matrices.mapped(with_axes), is_matrix)
        yield Group(self.names[1], others, is_other)

    def first_state(self, params: PyTree) -> PyTree:
        state = super().first_state(params)
        if isinstance(state, PlannedState) and jax.tree.leaves(params):
            state.matrices = _matrices(params, self.treatments(params))
        return state

    def packed(self, states: Mapping[Hashable, Any]) -> PyTree:
        state = super().packed(states)
        return PlannedState(*state) if "matrices" in states else state

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        updates.require_weights("the plan")
        if isinstance(link := self.links[0], Direction):
            self._check_state(link, updates, self.group_state(state, self.names[0]))
        return super().apply(updates, state)

    def _check_state(self, link: Direction, updates: Updates, state: PyTree) -> None:
        """Raise if the matrices' state was made under another plan."""
        if not isinstance(state, State) or not state.moments or not updates.moving:
            return
        tree = updates.given()
        matrices = _matrices(tree, self.treatments(tree))
        held = {k: _trees.by_path(x) for k, x in link.layout.under_names(state.moments).items()}
        paths = {path for column in held.values() for path, x in column.items() if x is not None}

        def fits(path: Path, shape: tuple[int, ...]) -> bool:
            if (matrix := matrices.get(path)) is None:
                return not paths & {path, (*path, "0")}
            layout = link.with_layout(axes=lambda *_: matrix.unsplit).layout
            return all(
                part in paths
                and all(held[k][part].shape == layout.shape(k, own, part) for k in link.rule.shapes)
                for part, own in zip(
                    part_paths(path, matrix), matrix.part_shapes(shape), strict=True
                )
            )

        if changed := [x for x in updates.moving if not fits(x.path, x.w.shape)]:
            # Inside `shard_map`, the shapes may differ only because the weights are split.
            updates.require_unsplit(link.rule.name)
            raise ValueError(
                "the state was made under another plan, or for other weights, at "
                f"{', '.join(_trees.name(x.path) for x in changed)}. "
                "sgdx.convert_state(state, optimizer, params) carries it over to this plan"
            )


def _matrices(tree: PyTree, treatments: list[Treatment | None]) -> dict[Path, Matrix]:
    paths = [path for path, x in _trees.by_path(tree).items() if x is not None]
    return {path: x for path, x in zip(paths, treatments, strict=True) if isinstance(x, Matrix)}


def by_plan(matrices: Link, others: Transformation, plan: Overrides | None = None) -> Link:
    """A `partition` of the weights by their `sgdx.plan`. `soap` and `muon` are made with it.

    Args:
        matrices: the optimizer of a `Rule` whose scope is "matrix". It gets each matrix in turn.
        others: a transformation of sgdx or optax, for the weights that the plan leaves to AdamW.
        plan: a result of `sgdx.plan`, or overrides for it.

    >>> def unit_columns(g, s, lr):
    ...     return -lr * g / jnp.linalg.norm(g, axis=0, keepdims=True)
    >>> opt = by_plan(sgdx.from_rule(sgdx.Rule(unit_columns, scope="matrix"), 1.0), sgdx.sgd(0.25))
    >>> w = {"conv": {"kernel": jnp.ones((2, 2, 3)), "bias": jnp.ones(3)}}
    >>> new = opt.step(w, opt.init(w), w)[1]["conv"]
    >>> print(new["kernel"].max(), new["bias"].max())
    0.5 0.75
    """
    if not isinstance(matrices, Direction) or matrices.rule.scope != "matrix":
        raise TypeError('by_plan needs from_rule(Rule(..., scope="matrix"), ...) for the matrices')
    check_overrides(plan)
    return Planned(("matrices", "others"), (matrices, as_link(others)), tuple((plan or {}).items()))
