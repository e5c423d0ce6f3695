"""Lining up a user's trees leaf by leaf, with errors that say where they differ."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Path = tuple[str, ...]
PyTree: TypeAlias = Any


def is_sparse(x: Any) -> bool:
    return hasattr(x, "nse")


def _is_leaf(x: Any) -> bool:
    return x is None or is_sparse(x)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Leaves and structure, with None as a leaf so that trees with gaps still line up."""
    return jax.tree.flatten(tree, is_leaf=_is_leaf)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_16_bit(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def dtype_of(x: Any) -> np.dtype:
    """The type that JAX gives an array, a Ref or a Python number."""
    return jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x)))


def promoted(*dtypes: Any) -> np.dtype:
    """JAX promotes no float of fewer than 16 bits, so here those count as float32."""
    wide = [jnp.float32 if _is_inexact(x) and jnp.finfo(x).bits < 16 else x for x in dtypes]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*wide)


def is_trainable(x: Any) -> bool:
    """Whether a leaf is floating point, real or complex."""
    return _is_inexact(x.dtype) if hasattr(x, "dtype") else isinstance(x, float | complex)


def zero_update(x: Any, is_weight: bool) -> Any:
    """An update that `optax.apply_updates` can add to this leaf without changing it."""
    if not hasattr(x, "dtype") or jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return None
    # Only the weight tells its type. Without it, a weakly typed zero suits any.
    return jnp.zeros_like(x) if is_weight else jnp.broadcast_to(0, x.shape)


def by_path(tree: Any) -> dict[Path, Any]:
    pairs = jax.tree.leaves_with_path(tree, is_leaf=_is_leaf)
    keystr = jax.tree_util.keystr
    return {tuple(keystr((key,), simple=True) for key in path): x for path, x in pairs}


@functools.lru_cache(maxsize=64)
def paths(treedef: Any) -> list[Path]:
    return list(by_path(treedef.unflatten([None] * treedef.num_leaves)))


def name(path: Path) -> str:
    return repr("/".join(path)) if path else "the root"


def align(tree: Any, treedef: Any, what: str, reference: str) -> list[Any]:
    """The leaves of a tree of the given structure, in which None may stand for a whole branch."""
    leaves, own = flatten(tree)
    if own == treedef:
        return leaves
    given, wanted = by_path(tree), paths(treedef)
    gaps = {path for path, x in given.items() if x is None}
    missing = [p for p in wanted if p not in given and not gaps.intersection(_prefixes(p))]
    extra = given.keys() - gaps - set(wanted)
    if missing or extra:
        only = {reference: missing, what: sorted(extra)}
        differences = [f"only {k} has {', '.join(map(name, v[:3]))}" for k, v in only.items() if v]
        raise ValueError(f"{what} and {reference} are different trees: {'; '.join(differences)}")
    return [given.get(path) for path in wanted]


def _prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def without(tree: Any, dropped: Collection[Path]) -> Any:
    """The tree with None at these paths."""
    leaves, treedef = flatten(tree)
    pairs = zip(paths(treedef), leaves, strict=True)
    return treedef.unflatten([None if path in dropped else x for path, x in pairs])


def is_single(x: Any) -> bool:
    return jax.tree_util.treedef_is_leaf(jax.tree.structure(x))


def is_function(x: Any) -> bool:
    """Tell a function from a tree that can be called, such as an Equinox module."""
    return callable(x) and (is_single(x) or isinstance(x, jax.tree_util.Partial))


def setting_by_leaf(setting: Any, params: Any, what: str) -> list[Any]:
    """A scalar for each trainable leaf, from a prefix of `params` or a function that gives one."""
    if params is None:
        raise ValueError(f"{what} needs the weights: call update(grads, state, params)")
    given = by_path(setting(params) if is_function(setting) else setting)
    leaves, treedef = flatten(params)

    def find(path: Path) -> Any:
        values = [given[prefix] for prefix in _prefixes(path) if prefix in given]
        if not values or np.ndim(values[0]) != 0:
            raise ValueError(f"{what} must have one scalar for the weight at {name(path)}")
        return values[0]

    pairs = zip(paths(treedef), leaves, strict=True)
    return [find(path) if is_trainable(x) else None for path, x in pairs]


class Static:
    """Any value as a static argument or a key: its leaves count by value, or else by identity."""

    def __init__(self, value: Any) -> None:
        leaves, treedef = jax.tree.flatten(value)
        self.value, self._key = value, (treedef, *map(self._key_of, leaves))
        self._hash = hash(self._key)

    @staticmethod
    def _key_of(leaf: Any) -> Any:
        try:
            hash(leaf)
        except TypeError:
            return id(leaf)
        return id(leaf) if isinstance(leaf, jax.core.Tracer) else (type(leaf), leaf)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Static, (self.value,)

    def __repr__(self) -> str:
        return repr(self.value)


class Frame(NamedTuple):
    """A tree without its arrays and floats, so that new ones need no new compilation."""

    treedef: Any
    others: Static

    @classmethod
    def of(cls, tree: Any) -> tuple["Frame", list[Any]]:
        """The frame, and the numbers that were taken out of it."""
        leaves, treedef = jax.tree.flatten(tree)
        numbers = [
            isinstance(x, float | complex | np.inexact | np.ndarray | jax.Array) for x in leaves
        ]
        others = {i: x for i, x in enumerate(leaves) if not numbers[i]}
        return cls(treedef, Static(others)), [x for i, x in enumerate(leaves) if numbers[i]]

    def fill(self, numbers: list[Any]) -> Any:
        rest, others = iter(numbers), self.others.value
        places = range(self.treedef.num_leaves)
        return self.treedef.unflatten([others[i] if i in others else next(rest) for i in places])
