"""How arrays are cut into batches, and an epoch into records."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from sgdx._trees import PyTree
from sgdx.training.arguments import check_count, check_integers, count_examples, mesh_sharding

Sampling = Literal["shuffle", "independent"]

# Folded into the user's key, so that these draws differ from any keys that the user splits off it.
_ORDER_TAG, _SAMPLE_TAG = 0x5D6_0001, 0x5D6_0003


@dataclasses.dataclass(frozen=True)
class Batches:
    """One epoch: `whole` batches of `size`, then one of `rest` examples if any are left."""

    examples: int
    size: int
    sampling: Sampling | None  # None: the full batch, which is not shuffled
    record_every: int | None
    shardings: tuple[NamedSharding | None, ...]  # of each array in the data

    @classmethod
    def of(
        cls, data: PyTree, size: int | None, sampling: Sampling, record_every: int | None
    ) -> "Batches":
        if sampling not in ("shuffle", "independent"):
            raise ValueError(f"sampling must be 'shuffle' or 'independent', got {sampling!r}")
        if sampling == "independent" and size is None:
            raise ValueError("sampling='independent' needs a batch_size")
        examples = 1 if data is None and size is None else count_examples("data", data)
        size = examples if size is None else check_count("batch_size", size)
        if sampling == "shuffle" and size > examples:
            raise ValueError(
                f"batch_size={size} is larger than the data, which has {examples} examples; "
                "batch_size=None is the full batch"
            )
        check_integers("data", data)
        full = sampling == "shuffle" and size == examples
        shardings = tuple(map(mesh_sharding, jax.tree.leaves(data)))
        return cls(examples, size, None if full else sampling, record_every, shardings)

    @property
    def steps(self) -> int:
        return -(-self.examples // self.size)

    @property
    def rest(self) -> int:
        return self.examples % self.size if self.sampling == "shuffle" else 0

    @property
    def whole(self) -> int:
        return self.steps - bool(self.rest)

    @property
    def stride(self) -> int:
        """Steps from one record to the next; the epoch's last record may come sooner."""
        return min(self.record_every or self.steps, self.steps)

    @property
    def records(self) -> int:
        return -(-self.steps // self.stride)

    def steps_in(self, epochs: int | None, offset: int = 0) -> int:
        """The steps left in that many epochs, by default one, when `offset` steps are done."""
        return max((1 if epochs is None else epochs) * self.steps - offset, 0)

    def record_ends(self, offset: int, steps: int, most: int, one_epoch: bool = True) -> np.ndarray:
        """After how many of the next `steps` steps each record comes, for up to `most` records.

        With `one_epoch`, if an epoch has several records, only those of the current one are listed.
        """
        if self.records == 1:
            ends = np.arange(1, most + 1) * self.steps - offset
        else:
            first = offset // self.stride
            last = min(first + most, self.records) if one_epoch else first + most
            epochs, part = np.divmod(np.arange(first, last) + 1, self.records)
            ends = epochs * self.steps + part * self.stride - offset
        return np.minimum(ends[: np.searchsorted(ends, steps) + bool(steps)], steps)

    def order(self, key: Array, epoch: ArrayLike) -> Array:
        """The indices of an epoch's examples, in order of use."""
        key = jax.random.fold_in(jax.random.fold_in(key, _ORDER_TAG), epoch)
        if self.sampling == "shuffle":
            return jax.random.permutation(key, self.examples)
        count = self.steps * self.size if self.sampling else 0
        return jax.random.randint(key, (count,), 0, self.examples)

    def sample(self, key: Array, size: int) -> Array:
        """The indices of `size` random examples, independent of every epoch's order."""
        key = jax.random.fold_in(key, _SAMPLE_TAG)
        # Among far more examples than that, repeats are rare and a shuffle is slow.
        if size <= self.examples <= 10 * size:
            return jax.random.permutation(key, self.examples)[:size]
        return jax.random.randint(key, (size,), 0, self.examples)

    def take(self, data: PyTree, order: Array, index: Array | int, size: int) -> PyTree:
        """`size` examples, from where batch number `index` starts in `order`."""
        if self.sampling is None:
            return data
        indices = jax.lax.dynamic_slice_in_dim(order, index * self.size, size)
        leaves, tree = jax.tree.flatten(data)
        pairs = zip(leaves, self.shardings, strict=True)
        return jax.tree.unflatten(tree, [_rows(leaf, indices, where) for leaf, where in pairs])


def _rows(array: Array, indices: Array, sharding: NamedSharding | None) -> Array:
    """`array[indices]`, sharded as `array` is if the shards divide the batch."""
    rows = jnp.asarray(array).at[indices]
    if sharding is None:
        return rows.get(mode="promise_in_bounds")
    shards = len(array) // sharding.shard_shape(array.shape)[0]
    if len(indices) % shards:
        sharding = NamedSharding(sharding.mesh, PartitionSpec(None, *tuple(sharding.spec)[1:]))
    if sharding.mesh.explicit_axes:
        return rows.get(mode="promise_in_bounds", out_sharding=sharding)
    return jax.lax.with_sharding_constraint(rows.get(mode="promise_in_bounds"), sharding)
