"""Measure the constants of any loss near given parameters, as an optimizer sees them."""

import dataclasses
import math

import jax
import numpy as np

from sgdx._trees import PyTree
from sgdx.links.foreign import Transformation
from sgdx.theory.constants import Constants
from sgdx.theory.flat_loss import FlatLoss
from sgdx.theory.measurement import Scaled, look_ahead, measure
from sgdx.theory.response import PLAIN_SGD, measure_response
from sgdx.theory.stability import check_representative, critical_batch_size, edge_of_stability
from sgdx.training.arguments import as_keys, check_count, count_examples, require_key
from sgdx.training.loss import Loss
from sgdx.training.stepping import check_optimizer

# By default every example is used until examples × parameters passes this.
_WORK = 2**27
_FEWEST_EXAMPLES = 4096
# Where examples affect each other's loss: the default batch size, and the fewest batches from
# which to take a variance.
_USUAL_GROUP, _FEWEST_GROUPS = 64, 4


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate(Constants):
    """`Constants` that were measured near one point and need not hold elsewhere. Print it.

    With an optimizer, they describe the preconditioned loss, with the learning rate included.

    Attributes:
        edge: the optimizer's rate over the greatest stable rate, at the given batch size. Above 1,
            oscillations grow. None without an optimizer.
        threshold: the greatest L that is stable at the full batch: 2 for SGD, and 38 for momentum
            or Adam with β₁ = 0.9. None without an optimizer.
        critical_batch_size: well below it, doubling the batch halves the steps needed; well above
            it, a larger batch saves none. Without an optimizer it is plain SGD's.
        L_converged, c_converged: whether Lanczos found that value to 1%. If not, the true L is
            larger, or the true c smaller.
        examples, sampled: how many examples were used, and whether those were only a sample.
        passes: the cost, in Hessian-vector products over the whole data set.
        ahead: rough constants at the end of a short L-BFGS descent from that point. None under
            negative curvature, or with an optimizer.
        decrease, distance: how far that descent lowered the loss and moved the parameters. They are
            low estimates of the `initial_gap` and `distance` that the bounds take.
    """

    L_converged: bool
    c_converged: bool
    examples: int
    sampled: bool
    passes: float
    ahead: Constants | None
    decrease: float
    distance: float
    edge: float | None = None
    threshold: float | None = None
    critical_batch_size: float = math.nan

    @property
    def converged(self) -> bool:
        """Whether both L and c converged."""
        return self.L_converged & self.c_converged

    @property
    def negative_curvature(self) -> bool:
        """Whether the Hessian has a negative eigenvalue, so that the loss is not convex."""
        return self.c < 0

    def __str__(self) -> str:
        lines = [f"L = {self.L:.4g}, c = {self.c:.4g}, M = {self.M:.4g}, M_V = {self.M_V:.4g}"]
        if self.edge is not None:
            lines += [
                "These describe the loss as the optimizer's preconditioner and rate scale it.",
                f"The rate is {self.edge:.3g} times the edge of stability.",
            ]
        lines += [
            f"The critical batch size is about {max(self.critical_batch_size, 1):.0f}.",
            f"Local estimates from {self.examples} examples: they need not hold elsewhere.",
        ]
        if self.sampled:
            lines.append("That is a sample, which tends to overstate L and understate c.")
        if self.negative_curvature:
            lines.append("The curvature is negative: only the nonconvex results apply.")
            lines.append("To choose a rate, give `suggest` the loss, for trial runs.")
        if not self.L_converged:
            lines.append("L has not converged and may be larger: raise `iterations`.")
        if not self.c_converged:
            lines.append("c has not converged and may be smaller: raise `iterations`.")
        return "\n".join(lines)


