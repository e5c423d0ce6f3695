"""The convergence theorems, one function each.

Δₖ is f(wₖ) − f* after k updates, so `steps=0` is the starting point. The stochastic results are
those of Bottou, Curtis and Nocedal, "Optimization Methods for Large-Scale Machine Learning",
section 4. They assume independent draws.
"""

import numpy as np

from sgdx.theory.arguments import Number, at_least, backend, positive, real, require, within
from sgdx.theory.constants import Constants, strong_convexity


def full_batch_decrease(constants: Constants, step_size: Number, grad_norm: Number) -> Number:
    """The least that a full-batch step lowers f: α(1 − Lα/2)‖∇f‖², for α < 2/L."""
    step, limit = real(step_size), 2 / constants.L
    message = "step_size must be in (0, 2/L) = (0, {}), got {}"
    step = step * require((step > 0) & (step < limit), message, limit, step)
    return step * (1 - constants.L * step / 2) * at_least(0, "grad_norm", grad_norm) ** 2


def convex_gap(constants: Constants, step_size: Number, distance: Number, steps: Number) -> Number:
    """Full batch, convex f, α ≤ 1/L: Δₖ ≤ R²/(2αk), where R = `distance` = ‖w₀ − w*‖."""
    message = "this result needs a convex loss (c >= 0), got c = {}"
    convex = require(constants.c >= 0, message, constants.c)
    travel = _full_batch_step(constants, step_size) * at_least(0, "steps", steps)
    return convex * _over(at_least(0, "distance", distance) ** 2, 2 * travel)


def strongly_convex_gap(
    constants: Constants, step_size: Number, initial_gap: Number, steps: Number
) -> Number:
    """Full batch, strongly convex f, α ≤ 1/L: Δₖ ≤ (1 − αc)ᵏ Δ₀."""
    rate = _full_batch_step(constants, step_size) * strong_convexity(constants)
    return _contraction(rate, steps) * at_least(0, "initial_gap", initial_gap)


def certified_gap(constants: Constants, grad_norm: Number) -> Number:
    """A stopping certificate for strongly convex f: f(w) − f* ≤ ‖∇f(w)‖²/(2c)."""
    return at_least(0, "grad_norm", grad_norm) ** 2 / (2 * strong_convexity(constants))


def certified_distance(constants: Constants, grad_norm: Number) -> Number:
    """A stopping certificate for strongly convex f: ‖w − w*‖ ≤ (2/c)‖∇f(w)‖."""
    return 2 * at_least(0, "grad_norm", grad_norm) / strong_convexity(constants)


def smooth_decrease(
    constants: Constants, step_size: Number, alignment: Number, second_moment: Number
) -> Number:
    """The least expected decrease along any random direction g: α∇fᵀE[g] − ½α²L E‖g‖².

    `alignment` is ∇fᵀE[g] and `second_moment` is E‖g‖². A negative result allows f to rise.
    """
    step = positive("step_size", step_size)
    second_moment = at_least(0, "second_moment", second_moment)
    return step * real(alignment) - step**2 * constants.L * second_moment / 2


def expected_decrease(constants: Constants, step_size: Number, grad_norm: Number) -> Number:
    """The least expected decrease of a stochastic step: (μ − ½αLM_G)α‖∇f‖² − ½α²LM."""
    squared = at_least(0, "grad_norm", grad_norm) ** 2
    second_moment = constants.M + constants.M_G * squared
    return smooth_decrease(constants, step_size, constants.mu * squared, second_moment)


def max_step(constants: Constants) -> Number:
    """The largest step that the stochastic theorems certify: μ/(LM_G).

    >>> max_step(Constants(L=10, c=1, M=8, M_V=4).batched(4))
    0.05
    """
    return constants.mu / (constants.L * constants.M_G)


def noise_floor(constants: Constants, step_size: Number) -> Number:
    """The limit of `fixed_step_gap`: B = αLM/(2cμ), for strongly convex f and α ≤ `max_step`."""
    step = _stochastic_step(constants, step_size)
    return step * constants.L * constants.M / (2 * strong_convexity(constants) * constants.mu)


def fixed_step_gap(
    constants: Constants, step_size: Number, initial_gap: Number, steps: Number
) -> Number:
    """Strongly convex f, α ≤ `max_step`: EΔₖ ≤ B + (1 − αcμ)ᵏ(Δ₀ − B), B the `noise_floor`.

    >>> constants = Constants(L=2, c=1, M=1, M_V=0)
    >>> fixed_step_gap(constants, 0.5, initial_gap=4.5, steps=[0, 1, 2, 100])
    array([4.5, 2.5, 1.5, 0.5])
    """
    floor = noise_floor(constants, step_size)
    left = _contraction(real(step_size) * constants.c * constants.mu, steps)
    return floor * (1 - left) + left * at_least(0, "initial_gap", initial_gap)


