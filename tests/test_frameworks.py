"""The marks of Flax and Equinox that the plan, `rows=` and the ports rely on."""

import jax
import numpy as np
import pytest

from sgdx import _frameworks, _trees

WEIGHT = np.ones((2, 2), np.float32)


def test_a_flax_box_is_left_out_of_a_path():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    params = {"boxed": nnx.Param(WEIGHT), "value": {"kernel": WEIGHT}}
    paths = map(_frameworks.unboxed, _trees.by_path(params))
    assert list(paths) == [("boxed",), ("value", "kernel")]


def test_a_key_named_value_is_not_a_box():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    pairs = jax.tree.leaves_with_path({"boxed": nnx.Param(WEIGHT), "value": WEIGHT})
    assert [_frameworks.is_boxed(keys) for keys, _ in pairs] == [True, False]


def test_an_equinox_layer_is_one_of_its_own_with_a_weight():
    eqx = pytest.importorskip("equinox")

    class Subclass(eqx.nn.Embedding):
        pass

    class Custom(eqx.Module):
        weight: np.ndarray

    nodes = [Subclass(weight=WEIGHT), Custom(WEIGHT), eqx.nn.Dropout(), WEIGHT]
    assert list(map(_frameworks.is_equinox_layer, nodes)) == [True, False, False, False]
