"""A pass as deferred work."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from sgdx._trees import PyTree
from sgdx.kernel.cost import LARGE
from sgdx.kernel.fuse import RESULT, Arrays, Fused, NotElementwiseError
from sgdx.kernel.portable import is_plain
from sgdx.release import slicing
from sgdx.release.deferred import Call, Leaves, Work, defer
from sgdx.release.graph import Graph, Value

_Function = Callable[[PyTree, Arrays, Array], Arrays]
# A smaller slice is copied, so that it can share a call of the native loop with others.
WORTH_A_CALL = LARGE // 4
# The parameters of operations that change with an array's size, and with its number of axes.
_SIZES, _AXES = {*slicing.SHAPES.values()}, {"axes", "broadcast_dimensions"}


class DeferredFused:
    """Takes the place of `Fused`, for whole leaves."""

    def __init__(
        self,
        function: _Function,
        scalars: PyTree,
        names: Sequence[str],
        when: Array | None,
        follows_sum: bool,
        norms: Collection[str],
    ) -> None:
        self._work = functools.partial(_Pass, function, names, follows_sum, norms)
        self._shared = scalars, when

    def totals(self, leaves: Leaves) -> Arrays:
        found = defer(self._work(is_sum=True), self._shared, leaves).values()
        return jax.tree.map(lambda *sums: functools.reduce(jnp.add, sums), *found)

    def apply(self, leaves: Leaves, native: bool = True) -> dict[int, Arrays]:
        return defer(self._work(native=native), self._shared, leaves)


@dataclasses.dataclass(frozen=True, eq=False)
class _Pass(Work):
    """The fields are as for `Fused`."""

    function: _Function
    names: Sequence[str]
    follows_sum: bool
    norms: Collection[str]
    is_sum: bool = False
    native: bool = True
    # The results of `axes`. Leaves of the same types share them.
    _axes: dict[object, Mapping[str, int] | None] = dataclasses.field(default_factory=dict)

    def run(self, shared: Any, leaves: Leaves, layer: Array | None = None) -> Leaves:
        scalars, when = shared
        if layer is None:
            return self._run(self.function, scalars, when, leaves)
        function = functools.partial(_at_layer, self.function)
        if when is None or self.is_sum:
            return self._run(function, (scalars, layer), when, leaves)
        # XLA would copy slices into and out of a conditional, but it fuses a select with both.
        found = self._run(function, (scalars, layer), None, leaves)
        return {
            i: {k: jnp.where(when, x, 0 if k == RESULT else leaves[i][k]) for k, x in own.items()}
            for i, own in found.items()
        }

    def _run(
        self, function: _Function, scalars: PyTree, when: Array | None, leaves: Leaves
    ) -> Leaves:
        fused = Fused(
            function, scalars, self.names, when, follows_sum=self.follows_sum, norms=self.norms
        )
        if not self.is_sum:
            return fused.apply(leaves, self.native)
        # The leaves' sums are only ever added up, so the first can stand for all.
        totals = fused.totals(leaves)
        return dict.fromkeys(leaves, jax.tree.map(jnp.zeros_like, totals)) | {min(leaves): totals}

    def combined(self, shared: Any, by_layer: Array, old: Array | None) -> Array:
        if old is None:
            return by_layer.sum(0)
        norm, when = jnp.linalg.norm(by_layer), shared[1]
        return norm if when is None else jnp.where(when, norm, old)

    def in_place(self, shared: Any, leaves: Leaves, whole: set[str], layer: Array) -> Leaves | None:
        """On a CPU, the native loop takes a layer as rows of a table, which saves copying them."""
        (arrays,) = leaves.values()
        is_native = jax.default_backend() == "cpu" and all(map(is_plain, arrays.values()))
        if not is_native or self.is_sum or self.norms or arrays["x"].size < WORTH_A_CALL:
            return None
        try:
            if all(x.ndim == arrays["x"].ndim for x in arrays.values()):
                return self._on_rows(shared, leaves, whole, layer)
            # With a scale for each row along the last axis, those must be the table's rows too.
            jax.eval_shape(lambda: self._on_rows(shared, leaves, whole, layer))
            flat = {k: lax.collapse(x, 0, arrays["x"].ndim - 1) for k, x in arrays.items()}
            # The rule may have an `if` on the number of axes.
            if self._outline_on_rows(shared, arrays) != self._outline_on_rows(shared, flat):
                return None
            (found,) = self._on_rows(shared, dict.fromkeys(leaves, flat), whole, layer).values()
        except NotElementwiseError:
            return None
        shapes = {name: x.shape for name, x in arrays.items()} | {RESULT: arrays["x"].shape}
        return {i: {name: x.reshape(shapes[name]) for name, x in found.items()} for i in leaves}

    def _outline_on_rows(self, shared: Any, arrays: Arrays) -> list[object]:
        rows = len(arrays["x"])
        types = {k: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for k, x in arrays.items()}
        return _outline(self._trace_on(shared[0], types), _SIZES | _AXES)

    def _on_rows(self, shared: Any, leaves: Leaves, tables: set[str], layer: Array) -> Leaves:
        (scalars, when), (rows,) = shared, (len(arrays["x"]) for arrays in leaves.values())
        ids = layer * rows + jnp.arange(rows, dtype=jnp.int32)
        return Fused(self.function, scalars, self.names, when, ids, tables).apply(leaves)

    def axes(self, call: Call, axis: int, length: int) -> Mapping[str, int] | None:
        if (key := (*call.inputs.values(), axis, length)) not in self._axes:
            self._axes[key] = self._find_axes(call, axis, length)
        return self._axes[key]

    def _find_axes(self, call: Call, axis: int, length: int) -> Mapping[str, int] | None:
        leading = call.inputs["x"].shape[: axis + 1]
        found = {name: axis for name, x in call.inputs.items() if x.shape[: axis + 1] == leading}
        whole, own = (self._trace(call, found, n) for n in (1, length))
        arrays = [found.get(name) for name in sorted(call.inputs)]
        inputs = [*[None] * (len(whole.in_avals) - len(arrays) - 1), *arrays, axis]
        axes = slicing.Axes(inputs, [axis] * len(whole.out_avals))
        # They differ if the rule reads the leaf's shape, as in a mean or an `if` on its size.
        is_alike = _outline(whole, _SIZES) == _outline(own, _SIZES)
        return found if is_alike and slicing.keeps_layers_apart(whole, axes, length) else None

    def _trace(self, call: Call, axes: Mapping[str, int], length: int) -> ClosedJaxpr:
        arrays = {
            name: jax.ShapeDtypeStruct(slicing.cut(x.shape, axes.get(name), length), x.dtype)
            for name, x in call.inputs.items()
        }
        shared: Any = call.shared.unflatten(call.shared_types)
        return self._trace_on(shared[0], arrays)

    def _trace_on(self, scalars: PyTree, arrays: Mapping[str, Any]) -> ClosedJaxpr:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), jnp.result_type(x)), scalars)
        index = jax.ShapeDtypeStruct(arrays["x"].shape, jnp.uint32)
        return jax.make_jaxpr(self.function)(types, arrays, index)


def _at_layer(function: _Function, scalars: Any, arrays: Arrays, index: Array) -> Arrays:
    """Elements are numbered on from the layer before, so that no two layers share their noise."""
    own, layer = scalars
    start = layer.astype(jnp.uint32) * np.uint32(math.prod(index.shape) % 2**32)
    return function(own, arrays, index + start)


def _outline(function: ClosedJaxpr, ignored: Collection[str]) -> list[object]:
    """A function's constants and operations, without the `ignored` parameters, for comparison."""
    graph, inputs = Graph(lambda eqn: True), [*map(Value, function.in_avals)]
    outputs = graph.add(function, inputs)
    values = *inputs, *graph.constants, *(y for node in graph.nodes for y in node.outputs)
    numbers = {x: i for i, x in enumerate(values)}
    found: list[object] = [
        id(x) if isinstance(x, jax.core.Tracer) else np.asarray(x).tobytes()
        for x in graph.constants.values()
    ]
    for node in graph.nodes:
        params = {k: x for k, x in node.eqn.params.items() if isinstance(x, int | tuple | np.dtype)}
        params = {k: x for k, x in params.items() if k not in ignored}
        found.append((node.name, params, [numbers[x] for x in node.inputs]))
    return [*found, [numbers[x] for x in outputs]]
