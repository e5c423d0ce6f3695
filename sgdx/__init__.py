"""SGD and its variants for JAX: right in 16-bit, fast, and compatible with optax."""

from sgdx import convert, ports, schedules, theory
from sgdx.convert.recipes import convert_state
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction, Optimizer
from sgdx.engine.rows import gather_rows
from sgdx.links.accumulation import MultiSteps
from sgdx.links.applying import apply_updates
from sgdx.links.averaging import average_weights
from sgdx.links.chain import chain
from sgdx.links.clipping import clip_by_global_norm
from sgdx.links.groups import partition
from sgdx.links.planned import by_plan
from sgdx.links.recording import record_norms
from sgdx.links.rounding import round_stochastically
from sgdx.links.skipping import apply_if_finite
from sgdx.optimizers.directions import (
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
from sgdx.optimizers.elementwise import (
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
from sgdx.optimizers.factory import from_rule
from sgdx.optimizers.layerwise import adafactor, lamb, lars
from sgdx.optimizers.matrix import mousse, muon, normuon, soap
from sgdx.optimizers.schedule_free import schedule_free_adamw
from sgdx.optimizers.width import width_multipliers
from sgdx.release.train_step import train_step
from sgdx.rows.row_grad import row_grad, row_value_and_grad
from sgdx.rules.plan import Matrix, plan
from sgdx.rules.rule import Decay, Rule, sqrt, square
from sgdx.state.format import State
from sgdx.state.shardings import state_shardings
from sgdx.training.fit import fit
from sgdx.training.results import Checkpoint, DivergenceError, FitResult
from sgdx.training.sweep import SweepResult, sweep

__all__ = [
    "Checkpoint",
    "Decay",
    "Direction",
    "DivergenceError",
    "FitResult",
    "Link",
    "Matrix",
    "MultiSteps",
    "Optimizer",
    "Rule",
    "State",
    "SweepResult",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "amsgrad",
    "apply_if_finite",
    "apply_updates",
    "average_weights",
    "by_plan",
    "chain",
    "clip_by_global_norm",
    "convert",
    "convert_state",
    "fit",
    "from_rule",
    "gather_rows",
    "lamb",
    "lars",
    "lion",
    "momentum",
    "mousse",
    "muon",
    "nadam",
    "nadamw",
    "nesterov",
    "normuon",
    "partition",
    "plan",
    "ports",
    "radam",
    "record_norms",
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
    "schedule_free_adamw",
    "schedules",
    "sgd",
    "soap",
    "sqrt",
    "square",
    "state_shardings",
    "sweep",
    "theory",
    "train_step",
    "width_multipliers",
]
