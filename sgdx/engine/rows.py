"""Updates that touch a few rows of a table."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx import _frameworks, _trees
from sgdx._trees import PyTree, TreeDef
from sgdx.kernel.portable import rows_sharding, take


def gather_rows(params: PyTree, rows: PyTree) -> Any:
    """`params` with each table replaced by the rows that its ids pick.

    The gradient with respect to the result has one row per id, as `step(..., rows=rows)` takes
    it. An id outside the table, such as a padding id of −1, gives a row of zeros.

    The loss must use these rows as they are. For a model that does its own lookups, such as Flax's
    `Embed`, use `row_grad`.

    >>> params = {"table": jnp.arange(6.0).reshape(3, 2), "bias": jnp.zeros(2)}
    >>> gather_rows(params, {"table": jnp.array([2, -1])})["table"].tolist()
    [[4.0, 5.0], [0.0, 0.0]]
    """
    leaves, treedef = _trees.flatten(params)
    pairs = zip(leaves, ids_by_leaf(rows, leaves, treedef), strict=True)
    return treedef.unflatten([x if ids is None else _gather(x, ids) for x, ids in pairs])


@jax.jit
def _gather(table: Array, ids: Array) -> Array:
    return take(table, _in_table(ids, table), mode="fill")


def ids_by_leaf(rows: PyTree, leaves: Sequence[Array], treedef: TreeDef) -> list[Array | None]:
    """The ids of each leaf; None where `rows` has None or leaves the leaf out."""
    given = _trees.by_path(rows)
    found = []
    for path, table in zip(_trees.paths(treedef), leaves, strict=True):
        ids = given.pop(path if path in given else _frameworks.unboxed(path), None)
        found.append(None if ids is None else _checked(ids, table, _trees.name(path)))
    for path, ids in given.items():
        if ids is not None:
            raise ValueError(
                f"rows has ids at {_trees.name(path)}, where params has no array; "
                "put one array of ids at the place of each table"
            )
    return found


def _checked(ids: ArrayLike, table: Array, name: str) -> Any:
    if not jnp.issubdtype(jnp.result_type(ids), jnp.integer):
        raise TypeError(f"the ids for {name} must be integers, not {jnp.result_type(ids)}")
    if np.ndim(table) == 0 or len(table) == 0:
        raise ValueError(f"rows has ids for {name}, which has no rows: shape {np.shape(table)}")
    # JAX would wrap a 64-bit id into 32 bits, perhaps onto another row.
    return ids if isinstance(ids, Array) else np.clip(np.asarray(ids, np.int64), -1, len(table))


def _in_table(ids: Array, table: Array) -> Array:
    """The ids, with the table's length for each one outside it, which indexing then skips."""
    if jax.typeof(ids).sharding.mesh.explicit_axes:
        ids = _resharded(ids, jax.typeof(ids).sharding.update(spec=jax.P()))
    ids = ids if ids.dtype.itemsize == 8 else ids.astype(jnp.int32)
    return jnp.where((ids >= 0) & (ids < len(table)), ids, len(table)).astype(jnp.int32)


def _resharded(x: Array, sharding: jax.NamedSharding | None) -> Array:
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def sum_duplicates(ids: Array, g: Array, table: Array) -> tuple[Array, Array]:
    """Distinct ids, each with its summed gradient. Unused places get ids outside the table."""
    g = _resharded(g, rows_sharding(table, ids.ndim)).reshape(ids.size, *table.shape[1:])
    ids = _in_table(ids, table).ravel()
    # Unrolled, because on a GPU each turn of a loop is a launch.
    place = jnp.searchsorted(jnp.sort(ids, stable=False), ids, method="scan_unrolled")
    place = jnp.where(ids < len(table), place, ids.size)
    distinct = (len(table) + jnp.arange(ids.size, dtype=ids.dtype)).at[place].set(ids, mode="drop")
    sums = jnp.zeros_like(g).at[place].add(g, mode="drop", out_sharding=rows_sharding(g))
    return distinct, sums
