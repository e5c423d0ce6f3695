"""`from_rule`: checks the arguments that all optimizers share, and makes the optimizer."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from sgdx import _checks, _trees
from sgdx._trees import PyTree
from sgdx.engine import scalars
from sgdx.engine.optimizer import Direction, Optimizer
from sgdx.engine.scalars import Held, Hyperparameter
from sgdx.links.plateau import OnPlateau
from sgdx.optimizers.width import WidthMultipliers
from sgdx.rules import variants
from sgdx.rules.rule import Rule
from sgdx.state.layout import Layout
from sgdx.state.storage import Precision, has_codes

LearningRate: TypeAlias = Hyperparameter | OnPlateau | PyTree


class Extras(TypedDict, total=False):
    """The arguments of `from_rule` that a port offers beside its library's own."""

    mask: PyTree
    multipliers: PyTree
    state_precision: Precision


def from_rule(
    rule: Rule,
    learning_rate: LearningRate,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    initial: Mapping[str, ArrayLike] | None = None,
    *,
    cautious_decay: bool = False,
    **hyperparameters: Hyperparameter,
) -> Optimizer:
    """The optimizer for a `Rule`. Every optimizer in sgdx is made here.

    Args:
        rule: the arithmetic.
        learning_rate: η: a number, a schedule, `schedules.on_plateau`, or a tree of numbers.
        weight_decay: λ: adds −ηλθ to each step. It does not pass through the moments.
        mask: which weights decay, as a tree of bools.
        multipliers: a tree of numbers that multiply the learning rate, leaf by leaf. Like `mask`,
            it may be a prefix of the weights, or a function from the weights to such a tree. It
            may also be a result of `width_multipliers`.
        state_precision: "auto" keeps float32 and float64 moments exact and gives 16-bit weights
            bfloat16 moments; "32bit", "16bit" and "8bit" apply to all real weights. "8bit" keeps
            16 bits for a rule or a leaf that has no 8-bit form.
        initial: the first value of each moment that does not start at zero.
        cautious_decay: whether to spare the elements that the step moves away from zero (Chen et
            al., 2025).
        hyperparameters: those of the rule, each a number or a schedule. A bool stays a bool.

    >>> def sign_descent(g, s, lr):
    ...     return -lr * jnp.sign(g)
    >>> opt = from_rule(sgdx.Rule(sign_descent), 0.25)
    >>> print(opt.step(3.0, opt.init(1.0), 1.0)[1])
    0.75
    """
    if isinstance(multipliers, WidthMultipliers):
        multipliers = multipliers.for_rule(rule)
    if isinstance(learning_rate, OnPlateau):
        learning_rate = learning_rate.rule
    elif _trees.is_function(learning_rate) or _trees.is_single(learning_rate):
        _checks.check_hyperparameters(_checks.NON_NEGATIVE, learning_rate=learning_rate)
    elif any(_trees.is_trainable(x) and jnp.ndim(x) for x in jax.tree.leaves(learning_rate)):
        raise TypeError("learning_rate is a tree of arrays, not rates; the weights go to opt.init")
    elif multipliers is None:
        learning_rate, multipliers = 1.0, learning_rate
    else:
        raise ValueError("give a tree as learning_rate or as multipliers, not as both")
    if weight_decay is not None:
        _checks.check_hyperparameters(_checks.NON_NEGATIVE, weight_decay=weight_decay)
    elif mask is not None:
        raise ValueError("mask picks the weights that decay, but there is no weight_decay")
    elif cautious_decay:
        raise ValueError("cautious_decay=True changes the weight decay, but there is none")
    if cautious_decay and rule.takes("weight_decay") and not rule.takes("cautious_decay"):
        raise ValueError(
            f"the rule {rule.name} applies its weight decay itself, so for cautious_decay=True it "
            "needs a parameter cautious_decay=False"
        )
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        weight_decay = None
    if state_precision not in get_args(Precision):
        raise ValueError(
            f"state_precision must be one of {get_args(Precision)}, not {state_precision!r}"
        )
    for name, value in (initial or {}).items():
        if name not in rule.moments:
            raise ValueError(f"initial has {name!r}, but the moments are {list(rule.moments)}")
        _checks.check_numbers(_checks.NON_NEGATIVE, **{f"the initial value of {name}": value})
    prepared = scalars.prepare(rule, hyperparameters)
    if not _trees.is_function(multipliers):
        scalars.check_multipliers(
            {k: x for k, x in _trees.by_path(multipliers).items() if not callable(x)}
        )
    layout = Layout(rule, state_precision)
    settings = learning_rate, weight_decay, mask, multipliers, dict(initial or {})
    return Optimizer(layout, prepared, *settings, cautious_decay=bool(cautious_decay))


def keywords(*values: object) -> dict[str, Any]:
    """The arguments of `from_rule` that every optimizer has, by name."""
    names = "learning_rate weight_decay mask multipliers state_precision cautious_decay"
    return dict(zip(names.split(), values, strict=True))


def direction_of(optimizer: Optimizer) -> Direction:
    return optimizer.changed(learning_rate=None, weight_decay=None).recast(Direction)


def with_dtype(optimizer: Optimizer, moment: str, dtype: DTypeLike | None) -> Optimizer:
    """The optimizer with one moment in a type of its own, unless that is None."""
    if dtype is None:
        return optimizer
    if not jnp.issubdtype(dtype, jnp.inexact) or jnp.dtype(dtype).itemsize < 2:
        raise ValueError(
            f"a moment must be floating point, of 16 bits or more, not {jnp.dtype(dtype)}; "
            'for smaller moments pass state_precision="8bit"'
        )
    if optimizer.layout.precision == "8bit" and has_codes(optimizer.rule):
        raise ValueError('state_precision="8bit" has its own format; leave out the dtype')
    return optimizer.with_layout(dtypes={moment: jnp.dtype(dtype).name})


def with_held_decays(optimizer: Optimizer) -> Optimizer:
    """With a bias correction of 1 − βᵗ even if β changes, as in other libraries."""
    given = optimizer.hyperparameters
    # Not Nadam's μ: other libraries, too, correct that by the product of its values.
    names = [name for name in scalars.with_products(optimizer.rule, given) if name != "mu"]
    return optimizer.changed(hyperparameters={**given, **{k: Held(given[k]) for k in names}})


def from_variant(rule: Rule, *arguments: Any, **named: Any) -> Optimizer:
    """`from_rule`, with other libraries' bias correction and name for a velocity."""
    optimizer = with_held_decays(from_rule(rule, *arguments, **named))
    # A velocity without the rate means something else, so it has another name in the state.
    is_trace = rule.name == variants.TRACE.name or named.get("rate_in_velocity") is False
    return optimizer.with_layout(keys={"v": "trace"}) if is_trace else optimizer


def either_mask(weight_decay_mask: PyTree, mask: PyTree) -> PyTree:
    """Some of optax's optimizers have another name for `mask`."""
    if weight_decay_mask is None or weight_decay_mask is True:
        return mask
    if mask is not None:
        raise ValueError("mask is another name for weight_decay_mask; give only one of them")
    return weight_decay_mask
