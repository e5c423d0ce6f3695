"""What XLA would launch on an H100. It compiles without a GPU and runs nothing, so has no times."""

import functools
import math
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from jax._src import xla_bridge
from jax.sharding import AxisType

import sgdx
from experiments.benchmark import contenders, hlo, workloads
from experiments.benchmark.recipes import ACCUMULATED, recipe
from experiments.benchmark.steps import DTYPES, Row

_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  driver_version: "13.0.0"
  runtime_version: "12.8.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
_OPTIONS: dict[str, Any] = {
    # Autotuning would need the card.
    "xla_gpu_autotune_level": 0,
    # As by default, whatever XLA_FLAGS says.
    "xla_gpu_deterministic_ops": False,
    "xla_gpu_cuda_data_dir": f"{sysconfig.get_path('purelib')}/nvidia/cuda_nvcc",
}


@functools.cache
def mesh_of(kind: AxisType = AxisType.Auto, **sizes: int) -> jax.sharding.Mesh:
    """H100s to compile for, as in `mesh_of(fsdp=4, tensor=2)`."""
    jax.devices()  # loads the plugins
    describe: Any = xla_bridge._topology_factories["cuda"]
    topology = describe("", target_config=_TARGET, topology=f"1x1x{math.prod(sizes.values())}")
    devices = np.reshape(topology._make_compile_only_devices(), [*sizes.values()])
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def compile_for_h100(jitted: Any, *arguments: Any) -> Any:
    # The matrix rules batch and iterate differently on a CPU.
    with mock.patch("jax.default_backend", lambda: "gpu"):
        return jitted.lower(*arguments).compile(_OPTIONS)


def compiled(step: Callable[..., Any], inputs: Any, state: Any, params: Any) -> Any:
    """`step(inputs, state, params)` on one H100, donated. Shapes will do for the arguments."""
    sharding = jax.NamedSharding(mesh_of(x=1), jax.P())
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), (inputs, state, params)
    )
    return compile_for_h100(jax.jit(step, donate_argnums=(1, 2), keep_unused=True), *arguments)


# Each takes sgdx or optax. A step is counted at its busiest, but "accumulating" at its idlest.
RECIPES: dict[str, Callable[[Any], Any]] = {
    "adam": lambda library: library.adam(contenders.RATE),
    "clipped adamw": functools.partial(recipe, is_whole=False),
    "whole recipe": functools.partial(recipe, is_whole=True),
    "accumulating": lambda library: library.MultiSteps(recipe(library, False), ACCUMULATED),
    "rows": lambda library: library.adam(contenders.RATE),
    "muon": lambda library: (sgdx if library is sgdx else optax.contrib).muon(contenders.RATE),
}


def weights(name: str, dtype: str, quick: bool) -> Any:
    tree = workloads.TINY if quick else workloads.TRANSFORMER
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, dtype),
        # The two libraries' Muons would treat the embeddings differently.
        {"rows": (10**6, 64), "muon": tree["blocks"]}.get(name, tree),
        is_leaf=lambda x: isinstance(x, tuple),
    )


def measure(name: str, library: Any, params: Any) -> tuple[hlo.Work, int]:
    """A step's work, and its bytes of temporaries."""
    optimizer, steps = RECIPES[name](library), []

    def start(params: Any) -> Any:
        if library is sgdx:
            step, state = optimizer.step, optimizer.init(params)
        else:
            step, state = contenders.with_master_weights(optimizer, params)
        steps.append(step)
        return state

    state = jax.eval_shape(start, params)
    step, inputs = steps[0], params
    if name == "rows":
        step = (contenders.by_rows if library is sgdx else contenders.densely)(step)
        inputs = jax.ShapeDtypeStruct((4096, 64), params.dtype), np.zeros(4096, np.int32)
    program = compiled(step, inputs, state, params)
    work = hlo.work(program.as_text(), min if name == "accumulating" else max)
    return work, program.memory_analysis().temp_size_in_bytes


def h100(options: Namespace) -> Iterator[Row]:
    """Compiled for an H100, not run: the transformer, and 4,096 rows of 1M. sgdx / optax."""
    for dtype in options.dtypes or DTYPES[:2]:
        for name in RECIPES:
            params = weights(name, dtype, options.quick)
            count = sum(math.prod(w.shape) for w in jax.tree.leaves(params))
            (ours, our_spare), (theirs, their_spare) = (
                measure(name, library, params) for library in (sgdx, optax)
            )
            yield {
                "weights": dtype,
                "step": name,
                "kernels": f"{ours.kernels} / {theirs.kernels}",
                "loops": f"{ours.loops} / {theirs.loops}",
                "bytes moved a weight": f"{ours.moved / count:.1f} / {theirs.moved / count:.1f}",
                "% of optax's": 100 * ours.moved / theirs.moved,
                "temp MB": f"{our_spare / 1e6:.1f} / {their_spare / 1e6:.1f}",
            }
