"""How `fit` cuts data into batches, and an epoch into records."""

import dataclasses
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

Sampling = Literal["shuffle", "independent"]

# Keeps the shuffles apart from keys that the caller splits off the same key.
_ORDER_TAG, _SAMPLE_TAG = 0x5D6_0001, 0x5D6_0003


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def check_length(epochs: int | None, steps: int | None, record_every: int | None) -> None:
    if epochs is not None and steps is not None:
        raise ValueError("give the length of the run as epochs= or as steps=, not both")
    for name, count in {"epochs": epochs, "steps": steps, "record_every": record_every}.items():
        if count is not None:
            check_count(name, count, least=int(name == "record_every"))


def count_examples(name: str, data: Any) -> int:
    """The common length of the arrays in `data`."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        where = name + jax.tree_util.keystr(path)
        if not isinstance(leaf, jax.Array | np.ndarray) or leaf.ndim == 0:
            raise TypeError(
                f"{where} must be an array with one row per example, got {leaf!r:.60}. Convert "
                "lists and tensors with np.asarray, and check the order of the arguments: "
                "loss, params, data, optimizer"
            )
        lengths[where] = len(leaf)
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"the arrays in {name} have unequal lengths: {lengths}. Each needs one row per "
            "example; the order of the arguments is loss, params, data, optimizer"
        )
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty: it has no examples")
    return max(lengths.values())


def check_integers(name: str, tree: Any) -> None:
    """Refuse the integers that would wrap around when JAX narrows them to 32 bits."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype in (np.int64, np.uint64):
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            for extreme in (leaf.min(initial=0), leaf.max(initial=0)):
                if not limits.min <= int(extreme) <= limits.max:
                    raise ValueError(
                        f"{name}{jax.tree_util.keystr(path)} holds {extreme}, which does not fit "
                        f"JAX's {limits.dtype}. Convert it to floats, renumber it, or set "
                        "jax_enable_x64"
                    )


def mesh_sharding(leaf: Any) -> NamedSharding | None:
    traced = isinstance(leaf, jax.core.Tracer)
    sharding = None if traced else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


@dataclasses.dataclass(frozen=True)
class Batches:
    """One epoch: `whole` batches of `size`, then one of `rest` examples if any are left."""

    examples: int
    size: int
    sampling: Sampling | None  # None: the full batch, in its own order
    record_every: int | None
    shardings: tuple[NamedSharding | None, ...]

    @classmethod
    def of(
        cls, data: Any, size: int | None, sampling: Sampling, record_every: int | None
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
        return min(int(self.record_every or self.steps), self.steps)

    @property
    def records(self) -> int:
        return -(-self.steps // self.stride)

    def steps_in(self, epochs: int | None, offset: int = 0) -> int:
        """The steps in that many epochs, by default one, when `offset` of them are done."""
        return max((1 if epochs is None else int(epochs)) * self.steps - offset, 0)

    def ends(self, offset: int, steps: int, most: int, one_epoch: bool = True) -> np.ndarray:
        """For at most `most` records of the next `steps` steps, how many steps lead up to each.

        With `one_epoch`, records within an epoch stop at its end, so that they share one order.
        """
        if self.records == 1:
            ends = np.arange(1, most + 1) * self.steps - offset
        else:
            first = offset // self.stride
            last = min(first + most, self.records) if one_epoch else first + most
            epochs, part = np.divmod(np.arange(first, last) + 1, self.records)
            ends = epochs * self.steps + part * self.stride - offset
        return np.minimum(ends[: np.searchsorted(ends, steps) + bool(steps)], steps)

    def draw(self, key: jax.Array, epoch: Any) -> jax.Array:
        """The indices of an epoch's examples, in order of use."""
        key = jax.random.fold_in(jax.random.fold_in(key, _ORDER_TAG), epoch)
        if self.sampling == "shuffle":
            return jax.random.permutation(key, self.examples)
        count = self.steps * self.size if self.sampling else 0
        return jax.random.randint(key, (count,), 0, self.examples)

    def sample(self, key: jax.Array, size: int) -> jax.Array:
        """The indices of `size` random examples, which no epoch's order depends on."""
        key = jax.random.fold_in(key, _SAMPLE_TAG)
        if size <= self.examples <= 10 * size:  # of more, repeats are rare and a shuffle is slow
            return jax.random.permutation(key, self.examples)[:size]
        return jax.random.randint(key, (size,), 0, self.examples)

    def take(self, data: Any, order: jax.Array, first: Any, size: int) -> Any:
        """The `size` examples from place `first` in the order."""
        if self.sampling is None:
            return data
        indices = jax.lax.dynamic_slice_in_dim(order, first, size)
        leaves, tree = jax.tree.flatten(data)
        pairs = zip(leaves, self.shardings, strict=True)
        return jax.tree.unflatten(tree, [_rows(leaf, indices, where) for leaf, where in pairs])


def _rows(array: jax.Array, indices: jax.Array, sharding: NamedSharding | None) -> jax.Array:
    """`array[indices]`, spread over the devices as `array` is."""
    rows = jnp.asarray(array).at[indices]
    if sharding is None:
        return rows.get(mode="promise_in_bounds")
    shards = len(array) // sharding.shard_shape(array.shape)[0]
    if len(indices) % shards:
        sharding = NamedSharding(sharding.mesh, PartitionSpec(None, *tuple(sharding.spec)[1:]))
    if sharding.mesh.explicit_axes:
        return rows.get(mode="promise_in_bounds", out_sharding=sharding)
    return jax.lax.with_sharding_constraint(rows.get(mode="promise_in_bounds"), sharding)
