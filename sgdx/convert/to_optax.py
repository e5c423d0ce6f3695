"""Rewrites a saved `State` as the fields of optax's records, for optax or for its port."""

import jax.numpy as jnp

from sgdx._trees import PyTree
from sgdx.convert import importers
from sgdx.convert.importers import Column, wide
from sgdx.convert.records import Record
from sgdx.convert.to_sgdx import check_codes, rescaled
from sgdx.state.moments import decoded
from sgdx.state.storage import CODES


def as_optax_fields(record: Record, params: PyTree, trace_follows_rate: bool) -> Record:
    """One record with the count and the moments of all the links of optax's chain."""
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
        moments["v"] = _trace(saved, moments["v"], trace_follows_rate or "E" in moments)
    for path, mean in moments.get("mean", {}).items():
        # Our centred RMSprop keeps the variance, and optax's the mean square.
        moments["E"][path] = wide(moments["E"][path]) + abs(wide(mean)) ** 2
    fields = {names.get(name, name): ByPath(column) for name, column in moments.items()}
    return Record({"count": saved.scalars["count"], **fields}, record.kind)


class ByPath:
    """A tree's arrays by their paths, where the tree itself is not known."""

    def __init__(self, arrays: Column) -> None:
        self.arrays = arrays


def _trace(saved: importers.Saved, velocity: Column, follows_rate: bool) -> Column:
    """Before the rate, optax's trace is without it. After, it has the rate and the step's sign."""
    if saved.is_trace == follows_rate:
        rates = dict.fromkeys(velocity, jnp.asarray(saved.scalars["last_rate"]))
        velocity = rescaled(velocity, rates, to_trace=not follows_rate)
    return {path: -wide(x) for path, x in velocity.items()} if follows_rate else velocity
