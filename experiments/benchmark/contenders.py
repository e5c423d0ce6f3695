"""Each library at its best, as `step(grads, state, params) -> (state, params)` and a state."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx

RATE = 1e-4
Contender = tuple[Callable[..., Any], Any]

# For each rule: optax's optimizer, and the name and fastest settings of torch's.
_PEERS: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "sgd": (optax.sgd, "SGD", {"fused": True}),
    "momentum": (
        functools.partial(optax.sgd, momentum=0.9),
        "SGD",
        {"fused": True, "momentum": 0.9},
    ),
    "nesterov": (
        functools.partial(optax.sgd, momentum=0.9, nesterov=True),
        "SGD",
        {"fused": True, "momentum": 0.9, "nesterov": True},
    ),
    "adagrad": (optax.adagrad, "Adagrad", {"fused": True}),
    "adadelta": (optax.adadelta, "Adadelta", {}),
    "rmsprop": (optax.rmsprop, "RMSprop", {}),
    "adam": (optax.adam, "Adam", {"fused": True}),
    "adamax": (optax.adamax, "Adamax", {}),
    "nadam": (optax.nadam, "NAdam", {}),
}
RULES = tuple(_PEERS)
HAS_TORCH = importlib.util.find_spec("torch") is not None


def optax_rule(rule: str, rate: Any = RATE) -> Any:
    return _PEERS[rule][0](rate)


def by_update(optimizer: Any, params: Any) -> Contender:
    def step(grads: Any, state: Any, params: Any) -> Any:
        updates, state = optimizer.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    return step, optimizer.init(params)


def ours(rule: str, params: Any, interface: str = "step", precision: str = "auto") -> Contender:
    optimizer = getattr(sgdx, rule)(RATE, state_precision=precision)
    if interface == "update":
        return by_update(optimizer, params)
    return optimizer.step, optimizer.init(params)


def theirs(rule: str, params: Any, rate: Any = RATE) -> Contender:
    return with_master_weights(optax_rule(rule, rate), params)


def with_master_weights(optimizer: Any, params: Any) -> Contender:
    """optax; for 16-bit weights with a float32 master copy, without which it loses small steps."""
    dtype = jax.tree.leaves(params)[0].dtype
    master = optax.tree.cast(params, jnp.float32)
    step_master, state = by_update(optimizer, master)
    if dtype == jnp.float32:
        return step_master, state

    def step(grads: Any, state: Any, params: Any) -> Any:
        state = step_master(optax.tree.cast(grads, jnp.float32), *state)
        return state, optax.tree.cast(state[1], dtype)

    return step, (state, master)


def by_rows(step: Callable[..., Any]) -> Callable[..., Any]:
    """An sgdx step whose gradient is `(rows, ids)`."""
    return lambda inputs, state, table: step(inputs[0], state, table, rows=inputs[1])


def densely(step: Callable[..., Any]) -> Callable[..., Any]:
    """The same for optax, which needs a dense gradient."""
    return lambda inputs, state, table: step(
        jnp.zeros(table.shape).at[inputs[1]].add(inputs[0].astype(float)), state, table
    )


def to_torch(x: jax.Array) -> Any:
    torch = importlib.import_module("torch")
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    wide = np.array(x, np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype)
    return torch.from_numpy(wide).to(device, getattr(torch, x.dtype.name))


def _blocking(optimizer: Any, weight: Any) -> Callable[[], Any]:
    """Reading one element waits for the device."""
    return lambda: (optimizer.step(), weight.detach().view(-1)[0].item())


def torch_step(rule: str, grads: Any, params: Any) -> Callable[[], Any]:
    """torch on the weights as they are: in 16 bits it rounds to nearest and loses small steps."""
    weights = [to_torch(w) for w in jax.tree.leaves(params)]
    for w, g in zip(weights, jax.tree.leaves(grads), strict=True):
        w.grad = to_torch(g)
    _, name, settings = _PEERS[rule]
    if name == "SGD" and weights[0].element_size() == 2 and weights[0].is_cpu:
        # In torch 2.13 this fused kernel leaves most 16-bit weights as they were.
        settings = settings | {"fused": False}
    if name == "Adagrad" and not weights[0].is_cpu:
        # torch 2.11 fuses Adagrad on a CPU only.
        settings = {"foreach": True}
    optimizer = getattr(importlib.import_module("torch.optim"), name)(weights, RATE, **settings)
    return _blocking(optimizer, weights[-1])


def torch_sparse_adam(rows: jax.Array, ids: jax.Array, table: jax.Array) -> Callable[[], Any]:
    torch = importlib.import_module("torch")
    weight = to_torch(table)
    weight.grad = torch.sparse_coo_tensor(
        to_torch(ids).long()[None], to_torch(rows), table.shape, check_invariants=False
    )
    return _blocking(torch.optim.SparseAdam([weight], RATE), weight)
