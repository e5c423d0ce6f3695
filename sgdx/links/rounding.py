"""The last link of an optax chain that trains 16-bit weights."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sgdx._trees import PyTree
from sgdx.engine.counting import incremented
from sgdx.engine.link import Link
from sgdx.engine.updates import Updates


class RoundingState(NamedTuple):
    """The steps taken. It is not called `count`, so that `optax.tree.get` finds the optimizer's."""

    roundings: Array


class RoundStochastically(Link):
    @property
    def rounds(self) -> bool:
        return True

    @property
    def keeps_updates(self) -> bool:
        return True

    def first_state(self, params: PyTree) -> RoundingState:
        return RoundingState(jnp.zeros((), jnp.int32))

    def apply(self, updates: Updates, state: RoundingState) -> tuple[Updates, RoundingState]:
        updates.require_weights("round_stochastically")
        return updates, updates.unless_skipped(RoundingState(incremented(state.roundings)), state)


def round_stochastically() -> Link:
    """Make `optax.apply_updates` round 16-bit weights stochastically, so small updates count.

    Put it last in an `optax.chain`. Wider weights are left alone. optax's own moments stop
    changing in 16 bits, and this link cannot help that, so after them it is an error. Use
    `sgdx.chain`, which keeps them in float32 and needs no such link.

    >>> opt = optax.chain(optax.sgd(1e-3), round_stochastically())
    >>> w = jnp.ones(10_000, jnp.bfloat16)
    >>> updates, _ = opt.update(jnp.ones_like(w), opt.init(w), w)
    >>> print(f"{optax.apply_updates(w, updates).astype(float).mean():.3f}")
    0.999
    """
    return RoundStochastically()
