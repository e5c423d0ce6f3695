"""`record_norms`: each leaf's norm of the update and of the weight, for logging."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._trees import PyTree
from sgdx.engine.link import Link
from sgdx.engine.updates import Updates
from sgdx.kernel.fuse import Arrays
from sgdx.rules.rule import square
from sgdx.state.rounding import Noise


class NormsState(NamedTuple):
    """Trees like the weights, with a float32 scalar for each trainable leaf."""

    update_norms: PyTree
    weight_norms: PyTree


class RecordNorms(Link):
    @property
    def keeps_updates(self) -> bool:
        return True

    def first_state(self, params: PyTree) -> NormsState:
        def zeros() -> PyTree:
            return jax.tree.map(
                lambda w: jnp.zeros((), jnp.float32) if _trees.is_trainable(w) else None, params
            )

        return NormsState(zeros(), zeros())

    def apply(self, updates: Updates, state: NormsState) -> tuple[Updates, NormsState]:
        updates.require_weights("record_norms")
        updates.require_dense("record_norms")
        updates.require_unsplit("record_norms")
        # A stage runs only on the leaves that have an update, so the others are measured here.
        stored = updates.by_leaf(state._asdict())
        for leaf in updates.leaves:
            if leaf.x is None and (old := stored[leaf.position]):
                wide = leaf.w.astype(leaf.dtype)
                new = {"update_norms": 0.0, "weight_norms": jnp.sqrt(square(wide).sum())}
                old.update(updates.unless_skipped(new, old))
        trees = _trees.as_trees([*stored.values()], updates.treedef, state._fields)
        updates, norms = updates.add(_squares, (), trees, stores_norms=True)
        return updates, NormsState(**norms)


def _squares(x: Array, w: Array, own: Arrays, scalars: None, noise: Noise) -> tuple[Array, Arrays]:
    squares = {"update_norms": square(x), "weight_norms": square(w)}
    return x, {name: y.astype(own[name].dtype) for name, y in squares.items()}


def record_norms() -> Link:
    """Keep each leaf's norm of the update, as it stands here in a chain, and of the weight.

    First in a chain it measures the gradients, and last it measures the steps. A step is measured
    before it is rounded, and a weight before it is stepped. The sums join the pass that is under
    way, so no update is stored for them. The state has them as `update_norms` and `weight_norms`.

    >>> opt, w = sgdx.chain(sgdx.sgd(0.5), record_norms()), {"w": jnp.array([3.0, 4.0])}
    >>> state, w = opt.step(w, opt.init(w), w)
    >>> print(state[-1].update_norms["w"], state[-1].weight_norms["w"])
    2.5 5.0
    """
    return RecordNorms()
