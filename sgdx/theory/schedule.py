"""The schedule that `suggest` gives. Users' pickles name this module."""

import dataclasses

import jax
import jax.numpy as jnp

from sgdx.theory.arguments import Number


@dataclasses.dataclass(frozen=True)
class SuggestedSchedule:
    """A schedule of `steps` updates that warms up, holds, decays and cools to zero.

    Attributes:
        first, peak: the rate rises geometrically from one to the other.
        hold, decay: from update `hold` on, it falls as 1/(1 + decay·t).
        cool_down: the number of final updates over which it also falls linearly to zero.
        steps: the update from which it is zero.
        warm_up: the share of the updates over which it rises.
        trials: the (peak, steps, loss) of each trial run that chose it, if any.
    """

    first: Number
    peak: Number
    hold: Number
    decay: Number
    cool_down: Number
    steps: Number
    warm_up: float = 0.05
    trials: tuple[tuple[float, int, float], ...] = dataclasses.field(default=(), repr=False)

    @property
    def trial_steps(self) -> int:
        """What choosing the schedule cost, in training steps."""
        return sum(steps for _, steps, _ in self.trials)

    def __call__(self, count: Number) -> jax.Array:
        t = jnp.asarray(count, float)
        cold = jnp.maximum(1 - t / (self.warm_up * self.steps), 0)
        cooling = jnp.clip((self.steps - t) / self.cool_down, 0, 1)
        slowing = 1 + self.decay * jnp.maximum(t - self.hold, 0)
        return self.peak * (self.first / self.peak) ** cold * cooling / slowing
