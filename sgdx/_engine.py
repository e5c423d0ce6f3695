"""Lifts a rule on one array to a compiled step on a tree."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx import _hyperparameters, _state, _storage, _trees
from sgdx._hyperparameters import value_at
from sgdx._leaf import Leaf, Output, Step, narrowed, working_dtype
from sgdx._moments import Moments
from sgdx._plateau import Plateau
from sgdx._recipe import Recipe
from sgdx._rounding import leaf_salts, step_key
from sgdx._rule import Rule, call
from sgdx._transformation import Bundle
from sgdx._trees import is_16_bit


def _tick(recipe: Recipe, state: Any, value: Any, output: Output) -> tuple[Step, Any]:
    """All that is worked out once a step, and the state with its scalars moved on."""
    values, log_products = recipe.values(state)
    count = state.count
    state = state._replace(count=optax.safe_increment(count), log_products=log_products)
    if output == "direction":
        values["lr"] = _hyperparameters.as_float(-1)
    else:
        if isinstance(recipe.learning_rate, Plateau):
            state = state._replace(plateau=recipe.learning_rate.observe(state.plateau, value))
        values["lr"] = recipe.rate(count, state.plateau)
        state = state._replace(learning_rate=values["lr"].astype(state.learning_rate.dtype))
    decay = recipe.weight_decay
    decay = None if decay is None else value_at(decay, count, "weight_decay")
    return Step(recipe, values, decay, step_key(count), output), state


@jax.jit(static_argnames=("treedef", "decayed", "output"))
def advance(
    bundle: Bundle,
    state: Any,
    grads: list[Any],
    weights: list[Any],
    multipliers: list[Any],
    ids: list[Any],
    value: Any,
    treedef: Any,
    decayed: tuple[bool, ...],
    output: Output,
) -> tuple[Any, list[Array | None]]:
    """The new state, and an output for each leaf that has a gradient."""
    recipe: Recipe = bundle.unpack()
    step, state = _tick(recipe, state, value, output)
    # Jitted again so that it is traced once a shape, not once a leaf.
    advance_leaf = jax.jit(lambda *args: step.advance(*args), static_argnums=(2, 3))
    stored = _state.split(recipe.rule, state, treedef)
    outputs: list[Array | None] = [None] * len(stored)
    for i, path in enumerate(_trees.paths(treedef)):
        if grads[i] is not None:
            leaf = Leaf(grads[i], stored[i], weights[i], multipliers[i], ids[i])
            words = _words_of(recipe, leaf, path)
            _check_gradient(leaf, words, path)
            if leaf.w is None:
                _check_without_weight(recipe, leaf, path, output)
            stored[i], outputs[i] = advance_leaf(leaf, leaf_salts(path), words, decayed[i])
    moments = {recipe.rule.name: _state.join(recipe.rule, stored, treedef)}
    return state._replace(moments=moments), outputs


def _words_of(recipe: Recipe, leaf: Leaf, path: _trees.Path) -> tuple[_storage.Word, ...]:
    words = _storage.layout_of(recipe.rule, leaf.stored)
    if words is None or (recipe.precision != "auto" and words != recipe.words(leaf.dtype, path)):
        found = {name: str(x.dtype) for name, x in leaf.stored.items()}
        raise ValueError(
            f"the state holds {found or 'nothing'} for {_trees.name(path)}, which is not "
            f"state_precision={recipe.precision!r}; sgdx.convert_state changes a state's precision"
        )
    return words


def _check_gradient(leaf: Leaf, words: tuple[_storage.Word, ...], path: _trees.Path) -> None:
    arrays = [x for x in (leaf.w, *leaf.stored.values()) if x is not None]
    if not arrays:
        return
    shape, where = arrays[0].shape, _trees.name(path)
    if arrays[-1].shape != shape:
        raise ValueError(
            f"the weight at {where} has shape {shape}, but its state has shape {arrays[-1].shape}"
        )
    needed = shape if leaf.ids is None else leaf.ids.shape + shape[1:]
    if leaf.g.shape != needed:
        raise ValueError(
            f"the gradient at {where} has shape {leaf.g.shape}, but the weight has shape {shape}"
            + ("" if leaf.ids is None else f", so one row per id makes {needed}")
        )
    signed = [word.dtype for word in words if _storage.is_signed(word.kinds[0])]
    dtypes = signed if leaf.w is None else [leaf.w.dtype]
    if jnp.iscomplexobj(leaf.g) and any(dtype.kind != "c" for dtype in dtypes):
        raise TypeError(f"the gradient at {where} is complex, but the weight is real")


def _check_without_weight(recipe: Recipe, leaf: Leaf, path: _trees.Path, output: Output) -> None:
    packed = any(not _trees.is_trainable(x) for x in leaf.stored.values())
    is_narrow = is_16_bit(leaf.g.dtype) or (packed and recipe.precision == "auto")
    if is_narrow and output == "update":
        reason = f"rounding the 16-bit update at {_trees.name(path)}"
    elif recipe.weight_decay is not None:
        reason = "weight_decay"
    elif "w" in inspect.signature(recipe.rule.function).parameters:
        reason = recipe.rule.name
    else:
        return
    raise ValueError(f"{reason} needs the weights: call update(grads, state, params)")


def decode(rule: Rule, stored: _state.Stored) -> Moments | None:
    """A leaf's moments as floating-point arrays; None for a leaf that has none."""
    words = _storage.layout_of(rule, stored)
    if not words:
        return None
    floats = [word.dtype for word in words if isinstance(word, _storage.Exact)]
    dtype = max(floats, key=lambda dtype: dtype.itemsize, default=jnp.float32)
    return Moments(words, stored, dtype)


@jax.jit(static_argnames=("rule", "treedef"))
def moments(rule: Rule, state: Any, treedef: Any) -> dict[str, Any]:
    decoded = [decode(rule, stored) for stored in _state.split(rule, state, treedef)]
    return _state.join(rule, [{} if s is None else vars(s) for s in decoded], treedef)


@jax.jit(static_argnames="treedef")
def iterates(bundle: Bundle, state: Any, weights: list[Any], treedef: Any) -> list[Array | None]:
    """The rule's own iterate for each weight."""
    recipe: Recipe = bundle.unpack()
    values, _ = recipe.values(state)

    def iterate(w: Array, stored: _state.Stored) -> Array:
        assert recipe.rule.iterate is not None
        dtype, s = working_dtype(w), decode(recipe.rule, stored)
        point = call(recipe.rule.iterate, w.astype(dtype), s, **narrowed(values, dtype))
        return point.astype(w.dtype)

    pairs = zip(weights, _state.split(recipe.rule, state, treedef), strict=True)
    return [None if w is None else iterate(w, stored) for w, stored in pairs]
