"""Logistic regression on sparse bags of words, with dropout (Kingma and Ba 2015, section 6.1)."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import sgdx
from experiments import data, models, plots, tuning
from experiments.results import Results

WORDS = 10_000
LENGTH = 384  # 99% of the reviews have no more distinct words than this
RULES = {
    "adam": (tuning.with_inverse_sqrt(sgdx.adam), 0.1),
    "adagrad": (sgdx.adagrad, 0.1),  # its sum of squares is a 1/√t decay already
    "rmsprop": (tuning.with_inverse_sqrt(sgdx.rmsprop), 0.1),
    "nesterov": (tuning.with_inverse_sqrt(sgdx.nesterov), 3.0),
}
PUBLISHED = {"adam": 0.24, "adagrad": 0.245, "rmsprop": 0.26, "nesterov": 0.35}

add_arguments = data.add_folder_argument


def init(key: jax.Array) -> models.Layer:
    return {"w": jnp.zeros(WORDS + 1), "b": jnp.zeros(())}


def logits(layer: models.Layer, ids: jax.Array, key: jax.Array | None = None) -> jax.Array:
    """The sum of the weights of a review's words. With a key, half of them drop out."""
    present, scale = ids > 0, 1
    if key is not None:
        present, scale = present & jax.random.bernoulli(key, 0.5, ids.shape), 2
    return scale * jnp.where(present, layer["w"][ids], 0).sum(axis=1) + layer["b"]


def cost(layer: models.Layer, batch: models.Batch, key: jax.Array) -> jax.Array:
    ids, labels = batch
    return optax.sigmoid_binary_cross_entropy(logits(layer, ids, key), labels).mean()


def metrics(layer: models.Layer, batch: models.Batch) -> dict[str, jax.Array]:
    ids, labels = batch
    return {"error": 100 * jnp.mean((logits(layer, ids) > 0) != (labels > 0), dtype=float)}


def run(options: argparse.Namespace) -> Results:
    if options.quick:
        train, test = data.imdb_stand_in(WORDS)
    else:
        train, test = data.imdb(options.data, WORDS, LENGTH, bag=True)
    settings = {"batch_size": 128, "epochs": 2 if options.quick else 175}
    problem = tuning.Problem(cost, init, train, test, metrics, "loss", settings)
    return tuning.tune_all(problem, RULES, width=5, quick=options.quick)


def report(results: Results, folder: Path) -> None:
    tuning.print_tuned(results, {"loss": "Training cost"}, PUBLISHED)
    fig, (curves, search) = plots.figure(2)
    tuning.plot_tuned(curves, search, results, "loss", "training cost", zoom=1.6)
    plots.save(fig, folder / "imdb.png")
