"""The fine-tuning recipe. It is written once, since optax and sgdx share their names."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import sgdx
from experiments.studies.finetune import bert

ACCUMULATE = 2
RATE = 1e-4  # of the last layer
CLASSIFIER_RATE = 1e-3
LAYER_DECAY = 0.8
AVERAGE_DECAY = 0.95


class Recipe(NamedTuple):
    init: Callable[[bert.Weights], Any]
    step: Callable[[bert.Weights, Any, bert.Weights], tuple[Any, bert.Weights]]
    averaged: Callable[[Any, bert.Weights], bert.Weights]


def _optimizer(library: Any, adamw: Any, average: Any, config: bert.Config, updates: int) -> Any:
    """The upper half of the layers is trained, and the rest is frozen."""
    trained_layers = config.num_hidden_layers // 2

    def labels(label: Callable[[int], str]) -> Callable[[Any], Any]:
        def of_weight(path: Any, weight: jax.Array) -> str:
            return label(bert.depth_below_top(config, path[0].key))

        return functools.partial(jax.tree.map_with_path, of_weight)

    def group(depth: int) -> Any:
        peak = RATE * LAYER_DECAY ** (depth - 1) if depth else CLASSIFIER_RATE
        rate = optax.warmup_cosine_decay_schedule(0.0, peak, updates // 10, updates)
        return adamw(rate, weight_decay=0.01, mask=lambda w: jax.tree.map(lambda x: x.ndim > 1, w))

    groups = {str(depth): group(depth) for depth in range(trained_layers + 1)}
    update = library.chain(
        library.clip_by_global_norm(1.0),
        library.partition(groups, labels(str)),
        average(AVERAGE_DECAY),
    )
    return library.partition(
        {"trained": library.MultiSteps(update, ACCUMULATE), "frozen": optax.set_to_zero()},
        labels(lambda depth: "trained" if depth <= trained_layers else "frozen"),
    )


def with_sgdx(config: bert.Config, updates: int, state_precision: Any = "auto") -> Recipe:
    adamw = functools.partial(sgdx.adamw, state_precision=state_precision)
    opt = _optimizer(sgdx, adamw, sgdx.average_weights, config, updates)
    return Recipe(opt.init, opt.step, opt.eval_params)


def with_optax(config: bert.Config, updates: int) -> Recipe:
    opt = _optimizer(optax, optax.adamw, _average_weights, config, updates)

    def step(grads: Any, state: Any, weights: Any) -> tuple[Any, Any]:
        changes, state = opt.update(grads, state, weights)
        return state, optax.apply_updates(weights, changes)

    def averaged(state: Any, weights: bert.Weights) -> bert.Weights:
        average = optax.tree.get(state, "average")
        return weights | {k: x for k, x in average.items() if not isinstance(x, optax.MaskedNode)}

    return Recipe(opt.init, step, averaged)


def _average_weights(decay: float) -> optax.GradientTransformation:
    """optax has no link for this: `optax.ema` averages the updates."""

    def init(params: Any) -> Any:
        return {"average": jax.tree.map(jnp.copy, params), "t": jnp.zeros(())}

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        new, t = optax.apply_updates(params, updates), state["t"] + 1
        share = (1 - decay) / (1 - decay**t)
        return updates, {"average": optax.incremental_update(new, state["average"], share), "t": t}

    return optax.GradientTransformation(init, update)
