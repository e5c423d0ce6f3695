"""A small causal language model, for the benchmark and the precision study."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

HEAD_SIZE = 32


def shapes(words: int, width: int, depth: int, length: int) -> dict[str, Any]:
    square, wide = (width, width), 4 * width
    block = dict.fromkeys(["query", "key", "value", "out"], square)
    block |= {"up": (width, wide), "down": (wide, width)}
    gains = {"attention_gain": (width,), "mlp_gain": (width,)}
    return {"words": (words, width), "places": (length, width), "blocks": [block | gains] * depth}


def init(key: jax.Array, shapes: dict[str, Any], dtype: Any = jnp.float32) -> Any:
    """Gains of 1 and matrices from N(0, 0.02²), drawn in float32 so that all dtypes start alike."""
    leaves, treedef = jax.tree.flatten(shapes, is_leaf=lambda x: isinstance(x, tuple))
    weights = [
        jnp.ones(shape) if len(shape) == 1 else 0.02 * jax.random.normal(own_key, shape)
        for own_key, shape in zip(jax.random.split(key, len(leaves)), leaves, strict=True)
    ]
    return jax.tree.unflatten(treedef, [w.astype(dtype) for w in weights])


def _normalise(x: jax.Array, gain: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * gain[None, None]


def _block(weights: Any, x: jax.Array) -> jax.Array:
    y = _normalise(x, weights["attention_gain"])
    heads = (*x.shape[:2], -1, HEAD_SIZE)
    q, k, v = ((y @ weights[name]).reshape(heads) for name in ("query", "key", "value"))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
    return x + jax.nn.relu(_normalise(x, weights["mlp_gain"]) @ weights["up"]) @ weights["down"]


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    """Mean cross-entropy of each token but the first, given those before it."""
    x = params["words"][tokens[:, :-1]] + params["places"][None, : tokens.shape[1] - 1]
    for weights in params["blocks"]:
        x = _block(weights, x)
    logits = (x @ params["words"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
