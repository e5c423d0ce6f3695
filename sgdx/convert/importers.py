"""Reads one rule's moments and scalars out of saved records, whoever wrote them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.convert import format_1
from sgdx.convert.records import LOOKALIKES, Record, fields_of, in_order
from sgdx.engine.optimizer import Direction
from sgdx.rules import arithmetic, layerwise
from sgdx.rules.rule import Kind, Rule
from sgdx.rules.schedule_free import SCHEDULE_FREE
from sgdx.state.storage import CODES

# One moment's array at each leaf.
Column: TypeAlias = dict[Path, Array]

# Our names for optax's moments, of which a rule picks the first that it has.
_NAMES = {
    "trace": ("v",),
    "sum_of_squares": ("G",),
    "e_g": ("E",),
    "e_x": ("D",),
    "mu": ("m", "mean"),
    "nu": ("E", "v", "u"),
    "nu_max": ("v_max",),
}


class Saved(NamedTuple):
    """One rule's state.

    Attributes:
        scalars: the other fields of a `State`, as far as they were saved.
        moments: under the rule's names, or under `CODES`.
        is_trace: whether the velocity `v` is without the learning rate.
    """

    scalars: dict[str, Any]
    moments: dict[str, Column]
    is_trace: bool = False


class ByPath:
    """A tree's arrays by their paths, where the tree itself is not known."""

    def __init__(self, arrays: Column) -> None:
        self.arrays = arrays


def column(tree: PyTree) -> Column:
    if isinstance(tree, ByPath):
        return tree.arrays
    return {path: x for path, x in _trees.by_path(tree).items() if x is not None}


def wide(x: Array) -> Array:
    return jnp.asarray(x, _trees.promoted(jnp.float32, x.dtype))


def take(link: Direction, queue: list[Record], params: PyTree) -> Saved:
    """Takes the records that hold this link's state out of the queue."""
    own = [x for x in queue if "moments" in x.fields]
    if own and not link.rule.moments:
        return _without_moments(link, own, queue)
    # Plain SGD in 0.2's port had a record too, which is not for a rule that has moments.
    own.sort(key=lambda x: not stored_trees(x))
    if own:
        queue.remove(own[0])
        return from_sgdx(own[0], link.rule, link.layout.key("v") == "trace")
    return _FROM_OPTAX.get(link.rule.function, _from_optax)(link, queue, params)


def _without_moments(link: Direction, states: list[Record], queue: list[Record]) -> Saved:
    """Plain SGD's scalars. As the port's rate link, it may share a record with its neighbours."""
    has_plateau = link.first_state(()).plateau is not None
    alike = [x for x in states if bool(x.fields.get("plateau")) == has_plateau]
    record = [*alike, *states][0]
    scalars = dict(record.fields)
    if alike and not stored_trees(record):
        queue.remove(record)
    elif alike:
        record.fields["plateau"] = None
    return Saved(scalars, {})


def stored_trees(record: Record) -> dict[str, PyTree]:
    """The moments in a record of sgdx. Format 1 held them under the rule's name."""
    trees: dict[str, Any] = fields_of(record.fields["moments"]) or {}
    return trees if "narrowest" in record.fields else [*trees.values(), None][0] or {}


def from_sgdx(record: Record, rule: Rule, expects_trace: bool = False) -> Saved:
    """A `State` in any format."""
    scalars, trees = dict(record.fields), stored_trees(record)
    columns = _renamed(rule, trees)
    if "narrowest" in scalars:
        return Saved(scalars, columns, "trace" in trees and "trace" not in rule.moments)
    by_leaf = {
        path: format_1.unpacked(rule, {k: x[path] for k, x in columns.items() if path in x})
        for path in {path for x in columns.values() for path in x}
    }
    columns = {k: {path: x[k] for path, x in by_leaf.items() if k in x} for k in rule.moments}
    scalars["last_rate"] = scalars.get("learning_rate")
    # Format 1 told a trace only by its rule's name, and in RMSprop not at all.
    name = next(iter(scalars["moments"] or ()), None)
    return Saved(scalars, columns, name == "trace" or (name == "general_rmsprop" and expects_trace))


def guessed_rule(record: Record) -> Rule:
    """A rule with the moments of a record of sgdx, for when no optimizer says which it is."""
    trees = stored_trees(record)
    keys = {
        name for key in trees for name in (key.split("_")[:2] if key.endswith(CODES) else [key])
    }
    # What `mu` and `nu` stand for depends on the other moments.
    has_mean = bool(keys & {"m", "mu"}) and "E" not in keys
    names = {"mu": "m" if has_mean else "mean", "nu": "v" if has_mean else "E"}
    keys = {names.get(key) or _NAMES.get(key, (key,))[0] for key in keys}
    kinds: dict[str, Kind] = {"m": "mean", "mean": "signed", "G": "square", "E": "square"}
    kinds |= {"D": "square", "v_row": "square", "v_col": "square"}
    kinds |= {
        "v": "square" if has_mean or "v_row" in keys else "signed",
        "u": "peak",
        "v_max": "peak",
    }
    return Rule(arithmetic.sgd, {name: kind for name, kind in kinds.items() if name in keys})


