"""Every example in a docstring runs, and every public name has a docstring that someone wrote."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import textwrap

import jax
import jax.numpy as jnp
import optax
import pytest

import sgdx

pytestmark = pytest.mark.usefixtures("quick_compilation")

MODULES = [
    importlib.import_module(module.name) for module in pkgutil.walk_packages(sgdx.__path__, "sgdx.")
]
USUAL_IMPORTS = {"jax": jax, "jnp": jnp, "optax": optax, "sgdx": sgdx}
EXAMPLES = [
    test
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, extraglobs=USUAL_IMPORTS)
    if test.examples
]


@pytest.mark.parametrize("test", EXAMPLES, ids=lambda test: test.name)
def test_examples_in_docstrings(test):
    assert not doctest.DocTestRunner(verbose=False).run(test).failed


def is_described(x):
    """Read from the source: a NamedTuple or a dataclass makes up a `__doc__` for itself."""
    return bool(ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(x))).body[0]))


def test_every_public_name_has_a_docstring():
    public = [getattr(m, name) for m in (sgdx, *MODULES) for name in vars(m).get("__all__", ())]
    own = [x for x in public if callable(x) and getattr(x, "__module__", "").startswith("sgdx.")]
    assert sgdx.adam in own
    assert [x.__qualname__ for x in own if not is_described(x)] == []
