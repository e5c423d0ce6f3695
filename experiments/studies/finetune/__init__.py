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

from experiments.benchmark.timing import size_in_bytes
from experiments.results import Results, print_table
from experiments.studies.finetune import bert, inputs, recipe, reviews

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
SIZES = {
    "train": reviews.Size(2048, quick=384, least=2 * BATCH_SIZE * recipe.ACCUMULATE),
    "validate": reviews.Size(1000, quick=128, least=BATCH_SIZE),
    "length": reviews.Size(64, quick=16, least=3),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reviews.add_arguments(parser)
    parser.add_argument("--model", help=f"a name on Hugging Face, or a folder (default: {MODEL})")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))


def through_checkpoint(saved: Any, template: Any) -> Any:
    """Write a tree with Orbax and read it back, as a new process would."""
    import orbax.checkpoint as ocp  # slow to import

    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "run", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder) / "run", template)


_loss = jax.jit(bert.loss, static_argnums=0)


def finetune(
    name: str, model: inputs.Pretrained, train: reviews.Batch, validate: reviews.Batch
) -> Results:
    dtype, build = RUNS[name]
    batches = reviews.batches(train, BATCH_SIZE)
    held_out = reviews.batches(validate, BATCH_SIZE)
    opt = build(model.config, len(batches) // recipe.ACCUMULATE)

    def start() -> tuple[Any, bert.Weights]:
        whole = bert.with_classifier(model.config, model.weights)
        weights = {key: jnp.array(x, dtype) for key, x in whole.items()}
        return opt.init(weights), weights

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: tuple[Any, bert.Weights], batch: reviews.Batch) -> tuple[Any, jax.Array]:
        (loss, _), grads = jax.value_and_grad(_loss, 1, has_aux=True)(model.config, carry[1], batch)
        return opt.step(grads, *carry), loss

    def score(weights: bert.Weights) -> dict[str, float]:
        weights = optax.tree.cast(weights, jnp.float32)
        scores = [_loss(model.config, weights, batch) for batch in held_out]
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
    model = inputs.load_model(options.model or (None if options.quick else MODEL))
    train, validate, length = reviews.choose(options, SIZES, model.config.max_position_embeddings)
    # A review's end is kept, since the verdict tends to come last.
    splits = [inputs.tokenize(model.tokenizer, x, length, cut="left") for x in (train, validate)]
    return {name: finetune(name, model, *splits) for name in options.runs}


def beside_reference(losses: dict[str, float], name: str) -> str:
    """A run's loss, and how far it is from the reference's if that was run too."""
    if REFERENCE not in losses or name == REFERENCE:
        return f"{losses[name]:.4f}"
    return f"{losses[name]:.4f} ({losses[name] / losses[REFERENCE] - 1:+.2%})"


def report(results: Results, folder: Path) -> None:
    def loss(name: str, which: str) -> str:
        return beside_reference({key: run[which]["loss"] for key, run in results.items()}, name)

    header = ["Run", "Loss", "Loss, averaged", "Accuracy, averaged", "Weights, MB", "State, MB"]
    rows = [
        [
            *(name, loss(name, "last"), loss(name, "averaged")),
            f"{run['averaged']['accuracy']:.1%}",
            *(f"{run[key] / 1e6:.0f}" for key in ("weight_bytes", "state_bytes")),
        ]
        for name, run in results.items()
    ]
    print_table(header, rows)
