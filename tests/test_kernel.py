"""The native CPU loop: that it agrees with XLA, and when it runs."""

import itertools
import logging
import os
import pickle
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on
from jax.experimental.serialize_executable import serialize
from jax.interpreters import mlir
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from sgdx import ports
from sgdx.kernel import header
from sgdx.kernel.cost import native_pays
from tests.common import RULES, make, normal, via_update, wide

pytestmark = [
    pytest.mark.usefixtures("on_a_cpu"),
    # sgdx is not asked, so that the tests fail if it turns the loop off where it should run.
    pytest.mark.skipif(
        sys.platform not in ("linux", "darwin")
        or platform.machine() not in ("x86_64", "aarch64", "arm64"),
        reason="this platform has no native loop",
    ),
]

EDGE_SHAPES = [(), (0,), (1,), (31,), (33,), (3, 0), (7, 5, 3)]
LONG_SHAPES = [(257, 259), (2, 64)]
EXTREMES = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-30, 3e38, -1e25, 65504.0, 6e-8]
PORTS = [
    lambda **k: ports.torch.NAdam(weight_decay=0.1, **k),
    lambda **k: ports.torch.RMSprop(momentum=0.5, centered=True, maximize=True, **k),
    lambda **k: ports.keras.Adam(amsgrad=True, **k),
    lambda **k: ports.optax.radam(0.01, nesterov=True, **k),
]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    """The native loop runs even where XLA would be faster."""
    monkeypatch.setattr("sgdx.kernel.cost.native_pays", lambda *_: True)


def lower(function, *arguments):
    """The loop or XLA is chosen during lowering. A new `jit` makes that choice afresh."""
    return jax.jit(lambda *x: function(*x)).lower(*arguments)


def count_native_calls(lowered):
    return lowered.as_text().count("custom_call @sgdx_")


def native_calls(function, *arguments):
    return count_native_calls(lower(function, *arguments))


def run_and_count(function, *arguments):
    """The function's result, and how many calls of the native loop it makes."""
    lowered = lower(function, *arguments)
    return lowered.compile()(*arguments), count_native_calls(lowered)


def run_natively(function, *arguments):
    result, calls = run_and_count(function, *arguments)
    assert calls
    return result


def run_in_xla(function, *arguments):
    with mock.patch.dict(os.environ, SGDX_NATIVE_LOOP="0"):
        result, calls = run_and_count(function, *arguments)
    assert not calls
    return result


def first_step(opt):
    """A function from the gradients and the weights to the weights after one step."""
    return lambda grads, w: opt.step(grads, opt.init(w), w)[1]


def from_function(function, **settings):
    return sgdx.from_rule(sgdx.Rule(function), 1.0, **settings)


def slow_except(quick, cases):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in cases]


def with_extremes(rng, shape, dtype):
    x = rng.standard_normal(shape) * 10 ** rng.uniform(-3, 1)
    with np.errstate(over="ignore"):
        return np.where(rng.random(shape) < 0.1, rng.choice(EXTREMES, shape), x).astype(dtype)


