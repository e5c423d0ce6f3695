"""One backward pass, with each part of the step placed as early as its gradient allows."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from jax import Array

from sgdx.release import deferred, loop, ordering, slicing
from sgdx.release.graph import Node, Value, ancestors
from sgdx.release.loop import Loop
from sgdx.release.program import Program, size

# Unrolled layers are stepped in at most this many turns. More would save little, and fuse less.
_TURNS = 48
_START = -1


class Sweep:
    """The nodes that give some values, in the order in which to run them.

    Time is counted in nodes: a heavy node of the backward pass runs at its index, and any other
    node as soon as it can.

    Args:
        program: the step.
        wanted: the values to compute.
        known: those that exist already.
        whole: the gradients that are to be computed whole.
        effects: the nodes to run for their side effects.
    """

    def __init__(
        self,
        program: Program,
        wanted: Collection[Value],
        known: Collection[Value],
        whole: Collection[Value] = (),
        effects: Collection[Node] = (),
    ) -> None:
        self.program, self.wanted = program, wanted
        self.nodes = ancestors([*effects, *(x.node for x in wanted if x not in known)], known)
        self._is_backward = set(program.backward).__contains__
        self.backward = [*filter(self._is_backward, self.nodes)]
        self._known, self.times = known, dict[Node, int]()
        self._place_backward()
        self._turns = self._choose_turns()
        self._place_step()
        scans = [node for node in self.backward if loop.is_loop(node)]
        self.loops = {scan: self._loop(scan, {*wanted, *whole}) for scan in scans}

    def time(self, value: Value) -> int:
        """When a value appears."""
        return _START if value.node is None or value in self._known else self.times[value.node]

    def run(self, known: Mapping[Value, Any]) -> dict[Value, Array]:
        """The wanted values."""
        found, by_time = dict(known), defaultdict(list)
        moved = {node for own in self.loops.values() for node in own.moved}
        for node in (x for x in self.nodes if x not in moved):
            by_time[self.times[node]].append(node)
        last_read, live = self._last_reads(), list[Value]()
        for time, nodes in sorted(by_time.items()):
            backward = [*filter(self._is_backward, nodes)]
            for node in backward:
                own = self.loops.get(node)
                found |= own.run(found) if own else run([node], found)
            # Those from the start, such as a penalty's terms, are best fused into their uses.
            live += [y for x in backward for y in x.outputs if time > _START and y in found]
            if not (step := nodes[len(backward) :]):
                continue
            gradients = [x for x in live if x in self.program.bulk]
            live = [x for x in live if last_read.get(x, _START) > time]
            # The cotangents come from the old weights, which XLA would copy if written earlier.
            gate = ordering.gate([found[x] for x in (*live, *gradients)]) if time > _START else None
            if gate is None and live and (ready := [x for x in gradients if x not in live]):
                tied = ordering.behind([found[x] for x in ready], [found[x] for x in live])
                found |= zip([*ready, *live], tied, strict=True)
            for group in deferred.in_groups(step):
                found |= run(group, found, gate)
            # XLA is otherwise free to finish the backward pass first, and to hold every gradient.
            if live and (stepped := [y for node in step for y in node.outputs if self._lasts(y)]):
                tied = ordering.behind([found[x] for x in live], [found[x] for x in stepped])
                found |= zip([*live, *stepped], tied, strict=True)
        return {x: found[x] for x in self.wanted}

    def _lasts(self, value: Value) -> bool:
        """Whether a value of the step is what remains of a gradient: new state, or a sum."""
        assert value.node is not None
        is_sum = value not in self.program.bulk
        return not self.program.bulk.isdisjoint(value.node.inputs) and (
            is_sum or value in self.program.replaces
        )

    def _earliest(self, node: Node) -> int:
        return max(map(self.time, node.inputs), default=_START)

    def _place_backward(self) -> None:
        for node in self.backward:
            self.times[node] = self._earliest(node) if slicing.is_light(node) else node.index

    def _choose_turns(self) -> list[int]:
        """The times at which to step: around each scan, and when enough gradients have appeared."""
        gradients = [g for g in self.program.gradients.values() if g.node in self.times]
        enough, waiting = size(self.program.gradients.values()) / _TURNS, 0
        turns = {
            _START,
            *(node.index - i for node in self.backward if loop.is_loop(node) for i in (0, 1)),
        }
        for g in sorted(gradients, key=self.time):
            if (waiting := waiting + size([g])) >= enough:
                turns.add(self.time(g))
                waiting = 0
        return sorted({*turns, max(self.times.values(), default=_START)})

    def _place_step(self) -> None:
        last_read = self._last_reads()
        last_effect = max((self.times[x] for x in self.backward if x.has_effects), default=_START)
        for node in (x for x in self.nodes if not self._is_backward(x)):
            # A weight is overwritten only after the backward pass has finished with it.
            written = [self.program.replaces.get(y) for y in node.outputs]
            time = max(self._earliest(node), *(last_read.get(x, _START) for x in written), _START)
            if node.has_effects:
                time = last_effect = max(time, last_effect)
            self.times[node] = self._turns[bisect.bisect_left(self._turns, time)]

    def _last_reads(self) -> dict[Value | None, int]:
        """When the backward pass last reads each value, itself or through a cast or a view."""
        found: dict[Value | None, int] = {}
        views = [node for node in self.program.forward if slicing.is_light(node)]
        for node in [*self.backward, *reversed(views)]:
            time = self.times.get(
                node, max((found.get(y, _START) for y in node.outputs), default=_START)
            )
            found |= {x: max(found.get(x, _START), time) for x in node.inputs}
        return found

    def _loop(self, scan: Node, whole: set[Value]) -> Loop:
        later = [
            x
            for x in self.nodes
            if self.times[x] == scan.index and x is not scan and not x.has_effects
        ]
        ready = set(later)
        others = {x for node in self.nodes if node not in ready for x in node.inputs}
        late = {y for node in (scan, *later) for y in node.outputs}
        return loop.plan(self.program, scan, later, late, whole | others)


def run(
    group: list[Node], known: Mapping[Value, Any], gate: Array | None = None
) -> dict[Value, Array]:
    """The outputs of a group of nodes, on whole arrays."""
    return deferred.run(group, [[known[x] for x in node.inputs] for node in group], gate=gate)
