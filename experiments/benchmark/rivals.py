"""Muon beside optax's, and Muon and 8-bit AdamW beside rollfast's where that is installed."""

import importlib
import importlib.util
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import sgdx
from experiments.benchmark import workloads
from experiments.benchmark.contenders import RATE, Contender, by_update
from experiments.benchmark.timing import Stepper, interleaved
from sgdx.rules.plan import Overrides

Row = dict[str, Any]
TABLES: Overrides = {"words": "adamw", "places": "adamw"}
rollfast: Any = importlib.util.find_spec("rollfast") and importlib.import_module("rollfast")


def _by_step(optimizer: sgdx.Link, params: Any) -> Contender:
    return optimizer.step, optimizer.init(params)


def _their_muon(factory: Any, axes: Any) -> Any:
    """A Muon with optax's arguments, set to do the same job as ours."""

    def numbers(params: Any) -> Any:
        found = jax.tree.map(lambda w: axes() if w.ndim == 2 else None, params)
        return found | dict.fromkeys(TABLES)

    return factory(
        RATE, weight_decay=0.1, consistent_rms=0.2, muon_weight_dimension_numbers=numbers
    )


def _workload(options: Namespace) -> tuple[Any, Any]:
    """Gradients and weights. Each matrix has singular values that fall evenly from 1 to 0.01."""
    shapes = workloads.TINY if options.quick else workloads.TRANSFORMER
    rng, grads = np.random.default_rng(0), workloads.arrays(shapes, "float32", 0)

    def spread_out(g: jax.Array) -> jax.Array:
        if g.ndim == 1:
            return g
        left, right = (np.linalg.qr(rng.normal(size=(n, min(g.shape))))[0] for n in g.shape)
        return jax.numpy.asarray((left * np.geomspace(1, 0.01, min(g.shape))) @ right.T, g.dtype)

    grads["blocks"] = [jax.tree.map(spread_out, grads["blocks"][0])] * len(grads["blocks"])
    return grads, jax.tree.map(jax.numpy.zeros_like, grads)


def _singular_values(stepper: Stepper) -> str:
    """Of the first step of a block's matrices, where an orthogonal one would have all at 1."""
    steps = [np.array(w) for w in stepper()[1]["blocks"][0].values() if w.ndim == 2]
    values = np.concatenate(
        [np.linalg.svdvals(w) / (0.2 * RATE * max(w.shape) ** 0.5) for w in steps]
    )
    return f"{values.min():.2f} to {values.max():.2f}"


def _timed(entrants: dict[str, Contender], grads: Any, params: Any, quick: bool, muon: bool) -> Any:
    steppers = {k: Stepper(step, grads, state, params) for k, (step, state) in entrants.items()}
    spectra = {
        k: {"singular values": _singular_values(x)} if muon else {} for k, x in steppers.items()
    }
    ms, count = interleaved(steppers, quick), optax.tree.size(params)
    for name, stepper in steppers.items():
        yield {
            "optimizer": name,
            "ms": ms[name],
            "x": ms[next(iter(ms))] / ms[name],
            "bytes": stepper.held_bytes / count,
            "temp MB": stepper.temporary_bytes / 1e6,
            "compile s": stepper.compile_seconds,
        } | spectra[name]


def muon(options: Namespace) -> Iterator[Row]:
    """Muon on a 25M-parameter transformer in float32. "x" is the first row's time over each's."""
    grads, params = _workload(options)
    theirs = _their_muon(optax.contrib.muon, optax.contrib.MuonDimensionNumbers)
    entrants = {
        "optax.contrib.muon": by_update(theirs, params),
        "sgdx.muon": _by_step(sgdx.muon(RATE, plan=TABLES), params),
    }
    if rollfast:
        theirs = _their_muon(rollfast.muon, rollfast.MuonDimensionNumbers)
        entrants["rollfast.muon"] = by_update(theirs, params)
    yield from _timed(entrants, grads, params, options.quick, muon=True)


def eight_bit(options: Namespace) -> Iterator[Row]:
    """AdamW with 8-bit moments on the same weights."""
    shapes = workloads.TINY if options.quick else workloads.TRANSFORMER
    grads, params = (workloads.arrays(shapes, "float32", seed) for seed in (0, 1))
    entrants = {"rollfast.adamw8": by_update(rollfast.adamw8(RATE), params)} if rollfast else {}
    entrants["sgdx.adamw, 8-bit"] = _by_step(sgdx.adamw(RATE, state_precision="8bit"), params)
    yield from _timed(entrants, grads, params, options.quick, muon=False)
