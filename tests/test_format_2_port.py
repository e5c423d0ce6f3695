"""Recipes of 0.2's optax port whose one `State` is now shared among several links.

Never regenerate format_2_port.pickle. Release 0.2.0 wrote it with jax 0.10.2: for each case, the
pickled state after three calls of `update`, and the updates of the fourth.
"""

import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdx
from sgdx.convert import format_2
from sgdx.ports import optax as port

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.slow]

WEIGHTS = {"a": jnp.linspace(-1, 2, 4).reshape(2, 2), "b": jnp.linspace(1, 2, 3)}
PLATEAU, RISING = sgdx.schedules.on_plateau(0.1, 0.1, 0), optax.linear_schedule(0.5, 0.9, 5)
CASES = {
    "adam-plateau": port.adam(PLATEAU),
    "lars-plateau": port.lars(PLATEAU, trust_coefficient=1.0),
    "rmsprop-plateau": port.rmsprop(PLATEAU, momentum=0.5),
    "8bit-plateau": port.adam(PLATEAU, state_precision="8bit"),
    "adam-yogi": port.chain(port.scale_by_adam(), port.yogi(0.1)),
    "two-traces": port.chain(port.sgd(0.1, 0.9), port.trace(0.3)),
    "lars-16bit": port.lars(0.1, trust_coefficient=1.0, state_precision="16bit"),
    "lars-rates": port.lars({"a": 0.1, "b": 0.01}, trust_coefficient=1.0),
    "centred-16bit": port.rmsprop(0.1, centered=True, state_precision="16bit"),
    "rmsprop-schedule": port.rmsprop(0.1, momentum=RISING),
    "flatten": port.flatten(port.adam(0.1)),
}


def update(opt, state, n):
    grads = jax.tree.map(lambda w: np.cos(3 * np.asarray(w) + n / 4) + 0.5, WEIGHTS)
    return opt.update(grads, state, WEIGHTS, value=1.0)


@pytest.mark.parametrize("name", CASES)
def test_a_state_fits_its_template_and_takes_the_same_next_step(name):
    opt, file = CASES[name], Path(__file__).parent / "saved_states" / "format_2_port.pickle"
    saved, wanted = pickle.loads(file.read_bytes())[name]
    old = pickle.loads(saved)
    template = format_2.template(opt, WEIGHTS)
    chex.assert_trees_all_equal_shapes_and_dtypes(*map(jax.tree.leaves, (old, template)))
    state = sgdx.convert_state(old, opt, WEIGHTS)
    chex.assert_trees_all_equal(sgdx.convert_state(state, opt, WEIGHTS), state)
    share = 0.3 if "8bit" in name else 0.02 if "16bit" in name else 1e-4
    size = max(abs(x).max() for x in wanted.values())
    chex.assert_trees_all_close(update(opt, state, 3)[0], wanted, rtol=0, atol=share * size)
