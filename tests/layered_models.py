"""Tiny models that use their layers' weights in the ways that real ones do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LAYERS, WIDTH, WORDS = 4, 6, 9
TOKENS = np.arange(10).reshape(2, 5) % WORDS
STACKED = {"layers/up", "layers/down", "layers/gain"}


def block(x, w):
    return x + jnp.tanh((x * w["gain"][None]) @ w["up"]) @ w["down"]


def _scan(x, layers, step=block, **options):
    return lax.scan(lambda x, w: (step(x, w), None), x, layers, **options)[0]


def _nested(x, layers):
    pairs = jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), layers)
    return _scan(x, pairs, jax.checkpoint(_scan))


def _halves(x, layers):
    x = _scan(x, jax.tree.map(lambda w: w[:2], layers))
    return _scan(x, jax.tree.map(lambda w: w[2:], layers))


# For each way to run the layers: the function, and whether their gradients can be freed early.
BODIES = {
    "scan": (_scan, True),
    "remat": (functools.partial(_scan, step=jax.checkpoint(block), reverse=True, unroll=2), True),
    "jit and remat around": (jax.jit(jax.checkpoint(_scan)), True),
    "nested": (_nested, True),
    "axis 1": (lambda x, w: _scan(x, jax.tree.map(lambda w: jnp.moveaxis(w, 1, 0), w)), True),
    "cast": (lambda x, w: _scan(x, jax.tree.map(lambda w: (2 * w).astype(x.dtype), w)), True),
    "unrolled": (lambda x, w: functools.reduce(block, w, x), True),
    "twice": (lambda x, w: _scan(_scan(x, w), w), False),
    "recurrent": (lambda x, w: lax.scan(lambda x, _: (_scan(x, w), None), x, length=2)[0], False),
    "halves": (_halves, False),
    "merged": (lambda x, w: _scan(x, jax.tree.map(lambda w: w @ jnp.eye(w.shape[-1]), w)), False),
}


def build(body="scan", dtype="float32", is_tied=False, penalty=0.0, seed=0):
    """The weights, and a loss whose aux is the last activations."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return 0.3 * rng.standard_normal(shape)

    layers = {"up": draw(LAYERS, WIDTH, 8), "down": draw(LAYERS, 8, WIDTH)}
    layers["gain"] = 1 + draw(LAYERS, WIDTH)
    if body == "axis 1":
        layers = {name: np.moveaxis(w, 0, 1) for name, w in layers.items()}
    if body == "unrolled":
        layers = [{name: w[i] for name, w in layers.items()} for i in range(LAYERS)]
    params = {"embedding": draw(WORDS, WIDTH), "layers": layers}
    params |= {} if is_tied else {"lm_head": draw(WIDTH, WORDS)}

    def loss(params, tokens):
        squares = sum(jnp.sum(w.astype("float32") ** 2) for w in jax.tree.leaves(params["layers"]))
        x = BODIES[body][0](params["embedding"][tokens.ravel()], params["layers"])
        logits = x @ (params["embedding"].T if is_tied else params["lm_head"])
        value = jnp.mean(jax.nn.log_softmax(logits.astype("float32"))[:, 0] ** 2)
        return value + penalty * squares if penalty else value, {"x": x}

    return jax.tree.map(lambda w: jnp.asarray(w.astype(jnp.dtype(dtype))), params), loss
