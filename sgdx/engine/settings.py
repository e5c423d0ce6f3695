"""A link's settings: frozen fields, each of which is declared to be traced or static.

The floats and arrays in a traced field are arguments of the compiled step, so new values need no
new compilation. A static field is part of the step's cache key.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import numpy as np

from sgdx import _static, _trees
from sgdx._static import Frame, Static
from sgdx._trees import PyTree

_LIBRARIES = ("jax", "jaxlib", "optax", "sgdx")
_DTYPES = ("builtins", "ml_dtypes", "numpy")
T = TypeVar("T")


def static(default: object = dataclasses.MISSING) -> Any:
    """Declares a static field. Any other field is traced."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(field_specifiers=(static, dataclasses.field))
class Settings:
    """Each subclass is a dataclass with fixed fields, by which it compares, hashes and pickles."""

    def __init_subclass__(cls) -> None:
        if taken := inspect.get_annotations(cls).keys() & {"count", "index", "init", "update"}:
            raise TypeError(f"a link is a tuple, so a field cannot be named {taken.pop()!r}")
        dataclasses.dataclass(cls, eq=False)
        jax.tree_util.register_static(cls)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and name in self._values():
            raise AttributeError(f"a link's settings are fixed; use link.changed({name}=...)")
        super().__setattr__(name, value)

    def _values(self, is_static: bool | None = None) -> dict[str, object]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        wanted = [x for x in fields if is_static in (None, x.metadata.get("static", False))]
        return {field.name: getattr(self, field.name) for field in wanted}

    def changed(self, **fields: object) -> Self:
        """A copy with other values in some fields. They are not checked again."""
        return _rebuilt(type(self), self._values() | fields)

    def recast(self, kind: type[T]) -> T:
        """The same settings in another class that has the same fields."""
        return _rebuilt(kind, self._values())

    @functools.cached_property
    def children(self) -> list[Self]:
        """The links in its traced fields."""
        leaves = jax.tree.leaves(self._values(is_static=False), is_leaf=_is_link)
        return list(filter(_is_link, leaves))

    def mapped(self, change: Callable[[Any], Any]) -> Any:
        """Apply `change` to each nested link, innermost first, and then to this one."""
        fields = _map_links(lambda child: child.mapped(change), self._values(is_static=False))
        return change(self.changed(**fields))

    @functools.cached_property
    def runs_user_code(self) -> bool:
        """Whether it holds a function or transformation that may read a user's variables."""
        return _is_user_code([*self._values().values()])

    @property
    def frame(self) -> tuple[Frame, list[jax.typing.ArrayLike]]:
        """Its static part and its traced numbers, which `from_frame` puts together again."""
        return Frame.of(_as_tree(self)) if self._is_editable else self._first_frame

    @functools.cached_property
    def _first_frame(self) -> tuple[Frame, list[jax.typing.ArrayLike]]:
        return Frame.of(_as_tree(self))

    @functools.cached_property
    def _is_editable(self) -> bool:
        """Whether it may hold a dict, list or array that its user edits between steps."""
        leaves = jax.tree.leaves(self._values(), is_leaf=_is_link)
        return (
            any(isinstance(x, dict | list) for x in self._values(is_static=True).values())
            or any(isinstance(x, np.ndarray) or _static.is_optax_closure(x) for x in leaves)
            or any(link._is_editable for link in self.children)
        )

    @functools.cached_property
    def _key(self) -> Static:
        return Static(_as_tree(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self._key == other._key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (type(self), self._values())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Tree:
    """A link as a pytree. The link itself has no leaves, so that frameworks leave it alone."""

    kind: type[Settings] = dataclasses.field(metadata={"static": True})
    static: Static = dataclasses.field(metadata={"static": True})
    traced: dict[str, object]


def _is_link(x: object) -> bool:
    return isinstance(x, Settings | _Tree)


def _map_links(change: Callable[[Any], object], tree: PyTree) -> Any:
    return jax.tree.map(lambda x: change(x) if _is_link(x) else x, tree, is_leaf=_is_link)


def _as_tree(link: Settings) -> _Tree:
    traced = _map_links(_as_tree, link._values(is_static=False))
    # A copy of the containers, which the user may change later.
    return _Tree(type(link), Static(jax.tree.map(lambda x: x, link._values(True))), traced)


def _from_tree(tree: _Tree) -> Settings:
    return _rebuilt(tree.kind, tree.static.value | _map_links(_from_tree, tree.traced))


def from_frame(frame: Frame, numbers: list[jax.Array]) -> Any:
    return _from_tree(frame.fill(numbers))


def _rebuilt(kind: type[T], fields: dict[str, object]) -> T:
    link = kind.__new__(kind)
    vars(link).update(fields)
    return link


def _is_user_code(tree: PyTree, depth: int = 0) -> bool:
    """Whether a tree holds such code, perhaps inside the closures and objects of optax."""

    def is_code(x: object) -> bool:
        return _trees.is_function(x) or (hasattr(x, "init") and hasattr(x, "update"))

    def is_users(x: object) -> bool:
        if isinstance(x, Settings):
            return x.runs_user_code
        if isinstance(x, functools.partial):
            parts: object = x.func, x.args, x.keywords
        elif inspect.ismethod(x):
            parts = x.__func__, x.__self__
        elif _static.package_of(x) not in _LIBRARIES:
            return is_code(x) and not (isinstance(x, type) and _static.package_of(x) in _DTYPES)
        elif inspect.isfunction(x):
            parts = _static.captured(x)
        elif isinstance(x, tuple):
            parts = [*x]
        else:
            is_opaque = _static.package_of(x) != "optax" or isinstance(x, type)
            parts = () if is_opaque else getattr(x, "__dict__", ())
        return depth < _static.DEEPEST_CLOSURE and _is_user_code(parts, depth + 1)

    return any(map(is_users, jax.tree.leaves(tree, is_leaf=is_code)))
