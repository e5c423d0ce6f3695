"""What one native call is told: its operands' order, and the pieces into which its work is cut."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sgdx.kernel.program import Program

# A leaf this large has a call to itself, which can start as soon as its gradient is there.
LARGE = 2**16
# A thread takes this many elements at a time: few enough to share the work evenly.
_PIECE = 2**15
_MOST_PIECES = 2**12
# With fewer elements than this each, threads cost more to wake than they save.
_ELEMENTS_A_THREAD = 2**14

# The first operands of a call. The scalars follow, and then the arrays that each leaf reads.
PLAN, WHEN, IDS, FIRST_SCALAR = range(4)


class Kernel(NamedTuple):
    """All that the machine code depends on.

    Attributes:
        program: the arithmetic.
        writes: the array into which each output goes; empty if the outputs are summed.
        tables: the arrays whose rows are picked by the ids.
        vectors: the scalars that have a value for each leaf.
        mapped: as in `Runs`.
    """

    program: Program
    writes: tuple[int, ...]
    tables: frozenset[int]
    vectors: frozenset[int]
    mapped: frozenset[int]

    @property
    def scalars(self) -> list[int]:
        return [op.detail for op in self.program.inputs("scalar")]

    @property
    def arrays(self) -> list[int]:
        """The arrays that are read."""
        return sorted(op.detail for op in self.program.inputs("array"))


class Header(NamedTuple):
    """`runs` is the size of the axes of `vmap`, and `leaves` the length of a vector of scalars."""

    pieces: Any
    runs: Any
    threads: Any
    leaves: Any


class Piece(NamedTuple):
    """Some columns of some rows of a leaf. A dense leaf is one row, whose id is 0."""

    leaf: Any
    position: Any
    rows: Any
    table_rows: Any
    width: Any
    first_row: Any
    last_row: Any
    first_column: Any
    last_column: Any


def cut(leaf: int, position: int, shape: tuple[int, ...], table_rows: int | None) -> list[Piece]:
    size = math.prod(shape)
    rows, table_rows = (1, 1) if table_rows is None else (shape[0], table_rows)
    width, length = size // rows, _PIECE * math.ceil(size / (_PIECE * _MOST_PIECES))
    # Scattered rows wait on memory, so they are worth sharing out sooner.
    height = max(length // (8 * width), 1)
    return [
        Piece(
            leaf,
            position,
            rows,
            table_rows,
            width,
            row,
            min(row + height, rows),
            column,
            min(column + length, width),
        )
        for row in range(0, rows, height)
        for column in range(0, width, length)
    ]


def encode(pieces: Sequence[Piece], runs: int, leaves: int) -> np.ndarray:
    """The plan as 64-bit words, in a type that JAX will not narrow."""
    elements = sum((p.last_row - p.first_row) * (p.last_column - p.first_column) for p in pieces)
    threads = min(runs * elements // _ELEMENTS_A_THREAD, runs * len(pieces))
    words = [*Header(len(pieces), runs, threads, leaves), *(x for piece in pieces for x in piece)]
    return np.array(words, np.int64).view(np.uint32)
