"""The other ways to call an optimizer, and a whole training step."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sgdx
from experiments import models, transformer
from experiments.benchmark import contenders, workloads
from experiments.benchmark.steps import Row, cases
from experiments.benchmark.timing import Stepper, interleaved


def _row(calls: dict[str, Callable[[], Any]], options: Namespace, **labels: Any) -> Row:
    ms = interleaved(calls, options.quick)
    ratios = {f"x {name}": ms[name] / ms["sgdx"] for name in ms if name != "sgdx"}
    return labels | {f"{name} ms": value for name, value in ms.items()} | ratios


def rows(options: Namespace) -> Iterator[Row]:
    """Some rows of a 1M x 64 table. optax's time includes making its dense gradient."""
    size = 100 if options.quick else 10**6
    for dtype, rule in cases(options):
        table = workloads.arrays((size, 64), dtype, 1)
        for count in [16] if options.quick else [512, 4096, 32768]:
            calls = _row_steps(rule, table, count, with_torch=not options.quick)
            yield _row(calls, options, weights=dtype, rule=rule, ids=count)


def _row_steps(rule: str, table: jax.Array, count: int, with_torch: bool) -> dict[str, Any]:
    ids = jnp.array(np.random.default_rng(0).integers(len(table), size=count))
    grads = workloads.arrays((count, table.shape[1]), table.dtype, 0)
    our_step, our_state = contenders.ours(rule, table)
    their_step, their_state = contenders.theirs(rule, table)

    def by_rows(inputs: Any, state: Any, table: jax.Array) -> Any:
        return our_step(inputs[0], state, table, rows=inputs[1])

    def densely(inputs: Any, state: Any, table: jax.Array) -> Any:
        dense = jnp.zeros(table.shape).at[inputs[1]].add(inputs[0].astype(float))
        return their_step(dense, state, table)

    calls: dict[str, Any] = {
        "sgdx": Stepper(by_rows, (grads, ids), our_state, table),
        "optax": Stepper(densely, (grads, ids), their_state, table),
    }
    if contenders.HAS_TORCH and with_torch and rule == "adam":
        calls["torch"] = contenders.torch_sparse_adam(grads, ids, table)
    return calls


def eager(options: Namespace) -> Iterator[Row]:
    """`update` called without `jit`, on 30 small leaves."""
    shapes = workloads.small_leaves(2 if options.quick else 30)
    for dtype, rule in cases(options):
        grads, params = (workloads.arrays(shapes, dtype, seed) for seed in (0, 1))
        both = {"sgdx": getattr(sgdx, rule)(contenders.RATE), "optax": contenders.optax_rule(rule)}
        calls: dict[str, Callable[[], Any]] = {
            name: functools.partial(optimizer.update, grads, optimizer.init(params), params)
            for name, optimizer in both.items()
        }
        yield _row(calls, options, weights=dtype, rule=rule)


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
            yield _row(calls, options, net="-".join(map(str, sizes)), weights=dtype, rule=rule)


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
            yield _row(calls, options, net="-".join(map(str, sizes)), weights=dtype, rule=rule)


def training(options: Namespace) -> Iterator[Row]:
    """A whole step of the 25M-parameter transformer: forward, backward and optimizer."""

    def train(step: Callable[..., Any], tokens: jax.Array, state: Any, params: Any) -> Any:
        return step(jax.grad(transformer.loss)(params, tokens), state, params)

    shapes = workloads.TINY if options.quick else workloads.TRANSFORMER
    for dtype, rule in cases(options):
        params = transformer.init(jax.random.key(0), shapes, dtype)
        for batch, length in [(1, 8)] if options.quick else [(1, 32), (4, 128)]:
            both = {"sgdx": contenders.ours(rule, params), "optax": contenders.theirs(rule, params)}
            tokens = jnp.arange(batch * (length + 1)).reshape(batch, -1)
            calls: dict[str, Callable[[], Any]] = {
                name: Stepper(functools.partial(train, step), tokens, state, params)
                for name, (step, state) in both.items()
            }
            yield _row(calls, options, weights=dtype, rule=rule, tokens=batch * length)
