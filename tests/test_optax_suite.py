"""optax's own installed tests, run with the port in place of every name that it replaces."""

import builtins
import contextlib
import functools
import importlib.util
import re
import unittest
from types import ModuleType

import optax
import pytest

from sgdx.ports import optax as port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("quick_compilation", "standard_promotion"),
    pytest.mark.filterwarnings("ignore"),
]

MODULES = {
    "_src": "alias combine factorized lookahead transform update",
    "transforms": "_accumulation _adding _clipping _combining _conditionality _constraining "
    "_freezing _masking",
    "schedules": "_inject",
    "tree_utils": "_state_utils",
    "contrib": "_common _complex_valued _galore _mechanic _muon _privacy _reduce_on_plateau _sam "
    "_schedule_free",
}
DOES_NOT_APPLY = "optax refuses an ε that underflows in float16, where sgdx computes in float32"
# From a pattern of a test's class, name and parameters to the reason why it fails.
EXPECTED = {
    r"^(?!.*TransformTest.*adan).*test_eps_(root_)?underflow_raises_"
    r"(ac|ad|am|da|ma|mo|ra|si|so)": DOES_NOT_APPLY,
    r"AliasTest.test_explicit_dtype.*params_dtype='complex64', state_dtype='b?float": (
        "a complex weight's moment stays complex, where optax drops its imaginary part"
    ),
    r"ContribTest.test_(preserve_dtype|state_shape)(?=.*bfloat16)(?=.*'(dow?g|prodigy)')": (
        "these size their steps from how far the weights have moved, so 16 bits are refused"
    ),
    r"ContribTest.test_preserve_dtype(?=.*bfloat16)(?=.*'mechanize')": "as for dog and prodigy",
    r"test_hyperparam_(default_dtype|dtypes_bf16hyp)": "hyperparameters are never held in 16 bits",
    r"GaLoreTest.test_mu_dtype_controls|ScheduleFreeTest.test_explicit_dtype3": (
        "optax's own code gets a float32 state for 16-bit weights"
    ),
    r"test_rms_match_adam|test_schedule_free_adamw": (
        "it wants optax's rounding error in 1 − βᵗ to six digits, and the port's is smaller"
    ),
}
REPLACED = {
    id(getattr(theirs, name)): getattr(ours, name)
    for ours, theirs in [(port, optax), (port.contrib, optax.contrib)]
    for name in vars(ours).keys() & vars(theirs).keys()
    if callable(getattr(ours, name))
}


class Ported:
    """One of optax's modules, as the tests see it. optax itself is left as it is."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        found = getattr(self._module, name)
        return Ported(found) if isinstance(found, ModuleType) else REPLACED.get(id(found), found)


def ported_import(name, *arguments):
    module = builtins.__import__(name, *arguments)
    return Ported(module) if name.partition(".")[0] == "optax" else module


def classes_in(name):
    # Under a name outside optax, or the guard would take a test for one of optax's wrappers.
    path = importlib.util.find_spec(name).origin
    spec = importlib.util.spec_from_file_location(f"ported_{name}".replace(".", "_"), path)
    module = importlib.util.module_from_spec(spec)
    module.__builtins__ = vars(builtins) | {"__import__": ported_import}
    spec.loader.exec_module(module)
    found = vars(module).values()
    return [x for x in found if isinstance(x, type) and issubclass(x, unittest.TestCase)]


def expected_to_fail(test, reason):
    """A copy, since the cases of one table would otherwise share their marks."""
    copy = functools.wraps(test, updated=())(lambda self: test(self))
    return pytest.mark.xfail(reason=reason, strict=True)(copy)


def mark_expected_failures(kind):
    """Gives the reason, or None, for each test of the class."""
    # A failing part then fails its test, which `xfail` needs.
    kind.subTest = lambda *_, **__: contextlib.nullcontext()
    for name in unittest.defaultTestLoader.getTestCaseNames(kind):
        case = f"{kind.__name__}.{name} {getattr(kind, '_test_params_reprs', {}).get(name, '')}"
        reason = next((x for pattern, x in EXPECTED.items() if re.search(pattern, case)), None)
        if reason:
            setattr(kind, name, expected_to_fail(getattr(kind, name), reason))
        yield reason


CLASSES = {
    f"{folder.strip('_')}_{name.strip('_')}_{kind.__name__}": kind
    for folder, names in MODULES.items()
    for name in names.split()
    for kind in classes_in(f"optax.{folder}.{name}_test")
}
REASONS = [reason for kind in CLASSES.values() for reason in mark_expected_failures(kind)]
globals().update(CLASSES)


def test_at_most_one_in_fifty_of_those_that_apply_is_expected_to_fail():
    applying = [reason for reason in REASONS if reason != DOES_NOT_APPLY]
    assert len(applying) > 1000
    assert sum(map(bool, applying)) <= 0.02 * len(applying)
