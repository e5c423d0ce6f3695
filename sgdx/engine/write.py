"""The write: the last pass of a step, and the only place where a weight is rounded."""

import enum
from collections import defaultdict
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree, is_16_bit, promoted
from sgdx.engine import passes
from sgdx.engine.passes import Finish, Leaf, Stage
from sgdx.engine.updates import Unwritten, Updates
from sgdx.kernel.cost import LARGE
from sgdx.kernel.fuse import RESULT, Arrays
from sgdx.state.rounding import Noise, add_to_weight, as_update


class Output(enum.Enum):
    """What the caller gets for each leaf.

    Attributes:
        WEIGHTS: the new weight.
        UPDATES: an update that is rounded so that adding it gives that same weight.
        DIRECTIONS: an update that is not rounded against the weight, for a further link of optax.
    """

    WEIGHTS = enum.auto()
    UPDATES = enum.auto()
    DIRECTIONS = enum.auto()


def write(
    updates: Updates, state: PyTree, output: Output, unrounded: Collection[Path], xla_adds: bool
) -> tuple[PyTree, list[Array | None]]:
    """Run the stages that are left: the finished state, and each output or None for no change.

    Args:
        updates: as the outermost link returned them.
        state: likewise, with `Unwritten` trees in it.
        output: what to give for each leaf.
        unrounded: the leaves whose updates a later link of an optax chain will round.
        xla_adds: whether to leave it to XLA to add the steps to large float32 weights.
    """
    finishes = {Output.WEIGHTS: _weight, Output.UPDATES: _update, Output.DIRECTIONS: _direction}
    groups: dict[Finish, list[Leaf]] = defaultdict(list)
    added_by_xla = []
    for leaf in updates.moving:
        if output is not Output.DIRECTIONS:
            _check_width(leaf)
        joining = tuple(stage for stage in leaf.last_stages if stage.when is leaf.when)
        rest = tuple(stage for stage in leaf.last_stages if stage not in joining)
        leaf = leaf.changed(stages=leaf.stages + joining, last_stages=rest)
        if xla_adds and output is Output.WEIGHTS and _is_large_float32(leaf):
            added_by_xla.append(leaf)
        else:
            groups[_direction if leaf.path in unrounded else finishes[output]].append(leaf)
    for finish, leaves in groups.items():
        updates = updates.with_leaves(passes.run(leaves, finish, updates.seeds))
    if added_by_xla:
        steps = passes.evaluate(added_by_xla, updates.seeds)
        updates = updates.with_leaves(leaf.changed(x=leaf.w + leaf.x) for leaf in steps)
    outputs = [leaf.x for leaf in updates.leaves]
    by_position = _after_last_stages(updates, output)
    return jax.tree.map(
        lambda x: x.tree(by_position) if type(x) is Unwritten else x, state
    ), outputs


def _after_last_stages(updates: Updates, output: Output) -> dict[int, Leaf]:
    """Run, in separate passes, the last stages whose condition differs from their leaf's."""
    leaves = {leaf.position: leaf for leaf in updates.leaves}
    for stage in dict.fromkeys(stage for leaf in updates.leaves for stage in leaf.last_stages):
        own = [
            _stepped(leaf, stage, output) for leaf in leaves.values() if stage in leaf.last_stages
        ]
        for done in passes.store(own, updates.seeds):
            leaves[done.position] = leaves[done.position].changed(written=done.written)
    return leaves


def _stepped(leaf: Leaf, stage: Stage, output: Output) -> Leaf:
    """A leaf whose weight and update add up to the new weight."""
    if leaf.x is not None and output is not Output.WEIGHTS:
        return leaf.changed(stages=(stage,), when=stage.when)
    w = leaf.w if leaf.x is None else leaf.x
    return leaf.changed(x=w, w=w, stages=(_NO_STEP, stage), when=stage.when)


_NO_STEP = Stage(lambda x, w, stored, scalars, noise: (jnp.zeros_like(x), stored), (), {}, None)


def _weight(x: Array, w: Array | None, gradient_dtype: np.dtype, noise: Noise) -> Arrays:
    assert w is not None
    return {"w": add_to_weight(w, x, noise)}


def _update(x: Array, w: Array | None, gradient_dtype: np.dtype, noise: Noise) -> Arrays:
    return {RESULT: x if w is None else as_update(w, x, noise, promoted(gradient_dtype, w.dtype))}


def _direction(x: Array, w: Array | None, gradient_dtype: np.dtype, noise: Noise) -> Arrays:
    if w is None:
        return {RESULT: x.astype(gradient_dtype) if is_16_bit(gradient_dtype) else x}
    return {RESULT: x.astype(promoted(gradient_dtype, w.dtype))}


def _is_large_float32(leaf: Leaf) -> bool:
    # XLA adds the step only to avoid copying a weight that the backward pass still reads. After a
    # norm, that pass has finished.
    is_plain = leaf.ids is None and leaf.when is None and not leaf.is_measured
    is_large = isinstance(leaf.w.size, int) and leaf.w.size >= LARGE
    return is_plain and is_large and leaf.w.dtype == np.float32


def _check_width(leaf: Leaf) -> None:
    if leaf.w is not None and leaf.w.dtype.itemsize < 2:
        raise TypeError(
            f"the weight at {_trees.name(leaf.path)} is {leaf.w.dtype}; sgdx trains 16 bits "
            "and wider. Freeze it with optax.set_to_zero(), after any other link of optax"
        )
