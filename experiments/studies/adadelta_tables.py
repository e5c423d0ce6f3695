"""The two tables of test errors on MNIST in the Adadelta paper (Zeiler 2012)."""

import argparse
import functools
from pathlib import Path

import numpy as np

import sgdx
from experiments import data, models, plots, tuning
from experiments.results import Results, print_table, spread

EPOCHS, LONG_EPOCHS = 6, 20
RATES = {"learning_rate": [1.0, 0.1, 0.01, 1e-3, 1e-4]}
GRIDS = {
    "sgd": RATES,
    "momentum": RATES,
    "adagrad": RATES,
    "adadelta": {"eps": [1e-2, 1e-4, 1e-6, 1e-8], "rho": [0.9, 0.95, 0.99]},
}
# Zeiler's test errors in percent, on the same grids.
PUBLISHED: dict[str, list] = {
    "sgd": [2.26, 2.51, 7.02, 17.01, 58.10],
    "momentum": [89.68, 2.03, 2.68, 6.98, 16.98],
    "adagrad": [43.76, 2.82, 1.79, 5.21, 12.59],
    "adadelta": [[2.59, 2.58, 2.32], [2.05, 1.99, 2.28], [1.90, 1.83, 2.05], [2.29, 2.13, 2.00]],
}

add_arguments = data.add_folder_argument


def run(options: argparse.Namespace) -> Results:
    train, test = data.mnist_for(options)
    sizes = (784, 10) if options.quick else (784, 500, 300, 10)
    sweep = functools.partial(
        sgdx.sweep,
        models.loss,
        functools.partial(models.mlp, sizes=sizes),
        train,
        batch_size=128 if options.quick else 100,
        validation=test,  # only watched: cells are chosen by training loss
        metrics=models.metrics,
    )
    results = {}
    for name in ["adadelta"] if options.quick else GRIDS:
        print(f"Training with {name}", flush=True)
        rule, grid = getattr(sgdx, name), GRIDS[name]
        cells = sweep(rule, grid, epochs=EPOCHS, key=tuning.SEEDS[0]).history
        best = np.unravel_index(np.nanargmin(cells["loss"][..., -1]), cells["loss"].shape[:-1])
        chosen = {key: [values[i]] for (key, values), i in zip(grid.items(), best, strict=True)}
        repeats = sweep(rule, chosen, epochs=LONG_EPOCHS, key=tuning.SEEDS).history
        results[name] = {
            "cells": cells["val_error"][..., -1],
            "chosen": chosen,
            "errors": repeats["val_error"].reshape(-1, LONG_EPOCHS),
        }
    return results


def report(results: Results, folder: Path) -> None:
    print("\nTest error in percent: ours (Zeiler's)")
    beside = np.vectorize(lambda ours, his: f"{ours:.2f} ({his:.2f})".replace("nan", "diverged"))
    cells = {name: beside(result["cells"], PUBLISHED[name]) for name, result in results.items()}
    adadelta, grid = cells.pop("adadelta"), GRIDS["adadelta"]
    rates = [f"{rate:g}" for rate in RATES["learning_rate"]]
    print_table(["η", *map(plots.label, cells)], zip(rates, *cells.values(), strict=True))
    print_table(
        ["Adadelta's ε", *(f"ρ = {rho}" for rho in grid["rho"])],
        ([f"{eps:g}", *row] for eps, row in zip(grid["eps"], adadelta, strict=True)),
    )
    print_table(
        ["Rule", "Best cell", "Zeiler's", "Chosen", f"{EPOCHS} epochs", f"{LONG_EPOCHS} epochs"],
        (summary(name, result) for name, result in results.items()),
    )
    plot(results, folder / "adadelta-tables.png")


def summary(name: str, result: Results) -> list[str]:
    errors = np.array(result["errors"])
    return [
        plots.label(name),
        f"{np.nanmin(result['cells']):.2f}",
        f"{np.min(PUBLISHED[name]):.2f}",
        ", ".join(f"{key}={value:g}" for key, (value,) in result["chosen"].items()),
        spread(errors[:, EPOCHS - 1], 2),
        spread(errors[:, -1], 2),
    ]


def plot(results: Results, path: Path) -> None:
    fig, (cells, curves) = plots.figure(2)
    cells.plot([1.5, 100], [1.5, 100], color="lightgrey")
    for name, result in results.items():
        colour = plots.COLOURS[name]
        cells.scatter(np.ravel(PUBLISHED[name]), np.ravel(result["cells"]), 18, colour, zorder=2)
        plots.band(curves, range(1, LONG_EPOCHS + 1), result["errors"], **plots.style(name))
    cells.set(xlabel="Zeiler's test error, %", ylabel="our test error, %", title="Every cell")
    cells.set(xscale="log", yscale="log")
    plots.plain_log(cells.xaxis)
    plots.plain_log(cells.yaxis)
    curves.set(xlabel="epoch", ylabel="test error, %", title="The chosen cells")
    curves.locator_params(axis="x", integer=True)
    plots.save(fig, path)
