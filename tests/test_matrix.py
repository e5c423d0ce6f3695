import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import sgdx
from sgdx.rules.orthogonal import POLAR_EXPRESS, orthogonalize
from sgdx.rules.roots import inverse_fourth_root
from tests import matrix_reference as reference
from tests.common import cpu_mesh, normal, run, via_update, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

# A first covariance has low rank. Its null space holds only rounding errors, which a large ε hides,
# and has a unique basis only if the sides of the matrix differ by at most one.
EPS = 1e-2
OURS, THEIRS = (
    {rule: getattr(source, rule) for rule in ("muon", "normuon", "mousse")}
    | {"soap": functools.partial(source.soap, eps=EPS)}
    for source in (sgdx, reference)
)
# Mousse's roots are approximate, and its reference's are exact.
ROOT_ERROR = 2e-3
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# NorMuon and Mousse run all of Muon's code.
every = pytest.mark.parametrize("rule", ["normuon", "soap", slow("mousse")])


def model(seed=0, steps=(), dtype="float32"):
    shapes = {"a": (3, 4), "b": (3, 4), "embedding": (6, 4), "gain": (4,)}
    return {k: normal((*steps, *x), seed + i, dtype) for i, (k, x) in enumerate(shapes.items())}


def assert_close(found, expected, atol=1e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(wide(x), wide(y), atol=atol, rtol=0)


@pytest.mark.parametrize("rule", OURS)
def test_each_weight_of_a_model_follows_its_reference(rule):
    """A stack, a convolution and an attention kernel, which all share one batch of 4 x 4."""
    shapes = {
        "conv": (2, 2, 4),
        "query": (4, 2, 2),
        "stack": (4, 2, 4),
        "tall": (3, 2),
        "bias": (4,),
    }
    plan = {"conv": sgdx.Matrix((0, 1), 2), "query": sgdx.Matrix(0, (1, 2))}
    plan["stack"] = sgdx.Matrix(2, 0)
    adam_rate = optax.linear_schedule(0.03, 0.01, 20)
    w = {name: normal(shape, i) for i, (name, shape) in enumerate(shapes.items())}
    g = {name: normal((23, *shape), 9 + i) for i, (name, shape) in enumerate(shapes.items())}
    state, found = run(OURS[rule](0.1, plan=plan, adam_learning_rate=adam_rate), w, g)

    def expected(name, view):
        return THEIRS[rule](view(wide(w[name])), map(view, wide(g[name])), 0.1)

    views = [("conv", lambda x: x.reshape(4, 4)), ("query", lambda x: x.reshape(4, 4))]
    views += [("stack", lambda x: x[:, 0].T), ("stack", lambda x: x[:, 1].T), ("tall", lambda x: x)]
    for name, view in views:
        assert_close(
            view(found[name]), expected(name, view), ROOT_ERROR if rule == "mousse" else 2e-4
        )
    adam = optax.adam(adam_rate, 0.9, 0.99, EPS if rule == "soap" else 1e-8)
    assert_close(found["bias"], run(adam, w["bias"], g["bias"])[1])
    assert (state.count, state.learning_rate) == (23, np.float32(0.1))


@pytest.mark.parametrize(
    ("rule", "ours", "theirs", "dtype"),
    [
        ("muon", {"nesterov": False, "momentum": 0.7}, {"nesterov": False, "momentum": 0.7}, "D"),
        ("soap", {"nesterov": False, "refresh_every": 3}, {"nesterov": False, "every": 3}, "D"),
        ("soap", {"longest_side": 4}, {"longest": 4}, "d"),
        slow("normuon", {"neuron_beta": 0.5}, {"beta": 0.5}, "D"),
        slow("mousse", {"shampoo_beta": 0.5, "refresh_every": 3}, {"beta": 0.5, "every": 3}, "D"),
        slow("mousse", {"longest_side": 4}, {"longest": 4}, "d"),
    ],
)
def test_the_options_in_double_precision(rule, ours, theirs, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(17, 4, 5)) + (1j * rng.normal(size=(17, 4, 5)) if dtype == "D" else 0)
    with jax.enable_x64():
        found = run(OURS[rule](0.1, **ours), jnp.asarray(x[0]), jnp.asarray(x[1:]))[1]
    tolerance = ROOT_ERROR if rule == "mousse" else 1e-9
    assert_close(np.asarray(found), THEIRS[rule](x[0], x[1:], 0.1, **theirs), tolerance)


@pytest.mark.parametrize("shape", [(5, 5), (40, 7), (257, 400)])
def test_every_form_of_the_iteration_is_the_polynomial(shape):
    rng = np.random.default_rng(0)
    u, _, vh = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    ranks = np.arange(len(vh))
    iterate = jax.jit(lambda x: orthogonalize(x / (1.01 * jnp.linalg.norm(x)), POLAR_EXPRESS))
    for sigma in np.ones(len(vh)), np.geomspace(1, 1e-6, len(vh)), 1.0 * (ranks == 0):
        x = (u * sigma) @ vh
        error = wide(iterate(x.astype("f"))) - reference.polar_express(x)
        assert np.linalg.norm(error, 2) < 2e-3


def test_the_inverse_root_is_right_at_any_rank_and_scale():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(96, 96)))[0]
    root, first = jax.jit(inverse_fourth_root), np.arange(96) == 0
    for values in np.ones(96), np.geomspace(1e30, 1e20, 96), 1e-30 * first:
        covariance = (basis * values) @ basis.T
        exact = reference.inverse_fourth_root(covariance)
        ratios = np.linalg.eigvals(np.linalg.solve(exact, wide(root(covariance.astype("f")))))
        np.testing.assert_allclose(ratios, 1, atol=3e-3)
    indefinite = (basis * np.where(first, -0.01, 1)) @ basis.T
    np.testing.assert_array_equal(root(indefinite.astype("f")), np.eye(96))


