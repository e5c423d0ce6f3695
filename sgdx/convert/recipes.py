"""`convert_state`: fills a recipe's first state from a saved one, record by record."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.convert import importers, replanning, to_optax, to_sgdx
from sgdx.convert.importers import ByPath
from sgdx.convert.records import (
    ARRAY,
    Record,
    count_in,
    fields_of,
    in_order,
    placed,
    without_injection,
)
from sgdx.engine.counting import Counted
from sgdx.engine.optimizer import Direction, Optimizer
from sgdx.links.averaging import AverageState
from sgdx.links.clipping import ClipState
from sgdx.links.foreign import Transformation
from sgdx.links.planned import PlannedState
from sgdx.links.recording import NormsState
from sgdx.links.rounding import RoundingState
from sgdx.state.format import PlateauState, State, records
from sgdx.state.rounding import unrounded

Fields: TypeAlias = dict[str, Any]

# A link of these kinds may be new in the recipe.
_OPTIONAL = (ClipState, RoundingState, AverageState, NormsState)
# A saved record with just these fields may be left out.
_DISPENSABLE = ({"count"}, {*ClipState._fields}, {*RoundingState._fields}, {*NormsState._fields})


def convert_state(state: PyTree, optimizer: Transformation, params: PyTree) -> Any:
    """A state for `optimizer` that carries on from `state`, with its moments and step counts.

    optax keeps no count for a rule that needs none, and such a state starts at step 0. Its Adam,
    Adamax, Nadam and RAdam share one kind of state, so it is for you to name the right one.

    Args:
        state: that of the same recipe, from optax or from any version of sgdx, in any precision.
            It may be nested dicts and lists, as Orbax and Flax restore one without a template.
        optimizer: one of sgdx, its ports or optax, or any chain or wrapper of those.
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
    return _filled(optimizer.init(params), state, params)


def _filled(fresh: PyTree, saved: PyTree, params: PyTree) -> PyTree:
    """A whole state, a field of a record, or a dict of groups."""
    # A tree like the weights may have `MaskedNode`s in it, but no other record of these libraries.
    is_state = any(
        type(x).__module__.startswith(("optax.", "sgdx.")) and not isinstance(x, optax.MaskedNode)
        for x in records(fresh)
    )
    if not is_state:
        return _arrays(fresh, saved)
    if isinstance(fresh, dict):
        parts = {str(key): x for key, x in (fields_of(saved) or {}).items()}
        if jax.tree.leaves(saved) and parts.keys() != set(map(str, fresh)):
            raise ValueError(f"the state has the groups {[*parts]}, but the optimizer {[*fresh]}")
        return type(fresh)({k: _filled(x, parts.get(str(k)), params) for k, x in fresh.items()})
    queue = in_order(saved)
    found = _taken(fresh, queue, count_in(queue), params)
    for record in queue:
        if not _is_dispensable(record):
            raise ValueError(
                f"cannot convert {record}: the optimizer has no link for it, so it would be lost"
            )
    return found


def _taken(
    fresh: Any, queue: list[Record], count: Array, params: PyTree, ends_lars: bool = False
) -> Any:
    """A link's state, or a chain's, from the records that it takes out of the queue."""
    if type(fresh) in (tuple, list):
        is_lars = len(fresh) > 3 and isinstance(fresh[1], optax.MaskedState)
        return type(fresh)(
            _taken(part, queue, count, params, is_lars and i == 3) for i, part in enumerate(fresh)
        )
    if isinstance(fresh, optax.MaskedState):
        return optax.MaskedState(_taken(fresh.inner_state, queue, count, params))
    if not jax.tree.leaves(fresh):
        return fresh
    if isinstance(fresh, Counted):
        roundings = _taken(RoundingState(fresh.roundings), queue, count, params).roundings
        return Counted(_taken(fresh.wrapped, queue, count, params), roundings)
    if not isinstance(fresh, (optax.InjectStatefulHyperparamsState, *_OPTIONAL)):
        count = without_injection(queue, count)
    if isinstance(fresh, State):
        own = _for_ported_state(fresh, queue, params, ends_lars)
        return to_sgdx.optimizer_state(fresh, own or queue, count, params)
    fields = fields_of(fresh) or {ARRAY: fresh}
    saved = _for_record(type(fresh).__name__, fields, queue, params, ends_lars)
    if saved is None and isinstance(fresh, _OPTIONAL):
        return fresh
    if saved is None:
        saved = _from_nothing(fresh, fields, queue, count)
    if isinstance(fresh, PlateauState):
        return to_sgdx.plateau_state(fresh, saved)
    if isinstance(fresh, optax.InjectStatefulHyperparamsState):
        saved = saved | {"hyperparams": _hyperparameters(fresh.hyperparams, saved["hyperparams"])}
    if isinstance(fresh, optax.MultiStepsState):
        saved = saved | {"acc_grads": _accumulators(fresh.acc_grads, saved)}
    if isinstance(fresh, PlannedState) and saved:
        saved = {"inner_states": replanning.replanned(fresh, saved["inner_states"], params)}
    parts = {name: _filled(x, saved.get(name), params) for name, x in fields.items()}
    return parts[ARRAY] if ARRAY in parts else type(fresh)(**parts)


