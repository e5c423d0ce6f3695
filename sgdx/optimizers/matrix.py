"""The optimizers that give a model's hidden matrices a rule of their own, and the rest AdamW."""

from typing import Any, NamedTuple

import jax

from sgdx import _checks
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.scalars import Hyperparameter
from sgdx.links.planned import by_plan
from sgdx.optimizers.factory import LearningRate, from_rule, keywords
from sgdx.rules import arithmetic, matrix, preconditioned
from sgdx.rules.plan import Overrides
from sgdx.rules.rule import Rule
from sgdx.state.storage import Precision

_LONGEST_SIDE = 10_000


class _Adam(NamedTuple):
    """The settings for the weights that the plan leaves to AdamW."""

    learning_rate: LearningRate | None
    b1: Hyperparameter
    b2: Hyperparameter
    eps: Hyperparameter

    def checked(self) -> "_Adam":
        """Raises under the names that Muon gives these."""
        _checks.check_hyperparameters(_checks.DECAY, adam_b1=self.b1, adam_b2=self.b2)
        _checks.check_hyperparameters(_checks.NON_NEGATIVE, adam_eps=self.eps)
        return self


class _Shared(NamedTuple):
    """The arguments that all these optimizers take."""

    learning_rate: LearningRate
    plan: Overrides | None
    weight_decay: Hyperparameter | None
    mask: PyTree
    multipliers: PyTree
    state_precision: Precision
    cautious_decay: bool

    def optimizer(self, rule: Rule, adam: _Adam, **hyperparameters: Any) -> Link:
        """`rule` with its hyperparameters for the matrices, and AdamW for the other weights."""
        common = keywords(self.learning_rate, *self[2:])
        matrices = from_rule(rule, **common | hyperparameters)
        rate = self.learning_rate if adam.learning_rate is None else adam.learning_rate
        if isinstance(rate, int | float):
            _checks.check_hyperparameters(_checks.NON_NEGATIVE, adam_learning_rate=rate)
        others = from_rule(arithmetic.ADAM, **common | adam._replace(learning_rate=rate)._asdict())
        return by_plan(matrices, others, self.plan).changed(decays_no_vectors=self.mask is None)


def _longest(longest_side: int | None) -> int:
    if isinstance(longest_side, jax.Array):
        raise TypeError(
            "longest_side sets the state's shapes, so it must be an int; give "
            'optax.inject_hyperparams static_args="longest_side"'
        )
    longest = _LONGEST_SIDE if longest_side is None else longest_side
    _checks.check_numbers(_checks.COUNTING, longest_side=longest)
    return longest


