"""A classifier of reviews: the mean of their words' vectors, then a linear layer. −1 is padding."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import sgdx

WIDTH = 64


def init(key: jax.Array, words: int) -> dict[str, jax.Array]:
    table_key, out_key = jax.random.split(key)
    table = 0.1 * jax.random.normal(table_key, (words, WIDTH))
    return {"table": table, "out": jax.random.normal(out_key, (WIDTH,)) / 8, "bias": jnp.zeros(())}


def logits(gathered: Any, ids: jax.Array) -> jax.Array:
    """From weights whose table has been replaced by the vector of each id."""
    vectors, out, bias = (gathered[name].astype(jnp.float32) for name in ("table", "out", "bias"))
    lengths = jnp.maximum(jnp.sum(ids >= 0, axis=1, dtype=jnp.float32), 1)
    return vectors.sum(axis=1) @ out / lengths + bias


def loss(gathered: Any, batch: Any) -> jax.Array:
    ids, labels = batch
    return optax.sigmoid_binary_cross_entropy(logits(gathered, ids), labels.astype(float)).mean()


def dense_loss(params: Any, batch: Any) -> jax.Array:
    """The same loss of the whole table, whose gradient is then as large as the table."""
    return loss(sgdx.gather_rows(params, {"table": batch[0]}), batch)
