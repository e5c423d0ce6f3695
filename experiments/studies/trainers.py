"""How much six rules depend on their learning rate (after Karpathy's ConvNetJS demo)."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

import sgdx
from experiments import data, models, plots, tuning
from experiments.results import Results, print_table, spread

L2 = 1.25e-4
RATES = [10 ** (notch / 2) for notch in range(-9, 4)]
RULES: dict[str, Any] = {
    "sgd": sgdx.sgd,
    "momentum": sgdx.momentum,
    "nesterov": sgdx.nesterov,
    "adagrad": functools.partial(sgdx.adagrad, eps=1e-6),
    "adadelta": functools.partial(sgdx.adadelta, rho=0.95, eps=1e-6),
    "rmsprop": functools.partial(sgdx.rmsprop, decay=0.95, eps=1e-6),  # the demo's "Windowgrad"
}

add_arguments = data.add_folder_argument


def cost(layers: list[models.Layer], batch: models.Batch) -> jax.Array:
    return models.loss(layers, batch) + L2 * models.l2(layers)


def run(options: argparse.Namespace) -> Results:
    train, test = ((x[:, 2:-2, 2:-2], labels) for x, labels in data.mnist_for(options))
    train, validation = data.split_at(train, len(train[1]) * 11 // 12)
    init = functools.partial(models.mlp, sizes=(24 * 24, 20, 20, 10))
    settings: dict[str, Any] = {"batch_size": 8, "epochs": 1 if options.quick else 4}
    settings |= {"validation": validation, "metrics": models.metrics}
    problem = tuning.Problem(cost, init, train, test, models.metrics, "val_error", settings)
    results = {}
    for name in ["adagrad"] if options.quick else RULES:
        print(f"Training with {name}", flush=True)
        runs = problem.sweep(RULES[name], {"learning_rate": RATES}, tuning.SEEDS)
        errors = problem.scores(runs)
        best = errors.mean(axis=1).argmin()
        results[name] = {
            "errors": errors,
            "best": best,
            "test_error": [problem.test_error(runs, (best, seed)) for seed in range(len(errors.T))],
        }
    return results


def report(results: Results, folder: Path) -> None:
    header = ["Rule", "At η = 0.01", "Best η", "At best η", "Rates within 2 points", "Test error"]
    print_table(header, (summary(name, result) for name, result in results.items()))
    fig, (whole, close) = plots.figure(2)
    for ax in whole, close:
        for name, result in results.items():
            errors = np.minimum(result["errors"], 90).T  # a diverged net is as good as guessing
            plots.band(ax, RATES, errors, marker="o", ms=3, **plots.style(name))
        ax.set(xlabel="learning rate η", ylabel="validation error, %", xscale="log")
    close.set(ylim=(3, 10), title="Close up")
    whole.set(title="All rates")
    plots.save(fig, folder / "trainers.png")


def summary(name: str, result: Results) -> list[Any]:
    errors, best = np.array(result["errors"]), result["best"]
    return [
        plots.label(name),
        spread(errors[RATES.index(0.01)], 2),
        f"{RATES[best]:.2g}",
        spread(errors[best], 2),
        np.sum(errors.mean(axis=1) <= errors[best].mean() + 2),
        spread(result["test_error"], 2),
    ]
