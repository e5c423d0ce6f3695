"""`optax.contrib`."""

from typing import TYPE_CHECKING

from optax import contrib as _theirs

if TYPE_CHECKING:
    from optax.contrib import *

from sgdx._optax import contrib as _contrib
from sgdx.ports.optax.forwarding import forward
from sgdx.ports.optax.newton_schulz import muon as muon
from sgdx.ports.optax.widening import MeasuresWeights, Reshaping, ReshapingFilter, ported, wrapper

acprop = ported(_contrib.acprop)
ademamix = ported(_contrib.ademamix)
adopt = ported(_contrib.adopt)
cocob = ported(_contrib.cocob)
dadapt_adamw = ported(_contrib.dadapt_adamw)
dog = ported(_contrib.dog, MeasuresWeights)
dowg = ported(_contrib.dowg, MeasuresWeights)
galore = ported(_contrib.galore)
madgrad = ported(_contrib.madgrad)
mechanize = ported(_contrib.mechanize, MeasuresWeights)
momo = ported(_contrib.momo)
momo_adam = ported(_contrib.momo_adam)
prodigy = ported(_contrib.prodigy, MeasuresWeights)
sam = ported(_contrib.sam)
schedule_free = ported(_contrib.schedule_free)
schedule_free_adamw = ported(_contrib.schedule_free_adamw)
schedule_free_sgd = ported(_contrib.schedule_free_sgd)
simplified_ademamix = ported(_contrib.simplified_ademamix)
sophia = ported(_contrib.sophia)
split_real_and_imaginary = wrapper(_contrib.split_real_and_imaginary)
dpsgd = ported(_contrib.dpsgd, Reshaping)
differentially_private_aggregate = ported(
    _contrib.differentially_private_aggregate, ReshapingFilter
)

__getattr__, __dir__ = forward(globals(), _theirs)
