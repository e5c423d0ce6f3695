"""A Flax script in which only the import of optax changes."""

from argparse import Namespace
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training.train_state import TrainState

from experiments.benchmark import workloads
from experiments.benchmark.steps import DTYPES, Row
from experiments.benchmark.timing import Stepper, interleaved
from sgdx import ports


def _script(optax: ModuleType, width: int, batch: int, dtype: str) -> Stepper:
    layers: list[Any] = []
    for _ in range(4):
        layers += [linen.Dense(width, param_dtype=dtype), linen.relu]
    model = linen.Sequential([*layers, linen.Dense(10, param_dtype=dtype)])
    x, labels = workloads.arrays((batch, width), dtype, 0), jnp.arange(batch) % 10
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-4, 100, 10_000)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))
    params = model.init(jax.random.key(0), x)

    def train_step(x: jax.Array, state: TrainState, _: None) -> tuple[TrainState, None]:
        def loss(params: Any) -> jax.Array:
            logits = state.apply_fn(params, x).astype(float)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params)), None

    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    return Stepper(train_step, 50 * x, state.replace(step=jnp.int32(0)), None)


def switch(options: Namespace) -> Iterator[Row]:
    """A whole Flax `TrainState` step of clipped AdamW on 17M weights, with each import of optax."""
    width = 8 if options.quick else 2048
    for dtype in options.dtypes or DTYPES[: 1 if options.quick else 2]:
        for batch in [2] if options.quick else [8, 128]:
            both = {"sgdx": ports.optax, "optax": optax}
            scripts = {name: _script(module, width, batch, dtype) for name, module in both.items()}
            ms = interleaved(scripts, options.quick)
            times = {f"{name} ms": value for name, value in ms.items()}
            yield {"weights": dtype, "batch": batch, **times, "x optax": ms["optax"] / ms["sgdx"]}
