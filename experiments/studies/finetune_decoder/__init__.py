"""Fine-tune all of a pretrained GPT-2 with `train_step`, in four precisions beside optax."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import sgdx
from experiments.benchmark.timing import peak_bytes, size_in_bytes
from experiments.results import Results, print_table
from experiments.studies.finetune import REFERENCE, beside_reference, inputs, reviews
from experiments.studies.finetune_decoder import gpt2

MODEL = "distilbert/distilgpt2"
BATCH_SIZE = 8
RATE = 1e-4
STAND_IN_RATE = 1e-2  # a random model has further to go
SIZES = {
    "train": reviews.Size(400, quick=192, least=2 * BATCH_SIZE),
    "validate": reviews.Size(192, quick=32, least=BATCH_SIZE),
    "length": reviews.Size(32, quick=16, least=2),
}


class Run(NamedTuple):
    library: Any
    dtype: str
    adamw: Callable[..., Any]


_eight_bit = functools.partial(sgdx.adamw, state_precision="8bit")
RUNS = {
    REFERENCE: Run(optax, "float32", optax.adamw),
    "float32": Run(sgdx, "float32", sgdx.adamw),
    "bfloat16": Run(sgdx, "bfloat16", sgdx.adamw),
    "float32-8bit": Run(sgdx, "float32", _eight_bit),
    "bfloat16-8bit": Run(sgdx, "bfloat16", _eight_bit),
    "optax-bfloat16": Run(optax, "bfloat16", optax.adamw),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reviews.add_arguments(parser)
    parser.add_argument("--model", help=f"a name on Hugging Face, or a folder (default: {MODEL})")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))


def _optax_step(loss: Callable[..., jax.Array], opt: Any) -> Callable[..., Any]:
    """The usual step, with the signature of `sgdx.train_step`."""

    def step(state: Any, weights: gpt2.Weights, batch: reviews.Batch) -> Any:
        value, grads = jax.value_and_grad(loss)(weights, batch)
        updates, state = opt.update(grads, state, weights)
        return state, optax.apply_updates(weights, updates), value

    return step


_loss = jax.jit(gpt2.loss, static_argnums=0)


def validation_loss(config: gpt2.Config, weights: gpt2.Weights, split: reviews.Batch) -> float:
    """In float32 for every run, so that it compares the weights alone."""
    weights, batches = optax.tree.cast(weights, jnp.float32), reviews.batches(split, BATCH_SIZE)
    losses = [_loss(config, weights, batch) for batch in batches]
    return float(np.average(losses, weights=[batch.present[:, 1:].sum() for batch in batches]))


def finetune(
    name: str, rate: float, config: gpt2.Config, start: gpt2.Weights, train: reviews.Batch
) -> tuple[gpt2.Weights, Results]:
    library, dtype, adamw = RUNS[name]
    batches = reviews.batches(train, BATCH_SIZE)
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, len(batches) // 10, len(batches))
    opt = library.chain(
        library.clip_by_global_norm(1.0), adamw(schedule, weight_decay=0.01, mask=gpt2.decayed)
    )
    weights = jax.tree.map(lambda x: jnp.array(x, dtype), start)
    state = opt.init(weights)
    make_step = sgdx.train_step if library is sgdx else _optax_step
    step = jax.jit(make_step(functools.partial(gpt2.loss, config), opt), donate_argnums=(0, 1))
    compiled = step.lower(state, weights, batches[0]).compile()

    losses = []
    for batch in tqdm(batches, desc=name, disable=None):
        state, weights, loss = compiled(state, weights, batch)
        losses.append(float(loss))

    kept, count = size_in_bytes((state, weights)), optax.tree.size(weights)
    return weights, {"losses": losses, "kept": kept / count, "peak": peak_bytes(compiled) / count}


def run(options: argparse.Namespace) -> Results:
    source = options.model or (None if options.quick else MODEL)
    config, start, tokenizer = inputs.load_model(source, gpt2.ARCHITECTURE)
    start = gpt2.stacked(config, start)
    *texts, length = reviews.choose(options, SIZES, config.n_positions)
    train, validate = (inputs.tokenize(tokenizer, x, length, cut="right") for x in texts)
    runs = {}
    for name in options.runs:
        weights, found = finetune(name, RATE if source else STAND_IN_RATE, config, start, train)
        runs[name] = found | {"loss": validation_loss(config, weights, validate)}
    return {"before": validation_loss(config, start, validate), "runs": runs}


def report(results: Results, folder: Path) -> None:
    before, runs = results["before"], results["runs"]
    losses = {name: run["loss"] for name, run in runs.items()}
    print(f"Validation loss before training: {before:.4f}. Bytes are for each parameter.")
    header = ["Run", "Loss after", "Gain", "Weights and state, bytes", "Peak of a step, bytes"]
    rows = [
        [
            *(name, beside_reference(losses, name), f"{1 - run['loss'] / before:.1%}"),
            *(f"{run[key]:.1f}" for key in ("kept", "peak")),
        ]
        for name, run in runs.items()
    ]
    print_table(header, rows)
