"""optax, on sgdx: write `from sgdx.ports import optax` in place of `import optax`.

In float32 a script has the same trajectory and the same state, and 16-bit weights keep its small
steps. Every optimizer and wrapper is a `Link`, with `step` and `eval_params`. Any other name is
optax's own.

>>> opt = chain(clip_by_global_norm(1.0), sgd(0.5, momentum=0.9))
>>> updates, state = opt.update(4.0, opt.init(1.0))
>>> print(updates, state[1][0].trace)
-0.5 1.0
"""

from typing import TYPE_CHECKING, Any

import optax as _theirs

if TYPE_CHECKING:
    # For editors. The second import has the names that optax leaves out of its `__all__`.
    from optax import *
    from optax import (
        InjectStatefulHyperparamsState,
        MaskedNode,
        SnapshotState,
        WrappedSchedule,
        bias_correction,
        experimental,
        losses,
        microbatching,
        normalize_by_update_norm,
        perturbations,
        projections,
        safe_softmax_cross_entropy,
        scale_by_learning_rate,
        scale_by_optimistic_gradient,
        second_order,
        sigmoid_focal_loss,
        snapshot,
        squared_error,
        tree,
        tree_map_params,
        tree_utils,
        update_infinity_moment,
        update_moment,
        update_moment_per_elem_norm,
        warmup_constant_schedule,
        with_extra_args_support,
    )

    from sgdx.ports.optax.transforms import (
        conditionally_mask,
        conditionally_transform,
        ema,
        flatten,
    )

from sgdx._optax import optax as _optax
from sgdx.links.applying import apply_updates
from sgdx.ports.optax import contrib, forwarding, schedules, transforms, widening
from sgdx.ports.optax.directions import (
    scale_by_adadelta,
    scale_by_adam,
    scale_by_adamax,
    scale_by_amsgrad,
    scale_by_lion,
    scale_by_radam,
)
from sgdx.ports.optax.optimizers import (
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    adamaxw,
    adamw,
    amsgrad,
    lamb,
    lars,
    lion,
    nadam,
    nadamw,
    radam,
    rmsprop,
    sgd,
)
from sgdx.ports.optax.schedules import inject_hyperparams, inject_stateful_hyperparams
from sgdx.ports.optax.transforms import (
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
from sgdx.ports.optax.widening import incremental_update

multi_transform = partition

# A later optax may have dropped one of these.
globals().update(
    (name, getattr(transforms, name))
    for name in ("conditionally_mask", "conditionally_transform", "ema", "flatten")
    if name in vars(transforms)
)

adabelief = widening.ported(_optax.adabelief)
adan = widening.ported(_optax.adan)
fromage = widening.ported(_optax.fromage)
noisy_sgd = widening.ported(_optax.noisy_sgd)
novograd = widening.ported(_optax.novograd)
optimistic_adam = widening.ported(_optax.optimistic_adam)
optimistic_adam_v2 = widening.ported(_optax.optimistic_adam_v2)
optimistic_gradient_descent = widening.ported(_optax.optimistic_gradient_descent)
polyak_sgd = widening.ported(_optax.polyak_sgd)
rprop = widening.ported(_optax.rprop)
sign_sgd = widening.ported(_optax.sign_sgd)
signum = widening.ported(_optax.signum)
sm3 = widening.ported(_optax.sm3)
yogi = widening.ported(_optax.yogi)
lookahead = widening.ported(_optax.lookahead, widening.Reshaping)
lbfgs = widening.ported(_optax.lbfgs, widening.MeasuresWeights)
scale_by_distance_over_gradients = widening.ported(
    _optax.scale_by_distance_over_gradients, widening.MeasuresWeights
)

__getattr__, __dir__ = forwarding.forward(globals(), _theirs)