def assert_agree(found, wanted):
    """Fused multiply-adds may change a last bit, which now and then changes a rounding.

    So one in 500 numbers of 8 or 16 bits may be the neighbour of the right one. No more may be.
    """
    for x, y in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.ravel(x), np.ravel(y)
        assert_array_equal(np.isnan(wide(x)), np.isnan(wide(y)))
        if x.itemsize > 2 and jnp.issubdtype(x.dtype, jnp.floating):
            assert_allclose(x, y, rtol=1e-4, atol=1e-8)
            continue
        differs = (x != y) & ~np.isnan(wide(x))
        assert differs.sum() <= (x.size // 500 if x.itemsize <= 2 else 0)
        first, second = (z[differs].view(f"i{x.itemsize}").astype(int) for z in (x, y))
        assert (abs(first - second) == 1).all()


@pytest.mark.parametrize(
    ("size", "dtype", "wrong"),
    [
        (1, "bfloat16", 1 + 2**-7),
        (33, "float16", 2),
        (2049, "bfloat16", 2),
        (2049, "float32", 1.01),
    ],
)
def test_one_wrong_element_is_a_disagreement(size, dtype, wrong):
    found, wanted = np.ones((2, size), dtype)
    found[-1] = wrong
    with pytest.raises(AssertionError):
        assert_agree(found, wanted)


# The quick cases have every state precision and type of weight, and both `step` and `update`.
@pytest.mark.parametrize("seed", slow_except({3, 5, 6, 12}, range(len(RULES) + len(PORTS))))
def test_it_agrees_with_xla(seed):
    rng = np.random.default_rng(seed)
    precision = ["auto", "32bit", "8bit", "auto", "16bit"][(seed + 1) % 5]
    if seed < len(RULES):
        opt = make(RULES[seed], state_precision=precision, weight_decay=0.1)
    else:
        opt = PORTS[seed - len(RULES)](state_precision=precision)
    dtypes = [jnp.bfloat16, [jnp.float32, jnp.float16][seed % 2]]
    shapes = [LONG_SHAPES[seed % 2]]
    # The first cases take each edge shape twice. For the other rules, one leaf is enough.
    if seed < len(EDGE_SHAPES):
        shapes += [EDGE_SHAPES[seed], EDGE_SHAPES[(seed + 3) % len(EDGE_SHAPES)]]
    w = [np.asarray(rng.standard_normal(x), dtypes[i % 2]) for i, x in enumerate(shapes)]
    grads = [[with_extremes(rng, x.shape, x.dtype) for x in w] for _ in range(2)]
    step = via_update(opt) if seed % 3 == 0 else opt.step
    state = jax.jit(opt.init)(w)
    lowered = lower(step, grads[0], state, w)
    assert count_native_calls(lowered)
    native_step = lowered.compile()
    start = native_step(grads[0], state, w)
    assert_agree(native_step(grads[1], *start), run_in_xla(step, grads[1], *start))


def every_operation(g, s, lr, b, t):
    size = jnp.clip(abs(g), 1e-3, 1e3)
    s.a = jax.lax.rsqrt(size) + size**-3 * 1e-9 + jnp.floor(size) - jnp.ceil(size) * jnp.sign(g)
    rough = jnp.minimum(g, size).astype(jnp.bfloat16).astype(g.dtype)
    keeps = (jnp.isfinite(g) & ~(g <= -1)) | (g == 0)
    return -lr * b**t * jnp.tanh(t) * (jnp.copysign(s.a, g) + rough * keeps.astype(g.dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_users_rule_reaches_it(dtype):
    with jax.enable_x64(dtype == "float64"):
        opt = sgdx.from_rule(sgdx.Rule(every_operation, {"a": "signed"}), 0.1, b=0.9)
        w, g = normal(1000, 0, dtype), with_extremes(np.random.default_rng(0), 1000, dtype)
        found, calls = run_and_count(opt.step, g, opt.init(w), w)
        # The loop cannot round a float64 straight to bfloat16, so XLA does that step.
        assert bool(calls) == (dtype == "float32")
        assert_agree(found, run_in_xla(opt.step, g, opt.init(w), w))


def test_comparisons_of_extremes_are_as_in_xla():
    def compare(g, s, lr):
        x, y, z = s.x, s.y, s.z
        s.x, s.y, s.z = lax.clamp(y, x, z), lax.max(x, y), lax.min(x, y)
        s.a = lax.clamp(np.float32(np.nan), x, z)
        s.b = lax.clamp(y, x, jnp.sqrt(-lr))
        return g

    opt = sgdx.from_rule(sgdx.Rule(compare, dict.fromkeys("xyzab", "signed")), 1.0)
    values = itertools.product([np.nan, -np.inf, -1, 0, 2, np.inf], repeat=3)
    x, y, z = jnp.array([*values], "float32").T
    state, w = opt.init(jnp.zeros_like(x)), jnp.zeros_like(x)
    state = state._replace(moments=state.moments | {"x": x, "y": y, "z": z})
    wanted = {"x": lax.clamp(y, x, z), "y": lax.max(x, y), "z": lax.min(x, y)}
    wanted |= dict.fromkeys("ab", np.nan * x)
    assert_agree(run_natively(opt.step, w, state, w)[0].moments, wanted)


def with_no_operands(g, s, lr):
    zero = jax.extend.core.Primitive("zero")
    zero.def_abstract_eval(lambda: jax.core.ShapedArray((), jnp.float32))
    mlir.register_lowering(zero, mlir.lower_fun(lambda: jnp.float32(0), multiple_results=False))
    return -lr * g + zero.bind()


def through_a_mutable_array(g, s, lr):
    total = jax.new_ref(jnp.float32(0))
    total[...] = g.sum()
    return -lr * g * total[...]


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda g, s, lr: -lr * jnp.tanh(g), lambda g: -np.tanh(g)),
        (lambda g, s, lr: -lr * g / jnp.linalg.norm(g), lambda g: -g / np.linalg.norm(g)),
        (lambda g, s, lr: -lr * g.T, lambda g: -g.T),
        (lambda g, s, lr: -lr * (g - g[0, 0]), lambda g: g[0, 0] - g),
        (
            lambda g, s, lr: -lr * g * np.arange(9, dtype="f").reshape(3, 3),
            lambda g: -g * np.arange(9).reshape(3, 3),
        ),
        (lambda g, s, lr: lr * (7 // (0 * g).astype(int)).astype(g.dtype) * 0, lambda g: 0 * g),
        (with_no_operands, lambda g: -g),
        (
            lambda g, s, lr: -lr * g * (lax.after_all(lax.create_token()), 1)[1] + 0 * g.T,
            np.negative,
        ),
        (through_a_mutable_array, lambda g: -g * g.sum()),
    ],
)
def test_what_it_cannot_do_goes_through_xla(function, wanted):
    g = normal((3, 3))
    found, calls = run_and_count(first_step(from_function(function)), g, jnp.zeros((3, 3)))
    assert not calls
    assert_allclose(found, wanted(wide(g)), atol=1e-6)


def test_the_log_names_an_operation_that_it_lacks(caplog):
    step, w = first_step(from_function(lambda g, s, lr: -lr * jnp.cbrt(g))), jnp.ones(3)
    with caplog.at_level(logging.INFO, "sgdx"):
        lower(step, w, w)
    assert "the native loop lacks cbrt of float32" in caplog.text


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda g, s, lr, a, b: g / g.size, [0.5, 0.25, 0.5]),
        # The machine code is the same for all three leaves, but not the operands.
        (lambda g, s, lr, a, b: g * (a if g.ndim == 1 else b), [2, 2, 3]),
    ],
)
def test_a_rule_may_depend_on_the_shape_of_the_leaf(function, wanted):
    w = [np.zeros(shape, "float32") for shape in (2, 4, (1, 2))]
    step = first_step(from_function(function, a=2.0, b=3.0))
    assert [x.ravel()[0] for x in run_natively(step, [x + 1 for x in w], w)] == wanted


