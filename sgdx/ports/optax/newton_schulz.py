"""`optax.contrib.muon` on sgdx's engine."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import optax

from sgdx import _trees
from sgdx._optax import contrib
from sgdx._trees import PyTree, Static
from sgdx.engine.link import Link
from sgdx.links.groups import Groups
from sgdx.links.planned import Planned
from sgdx.ports.optax.optimizers import adamw
from sgdx.ports.optax.states import OptaxState
from sgdx.ports.optax.widening import ported
from sgdx.rules import variants
from sgdx.rules.matrix_variants import muon_rule
from sgdx.rules.plan import Matrix, Treatment


class _Momentum(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


class MuonState(OptaxState):
    links = (_Momentum, optax.EmptyState, optax.EmptyState, optax.ScaleByScheduleState)


class _Numbers(NamedTuple):
    """The plan that optax's `muon_weight_dimension_numbers` stands for."""

    given: Static

    def __call__(self, params: PyTree) -> list[Treatment | None]:
        def treatment(numbers: Any, w: Any) -> Treatment | None:
            if not _trees.is_trainable(w):
                return None
            return "adamw" if numbers is None else Matrix(*numbers)

        given = self.given.value
        if given is None:
            default = contrib.MuonDimensionNumbers()
            leaves = jax.tree.leaves(params)
            return [treatment(default if getattr(w, "ndim", 0) == 2 else None, w) for w in leaves]
        given = given(params) if _trees.is_function(given) else given
        treedef: Any
        prefixes, treedef = jax.tree.flatten(
            given, is_leaf=lambda x: x is None or isinstance(x, contrib.MuonDimensionNumbers)
        )
        branches = zip(prefixes, treedef.flatten_up_to(params), strict=True)
        return [treatment(numbers, w) for numbers, x in branches for w in jax.tree.leaves(x)]


def _runs_here(given: dict[str, Any]) -> bool:
    """Whether the iteration is plain Newton-Schulz, with one set of constant coefficients."""
    coefficients = given["ns_coeffs"]
    is_constant = isinstance(coefficients, tuple | list) and all(
        isinstance(x, int | float) for x in coefficients
    )
    is_plain = not given["adaptive"] and given.get("preconditioning", "frobenius") == "frobenius"
    return is_constant and is_plain


@functools.wraps(contrib.muon)
def muon(*arguments: Any, **keywords: Any) -> Link:
    bound = inspect.signature(contrib.muon).bind(*arguments, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    if not _runs_here(given):
        return ported(contrib.muon)(*arguments, **keywords)
    rate, adam_rate = given["learning_rate"], given.get("adam_learning_rate")
    rule, own = muon_rule(given["ns_coeffs"], given["ns_steps"], is_torch=False)
    own |= {"beta": given["beta"], "eps": given["eps"], "nesterov": bool(given["nesterov"])}
    own |= {} if given["consistent_rms"] is None else {"rms": given["consistent_rms"]}
    matrices = variants.ported(rule, rate, given["weight_decay"], given["weight_decay_mask"], **own)
    dtypes = {} if given["mu_dtype"] is None else {"m": jax.numpy.dtype(given["mu_dtype"]).name}
    matrices = matrices.changed(state_type=MuonState, keys={"m": "mu"}, dtypes=dtypes)
    others = adamw(
        rate if adam_rate is None else adam_rate,
        b1=given["adam_b1"],
        b2=given["adam_b2"],
        eps=given["eps"],
        eps_root=given["adam_eps_root"],
        mu_dtype=given["mu_dtype"],
        weight_decay=given["adam_weight_decay"],
        nesterov=given["nesterov"],
    )
    numbers = _Numbers(Static(given["muon_weight_dimension_numbers"]))
    return Planned(Groups(("muon", "adam"), (matrices, others), numbers, False))
