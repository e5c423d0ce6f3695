"""`by_plan`: one optimizer for a model's hidden matrices, and another for the rest."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.engine.optimizer import Direction
from sgdx.links.foreign import as_link
from sgdx.links.groups import Groups, Partition
from sgdx.rules.plan import Matrix, Overrides, Treatment, check_overrides, entries, vectors


class Overridden(NamedTuple):
    """The plan with a user's overrides: pairs, since JAX would sort a dict."""

    overrides: tuple[tuple[str, Treatment], ...]

    def __call__(self, params: PyTree) -> list[Treatment | None]:
        return [entry and entry.treatment for _, entry in entries(params, dict(self.overrides))]


class PlannedState(optax.PartitionState):
    """A partition's state. Its groups count alike, so it has an optimizer's two properties."""

    __slots__ = ()

    @property
    def count(self) -> jax.Array:  # type: ignore[override]
        return self.inner_states["matrices"].inner_state.count

    @property
    def learning_rate(self) -> jax.Array:
        return self.inner_states["matrices"].inner_state.learning_rate


class Planned(Partition):
    """Two groups, the matrices first. `labels(params)` lists each leaf's treatment, or None."""

    def _groups(self, tree: PyTree) -> Iterator[tuple[Hashable, Link, PyTree]]:
        names, (matrices, others), labels, _ = self.settings
        if not jax.tree.leaves(tree):
            yield from super()._groups(tree)
            return
        assert isinstance(matrices, Direction)
        treatments, treedef = labels(tree), jax.tree.structure(tree)
        paths = [path for path, x in _trees.by_path(tree).items() if x is not None]
        axes = dict(zip(paths, treatments, strict=True))
        # A leaf that is not trained is in both groups, as the None that may stand for it would be.
        is_matrix = jax.tree.unflatten(treedef, [x != "adamw" for x in treatments])
        is_other = jax.tree.unflatten(treedef, [not isinstance(x, Matrix) for x in treatments])
        yield names[0], matrices.changed(axes=lambda path, _: axes[path]), is_matrix
        yield names[1], others, is_other

    def start(self, params: PyTree) -> Any:
        return self._typed(super().start(params))

    def apply(self, flow: Flow, state: Any) -> Finish:
        if flow.params is None:
            raise ValueError("the plan needs the weights: call update(grads, state, params)")
        finish = super().apply(flow, state)
        return lambda: self._typed(finish())

    def _typed(self, state: optax.PartitionState) -> optax.PartitionState:
        return PlannedState(*state) if "matrices" in state.inner_states else state


class PlannedDecay(Planned):
    """`Planned`, in which the optimizer of the other weights does not decay gains and biases."""

    def _groups(self, tree: PyTree) -> Iterator[tuple[Hashable, Link, PyTree]]:
        matrices, (name, others, kept) = super()._groups(tree)
        assert isinstance(others, Direction)
        # From the whole tree, since a weight's neighbours tell whether it is a stack of vectors.
        decays = jax.tree.unflatten(jax.tree.structure(tree), [not x for x in vectors(tree)])
        yield from (matrices, (name, others.changed(mask=lambda _: decays), kept))


def by_plan(matrices: Link, others: Any, plan: Overrides | None = None) -> Link:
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
    if not isinstance(matrices, Direction) or matrices.settings.rule.scope != "matrix":
        raise TypeError('by_plan needs from_rule(Rule(..., scope="matrix"), ...) for the matrices')
    check_overrides(plan)
    labels = Overridden(tuple((plan or {}).items()))
    return Planned(Groups(("matrices", "others"), (matrices, as_link(others)), labels, False))
