"""The theorems solved for the steps, samples and batch size that guarantee a target gap."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from sgdx.theory.arguments import Number, at_least, backend, positive, real, require
from sgdx.theory.bounds import diminishing_step_gap, max_step, noise_floor
from sgdx.theory.constants import Constants, strong_convexity


@dataclasses.dataclass(frozen=True)
class DiminishingSchedule:
    """The schedule β/(γ + j). Update j = 1, 2, ... is optax's count j − 1."""

    beta: Number
    gamma: Number

    def __call__(self, count: Number) -> Number:
        return self.beta / (self.gamma + 1 + jnp.asarray(count, float))


class Plan(NamedTuple):
    """`steps` updates of `sgd(learning_rate)`, which draw `samples` examples in all.

    The counts are whole numbers held as floats, since they can pass 2³¹.
    """

    learning_rate: Number
    steps: Number
    samples: Number


def diminishing_schedule(constants: Constants) -> DiminishingSchedule:
    """The certified schedule that starts at `max_step` and has β = 2/(cμ).

    >>> diminishing_schedule(Constants(L=4, c=1, M=1, M_V=0))
    DiminishingSchedule(beta=2.0, gamma=7.0)
    """
    beta = 2 / (strong_convexity(constants) * constants.mu)
    return DiminishingSchedule(beta, beta / max_step(constants) - 1)


def steps_needed(
    constants: Constants, step_size: Number, initial_gap: Number, target_gap: Number
) -> Number:
    """The fewest updates after which `fixed_step_gap` is at most `target_gap`."""
    floor, target = noise_floor(constants, step_size), positive("target_gap", target_gap)
    message = "target_gap must be above this step size's noise floor, {}, got {}"
    room = (target - floor) * require(target > floor, message, floor, target)
    excess = at_least(0, "initial_gap", initial_gap) - floor
    xp = backend(room, excess)
    e_folds = xp.log(xp.maximum(excess / room, 1.0))
    rate = real(step_size) * constants.c * constants.mu
    steps = xp.ceil(e_folds / -xp.log1p(-xp.where(rate >= 1, 0.5, rate)))
    return xp.where(rate >= 1, xp.minimum(steps, 1.0), steps)[()]


def fixed_step_plan(
    constants: Constants, initial_gap: Number, target_gap: Number, *, batch_size: Number = 1
) -> Plan:
    """Reach an expected `target_gap` with a fixed step.

    That is the largest certified step whose `noise_floor` is at most half the target.

    >>> plan = fixed_step_plan(Constants(L=10, c=1, M=8, M_V=0), 1.0, 0.01, batch_size=16)
    >>> print(f"{plan.steps:.0f} steps of {plan.learning_rate:.3f}, {plan.samples:.0f} samples")
    2645 steps of 0.002, 42320 samples
    """
    batch = constants.batched(batch_size)
    cap = max_step(batch)
    too_noisy = 2 * noise_floor(batch, cap) / positive("target_gap", target_gap)
    step = cap / backend(too_noisy).maximum(too_noisy, 1.0)
    steps = steps_needed(batch, step, initial_gap, target_gap)
    return Plan(real(step), steps, steps * real(batch_size))


def diminishing_plan(
    constants: Constants, initial_gap: Number, target_gap: Number, *, batch_size: Number = 1
) -> Plan:
    """Reach an expected `target_gap` with `diminishing_schedule`: k = ⌈ν/target − γ − 1⌉."""
    batch = constants.batched(batch_size)
    schedule = diminishing_schedule(batch)
    start = diminishing_step_gap(batch, schedule.beta, schedule.gamma, initial_gap, 0)
    steps = (schedule.gamma + 1) * (start / positive("target_gap", target_gap) - 1)
    xp = backend(steps)
    steps = xp.ceil(xp.maximum(steps, 0.0))
    return Plan(schedule, steps, steps * real(batch_size))


def largest_useful_batch(constants: Constants, target_gap: Number) -> Number:
    """The batch size beyond which `fixed_step_plan` needs more samples for the same target.

    The plan's step grows in proportion to the batch until it meets `max_step`, at
    b = (M/(c·target) − M_V)/μ_G². The result is never below M_V/μ_G², because up to there
    `max_step` itself grows with the batch, and the samples needed at most double.
    """
    noise = constants.M / (strong_convexity(constants) * positive("target_gap", target_gap))
    xp = backend(noise, constants.M_G)
    batch = xp.maximum(noise - constants.M_V, constants.M_V) / constants.mu_G**2
    return xp.maximum(xp.floor(batch), 1.0)
