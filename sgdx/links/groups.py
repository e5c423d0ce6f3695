"""`partition`: a link for each group of weights."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import optax

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates, masked
from sgdx.links.foreign import Transformation, as_link


class Group(NamedTuple):
    """`kept` is a prefix of the weights' tree that is true at the group's own."""

    name: Hashable
    link: Link
    kept: PyTree


class Partition(Link):
    names: tuple[Hashable, ...] = static()
    links: tuple[Link, ...]
    labels: Any = static()
    masks_keywords: bool = static(default=False)

    def groups(self, tree: PyTree) -> Iterator[Group]:
        if not jax.tree.leaves(tree):
            # `optax.tree_map_params` passes a placeholder with no leaves, for every link to see.
            yield from map(Group, self.names, self.links, [True] * len(self.names))
            return
        labels = self.labels(tree) if _trees.is_function(self.labels) else self.labels
        for path, label in _trees.by_path(labels).items():
            if label is not None and label not in self.names:
                raise ValueError(
                    f"the label at {_trees.name(path)} is {label!r}, but the groups are "
                    f"{[*self.names]}"
                )
        for name, link in zip(self.names, self.links, strict=True):
            yield Group(name, link, jax.tree.map(lambda label, own=name: label == own, labels))

    def packed(self, states: Mapping[Hashable, PyTree]) -> Any:
        """The state, from each group's."""
        return optax.PartitionState({name: optax.MaskedState(x) for name, x in states.items()})

    def group_state(self, state: Any, name: Hashable) -> PyTree:
        if name not in getattr(state, "inner_states", ()):
            raise TypeError(
                f"state must be what this partition's init returned, with a group {name!r}"
            )
        return state.inner_states[name].inner_state

    def first_state(self, params: PyTree) -> PyTree:
        groups = self.groups(params)
        return self.packed({x.name: x.link.first_state(masked(params, x.kept)) for x in groups})

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        groups = self.groups(params)
        return {x for _, link, kept in groups for x in link.frozen(masked(params, kept), unread)}

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        tree, states = updates.given(), {}
        structure: object = jax.tree.structure(tree)
        maskable = updates.keywords if self.masks_keywords else {}
        alike = {key: x for key, x in maskable.items() if structure == jax.tree.structure(x)}
        for name, link, kept in self.groups(tree):
            keywords = {**updates.keywords, **{key: masked(x, kept) for key, x in alike.items()}}
            part = updates.part(kept, keywords)
            part, states[name] = link.apply(part, self.group_state(state, name))
            updates = updates.with_leaves(part.leaves)
        return updates, self.packed(states)

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        for name, link, kept in self.groups(params):
            found = link.evaluate(self.group_state(state, name), masked(params, kept), found)
        return found


def partition(
    transforms: Mapping[Hashable, Transformation],
    param_labels: PyTree,
    *,
    mask_compatible_extra_args: bool = False,
) -> Link:
    """`optax.partition`: each group of weights has its own optimizer, schedule and decay.

    A group given `optax.set_to_zero()` is frozen: it has no state, and `step` does not touch it.

    Args:
        transforms: a transformation of sgdx or optax for each label.
        param_labels: a tree of labels, a prefix of one, or a function from the weights to either.
        mask_compatible_extra_args: whether keywords shaped like the weights are split with them.

    >>> groups = {"train": sgdx.sgd(0.5), "freeze": optax.set_to_zero()}
    >>> opt = partition(groups, ["train", "freeze"])
    >>> w = [jnp.ones(()), jnp.ones(())]
    >>> print(*opt.step(w, opt.init(w), w)[1])
    0.5 1.0
    """
    links = tuple(map(as_link, transforms.values()))
    return Partition(tuple(transforms), links, param_labels, mask_compatible_extra_args)