def test_a_chain_with_accumulation_equals_its_parts():
    schedule = optax.linear_schedule(0.1, 0.01, 4)
    mask, factors = {name: name == "a" for name in model()}, dict.fromkeys(model(), 1.0)
    opt = OURS["soap"](schedule, weight_decay=0.5, mask=mask, multipliers=factors | {"b": 2.0})
    ours = sgdx.MultiSteps(sgdx.chain(sgdx.clip_by_global_norm(1.0), opt), 2)
    w, g = model(), model(10, (7,))
    found = run(ours, w, g)[1]

    means = jax.tree.map(lambda x: wide(x)[:6].reshape(3, 2, *x.shape[1:]).mean(1), g)
    norms = np.sqrt(sum((x**2).reshape(3, -1).sum(1) for x in means.values()))
    for name, factor, decay in ("a", 1, 0.5), ("b", 2, 0):
        rates = factor * np.array([0.1, 0.0775, 0.055])
        clipped = means[name] / norms[:, None, None]
        assert_close(
            found[name], THEIRS["soap"](wide(w[name]), clipped, rates, weight_decay=decay), 1e-4
        )


def test_update_in_an_optax_chain_equals_step_and_a_nan_is_skipped():
    w, g = model(), model(10, (4,))
    spoilt = g | {"a": g["a"].at[1, 0, 0].set(jnp.nan)}
    opt = sgdx.apply_if_finite(sgdx.mousse(0.1), 3)
    found = run(opt, w, spoilt, step=via_update(optax.chain(opt)), state=(opt.init(w),))[1]
    assert_close(
        found, run(sgdx.mousse(0.1), w, jax.tree.map(lambda x: x[np.r_[0, 2, 3]], g))[1], 1e-4
    )


