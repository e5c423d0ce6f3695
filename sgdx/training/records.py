"""What a source of data reports to the host's loop, and the history that is built from it."""

from typing import NamedTuple

import numpy as np

from sgdx._trees import PyTree
from sgdx.training.model import Model
from sgdx.training.trainer import Carry

History = dict[str, np.ndarray]


class Position(NamedTuple):
    epoch: int = 0  # epochs finished
    offset: int = 0  # steps into the next one
    step: int = 0  # steps in all


class Snapshot(NamedTuple):
    """A run as it stands at one step."""

    carry: Carry
    position: Position
    recent: PyTree = None  # an iterator's last batches, stacked, if `eval_model` needs them
    eval_model: Model | None = None  # the model to predict with, once it has been computed


class Report(NamedTuple):
    """What happened since the last report."""

    now: Snapshot  # its carry is donated when training goes on
    rows: History  # the new records, along the first axis of each array
    # For each run, how many steps after the last report it diverged, or NEVER.
    diverged_after: np.ndarray
    is_last: bool  # whether it is known that no more will come


class HistoryBuffer:
    """Columns that double in length as they fill, so that reading them copies nothing."""

    def __init__(self, expected_records: int = 0) -> None:
        self._columns: History = {"step": np.zeros(0, np.int64)}
        self._size, self._expected = 0, expected_records

    def extend(self, rows: History) -> None:
        end = self._size + len(rows["step"])
        for name, values in rows.items():
            column = self._columns.get(name, values[:0])
            if len(column) < end:
                length = max(end + len(column), self._expected)
                column, old = np.zeros((length, *column.shape[1:]), column.dtype), column
                column[: len(old)] = old
            if end > self._size:
                column[self._size : end] = values
            self._columns[name] = column
        self._size = end

    def read(self, last_step: int | None = None) -> History:
        """The records so far, or those up to a step."""
        size = self._size
        if last_step is not None:
            size = int(np.searchsorted(self._columns["step"][:size], last_step, side="right"))
        return {name: column[:size] for name, column in self._columns.items()}
