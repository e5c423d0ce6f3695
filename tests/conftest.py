import gc
import os
from collections import defaultdict

import jax
import pytest

# Parallel workers share the cores, and the card's memory if there is a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
_FLAGS = [
    # The programs are too small to gain from being compiled in pieces.
    "--xla_cpu_parallel_codegen_split_count=1",
    # Tests of resumed runs compare bit for bit.
    "--xla_gpu_deterministic_ops=true",
]
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 8)
# A GPU would otherwise multiply float32 matrices with ten bits of mantissa.
jax.config.update("jax_default_matmul_precision", "highest")
# Lowering would otherwise record a Python stack for each operation.
jax.config.update("jax_include_full_tracebacks_in_locations", False)

# Tracing makes objects by the million, and at the default threshold Python keeps scanning them.
gc.set_threshold(100_000)

_FUTURE = ("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3", "jax_scan3")

# The studies and the theory rest on stable parts of JAX, so one release is enough for them.
_NOT_SAMPLED = (
    "tests/theory/",
    "tests/test_optax_suite",
    "tests/test_stud",
    "tests/test_benchmark",
    "tests/test_data",
)
# Left out unless `-m slow` asks for them: whole programs, and the longest tables of cases.
_SLOW = (
    "tests/test_benchmark",
    "tests/test_doc",
    "tests/test_stud",
    "tests/test_convert.py::test_a_whole_recipe",
    "tests/test_devices.py::test_a_sharded_step",
    "tests/test_optax_port.py::test_a_script",
    "tests/test_precision.py::test_small_steps",
    "tests/test_properties",
    "tests/test_rows.py::test_touched_rows",
    "tests/test_state_tools.py::test_orbax",
    "tests/test_format_1.py::test_every_rule_and_port",
    "tests/test_links.py::test_any_nesting",
    "tests/test_hard_gradients.py::test_steps_are_bounded",
    "tests/test_meshes.py::test_a_step_matches_one_device",
    "tests/test_borrowed_code.py::test_schedules_made_anew",
    "tests/test_memory.py::test_steps_are_in_place",
    "tests/test_optax_port.py::test_every_optimizer",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m sample` picks the middle case of each of the library's tests."""
    tests = defaultdict(list)
    for item in items:
        if item.nodeid.startswith(_SLOW):
            item.add_marker("slow")
        if not item.nodeid.startswith(_NOT_SAMPLED):
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        cases[len(cases) // 2].add_marker("sample")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def on_a_cpu(monkeypatch):
    """For tests of the native loop or of a mesh, whatever the default back end."""
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def future_jax():
    """A function that turns on JAX's coming defaults until the test ends."""
    before = {name: jax.config.values[name] for name in _FUTURE if name in jax.config.values}

    def turn_on(scan=False):
        # JAX can neither differentiate nor map its coming scan yet.
        for name in before:
            jax.config.update(name, scan or name != "jax_scan3")

    if len(before) < len(_FUTURE):
        pytest.skip("this release of JAX does not have all the coming defaults")
    yield turn_on
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def quick_compilation():
    """For tests whose runs are so small that compiling is nearly all of their time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def standard_promotion():
    """optax's own arithmetic mixes types and ranks."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
