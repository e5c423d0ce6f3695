"""Carrying on a run from optax's state, or from ours in another precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _hyperparameters, _rules, _state, _trees
from sgdx._leaf import working_dtype
from sgdx._optimizer import Direction, PyTree
from sgdx._optimizers import sgd
from sgdx._recipe import Recipe
from sgdx._rounding import Noise, salt, step_key
from sgdx._state import DirectionState, State
from sgdx._storage import Word

# For each kind of optax state, our names for its fields. A rule picks those that it has.
_OPTAX_FIELDS: dict[str, dict[str, tuple[str, ...]]] = {
    "TraceState": {"trace": ("v",)},
    "ScaleByRssState": {"sum_of_squares": ("G",)},
    "ScaleByAdaDeltaState": {"e_g": ("E",), "e_x": ("D",)},
    "ScaleByRmsState": {"nu": ("E",)},
    "ScaleByRmsWithCountState": {"nu": ("E",)},
    "ScaleByAdamState": {"mu": ("m",), "nu": ("v", "u")},
    "ScaleByAmsgradState": {"mu": ("m",), "nu": ("v",), "nu_max": ("v_max",)},
    "ScaleByLionState": {"mu": ("m",)},
}


def convert_state(state: Any, optimizer: Direction, params: PyTree) -> Any:
    """A state for `optimizer` that carries on from `state`, with its moments and step count.

    `state` is that of the same rule, from optax or from sgdx in any precision. optax keeps no count
    for a rule that needs none, and such a state starts at step 0. Its Adam, Adamax, Nadam and
    RAdam share one kind of state, so it is for you to name the right one.

    >>> w = jnp.ones(3)
    >>> state, w = sgdx.adam().step(w, sgdx.adam().init(w), w)
    >>> print(convert_state(state, sgdx.adam(state_precision="8bit"), w).count)
    1
    """
    if not isinstance(optimizer, Direction):
        raise TypeError("call convert_state(state, optimizer, params) with an sgdx optimizer")
    recipe, fresh = optimizer.settings.recipe, optimizer.init(params)
    if isinstance(state, State | DirectionState):
        moments = optimizer.moments(state)
        shared = set(state._fields) & set(fresh._fields) - {"moments"}
        fresh = fresh._replace(**jax.tree.map(jnp.copy, {k: getattr(state, k) for k in shared}))
    else:
        fresh = _after(recipe, fresh, _optax_count(state))
        moments = _optax_moments(state, optimizer, fresh)

    weights, treedef = _trees.flatten(params)
    by_leaf = {name: _trees.align(x, treedef, "state", "params") for name, x in moments.items()}
    stored: list[_state.Stored] = [{} for _ in weights]
    for i, (path, w) in enumerate(zip(_trees.paths(treedef), weights, strict=True)):
        if _trees.is_trainable(w):
            values = {name: leaves[i] for name, leaves in by_leaf.items()}
            if any(x is None or np.shape(x) != np.shape(w) for x in values.values()):
                raise ValueError(
                    f"the state has no moments of shape {np.shape(w)} at {_trees.name(path)}"
                )
            stored[i] = _encode(recipe.words(w, path), values, fresh.count, salt("/".join(path)))
    return fresh._replace(moments={recipe.rule.name: _state.join(recipe.rule, stored, treedef)})


@jax.jit(static_argnums=0)
def _encode(words: tuple[Word, ...], values: Any, count: Array, leaf: Array) -> _state.Stored:
    def encode(word: Word) -> Array:
        new = [values[name] for name in word.names]
        return word.encode(new, new, Noise(step_key(count) ^ leaf ^ salt("convert"), new[0].shape))

    return {word.names[0]: encode(word) for word in words}


def _links(state: Any) -> list[Any]:
    """The states of the transformations in a chain, through wrappers that keep the tree whole."""
    if type(state) in (tuple, list):
        return [link for part in state for link in _links(part)]
    return _links(state.inner_state) if hasattr(state, "inner_state") else [state]


def _optax_count(state: Any) -> Array:
    counts = [x.count for x in [*_links(state), state] if "count" in getattr(x, "_fields", ())]
    return jnp.array(counts[0] if counts else 0, jnp.int32)


def _after(recipe: Recipe, state: Any, count: Array) -> Any:
    """A fresh state with the scalars of one that has taken `count` steps."""
    used = dict(recipe.hyperparameters)
    if recipe.rule == _rules.NADAM:
        # optax's Nadam has no momentum schedule: its m was averaged with b1 itself.
        used["mu"] = used["mu"].args[0]
    log_products = _hyperparameters.log_products_after(recipe.rule, used, count)
    state = state._replace(count=count, log_products=log_products)
    if isinstance(state, State):
        state = state._replace(
            learning_rate=recipe.rate(jnp.maximum(count - 1, 0), state.plateau).copy()
        )
    return state


def _optax_moments(state: Any, optimizer: Direction, fresh: Any) -> dict[str, Any]:
    rule = optimizer.settings.recipe.rule
    found = []
    for link in _links(state):
        if type(link).__name__ in _OPTAX_FIELDS:
            for field, names in _OPTAX_FIELDS[type(link).__name__].items():
                name = next((name for name in names if name in rule.moments), names[0])
                found.append((name, getattr(link, field)))
        elif getattr(link, "_fields", None) not in ((), ("count",)):
            raise TypeError(
                f"cannot convert a {type(link).__name__}; pass the state of one optax optimizer"
            )
    if sorted(name for name, _ in found) != sorted(rule.moments):
        raise ValueError(
            f"the optax state holds the moments {[name for name, _ in found]}, but the optimizer "
            f"is {rule.name}, with the moments {list(rule.moments)}"
        )
    if rule in (_rules.MOMENTUM, _rules.NESTEROV):
        return {"v": _velocity(found[0][1], optimizer, fresh.learning_rate)}
    moments = dict(found)
    if moments.keys() == {"E", "v"}:
        # optax's RMSprop keeps its velocity after the rate, and so with the opposite sign.
        moments["v"] = jax.tree.map(jnp.negative, moments["v"])
    return moments


def _velocity(trace: PyTree, optimizer: Direction, rate: Array) -> PyTree:
    """optax's trace times each leaf's rate, which our velocity has inside it."""
    descent = sgd(rate, multipliers=optimizer.settings.multipliers)
    ascent = jax.tree.map(lambda x: -x.astype(working_dtype(x)), trace)
    return descent.update(ascent, descent.init(ascent), ascent)[0]
