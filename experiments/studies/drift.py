"""100,000 steps of each rule in each precision against float64.

Every element gets a stream of gradients with a mean of its own size, from 0.001 to 1,000, steady or
with Gaussian, heavy-tailed or spiky noise. The figure is the distance moved over float64's.
"""

import argparse
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import sgdx
from experiments import plots
from experiments.results import Results, print_table

RULES = (*plots.RULES, "amsgrad", "radam", "lion")
# The type of the weights, and the precision of the state.
PRECISIONS = {
    "float32": ("float32", "auto"),
    "bfloat16": ("bfloat16", "auto"),
    "float16": ("float16", "auto"),
    "8-bit": ("bfloat16", "8bit"),
}
# Each gives a gradient's ratio to its mean.
NOISE: dict[str, Callable[[np.random.Generator, Any], np.ndarray]] = {
    "steady": lambda rng, shape: np.ones(shape),
    "noisy": lambda rng, shape: 1 + 3 * rng.standard_normal(shape),
    "heavy-tailed": lambda rng, shape: 1 + rng.standard_t(2, shape),
    "spiky": lambda rng, shape: np.where(rng.random(shape) < 0.001, 100.0, 1.0),
}
# With four kinds of noise, this is a leaf just large enough for 8-bit momentum.
ROWS, COLUMNS, NOISY_STEPS = 4, 256, 4999
# Other decay rates at which to try 8 bits: a rule, its setting and the value.
DECAYS = [(rule, "b2", b2) for rule in ("adam", "adamax", "nadam", "radam") for b2 in (0.95, 0.99)]
DECAYS.append(("momentum", "momentum", 0.99))


@functools.cache
def _gradients() -> np.ndarray:
    """For each step and kind of noise, a matrix whose every row has means of all the sizes."""
    means = np.logspace(-3, 3, ROWS * COLUMNS).reshape(COLUMNS, ROWS).T
    rng, shape = np.random.default_rng(0), (NOISY_STEPS, ROWS, COLUMNS)
    return np.stack([np.float32(means * draw(rng, shape)) for draw in NOISE.values()], axis=1)


def _moved(rule: str, dtype: str, precision: str, steps: int, **settings: float) -> np.ndarray:
    """How far each element goes, in a row for each kind of noise."""
    grads = _gradients()
    # Rates that keep every weight within float16's range, and clear of its subnormals.
    rate = {"sgd": 1e-4, "momentum": 1e-5, "nesterov": 1e-5, "adadelta": 0.1}.get(rule, 1e-3)
    optimizer = getattr(sgdx, rule)(rate, weight_decay=None, state_precision=precision, **settings)

    @jax.jit
    def descend(grads: jax.Array, w: jax.Array) -> jax.Array:
        def step(n: jax.Array, carry: Any) -> Any:
            return optimizer.step(grads[n % NOISY_STEPS], *carry)

        return jax.lax.fori_loop(0, steps, step, (optimizer.init(w), w))[1]

    with jax.enable_x64(dtype == "float64"):
        moved = descend(grads, jnp.zeros(grads.shape[1:], dtype))
    return np.array(moved, np.float64).reshape(len(NOISE), -1)


def run(options: argparse.Namespace) -> Results:
    steps, results = 100 if options.quick else 100_000, {}
    for rule in tqdm(["sgd"] if options.quick else RULES, leave=False):
        exact = _moved(rule, "float64", "auto", steps)
        results[rule] = {
            name: (_moved(rule, *setting, steps) / exact).mean(axis=1)
            for name, setting in PRECISIONS.items()
        }
    for rule, name, value in tqdm(DECAYS[:1] if options.quick else DECAYS, leave=False):
        exact, found = (
            _moved(rule, dtype, precision, steps, **{name: value})
            for dtype, precision in (("float64", "auto"), PRECISIONS["8-bit"])
        )
        results[f"{rule}, {name}={value}"] = {"8-bit": (found / exact).mean(axis=1)}
    return results


def report(results: Results, folder: Path) -> None:
    print(f"\nMean distance beyond float64's, %: {' / '.join(NOISE)}")

    def cell(ratios: Iterable[float]) -> str:
        return " / ".join(f"{100 * (x - 1):+.1f}" for x in ratios)

    print_table(
        ["Rule", *PRECISIONS],
        ([rule, *(cell(row.get(x, ())) for x in PRECISIONS)] for rule, row in results.items()),
    )
