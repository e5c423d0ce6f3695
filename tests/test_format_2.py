"""States saved by sgdx 0.2. Never regenerate the file: it stands for users' checkpoints."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from sgdx import ports
from tests.common import run

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).parent / "saved_states" / "format_2.npz"
WEIGHTS = {"wide": jnp.ones((2, 3)), "narrow": jnp.ones((2, 3), jnp.bfloat16)}
GRADS = dict.fromkeys(WEIGHTS, np.cos(np.arange(5 * 6).reshape(5, 2, 3), dtype=np.float32) + 0.5)
CLIPPED = sgdx.clip_by_global_norm(1.0), sgdx.adamw(0.01), sgdx.average_weights(0.9)
OPTIMIZERS = {
    "recipe": sgdx.apply_if_finite(sgdx.MultiSteps(sgdx.chain(*CLIPPED), 2), 1),
    "8bit": sgdx.adam(sgdx.schedules.on_plateau(0.01), state_precision="8bit"),
    "schedule_free": sgdx.schedule_free_adamw(0.01),
    "torch": ports.torch.NAdam(),
    "optax": ports.optax.chain(ports.optax.adam(0.01), optax.trace(0.5)),
}


def by_name(name, state):
    pairs = jax.tree.leaves_with_path(state)
    return {f"{name}:{jax.tree_util.keystr(k, simple=True, separator='/')}": x for k, x in pairs}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_after_five_steps_fits_todays_template(name):
    opt = OPTIMIZERS[name]
    wanted = run(opt, WEIGHTS, GRADS)[0]
    template = by_name(name, wanted)
    with np.load(SAVED) as file:
        saved = {key: file[key] for key in file if key.startswith(f"{name}:")}
    assert saved.keys() == template.keys()
    # NumPy keeps bfloat16 as plain bytes.
    leaves = [
        saved[k].view(x.dtype) if saved[k].dtype.kind == "V" else saved[k]
        for k, x in template.items()
    ]
    state = jax.tree.structure(wanted).unflatten(leaves)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, wanted)
    if name == "8bit":
        state, wanted = opt.moments(state), opt.moments(wanted)
    for found, right in zip(*map(jax.tree.leaves, (state, wanted)), strict=True):
        found, right = np.float64(found), np.float64(right)
        assert np.linalg.norm(found - right) <= (0.4 if name == "8bit" else 0.03) * np.linalg.norm(
            right
        )
