"""Rebuilds a scan so that it also does the work that waited for its stacked results.

Weights and moments then ride in the scan's carry, where each layer's part is overwritten.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import jaxpr_as_fun

from sgdx import _jaxprs
from sgdx.release import deferred, ordering, slicing
from sgdx.release.graph import Node, Value
from sgdx.release.program import Program
from sgdx.release.slicing import Axes


@dataclasses.dataclass(frozen=True)
class Loop:
    """A scan, with the nodes that have moved into it.

    Attributes:
        moved: those nodes, in order.
        sliced: the axis of each value that exists only as one layer's slice inside the loop.
        written: for each input whose memory is overwritten, the value that it ends up with.
    """

    program: Program
    scan: Node
    moved: Mapping[Node, Axes] = dataclasses.field(default_factory=dict)
    sliced: Mapping[Value, int] = dataclasses.field(default_factory=dict)
    written: Mapping[Value, Value] = dataclasses.field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.scan.eqn.params["length"]

    def derives(self, value: Value, axis: int, known: Mapping[Value, Any]) -> bool:
        """Whether a slice of this value follows from slices of the weights and the state."""
        return slicing.derives(value, axis, self.length, self.program.stored, known)

    def run(self, known: Mapping[Value, Any]) -> dict[Value, Array]:
        """The scan's results, the written arrays, and the reductions over the layers."""
        scan, params, parts = self.scan, self.scan.eqn.params, Parts.of(self.scan)
        # Slicing a weight before it is cast or transposed saves a copy of the whole stack.
        picked = [x for x in parts.xs if self.derives(x, 0, known)]
        if not self.moved and not any(x.node for x in picked):
            return deferred.run([scan], [[known[x] for x in scan.inputs]])
        reduced = [y for node in self.moved for y in node.outputs if y not in self.sliced]
        collected = [y for y in parts.ys if y not in self.sliced] + reduced

        def body(carry: Any, item: Any) -> tuple[Any, list[Array]]:
            (inner, buffers), (index, given) = carry, item
            layer = _Layer(self, known, index, buffers)
            xs = [
                lax.squeeze(layer.read(x, 0), [0]) if own is None else own
                for x, own in zip(parts.xs, given, strict=True)
            ]
            out = jaxpr_as_fun(params["jaxpr"])(*(known[x] for x in parts.fixed), *inner, *xs)
            found = layer.run(dict(zip(scan.outputs, out, strict=True)))
            return (out[: len(inner)], layer.finished()), [found[y] for y in collected]

        start = [known[x] for x in parts.carried], [known[x] for x in self.written]
        given = [None if x in picked else known[x] for x in parts.xs]
        with scan.eqn.ctx.manager:
            items = jnp.arange(self.length, dtype=jnp.int32), given
            ends, stacks = lax.scan(
                body, start, items, reverse=params["reverse"], unroll=params["unroll"]
            )
        values = *parts.finals, *self.written.values(), *collected
        found = dict(zip(values, [*ends[0], *ends[1], *stacks], strict=True))
        return found | {y: _combined(y, found[y], known) for y in reduced}


class Parts(NamedTuple):
    """A scan's inputs and outputs, by their roles."""

    fixed: list[Value]
    carried: list[Value]
    xs: list[Value]
    finals: list[Value]
    ys: list[Value]

    @classmethod
    def of(cls, scan: Node) -> "Parts":
        body, inputs, outputs = scan.eqn.params["jaxpr"], scan.inputs, scan.outputs
        carried = _jaxprs.count_unstacked(outputs, body.out_avals)
        end = _jaxprs.count_unstacked(inputs, body.in_avals)
        own = inputs[: end - carried], inputs[end - carried : end], inputs[end:]
        return cls(*own, outputs[:carried], outputs[carried:])


def is_loop(node: Node) -> bool:
    length = node.eqn.params.get("length")
    return node.eqn.primitive.name == "scan" and isinstance(length, int) and length > 1


