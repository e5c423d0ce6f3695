"""A loss over a pytree and a data set, as a function of one flat vector of weights."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx._trees import PyTree
from sgdx.training.loss import Loss, LossAndMetrics, wrap
from sgdx.training.model import Model
from sgdx.training.stacking import examples_in
from sgdx.training.trainer import STATIC

T = TypeVar("T")
_Derivatives = tuple[Array, PyTree, PyTree]  # the loss, its gradient, and a Hessian-vector product

# The data go through the loss this many examples at a time, which bounds the memory.
_CHUNK = 1024
_PER_EXAMPLE_ELEMENTS = 2**22
# To test whether the loss is a mean, this many examples are repeated this many times.
_TEST_EXAMPLES, _TEST_REPEATS = 8, 16


class Statistics(NamedTuple):
    """Means over the data, and each weight's variances for a batch of one example."""

    loss: float
    gradient: np.ndarray
    product: np.ndarray  # the Hessian times a direction
    gradient_variance: np.ndarray
    product_variance: np.ndarray


class FlatLoss:
    """The mean training loss and its derivatives in the weights. Other leaves are held fixed.

    Attributes:
        weights: the trained leaves of `params`.
        start: the weights as one vector, float32 at least.
        slices: where each leaf lies in that vector, by its path.
        group: how many examples go through the loss together, if they affect each other; else 1.
        evaluations: passes over the data so far.
    """

    def __init__(self, loss: Loss, params: PyTree, model_state: PyTree, key: Array) -> None:
        functions, model = wrap(loss, params, model_state)
        self.weights, self._loss = model.weights, _BatchLoss(functions, model.statistics, key)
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

    def couples_examples(self, data: PyTree, rng: np.random.Generator) -> bool:
        """Whether examples in a batch affect each other, as under batch norm. Refuses a sum."""
        rows = rng.permutation(examples_in(data))[:_TEST_EXAMPLES]
        # Test a little way from the start, where every example's gradient may be zero.
        point = self.start + (np.abs(self.start) + 0.1) * rng.normal(0, 1e-3, self.start.size)
        batch = jax.tree.map(lambda x: x[rows], data)
        once, repeated, more, single, mismatch = self._run(_gradient_norms, batch, point).tolist()
        # Under dropout a mean's gradient may grow once by chance. A sum's grows both times.
        if repeated > 1.5 * once and more > 2 * repeated:
            raise ValueError(
                f"loss must be a mean over the batch, but its gradient grew {repeated / once:.3g} "
                f"times when a batch was repeated {_TEST_REPEATS} times. Take the mean of the "
                "examples' losses instead of their sum"
            )
        return len(rows) > 1 and np.isfinite(once) and not mismatch <= 0.01 * single

    def derivatives(
        self, data: PyTree, point: np.ndarray, direction: np.ndarray
    ) -> list[np.ndarray]:
        """The loss, its gradient, and its Hessian times `direction`."""
        self.evaluations += 1
        return list(map(flatten, self._run(_means, data, point, direction)))

    def finite_derivatives(
        self, data: PyTree, point: np.ndarray, direction: np.ndarray
    ) -> list[np.ndarray]:
        results = self.derivatives(data, point, direction)
        if not all(np.isfinite(result).all() for result in results):
            raise FloatingPointError("the loss, its gradient or its Hessian is not finite")
        return results

    def statistics(self, data: PyTree, point: np.ndarray, direction: np.ndarray) -> Statistics:
        loss, gradient, product = self.derivatives(data, point, direction)
        self.evaluations += 1
        variances = self._run(_variances, data, point, direction, gradient, product)
        # Scale a group's variance up to one example's, with the correction for a small sample.
        count = examples_in(data)
        factor = 1 if self.group == 1 else self.group * (count - 1) / (count - self.group)
        return Statistics(loss.item(), gradient, product, *(factor * flatten(v) for v in variances))

    def unflatten(self, vector: np.ndarray) -> PyTree:
        pairs = zip(self._slices, self._leaves, strict=True)
        leaves = [vector[at].reshape(x.shape).astype(x.dtype, copy=False) for at, x in pairs]
        return jax.tree.unflatten(self._tree, leaves)

    def _run(self, function: Callable[..., T], data: PyTree, *vectors: np.ndarray) -> T:
        loss = dataclasses.replace(self._loss, group=self.group)
        # Accelerators multiply float32 matrices in fewer bits by default, which would hide c.
        with jax.default_matmul_precision("highest"):
            return function(loss, data, *map(self.unflatten, vectors))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _BatchLoss:
    """The loss of one batch. A pytree, so that its arrays are not baked into compiled code."""

    functions: LossAndMetrics = dataclasses.field(metadata=STATIC)
    statistics: tuple[PyTree, PyTree]
    key: Array
    group: int = dataclasses.field(default=1, metadata=STATIC)

    def value(self, weights: PyTree, batch: PyTree, first: ArrayLike = 0) -> Array:
        """The key comes from the batch's `first` row, so every pass has the same dropout."""
        model = Model(weights, *jax.tree.map(widen, self.statistics))
        key = jax.random.fold_in(self.key, first)
        return self.functions.train(model, jax.tree.map(widen, batch), key)[0]

    def derivatives(
        self, point: PyTree, direction: PyTree, batch: PyTree, first: ArrayLike
    ) -> _Derivatives:
        value_and_grad = jax.value_and_grad(lambda weights: self.value(weights, batch, first))
        (value, gradient), (_, product) = jax.jvp(value_and_grad, [point], [direction])
        return widen(value), gradient, product


