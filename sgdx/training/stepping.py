"""One step of any optax-style optimizer, with the extra arguments that it needs."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdx.state.format import PlateauState


class Carry(NamedTuple):
    weights: Any
    state: Any
    metric: jax.Array  # waiting for the next update; NaN once delivered


def find(state: Any, kind: type) -> list[Any]:
    """The states of that kind anywhere in `state`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must have init and update, as sgdx.adam(1e-3) has; got {optimizer!r:.80}. "
            "The order of the arguments is loss, params, data, optimizer"
        )


def eval_params(optimizer: Any, state: Any, weights: Any) -> Any:
    return optimizer.eval_params(state, weights) if hasattr(optimizer, "eval_params") else weights


def take_step(
    optimizer: Any, grads: Any, carry: Carry, value: jax.Array, value_fn: Callable[[Any], Any]
) -> Carry:
    """The carry after one update.

    `value=` means two things. Polyak steps and line searches cannot run without it, and want the
    batch's loss. To the plateau rule it is optional, and is the monitored metric (NaN for none).
    """
    weights, state, metric = carry
    delivered = jnp.full_like(metric, jnp.nan)
    if hasattr(optimizer, "step"):
        extras = _accepted(optimizer.step, {"value": metric})
        state, weights = optimizer.step(grads, state, weights, **extras)
        return Carry(weights, state, delivered)
    if find(state, optax.contrib.ReduceLROnPlateauState):
        raise ValueError(
            "optax.contrib.reduce_on_plateau counts every step as an evaluation, so it cannot "
            "follow a metric that comes once an epoch; use sgdx.schedules.on_plateau"
        )
    needs_loss = _needs_loss(optimizer, grads, state, weights)
    extras = {"grad": grads, "value_fn": value_fn} if needs_loss else {}

    def update(value: jax.Array) -> Any:
        keywords = _accepted(optimizer.update, extras | {"value": value})
        return optimizer.update(grads, state, weights, **keywords)

    if needs_loss and _feeds_plateau(lambda value: update(value)[1], value):
        raise ValueError(
            "this optimizer needs the batch's loss as value=, and its plateau rule needs the "
            "monitored metric there; use one of the two"
        )
    updates, new_state = update(value if needs_loss else metric)
    # MultiSteps discards what its inner optimizer has seen, except when it emits an update.
    accumulating = find(new_state, optax.MultiStepsState)
    if accumulating and _feeds_plateau(lambda v: find(update(v)[1], optax.MultiStepsState), metric):
        delivered = jnp.where(accumulating[0].mini_step == 0, delivered, metric)
    return Carry(optax.apply_updates(weights, updates), new_state, delivered)


def _feeds_plateau(state_after: Callable[[jax.Array], Any], value: jax.Array) -> bool:
    """Whether a plateau rule's state depends on the value. Each sgdx state has one, used or not."""
    if not find(jax.eval_shape(state_after, value), PlateauState):
        return False
    unmapped = jax.vmap(lambda value: find(state_after(value), PlateauState), out_axes=None)
    try:
        jax.eval_shape(unmapped, jnp.stack([value, value]))
    except ValueError:  # vmap refuses out_axes=None for an output that varies
        return True
    return False


def _needs_loss(optimizer: Any, *arguments: Any) -> bool:
    # A chain hides its links' signatures, so the only way to know is to call it.
    try:
        jax.eval_shape(lambda: optimizer.update(*arguments))
    except TypeError as error:
        if "'value'" not in str(error):
            raise
        return True
    return False


def _accepted(function: Callable[..., Any], extras: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return extras
    return {name: value for name, value in extras.items() if name in parameters}
