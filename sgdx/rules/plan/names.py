"""Reads a weight's role from its name, its layer's type and its neighbours' shapes."""

import functools
import re
from collections.abc import Callable

import jax
import optax

from sgdx import _frameworks
from sgdx._trees import Path, PyTree, is_trainable
from sgdx.rules.plan.matrix import Matrix, Reading
from sgdx.rules.rule import Shape

_GAINS = {"scale", "gain", "gamma", "norm", "ln", "layernorm", "rmsnorm", "groupnorm", "batchnorm"}
_BIASES = {"b", "beta", "offset"}
_KERNELS = {"kernel", "weight", "w"}
_TABLES = {"embedding", "embeddings", "embed", "emb", "table", "wte", "wpe"}
_HEADS = {"head", "logits", "classifier", "unembed", "unembedding", "readout"}
# These name a head only outside the blocks.
_OUTER_HEADS = {"output", "score", "embed out", "logits dense", "output layer"}
_OUTER_HEADS |= {"qa outputs", "seq relationship", "text projection", "visual projection"}
_BLOCKS = {"layer", "layers", "block", "blocks", "mlp", "ffn", "attention", "attn"}
_STACKS = {"layers", "blocks", "scan", "scanned", "stacked"}
_PROJECTIONS = {"query", "key", "value", "q", "k", "v"}
_FUSED = {"qkv", "qkv proj", "to qkv", "wqkv", "w qkv", "c attn", "in proj weight"}
# Gemma's weights: the inputs and the outputs, among the last three axes.
_EINSUMS = {
    **{f"{name} einsum": ([1], [0, 2]) for name in ("q", "kv", "qkv")},
    "attn vec einsum": ([0, 1], [2]),
    "gating einsum": ([1], [2]),
}


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> list[str]:
    """LayerNorm_0 is layer and norm."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _label(path: Path) -> list[str]:
    """The words that name a leaf. A kernel is named by its layer."""
    names = path[:-1] if path and path[-1] in (*_KERNELS, "weights") else path
    return next(filter(None, map(_words, reversed(names))), [])


def mentions(path: Path, *words: str) -> bool:
    return any(word in words for name in path for word in _words(name))


def is_expert(path: Path) -> bool:
    # MaxText keeps whole blocks, with their attention, under `moe_layers`.
    names = [i for i, name in enumerate(path) if mentions((name,), "expert", "experts", "moe")]
    is_attention = names and mentions(path[names[-1] + 1 :], "attention", "attn")
    return bool(names) and not is_attention and not mentions(path, "shared")


def _is_lora(path: Path) -> bool:
    return mentions(path, "lora") or _label(path) in (["a"], ["b"])


class Names:
    """The names and shapes in a tree of weights. A layer is the node that holds a leaf.

    Attributes:
        spelt: each leaf's path as its user writes it, without the `.value` of Flax's boxes.
        paths: the same, with a flat key such as "lm_head.weight" taken apart.
        shapes: those of the trainable leaves.
    """

    def __init__(self, params: PyTree) -> None:
        def find(is_wanted: Callable[[object], bool]) -> dict[jax.tree_util.KeyPath, object]:
            nodes = jax.tree.leaves_with_path(params, is_leaf=is_wanted)
            return {tuple(keys): node for keys, node in nodes if is_wanted(node)}

        def spell(keys: jax.tree_util.KeyPath) -> str:
            keys = keys[:-1] if keys and keys[:-1] in boxes else keys
            return jax.tree_util.keystr(keys, simple=True, separator="/")

        def apart(keys: jax.tree_util.KeyPath) -> Path:
            name = spell(keys).removesuffix("/value/data_array")  # Penzai's wrappers
            return tuple(re.split(r"[./]", name)) if keys else ()

        boxes, leaves = find(_frameworks.is_box), jax.tree.leaves_with_path(params)
        self.spelt = [spell(keys) for keys, _ in leaves]
        self.paths = [apart(keys) for keys, _ in leaves]
        pairs = zip(self.paths, leaves, strict=True)
        self.shapes = {p: tuple(getattr(x, "shape", ())) for p, (_, x) in pairs if is_trainable(x)}
        self.equinox = {apart(k): x for k, x in find(_frameworks.is_equinox_layer).items()}
        self.masked = [*map(apart, find(lambda node: isinstance(node, optax.MaskedNode)))]
        self.below: dict[Path, list[Path]] = {}
        self.beside: dict[Path, list[Path]] = {}
        for path in self.shapes:
            self.beside.setdefault(path[:-1], []).append(path)
            for length in range(len(path)):
                self.below.setdefault(path[:length], []).append(path)

    def read(self, path: Path) -> Reading | None:
        """None if the weight can be read in more than one way."""
        if self.is_vector(path):
            return "adamw", "vector"
        if self.is_named_head(path):
            return "adamw", "head"
        if [path] == self.last_layers[-1:]:
            # If others may be the head, an override for this one settles it.
            return ("adamw", "head") if len(self.last_layers) == 1 else None
        if self.is_table(path):
            return "adamw", "embedding"
        readings = self.as_kernel(path)
        if len(readings) != 1:
            return None
        matrix, role = readings[0]
        is_thin = isinstance(matrix, Matrix) and 1 in matrix.shape(self.shapes[path])[1:]
        return ("adamw", "vector") if is_thin else (matrix, role)

    # Weights that are left to AdamW.

    def is_vector(self, path: Path) -> bool:
        long_axes = sum(self.shapes[path][axis] > 1 for axis in self.own_axes(path))
        is_decay = _label(path) in (["a", "log"], ["log", "a"])  # of a state-space layer
        return long_axes < 2 or is_decay or self.is_bias(path) or self.is_gain(path)

    def is_gain(self, path: Path) -> bool:
        if layer := self.equinox.get(path[:-1]):
            return "Norm" in type(layer).__name__
        label = _label(path)
        label = _label(path[:-1]) if label == ["g"] else label
        last = label[-2:-1] if label[-1:] in (["g"], ["w"], ["weight"]) else label[-1:]
        return path[-1:] != ("kernel",) and bool(_GAINS.intersection(last))

    def is_bias(self, path: Path) -> bool:
        label = _label(path)
        if "bias" in label[-1:] or (label[-1:] == ["b"] and _GAINS.intersection(label)):
            return True
        if not _BIASES.intersection(label[:1]) or path[-1] in _KERNELS:
            return False
        # LoRA's second factor is often called b too, but then there is an a beside it.
        others = {word for other in self.beside[path[:-1]] for word in _words(other[-1])[:1]}
        return "a" not in others and bool(others & {"g", *_KERNELS, *_GAINS})

    def is_table(self, path: Path) -> bool:
        if layer := self.equinox.get(path[:-1]):
            return hasattr(layer, "num_embeddings")
        is_named = bool(_TABLES.intersection(_label(path))) or _label(path) == ["shared"]
        is_dense = path[-1:] == ("weight",) and (*path[:-1], "bias") in self.shapes
        return is_named and path[-1] != "kernel" and not is_dense

    def is_named_head(self, path: Path) -> bool:
        label = _label(path)
        if _HEADS.intersection(label[-1:]):
            return True
        outer = path[:-2] if _KERNELS.intersection(path[-1:]) else path[:-1]
        if mentions(outer, *_BLOCKS) or any(re.search(r"\d$", name) for name in outer):
            return False
        if mentions(outer[-1:], "predictions", *_HEADS):
            return label in (["decoder"], ["out", "proj"])
        return " ".join(label) in _OUTER_HEADS

    @functools.cached_property
    def last_layers(self) -> list[Path]:
        """If no head is named, the kernels of the model's own numbered layers that may be last."""
        # A whole layer may be masked, and not just its kernel.
        masked = [p if _KERNELS.intersection(p[-1:]) else (*p, "kernel") for p in self.masked]
        paths = [*self.shapes, *masked]
        dense = [p for p in paths if p in masked or len(self.shapes[p]) == 2]
        if any(map(self.is_named_head, dense)):
            return []
        root = 0
        while root < len(paths[0]) and len({path[: root + 1] for path in paths}) == 1:
            root += 1
        numbers = {}
        for path in dense:
            layer = path[:-1]
            is_own = len(layer) == root + 1 or (len(layer) == root + 2 and layer[-1].isdigit())
            number = is_own and re.search(r"\d+$", layer[-1])
            if number and path[-1] in _KERNELS and not self.is_table(path):
                numbers[path] = int(number[0])
        order = sorted(numbers, key=lambda path: (numbers[path], path))
        if not order or not all(path in self.shapes for path in order):
            return order[-1:]
        if (first := (*order[0][:-2], "linear", "w")) in dense:
            order.insert(0, first)  # Haiku's first layer has no number.
        is_automatic = all(re.fullmatch(r"Dense_\d+", path[-2]) for path in order)
        return self.outermost(order) if is_automatic or order[0] == first else order[-1:]

    def outermost(self, order: list[Path]) -> list[Path]:
        """The layers that may run last, by their shapes.

        Linen and Haiku number layers as they are built, so in f(g(x)) the last layer comes first.
        """

        def feeds(first: Path, second: Path) -> bool:
            return self.shapes[first][1] == self.shapes[second][0]

        # The layers from `start` on fit in reverse order.
        start, last = len(order) - 1, order[-1]
        while start and feeds(order[start], order[start - 1]):
            start -= 1
        if not any(feeds(order[start], path) for path in order if path != order[start]):
            return [order[start]]
        # Whichever is outermost, the last to be built runs first, on an earlier layer's output.
        possible = [
            order[i]
            for i in range(start, len(order))
            if i == 0 or any(feeds(path, last) for path in order[max(start - 1, 0) : i])
        ]
        return possible or order[start:]

    # Stacked layers.

    def own_axes(self, path: Path) -> list[int]:
        """The axes that do not count layers, according to the nearest node that shows it."""
        found = (self.stacks[path[:length]] for length in reversed(range(len(path))))
        stack = next((axes for axes in found if axes is not None), ())
        return [axis for axis in range(len(self.shapes[path])) if axis not in stack]

    @functools.cached_property
    def stacks(self) -> dict[Path, Shape | None]:
        return {node: self.stack_of(node, paths) for node, paths in self.below.items()}

    def is_stacked_first(self, node: Path) -> bool:
        """Whether a node holds gains and stacked kernels that all share their first axis."""
        paths = self.below.get(node, [])
        shapes = [self.shapes[path] for path in paths]
        is_shared = len({shape[:1] for shape in shapes}) == 1
        return is_shared and max(map(len, shapes)) > 2 and any(map(self.is_gain, paths))

    def stack_of(self, node: Path, paths: list[Path]) -> Shape | None:
        """The axes that count layers in all the weights under a node; None if it does not show."""
        shapes = [self.shapes[path] for path in paths]

        def shared(*choices: Shape) -> Shape | None:
            for axes in choices:
                is_inside = min(map(len, shapes)) > len(axes)
                if is_inside and len({tuple(x[axis] for axis in axes) for x in shapes}) == 1:
                    return axes
            return None

        # A norm's scale is 1-D, so extra axes mean stacked layers.
        if gains := [self.shapes[path] for path in paths if self.is_gain(path)]:
            gain = min(gains, key=len)
            if len(gain) == 2 and gain[0] > gain[1]:
                return shared((1,), (0,)) or ()
            if len(gain) == 2 and max(map(len, shapes)) > 2:
                # A table may share its width with layers that are stacked on axis 0 further in.
                if any(map(self.is_stacked_first, {path[: len(node) + 1] for path in paths})):
                    return shared((0,)) or ()
                return shared((0,), (1,)) or ()
            return shared(tuple(range(len(gain) - 1))) or ()
        if len(paths) > 1 and all(len(self.shapes[x]) == 3 and _is_lora(x) for x in paths):
            return shared((0,), (1,))
        if not mentions(node[-1:], *_STACKS) or max(map(len, shapes)) < 3:
            return None
        # Numbered layers are not stacked, and convolutions share their window's length anyway.
        numbered = re.compile(r"(layers?|blocks?)?_?\d+", re.IGNORECASE)
        is_unclear = node[-1][-1].isdigit() or any(
            numbered.fullmatch(path[len(node)]) or mentions(path, "conv") for path in paths
        )
        return None if is_unclear else shared((0,))

    # Kernels. Each method gives all the readings that it finds.

    def as_kernel(self, path: Path) -> list[Reading]:
        shape, axes, layer = self.shapes[path], self.own_axes(path), self.equinox.get(path[:-1])
        if hasattr(layer, "in_features"):
            return [self.as_dense(path, len(shape) - 1, len(shape) - 2)]
        if window := getattr(layer, "num_spatial_dims", 0):
            matrix = Matrix(range(-window - 1, 0), -window - 2)
            return [("adamw", "depthwise") if shape[-window - 1] == 1 else (matrix, "convolution")]
        if len(axes) > 2 and (found := self.as_attention(path, axes) or self.as_depthwise(path)):
            return found
        long = [axis for axis in axes if shape[axis] > 1]
        if len(long) == 2:
            return [] if self.may_be_stacked_vectors(path) else [self.as_dense(path, *long)]
        if len(axes) == 3 and is_expert(path):
            return [(Matrix(axes[1], axes[2]), "experts")]
        return self.by_bias(path, axes) or self.as_convolution(path, axes)

    def as_dense(self, path: Path, inputs: int, outputs: int) -> Reading:
        shape = self.shapes[path]
        if " ".join(_label(path)) in _FUSED:
            short, long = sorted((inputs, outputs), key=shape.__getitem__)
            if shape[long] == 3 * shape[short]:
                return Matrix(short, long, [shape[short]] * 3), "fused"
        return Matrix(inputs, outputs), "dense"

    def may_be_stacked_vectors(self, path: Path) -> bool:
        """Whether a bare 2-D weight shares its first axis with all the weights in its layer."""
        shapes = [self.shapes[other] for other in self.beside[path[:-1]]]
        is_bare = not mentions(path[-1:], "router", "gate", *_KERNELS)
        is_stack = len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 2
        return is_bare and is_stack and len(self.own_axes(path)) == len(self.shapes[path]) == 2

    def as_attention(self, path: Path, axes: list[int]) -> list[Reading]:
        """Flax's kernels: (inputs, heads, size) for the query, and (heads, size, outputs) out."""
        last, label = axes[-3:], " ".join(_label(path))
        if label in _EINSUMS:
            inputs, outputs = ([last[i] for i in side] for side in _EINSUMS[label])
            return [(Matrix(inputs, outputs), "dense" if "gating" in label else "attention")]
        if path[-1:] != ("kernel",) or not label:
            return []
        if label in _FUSED and len(axes) == 4 and self.shapes[path][axes[1]] == 3:
            return [(Matrix(axes[0], axes[2:]), "attention")]
        kernels = {
            _label(p)[0]: [self.shapes[p][axis] for axis in self.own_axes(p)]
            for p in self.below.get(path[:-2], ())
            if len(p) == len(path) and p[-1] == "kernel" and _label(p)
        }
        query = kernels.get("query", kernels.get("q", []))
        out = kernels.get("out", kernels.get("o", []))
        if _label(path)[0] in ("out", "o") and len(kernels.get("qkv", ())) == 4:
            query = [kernels["qkv"][0], *kernels["qkv"][2:]]
        if len(query) < 3 or query[-2:] != out[-3:-1] or query[-3] == query[-2]:
            return []
        if _label(path)[0] in _PROJECTIONS:
            return [(Matrix(last[0], last[1:]), "attention")]
        is_out = _label(path)[0] in ("out", "o")
        return [(Matrix(last[:2], last[2]), "attention")] if is_out else []

    def as_depthwise(self, path: Path) -> list[Reading]:
        """A convolution that has one input channel for each output."""
        sizes = [self.shapes[path][axis] for axis in self.own_axes(path)]
        has_one_channel = sizes[1 if path[-1:] == ("weight",) else -2] == 1
        is_projection = _PROJECTIONS.intersection(_label(path)) and "conv" not in _label(path)
        if not has_one_channel or is_projection or self.is_first_convolution(path):
            return []
        return [("adamw", "depthwise")]

    def is_first_convolution(self, path: Path) -> bool:
        """Whether a kernel with one input channel reads grey images or sound.

        The next layer then mixes channels over a window, where after a depthwise one it has none.
        """
        later = re.sub(r"\d+(?=\D*$)", lambda number: str(int(number[0]) + 1), "/".join(path))
        own, other = self.shapes[path], self.shapes.get(tuple(later.split("/")), ())
        if path[-1] != "kernel" or len(other) != len(own):
            return False
        return other[-2] == own[-1] > 1 and max(other[:-2]) > 1

    def by_bias(self, path: Path, axes: list[int]) -> list[Reading]:
        """A bias has the axes of the stack and of the outputs, so the others are the inputs."""
        biases = [p for name in ("bias", "b") if (p := (*path[:-1], name)) in self.shapes]
        if not biases or not _KERNELS.intersection(path[-1:]):
            return []
        shape = [self.shapes[path][axis] for axis in axes]
        bias = [self.shapes[biases[0]][axis] for axis in self.own_axes(biases[0])]
        if not 0 < len(bias) < len(shape):
            return []
        readings: list[Reading] = []
        for stack in [0] if len(axes) < len(self.shapes[path]) else range(len(bias)):
            outputs = len(shape) - len(bias) + stack
            role = "dense" if outputs == stack + 1 else "convolution"
            if shape[:stack] + shape[outputs:] == bias:
                readings.append((Matrix(axes[stack:outputs], axes[outputs:]), role))
            if path[-1] != "kernel" and stack == len(bias) - 1 and shape[: stack + 1] == bias:
                # torch's order, with the outputs first
                readings.append((Matrix(axes[stack + 1 :], axes[stack]), role))
        return readings

    def as_convolution(self, path: Path, axes: list[int]) -> list[Reading]:
        """Flax's convolution without a bias, if its window cannot be a stack of smaller ones."""
        window = [size for axis in axes[:-2] if (size := self.shapes[path][axis]) > 1]
        is_plain = len(window) == 1 or (len(window) == 2 and window[0] == window[1])
        is_named = any("conv" in word for word in _label(path))
        if path[-1:] == ("kernel",) and is_named and is_plain:
            return [(Matrix(axes[:-1], axes[-1]), "convolution")]
        return []
