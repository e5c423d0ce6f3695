"""The weights to evaluate, gathered link by link, so that it does not matter how links are grouped.

A rule's iterate lies at an offset from the weights, which is made of the rule's own steps. A later
link that changes the steps must change that offset alike.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.dependence import Effect


class Iterate(NamedTuple):
    """A rule's point to evaluate at one leaf.

    Attributes:
        point: in float32 or wider, or None if a later link has made it unknown.
        allows: the most that a later link may do to the rule's steps.
        rule: its name, for errors.
    """

    point: Array | None
    allows: Effect
    rule: str


class Evaluation(NamedTuple):
    """What the links so far have found, by path. An average takes the place of an iterate."""

    iterates: Mapping[Path, Iterate]
    averages: Mapping[Path, Array]

    def pending(self, params: PyTree) -> list[Path]:
        """The leaves of `params` at which there is an iterate for a link to move."""
        known = {path for path, x in self.iterates.items() if x.point is not None}
        return [path for path in _trees.by_path(params) if path in known]

    def offsets(self, params: PyTree) -> PyTree:
        """Iterate minus weight, and zero for the weights without one."""

        def offset(path: Path, w: Array) -> Array:
            w = _wide(w)
            # A weight may be infinite on purpose, as in an attention mask.
            point = self.iterates[path].point if path in self.iterates else None
            return jnp.zeros_like(w) if point is None else jnp.where(jnp.isinf(w), 0, point - w)

        pairs = _trees.by_path(params).items()
        found = [offset(path, w) if _trees.is_trainable(w) else None for path, w in pairs]
        return _trees.flatten(params)[1].unflatten(found)

    def after(
        self,
        params: PyTree,
        effects: Effect | Mapping[Path, Effect],
        change: Callable[[PyTree], PyTree] | None = None,
    ) -> Self:
        """Account for a later link: `change` each offset, or mark its iterate as unknown."""
        if not (pending := self.pending(params)):
            return self
        changed = _trees.by_path(change(self.offsets(params))) if change else {}
        iterates, weights = dict(self.iterates), _trees.by_path(params)
        for path in pending:
            effect = effects if isinstance(effects, Effect) else effects[path]
            is_known = effect <= iterates[path].allows
            point = _wide(weights[path]) + changed[path] if is_known else None
            iterates[path] = iterates[path]._replace(point=point)
        return self._replace(iterates=iterates)

    def scaled(self, params: PyTree, factor: Array) -> Self:
        """Once a link has multiplied the steps by `factor`."""

        def change(offsets: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x * factor.astype(x.dtype), offsets)

        return self.after(params, Effect.SCALED, change)

    def with_iterates(self, iterates: Mapping[Path, Iterate]) -> Self:
        """Keep an earlier rule's entry. It is now marked unknown, so `eval_params` raises."""
        return self._replace(iterates={**iterates, **self.iterates})

    def weights(self, params: PyTree) -> PyTree:
        """The result, in the weights' own types."""

        def one(path: Path, w: Array | None) -> Array | None:
            if w is None or (path not in self.averages and path not in self.iterates):
                return w
            point = self.averages[path] if path in self.averages else self.iterates[path].point
            if point is None:
                raise ValueError(
                    f"eval_params cannot find the iterate of {self.iterates[path].rule} at "
                    f"{_trees.name(path)}, since a later link of the chain changes its steps. Put "
                    "that link before the optimizer, or make a factor part of the learning rate"
                )
            return point.astype(_trees.dtype_of(w))

        found = [one(path, w) for path, w in _trees.by_path(params).items()]
        return _trees.flatten(params)[1].unflatten(found)


def _wide(w: Array) -> Array:
    return jnp.asarray(w, _trees.promoted(jnp.float32, _trees.dtype_of(w)))
