"""Each convergence theorem beside real runs, and `theory.suggest` beside a grid search."""

import argparse
from pathlib import Path

from experiments import data
from experiments.results import Results
from experiments.studies.convergence import effects, mnist_net, suggest, theorems

# The net comes first, so that the process's peak memory is that of `estimate`.
PARTS = {"net": mnist_net, "theorems": theorems, "effects": effects, "suggest": suggest}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_folder_argument(parser)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="net and suggest need MNIST"
    )


def run(options: argparse.Namespace) -> Results:
    return {name: part.run(options) for name, part in PARTS.items() if name in options.only}


def report(results: Results, folder: Path) -> None:
    for name, own in results.items():
        PARTS[name].report(own, folder)
