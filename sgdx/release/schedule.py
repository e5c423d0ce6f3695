"""How many backward passes a step takes, and what each of them keeps for the next."""

from typing import Any

import jax
import jax.numpy as jnp

from sgdx._trees import Path
from sgdx.release import holding, loop, ordering, sweep
from sgdx.release.graph import Value, ancestors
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
                break
            self.held = found | self.held

    def run(self) -> Any:
        """What the program's step returns."""
        program, known = self.program, dict(self.program.arrays)
        for node in program.forward:
            known |= (
                loop.Loop(program, node).run(known)
                if loop.is_loop(node)
                else sweep.run([node], known)
            )
        for own, earlier in zip(self.sweeps, [[program.value], *program.waits], strict=True):
            # Since the seed waits for the sweep before, XLA can neither merge nor mix the two.
            known[program.seed] = ordering.always(known[x] for x in earlier).astype(jnp.float32)
            known |= own.run(known)
        return jax.tree.unflatten(program.tree, [known[x] for x in program.outputs])

    def _sweeps(self, whole: set[Value]) -> list[Sweep]:
        program, sweeps = self.program, []
        known = {*program.arrays, *(y for node in program.forward for y in node.outputs)}
        effects = [node for node in (*program.backward, *program.step) if node.has_effects]
        for waited in program.waits:
            # A gradient that is held in any case is not computed again.
            early = [node for node in effects if node in program.backward]
            nodes = ancestors(
                [*early, *(x.node for x in (*waited, *whole) if x not in known)], known
            )
            made = [
                y for node in nodes if node.index >= program.step[0].index for y in node.outputs
            ]
            kept = {*whole, *waited, *(y for y in made if y not in program.bulk)}
            kept |= self._stored_early([y for y in made if y in program.replaces], known | kept)
            sweeps.append(Sweep(program, sorted(kept - known, key=_order), known, whole, early))
            effects, known = [node for node in effects if node not in nodes], known | kept
        return [*sweeps, Sweep(program, program.outputs, known, whole, effects)]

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


def _order(value: Value) -> int:
    return value.node.index if value.node else -1
