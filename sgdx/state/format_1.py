"""Reading the states of sgdx 0.1, whose 16-bit moments were integer codes. See docs/state.md."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.optimizer import init_with_origins
from sgdx.links.rounding import RoundingState
from sgdx.rules.rule import Rule
from sgdx.state import format as current
from sgdx.state.rounding import from_bits
from sgdx.state.storage import CODES, has_codes, is_signed


class PlateauState(NamedTuple):
    """`best` is negated in "max" mode."""

    scale: Any
    best: Any
    failures: Any
    cooldown_left: Any


class State(NamedTuple):
    count: Any  # type: ignore[assignment]
    moments: Any
    log_products: Any
    learning_rate: Any
    plateau: Any


class DirectionState(NamedTuple):
    count: Any  # type: ignore[assignment]
    moments: Any
    log_products: Any


class Unpickler(pickle.Unpickler):
    """`Unpickler(file).load()` reads a pickled state of sgdx 0.1, for `convert_state`."""

    def find_class(self, module: str, name: str) -> Any:
        known = {x.__name__: x for x in (State, DirectionState, PlateauState, RoundingState)}
        is_ours = module.startswith("sgdx._") and name in known
        return known[name] if is_ours else super().find_class(module, name)


def unpacked(rule: Rule, words: Mapping[str, Array]) -> dict[str, Array]:
    """One leaf's moments as floats."""
    names = list(rule.moments)
    if has_codes(rule) and list(words) == names[:1] and words[names[0]].dtype == jnp.uint16:
        bits = jnp.asarray(words[names[0]]).astype(jnp.uint32)
        second, level = from_bits(bits >> 6 << 21), (bits & 31).astype(jnp.float32)
        scale = jnp.sqrt(second) if rule.moments[names[1]] == "square" else second
        magnitude = scale * (level / (31.25 - level))
        return {names[0]: jnp.where(bits & 32, -magnitude, magnitude), names[1]: second}
    moments = {}
    for name, word in words.items():
        if _trees.is_trainable(word):
            moments[name] = word
            continue
        bits = jnp.asarray(word).astype(jnp.uint32)
        codes = (bits >> 16, bits & 0xFFFF) if word.dtype == jnp.uint32 else (bits,)
        for own, code in zip(names[names.index(name) :], codes, strict=False):
            # A square or a peak had no sign bit.
            moments[own] = from_bits(code << (16 if is_signed(rule.moments[own]) else 15))
    return moments


def template(optimizer: Any, params: PyTree) -> Any:
    """A tree with the leaves of `optimizer.init(params)` in sgdx 0.1, in their order.

    It is for a checkpoint that stores leaves without names, as Equinox's does.
    """
    fresh, origins = init_with_origins(optimizer, params)

    def as_before(state: Any) -> Any:
        plateau = PlateauState(jnp.zeros(()), jnp.zeros(()), jnp.int32(0), jnp.int32(0))
        if not isinstance(state, current.State):
            return plateau if isinstance(state, current.PlateauState) else state
        _, settings, weights = origins[id(state)]
        leaves, treedef = _trees.flatten(weights)
        words = [
            _words(settings.rule, settings.first_moments(w, ())) if _trees.is_trainable(w) else {}
            for w in leaves
        ]
        moments = {
            x: treedef.unflatten([own.get(x) for own in words]) for x in settings.rule.moments
        }
        products = {name: jnp.zeros(2) for name in settings.rule.decays}
        shared = state.count, {settings.rule.name: moments}, products
        return (
            DirectionState(*shared)
            if state.last_rate is None
            else State(*shared, state.last_rate, plateau)
        )

    kinds = (current.State, current.PlateauState)
    return jax.tree.map(as_before, fresh, is_leaf=lambda x: isinstance(x, kinds))


def _words(rule: Rule, stored: dict[str, Array]) -> dict[str, Array]:
    names = list(rule.moments)
    if CODES in stored:
        return {names[0]: stored[CODES]}
    if all(x.dtype != jnp.bfloat16 for x in stored.values()):
        return stored
    pairs = [names[i : i + 2] for i in range(0, len(names), 2)]
    return {pair[0]: stored[pair[0]].astype(f"uint{16 * len(pair)}") for pair in pairs}
