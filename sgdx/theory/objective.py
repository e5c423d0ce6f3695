"""A loss over a pytree and a data set, as a function of one flat vector, worked in chunks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdx.training.driver import hashable
from sgdx.training.skeleton import Skeleton, split

Loss = Callable[[Any, Any], jax.Array]

_CHUNK = 1024
_PER_EXAMPLE_ELEMENTS = 2**22


class Objective:
    """The mean loss's derivatives in the floating-point leaves; other leaves are held fixed.

    Attributes:
        start: those leaves of `params` as one vector, float32 at least.
        evaluations: passes over the data so far.
    """

    def __init__(self, loss: Loss, params: Any) -> None:
        weights, self._fixed, skeleton = split(params)
        self._model = _Model(hashable(loss), skeleton)
        self._leaves, self._tree = jax.tree.flatten(jax.tree.map(_widen, weights))
        self.start = _flatten(self._leaves)
        self.evaluations = 0
        if np.iscomplexobj(self.start):
            raise TypeError("complex parameters have no real Hessian: split them into two parts")

    def derivatives(self, data: Any, point: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
        """The loss, its gradient, and its Hessian times `direction`."""
        return list(map(_flatten, self._run(_means, data, point, direction)))

    def statistics(self, data: Any, point: np.ndarray, direction: np.ndarray) -> list[float]:
        """The loss, ‖∇f‖², and the variances over examples of that gradient and that product."""
        loss, gradient, product = self.derivatives(data, point, direction)
        variances = self._run(_variances, data, point, direction, gradient, product)
        return [loss.item(), np.square(gradient, dtype=float).sum().item(), *variances.tolist()]

    def _run(self, function: Callable[..., Any], data: Any, *vectors: np.ndarray) -> Any:
        self.evaluations += 1
        # Accelerators multiply float32 matrices in fewer bits by default, which would bury c.
        with jax.default_matmul_precision("highest"):
            return function(self._model, self._fixed, data, *map(self._unflatten, vectors))

    def _unflatten(self, vector: np.ndarray) -> Any:
        pieces = np.split(vector, np.cumsum([leaf.size for leaf in self._leaves[:-1]], dtype=int))
        return jax.tree.unflatten(
            self._tree,
            [
                piece.reshape(leaf.shape).astype(leaf.dtype, copy=False)
                for piece, leaf in zip(pieces, self._leaves, strict=True)
            ],
        )


class _Model(NamedTuple):
    """All that is static. Arrays, the data above all, reach compiled code as arguments."""

    loss: Loss
    skeleton: Skeleton

    def derivatives(self, fixed: Any, point: Any, direction: Any, batch: Any) -> Any:
        def value(weights: Any) -> jax.Array:
            return self.loss(self.skeleton.join(weights, fixed), jax.tree.map(_widen, batch))

        (f, gradient), (_, product) = jax.jvp(jax.value_and_grad(value), [point], [direction])
        return _widen(f), gradient, product


@functools.partial(jax.jit, static_argnums=0)
def _means(model: _Model, fixed: Any, data: Any, point: Any, direction: Any) -> Any:
    derivatives = functools.partial(model.derivatives, fixed, point, direction)
    return _mean_over_chunks(derivatives, data, _CHUNK)


@functools.partial(jax.jit, static_argnums=0)
def _variances(
    model: _Model, fixed: Any, data: Any, point: Any, direction: Any, *means: Any
) -> jax.Array:
    def deviations(example: Any) -> jax.Array:
        batch = jax.tree.map(lambda x: x[None], example)
        _, *trees = model.derivatives(fixed, point, direction, batch)
        return jnp.stack(list(map(_squared_distance, trees, means)))

    weights = sum(leaf.size for leaf in jax.tree.leaves(point))
    size = min(_CHUNK, max(1, _PER_EXAMPLE_ELEMENTS // weights))
    return _mean_over_chunks(lambda batch: jax.vmap(deviations)(batch).mean(0), data, size)


def _mean_over_chunks(batch_mean: Callable[[Any], Any], data: Any, size: int) -> Any:
    """What `batch_mean(data)` would be, holding at most `size` examples' work at a time."""
    count = len(jax.tree.leaves(data)[0])
    chunks = (count - 1) // size

    def share(first: Any, length: int) -> Any:
        batch = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, length), data)
        return jax.tree.map(lambda mean: mean * (length / count), batch_mean(batch))

    def add(chunk: jax.Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, share(chunk * size, size))

    last = share(chunks * size, count - chunks * size)
    return jax.lax.fori_loop(0, chunks, add, last) if chunks else last


def _widen(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if narrow else array


def _flatten(tree: Any) -> np.ndarray:
    return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree)])


def _squared_distance(tree: Any, centre: Any) -> jax.Array:
    squares = jax.tree.map(lambda x, y: jnp.sum((x - y) ** 2).astype(float), tree, centre)
    return sum(jax.tree.leaves(squares), jnp.zeros(()))
