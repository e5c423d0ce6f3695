"""How many backward passes a step takes, and what each of them keeps for the next."""

from typing import Any

import jax
import jax.numpy as jnp

from sgdx._trees import Path
from sgdx.release import holding, loop, ordering, sweep
from sgdx.release.graph import Node, Value, ancestors
from sgdx.release.program import Program
from sgdx.release.sweep import Sweep


class Schedule:
    """A sweep for each of the program's `waits`, and a last one for its outputs.

    Attributes:
        held: why each gradient that is computed whole, or that lives long, has to.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.held: dict[Path, str] = holding.from_the_start(program)
        while True:
            self.sweeps = self._sweeps({program.gradients[path] for path in self.held})
            found = {k: why for x in self.sweeps for k, why in holding.in_sweep(x).items()}
            if found.keys() <= self.held.keys():
                found = holding.to_save_a_pass(self.sweeps, self.held)
            if found.keys() <= self.held.keys():
                break
            self.held = found | self.held

    def run(self) -> Any:
        """What the program's step returns."""
        program, known = self.program, dict(self.program.arrays)
        for node in program.forward:
            own = loop.Loop(program, node)
            known |= own.run(known) if loop.is_loop(node) else sweep.run([node], known)
        last = [program.value]
        for each in self.sweeps:
            # Since the seed waits for what came before, XLA can neither merge sweeps nor mix them.
            known[program.seed] = ordering.always(known[x] for x in last).astype(jnp.float32)
            known |= each.run(known)
            last = sorted((x for x in each.wanted if not x.shape), key=each.time)[-1:]
        return jax.tree.unflatten(program.tree, [known[x] for x in program.outputs])

    def _sweeps(self, whole: set[Value]) -> list[Sweep]:
        """A gradient in `whole` is held in any case, so only the first sweep computes it."""
        program, sweeps = self.program, []
        known = {*program.arrays, *(y for node in program.forward for y in node.outputs)}
        early, late = (
            [x for x in own if x.has_effects] for own in (program.backward, program.step)
        )
        sums = self._plain_sums()
        for awaited in program.waits:
            needed = {*awaited, *whole, *sums} - known
            nodes = ancestors([*early, *(x.node for x in needed)], known)
            made = [y for x in nodes if x.index >= program.step[0].index for y in x.outputs]
            kept = whole | {y for y in made if y not in program.bulk}
            kept |= _cotangents_into_scans([x for x in nodes if x.index < program.step[0].index])
            kept |= self._stored_early([y for y in made if y in program.replaces], known | kept)
            wanted = [y for node in nodes for y in node.outputs if y in kept]
            sweeps.append(Sweep(program, wanted, known, whole, early))
            early, late, known = [], [x for x in late if x not in nodes], known | kept
        return [*sweeps, Sweep(program, program.outputs, known, whole, [*early, *late])]

    def _plain_sums(self) -> set[Value]:
        """Sums of gradients that wait for nothing. Left to the end, they could cost it a pass."""
        program, found = self.program, set[Value]()
        used = set(ancestors((x.node for x in program.outputs), ()))
        late = {*(x for own in program.waits for x in own), *program.bulk & program.replaces.keys()}
        for node in (x for x in program.step if x in used):
            if not late.isdisjoint([*node.inputs, *node.outputs]):
                late.update(node.outputs)
            elif not program.bulk.isdisjoint(node.inputs):
                found.update(y for y in node.outputs if y not in program.bulk)
        return found

    def _stored_early(self, new: list[Value], known: set[Value]) -> set[Value]:
        """Those new arrays, such as accumulators, whose old values no later sweep needs."""
        kept, program = set(new), self.program
        while True:
            given = known | kept
            later = ancestors((x.node for x in program.outputs if x not in given), given)
            read = {x for node in later for x in node.inputs}
            if not (dropped := {y for y in kept if program.replaces[y] in read}):
                return kept
            kept -= dropped


def _cotangents_into_scans(nodes: list[Node]) -> set[Value]:
    """They are as small as one layer's output, and save repeating the head's backward pass."""
    return {
        x for node in nodes if loop.is_loop(node) for x in loop.Parts.of(node).carried if x.node
    }
