"""What keeps the processes of one run in step: their shares of a batch, and their decisions.

A process that skips a compiled call leaves the others waiting for ever. So whatever only one of
them can know, such as the end of its data, is exchanged before any of them acts on it.
"""

import contextlib
import dataclasses
import functools
import math
import operator
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sgdx._trees import PyTree
from sgdx.training.arguments import check_integers, is_stream, mesh_sharding
from sgdx.training.stacking import as_array

_FAILED, _ENDED = -1, -2


def spanning_mesh(tree: PyTree) -> Mesh | None:
    """The mesh of the tree's arrays, if it spans several processes."""
    if jax.process_count() > 1:
        for sharding in map(mesh_sharding, jax.tree.leaves(tree)):
            if sharding and isinstance(sharding.mesh, Mesh) and sharding.mesh.is_multi_process:
                return sharding.mesh
    return None


def is_first_process(mesh: Mesh | None) -> bool:
    return mesh is None or jax.process_index() == _owners(mesh).min()


def exchange(mesh: Mesh | None, number: int) -> list[int]:
    """Every process's number. Raises if one has failed inside `failing_together`."""
    numbers = [number] if mesh is None else _gather(mesh, np.array([number], np.int32)).tolist()
    if _FAILED in numbers:
        raise RuntimeError("the loader or the callback of another process failed; see its error")
    return numbers


@contextlib.contextmanager
def failing_together(mesh: Mesh | None) -> Iterator[None]:
    """If the block raises, so does the `exchange` that the other processes make after it."""
    try:
        yield
    except Exception:
        if mesh is not None:
            _gather(mesh, np.array([_FAILED], np.int32))
        raise


def check_same(mesh: Mesh, **arguments: object) -> None:
    for name, value in arguments.items():
        if len(set(exchange(mesh, _digest(value)))) > 1:
            raise ValueError(f"every process must give fit the same {name}; here it is {value}")


def as_global(mesh: Mesh, name: str, data: Any) -> PyTree:
    """An iterator or a loader of global batches, from one of shares. Arrays must be global."""
    if isinstance(data, Iterator):
        return iter(_GlobalBatches(mesh, name, data, 0))
    if is_stream(data):
        return _GlobalBatches(mesh, name, data, min(exchange(mesh, operator.length_hint(data))))
    if not all(map(spanning_mesh, jax.tree.leaves(data))):
        raise ValueError(
            f"the mesh spans several processes, but {name} has arrays of this process alone. Join "
            "them with jax.make_array_from_process_local_data, or pass a loader of batches"
        )
    return data


@dataclasses.dataclass(frozen=True)
class _GlobalBatches:
    """Joins the processes' batches, until one process has no more."""

    mesh: Mesh
    name: str
    shares: Iterable[PyTree]
    length: int  # of the shortest process's loader, or 0 if unknown

    def __length_hint__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[PyTree]:
        shares = self._read()
        while True:
            with failing_together(self.mesh):
                share, form = next(shares, (None, None))
            digests = set(exchange(self.mesh, _ENDED if form is None else _digest(form)))
            if _ENDED in digests:
                break
            if len(digests) > 1:
                raise ValueError(
                    f"the processes' shares of a batch of {self.name} must have equal shapes, "
                    f"types and scalars; here they are {form}. Drop or pad a short last batch"
                )
            yield jax.tree.map(functools.partial(_joined, self.mesh), share)
        if form is not None:
            message = f"another process ran out of {self.name}, so the rest here is left out"
            warnings.warn(message, stacklevel=1)

    def _read(self) -> Iterator[tuple[PyTree, list[str]]]:
        """Each share, and a description of what must be the same in every process."""
        for batch in self.shares:
            share = jax.tree.map(_on_host_unless_global, batch)
            check_integers(self.name, share)
            leaves = jax.tree.leaves(share)
            yield share, [f"{x.dtype}{list(x.shape)}" if x.ndim else str(x) for x in leaves]


def _on_host_unless_global(x: object) -> Array | np.ndarray:
    # A copy, because a loader may refill its buffers.
    return as_array(x) if spanning_mesh(x) else np.asarray(x).copy()


def _joined(mesh: Mesh, share: Array | np.ndarray) -> Array:
    """All the processes' rows, sharded along the mesh's axes that cross between processes."""
    if isinstance(share, Array):
        return share
    owners, spec = _owners(mesh), PartitionSpec()
    crossing = tuple(x for i, x in enumerate(mesh.axis_names) if np.diff(owners, axis=i).any())
    shards_here = math.prod(mesh.shape[x] for x in crossing) // len(np.unique(owners))
    if share.ndim and len(share) % shards_here:
        share = _gather(mesh, share)  # the devices do not divide the rows, so each gets them all
    elif share.ndim:
        spec = PartitionSpec(crossing)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), share)


def _gather(mesh: Mesh, rows: np.ndarray) -> np.ndarray:
    """Every process's rows, one after another, on the host."""
    by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    spread = jax.make_array_from_callback((mesh.size, *rows.shape), by_device, lambda _: rows[None])
    first_devices = np.sort(np.unique(_owners(mesh), return_index=True)[1])
    everywhere = jax.device_put(spread, NamedSharding(mesh, PartitionSpec()))
    return np.concatenate(np.asarray(everywhere)[first_devices])


@functools.lru_cache(maxsize=8)
def _owners(mesh: Mesh) -> np.ndarray:
    """The process of each device of the mesh."""
    return np.vectorize(lambda device: device.process_index)(mesh.devices)


def _digest(value: object) -> int:
    """A hash that is the same in every process, and never negative."""
    return zlib.crc32(str(value).encode()) >> 1
