"""The noise floor, acceleration, the condition number, and equal work across batch sizes."""

import argparse
from pathlib import Path

import numpy as np

from experiments import plots
from experiments.results import Results, print_table
from experiments.studies.convergence.bowls import Bowl
from sgdx import theory


def run(options: argparse.Namespace) -> Results:
    if options.quick:
        runs, rates, steps, conditions, batches = 16, [0.1, 1], 200, [3, 10], [1]
    else:
        runs, rates, steps = 256, np.geomspace(0.01, 1, 7).tolist(), 1000
        conditions, batches = [3, 10, 30, 100, 300, 1000], [1, 4, 16, 32, 64, 128, 256, 1024]
    flat = Bowl("quadratic", 1e8)
    return {
        "floor": [noise_floor(rate, runs) for rate in rates],
        "paths": {rule: flat.descend(1, steps, runs, rule=rule)[0] for rule in ("sgd", "nesterov")},
        "condition": [steps_to_converge(condition, runs) for condition in conditions],
        "batch": [work_to_target(batch, runs) for batch in batches],
        "useful_batch": theory.largest_useful_batch(NOISY.constants, TARGET),
    }


NOISY, TARGET = Bowl("quadratic", 4, M=1), 1 / 16


def noise_floor(rate: float, runs: int) -> tuple[float, float, float]:
    """Each of these three gives (setting, measured, certified)."""
    steps = int(64 / rate)
    gaps, _ = NOISY.descend(rate, steps, runs)
    return rate, gaps[steps // 2 :].mean(), theory.noise_floor(NOISY.constants, rate)


def steps_to_converge(condition: float, runs: int) -> tuple[float, float, float]:
    bowl = Bowl("quadratic", condition)
    start = bowl.descend(1, 1, runs)[0][0]
    certified = int(theory.steps_needed(bowl.constants, 1, start, 1e-6))
    return condition, _first_below(bowl.descend(1, certified, runs)[0], 1e-6), certified


def work_to_target(batch: int, runs: int) -> tuple[float, float, float]:
    start = NOISY.descend(1, 1, runs)[0][0]
    plan = theory.fixed_step_plan(NOISY.constants, start, TARGET, batch_size=batch)
    gaps, _ = NOISY.descend(plan.learning_rate, int(plan.steps), runs, batch_size=batch)
    return batch, batch * _first_below(gaps, TARGET), plan.samples


def _first_below(gaps: np.ndarray, target: float) -> int:
    return int(np.flatnonzero(gaps <= target)[0])


def report(results: Results, folder: Path) -> None:
    fig, (floor, paths, condition, batch) = plots.figure(2, 2, height=3)
    for ax, name, title, xlabel, ylabel in [
        (floor, "floor", "The noise floor", "step size", "final gap"),
        (condition, "condition", "Conditioning", "L/c", "updates to a gap of 1e-6"),
        (batch, "batch", "Equal work, until the cap", "batch size", "samples to a gap of 1/16"),
    ]:
        settings, measured, certified = np.transpose(results[name])
        ax.loglog(settings, measured, marker="o", **plots.style("sgd"))
        ax.loglog(settings, certified, color="#e7298a", linestyle="--", label="bound")
        ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
        rows = ([f"{value:.5g}" for value in row] for row in results[name])
        print_table([xlabel, ylabel, "bound"], rows)
    batch.axvline(
        results["useful_batch"], color="grey", linestyle=":", label="largest useful batch"
    )

    rates = {rule: theory.classify_rate(gaps[1:]) for rule, gaps in results["paths"].items()}
    print_table(["Rule", "Kind", "Rate"], ([r, k, f"{p:.2f}"] for r, (k, p) in rates.items()))
    for rule, gaps in results["paths"].items():
        paths.loglog(range(1, len(gaps)), gaps[1:], **plots.style(rule))
        paths.annotate(f" $T^{{-{rates[rule].rate:.2f}}}$", (len(gaps), gaps[-1]), va="center")
    paths.set(title="Acceleration", xlabel="updates, T", ylabel="gap", xlim=(1, 4 * len(gaps)))
    for ax in fig.axes:
        ax.minorticks_off()
    plots.save(fig, folder / "convergence-effects.png")
