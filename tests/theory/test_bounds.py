"""Each bound holds in simulation, and is attained where a worst case is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgdx import theory
from sgdx.theory import Constants

pytestmark = pytest.mark.usefixtures("quick_compilation")

CURVATURES = np.array([0.5, 1.0, 4.0])
# name: (f, its gradient, L, c); each has its minimum, 0, at the origin
PROBLEMS = {
    "strongly convex": (lambda w: w**2 @ CURVATURES / 2, lambda w: w * CURVATURES, 4, 0.5),
    "convex": (lambda w: np.log(np.cosh(w)).sum(-1), np.tanh, 1, 0),
    "nonconvex": (lambda w: np.log1p(w**2).sum(-1), lambda w: 2 * w / (1 + w**2), 2, -0.25),
}


def simulate(gradient, start, step_sizes, M=0.0, M_V=0.0, scale=1.0, runs=1):
    """Iterates [update, run, coordinate], with noise of variance exactly M + M_V‖∇f‖²."""
    rng, path = np.random.default_rng(0), [np.tile(np.asarray(start, float), (runs, 1))]
    for step in step_sizes:
        w = path[-1]
        g = gradient(w) * (1 + np.sqrt(M_V) * rng.choice([-1, 1], (runs, 1)))
        g = g + np.sqrt(M / w.shape[1]) * rng.choice([-1, 1], w.shape)
        path.append(w - step * scale * g)
    return np.array(path)


def round_bowl(L, M, M_V, scale, step_sizes, gap):
    """The exact expected gaps on ½L‖w‖², where the stochastic theorems are tight."""
    gaps = [gap]
    for step in scale * np.asarray(step_sizes):
        gaps.append(((1 - step * L) ** 2 + (step * L) ** 2 * M_V) * gaps[-1] + step**2 * L * M / 2)
    return np.array(gaps)


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("share", [0.1, 1.0, 1.95])
def test_full_batch_decrease_holds_and_is_attained(name, share):
    f, gradient, L, c = PROBLEMS[name]
    constants, step = Constants(L, c, 0, 0), share / L
    w = np.random.default_rng(0).normal(size=(200, 3))
    promised = theory.full_batch_decrease(constants, step, np.linalg.norm(gradient(w), axis=1))
    assert (f(w) - f(w - step * gradient(w)) >= promised).all()
    w = np.array([0, 0, 1e-3])  # The curvature is L here.
    promised = theory.full_batch_decrease(constants, step, np.linalg.norm(gradient(w)))
    assert_allclose(f(w) - f(w - step * gradient(w)), promised, rtol=1e-3)


@pytest.mark.parametrize("name", ["convex", "strongly convex"])
def test_convex_gap_holds(name):
    f, gradient, L, c = PROBLEMS[name]
    gaps = f(simulate(gradient, [6, 2, 3], [1 / L] * 50))[:, 0]
    assert (gaps <= theory.convex_gap(Constants(L, c, 0, 0), 1 / L, 7, np.arange(51))).all()


@pytest.mark.parametrize("k", [1, 7, 200])
def test_convex_gap_is_about_twice_the_worst_huber_function(k):
    # Drori and Teboulle's worst case, which ends at LR²/(4Lαk + 2).
    L, R, step = 3, 2, 0.2
    knee = R / (2 * L * step * k + 1)
    end = simulate(lambda w: L * np.clip(w, -knee, knee), [R], [step] * k)[-1, 0, 0]
    bound = theory.convex_gap(Constants(L, 0, 0, 0), step, R, k)
    assert_allclose(bound / (L * knee * (end - knee / 2)), 2 + 1 / (L * step * k))


def test_strongly_convex_gap_holds_and_the_flattest_direction_has_its_square():
    f, gradient, L, c = PROBLEMS["strongly convex"]
    constants, k = Constants(L, c, 0, 0), np.arange(31)
    gaps = f(simulate(gradient, [1, 1, 1], [0.2] * 30))[:, 0]
    assert (gaps <= theory.strongly_convex_gap(constants, 0.2, gaps[0], k)).all()
    gaps = f(simulate(gradient, [1, 0, 0], [0.2] * 30))[:, 0]
    assert_allclose(gaps, theory.strongly_convex_gap(constants, 0.2, gaps[0], 2 * k))


def test_certificates_hold_and_are_attained_in_the_flattest_direction():
    f, gradient, L, c = PROBLEMS["strongly convex"]
    w = np.vstack([[3, 0, 0], np.random.default_rng(0).normal(size=(100, 3))])
    constants, norms = Constants(L, c, 0, 0), np.linalg.norm(gradient(w), axis=1)
    assert_allclose((f(w) / theory.certified_gap(constants, norms)).max(), 1)
    distances = theory.certified_distance(constants, norms)
    assert_allclose((np.linalg.norm(w, axis=1) / distances).max(), 0.5)


@pytest.mark.parametrize("name", PROBLEMS)
def test_expected_decrease_holds(name):
    f, gradient, L, c = PROBLEMS[name]
    values = f(simulate(gradient, [1, 2, 1], [0.1], M=2, M_V=1, runs=4000)).mean(1)
    norm = np.linalg.norm(gradient(np.array([1, 2, 1])))
    assert values[0] - values[1] >= theory.expected_decrease(Constants(L, c, 2, 1), 0.1, norm) > 0


@pytest.mark.parametrize("scale", [1, 0.3])
def test_the_stochastic_bounds_are_attained_on_a_round_bowl(scale):
    L, M, M_V, gap, k = 2, 3, 1.5, 5, np.arange(41)
    constants = Constants(L, L, 4 * M, 4 * M_V).batched(4).preconditioned(scale, scale)
    step = theory.max_step(constants)
    gaps = round_bowl(L, M, M_V, scale, [step] * 40, gap)
    squares = 2 * L * gaps
    assert_allclose(theory.expected_decrease(constants, step, squares[0] ** 0.5), gap - gaps[1])
    moments = scale * squares[0], scale**2 * (M + (1 + M_V) * squares[0])
    assert_allclose(theory.smooth_decrease(constants, step, *moments), gap - gaps[1])
    assert_allclose(theory.fixed_step_gap(constants, step, gap, k), gaps)
    assert_allclose(theory.noise_floor(constants, step), gaps[-1], rtol=1e-6)
    # The nonconvex bounds give away only the gap that is left at the end.
    mean = squares[:-1].cumsum() / k[1:] + 2 * gaps[1:] / (scale * step * k[1:])
    assert_allclose(theory.fixed_step_gradient(constants, step, gap, k[1:]), mean)
    assert_allclose(theory.weighted_gradient_mean(constants, [step] * 40, gap), mean)
    assert_allclose(theory.weighted_gradient_sum(constants, [step] * 40, gap), mean * step * k[1:])


@pytest.mark.parametrize("start", [[3, 3, 3], [0, 0, 0]])
@pytest.mark.parametrize("scale", [np.ones(3), np.array([1, 0.8, 0.5])])
def test_strongly_convex_stochastic_bounds_hold(start, scale):
    f, gradient, L, c = PROBLEMS["strongly convex"]
    constants, k = Constants(L, c, 2, 1).preconditioned(scale.min(), scale.max()), np.arange(201)
    step, schedule = theory.max_step(constants), theory.diminishing_schedule(constants)
    gaps = f(simulate(gradient, start, [step] * 200, 2, 1, scale, runs=200)).mean(1)
    assert (gaps <= theory.fixed_step_gap(constants, step, gaps[0], k)).all()
    gaps = f(simulate(gradient, start, np.asarray(schedule(k[:-1])), 2, 1, scale, 200)).mean(1)
    bound = theory.diminishing_step_gap(constants, schedule.beta, schedule.gamma, gaps[0], k)
    assert (gaps <= bound).all()


@pytest.mark.parametrize("beta", [1.5, 2, 20])
def test_diminishing_step_gap_has_the_known_ratio_to_a_round_bowl(beta):
    L, scale, gamma, k = 2, 0.25, 50, np.arange(20_001)
    constants = Constants(L, L, 3, 0).preconditioned(scale, scale)
    size = beta / (L * scale)
    gaps = round_bowl(L, 3, 0, scale, size / (gamma + k[1:]), 0)
    bound = theory.diminishing_step_gap(constants, size, gamma, 0, k)
    assert (gaps <= bound).all()
    assert_allclose(gaps[-1] / bound[-1], (beta - 1) / (2 * beta - 1), rtol=2e-3)
    # From far away, the bound starts at the gap itself and is divided by γ + k + 1.
    assert_allclose(theory.diminishing_step_gap(constants, size, gamma, 90, [0, 51]), [90, 45])


@pytest.mark.parametrize("name", PROBLEMS)
def test_gradient_bounds_hold(name):
    f, gradient, L, c = PROBLEMS[name]
    constants, start, k = Constants(L, c, 2, 1), np.array([3.0, -2, 1]), np.arange(1, 201)
    cap = theory.max_step(constants)

    def squares(steps):
        return (
            (gradient(simulate(gradient, start, steps, 2, 1, runs=200)[:-1]) ** 2).sum(-1).mean(1)
        )

    means = squares([cap] * 200).cumsum() / k
    assert (means <= theory.fixed_step_gradient(constants, cap, f(start), k)).all()
    steps = cap / k**0.6
    sums = (steps * squares(steps)).cumsum()
    assert (sums <= theory.weighted_gradient_sum(constants, steps, f(start))).all()


def test_the_weighted_mean_vanishes_for_diminishing_steps_only():
    constants, k = Constants(1, -1, 1, 0), np.arange(1, 100_001)
    assert theory.weighted_gradient_mean(constants, 0.5 / k**0.6, 1)[-1] < 0.03
    assert theory.weighted_gradient_mean(constants, np.full(k.size, 0.5), 1)[-1] > 0.5


K = Constants(L=4, c=1, M=2, M_V=1)
# Each bound as a function of the step size, its largest step, and the range that it states.
RANGES = [
    (lambda k, a: theory.full_batch_decrease(k, a, 1), 0.499, r"\(0, 0.5\)"),
    (lambda k, a: theory.convex_gap(k, a, 1, 3), 0.25, r"\(0, 0.25\]"),
    (lambda k, a: theory.strongly_convex_gap(k, a, 1, 0), 0.25, r"\(0, 0.25\]"),
    (theory.noise_floor, 0.125, r"\(0, 0.125\]"),
    (lambda k, a: theory.fixed_step_gap(k, a, 1, 0), 0.125, r"\(0, 0.125\]"),
    (lambda k, a: theory.diminishing_step_gap(k, 32 * a, 31, 1, 3), 0.125, r"0.125\]|= 1,"),
    (lambda k, a: theory.fixed_step_gradient(k, a, 1, 3), 0.125, r"\(0, 0.125\]"),
    (lambda k, a: theory.weighted_gradient_mean(k, a * np.ones(2), 1)[-1], 0.125, r"0.125\]"),
    (lambda k, a: theory.steps_needed(k, a, 9, 1), 0.125, r"\(0, 0.125\]"),
]


@pytest.mark.parametrize(("bound", "largest", "stated"), RANGES)
def test_a_step_out_of_range_is_an_error_or_nan_when_traced(bound, largest, stated):
    bad = [largest * 1.01, 0.0, -0.1, np.nan]
    for step in bad:
        with pytest.raises(ValueError, match=stated):
            bound(K, step)
    traced = jax.jit(jax.vmap(bound, (None, 0)))(K, np.array([largest, *bad], np.float32))
    assert_allclose(traced, [bound(K, largest), *[np.nan] * 4], rtol=1e-4)


def test_a_concrete_step_is_checked_even_beside_tracers():
    with pytest.raises(ValueError, match=r"got 0\.2"):
        jax.jit(lambda steps: theory.fixed_step_gap(K, 0.2, 1, steps))(jnp.arange(3))


def test_tiny_rates_survive_float32():
    def gap(steps):
        return theory.fixed_step_gap(Constants(1, 1e-9, 0, 0), 1, 1, steps)

    assert_allclose(jax.jit(gap)(np.array([0, 10**9, -1])), [1, np.exp(-1), np.nan], rtol=1e-5)


def test_a_step_that_converges_at_once():
    assert_allclose(theory.strongly_convex_gap(Constants(3, 3, 0, 0), 1 / 3, 5, [0, 1]), [5, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Constants(0, 0, 0, 0), "L must be finite and positive"),
        (lambda: Constants(1, 2, 0, 0), "c <= L"),
        (lambda: Constants(1, np.nan, 0, 0), "c <= L"),
        (lambda: Constants(1, 1, np.array([1, -3]), 0), "M must .* got -3"),
        (lambda: Constants(1, 1, 0, 0, mu=2), "mu <= mu_G"),
        (lambda: K.batched(0), "batch_size"),
        (lambda: K.preconditioned(1, 2).preconditioned(1, 2), "unbiased"),
        (lambda: theory.noise_floor(Constants(1, 0, 1, 0), 0.1), "strongly convex"),
        (lambda: theory.convex_gap(Constants(1, -1, 1, 0), 0.1, 1, 1), "convex loss"),
        (lambda: theory.fixed_step_gap(K, 0.1, -1, 1), "initial_gap"),
        (lambda: theory.diminishing_step_gap(K, 1, 99, 1, 1), "beta must be above"),
        (lambda: theory.diminishing_step_gap(K, 2, 0, 1, 1), "gamma"),
        (lambda: theory.weighted_gradient_sum(K, 0.1, 1), "every update"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
