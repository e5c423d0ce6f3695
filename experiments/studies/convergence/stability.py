"""`estimate`'s edge of stability and critical batch size, against runs that cross them."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from experiments import data, models, plots
from experiments.results import Results, print_table
from sgdx import theory

RULES: dict[str, Callable[[Any], Any]] = {
    "sgd": sgdx.sgd,
    "momentum": sgdx.momentum,
    "nesterov": sgdx.nesterov,
    "adam": sgdx.adam,
}
FULL_BATCH_RATES = {"sgd": 0.4, "momentum": 0.3, "adam": 0.01}
LEAST_RATES = {"sgd": 0.04, "momentum": 0.004, "adam": 0.002}
MEASURED_AT = 128


def run(options: argparse.Namespace) -> Results:
    if options.quick:
        return {"divergence": [divergence("nesterov", 8)]}
    images, labels = (x[:16384] for x in data.mnist(options.data)[0])
    small = jax.device_put((images.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49), labels))
    linear = ("sgd", "momentum", "nesterov")
    return {
        "divergence": [divergence(rule, size) for rule in linear for size in (4, 64, 4096)],
        "paths": {rule: full_batch_path(rule, small) for rule in FULL_BATCH_RATES},
        "batch": {
            name: {rule: steps_to_target(rule, *problem) for rule in LEAST_RATES}
            for name, problem in {
                "ReLU net": (models.loss, models.mlp(jax.random.key(0), (49, 32, 10)), small, 0.4),
                "tanh regression": tanh_regression(),
            }.items()
        },
    }


def squares(w: jax.Array, batch: models.Batch) -> jax.Array:
    return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2


def divergence(rule: str, batch_size: int) -> Results:
    """On least squares, the predicted greatest stable rate, and the least at which runs grow."""
    x = np.random.default_rng(0).normal(size=(4096, 40)) / np.sqrt(np.arange(1, 41))
    split, start = (x.astype(np.float32), np.zeros(4096, np.float32)), np.ones(40, np.float32)
    found = theory.estimate(squares, start, split, RULES[rule](0.1), batch_size=batch_size, key=0)
    assert found.edge is not None
    predicted, multiples = 0.1 / found.edge, 1.03 ** np.arange(-20, 21)
    grid = {"learning_rate": predicted * multiples}
    # Growth is judged between two late stretches, once the first decay is over.
    epochs = 2 * max(1, 200 * batch_size // 4096)
    losses = sgdx.sweep(
        squares,
        start,
        split,
        RULES[rule],
        grid,
        batch_size=batch_size,
        epochs=epochs,
        key=0,
        progress=False,
    ).history["loss"]
    grew = ~(losses[:, -1] <= np.maximum(losses[:, epochs // 2 - 1], 1e-20))
    measured = predicted * multiples[np.argmax(grew)]
    return {"rule": rule, "batch_size": batch_size, "predicted": predicted, "measured": measured}


def tanh_loss(layers: list[models.Layer], batch: models.Batch) -> jax.Array:
    hidden = jnp.tanh(batch[0] @ layers[0]["w"] + layers[0]["b"][None])
    return (
        jnp.mean(jnp.sum((hidden @ layers[1]["w"] + layers[1]["b"][None] - batch[1]) ** 2, 1)) / 2
    )


def full_batch_path(rule: str, split: Any) -> Results:
    """A net that sharpens as it trains: its loss at each step, and its edge at every twentieth."""
    split = split[0][:1024], jax.nn.one_hot(split[1][:1024], 10)
    optimizer = RULES[rule](FULL_BATCH_RATES[rule])
    start = jax.tree.map(lambda x: x / 4, models.mlp(jax.random.key(0), (49, 32, 10)))
    result, losses, edges = start, [], []
    for _ in range(30):
        result = sgdx.fit(tanh_loss, result, split, optimizer, steps=20, progress=False)
        point = result.checkpoint.params
        found = theory.estimate(
            tanh_loss, point, split, optimizer, result.state, key=0, iterations=15
        )
        losses.append(result.history["loss"])
        edges.append(found.edge)
    return {"loss": np.concatenate(losses), "edge": edges}


def tanh_regression() -> tuple[Any, Any, Any, float]:
    """A wider student learns a tanh net from noisy targets. The noise alone costs 0.08."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16384, 20)) / np.arange(1, 21) ** 0.5
    y = np.tanh(x @ rng.normal(size=(20, 8))) @ rng.normal(size=(8, 4)) / 2
    split = jax.device_put((x.astype("f"), (y + rng.normal(0, 0.2, y.shape)).astype("f")))
    return tanh_loss, models.mlp(jax.random.key(0), (20, 32, 4)), split, 0.2


