"""The host's side of a run: checks, placing arrays, the progress bar and the history."""

import functools
import inspect
import numbers
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from tqdm import tqdm

from sgdx.training.batches import Batches, count_examples, mesh_sharding
from sgdx.training.loop import MAX_RECORDS, Loop, Metrics, takes_key
from sgdx.training.skeleton import Skeleton
from sgdx.training.stepping import Carry

History = dict[str, np.ndarray]

# Long enough to hide the cost of a call, short enough for the bar and for Ctrl-C.
_SECONDS_PER_CALL = 0.5


def make_loop(
    loss: Callable[..., Any],
    skeleton: Skeleton,
    batches: Batches,
    validation: Any,
    metrics: Metrics | None,
    monitor: str | None,
) -> Loop:
    if validation is not None:
        count_examples("validation", validation)
        key = inspect.signature(loss).parameters.get("key")
        if key is not None and key.default is key.empty:
            raise TypeError(
                "validation calls loss without a key: write loss(params, batch, key=None), "
                "and skip dropout when key is None"
            )
    if metrics is not None and not callable(metrics):
        raise TypeError(f"metrics must be a function (params, batch) -> dict, got {metrics!r}")
    monitor = monitor or ("loss" if validation is None else "val_loss")
    return Loop(hashable(loss), hashable(metrics), monitor, batches, skeleton)


def check_loss(loss: Any) -> None:
    if not callable(loss):
        raise TypeError(
            f"loss must be a function, got {loss!r:.80}. The order of the arguments is "
            "loss, params, data, optimizer"
        )
    signature = inspect.signature(loss)
    try:
        signature.bind("params", "batch", **({"key": None} if takes_key(loss) else {}))
        # An optional key under another name would get no key, and train without its dropout.
        optional = [name for name, p in signature.parameters.items() if p.default is None]
        fits = takes_key(loss) or not any(re.search("rng|_key$", name) for name in optional)
    except TypeError:
        fits = False
    if not fits:
        raise TypeError(
            "loss must take (params, batch), or (params, batch, key) for dropout, where the name "
            f"`key` matters and batch is shaped like data; it takes {signature}"
        )


def hashable(function: Any) -> Any:
    """The function, hashed by identity if it cannot be by value (a module that holds arrays)."""
    return (
        function
        if isinstance(function, type(None) | type(hashable))
        else functools.partial(function)
    )


def as_keys(key: Any, needed: bool) -> jax.Array:
    """Typed keys from seeds, typed keys or `jax.random.PRNGKey`s."""
    if key is None and needed:
        raise ValueError("mini-batches and dropout are random: pass key=jax.random.key(0)")
    if key is None or isinstance(key, numbers.Integral):
        return jax.random.key(int(key or 0))
    if isinstance(key, list | tuple | range) and len(key):
        key = jnp.asarray(key)
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            return jnp.asarray(key)
        if key.dtype == np.uint32:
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


def progress_bar(steps: int, show: bool) -> tqdm:
    return tqdm(total=steps, unit="step", disable=not show, delay=1, leave=False)


def run(
    advance: Callable[[Carry, int, int], tuple[Carry, Any]],
    carry: Carry,
    batches: Batches,
    epochs: range,
    bar: tqdm,
) -> tuple[Carry, History, np.ndarray]:
    """Train until the end, or until every run in `carry` has diverged.

    Gives the carry, the history (NaN from a divergence on) and each run's step of divergence or 0.
    """
    records = np.arange(epochs.start * batches.records, epochs.stop * batches.records)
    infinite_at_start = _count_not_finite(carry)
    pieces, done, count = [], 0, min(1, len(records))
    diverged_at = np.zeros(carry.metric.shape, np.int64)
    while True:
        started = time.perf_counter()
        carry, rows = advance(carry, epochs.start * batches.records + done, count)
        rows = {name: np.asarray(row)[..., :count] for name, row in rows.items()}
        bad = rows.pop("bad_step")
        if bad.any():
            steps = records[done : done + count] // batches.records * batches.steps + bad
            first = np.take_along_axis(steps, np.argmax(bad > 0, -1)[..., None], -1)[..., 0]
            diverged_at = np.where((diverged_at == 0) & bad.any(-1), first, diverged_at)
        pieces.append(rows)
        done += count
        if done == len(records) or diverged_at.all():
            break
        bar.set_postfix(loss=f"{np.fmin.reduce(rows['loss'][..., -1], None):.4g}", refresh=False)
        ends = batches.steps_before(records[[done - count, done]])
        bar.update(int(ends[1] - ends[0]) * diverged_at.size)
        in_time = int(count * _SECONDS_PER_CALL / (time.perf_counter() - started))
        count = min(max(in_time, 1), MAX_RECORDS, len(records) - done)
    # No loss comes after the last update to show that it went wrong.
    broken = (diverged_at == 0) & (_count_not_finite(carry) > infinite_at_start)
    diverged_at = np.where(broken, epochs.stop * batches.steps, diverged_at)
    return carry, _history(pieces, batches.steps_before(records + 1), diverged_at), diverged_at


def _history(pieces: list[History], steps: np.ndarray, diverged_at: np.ndarray) -> History:
    lost = (diverged_at[..., None] > 0) & (steps >= diverged_at[..., None])
    history = {"step": steps}
    for name in pieces[0]:
        rows = np.concatenate([piece[name] for piece in pieces], axis=-1)
        history[name] = np.full(lost.shape, np.nan, rows.dtype)
        history[name][..., : rows.shape[-1]] = rows
        history[name][lost] = np.nan
    return history


def _count_not_finite(carry: Carry) -> np.ndarray:
    # A count and not a flag: a model may hold infinities on purpose, as in an attention mask.
    return np.asarray(_count_on_device(carry.weights, carry.metric.ndim))


@functools.partial(jax.jit, static_argnums=1)
def _count_on_device(weights: Any, runs: int) -> Any:
    leaves = jax.tree.leaves(weights)
    return sum(jnp.sum(~jnp.isfinite(x), axis=tuple(range(runs, x.ndim))) for x in leaves)
