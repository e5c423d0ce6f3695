"""Checks on the arguments of `fit`, `sweep` and `theory`, and their conversion to JAX's arrays."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import keystr

from sgdx._checks import Range, check_numbers
from sgdx._trees import PyTree
from sgdx.training.model import ARGUMENT_ORDER

T = TypeVar("T")


def check_count(name: str, value: int, least: int = 1) -> int:
    allowed = Range(f"an integer of at least {least}", lambda x: isinstance(x, int) and x >= least)
    check_numbers(allowed, **{name: value})
    return int(value)


def check_length(
    epochs: int | None, steps: int | None, record_every: int | None
) -> tuple[int | None, int | None, int | None]:
    """The same three, each as a Python int or None."""
    if epochs is not None and steps is not None:
        raise ValueError("give the length of the run as epochs= or as steps=, not both")
    return (
        None if epochs is None else check_count("epochs", epochs, least=0),
        None if steps is None else check_count("steps", steps, least=0),
        None if record_every is None else check_count("record_every", record_every),
    )


def is_stream(data: object) -> TypeGuard[Iterable[PyTree]]:
    """Whether this is an iterator or a loader, and not an array, a tensor, or a pytree of those."""
    is_object = not hasattr(data, "shape") and not isinstance(data, str)
    return is_object and isinstance(data, Iterable) and jax.tree_util.all_leaves([data])


def count_examples(name: str, data: PyTree) -> int:
    """The common length of the arrays in `data`."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        where = name + keystr(path)
        if not isinstance(leaf, Array | np.ndarray) or leaf.ndim == 0:
            raise TypeError(
                f"{where} must be an array with one row per example, got {leaf!r:.60}. Convert "
                f"lists and tensors with np.asarray. The {ARGUMENT_ORDER}"
            )
        lengths[where] = len(leaf)
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"the arrays in {name} have unequal lengths: {lengths}. Each needs one row per "
            f"example. The {ARGUMENT_ORDER}"
        )
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty: it has no examples")
    return max(lengths.values())


def check_integers(name: str, tree: PyTree) -> None:
    """Refuse the integers that would wrap around when JAX narrows them to 32 bits."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype in (np.int64, np.uint64):
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            for extreme in (leaf.min(initial=0), leaf.max(initial=0)):
                if not limits.min <= int(extreme) <= limits.max:
                    raise ValueError(
                        f"{name}{keystr(path)} holds {extreme}, which does not fit JAX's "
                        f"{limits.dtype}. Convert it to floats, renumber it, or set jax_enable_x64"
                    )


def check_validation(validation: PyTree) -> None:
    if isinstance(validation, Iterator):
        raise TypeError(
            "validation is read at every record, and an iterator can be read only once; pass "
            "arrays, or a loader that can start again"
        )
    if validation is not None and not is_stream(validation):
        count_examples("validation", validation)
        check_integers("validation", validation)


def require_key(key: object) -> None:
    if key is None:
        raise ValueError("mini-batches and dropout are random: pass key=jax.random.key(0)")


def as_keys(key: object) -> Array:
    """Typed keys from seeds, typed keys or `jax.random.PRNGKey`s. None counts as the seed 0."""
    if key is None or isinstance(key, numbers.Integral):
        return jax.random.key(int(key or 0))
    if isinstance(key, list | tuple | range) and len(key):
        for one in key:
            require_key(one)
        return jnp.stack(list(map(as_keys, key)))
    if isinstance(key, Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            return jnp.asarray(key)
        if key.dtype == np.uint32 and key.shape[-1:] == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jnp.integer):
            return jax.vmap(jax.random.key)(key.ravel()).reshape(key.shape)
    raise TypeError(f"key must be a JAX random key or an integer seed, got {key!r:.60}")


def mesh_sharding(leaf: object) -> NamedSharding | None:
    """The array's sharding, if it lies on a mesh."""
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def to_devices(tree: T) -> T:
    """The tree with its arrays on devices. If any lies on a mesh, the rest are replicated there."""
    leaves = jax.tree.leaves(tree)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "fit and sweep compile their own loop and cannot run under jit, vmap or grad; "
            "use sgdx.sweep for many runs at once"
        )
    meshes = [leaf.sharding.mesh for leaf in leaves if mesh_sharding(leaf)]
    replicated = NamedSharding(meshes[0], PartitionSpec()) if meshes else None

    def put(x: Any) -> object:
        is_placed = mesh_sharding(x) if meshes else isinstance(x, Array)
        if is_placed:
            return x
        is_key = isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        if is_key and replicated and not replicated.is_fully_addressable:
            # device_put refuses a typed key for a mesh that spans processes.
            bits = jax.device_put(jax.random.key_data(x), replicated)
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))
        return jax.device_put(x, replicated)

    return jax.tree.map(put, tree)
