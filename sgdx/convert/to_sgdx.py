"""Fills an optimizer's first `State` with what was saved."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.convert import importers
from sgdx.convert.records import Record, fields_of, placed
from sgdx.engine import scalars
from sgdx.engine.optimizer import Direction
from sgdx.rules import arithmetic, variants
from sgdx.rules.rule import Rule
from sgdx.state.format import PlateauState, State
from sgdx.state.moments import assigned, decoded
from sgdx.state.storage import CODES


def optimizer_state(fresh: State, queue: list[Record], count: Array, params: PyTree) -> State:
    """Takes the optimizer's records out of the queue. `count` serves if they have none."""
    link = fresh.made_by
    if not isinstance(link, Direction):
        raise TypeError("convert_state cannot see an optimizer whose init is jitted or copied")
    saved = importers.take(link, queue, params)
    state = _with_scalars(fresh, link, {"count": count} | saved.scalars)
    if not (blank := link.layout.under_names(fresh.moments)):
        return state
    wants_trace = link.layout.key("v") == "trace"
    if "v" in saved.moments and saved.is_trace != wants_trace:
        rates = _rates(link, state, saved.scalars, params)
        saved.moments["v"] = rescaled(saved.moments["v"], rates, to_trace=wants_trace)
    treedef, stored = _trees.flatten(next(iter(blank.values())))[1], []
    for path, zeros in zip(_trees.paths(treedef), _trees.by_leaf(blank, treedef), strict=True):
        given = {name: column[path] for name, column in saved.moments.items() if path in column}
        stored.append(_leaf(link.rule, zeros, given, path) if zeros else {})
    return state._replace(moments=link.layout.under_keys(_trees.as_trees(stored, treedef, blank)))


def plateau_state(fresh: PlateauState, saved: Mapping[str, Array]) -> PlateauState:
    state = fresh._replace(**{name: placed(x, getattr(fresh, name)) for name, x in saved.items()})
    # Format 1 had no `observed`, and negated `best` in "max" mode.
    return state if "observed" in saved else state._replace(best=state.best * jnp.sign(fresh.best))


def rescaled(
    velocity: importers.Column, rates: Mapping[Path, Array], to_trace: bool
) -> importers.Column:
    """A velocity with its learning rate taken out, or a trace with the rate put in."""

    def one(x: Array, rate: Array) -> Array:
        factor = jnp.where(rate == 0, 0, 1 / rate) if to_trace else rate
        return x * factor.astype(x.dtype)

    return {path: one(importers.wide(x), rates[path]) for path, x in velocity.items()}


def _rates(
    link: Direction, state: State, saved: Mapping[str, Array], params: PyTree
) -> dict[Path, Array]:
    """The learning rate last used at each leaf."""
    rate = saved.get("last_rate") if state.last_rate is None else state.last_rate
    if rate is None:
        raise ValueError(
            "one velocity includes the learning rate and one does not, and none is known"
        )
    paths = _trees.by_path(state.moments[link.layout.key("v")])
    if link.multipliers is None:
        return dict.fromkeys(paths, jnp.asarray(rate))
    weights = _trees.by_path(params)
    own = _trees.flatten(state.moments[link.layout.key("v")])[1].unflatten(map(weights.get, paths))
    return dict(zip(paths, rate * scalars.multipliers(link.multipliers, own), strict=False))


def _leaf(
    rule: Rule, zeros: dict[str, Array], given: dict[str, Array], path: Path
) -> dict[str, Array]:
    check_codes(given, path)
    if CODES in given and not given.keys() == zeros.keys() == {CODES}:
        given = decoded(rule, given)
    for name in given if CODES in given else rule.moments:
        shape = zeros[name if name in zeros else CODES].shape
        if name not in given or np.shape(given[name]) != shape:
            raise ValueError(f"the state has no moments of shape {shape} at {_trees.name(path)}")
    if CODES in given:
        return {CODES: placed(given[CODES], zeros[CODES])}
    return assigned(rule, zeros, given, path)


def check_codes(given: Mapping[str, Array], path: Path) -> None:
    if CODES in given and given[CODES].dtype != jnp.uint16:
        raise ValueError(
            f"the 8-bit codes at {_trees.name(path)} have been cast, which spoils them"
        )


def _with_scalars(fresh: State, link: Direction, saved: Mapping[str, Any]) -> State:
    count = jnp.array(saved["count"], jnp.int32)
    state = fresh._replace(count=placed(count, fresh.count))
    if fresh.plateau is not None and saved.get("plateau"):
        plateau = plateau_state(fresh.plateau, fields_of(saved["plateau"]) or {})
        state = state._replace(plateau=plateau)
    if fresh.last_rate is not None:
        rate = saved.get("last_rate")
        rate = link.rate(jnp.maximum(count - 1, 0), state.plateau) if rate is None else rate
        state = state._replace(last_rate=placed(rate, fresh.last_rate))
    if fresh.missed is not None and np.shape(saved.get("missed", ())) == fresh.missed.shape:
        state = state._replace(missed=placed(saved["missed"], fresh.missed))
    if fresh.tallies is not None:
        tallies = {name: placed(saved["tallies"][name], x) for name, x in fresh.tallies.items()}
        state = state._replace(tallies=tallies)
    if fresh.log_products is not None:
        like = fresh.log_products
        products = _log_products(link, saved.get("log_products"), count, like.shape)
        state = state._replace(log_products=placed(products, like))
    return state


def _log_products(link: Direction, saved: Any, count: Array, shape: tuple[int, ...]) -> Array:
    """The saved products of the decay rates if they fit, and else those of `count` steps."""
    names = scalars.with_products(link.rule, link.hyperparameters)
    if isinstance(saved, Mapping):
        # Format 1 held them by name.
        saved = np.stack([saved[name] for name in names]) if saved.keys() >= {*names} else None
    if np.shape(saved) not in (shape, shape[:2]):
        used = dict(link.hyperparameters)
        is_nadam = link.rule.function in (arithmetic.nadam, variants.rooted_nadam)
        if is_nadam and isinstance(used["mu"], jax.tree_util.Partial):
            # optax's Nadam has no momentum schedule: its m was averaged with b1 itself.
            used["mu"] = used["mu"].args[0]

        def advance(n: Array, products: Array) -> Array | None:
            return scalars.evaluate(link.rule, used, n, n, products)[1]

        saved = jax.lax.fori_loop(jnp.zeros_like(count), count, advance, jnp.zeros(shape[:2]))
    # torch's ports have them for each leaf.
    return jnp.broadcast_to(jnp.expand_dims(saved, range(np.ndim(saved), len(shape))), shape)
