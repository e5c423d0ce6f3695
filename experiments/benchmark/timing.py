"""Timing that treats every contender alike."""

import functools
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ROUNDS = 7
SECONDS_A_TURN = 0.05


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(calls: Mapping[str, Callable[[], Any]], quick: bool) -> dict[str, float]:
    """Median milliseconds a call. Contenders take turns, so that drift falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 if quick else ROUNDS):
        for name, call in calls.items():
            # Untimed: it compiles at first, and later lets the last contender's threads settle.
            seconds(call)
            turn = [seconds(call)]
            while sum(turn) < SECONDS_A_TURN and not quick:
                turn.append(seconds(call))
            times[name] += turn
    return {name: 1e3 * float(np.median(values)) for name, values in times.items()}


class Stepper:
    """Calls `step(inputs, state, params)`, compiled and donated, on its own results.

    It takes over the state, and copies the weights, which contenders share.
    """

    def __init__(self, step: Callable[..., Any], inputs: Any, state: Any, params: Any) -> None:
        self.inputs, self.carry = inputs, (state, jax.tree.map(jnp.copy, params))
        jitted = jax.jit(step, donate_argnums=(1, 2), keep_unused=True)
        start = time.perf_counter()
        self.compiled = jitted.lower(inputs, *self.carry).compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> Any:
        self.carry = self.compiled(self.inputs, *self.carry)
        return self.carry

    @property
    def held_bytes(self) -> int:
        return size_in_bytes(self.carry)

    @property
    def temporary_bytes(self) -> int:
        memory: Any = self.compiled.memory_analysis()
        return memory.temp_size_in_bytes

    @property
    def peak_bytes(self) -> int:
        return peak_bytes(self.compiled)


def peak_bytes(compiled: Any) -> int:
    """Arguments, temporaries, and any results that are not written in place."""
    memory = compiled.memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh


def process_peak_gigabytes() -> float | str:
    """The most memory that this process has held; empty unless it runs on Linux."""
    # Not getrusage, whose peak a new process inherits from its parent.
    status = Path("/proc/self/status")
    peak = re.findall(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else []
    return int(peak[0]) * 1024 / 1e9 if peak else ""


def size_in_bytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


@functools.cache
def bandwidth_probe(quick: bool) -> Stepper:
    """`x += y` on arrays far larger than any cache. It moves three times its `held_bytes`."""
    x = jnp.ones(2**10 if quick else 2**25)
    return Stepper(lambda y, state, x: (state, x + y), x, (), x)
