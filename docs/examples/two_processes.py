"""Train one sharded model from two processes. Start this file twice, with ranks 0 and 1."""

import argparse
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import sgdx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rank", type=int, choices=[0, 1])
parser.add_argument("--port", type=int, default=29500)
options = parser.parse_args()

address = f"127.0.0.1:{options.port}"
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=options.rank,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
# Each process holds half of the weights, and of the optimizer's moments.
w = jax.device_put(np.zeros(16, np.float32), jax.NamedSharding(mesh, jax.P("x")))


def shares(rank: int) -> Iterator[np.ndarray]:
    """One process's half of each batch of 64 examples."""
    rng = np.random.default_rng(rank)
    while True:
        yield rng.standard_normal((32, 16), np.float32)


def loss(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.mean((x @ w - x.sum(axis=1)) ** 2)


result = sgdx.fit(loss, w, shares(options.rank), sgdx.adam(0.1), steps=80, record_every=20)
held = result.state.moments["m"].addressable_data(0).size
print(f"{held} of {w.size} weights' moments are here; the loss is {result.history['loss'][-1]:.5f}")
