"""How Flax and Equinox mark the parts of a model.

Neither library is imported here: until the user imports one, no object can be of its classes.
"""

import sys

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from sgdx._trees import Path, PyTree


def unboxed(path: Path) -> Path:
    """The path without the final "value" that a Flax box, such as `nnx.Param`, adds to it."""
    return path[:-1] if path[-1:] == ("value",) else path


def is_boxed(keys: KeyPath) -> bool:
    """Whether these keys lead into a Flax box. A dict's entry named "value" does not count."""
    return keys[-1:] == (GetAttrKey("value"),)


def is_box(node: object) -> bool:
    """Whether this is an NNX variable or one of Linen's boxes, such as `nn.Partitioned`."""
    return is_nnx_variable(node) or _is_instance(node, "flax.core.meta", "AxisMetadata")


def is_in_batch_stats(keys: KeyPath) -> bool:
    """Whether these keys lead into Linen's collection of running statistics."""
    return any(key in (DictKey("batch_stats"), GetAttrKey("batch_stats")) for key in keys)


def is_nnx_variable(node: object) -> bool:
    """Whether this is an NNX variable: a box that a forward pass may assign to."""
    return _is_instance(node, "flax.nnx", "Variable")


def is_nnx_param(node: object) -> bool:
    return _is_instance(node, "flax.nnx", "Param")


def is_nnx_intermediate(node: object) -> bool:
    """Whether this is an output of one forward pass, as `sow` records it."""
    return _is_instance(node, "flax.nnx", "Intermediate")


def set_eval_mode(model: PyTree) -> None:
    """Call `eval()` on the NNX modules in a tree. Other models keep no mode of their own."""

    def is_module(node: object) -> bool:
        return _is_instance(node, "flax.nnx", "Module")

    for node in jax.tree.leaves(model, is_module):
        if is_module(node):
            node.eval()


def is_equinox_module(node: object) -> bool:
    """Whether this is an Equinox module, in which a Python number is a setting and not a weight."""
    return _is_instance(node, "equinox", "Module")


def is_equinox_state(node: object) -> bool:
    return _is_instance(node, "equinox.nn", "State")


def is_equinox_layer(node: object) -> bool:
    """Whether this is a layer of `equinox.nn`, or of a subclass, that has a `weight`."""
    from_equinox = any(cls.__module__.startswith("equinox.nn.") for cls in type(node).__mro__)
    return from_equinox and hasattr(node, "weight")


def _is_instance(node: object, module: str, name: str) -> bool:
    return issubclass(type(node), getattr(sys.modules.get(module), name, ()))
