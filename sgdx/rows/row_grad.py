"""`row_grad` and `row_value_and_grad`: which leaves are tables, and their gradients by rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._frameworks import is_equinox_module
from sgdx._trees import PyTree
from sgdx.rows.lookups import Lookup, as_rows
from sgdx.rows.table_interpreter import Found, Probes, TableInterpreter, TableRef, zeros_like_output


def row_grad(loss: Callable[..., object], tables: PyTree) -> Callable[..., Any]:
    """Like `jax.grad`, but a table's gradient has one row for each id that the loss looks up.

    The lookups are found by tracing the loss, as `jax.jit` would. A table whose gradient is dense,
    such as a tied output layer, is an error.

    Args:
        loss: `loss(params, *args, **kwargs)`, which returns a scalar.
        tables: a tree like `params` with True at each table, or a function from `params` to such a
            tree. Leaves are matched by name, and those left out get dense gradients.

    Returns:
        A function with the arguments of `loss` that gives `(grads, rows)`, for
        `opt.step(grads, state, params, rows=rows)`. At each table, `rows` has a vector of ids and
        `grads` has a row for each. Ids may repeat, and are −1 where JAX drops the gradient.

    >>> params = {"table": jnp.ones((1000, 2)), "scale": jnp.array(3.0)}
    >>> def loss(params, ids):
    ...     return params["scale"] * params["table"][ids].sum()
    >>> grads, rows = sgdx.row_grad(loss, {"table": True})(params, jnp.array([7, -1]))
    >>> rows["table"].tolist(), grads["table"].tolist()
    ([7, 999], [[3.0, 3.0], [3.0, 3.0]])
    """
    value_and_grad = row_value_and_grad(loss, tables)

    @functools.wraps(loss, updated=())
    def grad(params: PyTree, /, *args: object, **kwargs: object) -> tuple[PyTree, PyTree]:
        return value_and_grad(params, *args, **kwargs)[1]

    return grad


def row_value_and_grad(
    loss: Callable[..., object], tables: PyTree, has_aux: bool = False
) -> Callable[..., Any]:
    """`row_grad` that also gives the loss, like `jax.value_and_grad`.

    Args:
        loss: `loss(params, *args, **kwargs)`.
        tables: the mask of the tables, as for `row_grad`.
        has_aux: whether the loss returns `(value, aux)`, where `aux` is any tree of arrays.

    Returns:
        A function with the arguments of `loss` that gives `(value, (grads, rows))`, or
        `((value, aux), (grads, rows))`.

    >>> def loss(table, ids):
    ...     return table[ids].sum(), {"largest": table.max()}
    >>> differentiate = sgdx.row_value_and_grad(loss, True, has_aux=True)
    >>> (value, aux), (grads, rows) = differentiate(jnp.arange(9.0), jnp.array([2, 3]))
    >>> float(value), float(aux["largest"]), rows.tolist()
    (5.0, 8.0, [2, 3])
    """

    @functools.wraps(loss, updated=())
    def value_and_grad(params: PyTree, /, *args: object, **kwargs: object) -> Any:
        leaves, treedef = _trees.flatten(params)
        names = _table_names(tables, params)
        weights = _weights(params)

        def loss_and_aux(weights: dict[int, Array]) -> object:
            traced = treedef.unflatten([weights.get(i, x) for i, x in enumerate(leaves)])
            output = loss(traced, *args, **kwargs)
            if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise TypeError("with has_aux=True, the loss must return a pair (value, aux)")
            return output if has_aux else (output, None)

        (value, aux), grads, ids = _differentiate(loss_and_aux, weights, names)
        trees = tuple(treedef.unflatten(map(x.get, range(len(leaves)))) for x in (grads, ids))
        return (value, aux) if has_aux else value, trees

    return value_and_grad


def _weights(params: PyTree) -> dict[int, Array]:
    """The leaves to differentiate, by position. In Equinox, a Python float is a setting."""

    def without_settings(x: object) -> object:
        if not is_equinox_module(x):
            return x
        return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else None, x)

    kept = jax.tree.map(without_settings, params, is_leaf=is_equinox_module)
    leaves = enumerate(_trees.flatten(kept)[0])
    return {i: jnp.asarray(x) for i, x in leaves if _trees.is_trainable(x)}


def _table_names(tables: PyTree, params: PyTree) -> dict[int, str]:
    """The name of each table, by its position among the leaves."""
    mask = _trees.by_path(tables(params) if _trees.is_function(tables) else tables)
    leaves = _trees.by_path(params)
    names = {}
    for place, marked in mask.items():
        if not isinstance(marked, bool | np.bool_ | None):
            raise TypeError(
                f"tables has {marked!r} at {_trees.name(place)}; it is a mask of the weights, with "
                'True at each table, such as {"embed": {"embedding": True}}'
            )
        if not marked:
            continue
        below = {
            i: (path, x)
            for i, (path, x) in enumerate(leaves.items())
            if path[: len(place)] == place and _trees.is_trainable(x)
        }
        if not below:
            matrices = [_trees.name(path) for path, x in leaves.items() if np.ndim(x) == 2]
            raise ValueError(
                f"tables marks {_trees.name(place)}, where params has no floating-point array; "
                f"its first matrices are at {', '.join(matrices[:5]) or 'no place'}"
            )
        for i, (path, x) in below.items():
            if np.ndim(x) == 0:
                raise ValueError(f"tables marks {_trees.name(path)}, a scalar, which has no rows")
            # A table of one row stays dense: that is no larger, and Flax never looks it up.
            if len(x) > 1:
                names[i] = _trees.name(path)
    return names


def _differentiate(
    loss: Callable[[dict[int, Array]], object], weights: dict[int, Array], names: dict[int, str]
) -> tuple[tuple[Array, PyTree], dict[int, Array], dict[int, Array]]:
    """`(value, aux)`, each weight's gradient, and each table's ids. Keys are leaves' positions."""
    jaxpr, output = jax.make_jaxpr(loss, return_shape=True)(weights)
    tables = {i: weights[i] for i in names}
    dense = {i: w for i, w in weights.items() if i not in names}

    def run(
        dense: dict[int, Array], probes: Probes, guard: Array
    ) -> tuple[Array, tuple[PyTree, Found]]:
        interpreter = TableInterpreter(tables, names, guard)
        args = [dense.get(i, TableRef(i)) for i in weights]
        outputs, found = interpreter.run(jaxpr, args, probes)
        value, aux = jax.tree.unflatten(jax.tree.structure(output), map(interpreter.array, outputs))
        return value, (aux, found)

    def is_lookup(x: object) -> bool:
        return isinstance(x, Lookup)

    def lookup_results() -> Probes:
        _, (_, found) = run(dense, {}, zero)
        return jax.tree.map(lambda lookup: lookup.result, found, is_leaf=is_lookup)

    zero = jnp.zeros((), jnp.float32)
    differentiate = jax.value_and_grad(run, argnums=(0, 1, 2), has_aux=True)
    (value, (aux, found)), (grads, probe_grads, _) = differentiate(
        dense, zeros_like_output(lookup_results), zero
    )
    lookups = list(
        zip(jax.tree.leaves(found, is_lookup), jax.tree.leaves(probe_grads), strict=True)
    )
    ids = {}
    for i, table in tables.items():
        nothing = jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), table.dtype)
        parts = [as_rows(lookup, g, table) for lookup, g in lookups if lookup.table == i]
        ids[i], grads[i] = map(jnp.concatenate, zip(*parts or [nothing], strict=True))
    return (value, aux), grads, ids
