"""`optax.transforms`."""

from typing import TYPE_CHECKING

import optax

if TYPE_CHECKING:
    from optax.transforms import *
    from optax.transforms import (
        ConditionFn,
        MaskedNode,
        per_example_global_norm_clip,
        per_example_layer_norm_clip,
        unitwise_clip,
        unitwise_norm,
    )

from sgdx._optax import optax as _optax
from sgdx.ports.optax.combining import (
    MultiSteps,
    apply_if_finite,
    chain,
    clip_by_global_norm,
    freeze,
    masked,
    named_chain,
    partition,
    selective_transform,
)
from sgdx.ports.optax.forwarding import forward
from sgdx.ports.optax.widening import Filter, ported, wrapper

conditionally_mask = wrapper(_optax.conditionally_mask)
conditionally_transform = wrapper(_optax.conditionally_transform)
flatten = wrapper(_optax.flatten)
ema = ported(_optax.ema, Filter)

__getattr__, __dir__ = forward(globals(), optax.transforms)
