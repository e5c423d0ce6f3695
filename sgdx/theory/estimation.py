"""Measure the constants of any loss, near given parameters."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize

from sgdx.theory.constants import Constants
from sgdx.theory.lanczos import extreme_eigenpairs
from sgdx.theory.objective import Loss, Objective
from sgdx.training.batches import check_count, count_examples
from sgdx.training.driver import as_keys

# By default every example is used until examples × parameters passes this.
_WORK = 2**27
_FEWEST_EXAMPLES = 4096
_AHEAD_ITERATIONS = 20


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate(Constants):
    """`Constants` that were measured near one point and need not hold elsewhere. Print it.

    Attributes:
        L_converged, c_converged: whether Lanczos pinned that value to 1%. If not, the true L is
            larger, or the true c smaller.
        examples, sampled: how many examples were used, and whether those were only a sample.
        passes: the cost, in Hessian-vector products over the whole data set.
        ahead: rough constants where a short descent ended; None under negative curvature.
        decrease, distance: how far that descent lowered the loss and moved the parameters. They
            estimate the bounds' `initial_gap` and `distance`, from below.
    """

    L_converged: bool
    c_converged: bool
    examples: int
    sampled: bool
    passes: float
    ahead: Constants | None
    decrease: float
    distance: float

    @property
    def converged(self) -> bool:
        """Whether both L and c converged."""
        return self.L_converged & self.c_converged

    @property
    def negative_curvature(self) -> bool:
        """Whether the Hessian has a negative eigenvalue, so that the loss is not convex."""
        return self.c < 0

    def __str__(self) -> str:
        lines = [
            f"L = {self.L:.4g}, c = {self.c:.4g}, M = {self.M:.4g}, M_V = {self.M_V:.4g}",
            f"Local estimates from {self.examples} examples: they need not hold elsewhere.",
        ]
        if self.sampled:
            lines.append("That is a sample, which tends to overstate L and understate c.")
        if self.negative_curvature:
            lines.append("The curvature is negative: only the nonconvex results apply.")
        if not self.L_converged:
            lines.append("L has not converged and may be larger: raise `iterations`.")
        if not self.c_converged:
            lines.append("c has not converged and may be smaller: raise `iterations`.")
        return "\n".join(lines)


def estimate(
    loss: Loss,
    params: Any,
    data: Any,
    *,
    key: jax.Array | int,
    iterations: int = 200,
    examples: int | None = None,
) -> Estimate:
    """Measure `Constants` for one example's gradient of `loss(params, batch)`, a mean.

    L is the Hessian's largest eigenvalue in magnitude and c its least, by Lanczos. M_V is how fast
    the variance of the per-example gradients grows with ‖∇f‖² along the sharpest direction. M is
    the variance left over. Unless the curvature is negative, a short L-BFGS descent finds a second
    point to measure, which tells M from M_V and shows `suggest` how the curvature will change.

    Args:
        loss, params, data: as for `sgdx.fit`. Leaves that are not floating point are held fixed,
            and 16-bit parameters and data are widened to float32.
        key: seeds the Lanczos start and the sample of examples.
        iterations: the most Lanczos iterations; each is one Hessian-vector product.
        examples: the size of a random sample to use. By default all the data, up to
            max(4096, 2²⁷/parameters) examples.

    >>> import jax.numpy as jnp
    >>> def loss(w, points):
    ...     return jnp.mean((w[None] - points) ** 2 @ jnp.array([2.0, 0.5]))
    >>> points = jnp.array([[1.0, 0.0], [-1.0, 0.0]])
    >>> found = estimate(loss, jnp.ones(2), points, key=jax.random.key(0))
    >>> [round(value, 3) for value in (found.L, found.c, found.M, found.M_V)]
    [4.0, 1.0, 16.0, 0.0]
    """
    objective, count = Objective(loss, params), count_examples("data", data)
    check_count("iterations", iterations, least=2)
    if examples is None:
        examples = max(_FEWEST_EXAMPLES, _WORK // objective.start.size)
    examples = min(check_count("examples", examples), count)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(as_keys(key, needed=True))))
    if examples < count:
        rows = np.sort(rng.choice(count, examples, replace=False))
        data = jax.tree.map(lambda leaf: leaf[rows], data)
    data = jax.device_put(data)

    here = _measure(objective, data, objective.start, rng, iterations)
    if here.L == 0:
        raise ValueError("the Hessian is zero at params, so there is no curvature to measure")
    there = _look_ahead(objective, data, rng) if here.c >= 0 else None
    M = here.M if there is None else max(there.M, here.M - here.M_V * here.squared_gradient)
    return Estimate(
        here.L,
        here.c,
        M,
        here.M_V,
        L_converged=here.L_converged,
        c_converged=here.c_converged,
        examples=examples,
        sampled=examples < count,
        passes=objective.evaluations * examples / count,
        ahead=None if there is None else Constants(there.L, there.c, there.M, there.M_V),
        decrease=0.0 if there is None else here.loss - there.loss,
        distance=0.0 if there is None else float(np.linalg.norm(there.point - here.point)),
    )


class _Measurement(NamedTuple):
    """One point's constants. M is the whole variance there."""

    L: float
    c: float
    M: float
    M_V: float
    point: np.ndarray
    loss: float
    squared_gradient: float
    L_converged: bool
    c_converged: bool


def _measure(
    objective: Objective, data: Any, point: np.ndarray, rng: np.random.Generator, iterations: int
) -> _Measurement:
    def product(direction: np.ndarray) -> np.ndarray:
        results = objective.derivatives(data, point, direction)
        if not all(np.isfinite(result).all() for result in results):
            raise FloatingPointError("the loss, its gradient or its Hessian is not finite")
        return results[-1]

    start = rng.standard_normal(point.size).astype(objective.start.dtype)
    least, greatest = extreme_eigenpairs(product, start, iterations)
    sharpest = max(greatest, least, key=lambda pair: abs(pair.value))
    loss, squared, M, growth = objective.statistics(data, point, sharpest.vector)
    L = abs(sharpest.value)
    M_V = growth / L**2 if L else 0.0
    converged = sharpest.converged, least.converged
    return _Measurement(L, least.value, M, M_V, point, loss, squared, *converged)


def _look_ahead(objective: Objective, data: Any, rng: np.random.Generator) -> _Measurement | None:
    """Measure where a short descent ends, unless the loss is flat or unbounded there."""

    def value_and_grad(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, _ = objective.derivatives(data, point, objective.start)
        return value.item(), gradient.astype(float)

    # Without tolerances, how far the descent goes does not depend on the loss's scale.
    options = {"maxiter": _AHEAD_ITERATIONS, "maxfun": _AHEAD_ITERATIONS, "ftol": 0, "gtol": 0}
    start = objective.start.astype(float)
    end = scipy.optimize.minimize(
        value_and_grad, start, jac=True, method="L-BFGS-B", options=options | {"maxcor": 5}
    )
    if not np.isfinite(end.fun):
        return None
    there = _measure(objective, data, end.x, rng, _AHEAD_ITERATIONS)
    return there if there.L > 0 else None
