"""Steps and seconds that the matrix rules and Schedule-Free need to reach tuned AdamW's loss."""

import argparse
import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from experiments import data, plots
from experiments.benchmark.timing import seconds
from experiments.results import Results, print_table, spread
from experiments.studies.race import courses, search
from experiments.studies.race.search import Run, Track

# Where each rule's search starts: its length of run and its rate, as multiples of AdamW's.
RULES = {
    "adamw": (1, 1),
    "schedule_free_adamw": (1, 2),
    "muon": (2 / 3, 2),
    "normuon": (2 / 3, 2),
    "soap": (1 / 2, 2),
    "mousse": (2 / 5, 4),
}
ALSO_IN_BFLOAT16 = ("muon", "soap", "mousse")
LANGUAGE_MODELS = {
    "language-model": courses.language_model,
    "large-language-model": courses.large_language_model,
}
COURSES = (*LANGUAGE_MODELS, "conv-net", "autoencoder")
TIMED_STEPS, TIMED_ROUNDS = 200, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "imdb", "mnist":
        parser.add_argument(
            f"--{name}",
            type=lambda text: Path(text).expanduser(),
            metavar="FOLDER",
            help=f"the folder with {name.upper()}'s official files (default: download them once)",
        )
    parser.add_argument(
        "--models", nargs="+", choices=COURSES, help="default: all, or one with --quick"
    )
    parser.add_argument(
        "--rules", nargs="+", choices=RULES, help="those that race against AdamW (default: all)"
    )


def _course(name: str, options: argparse.Namespace) -> courses.Course:
    if make := LANGUAGE_MODELS.get(name):
        if options.quick:
            return make(*[np.frombuffer(20 * b"a trial run. ", np.uint8)] * 2)
        return make(*data.imdb_text(options.imdb))
    digits = data.mnist_stand_in() if options.quick else data.mnist(options.mnist)
    return (courses.conv_net if name == "conv-net" else courses.autoencoder)(*digits)


def run(options: argparse.Namespace) -> Results:
    found, chosen = {}, options.rules or (["muon"] if options.quick else RULES)
    rules = [rule for rule in RULES if rule == "adamw" or rule in chosen]
    for name in options.models or (["conv-net"] if options.quick else COURSES):
        print(f"Racing on the {name}", flush=True)
        course = _course(name, options)
        if options.quick:
            course = dataclasses.replace(course, steps=12, batch_size=16)
        track = Track(
            course, options.out / ("race-quick" if options.quick else "race") / f"{name}.json"
        )
        found[name] = race(track, rules)
        if name == "language-model" and not options.quick:
            for rule in (x for x in ALSO_IN_BFLOAT16 if x in rules):
                _repeat_in_bfloat16(track, found[name]["rules"][rule])
        _time(track, found[name]["rules"], options.quick)
    return found


def race(track: Track, rules: list[str]) -> Results:
    """Each rule's tuned runs, and the shortest of them (or else the longest) as its `finish`."""
    full = track.course.steps
    adamw = search.tune_adamw(track.loss, full)
    target = float(np.mean(search.with_seeds(track.loss, adamw)["losses"]))
    found = {}
    for rule in rules:
        share, factor = RULES[rule]
        settings = adamw.settings if rule == "adamw" else {}
        first = Run(rule, settings, factor * adamw.rate, round(share * full))
        runs = search.climb(track.loss, first, full, target)
        finish = next((run for run in runs if search.reaches(run, target)), runs[-1])
        found[rule] = {"runs": runs, "finish": finish}
    return {"target": target, "rules": found}


def _as_run(result: Results) -> Run:
    return Run(*(result[field] for field in Run._fields))


def _repeat_in_bfloat16(track: Track, result: Results) -> None:
    narrow = _as_run(result["finish"])._replace(dtype="bfloat16")
    result["bfloat16"] = search.with_seeds(track.loss, narrow)["losses"]


def _time(track: Track, rules: Results, quick: bool) -> None:
    steps = 2 if quick else TIMED_STEPS
    calls = {
        rule: functools.partial(track.train, _as_run(result["finish"])._replace(steps=steps))
        for rule, result in rules.items()
    }
    for result in rules.values():  # compiles
        jax.block_until_ready(track.train(_as_run(result["finish"])._replace(steps=1)))
    rounds = [[seconds(call) for call in calls.values()] for _ in range(TIMED_ROUNDS)]
    for result, median in zip(rules.values(), np.median(rounds, axis=0), strict=True):
        result["seconds_a_step"] = median / steps


def report(results: Results, folder: Path) -> None:
    fig, axes = plots.figure(len(results), 2, height=2.9)
    for column, (name, result) in enumerate(results.items()):
        _print(name, result)
        by_step, by_second = axes[column], axes[column + len(results)]
        for rule, own in result["rules"].items():
            steps = np.array([run["steps"] for run in own["runs"]])
            losses = np.transpose([run["losses"] for run in own["runs"]])
            for ax, x in (by_step, steps), (by_second, steps * own["seconds_a_step"]):
                plots.band(ax, x, losses, marker="o", ms=3, **plots.style(rule))
        for ax, unit in (by_step, "steps"), (by_second, "seconds"):
            ax.axhline(result["target"], color="black", linewidth=0.7, linestyle=":")
            ax.set(xlabel=f"length of the run, {unit}", xlim=(0, None))
            ax.set_ylabel("" if column else "final validation loss")
        by_step.set_title(name.replace("-", " "))
    plots.save(fig, folder / "race.png")


def _print(name: str, result: Results) -> None:
    adamw, rows = result["rules"]["adamw"], []
    baseline = adamw["finish"]["steps"] * adamw["seconds_a_step"]
    for rule, own in result["rules"].items():
        finish = own["finish"]
        clock = finish["steps"] * own["seconds_a_step"]
        over, under = ("", "") if search.reaches(finish, result["target"]) else ("> ", "< ")
        rows.append(
            [
                plots.label(rule),
                f"{over}{finish['steps']}",
                f"{finish['rate']:.2g}",
                spread(finish["losses"], 3),
                spread(own["bfloat16"], 3) if "bfloat16" in own else "",
                f"{1e3 * own['seconds_a_step']:.1f}",
                f"{over}{clock:.1f}",
                f"{under}{baseline / clock:.2f}x",
            ]
        )
    print(
        f"\n{name}: the target is {result['target']:.4f}; AdamW has {adamw['finish']['settings']}"
    )
    print_table(
        ["Rule", "Steps", "η", "Loss", "In bfloat16", "ms a step", "Seconds", "Speed"], rows
    )
