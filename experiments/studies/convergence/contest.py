"""One suggested schedule against a grid of constant steps, on the same batches."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

import sgdx
from experiments.studies.convergence.problems import Problem
from sgdx import theory

GRID = np.geomspace(1e-3, 10, 13)
T = TypeVar("T")


def cpu_seconds(job: Callable[..., T], *args: Any, **keywords: Any) -> tuple[T, float]:
    """The job's result, and its processor time on all cores, compiling included."""
    start = time.process_time()
    return job(*args, **keywords), time.process_time() - start


class Budget(NamedTuple):
    batch_size: int
    epochs: int
    seeds: int
    sampling: str = "shuffle"


def suggestion(
    problem: Problem, found: theory.Estimate, budget: Budget
) -> theory.SuggestedSchedule:
    steps = budget.epochs * -(-len(problem.data[1]) // budget.batch_size)
    return theory.suggest(found, batch_size=budget.batch_size, steps=steps)


def train(problem: Problem, budget: Budget, schedule: Any = None) -> Any:
    """The parameters for each seed under `schedule`, or else for each step in `GRID` and seed."""
    rule = (lambda: sgdx.sgd(schedule), None) if schedule else (sgdx.sgd, {"learning_rate": GRID})
    settings = budget._asdict()
    seeds = range(settings.pop("seeds"))
    return sgdx.sweep(
        problem.loss, problem.start, problem.data, *rule, key=seeds, **settings
    ).params
