"""One optimizer's state from saved records: its own in either format, or optax's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine import scalars
from sgdx.engine.optimizer import Origin
from sgdx.engine.rule_on_leaf import decoded
from sgdx.engine.settings import Settings
from sgdx.rules import arithmetic, layerwise, variants
from sgdx.rules.schedule_free import SCHEDULE_FREE
from sgdx.state import format_1
from sgdx.state.format import PlateauState, State
from sgdx.state.storage import CODES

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
# States with those fields and another meaning, which only a live state can reveal.
_LOOKALIKES = ("ScaleByBeliefState", "ScaleByNovogradState", "ScaleBySM3State")
# The field of a link whose whole state is one array.
ARRAY = "an array"


@dataclasses.dataclass(eq=False)
class Record:
    """A saved link's state. `kind` is its class's name, if it still has one."""

    fields: dict[str, Any]
    kind: str

    def __str__(self) -> str:
        return f"a {self.kind} with {sorted(self.fields)}"

    def may_be(self, kind: str) -> bool:
        """False if it is known to mean something else than a record of that kind."""
        return self.kind in (kind, "record") or not {kind, self.kind} & {*_LOOKALIKES}


def fields_of(node: Any) -> dict[Any, Any] | None:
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
    return [Record(fields, "record" if isinstance(saved, Mapping) else type(saved).__name__)]


def count_in(queue: list[Record]) -> Array:
    # The counts of `reduce_on_plateau` and `apply_every` go back to zero.
    steady = (x.fields for x in queue if not x.fields.keys() & {"plateau_count", "grad_acc"})
    counts = (fields["count"] for fields in steady if "count" in fields)
    return jnp.array(next(counts, 0), jnp.int32)


def placed(x: Any, like: Array) -> Array:
    """A copy of `x` with the type and the sharding of `like`."""
    x = jnp.array(x, _trees.dtype_of(like))
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x


def plateau_state(fresh: PlateauState, saved: Mapping[str, Any]) -> PlateauState:
    state = fresh._replace(**{name: placed(x, getattr(fresh, name)) for name, x in saved.items()})
    return state if "observed" in saved else state._replace(best=state.best * jnp.sign(fresh.best))


def optimizer_state(origin: Origin, queue: list[Record], count: Array) -> State:
    """Takes the optimizer's records out of the queue. `count` serves if they have none."""
    fresh, settings, params = origin
    while queue and "hyperparams" in queue[0].fields:
        inner = in_order(queue[0].fields["inner_state"])
        count = count_in([*inner, queue[0], Record({"count": count}, "count")])
        queue[:1] = inner
    own = next((record for record in queue if "moments" in record.fields), None)
    if own is None and settings.rule == SCHEDULE_FREE:
        saved, trees = _optax_schedule_free(settings, queue, params)
    elif own is None and settings.rule.function is layerwise.adafactor:
        saved, trees = {"count": count}, _optax_adafactor(settings, queue, params)
    elif own is None:
        saved = {"count": count} | _optax_fields(settings, queue)
        trees = {name: x for name, x in saved.items() if name != "count"}
    else:
        queue.remove(own)
        saved, trees = own.fields, fields_of(own.fields["moments"]) or {}
    is_format_1 = own is not None and "narrowest" not in saved
    if is_format_1:
        ((name, trees),) = trees.items() or [("sgd", {})]
        is_trace = name == "trace" or (name == "general_rmsprop" and settings.key("v") == "trace")
        trees = {"trace" if is_trace and k == "v" else k: x for k, x in (trees or {}).items()}
    state = _with_scalars(fresh, settings, saved, is_format_1)
    columns = {name: _trees.by_path(tree) for name, tree in _renamed(settings, trees).items()}
    leaves, treedef = _trees.flatten(params)
    factors = _velocity_factors(settings, state, params, trees, own is None)
    blank = {k: _trees.flatten(x)[0] for k, x in settings.moment_trees(fresh).items()}
    stored = []
    for i, path in enumerate(_trees.paths(treedef)):
        zeros = {name: column[i] for name, column in blank.items() if column[i] is not None}
        given = {k: column[path] for k, column in columns.items() if column.get(path) is not None}
        given = format_1.unpacked(settings.rule, given) if is_format_1 else given
        if factors is not None and "v" in given:
            given["v"] = jnp.asarray(given["v"], _trees.promoted(jnp.float32, given["v"].dtype))
            given["v"] *= factors[i].astype(given["v"].dtype)
        if own is None and "mean" in given and settings.rule.name == "general_rmsprop":
            # optax's centred RMSprop keeps the mean square, and ours the variance.
            mean = np.asarray(given["mean"], _trees.promoted(jnp.float32, given["mean"].dtype))
            given["E"] = np.maximum(np.asarray(given["E"], mean.real.dtype) - abs(mean) ** 2, 0)
        stored.append(_leaf(settings, zeros, given, path) if _trees.is_trainable(leaves[i]) else {})
    moments = {name: treedef.unflatten([x.get(name) for x in stored]) for name in blank}
    return state._replace(moments=settings.as_stored(moments))