@every
def test_bfloat16_loses_no_small_step(rule):
    """Each step is a fortieth of the spacing of the weights, or less."""
    w, g = jnp.full((24, 24), 1.5), normal((300, 24, 24)) + 2 * normal((1, 24, 24), 1)
    opt = OURS[rule](2e-4)
    exact = wide(run(opt, w, g)[1]) - 1.5
    state, narrow = run(opt, w.astype("bfloat16"), g.astype("bfloat16"))
    assert np.vdot(wide(narrow) - 1.5, exact) / np.vdot(exact, exact) == pytest.approx(1, abs=0.1)
    moments = state.inner_states["matrices"].inner_state.moments
    narrow_moments = {"m", "v"} if rule == "soap" else {"m"}
    for name, x in moments.items():
        assert x.dtype == ("bfloat16" if name in narrow_moments else "float32")


def test_a_state_is_saved_and_converted_to_eight_bits(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    w, g, opt = model(), model(10, (3,)), OURS["soap"](0.01)
    state, w = run(opt, w, g)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_close(checkpointer.restore(tmp_path / "state", opt.init(w)), state, 0)
    small = OURS["soap"](0.01, state_precision="8bit")
    converted = sgdx.convert_state(state, small, w)
    assert converted.inner_states["matrices"].inner_state.moments["m"]["a"].dtype == "bfloat16"
    assert [*converted.inner_states["others"].inner_state.moments] == ["m_v_codes"]
    found, expected = run(small, w, g, converted)[1], run(opt, w, g, state)[1]
    for name, tolerance in ("a", 0.02), ("embedding", 0.2):
        error, moved = (np.linalg.norm(x[name] - expected[name]) for x in (found, w))
        assert error < tolerance * moved
    assert pickle.loads(pickle.dumps(opt)) == opt == OURS["soap"](0.01)


@pytest.mark.parametrize("rule", [slow("normuon"), "mousse"])
def test_the_momentum_takes_eight_bits_beside_a_rules_statistics(rule):
    w, g = normal((64, 64)), normal((3, 64, 64), 1)
    exact, small = (OURS[rule](0.1, state_precision=x) for x in ("32bit", "8bit"))
    (state, expected), (coded, found) = run(exact, w, g), run(small, w, g)
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected - w)

    def moments(state):
        return state.inner_states["matrices"].inner_state.moments

    narrowed = sgdx.convert_state(state, small, w)
    assert moments(coded)["m_codes"].dtype == moments(narrowed)["m_codes"].dtype == "uint8"
    widened = moments(sgdx.convert_state(pickle.loads(pickle.dumps(narrowed)), exact, w))
    assert_close(widened["m"], moments(state)["m"], 0.1)
    assert_close(widened | {"m": None}, moments(state) | {"m": None}, 0)
    assert pickle.loads(pickle.dumps(small)) == small


def test_rows_of_a_table_but_not_of_a_matrix():
    w, g, opt, ids = model(), model(10), sgdx.muon(0.1, weight_decay=None), jnp.array([4, 1])
    picked = g | {"embedding": g["embedding"][:2]}
    dense = g | {"embedding": jnp.zeros((6, 4)).at[ids].set(picked["embedding"])}
    found = opt.step(picked, opt.init(w), w, rows={"embedding": ids})[1]
    assert_close(found, opt.step(dense, opt.init(w), w)[1])
    with pytest.raises(ValueError, match=r"rows= needs.*'a'.*plan="):
        opt.step(g | {"a": g["a"][:2]}, opt.init(w), w, rows={"a": ids})


@every
def test_zero_and_missing_gradients_leave_the_weights(rule):
    w, opt = model(), OURS[rule](0.1, weight_decay=None)
    zeros = jax.tree.map(jnp.zeros_like, w)
    assert_close(opt.step(zeros | {"a": None}, opt.init(w), w)[1], w, 0)


