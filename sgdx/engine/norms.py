"""A rule's `norm_of`. Each norm gets a pass of its own, so the rule's last pass is elementwise."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from sgdx.engine.flow import Flow
from sgdx.engine.leaf import Stage, StageFunction, Stored
from sgdx.engine.scalars import narrowed
from sgdx.kernel.fuse import Arrays
from sgdx.rules.rule import Squares, sum_along
from sgdx.state.rounding import Noise


def in_place(x: Array) -> Array:
    """The norm, within the pass that needs it."""
    sums = ((sum_along(y, x.ndim - 1) if x.ndim > 1 else y).sum() for y in Squares.of(x))
    return Squares(*sums).root(x.size)


def measured(
    flow: Flow, function: Callable[..., Any], values: Any, stored: Stored
) -> tuple[StageFunction, Any]:
    """A stage and its scalars, from a stage that also takes `norm_of`."""
    wanted = 1

    def stage(
        is_trial: bool, g: Array, w: Any, own: Arrays, scalars: Any, noise: Noise
    ) -> tuple[Array, Arrays]:
        """A trial gives the first array whose norm is not yet known, in place of the step."""
        nonlocal wanted
        values, known = scalars
        asked: list[Array] = []

        def norm_of(x: Array) -> Array:
            asked.append(x)
            is_known = len(asked) <= len(known)
            return narrowed(known[len(asked) - 1], x.dtype) if is_known else in_place(x)

        step, own = function(g, w, own, values, noise, norm_of=norm_of)
        wanted = max(wanted, len(asked))
        return [*asked[len(known) :], jnp.zeros_like(g)][0] if is_trial else step, own

    norms: list[Array] = []
    while len(norms) < wanted:
        trial = Stage(functools.partial(stage, True), (values, [*norms]), stored, flow.when)
        norms.append(flow.norms(trial))
    return functools.partial(stage, False), (values, norms)
