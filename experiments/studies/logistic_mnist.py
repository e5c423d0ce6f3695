"""Softmax regression on MNIST: Adam, Nesterov and Adagrad (Kingma and Ba 2015, section 6.1)."""

import argparse
import functools
from pathlib import Path

import jax

import sgdx
from experiments import data, models, plots, tuning
from experiments.results import Results

L2 = 1e-4
RULES = {
    "adam": (tuning.with_inverse_sqrt(sgdx.adam), 0.1),
    "nesterov": (tuning.with_inverse_sqrt(sgdx.nesterov), 1.0),
    "adagrad": (sgdx.adagrad, 0.1),  # its sum of squares is a 1/√t decay already
    "adagrad, η/√t": (tuning.with_inverse_sqrt(sgdx.adagrad), 1.0),
}
PUBLISHED = {"adam": 0.255, "nesterov": 0.265, "adagrad": 0.46}

add_arguments = data.add_folder_argument


def cost(layers: list[models.Layer], batch: models.Batch) -> jax.Array:
    return models.loss(layers, batch) + L2 * models.l2(layers)


def run(options: argparse.Namespace) -> Results:
    train, test = data.mnist_for(options)
    init = functools.partial(models.mlp, sizes=(784, 10))
    # Validating on the training set gives the exact cost at the end of each epoch.
    settings = {"batch_size": 128, "epochs": 2 if options.quick else 45, "validation": train}
    problem = tuning.Problem(cost, init, train, test, models.metrics, "val_loss", settings)
    return tuning.tune_all(problem, RULES, width=5, quick=options.quick)


def report(results: Results, folder: Path) -> None:
    tuning.print_tuned(results, {"val_loss": "Training cost"}, PUBLISHED)
    fig, (curves, search) = plots.figure(2)
    tuning.plot_tuned(curves, search, results, "val_loss", "training cost", zoom=1.35)
    plots.save(fig, folder / "logistic-mnist.png")