def _optax_fields(settings: Settings, queue: list[Record]) -> dict[str, PyTree]:
    """Takes the records that hold the rule's moments: their trees, and their count if any."""
    fields: dict[str, PyTree] = {}
    for record in list(queue):
        if settings.rule.scope == "matrix":
            # Muon's coefficients are an argument here, not state.
            record.fields.pop("ns_coeffs", None)
        moments = record.fields.keys() - {"count"}
        is_ours = moments and moments <= _NAMES.keys() and record.kind not in _LOOKALIKES
        if is_ours and len(fields.keys() - {"count"}) < len(settings.rule.moments):
            fields |= record.fields
            queue.remove(record)
    if settings.rule.moments and not fields and queue:
        raise TypeError(f"cannot convert {queue[0]}: it has no moments of {settings.rule.name}")
    return fields


def _take(queue: list[Record], field: str, settings: Settings) -> dict[str, Any]:
    record = next((x for x in queue if field in x.fields), None)
    if record is None:
        raise TypeError(f"the state has no {field}, so it is not that of this {settings.rule.name}")
    queue.remove(record)
    return record.fields


def _optax_schedule_free(settings: Settings, queue: list[Record], params: PyTree) -> Any:
    """The scalars and the moments."""
    outer = _take(queue, "z", settings)
    queue[:0] = in_order(outer["base_optimizer_state"])
    inner, y = _take(queue, "nu", settings), _trees.by_path(params)
    if "mu" in inner or not np.isclose(float(outer["b1"]), settings.hyperparameters["b1"], 1e-2):
        raise ValueError(
            "the saved Schedule-Free has another b1, or momentum in its base optimizer"
        )
    wide = {
        k: _trees.promoted(jnp.float32, x.dtype) for k, x in y.items() if _trees.is_trainable(x)
    }
    z = _trees.by_path(outer["z"])
    lead = {k: jnp.asarray(z[k], x) - jnp.asarray(y[k], x) for k, x in wide.items() if k in z}
    largest = float(outer["max_lr"])
    steps = largest and outer["weight_sum"] / largest ** settings.hyperparameters["weight_lr_power"]
    tallies = {"largest_rate": largest, "averaged_steps": steps}
    saved = {"count": outer["step_count"] - 1, "tallies": tallies}
    return saved, {"lead": _like(params, lead), "v": inner["nu"]}


def _optax_adafactor(settings: Settings, queue: list[Record], params: PyTree) -> dict[str, PyTree]:
    saved = _take(queue, "v_row", settings)
    rows, columns = _trees.by_path(saved["v_row"]), _trees.by_path(saved["v_col"])
    for path, w in _trees.by_path(params).items():
        if path in rows and np.ndim(w) > 1 and settings.rule.shapes["v"](w.shape):
            # optax's sort is not stable, so its choice among equal axes depends on the processor.
            theirs, ours = np.argsort(w.shape)[:-3:-1], layerwise.factored_axes(w.shape, True)
            if {*theirs} != {*ours}:
                raise ValueError(f"optax has factored {_trees.name(path)} along other equal axes")
            if theirs[0] != ours[0]:
                rows[path], columns[path] = columns[path], rows[path]
    trees = {"v_row": _like(params, rows), "v_col": _like(params, columns), "v": saved["v"]}
    if "m" in settings.rule.moments:
        trees["m"] = _take(queue, "ema", settings)["ema"]
    return trees


def _like(params: PyTree, by_path: Mapping[Path, Any]) -> PyTree:
    treedef = _trees.flatten(params)[1]
    return treedef.unflatten(map(by_path.get, _trees.paths(treedef)))


