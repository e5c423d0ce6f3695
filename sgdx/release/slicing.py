"""Which operations can be done one layer at a time, on slices of their operands.

A scan of n layers cuts an array into n equal slices along one axis. A slice keeps that axis.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from sgdx import _jaxprs
from sgdx.release.graph import Graph, Node, Value, ancestors

# Besides the elementwise ones, the operations that only change how an array lies on a mesh.
_KEEP_AXES = _jaxprs.ELEMENTWISE | _jaxprs.COPIES | {"add_any", "sgdx_propagation_barrier"}
_KEEP_AXES |= {"sharding_constraint", "mesh_cast", "pvary", "psum", "psum_invariant"}
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}
# The parameter that holds the shape of an operation's result.
SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}
SHAPES |= {"slice": "limit_indices"}
_REARRANGE = {*SHAPES, "transpose", "squeeze", "concatenate", "split", "pad", "rev"}


class Axes(NamedTuple):
    """The axis along which each of a node's arrays is sliced.

    None stands for an input that is used whole, or an output to be combined over the layers.
    """

    inputs: Sequence[int | None]
    outputs: Sequence[int | None]

    def of_outputs(self, node: Node) -> dict[Value, int]:
        pairs = zip(node.outputs, self.outputs, strict=True)
        return {y: axis for y, axis in pairs if axis is not None}


def is_light(node: Node) -> bool:
    """Whether a node only maps or moves elements, so that XLA can fuse it with its neighbours."""
    return node.name in _KEEP_AXES or node.name in _REARRANGE


def forwards(node: Node, sliced: Mapping[Value, int], length: int) -> Axes | None:
    """How to slice a node, some of whose inputs are `sliced` already; None if it cannot be."""
    for axes in _ways(node, length):
        pairs = zip(node.inputs, axes.inputs, strict=True)
        if all(sliced.get(x, axis) == axis for x, axis in pairs) and fits(node, axes, length):
            return axes
    return None


def backwards(value: Value, axis: int, length: int) -> Axes | None:
    """How to compute a slice of a value from slices of its node's inputs, if that node is light."""
    if (node := value.node) is None or not is_light(node):
        return None
    ways = (axes for axes in _ways(node, length) if axes.outputs[0] == axis)
    return next((axes for axes in ways if fits(node, axes, length)), None)


def derives(
    value: Value, axis: int, length: int, sources: Container[Value], known: Container[Value]
) -> bool:
    """Whether light nodes make a value's slice from slices of `sources`, and `known` values."""
    waiting, seen = [(value, axis)], set()
    while waiting:
        if (item := waiting.pop()) in seen or item[0] in sources:
            continue
        seen.add(item)
        if (axes := backwards(*item, length)) is None or (node := item[0].node) is None:
            return False
        pairs = [*zip(node.inputs, axes.inputs, strict=True)]
        if any(i is None and x not in known for x, i in pairs):
            return False
        waiting += [(x, i) for x, i in pairs if i is not None]
    return True


def fits(node: Node, axes: Axes, length: int) -> bool:
    """Whether the layers divide each of these axes, and no mesh is known to."""
    pairs = zip([*node.inputs, *node.outputs], [*axes.inputs, *axes.outputs], strict=True)
    asked = getattr(node.eqn.params.get("sharding"), "spec", ())

    def is_free(x: Value, axis: int) -> bool:
        specs = (spec[axis] for spec in (x.aval.sharding.spec, asked) if axis < len(spec))
        return x.shape[axis] % length == 0 and not any(isinstance(s, str | tuple) for s in specs)

    return all(is_free(x, axis) for x, axis in pairs if axis is not None)


def apply(node: Node, axes: Axes, operands: Sequence[Array], length: int) -> Sequence[Array]:
    """A node's results for one layer."""
    if (name := SHAPES.get(node.name)) is None:
        return node.apply(operands)
    return node.apply(operands, **{name: cut(node.eqn.params[name], axes.outputs[0], length)})


def combined(node: Node, by_layer: Array) -> Array:
    """A reduction's result, from a stack of its results for each layer."""
    return _REDUCTIONS[node.name](by_layer, axis=0)


def cut(shape: Sequence[int], axis: int | None, length: int) -> tuple[int, ...]:
    """The shape of a slice."""
    return tuple(size // length if i == axis else size for i, size in enumerate(shape))


def keeps_layers_apart(function: ClosedJaxpr, axes: Axes, length: int) -> bool:
    """Whether each slice of a function's outputs depends on that slice of its inputs alone."""
    graph, inputs = Graph(lambda eqn: True), [*map(Value, function.in_avals)]
    outputs = graph.add(function, inputs)
    sliced = {x: axis for x, axis in zip(inputs, axes.inputs, strict=True) if axis is not None}
    every = {*inputs, *graph.constants, *(y for node in graph.nodes for y in node.outputs)}

    def agree(values: Sequence[Value], wanted: Sequence[int | None]) -> bool:
        # An array that comes from no sliced input must be the same for every layer.
        return all(
            sliced[x] == axis
            if x in sliced
            else axis is None or derives(x, axis, length, (), every)
            for x, axis in zip(values, wanted, strict=True)
        )

    for node in ancestors((x.node for x in outputs), ()):
        if any(x in sliced for x in node.inputs):
            found = forwards(node, sliced, length)
            if found is None or None in found.outputs or not agree(node.inputs, found.inputs):
                return False
            sliced |= found.of_outputs(node)
    return not function.effects and agree(outputs, axes.outputs)


def _ways(node: Node, length: int) -> Iterator[Axes]:
    """Each way to slice a node, whatever the lengths of its axes."""
    name, params = node.name, node.eqn.params
    if not is_light(node) and name not in _REDUCTIONS and name != "reduce":
        return
    shapes, result = [x.shape for x in node.inputs], node.outputs[0].shape

    def same(axis: int | None, out: int | None) -> Axes:
        return Axes([axis if shape else None for shape in shapes], [out] * len(node.outputs))

    if name in _REDUCTIONS or name in ("squeeze", "reduce"):
        gone = params["axes" if name in _REDUCTIONS else "dimensions"]
        kept = [axis for axis in range(len(shapes[0])) if axis not in gone]
        yield from (same(axis, out) for out, axis in enumerate(kept))
        yield from (same(axis, None) for axis in gone if name in _REDUCTIONS)
        return
    for out, size in enumerate(result):
        if name == "transpose":
            yield same(params["permutation"][out], out)
        elif name == "broadcast_in_dim":
            own = dict(zip(params["broadcast_dimensions"], range(len(shapes[0])), strict=True))
            yield same(own[out] if out in own and shapes[0][own[out]] == size else None, out)
        elif name == "reshape":
            for axis in range(len(shapes[0])) if params["dimensions"] is None else ():
                if math.prod(shapes[0][:axis]) == math.prod(result[:out]):
                    yield same(axis, out)
        elif name in _KEEP_AXES:
            # In jax 0.8, one `psum` may take several arrays.
            if len(node.outputs) == 1 and all(len(shape) in (0, len(result)) for shape in shapes):
                yield Axes(
                    [out if x and x[out] == size else None for x in shapes], same(out, out).outputs
                )
        elif _leaves_alone(node, out):
            yield same(out, out)


def _leaves_alone(node: Node, axis: int) -> bool:
    """Whether an operation that works along some axes does nothing along this one."""
    params = node.eqn.params
    if node.name == "pad":
        return not any(params["padding_config"][axis])
    if node.name == "slice":
        return node.inputs[0].shape[axis] == node.outputs[0].shape[axis]
    return axis not in (params.get("dimension"), params.get("axis"), *params.get("dimensions", ()))
