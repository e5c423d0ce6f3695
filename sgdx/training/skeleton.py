"""Sorts the leaves of a model into weights to train, other arrays, and settings.

This is the one file that knows how Flax and Equinox mark state. It imports neither.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, keystr

from sgdx._trees import is_trainable

Changes = dict[str, jax.Array]  # new values of a model's arrays, by path


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A model without its arrays: hashable, so that it can be a static argument."""

    tree: Any  # its leaves are arrays, settings, and whole NNX variables
    settings: tuple[Any, ...]
    ties: tuple[tuple[int, int], ...]  # (repeat, first) places of each shared NNX variable
    mutable: bool  # whether it has NNX variables, which a forward pass assigns to

    def join(self, weights: Any, fixed: Any) -> Any:
        """The model, made of new objects, so that changing it leaves the arguments alone."""
        weights, fixed = jax.tree.map(lambda x: x, (weights, fixed))
        slots = self.tree.flatten_up_to(weights), self.tree.flatten_up_to(fixed), self.settings
        nodes = [next((x for x in s if x is not None), None) for s in zip(*slots, strict=True)]
        for repeat, first in self.ties:
            nodes[repeat] = nodes[first]
        return self.tree.unflatten(nodes)

    def for_inference(self, weights: Any, fixed: Any) -> Any:
        """As `join`, with NNX modules in `eval()` mode."""
        model = self.join(weights, fixed)
        is_module = _instance_test("flax.nnx", "Module")
        for module in filter(is_module, jax.tree.leaves(model, is_leaf=is_module)):
            module.eval()
        return model

    def call(self, function: Callable[[Any], Any], weights: Any, fixed: Any) -> tuple[Any, Changes]:
        """`function(model)`, and what it assigned to the model's variables."""
        model = self.join(weights, fixed)
        if not self.mutable:
            return function(model), {}
        before = _arrays(model)
        result = function(model)
        after = _arrays(model)
        if strangers := before.keys() ^ after.keys():
            raise TypeError(
                f"the loss added or removed params{keystr(min(strangers, key=str))}, which fit "
                "cannot carry from step to step; create every variable before training"
            )
        changed = [path for path in before if after[path] is not before[path]]
        return result, {keystr(path): _checked(path, before[path], after[path]) for path in changed}


def apply_changes(tree: Any, changes: Changes) -> Any:
    if not changes:
        return tree
    return jax.tree.map_with_path(lambda path, x: changes.get(keystr(path), x), tree)


def split(params: Any) -> tuple[Any, Any, Skeleton]:
    """The weights, the other arrays (each tree has None elsewhere), and the rest."""
    is_variable = _instance_test("flax.nnx", "Variable")
    is_param = _instance_test("flax.nnx", "Param")
    is_state = _instance_test("equinox.nn", "State")
    params = _numbers_to_arrays(params)
    pairs, tree = jax.tree.flatten_with_path(params, lambda x: is_variable(x) or is_state(x))
    weights, fixed, settings = ([None] * len(pairs) for _ in range(3))
    firsts: dict[int, int] = {}
    ties = []
    for place, (path, node) in enumerate(pairs):
        if is_variable(node) and firsts.setdefault(id(node), place) != place:
            ties.append((place, firsts[id(node)]))
        elif is_variable(node):
            trained = is_param(node) and all(map(_is_weight, jax.tree.leaves(node)))
            (weights if trained else fixed)[place] = node
        elif _is_weight(node) and not _in_batch_stats(path):
            weights[place] = node
        elif _is_array(node) or is_state(node):
            fixed[place] = node
        else:
            settings[place] = node
    if not jax.tree.leaves(weights):
        raise TypeError(
            f"params has no floating-point array to train, got {params!r:.80}. The order of the "
            "arguments is loss, params, data, optimizer"
        )
    skeleton = Skeleton(tree, tuple(settings), tuple(ties), mutable=bool(firsts))
    return jax.tree.unflatten(tree, weights), jax.tree.unflatten(tree, fixed), skeleton


def refuse_stranded_state(fixed: Any) -> None:
    """Linen and Equinox return their new state, so inside `params` it would never change."""
    is_variable = _instance_test("flax.nnx", "Variable")
    is_state = _instance_test("equinox.nn", "State")
    for path, node in jax.tree.leaves_with_path(fixed, lambda x: is_variable(x) or is_state(x)):
        if is_state(node) or (_in_batch_stats(path) and not is_variable(node)):
            raise TypeError(
                f"params{keystr(path)} is the model's state, which would never be updated there. "
                "Pass it as model_state=, with a loss(params, batch, model_state) that returns "
                "(value, new_model_state)"
            )


def _numbers_to_arrays(params: Any) -> Any:
    """A Python float is a weight, as for jax.grad, except in Equinox, where it is a setting."""
    is_variable = _instance_test("flax.nnx", "Variable")
    is_param = _instance_test("flax.nnx", "Param")
    is_equinox = _instance_test("equinox", "Module")
    converted: dict[int, Any] = {}  # so that a shared variable stays one object

    def convert(path: Any, x: Any) -> Any:
        if is_variable(x):
            if id(x) not in converted:
                leaf = (lambda value: convert(path, value)) if is_param(x) else _state_leaf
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
        convert, params, is_leaf=lambda x: is_variable(x) or is_equinox(x)
    )


def _state_leaf(x: Any) -> Any:
    return x if _is_array(x) else jnp.asarray(x)


def _arrays(model: Any) -> dict[Any, Any]:
    # What `sow` records is an output of one pass, and need not be carried.
    is_output = _instance_test("flax.nnx", "Intermediate")
    return {path: x for path, x in jax.tree.leaves_with_path(model, is_output) if _is_array(x)}


def _checked(path: Any, old: Any, new: Any) -> jax.Array:
    if _is_weight(old) and path[-1] != GetAttrKey("value"):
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


def _instance_test(module: str, name: str) -> Callable[[Any], bool]:
    """`isinstance` for a class of an optional library. Unless imported, it has no instances."""
    kind = getattr(sys.modules.get(module), name, ())
    return lambda x: issubclass(type(x), kind)


def _in_batch_stats(path: Any) -> bool:
    return any(key in (DictKey("batch_stats"), GetAttrKey("batch_stats")) for key in path)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_weight(leaf: Any) -> bool:
    return _is_array(leaf) and is_trainable(leaf)
