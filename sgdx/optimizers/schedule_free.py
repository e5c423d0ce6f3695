"""Schedule-Free AdamW: the optimizer, which keeps the weights of the average for its rule."""

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.dependence import Effect
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter, Values, as_float
from sgdx.engine.updates import Updates
from sgdx.optimizers.factory import LearningRate, from_rule, keywords, with_dtype
from sgdx.rules.schedule_free import SCHEDULE_FREE
from sgdx.state.format import State
from sgdx.state.storage import Precision


class ScheduleFree(Optimizer):
    """Gives the rule its warmed-up rate, and c, which depends on all the rates so far."""

    # `averaged_steps` is 1 / c, where c is the newest step's share of the average x.
    tallies = ("largest_rate", "averaged_steps")
    # x − y sums many steps, and the state does not tell which of them a later link has clipped.
    iterate_allows = Effect.SCALED

    def next_scalars(self, updates: Updates, state: State) -> tuple[Values, State]:
        updates.require_dense("schedule_free_adamw")
        values, after = super().next_scalars(updates, state)
        assert state.tallies is not None and after.last_rate is not None
        # A run whose count has been set to 0 starts again.
        before, steps = (
            as_float(state.tallies[x]) * as_float(state.count > 0) for x in self.tallies
        )
        warmth = jnp.minimum(1, values["t"] / jnp.maximum(values["warmup_steps"], 1))
        rate = as_float(after.last_rate) * warmth
        largest = jnp.maximum(before, rate)
        is_rising = largest > before
        shrink = jnp.where(is_rising, before / jnp.where(is_rising, largest, 1), 1)
        steps = steps * shrink ** values["weight_lr_power"] + 1
        tallies = dict(zip(self.tallies, (largest, steps), strict=True))
        values |= {"lr": values["lr"] * warmth, "c": 1 / steps}
        return values, after._replace(last_rate=rate, tallies=tallies)


def schedule_free_adamw(
    learning_rate: LearningRate = 0.0025,
    warmup_steps: ArrayLike | None = None,
    b1: ArrayLike = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter | None = 0.0,
    weight_lr_power: ArrayLike = 2.0,
    state_dtype: DTypeLike | None = None,
    *,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Optimizer:
    """Schedule-Free AdamW: averaging in place of a decaying rate, so a run needs no set length.

    u = g / (√v̂ + ε) + λy;  z ← z − ηu;  x ← (1 − c)x + cz;  y = β₁x + (1 − β₁)z

    The weights that you hold are y, where the gradient is taken, and x and z start there.
    **Evaluate and save x, which `eval_params` gives.** v̂ is that of `adam`. Step t counts in x's
    average with wₜ, the largest rate so far to a power, so c is wₜ / Σw.

    Args:
        warmup_steps: the rate of step t, from 1, is η·min(1, t / warmup_steps).
        b1: β₁, above 0. It defines y, so it cannot follow a schedule.
        b2: β₂, the decay rate of v.
        eps: ε, which keeps the divisor above zero.
        weight_decay: λ.
        weight_lr_power: the power in wₜ.
        state_dtype: the type in which z − y is held, whatever `state_precision` says.
        state_precision: how the moments are held: "auto", "32bit" or "16bit".
        learning_rate, mask, multipliers, cautious_decay: as for `from_rule`.

    References:
        Defazio et al., "The Road Less Scheduled", 2024.

    >>> opt = schedule_free_adamw(0.1)
    >>> state, y = opt.step(2.0, opt.init(1.0), 1.0)
    >>> state, y = opt.step(2.0, state, y)
    >>> print(f"{y:.3f} {opt.eval_params(state, y):.3f}")
    0.845 0.850
    """
    shared = {"warmup_steps": 0 if warmup_steps is None else warmup_steps}
    shared["weight_lr_power"] = weight_lr_power
    _checks.check_numbers(_checks.NON_NEGATIVE, **shared)
    _checks.check_numbers(_checks.FRACTION, b1=b1)
    common = keywords(
        learning_rate, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    optimizer = with_dtype(
        from_rule(SCHEDULE_FREE, **common, b1=b1, b2=b2, eps=eps), "lead", state_dtype
    )
    hyperparameters = {**optimizer.hyperparameters, **shared}
    return optimizer.changed(hyperparameters=hyperparameters).recast(ScheduleFree)
