"""Updates that touch a few rows of a table."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees


def gather_rows(params: Any, rows: Any) -> Any:
    """`params` with each table replaced by the rows that its ids pick.

    The gradient with respect to the result has one row per id, as `step(..., rows=rows)` takes
    it. An id outside the table, such as a padding id of −1, gives a row of zeros.

    >>> params = {"table": jnp.arange(6.0).reshape(3, 2), "bias": jnp.zeros(2)}
    >>> gather_rows(params, {"table": jnp.array([2, -1])})["table"].tolist()
    [[4.0, 5.0], [0.0, 0.0]]
    """
    leaves, treedef = _trees.flatten(params)
    pairs = zip(leaves, ids_by_leaf(rows, leaves, treedef), strict=True)
    return treedef.unflatten([x if ids is None else _gather(x, ids) for x, ids in pairs])


@jax.jit
def _gather(table: Array, ids: Array) -> Array:
    return table.at[_in_table(ids, len(table))].get(mode="fill", fill_value=0)


def ids_by_leaf(rows: Any, leaves: Sequence[Any], treedef: Any) -> list[Any]:
    """The ids of each leaf; None where `rows` has None or leaves the leaf out."""
    given = _trees.by_path(rows)
    found = []
    for path, table in zip(_trees.paths(treedef), leaves, strict=True):
        ids = given.pop(path, None)
        found.append(None if ids is None else _checked(ids, table, _trees.name(path)))
    for path, ids in given.items():
        if ids is not None:
            raise ValueError(
                f"rows has ids at {_trees.name(path)}, where params has no array; "
                "put one array of ids at the place of each table"
            )
    return found


def _checked(ids: Any, table: Any, name: str) -> Any:
    if not jnp.issubdtype(jnp.result_type(ids), jnp.integer):
        raise TypeError(f"the ids for {name} must be integers, not {jnp.result_type(ids)}")
    if np.ndim(table) == 0 or len(table) == 0:
        raise ValueError(f"rows has ids for {name}, which has no rows: shape {np.shape(table)}")
    # JAX would wrap a 64-bit id into 32 bits, perhaps onto another row.
    return ids if isinstance(ids, Array) else np.where(ids < len(table), np.maximum(ids, -1), -1)


def _in_table(ids: Array, size: int) -> Array:
    """The ids, with `size` for each one outside the table, which indexing then skips."""
    ids = ids if ids.dtype.itemsize == 8 else ids.astype(jnp.int32)
    return jnp.where((ids >= 0) & (ids < size), ids, size).astype(jnp.int32)


def sum_duplicates(ids: Array, g: Array, size: int) -> tuple[Array, Array]:
    """One id and one summed gradient for each row touched; spare places get the id `size`."""
    g = g.reshape(ids.size, *g.shape[ids.ndim :])
    ids = _in_table(ids, size).ravel()
    ordered = jnp.sort(ids, stable=False)
    place = jnp.searchsorted(ordered, ids, method="scan_unrolled")
    distinct = jnp.full_like(ids, size).at[place].set(ids, mode="promise_in_bounds")
    return distinct, jnp.zeros_like(g).at[place].add(g, mode="promise_in_bounds")


def take(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="clip")


def put(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].set(rows, mode="drop")
