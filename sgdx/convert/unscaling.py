"""Turns a moment's scaled 8-bit codes into bfloat16, which holds each of their values exactly.

The rest of a conversion then sees the moment as earlier releases held it. Coded again, it keeps
its values.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.state import scaled_codes
from sgdx.state.format import State


def in_16_bits(state: PyTree) -> PyTree:
    """A whole state, with `unscaled` moments."""

    def own(x: PyTree) -> PyTree:
        return x._replace(moments=unscaled(x.moments)) if isinstance(x, State) else x

    return jax.tree.map(own, state, is_leaf=lambda x: isinstance(x, State))


def unscaled(moments: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """A state's trees, with those like `m_codes` and `m_scales` merged into `m`."""
    name = next((x for x in moments if {x, f"{x}_codes", f"{x}_scales"} <= {*moments}), None)
    if name is None:
        return dict(moments)
    treedef = _trees.flatten(moments[name])[1]

    def leaf(path: Path, arrays: Mapping[str, Array]) -> Array | None:
        if (codes := arrays.get(f"{name}_codes")) is None:
            return arrays.get(name)
        if codes.dtype != jnp.uint8:
            raise ValueError(
                f"the 8-bit codes at {_trees.name(path)} have been cast, which spoils them"
            )
        return _decoded(codes, arrays[f"{name}_scales"])

    leaves = map(leaf, _trees.paths(treedef), _trees.by_leaf(moments, treedef))
    rest = {k: x for k, x in moments.items() if k not in (f"{name}_codes", f"{name}_scales")}
    return rest | {name: treedef.unflatten(leaves)}


@jax.jit
def _decoded(codes: Array, scales: Array) -> Array:
    return scaled_codes.decode(codes, scales).astype(jnp.bfloat16)
