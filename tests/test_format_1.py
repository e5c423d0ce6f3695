"""States saved by sgdx 0.1. Never regenerate the files: they stand for users' checkpoints."""

import json
import operator
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from sgdx.state import format_1
from tests.common import make, run, via_update

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).parent / "saved_states"
CASES = {
    "-".join([case["optimizer"], *map(str, case["keywords"].items())]): case
    for case in map(json.loads, (SAVED / "format_1.jsonl").read_text().splitlines())
}
GRADS = np.cos(np.arange(10 * 6).reshape(10, 2, 3), dtype=np.float32) + 0.5


def arrays(saved):
    """Nested dicts of arrays, as Orbax restores a state without a template."""
    if isinstance(saved, dict):
        return {name: arrays(x) for name, x in saved.items()}
    return None if saved is None else np.array(saved[1], jnp.dtype(saved[0]))


def optimizer(case):
    return operator.attrgetter(case["optimizer"])(sgdx)(*case["args"], **case["keywords"])


PORTED = [name for name in CASES if "optax" in name]


def assert_is_template(opt, params, saved):
    template = format_1.template(opt, params)
    parts = [saved[field] for field in template._fields[:4]] + [*saved.get("plateau", {}).values()]
    chex.assert_trees_all_equal_shapes_and_dtypes(*map(jax.tree.leaves, (template, parts)))


def assert_carries_on(opt, state, case):
    grads = {"wide": GRADS[5:], "narrow": None, "n": None}
    found = run(opt, arrays(case["params"]), grads, state, via_update(opt))[1]
    assert_allclose(found["wide"], arrays(case["five_steps_on"]), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("name", PORTED)
def test_the_optax_ports_states_open_as_optaxs_own(name):
    case = CASES[name]
    opt, params, saved = optimizer(case), arrays(case["params"]), arrays(case["state"])
    state = sgdx.convert_state(saved, opt, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, opt.init(params))
    assert all(count == 5 for _, count in optax.tree.get_all_with_path(state, "count"))
    if "state_precision" not in case["keywords"]:
        assert_carries_on(opt, state, case)
    assert_is_template(opt, params, saved)


@pytest.mark.parametrize("name", [name for name in CASES if name not in PORTED])
def test_every_rule_and_port_opens_whole_and_carries_on(name):
    case = CASES[name]
    opt, params, saved = optimizer(case), arrays(case["params"]), arrays(case["state"])
    state = sgdx.convert_state(saved, opt, params)
    assert state.count == 5
    assert state.learning_rate == saved.get("learning_rate")
    chex.assert_trees_all_equal_shapes_and_dtypes(state, opt.init(params))
    # Narrow moments are rounded once into today's layout, but wide ones take them exactly.
    wide = optimizer(case | {"keywords": case["keywords"] | {"state_precision": "32bit"}})
    exact = wide.moments(sgdx.convert_state(saved, wide, params))
    chex.assert_trees_all_close(exact, arrays(case["moments"]), rtol=2e-7)
    error = 0.35 if case["keywords"].get("state_precision") == "8bit" else 2**-7
    for found, wanted in zip(*map(jax.tree.leaves, (opt.moments(state), exact)), strict=True):
        assert np.linalg.norm(found - wanted) <= error * np.linalg.norm(wanted)
    if "state_precision" not in case["keywords"]:
        assert_carries_on(opt, state, case)
    assert_is_template(opt, params, saved)


@pytest.mark.parametrize("precision", ["auto", "32bit", "16bit", "8bit"])
@pytest.mark.parametrize("rule", ["nesterov", "adam", "adamax", "amsgrad"])
@pytest.mark.slow
def test_a_state_saved_as_a_list_of_leaves(rule, precision):
    params = {"wide": jnp.ones((3, 4)), "narrow": jnp.ones((3, 4), jnp.bfloat16), "n": jnp.int32(1)}
    opt, exact = make(rule, state_precision=precision), make(rule, state_precision="32bit")
    with np.load(SAVED / f"{precision}.npz") as file:
        leaves = [file[name] for name in file if name.startswith(f"{rule}:")]
    saved = jax.tree.structure(format_1.template(opt, params)).unflatten(leaves)
    state = sgdx.convert_state(saved, opt, params)
    g = np.cos(np.arange(5 * 12).reshape(5, 3, 4), dtype=np.float32) + 0.5
    wanted = run(exact, params, {"wide": g, "narrow": g, "n": None})[0]
    assert state.count == 5
    error = 0.4 if precision == "8bit" else 0.02
    for name, tree in opt.moments(state).items():
        for leaf in ("wide", "narrow"):
            truth = exact.moments(wanted)[name][leaf]
            assert np.linalg.norm(tree[leaf] - truth) < error * np.linalg.norm(truth)
    chex.assert_trees_all_close(state.log_products, wanted.log_products, atol=1e-6)


@pytest.mark.parametrize("chain", [optax.chain, sgdx.chain])
def test_a_pickled_chain_with_plateaus(chain):
    on_plateau = sgdx.schedules.on_plateau
    adam = sgdx.adam(on_plateau(0.01, patience=0, mode="max"))
    opt = chain(optax.clip(1.0), adam, on_plateau(1.0, patience=1), sgdx.round_stochastically())
    with (SAVED / "format_1_chain.pickle").open("rb") as file:
        saved = format_1.Unpickler(file).load()
    _, own, plateau, rounding = sgdx.convert_state(saved, opt, arrays(CASES["adam"]["params"]))
    assert (own.count, own.plateau.scale, own.plateau.best) == (5, 2**-4, 2)
    assert (plateau.scale, plateau.best, rounding.roundings) == (0.25, 2, 5)
    assert_array_equal(own.moments["v"]["wide"], saved[1].moments["adam"]["v"]["wide"])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["sgd", "momentum", "adam"])
def test_orbax_and_flax_refuse_a_new_template_and_restore_without_one(name, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    serialization = pytest.importorskip("flax.serialization")
    opt, params = optimizer(CASES[name]), arrays(CASES[name]["params"])
    saved = arrays(CASES[name]["state"])
    old = format_1.State(**saved | {"plateau": format_1.PlateauState(**saved["plateau"])})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "1", old)
        checkpointer.wait_until_finished()
        with pytest.raises((ValueError, KeyError)):
            checkpointer.restore(tmp_path / "1", opt.init(params))
        restored = checkpointer.restore(tmp_path / "1")
    with pytest.raises(ValueError, match="do not match"):
        serialization.from_bytes(opt.init(params), serialization.to_bytes(old))
    wanted = sgdx.convert_state(saved, opt, params)
    for found in (restored, serialization.msgpack_restore(serialization.to_bytes(old))):
        chex.assert_trees_all_equal(sgdx.convert_state(found, opt, params), wanted)
        with pytest.raises(TypeError, match="convert_state"):
            opt.step(params, found, params)
