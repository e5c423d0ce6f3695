"""All nine rules at their usual settings on handwritten digits (the main job)."""

import argparse
from pathlib import Path

import jax

import sgdx
from experiments import data, models, plots
from experiments.results import Results, print_table

# The other rules have a default rate.
RATES = {"sgd": 0.1, "momentum": 0.03, "nesterov": 0.03}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mnist", action="store_true", help="use full MNIST; --data implies it")
    data.add_folder_argument(parser)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")


def run(options: argparse.Namespace) -> Results:
    if (options.mnist or options.data) and not options.quick:
        (train, test), name = data.mnist(options.data), "MNIST"
        sizes, batch_size, epochs = [784, 500, 300, 10], 100, 6
    else:
        (train, test), name = data.digits(), "scikit-learn's digits"
        sizes, batch_size, epochs = [64, 128, 10], 20, 2 if options.quick else 30
    params = models.mlp(jax.random.key(0), sizes, options.dtype)
    histories = {}
    for rule in ("sgd", "adam") if options.quick else plots.RULES:
        print(f"Training with {plots.label(rule)}", flush=True)
        optimizer = getattr(sgdx, rule)(*([RATES[rule]] if rule in RATES else []))
        histories[rule] = sgdx.fit(
            models.loss,
            params,
            train,
            optimizer,
            batch_size=batch_size,
            epochs=epochs,
            key=0,
            validation=test,  # only watched: nothing is tuned here
            metrics=models.metrics,
        ).history
    title = f"{name}, {'-'.join(map(str, sizes))}, {options.dtype} weights"
    return {"title": title, "histories": histories}


def report(results: Results, folder: Path) -> None:
    print(f"\n{results['title']}")
    columns = {"learning_rate": ".2g", "loss": ".4f", "val_loss": ".4f", "val_error": ".2f"}
    print_table(
        ["Rule", "Rate", "Training loss", "Test loss", "Test error, %"],
        (
            [plots.label(rule), *(format(history[name][-1], columns[name]) for name in columns)]
            for rule, history in results["histories"].items()
        ),
    )
    fig, (left, right) = plots.figure(2)
    for rule, history in results["histories"].items():
        epochs = range(1, len(history["loss"]) + 1)
        left.plot(epochs, history["loss"], **plots.style(rule))
        right.plot(epochs, history["val_error"], **plots.style(rule))
    left.set(xlabel="epoch", ylabel="training loss", yscale="log")
    right.set(xlabel="epoch", ylabel="test error, %", yscale="log")
    plots.plain_log(left.yaxis)
    plots.plain_log(right.yaxis)
    fig.suptitle(results["title"])
    plots.save(fig, folder / "digits.png")
