"""Cuts the work of a native call into pieces, which threads take one at a time.

The call's first operand is its work list: the `Sizes`, and then each `Piece`, as 64-bit integers.
Their fields are Python integers here, and LLVM values where the loop reads them back.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

# Few enough elements for the threads to share the work evenly.
_PIECE_SIZE = 2**15
_MOST_PIECES_PER_LEAF = 2**12
# With fewer elements than this each, threads cost more to wake than they save.
_ELEMENTS_PER_THREAD = 2**14


class Sizes(NamedTuple, Generic[T]):
    pieces: T
    batch_size: T  # the product of the batch axes of `vmap`
    threads: T  # the most that are worth using
    positions: T  # the length of a scalar argument that has a value per leaf


class Piece(NamedTuple, Generic[T]):
    """A rectangle of one leaf. `cut` takes a dense leaf as a table of one row, whose id is 0."""

    leaf: T  # its index among the leaves of the call
    position: T  # its index in a scalar argument that has a value per leaf
    rows: T  # of the gradient: one for each id
    table_rows: T
    width: T  # the elements in a row
    start_row: T
    stop_row: T
    start_column: T
    stop_column: T


def cut(
    leaf: int, position: int, shape: tuple[int, ...], table_rows: int | None
) -> list[Piece[int]]:
    """The pieces of a leaf whose gradient has this shape. `table_rows` is None if it is dense."""
    size = math.prod(shape)
    rows, table_rows = (1, 1) if table_rows is None else (shape[0], table_rows)
    width = size // rows
    length = _piece_size(size)
    # Scattered rows are slow to fetch, so a piece of several rows has an eighth of the elements.
    height = max(length // (8 * width), 1)
    return [
        Piece(leaf, position, rows, table_rows, width, *row_span, *column_span)
        for row_span in _spans(rows, height)
        for column_span in _spans(width, length)
    ]


def cut_between_rows(
    leaf: int, position: int, shape: tuple[int, ...], table_rows: int | None
) -> list[Piece[int]]:
    """Like `cut`, for a program that needs each row along the last axis whole."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    height = max(_piece_size(rows * width) // width, 1)
    return [
        Piece(leaf, position, rows, table_rows or rows, width, *row_span, 0, width)
        for row_span in _spans(rows, height)
    ]


def _piece_size(leaf_size: int) -> int:
    return _PIECE_SIZE * math.ceil(leaf_size / (_PIECE_SIZE * _MOST_PIECES_PER_LEAF))


def _spans(total: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, total)) for start in range(0, total, step)]


def work_list(pieces: Sequence[Piece[int]], batch_size: int, positions: int) -> np.ndarray:
    elements = sum((p.stop_row - p.start_row) * (p.stop_column - p.start_column) for p in pieces)
    threads = min(batch_size * elements // _ELEMENTS_PER_THREAD, batch_size * len(pieces))
    sizes = Sizes(len(pieces), batch_size, threads, positions)
    # Viewed as pairs of uint32, because JAX would narrow int64 to int32.
    return np.array([*sizes, *(x for piece in pieces for x in piece)], np.int64).view(np.uint32)