@pytest.mark.parametrize("way", ["step", "update", "rows"])
def test_a_rule_may_close_over_a_traced_value(way):
    def outcome(gain):
        # `update` treats a leaf this large differently from a small one.
        opt, w = from_function(lambda g, s, lr: -lr * gain * g), jnp.zeros(2**16)
        if way == "rows":
            return opt.step(jnp.ones(1), opt.init(w), w, rows=jnp.array([7]))[1][7]
        step = opt.step if way == "step" else via_update(opt)
        return step(w + 1, opt.init(w), w)[1][7]

    assert jax.jit(jax.value_and_grad(outcome))(2.0) == (-2, -1)


def test_small_leaves_share_calls_and_keep_their_own_rates():
    w = [np.zeros(1 + i % 3, "float32") for i in range(70)]
    opt = sgdx.sgd([float(i) for i in range(70)])
    found, calls = run_and_count(first_step(opt), [x + 1 for x in w], w)
    assert calls == 3
    assert [x.tolist()[-1] for x in found] == [-i for i in range(70)]


def at_index(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("with_rows", [False, True])
def test_nested_vmap_reaches_it(with_rows):
    w = {"a": normal((50, 43), 0, "bfloat16"), "b": normal(5, 1, "bfloat16")}

    def outcome(rate, ids):
        opt = sgdx.chain(
            sgdx.clip_by_global_norm(1.0), sgdx.adam(rate, multipliers={"a": 1.0, "b": 2.0})
        )
        opt = sgdx.apply_if_finite(opt, 1)
        scale = (1 / ids[0].astype(float)).astype(jnp.bfloat16)
        grads = {"a": (w["a"][:4] if with_rows else w["a"]) * scale, "b": w["b"]}
        return opt.step(grads, opt.init(w), w, rows={"a": ids} if with_rows else None)

    rates, ids = jnp.array([0.1, 0.3]), jnp.array([[1, 49, 1, 7], [0, 2, 3, 4], [3, -1, 50, 8]])
    both = jax.vmap(jax.vmap(outcome, (None, 0)), (0, None))
    found, alone = run_natively(both, rates, ids), jax.jit(outcome)
    for i, j in np.ndindex(2, 3):
        assert_agree(at_index(found, (i, j)), alone(rates[i], ids[j]))


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("varying", ["nothing", "rate", "state"])
@pytest.mark.parametrize("dtype", slow_except({"bfloat16"}, ["float32", "bfloat16"]))
def test_short_leaves_under_vmap_are_each_as_if_alone(varying, dtype):
    w = {"a": normal((2, 21, 3), 0, dtype), "b": normal((2, 21), 1, dtype)}
    rates = jnp.linspace(0.1, 0.3, 21)

    def outcome(w, rate, count):
        rate = rate if varying == "rate" else 0.1
        opt = sgdx.MultiSteps(sgdx.adam(rate, multipliers={"a": 1.0, "b": 2.0}), 1)
        state = opt.init(w)
        state = optax.tree.set(state, count=count) if varying == "state" else state
        return via_update(opt)(w, state, w)

    both = jax.vmap(jax.vmap(outcome, (0, 0, None)), (0, None, 0))
    counts = jnp.array([0, 7])
    found, alone = run_natively(both, w, rates, counts), jax.jit(outcome)
    for i, j in (0, 0), (1, 20):
        assert_agree(at_index(found, (i, j)), alone(at_index(w, (i, j)), rates[j], counts[i]))


@pytest.mark.parametrize(
    ("opt", "sizes", "batch", "pays"),
    [
        (sgdx.adam(), [8], 0, False),
        (sgdx.adam(), [5000], 0, False),
        (sgdx.adam(), [2**18], 0, True),
        (sgdx.chain(sgdx.clip_by_global_norm(1.0), sgdx.adam()), [5000], 0, True),
        (sgdx.adam(), [2], 4096, True),
        (sgdx.adam(), [2] * 20, 0, True),
        (sgdx.adam(), [2], 1, False),
        (sgdx.momentum(0.1), [5000], 0, False),
        (sgdx.momentum(0.1), [2**20], 0, True),
    ],
)
def test_it_runs_only_where_it_pays(opt, sizes, batch, pays, monkeypatch):
    def step(w):
        return opt.step(w, opt.init(w), w)

    monkeypatch.setattr("sgdx.kernel.cost.native_pays", native_pays)
    w = [jax.ShapeDtypeStruct((batch, n) if batch else (n,), "float32") for n in sizes]
    assert bool(native_calls(jax.vmap(step) if batch else step, w)) == pays


def test_an_export_holds_no_native_call():
    step, w = first_step(sgdx.adam()), normal(40, 0, "bfloat16")
    exported = jax.export.export(jax.jit(step))(w, w)
    assert "custom_call" not in exported.mlir_module()
    assert_agree(exported.call(w, w), run_natively(step, w, w))


@pytest.mark.parametrize("target", ["cpu", "cuda", "tpu"])
def test_on_the_host_of_an_accelerator_xla_does_the_work(target):
    step, w = first_step(sgdx.adam()), normal(40, 0, "bfloat16")
    if jax.version.__version_info__ < (0, 11):
        on_host = jax.jit(compute_on("device_host")(jax.jit(step)))
    else:
        space = jax.memory.Space.Device
        on_host = jax.jit(compute_on(step, compute_type="device_host", out_memory_spaces=space))
    lowered = on_host.trace(w, w).lower(lowering_platforms=(target,))
    assert bool(count_native_calls(lowered)) == (target == "cpu")
    if target == "cpu":
        assert_agree(on_host(w, w), run_natively(step, w, w))


def edited_header(pattern, replacement):
    text, count = re.subn(pattern, replacement, header.installed(), count=1)
    assert count
    return text


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"(?<=#define XLA_FFI_API_MINOR )\d+", "99"),
        (r"XLA_FFI_Attrs attrs;", r"\g<0> NewType added;"),
        (r"struct XLA_FFI_State_Set_Args \{", r"\g<0> int64_t inserted;"),
    ],
)
def test_a_jaxlib_that_keeps_the_layout_is_trusted(pattern, replacement):
    assert header.mismatch(edited_header(pattern, replacement)) is None


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        (r"(?<=#define XLA_FFI_API_MAJOR )0", "1", "major version"),
        (r"[\s\S]*", "", "has no xla/ffi/api/c_api.h"),
        (r"void\*\* args;", r"\g<0> int added;", "CallFrame.rets.rets"),
        (r"XLA_FFI_Args args;", r"NewType inserted; \g<0>", "CallFrame.args.args"),
        (r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_State_Set\);", "", "Api.ThreadPool_Schedule"),
        (r"int minor_version;", r"\g<0> int patch_version;", "Metadata.traits"),
        (r"Extension_Metadata = 1", r"\g<0>0", "Extension_Metadata"),
    ],
)
def test_a_jaxlib_that_changes_the_layout_is_not(pattern, replacement, reason):
    assert reason in header.mismatch(edited_header(pattern, replacement))


