"""The compiled optimizer step, by rule, by type and by tree."""

import gc
import itertools
import multiprocessing
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
from tqdm import tqdm

from experiments.benchmark import contenders, workloads
from experiments.benchmark.timing import (
    Stepper,
    bandwidth_probe,
    interleaved,
    process_peak_gigabytes,
    size_in_bytes,
)

Row = dict[str, Any]
DTYPES = ("float32", "bfloat16", "float16")
EIGHT_BIT_RULES = ("adam", "adamax", "nadam")


def cases(options: Namespace, rules: Any = ("adam",), dtypes: Any = DTYPES[:2]) -> Any:
    """The (dtype, rule) pairs to time: those asked for, or else the section's own."""
    if options.quick:
        rules, dtypes = ["adam"], ["bfloat16"]
    pairs = itertools.product(options.dtypes or dtypes, options.rules or rules)
    return tqdm(list(pairs), leave=False, disable=None)


def _compare(rule: str, shapes: Any, dtype: str, options: Namespace) -> Row:
    gc.collect()  # the last comparison's arrays, which may be gigabytes
    grads, params = (workloads.arrays(shapes, dtype, seed) for seed in (0, 1))
    entrants = {
        "step": contenders.ours(rule, params),
        "update": contenders.ours(rule, params, "update"),
        "optax": contenders.theirs(rule, params),
    }
    if rule in EIGHT_BIT_RULES:
        entrants["8-bit"] = contenders.ours(rule, params, precision="8bit")
    steppers = {k: Stepper(step, grads, state, params) for k, (step, state) in entrants.items()}
    ours, theirs, probe = steppers["step"], steppers["optax"], bandwidth_probe(options.quick)
    calls: dict[str, Callable[[], Any]] = {**steppers, "probe": probe}
    count = sum(w.size for w in jax.tree.leaves(params))
    if contenders.HAS_TORCH and not options.quick:
        calls["torch"] = contenders.torch_step(rule, grads, params)
    del params
    ms = interleaved(calls, options.quick)
    bandwidth = 3 * probe.held_bytes / ms["probe"]
    # The least that a step can move: read the gradient, read and write everything else.
    least = size_in_bytes(grads) + 2 * ours.held_bytes
    return {
        **{f"{k} ms": ms.get(k, "") for k in ("step", "update", "8-bit", "optax", "torch")},
        **{f"{k} x": ms["optax"] / ms[k] if k in ms else "" for k in ("step", "update", "8-bit")},
        "bandwidth %": 100 * least / ms["step"] / bandwidth,
        "of GB/s": bandwidth / 1e6,
        "bytes": f"{ours.held_bytes / count:.0f} / {theirs.held_bytes / count:.0f}",
        "temp MB": f"{ours.temporary_bytes / 1e6:.0f} / {theirs.temporary_bytes / 1e6:.0f}",
        "compile s": f"{ours.compile_seconds:.1f} / {theirs.compile_seconds:.1f}",
    }


def rules(options: Namespace) -> Iterator[Row]:
    """A 25M-parameter transformer. "x" is optax's time over ours; "a / b" is ours / optax's."""
    shapes = workloads.TINY if options.quick else workloads.TRANSFORMER
    for dtype, rule in cases(options, contenders.RULES, DTYPES):
        yield {"weights": dtype, "rule": rule} | _compare(rule, shapes, dtype, options)


def trees(options: Namespace) -> Iterator[Row]:
    """The same on other trees."""
    for name, shapes in (
        {"two leaves": [(3,), (2, 2)]} if options.quick else workloads.TREES
    ).items():
        for dtype, rule in cases(options):
            yield {"tree": name, "weights": dtype, "rule": rule} | _compare(
                rule, shapes, dtype, options
            )


def _from_cold(name: str, rule: str, dtype: str, leaves: int) -> Row:
    shapes = workloads.small_leaves(leaves)
    grads, params = (workloads.arrays(shapes, dtype, seed) for seed in (0, 1))
    start = time.perf_counter()
    step, state = (contenders.ours if name == "sgdx" else contenders.theirs)(rule, params)
    stepper = Stepper(step, grads, state, params)
    jax.block_until_ready(stepper())
    return {
        f"{name} compile": stepper.compile_seconds,
        f"{name} first step": time.perf_counter() - start,
        f"{name} peak GB": process_peak_gigabytes(),
    }


def compiling(options: Namespace) -> Iterator[Row]:
    """1,000 leaves in a new process: seconds to trace and compile, and from `init` to a step."""
    for dtype, rule in cases(options):
        row: Row = {"weights": dtype, "rule": rule}
        for name in ("sgdx", "optax"):
            if options.quick:
                row |= _from_cold(name, rule, dtype, 2)
                continue
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                row |= pool.apply(_from_cold, (name, rule, dtype, 1000))
        yield row | {"compile x": row["optax compile"] / row["sgdx compile"]}
