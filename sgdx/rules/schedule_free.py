"""Schedule-Free AdamW.

The state holds `lead`, which is z − y, in place of the paper's z. It starts at zero, and is small
beside the weights, so 16 bits hold it far more finely than they would hold z.
"""

from jax import Array
from jax.typing import ArrayLike

from sgdx.rules.arithmetic import with_decay
from sgdx.rules.rule import Decay, Moments, Rule, sqrt, square


def schedule_free(
    g: Array,
    s: Moments,
    w: Array,
    lr: Array,
    b1: Array,
    b2: Decay,
    eps: Array,
    weight_decay: Array | None,
    c: ArrayLike = 1.0,
    cautious_decay: bool = False,
) -> Array:
    s.v = b2.average(s.v, square(g))
    u = with_decay(g / (sqrt(b2.debias(s.v)) + eps), w, weight_decay, cautious_decay)
    lead = s.lead - lr * b1 * u
    s.lead = lead - c * lead
    return c * lead - lr * (1 - b1) * u


def average(w: Array, s: Moments, b1: Array) -> Array:
    return w - (1 - b1) / b1 * s.lead


SCHEDULE_FREE = Rule(schedule_free, {"lead": "signed", "v": "square"}, ("b2",), iterate=average)
