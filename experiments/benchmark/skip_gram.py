"""A whole training step of word2vec's skip-gram model (Mikolov et al. 2013), written in Flax."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from experiments.benchmark import contenders
from experiments.benchmark.steps import Row
from experiments.benchmark.timing import Stepper, interleaved

WIDTH, NEGATIVES, RATE, EPS = 64, 5, 0.05, 1e-8
MAX_NORM = 0.01  # below the gradient's norm, so that the clip acts
CHECKED_STEPS = 5


class SkipGram(nn.Module):
    words: int

    @nn.compact
    def __call__(self, centres: jax.Array, contexts: jax.Array, negatives: jax.Array) -> jax.Array:
        inputs, outputs = (nn.Embed(self.words, WIDTH, name=name) for name in ("in", "out"))
        centre = inputs(centres)
        near = jnp.einsum("bd,bd->b", centre, outputs(contexts))
        far = jnp.einsum("bd,bnd->bn", centre, outputs(negatives))
        return -jnp.mean(nn.log_sigmoid(near) + nn.log_sigmoid(-far).sum(axis=1))


def _batch(words: int, pairs: int, seed: int) -> tuple[jax.Array, ...]:
    """Words drawn by Zipf's law, so that many come more than once."""
    rng = np.random.default_rng(seed)
    shapes = (pairs,), (pairs,), (pairs, NEGATIVES)
    return tuple(jnp.asarray(words ** rng.uniform(size=shape) - 1, jnp.int32) for shape in shapes)


def _compare(model: SkipGram, params: Any, pairs: int, quick: bool) -> Row:
    def loss(params: Any, batch: Any) -> Any:
        return model.apply(params, *batch)

    ours = sgdx.chain(sgdx.clip_by_global_norm(MAX_NORM), sgdx.adagrad(RATE, eps=EPS))
    theirs = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adagrad(RATE, 0.0, EPS))
    their_step, their_state = contenders.by_update(theirs, params)

    def by_rows(batch: Any, state: Any, params: Any) -> Any:
        grads, rows = sgdx.row_grad(loss, tables=True)(params, batch)
        return ours.step(grads, state, params, rows=rows)

    def densely(batch: Any, state: Any, params: Any) -> Any:
        return their_step(jax.grad(loss)(params, batch), state, params)

    batches = [_batch(model.words, pairs, seed) for seed in range(CHECKED_STEPS)]
    steppers = {
        "sgdx": Stepper(by_rows, batches[0], ours.init(params), params),
        "optax": Stepper(densely, batches[0], their_state, params),
    }
    for batch in batches:
        for stepper in steppers.values():
            stepper.inputs = batch
            stepper()
    found, wanted = (stepper.carry[1] for stepper in steppers.values())
    # How far apart the two runs end, as a share of how far they move.
    difference = float(_distance(found, wanted) / _distance(wanted, params))
    ms = interleaved(steppers, quick)
    return {
        "pairs": pairs,
        **{f"{name} ms": value for name, value in ms.items()},
        "x optax": ms["optax"] / ms["sgdx"],
        "temp MB": " / ".join(f"{x.temporary_bytes / 1e6:.0f}" for x in steppers.values()),
        "difference": difference,
    }


@jax.jit
def _distance(a: Any, b: Any) -> jax.Array:
    return optax.tree.norm(optax.tree.sub(a, b))


def skip_gram(options: Namespace) -> Iterator[Row]:
    """Skip-gram on two 1M x 64 tables with clipped Adagrad: row_grad beside dense optax."""
    model = SkipGram(100 if options.quick else 10**6)
    params = jax.jit(model.init)(jax.random.key(0), *_batch(model.words, 1, 0))
    for pairs in [16] if options.quick else [256, 1024, 4096]:
        yield _compare(model, params, pairs, options.quick)
