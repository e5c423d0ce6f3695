"""optax's own optimizers, made right in 16 bits: float32 inside, and one rounded write."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import ParamSpec

import numpy as np
import optax
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.links.foreign import Foreign, Transformation, as_link, widened

P = ParamSpec("P")


class Ported(Foreign):
    """What a factory of optax makes.

    Attributes:
        transformation: None if it is made again, by `factory`, from the two kinds of arguments.
        traced: the learning rate and any links. A new rate then needs no new compilation.
    """

    transformation: Transformation | None = static()  # type: ignore[assignment]
    factory: Callable[..., Transformation] | None = static(default=None)
    fixed: Mapping[str, object] | None = static(default=None)
    traced: Mapping[str, object] | None = None
    always_counts = False

    @property
    def keeps_moments(self) -> bool:
        """A link inside it sees float32 weights."""
        return False

    def built(self) -> Transformation:
        if self.factory is None:
            assert self.transformation is not None
            return self.transformation
        return self.factory(**self.fixed or {}, **self.traced or {})


def ported(factory: Callable[P, Transformation], kind: type[Ported] = Ported) -> Callable[P, Link]:
    """One of optax's factories, with its signature and docstring, that gives a `Link`."""

    def is_traced(name: str, x: object) -> bool:
        is_rate = name == "learning_rate" and _trees.is_trainable(x) and np.ndim(x) == 0  # type: ignore[arg-type]
        return is_rate or isinstance(x, Link)

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Link:
        transformation = factory(*args, **kwargs)
        fixed = dict(zip(inspect.signature(factory).parameters, args, strict=False)) | kwargs
        traced = {name: fixed.pop(name) for name, x in [*fixed.items()] if is_traced(name, x)}
        return kind(None, factory, fixed, traced) if traced else kind(transformation)

    return build


def wrapper(factory: Callable[P, Transformation]) -> Callable[P, Link]:
    """`ported`, for a factory whose updates are steps only if those of its `inner` link are."""

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Link:
        inner = as_link(args[0] if args else kwargs["inner"])  # type: ignore[arg-type]
        return ported(factory, Ported if inner.rounds else Filter)(*args, **kwargs)

    return build


class Filter(Ported):
    """A transformation whose output is not a step, and so is not rounded against the weights."""

    @property
    def rounds(self) -> bool:
        return False


class MeasuresWeights(Ported):
    """An optimizer that would take the rounding of 16-bit weights for their progress."""

    def first_state(self, params: PyTree) -> PyTree:
        _refuse_16_bits(
            params,
            "this optimizer sizes its steps from how far the weights have moved, which rounding "
            "would falsify. Keep the weights in float32, and cast them inside the loss",
        )
        return super().first_state(params)


class Reshaping(Ported):
    """An optimizer whose gradients are not shaped like the weights, as under `lookahead`."""

    def prepare(
        self, grads: PyTree, state: PyTree, params: PyTree, keywords: Mapping[str, object]
    ) -> tuple[PyTree, PyTree]:
        state = self.widened_state(state, params)
        return self.their_update(widened(grads), state, params, keywords)

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        updates.require_dense("an optax link")
        return updates, state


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
        if _trees.has_16_bits(x):
            raise ValueError(f"the weight at {_trees.name(path)} is {x.dtype}, and {reason}")
