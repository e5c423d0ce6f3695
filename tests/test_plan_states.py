"""Steps on split kernels, and states that are carried over to another plan."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose

import sgdx
from sgdx import Matrix
from tests.common import cpu_mesh, normal, run

pytestmark = pytest.mark.usefixtures("quick_compilation")


def moments(state, group):
    return state.inner_states[group].inner_state.moments


def test_each_part_of_a_fused_kernel_takes_a_full_step():
    w, opt = {"qkv": jnp.zeros((32, 96))}, sgdx.muon(1.0)
    g = {"qkv": normal((32, 96)) * np.repeat(np.float32([[0.01, 0.01, 1]]), 32, 1)}
    step = np.asarray(opt.step(g, opt.init(w), w)[1]["qkv"])
    assert_allclose([x.std() for x in np.split(step, 3, 1)], 0.2, atol=0.03)


def test_repeating_parts_step_as_separate_weights_do():
    matrix, columns = Matrix(split=(2, 1)), ([0, 1, 3, 4], [2, 5])
    w, g = normal((4, 6)), normal((3, 4, 6), 1).at[1, 0, 0].set(jnp.nan)

    def recipe(**options):
        return sgdx.apply_if_finite(
            sgdx.chain(sgdx.clip_by_global_norm(1.0), sgdx.muon(0.1, **options)), 2
        )

    opt = recipe(plan={"w": matrix}, multipliers=lambda p: dict.fromkeys(p, 1.0))
    found = run(opt, {"w": w}, {"w": g})[1]["w"]
    apart = run(recipe(), *([x[..., np.array(own)] for own in columns] for x in (w, g)))[1]
    for own, right in zip(columns, apart, strict=True):
        assert_allclose(np.asarray(found)[:, own], right, atol=1e-4)


@pytest.mark.usefixtures("on_a_cpu")
def test_a_kernel_is_split_along_an_axis_that_is_sharded():
    sharding = NamedSharding(cpu_mesh((2, 2), ("x", "y"), AxisType.Explicit), jax.P("x", "y"))
    w, opt = (
        jax.device_put(normal((4, 8)), sharding),
        sgdx.muon(0.1, plan={"": Matrix(split=(5, 3))}),
    )
    state = opt.init(w)
    new_state, new = jax.eval_shape(opt.step, w, state, w)
    assert new.sharding.spec == sharding.spec
    for parts in moments(state, "matrices")["m"], moments(new_state, "matrices")["m"]:
        assert [x.sharding.spec for x in parts] == [jax.P("x", None)] * 2


# What 0.2 made of these weights, and what is made of them now.
SHAPES = {"kept": (3, 3), "lm_head.weight": (3, 3), "qkv": (3, 9), "hidden": (3, 3)}
EARLIER = {"lm_head.weight": Matrix(), "qkv": Matrix(), "hidden": "adamw"}


@pytest.mark.parametrize(
    "factory", [sgdx.muon, sgdx.soap, pytest.param(sgdx.mousse, marks=pytest.mark.slow)]
)
def test_a_state_is_carried_over_to_another_plan(factory):
    w = {name: normal(shape) for name, shape in SHAPES.items()}
    g = {name: normal((12, *shape), 1) for name, shape in SHAPES.items()}
    saved, w = run(factory(0.01, plan=EARLIER), w, g)
    saved, opt = pickle.loads(pickle.dumps(saved)), factory(0.01)
    with pytest.raises(ValueError, match=r"'hidden', 'lm_head.weight', 'qkv'. sgdx.convert_state"):
        opt.step(w, saved, w)

    state = sgdx.convert_state(saved, opt, w)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, opt.init(w))
    assert state.count == 12
    for name, tree in moments(saved, "matrices").items():
        assert_allclose(moments(state, "matrices")[name]["kept"], tree["kept"], rtol=0)
    # Whichever rule held it, the momentum is the average of the gradients.
    m = moments(state, "matrices")["m"]
    found = m | {
        "qkv": np.concatenate(m["qkv"], 1),
        "lm_head.weight": moments(state, "others")["m"]["lm_head.weight"],
    }
    for name in EARLIER:
        average = np.tensordot(0.1 * 0.9 ** np.arange(12)[::-1], g[name], 1)
        assert_allclose(found[name], average, atol=1e-4)
    new = opt.step(jax.tree.map(lambda x: x[0], g), state, w)[1]
    assert all(1e-4 < np.std(new[name] - w[name]) < 0.015 for name in w)
    chex.assert_trees_all_equal(sgdx.convert_state(state, opt, w), state)


def test_soaps_state_carries_on_exactly_when_matrices_are_transposed():
    w, g = ({"a": normal((*n, 3, 3)), "b": normal((*n, 3, 2), 1)} for n in ((), (4,)))
    plain, transposed = sgdx.soap(0.01), sgdx.soap(0.01, plan={"*": Matrix(1, 0)})
    saved = {opt: run(opt, w, g)[0] for opt in (plain, transposed)}
    for old, new in (plain, transposed), (transposed, plain):
        with pytest.raises(ValueError, match="convert_state"):
            new.step(w, saved[old], w)
        found = new.step(w, sgdx.convert_state(saved[old], new, w), w)[1]
        chex.assert_trees_all_close(found, old.step(w, saved[old], w)[1], atol=1e-5)


def test_a_transposition_that_soaps_state_cannot_show_is_refused():
    w = {"a": normal((3, 3))}
    with pytest.raises(ValueError, match="transposes the square matrices at 'a'"):
        sgdx.convert_state(sgdx.soap(0.01).init(w), sgdx.soap(0.01, plan={"a": Matrix(1, 0)}), w)


def test_a_traced_plan_does_not_exchange_the_bases_of_a_square_matrix():
    w = {"up.weight": normal((3, 3)), "head.weight": normal((2, 3))}
    traced = sgdx.plan(
        w, model=lambda p: np.ones((1, 3), "f") @ p["up.weight"].T @ p["head.weight"].T
    )
    assert traced["up.weight"].treatment == sgdx.plan(w)["up.weight"].treatment.transposed
    # The same program means the same use of any saved state.
    state = jax.eval_shape(sgdx.soap(0.01).init, w)
    programs = [jax.jit(sgdx.soap(0.01, plan=x).step).lower(w, state, w) for x in (None, traced)]
    assert programs[0].as_text() == programs[1].as_text()
