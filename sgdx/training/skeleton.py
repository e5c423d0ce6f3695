"""Sorts the leaves of a model into weights to train, other arrays, and settings."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdx._trees import is_trainable


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A model without its arrays: hashable, so that it can be a static argument."""

    tree: Any
    settings: tuple[Any, ...]

    def join(self, weights: Any, fixed: Any) -> Any:
        slots = self.tree.flatten_up_to(weights), self.tree.flatten_up_to(fixed), self.settings
        leaves = (next(x for x in slot if x is not None) for slot in zip(*slots, strict=True))
        return self.tree.unflatten(leaves)


def split(params: Any) -> tuple[Any, Any, Skeleton]:
    """Floating-point arrays, other arrays (each tree has None elsewhere), and the rest."""
    # A Python float is a weight, as for jax.grad, except in Equinox, where it is a setting.
    params = jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float | complex) else x,
        params,
        is_leaf=lambda x: any(c.__module__.startswith("equinox") for c in type(x).__mro__),
    )
    leaves, tree = jax.tree.flatten(params)
    if not any(map(_is_weight, leaves)):
        raise TypeError(
            f"params has no floating-point array to train, got {params!r:.80}. The order of the "
            "arguments is loss, params, data, optimizer"
        )
    weights = jax.tree.unflatten(tree, (x if _is_weight(x) else None for x in leaves))
    fixed = jax.tree.unflatten(
        tree, (x if _is_array(x) and not _is_weight(x) else None for x in leaves)
    )
    return weights, fixed, Skeleton(tree, tuple(None if _is_array(x) else x for x in leaves))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_weight(leaf: Any) -> bool:
    return _is_array(leaf) and is_trainable(leaf)
