"""`convert_state`: fills a recipe's first state from a saved one, record by record.

A record is one link's state. It is known by its fields, since a checkpoint that was restored
without a template has only dicts and lists.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.counting import Counted
from sgdx.engine.optimizer import Origin, init_with_origins
from sgdx.links.averaging import AverageState
from sgdx.links.clipping import ClipState
from sgdx.links.rounding import RoundingState
from sgdx.state import takeover
from sgdx.state.format import PlateauState, State, records
from sgdx.state.takeover import Record, fields_of

# What a run can do without: a link of these kinds may be added, and the first two left out.
_OPTIONAL = (ClipState, RoundingState, AverageState)
_DISPENSABLE = ({"count"}, {*ClipState._fields}, {*RoundingState._fields})


def convert_state(state: Any, optimizer: Any, params: PyTree) -> Any:
    """A state for `optimizer` that carries on from `state`, with its moments and step counts.

    optax keeps no count for a rule that needs none, and such a state starts at step 0. Its Adam,
    Adamax, Nadam and RAdam share one kind of state, so it is for you to name the right one.

    Args:
        state: that of the same recipe, from optax or from any version of sgdx, in any precision.
            It may be nested dicts and lists, as Orbax and Flax restore one without a template.
        optimizer: one of sgdx, or any chain or wrapper that has one inside.
        params: the weights.

    >>> w = jnp.ones(3)
    >>> state, w = sgdx.adam().step(w, sgdx.adam().init(w), w)
    >>> print(convert_state(state, sgdx.adam(state_precision="8bit"), w).count)
    1
    """
    if not callable(getattr(optimizer, "init", None)):
        raise TypeError("call convert_state(state, optimizer, params) with an optimizer")
    fresh, origins = init_with_origins(optimizer, params)
    return _filled(fresh, state, origins)


def _filled(fresh: Any, saved: Any, origins: Mapping[int, Origin]) -> Any:
    is_state = any(
        type(x).__module__.startswith(("optax.", "sgdx.")) and x._fields for x in records(fresh)
    )
    if not is_state:
        return _arrays(fresh, saved)
    if isinstance(fresh, dict):
        parts = {str(key): x for key, x in (fields_of(saved) or {}).items()}
        if parts.keys() != set(map(str, fresh)):
            raise ValueError(f"the state has the groups {[*parts]}, but the optimizer {[*fresh]}")
        return {key: _filled(x, parts[str(key)], origins) for key, x in fresh.items()}
    queue = takeover.in_order(saved)
    count = takeover.count_in(queue)
    found = _taken(fresh, queue, count, origins)
    for record in queue:
        if set(record.fields) not in _DISPENSABLE:
            raise ValueError(
                f"cannot convert {record}: the optimizer has no link for it, so it would be lost"
            )
    return found


def _taken(fresh: Any, queue: list[Record], count: Any, origins: Mapping[int, Origin]) -> Any:
    """A link's state, or a chain's, from the records that it takes out of the queue."""
    if type(fresh) is tuple:
        return tuple(_taken(part, queue, count, origins) for part in fresh)
    if not jax.tree.leaves(fresh):
        return fresh
    if isinstance(fresh, State):
        return takeover.optimizer_state(origins[id(fresh)], queue, count)
    if isinstance(fresh, Counted):
        roundings = _taken(RoundingState(fresh.roundings), queue, count, origins).roundings
        return Counted(_taken(fresh.wrapped, queue, count, origins), roundings)
    names = set(fields_of(fresh) or ())
    # Format 1's plateau has one field less.
    record = next((x for x in queue if names - {"observed"} <= x.fields.keys() <= names), None)
    if record is None and names == {"count"}:
        return fresh._replace(count=_arrays(fresh.count, count))
    if record is None and isinstance(fresh, _OPTIONAL):
        return fresh
    if record is None:
        raise ValueError(
            f"the optimizer needs a {type(fresh).__name__}, but the state has only "
            f"{', '.join(map(str, queue)) or 'empty links'}"
        )
    queue.remove(record)
    if isinstance(fresh, PlateauState):
        return takeover.plateau_state(fresh, record.fields)
    parts = {k: _filled(x, record.fields[k], origins) for k, x in (fields_of(fresh) or {}).items()}
    return type(fresh)(**parts)


def _arrays(fresh: PyTree, saved: PyTree) -> PyTree:
    """A tree of arrays, from one with the same paths."""
    leaves, treedef = _trees.flatten(fresh)
    paths, given = _trees.paths(treedef), _trees.by_path(saved)
    for path in given.keys() - set(paths):
        if given[path] is not None:
            raise ValueError(
                f"the state has an array at {_trees.name(path)}, but the optimizer has none"
            )

    def one(path: _trees.Path, like: Any) -> Any:
        x = given.get(path)
        if like is not None and (x is None or np.shape(x) != np.shape(like)):
            raise ValueError(
                f"the state has no array of shape {np.shape(like)} at {_trees.name(path)}"
            )
        if like is None or jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return None if like is None else x
        return takeover.placed(x, like)

    return treedef.unflatten(map(one, paths, leaves))
