"""The same search for every rule's learning rate, and its tables and figures."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

import sgdx
from experiments import plots
from experiments.results import Results, print_table, spread

SEEDS = (0, 1, 2)
_MOST_NOTCHES = 6  # the search ends a factor of 1,000 from the guess


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model with its data. `options` go to `sgdx.sweep`, and `score` is in its history."""

    loss: Callable[..., Any]
    init: Callable[..., Any]
    train: Any
    test: Any
    metrics: Callable[..., Any]
    score: str
    options: Mapping[str, Any]

    def sweep(self, rule: Callable[..., Any], grid: Any, seeds: Any) -> sgdx.SweepResult:
        return sgdx.sweep(self.loss, self.init, self.train, rule, grid, key=seeds, **self.options)

    def scores(self, runs: sgdx.SweepResult) -> np.ndarray:
        """Each run's last score; infinite if it diverged."""
        return np.nan_to_num(runs.history[self.score][..., -1], nan=np.inf)

    def test_error(self, runs: sgdx.SweepResult, index: Any) -> float:
        params = jax.tree.map(lambda leaf: leaf[index], runs.params)
        return float(jax.jit(self.metrics)(params, self.test)["error"])


def tune(problem: Problem, rule: Callable[..., Any], guess: float, width: int) -> Results:
    """Find the best rate with the first seed, then train at that rate with the other seeds.

    The search tries `width` rates around the guess, a factor of √10 apart. While the best is at an
    end it goes one further, so that a poor guess does not count against a rule.
    """
    trials: dict[int, Results] = {}

    def attempt(notches: list[int], seed: int) -> list[Results]:
        rates = [guess * 10 ** (notch / 2) for notch in notches]
        runs = problem.sweep(rule, {"learning_rate": rates}, seed)
        return [
            {name: rows[index] for name, rows in runs.history.items() if name != "step"}
            | {"step": runs.history["step"], "rate": rates[index], "score": score}
            | {"test_error": problem.test_error(runs, index)}
            for index, score in enumerate(problem.scores(runs))
        ]

    untried = list(range(-(width // 2), width // 2 + 1))
    while untried:
        trials |= zip(untried, attempt(untried, SEEDS[0]), strict=True)
        best = min(sorted(trials), key=lambda notch: trials[notch]["score"])
        untried = [n for n in (best - 1, best + 1) if n not in trials and abs(n) <= _MOST_NOTCHES]
    runs = [trials[best], *(attempt([best], seed)[0] for seed in SEEDS[1:])]
    return {
        "rates": [trials[notch]["rate"] for notch in sorted(trials)],
        "scores": [trials[notch]["score"] for notch in sorted(trials)],
        "rate": trials[best]["rate"],
        "step": trials[best]["step"],
        "runs": {name: [run[name] for run in runs] for name in runs[0] if name != "step"},
    }


def tune_all(
    problem: Problem, rules: Mapping[str, tuple[Callable[..., Any], float]], width: int, quick: bool
) -> Results:
    """`tune` for each named (rule, guess). A trial run takes the first rule at its guess."""
    tuned = {}
    for name in list(rules)[: 1 if quick else None]:
        print(f"Tuning {name}", flush=True)
        tuned[name] = tune(problem, *rules[name], width=1 if quick else width)
    return tuned


def with_inverse_sqrt(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The rule at the rate η / √t."""
    return lambda learning_rate: rule(sgdx.schedules.inverse_sqrt(learning_rate))


def print_tuned(
    tuned: Results, columns: Mapping[str, str], published: Mapping[str, float] | None = None
) -> None:
    """A row for each rule: its rate, the last value of each column, and the test error."""
    rows = []
    for name, result in tuned.items():
        runs = result["runs"]
        row = [plots.label(name), f"{result['rate']:.2g}"]
        row += [spread(np.array(runs[entry])[:, -1], 4) for entry in columns]
        row += [str(published.get(name, ""))] if published else []
        rows.append([*row, spread(runs["test_error"], 2)])
    beside = ["Published"] if published else []
    print_table(["Rule", "Best η", *columns.values(), *beside, "Test error, %"], rows)


def plot_tuned(
    curves: Axes, search: Axes, tuned: Results, entry: str, label: str, zoom: float
) -> None:
    """An entry of the history by epoch at the best rate, and its last value by rate.

    The axes end at `zoom` times the worst rule's best score.
    """
    for name, result in tuned.items():
        runs = np.array(result["runs"][entry])
        plots.band(curves, np.arange(runs.shape[1]) + 1, runs, **plots.style(name))
        search.plot(result["rates"], result["scores"], marker="o", ms=3, **plots.style(name))
    curves.set(xlabel="epoch", ylabel=label)
    curves.locator_params(axis="x", integer=True)
    search.set(xlabel="learning rate η", ylabel=f"final {label}", xscale="log")
    bests = [min(result["scores"]) for result in tuned.values()]
    for ax in curves, search:
        ax.set_ylim(0.95 * min(np.min(r["runs"][entry]) for r in tuned.values()), zoom * max(bests))