@pytest.mark.parametrize(("rule", "mask"), [("muon", None), ("soap", True)])
def test_gains_and_biases_decay_only_if_asked(rule, mask):
    shapes = {"kernel": (2, 4, 4), "bias": (2, 4), "scale": (2, 4)}
    w = {"layers": {k: jnp.ones(x) for k, x in shapes.items()}, "embedding": jnp.ones((6, 4))}
    opt = OURS[rule](0.5, mask=mask, plan={"*/scale": "adamw"})
    found = opt.step(jax.tree.map(jnp.zeros_like, w), opt.init(w), w)[1]
    vector = 0.95 if mask else 1
    expected = {"layers": {"kernel": 0.95, "bias": vector, "scale": vector}, "embedding": 0.95}
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("setting", "used"), [(None, "HIGH"), ("bfloat16", "HIGH"), ("highest", "HIGHEST")]
)
def test_a_finer_precision_of_products_is_honoured(setting, used):
    w, opt = model(), sgdx.soap(0.1)
    with jax.default_matmul_precision(setting):
        text = jax.jit(opt.step).lower(w, opt.init(w), w).as_text()
    assert {*re.findall(r"precision = \[(\w+)", text)} == {used}


def test_an_equinox_model_learns_under_injected_hyperparameters():
    eqx = pytest.importorskip("equinox")
    net, x = eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(0)), normal((16, 3))
    opt = optax.inject_hyperparams(sgdx.soap)(0.02)

    @eqx.filter_jit
    def step(net, state):
        loss, grads = eqx.filter_value_and_grad(
            lambda f: jnp.mean((jax.vmap(f)(x) - x[:, :2]) ** 2)
        )(net)
        updates, state = opt.update(grads, state, eqx.filter(net, eqx.is_array))
        return eqx.apply_updates(net, updates), state, loss

    with jax.numpy_dtype_promotion("standard"):
        net, state, first = step(net, opt.init(eqx.filter(net, eqx.is_array)))
        for _ in range(30):
            net, state, last = step(net, state)
    assert last < first / 10


@pytest.mark.parametrize("rule", ["soap", slow("mousse")])
def test_runs_under_vmap(rule):
    w, g, rates = model(), model(10, (2,)), jnp.array([0.1, 0.3])
    found = jax.vmap(lambda rate: run(OURS[rule](rate), w["a"], g["a"])[1])(rates)
    assert_close(found[1], THEIRS[rule](wide(w["a"]), wide(g["a"]), 0.3), ROOT_ERROR)


@pytest.mark.parametrize(
    ("rule", "kind"),
    [("normuon", AxisType.Auto), ("soap", AxisType.Explicit)],
)
@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.slow
def test_a_mesh_shares_out_the_matrices_and_keeps_the_shardings(rule, kind):
    mesh = cpu_mesh((4, 2), ("data", "model"), kind)
    w, g = ({name: normal((8, 12), i + j) for i, name in enumerate("uvwxyz")} for j in (0, 9))
    opt = OURS[rule](0.1)
    expected = opt.step(g, opt.init(w), w)[1]
    sharding = NamedSharding(mesh, jax.P("data", "model"))
    w, g = jax.device_put((w, g), sharding)
    state = opt.init(w)
    compiled = jax.jit(opt.step).lower(g, state, w).compile()
    state, w = compiled(g, state, w)
    assert_close(w, expected, 1e-4)
    moments = state.inner_states["matrices"].inner_state.moments
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x in (w["u"], moments["m"]["u"]))
    # Each device's loop over the batch has one matrix of the six.
    assert re.findall(r"length=(\d+)", str(jax.make_jaxpr(opt.step)(g, state, w))) == ["1"]


def test_no_decomposition_is_batched_on_a_cpu_since_that_can_deadlock():
    w, opt = model(), sgdx.soap(0.1)
    step = jax.vmap(lambda g: opt.step(g, opt.init(w), w))
    text = jax.jit(step).lower(model(10, (5,))).as_text()
    assert {*re.findall(r"geqrf.*\(tensor<(\w+)xf32>", text)} == {"3x3", "4x4"}


