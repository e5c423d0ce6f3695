"""A rule's work on matrices as deferred work."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from sgdx._propagation import is_shared
from sgdx.engine import matrices
from sgdx.engine.matrices import Job, Operands
from sgdx.engine.passes import Leaf
from sgdx.kernel.fuse import RESULT, Arrays
from sgdx.release.deferred import Call, Leaves, Work, defer
from sgdx.state.rounding import Seeds, step_key

# The prefixes of the names of a leaf's moments: those shaped like the weight, and the others.
_STORED, _OWN = "stored/", "own/"


def advance(job: Job, batch: Sequence[Leaf], before: Sequence[Operands]) -> list[Operands]:
    """Takes the place of `engine.matrices.advance`."""
    leaves = {}
    for leaf, own in zip(batch, before, strict=True):
        given = {"x": own.x, "w": own.w, "like": leaf.w}
        leaves[leaf.position] = {k: x for k, x in given.items() if x is not None} | _moments(own)
    work = _Matrices(job._replace(scalars=None), {leaf.position: leaf for leaf in batch})
    found = defer(work, ((job.seeds, job.scalars), job.when), leaves).values()
    return [_operands(arrays | {"x": arrays[RESULT]}) for arrays in found]


@dataclasses.dataclass(frozen=True, eq=False)
class _Matrices(Work):
    """The arrays in these fields belong to the first trace, and `run` replaces them."""

    job: Job
    leaves: Mapping[int, Leaf]

    def run(self, shared: Any, leaves: Leaves, layer: Array | None = None) -> Leaves:
        (seeds, scalars), when = shared
        if layer is not None:
            seeds = Seeds(seeds.key, seeds.salts + step_key([layer]))
        job = self.job._replace(seeds=seeds, scalars=scalars, when=when)
        found: dict[int, Operands] = {}

        def advance(batch: list[Leaf]) -> list[Leaf]:
            before = [_operands(leaves[leaf.position] | {"x": leaf.x}) for leaf in batch]
            after = matrices.advance(job, batch, before)
            found.update(zip((leaf.position for leaf in batch), after, strict=True))
            return [leaf.changed(x=new.x) for leaf, new in zip(batch, after, strict=True)]

        # Batches are formed again, since a layer has fewer matrices than its stack.
        own = [self.leaves[i].changed(x=x["x"], w=x.get("like")) for i, x in leaves.items()]
        stored = {i: _moments(_operands(arrays)) for i, arrays in leaves.items()}
        done = matrices.in_batches(advance, own, job.layout, stored)
        return {x.position: _moments(found[x.position]) | {RESULT: x.x} for x in done}

    def axes(self, call: Call, axis: int, length: int) -> Mapping[str, int] | None:
        shape = call.inputs["x"].shape
        stack = self.job.layout.matrix(self.leaves[call.position].path, shape).axes(shape)[0]
        # On a mesh, moments with shapes of their own are divided among the devices by layer.
        is_spread = self.job.layout.rule.shapes and is_shared(call.inputs["x"].sharding.mesh)
        if axis not in stack or is_spread:
            return None
        return {k: stack.index(axis) if k.startswith(_OWN) else axis for k in call.inputs}


def _moments(operands: Operands) -> Arrays:
    groups = {_STORED: operands.stored, _OWN: operands.own_shaped}
    return {prefix + name: x for prefix, group in groups.items() for name, x in group.items()}


def _operands(arrays: Arrays) -> Operands:
    stored, own = (
        {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
        for prefix in (_STORED, _OWN)
    )
    return Operands(arrays["x"], arrays.get("w"), stored, own)