def estimate(
    loss: Loss,
    params: PyTree,
    data: PyTree,
    optimizer: Transformation | None = None,
    state: PyTree = None,
    *,
    key: jax.Array | int,
    batch_size: int | None = None,
    model_state: PyTree = None,
    iterations: int = 200,
    examples: int | None = None,
) -> Estimate:
    """Measure a loss's curvature and noise and, given an optimizer, how stable its run is.

    L is the Hessian's largest eigenvalue in magnitude and c its least, by Lanczos. M_V is how fast
    the variance of one example's gradient grows with ‖∇f‖² along the sharpest direction. M is the
    variance left over. For a convex loss with no optimizer, a short L-BFGS descent finds a second
    point to measure, which tells M from M_V and shows `suggest` how the curvature will change.

    >>> def loss(w, points):
    ...     return jnp.mean((w[None] - points) ** 2 @ jnp.array([2.0, 0.5]))
    >>> points = jnp.array([[1.0, 0.0], [-1.0, 0.0]])
    >>> found = estimate(loss, jnp.ones(2), points, key=0)
    >>> [round(value, 3) for value in (found.L, found.c, found.M, found.M_V)]
    [4.0, 1.0, 16.0, 0.0]

    With momentum of 0.9, a curvature of 4 is stable up to a rate of 2(1 + 0.9)/4 = 0.95:

    >>> found = estimate(loss, jnp.ones(2), points, optax.sgd(0.475, momentum=0.9), key=0)
    >>> round(found.edge, 3), round(found.threshold, 1)
    (0.5, 38.0)

    Args:
        loss: as for `sgdx.fit`: a mean over the batch. It is measured in training mode.
        params: the point to measure. 16-bit parameters and data are widened to float32.
        data: a pytree of arrays with one row per example.
        optimizer: anything with optax's `init` and `update` that scales each weight's gradient
            and applies momentum. Its `update` is called on trial gradients; nothing is changed.
        state: the optimizer's state at `params`. By default a fresh one.
        key: a random key or a seed, for the Lanczos start, the sample of examples and dropout.
        batch_size: the run's batch size; None is the full batch. It decides `edge`. A loss with
            batch norm or dropout is measured on batches of this size, or of 64 if it is None.
        model_state: as for `sgdx.fit`.
        iterations: the most Lanczos iterations; each is one Hessian-vector product.
        examples: the size of a random sample to use. By default all the data, up to
            max(4096, 2²⁷/parameters) examples.

    Raises:
        ValueError: if the loss is a sum, if the optimizer is of another kind, such as Lion or Muon,
            or if it is adaptive and has seen too few gradients.
    """
    require_key(key)
    key = as_keys(key)
    flat, count = FlatLoss(loss, params, model_state, key), count_examples("data", data)
    iterations = check_count("iterations", iterations, least=2)
    batch_size = None if batch_size is None else check_count("batch_size", batch_size)
    batch = min(batch_size or count, count)
    if optimizer is not None:
        check_optimizer(optimizer)
    elif state is not None:
        raise TypeError("state was given without its optimizer: pass both, or neither")
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    sample, examples = _sample(flat, data, examples, batch_size, rng)

    def noise_share(size: int) -> float:
        """The variance of the mean of a batch drawn without replacement, over one example's."""
        return (count - size) / (size * max(count - 1, 1))

    response = PLAIN_SGD
    if optimizer is not None:
        response = measure_response(optimizer, state, flat, sample, noise_share(batch), rng)
    scaled = Scaled(flat, sample, flat.start, response)
    here = measure(scaled, rng, iterations)
    if here.L == 0:
        raise ValueError("the Hessian is zero at params, so there is no curvature to measure")
    edge = threshold = there = None
    if optimizer is not None:
        check_representative(here, examples)
        edge = edge_of_stability(scaled, here, noise_share(batch), rng)
        threshold = response.momentum.threshold
    elif here.c >= 0:
        there = look_ahead(scaled, rng)
    run_share = 0.0 if optimizer is None else noise_share(batch)
    critical = critical_batch_size(scaled, here, noise_share(examples), run_share, rng)
    return Estimate(
        here.L,
        here.c,
        here.M if there is None else max(there.M, here.M - here.M_V * here.squared_gradient),
        here.M_V,
        L_converged=here.sharpest.converged,
        c_converged=here.c_converged,
        examples=examples,
        sampled=examples < count,
        passes=flat.evaluations * examples / count,
        ahead=None if there is None else Constants(there.L, there.c, there.M, there.M_V),
        decrease=0.0 if there is None else here.loss - there.loss,
        distance=0.0 if there is None else float(np.linalg.norm(there.point - here.point)),
        edge=edge,
        threshold=threshold,
        critical_batch_size=critical,
    )


def _sample(
    flat: FlatLoss,
    data: PyTree,
    examples: int | None,
    batch_size: int | None,
    rng: np.random.Generator,
) -> tuple[PyTree, int]:
    """The examples to measure, and their number. Sets `flat.group`."""
    count = count_examples("data", data)
    if examples is None:
        examples = max(_FEWEST_EXAMPLES, _WORK // flat.start.size)
    examples = min(check_count("examples", examples), count)
    if flat.couples_examples(data, rng.spawn(1)[0]):
        flat.group = min(batch_size or _USUAL_GROUP, examples // _FEWEST_GROUPS)
        if examples < 2 * _FEWEST_GROUPS:
            raise ValueError(
                "the examples in a batch affect each other's loss, as under batch norm, so the "
                f"noise is measured between batches. That needs {2 * _FEWEST_GROUPS} examples or "
                f"more, got {examples}"
            )
        examples -= examples % flat.group
    if examples < count or flat.group > 1:
        rows = rng.choice(count, examples, replace=False)
        # Sorted rows are read faster, but examples that share a batch must be drawn at random.
        rows = np.sort(rows) if flat.group == 1 else rows
        data = jax.tree.map(lambda leaf: leaf[rows], data)
    return jax.device_put(data), examples
