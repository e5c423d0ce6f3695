"""Divides a program into sections, each of which runs as one loop.

A maximum along a row needs a loop of its own. A long program is cut into sections for speed: in a
long loop a processor runs out of registers, and cannot look far enough ahead to overlap the turns.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from sgdx.kernel.program import ROW_OPS, Program

# The fewest ops of a program that gains from being cut, and about how many a section then has.
_SHORTEST_TO_CUT, _LENGTH = 70, 30
# These emit no instruction, or only a load, which each section repeats for itself.
_FREE = ("array", "index", "bitcast_convert_type", "convert_element_type")


class Section(NamedTuple):
    """Some of a program's ops, by their indices.

    Attributes:
        ops: those that it computes.
        reads: the results of earlier sections that it needs.
        writes: its results that later sections need.
    """

    ops: tuple[int, ...]
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()


def per_row(program: Program) -> list[int]:
    """The ops that have one value for each row, in their order."""
    ops, found = program.ops, list[int]()
    for i, op in enumerate(ops):
        varying = [j for j in op.operands if not ops[j].is_uniform]
        if op.name in ROW_OPS or (varying and all(j in found for j in varying)):
            found.append(i)
    return found


def leading_to(program: Program, results: Sequence[int]) -> Section:
    """The ops that must run on each element to give these results."""
    ops, rows, needed, found = program.ops, per_row(program), set(results), []
    for i in reversed(range(len(ops))):
        if i in needed and not ops[i].is_uniform and i not in rows:
            needed.update(ops[i].operands)
            found.append(i)
    return Section(tuple(reversed(found)))


def cut(program: Program) -> list[Section]:
    """Sections of about equal length, cut where few values have to be passed on."""
    ops, varying = program.ops, leading_to(program, program.outputs).ops
    costly = [i for i in varying if ops[i].name not in _FREE]
    if len(costly) < _SHORTEST_TO_CUT:
        return [Section(varying)]
    inputs = {i for i in varying if not ops[i].operands}
    last_use = {j: i for i in varying for j in ops[i].operands}
    last_use |= dict.fromkeys(program.outputs, len(ops))

    def passed_on(start: int) -> int:
        return sum(i < start <= last_use[i] for i in varying if i not in inputs)

    count, slack = round(len(costly) / _LENGTH), _LENGTH // 4
    middles = (len(costly) * n // count for n in range(1, count))
    starts = [min(costly[at - slack : at + slack + 1], key=passed_on) for at in middles]
    sections = []
    for start, stop in itertools.pairwise([0, *starts, len(ops) + 1]):
        own = [i for i in varying if start <= i < stop and i not in inputs]
        used = {j for i in own for j in ops[i].operands}
        used.update(program.outputs if stop > len(ops) else ())
        reads = used.intersection(varying).difference(own, inputs)
        writes = (i for i in own if last_use[i] >= stop)
        sections.append(Section((*sorted(used & inputs), *own), (*sorted(reads),), (*writes,)))
    return sections
