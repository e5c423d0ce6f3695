"""Whether a rate that was tuned at width 32 suits width 256, under `sgdx.width_multipliers`."""

import argparse
from pathlib import Path

import jax
import numpy as np

import sgdx
from experiments import data
from experiments.results import Results, print_table
from experiments.studies.race import courses, search
from experiments.studies.race.search import Run, Track

RULES = {"adamw": search.ADAMW_START, "muon": {}}
NARROW, WIDE, STEPS = 32, 256, 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_folder_argument(parser)


def run(options: argparse.Namespace) -> Results:
    trial = [np.frombuffer(20 * b"a trial run. ", np.uint8)] * 2
    train, test = trial if options.quick else data.imdb_text(options.data)
    widths, steps = ((NARROW, 2 * NARROW), 2) if options.quick else ((NARROW, WIDE), STEPS)
    narrow, wide = (
        courses.language_model(train, test, width, 2 - options.quick) for width in widths
    )
    shapes = (jax.eval_shape(course.init, jax.random.key(0)) for course in (wide, narrow))
    folder = options.out / ("width-quick" if options.quick else "width")
    at_first, plain = Track(narrow, folder / "narrow.json"), Track(wide, folder / "plain.json")
    carried = Track(wide, folder / "carried.json", multipliers=sgdx.width_multipliers(*shapes))
    found = {}
    for rule in ["adamw"] if options.quick else RULES:
        tuned = search.best_rate(at_first.loss, Run(rule, RULES[rule], search.FIRST_RATE, steps))
        best = search.best_rate(plain.loss, tuned)
        found[rule] = {
            "narrow rate": tuned.rate,
            "as it is": plain.loss(tuned),
            "with multipliers": carried.loss(tuned),
            "best plain rate": best.rate,
            "best plain": plain.loss(best),
        }
    return found


def report(results: Results, folder: Path) -> None:
    def loss(own: Results, name: str) -> str:
        return f"{own[name]:.3f} ({own[name] / own['best plain'] - 1:+.1%})"

    header = ["Rule", "Narrow rate", "As it is", "With multipliers", "Best plain rate", "Its loss"]
    rows = [
        [
            *(rule, f"{own['narrow rate']:.2g}"),
            *(loss(own, name) for name in ("as it is", "with multipliers")),
            *(f"{own['best plain rate']:.2g}", f"{own['best plain']:.3f}"),
        ]
        for rule, own in results.items()
    ]
    print_table(header, rows)
