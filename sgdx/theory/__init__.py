"""Convergence theory as a tool: measure a problem, predict the run, choose the step.

Bounds take numbers, arrays or tracers. An argument outside a theorem's range is a `ValueError`
that states the range or, if it is traced, gives NaN.
"""

from sgdx.theory.bounds import (
    certified_distance,
    certified_gap,
    convex_gap,
    diminishing_step_gap,
    expected_decrease,
    fixed_step_gap,
    fixed_step_gradient,
    full_batch_decrease,
    max_step,
    noise_floor,
    smooth_decrease,
    strongly_convex_gap,
    weighted_gradient_mean,
    weighted_gradient_sum,
)
from sgdx.theory.constants import Constants
from sgdx.theory.estimation import Estimate, estimate
from sgdx.theory.exact import least_squares, logistic_regression
from sgdx.theory.planning import (
    DiminishingSchedule,
    Plan,
    diminishing_plan,
    diminishing_schedule,
    fixed_step_plan,
    largest_useful_batch,
    steps_needed,
)
from sgdx.theory.rates import Rate, classify_rate
from sgdx.theory.schedule import SuggestedSchedule
from sgdx.theory.suggestion import suggest

__all__ = [
    "Constants",
    "DiminishingSchedule",
    "Estimate",
    "Plan",
    "Rate",
    "SuggestedSchedule",
    "certified_distance",
    "certified_gap",
    "classify_rate",
    "convex_gap",
    "diminishing_plan",
    "diminishing_schedule",
    "diminishing_step_gap",
    "estimate",
    "expected_decrease",
    "fixed_step_gap",
    "fixed_step_gradient",
    "fixed_step_plan",
    "full_batch_decrease",
    "largest_useful_batch",
    "least_squares",
    "logistic_regression",
    "max_step",
    "noise_floor",
    "smooth_decrease",
    "steps_needed",
    "strongly_convex_gap",
    "suggest",
    "weighted_gradient_mean",
    "weighted_gradient_sum",
]
