"""Steps on meshes, at a language model's shapes. It compiles them and runs nothing."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import NamedSharding, P

import sgdx
from experiments.benchmark import contenders, h100, hlo
from experiments.benchmark.steps import Row


class Decoder(NamedTuple):
    layers: int
    width: int
    keys: int
    hidden: int


LLAMA_3_8B = Decoder(32, 4096, 1024, 14336)


class Case(NamedTuple):
    step: str
    device: str
    mesh: tuple[int, ...]  # FSDP, and any tensor parallelism
    layers: int = LLAMA_3_8B.layers
    is_scanned: bool = True


CASES = (
    Case("adamw", "H100", (8, 8)),
    Case("adamw", "H100", (8,), 8, is_scanned=False),
    *(Case("muon", "H100", mesh) for mesh in [(1,), (8,), (4, 2), (8, 8)]),
    Case("muon", "H100", (4, 2), 9),
    Case("muon", "H100", (4, 2), 4, is_scanned=False),
    Case("adamw", "CPU", (8,), 8, is_scanned=False),
    Case("muon", "CPU", (8, 8)),
)


class Cost(NamedTuple):
    """Bytes for each weight of a device's share, and the seconds to trace and compile."""

    held: float
    temporaries: float
    sent: float
    seconds: float


def weights(model: Decoder, mesh: jax.sharding.Mesh, is_scanned: bool = True) -> Any:
    """The blocks' matrices in bfloat16, split as Megatron splits them and then by FSDP."""
    tensor = "tensor" if "tensor" in mesh.shape else None
    layers, width, keys, hidden = model
    stack = (layers,) if is_scanned else ()

    def matrix(inputs: int, outputs: int, *spec: str | None) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, P(*[None] * len(stack), *spec))
        return jax.ShapeDtypeStruct((*stack, inputs, outputs), "bfloat16", sharding=sharding)

    first = {"q": width, "k": keys, "v": keys, "gate": hidden, "up": hidden}
    block = {name: matrix(width, outputs, "fsdp", tensor) for name, outputs in first.items()}
    block["out"] = matrix(width, width, tensor, "fsdp")
    block["down"] = matrix(hidden, width, tensor, "fsdp")
    return block if is_scanned else [block] * layers


def optimizer(name: str, library: Any) -> Any:
    if name == "adamw":
        return library.adamw(contenders.RATE)
    if library is sgdx:
        return getattr(sgdx, name)(contenders.RATE, plan={"*": sgdx.Matrix()})
    numbers = optax.contrib.MuonDimensionNumbers(-2, -1)
    return optax.contrib.muon(
        contenders.RATE, muon_weight_dimension_numbers=lambda w: jax.tree.map(lambda _: numbers, w)
    )


def measure(opt: Any, params: Any) -> Cost:
    """optax's optimizers get float32 master weights, which count as state."""
    steps = []

    def init(params: Any) -> Any:
        is_ours = isinstance(opt, sgdx.Link)
        pair = (
            (opt.step, opt.init(params)) if is_ours else contenders.with_master_weights(opt, params)
        )
        steps.append(pair[0])
        return pair[1]

    placed = sgdx.state_shardings(optax.GradientTransformation(init, opt.update), params)
    state = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(init, params),
        placed,
    )
    shardings = placed, jax.tree.map(lambda w: w.sharding, params)
    step = jax.jit(steps[0], donate_argnums=(1, 2), out_shardings=shardings, keep_unused=True)
    mesh = jax.tree.leaves(params)[0].sharding.mesh
    start = time.process_time()
    program: Any
    if mesh.devices.flat[0].platform == "cpu":
        program = step.lower(params, state, params).compile()
    else:
        program = h100.compile_for_h100(step, params, state, params)
    seconds = time.process_time() - start

    def elements(x: jax.ShapeDtypeStruct) -> int:
        return math.prod(x.sharding.shard_shape(x.shape))

    share = sum(map(elements, jax.tree.leaves(params)))
    return Cost(
        sum(elements(x) * x.dtype.itemsize for x in jax.tree.leaves(state)) / share,
        program.memory_analysis().temp_size_in_bytes / share,
        hlo.sent(program.as_text(), mesh.size) / share,
        seconds,
    )


def mesh_for(case: Case) -> jax.sharding.Mesh | None:
    """None if too few CPU devices are simulated."""
    sizes = dict(zip(("fsdp", "tensor"), case.mesh, strict=False))
    if case.device == "H100":
        return h100.mesh_of(**sizes)
    cpus, count = jax.devices("cpu"), math.prod(case.mesh)
    if len(cpus) < count:
        return None
    return jax.sharding.Mesh(np.reshape(cpus[:count], case.mesh), tuple(sizes))


def meshes(options: Namespace) -> Iterator[Row]:
    """Compiled, not run: Llama-3-8B's blocks. Bytes a weight, sgdx / optax.

    The rows for CPUs need JAX_NUM_CPU_DEVICES=64.
    """
    small = Decoder(1, 64, 16, 224)
    for case in CASES:
        if (mesh := mesh_for(case)) is None:
            continue
        # Neither library should pay for loading the compiler.
        measure(optax.sgd(1.0), weights(small, mesh))
        model = (small if options.quick else LLAMA_3_8B)._replace(layers=case.layers)
        params = weights(model, mesh, case.is_scanned)
        costs = [measure(optimizer(case.step, library), params) for library in (sgdx, optax)]
        columns = "state", "temporaries", "sent", "CPU seconds to compile"
        yield {
            "step": case.step,
            "layers": f"{case.layers} {'scanned' if case.is_scanned else 'unscanned'}",
            "mesh": f"{' x '.join(map(str, case.mesh))} {case.device}",
        } | {
            column: f"{ours:.1f} / {theirs:.1f}"
            for column, ours, theirs in zip(columns, *costs, strict=True)
        }
