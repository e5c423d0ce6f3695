"""`convert_state`: fills a recipe's first state from a saved one, record by record.

A record is one link's state. It is known by its fields, since a checkpoint that was restored
without a template has only dicts and lists.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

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
    if hasattr(state, "shape"):
        raise TypeError("call convert_state(state, optimizer, params) with an optimizer's state")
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
        if jax.tree.leaves(saved) and parts.keys() != set(map(str, fresh)):
            raise ValueError(f"the state has the groups {[*parts]}, but the optimizer {[*fresh]}")
        return type(fresh)({k: _filled(x, parts.get(str(k)), origins) for k, x in fresh.items()})
    queue = takeover.in_order(saved)
    count = takeover.count_in(queue)
    found = _taken(fresh, queue, count, origins)
    for record in queue:
        if not _is_dispensable(record):
            raise ValueError(
                f"cannot convert {record}: the optimizer has no link for it, so it would be lost"
            )
    return found


def _taken(fresh: Any, queue: list[Record], count: Any, origins: Mapping[int, Origin]) -> Any:
    """A link's state, or a chain's, from the records that it takes out of the queue."""
    if type(fresh) in (tuple, list):
        return type(fresh)(_taken(part, queue, count, origins) for part in fresh)
    if isinstance(fresh, optax.MaskedState):
        return optax.MaskedState(_taken(fresh.inner_state, queue, count, origins))
    if not jax.tree.leaves(fresh):
        return fresh
    if isinstance(fresh, State):
        return takeover.optimizer_state(origins[id(fresh)], queue, count)
    if isinstance(fresh, Counted):
        roundings = _taken(RoundingState(fresh.roundings), queue, count, origins).roundings
        return Counted(_taken(fresh.wrapped, queue, count, origins), roundings)
    fields, kind = fields_of(fresh) or {takeover.ARRAY: fresh}, type(fresh).__name__
    names = set(fields)
    # Format 1's plateau has one field less.
    alike = (x for x in queue if names - {"observed"} <= x.fields.keys() <= names)
    if (record := next((x for x in alike if x.may_be(kind)), None)) is not None:
        queue.remove(record)
        saved = record.fields
    elif names == {"count"}:
        saved = {"count": count}
    elif isinstance(fresh, _OPTIONAL):
        return fresh
    elif isinstance(fresh, optax.PartitionState | dict) and all(map(_is_dispensable, queue)):
        # Where optax runs plain SGD in every group, it saves nothing.
        saved = {}
    else:
        raise ValueError(
            f"the optimizer needs a {kind}, but the state has only "
            f"{', '.join(map(str, queue)) or 'empty links'}"
        )
    if isinstance(fresh, PlateauState):
        return takeover.plateau_state(fresh, saved)
    if isinstance(fresh, optax.InjectStatefulHyperparamsState):
        saved = saved | {"hyperparams": _hyperparameters(fresh.hyperparams, saved["hyperparams"])}
    parts = {name: _filled(x, saved.get(name), origins) for name, x in fields.items()}
    return parts[takeover.ARRAY] if takeover.ARRAY in parts else type(fresh)(**parts)


def _is_dispensable(record: Record) -> bool:
    return set(record.fields) in _DISPENSABLE


def _hyperparameters(fresh: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved ones, but for those that are only a 16-bit rounding of the optimizer's own."""

    def is_rounding(name: str, x: Any) -> Any:
        dtype = getattr(x, "dtype", None)
        return _trees.is_16_bit(dtype) and name in fresh and np.all(fresh[name].astype(dtype) == x)

    return {**fresh, **{name: x for name, x in saved.items() if not is_rounding(name, x)}}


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
        if like is None or jnp.issubdtype(jax.typeof(like).dtype, jax.dtypes.prng_key):
            return None if like is None else x
        return takeover.placed(x, like)

    return treedef.unflatten(map(one, paths, leaves))
