"""`View`: where a weight's axes lie in an array that was made from it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sgdx.rules.rule import Shape


class Run(NamedTuple):
    """`size` indices, `stride` apart, of a weight's axis. The axis is None if it is the data's."""

    axis: int | None
    stride: int
    size: int


# The runs that are flattened into one dimension of an array, outermost first.
Dim = tuple[Run, ...]


def whole(size: int, axis: int | None = None) -> Dim:
    return (Run(axis, 1, size),) if size > 1 else ()


class View(NamedTuple):
    """An array as a rearranged weight or, if `is_product`, as the output of that weight's layer."""

    weight: int
    dims: tuple[Dim, ...]
    is_product: bool = False

    def axes(self, dims: Iterable[int]) -> Shape:
        """The weight's axes in these dimensions of the array."""
        found = {run.axis for dim in dims for run in self.dims[dim] if run.axis is not None}
        return tuple(sorted(found))

    @property
    def is_matrix(self) -> bool:
        return len(self.axes(range(len(self.dims)))) > 1

    @property
    def has_data_axes(self) -> bool:
        return any(run.axis is None for dim in self.dims for run in dim)

    def picked(self, dims: Iterable[int | None], shape: Shape) -> "View":
        """For an array of `shape` that has these old dimensions. None stands for a new one."""
        pairs = zip(dims, shape, strict=True)
        new = (
            whole(size) if dim is None else _resized(self.dims[dim], size) for dim, size in pairs
        )
        return self._replace(dims=tuple(new))

    def resized(self, shape: Shape) -> "View":
        return self.picked(range(len(shape)), shape)

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the new dimensions cut across the runs."""
        runs, dims = [run for dim in self.dims for run in dim], []
        for size in shape:
            dim = []
            while size > 1:
                run = runs.pop(0)
                if size % run.size and run.size % size:
                    if run.axis is not None or not runs or runs[0].axis is not None:
                        return None
                    # The order of the data's own axes does not matter.
                    runs[0] = Run(None, 1, run.size * runs[0].size)
                    continue
                if run.size > size:
                    runs.insert(0, run._replace(size=run.size // size))
                    run = Run(run.axis, run.stride * (run.size // size), size)
                dim.append(run)
                size //= run.size
            dims.append(tuple(dim))
        return self._replace(dims=tuple(dims))


class Cut(NamedTuple):
    """The indices from `start` to `stop` in each `period` of a weight's axis."""

    axis: int
    period: int
    start: int
    stop: int


def cut(dim: Dim, start: int, stop: int) -> Cut | None:
    """What a slice of a dimension takes of the weight; None if it is not a slice of one axis."""
    inner = math.prod(run.size for run in dim[1:])
    if not dim or dim[0].axis is None or start % inner or stop % inner:
        return None
    axis, stride, size = dim[0].axis, dim[0].stride, dim[0].size
    return Cut(axis, stride * size, start // inner * stride, stop // inner * stride)


def _resized(dim: Sequence[Run], size: int) -> Dim:
    """A slice, a padding or a shard changes the outermost run."""
    inner = math.prod(run.size for run in dim[1:])
    if not dim or size % inner:
        return whole(size)
    outer = [dim[0]._replace(size=size // inner)] if size > inner else []
    return (*outer, *dim[1:])
