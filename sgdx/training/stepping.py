"""What training needs from an optimizer: a step, the weights to evaluate, and its rate."""

import inspect
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx._trees import PyTree
from sgdx.links.foreign import Transformation, as_link
from sgdx.state.format import PlateauState
from sgdx.training.model import ARGUMENT_ORDER

T = TypeVar("T")
Transformation = Transformation  # the name that `sgdx.theory` imports


def check_optimizer(optimizer: Transformation, by_rows: bool = False) -> None:
    try:
        as_link(optimizer)
    except TypeError as error:
        error.add_note(f"That was passed as the optimizer. The {ARGUMENT_ORDER}")
        raise
    if by_rows and not hasattr(optimizer, "step"):
        raise TypeError(
            "tables= needs an optimizer with step(..., rows=): one of sgdx's, or an sgdx.chain"
        )


def check_state(state: PyTree, fresh: PyTree) -> None:
    """Raise unless a user's state has the structure of a fresh one."""
    given: object = jax.tree.structure(state)
    expected = jax.tree.structure(fresh)
    if given != expected:
        raise ValueError(
            "the state does not fit this optimizer and the floating-point leaves of params: "
            f"it is {given!s:.1000}, and they need {expected!s:.1000}. sgdx.convert_state takes "
            "over a state from another optimizer or an earlier release"
        )


def find(state: PyTree, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """The states of that class anywhere in `state`, apart from those nested in one another."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def replace_each(state: PyTree, kind: type[T] | tuple[type[T], ...], new: Iterable[T]) -> PyTree:
    """`state`, with `new` in place of the states that `find` gives."""
    new = iter(new)
    return jax.tree.map(
        lambda node: next(new) if isinstance(node, kind) else node,
        state,
        is_leaf=lambda node: isinstance(node, kind),
    )


def take_step(
    optimizer: Transformation, grads: PyTree, state: PyTree, weights: PyTree, **extras: object
) -> tuple[PyTree, PyTree]:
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


def eval_params(optimizer: Transformation, state: PyTree, weights: PyTree) -> PyTree:
    """The weights to predict with. Raises if an optax wrapper hides them."""
    if hasattr(optimizer, "eval_params"):
        return optimizer.eval_params(state, weights)
    return as_link(optimizer).eval_params(state, weights)


def plateau_missed_metric(old_state: PyTree, new_state: PyTree) -> Array:
    """Whether `on_plateau` is in use and a step did not reach it, as when it only accumulated."""
    pairs = list(zip(find(old_state, PlateauState), find(new_state, PlateauState), strict=True))
    unchanged = [old.observed == new.observed for old, new in pairs]
    return jnp.all(jnp.array(unchanged, bool)) & bool(pairs)


def plateau_maximises(first_state: PyTree) -> list[Array]:
    """Whether each `on_plateau` has mode="max", in which case its best value starts at −inf."""
    return [plateau.best < 0 for plateau in find(first_state, PlateauState)]


def learning_rate(state: PyTree) -> dict[str, Array]:
    """The history's entry for the rate, if the state has exactly one."""
    for name in ("last_rate", "learning_rate"):  # sgdx's, and that of optax.inject_hyperparams
        rates = optax.tree.get_all_with_path(state, name, lambda _, x: getattr(x, "ndim", 1) == 0)
        if len(rates) == 1:
            return {"learning_rate": jnp.asarray(rates[0][1], float)}
    return {}


def _accepted(function: Callable[..., object], extras: dict[str, object]) -> dict[str, object]:
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return extras
    return {name: value for name, value in extras.items() if name in parameters}
