"""`fit` and `sweep` beside the loops that an optax user would write."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from experiments import models
from experiments.benchmark import contenders, workloads
from experiments.benchmark.interfaces import timed_row
from experiments.benchmark.steps import Row, cases


def _problem(sizes: list[int], dtype: str, options: Namespace) -> tuple[Any, Any]:
    examples = 200 if options.quick else 10_000
    x, labels = workloads.arrays((examples, sizes[0]), "float32", 0), jnp.arange(examples) % 10
    return models.mlp(jax.random.key(0), sizes, dtype), (50 * x, labels)


def _by_hand(step: Callable[..., Any], state: Any, params: Any, data: Any) -> Any:
    """One shuffled epoch in batches of 100, as an optax user would write it."""

    def body(carry: Any, batch: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(models.loss)(carry[1], (data[0][batch], data[1][batch]))
        return step(grads, *carry), loss

    order = jax.random.permutation(jax.random.key(0), len(data[0])).reshape(-1, 100)
    return jax.lax.scan(body, (state, params), order)


def _nets(options: Namespace) -> list[list[int]]:
    return [[8, 10]] if options.quick else [[64, 32, 10], [784, 500, 300, 10]]


_EPOCH: dict[str, Any] = {"batch_size": 100, "key": 0, "progress": False}


def fit(options: Namespace) -> Iterator[Row]:
    """An epoch of 100 steps: `fit` beside a hand-written scan with optax."""
    for sizes in _nets(options):
        for dtype, rule in cases(options):
            params, data = _problem(sizes, dtype, options)
            step, state = contenders.theirs(rule, params)
            optimizer = getattr(sgdx, rule)(contenders.RATE)
            calls: dict[str, Callable[[], Any]] = {
                "sgdx": functools.partial(sgdx.fit, models.loss, params, data, optimizer, **_EPOCH),
                "optax": functools.partial(
                    jax.jit(_by_hand, static_argnums=0), step, state, params, data
                ),
            }
            yield timed_row(calls, options, net="-".join(map(str, sizes)), weights=dtype, rule=rule)


def sweep(options: Namespace) -> Iterator[Row]:
    """That epoch at four rates: `sweep` beside the hand-written scan under `vmap`."""
    rates = jnp.array([1e-4, 3e-4, 1e-3, 3e-3])

    def one(rule: str, params: Any, data: Any, rate: jax.Array) -> Any:
        return _by_hand(*contenders.theirs(rule, params, rate), params, data)

    by_hand = jax.jit(jax.vmap(one, (None, None, None, 0)), static_argnums=0)
    for sizes in _nets(options):
        for dtype, rule in cases(options):
            params, data = _problem(sizes, dtype, options)
            ours = functools.partial(sgdx.sweep, models.loss, params, data, getattr(sgdx, rule))
            calls: dict[str, Callable[[], Any]] = {
                "sgdx": functools.partial(ours, {"learning_rate": rates}, **_EPOCH),
                "optax": functools.partial(by_hand, rule, params, data, rates),
            }
            yield timed_row(calls, options, net="-".join(map(str, sizes)), weights=dtype, rule=rule)


def _convolved_loss(layers: list[models.Layer], batch: models.Batch) -> jax.Array:
    """`models.loss` for `models.conv_net`, through `lax.conv` as Flax and Equinox would go."""
    x = batch[0].reshape(-1, 28, 28, 1).astype(layers[0]["w"].dtype)
    for layer in layers[:2]:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, layer["w"], (2, 2), "VALID", dimension_numbers=layout)
        x = jax.nn.relu(x + layer["b"][None, None, None])
    logits = models.logits(layers[2:], x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def _batches(data: tuple[np.ndarray, np.ndarray]) -> Iterator[Any]:
    return ((data[0][i : i + 100], data[1][i : i + 100]) for i in range(0, len(data[0]), 100))


def _from_iterator(loss: Any, rule: str, params: Any, data: Any) -> dict[str, Callable[[], Any]]:
    step, first_state = contenders.theirs(rule, params)
    optimizer = getattr(sgdx, rule)(contenders.RATE)
    copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(state: Any, params: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, batch)
        return *step(grads, state, params), value

    def by_hand() -> Any:
        state, weights = copy((first_state, params))
        for batch in _batches(data):
            state, weights, _ = train(state, weights, batch)
        return weights

    def by_fit() -> Any:
        return sgdx.fit(loss, params, _batches(data), optimizer, epochs=1, progress=False).params

    return {"sgdx": by_fit, "optax": by_hand}


def iterator(options: Namespace) -> Iterator[Row]:
    """100 steps from a generator of NumPy batches: `fit` beside a jitted, donated optax step."""
    for dtype, rule in cases(options):
        for sizes in _nets(options):
            params, data = _problem(sizes, dtype, options)
            calls = _from_iterator(models.loss, rule, params, jax.device_get(data))
            yield timed_row(calls, options, net="-".join(map(str, sizes)), weights=dtype, rule=rule)
        if not options.quick:
            _, data = _problem([784, 10], dtype, options)
            params = models.conv_net(jax.random.key(0), dtype)
            calls = _from_iterator(_convolved_loss, rule, params, jax.device_get(data))
            yield timed_row(calls, options, net="convolutional", weights=dtype, rule=rule)
