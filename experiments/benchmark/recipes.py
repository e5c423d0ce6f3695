"""The recipes that people train with, alone and in a whole training step."""

import functools
import gc
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import sgdx
from experiments import models
from experiments.benchmark import contenders, workloads
from experiments.benchmark.steps import Row, cases
from experiments.benchmark.timing import Stepper, interleaved

ACCUMULATED = 4


def _optax_average(decay: float) -> optax.GradientTransformation:
    """optax has no link that averages the weights, so its users write one."""

    def update(updates: Any, average: Any, params: Any) -> Any:
        moved = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(moved, average, 1 - decay)

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


def recipe(library: Any, is_whole: bool) -> Any:
    """Clipped AdamW from sgdx or optax; if whole, with skipping, accumulation and averaging too."""
    links = [library.clip_by_global_norm(1.0), library.adamw(contenders.RATE)]
    if not is_whole:
        return library.chain(*links)
    average = (sgdx.average_weights if library is sgdx else _optax_average)(0.999)
    accumulating = library.MultiSteps(library.chain(*links, average), ACCUMULATED)
    return library.apply_if_finite(accumulating.gradient_transformation(), 10)


def _steppers(is_whole: bool, inputs: Any, params: Any, around: Any) -> dict[str, Stepper]:
    gc.collect()
    ours = recipe(sgdx, is_whole)
    entrants = {
        "step": (ours.step, ours.init(params)),
        "update": contenders.by_update(ours, params),
        "optax": contenders.with_master_weights(recipe(optax, is_whole), params),
    }
    return {
        k: Stepper(around(step), inputs, state, params) for k, (step, state) in entrants.items()
    }


def _compared(steppers: dict[str, Stepper], params: Any, calls: int, options: Namespace) -> Row:
    def several(stepper: Stepper) -> Any:
        return [stepper() for _ in range(calls)][-1]

    ms = interleaved({k: functools.partial(several, x) for k, x in steppers.items()}, options.quick)
    count = sum(w.size for w in jax.tree.leaves(params))
    return {
        **{f"{name} ms": value / calls for name, value in ms.items()},
        **{f"{name} x": ms["optax"] / ms[name] for name in ("step", "update")},
        "peak bytes": " / ".join(f"{x.peak_bytes / count:.1f}" for x in steppers.values()),
        "temp MB": " / ".join(f"{x.temporary_bytes / 1e6:.0f}" for x in steppers.values()),
    }


def alone(options: Namespace) -> Iterator[Row]:
    """Recipes on the 25M transformer, per gradient. "a / b / c" is step / update / optax."""
    shapes = [(3,), (2, 2)] if options.quick else workloads.TRANSFORMER
    for dtype, _ in cases(options):
        grads, params = (workloads.arrays(shapes, dtype, seed) for seed in (0, 1))
        for is_whole in [True] if options.quick else [False, True]:
            steppers = _steppers(is_whole, grads, params, lambda step: step)
            row = _compared(steppers, params, ACCUMULATED if is_whole else 1, options)
            yield {"weights": dtype, "recipe": "whole" if is_whole else "clipped AdamW"} | row
            del steppers


def _training(step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda batch, state, params: step(jax.grad(models.loss)(params, batch), state, params)


def wide_net(options: Namespace) -> Iterator[Row]:
    """Forward, backward and clipped AdamW for a 1024-4096-4096-1024 net of 25M parameters."""
    sizes = [4, 3] if options.quick else [1024, 4096, 4096, 1024]
    for dtype, _ in cases(options):
        params = models.mlp(jax.random.key(0), sizes, dtype)
        for size in [8] if options.quick else [8, 512]:
            batch = 50 * workloads.arrays((size, sizes[0]), "float32", 0), jnp.arange(size) % 3
            steppers = _steppers(False, batch, params, _training)
            yield {"weights": dtype, "batch": size} | _compared(steppers, params, 1, options)
            del steppers
