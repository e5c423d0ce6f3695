"""Reading the states of sgdx 0.1, whose 16-bit moments were integer codes. See docs/state.md."""

import pickle
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.convert.format_2 import as_before
from sgdx.convert.unscaling import unscaled
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction
from sgdx.links.foreign import Transformation
from sgdx.links.rounding import RoundingState
from sgdx.rules.rule import Rule
from sgdx.state import format as current
from sgdx.state.rounding import from_bits
from sgdx.state.storage import CODES, has_codes, is_signed

__all__ = ["Unpickler", "template"]


class PlateauState(NamedTuple):
    """`best` is negated in "max" mode."""

    scale: Array
    best: Array
    failures: Array
    cooldown_left: Array


class State(NamedTuple):
    count: Array  # type: ignore[assignment]
    moments: PyTree
    log_products: PyTree
    learning_rate: Array
    plateau: PyTree


class DirectionState(NamedTuple):
    count: Array  # type: ignore[assignment]
    moments: PyTree
    log_products: PyTree


class Unpickler(pickle.Unpickler):
    """`Unpickler(file).load()` reads a pickled state of sgdx 0.1, for `convert_state`."""

    def find_class(self, module: str, name: str) -> object:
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


def template(optimizer: Transformation, params: PyTree) -> PyTree:
    """A tree with the leaves of `optimizer.init(params)` in sgdx 0.1, in their order.

    It is for a checkpoint that stores leaves without names, as Equinox's does. If the recipe
    uses the optax port, build it with the port's own chains and wrappers.
    """
    fresh = (as_before(optimizer) if isinstance(optimizer, Link) else optimizer).init(params)

    def in_format_1(state: PyTree) -> PyTree:
        plateau = PlateauState(jnp.zeros(()), jnp.zeros(()), jnp.int32(0), jnp.int32(0))
        if not isinstance(state, current.State):
            return plateau if isinstance(state, current.PlateauState) else state
        assert isinstance(state.made_by, Direction)
        rule, layout = state.made_by.rule, state.made_by.layout
        trees = layout.under_names(unscaled(state.moments))
        treedef = _trees.flatten(next(iter(trees.values()), None))[1]
        words = [
            _words(rule, stored) if stored else {} for stored in _trees.by_leaf(trees, treedef)
        ]
        moments = _trees.as_trees(words, treedef, rule.moments)
        products = {name: jnp.zeros(2) for name in rule.decays}
        shared = state.count, {rule.name: moments}, products
        return (
            DirectionState(*shared)
            if state.last_rate is None
            else State(*shared, state.last_rate, plateau)
        )

    kinds = (current.State, current.PlateauState)
    return jax.tree.map(in_format_1, fresh, is_leaf=lambda x: isinstance(x, kinds))


def _words(rule: Rule, stored: dict[str, Array]) -> dict[str, Array]:
    """A leaf's arrays as format 1 held them: narrow moments were integers, two to a word."""
    names = list(rule.moments)
    if CODES in stored:
        return {names[0]: stored[CODES]}
    if all(x.dtype != jnp.bfloat16 for x in stored.values()):
        return stored
    pairs = [names[i : i + 2] for i in range(0, len(names), 2)]
    return {pair[0]: stored[pair[0]].astype(f"uint{16 * len(pair)}") for pair in pairs}
