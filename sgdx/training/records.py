"""What the compiled loop reports to the host, and the history and progress bar made from it."""

from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from sgdx.training.loop import Carry

History = dict[str, np.ndarray]


class Position(NamedTuple):
    epoch: int  # epochs finished
    offset: int  # steps into the next one
    step: int  # steps in all


class Records(NamedTuple):
    """Some records, along the first axis of each array, and where the run stands after them."""

    carry: Carry
    position: Position
    rows: History
    # For each run, the first step, from 1, after which a loss or the monitored value is bad; or 0.
    diverged_at: np.ndarray
    last: bool  # whether it is known that no more will come
    recent: Any = None  # an iterator's last batches, stacked, if `predictor` needs them


def progress_bar(steps: int | None, show: bool) -> tqdm:
    return tqdm(total=steps, unit="step", disable=not show, delay=1, leave=False)


def show_loss(bar: tqdm, losses: np.ndarray) -> None:
    """Put the last record's loss on the bar; of many runs, the least."""
    if losses.size and not bar.disable:
        bar.set_postfix(loss=f"{np.fmin.reduce(losses[-1], None):.4g}", refresh=False)


class Table:
    """Columns that double in length as they fill, so that reading them at each record is free."""

    def __init__(self, rows: History | None = None, expected: int = 0) -> None:
        self._columns: History = {"step": np.zeros(0, np.int64)}
        self._size, self._expected = 0, expected
        if rows is not None:
            self.extend(rows)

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

    def history(self, last_step: int | None = None) -> History:
        """The records so far, or those up to a step."""
        size = self._size
        if last_step is not None:
            size = int(np.searchsorted(self._columns["step"][:size], last_step, side="right"))
        return {name: column[:size] for name, column in self._columns.items()}
