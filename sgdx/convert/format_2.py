"""Reading what sgdx 0.2 saved. Its optax port kept one `State` for each optimizer."""

import dataclasses
import pickle
import re
from collections.abc import Sequence

from sgdx._trees import PyTree
from sgdx.convert.unscaling import in_16_bits
from sgdx.engine import counting
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction, Optimizer
from sgdx.engine.scalars import Held
from sgdx.links.accumulation import OPTAX_ACCUMULATOR, MultiSteps
from sgdx.links.foreign import Transformation
from sgdx.links.optax_state import OptaxDirection, OptaxOptimizer
from sgdx.rules import arithmetic, variants
from sgdx.state.layout import Layout

__all__ = ["Unpickler", "template"]


class Unpickler(pickle.Unpickler):
    """`Unpickler(file).load()` reads a pickle of sgdx 0.2 that holds an optimizer beside its state.

    States come back whole. An optimizer comes back as a placeholder, and must be built again.
    """

    def find_class(self, module: str, name: str) -> object:
        is_engine = re.match(r"sgdx\.(_trees|engine|links|ports|rules)\b", module)
        is_state = name.endswith("State") or name == "Counted"
        return _Placeholder if is_engine and not is_state else super().find_class(module, name)


class _Placeholder:
    def __init__(self, *arguments: object) -> None:
        pass


def template(optimizer: Transformation, params: PyTree) -> PyTree:
    """A tree with the leaves of `optimizer.init(params)` in sgdx 0.2, in their order.

    It is for a checkpoint that stores leaves without names, as Equinox's does. Only two kinds of
    recipe need it: one with a single moment under "8bit", which 0.2 held in 16 bits, and one that
    uses the optax port, which must be built with the port's own chains and wrappers.
    """
    if isinstance(optimizer, Link):
        earlier = as_before(optimizer)
        state = earlier.first_state(params)
        state = counting.joined(state, counting.first_counter(state) if earlier.rounds else None)
    else:
        state = optimizer.init(params)
    return in_16_bits(state)


def as_before(link: Link) -> Link:
    """A link whose state is laid out as this one's was. It is not for taking steps."""
    return link.mapped(_as_before)


def _as_before(link: Link) -> Link:
    if isinstance(link, OptaxDirection):
        return link.direction
    if isinstance(link, Direction) and link.rule == variants.OPTAX_STDDEV:
        return link.with_layout(keys={"mean": "mu"}, wide=())
    if isinstance(link, OptaxOptimizer):
        return _as_one(link.links)
    if isinstance(link, MultiSteps) and link.like_optax:
        is_default = link.accumulator_dtype is OPTAX_ACCUMULATOR
        link = link.changed(accumulator_dtype=None) if is_default else link
        return link.recast(MultiSteps)
    return link


def _as_one(links: Sequence[Link]) -> Optimizer:
    """One optimizer with the moments of all the links of optax's chain."""
    parts = [link for link in links if isinstance(link, Direction) and link.rule.moments]
    # A rate that has a state of its own is a link of plain SGD, perhaps with its sign reversed.
    near = [*links, *(child for link in links for child in link.children)]
    rate = next((x.learning_rate for x in near if isinstance(x, Optimizer)), 1.0)
    if not parts:
        return Optimizer(Layout(arithmetic.SGD), {}, rate)
    first, *later = parts
    rule, dtypes = first.rule, dict(first.layout.dtypes)
    for part in later:
        rule = dataclasses.replace(rule, moments={**rule.moments, **part.rule.moments})
        dtypes |= part.layout.dtypes
    keys = first.layout.keys
    if rule == variants.OPTAX_TRACE:
        # A velocity that comes after the rate, as in LARS, was not called a trace.
        rule, keys = variants.TRACE, keys if first is links[0] else {}
    elif "E" in rule.moments and "D" not in rule.moments:
        rule = dataclasses.replace(
            rule, function=variants.general_rmsprop, decays=("decay", "momentum")
        )
    layout = dataclasses.replace(first.layout, rule=rule, keys=keys, dtypes=dtypes)
    return Optimizer(layout, dict.fromkeys(rule.decays, Held(0.0)), rate)
