"""Any Python value as part of `jit`'s cache key, apart from the numbers in it that are traced."""

import contextlib
import inspect
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np
from jax.typing import ArrayLike

from sgdx._trees import PyTree, TreeDef

# How far to look into closures that hold closures, which may form a cycle.
DEEPEST_CLOSURE = 12
_SMALL_ARRAY = 2**16
_NUMBER = float | complex | np.inexact | np.ndarray | jax.Array | jax.ShapeDtypeStruct


def package_of(x: object) -> str:
    """The top-level package in which a function or a class, or else the object's class, is."""
    if isinstance(x, FunctionType):
        # `functools.wraps` copies `__module__`, so that may name another package.
        return str(x.__globals__.get("__name__")).partition(".")[0]
    return (x if isinstance(x, type) else type(x)).__module__.partition(".")[0]


def is_optax_closure(x: object) -> TypeGuard[FunctionType]:
    return inspect.isfunction(x) and package_of(x) == "optax"


def captured(function: FunctionType) -> list[object]:
    """The values that a function closes over, and its defaults."""
    found: list[object] = [function.__defaults__]
    for cell in function.__closure__ or ():
        # A variable that was never assigned has an empty cell.
        with contextlib.suppress(ValueError):
            found.append(cell.cell_contents)
    return found


class Static:
    """Any value as a static argument or a key: its leaves count by value, or else by identity.

    optax's transformations and schedules are closures. Those count by their code and by what they
    have captured, so that a recipe which is built again is not compiled again.
    """

    def __init__(self, value: Any, depth: int = 0) -> None:
        leaves, treedef = jax.tree.flatten(value)
        self.value, self._key = value, (treedef, *(self._key_of(x, depth) for x in leaves))
        self._hash = hash(self._key)

    @staticmethod
    def _key_of(leaf: object, depth: int) -> Hashable:
        if is_optax_closure(leaf) and depth < DEEPEST_CLOSURE:
            return leaf.__code__, Static(captured(leaf), depth + 1)
        if isinstance(leaf, np.ndarray) and leaf.size <= _SMALL_ARRAY:
            # It may be changed in place.
            return leaf.dtype, leaf.shape, leaf.tobytes()
        try:
            hash(leaf)
        except TypeError:
            return id(leaf)
        return id(leaf) if isinstance(leaf, jax.core.Tracer) else (type(leaf), leaf)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Static, (self.value,)

    def __repr__(self) -> str:
        return repr(self.value)


class Frame(NamedTuple):
    """A tree without its arrays and floats, so that new ones need no new compilation."""

    treedef: TreeDef
    others: Static

    @classmethod
    def of(cls, tree: PyTree) -> tuple["Frame", list[ArrayLike]]:
        """The frame, and the numbers that were taken out of it."""
        leaves, treedef = jax.tree.flatten(tree)
        numbers = [isinstance(x, _NUMBER) for x in leaves]
        others = {i: x for i, x in enumerate(leaves) if not numbers[i]}
        return cls(treedef, Static(others)), [x for i, x in enumerate(leaves) if numbers[i]]

    def fill(self, numbers: Sequence[ArrayLike]) -> Any:
        rest, others = iter(numbers), self.others.value
        places = range(self.treedef.num_leaves)
        return self.treedef.unflatten([others[i] if i in others else next(rest) for i in places])