def steps_to_target(rule: str, loss: Any, start: Any, split: Any, target: float) -> Results:
    """The fewest steps at each batch size over a grid of rates, and `estimate` at the target."""
    sizes, steps = [2, 8, 32, MEASURED_AT, 512, 2048], []
    evaluate = jax.jit(lambda w, split: loss(w, jax.tree.map(lambda x: x[:4096], split)))
    for size in sizes:
        advance = jax.jit(functools.partial(_advance, rule, loss, size))
        fewest, best_rate = 600 + 40_000 // size, np.nan
        for rate in LEAST_RATES[rule] * 2.0 ** np.arange(9, -1, -1):
            carry, taken, value = (start, RULES[rule](rate).init(start)), 0, 2 * target
            while taken < fewest and target < value < 100:
                until = taken + max(1, taken // 12)
                carry, taken = advance(carry, split, rate, taken, until), until
                value = float(evaluate(carry[0], split))
            if value <= target and taken < fewest:
                fewest, best_rate = taken, rate
        steps.append(fewest)
        if size == MEASURED_AT:
            optimizer = RULES[rule](best_rate)
            w, state = advance((start, optimizer.init(start)), split, best_rate, 0, fewest)
            found = theory.estimate(
                loss, w, split, optimizer, state, batch_size=size, key=0, iterations=20
            )
    return {"sizes": sizes, "steps": steps, "predicted": found.critical_batch_size}


def _advance(
    rule: str, loss: Any, size: int, carry: Any, split: Any, rate: Any, first: Any, last: Any
) -> Any:
    def step(count: jax.Array, carry: Any) -> Any:
        rows = jax.random.randint(jax.random.key(count), (size,), 0, len(split[1]))
        grads = jax.grad(loss)(carry[0], jax.tree.map(lambda x: x[rows], split))
        updates, state = RULES[rule](rate).update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(first, last, step, carry)


def fitted_critical_size(sizes: Any, steps: Any) -> float:
    """The B for which steps ∝ 1 + B/size fits best, in logarithms."""
    candidates = np.geomspace(1, 1e4, 400)
    residuals = np.log(np.divide(steps, 1 + candidates[:, None] / np.array(sizes)))
    return candidates[np.argmin(residuals.var(1))]


def report(results: Results, folder: Path) -> None:
    print_table(
        ["Rule", "Batch", "Predicted greatest stable rate", "Runs grow from", "Ratio"],
        (
            [rule, size, f"{predicted:.3g}", f"{measured:.3g}", f"{measured / predicted:.2f}"]
            for rule, size, predicted, measured in map(dict.values, results["divergence"])
        ),
    )
    if "paths" not in results:
        return
    fig, (losses, first, edges, second) = plots.figure(2, 2, height=3)
    rows = []
    for rule, path in results["paths"].items():
        steps = 20 * np.arange(1, len(path["edge"]) + 1)
        losses.semilogy(np.arange(len(path["loss"])), path["loss"], **plots.style(rule))
        edges.plot(steps, path["edge"], **plots.style(rule))
        rows.append([rule, *(f"{edge:.2f}" for edge in path["edge"][::3])])
    print_table(["Edge at step", *map(str, steps[::3])], rows)
    edges.axhline(1, color="grey", linestyle=":")
    losses.set(title="A tanh net at the full batch", ylabel="loss")
    edges.set(xlabel="updates", ylabel="edge")
    rows = []
    for ax, (name, rules) in zip((first, second), results["batch"].items(), strict=True):
        for rule, (sizes, steps, predicted) in ((k, v.values()) for k, v in rules.items()):
            ax.loglog(sizes, steps, marker="o", **plots.style(rule))
            ax.axvline(predicted, color=plots.COLOURS[rule], linestyle=":")
            rows.append(
                [name, rule, f"{predicted:.0f}", f"{fitted_critical_size(sizes, steps):.0f}"]
            )
        ax.set(title=name, xlabel="batch size", ylabel="updates to the target")
        ax.minorticks_off()
    print_table(["Problem", "Rule", "Critical batch size: predicted", "Fitted to the runs"], rows)
    plots.save(fig, folder / "convergence-stability.png")
