"""The other ways to call an optimizer, and a whole training step."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sgdx
from experiments import transformer
from experiments.benchmark import contenders, workloads
from experiments.benchmark.steps import Row, cases
from experiments.benchmark.timing import Stepper, interleaved


def timed_row(calls: dict[str, Callable[[], Any]], options: Namespace, **labels: Any) -> Row:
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
            yield timed_row(calls, options, weights=dtype, rule=rule, ids=count)


def _row_steps(rule: str, table: jax.Array, count: int, with_torch: bool) -> dict[str, Any]:
    ids = jnp.array(np.random.default_rng(0).integers(len(table), size=count))
    grads = workloads.arrays((count, table.shape[1]), table.dtype, 0)
    our_step, our_state = contenders.ours(rule, table)
    their_step, their_state = contenders.theirs(rule, table)
    calls: dict[str, Any] = {
        "sgdx": Stepper(contenders.by_rows(our_step), (grads, ids), our_state, table),
        "optax": Stepper(contenders.densely(their_step), (grads, ids), their_state, table),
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
        yield timed_row(calls, options, weights=dtype, rule=rule)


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
            yield timed_row(calls, options, weights=dtype, rule=rule, tokens=batch * length)
