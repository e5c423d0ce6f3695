"""`partition`: a link for each group of weights."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.flow import Flow, masked
from sgdx.engine.link import Finish, Link
from sgdx.links.foreign import as_link


class Groups(NamedTuple):
    names: tuple[Hashable, ...]
    links: tuple[Link, ...]
    labels: PyTree
    masks_keywords: bool


@dataclasses.dataclass(frozen=True)
class _Label:
    """Keeps a label that is a float from being traced, as the floats in a link's settings are."""

    value: Hashable


def _boxed(labels: PyTree) -> PyTree:
    return jax.tree.map(lambda x: _Label(x) if isinstance(x, float | np.inexact) else x, labels)


def _unboxed(labels: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.value if isinstance(x, _Label) else x, labels)


class Partition(Link):
    settings: Groups

    @property
    def rounds(self) -> bool:
        return any(link.rounds for link in self.settings.links)

    def _groups(self, tree: PyTree) -> Iterator[tuple[Hashable, Link, PyTree]]:
        """Each group's name, link and mask."""
        names, labels = _unboxed((self.settings.names, self.settings.labels))
        links = self.settings.links
        if not jax.tree.leaves(tree):
            # `optax.tree_map_params` wants its leafless placeholder to reach every link.
            yield from zip(names, links, [True] * len(names), strict=True)
            return
        labels = labels(tree) if _trees.is_function(labels) else labels
        for path, label in _trees.by_path(labels).items():
            if label is not None and label not in names:
                raise ValueError(
                    f"the label at {_trees.name(path)} is {label!r}, but the groups are {[*names]}"
                )
        for name, link in zip(names, links, strict=True):
            yield name, link, jax.tree.map(lambda label, name=name: label == name, labels)

    def _inner(self, state: Any, name: Hashable) -> Any:
        if name not in getattr(state, "inner_states", ()):
            raise TypeError(
                f"state must be what this partition's init returned, with a group {name!r}"
            )
        return state.inner_states[name].inner_state

    def start(self, params: PyTree) -> Any:
        return _state(
            {name: link.start(masked(params, kept)) for name, link, kept in self._groups(params)}
        )

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        groups = self._groups(params)
        return {x for _, link, kept in groups for x in link.frozen(masked(params, kept), unread)}

    def apply(self, flow: Flow, state: Any) -> Finish:
        tree, finishes = flow.treedef.unflatten([leaf.given for leaf in flow.leaves]), {}
        structure: Any = jax.tree.structure(tree)
        maskable = flow.keywords if self.settings.masks_keywords else {}
        alike = [key for key, x in maskable.items() if structure == jax.tree.structure(x)]
        for name, link, kept in self._groups(tree):
            keywords = flow.keywords | {key: masked(flow.keywords[key], kept) for key in alike}
            finishes[name] = link.apply(flow.part(kept, keywords), self._inner(state, name))
        return lambda: _state({name: finish() for name, finish in finishes.items()})

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        for name, link, kept in self._groups(params):
            found = link.evaluate(self._inner(state, name), masked(params, kept), found)
        return found


def _state(inner: Mapping[Hashable, Any]) -> optax.PartitionState:
    return optax.PartitionState({name: optax.MaskedState(x) for name, x in inner.items()})


def partition(
    transforms: Mapping[Hashable, Any],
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
    names, labels = _boxed((tuple(transforms), param_labels))
    return Partition(Groups(names, links, labels, mask_compatible_extra_args))