def plan(
    program: Program,
    scan: Node,
    later: Sequence[Node],
    late: Collection[Value],
    wanted: Collection[Value],
) -> Loop:
    """Move into a scan the nodes that use up its stacked results, so that those are never stored.

    Args:
        program: that which the scan is in.
        scan: a node of the backward pass.
        later: the nodes that could move, being ready when the scan has run.
        late: the values that do not exist before the scan.
        wanted: the values that are needed by anything other than those nodes.
    """
    results = set(Parts.of(scan).ys)
    while True:
        loop, origins = _with_all_that_can_move(Loop(program, scan), results, later, late)
        used = {x for node in later if node not in loop.moved for x in node.inputs}
        written, spilled = dict[Value, Value](), set[Value]()
        for value in (x for x in loop.sliced if x in used or x in wanted):
            home = _home(loop, value)
            if home is None or home in written:
                # It would need memory of its own, so the scan may as well give its whole result.
                spilled |= origins[value]
            else:
                written[home] = value
        if not spilled:
            return dataclasses.replace(loop, written=written)
        results -= spilled


def _with_all_that_can_move(
    loop: Loop, results: set[Value], later: Sequence[Node], late: Collection[Value]
) -> tuple[Loop, dict[Value, set[Value]]]:
    """The loop, and the results of the scan that each of its slices comes from."""
    sliced, moved = {y: 0 for y in loop.scan.outputs if y in results}, {}
    origins = {y: {y} for y in results}
    # A slice that is written to an input's memory can be read from there after the loop.
    # So only the nodes that use other slices have to move, with all that they need.
    unstored, pressing = set(results), set[Node]()
    for node in later:
        own = [x for x in node.inputs if x in sliced]
        if not own or any(x in late and x not in sliced for x in node.inputs):
            continue
        if axes := deferred.forwards(node, sliced, loop.length):
            moved[node] = axes
            new = axes.of_outputs(node)
            sliced |= new
            origins |= dict.fromkeys(new, set().union(*(origins[x] for x in own)))
            if not unstored.isdisjoint(own):
                pressing.add(node)
                unstored |= new.keys() - loop.program.replaces.keys()
    for node in reversed(moved):
        if node in pressing:
            pressing |= {x.node for x in node.inputs if x.node in moved}
    moved = {node: axes for node, axes in moved.items() if node in pressing}
    sliced = {x: axis for x, axis in sliced.items() if x in results or x.node in moved}
    return dataclasses.replace(loop, moved=moved, sliced=sliced), origins


def _home(loop: Loop, value: Value) -> Value | None:
    """The array from before the loop whose memory a slice can be written to."""
    found: Value | None = value
    while found is not None and found in loop.sliced:
        found = loop.program.replaces.get(found)
    return found


def _combined(value: Value, by_layer: Array, known: Mapping[Value, Any]) -> Array:
    assert value.node is not None
    if (call := deferred.call_of(value.node)) is None:
        return slicing.combined(value.node, by_layer)
    shared = call.unpack([known.get(x) for x in value.node.inputs])[0]
    old = deferred.replaced(value)
    return call.work.combined(shared, by_layer, None if old is None else known[old])


def _row_major(buffer: Array) -> Array:
    """XLA for GPUs may otherwise transpose a whole stack, to suit what one layer does with it."""
    if jax.default_backend() != "gpu" or buffer.ndim < 2:
        return buffer
    return with_layout_constraint(buffer, Layout(tuple(range(buffer.ndim))))


