"""`by_plan`: one optimizer for a model's hidden matrices, and another for the rest."""

from collections.abc import Hashable, Iterator, Mapping

import jax
import optax

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.links.foreign import Transformation, as_link
from sgdx.links.groups import Group, Partition
from sgdx.rules.plan import Matrix, Overrides, Treatment, check_overrides, entries, vectors


class PlannedState(optax.PartitionState):
    """A partition's state with `count` and `learning_rate`, which its two groups share."""

    __slots__ = ()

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
        return [entry and entry.treatment for _, entry in entries(params, dict(self.labels))]

    def groups(self, tree: PyTree) -> Iterator[Group]:
        if not jax.tree.leaves(tree):
            yield from super().groups(tree)
            return
        treatments, treedef = self.treatments(tree), jax.tree.structure(tree)
        paths = [path for path, x in _trees.by_path(tree).items() if x is not None]
        axes = dict(zip(paths, treatments, strict=True))

        def with_axes(link: Link) -> Link:
            if not isinstance(link, Direction):
                return link
            return link.with_layout(axes=lambda path, _: axes[path])

        matrices, others = self.links
        if self.decays_no_vectors:
            # From the whole tree, since only its neighbours show that a weight is stacked vectors.
            others = others.changed(
                mask=jax.tree.unflatten(treedef, [not x for x in vectors(tree)])
            )
        # A leaf that is not trained is in both groups, so that it does not matter if it is None.
        is_matrix = jax.tree.unflatten(treedef, [x != "adamw" for x in treatments])
        is_other = jax.tree.unflatten(treedef, [not isinstance(x, Matrix) for x in treatments])
        yield Group(self.names[0], matrices.mapped(with_axes), is_matrix)
        yield Group(self.names[1], others, is_other)

    def packed(self, states: Mapping[Hashable, PyTree]) -> PyTree:
        state = super().packed(states)
        return PlannedState(*state) if "matrices" in states else state

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        updates.require_weights("the plan")
        return super().apply(updates, state)


def by_plan(matrices: Link, others: Transformation, plan: Overrides | None = None) -> Link:
    """A `partition` of the weights by their `sgdx.plan`. `soap` and `muon` are made with it.

    Args:
        matrices: the optimizer of a `Rule` whose scope is "matrix". It gets each matrix in turn.
        others: a transformation of sgdx or optax, for the weights that the plan leaves to AdamW.
        plan: overrides, as for `sgdx.plan`.

    >>> def unit_columns(g, s, lr):
    ...     return -lr * g / jnp.linalg.norm(g, axis=0, keepdims=True)
    >>> opt = by_plan(sgdx.from_rule(sgdx.Rule(unit_columns, scope="matrix"), 1.0), sgdx.sgd(0.25))
    >>> w = {"conv": {"kernel": jnp.ones((2, 2, 1, 3)), "bias": jnp.ones(3)}}
    >>> new = opt.step(w, opt.init(w), w)[1]["conv"]
    >>> print(new["kernel"].max(), new["bias"].max())
    0.5 0.75
    """
    if not isinstance(matrices, Direction) or matrices.rule.scope != "matrix":
        raise TypeError('by_plan needs from_rule(Rule(..., scope="matrix"), ...) for the matrices')
    check_overrides(plan)
    return Planned(("matrices", "others"), (matrices, as_link(others)), tuple((plan or {}).items()))
