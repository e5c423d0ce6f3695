"""The last link of an optax chain that trains 16-bit weights."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from sgdx._trees import PyTree
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link


class RoundingState(NamedTuple):
    """The steps taken. It is not called `count`, so that `optax.tree.get` finds the optimizer's."""

    roundings: Array


class RoundStochastically(Link):
    @property
    def rounds(self) -> bool:
        return True

    @property
    def only_watches(self) -> bool:
        return True

    def start(self, params: PyTree) -> RoundingState:
        return RoundingState(jnp.zeros((), jnp.int32))

    def apply(self, flow: Flow, state: RoundingState) -> Finish:
        if flow.params is None:
            raise ValueError(
                "round_stochastically needs the weights: call update(grads, state, params)"
            )
        return lambda: flow.unless_skipped(
            RoundingState(optax.safe_increment(state.roundings)), state
        )


def round_stochastically() -> Link:
    """Make `optax.apply_updates` round 16-bit weights stochastically, so small updates count.

    Put it last in an `optax.chain`. Wider weights are left alone. It cannot mend optax's own
    moments, which stick in 16 bits, so after those it is an error: use `sgdx.chain`, which keeps
    them in float32 and needs no such link.

    >>> opt = optax.chain(optax.sgd(1e-3), round_stochastically())
    >>> w = jnp.ones(10_000, jnp.bfloat16)
    >>> updates, _ = opt.update(jnp.ones_like(w), opt.init(w), w)
    >>> print(f"{optax.apply_updates(w, updates).astype(float).mean():.3f}")
    0.999
    """
    return RoundStochastically()
