"""An optimizer's state. Users save it, so its layout is a stored format: see docs/state.md."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx._trees import PyTree


class PlateauState(NamedTuple):
    """What the plateau rule has seen. `observed` counts the metrics that it has taken in."""

    scale: Array
    best: Array
    failures: Array
    cooldown_left: Array
    observed: Array


class _Fields(NamedTuple):
    count: Array  # type: ignore[assignment]
    moments: dict[str, Any]
    log_products: Array | None
    last_rate: Array | None
    plateau: PlateauState | None
    narrowest: Array
    missed: Array | None
    tallies: dict[str, Array] | None = None


class State(_Fields):
    """The state of an optimizer. A field that the optimizer has no use for is None.

    Attributes:
        count: the steps taken, an int32 that stops at its maximum.
        moments: `moments[name]` is a tree like the weights.
        log_products: for each decay rate, the logarithm of the product of its values so far.
        last_rate: the learning rate last used; also readable as `learning_rate`.
        plateau: what `schedules.on_plateau` has seen.
        narrowest: a zero of the narrowest weight's type, for `update` to tell if it must round.
        missed: for torch's optimizers, the steps at which each leaf had no gradient.
        tallies: scalars that the rule keeps for the whole model, such as Schedule-Free's.
    """

    # On the result of `init` alone, the optimizer that made it. optax's wrappers hide what they
    # wrap, so `convert_state` has no other way to find it. It is no field, and is never saved.
    made_by: object = None

    def __getstate__(self) -> None:
        return None

    @property
    def learning_rate(self) -> Array | None:
        # Not a field: `optax.tree.set` would find it, and setting it would change nothing.
        return self.last_rate


class IterateState(State):
    """The state of a rule whose weights to evaluate are not those that it steps."""

    __slots__ = ()


def records(state: PyTree) -> Iterator[Any]:
    """Every NamedTuple in a state, outermost first, without searching an optimizer's moments."""
    if isinstance(state, tuple) and hasattr(state, "_fields"):
        yield state
    if isinstance(state, State):
        yield from records(state.plateau)
    elif isinstance(state, tuple | list | dict):
        for part in state.values() if isinstance(state, dict) else state:
            yield from records(part)


def zeros_like(w: Any, dtype: np.dtype, shape: tuple[int, ...] | None = None) -> Array:
    """Zeros, placed like a weight, a `ShapeDtypeStruct` or a Ref if they have its shape."""
    if shape is not None and shape != np.shape(w):
        return jnp.zeros(shape, dtype)
    if isinstance(w, jax.Ref):
        w = w[...]
    if isinstance(w, jax.core.Tracer) and jax.typeof(w).memory_space == jax.memory.Space.Device:
        # Under `jit`, `jnp.zeros_like` would be replicated. These zeros are sharded like `w`.
        # Without the barrier, XLA for GPUs would fold the select before it spreads shardings.
        return jnp.where(jax.lax.optimization_barrier(np.False_), w, 0).real.astype(dtype)
    if isinstance(w, jax.ShapeDtypeStruct):
        return jnp.zeros(w.shape, dtype, device=w.sharding)
    if isinstance(w, jax.Array) and jax.typeof(w).memory_space != jax.memory.Space.Device:
        where = jax.memory.Space.Host if isinstance(w, jax.core.Tracer) else w.sharding
        return jax.device_put(jnp.zeros(w.shape, dtype), where)
    return jnp.zeros_like(w, dtype)
