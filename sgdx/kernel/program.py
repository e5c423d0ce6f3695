"""Turns an elementwise jaxpr into a `Program`: the operations on one element, without shapes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from sgdx import _jaxprs

_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}
# The ops that have one value for each row along the last axis: an input, a reduction, an output.
ROW_OPS = ("row_array", "row_max", "row_result")


class Op(NamedTuple):
    """One value in a program: an input, a constant, or the result of a JAX primitive."""

    name: str  # "scalar", "array", "index", "constant", "tracer", in `ROW_OPS`, or a primitive's
    dtype: np.dtype
    is_uniform: bool  # whether all elements have the same value, so that it is computed only once
    operands: tuple[int, ...] = ()  # indices of earlier ops
    argument: int = 0  # which scalar or array it is
    value: bytes = b""  # of a constant
    exponent: int = 0  # of `integer_pow`


# Stands for any value that cannot be computed from one element alone.
_NOT_ELEMENTWISE = Op("not_elementwise", np.dtype("void"), False)


@dataclasses.dataclass(frozen=True)
class Program:
    """Ops in the order in which they run. Leaves with equal programs share their machine code."""

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]

    def inputs(self, name: str) -> list[Op]:
        """The "scalar" or "array" arguments that are read."""
        return [op for op in self.ops if op.name == name]

    @property
    def is_by_rows(self) -> bool:
        return any(op.name in ROW_OPS for op in self.ops)

    def with_arrays(self, arguments: Mapping[Op, int]) -> "Program":
        """The program with each of these inputs replaced by the array argument of that number."""
        ops: list[Op] = []
        for op in self.ops:
            if op in arguments:
                ops.append(Op("array", op.dtype, False, argument=arguments[op]))
            else:
                is_uniform = op.is_uniform and all(ops[i].is_uniform for i in op.operands)
                ops.append(op._replace(is_uniform=is_uniform))
        return Program(tuple(ops), self.outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A pass's function for one shape of leaf: a jaxpr for XLA, and a program for the loop."""

    jaxpr: ClosedJaxpr = dataclasses.field(repr=False)
    program: Program = dataclasses.field(repr=False)
    shape: tuple[int, ...]
    dtype: np.dtype  # of the first output

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def from_jaxpr(closed: ClosedJaxpr, num_scalars: int, outputs: slice) -> Program | None:
    """The program for some outputs of `f(*scalars, *arrays, index)`; None unless elementwise."""
    *avals, index = closed.in_avals
    kinds = {index.shape: "array"} | ({index.shape[:-1]: "row_array"} if index.ndim > 1 else {})
    if any(aval.shape not in kinds for aval in closed.out_avals[outputs]):
        return None
    inputs = [Op("scalar", x.dtype, True, argument=i) for i, x in enumerate(avals[:num_scalars])]
    inputs += [
        Op(kinds[x.shape], x.dtype, False, argument=i) if x.shape in kinds else _NOT_ELEMENTWISE
        for i, x in enumerate(avals[num_scalars:])
    ]
    inliner = _Inliner(index.shape)
    arguments = [inliner.add(op) for op in (*inputs, Op("index", index.dtype, False))]
    results = [
        i if x.shape == index.shape else inliner.add(Op("row_result", x.dtype, False, (i,)))
        for i, x in zip(inliner.call(closed, arguments), closed.out_avals, strict=True)
    ]
    program = _without_unused(inliner.ops, results[outputs])
    return None if _NOT_ELEMENTWISE in program.ops else program


class _Inliner:
    """Collects the ops of a jaxpr and of the calls in it. Its methods return indices in `ops`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.row_shapes = (shape[:-1], (*shape[:-1], 1)) if len(shape) > 1 else ()
        self.ops: list[Op] = []

    def add(self, op: Op) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def constant(self, value: object, aval: AbstractValue) -> int:
        if not isinstance(aval, ShapedArray) or aval.shape or not isinstance(aval.dtype, np.dtype):
            return self.add(_NOT_ELEMENTWISE)
        if isinstance(value, jax.core.Tracer):
            return self.add(Op("tracer", aval.dtype, True))
        data = np.array(value, aval.dtype).tobytes()
        return self.add(Op("constant", aval.dtype, True, value=data))

    def call(self, closed: ClosedJaxpr, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            known[var] = self.constant(value, var.aval)

        def read(var: Var | Literal) -> int:
            return self.constant(var.val, var.aval) if isinstance(var, Literal) else known[var]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, tuple(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, operands: tuple[int, ...]) -> list[int]:
        if (body := _jaxprs.body(eqn)) is not None:
            return self.call(body, operands)
        name, is_uniform = _jaxprs.name(eqn), all(self.ops[i].is_uniform for i in operands)
        # On a mesh, JAX may broadcast an array to its own shape, only to name its sharding.
        is_same = name == "broadcast_in_dim" and all(
            getattr(var.aval, "shape", None) == self.shape for var in (*eqn.invars, *eqn.outvars)
        )
        if name in _jaxprs.COPIES or is_same or (name in _RESHAPES and is_uniform):
            return [operands[0]]
        if self.row_shapes and name in ("broadcast_in_dim", "reduce_max"):
            source, result = (cast(ShapedArray, x.aval) for x in (*eqn.invars, *eqn.outvars))
            last = len(self.shape) - 1
            if source.shape == self.shape and eqn.params.get("axes") == (last,):
                return [self.add(Op("row_max", result.dtype, False, operands))]
            is_from_rows = eqn.params.get("broadcast_dimensions") == tuple(range(last))
            if is_from_rows and (source.shape, result.shape) == self.row_shapes:
                return [operands[0]]
        # A token, which orders effects, has no dtype or shape.
        dtypes = [var.aval.dtype for var in eqn.outvars if hasattr(var.aval, "dtype")]
        if len(dtypes) == len(eqn.outvars) and self.is_elementwise(eqn, is_uniform):
            exponent = eqn.params.get("y", 0)
            return [self.add(Op(name, x, is_uniform, operands, exponent=exponent)) for x in dtypes]
        for var, i in zip(eqn.invars, operands, strict=True):
            # The equation may write to a mutable array, and later reads would see what it wrote.
            if isinstance(var.aval, jax.ref.AbstractRef):
                self.ops[i] = _NOT_ELEMENTWISE
        return [self.add(_NOT_ELEMENTWISE) for _ in eqn.outvars]

    def is_elementwise(self, eqn: JaxprEqn, is_uniform: bool) -> bool:
        shapes = [getattr(var.aval, "shape", None) for var in (*eqn.invars, *eqn.outvars)]
        if _jaxprs.name(eqn) in _jaxprs.ELEMENTWISE:
            return is_uniform or shapes[-1] in (self.shape, *self.row_shapes)
        # Any operation from uniform scalars to scalars is the same for every element.
        return is_uniform and all(shape == () for shape in shapes)


def _without_unused(ops: list[Op], outputs: list[int]) -> Program:
    needed = set(outputs)
    for i in reversed(range(len(ops))):
        if i in needed:
            needed.update(ops[i].operands)
    new = {old: i for i, old in enumerate(sorted(needed))}
    kept = (ops[i]._replace(operands=tuple(new[j] for j in ops[i].operands)) for i in new)
    return Program(tuple(kept), tuple(new[i] for i in outputs))
