"""For each theorem, the mean of many runs under its bound."""

import argparse
from pathlib import Path

import numpy as np

from experiments import plots
from experiments.results import Results, print_table
from experiments.studies.convergence.bowls import START, Bowl
from sgdx import theory

# A panel is (what is bounded, its measured values, the bound), each after 1, 2, ... updates.
Panels = dict[str, tuple[str, np.ndarray, np.ndarray]]
# Later, one step's promise is lost in rounding or in the error of a mean.
EARLY = slice(0, 40)


def run(options: argparse.Namespace) -> Results:
    steps, runs = (100, 16) if options.quick else (1000, 256)
    return full_batch(steps // 5, runs) | strongly_convex(steps, runs) | nonconvex(steps, runs)


def full_batch(steps: int, runs: int) -> Panels:
    """These bowls have no noise, so any batch is the full batch."""
    k = np.arange(1, steps + 1)
    wavy, flat, round_ = Bowl("nonconvex", 10), Bowl("convex", 100), Bowl("quadratic", 20)
    gaps, squares = wavy.descend(1.5, steps, runs)
    promised = gaps[:-1] - theory.full_batch_decrease(wavy.constants, 1.5, squares[:-1] ** 0.5)
    convex = theory.convex_gap(flat.constants, 1, np.linalg.norm(START), k)
    linear, squares = round_.descend(1, steps, runs)
    geometric = theory.strongly_convex_gap(round_.constants, 1, linear[0], k)
    certificate = theory.certified_gap(round_.constants, squares[1:] ** 0.5)
    return {
        "Full batch: one step's descent": ("gap", gaps[1:][EARLY], promised[EARLY]),
        "Full batch, convex": ("gap", flat.descend(1, steps, runs)[0][1:], convex),
        "Full batch, strongly convex": ("gap", linear[1:], geometric),
        "Stopping certificate": ("gap", linear[1:], certificate),
    }


def strongly_convex(steps: int, runs: int) -> Panels:
    bowl, k = Bowl("quadratic", 4, M=1), np.arange(1, steps + 1)
    fixed, squares = bowl.descend(0.1, steps, runs)
    promised = fixed[:-1] - theory.expected_decrease(bowl.constants, 0.1, squares[:-1] ** 0.5)
    floored = theory.fixed_step_gap(bowl.constants, 0.1, fixed[0], k)
    schedule = theory.diminishing_schedule(bowl.constants)
    beta, gamma = schedule.beta, schedule.gamma
    gaps, _ = bowl.descend(beta / (gamma + 1), steps, runs, k=1 / (gamma + 1))
    vanishing = theory.diminishing_step_gap(bowl.constants, beta, gamma, gaps[0], k)
    return {
        "SGD: one step's descent": ("gap", fixed[1:][EARLY], promised[EARLY]),
        "Strongly convex, fixed step": ("gap", fixed[1:], floored),
        "Strongly convex, 1/t step": ("gap", gaps[1:], vanishing),
    }


def nonconvex(steps: int, runs: int) -> Panels:
    bowl, k = Bowl("nonconvex", 4, M=1), np.arange(1, steps + 1)
    gaps, squares = bowl.descend(0.3, steps, runs)
    fixed = theory.fixed_step_gradient(bowl.constants, 0.3, gaps[0], k)
    sizes = 1 / (1 + 0.02 * (k - 1))
    weighted = (sizes * bowl.descend(1, steps, runs, k=0.02)[1][:-1]).cumsum() / sizes.cumsum()
    diminishing = theory.weighted_gradient_mean(bowl.constants, sizes, gaps[0])
    return {
        "Nonconvex, fixed step": ("mean ‖∇f‖²", squares[:-1].cumsum() / k, fixed),
        "Nonconvex, 1/t step": ("weighted mean ‖∇f‖²", weighted, diminishing),
    }


def report(results: Results, folder: Path) -> None:
    fig, axes = plots.figure(3, 3, height=2.4)
    rows = []
    for ax, (title, (quantity, measured, bound)) in zip(axes, results.items(), strict=True):
        updates, ratios = np.arange(1, len(bound) + 1), np.divide(measured, bound)
        rows.append([title, f"{ratios.max():.3f}", f"{ratios[-1]:.3g}"])
        ax.loglog(updates, measured, color=plots.COLOURS["sgd"], label="measured")
        ax.loglog(updates, bound, color="#e7298a", linestyle="--", label="bound")
        ax.set(xlabel="updates", ylabel=quantity)
        ax.minorticks_off()
        ax.set_title(title, fontsize=10)
    print_table(["Theorem", "Greatest measured / bound", "At the end"], rows)
    plots.save(fig, folder / "convergence-theorems.png")
