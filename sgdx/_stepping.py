"""One step of any optax-style optimizer, with the extra arguments that it needs."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax


def holds(state: Any, kind: type) -> bool:
    """Whether a state of that kind is anywhere in `state`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def check_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must have init and update, as sgdx.adam(1e-3) has; got {optimizer!r:.80}. "
            "The order of the arguments is loss, params, data, optimizer"
        )


def eval_params(optimizer: Any, state: Any, weights: Any) -> Any:
    return optimizer.eval_params(state, weights) if hasattr(optimizer, "eval_params") else weights


def take_step(
    optimizer: Any,
    grads: Any,
    state: Any,
    weights: Any,
    metric: jax.Array,
    value: jax.Array,
    value_fn: Callable[[Any], jax.Array],
) -> tuple[Any, Any]:
    """The next state and weights.

    `value=` means two things. Polyak steps and line searches cannot run without it, and want the
    batch's loss. To the plateau rule it is optional, and is the monitored metric (NaN for none).
    """
    if holds(state, optax.contrib.ReduceLROnPlateauState):
        raise ValueError(
            "optax.contrib.reduce_on_plateau counts every step as an evaluation, so it cannot "
            "follow a metric that comes once an epoch; use sgdx.schedules.on_plateau"
        )
    extras: dict[str, Any] = {"value": metric}
    if _needs_loss(optimizer, grads, state, weights):
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
    if hasattr(optimizer, "step"):
        return optimizer.step(grads, state, weights, **_accepted(optimizer.step, extras))
    updates, state = optimizer.update(grads, state, weights, **_accepted(optimizer.update, extras))
    return state, optax.apply_updates(weights, updates)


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
