"""A decoder like Llama, whose layers are scanned or unrolled, for the benchmarks of memory."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

HEAD_SIZE = 64


class Decoder(NamedTuple):
    layers: int
    width: int
    keys: int
    hidden: int
    words: int = 32_000
    is_scanned: bool = True

    def shapes(self) -> dict[str, Any]:
        layers, width, keys, hidden, words, is_scanned = self
        block = {"query": (width, width), "key": (width, keys), "value": (width, keys)}
        block |= {"out": (width, width), "gate": (width, hidden), "up": (width, hidden)}
        block |= {"down": (hidden, width)}
        gains = {"attention_norm": (width,), "mlp_norm": (width,)}
        stacked = {name: (layers, *shape) for name, shape in (block | gains).items()}
        blocks = stacked if is_scanned else [block | gains] * layers
        return {"embedding": (words, width), "layers": blocks, "lm_head": (width, words)}

    def abstract(self, dtype: Any) -> Any:
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, dtype),
            self.shapes(),
            is_leaf=lambda x: isinstance(x, tuple),
        )

    def init(self, key: jax.Array, dtype: Any) -> Any:
        pairs, treedef = jax.tree.flatten_with_path(self.abstract(dtype))
        return jax.tree.unflatten(
            treedef,
            [
                jnp.ones(x.shape, dtype)
                if "norm" in str(path[-1])
                else _random(own, x.shape, dtype)
                for (path, x), own in zip(pairs, jax.random.split(key, len(pairs)), strict=True)
            ],
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """A layer or a row at a time, so that drawing takes no more memory than the result."""

    def draw(key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, shape[1:], minval=-0.02, maxval=0.02).astype(dtype)

    return jax.lax.map(draw, jax.random.split(key, shape[0]))


def _normalise(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


@jax.checkpoint
def _block(x: jax.Array, w: Any) -> jax.Array:
    y = _normalise(x) * w["attention_norm"][None, None]
    heads = (*x.shape[:2], -1, HEAD_SIZE)
    q, k, v = ((y @ w[name]).reshape(heads) for name in ("query", "key", "value"))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["out"]
    y = _normalise(x) * w["mlp_norm"][None, None]
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    """Mean cross-entropy of each token but the first. Each block is rematerialized."""
    x, layers = params["embedding"][tokens[:, :-1]], params["layers"]
    if isinstance(layers, dict):
        x = jax.lax.scan(lambda x, w: (_block(x, w), None), x, layers)[0]
    else:
        x = functools.reduce(_block, layers, x)
    logits = (_normalise(x) @ params["lm_head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