def _for_record(
    kind: str, fields: Fields, queue: list[Record], params: PyTree, ends_lars: bool
) -> Fields | None:
    """Takes the fields of the first record that is of this kind, or is a `State` that has them."""
    for record in queue:
        # Format 1's plateau has one field less.
        if fields.keys() - {"observed"} <= record.fields.keys() <= fields.keys():
            if record.may_be(kind):
                queue.remove(record)
                return record.fields
        elif part := _part(
            record, fields.keys() - {"count", "ns_coeffs"}, queue, params, ends_lars
        ):
            return fields | part["moments"] | {"count": part["count"]}
    return None


def _for_ported_state(
    fresh: State, queue: list[Record], params: PyTree, ends_lars: bool
) -> list[Record]:
    """The record for a link of the port that keeps a `State` in the place of one of optax's."""
    link = fresh.made_by
    if not isinstance(link, Direction) or isinstance(link, Optimizer) or not link.layout.keys:
        return []
    wanted = {*link.layout.keys.values()}
    # Scaled codes have been taken out of the saved records.
    keys = wanted if link.layout.scales_rows else fresh.moments.keys()
    for record in queue:
        saved = importers.stored_trees(record) if "moments" in record.fields else {}
        if saved.keys() == keys or record.fields.keys() - {"count"} == wanted:
            queue.remove(record)
            if record.fields.get("plateau"):
                queue.insert(0, Record(record.fields | {"moments": {}}))
            return [record]
        if part := _part(record, wanted, queue, params, ends_lars):
            return [Record(part)]
    return []


def _part(
    record: Record, wanted: set[str], queue: list[Record], params: PyTree, ends_lars: bool
) -> Fields | None:
    """Part of a `State`, which stays queued while it has other moments or a plateau to give."""
    part = to_optax.split_off(record, wanted, params, ends_lars)
    if part and not (record.fields["moments"] or record.fields.get("plateau")):
        queue.remove(record)
    return part


def _from_nothing(fresh: PyTree, fields: Fields, queue: list[Record], count: Array) -> Fields:
    if fields.keys() == {"count"}:
        return {"count": count}
    if isinstance(fresh, optax.PartitionState | dict) and all(map(_is_dispensable, queue)):
        # Where optax runs plain SGD in every group, it saves nothing.
        return {}
    raise ValueError(
        f"the optimizer needs a {type(fresh).__name__}, but the state has only "
        f"{', '.join(map(str, queue)) or 'empty links'}"
    )


def _is_dispensable(record: Record) -> bool:
    is_plain_sgd = "moments" in record.fields and not importers.stored_trees(record)
    return is_plain_sgd or set(record.fields) in _DISPENSABLE


def _accumulators(fresh: PyTree, saved: Fields) -> ByPath:
    """sgdx's `MultiSteps` has none for frozen weights, and does not zero them after a step."""
    found = importers.column(saved["acc_grads"]) if int(saved["mini_step"]) else {}
    return ByPath({path: found.get(path, x) for path, x in importers.column(fresh).items()})


def _hyperparameters(fresh: Fields, saved: Fields) -> Fields:
    return fresh | {name: unrounded(x, (saved | fresh)[name]) for name, x in saved.items()}


def _arrays(fresh: PyTree, saved: PyTree) -> PyTree:
    """A tree of arrays, from one with the same paths."""
    leaves, treedef = _trees.flatten(fresh)
    given = saved.arrays if isinstance(saved, ByPath) else _trees.by_path(saved)
    paths = _trees.paths(treedef)
    for path in given.keys() - set(paths):
        if given[path] is not None:
            raise ValueError(
                f"the state has an array at {_trees.name(path)}, but the optimizer has none"
            )

    def one(path: _trees.Path, like: Array | None) -> Array | None:
        x = given.get(path)
        if like is not None and (x is None or np.shape(x) != np.shape(like)):
            raise ValueError(
                f"the state has no array of shape {np.shape(like)} at {_trees.name(path)}"
            )
        if like is None or jnp.issubdtype(jax.typeof(like).dtype, jax.dtypes.prng_key):
            return None if like is None else x
        return placed(x, like)

    return treedef.unflatten(map(one, paths, leaves))
