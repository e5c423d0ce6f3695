"""`optax.schedules`."""

from typing import TYPE_CHECKING

import optax

if TYPE_CHECKING:
    from optax.schedules import *

from sgdx.ports.optax.forwarding import forward
from sgdx.ports.optax.injection import inject_hyperparams

inject_stateful_hyperparams = inject_hyperparams

__getattr__, __dir__ = forward(globals(), optax.schedules)
