"""Checks a step's gradients against its weights, and makes a `Leaf` of each pair."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._propagation import lying_like, sharded_by_uses
from sgdx._static import package_of
from sgdx._trees import PyTree, TreeDef, promoted
from sgdx.engine.passes import Leaf
from sgdx.engine.rows import sum_duplicates


def gradients(
    given: Sequence[Array | None], like: Sequence[object], treedef: TreeDef, has_weights: bool
) -> list[Array | None]:
    """The gradients, with None for each leaf that is to stay as it is."""
    used = []
    for i, (g, x) in enumerate(zip(given, like, strict=True)):
        if _trees.is_sparse(g):
            raise TypeError(
                f"the gradient at {_trees.name(_trees.paths(treedef)[i])} is a sparse "
                f"{type(g).__name__}; pass its rows as a dense array, with opt.step(..., rows=ids)"
            )
        # Without the weights, `like` is the gradient or a moment, and 8-bit moments are integers.
        is_trained = _trees.is_trainable(x) if has_weights or x is g else x is not None
        used.append(g if is_trained and getattr(g, "dtype", 0) is not jax.dtypes.float0 else None)
    return used


def leaves(
    treedef: TreeDef,
    grads: Sequence[Array | None],
    params: PyTree,
    ids: Sequence[Array | None] | None,
) -> list[Leaf]:
    given = grads if params is None else _trees.flatten(params)[0]
    found = []
    for position, path in enumerate(_trees.paths(treedef)):
        g, own_ids = grads[position], ids[position] if ids else None
        is_weight = params is not None and _trees.is_trainable(given[position])
        w = as_array(given[position]) if is_weight else None
        dtype = promoted(jnp.float32, *[x.dtype for x in (w, g) if x is not None][:1])
        gradient_dtype = dtype if g is None else g.dtype
        if g is not None and w is not None:
            _check(g, w, own_ids, _trees.name(path))
        if g is None or (own_ids is not None and own_ids.size == 0):
            g = own_ids = None
        elif own_ids is not None and w is not None:
            own_ids, g = sum_duplicates(own_ids, g.astype(dtype), w)
        elif w is not None:
            # XLA may split a gradient as it likes, but that must not spread to the weight or state.
            g = lying_like(w, sharded_by_uses(g))
        found.append(Leaf(position, path, given[position], g, w, own_ids, dtype, gradient_dtype))
    return found


def as_array(x: PyTree) -> Any:
    """What `jit` would make of a number. Anything else stays as it is."""
    return jnp.asarray(x) if isinstance(x, int | float | complex | np.number | np.ndarray) else x


def as_state(state: PyTree) -> PyTree:
    """`as_array` for the numbers in records of optax and sgdx. A user's own state is left alone."""

    def is_known(x: object) -> bool:
        return hasattr(x, "_fields") and package_of(x) in ("optax", "sgdx")

    def convert(x: Any) -> PyTree:
        if is_known(x):
            return type(x)(*(as_state(as_array(field)) for field in x))
        return as_array(x) if isinstance(x, np.ndarray) else x

    return jax.tree.map(convert, state, is_leaf=is_known)


def _check(g: Array, w: Array, ids: Array | None, where: str) -> None:
    needed = w.shape if ids is None else ids.shape + w.shape[1:]
    if g.shape != needed:
        raise ValueError(
            f"the gradient at {where} has shape {g.shape}, but the weight has shape {w.shape}"
            + ("" if ids is None else f", so one row per id makes {needed}")
        )
    if g.dtype.kind == "c" and w.dtype.kind != "c":
        raise TypeError(f"the gradient at {where} is complex, but the weight is real")
