"""The theorems and `theory.estimate` beside real runs, and `theory.suggest` beside grid search."""

import argparse
from pathlib import Path

from experiments import data
from experiments.results import Results
from experiments.studies.convergence import effects, net_rates, stability, suggest, theorems

PARTS = {
    "theorems": theorems,
    "effects": effects,
    "stability": stability,
    "suggest": suggest,
    "nets": net_rates,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_folder_argument(parser)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="the last three need MNIST"
    )


def run(options: argparse.Namespace) -> Results:
    return {name: part.run(options) for name, part in PARTS.items() if name in options.only}


def report(results: Results, folder: Path) -> None:
    for name, own in results.items():
        PARTS[name].report(own, folder)
