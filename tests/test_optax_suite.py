"""optax's own installed tests, run with the port in place of every name that it replaces."""

import builtins
import importlib.util
import unittest
from types import ModuleType

import optax
import pytest

from sgdx.ports import optax as port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("quick_compilation", "standard_promotion"),
    pytest.mark.filterwarnings("default"),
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


def test_classes(name):
    # Under a name outside optax, or the guard would take a test for one of optax's wrappers.
    path = importlib.util.find_spec(name).origin
    spec = importlib.util.spec_from_file_location(f"ported_{name}".replace(".", "_"), path)
    module = importlib.util.module_from_spec(spec)
    module.__builtins__ = vars(builtins) | {"__import__": ported_import}
    spec.loader.exec_module(module)
    for kind in vars(module).values():
        if isinstance(kind, type) and issubclass(kind, unittest.TestCase):
            yield kind


test_classes.__test__ = False
for folder, names in MODULES.items():
    for name in names.split():
        for kind in test_classes(f"optax.{folder}.{name}_test"):
            globals()[f"{folder.strip('_')}_{name.strip('_')}_{kind.__name__}"] = kind
del kind