def diminishing_step_gap(
    constants: Constants, beta: Number, gamma: Number, initial_gap: Number, steps: Number
) -> Number:
    """Strongly convex f, update j = 1, 2, ... of size β/(γ + j): EΔₖ ≤ ν/(γ + k + 1).

    Here ν = max{β²LM/(2(βcμ − 1)), (γ + 1)Δ₀}. It needs β > 1/(cμ), γ > 0 and a first step no
    larger than `max_step`. `diminishing_schedule` chooses β and γ.
    """
    beta, gamma = real(beta), positive("gamma", gamma)
    least = 1 / (strong_convexity(constants) * constants.mu)
    beta = beta * require(beta > least, "beta must be above 1/(c mu) = {}, got {}", least, beta)
    first = _stochastic_step(constants, beta / (gamma + 1), "the first step, beta/(gamma + 1),")
    # The maximum is taken on ν/(γ + 1), which is the bound at the start.
    noise = first * beta * constants.L * constants.M / (2 * (beta / least - 1))
    initial_gap = at_least(0, "initial_gap", initial_gap)
    start = backend(noise, initial_gap).maximum(noise, initial_gap)
    return start * (gamma + 1) / (gamma + 1 + at_least(0, "steps", steps))


def fixed_step_gradient(
    constants: Constants, step_size: Number, initial_gap: Number, steps: Number
) -> Number:
    """Any smooth f, α ≤ `max_step`: the mean of E‖∇f‖² is at most αLM/μ + 2Δ₀/(Kμα).

    The mean is over w₀, ..., w_{K−1}, where the K updates took their gradients, and Δ₀ is f(w₀)
    less any lower bound on f.
    """
    step = _stochastic_step(constants, step_size)
    travel = step * at_least(0, "steps", steps)
    transient = _over(2 * at_least(0, "initial_gap", initial_gap), travel)
    return (step * constants.L * constants.M + transient) / constants.mu


def weighted_gradient_sum(constants: Constants, step_sizes: Number, initial_gap: Number) -> Number:
    """Any smooth f, every αⱼ ≤ `max_step`: Σαⱼ E‖∇f(wⱼ₋₁)‖² ≤ 2Δ₀/μ + (LM/μ)Σαⱼ².

    `step_sizes` lists α₁, ..., α_K along its last axis. The result has the bound after each update.
    """
    if np.ndim(step_sizes) == 0:
        raise ValueError("step_sizes must list the size of every update, got one number")
    steps = _stochastic_step(constants, step_sizes, "every step size")
    noise = constants.L * constants.M * (steps**2).cumsum(-1)
    return (2 * at_least(0, "initial_gap", initial_gap) + noise) / constants.mu


def weighted_gradient_mean(constants: Constants, step_sizes: Number, initial_gap: Number) -> Number:
    """`weighted_gradient_sum` over Σαⱼ: a bound on the α-weighted mean of E‖∇f‖².

    It bounds the least E‖∇f‖² so far too, and tends to 0 if Σα = ∞ and Σα² < ∞.
    """
    return weighted_gradient_sum(constants, step_sizes, initial_gap) / real(step_sizes).cumsum(-1)


def _full_batch_step(constants: Constants, step_size: Number) -> Number:
    return _capped("step_size", step_size, "1/L", 1 / constants.L)


def _stochastic_step(constants: Constants, step_size: Number, name: str = "step_size") -> Number:
    return _capped(name, step_size, "mu/(L M_G)", max_step(constants))


def _capped(name: str, step_size: Number, formula: str, cap: Number) -> Number:
    step = real(step_size)
    message = f"{name} must be in (0, {formula}] = (0, {{}}], got {{}}"
    return step * require((step > 0) & within(step, cap), message, cap, step)


def _contraction(rate: Number, steps: Number) -> Number:
    """(1 − rate)^steps, accurate when 1 − rate would round to 1."""
    steps = at_least(0, "steps", steps)
    xp = backend(rate, steps)
    at_once = rate >= 1
    return xp.where(at_once, 0.0**steps, xp.exp(steps * xp.log1p(-xp.where(at_once, 0.0, rate))))


def _over(numerator: Number, travel: Number) -> Number:
    """The quotient by the sum of the step sizes. Before the first update it is infinite."""
    xp = backend(numerator, travel)
    return numerator / xp.where(travel == 0, 1.0, travel) + xp.where(travel == 0, np.inf, 0.0)
