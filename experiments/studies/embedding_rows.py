"""Row updates beside dense ones, on an embedding model of the IMDB reviews."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import sgdx
from experiments import data, embedding, plots
from experiments.results import Results, print_table

BATCH_SIZE = 25
RUNS = {
    "adam, dense": optax.adam(1e-3),
    "adam": sgdx.adam(1e-3),
    "adagrad, dense": optax.adagrad(0.1, 0.0, 1e-8),
    "adagrad": sgdx.adagrad(0.1),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_folder_argument(parser)


def _step_by_rows(optimizer: Any, carry: Any, batch: Any) -> Any:
    rows = {"table": batch[0]}
    grads = jax.grad(embedding.loss)(sgdx.gather_rows(carry[1], rows), batch)
    return optimizer.step(grads, *carry, rows=rows), None


def _step_densely(optimizer: Any, carry: Any, batch: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        updates, state = optimizer.update(jax.grad(embedding.dense_loss)(carry[1], batch), *carry)
    return (state, optax.apply_updates(carry[1], updates)), None


@jax.jit
def _error(params: Any, batches: Any) -> jax.Array:
    def wrong(batch: Any) -> jax.Array:
        logits = embedding.logits(sgdx.gather_rows(params, {"table": batch[0]}), batch[0])
        return (logits > 0) != (batch[1] == 1)

    return 100 * jax.lax.map(wrong, batches).mean(dtype=jnp.float32)


def _in_batches(split: data.Split) -> Any:
    """With ids from 0, and −1 as padding."""
    count = len(split[1]) // BATCH_SIZE
    ids, labels = (jnp.asarray(x[: count * BATCH_SIZE]) for x in split)
    return (ids - 1).reshape(count, BATCH_SIZE, -1), labels.reshape(count, BATCH_SIZE)


def run(options: argparse.Namespace) -> Results:
    words, epochs = (100, 1) if options.quick else (80_000, 3)
    splits = data.imdb_stand_in(words) if options.quick else data.imdb(options.data, words, 200)
    train, test = map(_in_batches, splits)
    results: Results = {}
    for name in list(RUNS)[: 2 if options.quick else None]:
        optimizer, params = RUNS[name], embedding.init(jax.random.key(0), words)
        step = functools.partial(_step_densely if "dense" in name else _step_by_rows, optimizer)
        carry = (optimizer.init(params), params)
        epoch = jax.jit(functools.partial(jax.lax.scan, step), donate_argnums=0)
        compiled = epoch.lower(carry, train).compile()
        results[name] = {"seconds": [], "error": []}
        for _ in trange(epochs, desc=name, leave=False):
            start = time.perf_counter()
            carry, _ = jax.block_until_ready(compiled(carry, train))
            results[name]["seconds"].append(time.perf_counter() - start)
            results[name]["error"].append(float(_error(carry[1], test)))
    return results


def report(results: Results, folder: Path) -> None:
    print_table(
        ["Optimizer", "Seconds an epoch", "Test error after each epoch, %"],
        (
            [
                plots.label(k),
                f"{np.mean(v['seconds']):.2f}",
                ", ".join(f"{x:.2f}" for x in v["error"]),
            ]
            for k, v in results.items()
        ),
    )
    fig, (ax,) = plots.figure()
    for name, result in results.items():
        ax.plot(np.cumsum(result["seconds"]), result["error"], marker="o", **plots.style(name))
    ax.set(xlabel="seconds of training", ylabel="test error, %")
    plots.save(fig, folder / "embedding-rows.png")
