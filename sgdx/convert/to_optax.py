"""Rewrites a saved `State` as the fields of optax's records, for optax or for its port."""

from collections.abc import Set
from typing import Any

import jax.numpy as jnp

from sgdx._trees import PyTree
from sgdx.convert import importers
from sgdx.convert.importers import ByPath, Column, wide
from sgdx.convert.records import Record
from sgdx.convert.to_sgdx import check_codes, rescaled
from sgdx.state.moments import decoded
from sgdx.state.storage import CODES


def split_off(
    record: Record, wanted: Set[str], params: PyTree, ends_lars: bool
) -> dict[str, PyTree] | None:
    """Takes one link's moments out of a `State`, under optax's names, if it has them all."""
    trees = importers.stored_trees(record) if "moments" in record.fields else {}
    if not (trees and wanted):
        return None
    fields = record.fields
    if not all(isinstance(x, ByPath) for x in trees.values()):
        fields = _as_in_optax(record, params, ends_lars)
    moments = fields["moments"]
    if not wanted <= moments.keys():
        return None
    record.fields = fields | {"moments": {k: x for k, x in moments.items() if k not in wanted}}
    return fields | {"moments": {name: moments[name] for name in wanted}}


def _as_in_optax(record: Record, params: PyTree, ends_lars: bool) -> dict[str, Any]:
    """The fields of a `State` with the moments of all the links of optax's chain."""
    rule = importers.guessed_rule(record)
    saved = importers.from_sgdx(record, rule)
    moments = {name: dict(saved.moments.get(name, {})) for name in rule.moments}
    for path, codes in saved.moments.get(CODES, {}).items():
        check_codes({CODES: codes}, path)
        for name, x in decoded(rule, {CODES: codes}).items():
            moments[name][path] = x
    names = {"m": "mu", "mean": "mu", "u": "nu", "v_max": "nu_max", "G": "sum_of_squares"}
    names |= {"E": "e_g", "D": "e_x"} if "D" in moments else {"E": "nu"}
    if "v_row" in moments:
        moments, names = importers.with_axes_swapped(moments, params), {"m": "ema"}
    elif "v" in moments and rule.moments["v"] == "square":
        names["v"] = "nu"
    elif "v" in moments:
        names["v"] = "trace"
        # A trace that was saved at the end of LARS is optax's already.
        follows_rate = "E" in moments or (ends_lars and not saved.is_trace)
        moments["v"] = _trace(saved, moments["v"], follows_rate)
    for path, mean in moments.get("mean", {}).items():
        # Our centred RMSprop keeps the variance, and optax's the mean square.
        moments["E"][path] = wide(moments["E"][path]) + abs(wide(mean)) ** 2
    columns = {names.get(name, name): ByPath(column) for name, column in moments.items()}
    return saved.scalars | {"moments": columns, "narrowest": None}


def _trace(saved: importers.Saved, velocity: Column, follows_rate: bool) -> Column:
    """Before the rate, optax's trace is without it. After, it has the rate and the step's sign."""
    if saved.is_trace == follows_rate:
        rates = dict.fromkeys(velocity, jnp.asarray(saved.scalars["last_rate"]))
        velocity = rescaled(velocity, rates, to_trace=not follows_rate)
    return {path: -wide(x) for path, x in velocity.items()} if follows_rate else velocity
