"""The engine's work as one equation for each leaf, which can later run on one layer of that leaf.

Once traced, a pass or a batch of matrices ties many leaves together at fixed shapes. So here the
trace only records what was asked, and the engine is called again when the new order is known.
"""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive

from sgdx._trees import PyTree, TreeDef
from sgdx.kernel.fuse import RESULT, Arrays
from sgdx.release import slicing
from sgdx.release.graph import Node, Value
from sgdx.release.slicing import Axes

Leaves = Mapping[int, Arrays]


class Work(abc.ABC):
    """A function of some leaves, each keyed by its position, that treats each leaf alone.

    A leaf's arrays are named, and "x" is its update so far. An output replaces the array of its
    name, and `RESULT` is shaped like "x". What the leaves share is a pair: a tree of scalars, and
    the condition under which the work is done, or None for always.
    """

    @abc.abstractmethod
    def run(self, shared: Any, leaves: Leaves, layer: Array | None = None) -> Leaves:
        """Each leaf's outputs. With `layer`, the arrays are the slices for that layer."""

    @abc.abstractmethod
    def axes(self, call: "Call", axis: int, length: int) -> Mapping[str, int] | None:
        """The axis of each sliced array, given that of "x". None if the work mixes the slices."""

    def combined(self, shared: Any, by_layer: Array, old: Array | None) -> Array:
        """An output that is not sliced, from a stack of its values for each layer."""
        return by_layer.sum(0)

    def in_place(self, shared: Any, leaves: Leaves, whole: set[str], layer: Array) -> Leaves | None:
        """As `run` for one leaf, with the arrays in `whole` not sliced; None if it cannot."""
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One leaf's equation. Its operands are the leaves of `shared`, and then the leaf's arrays."""

    work: Work
    position: int
    shared: TreeDef
    shared_types: Sequence[Any]
    inputs: Mapping[str, Any]  # the type of each of the leaf's arrays
    outputs: Mapping[str, Any]

    def unpack(self, operands: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        count = self.shared.num_leaves
        return self.shared.unflatten(operands[:count]), dict(
            zip(self.inputs, operands[count:], strict=True)
        )


_call_p = Primitive("sgdx_deferred")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *avals, call: [*call.outputs.values()])


def defer(work: Work, shared: PyTree, leaves: Leaves) -> dict[int, Arrays]:
    """What `work.run` would give, as an equation for each leaf."""
    operands, treedef = jax.tree.flatten(shared)
    shared_types, found = [*map(jax.typeof, operands)], {}
    outputs: dict[tuple[object, ...], dict[str, Any]] = {}
    for position, arrays in leaves.items():
        inputs = {name: jax.typeof(x) for name, x in arrays.items()}
        if (key := tuple(inputs.items())) not in outputs:
            traced, names = jax.make_jaxpr(work.run, return_shape=True)(shared, {position: arrays})
            outputs[key] = dict(zip(sorted(names[position]), traced.out_avals, strict=True))
        call = Call(work, position, treedef, shared_types, inputs, outputs[key])
        results = _call_p.bind(*operands, *arrays.values(), call=call)
        found[position] = dict(zip(call.outputs, results, strict=True))
    return found


def call_of(node: Node) -> Call | None:
    return node.eqn.params["call"] if node.eqn.primitive is _call_p else None


def replaced(value: Value) -> Value | None:
    """The array that the engine overwrites with this value, if there is one."""
    if value.node is None or (call := call_of(value.node)) is None:
        return None
    name = [*call.outputs][value.node.outputs.index(value)]
    return call.unpack(value.node.inputs)[1].get(name)


def forwards(node: Node, sliced: Mapping[Value, int], length: int) -> Axes | None:
    """`slicing.forwards`, for the engine's nodes too."""
    if (call := call_of(node)) is None:
        return slicing.forwards(node, sliced, length)
    axis = sliced.get(call.unpack(node.inputs)[1]["x"])
    if axis is None or (found := call.work.axes(call, axis, length)) is None:
        return None
    found = {**found, RESULT: axis}
    inputs = [*[None] * call.shared.num_leaves, *map(found.get, call.inputs)]
    axes = Axes(inputs, [*map(found.get, call.outputs)])
    agrees = all(sliced.get(x, own) == own for x, own in zip(node.inputs, inputs, strict=True))
    return axes if agrees and slicing.fits(node, axes, length) else None


def in_groups(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The nodes in order, with neighbours that do the same work in one list."""
    group: list[Node] = []
    for node in nodes:
        own, last = call_of(node), group and call_of(group[-1])
        if group and not (own and last and own.work is last.work):
            yield group
            group = []
        group.append(node)
    yield from [group] if group else []


def run(
    group: Sequence[Node],
    operands: Sequence[Sequence[Array]],
    layer: Array | None = None,
    gate: Array | None = None,
) -> dict[Value, Array]:
    """The outputs of one of `in_groups`, from each node's operands. The engine waits for `gate`."""
    if call_of(first := group[0]) is None:
        return dict(zip(first.outputs, first.apply(operands[0]), strict=True))
    calls: list[Call] = [node.eqn.params["call"] for node in group]
    leaves = {x.position: x.unpack(own)[1] for x, own in zip(calls, operands, strict=True)}
    scalars, when = calls[0].unpack(operands[0])[0]
    if gate is not None and any(map(replaced, first.outputs)):
        when = gate if when is None else when & gate
    with first.eqn.ctx.manager:
        found = calls[0].work.run((scalars, when), leaves, layer)
    return {
        value: found[call.position][name]
        for node, call in zip(group, calls, strict=True)
        for name, value in zip(call.outputs, node.outputs, strict=True)
    }
