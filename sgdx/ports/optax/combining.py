"""optax's other ways to combine links, with optax's states, and with `step` and `eval_params`."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from sgdx import _checks, _trees
from sgdx._trees import PyTree, Static
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.links import chain as native
from sgdx.links.clipping import ClipByGlobalNorm
from sgdx.links.foreign import as_link
from sgdx.links.groups import Groups, Partition, partition
from sgdx.links.wrapper import Wrapper
from sgdx.ports.optax.widening import Reshaping


def chain(*args: Any) -> Link:
    """`sgdx.chain`, which here also takes `lookahead` and the gradients of single examples."""
    if any(isinstance(link, Reshaping) for link in args):
        return Reshaping(Static(optax.chain(*args)))
    return native.chain(*args)


class Names(NamedTuple):
    inner: Link
    names: tuple[str, ...]


class NamedChain(Wrapper):
    settings: Names

    def start(self, params: PyTree) -> OrderedDict[str, Any]:
        return self._named(self.settings.inner.start(params))

    def _named(self, states: tuple[Any, ...]) -> OrderedDict[str, Any]:
        return OrderedDict(zip(self.settings.names, states, strict=True))

    def inner_state(self, state: Any) -> tuple[Any, ...]:
        if not isinstance(state, dict) or state.keys() != set(self.settings.names):
            raise TypeError(f"state must be what init returned: a dict of {self.settings.names}")
        return tuple(state[name] for name in self.settings.names)

    def apply(self, flow: Flow, state: Any) -> Finish:
        finish = self.settings.inner.apply(flow, self.inner_state(state))
        return lambda: self._named(finish())


def named_chain(*args: tuple[str, Any]) -> Link:
    """`chain` of (name, link) pairs, whose state is a dict by name."""
    if any(isinstance(link, Reshaping) for _, link in args):
        return Reshaping(Static(optax.named_chain(*args)))
    names = tuple(name for name, _ in args)
    if len(set(names)) < len(names):
        raise ValueError(f"the links' names must differ, but are {names}")
    return NamedChain(Names(native.chain(*(link for _, link in args)), names))


class Masked(Partition):
    """A partition into True and False, of which only the first group is run."""

    def _groups(self, tree: PyTree) -> Iterator[tuple[Hashable, Link, PyTree]]:
        return itertools.islice(super()._groups(tree), 1)

    def _inner(self, state: Any, name: Hashable) -> Any:
        if not isinstance(state, optax.MaskedState):
            raise TypeError("state must be what init returned, a MaskedState")
        return state.inner_state

    def start(self, params: PyTree) -> optax.MaskedState:
        return super().start(params).inner_states[True]

    def apply(self, flow: Flow, state: Any) -> Finish:
        finish = super().apply(flow, state)
        return lambda: finish().inner_states[True]


def _labels(mask: PyTree, if_true: Hashable, if_false: Hashable) -> PyTree:
    def label(x: Any) -> Hashable:
        if x not in (True, False):
            raise TypeError(f"a mask must hold True or False, not {x!r}")
        return if_true if x else if_false

    if _trees.is_function(mask):
        return lambda params: jax.tree.map(label, mask(params))
    return jax.tree.map(label, mask)


def masked(inner: Any, mask: PyTree, *, mask_compatible_extra_args: bool = False) -> Link:
    """`inner` where `mask` is true. The other updates pass through as they are."""
    links, labels = (as_link(inner),) * 2, _labels(mask, True, False)
    return Masked(Groups((True, False), links, labels, mask_compatible_extra_args))


def freeze(mask: PyTree) -> Link:
    """Set the updates to zero where `mask` is true."""
    return masked(optax.set_to_zero(), mask)


def selective_transform(optimizer: Any, *, freeze_mask: PyTree) -> Link:
    """`optimizer` on all but the weights at which `freeze_mask` is true, which stay as they are."""
    groups: dict[Hashable, Any] = {"train": optimizer, "freeze": optax.set_to_zero()}
    return partition(groups, _labels(freeze_mask, "freeze", "train"))


class StatelessClip(ClipByGlobalNorm):
    """Scripts call optax's with `None` or an `EmptyState`, so this one does not keep the norm."""

    def start(self, params: PyTree) -> Any:
        return optax.EmptyState()

    def apply(self, flow: Flow, state: Any) -> Finish:
        super().apply(flow, super().start(None))
        return lambda: state

    def _update(self, grads: PyTree, state: Any, params: PyTree, keywords: dict[str, Any]) -> Any:
        # As in optax, `params` need not be shaped like the gradients; under `lookahead` it is not.
        return super()._update(grads, state, None, keywords)


def clip_by_global_norm(max_norm: ArrayLike) -> Link:
    """`sgdx.clip_by_global_norm`, with optax's empty state."""
    _checks.check_numbers(_checks.LIMIT, max_norm=max_norm)
    return StatelessClip(max_norm)
