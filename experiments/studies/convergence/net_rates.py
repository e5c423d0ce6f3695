"""`theory.suggest` on nets, against grids of seven rates."""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import sgdx
from experiments import data
from experiments.results import Results, print_table
from experiments.studies.convergence.contest import cpu_seconds
from experiments.studies.convergence.nets import HELD_OUT, NETS, Net
from sgdx import theory

# Each grid rises from this rate in steps of √10.
LEAST_RATES = {"sgd": 10**-2.5, "adam": 10**-3.5}
# The search's constants were chosen with seed 0.
SEEDS = (1,)


def run(options: argparse.Namespace) -> Results:
    train, test = data.mnist_for(options)
    train, test = jax.device_put(
        ((train[0][:20_000], train[1][:20_000]), data.split_at(test, 4000)[0])
    )
    if options.quick:
        name = "ReLU net"
        return {
            "rows": [
                compare(name, NETS[name]._replace(batch_size=8, steps=48), "sgd", train, test, [1])
            ]
        }
    pairs = [(name, rule) for name in NETS for rule in LEAST_RATES]
    return {"rows": [compare(name, NETS[name], rule, train, test, SEEDS) for name, rule in pairs]}


def compare(name: str, net: Net, rule: str, train: Any, test: Any, seeds: Any) -> Results:
    """For each seed, suggest's validation loss and those of two grids, on the same batches."""
    factory, evaluate = getattr(sgdx, rule), jax.jit(net.loss)
    rates = LEAST_RATES[rule] * 10 ** (np.arange(7) / 2)
    runs, shaped = [], None

    def suggested(start: Any, **budget: Any) -> tuple[theory.SuggestedSchedule, Any]:
        schedule = theory.suggest(net.loss, start, train, factory, **budget)
        return schedule, sgdx.fit(net.loss, start, train, factory(schedule), **budget).params

    def grid(optimizer: Any, start: Any, **budget: Any) -> Any:
        return sgdx.sweep(net.loss, start, train, optimizer, {"learning_rate": rates}, **budget)

    def losses(sweep: sgdx.SweepResult) -> np.ndarray:
        each = (jax.tree.map(lambda x, i=i: x[i], sweep.params) for i in range(len(rates)))
        return np.nan_to_num([float(evaluate(w, test)) for w in each], nan=np.inf)

    for seed in seeds:
        start = net.init(jax.random.key(seed))
        budget = {"batch_size": net.batch_size, "steps": net.steps, "key": seed}
        budget["progress"] = False
        (schedule, trained), our_seconds = cpu_seconds(suggested, start, **budget)
        constant, grid_seconds = cpu_seconds(grid, factory, start, **budget)
        shaped = shaped or functools.partial(_with_shape, factory, schedule)
        runs.append(
            {
                "peak": schedule.peak,
                "loss": evaluate(trained, test),
                "constant": losses(constant),
                "shaped": losses(grid(shaped, start, **budget)),
                "cost": (schedule.trial_steps + net.steps) / (len(rates) * net.steps),
                "seconds": (our_seconds, grid_seconds),
            }
        )
    return {"net": name, "rule": rule, "rates": rates, "runs": runs}


def _with_shape(factory: Any, schedule: theory.SuggestedSchedule, learning_rate: Any) -> Any:
    first = learning_rate * schedule.first / schedule.peak
    return factory(dataclasses.replace(schedule, first=first, peak=learning_rate))


def report(results: Results, folder: Path) -> None:
    columns = {
        "Peak": lambda run: f"{run['peak']:.2g}",
        "Validation loss": lambda run: f"{run['loss']:.3f}",
        "Over the best constant": lambda run: f"{run['loss'] / min(run['constant']):.2f}",
        "Over the best peak": lambda run: f"{run['loss'] / min(run['shaped']):.2f}",
        "Best peak's place": lambda run: f"{np.argmin(run['shaped']) + 1}",
        "Steps over the grid's": lambda run: f"{run['cost']:.2f}",
        "CPU s: suggest / grid": lambda run: "{:.1f} / {:.1f}".format(*run["seconds"]),
    }
    print_table(
        ["Net", "Rule", *columns],
        (
            [
                row["net"] + " (held out)" * (row["net"] in HELD_OUT),
                row["rule"],
                *(", ".join(map(cell, row["runs"])) for cell in columns.values()),
            ]
            for row in results["rows"]
        ),
    )
