from sgdx._fit import Checkpoint, DivergenceError, FitResult, fit
from sgdx._sweep import SweepResult, sweep