@jax.jit
def _means(loss: _BatchLoss, data: PyTree, point: PyTree, direction: PyTree) -> _Derivatives:
    derivatives = functools.partial(loss.derivatives, point, direction)
    return _mean_over_chunks(derivatives, data, _CHUNK if loss.group == 1 else loss.group)


@jax.jit
def _variances(
    loss: _BatchLoss, data: PyTree, point: PyTree, direction: PyTree, *means: PyTree
) -> tuple[PyTree, PyTree]:
    """The variances of the gradient and of the Hessian's product, around their `means`."""

    def of_group(batch: PyTree, first: ArrayLike) -> tuple[PyTree, PyTree]:
        results = loss.derivatives(point, direction, batch, first)[1:]
        return jax.tree.map(lambda x, mean: (x - mean) ** 2, results, means)

    def of_examples(batch: PyTree, first: ArrayLike) -> tuple[PyTree, PyTree]:
        each = jax.vmap(of_group, (0, None))(jax.tree.map(lambda x: x[:, None], batch), first)
        return jax.tree.map(lambda x: x.mean(0), each)

    if loss.group > 1:
        return _mean_over_chunks(of_group, data, loss.group)
    weights = sum(leaf.size for leaf in jax.tree.leaves(point))
    size = min(_CHUNK, max(1, _PER_EXAMPLE_ELEMENTS // weights))
    return _mean_over_chunks(of_examples, data, size)


@jax.jit
def _gradient_norms(loss: _BatchLoss, batch: PyTree, point: PyTree) -> Array:
    """Five norms: the gradient's on the batch, on it repeated, on it repeated more, and on a
    typical example; and that of the batch's gradient minus the mean of its examples' gradients.
    """

    def gradient(batch: PyTree) -> Array:
        leaves = jax.tree.leaves(jax.grad(loss.value)(point, batch))
        return jnp.concatenate([leaf.ravel().astype(float) for leaf in leaves])

    def rotated(shift: Array) -> Array:
        return gradient(jax.tree.map(lambda x: jnp.roll(x, shift, 0), batch))

    # Under one dropout mask the gradient may be tiny, so take the largest over several orders.
    orders = jax.lax.map(rotated, jnp.arange(examples_in(batch)))
    once = orders[jnp.argmax(jnp.linalg.norm(orders, axis=1))]
    repeated, more = (
        gradient(jax.tree.map(functools.partial(jnp.repeat, repeats=times, axis=0), batch))
        for times in (_TEST_REPEATS, 4 * _TEST_REPEATS)
    )
    singles = jax.lax.map(gradient, jax.tree.map(lambda x: x[:, None], batch))
    vectors = once, repeated, more, singles / len(singles) ** 0.5, once - singles.mean(0)
    return jnp.stack(list(map(jnp.linalg.norm, vectors)))


def _mean_over_chunks(batch_mean: Callable[[PyTree, ArrayLike], T], data: PyTree, size: int) -> T:
    """The mean of `batch_mean(batch, first_row)` over the data, `size` examples at a time."""
    count = examples_in(data)
    chunks, rest = divmod(count, size)

    def share(first: Array | int, length: int) -> T:
        batch = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, length), data)
        return jax.tree.map(lambda mean: mean * (length / count), batch_mean(batch, first))

    def add(chunk: Array, total: T) -> T:
        return jax.tree.map(jnp.add, total, share(chunk * size, size))

    if rest:
        total = share(chunks * size, rest)
    else:
        total = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: share(0, size)))
    return jax.lax.fori_loop(0, chunks, add, total) if chunks else total


def widen(leaf: ArrayLike) -> Array:
    """The leaf in float32 if it is a narrower float."""
    array = jnp.asarray(leaf)
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if narrow else array


def flatten(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(tree)])
