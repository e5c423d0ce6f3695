"""One look for every figure, and one colour for each rule."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

# Keyed by the optimizer's name in sgdx. Related rules have related hues.
COLOURS = {
    "sgd": "#444444",
    "momentum": "#0072b2",
    "nesterov": "#56b4e9",
    "adagrad": "#009e73",
    "adadelta": "#a6a019",
    "rmsprop": "#8c564b",
    "adam": "#d62728",
    "adamax": "#f39c12",
    "nadam": "#a64dc4",
}
RULES = tuple(COLOURS)
COLOURS |= {
    "adamw": "#d62728",
    "schedule_free_adamw": "#f39c12",
    "muon": "#009e73",
    "normuon": "#a6a019",
    "mousse": "#a64dc4",
    "soap": "#0072b2",
}
LABELS = {rule: rule.capitalize() for rule in COLOURS} | {"sgd": "SGD", "rmsprop": "RMSprop"}
LABELS |= {"adamw": "AdamW", "schedule_free_adamw": "Schedule-Free", "soap": "SOAP"}
LABELS |= {"normuon": "NorMuon"}


def style(name: str) -> dict[str, Any]:
    """Keywords for `plot`. A variant, such as "sgd, cosine", is its rule's colour, dashed."""
    rule, comma, variant = name.partition(",")
    label = LABELS[rule] + comma + variant
    return {"color": COLOURS[rule], "label": label, "linestyle": "--" if variant else "-"}


def label(name: str) -> str:
    return style(name)["label"]


def figure(columns: int = 1, rows: int = 1, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    """A figure as wide as a README, and its axes row by row."""
    fig = Figure(figsize=(9, height * rows), layout="constrained")
    axes = list(fig.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return fig, axes


def band(ax: Axes, x: Any, runs: Any, **line: Any) -> None:
    """The mean over seeds (the first axis of `runs`), shaded from the least to the greatest."""
    (drawn,) = ax.plot(x, np.mean(runs, axis=0), **line)
    low, high = np.min(runs, axis=0), np.max(runs, axis=0)
    ax.fill_between(x, low, high, color=drawn.get_color(), alpha=0.15, linewidth=0)


def plain_log(axis: Axis) -> None:
    """Label a short logarithmic axis at 1, 2 and 5 times each power of ten, as plain numbers."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def save(fig: Figure, path: Path) -> None:
    """Write the figure, with one legend below it for the labelled lines of all its axes."""
    lines: dict[str, Any] = {}
    for ax in fig.axes:
        handles, labels = ax.get_legend_handles_labels()
        lines |= dict(zip(labels, handles, strict=True))
    if lines:
        columns = len(lines) if len(lines) <= 6 else 5
        fig.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False)
    fig.savefig(path, dpi=110)
