"""How an optimizer's updates depend on its gradients, found by calling `update`.

It is probed with gradients of the usual magnitude that differ only in their signs. Second moments
and clipping norms ignore signs, so all probes meet the same preconditioner, and differences
between their updates are linear in the gradients. Nothing here reads the optimizer's state.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdx._trees import PyTree
from sgdx.links.foreign import Transformation
from sgdx.theory.flat_loss import FlatLoss, flatten, widen
from sgdx.training.stepping import check_state

# Three updates fit the momentum, and a fourth checks it.
_UPDATES = 4
# How far the response may be from linear, and the momentum from geometric.
_SIGN_TOLERANCE, _SIZE_TOLERANCE, _MOMENTUM_TOLERANCE = 0.1, 0.18, 0.05
_MOST_MOMENTUM = 0.9991
# The least probe, as a share of its leaf's mean. A smaller one is lost in the momentum's rounding.
_LEAST_PROBE = 1e-3
_SIGNS = np.array([-1, 1], np.int8)
_REMEDY = "suggest(loss, params, data, optimizer, ...) can still choose their rate"

# From a gradient for each update, in rows, to the first update and the last.
_Runner = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Momentum(NamedTuple):
    """A gradient's weight in the updates that follow it: 1, carry, carry·β, carry·β², ...

    Heavy-ball momentum and Adam have carry = β, and Nesterov's has β²/(1 + β).
    """

    carry: float = 0.0
    beta: float = 0.0

    @property
    def total(self) -> float:
        """The sum of the weights: the gain for a gradient that stays the same."""
        return 1 + self.carry / (1 - self.beta)

    @property
    def threshold(self) -> float:
        """The greatest stable curvature, times the rate and `total`. It is 2 without momentum."""
        return 2 * self.total / (1 - self.carry / (1 + self.beta))

    def noise_gain(self, curvature: np.ndarray) -> np.ndarray:
        """Curvature times a weight's stationary variance, under gradient noise of variance 1.

        The weight is an ARMA(2, 1) process. Without momentum this is 1/(2 − curvature).
        """
        p, q = 1 / self.total, (self.carry - self.beta) / self.total
        a1, a2 = curvature * p - 1 - self.beta, self.beta + curvature * q
        variance = ((p**2 + q**2) * (1 + a2) - 2 * p * q * a1) / ((1 - a2) * (1 + a2 - a1))
        return variance / (p + q)


class Response(NamedTuple):
    """An optimizer as a diagonal preconditioner and momentum.

    Attributes:
        rates: how far a unit of gradient moves each weight, summed over all later updates.
        scales: `rates`, rescaled where a leaf has another momentum, so one threshold serves all.
        momentum: that of the largest leaf that moves.
    """

    rates: np.ndarray
    scales: np.ndarray
    momentum: Momentum


PLAIN_SGD = Response(np.ones((), np.float32), np.ones((), np.float32), Momentum())


def measure_response(
    optimizer: Transformation,
    state: PyTree,
    flat: FlatLoss,
    data: PyTree,
    noise_share: float,
    rng: np.random.Generator,
) -> Response:
    """The response at `state`, for batches whose variance is `noise_share` of one example's."""
    point = flat.start
    loss, gradient, _ = flat.finite_derivatives(data, point, point)
    run = _runner(optimizer, state, flat, loss.item())
    # A gradient that is nearly zero here would get a huge adaptive rate, but one step would
    # change it. So no probe is smaller than the change that a step with random signs makes.
    step = run(_floored(np.abs(gradient), flat.slices)[None])[0]
    here = flat.statistics(data, point, step * rng.choice(_SIGNS, step.size))
    squares = np.maximum(
        here.gradient**2 + noise_share * here.gradient_variance,
        here.product**2 + noise_share * here.product_variance,
    )
    probe = _floored(np.sqrt(squares), flat.slices)
    gain, parts, sign_errors, size_errors = _probe(run, probe, flat.slices, rng)
    if not all(np.isfinite(x).all() for x in (gain, sign_errors, size_errors)):
        raise FloatingPointError("the optimizer's update is not finite at this state")

    sizes = np.abs(parts).sum(0)
    moving = {name: at for name, at in flat.slices.items() if np.any(sizes[at] + gain[at])}
    if not moving or not (gain.any() and parts[0].any()):
        raise ValueError(
            f"the optimizer skips one of its next {_UPDATES} updates from this state. If a "
            "schedule is at zero, measure in the middle of the run. If it accumulates gradients, "
            "pass the inner optimizer and its state, and the accumulated batch_size"
        )
    main, momenta = None, {}
    for name, at in sorted(moving.items(), key=lambda item: item[1].start - item[1].stop):
        if not (
            gain[at].any()
            and sign_errors[at].sum() < _SIGN_TOLERANCE * sizes[at].sum()
            and size_errors[at].sum() < _SIZE_TOLERANCE * np.abs(parts[0, at]).sum()
        ):
            raise ValueError(
                f"the update of params{name} is not each weight's own gradients times a rate, so "
                "it has no edge of stability to measure. Rules that take a sign (Lion), mix the "
                "weights of a matrix (Muon, SOAP) or fix the update's norm (LAMB) are of this "
                f"kind. {_REMEDY}"
            )
        error = max(sign_errors[at].sum() / sizes[at].sum(), sign_errors.sum() / sizes.sum())
        momenta[name] = _fit_momentum(name, parts[:, at].sum(1, dtype=float), float(error), main)
        main = main or momenta[name]

    assert main is not None
    rates = np.maximum(gain, 0)
    scales = rates.copy()
    for name, momentum in momenta.items():
        rates[moving[name]] *= momentum.total
        scales[moving[name]] *= momentum.total * main.threshold / momentum.threshold
    return Response(rates, scales, main)


