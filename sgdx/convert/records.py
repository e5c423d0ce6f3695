"""A saved state as a queue of records, each of which is one link's state.

A record is known by its fields, since a checkpoint that was restored without a template has only
dicts and lists.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.convert.unscaling import unscaled

# States that have Adam's fields and another meaning. Only a live state's class can reveal that.
LOOKALIKES = ("ScaleByBeliefState", "ScaleByNovogradState", "ScaleBySM3State")
# The field of a link whose whole state is one array.
ARRAY = "an array"


@dataclasses.dataclass(eq=False)
class Record:
    """`kind` is the name of its class, if it still has one."""

    fields: dict[str, Any]
    kind: str = "record"

    def __str__(self) -> str:
        return f"a {self.kind} with {sorted(self.fields)}"

    def may_be(self, kind: str) -> bool:
        """False if it is known to mean something else than a record of that kind."""
        return self.kind in (kind, "record") or not {kind, self.kind} & {*LOOKALIKES}


def fields_of(node: PyTree) -> dict[str, Any] | None:
    if hasattr(node, "_asdict"):
        return node._asdict()
    if dataclasses.is_dataclass(node):
        return dict(vars(node))
    return dict(node) if isinstance(node, Mapping) else None


def in_order(saved: Any) -> list[Record]:
    """The records of a chain, however it is nested, without the empty ones."""
    fields = fields_of(saved)
    if not jax.tree.leaves(saved):
        return []
    if fields is None and not isinstance(saved, tuple | list):
        return [Record({ARRAY: saved}, "link")]
    if fields is None or all(str(key).isdigit() for key in fields):
        parts = saved if fields is None else [fields[key] for key in sorted(fields, key=int)]
        return [record for part in parts for record in in_order(part)]
    if fields.keys() == {"inner_state"}:
        # A mask shows in the paths of the arrays, so `masked` needs no record.
        return in_order(fields["inner_state"])
    if fields.keys() == {"wrapped", "roundings"}:
        return [*in_order(fields["wrapped"]), Record({"roundings": fields["roundings"]}, "count")]
    if "narrowest" in fields and isinstance(fields.get("moments"), Mapping):
        fields["moments"] = unscaled(fields["moments"])
    return [Record(fields, "record" if isinstance(saved, Mapping) else type(saved).__name__)]


def count_in(queue: list[Record]) -> Array:
    # The counts of `reduce_on_plateau` and `apply_every` go back to zero.
    steady = (x.fields for x in queue if not x.fields.keys() & {"plateau_count", "grad_acc"})
    counts = (fields["count"] for fields in steady if "count" in fields)
    return jnp.array(next(counts, 0), jnp.int32)


def without_injection(queue: list[Record], count: Array) -> Array:
    """Replaces `inject_hyperparams` at the head of the queue by its records. Gives their count."""
    while queue and "hyperparams" in queue[0].fields:
        inner = in_order(queue[0].fields["inner_state"])
        count = count_in([*inner, queue[0], Record({"count": count})])
        queue[:1] = inner
    return count


def placed(x: object, like: Array) -> Array:
    """A copy of `x` with the type and the sharding of `like`."""
    x = jnp.array(x, _trees.dtype_of(like))
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x