def _renamed(rule: Rule, trees: Mapping[str, PyTree]) -> dict[str, Column]:
    own, codes = rule.moments, "_".join([*rule.moments, CODES])

    def name(key: str) -> str:
        if key in own or key == codes:
            return key if key in own else CODES
        return next((x for x in _NAMES.get(key, ()) if x in own), key)

    renamed = {name(key): column(tree) for key, tree in trees.items()}
    if len(renamed) < len(trees) or renamed.keys() not in ({*own}, {CODES}, {CODES, *own}):
        raise ValueError(
            f"the state holds the moments {sorted(trees)}, but the optimizer is "
            f"{rule.name}, with the moments {list(own)}"
        )
    return renamed


def _from_optax(link: Direction, queue: list[Record], params: PyTree) -> Saved:
    rule, fields = link.rule, dict[str, PyTree]()
    for record in list(queue):
        if rule.scope == "matrix":
            # Muon's coefficients are an argument here, not state.
            record.fields.pop("ns_coeffs", None)
        names = record.fields.keys() - {"count"}
        is_ours = names and names <= _NAMES.keys() and record.kind not in LOOKALIKES
        if is_ours and len(fields.keys() - {"count"}) < len(rule.moments):
            fields |= record.fields
            queue.remove(record)
    if rule.moments and not fields and queue:
        raise TypeError(f"cannot convert {queue[0]}: it has no moments of {rule.name}")
    scalars = {"count": fields.pop("count")} if "count" in fields else {}
    moments, is_trace = _renamed(rule, fields), "trace" in fields and "trace" not in rule.moments
    if is_trace and ("E" in moments or rule == layerwise.LARS):
        # optax's RMSprop and LARS keep their trace after the rate, and so with the opposite sign.
        moments["v"], is_trace = {path: -wide(x) for path, x in moments["v"].items()}, False
    if "mean" in moments and rule.name == "general_rmsprop":
        # optax's centred RMSprop keeps the mean square, and ours the variance.
        for path, mean in moments["mean"].items():
            square = abs(wide(mean)) ** 2
            moments["E"][path] = jnp.maximum(
                jnp.asarray(moments["E"][path], square.dtype) - square, 0
            )
    return Saved(scalars, moments, is_trace)


def _with_field(queue: list[Record], field: str, rule: Rule) -> dict[str, Any]:
    record = next((x for x in queue if field in x.fields), None)
    if record is None:
        raise TypeError(f"the state has no {field}, so it is not that of this {rule.name}")
    queue.remove(record)
    return record.fields


def _from_schedule_free(link: Direction, queue: list[Record], params: PyTree) -> Saved:
    outer, own = _with_field(queue, "z", link.rule), link.hyperparameters
    queue[:0] = in_order(outer["base_optimizer_state"])
    inner, y = _with_field(queue, "nu", link.rule), _trees.by_path(params)
    if "mu" in inner or not np.isclose(float(outer["b1"]), own["b1"], 1e-2):  # type: ignore[arg-type]
        raise ValueError(
            "the saved Schedule-Free has another b1, or momentum in its base optimizer"
        )
    z = {path: x for path, x in column(outer["z"]).items() if _trees.is_trainable(y.get(path))}
    lead = {path: jnp.asarray(x, wide(y[path]).dtype) - wide(y[path]) for path, x in z.items()}
    largest = float(outer["max_lr"])
    steps = largest and outer["weight_sum"] / largest ** own["weight_lr_power"]  # type: ignore[operator]
    tallies = {"largest_rate": largest, "averaged_steps": steps}
    scalars = {"count": outer["step_count"] - 1, "tallies": tallies}
    return Saved(scalars, {"lead": lead, "v": column(inner["nu"])})


def _from_adafactor(link: Direction, queue: list[Record], params: PyTree) -> Saved:
    saved = _with_field(queue, "v_row", link.rule)
    moments = {name: column(saved[name]) for name in ("v_row", "v_col", "v")}
    if "m" in link.rule.moments:
        moments["m"] = column(_with_field(queue, "ema", link.rule)["ema"])
    return Saved({"count": saved["count"]}, with_axes_swapped(moments, params))


def with_axes_swapped(moments: dict[str, Column], params: PyTree) -> dict[str, Column]:
    """Adafactor's moments from optax's choice among equal axes to ours, or the reverse."""
    rows, columns = dict(moments["v_row"]), dict(moments["v_col"])
    for path, w in _trees.by_path(params).items():
        if path in rows and np.ndim(w) > 1 and np.shape(moments["v"][path]) != w.shape:
            theirs, ours = layerwise.optax_axes(w.shape), layerwise.largest_axes(w.shape)
            if {*theirs} != {*ours}:
                raise ValueError(f"optax factors {_trees.name(path)} along other equal axes")
            if theirs != ours:
                rows[path], columns[path] = columns[path], rows[path]
    return moments | {"v_row": rows, "v_col": columns}


# The rules whose moments optax holds in a form of their own.
_FROM_OPTAX: dict[object, Callable[[Direction, list[Record], PyTree], Saved]] = {
    SCHEDULE_FREE.function: _from_schedule_free,
    layerwise.adafactor: _from_adafactor,
}
