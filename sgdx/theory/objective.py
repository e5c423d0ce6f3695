"""A loss over a pytree and a data set, as a function of one flat vector, worked in chunks."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sgdx.training import objective as training
from sgdx.training.driver import hashable
from sgdx.training.skeleton import split

Loss = Callable[..., Any]

_CHUNK = 1024
_PER_EXAMPLE_ELEMENTS = 2**22
# The test of whether a loss is a mean takes this many examples, and repeats them this often.
_TEST_EXAMPLES, _TEST_REPEATS = 8, 16


class Statistics(NamedTuple):
    """Means over the data, and each weight's variances for a batch of one example."""

    loss: float
    gradient: np.ndarray
    product: np.ndarray  # the Hessian times a direction
    gradient_variance: np.ndarray
    product_variance: np.ndarray


class Objective:
    """The mean training loss's derivatives in the weights. Other leaves are held fixed.

    Attributes:
        weights: the trained leaves of `params`.
        start: the weights as one vector, float32 at least.
        slices: where each leaf lies in that vector, by its path.
        group: how many examples go through the loss together, if they affect each other; else 1.
        evaluations: passes over the data so far.
    """

    def __init__(self, loss: Loss, params: Any, model_state: Any, key: jax.Array) -> None:
        takes_key = training.check_functions(loss, None, model_state is not None, False)
        self.weights, fixed, skeleton = split(params)
        self._loss = training.Objective(hashable(loss), None, takes_key, skeleton)
        self._held = _Held(fixed, model_state, key)
        if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(self.weights)):
            raise TypeError("complex parameters have no real Hessian: split them into two parts")
        pairs, self._tree = jax.tree.flatten_with_path(jax.tree.map(widen, self.weights))
        self._leaves = [leaf for _, leaf in pairs]
        ends = itertools.pairwise(np.cumsum([0, *(leaf.size for leaf in self._leaves)]).tolist())
        self._slices = [slice(*pair) for pair in ends]
        places = zip(pairs, self._slices, strict=True)
        self.slices = {jax.tree_util.keystr(path): at for (path, x), at in places if x.size}
        self.start = flatten(self._leaves)
        self.group, self.evaluations = 1, 0

    def couples_examples(self, data: Any, rng: np.random.Generator) -> bool:
        """Whether examples in a batch affect each other, as under batch norm. Refuses a sum."""
        rows = rng.permutation(len(jax.tree.leaves(data)[0]))[:_TEST_EXAMPLES]
        # A little way off, because every example's gradient may be zero at the start.
        point = self.start + (np.abs(self.start) + 0.1) * rng.normal(0, 1e-3, self.start.size)
        batch = jax.tree.map(lambda x: x[rows], data)
        once, repeated, more, single, mismatch = self._run(_gradient_norms, batch, point).tolist()
        # Under dropout a mean may grow once by chance, but it then settles.
        if repeated > 1.5 * once and more > 2 * repeated:
            raise ValueError(
                f"loss must be a mean over the batch, but its gradient grew {repeated / once:.3g} "
                f"times when a batch was repeated {_TEST_REPEATS} times. Take the mean of the "
                "examples' losses instead of their sum"
            )
        return len(rows) > 1 and np.isfinite(once) and not mismatch <= 0.01 * single

    def derivatives(self, data: Any, point: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
        """The loss, its gradient, and its Hessian times `direction`."""
        self.evaluations += 1
        return list(map(flatten, self._run(_means, data, point, direction)))

    def finite_derivatives(
        self, data: Any, point: np.ndarray, direction: np.ndarray
    ) -> list[np.ndarray]:
        results = self.derivatives(data, point, direction)
        if not all(np.isfinite(result).all() for result in results):
            raise FloatingPointError("the loss, its gradient or its Hessian is not finite")
        return results

    def statistics(self, data: Any, point: np.ndarray, direction: np.ndarray) -> Statistics:
        loss, gradient, product = self.derivatives(data, point, direction)
        self.evaluations += 1
        variances = self._run(_variances, data, point, direction, gradient, product)
        # Groups vary less than examples do, and a few of them understate their own variance.
        count = len(jax.tree.leaves(data)[0])
        factor = 1 if self.group == 1 else self.group * (count - 1) / (count - self.group)
        return Statistics(loss.item(), gradient, product, *(factor * flatten(v) for v in variances))

    def unflatten(self, vector: np.ndarray) -> Any:
        pairs = zip(self._slices, self._leaves, strict=True)
        leaves = [vector[at].reshape(x.shape).astype(x.dtype, copy=False) for at, x in pairs]
        return jax.tree.unflatten(self._tree, leaves)

    def _run(self, function: Callable[..., Any], data: Any, *vectors: np.ndarray) -> Any:
        model = _Model(self._loss, self.group)
        # Accelerators multiply float32 matrices in fewer bits by default, which would hide c.
        with jax.default_matmul_precision("highest"):
            return function(model, self._held, data, *map(self.unflatten, vectors))


class _Held(NamedTuple):
    """The arrays that are not differentiated."""

    fixed: Any
    model_state: Any
    key: jax.Array


class _Model(NamedTuple):
    """All that is static. Arrays, the data above all, reach compiled code as arguments."""

    loss: training.Objective
    group: int

    def value(self, held: _Held, weights: Any, batch: Any, place: Any = 0) -> jax.Array:
        """A batch gets its key from its place in the data, so every pass has the same dropout."""
        model = training.Model(weights, *jax.tree.map(widen, (held.fixed, held.model_state)))
        key = jax.random.fold_in(held.key, place)
        return self.loss.train(model, jax.tree.map(widen, batch), key)[0]

    def derivatives(self, held: _Held, point: Any, direction: Any, batch: Any, place: Any) -> Any:
        value_and_grad = jax.value_and_grad(lambda weights: self.value(held, weights, batch, place))
        (value, gradient), (_, product) = jax.jvp(value_and_grad, [point], [direction])
        return widen(value), gradient, product


@functools.partial(jax.jit, static_argnums=0)
def _means(model: _Model, held: _Held, data: Any, point: Any, direction: Any) -> Any:
    derivatives = functools.partial(model.derivatives, held, point, direction)
    return _mean_over_chunks(derivatives, data, _CHUNK if model.group == 1 else model.group)


@functools.partial(jax.jit, static_argnums=0)
def _variances(
    model: _Model, held: _Held, data: Any, point: Any, direction: Any, *means: Any
) -> Any:
    def of_group(batch: Any, place: Any) -> Any:
        results = model.derivatives(held, point, direction, batch, place)[1:]
        return jax.tree.map(lambda x, mean: (x - mean) ** 2, results, means)

    def of_examples(batch: Any, place: Any) -> Any:
        each = jax.vmap(of_group, (0, None))(jax.tree.map(lambda x: x[:, None], batch), place)
        return jax.tree.map(lambda x: x.mean(0), each)

    if model.group > 1:
        return _mean_over_chunks(of_group, data, model.group)
    weights = sum(leaf.size for leaf in jax.tree.leaves(point))
    size = min(_CHUNK, max(1, _PER_EXAMPLE_ELEMENTS // weights))
    return _mean_over_chunks(of_examples, data, size)


@functools.partial(jax.jit, static_argnums=0)
def _gradient_norms(model: _Model, held: _Held, batch: Any, point: Any) -> jax.Array:
    """Of the batch, two repeats of it, an example, and the batch less its examples' mean."""

    def gradient(batch: Any) -> jax.Array:
        leaves = jax.tree.leaves(jax.grad(lambda w: model.value(held, w, batch))(point))
        return jnp.concatenate([leaf.ravel().astype(float) for leaf in leaves])

    def rotated(shift: jax.Array) -> jax.Array:
        return gradient(jax.tree.map(lambda x: jnp.roll(x, shift, 0), batch))

    # Each order gives the examples other dropout masks, and under one the gradient may be tiny.
    orders = jax.lax.map(rotated, jnp.arange(len(jax.tree.leaves(batch)[0])))
    once = orders[jnp.argmax(jnp.linalg.norm(orders, axis=1))]
    repeated, more = (
        gradient(jax.tree.map(functools.partial(jnp.repeat, repeats=times, axis=0), batch))
        for times in (_TEST_REPEATS, 4 * _TEST_REPEATS)
    )
    singles = jax.lax.map(gradient, jax.tree.map(lambda x: x[:, None], batch))
    vectors = once, repeated, more, singles / len(singles) ** 0.5, once - singles.mean(0)
    return jnp.stack(list(map(jnp.linalg.norm, vectors)))


def _mean_over_chunks(batch_mean: Callable[[Any, Any], Any], data: Any, size: int) -> Any:
    """The mean of `batch_mean(batch, place)` over the data, `size` examples at a time."""
    count = len(jax.tree.leaves(data)[0])
    chunks, rest = divmod(count, size)

    def share(first: Any, length: int) -> Any:
        batch = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, length), data)
        return jax.tree.map(lambda mean: mean * (length / count), batch_mean(batch, first))

    def add(chunk: jax.Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, share(chunk * size, size))

    if rest:
        total = share(chunks * size, rest)
    else:
        total = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: share(0, size)))
    return jax.lax.fori_loop(0, chunks, add, total) if chunks else total


def widen(leaf: Any) -> jax.Array:
    """The leaf in float32 if it is a narrower float."""
    array = jnp.asarray(leaf)
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if narrow else array


def flatten(tree: Any) -> np.ndarray:
    return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree)])
