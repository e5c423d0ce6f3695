"""Full-batch, mini-batch and single-sample SGD, against updates, samples and seconds."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import sgdx
from experiments import data, models, plots, tuning
from experiments.results import Results, print_table, spread

EPOCHS = 10
SAMPLES_PER_RECORD = 5000
INIT = functools.partial(models.mlp, sizes=(784, 32, 10))


class Mode(NamedTuple):
    batch_size: int | None
    decays: bool
    guess: float
    colour: str  # none of the rules' colours: every mode is SGD


MODES = {
    "batch of 100": Mode(100, False, 10**-0.5, "#1b2a80"),
    "batch of 100, decay": Mode(100, True, 1.0, "#1b2a80"),
    "single sample": Mode(1, False, 10**-2.5, "#e7298a"),
    "single sample, decay": Mode(1, True, 0.01, "#e7298a"),
    "full batch": Mode(None, False, 10**-0.5, "#444444"),
}

add_arguments = data.add_folder_argument


def run(options: argparse.Namespace) -> Results:
    train, test = jax.device_put(data.mnist_for(options))
    count, held_out = (300, 84) if options.quick else (40_000, 5_000)
    train, rest = data.split_at(train, count)
    validation, _ = data.split_at(rest, held_out)
    results = {}
    for name, mode in list(MODES.items())[: 1 if options.quick else None]:
        size = mode.batch_size or count
        settings = {
            "batch_size": size,
            "epochs": EPOCHS if mode.batch_size else 100,
            "record_every": max(SAMPLES_PER_RECORD // size, 1),
            "validation": validation,
            "metrics": models.metrics,
        }
        problem = tuning.Problem(
            models.loss, INIT, train, test, models.metrics, "val_loss", settings
        )
        rule = decaying_sgd(EPOCHS * count // size) if mode.decays else sgdx.sgd
        result = tuning.tune_all(problem, {name: (rule, mode.guess)}, 3, options.quick)[name]
        results[name] = result | {"batch_size": size, "epoch_steps": count // size}
        if not mode.decays:
            optimizer = sgdx.sgd(result["rate"])
            twice = jax.tree.map(lambda x: jax.numpy.concatenate([x, x]), train)
            results[name]["once"] = one_epoch(optimizer, train, mode.batch_size, validation)
            if not options.quick:
                results[name]["twice"] = one_epoch(optimizer, twice, mode.batch_size, validation)
    return results


def decaying_sgd(steps: int) -> Any:
    return lambda learning_rate: sgdx.sgd(optax.cosine_decay_schedule(learning_rate, steps))


def one_epoch(optimizer: Any, train: Any, batch_size: int | None, validation: Any) -> Results:
    """Each seed's validation loss after one epoch, and the seconds that it takes once compiled."""
    losses, seconds = [], []
    for seed in tuning.SEEDS:
        params = jax.block_until_ready(INIT(jax.random.key(seed)))
        started = time.perf_counter()
        result = sgdx.fit(models.loss, params, train, optimizer, batch_size=batch_size, key=seed)
        seconds.append(time.perf_counter() - started)
        losses.append(models.loss(result.params, validation))
    return {"loss": losses, "seconds": min(seconds)}


def report(results: Results, folder: Path) -> None:
    print_table(
        ["Descent", "Best η", "Updates", "Validation loss", "Validation error, %", "Test error, %"],
        (summary(name, result) for name, result in results.items()),
    )
    print_table(
        ["One epoch of", "Data", "Validation loss", "Seconds"],
        (
            [name, copies, spread(result[copies]["loss"], 3), f"{result[copies]['seconds']:.3f}"]
            for name, result in results.items()
            for copies in ("once", "twice")
            if copies in result
        ),
    )
    plot(results, folder / "batch-size.png")


def summary(name: str, result: Results) -> list[Any]:
    runs = result["runs"]
    return [
        name,
        f"{result['rate']:.2g}",
        result["step"][-1],
        spread(np.array(runs["val_loss"])[:, -1], 3),
        spread(np.array(runs["val_error"])[:, -1], 2),
        spread(runs["test_error"], 2),
    ]


def plot(results: Results, path: Path) -> None:
    fig, axes = plots.figure(3, rows=2, height=2.9)
    for name, result in results.items():
        mode, updates = MODES[name], np.array(result["step"])
        epoch_seconds = results[name.partition(",")[0]]["once"]["seconds"]
        clocks = {
            "updates": updates,
            "samples": updates * result["batch_size"],
            "seconds": updates / result["epoch_steps"] * epoch_seconds,
        }
        line = {"label": name, "color": mode.colour, "linestyle": "--" if mode.decays else "-"}
        errors = np.array(result["runs"]["val_error"])
        for (clock, x), top, bottom in zip(clocks.items(), axes[:3], axes[3:], strict=True):
            plots.band(top, x, result["runs"]["val_loss"], linewidth=1, **line)
            plots.band(bottom, x, 100 - errors, linewidth=1, **line)
            top.set(xscale="log", yscale="log", xlabel=clock)
            plots.plain_log(top.yaxis)
            bottom.set(xscale="log", xlabel=clock, ylim=(80, 98))
    axes[0].set(ylabel="validation loss")
    axes[3].set(ylabel="validation accuracy, %")
    plots.save(fig, path)
