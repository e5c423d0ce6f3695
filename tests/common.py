import contextlib
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sgdx
from tests.reference import DEFAULTS

RULES = list(DEFAULTS)
ADAPTIVE = [rule for rule in RULES if hasattr(sgdx, f"scale_by_{rule}")]


def make(rule, learning_rate=0.01, **settings):
    return getattr(sgdx, rule)(learning_rate, **({"weight_decay": None} | settings))


def normal(shape, seed=0, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def cpu_mesh(shape, names, kind=jax.sharding.AxisType.Auto):
    """A mesh of simulated devices, whatever the default back end."""
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def wide(x):
    return np.asarray(x).astype(np.complex128 if jnp.iscomplexobj(x) else np.float64)


def via_update(opt):
    """`opt.step`, done the optax way. optax's own code needs standard promotion."""

    def step(grads, state, params, **extra):
        with jax.numpy_dtype_promotion("standard"):
            updates, state = opt.update(grads, state, params, **extra)
            return state, optax.apply_updates(params, updates)

    return step


def run(opt, params, grads, state=None, step=None):
    """(state, params) after a step for each entry along the first axis of `grads`."""
    step = step or getattr(opt, "step", None) or via_update(opt)
    start = (opt.init(params) if state is None else state, params)
    return jax.lax.scan(lambda carry, g: (step(g, *carry), None), start, grads)[0]


def repeat(opt, params, grads, steps, step=None):
    """(state, params) after many steps with one gradient."""
    step = step or opt.step
    return jax.lax.fori_loop(0, steps, lambda _, c: step(grads, *c), (opt.init(params), params))


@contextlib.contextmanager
def through_xla():
    """What is compiled inside this is as on a back end that has no native loop."""
    with mock.patch.dict(os.environ, SGDX_NATIVE_LOOP="0"):
        yield


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)
