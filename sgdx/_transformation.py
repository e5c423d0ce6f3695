"""optax transformations that compare, hash and pickle by their settings."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
import optax


def is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.number | np.ndarray | jax.Array) and type(x) is not bool


def has_hash(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


class _ByValue:
    """Compares by value where the object has a hash, and by identity where it has none."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = value if has_hash(value) else ("id", id(value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """Any tree as an argument of `jit`: new numbers in it need no new compilation."""

    numbers: list[Any]
    others: tuple[_ByValue | None, ...] = dataclasses.field(metadata={"static": True})
    treedef: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, treedef = jax.tree.flatten(tree)
        others = tuple(None if is_number(x) else _ByValue(x) for x in leaves)
        return cls([x for x in leaves if is_number(x)], others, treedef)

    def unpack(self) -> Any:
        numbers = iter(self.numbers)
        return self.treedef.unflatten([x.value if x else next(numbers) for x in self.others])


class Transformation(optax.GradientTransformationExtraArgs):
    """The pair of a subclass's `_init` and `_update`, configured by a tree of `settings`."""

    settings: Any

    def __new__(cls, settings: Any = None) -> Self:
        # A tuple's items are fixed before it exists, so they find it through the closure.
        def init(params: Any) -> Any:
            """The state before the first step."""
            return self._init(params)

        def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
            """`(updates, state)`, where the updates are for `optax.apply_updates`."""
            return self._update(updates, state, params, **extra_args)

        self = tuple.__new__(cls, (init, update))
        self.settings = settings
        return self

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def _init(self, params: Any) -> Any:
        raise NotImplementedError

    def _update(self, updates: Any, state: Any, params: Any, **extra_args: Any) -> Any:
        raise NotImplementedError

    def _key(self) -> tuple[Any, ...]:
        leaves, treedef = jax.tree.flatten(self.settings)
        return type(self), treedef, tuple(map(_ByValue, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transformation) and self._key() == other._key()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.settings})"