class _Layer:
    """The arrays of one turn of a loop."""

    def __init__(
        self, loop: Loop, known: Mapping[Value, Any], index: Array, buffers: list[Array]
    ) -> None:
        self.loop, self.known, self.index = loop, known, index
        self.buffers = dict(zip(loop.written, buffers, strict=True))
        # For each buffer, the value whose slice for this layer it now holds.
        self.holds = {home: home for home in self.buffers}
        self.slices: dict[tuple[Value, int], Array] = {}

    def read(self, value: Value, axis: int | None) -> Array:
        if axis is None:
            return self.known[value]
        if (value, axis) not in self.slices:
            self.slices[value, axis] = self._slice(value, axis)
        return self.slices[value, axis]

    def run(self, results: dict[Value, Array]) -> dict[Value, Array]:
        """Run the moved nodes on the body's results. Returns those, and the nodes' outputs."""
        moved, sliced, found = self.loop.moved, self.loop.sliced, dict(results)
        self.slices |= {(y, 0): lax.expand_dims(x, [0]) for y, x in results.items() if y in sliced}
        if (is_read := ordering.gate([*results.values()])) is not None:
            self.index = jnp.where(is_read, self.index, 0)
        for group in deferred.in_groups([*moved]):
            if deferred.call_of(group[0]) is None:
                new = self._apply(group[0], moved[group[0]])
            else:
                rest = [node for node in group if not self._run_in_place(node)]
                operands = [[*map(self.read, node.inputs, moved[node].inputs)] for node in rest]
                new = deferred.run(rest, operands, self.index) if rest else {}
            self.slices |= {(y, sliced[y]): x for y, x in new.items() if y in sliced}
            found |= new
        return found

    def finished(self) -> list[Array]:
        """The buffers, each with this layer's slice of its last value."""
        for home, value in self.loop.written.items():
            if self.holds[home] is not value:
                axis = self.loop.sliced[value]
                new = self.read(value, axis)
                start = self.index * new.shape[axis]
                self.buffers[home] = lax.dynamic_update_slice_in_dim(
                    self.buffers[home], new, start, axis, allow_negative_indices=False
                )
        return [*map(_row_major, self.buffers.values())]

    def _buffer(self, value: Value, axis: int) -> Array | None:
        """The carried array that holds this slice. Along another axis, it has been written over."""
        home = _home(self.loop, value)
        if home is None or self.holds.get(home) is not value:
            return None
        return self.buffers[home] if self.loop.sliced[self.loop.written[home]] == axis else None

    def _slice(self, value: Value, axis: int) -> Array:
        length, whole = self.loop.length, self._buffer(value, axis)
        if whole is None and value.node and self.loop.derives(value, axis, self.known):
            axes = slicing.backwards(value, axis, length)
            assert axes is not None
            return self._apply(value.node, axes)[value]
        whole, size = self.known[value] if whole is None else whole, value.shape[axis] // length
        return lax.dynamic_slice_in_dim(
            whole, self.index * size, size, axis, allow_negative_indices=False
        )

    def _apply(self, node: Node, axes: Axes) -> dict[Value, Array]:
        operands = [*map(self.read, node.inputs, axes.inputs)]
        return dict(
            zip(node.outputs, slicing.apply(node, axes, operands, self.loop.length), strict=True)
        )

    def _run_in_place(self, node: Node) -> bool:
        """Let the engine write straight to the buffers, if it can."""
        call, axes = node.eqn.params["call"], self.loop.moved[node]
        if set(axes.inputs) != {None, 0}:
            return False
        values = call.unpack(node.inputs)[1]
        outputs = dict(zip(call.outputs, node.outputs, strict=True))
        whole = {
            name: buffer
            for name, x in values.items()
            if name != "x"
            and (name not in outputs or self.loop.program.replaces.get(outputs[name]) is x)
            and (buffer := self._buffer(x, 0)) is not None
        }
        # Later nodes may still want the old slices. XLA drops those that are never used.
        shared, slices = call.unpack([*map(self.read, node.inputs, axes.inputs)])
        with node.eqn.ctx.manager:
            found = whole and call.work.in_place(
                shared, {call.position: slices | whole}, set(whole), self.index
            )
        for name, x in found[call.position].items() if found else ():
            if name in whole and (home := _home(self.loop, values[name])):
                self.buffers[home], self.holds[home] = x, outputs[name]
            else:
                self.slices[outputs[name], 0] = x
        return bool(found)
