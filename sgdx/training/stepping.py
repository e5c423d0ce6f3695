"""What the loop needs from an optimizer: a step, the weights to evaluate, and its rate."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from sgdx.links.foreign import as_link
from sgdx.state.format import PlateauState


class Optimizer(Hashable, Protocol):
    """optax's interface. sgdx's `step` and `eval_params` are used where they exist."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


def find(state: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """The outermost states of that kind anywhere in `state`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def replace_each(state: Any, kind: type, new: Iterable[Any]) -> Any:
    """`state`, with `new` in place of the states that `find` gives."""
    new = iter(new)
    return jax.tree.map(
        lambda node: next(new) if isinstance(node, kind) else node,
        state,
        is_leaf=lambda node: isinstance(node, kind),
    )


def check_optimizer(optimizer: Any, by_rows: bool = False) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must have init and update, as sgdx.adam(1e-3) has; got {optimizer!r:.80}. "
            "The order of the arguments is loss, params, data, optimizer"
        )
    if by_rows and not hasattr(optimizer, "step"):
        raise TypeError(
            "tables= needs an optimizer with step(..., rows=): one of sgdx's, or an sgdx.chain"
        )


def take_step(
    optimizer: Optimizer, grads: Any, state: Any, weights: Any, **extras: Any
) -> tuple[Any, Any]:
    """The state and the weights after one update. The optimizer gets the extras that it accepts."""
    if find(state, optax.contrib.ReduceLROnPlateauState):
        raise ValueError(
            "optax.contrib.reduce_on_plateau counts every step as an evaluation, so it cannot "
            "follow a metric that comes once an epoch; use sgdx.schedules.on_plateau"
        )
    if hasattr(optimizer, "step"):
        return optimizer.step(grads, state, weights, **_accepted(optimizer.step, extras))
    updates, state = optimizer.update(grads, state, weights, **_accepted(optimizer.update, extras))
    return state, optax.apply_updates(weights, updates)


def eval_params(optimizer: Optimizer, state: Any, weights: Any) -> Any:
    """The weights to predict with. Raises if an optax wrapper hides them."""
    if hasattr(optimizer, "eval_params"):
        return optimizer.eval_params(state, weights)
    return as_link(optimizer).eval_params(state, weights)


def held_back(old_state: Any, new_state: Any) -> jax.Array:
    """Whether there is a plateau rule that saw no metric, as in a step that only accumulates."""
    pairs = list(zip(find(old_state, PlateauState), find(new_state, PlateauState), strict=True))
    unmoved = [old.observed == new.observed for old, new in pairs]
    return jnp.all(jnp.array(unmoved, bool)) & bool(pairs)


def plateau_modes(first_state: Any) -> list[jax.Array]:
    """For each plateau rule in a state that has seen nothing, whether its mode is "max"."""
    return [plateau.best < 0 for plateau in find(first_state, PlateauState)]


def learning_rate(state: Any) -> dict[str, jax.Array]:
    """The history's entry for the rate, if the state has exactly one."""
    for name in ("last_rate", "learning_rate"):  # sgdx's, and that of optax.inject_hyperparams
        rates = optax.tree.get_all_with_path(state, name, lambda _, x: getattr(x, "ndim", 1) == 0)
        if len(rates) == 1:
            return {"learning_rate": jnp.asarray(rates[0][1], float)}
    return {}


def _accepted(function: Callable[..., Any], extras: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return extras
    return {name: value for name, value in extras.items() if name in parameters}
