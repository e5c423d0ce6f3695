"""`on_plateau`: a learning rate, or a link that multiplies the updates by that rate."""

from typing import Literal

from jax.typing import ArrayLike

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.plateau import Plateau
from sgdx.engine.updates import Updates
from sgdx.state.format import PlateauState


class OnPlateau(Link):
    rule: Plateau

    def first_state(self, params: PyTree) -> PlateauState:
        return self.rule.start()

    def apply(self, updates: Updates, state: PlateauState) -> tuple[Updates, PlateauState]:
        seen = self.rule.observe(state, updates.keywords)
        return updates.scaled(self.rule.rate(seen)), updates.unless_skipped(seen, state)

    def evaluate(self, state: PlateauState, params: PyTree, found: Evaluation) -> Evaluation:
        return found.scaled(params, self.rule.rate(state))


def on_plateau(
    init: ArrayLike,
    factor: ArrayLike = 0.5,
    patience: ArrayLike = 10,
    *,
    mode: Literal["min", "max"] = "min",
    threshold: ArrayLike = 1e-4,
    cooldown: ArrayLike = 0,
    floor: ArrayLike = 0.0,
) -> OnPlateau:
    """A rate that is cut by `factor` once a metric has failed to improve `patience` + 1 times.

    Pass it as a learning rate, or put it in a chain, where it multiplies the updates by the rate.
    Feed it with `update(..., value=metric)`, or with `metric=` where another link needs the loss as
    `value=`. No metric, or NaN, leaves it as it is.

    Args:
        init: the first rate.
        factor: what a cut multiplies the rate by.
        patience: how many failures in a row are tolerated.
        mode: whether the metric should fall ("min") or rise ("max").
        threshold: the share of the best value by which a new one must beat it.
        cooldown: the values after a cut that cannot count as failures.
        floor: the lowest rate.

    >>> opt = sgdx.sgd(on_plateau(1.0, patience=0))
    >>> state = opt.init(0.0)
    >>> for loss in [3.0, 2.0, 2.0]:
    ...     _, state = opt.update(1.0, state, value=loss)
    >>> print(state.learning_rate)
    0.5
    """
    _checks.check_numbers(_checks.NON_NEGATIVE, init=init, floor=floor)
    _checks.check_numbers(_checks.FRACTION, factor=factor)
    _checks.check_numbers(_checks.DECAY, threshold=threshold)
    _checks.check_numbers(_checks.WHOLE, patience=patience, cooldown=cooldown)
    if mode not in ("min", "max"):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}')
    sign = 1.0 if mode == "min" else -1.0
    return OnPlateau(Plateau(init, factor, patience, sign, threshold, cooldown, floor))
