"""`theory.suggest`, untuned, against the best of 13 constant steps on convex problems."""

import argparse
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from tqdm import tqdm

from experiments import data
from experiments.results import Results, print_table
from experiments.studies.convergence import problems
from experiments.studies.convergence.contest import GRID, Budget, cpu_seconds, suggestion, train
from sgdx import theory

# The first of each is the main comparison.
BUDGETS = [Budget(32, 20, 8), Budget(4, 1, 8), Budget(256, 100, 8, "independent")]
MNIST_BUDGETS = [Budget(128, 5, 3), Budget(16, 1, 3, "independent")]
ESTIMATES: dict[str, Any] = {"": {}, ", small estimate": {"iterations": 20, "examples": 4096}}


def run(options: argparse.Namespace) -> Results:
    if options.quick:
        return {"rows": list(compare(next(problems.familiar()), [Budget(32, 2, 3)]))}
    mnist = problems.images("MNIST", data.mnist(options.data)[0])
    digits = problems.images("digits", data.digits()[0])
    rows: list[Results] = []
    for problem in tqdm([*problems.familiar(), digits, mnist, *problems.unfamiliar()]):
        rows += compare(problem, MNIST_BUDGETS, ESTIMATES) if problem is mnist else compare(problem)
    return {"rows": rows}


def compare(
    problem: problems.Problem, budgets: list[Budget] = BUDGETS, variants: Iterable[str] = ("",)
) -> Iterator[Results]:
    estimate = functools.partial(theory.estimate, problem.loss, problem.start, problem.data, key=0)
    estimates = {variant: cpu_seconds(estimate, **ESTIMATES[variant]) for variant in variants}
    gaps = Gaps(problem)
    for budget in budgets:
        grid, grid_time = cpu_seconds(train, problem, budget)
        grid_gaps = gaps.of(grid, (len(GRID), budget.seeds)).mean(1)
        for variant, (found, seconds) in estimates.items():
            ours, our_time = cpu_seconds(train, problem, budget, suggestion(problem, found, budget))
            yield {
                "problem": problem.name + variant,
                "budget": budget,
                "suggest": gaps.of(ours, (budget.seeds,)).mean(),
                "grid": grid_gaps,
                # A Hessian-vector product of a linear model is two gradients' work.
                "passes": (2 * found.passes + budget.epochs, len(GRID) * budget.epochs),
                "seconds": (seconds + our_time / budget.seeds, grid_time / budget.seeds),
            }


class Gaps:
    """f − f*, with the data in double precision and f* from L-BFGS."""

    @jax.enable_x64()
    def __init__(self, problem: problems.Problem) -> None:
        start, self._data = jax.device_put(_double((problem.start, problem.data)))
        self._loss = jax.jit(problem.loss)
        flat, unravel = ravel_pytree(start)
        descend = jax.jit(jax.value_and_grad(lambda w, data: problem.loss(unravel(w), data)))
        self._least = scipy.optimize.minimize(
            lambda w: jax.device_get(descend(w, self._data)),
            flat,
            jac=True,
            method="L-BFGS-B",
            options={"ftol": 0, "gtol": 1e-12, "maxfun": 400},
        ).fun

    @jax.enable_x64()
    def of(self, runs: Any, shape: tuple[int, ...]) -> np.ndarray:
        """The gap of each run; infinite if it diverged."""
        runs = _double(runs)
        values = [
            self._loss(jax.tree.map(lambda x, at=index: x[at], runs), self._data)
            for index in np.ndindex(shape)
        ]
        losses = np.array(values, float).reshape(shape)
        return np.where(losses < 1e30, losses - self._least, np.inf)


def _double(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, float) if x.dtype == np.float32 else x, tree)


def report(results: Results, folder: Path) -> None:
    header = ["Problem", "Batch, epochs", "Best step", "Its gap", "suggest's gap", "Ratio"]
    print_table(
        [*header, "Passes: suggest / grid", "CPU s: suggest / grid"],
        (
            [
                row["problem"],
                "{}, {}".format(*row["budget"]),
                f"{GRID[np.argmin(row['grid'])]:.2g}",
                f"{min(row['grid']):.2e}",
                f"{row['suggest']:.2e}",
                f"{row['suggest'] / min(row['grid']):.3g}",
                "{:.0f} / {:.0f}".format(*row["passes"]),
                "{:.1f} / {:.1f}".format(*row["seconds"]),
            ]
            for row in results["rows"]
        ),
    )