def _renamed(settings: Settings, trees: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The trees under the rule's names."""
    own = settings.rule.moments

    def name(key: str) -> str:
        if key in own or key == settings.key(CODES):
            return key if key in own else CODES
        return next((x for x in _NAMES.get(key, ()) if x in own), key)

    renamed = {name(key): tree for key, tree in trees.items()}
    if len(renamed) < len(trees) or renamed.keys() not in ({*own}, {CODES}, {CODES, *own}):
        raise ValueError(
            f"the state holds the moments {sorted(trees)}, but the optimizer is "
            f"{settings.rule.name}, with the moments {list(own)}"
        )
    return renamed


def _velocity_factors(
    settings: Settings, state: State, params: PyTree, trees: Mapping[str, PyTree], from_optax: bool
) -> Array | None:
    """For each leaf, what turns the saved velocity into the optimizer's, if they differ."""
    is_trace = "trace" in trees and "trace" not in settings.rule.moments
    wants_trace = settings.key("v") == "trace" and "v" in settings.rule.moments
    ones = jnp.ones(len(_trees.flatten(params)[0]))
    if (
        is_trace
        and from_optax
        and ("E" in settings.rule.moments or settings.rule == layerwise.LARS)
    ):
        # optax's RMSprop and LARS keep their trace after the rate, and so with the opposite sign.
        ones, is_trace = -ones, False
        if not wants_trace:
            return ones
    if is_trace == wants_trace:
        return None
    assert state.last_rate is not None
    rates = state.last_rate * (
        1 if settings.multipliers is None else settings.multipliers_by_leaf(params)
    )
    return ones * rates if is_trace else ones * jnp.where(rates == 0, 0, 1 / rates)


def _leaf(settings: Settings, zeros: dict[str, Array], given: dict[str, Any], path: Path) -> Any:
    if CODES in given and given[CODES].dtype != jnp.uint16:
        raise ValueError(
            f"the 8-bit codes at {_trees.name(path)} have been cast, which spoils them"
        )
    if given.keys() != {CODES} or CODES not in zeros:
        given = decoded(settings.rule, given) if CODES in given else given
    for name in given if CODES in given else settings.rule.moments:
        like = zeros.get(name, zeros.get(CODES))
        assert like is not None
        if name not in given or np.shape(given[name]) != like.shape:
            raise ValueError(
                f"the state has no moments of shape {like.shape} at {_trees.name(path)}"
            )
    if CODES in given:
        return {CODES: placed(given[CODES], zeros[CODES])}
    return settings.assigned(zeros, given, path)


def _with_scalars(
    fresh: State, settings: Settings, saved: Mapping[str, Any], is_format_1: bool
) -> State:
    count = jnp.array(saved["count"], jnp.int32)
    state = fresh._replace(count=count)
    if fresh.plateau is not None and saved.get("plateau"):
        state = state._replace(
            plateau=plateau_state(fresh.plateau, fields_of(saved["plateau"]) or {})
        )
    if fresh.last_rate is not None:
        rate = saved.get("learning_rate" if is_format_1 else "last_rate")
        rate = settings.rate(jnp.maximum(count - 1, 0), state.plateau) if rate is None else rate
        state = state._replace(last_rate=placed(rate, fresh.last_rate))
    if fresh.missed is not None and np.shape(saved.get("missed", ())) == fresh.missed.shape:
        state = state._replace(missed=placed(saved["missed"], fresh.missed))
    if fresh.tallies is not None:
        tallies = {name: placed(saved["tallies"][name], x) for name, x in fresh.tallies.items()}
        state = state._replace(tallies=tallies)
    if fresh.log_products is None:
        return state
    products: Any = saved.get("log_products")
    names = scalars.with_products(settings.rule, settings.hyperparameters)
    if is_format_1:
        has_all = set(names) <= set(products or ())
        products = np.stack([products[name] for name in names]) if products and has_all else None
    if np.shape(products) not in (fresh.log_products.shape, fresh.log_products.shape[:2]):
        products = _log_products_after(settings, count, len(names))
    products = jnp.reshape(
        products, np.shape(products) + (1,) * (fresh.log_products.ndim - np.ndim(products))
    )
    return state._replace(
        log_products=placed(
            jnp.broadcast_to(products, fresh.log_products.shape), fresh.log_products
        )
    )


def _log_products_after(settings: Settings, count: Array, size: int) -> Array:
    used = dict(settings.hyperparameters)
    is_nadam = settings.rule.function in (arithmetic.nadam, variants.rooted_nadam)
    if is_nadam and isinstance(used["mu"], jax.tree_util.Partial):
        # optax's Nadam has no momentum schedule: its m was averaged with b1 itself.
        used["mu"] = used["mu"].args[0]

    def advance(n: Array, products: Array) -> Any:
        return scalars.evaluate(settings.rule, used, n, n, products)[1]

    return jax.lax.fori_loop(jnp.zeros_like(count), count, advance, jnp.zeros((size, 2)))
