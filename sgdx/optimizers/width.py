"""`width_multipliers`: carries a learning rate from a narrow model over to a wide one."""

import dataclasses
import math

import jax

from sgdx._trees import PyTree
from sgdx.rules.plan import Entry, Matrix, Overrides
from sgdx.rules.plan.table import entries
from sgdx.rules.rule import Rule, Shape


@dataclasses.dataclass(frozen=True)
class WidthMultipliers:
    """The result of `width_multipliers`. Each optimizer takes the tree that suits its rule.

    Attributes:
        elementwise: for Adam, SGD and the like: 1 / n.
        matrix: for Muon, SOAP and other rules of matrix scope: 1 / √n.
    """

    elementwise: PyTree
    matrix: PyTree

    def for_rule(self, rule: Rule) -> PyTree:
        if rule.takes("norm_of"):
            raise ValueError(
                f"width_multipliers does not suit {rule.name}, which sizes each step by its "
                "weight's norm; leave it out"
            )
        return self.matrix if rule.scope == "matrix" else self.elementwise


def width_multipliers(
    params: PyTree, base: PyTree, *, plan: Overrides | None = None
) -> WidthMultipliers:
    """`multipliers=` under which a rate tuned on the narrow model `base` suits `params` (μP).

    A hidden matrix or a head with n times as many inputs as in `base` gets 1 / n of the rate, or
    1 / √n under a rule of matrix scope. Tables and vectors keep the whole rate.

    Args:
        params: the wide model's weights, or their `jax.ShapeDtypeStruct`s.
        base: the same for the narrow model, which must have the same tree.
        plan: the weights' roles: a result of `sgdx.plan` for `params`, or overrides for it.

    References:
        Yang et al., "Tensor Programs V: Tuning Large Neural Networks via Zero-Shot Hyperparameter
        Transfer", 2022.

    >>> def model(width):
    ...     return {"embedding": jnp.ones((9, width)), "kernel": jnp.ones((width, width))}
    >>> found = width_multipliers(model(32), model(8))
    >>> print(found.elementwise, found.matrix["kernel"])
    {'embedding': 1.0, 'kernel': 0.25} 0.5
    """
    treedef, narrow = jax.tree.structure(params), jax.tree.leaves(base)
    if not _has_same_paths(params, base):
        raise ValueError(
            "base must have the same weights as params, only narrower, but their trees are "
            f"{jax.tree.structure(base)!s:.300} and {treedef!s:.300}"
        )
    found = entries(params, plan)
    ratios = [
        1.0 if entry is None else _ratio(name, entry, getattr(w, "shape", ()))
        for (name, entry), w in zip(found, narrow, strict=True)
    ]
    trees = (jax.tree.unflatten(treedef, [n**-power for n in ratios]) for power in (1, 0.5))
    return WidthMultipliers(*trees)


def _has_same_paths(params: PyTree, base: PyTree) -> bool:
    """Their treedefs may differ: an Equinox layer keeps its sizes there."""
    wide, narrow = ([path for path, _ in jax.tree.leaves_with_path(x)] for x in (params, base))
    return wide == narrow


def _ratio(name: str, entry: Entry, base: Shape) -> float:
    """How many times as many inputs a weight has as in the narrow model."""
    if len(base) != len(entry.shape):
        raise ValueError(f"{name!r} has shape {entry.shape} in params, but {base} in base")
    if entry.shape == base:
        return 1.0
    if isinstance(matrix := entry.treatment, Matrix):
        return matrix.shape(entry.shape)[1] / matrix.shape(base)[1]
    if entry.role == "override" and len(base) > 1:
        raise ValueError(
            f'the override "adamw" does not tell whether {name!r} is a head or a table. Pass '
            "plan=sgdx.plan(params, model=lambda p: loss(p, batch)), without that override"
        )
    # A head's outputs are the same at any width, so all that it gains is inputs.
    return math.prod(entry.shape) / math.prod(base) if entry.role == "head" else 1.0
