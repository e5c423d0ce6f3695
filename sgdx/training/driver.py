"""The host's work that `fit` and `sweep` share: checks, keys, and placing and copying arrays."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from sgdx._trees import Static, is_trainable
from sgdx.training import stream
from sgdx.training.batches import check_integers, count_examples, mesh_sharding
from sgdx.training.loop import Loop
from sgdx.training.objective import Metrics, Model, Objective, check_functions
from sgdx.training.skeleton import refuse_stranded_state, split

Mode = Literal["min", "max"]


def prepare(
    loss: Callable[..., Any],
    params: Any,
    model_state: Any,
    tables: Any,
    validation: Any,
    metrics: Metrics | None,
    monitor: str | None,
    stopping: bool = False,
) -> tuple[Loop, Model]:
    """The static part of a run and the model's arrays, from checked arguments."""
    takes_key = check_functions(loss, metrics, model_state is not None, validation is not None)
    weights, fixed, skeleton = split(params)
    refuse_stranded_state(fixed)
    if isinstance(validation, Iterator):
        raise TypeError(
            "validation is read at every record, and an iterator can be read only once; pass "
            "arrays, or a loader that can start again"
        )
    if validation is not None and not stream.is_stream(validation):
        count_examples("validation", validation)
    for name, tree in {
        "params": fixed,
        "model_state": model_state,
        "validation": validation,
    }.items():
        check_integers(name, tree)
    key = inspect.signature(loss).parameters.get("key")
    needs_key = key is not None and key.default is key.empty
    objective = Objective(hashable(loss), hashable(metrics), takes_key, skeleton, needs_key)
    monitor = monitor or ("loss" if validation is None else "val_loss")
    on_training = stopping and not monitor.startswith("val_")
    loop = Loop(objective, monitor, None if tables is None else Static(tables), on_training)
    return loop, Model(weights, fixed, model_state)


class _StaticFunction(Static):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


def hashable(function: Any) -> Any:
    """The function as a static argument, even if it is a module that holds arrays."""
    return None if function is None else _StaticFunction(function)


def maximises(monitor: str, mode: Mode | None, plateaus: list[Any], stopping: bool) -> bool:
    """Whether the monitored value should rise, given the same of each plateau rule."""
    if mode not in (None, "min", "max"):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}')
    rising = {bool(np.all(x)) for x in plateaus}
    if mode is None and monitor.endswith(("loss", "error")):
        mode = "min"
    elif mode is None and rising == {True}:  # not on_plateau's default, so the caller chose it
        mode = "max"
    elif mode is None and (rising or stopping):
        raise ValueError(
            f'should {monitor} fall or rise? Pass mode="min" or mode="max", and the same to '
            "on_plateau if you use it"
        )
    if rising - {mode == "max"}:
        raise ValueError(
            f"monitor={monitor!r} should {'rise' if mode == 'max' else 'fall'}, but on_plateau "
            f'waits for the opposite; give it mode="{mode}", or change monitor= or mode= here'
        )
    return mode == "max"


def as_keys(key: Any, needed: bool) -> jax.Array:
    """Typed keys from seeds, typed keys or `jax.random.PRNGKey`s."""
    if key is None and needed:
        raise ValueError("mini-batches and dropout are random: pass key=jax.random.key(0)")
    if key is None or isinstance(key, numbers.Integral):
        return jax.random.key(int(key or 0))
    if isinstance(key, list | tuple | range) and len(key):
        return jnp.stack([as_keys(one, needed) for one in key])
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            return jnp.asarray(key)
        if key.dtype == np.uint32 and key.shape[-1:] == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jnp.integer):
            return jax.vmap(jax.random.key)(key.ravel()).reshape(key.shape)
    raise TypeError(f"key must be a JAX random key or an integer seed, got {key!r:.60}")


def place(tree: Any) -> Any:
    """The arrays on their devices, once. Beside sharded arrays, the others are replicated."""
    leaves = jax.tree.leaves(tree)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "fit and sweep compile their own loop and cannot run under jit, vmap or grad; "
            "use sgdx.sweep for many runs at once"
        )
    meshes = [leaf.sharding.mesh for leaf in leaves if mesh_sharding(leaf)]
    everywhere = NamedSharding(meshes[0], PartitionSpec()) if meshes else None

    def put(x: Any) -> Any:
        is_placed = mesh_sharding(x) if meshes else isinstance(x, jax.Array)
        return x if is_placed else jax.device_put(x, everywhere)

    return jax.tree.map(put, tree)


@jax.jit
def own_copy(tree: Any) -> Any:
    """Buffers that we may donate, without weak types, which would cost a second compilation."""
    return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.asarray(x).dtype), tree)


def is_broken(model: Model, start: Model, run_axes: int = 0, start_axes: int = 0) -> np.ndarray:
    """For each run, whether more of the model's numbers are not finite than at the start."""
    # A count and not a flag: a model may hold infinities on purpose, as in an attention mask.
    count = np.asarray(_count_not_finite(model, run_axes))
    return count > (np.asarray(_count_not_finite(start, start_axes)) if count.any() else 0)


@functools.partial(jax.jit, static_argnums=1)
def _count_not_finite(model: Model, run_axes: int) -> Any:
    leaves = filter(is_trainable, jax.tree.leaves(model))
    return sum(jnp.sum(~jnp.isfinite(x), axis=tuple(range(run_axes, x.ndim))) for x in leaves)


def blame_validation(validation: Any, monitor: str) -> None:
    """Raise if the validation data explain why the monitored value is not finite."""
    if validation is None or not monitor.startswith("val_"):
        return
    loader = stream.is_stream(validation)
    for number, batch in enumerate(validation if loader else [validation]):
        for path, leaf in jax.tree.leaves_with_path(batch):
            leaf = np.atleast_1d(np.asarray(leaf))
            if is_trainable(leaf) and not (finite := np.isfinite(leaf)).all():
                raise ValueError(
                    f"{monitor} is not finite, and neither is row {np.argwhere(~finite)[0, 0]} of "
                    f"validation{jax.tree_util.keystr(path)}{f' in batch {number}' * loader}; "
                    "drop that row or fill it in"
                )
