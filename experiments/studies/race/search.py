"""Training runs, and the search for the shortest one that reaches a loss."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from experiments import results
from experiments.results import Results
from experiments.studies.race.courses import Course
from experiments.tuning import SEEDS

WARMUP = 0.05
FIRST_RATE = 0.01
# Lengths of run, as shares of AdamW's.
LADDER = (1 / 6, 1 / 4, 1 / 3, 2 / 5, 1 / 2, 2 / 3, 1)
# AdamW alone has more than its rate tuned, since the other rules' defaults were chosen in the race.
ADAMW_START = {"b1": 0.8, "b2": 0.95, "weight_decay": 0.1}
ADAMW_CHOICES = {
    "b1": (0.5, 0.7, 0.8, 0.9, 0.95, 0.98),
    "b2": (0.8, 0.9, 0.95, 0.99, 0.999),
    "weight_decay": (0.0, 0.03, 0.1, 0.3, 1.0),
}
_MOST_DOUBLINGS = 6


class Run(NamedTuple):
    rule: str
    settings: Mapping[str, float]
    rate: float
    steps: int
    seed: int = SEEDS[0]
    dtype: str = "float32"


def _optimizer(rule: str, settings: Mapping[str, Any], rate: Any, steps: Any) -> Any:
    """The rate rises over the first steps. It then falls linearly to 0, but for Schedule-Free."""

    def schedule(count: jax.Array) -> jax.Array:
        done = count.astype(float)
        falling = 1.0 if rule == "schedule_free_adamw" else (steps - done) / (steps * (1 - WARMUP))
        return rate * jnp.minimum((done + 1) / (steps * WARMUP), falling)

    if rule == "adamw":
        # As in the matrix rules, gains and biases do not decay.
        settings = {**settings, "mask": lambda params: jax.tree.map(lambda w: w.ndim > 1, params)}
    return getattr(sgdx, rule)(schedule, **settings)


class Track:
    """Runs on one course. Their losses are kept in a file, so that a race can be resumed."""

    def __init__(self, course: Course, saved: Path, **fixed: Any) -> None:
        """Every run's optimizer also gets the `fixed` arguments."""
        self.course, self._saved, self._fixed = course, saved, fixed
        self._losses = results.load(saved) if saved.exists() else {}
        self._data = jax.device_put(course.train)
        # The rate and the length are traced, so each rule is compiled once.
        self._train = jax.jit(self._train_from_scratch, static_argnums=(0, 1))
        self._validate = jax.jit(course.loss)

    def _train_from_scratch(
        self, rule: str, dtype: str, settings: Any, rate: Any, steps: Any, seed: Any, data: Any
    ) -> Any:
        course, key = self.course, jax.random.key(seed)
        optimizer = _optimizer(rule, settings | self._fixed, rate, steps.astype(float))
        examples = len(jax.tree.leaves(data)[0])

        def step(count: jax.Array, carry: Any) -> Any:
            own_key = jax.random.fold_in(jax.random.key(seed + 1000), count)
            chosen = jax.random.randint(own_key, (course.batch_size,), 0, examples)
            grads = jax.grad(course.loss)(carry[1], jax.tree.map(lambda x: x[chosen], data))
            return optimizer.step(grads, *carry)

        params = optax.tree.cast(course.init(key), dtype)
        carry = jax.lax.fori_loop(0, steps, step, (optimizer.init(params), params))
        return optimizer.eval_params(*carry)

    def train(self, run: Run) -> Any:
        numbers = dict(run.settings), run.rate, run.steps, run.seed
        return self._train(run.rule, run.dtype, *numbers, self._data)

    def loss(self, run: Run) -> float:
        """The validation loss at the end of a run; infinite if it diverged."""
        key = json.dumps(run, sort_keys=True)
        if key not in self._losses:
            loss = float(self._validate(self.train(run), self.course.validation))
            self._losses[key] = loss if math.isfinite(loss) else math.inf
            results.save(self._losses, self._saved)
            print(f"{key}: {loss:.4f}", flush=True)
        return self._losses[key]


def best_rate(loss: Callable[[Run], float], run: Run) -> Run:
    """Doubles or halves the rate until both of its neighbours are worse."""
    for _ in range(_MOST_DOUBLINGS):
        best = min((run._replace(rate=run.rate * factor) for factor in (1, 0.5, 2)), key=loss)
        if best == run:
            break
        run = best
    return run


def with_seeds(loss: Callable[[Run], float], run: Run) -> Results:
    return run._asdict() | {"losses": [loss(run._replace(seed=seed)) for seed in SEEDS]}


def tune_adamw(loss: Callable[[Run], float], steps: int) -> Run:
    """Tunes the rate, then each other setting, and then the rate again, to within √2."""
    run = best_rate(loss, Run("adamw", ADAMW_START, FIRST_RATE, steps))
    for name, choices in ADAMW_CHOICES.items():
        run = _best_choice(loss, run, name, choices)
    run = best_rate(loss, run)
    return min((run._replace(rate=run.rate * 2**power) for power in (0, -0.5, 0.5)), key=loss)


def _best_choice(
    loss: Callable[[Run], float], run: Run, name: str, choices: Sequence[float]
) -> Run:
    """Moves one setting along its choices until both of its neighbours are worse."""
    while True:
        place = choices.index(run.settings[name])
        nearby = choices[max(place - 1, 0) : place + 2]
        best = min(
            run, *(run._replace(settings={**run.settings, name: x}) for x in nearby), key=loss
        )
        if best == run:
            return run
        run = best


def climb(loss: Callable[[Run], float], first: Run, full: int, target: float) -> list[Results]:
    """Tuned runs at lengths on the ladder, from the first's until the target lies between two."""
    lengths = [round(share * full) for share in LADDER]
    rung, run, found = lengths.index(first.steps), first, {}
    while 0 <= rung < len(lengths) and rung not in found:
        run = best_rate(loss, run._replace(steps=lengths[rung]))
        found[rung] = with_seeds(loss, run)
        rung += -1 if reaches(found[rung], target) else 1
    return [found[rung] for rung in sorted(found)]


def reaches(result: Results, target: float) -> bool:
    return bool(np.mean(result["losses"]) <= target)
