import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from sgdx import schedules

pytestmark = pytest.mark.usefixtures("quick_compilation")

N = np.arange(40)
FORMULAS = [
    (lambda x: schedules.step_decay(2.0, x, 7), lambda x: 2 * x ** (N // 7)),
    (lambda x: schedules.exponential(2.0, x), lambda x: 2 * np.exp(-x * N)),
    (lambda x: schedules.inverse_time(2.0, x), lambda x: 2 / (1 + x * N)),
    (schedules.inverse_sqrt, lambda x: x / np.sqrt(N + 1)),
    (
        lambda x: schedules.per_epoch(schedules.inverse_sqrt(x), 9),
        lambda x: x / (N // 9 + 1) ** 0.5,
    ),
    (lambda x: schedules.momentum_ramp(10, x), lambda x: np.interp(N, [0, 10], [x, 0.9])),
    (lambda x: schedules.accelerated(), lambda x: 1 - 3 / (N + 5)),
    (schedules.nadam_momentum, lambda x: x * (1 - 0.96 ** (0.004 * (N + 1)) / 2)),
]


@pytest.mark.parametrize(("build", "formula"), FORMULAS)
def test_values_with_plain_and_vmapped_arguments(build, formula):
    assert_allclose(build(0.5)(17), formula(0.5)[17], rtol=1e-5)
    found = jax.vmap(lambda x: jax.vmap(build(x))(N))(jnp.array([0.1, 0.5]))
    assert_allclose(found, [formula(0.1), formula(0.5)], rtol=1e-5)


@pytest.mark.parametrize("edge", [2**24 + 1, 2**31 - 2])
def test_a_staircase_drops_at_exactly_the_right_large_count(edge):
    opt = sgdx.adam(schedules.step_decay(1.0, 0.5, edge))
    state, seen = opt.init(0.0)._replace(count=jnp.int32(edge - 1)), []
    for _ in range(4):
        update, state = opt.update(1.0, state)
        assert np.isfinite(update)
        seen.append((int(state.count), float(state.learning_rate)))
    counts = [min(edge + i, 2**31 - 1) for i in range(4)]
    assert seen == list(zip(counts, [1.0, 0.5, 0.5, 0.5], strict=True))


@pytest.mark.parametrize("rate", [optax.linear_schedule(1.0, 0.0, 2), schedules.on_plateau(0.5)])
def test_a_constant_rate_state_carries_on_under_a_schedule(rate):
    _, state = sgdx.adam(0.1).update(1.0, sgdx.adam(0.1).init(0.0))
    opt = sgdx.adam(rate, b1=optax.constant_schedule(0.9))
    state = state if callable(rate) else sgdx.convert_state(state, opt, 0.0)
    assert jax.tree.structure(state) == jax.tree.structure(opt.init(0.0))
    assert_allclose(opt.update(1.0, state)[0], -0.5, rtol=1e-5)


def rates(values, chained=False, **settings):
    plateau = schedules.on_plateau(1.0, **settings)
    opt = optax.chain(sgdx.sgd(1.0), plateau) if chained else sgdx.sgd(plateau)
    state, seen = opt.init(0.0), []
    for value in values:
        update, state = opt.update(1.0, state, **({} if value is None else {"value": value}))
        seen.append(-float(update))
    return seen


@pytest.mark.parametrize("chained", [False, True])
def test_plateau_counts_failures_and_skips_calls_without_a_value(chained):
    found = rates([3.0, 3.0, None, np.nan, 3.0, 2.0, 2.5, 2.5], chained, patience=1)
    assert found == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("values", "mode"), [([3, 2, 1], "min"), ([-1, -2, -3], "min"), ([-2, -1, 0, 1], "max")]
)
def test_plateau_never_cuts_on_an_improvement(values, mode):
    assert set(rates(map(float, values), patience=0, mode=mode)) == {1}


def test_plateau_keeps_its_metric_in_float32_beside_bfloat16_weights():
    opt, w = sgdx.adam(schedules.on_plateau(0.5, patience=0)), jnp.ones(2, jnp.bfloat16)
    state = opt.init(w)
    for n in range(20):
        state, w = opt.step(w, state, w, value=3 - 0.001 * n)
    assert state.learning_rate == 0.5


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_matches_torch(mode):
    torch = pytest.importorskip("torch")
    settings = {"mode": mode, "factor": 0.5, "patience": 2, "threshold": 0.05, "cooldown": 3}
    peer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(peer, min_lr=0.003, **settings)
    values, wanted = np.random.default_rng(0).uniform(1, 2, 80).tolist(), []
    for value in values:
        scheduler.step(value)
        wanted.append(peer.param_groups[0]["lr"])
    assert_allclose(rates(values, floor=0.003, **settings), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("every", lambda: schedules.step_decay(1.0, 0.5, 0)),
        ("steps_per_epoch", lambda: schedules.per_epoch(schedules.accelerated(), 2.5)),
        ("k", lambda: schedules.inverse_time(1.0, -1.0)),
        ("init", lambda: schedules.inverse_sqrt(np.nan)),
        ("end", lambda: schedules.momentum_ramp(5, end=1.0)),
        ("factor", lambda: schedules.on_plateau(1.0, factor=2.0)),
        ("mode", lambda: schedules.on_plateau(1.0, mode="best")),
        ("value", lambda: rates([jnp.ones(2)])),
    ],
)
def test_a_bad_argument_is_named(name, build):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        build()
