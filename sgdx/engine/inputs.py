"""Checks a step's gradients against its weights, and makes the leaves of its flow."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sgdx import _trees
from sgdx._trees import PyTree, promoted
from sgdx.engine.leaf import Leaf
from sgdx.engine.rows import sum_duplicates


def gradients(
    given: Sequence[Any], like: Sequence[Any], treedef: Any, has_weights: bool
) -> list[Any]:
    """The gradients, with None for each leaf that is to stay as it is."""
    used = []
    for i, (g, x) in enumerate(zip(given, like, strict=True)):
        if _trees.is_sparse(g):
            raise TypeError(
                f"the gradient at {_trees.name(_trees.paths(treedef)[i])} is a sparse "
                f"{type(g).__name__}; pass its rows as a dense array, with opt.step(..., rows=ids)"
            )
        # Without the weights, `like` is the gradient itself or a moment, which may be a code.
        is_trained = _trees.is_trainable(x) if has_weights or x is g else x is not None
        used.append(g if is_trained and getattr(g, "dtype", 0) is not jax.dtypes.float0 else None)
    return used


def leaves(treedef: Any, grads: Sequence[Any], params: PyTree, ids: Any) -> list[Leaf]:
    given = grads if params is None else _trees.flatten(params)[0]
    found = []
    for position, path in enumerate(_trees.paths(treedef)):
        g, own_ids = grads[position], ids and ids[position]
        w: Any = (
            given[position] if params is not None and _trees.is_trainable(given[position]) else None
        )
        dtype = promoted(jnp.float32, *[x.dtype for x in (w, g) if x is not None][:1])
        gradient_dtype = dtype if g is None else g.dtype
        if g is not None and w is not None:
            _check(g, w, own_ids, _trees.name(path))
        if g is None or (own_ids is not None and own_ids.size == 0):
            g = own_ids = None
        elif own_ids is not None:
            own_ids, g = sum_duplicates(own_ids, g.astype(dtype), w)
        found.append(Leaf(position, path, given[position], g, w, own_ids, dtype, gradient_dtype))
    return found


def check_writable(moving: Sequence[Leaf]) -> None:
    for leaf in moving:
        if leaf.w is not None and leaf.w.dtype.itemsize < 2:
            raise TypeError(
                f"the weight at {_trees.name(leaf.path)} is {leaf.w.dtype}; sgdx trains 16 bits "
                "and wider. Freeze it with optax.set_to_zero(), after any other link of optax"
            )


def _check(g: Any, w: Any, ids: Any, where: str) -> None:
    needed = w.shape if ids is None else ids.shape + w.shape[1:]
    if g.shape != needed:
        raise ValueError(
            f"the gradient at {where} has shape {g.shape}, but the weight has shape {w.shape}"
            + ("" if ids is None else f", so one row per id makes {needed}")
        )
    if g.dtype.kind == "c" and w.dtype.kind != "c":
        raise TypeError(f"the gradient at {where} is complex, but the weight is real")
