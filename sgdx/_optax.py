"""`optax` and `optax.contrib`, for the names that a later release of optax may drop.

Such a name reads as an empty record, which no state is an instance of, so sgdx still imports.
"""

import inspect
import warnings
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import optax as optax
from optax import contrib as contrib


class _Dropped(NamedTuple):
    pass


class Lenient:
    """A module in which every name can be read."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        if name in vars(self._module):
            return vars(self._module)[name]
        # sgdx reads this name, not the user, who should not be warned that it is deprecated.
        with warnings.catch_warnings(action="ignore"):
            return getattr(self._module, name, type(name, (_Dropped,), {"__slots__": ()}))


def is_dropped(x: object) -> bool:
    """Whether this stands for a dropped name, or is a function that wraps one."""
    x = inspect.unwrap(x) if inspect.isfunction(x) else x
    return isinstance(x, type) and _Dropped in x.__bases__


if not TYPE_CHECKING:
    optax, contrib = Lenient(optax), Lenient(contrib)
