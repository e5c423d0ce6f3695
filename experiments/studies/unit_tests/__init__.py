"""Schaul's unit tests for stochastic optimization, for the nine rules or your own."""

import argparse
import pkgutil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from tqdm import tqdm

import sgdx
from experiments import plots
from experiments.results import Results, print_table
from experiments.studies.unit_tests import suite
from experiments.studies.unit_tests.scoring import DIMENSIONS, GRADES, grade, score, sgd_is_tuned

__all__ = ["GRADES", "grade", "score"]

RATES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
GRADE_COLOURS = ("#b2182b", "#f4a582", "#f7f7f7", "#92c5de", "#2166ac")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--optimizer",
        nargs="+",
        type=_find,
        metavar="MODULE.NAME",
        help="functions from a rate to an optimizer, such as optax.lion (default: the nine rules)",
    )


def _find(name: str) -> tuple[str, Any]:
    try:
        return name, pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot import {name}: {error}") from error


def run(options: argparse.Namespace) -> Results:
    rules, dimensions = (["adam"], (2,)) if options.quick else (plots.RULES, DIMENSIONS)
    optimizers = options.optimizer or [(plots.label(rule), getattr(sgdx, rule)) for rule in rules]
    return {
        "tests": [label for size in dimensions for label in suite.labels(size)],
        "tuned": np.hstack([sgd_is_tuned(size) for size in dimensions]),
        "scores": {name: score(make, RATES, dimensions) for name, make in tqdm(optimizers)},
    }


def summarise(name: str, grades: np.ndarray, tuned: list[bool]) -> list[str]:
    """The rate that is good on most tests, its grades, and what a rate for each test would do."""
    good = grades >= GRADES.index("good")
    best = good.sum(1).argmax()
    shares = [np.mean(grades[best] == index) for index in range(len(GRADES))]
    shares += [good.any(0).mean(), np.mean(grades.max(0)[tuned] == GRADES.index("excellent"))]
    width = good.sum(0).mean()
    return [name, f"{RATES[best]:g}", *(f"{share:.0%}" for share in shares), f"{width:.1f}"]


def report(results: Results, folder: Path) -> None:
    grades = {name: grade(scores) for name, scores in results["scores"].items()}
    print_table(
        ["Rule", "Best rate", *GRADES, "Some rate is good", "Beats tuned SGD", "Good rates"],
        (summarise(name, own, results["tuned"]) for name, own in grades.items()),
    )
    print(
        f"\nSGD's best rate is below 1 on {sum(results['tuned'])} of {len(results['tuned'])} tests."
    )
    fig, (ax,) = plots.figure(height=1.8 + 0.62 * len(grades))
    colours = ListedColormap(GRADE_COLOURS)
    cells = np.vstack(list(grades.values()))
    ax.pcolormesh(cells, cmap=colours, vmin=-0.5, vmax=len(GRADES) - 0.5)
    for name, colour in zip(GRADES, GRADE_COLOURS, strict=True):
        ax.plot([], [], "s", color=colour, markeredgecolor="grey", markersize=10, label=name)
    _mark_blocks(
        ax.xaxis, ax.axvline, [f"{size}-D\n{slope}" for size, slope, *_ in results["tests"]]
    )
    _mark_blocks(ax.yaxis, ax.axhline, [name for name in grades for _ in RATES])
    ax.set_xlabel(f"tests; within a block, the noise runs: {', '.join(suite.NOISES)}")
    ax.set_ylabel(f"rates, {RATES[0]:g} (top) to {RATES[-1]:g}")
    ax.set(xlim=(0, cells.shape[1]), ylim=(len(cells), 0))
    ax.grid(False)
    plots.save(fig, folder / "unit-tests.png")


def _mark_blocks(axis: Any, draw_line: Any, names: list[str]) -> None:
    """One tick and one dividing line for each run of equal names."""
    sizes = {name: names.count(name) for name in names}
    axis.set_ticks(
        [names.index(name) + size / 2 for name, size in sizes.items()], sizes, fontsize=8
    )
    for name in sizes:
        draw_line(names.index(name), color="black", linewidth=0.8)