def muon(
    learning_rate: LearningRate,
    *,
    momentum: Hyperparameter = 0.9,
    nesterov: bool = True,
    adam_learning_rate: LearningRate | None = None,
    adam_b1: Hyperparameter = 0.9,
    adam_b2: Hyperparameter = 0.99,
    adam_eps: Hyperparameter = 1e-8,
    plan: Overrides | None = None,
    weight_decay: Hyperparameter | None = 0.1,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Link:
    """Muon (Jordan et al., 2024): momentum, made orthogonal, at the size of AdamW's step.

    M ← μM + (1 − μ)G;  W ← W − 0.2 η √max(rows, columns) · polar(μM + (1 − μ)G)

    Args:
        learning_rate: η, on AdamW's scale.
        momentum: μ.
        nesterov: if False, the step is polar(M).
        adam_learning_rate: the rate for the weights that the plan leaves to AdamW; by default η.
            It takes the place of η for them, so it needs a schedule of its own.
        adam_b1: their β₁.
        adam_b2: their β₂.
        adam_eps: their ε.
        plan: which weights are matrices: a result of `sgdx.plan`, or overrides for it.
        weight_decay: λ; adds −ηλW to each step.
        mask: which weights decay, as for `from_rule`; by default all but gains and biases.
        multipliers, state_precision, cautious_decay: as for `from_rule`.

    >>> w = {"kernel": jnp.zeros((4, 4))}
    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 0.3, 0.1, 0.03]))}
    >>> opt = muon(0.5)
    >>> state, w = opt.step(grads, opt.init(w), w)
    >>> print(jnp.diag(w["kernel"]).round(1))
    [-0.2 -0.2 -0.2 -0.2]
    """
    shared = _Shared(
        learning_rate, plan, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    adam = _Adam(adam_learning_rate, adam_b1, adam_b2, adam_eps).checked()
    return shared.optimizer(matrix.MUON, adam, momentum=momentum, nesterov=bool(nesterov))


def normuon(
    learning_rate: LearningRate,
    *,
    momentum: Hyperparameter = 0.9,
    nesterov: bool = True,
    neuron_beta: Hyperparameter = 0.95,
    adam_learning_rate: LearningRate | None = None,
    adam_b1: Hyperparameter = 0.9,
    adam_b2: Hyperparameter = 0.99,
    adam_eps: Hyperparameter = 1e-8,
    plan: Overrides | None = None,
    weight_decay: Hyperparameter | None = 0.1,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Link:
    """NorMuon (Li et al., 2025): Muon, with steps of about the same size for all neurons.

    With O Muon's step:  v ← βv + (1 − β) · the mean of O² for each output;
    W ← W + O / √v, rescaled to the norm of O

    Args:
        neuron_beta: β.
        learning_rate, momentum, nesterov, adam_learning_rate, adam_b1, adam_b2: as for `muon`.
        adam_eps, plan, weight_decay, mask, multipliers, state_precision, cautious_decay: as for
            `muon`.

    >>> w, grads = {"kernel": jnp.zeros((1, 2))}, {"kernel": jnp.array([[1.0, 0.1]])}
    >>> opt = normuon(1.0, plan={"kernel": sgdx.Matrix()})
    >>> print(opt.step(grads, opt.init(w), w)[1]["kernel"].round(1))
    [[-0.2 -0.2]]
    """
    shared = _Shared(
        learning_rate, plan, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    adam = _Adam(adam_learning_rate, adam_b1, adam_b2, adam_eps).checked()
    return shared.optimizer(
        preconditioned.NORMUON,
        adam,
        momentum=momentum,
        nesterov=bool(nesterov),
        neuron_beta=neuron_beta,
    )


def mousse(
    learning_rate: LearningRate,
    *,
    momentum: Hyperparameter = 0.9,
    nesterov: bool = True,
    shampoo_beta: Hyperparameter = 0.95,
    refresh_every: int = 20,
    longest_side: int | None = None,
    adam_learning_rate: LearningRate | None = None,
    adam_b1: Hyperparameter = 0.9,
    adam_b2: Hyperparameter = 0.99,
    adam_eps: Hyperparameter = 1e-8,
    plan: Overrides | None = None,
    weight_decay: Hyperparameter | None = 0.1,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Link:
    """Mousse (Zhang et al., 2026): Muon, in coordinates in which the momentum is partly whitened.

    With N Muon's momentum:  W ← W − A · polar(ANB) · B, at the size of Muon's step.
    A = L^(−1/4) and B = R^(−1/4), where L averages NB²Nᵀ and R averages NᵀA²N, each over its trace.

    Args:
        learning_rate: η. The best is about twice Muon's.
        shampoo_beta: the decay rate of L and R.
        refresh_every: the steps between updates of A and B, which also follow steps 1, 2, 4, 8
            and 16.
        longest_side: a longer side of a matrix is not whitened. None stands for 10,000.
        state_precision: as for `from_rule`, but L, R, A and B keep 32 bits.
        momentum, nesterov, adam_learning_rate, adam_b1, adam_b2, adam_eps: as for `muon`.
        plan, weight_decay, mask, multipliers, cautious_decay: as for `muon`.

    Once it has seen a gradient, it steps further where the gradients are small:

    >>> w, grads, opt = jnp.zeros((2, 2)), jnp.diag(jnp.array([1.0, 0.25])), mousse(1.0)
    >>> state, w = opt.step(grads, opt.init(w), w)
    >>> print(jnp.diag(opt.step(grads, state, 0 * w)[1]).round(1))
    [-0.1 -0.3]
    """
    _checks.check_numbers(_checks.COUNTING, refresh_every=refresh_every)
    shared = _Shared(
        learning_rate, plan, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return shared.optimizer(
        preconditioned.mousse_rule(_longest(longest_side)),
        _Adam(adam_learning_rate, adam_b1, adam_b2, adam_eps).checked(),
        momentum=momentum,
        nesterov=bool(nesterov),
        shampoo_beta=shampoo_beta,
        refresh_every=refresh_every,
    )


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
    adam_learning_rate: LearningRate | None = None,
    plan: Overrides | None = None,
    weight_decay: Hyperparameter | None = 0.1,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    cautious_decay: bool = False,
) -> Link:
    """SOAP (Vyas et al., 2024): Adam in the eigenbases A and B of the averages of GGᵀ and GᵀG.

    W ← W + A · adam(AᵀGB) · Bᵀ, shortened if its root mean square is over 1.4 η

    Args:
        learning_rate: η, on AdamW's scale.
        b1: Adam's β₁, also for the weights that the plan leaves to AdamW.
        b2: likewise its β₂.
        eps: likewise its ε.
        shampoo_beta: the decay rate of the averages of GGᵀ and GᵀG.
        refresh_every: the steps between updates of the bases, after the first ten steps.
        nesterov: whether the matrices have Nesterov's momentum, as in `nadam`.
        longest_side: a longer side of a matrix is not rotated. None stands for 10,000.
        adam_learning_rate: as for `muon`.
        plan: which weights are matrices: a result of `sgdx.plan`, or overrides for it.
        weight_decay: λ; adds −ηλW to each step.
        mask: which weights decay, as for `from_rule`; by default all but gains and biases.
        state_precision: how Adam's moments are stored. The averages and bases keep 32 bits.
        multipliers, cautious_decay: as for `from_rule`.

    >>> w, opt = {"kernel": jnp.eye(3) + 1}, soap(0.05)
    >>> state = opt.init(w)
    >>> for _ in range(200):
    ...     state, w = opt.step(w, state, w)  # the gradient of ½‖w‖²
    >>> print(abs(w["kernel"]).max() < 0.1)
    True
    """
    _checks.check_numbers(_checks.COUNTING, refresh_every=refresh_every)
    shared = _Shared(
        learning_rate, plan, weight_decay, mask, multipliers, state_precision, cautious_decay
    )
    return shared.optimizer(
        matrix.soap_rule(_longest(longest_side)),
        _Adam(adam_learning_rate, b1, b2, eps),
        b1=b1,
        b2=b2,
        eps=eps,
        shampoo_beta=shampoo_beta,
        refresh_every=refresh_every,
        nesterov=bool(nesterov),
    )
