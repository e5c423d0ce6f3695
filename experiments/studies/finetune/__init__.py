"""Fine-tune a pretrained BERT on IMDB with the whole recipe, in three precisions beside optax."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from experiments import data
from experiments.benchmark.timing import size_in_bytes
from experiments.results import Results, print_table
from experiments.studies.finetune import bert, inputs, recipe

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 8
REFERENCE = "optax-float32"
_eight_bit = functools.partial(recipe.with_sgdx, state_precision="8bit")
RUNS: dict[str, tuple[str, Callable[[bert.Config, int], recipe.Recipe]]] = {
    REFERENCE: ("float32", recipe.with_optax),
    "float32": ("float32", recipe.with_sgdx),
    "bfloat16": ("bfloat16", recipe.with_sgdx),
    "float32-8bit": ("float32", _eight_bit),
    "bfloat16-8bit": ("bfloat16", _eight_bit),
    "optax-bfloat16": ("bfloat16", recipe.with_optax),
}
# Training reviews, validation reviews and tokens a review: by default, and with --quick.
SIZES = {"train": (2048, 384), "validate": (1000, 128), "length": (64, 16)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_folder_argument(parser)
    parser.add_argument("--model", help=f"a name on Hugging Face, or a folder (default: {MODEL})")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--train", type=int, metavar="N", help="reviews to train on, once each")
    parser.add_argument("--validate", type=int, metavar="N", help="test reviews to validate on")
    parser.add_argument("--length", type=int, metavar="N", help="tokens kept of each review")


def _load(options: argparse.Namespace) -> tuple[inputs.Pretrained, bert.Batch, bert.Batch]:
    if options.quick and options.model is None:
        with tempfile.TemporaryDirectory() as folder:
            inputs.write_stand_in_model(Path(folder))
            model = inputs.load_model(folder)
    else:
        model = inputs.load_model(options.model or MODEL)
    train, test = inputs.stand_in_reviews() if options.quick else data.imdb_reviews(options.data)
    limits = {
        "train": (2 * BATCH_SIZE * recipe.ACCUMULATE, len(train[1])),
        "validate": (BATCH_SIZE, len(test[1])),
        "length": (3, model.config.max_position_embeddings),
    }
    size = {}
    for name, (least, most) in limits.items():
        given = getattr(options, name)
        size[name] = SIZES[name][options.quick] if given is None else given
        if not least <= size[name] <= most:
            raise data.DataError(f"--{name} must be from {least} to {most}, not {size[name]}")
    return (
        model,
        inputs.tokenize(model.tokenizer, data.split_at(train, size["train"])[0], size["length"]),
        inputs.tokenize(model.tokenizer, data.split_at(test, size["validate"])[0], size["length"]),
    )


def _batches(split: bert.Batch) -> list[bert.Batch]:
    starts = range(0, len(split.labels) - BATCH_SIZE + 1, BATCH_SIZE)
    return [bert.Batch(*(x[i : i + BATCH_SIZE] for x in split)) for i in starts]


def through_checkpoint(saved: Any, template: Any) -> Any:
    """Write a tree with Orbax and read it back, as a new process would."""
    import orbax.checkpoint as ocp  # slow to import

    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "run", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder) / "run", template)


_loss = jax.jit(bert.loss, static_argnums=0)


def finetune(
    name: str, model: inputs.Pretrained, train: bert.Batch, validate: bert.Batch
) -> Results:
    dtype, build = RUNS[name]
    batches = _batches(train)
    opt = build(model.config, len(batches) // recipe.ACCUMULATE)

    def start() -> tuple[Any, bert.Weights]:
        weights = {key: jnp.array(x, dtype) for key, x in model.weights.items()}
        return opt.init(weights), weights

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: tuple[Any, bert.Weights], batch: bert.Batch) -> tuple[Any, jax.Array]:
        (loss, _), grads = jax.value_and_grad(_loss, 1, has_aux=True)(model.config, carry[1], batch)
        return opt.step(grads, *carry), loss

    def score(weights: bert.Weights) -> dict[str, float]:
        weights = optax.tree.cast(weights, jnp.float32)
        scores = [_loss(model.config, weights, batch) for batch in _batches(validate)]
        return dict(zip(("loss", "accuracy"), np.mean(scores, axis=0).tolist(), strict=True))

    carry, losses = start(), []
    for i, batch in enumerate(tqdm(batches, desc=name, disable=None)):
        # About half way, with a gradient waiting in the accumulator.
        if i == len(batches) // 2 | 1:
            carry = through_checkpoint(carry, start())
        carry, loss = step(carry, batch)
        losses.append(float(loss))
    return {
        "losses": losses,
        "last": score(carry[1]),
        "averaged": score(opt.averaged(*carry)),
        "state_bytes": size_in_bytes(carry[0]),
        "weight_bytes": size_in_bytes(carry[1]),
    }


def run(options: argparse.Namespace) -> Results:
    loaded = _load(options)
    return {name: finetune(name, *loaded) for name in options.runs}


def report(results: Results, folder: Path) -> None:
    def loss(run: Results, which: str) -> str:
        value = run[which]["loss"]
        if REFERENCE not in results or run is results[REFERENCE]:
            return f"{value:.4f}"
        return f"{value:.4f} ({value / results[REFERENCE][which]['loss'] - 1:+.2%})"

    header = ["Run", "Loss", "Loss, averaged", "Accuracy, averaged", "Weights, MB", "State, MB"]
    rows = [
        [
            *(name, loss(run, "last"), loss(run, "averaged"), f"{run['averaged']['accuracy']:.1%}"),
            *(f"{run[key] / 1e6:.0f}" for key in ("weight_bytes", "state_bytes")),
        ]
        for name, run in results.items()
    ]
    print_table(header, rows)
