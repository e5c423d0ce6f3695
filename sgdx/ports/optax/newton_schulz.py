"""`optax.contrib.muon` on sgdx's engine."""

import functools
import inspect
from collections.abc import Mapping

import jax
import numpy as np

from sgdx import _trees
from sgdx._optax import contrib
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.links.optax_state import OptaxOptimizer
from sgdx.links.planned import Planned
from sgdx.links.simple import Identity
from sgdx.optimizers.factory import from_rule, with_dtype
from sgdx.ports.optax.directions import with_record
from sgdx.ports.optax.optimizers import adamw, decay_link, rate_link
from sgdx.ports.optax.widening import ported
from sgdx.rules.matrix_variants import muon_rule
from sgdx.rules.plan import Matrix, Treatment
from sgdx.state.format import State

# The name under which sgdx 0.2 pickled the matrices' state.
MuonState = State


class OptaxMuon(Planned):
    """`labels` is optax's `muon_weight_dimension_numbers`."""

    def treatments(self, params: PyTree) -> list[Treatment | None]:
        def treatment(numbers: tuple[int, int] | None, w: object) -> Treatment | None:
            if not _trees.is_trainable(w):
                return None
            return "adamw" if numbers is None else Matrix(*numbers)

        given = self.labels
        if given is None:
            default = contrib.MuonDimensionNumbers()
            leaves = jax.tree.leaves(params)
            return [treatment(default if getattr(w, "ndim", 0) == 2 else None, w) for w in leaves]
        given = given(params) if _trees.is_function(given) else given
        treedef: _trees.TreeDef
        prefixes, treedef = jax.tree.flatten(
            given, is_leaf=lambda x: x is None or isinstance(x, contrib.MuonDimensionNumbers)
        )
        branches = zip(prefixes, treedef.flatten_up_to(params), strict=True)
        return [treatment(numbers, w) for numbers, x in branches for w in jax.tree.leaves(x)]


def _runs_here(given: Mapping[str, object]) -> bool:
    """Whether the iteration is plain Newton-Schulz, with one set of constant coefficients."""
    coefficients = given["ns_coeffs"]
    is_constant = isinstance(coefficients, tuple | list) and all(
        isinstance(x, int | float) for x in coefficients
    )
    is_plain = not given["adaptive"] and given.get("preconditioning", "frobenius") == "frobenius"
    return is_constant and is_plain


@functools.wraps(contrib.muon)
def muon(*arguments: object, **keywords: object) -> Link:
    bound = inspect.signature(contrib.muon).bind(*arguments, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    if not _runs_here(given):
        return ported(contrib.muon)(*arguments, **keywords)
    rate, adam_rate = given["learning_rate"], given.get("adam_learning_rate")
    rule, own = muon_rule(given["ns_coeffs"], given["ns_steps"], is_torch=False)
    own |= {"beta": given["beta"], "eps": given["eps"], "nesterov": bool(given["nesterov"])}
    own |= {} if given["consistent_rms"] is None else {"rms": given["consistent_rms"]}
    optimizer = with_dtype(from_rule(rule, 1.0, **own), "m", given["mu_dtype"])
    direction = with_record(optimizer, contrib.MuonState, m="mu")
    direction = direction.changed(constants={"ns_coeffs": np.asarray(given["ns_coeffs"])})
    # The rule scales by the matrix's shape itself, so the second link only holds a place.
    decay = decay_link(given["weight_decay"], given["weight_decay_mask"])
    matrices = OptaxOptimizer((direction, Identity(), decay, rate_link(rate)))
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
    return OptaxMuon(("muon", "adam"), (matrices, others), given["muon_weight_dimension_numbers"])
