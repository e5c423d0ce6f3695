"""`train_step` beside `grad` and `step`, and beside optax: a decoder's whole training step."""

import functools
import gc
import itertools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

import sgdx
from experiments import decoder
from experiments.benchmark import contenders, h100, timing
from experiments.benchmark.steps import DTYPES, Row
from experiments.decoder import Decoder

TINY = Decoder(2, 64, 64, 64, words=64)
SMALL = Decoder(12, 512, 128, 1536, words=2048)
LARGE = Decoder(28, 2560, 640, 7168)
TOKENS = 512


def adamw(library: Any, is_clipped: bool = False, **settings: Any) -> Any:
    rule = library.adamw(contenders.RATE, **settings)
    return library.chain(library.clip_by_global_norm(1.0), rule) if is_clipped else rule


RECIPES: dict[str, Callable[[], Any]] = {
    "adamw": lambda: adamw(sgdx),
    "clipped adamw, accumulating": lambda: sgdx.MultiSteps(adamw(sgdx, is_clipped=True), 4),
    "8-bit adamw": lambda: adamw(sgdx, state_precision="8bit"),
    "clipped 8-bit adamw": lambda: adamw(sgdx, is_clipped=True, state_precision="8bit"),
    "8-bit muon": lambda: sgdx.muon(contenders.RATE, state_precision="8bit"),
}


def released(opt: Any) -> Callable[..., Any]:
    step = sgdx.train_step(decoder.loss, opt)
    return lambda tokens, state, params: step(state, params, tokens)[:2]


def _after_grad(step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tokens, state, params: step(jax.grad(decoder.loss)(params, tokens), state, params)


def _text(model: Decoder, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.words, size=(1, count + 1), dtype=np.int32)


def _size(params: Any) -> int:
    return sum(w.size for w in jax.tree.leaves(params))


def _timed(model: Decoder, dtype: str, is_clipped: bool, count: int, quick: bool) -> Row:
    gc.collect()
    params, opt = model.init(jax.random.key(0), dtype), adamw(sgdx, is_clipped)
    theirs, state = contenders.with_master_weights(adamw(optax, is_clipped), params)
    entrants = {
        "train_step": (released(opt), opt.init(params)),
        "step": (_after_grad(opt.step), opt.init(params)),
        "optax": (_after_grad(theirs), state),
    }
    steppers = {
        name: timing.Stepper(step, _text(model, count), state, params)
        for name, (step, state) in entrants.items()
    }
    ms = timing.interleaved(steppers, quick)
    peaks = (f"{x.peak_bytes / _size(params):.1f}" for x in steppers.values())
    return {f"{name} ms": x for name, x in ms.items()} | {
        "x step": ms["step"] / ms["train_step"],
        "x optax": ms["optax"] / ms["train_step"],
        "peak bytes": " / ".join(peaks),
    }


def train_step(options: Namespace) -> Iterator[Row]:
    """AdamW on a decoder of 38M weights. "x" is the other's time over train_step's."""
    # Whether the layers are scanned, whether the gradient is clipped, and the tokens.
    cases = [(True, False, 32), (True, False, 256), (True, True, 256), (False, False, 32)]
    dtypes = options.dtypes or DTYPES[:2]
    for dtype, (is_scanned, is_clipped, count) in itertools.product(dtypes, cases):
        model = (TINY if options.quick else SMALL)._replace(is_scanned=is_scanned)
        row: Row = {"weights": dtype, "scanned": is_scanned, "clipped": is_clipped, "tokens": count}
        yield row | _timed(model, dtype, is_clipped, count, options.quick)
        if options.quick:
            return


def peak_on_h100(step: Callable[..., Any], init: Callable[[Any], Any], model: Decoder) -> float:
    """The peak bytes a parameter of `step(tokens, state, params)`."""
    params = model.abstract("bfloat16")
    program = h100.compiled(step, _text(model, TOKENS), jax.eval_shape(init, params), params)
    return timing.peak_bytes(program) / _size(params)


def peak(options: Namespace) -> Iterator[Row]:
    """Compiled for an H100, not run: peak bytes a weight of a 2.16B bfloat16 decoder's step."""
    model = TINY if options.quick else LARGE
    unrolled = model._replace(is_scanned=False)
    for name, own in [*((name, model) for name in RECIPES), ("8-bit adamw", unrolled)]:
        opt = RECIPES[name]()
        steps = {"train_step": released(opt), "grad and step": _after_grad(opt.step)}
        row: Row = {"recipe": name, "scanned": own.is_scanned}
        yield row | {column: peak_on_h100(f, opt.init, own) for column, f in steps.items()}

    theirs = functools.partial(contenders.with_master_weights, adamw(optax))
    step = _after_grad(lambda grads, state, params: theirs(params)[0](grads, state, params))
    found = peak_on_h100(step, lambda params: theirs(params)[1], model)
    yield {"recipe": "optax's adamw, master weights", "scanned": True, "grad and step": found}


def large(options: Namespace) -> Iterator[Row]:
    """Real steps of 8-bit AdamW on a 2.16B bfloat16 decoder, on one batch. It needs 11 GB."""
    model, opt = TINY if options.quick else LARGE, RECIPES["8-bit adamw"]()
    params = model.init(jax.random.key(0), "bfloat16")
    jitted = jax.jit(sgdx.train_step(decoder.loss, opt), donate_argnums=(0, 1))
    carry, tokens = [opt.init(params), params], _text(model, TOKENS)
    step = jitted.lower(*carry, tokens).compile()
    for count in range(3):
        start = time.perf_counter()
        *carry, value = jax.block_until_ready(step(*carry, tokens))
        yield {
            "step": count + 1,
            "loss": float(value),
            "seconds": time.perf_counter() - start,
            "process's peak GB": timing.process_peak_gigabytes(),
        }
