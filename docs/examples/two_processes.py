"""Train one sharded model from two processes. Start this file twice, with ranks 0 and 1."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import sgdx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rank", type=int, choices=[0, 1])
parser.add_argument("--port", type=int, default=29500)
options = parser.parse_args()

address = f"127.0.0.1:{options.port}"
jax.distributed.initialize(address, 2, options.rank, coordinator_bind_address=address)
mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
by_rows = jax.NamedSharding(mesh, jax.P("x"))

# Each process holds half of the examples and half of the weights.
own_examples = np.random.default_rng(options.rank).standard_normal((128, 16), np.float32)
x = jax.make_array_from_process_local_data(by_rows, own_examples)
w = jax.make_array_from_process_local_data(by_rows, np.zeros(8, jnp.bfloat16))
opt = sgdx.adam(0.05)


def loss(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.mean((x @ w.astype(float) - x.sum(axis=1)) ** 2)


@jax.jit(donate_argnums=(0, 1))
def train(state: sgdx.State, w: jax.Array, x: jax.Array) -> tuple[sgdx.State, jax.Array]:
    return opt.step(jax.grad(loss)(w, x), state, w)


state = jax.jit(opt.init)(w)
for _ in range(200):
    state, w = jax.block_until_ready(train(state, w, x))
held = state.moments["m"].addressable_data(0).size
print(f"{held} of {w.size} weights' moments are here; the loss is {jax.jit(loss)(w, x):.5f}")
