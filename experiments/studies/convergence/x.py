"""What `theory.estimate` costs on a ReLU net for MNIST, and how `suggest` does there."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments import data, models
from experiments.results import Results, print_table
from experiments.studies.convergence.contest import GRID, Budget, suggestion, train
from experiments.studies.convergence.problems import Problem
from sgdx import theory

BUDGET = Budget(batch_size=100, epochs=2, seeds=1)


def run(options: argparse.Namespace) -> Results:
    split, test = (
        data.split_at(data.digits()[0], 1000) if options.quick else data.mnist(options.data)
    )
    sizes = (64, 8, 10) if options.quick else (784, 500, 300, 10)
    problem = Problem("net", models.loss, models.mlp(jax.random.key(0), sizes), split)
    start = time.perf_counter()
    found = theory.estimate(problem.loss, problem.start, split, key=0)
    seconds, gigabytes = time.perf_counter() - start, peak_gigabytes()
    schedule = suggestion(problem, found, BUDGET)

    @jax.jit
    def score(runs: Any, index: tuple[int, ...], split: data.Split, test: data.Split) -> Any:
        layers = jax.tree.map(lambda x: x[index], runs)
        return models.loss(layers, split), models.metrics(layers, test)["error"]

    scores = {}
    if not options.quick:
        grid = train(problem, BUDGET)
        scores = {f"{rate:.2g}": score(grid, (i, 0), split, test) for i, rate in enumerate(GRID)}
    ours = train(problem, BUDGET, schedule)
    scores[f"suggest, peak {schedule.peak:.2g}"] = score(ours, (0,), split, test)
    return {"estimate": str(found), "seconds": seconds, "gigabytes": gigabytes, "scores": scores}


def peak_gigabytes() -> float:
    """The most memory that this process has held, the data and JAX included."""
    import resource  # Unix only, and listing the studies imports this file.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def report(results: Results, folder: Path) -> None:
    print(f"\n{results['estimate']}")
    print(f"That took {results['seconds']:.1f} s, with a peak of {results['gigabytes']:.2f} GB.")
    print_table(
        ["Step size", "Training loss", "Test error, %"],
        (
            [name, f"{loss:.4f}", f"{error:.2f}"] if np.isfinite(loss) else [name, "diverged", ""]
            for name, (loss, error) in results["scores"].items()
        ),
    )
