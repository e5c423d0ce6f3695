"""Stacks an iterator's batches, because a compiled call costs more than a small step."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdx.training.batches import check_integers

# A stack leaves when it is full or late, so that the device never waits long for a slow loader.
_MOST_BATCHES, _MOST_BYTES, _MOST_SECONDS = 32, 2**21, 0.002
_RECENT_EXAMPLES = 1024
_WIDE = (np.dtype(np.int64), np.dtype(np.uint64))
_ALIGNMENT = 64  # at which XLA's CPU client uses a buffer in place


def as_array(x: Any) -> Any:
    return x if type(x) is np.ndarray or isinstance(x, jax.Array) else np.asarray(x)


def stacks(batches: Iterator[Any]) -> Iterator[tuple[Any, int]]:
    """(stack, count) for runs of small batches of one shape, and (batch, 0) for the others.

    Arrays on the host are copied either way, because a loader may refill its buffers.
    """
    form: Any = None
    stack: list[Any] = []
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


def stack_trees(trees: Sequence[Any]) -> Any:
    """In the first tree's structure: two NNX modules of one class may hold unequal initializers."""
    columns = zip(*map(jax.tree.leaves, trees), strict=True)
    stacked = [(jnp if isinstance(xs[0], jax.Array) else np).stack(xs) for xs in columns]
    return jax.tree.unflatten(jax.tree.structure(trees[0]), stacked)


def examples_in(batch: Any) -> int:
    return next((len(x) for x in jax.tree.leaves(batch) if x.ndim), 1)


class Recent:
    """The last batches of those that `stacks` gave: enough to measure a model's statistics on."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, Any]] = []

    def add(self, data: Any, count: int) -> None:
        batches = [jax.tree.map(lambda x, i=i: x[i], data) for i in range(count)] or [data]
        self._batches += [(examples_in(batch), batch) for batch in batches]
        del self._batches[:-_MOST_BATCHES]
        while sum(size for size, _ in self._batches[1:]) >= _RECENT_EXAMPLES:
            del self._batches[0]

    def stacked(self) -> Any:
        """Those of the shape that has the most examples, or None if there are none."""
        by_form: dict[Any, list[Any]] = {}
        for _, batch in self._batches:
            leaves, tree = jax.tree.flatten(batch)
            by_form.setdefault((tree, *((x.shape, x.dtype) for x in leaves)), []).append(batch)
        most = max(by_form.values(), key=lambda some: len(some) * examples_in(some[0]), default=[])
        return stack_trees(most) if most else None


def _finished(tree: Any, stack: list[np.ndarray], count: int) -> tuple[Any, int]:
    for column in stack:
        if column.itemsize > 4:  # JAX may narrow it, at which the unused places must not overflow
            column[count:] = 0
    return _narrowed(tree, stack), count


def _room(leaves: list[Any]) -> int:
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


def _narrowed(tree: Any, leaves: list[Any]) -> Any:
    """The batch, with its integers as wide as JAX holds them."""
    narrow = list(leaves)
    for place, x in enumerate(leaves):
        if x.dtype in _WIDE and x.dtype != (dtype := jax.dtypes.canonicalize_dtype(x.dtype)):
            narrow[place] = x.astype(dtype)
            if (narrow[place] != x).any():
                check_integers("data", tree.unflatten(leaves))
    return tree.unflatten(narrow)
