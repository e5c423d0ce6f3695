"""SGD and its variants for JAX: right in 16-bit, fast, and compatible with optax."""

from sgdx import ports, schedules, theory
from sgdx._convert import convert_state
from sgdx._directions import (
    scale_by_adadelta,
    scale_by_adagrad,
    scale_by_adam,
    scale_by_adamax,
    scale_by_amsgrad,
    scale_by_lion,
    scale_by_nadam,
    scale_by_radam,
    scale_by_rmsprop,
)
from sgdx._optimizer import Direction, Optimizer, from_rule
from sgdx._optimizers import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    amsgrad,
    lion,
    momentum,
    nadam,
    nadamw,
    nesterov,
    radam,
    rmsprop,
    sgd,
)
from sgdx._round_stochastically import round_stochastically
from sgdx._rows import gather_rows
from sgdx._rule import Decay, Rule, sqrt, square
from sgdx._state import State
from sgdx.training.fit import Checkpoint, DivergenceError, FitResult, fit
from sgdx.training.row_grad import row_grad, row_value_and_grad
from sgdx.training.sweep import SweepResult, sweep

__all__ = [
    "Checkpoint",
    "Decay",
    "Direction",
    "DivergenceError",
    "FitResult",
    "Optimizer",
    "Rule",
    "State",
    "SweepResult",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "amsgrad",
    "convert_state",
    "fit",
    "from_rule",
    "gather_rows",
    "lion",
    "momentum",
    "nadam",
    "nadamw",
    "nesterov",
    "ports",
    "radam",
    "rmsprop",
    "round_stochastically",
    "row_grad",
    "row_value_and_grad",
    "scale_by_adadelta",
    "scale_by_adagrad",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_amsgrad",
    "scale_by_lion",
    "scale_by_nadam",
    "scale_by_radam",
    "scale_by_rmsprop",
    "schedules",
    "sgd",
    "sqrt",
    "square",
    "sweep",
    "theory",
]
