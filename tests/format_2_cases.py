"""The optimizers whose states sgdx 0.2.0 saved in saved_states/format_2.tar.xz.

Each stands for a user's program, so do not edit one. A new case needs a new archive. The states are
those after 43 steps: between SOAP's refreshes, within an accumulation, and late in an average.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from sgdx import ports, schedules

SHAPES = {"wide": ((3, 4), "float32"), "narrow": ((4, 3), "bfloat16"), "bias": ((3,), "float32")}
PRECISIONS = ("auto", "32bit", "16bit", "8bit")
MATRICES = {"wide": True, "narrow": True, "bias": False}


def random_tree(seed):
    rng = np.random.default_rng(seed)
    return {
        k: jnp.asarray(rng.standard_normal(shape), dtype) for k, (shape, dtype) in SHAPES.items()
    }


def each(module, names, precisions=("auto",), **keywords):
    """A case for each of a module's optimizers in each precision, at a rate of 0.1."""
    prefix = module.__name__.rpartition(".")[2]
    arguments = () if names.startswith("scale_by") else (0.1,)

    def build(name, precision):
        chosen = {} if precision == "auto" else {"state_precision": precision}
        return getattr(module, name)(*arguments, **keywords, **chosen)

    return {
        "-".join([prefix, name, *keywords, precision]): partial(build, name, precision)
        for name in names.split()
        for precision in precisions
    }


def heavy_ball(g, s, lr, b):
    s.velocity = b * s.velocity + g
    return -lr * s.velocity


def recipe(library, last):
    links = library.clip_by_global_norm(1.0), library.adamw(0.1), last
    return library.apply_if_finite(library.MultiSteps(library.chain(*links), 2), 3)


def groups(library):
    rules = {"a": library.adam(0.1), "b": library.sgd(0.1, 0.9), "c": optax.set_to_zero()}
    return library.partition(rules, {"wide": "a", "narrow": "b", "bias": "c"})


port, ENDS = ports.optax, ("auto", "8bit")
CASES = {
    **each(sgdx, "sgd momentum nesterov adagrad rmsprop adadelta lion lars", PRECISIONS),
    **each(sgdx, "adam adamw adamax amsgrad nadam nadamw radam lamb", PRECISIONS),
    **each(sgdx, "adafactor schedule_free_adamw", PRECISIONS),
    **each(sgdx, "adafactor", PRECISIONS, min_dim_size_to_factor=2, momentum=0.9),
    **each(sgdx, "rmsprop", PRECISIONS, centered=True, momentum=0.9),
    **each(sgdx, "muon soap", PRECISIONS, weight_decay=0.1, mask=MATRICES),
    **each(sgdx, "soap", longest_side=3, weight_decay=0.0),
    **each(
        sgdx, "adam", mu_dtype="bfloat16", multipliers={"wide": 2.0, "narrow": 1.0, "bias": 0.5}
    ),
    **each(sgdx, "scale_by_adadelta scale_by_adagrad scale_by_adam scale_by_adamax"),
    **each(sgdx, "scale_by_amsgrad scale_by_lion scale_by_nadam scale_by_radam scale_by_rmsprop"),
    **each(ports.torch, "SGD Adadelta Adafactor Adagrad RMSprop"),
    **each(ports.torch, "Adam AdamW Adamax NAdam RAdam", ENDS),
    **each(ports.torch, "SGD RMSprop", momentum=0.9),
    **each(ports.torch, "Adam", amsgrad=True, maximize=True),
    **each(ports.keras, "SGD Adadelta Adafactor Adagrad Lion RMSprop"),
    **each(ports.keras, "Adam AdamW Adamax Lamb Nadam", ENDS),
    **each(ports.keras, "SGD RMSprop", momentum=0.9),
    **each(ports.keras, "Adam", use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2),
    **each(ports.keras, "SGD", clipnorm=1.0),
    **each(ports.keras, "SGD", global_clipnorm=1.0),
    **each(ports.keras, "SGD", clipvalue=0.5),
    **each(port, "sgd adadelta adafactor adagrad lars lion rmsprop adamaxw nadamw"),
    **each(port, "adam adamw adamax amsgrad lamb nadam radam", ENDS),
    **each(port, "sgd", momentum=0.9),
    **each(port, "rmsprop", centered=True, momentum=0.9, bias_correction=True),
    **each(port, "adafactor", min_dim_size_to_factor=2, momentum=0.9),
    **each(port, "scale_by_adadelta scale_by_adam scale_by_adamax scale_by_amsgrad"),
    **each(port, "scale_by_lion scale_by_radam"),
    # The port runs these in optax's own code.
    **each(port, "adabelief yogi"),
    **each(port.contrib, "muon schedule_free_adamw"),
    "torch-Muon": lambda: sgdx.by_plan(ports.torch.Muon(0.1), ports.torch.AdamW(0.1)),
    "own-rule": lambda: sgdx.from_rule(sgdx.Rule(heavy_ball, {"velocity": "signed"}), 0.1, b=0.9),
    "schedules": lambda: sgdx.adam(
        schedules.step_decay(0.2, 0.5, 20), b1=schedules.momentum_ramp(100)
    ),
    "plateau-rate": lambda: sgdx.adam(schedules.on_plateau(0.2, patience=30)),
    "plateau-link": lambda: sgdx.chain(sgdx.adam(0.2), schedules.on_plateau(1.0, patience=30)),
    "recipe": lambda: recipe(sgdx, sgdx.average_weights(0.5)),
    "groups": lambda: groups(sgdx),
    "accumulation": lambda: sgdx.MultiSteps(sgdx.adam(0.1), 4, accumulator_dtype=jnp.float32),
    "foreign": lambda: sgdx.chain(optax.sgd(0.1, 0.9)),
    "rounding": lambda: optax.chain(optax.sgd(0.1), sgdx.round_stochastically()),
    "optax-recipe": lambda: recipe(port, port.scale(0.5)),
    "optax-groups": lambda: groups(port),
    "optax-schedule": lambda: port.sgd(port.linear_schedule(0.2, 0.0, 100), 0.9),
    "optax-adamw-schedule": lambda: port.adamw(port.cosine_decay_schedule(0.2, 100)),
    "optax-injected": lambda: port.inject_hyperparams(port.adam)(port.linear_schedule(0.2, 0, 99)),
    "optax-masked": lambda: port.masked(port.adam(0.1), MATRICES),
    "optax-frozen": lambda: port.chain(port.adam(0.1), port.freeze(MATRICES | {"wide": False})),
    "optax-named": lambda: port.named_chain(("clip", port.clip(1.0)), ("adam", port.adam(0.1))),
}


def step(name, opt, grads, state, params):
    """(state, params) after a step. The value for a plateau rule never improves."""
    extra = {"value": 1.0} if name.startswith("plateau") else {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        updates, state = opt.update(grads, state, params, **extra)
        return state, optax.apply_updates(params, updates)


def readings(opt, state, params):
    """What a user reads from a state: the weights to evaluate, and the decoded moments."""
    evaluated = opt.eval_params(state, params) if isinstance(opt, sgdx.Link) else params
    return evaluated, opt.moments(state) if isinstance(state, sgdx.State) else None


def train(start, steps):
    """A run of `fit` that stops within an epoch."""
    x = np.cos(np.arange(36, dtype=np.float32)).reshape(12, 3)

    def loss(params, x):
        return jnp.mean((x @ params["wide"] - 1) ** 2)

    options = {"batch_size": 4, "key": jax.random.key(0), "progress": False}
    return sgdx.fit(loss, start, x, sgdx.adam(0.1), steps=steps, **options).checkpoint
