"""What a later release of optax may change."""

import inspect
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import sgdx

# What sgdx itself is built on. Every other name may go.
DROP_NAMES = """
import warnings
import optax

kept = {
    "ApplyIfFiniteState", "EmptyState", "GradientTransformation", "GradientTransformationExtraArgs",
    "MaskedState", "MultiStepsState", "PartitionState", "apply_updates", "safe_increment",
    "ScaleByScheduleState", "contrib", "schedules", "transforms", "tree",
}
yogi = optax.yogi
for module in (optax, optax.contrib, optax.transforms, optax.schedules):
    for name in [x for x in vars(module) if not x.startswith("_") and x not in kept]:
        delattr(module, name)

def deprecated(name):
    if name != "yogi":
        raise AttributeError(name)
    warnings.warn("yogi is deprecated", DeprecationWarning)
    return yogi

optax.__getattr__ = deprecated
warnings.filterwarnings("error", "yogi")

import sgdx
from sgdx.ports import optax as port

for module, name in [(port, "optimistic_adam"), (port, "ema"), (port.contrib, "sophia")]:
    assert not hasattr(module, name) and name not in dir(module), name
assert isinstance(port.yogi(0.1), sgdx.Link)
opt = sgdx.chain(sgdx.sgd(0.5, 0.9), port.sgd(-1.0))
assert opt.step(1.0, opt.init(1.0), 1.0)[1] == 0.5
"""


def test_sgdx_imports_and_steps_whatever_names_optax_drops():
    result = subprocess.run([sys.executable, "-c", DROP_NAMES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def chain_with_renamed(name):
    """The installed `optax.chain`, with another name for one of its variables."""
    source = re.sub(rf"\b{name}\b", "renamed", inspect.getsource(optax.chain))
    assert "renamed" in source
    scope = dict(optax.chain.__globals__)
    exec(source, scope)
    return scope["chain"]


def trace(opt, dtype):
    w = jnp.ones(2, dtype)
    return jax.eval_shape(opt.update, w, opt.init(w), w)[0]


@pytest.mark.parametrize("name", ["update_fns", "new_state", "state", "updates", "extra_args"])
def test_a_renamed_variable_is_a_clear_error_for_16_bit_chains_only(name):
    opt = chain_with_renamed(name)(sgdx.sgd(0.1), sgdx.average_weights(0.9))
    assert trace(opt, jnp.float32).dtype == jnp.float32
    with pytest.raises(RuntimeError, match=rf"no variable '{name}'. Write sgdx.chain"):
        trace(opt, jnp.bfloat16)
    assert trace(sgdx.chain(opt), jnp.bfloat16).dtype == jnp.bfloat16


def test_the_guard_stays_on_if_optax_renames_its_function():
    chain = chain_with_renamed("update_fn")
    assert trace(chain(optax.scale(0.3), sgdx.sgd(0.1)), jnp.bfloat16).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="would lose the small steps"):
        trace(chain(sgdx.sgd(0.1), optax.scale(0.3)), jnp.bfloat16)
