"""Traces a function for each shape of leaf, chooses where its outputs go, and runs it as a pass."""

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun
from jax.typing import ArrayLike

from sgdx._trees import PyTree
from sgdx.kernel.cost import LARGE
from sgdx.kernel.portable import BatchAxes, FlatFunction, PassSpec, is_plain, through_xla
from sgdx.kernel.primitive import pass_p
from sgdx.kernel.program import Body, Program, from_jaxpr

Arrays: TypeAlias = dict[str, Array]
# The name of the one output that is a new array. Every other output replaces the input of its name.
RESULT = "result"

# The shape and dtype of each of a leaf's arrays.
_Types: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype], ...]
# Each leaf's arrays in the order of their names, by the leaf's position.
_Leaves: TypeAlias = dict[int, list[Array]]


class NotElementwiseError(ValueError):
    """A function cannot run on some rows alone, because it mixes elements or reads the shape."""


class _Trace(NamedTuple):
    jaxpr: ClosedJaxpr  # from (*scalars, *arrays, index) to the outputs
    outputs: tuple[str, ...]  # their names, with RESULT last


class Fused:
    """A function of one leaf, to be run on many leaves in a single pass.

    Args:
        function: maps `(scalars, arrays, index)` to named outputs. `arrays` are one leaf's, and
            `index` holds each element's flat index in the leaf.
        scalars: a tree. Each entry is a scalar, or a vector indexed by the leaf's position.
        names: the names of a leaf's arrays. The first is the gradient, and gives the shape.
        when: a traced condition. If it is false, no array changes and `RESULT` is zero.
        ids: distinct row numbers, for an update of some rows of one leaf. Any that is out of range
            is skipped.
        tables: the names of the arrays of which the function sees only the rows at `ids`.
        follows_sum: whether an earlier pass has summed these leaves, as for a norm.
        norms: the names of the arrays that are scalars. The function's output of such a name is
            squares, and the array gets the square root of their sum.
    """

    def __init__(
        self,
        function: Callable[[PyTree, Arrays, Array], Arrays],
        scalars: PyTree,
        names: Sequence[str],
        when: Array | None = None,
        ids: Array | None = None,
        tables: Collection[str] = (),
        follows_sum: bool = False,
        norms: Collection[str] = (),
    ) -> None:
        self._function, self._names, self._when, self._ids = function, list(names), when, ids
        self._scalars = [_strongly_typed(x) for x in jax.tree.leaves(scalars)]
        self._scalar_tree = jax.tree.structure(scalars)
        self._tables = frozenset(i for i, name in enumerate(names) if name in tables)
        self._follows_sum, self._norms = follows_sum, frozenset(map(self._names.index, norms))
        self._jitted = jax.jit(self._call_flat)
        # Leaves of the same types share these.
        self._trace = functools.cache(self._make_trace)
        self._result_function = functools.cache(self._make_result_function)

    def totals(self, leaves: Mapping[int, Arrays]) -> Arrays:
        """Each output, summed over all elements of all leaves. Leaves are keyed by position."""
        ordered = {position: self._in_order(leaf) for position, leaf in leaves.items()}
        names = self._trace(self._types(next(iter(ordered.values())))).outputs
        return dict(zip(names, self._run(ordered, len(names), (), native=True), strict=True))

    def apply(self, leaves: Mapping[int, Arrays], native: bool = True) -> dict[int, Arrays]:
        """Each leaf's outputs. With `native=False` XLA does the work, and can fuse it with more."""
        groups: dict[tuple[tuple[str, ...], int | None], _Leaves] = defaultdict(dict)
        for position, leaf in leaves.items():
            arrays = self._in_order(leaf)
            if self._tables:
                self._check_rows(arrays)
            trace, buffer = self._trace(self._types(arrays)), self._result_buffer(arrays)
            if buffer == len(arrays):
                arrays.append(jnp.zeros_like(arrays[0], trace.jaxpr.out_avals[-1].dtype))
            groups[trace.outputs, buffer][position] = arrays
        outputs: dict[int, Arrays] = {}
        for (names, buffer), group in groups.items():
            written = self._write(group, names, buffer, native)
            is_result_left = RESULT in names and buffer is None
            outputs |= self._with_results(group, written) if is_result_left else written
        return {position: self._zero_if_skipped(outputs[position]) for position in leaves}

    def _result_buffer(self, arrays: Sequence[Array]) -> int | None:
        """Which of a leaf's arrays the pass overwrites with `RESULT`; `len(arrays)` for a new one.

        None if there is no result, or if it can be computed afterwards from the other outputs.
        XLA can then fuse it into `apply_updates`, so that it is never stored.
        """
        types = self._types(arrays)
        trace = self._trace(types)
        if RESULT not in trace.outputs:
            return None
        is_dense = not self._tables and all(map(is_plain, arrays))
        if is_dense and arrays[0].size >= LARGE and self._result_function(types):
            return None
        # Reuse the gradient's buffer when the dtypes match. For a small leaf that only costs time.
        is_same_dtype = trace.jaxpr.out_avals[-1].dtype == arrays[0].dtype
        return 0 if is_same_dtype and arrays[0].size >= LARGE else len(arrays)

    def _write(
        self, leaves: _Leaves, names: Sequence[str], result_buffer: int | None, native: bool
    ) -> dict[int, Arrays]:
        """Run the pass for the outputs that have an array to overwrite."""
        writes = {name: self._names.index(name) for name in names if name != RESULT}
        if result_buffer is not None:
            writes[RESULT] = result_buffer
        flat = iter(self._run(leaves, len(writes), (*writes.values(),), native) if writes else ())
        return {position: {name: next(flat) for name in writes} for position in leaves}

    def _with_results(self, leaves: _Leaves, written: dict[int, Arrays]) -> dict[int, Arrays]:
        """`written` and each leaf's `RESULT`, which XLA computes from the arrays' new values."""
        functions = [f for x in leaves.values() if (f := self._result_function(self._types(x)))]
        updated = [
            [written[position].get(name, x) for name, x in zip(self._names, arrays, strict=True)]
            for position, arrays in leaves.items()
        ]
        spec = PassSpec(len(self._scalars), tuple(leaves), num_outputs=1, writes=(0,))
        results = through_xla(spec, functions, *self._operands(updated))
        return {i: written[i] | {RESULT: x} for i, x in zip(leaves, results, strict=True)}

    def _zero_if_skipped(self, outputs: Arrays) -> Arrays:
        if self._when is None or RESULT not in outputs:
            return outputs
        return outputs | {RESULT: jnp.where(self._when, outputs[RESULT], 0)}

    def _run(
        self, leaves: _Leaves, num_outputs: int, writes: tuple[int, ...], native: bool
    ) -> list[Array]:
        """Bind the primitive, or go straight to XLA if the native loop could never run this."""
        spec = PassSpec(len(self._scalars), tuple(leaves), num_outputs, writes, self._tables)
        spec = spec._replace(is_conditional=self._when is not None, follows_sum=self._follows_sum)
        spec = spec._replace(norms=self._norms.intersection(writes))
        operands = self._operands(leaves.values())
        if native and all(map(is_plain, operands)):
            types = [self._types(arrays) for arrays in leaves.values()]
            distinct = {x: self._body(x, num_outputs) for x in dict.fromkeys(types)}
            if all(distinct.values()):
                bodies = tuple(distinct[x] for x in types)
                return pass_p.bind(*operands, spec=spec, bodies=bodies, batch=BatchAxes())
        return through_xla(spec, [self._jitted] * len(leaves), *operands)

    def _operands(self, leaves: Iterable[Sequence[Array]]) -> list[Any]:
        when = np.True_ if self._when is None else self._when
        ids = np.zeros(1, np.int32) if self._ids is None else self._ids
        return [when, ids, *self._scalars, *(x for arrays in leaves for x in arrays)]

    def _in_order(self, leaf: Arrays) -> list[Array]:
        return [_strongly_typed(leaf[name]) for name in self._names]

    def _types(self, arrays: Sequence[Array], rows: int | None = None) -> _Types:
        """The types that the function sees. With tables, it sees one row for each id, or `rows`."""
        if not self._tables:
            return tuple((x.shape, x.dtype) for x in arrays)
        rows = len(arrays[0]) if rows is None else rows
        return tuple(((rows, *x.shape[1:]), x.dtype) for x in arrays)

    def _check_rows(self, arrays: Sequence[Array]) -> None:
        """Raise unless the function does to some rows just what it would do to the whole table."""
        table = arrays[min(self._tables)]
        if any(arrays[i].shape[:1] != table.shape[:1] for i in self._tables):
            raise NotElementwiseError
        on_rows = self._program(self._types(arrays))
        if on_rows is None or on_rows != self._program(self._types(arrays, len(table))):
            raise NotElementwiseError

    def _call_flat(self, *arguments: Array) -> Arrays:
        """The function of `(*scalars, *arrays, index)`. It ignores an array added for `RESULT`."""
        count = len(self._scalars)
        scalars = jax.tree.unflatten(self._scalar_tree, arguments[:count])
        arrays = dict(zip(self._names, arguments[count:-1], strict=False))
        outputs = self._function(scalars, arrays, arguments[-1])
        # JAX flattens an OrderedDict in its own order, where it would sort a dict.
        names = sorted(outputs, key=lambda name: (name == RESULT, name))
        return OrderedDict((name, outputs[name]) for name in names)

    def _make_trace(self, types: _Types) -> _Trace:
        scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in self._scalars]
        arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types]
        arguments = (*scalars, *arrays, jax.ShapeDtypeStruct(arrays[0].shape, jnp.uint32))
        if len(types) == len(self._names):
            jaxpr, outputs = jax.make_jaxpr(self._call_flat, return_shape=True)(*arguments)
            return _Trace(jaxpr, tuple(outputs))
        # The last array only receives `RESULT`, so the function need not be traced again.
        shorter = self._trace(types[:-1])
        call = jaxpr_as_fun(shorter.jaxpr)
        return _Trace(jax.make_jaxpr(lambda *x: call(*x[:-2], x[-1]))(*arguments), shorter.outputs)

    def _program(self, types: _Types, outputs: slice = slice(None)) -> Program | None:
        return from_jaxpr(self._trace(types).jaxpr, len(self._scalars), outputs)

    def _body(self, types: _Types, num_outputs: int) -> Body | None:
        """The function as a parameter of the primitive; None unless it is pure and elementwise."""
        jaxpr = self._trace(types).jaxpr
        if jaxpr.effects or any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
            return None
        program, (shape, _) = self._program(types, slice(num_outputs)), types[0]
        return None if program is None else Body(jaxpr, program, shape, jaxpr.out_avals[0].dtype)

    def _make_result_function(self, types: _Types) -> FlatFunction | None:
        """A function that gives `RESULT` from the arrays after the pass; None if there is none."""
        closed, names = self._trace(types)
        overwritten = [len(self._scalars) + self._names.index(name) for name in names[:-1]]
        jaxpr = _last_output_from_others(closed.jaxpr, overwritten)
        if jaxpr is None or self._program(types, slice(-1, None)) is None:
            return None
        jitted = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr, closed.consts))
        return lambda *arguments: jitted(*arguments)[-1:]


def _last_output_from_others(jaxpr: Jaxpr, overwritten: Sequence[int]) -> Jaxpr | None:
    """A jaxpr that takes every output but the last as an input, in place of those `overwritten`.

    None if the last output needs the old value of an overwritten input.
    """
    *others, last = jaxpr.outvars
    if any(isinstance(x, Literal) for x in jaxpr.outvars) or len(set(others)) < len(others):
        return None
    replacements = dict(zip(overwritten, others, strict=True))
    inputs = [replacements.get(i, var) for i, var in enumerate(jaxpr.invars)]
    needed, equations = {last}, []
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(eqn.outvars).difference(inputs):
            equations.append(eqn)
            needed.update(x for x in eqn.invars if not isinstance(x, Literal))
    if needed.intersection(jaxpr.invars).difference(inputs):
        return None
    return jaxpr.replace(invars=inputs, eqns=equations[::-1])


def _strongly_typed(x: ArrayLike) -> Array:
    if isinstance(x, jax.Array) and not x.weak_type:
        return x
    return jnp.asarray(x, jnp.result_type(x))
