"""100,000 steps of each rule in each precision against float64.

Every element gets a stream of gradients with a mean of its own size, from 0.001 to 1,000, either
steady or with noise three times the mean. The figure is the distance moved over float64's.
"""

import argparse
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
NOISE = {"steady": 0.0, "noisy": 3.0}
ELEMENTS, NOISY_STEPS = 256, 4999


def _moved(rule: str, dtype: str, precision: str, steps: int) -> np.ndarray:
    """How far each element goes, in a row for each level of noise."""
    means = np.logspace(-3, 3, ELEMENTS)
    noise = np.random.default_rng(0).standard_normal((NOISY_STEPS, 1, ELEMENTS))
    grads = np.float32(means * (1 + np.array([*NOISE.values()])[:, None] * noise))
    # Rates that keep every weight within float16's range, and clear of its subnormals.
    rate = {"sgd": 1e-4, "momentum": 1e-5, "nesterov": 1e-5, "adadelta": 0.1}.get(rule, 1e-3)
    optimizer = getattr(sgdx, rule)(rate, weight_decay=None, state_precision=precision)

    @jax.jit
    def descend(grads: jax.Array, w: jax.Array) -> jax.Array:
        def step(n: jax.Array, carry: Any) -> Any:
            return optimizer.step(grads[n % NOISY_STEPS], *carry)

        return jax.lax.fori_loop(0, steps, step, (optimizer.init(w), w))[1]

    with jax.enable_x64(dtype == "float64"):
        return np.array(descend(grads, jnp.zeros(grads.shape[1:], dtype)), np.float64)


def run(options: argparse.Namespace) -> Results:
    steps, results = 100 if options.quick else 100_000, {}
    for rule in tqdm(["sgd"] if options.quick else RULES, leave=False):
        exact = _moved(rule, "float64", "auto", steps)
        results[rule] = {
            name: (_moved(rule, *setting, steps) / exact).mean(axis=1)
            for name, setting in PRECISIONS.items()
        }
    return results


def report(results: Results, folder: Path) -> None:
    print(f"\nMean distance beyond float64's, %: {' / '.join(NOISE)}")
    print_table(
        ["Rule", *PRECISIONS],
        (
            [rule, *(" / ".join(f"{100 * (x - 1):+.1f}" for x in cell) for cell in row.values())]
            for rule, row in results.items()
        ),
    )
