"""The plan: which weights are matrices, along which axes, and which are left to AdamW."""

import dataclasses
import fnmatch
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import optax

from sgdx import _frameworks
from sgdx._trees import Path, PyTree, is_trainable
from sgdx.rules.rule import Shape

_GAINS = {"scale", "gain", "gamma"}
_BIASES = {"bias", "b", "beta", "offset"}
_NORMS = {"norm", "ln", "layernorm", "rmsnorm", "groupnorm", "batchnorm"}
_KERNELS = {"kernel", "weight", "w"}
_TABLES = {"embedding", "embeddings", "embed", "emb", "table", "wte", "wpe"}
_HEADS = {"head", "logits", "classifier", "unembed", "unembedding", "readout"}
_PROJECTIONS = {"query", "key", "value", "q", "k", "v"}


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The axes along which a weight is a matrix. Its other axes make a stack of such matrices.

    Attributes:
        inputs: the axis, or the axes flattened into one, that the layer sums over.
        outputs: the axis or axes of the layer's outputs.

    >>> Matrix(inputs=1, outputs=(2, 3)).shape((6, 32, 4, 8))  # six layers of four heads
    (6, 32, 32)
    """

    inputs: int | Sequence[int] = -2
    outputs: int | Sequence[int] = -1

    def __post_init__(self) -> None:
        for field in "inputs", "outputs":
            axes = getattr(self, field)
            axes = tuple(axes) if isinstance(axes, Sequence) else (axes,)
            if not axes or not all(isinstance(axis, int) for axis in axes):
                raise TypeError(f"{field} must be an axis or several, not {getattr(self, field)!r}")
            object.__setattr__(self, field, axes)

    def axes(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        """The axes of the stack, of the inputs and of the outputs, counted from 0."""
        sides: Any = self.inputs, self.outputs
        given = [*sides[0], *sides[1]]
        taken = {axis % len(shape) for axis in given if -len(shape) <= axis < len(shape)}
        if len(taken) < len(given):
            raise ValueError(f"{self} must name different axes of the shape {shape}")
        inputs, outputs = (tuple(axis % len(shape) for axis in side) for side in sides)
        return tuple(axis for axis in range(len(shape)) if axis not in taken), inputs, outputs

    def shape(self, shape: Shape) -> Shape:
        """(how many matrices, inputs, outputs) for a weight of this shape."""
        return tuple(math.prod(shape[axis] for axis in side) for side in self.axes(shape))


Treatment = Matrix | Literal["adamw"]
Overrides = Mapping[str, Treatment]


class Entry(NamedTuple):
    """One weight in a plan: its shape, its treatment, and the reason for that."""

    shape: Shape
    treatment: Treatment
    role: str


class PlanTable(dict[str, Entry]):
    """Each trainable weight's `Entry`, by its path. It prints as a table."""

    def __str__(self) -> str:
        rows = [(path, str(e.shape), e.role, _describe(e)) for path, e in self.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _describe(entry: Entry) -> str:
    if not isinstance(entry.treatment, Matrix):
        return "AdamW"
    count, inputs, outputs = entry.treatment.shape(entry.shape)
    return f"{'matrix' if count == 1 else f'{count} matrices'} of {inputs} x {outputs}"


def plan(params: PyTree, overrides: Overrides | None = None) -> PlanTable:
    """How `soap`, `muon` and other rules of matrix scope treat each weight.

    Hidden kernels are matrices. Embeddings, the head, gains and biases are left to AdamW. The roles
    are read from Equinox's layer types, and otherwise from names and from the shapes of a kernel's
    neighbours. A shape that can be read in two ways is an error.

    Args:
        params: the weights, or their `jax.ShapeDtypeStruct`s.
        overrides: the optimizer's `plan=` argument. It maps patterns of paths, in which `*` stands
            for anything, to "adamw" or a `Matrix`. The first pattern that matches a path holds.

    >>> dense = {"kernel": jnp.ones((8, 8)), "bias": jnp.ones(8)}
    >>> params = {"experts": jnp.ones((4, 8, 32)), "hidden": dense, "head": dense}
    >>> print(plan(params, {"experts": Matrix(inputs=1, outputs=2)}))
    experts        (4, 8, 32)  override  4 matrices of 8 x 32
    head/bias      (8,)        vector    AdamW
    head/kernel    (8, 8)      head      AdamW
    hidden/bias    (8,)        vector    AdamW
    hidden/kernel  (8, 8)      dense     matrix of 8 x 8
    """
    return PlanTable((path, entry) for path, entry in entries(params, overrides) if entry)


def entries(params: PyTree, overrides: Overrides | None) -> list[tuple[str, Entry | None]]:
    """Each leaf's path and entry, in order. A leaf that is not trained has no entry."""
    check_overrides(overrides)
    model = _Model(params)
    names = ["/".join(path) for path in model.paths]
    known = names + ["/".join(path) for path in model.masked]
    for pattern in overrides or ():
        if not fnmatch.filter(known, pattern) and model.shapes:
            raise ValueError(
                f"the plan's pattern {pattern!r} matches no weight; paths look like {names[-1]!r}"
            )

    def entry(path: Path, name: str) -> Entry | None:
        if path not in model.shapes:
            return None
        shape = model.shapes[path]
        for pattern, treatment in (overrides or {}).items():
            if fnmatch.fnmatchcase(name, pattern):
                if isinstance(treatment, Matrix):
                    try:
                        treatment.axes(shape)
                    except ValueError as error:
                        raise ValueError(f"{error}, of the weight at {name!r}") from None
                return Entry(shape, treatment, "override")
        return Entry(shape, *model.read(path))

    return [(name, entry(path, name)) for path, name in zip(model.paths, names, strict=True)]


def vectors(params: PyTree) -> list[bool]:
    """For each leaf in order, whether it is a gain, a bias or another vector."""
    model = _Model(params)
    return [path in model.shapes and model.is_vector(path) for path in model.paths]


def check_overrides(overrides: Overrides | None) -> None:
    if overrides is not None and not (
        isinstance(overrides, Mapping)
        and all(isinstance(pattern, str) for pattern in overrides)
        and all(isinstance(t, Matrix) or t == "adamw" for t in overrides.values())
    ):
        raise TypeError(
            'plan must map patterns of paths to "adamw" or a sgdx.Matrix, as in '
            f'{{"*/output/kernel": "adamw"}}, not {overrides!r}'
        )


def _path(keys: jax.tree_util.KeyPath) -> Path:
    """The path as its user knows it: without the `.value` of Flax's boxes."""
    keys = keys[:-1] if _frameworks.is_boxed(keys) else keys
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _words(name: str) -> list[str]:
    """LayerNorm_0 is layer, norm and 0."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _split(inputs_from: int, outputs_from: int, ndim: int) -> Matrix:
    """Flax's order of axes: the stack, the inputs, the outputs."""
    return Matrix(range(inputs_from, outputs_from), range(outputs_from, ndim))


class _Model:
    """The names and shapes in a tree of weights. A layer is the node that holds a leaf."""

    def __init__(self, params: PyTree) -> None:
        def find(is_wanted: Callable[[object], bool]) -> dict[Path, object]:
            nodes = jax.tree.leaves_with_path(params, is_leaf=is_wanted)
            return {_path(keys): node for keys, node in nodes if is_wanted(node)}

        leaves = [(_path(keys), x) for keys, x in jax.tree.leaves_with_path(params)]
        self.paths = [path for path, _ in leaves]
        self.shapes = {p: tuple(getattr(x, "shape", ())) for p, x in leaves if is_trainable(x)}
        self.equinox, self.masked = find(_frameworks.is_equinox_layer), list(find(_is_masked))
        self.below: dict[Path, list[Path]] = {}
        for path in self.shapes:
            for length in range(len(path)):
                self.below.setdefault(path[:length], []).append(path)

    def read(self, path: Path) -> tuple[Treatment, str]:
        shape = self.shapes[path]
        stack = self.stack(path)
        if self.is_vector(path):
            return "adamw", "vector"
        if self.is_table(path):
            return "adamw", "embedding"
        if _HEADS.intersection(self.label(path)[-1:]) or path[:-1] == self.last_layer:
            return "adamw", "head"
        matrix, role = self.read_kernel(path, stack)
        return ("adamw", "vector") if 1 in matrix.shape(shape)[1:] else (matrix, role)

    def is_vector(self, path: Path) -> bool:
        long_axes = sum(size > 1 for size in self.shapes[path][self.stack(path) :])
        return long_axes < 2 or self.is_named_vector(path)

    def label(self, path: Path) -> list[str]:
        """The words, but for numbers, that name a leaf. A kernel is named by its layer."""
        names = path[:-1] if path and path[-1] in _KERNELS else path
        spelt = ([word for word in _words(name) if not word.isdigit()] for name in reversed(names))
        return next(filter(None, spelt), [])

    def is_gain(self, path: Path) -> bool:
        if layer := self.equinox.get(path[:-1]):
            return "Norm" in type(layer).__name__
        last = self.label(path)[-1:]
        return path[-1:] != ("kernel",) and bool((_GAINS | _NORMS).intersection(last))

    def is_named_vector(self, path: Path) -> bool:
        # LoRA's second factor is often called b too, but then there is no kernel beside it.
        beside_kernel = any((*path[:-1], name) in self.shapes for name in _KERNELS)
        is_bias = "bias" in self.label(path)[-1:] or (beside_kernel and path[-1] in _BIASES)
        return is_bias or self.is_gain(path)

    def is_table(self, path: Path) -> bool:
        if layer := self.equinox.get(path[:-1]):
            return hasattr(layer, "num_embeddings")
        return path[-1:] != ("kernel",) and bool(_TABLES.intersection(self.label(path)))

    @functools.cached_property
    def last_layer(self) -> Path | None:
        """The last of the model's own numbered dense layers, such as Dense_2, fc2 or layers[2]."""
        # A whole layer may be masked, and not just its kernel.
        masked = [p if _KERNELS.intersection(p[-1:]) else (*p, "kernel") for p in self.masked]
        paths = [*self.shapes, *masked]
        root = next(n for n in range(max(map(len, paths)) + 1) if _differ(paths, n))

        def numbered() -> Iterator[tuple[int, Path]]:
            for path in paths:
                layer = path[:-1]
                is_own = len(layer) == root + 1 or (len(layer) == root + 2 and layer[-1].isdigit())
                is_dense = path in masked or len(self.shapes[path]) == 2
                number = is_own and re.search(r"\d+$", layer[-1])
                if number and is_dense and path[-1] in _KERNELS and not self.is_table(path):
                    yield int(number[0]), layer

        return max(numbered(), default=(0, None))[1]

    def stack(self, path: Path) -> int:
        """How many leading axes count layers. A norm's scale is 1-D, so extra axes mean a stack."""
        for length in reversed(range(len(path))):
            if (count := self.stacks[path[:length]]) is not None:
                return count
        return 0

    @functools.cached_property
    def stacks(self) -> dict[Path, int | None]:
        def count(paths: list[Path]) -> int | None:
            ranks = [len(self.shapes[path]) for path in paths if self.is_gain(path)]
            if not ranks:
                return None
            leading = max(min(ranks) - 1, 0)
            return leading if len({self.shapes[path][:leading] for path in paths}) == 1 else 0

        return {node: count(paths) for node, paths in self.below.items()}

    def read_kernel(self, path: Path, stack: int) -> tuple[Matrix, str]:
        shape, layer = self.shapes[path], self.equinox.get(path[:-1])
        ndim = len(shape)
        if hasattr(layer, "in_features"):
            return Matrix(-1, -2), "dense"
        if window := getattr(layer, "num_spatial_dims", 0):
            return Matrix(range(-window - 1, 0), -window - 2), "convolution"
        long = [axis for axis in range(stack, ndim) if shape[axis] > 1]
        if len(long) == 2:
            return Matrix(*long), "dense"
        readings = self.as_attention(path) or self.by_bias(path, stack) or self.as_conv(path, stack)
        if len(readings) == 1:
            return readings[0]
        name = "/".join(path)
        raise ValueError(
            f"the weight at {name!r} has shape {shape}, and nothing beside it tells which axes are "
            f"inputs, outputs or a stack of layers. Pass plan={{{name!r}: sgdx.Matrix(inputs=..., "
            'outputs=...)}, where any other axis is a stack, or "adamw" in place of the Matrix.'
        )

    def as_attention(self, path: Path) -> list[tuple[Matrix, str]]:
        """Flax's kernels: (inputs, heads, size) for the query, and (heads, size, outputs) out."""
        kernels = {
            self.label(p)[0]: self.shapes[p]
            for p in self.below.get(path[:-2], ())
            if len(p) == len(path) > 1 and p[-1] == "kernel" and self.label(p)
        }
        query = kernels.get("query", kernels.get("q", ()))
        out = kernels.get("out", kernels.get("o", ()))
        if len(query) < 3 or query[-2:] != out[-3:-1] or query[-3] == query[-2]:
            return []
        role = self.label(path)[0] if path[-1] == "kernel" else None
        if role in _PROJECTIONS:
            return [(Matrix(-3, (-2, -1)), "attention")]
        return [(Matrix((-3, -2), -1), "attention")] if role in ("out", "o") else []

    def by_bias(self, path: Path, known_stack: int) -> list[tuple[Matrix, str]]:
        """A bias has the axes of the stack and of the outputs, so the others are the inputs."""
        shape, ndim = self.shapes[path], len(self.shapes[path])
        biases = [self.shapes.get((*path[:-1], name)) for name in ("bias", "b")]
        bias = next(filter(None, biases), ())
        if not _KERNELS.intersection(path[-1:]) or not 0 < len(bias) < ndim:
            return []
        readings = []
        for stack in [known_stack] if known_stack else range(len(bias)):
            outputs_from = ndim - len(bias) + stack
            role = "dense" if outputs_from == stack + 1 else "convolution"
            if shape[:stack] + shape[outputs_from:] == bias:
                readings.append((_split(stack, outputs_from, ndim), role))
            if path[-1] != "kernel" and stack == len(bias) - 1 and shape[: stack + 1] == bias:
                # torch's order, with the outputs first
                readings.append((Matrix(range(stack + 1, ndim), stack), role))
        return readings

    def as_conv(self, path: Path, stack: int) -> list[tuple[Matrix, str]]:
        """Flax's convolution without a bias, if its window cannot be a stack of smaller ones."""
        shape = self.shapes[path]
        window = [size for size in shape[stack:-2] if size > 1]
        is_plain = len(window) == 1 or (len(window) == 2 and window[0] == window[1])
        is_named = any("conv" in word for word in self.label(path))
        if path[-1:] == ("kernel",) and is_named and is_plain:
            return [(_split(stack, len(shape) - 1, len(shape)), "convolution")]
        return []


def _differ(paths: Sequence[Path], index: int) -> bool:
    return len({path[index : index + 1] for path in paths}) > 1 or index >= len(paths[0])
