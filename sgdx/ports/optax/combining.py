"""optax's ways to combine links, with optax's states, and with `step` and `eval_params`."""

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping

import jax
import numpy as np
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from sgdx import _checks, _trees
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.links import accumulation, groups, skipping
from sgdx.links.clipping import StatelessClip, clipped
from sgdx.links.foreign import Transformation, as_link
from sgdx.links.optax_state import OptaxChain
from sgdx.links.wrapper import Wrapper
from sgdx.ports.optax.widening import Reshaping


def chain(*args: Transformation) -> Link:
    """`sgdx.chain`, which here also takes `lookahead` and the gradients of single examples."""
    if any(isinstance(link, Reshaping) for link in args):
        return Reshaping(optax.chain(*args))
    return OptaxChain(tuple(map(as_link, args)))


class NamedChain(Wrapper):
    link: Link
    names: tuple[str, ...] = static()
    always_counts = False

    def first_state(self, params: PyTree) -> OrderedDict[str, PyTree]:
        return OrderedDict(zip(self.names, self.link.first_state(params), strict=True))

    def inner_state(self, state: PyTree) -> tuple[PyTree, ...]:
        if not isinstance(state, dict) or state.keys() != set(self.names):
            raise TypeError(f"state must be what init returned: a dict of {self.names}")
        return tuple(state[name] for name in self.names)

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        updates, states = self.link.apply(updates, self.inner_state(state))
        return updates, OrderedDict(zip(self.names, states, strict=True))


def named_chain(*args: tuple[str, Transformation]) -> Link:
    """`chain` of (name, link) pairs, whose state is a dict by name."""
    if any(isinstance(link, Reshaping) for _, link in args):
        return Reshaping(optax.named_chain(*args))
    names = tuple(name for name, _ in args)
    if len(set(names)) < len(names):
        raise ValueError(f"the links' names must differ, but are {names}")
    return NamedChain(chain(*(link for _, link in args)), names)


class OptaxPartition(groups.Partition):
    always_counts = False


def partition(
    transforms: Mapping[Hashable, Transformation],
    param_labels: PyTree,
    *,
    mask_compatible_extra_args: bool = False,
) -> Link:
    """`sgdx.partition`: each group of weights has its own optimizer."""
    links = tuple(map(as_link, transforms.values()))
    return OptaxPartition(tuple(transforms), links, param_labels, mask_compatible_extra_args)


class Masked(OptaxPartition):
    """One group, labelled True. `labels` is the user's mask."""

    def groups(self, tree: PyTree) -> Iterator[groups.Group]:
        def is_kept(keys: jax.tree_util.KeyPath, x: ArrayLike) -> bool:
            if np.asarray(x).tolist() not in (True, False):
                where = jax.tree_util.keystr(keys, simple=True, separator="/")
                raise TypeError(f"a mask must be True or False at {where!r}, not {x!r}")
            return bool(x)

        # `optax.tree_map_params` passes a placeholder with no leaves, for every link to see.
        mask: PyTree = self.labels if jax.tree.leaves(tree) else True
        mask = jax.tree.map_with_path(is_kept, mask(tree) if _trees.is_function(mask) else mask)
        yield groups.Group(True, self.links[0], mask)

    def packed(self, states: Mapping[Hashable, PyTree]) -> optax.MaskedState:
        return optax.MaskedState(states[True])

    def group_state(self, state: PyTree, name: Hashable) -> PyTree:
        if not isinstance(state, optax.MaskedState):
            raise TypeError("state must be what init returned, a MaskedState")
        return state.inner_state


def masked(
    inner: Transformation, mask: PyTree, *, mask_compatible_extra_args: bool = False
) -> Link:
    """`inner` where `mask` is true. The other updates pass through as they are."""
    return Masked((True,), (as_link(inner),), mask, mask_compatible_extra_args)


def freeze(mask: PyTree) -> Link:
    """Set the updates to zero where `mask` is true."""
    return masked(optax.set_to_zero(), mask)


def selective_transform(optimizer: Transformation, *, freeze_mask: PyTree) -> Link:
    """`optimizer` on all but the weights at which `freeze_mask` is true, which stay as they are."""

    def labels(mask: PyTree) -> PyTree:
        return jax.tree.map(lambda is_frozen: "freeze" if is_frozen else "train", mask)

    is_function = _trees.is_function(freeze_mask)
    own = (
        Partial(lambda mask, w: labels(mask(w)), freeze_mask)
        if is_function
        else labels(freeze_mask)
    )
    return partition({"train": optimizer, "freeze": optax.set_to_zero()}, own)


class OptaxApplyIfFinite(skipping.ApplyIfFinite):
    always_counts = False


def apply_if_finite(inner: Transformation, max_consecutive_errors: ArrayLike) -> Link:
    """`sgdx.apply_if_finite`: a step with a NaN or infinite gradient changes nothing."""
    return skipping.apply_if_finite(inner, max_consecutive_errors).recast(OptaxApplyIfFinite)


class MultiSteps(accumulation.MultiSteps):
    """`sgdx.MultiSteps` with optax's accumulators: float32 by default, and zero after a step."""

    accumulator_dtype: DTypeLike | None = static(default=accumulation.OPTAX_ACCUMULATOR)
    # optax has no such argument, and no room in its state for the weights.
    weighted: bool = dataclasses.field(default=False, init=False, metadata={"static": True})
    like_optax = True


class OptaxClip(StatelessClip):
    """Scripts call optax's with `None` or an `EmptyState`, so this one does not keep the norm."""

    reads_weights = False

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        return clipped(*updates.norm(), self.limit), state


def clip_by_global_norm(max_norm: ArrayLike) -> Link:
    """`sgdx.clip_by_global_norm`, with optax's empty state."""
    _checks.check_numbers(_checks.LIMIT, max_norm=max_norm)
    return OptaxClip(max_norm)