# Each case has a constant of its own, so that its rules have not been compiled before.
@pytest.mark.parametrize(
    ("name", "value", "reason", "constant"),
    [
        ("platform.machine", lambda: "riscv64", "riscv64", 1010.5),
        ("sgdx.kernel.header.installed", lambda: "", "c_api.h", 1020.5),
        ("sgdx.kernel.compiler.MOST_KERNELS", 0, "its limit for one process", 1030.5),
        (
            "llvmlite.binding.parse_assembly",
            mock.Mock(side_effect=OSError("no memory")),
            "llvmlite.*no memory",
            1040.5,
        ),
    ],
)
def test_the_user_is_told_once_if_it_cannot_run(name, value, reason, constant, monkeypatch):
    def step_by(x):
        return run_and_count(first_step(from_function(lambda g, s, lr: x * g)), 1.0, 0.0)

    monkeypatch.setattr(name, value)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert [step_by(constant), step_by(-constant)] == [(constant, 0), (-constant, 0)]
    assert len(caught) == 1


def test_threads_compile_and_run_their_own_kernels_at_once():
    w, cpu = normal(2**18), jax.devices("cpu")[0]

    def train(gain):
        opt = from_function(lambda g, s, lr: -gain / 64 * g)
        with jax.default_device(cpu):
            carry = opt.init(w), w
            lowered = lower(opt.step, w, *carry)
            assert count_native_calls(lowered)
            step = lowered.compile()
            for _ in range(32):
                carry = step(w, *carry)
            return carry[1]

    with ThreadPoolExecutor(4) as pool:
        for gain, found in enumerate(pool.map(train, range(4))):
            assert_allclose(found, np.asarray(w) * (1 - gain / 2), atol=2e-5)


