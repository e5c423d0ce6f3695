"""A rule's `norm_of`. Each norm gets a pass of its own, so the rule's last pass is elementwise."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sgdx._trees import PyTree
from sgdx.engine.passes import Bound, Leaf
from sgdx.engine.scalars import narrowed
from sgdx.engine.updates import Trees, Unwritten, Updates
from sgdx.kernel.fuse import Arrays
from sgdx.kernel.portable import flat_index
from sgdx.rules.rule import Squares, square, sum_along
from sgdx.state.rounding import Noise


def within_pass(x: Array) -> Array:
    """The norm, worked out inside the pass that needs it, as Adafactor's are.

    They are norms of weights and of normalized steps, so it leaves out the second sum that guards
    against overflow. That would cost Adafactor a third of its speed.
    """
    total = (sum_along(square(x), x.ndim - 1) if x.ndim > 1 else square(x)).sum()
    return Squares(total, total).root(x.size)


def add_measured(
    updates: Updates, function: Bound, scalars: PyTree, stored: Trees
) -> tuple[Updates, dict[str, Unwritten]]:
    """`updates.add` for a stage that also takes `norm_of`."""
    by_leaf = updates.by_leaf(stored)
    kinds = {(leaf.x.shape, leaf.dtype): leaf for leaf in updates.moving}.values()
    count = max((_count(function, x, by_leaf[x.position], scalars) for x in kinds), default=0)
    # Stages under another condition need a pass of their own, which each trial would repeat.
    if any(leaf.when is not updates.when for leaf in updates.moving):
        updates = updates.evaluated()[0]
    norms: tuple[Array, ...] = ()
    for _ in range(count):
        trial = updates.add(Bound(_next_to_measure, (function,)), (scalars, norms), stored)[0]
        norms += (trial.norms()[1],)
    return updates.add(Bound(_with_norms, (function,)), (scalars, norms), stored)


@dataclasses.dataclass
class _NormOf:
    """Answers with the known norms in turn, and keeps the arrays that it is asked about."""

    known: Sequence[Array]
    asked: list[Array] = dataclasses.field(default_factory=list)

    def __call__(self, x: Array) -> Array:
        self.asked.append(x)
        if len(self.asked) > len(self.known):
            return within_pass(x)
        return narrowed(self.known[len(self.asked) - 1], x.dtype)


def _with_norms(
    function: Bound, g: Array, w: Array, stored: Arrays, scalars: Any, noise: Noise
) -> tuple[Array, Arrays]:
    return function(g, w, stored, scalars[0], noise, norm_of=_NormOf(scalars[1]))


def _next_to_measure(
    function: Bound, g: Array, w: Array, stored: Arrays, scalars: Any, noise: Noise
) -> tuple[Array, Arrays]:
    """A stage whose update is the first array of which the norm is not yet known."""
    norm_of = _NormOf(scalars[1])
    function(g, w, stored, scalars[0], noise, norm_of=norm_of)
    return [*norm_of.asked[len(norm_of.known) :], jnp.zeros_like(g)][0], stored


def _count(function: Bound, leaf: Leaf, stored: Arrays, scalars: PyTree) -> int:
    """How many norms the stage asks for on this leaf."""
    x = jax.ShapeDtypeStruct(leaf.x.shape, leaf.dtype)
    own = {name: jax.ShapeDtypeStruct(y.shape, y.dtype) for name, y in stored.items()}
    scalars = jax.tree.map(lambda y: jax.ShapeDtypeStruct((), y.dtype), scalars)
    return len(_measured_arrays.eval_shape(function, x, own, scalars))


@functools.partial(jax.jit, static_argnums=0)
def _measured_arrays(
    function: Callable[..., Any], x: Array, stored: Arrays, scalars: PyTree
) -> list[Array]:
    norm_of, zero = _NormOf(()), jnp.uint32(0)
    function(x, x, stored, scalars, Noise(flat_index(x.shape), zero, zero), norm_of=norm_of)
    return norm_of.asked
