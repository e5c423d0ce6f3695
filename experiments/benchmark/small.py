"""Small problems, alone or by the thousand, whose steps all run in one compiled loop."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from experiments.benchmark import contenders
from experiments.benchmark.steps import Row
from experiments.benchmark.timing import interleaved

# (weights, fits). One fit runs without `vmap`.
SIZES = [(2, 1), (8, 1), (100, 1), (1000, 1), (10_000, 1)]
SIZES += [(2, 16), (2, 4096), (8, 1024), (32, 256), (100, 4096), (1024, 8), (10_000, 16)]
RECIPES: dict[str, Callable[[Any, Any], Any]] = {
    "adam": lambda library, rate: library.adam(rate),
    "momentum": lambda library, rate: library.sgd(rate, momentum=0.9),
    "clipped adamw": lambda library, rate: library.chain(
        library.clip_by_global_norm(1.0), library.adamw(rate)
    ),
}
_RATE = 1e-4


def rosenbrock(w: jax.Array, batch: None = None) -> jax.Array:
    """Over separate pairs of weights, so that its gradient is cheap at any size."""
    x, y = w.reshape(2, -1)
    return jnp.sum(100 * (y - x**2) ** 2 + (1 - x) ** 2)


def _descend(optimizer: Any, by_step: bool, steps: int, w: jax.Array) -> Any:
    step, state = contenders.by_update(optimizer, w)
    step = optimizer.step if by_step else step

    def body(carry: Any, _: None) -> Any:
        return step(jax.grad(rosenbrock)(carry[1]), *carry), None

    return jax.lax.scan(body, (state, w), length=steps)[0]


def _cases(options: Namespace) -> Iterator[tuple[str, jax.Array, int]]:
    """Each recipe's name, the fits' first weights, and steps enough for some milliseconds."""
    for name in ["adam"] if options.quick else RECIPES:
        for weights, fits in [(2, 3)] if options.quick else SIZES:
            start = np.random.default_rng(0).normal(0, 0.3, (fits, weights))
            steps = 2 if options.quick else min(10**7 // start.size, 20_000)
            yield name, jnp.asarray(start, jnp.float32), steps


def _row(name: str, start: jax.Array, steps: int, ms: dict[str, float]) -> Row:
    theirs = ms.pop("optax")
    labels = {"recipe": name, "weights": start.shape[1], "fits": len(start)}
    ratios = {f"{way} x": theirs / ours for way, ours in ms.items()}
    return labels | {"optax µs": 1e3 * theirs / steps} | ratios


def small(options: Namespace) -> Iterator[Row]:
    """A step of `jit(vmap(scan(...)))` on Rosenbrock's function: optax's time over ours."""
    ways = {"optax": optax, "update": sgdx, "step": sgdx, "port": sgdx.ports.optax}
    for name, start, steps in _cases(options):
        calls: dict[str, Callable[[], Any]] = {}
        for way, library in ways.items():
            one = functools.partial(_descend, RECIPES[name](library, _RATE), way == "step", steps)
            compiled = jax.jit(jax.vmap(one) if len(start) > 1 else one)
            calls[way] = functools.partial(compiled, start if len(start) > 1 else start[0])
        yield _row(name, start, steps, interleaved(calls, options.quick))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sweep_by_hand(name: str, steps: int, w: jax.Array, rates: jax.Array) -> Any:
    """The last state and weights at each rate, and the history that `sweep` gives."""

    def one(rate: jax.Array) -> Any:
        step, state = contenders.by_update(RECIPES[name](optax, rate), w)

        def body(carry: Any, _: None) -> Any:
            loss, grads = jax.value_and_grad(rosenbrock)(carry[1])
            return step(grads, *carry), (loss, rate)

        return jax.lax.scan(body, (state, w), length=steps)

    return jax.vmap(one)(rates)


def _with_rate(name: str, learning_rate: Any) -> Any:
    return RECIPES[name](sgdx, learning_rate)


def small_sweep(options: Namespace) -> Iterator[Row]:
    """The same with a rate for each fit, and each step's loss kept: `sweep` beside optax."""
    for name, start, steps in _cases(options):
        rates = np.linspace(_RATE / 2, _RATE, len(start), dtype=np.float32)
        steps *= 1 if options.quick else 5
        problem = rosenbrock, start[0], None, functools.partial(_with_rate, name)
        calls: dict[str, Callable[[], Any]] = {
            "optax": functools.partial(_sweep_by_hand, name, steps, start[0], rates),
            "sweep": functools.partial(
                sgdx.sweep, *problem, {"learning_rate": rates}, steps=steps, progress=False
            ),
        }
        yield _row(name, start, steps, interleaved(calls, options.quick))