def test_a_users_rule_has_moments_of_its_own_shape_for_each_matrix():
    def by_column(g, s, lr, w):
        s.total = s.total + jnp.sum(g * g, axis=0)
        return -lr * (g + w) / jnp.sqrt(s.total)[None]

    rule = sgdx.Rule(
        by_column, {"total": "square"}, shapes={"total": lambda s: s[1:]}, scope="matrix"
    )
    w, g = normal((3, 2, 5)), normal((3, 2, 5), 1)
    alone = sgdx.from_rule(rule, 0.5)
    opt = sgdx.by_plan(alone, optax.set_to_zero(), {"*": sgdx.Matrix(2, 0)})
    state, found = opt.step(g, opt.init(w), w)
    total = np.sum(wide(g) ** 2, axis=2)
    assert_close(state.inner_states["matrices"].inner_state.moments["total"], total.T)
    assert_close(found, wide(w) - 0.5 * wide(g + w) / np.sqrt(total)[..., None])
    with pytest.raises(ValueError, match=r"works on matrices.*by_plan"):
        alone.init(w)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sgdx.soap(0.1, refresh_every=0), "refresh_every must be"),
        (lambda: sgdx.soap(0.1, longest_side=jnp.array(3)), "static_args"),
        (lambda: sgdx.mousse(0.1, refresh_every=0.5), "refresh_every must be"),
        (lambda: sgdx.normuon(0.1, neuron_beta=1.0), "neuron_beta must be"),
        (lambda: sgdx.soap(0.1, adam_learning_rate=-1), "adam_learning_rate must be"),
        (lambda: sgdx.muon(0.1, adam_b2=1.0), "adam_b2 must be"),
        (lambda: sgdx.muon(0.1, plan="adamw"), "plan must map"),
        (lambda: sgdx.muon(0.1).init(jnp.ones((2, 3, 4))), "nothing beside it tells"),
        (lambda: sgdx.by_plan(sgdx.adam(), sgdx.adam()), "scope="),
        (lambda: sgdx.Rule(print, scope="row"), "scope must be"),
        (lambda: sgdx.muon(0.1).update(model(), sgdx.muon(0.1).init(model())), "needs the weights"),
    ],
)
def test_a_mistake_is_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}]
)
def test_torchs_muon_in_either_layout(options):
    torch = pytest.importorskip("torch")
    w, g = normal((12, 5)), normal((5, 12, 5), 1)
    theirs = torch.tensor(np.array(w))
    peer = torch.optim.Muon([theirs], 0.1, **options)
    for x in g:
        theirs.grad = torch.tensor(np.array(x))
        peer.step()
    factory = sgdx.ports.torch.Muon
    opt = (optax.inject_hyperparams(factory) if options else factory)(0.1, **options)
    found = run(opt, {"weight": w, "kernel": w.T}, {"weight": g, "kernel": g.mT})[1]
    assert_close(found["kernel"].T, found["weight"])
    # torch iterates in bfloat16.
    assert np.linalg.norm(found["weight"] - theirs.numpy()) < 0.03 * np.linalg.norm(
        found["weight"] - w
    )


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.1, "adam_weight_decay": 0.2},
        {
            "nesterov": False,
            "ns_steps": 7,
            "consistent_rms": 0.2,
            "muon_weight_dimension_numbers": {
                "wide": None,
                "stack": optax.contrib.MuonDimensionNumbers(2, 0),
            },
        },
    ],
)
def test_optaxs_muon_is_matched_and_carried_on(options):
    w = {"wide": normal((3, 8)), "stack": normal((5, 2, 3), 1)}
    g = {"wide": normal((3, 3, 8), 2), "stack": normal((3, 5, 2, 3), 3)}
    theirs, ours = (x.contrib.muon(0.1, **options) for x in (optax, sgdx.ports.optax))
    with jax.numpy_rank_promotion("allow"):
        state, halfway = run(theirs, w, g)
        expected = run(theirs, halfway, g, state)[1]
    converted = sgdx.convert_state(state, ours, halfway)
    assert_close(run(ours, halfway, g, converted)[1], expected, 1e-4)
    assert_close(*(x.inner_states["muon"].inner_state[0].mu for x in (converted, state)))
