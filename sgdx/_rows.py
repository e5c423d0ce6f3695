"""Updates that touch a few rows of a table."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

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
    return take(table, _in_table(ids, table), mode="fill")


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
    return ids if isinstance(ids, Array) else np.clip(np.int64(ids), -1, len(table))


def _in_table(ids: Array, table: Array) -> Array:
    """The ids, with the table's length for each one outside it, which indexing then skips."""
    if jax.typeof(ids).sharding.mesh.explicit_axes:
        ids = _resharded(ids, jax.typeof(ids).sharding.update(spec=jax.P()))
    ids = ids if ids.dtype.itemsize == 8 else ids.astype(jnp.int32)
    return jnp.where((ids >= 0) & (ids < len(table)), ids, len(table)).astype(jnp.int32)


def _with_first_axis_whole(x: Array, axes: int = 1) -> Any:
    """On an explicit mesh, the sharding of rows picked from `x`; elsewhere None."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return sharding.update(spec=jax.P(*[None] * axes, *sharding.spec[1:]))


def _resharded(x: Array, sharding: Any) -> Array:
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def sum_duplicates(ids: Array, g: Array, table: Array) -> tuple[Array, Array]:
    """One id and one summed gradient for each row touched; spare places get ids past the end."""
    g = _resharded(g, _with_first_axis_whole(table, ids.ndim)).reshape(ids.size, *table.shape[1:])
    ids = _in_table(ids, table).ravel()
    place = jnp.searchsorted(jnp.sort(ids, stable=False), ids)
    distinct = (len(table) + 1 + jnp.arange(ids.size, dtype=ids.dtype)).at[place].set(ids)
    return distinct, jnp.zeros_like(g).at[place].add(g, out_sharding=_with_first_axis_whole(g))


def take(table: Array, ids: Array, mode: str = "clip") -> Array:
    sharding = _with_first_axis_whole(table, ids.ndim)
    return table.at[ids].get(mode=mode, fill_value=0, out_sharding=sharding)


def put(table: Array, ids: Array, rows: Array) -> Array:
    if _scatter_copies(table):
        return jax.lax.platform_dependent(table, ids, rows, cpu=_put_on_host, default=_scatter)
    return _scatter(table, ids, rows)


def _scatter(table: Array, ids: Array, rows: Array) -> Array:
    sharding = jax.typeof(table).sharding if _with_first_axis_whole(table) else None
    return table.at[ids].set(rows, mode="drop", unique_indices=True, out_sharding=sharding)


def _scatter_copies(table: Array) -> bool:
    """Before jax 0.11.2, the CPU widens a whole bfloat16 table to scatter one row into it."""
    is_large = table.size >= 2**16 and jax.typeof(table).sharding.mesh.size <= 1
    return jax.version.__version_info__ < (0, 11, 2) and table.dtype == jnp.bfloat16 and is_large


@jax.custom_jvp
def _put_on_host(table: Array, ids: Array, rows: Array) -> Array:
    def write(context: Any, out: Any, table: Any, ids: Any, rows: Any) -> None:
        out, ids, rows = map(np.asarray, (out, ids, rows))
        out[ids[ids < len(out)]] = rows[ids < len(out)]

    like = jax.ShapeDtypeStruct(table.shape, table.dtype)
    in_place = buffer_callback(write, like, input_output_aliases={0: 0}, vmap_method="sequential")
    return in_place(table, ids, rows)


@_put_on_host.defjvp
def _put_on_host_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _scatter(*primals), _scatter(tangents[0], primals[1], tangents[2])
