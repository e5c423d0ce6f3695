"""`Fused`: shows a matrix optimizer the parts of each fused kernel as weights of their own."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Direction
from sgdx.engine.passes import Leaf
from sgdx.engine.settings import static
from sgdx.engine.updates import Unwritten, Updates
from sgdx.rules.plan import Matrix
from sgdx.state.rounding import Seeds, salts
from sgdx.state.shardings import sharding_of_part


class Fused(Link):
    """In the optimizer's state, a fused kernel has a tuple with an array for each part."""

    link: Direction
    matrices: Mapping[Path, Matrix] = static()

    def first_state(self, params: PyTree) -> PyTree:
        return self._link_for(params).first_state(self._in_parts(params))

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        if self.link.rule.iterate is not None:
            raise ValueError("eval_params cannot join the iterates of a split kernel's parts")
        return self.link.evaluate(state, params, found)

    def apply(self, updates: Updates, state: Any) -> tuple[Updates, PyTree]:
        updates.require_dense(self.link.rule.name)
        updates = updates.with_zeros().evaluated()[0]
        params = self._in_parts(updates.params)
        weights, leaves = _trees.by_path(params), list[Leaf]()
        for leaf in updates.leaves:
            for path, x in self._parts_of(leaf).items():
                w = weights[path] if leaf.path in self.matrices else leaf.w
                part = Leaf(
                    len(leaves), path, weights[path], x, w, None, leaf.dtype, leaf.gradient_dtype
                )
                leaves.append(part.changed(when=updates.when))
        seeds = Seeds(updates.seeds.key, salts(leaf.path for leaf in leaves))
        treedef = _trees.flatten(params)[1]
        inner = Updates(treedef, leaves, params, updates.keywords, seeds, updates.when)
        inner, state = self._link_for(updates.params).apply(inner, state)
        done = dict(enumerate(inner.leaves))
        state = jax.tree.map(lambda x: x.tree(done) if type(x) is Unwritten else x, state)
        return self._joined(updates, inner), state

    def _joined(self, updates: Updates, inner: Updates) -> Updates:
        """The parts' updates, put together. The rate and the decay still wait for the write."""
        by_path = {leaf.path: leaf for leaf in inner.leaves}
        arrays, firsts = list[jax.Array | None](), list[int]()
        for leaf in updates.leaves:
            matrix = self.matrices.get(leaf.path)
            paths = [leaf.path] if matrix is None else part_paths(leaf.path, matrix)
            parts = [by_path[path].x for path in paths]
            is_split = matrix is not None and leaf.x is not None
            arrays.append(self.matrices[leaf.path].joined(parts, leaf.x) if is_split else parts[0])
            firsts.append(by_path[paths[0]].position)

        def of_whole(scalar: jax.Array) -> jax.Array:
            # A kernel's parts all have the same rate and decay.
            return updates.per_leaf(scalar[np.array(firsts)]) if scalar.ndim else scalar

        joined = updates.replaced(arrays, self.link.rule.name)
        for stage in next((leaf.stages for leaf in inner.moving), ()):
            assert not stage.stored, "a matrix rule has already written its moments"
            joined = joined.add(stage.function, jax.tree.map(of_whole, stage.scalars))[0]
        return joined

    def _parts_of(self, leaf: Leaf) -> dict[Path, jax.Array | None]:
        if (matrix := self.matrices.get(leaf.path)) is None:
            return {leaf.path: leaf.x}
        paths = part_paths(leaf.path, matrix)
        if leaf.x is None:
            return dict.fromkeys(paths)
        return dict(zip(paths, matrix.parts(leaf.x), strict=True))

    def _in_parts(self, params: PyTree) -> PyTree:
        def parts(path: Path, w: Any) -> PyTree:
            if (matrix := self.matrices.get(path)) is None:
                return w
            shapes = matrix.part_shapes(w.shape)
            shardings = [sharding_of_part(w, shape) for shape in shapes]
            if isinstance(w, jax.ShapeDtypeStruct):
                pairs = zip(shapes, shardings, strict=True)
                return tuple(w.update(shape=x, sharding=own or w.sharding) for x, own in pairs)
            cut = matrix.parts(w[...])
            return cut if shardings[0] is None else jax.device_put(cut, tuple(shardings))

        leaves, treedef = _trees.flatten(params)
        return treedef.unflatten(map(parts, _trees.paths(treedef), leaves))

    def _link_for(self, params: PyTree) -> Direction:
        """A user's function is given the weights whole. Its value for a kernel covers the parts."""

        def resolved(name: str) -> PyTree:
            setting = getattr(self.link, name)
            setting = setting(params) if _trees.is_function(setting) else setting
            for path in _trees.by_path(setting):
                if path and path[:-1] in self.matrices:
                    raise ValueError(
                        f"{name} must have one value for the whole of the fused kernel at "
                        f"{_trees.name(path[:-1])}, not one for each part"
                    )
            return setting

        return self.link.changed(mask=resolved("mask"), multipliers=resolved("multipliers"))


def part_paths(path: Path, matrix: Matrix) -> list[Path]:
    """The paths under which a state holds a matrix's moments."""
    return [(*path, str(i)) for i in range(len(matrix.split))] or [path]
