"""All nine rules, equally tuned, on a dense and a convolutional net (Kingma and Ba, 6.2, 6.3)."""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import jax
import optax

import sgdx
from experiments import data, models, plots, tuning
from experiments.results import Results, print_table

BATCH_SIZE, EPOCHS = 128, 3
NETS: dict[str, Any] = {
    "dense net": functools.partial(models.mlp, sizes=(784, 1000, 1000, 10)),
    "convolutional net": models.conv_net,
}
GUESSES = {
    "sgd": 10**-0.5,
    "momentum": 10**-1.5,
    "nesterov": 10**-1.5,
    "adagrad": 10**-1.5,
    "adadelta": 1.0,
    "rmsprop": 1e-3,
    "adam": 1e-3,
    "adamax": 10**-2.5,
    "nadam": 1e-3,
}

add_arguments = data.add_folder_argument


def run(options: argparse.Namespace) -> Results:
    train, test = data.mnist_for(options)
    train, validation = data.split_at(train, 256 if options.quick else 55_040)  # whole batches
    steps = EPOCHS * math.ceil(len(train[1]) / BATCH_SIZE)

    def cosine_sgd(learning_rate: Any) -> Any:
        return sgdx.sgd(optax.cosine_decay_schedule(learning_rate, steps))

    rules = {name: (getattr(sgdx, name), guess) for name, guess in GUESSES.items()}
    rules["sgd, cosine"] = (cosine_sgd, GUESSES["sgd"])
    settings = {"batch_size": BATCH_SIZE, "epochs": EPOCHS, "validation": validation}
    nets = NETS
    if options.quick:
        nets = {"small net": functools.partial(models.mlp, sizes=(784, 64, 10))}
        rules = {"adagrad": (sgdx.adagrad, 0.01)}
    results = {}
    for net, init in nets.items():
        problem = tuning.Problem(
            models.dropout_loss, init, train, test, models.metrics, "val_loss", settings
        )
        results[net] = tuned = tuning.tune_all(problem, rules, width=3, quick=options.quick)
        for name in tuned.keys() & {"adagrad", "rmsprop"}:
            tuned[name]["travel"] = travel(problem, rules[name][0](tuned[name]["rate"]))
    return results


def travel(problem: tuning.Problem, optimizer: Any) -> list[float]:
    """How far the weights move in each epoch."""
    start = params = problem.init(jax.random.key(0))
    distances = []
    for _ in range(EPOCHS):
        start = sgdx.fit(
            problem.loss, start, problem.train, optimizer, batch_size=BATCH_SIZE, key=0
        )
        distances.append(float(optax.tree.norm(optax.tree.sub(start.params, params))))
        params = start.params
    return distances


def report(results: Results, folder: Path) -> None:
    fig, axes = plots.figure(2, rows=len(results))
    for (net, tuned), curves, search in zip(results.items(), axes[::2], axes[1::2], strict=True):
        print(f"\nThe {net}")
        tuning.print_tuned(tuned, {"loss": "Training loss", "val_loss": "Validation loss"})
        print_table(
            ["Rule", "Distance moved in each epoch"],
            (
                [plots.label(name), ", ".join(f"{distance:.1f}" for distance in result["travel"])]
                for name, result in tuned.items()
                if "travel" in result
            ),
        )
        tuning.plot_tuned(curves, search, tuned, "val_loss", "validation loss", zoom=2)
        curves.set(title=net)
        search.set(title=net)
    plots.save(fig, folder / "deep-net.png")
