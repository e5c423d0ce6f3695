"""optax's own optimizers, made right in 16 bits: float32 inside, and one rounded write."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._trees import Path, PyTree, Static
from sgdx.engine import counting
from sgdx.engine.leaf import Ending
from sgdx.engine.link import Link
from sgdx.links.foreign import Foreign, as_link, widened
from sgdx.links.rounding import RoundingState, round_stochastically

P = ParamSpec("P")


def ported(factory: Callable[P, Any], kind: type[Foreign] = Foreign) -> Callable[P, Link]:
    """One of optax's factories, with its signature and docstring, that gives a `Link`."""

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Link:
        return kind(Static(factory(*args, **kwargs)))

    return build


def wrapper(factory: Callable[P, Any]) -> Callable[P, Link]:
    """`ported`, for a factory whose updates are steps only if those of its `inner` link are."""

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Link:
        inner = as_link(args[0] if args else kwargs["inner"])
        return ported(factory, Foreign if inner.rounds else Filter)(*args, **kwargs)

    return build


class Filter(Foreign):
    """A transformation whose output is not a step, and so is not rounded against the weights."""

    @property
    def rounds(self) -> bool:
        return False


class MeasuresWeights(Foreign):
    """An optimizer that would take the rounding of 16-bit weights for their progress."""

    def start(self, params: PyTree) -> Any:
        _refuse_16_bits(
            params,
            "this optimizer sizes its steps from how far the weights have moved, which rounding "
            "would falsify. Keep the weights in float32, and cast them inside the loss",
        )
        return super().start(params)


class Reshaping(Foreign):
    """An optimizer whose gradients are not shaped like the weights. It runs before the flow."""

    def _advance(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree,
        rows: PyTree,
        keywords: Any,
        ending: Ending,
        unrounded: frozenset[Path] = frozenset(),
    ) -> tuple[Any, PyTree]:
        if rows is not None:
            raise ValueError("an optax link cannot work on some rows; pass a dense gradient")
        own, restore_counter = counting.detach(state)
        update = optax.with_extra_args_support(self.settings.value).update
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            updates, own = update(widened(grads), own, widened(params), **keywords)
        if params is not None and ending != "direction":
            seed = RoundingState(counting.noise_key(state).astype(jnp.int32))
            write = round_stochastically()._advance
            _, updates = write(updates, seed, params, None, {}, ending, unrounded)
        return restore_counter(own), updates


class ReshapingFilter(Reshaping, Filter):
    """It turns each example's gradient into one for the batch."""


def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: ArrayLike) -> PyTree:
    """step_size·new + (1 − step_size)·old, as in optax. A slow average may not be in 16 bits.

    It has no state, so there is no count from which to draw new rounding noise at each call.
    """
    if not (isinstance(step_size, int | float) and (step_size == 0 or step_size >= 0.5)):
        _refuse_16_bits(
            old_tensors,
            "an average kept in it stops moving. Start it as optax.tree.cast(params, jnp.float32), "
            "or chain sgdx.average_weights",
        )
    return optax.incremental_update(new_tensors, old_tensors, step_size)


def _refuse_16_bits(tree: PyTree, reason: str) -> None:
    for path, x in _trees.by_path(tree).items():
        if _trees.is_16_bit(getattr(x, "dtype", None)):
            raise ValueError(f"the weight at {_trees.name(path)} is {x.dtype}, and {reason}")
