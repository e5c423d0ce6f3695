"""Runs a function over many leaves in one pass each, writing its outputs in place."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxpr_as_fun

from sgdx.kernel.plan import LARGE
from sgdx.kernel.portable import Pass, Runs, is_plain, through_xla
from sgdx.kernel.primitive import pass_p
from sgdx.kernel.program import Body, read

Arrays: TypeAlias = dict[str, Array]
# (scalars, one leaf's arrays, each element's index) -> outputs by name.
Function: TypeAlias = Callable[[Any, Arrays, Array], Arrays]
# The output that replaces no array, and is returned.
RESULT = "result"


class NotElementwiseError(ValueError):
    """A function that mixes elements, or depends on its shape, was to run on some rows."""


class Fused:
    """A function with its scalars, each of which is shared or is a vector with a value a leaf.

    Each leaf has arrays under the same names, and the first gives the shape of the work. With
    `ids`, there is one leaf, and the function sees those rows of its `tables`. Ids are distinct,
    and one outside the table is skipped. Unless `when` holds, nothing is read or written.
    """

    def __init__(
        self,
        function: Function,
        scalars: Any,
        names: Sequence[str],
        when: Array | None = None,
        ids: Array | None = None,
        tables: Collection[str] = (),
        follows_sum: bool = False,
    ) -> None:
        self._follows_sum = follows_sum
        self._scalar_tree: Any
        values, self._scalar_tree = jax.tree.flatten(scalars)
        self._scalars = list(map(_strong, values))
        self._function, self._names, self._when, self._ids = function, list(names), when, ids
        self._tables = frozenset(i for i, name in enumerate(names) if name in tables)
        self._outputs: list[str] = []
        self._jitted = jax.jit(self._flat)
        self._trace = functools.cache(self._trace_at)

    def _flat(self, *arguments: Array) -> list[Array]:
        *given, index = arguments
        count = len(self._scalars)
        arrays = dict(zip(self._names, given[count:], strict=False))
        outputs = self._function(self._scalar_tree.unflatten(given[:count]), arrays, index)
        self._outputs = sorted(outputs, key=lambda name: (name == RESULT, name))
        return [outputs[name] for name in self._outputs]

    def _trace_at(self, types: tuple[Any, ...]) -> Any:
        scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in self._scalars]
        arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types]
        index = jax.ShapeDtypeStruct(arrays[0].shape, jnp.uint32)
        if len(types) == len(self._names):
            return jax.make_jaxpr(self._flat)(*scalars, *arrays, index)
        # The last array only receives the result, so the function need not be traced again.
        traced = jaxpr_as_fun(self._trace(types[:-1]))
        return jax.make_jaxpr(lambda *x: traced(*x[:-2], x[-1]))(*scalars, *arrays, index)

    def _types(self, arrays: Sequence[Array], rows: int | None = None) -> tuple[Any, ...]:
        """Shapes and dtypes as the function sees them; with `rows`, as if there were that many."""
        if not self._tables:
            return tuple((x.shape, x.dtype) for x in arrays)
        rows = len(arrays[0]) if rows is None else rows
        return tuple(((rows, *x.shape[1:]), x.dtype) for x in arrays)

    def _check_rows(self, arrays: Sequence[Array]) -> None:
        table = arrays[min(self._tables)]
        programs = [None]
        if all(arrays[i].shape == table.shape for i in self._tables):
            traces = [self._trace(self._types(arrays, rows)) for rows in (None, len(table))]
            outputs = range(len(self._outputs))
            programs = [read(x, len(self._scalars), outputs) for x in traces]  # type: ignore[misc]
        if programs[0] is None or programs[0] != programs[-1]:
            raise NotElementwiseError

    def totals(self, leaves: Mapping[int, Arrays]) -> Arrays:
        """Each output, summed over all elements of all leaves. Leaves are keyed by position."""
        arrays = {i: [_strong(leaf[name]) for name in self._names] for i, leaf in leaves.items()}
        count = len(self._trace(self._types(next(iter(arrays.values())))).out_avals)
        sums = self._run(arrays, tuple(range(count)), (), native=True)
        return dict(zip(self._outputs, sums, strict=True))

    def apply(self, leaves: Mapping[int, Arrays], native: bool = True) -> dict[int, Arrays]:
        """Each leaf's outputs. `native=False` leaves the work to XLA, to fuse with its source."""
        groups: dict[Any, dict[int, list[Array]]] = defaultdict(dict)
        replays = functools.cache(self._replay)
        for position, leaf in leaves.items():
            arrays = [_strong(leaf[name]) for name in self._names]
            if self._tables:
                self._check_rows(arrays)
            types = self._types(arrays)
            place, dtype = None, self._trace(types).out_avals[-1].dtype
            is_dense = not self._tables and all(map(is_plain, arrays))
            can_wait = is_dense and arrays[0].size >= LARGE and RESULT in self._outputs
            if RESULT in self._outputs and not (can_wait and replays(types)):
                # A large result reuses the gradient's buffer. For a small one that only costs time.
                reuses = dtype == arrays[0].dtype and arrays[0].size >= LARGE
                place = 0 if reuses else len(arrays)
                arrays += [jnp.zeros_like(arrays[0], dtype)] if place else []
            groups[place][position] = arrays
        found: dict[int, Arrays] = {position: {} for position in leaves}
        for place, group in groups.items():
            names = [name for name in self._outputs if name != RESULT or place is not None]
            writes = tuple(place if x == RESULT else self._names.index(x) for x in names)
            results = iter(
                self._run(group, tuple(range(len(names))), writes, native) if names else ()
            )
            for position in group:
                found[position] = {name: next(results) for name in names}
            if RESULT in self._outputs and place is None:
                self._add_results(group, found, replays)
        if RESULT in self._outputs and self._when is not None:
            for outputs in found.values():
                outputs[RESULT] = jnp.where(self._when, outputs[RESULT], 0)
        return found

    def _operands(self, leaves: Sequence[Sequence[Array]]) -> list[Any]:
        when = np.True_ if self._when is None else self._when
        ids = np.zeros(1, np.int32) if self._ids is None else self._ids
        return [when, ids, *self._scalars, *(x for arrays in leaves for x in arrays)]

    def _run(
        self, leaves: Mapping[int, list[Array]], outputs: Any, writes: Any, native: bool
    ) -> Any:
        count, is_gated = len(self._scalars), self._when is not None
        spec = Pass(
            count, tuple(leaves), outputs, writes, self._tables, is_gated, self._follows_sum
        )
        operands = self._operands(list(leaves.values()))

        @functools.cache
        def body(types: tuple[Any, ...]) -> Body:
            jaxpr = self._trace(types)
            is_closed = not any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts)
            found = read(jaxpr, count, outputs) if is_closed and not jaxpr.effects else None
            return Body(jaxpr, found, types[0][0], jaxpr.out_avals[0].dtype)

        if native and all(map(is_plain, operands)):
            bodies = tuple(body(self._types(arrays)) for arrays in leaves.values())
            if all(x.program for x in bodies):
                return pass_p.bind(*operands, spec=spec, bodies=bodies, runs=Runs())
        return through_xla(spec, [self._jitted] * len(leaves), *operands)

    def _replay(self, types: tuple[Any, ...]) -> Callable[..., Any] | None:
        """The function with the written arrays' new values as inputs, if the result needs no more.

        XLA can then fuse the result into `apply_updates`, and it never takes up memory.
        """
        closed = self._trace(types)
        jaxpr, inputs = closed.jaxpr, list(closed.jaxpr.invars)
        *written, result = jaxpr.outvars
        if any(isinstance(x, Literal) for x in jaxpr.outvars) or len(set(written)) < len(written):
            return None
        for name, var in zip(self._outputs, written, strict=False):
            inputs[len(self._scalars) + self._names.index(name)] = var
        needed, equations = {result}, []
        for eqn in reversed(jaxpr.eqns):
            if needed.intersection(eqn.outvars).difference(inputs):
                equations.append(eqn)
                needed.update(x for x in eqn.invars if not isinstance(x, Literal))
        is_elementwise = read(closed, len(self._scalars), [len(written)])
        if not is_elementwise or needed.intersection(jaxpr.invars).difference(inputs):
            return None
        rest = jaxpr.replace(invars=inputs, eqns=equations[::-1])
        return jax.jit(functools.partial(jax.core.eval_jaxpr, rest, closed.consts))

    def _add_results(self, leaves: Mapping[int, list[Array]], found: Any, replays: Any) -> None:
        bodies = [replays(self._types(arrays)) for arrays in leaves.values()]
        now = [
            [found[position].get(name, x) for name, x in zip(self._names, arrays, strict=True)]
            for position, arrays in leaves.items()
        ]
        last = (len(self._outputs) - 1,)
        spec = Pass(len(self._scalars), tuple(leaves), last, (0,), frozenset(), False)
        for position, x in zip(
            leaves, through_xla(spec, bodies, *self._operands(now)), strict=True
        ):
            found[position][RESULT] = x


def _strong(x: Any) -> Array:
    """An array that is not weakly typed."""
    if isinstance(x, jax.Array) and not x.weak_type:
        return x
    return jnp.asarray(x, jnp.result_type(x))
