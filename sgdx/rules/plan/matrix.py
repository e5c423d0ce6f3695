"""`Matrix`: how a weight of any shape is read as matrices, and cut into its fused parts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx.rules.rule import Shape


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The axes along which a weight is a matrix. Its other axes make a stack of such matrices.

    Attributes:
        inputs: the axis, or the axes flattened into one, that the layer sums over.
        outputs: the axis or axes of the layer's outputs.
        split: for a fused kernel, the number of outputs in each part. Each part is a matrix of its
            own. If the numbers cover only a fraction of the outputs they repeat, as for a kernel
            that holds the query, key and value of one head after another.

    >>> Matrix(inputs=1, outputs=(2, 3)).shape((6, 32, 4, 8))  # six layers of four heads
    (6, 32, 32)
    >>> Matrix(split=(32, 8, 8)).part_shapes((32, 48))  # grouped-query attention
    [(32, 32), (32, 8), (32, 8)]
    """

    inputs: int | Sequence[int] = -2
    outputs: int | Sequence[int] = -1
    split: Sequence[int] = ()

    def __post_init__(self) -> None:
        for field in "inputs", "outputs":
            axes = getattr(self, field)
            axes = tuple(axes) if isinstance(axes, Sequence) else (axes,)
            if not axes or not all(isinstance(axis, int) for axis in axes):
                raise TypeError(f"{field} must be an axis or several, not {getattr(self, field)!r}")
            object.__setattr__(self, field, axes)
        sizes = self.split
        if not isinstance(sizes, Sequence) or not all(isinstance(n, int) and n > 0 for n in sizes):
            raise TypeError(f"split must list the number of outputs in each part, not {sizes!r}")
        object.__setattr__(self, "split", tuple(sizes))

    def axes(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        """The axes of the stack, of the inputs and of the outputs, counted from 0."""
        sides = [np.atleast_1d(side).tolist() for side in (self.inputs, self.outputs)]
        given = [*sides[0], *sides[1]]
        taken = {axis % len(shape) for axis in given if -len(shape) <= axis < len(shape)}
        if len(taken) < len(given):
            raise ValueError(f"{self} must name different axes of the shape {shape}")
        inputs, outputs = (tuple(axis % len(shape) for axis in side) for side in sides)
        return tuple(axis for axis in range(len(shape)) if axis not in taken), inputs, outputs

    def shape(self, shape: Shape) -> Shape:
        """(how many matrices, inputs, outputs) for a weight of this shape, before any split."""
        return tuple(math.prod(shape[axis] for axis in side) for side in self.axes(shape))

    @property
    def unsplit(self) -> "Matrix":
        """How each part is read."""
        return Matrix(self.inputs, self.outputs)

    @property
    def transposed(self) -> "Matrix":
        """With the inputs and the outputs exchanged, and no split."""
        return Matrix(self.outputs, self.inputs)

    def part_shapes(self, shape: Shape) -> list[Shape]:
        """The shape of each part of a weight."""
        if not self.split:
            return [shape]
        axis, repeats, sizes = self._cut(shape)
        return [_with_axis(shape, axis, repeats * size) for size in sizes]

    def parts(self, x: Array) -> tuple[Array, ...]:
        """The parts of a fused weight, or of an array of its shape."""
        axis, repeats, sizes = self._cut(x.shape)
        sharding, x = jax.typeof(x).sharding, _gathered(x, axis)
        rounds = x.reshape(_with_axis(x.shape, axis, repeats, sum(sizes)))
        pieces = jax.lax.split(rounds, sizes, axis + 1)
        pairs = zip(pieces, self.part_shapes(x.shape), strict=True)
        return tuple(_sharded(piece.reshape(shape), sharding) for piece, shape in pairs)

    def joined(self, parts: Sequence[Array], like: Array) -> Array:
        """The reverse of `parts`, with the shape and the sharding of `like`."""
        axis, repeats, sizes = self._cut(like.shape)
        pieces = [
            _gathered(part, axis).reshape(_with_axis(like.shape, axis, repeats, size))
            for part, size in zip(parts, sizes, strict=True)
        ]
        whole = jnp.concatenate(pieces, axis + 1).reshape(like.shape)
        return _sharded(whole, jax.typeof(like).sharding)

    def _cut(self, shape: Shape) -> tuple[int, int, list[int]]:
        """The axis that is cut, how often the parts repeat along it, and their lengths there."""
        later = self.shape(shape)[2]
        for axis in self.axes(shape)[2]:
            later //= shape[axis]
            sizes = [size // later for size in self.split]
            if not any(size % later for size in self.split) and shape[axis] % sum(sizes) == 0:
                return axis, shape[axis] // sum(sizes), sizes
        raise ValueError(f"{self} does not divide the outputs of the shape {shape}")


Treatment = Matrix | Literal["adamw"]
# A weight's treatment and its role.
Reading = tuple[Treatment, str]


def _with_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _gathered(x: Array, axis: int) -> Array:
    """An explicit mesh refuses to cut an axis that is sharded."""
    sharding = jax.typeof(x).sharding
    spec = [None if i == axis else names for i, names in enumerate(sharding.spec)]
    return _sharded(x, sharding.update(spec=jax.P(*spec)))


def _sharded(x: Array, sharding: jax.NamedSharding) -> Array:
    """`x` on an explicit mesh, sharded as given along each axis that the devices divide."""
    if not sharding.mesh.explicit_axes:
        return x

    def devices(names: str | tuple[str, ...] | None) -> int:
        return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))

    pairs = zip(sharding.spec, x.shape, strict=False)
    spec = [None if size % devices(names) else names for names, size in pairs]
    mesh = sharding.mesh if isinstance(x, jax.core.Tracer) else x.sharding.mesh  # type: ignore[attr-defined]
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P(*spec)))
