"""Results as JSON, and tables as Markdown."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Results = dict[str, Any]


def save(results: Results, path: Path) -> None:
    """Arrays become lists. A diverged run's entries are NaN, as Python's `json` writes it."""
    path.write_text(json.dumps(results, default=lambda array: np.asarray(array).tolist()))


def load(path: Path) -> Results:
    return json.loads(path.read_text())


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print()
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")


def spread(values: Any, digits: int) -> str:
    """The mean and standard deviation over seeds."""
    if not np.isfinite(values).all():
        return "diverged"
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"