class _Probed(NamedTuple):
    """Each weight's response. All but `gain` are times the probe: first-order changes in loss."""

    gain: np.ndarray  # minus the first update, divided by its gradient
    parts: np.ndarray  # row k: what the gradient from k updates before adds to the last update
    sign_errors: np.ndarray  # under other signs, the last update's error from the sum of its parts
    size_errors: np.ndarray  # how far the newest part is from proportional to its gradient


def _probe(
    run: _Runner, probe: np.ndarray, leaves: dict[str, slice], rng: np.random.Generator
) -> _Probed:
    signs, others = rng.choice(_SIGNS, (2, _UPDATES, probe.size))
    first, last = run(signs * probe)

    def with_factor(update: int, factor: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        rows = signs * probe
        rows[update] *= factor
        return run(rows)

    firsts, lasts = zip(*(with_factor(update, -1) for update in range(_UPDATES)), strict=True)
    parts = (np.stack(lasts) - last) * signs / 2
    sign_errors = run(others * probe)[1] - last + np.sum(parts * (others - signs), 0)

    # Every other gradient is halved. Clipping may then scale a whole leaf, which is no error.
    uneven = np.resize(np.array([1, 0.5], probe.dtype), probe.size)
    newest = (with_factor(-1, -uneven)[1] - with_factor(-1, uneven)[1]) * signs[-1] / 2
    expected = uneven * parts[-1]
    for at in leaves.values():
        if total := probe[at] @ expected[at]:
            expected[at] *= probe[at] @ newest[at] / total
    return _Probed(
        (firsts[0] - first) * signs[0] / (2 * probe),
        probe * parts[::-1],
        probe * np.abs(sign_errors),
        probe * np.abs((newest - expected) / uneven),
    )


def _runner(optimizer: Transformation, state: PyTree, flat: FlatLoss, loss: float) -> _Runner:
    """A function from rows of gradients to their first and last updates. The weights stay put."""
    if state is None:
        state = optimizer.init(flat.weights)
    else:
        check_state(state, jax.eval_shape(optimizer.init, flat.weights))
    # With 16-bit weights, rounding would hide the updates.
    state, weights = jax.tree.map(widen, state), flat.unflatten(flat.start)
    update = jax.jit(optax.with_extra_args_support(optimizer).update)

    def run(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        now, updates = state, []
        for row in rows:
            with jax.numpy_dtype_promotion("standard"):
                grads = flat.unflatten(row)
                change, now = update(grads, now, weights, value=jnp.asarray(loss))
            updates.append(change)
        return flatten(updates[0]), flatten(updates[-1])

    return run


def _floored(magnitudes: np.ndarray, leaves: dict[str, slice]) -> np.ndarray:
    floored = magnitudes.copy()
    for at in leaves.values():
        typical = magnitudes[at].mean() or magnitudes.mean() or _LEAST_PROBE
        floored[at] = np.maximum(magnitudes[at], _LEAST_PROBE * typical)
    return floored


def _fit_momentum(name: str, weights: np.ndarray, error: float, main: Momentum | None) -> Momentum:
    """Momentum from the last gradients' weights in an update, newest first, within `error`."""
    if weights[0] < 0:
        raise ValueError(
            f"the update of params{name} points uphill. A scale_by_* direction has no rate: "
            "chain it with optax.scale_by_learning_rate"
        )
    earlier = weights[1:] / weights[0]

    def misfit(momentum: Momentum) -> float:
        return np.abs(earlier - momentum.carry * momentum.beta ** np.arange(len(earlier))).max()

    # Rounding blurs a small leaf's figures, so first try the largest leaf's momentum, and none.
    for known in (main, Momentum()):
        if known is not None and misfit(known) <= 3 * error + 1e-6:
            return known
    carry, before = float(earlier[0]), float(earlier[:-1].sum())
    beta = max(float(earlier[1:].sum()) / before, 0.0) if before else 0.0
    fitted = Momentum(min(carry, beta), beta)
    if misfit(fitted) > _MOMENTUM_TOLERANCE or beta > _MOST_MOMENTUM or carry <= beta - 1:
        raise ValueError(
            f"the update of params{name} weights its last gradients as 1, "
            f"{', '.join(f'{x:.3g}' for x in earlier)}, which is not momentum that decays "
            "geometrically. If the rate or the moments are changing fast, measure in the middle "
            f"of the run. optax's schedule-free rules and two momenta never qualify. {_REMEDY}"
        )
    return fitted
