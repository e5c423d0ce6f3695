"""Lining up a user's trees leaf by leaf, with errors that say where they differ."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

Path = tuple[str, ...]
# Opaque to the type checker: code that looks inside one must say what it is.
PyTree: TypeAlias = object


class TreeDef(Hashable, Protocol):
    """What sgdx uses of JAX's `PyTreeDef`."""

    @property
    def num_leaves(self) -> int: ...
    def unflatten(self, leaves: Iterable[object], /) -> PyTree: ...
    def flatten_up_to(self, tree: PyTree, /) -> list[PyTree]: ...


def is_sparse(x: object) -> bool:
    return hasattr(x, "nse")


def _is_leaf(x: object) -> bool:
    return x is None or is_sparse(x)


def flatten(tree: PyTree) -> tuple[list[Any], TreeDef]:
    """Leaves and structure, with None as a leaf so that trees with gaps still line up."""
    return jax.tree.flatten(tree, is_leaf=_is_leaf)


@functools.cache
def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_16_bit(dtype: DTypeLike | None) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def has_16_bits(tree: PyTree) -> bool:
    return any(is_16_bit(getattr(x, "dtype", None)) for x in jax.tree.leaves(tree))


def dtype_of(x: object) -> np.dtype:
    """The type that JAX gives an array, a Ref or a Python number."""
    return jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x)))


def promoted(*dtypes: DTypeLike) -> np.dtype:
    """JAX promotes no float of fewer than 16 bits, so here those count as float32."""
    wide = [
        jnp.float32 if _is_inexact(jnp.dtype(x)) and jnp.finfo(x).bits < 16 else x for x in dtypes
    ]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*wide)


def is_trainable(x: object) -> bool:
    """Whether a leaf is floating point, real or complex."""
    return _is_inexact(x.dtype) if hasattr(x, "dtype") else isinstance(x, float | complex)


def zero_update(x: Array, zero: float | None) -> Array | None:
    """An update that `optax.apply_updates` can add to a leaf without changing it.

    It is like `x`, or else a weakly typed `zero` in that shape, for a weight of unknown type.
    """
    if not hasattr(x, "dtype") or jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return None
    return jnp.zeros_like(x) if zero is None else jnp.broadcast_to(zero, x.shape)


def by_path(tree: PyTree) -> dict[Path, Any]:
    pairs = jax.tree.leaves_with_path(tree, is_leaf=_is_leaf)
    keystr = jax.tree_util.keystr
    return {tuple(keystr((key,), simple=True) for key in path): x for path, x in pairs}


@functools.lru_cache(maxsize=64)
def paths(treedef: TreeDef) -> list[Path]:
    return list(by_path(treedef.unflatten([None] * treedef.num_leaves)))


def name(path: Path) -> str:
    return repr("/".join(path)) if path else "the root"


def align(tree: PyTree, treedef: TreeDef, what: str, reference: str) -> list[Any]:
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


def by_leaf(trees: Mapping[str, PyTree], treedef: TreeDef) -> list[dict[str, Array]]:
    """Each leaf's arrays, by name, from a state's trees."""
    columns = {key: align(tree, treedef, "state", "params") for key, tree in trees.items()}
    return [
        {key: column[i] for key, column in columns.items() if column[i] is not None}
        for i in range(treedef.num_leaves)
    ]


def as_trees(
    leaves: Sequence[Mapping[str, Array]], treedef: TreeDef, keys: Iterable[str]
) -> dict[str, PyTree]:
    """The reverse of `by_leaf`."""
    return {key: treedef.unflatten([x.get(key) for x in leaves]) for key in dict.fromkeys(keys)}


def _prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def without(tree: PyTree, dropped: Collection[Path]) -> PyTree:
    """The tree with None at these paths."""
    leaves, treedef = flatten(tree)
    pairs = zip(paths(treedef), leaves, strict=True)
    return treedef.unflatten([None if path in dropped else x for path, x in pairs])


def is_single(x: object) -> bool:
    return jax.tree_util.treedef_is_leaf(jax.tree.structure(x))


def is_function(x: object) -> TypeGuard[Callable[..., Any]]:
    """Tell a function from a tree that can be called, such as an Equinox module."""
    return callable(x) and (is_single(x) or isinstance(x, jax.tree_util.Partial))


def setting_by_leaf(setting: PyTree, params: PyTree, what: str) -> list[ArrayLike | None]:
    """A scalar for each trainable leaf, from a prefix of `params` or a function that gives one."""
    if params is None:
        raise ValueError(f"{what} needs the weights: call update(grads, state, params)")
    given = by_path(setting(params) if is_function(setting) else setting)
    leaves, treedef = flatten(params)

    def find(path: Path) -> ArrayLike:
        values = [given[prefix] for prefix in _prefixes(path) if prefix in given]
        if not values or np.ndim(values[0]) != 0:
            raise ValueError(f"{what} must have one scalar for the weight at {name(path)}")
        return values[0]

    pairs = zip(paths(treedef), leaves, strict=True)
    return [find(path) if is_trainable(x) else None for path, x in pairs]
