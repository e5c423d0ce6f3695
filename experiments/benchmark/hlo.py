"""Counts the kernels of a compiled program, and the bytes that they read, write and send."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
_NAME = re.compile(r"%[\w.-]+")
_TURNS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_FREE = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple"}
# What a device sends for each byte of a collective's operand, in a group of n.
_SENT: dict[str, Callable[[int], float]] = {
    "all-gather": lambda n: n - 1,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "reduce-scatter": lambda n: (n - 1) / n,
}


class Work(NamedTuple):
    """Bytes, launches and loops. A loop of unknown length counts as one turn."""

    moved: int
    kernels: int
    loops: int


class _Instruction(NamedTuple):
    op: str
    size: int
    operands: list[str]
    called: list[str]
    turns: int
    group: int


_Computation = dict[str, _Instruction]


def work(text: str, branch: Callable[..., Any] = max) -> Work:
    """From `compiled.as_text()`. `branch`, `max` or `min`, picks each conditional's side."""
    found = _COMPUTATION.findall(text)
    computations = {name: _parse(body) for _, name, body in found}

    def of(name: str) -> Work:
        own, parts = computations[name], [Work(0, 0, 0)]
        for x in own.values():
            if x.op == "conditional":
                parts.append(branch(map(of, x.called)))
            elif x.op in ("call", "while"):
                parts += [*map(of, x.called)] * x.turns + [Work(0, 0, int(x.op == "while"))]
            elif x.op not in _FREE:
                moved = x.size + sum(own[operand].size for operand in x.operands)
                spared = _untouched(computations[x.called[0]]) if x.op == "fusion" else 0
                parts.append(Work(moved - spared, 1, 0))
        return Work(*map(sum, zip(*parts, strict=True)))

    return of(next(name for is_entry, name, _ in found if is_entry))


def sent(text: str, devices: int) -> float:
    """The bytes that one device sends. A loop of unknown length counts as one turn."""
    found = _COMPUTATION.findall(text)
    computations = {name: _parse(body) for _, name, body in found}

    def of(name: str) -> float:
        own, total = computations[name], 0.0
        for x in own.values():
            op = x.op.removesuffix("-start")
            if op in _SENT:
                size = sum(own[operand].size for operand in x.operands)
                total += size * _SENT[op](x.group or devices)
            elif not x.op.endswith("-done"):
                total += x.turns * sum(of(y) for y in x.called if y in computations)
        return total

    return of(next(name for is_entry, name, _ in found if is_entry))


def _group_size(attributes: str) -> int:
    """How many devices take part in a collective; 0 if it does not say."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if tiled := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(tiled[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return 0


def _parse(body: str) -> _Computation:
    computation = {}
    for name, shapes, op, operands, rest in _INSTRUCTION.findall(body):
        turns = int(match[1]) if (match := _TURNS.search(rest)) else 1
        names = _NAME.findall(operands), _NAME.findall(rest)
        computation[name] = _Instruction(op, _size(shapes), *names, turns, _group_size(rest))
    return computation


def _size(shapes: str) -> int:
    # An s8 array is the workspace of a matrix product.
    arrays = re.findall(r"\b(?!s8)[a-z]+(\d*)\w*\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides)))
        for bits, sides in arrays
    )


def _untouched(fusion: _Computation) -> int:
    """The bytes of a fusion's tables outside the rows that it gathers, or scatters in place."""

    def source(name: str) -> str:
        return source(fusion[name].operands[0]) if fusion[name].op == "bitcast" else name

    tables: dict[str, int] = {}
    touched = 0
    for x in fusion.values():
        if x.op in ("gather", "scatter") and fusion[source(x.operands[0])].op == "parameter":
            copies, rows = (1, x) if x.op == "gather" else (2, fusion[x.operands[-1]])
            table = source(x.operands[0])
            tables[table] = max(tables.get(table, 0), copies * fusion[table].size)
            touched += copies * rows.size
    return max(sum(tables.values()) - touched, 0)
