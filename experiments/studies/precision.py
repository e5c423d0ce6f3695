"""Training loss in 16 and 8 bits beside float32: Adam on three models, and 8-bit momentum."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from experiments import data, embedding, models, plots, transformer
from experiments.results import Results, print_table
from experiments.studies.race import courses


def _through_update(rate: float) -> optax.GradientTransformation:
    """Without `step`, so that `fit` takes plain `update` and `optax.apply_updates`."""
    return optax.GradientTransformation(*sgdx.adam(rate))


_eight_bit = functools.partial(sgdx.adam, state_precision="8bit")
SETTINGS: dict[str, tuple[str, Callable[[float], Any]]] = {
    "float32": ("float32", sgdx.adam),
    "bfloat16": ("bfloat16", _through_update),
    "float32, 8-bit": ("float32", _eight_bit),
    "bfloat16, 8-bit": ("bfloat16", _eight_bit),
    "bfloat16, optax": ("bfloat16", optax.adam),
}
# The rules of one moment, each with its rate, and the weights and state that they are tried with.
MOMENTUM_RATES = {"muon": 0.02, "nesterov": 0.1}
MOMENTUM_SETTINGS = {"float32": ("float32", "32bit"), "bfloat16, 8-bit": ("bfloat16", "8bit")}
PARTS = ("adam", "momentum")


class Task(NamedTuple):
    init: Callable[[jax.Array], Any]
    loss: Callable[..., jax.Array]
    train: Any
    rate: float
    batch_size: int
    epochs: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mnist", type=Path, help="the folder with MNIST (default: download it)")
    parser.add_argument("--imdb", type=Path, help="the folder with IMDB (default: download it)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: both")


def _tasks(options: argparse.Namespace) -> dict[str, Task]:
    if options.quick:
        net = functools.partial(models.mlp, sizes=[64, 10])
        return {"digits": Task(net, models.loss, data.digits()[0], 1e-3, 1000, 1)}
    net = functools.partial(models.mlp, sizes=[784, 500, 300, 10])
    ids, labels = data.imdb(options.imdb, length=256)[0]
    bag = functools.partial(embedding.init, words=10_000)
    # The first 33 words of each review, with all but the 1,000 most frequent as id 0.
    text = np.where(ids <= 1000, ids, 0)[:, :33]
    language = functools.partial(transformer.init, shapes=transformer.shapes(1001, 64, 2, 32))
    return {
        "MNIST net": Task(net, models.loss, data.mnist(options.mnist)[0], 1e-4, 100, 3),
        "IMDB model": Task(bag, embedding.dense_loss, (ids - 1, labels), 3e-4, 100, 3),
        "transformer": Task(language, transformer.loss, text, 1e-3, 25, 1),
    }


def _final_loss(task: Task, dtype: str, optimizer: Any, seed: int) -> float:
    """Over the whole training set, in float32."""
    params = optax.tree.cast(task.init(jax.random.key(seed)), jnp.dtype(dtype))
    budget: dict[str, Any] = {"batch_size": task.batch_size, "key": seed}
    # Plain optax mixes dtypes.
    with jax.numpy_dtype_promotion("standard"):
        trained = sgdx.fit(task.loss, params, task.train, optimizer, epochs=task.epochs, **budget)
    wide = optax.tree.cast(trained.params, jnp.float32)
    return float(sgdx.fit(task.loss, wide, task.train, sgdx.sgd(0.0), **budget).history["loss"][0])


def _validation_loss(course: courses.Course, rule: str, setting: str, seed: int) -> float:
    """After a run whose rate rises for a twentieth of the steps, and then falls to 0."""
    dtype, precision = MOMENTUM_SETTINGS[setting]
    rate = optax.warmup_cosine_decay_schedule(
        0, MOMENTUM_RATES[rule], course.steps // 20, course.steps
    )
    optimizer = getattr(sgdx, rule)(rate, state_precision=precision)
    params = optax.tree.cast(course.init(jax.random.key(seed)), jnp.dtype(dtype))
    budget: dict[str, Any] = {"batch_size": course.batch_size, "steps": course.steps, "key": seed}
    trained = sgdx.fit(course.loss, params, course.train, optimizer, **budget)
    return float(jax.jit(course.loss)(trained.params, course.validation))


def _momentum(options: argparse.Namespace) -> Results:
    course = courses.language_model(*data.imdb_text(options.imdb))
    course = dataclasses.replace(course, steps=600)
    return {
        rule: {
            setting: [_validation_loss(course, rule, setting, seed) for seed in range(3)]
            for setting in MOMENTUM_SETTINGS
        }
        for rule in MOMENTUM_RATES
    }


def _adam(options: argparse.Namespace) -> Results:
    results: Results = {}
    for name, task in _tasks(options).items():
        results[name] = {}
        for setting in list(SETTINGS)[: 2 if options.quick else None]:
            print(f"{name}: {setting}", flush=True)
            dtype, build = SETTINGS[setting]
            optimizer, seeds = build(task.rate), range(1 if options.quick else 3)
            results[name][setting] = [_final_loss(task, dtype, optimizer, seed) for seed in seeds]
    return results


def run(options: argparse.Namespace) -> Results:
    parts = {"adam": _adam, "momentum": _momentum}
    return {name: parts[name](options) for name in (["adam"] if options.quick else options.parts)}


def report(results: Results, folder: Path) -> None:
    if "adam" in results:
        _report_adam(results["adam"], folder)
    if "momentum" in results:
        rows = (
            [rule, *(f"{np.mean(x):.4f} ± {np.std(x, ddof=1):.4f}" for x in losses.values())]
            for rule, losses in results["momentum"].items()
        )
        print_table(["Rule", *MOMENTUM_SETTINGS], rows)


def _report_adam(results: Results, folder: Path) -> None:
    rows = []
    fig, axes = plots.figure(len(results), height=2.8)
    for ax, (name, losses) in zip(axes, results.items(), strict=True):
        means, exact = np.mean(list(losses.values()), axis=1), np.mean(losses["float32"])
        rows.append([name, *(f"{x:.4f} ({x / exact - 1:+.1%})" for x in means)])
        colours = ["#999999" if "optax" in setting else plots.COLOURS["adam"] for setting in losses]
        ax.bar_label(
            ax.barh(list(losses), means, color=colours), fmt="%.3f", padding=-34, color="w"
        )
        ax.set(title=name, xlabel="final training loss")
        ax.invert_yaxis()
        ax.label_outer()
    print_table(["Model", *losses], rows)
    plots.save(fig, folder / "precision.png")
