"""Splits a user's model into weights to train, other arrays, and settings, and joins it again."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr

from sgdx import _frameworks
from sgdx._frameworks import is_equinox_state, is_in_batch_stats, is_nnx_param, is_nnx_variable
from sgdx._trees import PyTree, is_trainable

T = TypeVar("T")
Changes = dict[str, Array]  # new values of a model's arrays, by path

ARGUMENT_ORDER = "order of the arguments is loss, params, data, optimizer"


class Model(NamedTuple):
    """The arrays of a model. The first two are trees like `params`, with None for other leaves."""

    weights: PyTree
    fixed: PyTree  # the arrays that are not trained; NNX keeps its running statistics here
    model_state: PyTree

    @property
    def statistics(self) -> tuple[PyTree, PyTree]:
        """All but the weights: running statistics, and any counters, random keys and constants."""
        return self.fixed, self.model_state

    def updated(self, changes: Changes, model_state: PyTree) -> "Model":
        """The model after a forward pass that made these changes and returned this state."""
        arrays = self.weights, self.fixed
        if changes:
            arrays = jax.tree.map_with_path(lambda at, x: changes.get(keystr(at[1:]), x), arrays)
        return Model(*arrays, model_state)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A model without its arrays. It is hashable, so it can be static under `jit`."""

    tree: Any  # a PyTreeDef whose leaves are arrays, settings, and whole NNX variables
    settings: tuple[object, ...]
    ties: tuple[tuple[int, int], ...]  # for a shared NNX variable, a later position and its first
    mutable: bool  # whether it has NNX variables, which a forward pass may assign to

    def join(self, model: Model) -> PyTree:
        """The user's `params`. It is made of new objects, so changing it leaves `model` alone."""
        weights, fixed = jax.tree.map(lambda x: x, (model.weights, model.fixed))
        slots = self.tree.flatten_up_to(weights), self.tree.flatten_up_to(fixed), self.settings
        nodes = [next((x for x in s if x is not None), None) for s in zip(*slots, strict=True)]
        for later, first in self.ties:
            nodes[later] = nodes[first]
        return self.tree.unflatten(nodes)

    def for_inference(self, model: Model) -> PyTree:
        """As `join`, with NNX modules in `eval()` mode."""
        params = self.join(model)
        _frameworks.set_eval_mode(params)
        return params

    def call(self, function: Callable[[PyTree], T], model: Model) -> tuple[T, Changes]:
        """`function(params)`, and the values that it assigned to the model's variables."""
        params = self.join(model)
        if not self.mutable:
            return function(params), {}
        before = _arrays(params)
        result = function(params)
        after = _arrays(params)
        if unmatched := before.keys() ^ after.keys():
            raise TypeError(
                f"the loss added or removed params{keystr(min(unmatched, key=str))}, which fit "
                "cannot carry from step to step; create every variable before training"
            )
        changed = [path for path in before if after[path] is not before[path]]
        return result, {keystr(path): _checked(path, before[path], after[path]) for path in changed}


def split(params: PyTree, model_state: PyTree = None) -> tuple[Model, Skeleton]:
    """A model's arrays, and everything else in it."""
    params = _numbers_to_arrays(params)
    pairs, tree = jax.tree.flatten_with_path(params, _stays_whole)
    weights, fixed, settings = ([None] * len(pairs) for _ in range(3))
    first_positions: dict[int, int] = {}  # of each NNX variable, by its id
    ties = []
    for i, (path, node) in enumerate(pairs):
        if is_nnx_variable(node) and first_positions.setdefault(id(node), i) != i:
            ties.append((i, first_positions[id(node)]))
        elif is_nnx_variable(node):
            trained = is_nnx_param(node) and all(map(_is_weight, jax.tree.leaves(node)))
            (weights if trained else fixed)[i] = node
        elif _is_weight(node) and not is_in_batch_stats(path):
            weights[i] = node
        elif _is_array(node) or is_equinox_state(node):
            fixed[i] = node
        else:
            settings[i] = node
    if not jax.tree.leaves(weights):
        raise TypeError(
            f"params has no floating-point array to train, got {params!r:.80}. The {ARGUMENT_ORDER}"
        )
    model = Model(jax.tree.unflatten(tree, weights), jax.tree.unflatten(tree, fixed), model_state)
    return model, Skeleton(tree, tuple(settings), tuple(ties), mutable=bool(first_positions))


def refuse_state_in_params(model: Model) -> None:
    """Linen and Equinox return their new state, so inside `params` it would never change."""
    for path, node in jax.tree.leaves_with_path(model.fixed, _stays_whole):
        if is_equinox_state(node) or (is_in_batch_stats(path) and not is_nnx_variable(node)):
            raise TypeError(
                f"params{keystr(path)} is the model's state, which would never be updated there. "
                "Pass it as model_state=, with a loss(params, batch, model_state) that returns "
                "(value, new_model_state)"
            )


def _stays_whole(node: object) -> bool:
    return is_nnx_variable(node) or is_equinox_state(node)


def _numbers_to_arrays(params: PyTree) -> PyTree:
    """A Python float is a weight, as for `jax.grad`, except in Equinox, where it is a setting."""
    converted: dict[int, object] = {}  # so that a shared variable stays one object

    def convert(path: KeyPath, x: object) -> object:
        if is_nnx_variable(x):
            if id(x) not in converted:
                leaf = (lambda value: convert(path, value)) if is_nnx_param(x) else _as_array
                converted[id(x)] = jax.tree.map(leaf, x)
            return converted[id(x)]
        if type(x) is int:
            raise TypeError(
                f"params{keystr(path)} is the int {x}, which has no gradient. Write {x}.0 to "
                f"train it, np.int32({x}) to keep it fixed, or let the loss close over it"
            )
        if isinstance(x, jax.Ref):
            raise TypeError(f"params{keystr(path)} is a jax.Ref; pass its value, ref[...]")
        return jnp.asarray(x) if isinstance(x, float | complex) else x

    return jax.tree.map_with_path(
        convert, params, is_leaf=lambda x: is_nnx_variable(x) or _frameworks.is_equinox_module(x)
    )


def _arrays(params: PyTree) -> dict[KeyPath, Array]:
    """The arrays that are carried from step to step, by path."""
    pairs = jax.tree.leaves_with_path(params, _frameworks.is_nnx_intermediate)
    return {path: x for path, x in pairs if _is_array(x)}


def _checked(path: KeyPath, old: Array, new: Array) -> Array:
    if _is_weight(old) and not _frameworks.is_boxed(path):
        raise TypeError(
            f"the loss assigned to params{keystr(path)}, a bare array that fit takes for a weight; "
            "wrap it in nnx.Variable if it is state, or in nnx.Param if it is a weight"
        )
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise TypeError(
            f"the loss changed params{keystr(path)} from {jax.typeof(old)} to {jax.typeof(new)}; "
            "fit can carry a variable only if it keeps its shape and dtype"
        )
    return new


def _as_array(leaf: object) -> object:
    return leaf if _is_array(leaf) else jnp.asarray(leaf)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic)


def _is_weight(leaf: object) -> bool:
    return _is_array(leaf) and is_trainable(leaf)
