import doctest
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import optax
import pytest

import sgdx

MODULES = [module.name for module in pkgutil.walk_packages(sgdx.__path__, "sgdx.")]


@pytest.mark.parametrize("name", MODULES)
def test_examples_in_docstrings(name):
    usual_imports = {"jax": jax, "jnp": jnp, "optax": optax, "sgdx": sgdx}
    assert not doctest.testmod(importlib.import_module(name), extraglobs=usual_imports).failed


@pytest.mark.parametrize("module", [sgdx, sgdx.schedules, sgdx.theory])
def test_every_public_name_has_a_docstring(module):
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
