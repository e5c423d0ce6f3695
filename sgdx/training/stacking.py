"""Stacks an iterator's small batches, because a compiled call costs more than a small step."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from sgdx._trees import PyTree
from sgdx.training.arguments import check_integers

T = TypeVar("T")

# A stack is sent when it is full or this old, so the device never waits long for a slow loader.
_MOST_BATCHES, _MOST_BYTES, _MOST_SECONDS = 32, 2**21, 0.002
_RECENT_EXAMPLES = 1024
_WIDE = (np.dtype(np.int64), np.dtype(np.uint64))
_ALIGNMENT = 64  # in bytes; on a CPU, XLA uses a buffer that is aligned so without copying it


def as_array(x: object) -> Array | np.ndarray:
    return x if type(x) is np.ndarray or isinstance(x, Array) else np.asarray(x)


def stacks(batches: Iterator[PyTree]) -> Iterator[tuple[PyTree, int]]:
    """`(stack, count)` for consecutive small batches of one shape; `(batch, 0)` for any other.

    Arrays on the host are copied either way, because a loader may refill its buffers.
    """
    form: tuple[PyTreeDef, object] = jax.tree.structure(None), None
    stack: list[np.ndarray] = []
    count, room, deadline = 0, 0, 0.0
    for batch in batches:
        leaves, tree = jax.tree.flatten(batch)
        leaves = list(map(as_array, leaves))
        if form != (new_form := (tree, [(type(x), x.shape, x.dtype) for x in leaves])):
            if count:
                yield _finished(form[0], stack, count)
            form, count, room = new_form, 0, _room(leaves)
        if room < 2:
            yield _narrowed(tree, [_copy(x) if type(x) is np.ndarray else x for x in leaves]), 0
            continue
        if not count:
            stack = [_aligned((room, *x.shape), x.dtype) for x in leaves]
            deadline = time.perf_counter() + _MOST_SECONDS
        for column, x in zip(stack, leaves, strict=True):
            column[count] = x
        count += 1
        if count == room or time.perf_counter() > deadline:
            yield _finished(tree, stack, count)
            count = 0
    if count:
        yield _finished(form[0], stack, count)


def stack_trees(trees: Sequence[T]) -> T:
    """The trees, stacked leaf by leaf."""
    # `jax.tree.map` would refuse two NNX modules of one class that hold unequal initializers.
    columns = zip(*map(jax.tree.leaves, trees), strict=True)
    stacked = [(jnp if isinstance(xs[0], Array) else np).stack(xs) for xs in columns]
    return jax.tree.unflatten(jax.tree.structure(trees[0]), stacked)


def examples_in(batch: PyTree) -> int:
    return next((len(x) for x in jax.tree.leaves(batch) if x.ndim), 1)


class RecentBatches:
    """The last batches that `stacks` gave: enough of them to measure a model's statistics on."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, PyTree]] = []

    def add(self, data: PyTree, count: int) -> None:
        batches = [jax.tree.map(lambda x, i=i: x[i], data) for i in range(count)] or [data]
        self._batches += [(examples_in(batch), batch) for batch in batches]
        del self._batches[:-_MOST_BATCHES]
        while sum(size for size, _ in self._batches[1:]) >= _RECENT_EXAMPLES:
            del self._batches[0]

    def stacked(self) -> PyTree:
        """A stack of the batches of one shape, that with the most examples; None if empty."""
        by_form: dict[object, list[PyTree]] = {}
        for _, batch in self._batches:
            leaves, tree = jax.tree.flatten(batch)
            by_form.setdefault((tree, *((x.shape, x.dtype) for x in leaves)), []).append(batch)
        most = max(by_form.values(), key=lambda some: len(some) * examples_in(some[0]), default=[])
        return stack_trees(most) if most else None


def _finished(tree: PyTreeDef, stack: list[np.ndarray], count: int) -> tuple[PyTree, int]:
    for column in stack:
        if column.itemsize > 4:  # what is left in the unused rows could overflow in 32 bits
            column[count:] = 0
    return _narrowed(tree, stack), count


def _room(leaves: Sequence[Array | np.ndarray]) -> int:
    """How many such batches a stack has room for."""
    if not all(type(x) is np.ndarray for x in leaves):
        return 1
    return min(_MOST_BATCHES, _MOST_BYTES // max(1, sum(x.nbytes for x in leaves)))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "OSU":
        raise TypeError(
            f"a batch may hold only numbers, not {dtype}; drop that entry in the loader"
        )
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _copy(x: np.ndarray) -> np.ndarray:
    copy = _aligned(x.shape, x.dtype)
    copy[...] = x
    return copy


def _narrowed(tree: PyTreeDef, leaves: Sequence[Array | np.ndarray]) -> PyTree:
    """The batch, with its integers narrowed to JAX's width. Raises if one does not fit."""
    narrow = list(leaves)
    for i, x in enumerate(leaves):
        if x.dtype in _WIDE and x.dtype != (dtype := jax.dtypes.canonicalize_dtype(x.dtype)):
            narrow[i] = x.astype(dtype)
            if (narrow[i] != x).any():
                check_integers("data", jax.tree.unflatten(tree, leaves))
    return jax.tree.unflatten(tree, narrow)
