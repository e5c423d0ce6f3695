"""Steps on meshes of H100s, at a language model's shapes. It compiles them and runs nothing."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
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
MESHES = ({"fsdp": 1}, {"fsdp": 8}, {"fsdp": 4, "tensor": 2}, {"fsdp": 8, "tensor": 8})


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
    start = time.process_time()
    program = h100.compile_for_h100(step, params, state, params)
    seconds = time.process_time() - start

    def elements(x: jax.ShapeDtypeStruct) -> int:
        return math.prod(x.sharding.shard_shape(x.shape))

    leaves = jax.tree.leaves(params)
    share = sum(map(elements, leaves))
    return Cost(
        sum(elements(x) * x.dtype.itemsize for x in jax.tree.leaves(state)) / share,
        program.memory_analysis().temp_size_in_bytes / share,
        hlo.sent(program.as_text(), leaves[0].sharding.mesh.size) / share,
        seconds,
    )


def meshes(options: Namespace) -> Iterator[Row]:
    """Compiled for H100s, not run: Llama-3-8B's scanned blocks. Bytes a weight, sgdx / optax."""
    model = Decoder(8, 64, 16, 224) if options.quick else LLAMA_3_8B
    for name in "adamw", "muon":
        for sizes in MESHES:
            params = weights(model, h100.mesh_of(**sizes))
            costs = [measure(optimizer(name, library), params) for library in (sgdx, optax)]
            columns = "state", "temporaries", "sent", "CPU seconds to compile"
            yield {"step": name, "mesh": " x ".join(map(str, sizes.values()))} | {
                column: f"{ours:.1f} / {theirs:.1f}"
                for column, ours, theirs in zip(columns, *costs, strict=True)
            }
