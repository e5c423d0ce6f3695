"""With donated buffers, no step holds a copy or a temporary the size of a weight."""

import jax
import jax.numpy as jnp
import optax
import pytest

import sgdx
from tests.common import RULES, make, via_update

pytestmark = pytest.mark.usefixtures("on_a_cpu", "quick_compilation")

ELEMENTS = 2**20
SHAPES = {"float32": (2**14, 64), "bfloat16": (2**14, 64), "float16": (2**10, 8, 2, 64)}
WEIGHTS = {dtype: jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in SHAPES.items()}
CASES = [(rule, "auto") for rule in RULES] + [
    *((rule, "8bit") for rule in ("adam", "adamax", "nesterov")),
    *((rule, bits) for rule in ("nesterov", "adadelta", "adam") for bits in ("16bit", "32bit")),
]


def assert_in_place(opt, step, allowed=0):
    state = jax.eval_shape(opt.init, WEIGHTS)
    lowered = jax.jit(step, donate_argnums=(1, 2)).lower(WEIGHTS, state, WEIGHTS)
    memory = lowered.compile().memory_analysis()
    unaliased = memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert memory.temp_size_in_bytes + unaliased < allowed + ELEMENTS / 4


@pytest.mark.parametrize(
    ("rule", "precision", "interface"),
    # 8-bit Adamax refuses rows.
    [(*x, y) for x in CASES for y in ("step", "update", "rows")[: 3 - (x == ("adamax", "8bit"))]],
)
def test_steps_are_in_place(rule, precision, interface):
    opt = make(rule, state_precision=precision, weight_decay=0.1 if precision == "auto" else None)

    def rows(grads, state, params):
        ids = jax.tree.map(lambda g: g[:4, 0].ravel()[:4].astype(jnp.int32), grads)
        return opt.step(jax.tree.map(lambda g: g[:4], grads), state, params, rows=ids)

    # A step that needs the old moments is written over the gradient, which here is not ours.
    copies = interface == "update" and (rule in ("adadelta", "lion") or precision == "8bit")
    step = {"step": opt.step, "update": via_update(opt), "rows": rows}[interface]
    assert_in_place(opt, step, allowed=8 * ELEMENTS if copies else 0)


@pytest.mark.parametrize(
    "opt",
    [
        optax.chain(sgdx.scale_by_adam(), optax.scale(-1e-3), sgdx.round_stochastically()),
        sgdx.ports.torch.AdamW(),
        sgdx.ports.torch.Adam(weight_decay=0.1, amsgrad=True),
        sgdx.ports.torch.RMSprop(momentum=0.9, centered=True),
        sgdx.ports.torch.SGD(momentum=0.9, nesterov=True),
        sgdx.ports.keras.Nadam(),
        sgdx.ports.optax.rmsprop(1e-3, centered=True),
    ],
)
def test_chains_and_ports_are_in_place(opt):
    assert_in_place(opt, via_update(opt))


def test_the_ports_apply_updates_is_in_place():
    opt = sgdx.ports.optax.adamw(1e-3)

    def step(grads, state, params):
        updates, state = opt.update(grads, state, params)
        return state, sgdx.apply_updates(params, updates)

    assert_in_place(opt, step)
