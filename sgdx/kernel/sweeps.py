"""Sorts a program's ops into those that run once a row, and those of each sweep along the row."""

from collections.abc import Sequence

from sgdx.kernel.program import ROW_OPS, Program


def per_row(program: Program) -> list[int]:
    """The ops that have one value for each row, in their order."""
    ops, found = program.ops, list[int]()
    for i, op in enumerate(ops):
        varying = [j for j in op.operands if not ops[j].is_uniform]
        if op.name in ROW_OPS or (varying and all(j in found for j in varying)):
            found.append(i)
    return found


def leading_to(program: Program, results: Sequence[int]) -> list[int]:
    """The ops that must run on each element to give these results, in their order."""
    ops, rows, needed, found = program.ops, per_row(program), set(results), []
    for i in reversed(range(len(ops))):
        if i in needed and not ops[i].is_uniform and i not in rows:
            needed.update(ops[i].operands)
            found.append(i)
    return found[::-1]