CACHED = """
import sys, jax, jax.numpy as jnp, sgdx
assert "llvmlite" not in sys.modules
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
opt, w = sgdx.momentum(0.5), jnp.ones(2**17)
state = opt.init(w)
if sys.argv[1] == "second":
    sgdx.sgd(1.0).step(w, sgdx.sgd(1.0).init(w), w)
hits.clear()
w = opt.step(w, state, w)[1]
print(sum(hits), w.tolist() == [0.5] * 2**17, "llvmlite" in sys.modules)
"""


def in_a_new_process(script, *arguments, **variables):
    root = str(Path(sgdx.__file__).parent.parent)
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": root} | variables
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=environment, text=True)


@pytest.mark.slow
def test_the_persistent_cache_serves_another_process(tmp_path):
    """The second process compiles another kernel first, so numbered names would not match."""
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    outputs = [in_a_new_process(CACHED, turn, **variables) for turn in ("first", "second")]
    assert outputs == ["0 True True\n", "1 True True\n"]


LOAD = """
import pickle, sys, jax, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
with open(sys.argv[1], "rb") as file:
    step = deserialize_and_load(*pickle.load(file), execution_devices=jax.devices()[:1])
print(step(np.ones(2**17, "float32")).tolist() == [0.5] * 2**17, "sgdx" in sys.modules)
"""


def test_an_executable_made_with_the_loop_off_loads_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setenv("SGDX_NATIVE_LOOP", "0")
    opt, path = sgdx.momentum(0.5), tmp_path / "step"
    step = lower(lambda w: first_step(opt)(w, w), jnp.ones(2**17)).compile()
    path.write_bytes(pickle.dumps(serialize(step)))
    assert in_a_new_process(LOAD, str(path)) == "True False\n"
