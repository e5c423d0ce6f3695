"""SOAP and Muon for a whole model: a rule for its hidden matrices, and AdamW for the rest."""

import jax

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.scalars import Hyperparameter
from sgdx.links.planned import by_plan
from sgdx.optimizers.factory import LearningRate, from_rule
from sgdx.rules import arithmetic, matrix
from sgdx.rules.plan import Overrides
from sgdx.state.storage import Precision

_LONGEST_SIDE = 10_000


def muon(
    learning_rate: LearningRate,
    *,
    momentum: Hyperparameter = 0.9,
    nesterov: bool = True,
    adam_b1: Hyperparameter = 0.9,
    adam_b2: Hyperparameter = 0.99,
    adam_eps: Hyperparameter = 1e-8,
    plan: Overrides | None = None,
    weight_decay: Hyperparameter | None = 0.1,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Link:
    """Muon (Jordan et al., 2024): momentum, made orthogonal, at the size of AdamW's step.

    M ← μM + (1 − μ)G;  W ← W − 0.2 η √max(rows, columns) · polar(μM + (1 − μ)G)

    Args:
        learning_rate: η for all the weights, on AdamW's scale.
        momentum: μ.
        nesterov: if False, the step is polar(M).
        adam_b1: β₁ for the weights that the plan leaves to AdamW.
        adam_b2: their β₂.
        adam_eps: their ε.
        plan: which weights are matrices: a result of `sgdx.plan`, or overrides for it.
        weight_decay: λ; adds −ηλW to each step.
        mask: which weights decay, as for `from_rule`; by default all but gains and biases.
        multipliers, state_precision: as for `from_rule`.

    >>> w = {"kernel": jnp.zeros((4, 4))}
    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 0.3, 0.1, 0.03]))}
    >>> opt = muon(0.5)
    >>> state, w = opt.step(grads, opt.init(w), w)
    >>> print(jnp.diag(w["kernel"]).round(1))
    [-0.2 -0.2 -0.2 -0.2]
    """
    _checks.check_hyperparameters(_checks.DECAY, adam_b1=adam_b1, adam_b2=adam_b2)
    shared = learning_rate, weight_decay, mask, multipliers, state_precision
    both = by_plan(
        from_rule(matrix.MUON, *shared, momentum=momentum, nesterov=bool(nesterov)),
        from_rule(arithmetic.ADAM, *shared, b1=adam_b1, b2=adam_b2, eps=adam_eps),
        plan,
    )
    return both.changed(decays_no_vectors=mask is None)


def soap(
    learning_rate: LearningRate,
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    eps: Hyperparameter = 1e-8,
    *,
    shampoo_beta: Hyperparameter = 0.9,
    refresh_every: int = 10,
    nesterov: bool = True,
    longest_side: int | None = None,
    plan: Overrides | None = None,
    weight_decay: Hyperparameter | None = 0.1,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
) -> Link:
    """SOAP (Vyas et al., 2024): Adam in the eigenbases A and B of the averages of GGᵀ and GᵀG.

    W ← W + A · adam(AᵀGB) · Bᵀ, shortened if its root mean square is over 1.4 η

    Args:
        learning_rate: η for all the weights, on AdamW's scale.
        b1: Adam's β₁, also for the weights that the plan leaves to AdamW.
        b2: likewise its β₂.
        eps: likewise its ε.
        shampoo_beta: the decay rate of the averages of GGᵀ and GᵀG.
        refresh_every: the steps between updates of the bases, after the first ten steps.
        nesterov: whether the matrices have Nesterov's momentum, as in `nadam`.
        longest_side: a longer side of a matrix is not rotated. None stands for 10,000.
        plan: which weights are matrices: a result of `sgdx.plan`, or overrides for it.
        weight_decay: λ; adds −ηλW to each step.
        mask: which weights decay, as for `from_rule`; by default all but gains and biases.
        state_precision: how Adam's moments are stored. The averages and bases keep 32 bits.
        multipliers: as for `from_rule`.

    >>> w, opt = {"kernel": jnp.eye(3) + 1}, soap(0.05)
    >>> state = opt.init(w)
    >>> for _ in range(200):
    ...     state, w = opt.step(w, state, w)  # the gradient of ½‖w‖²
    >>> print(abs(w["kernel"]).max() < 0.1)
    True
    """
    if isinstance(longest_side, jax.Array):
        raise TypeError(
            "longest_side sets the state's shapes, so it must be an int; give "
            'optax.inject_hyperparams static_args="longest_side"'
        )
    longest = _LONGEST_SIDE if longest_side is None else longest_side
    _checks.check_numbers(_checks.COUNTING, refresh_every=refresh_every, longest_side=longest)
    shared = learning_rate, weight_decay, mask, multipliers, state_precision
    rotated = from_rule(
        matrix.soap_rule(longest),
        *shared,
        b1=b1,
        b2=b2,
        eps=eps,
        shampoo_beta=shampoo_beta,
        refresh_every=refresh_every,
        nesterov=bool(nesterov),
    )
    both = by_plan(rotated, from_rule(arithmetic.ADAM, *shared, b1=b1, b2=b2, eps=eps), plan)
    return both.changed(decays_no_vectors=mask is None)
