"""A jaxpr with its shapes erased: what happens to one element."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from sgdx import _jaxprs

_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze"}
_COPIES = {"copy", "stop_gradient", "name", "reshard"}
_ELEMENTWISE = set(
    """abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter
    not or pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor""".split()  # noqa: SIM905
)


class Op(NamedTuple):
    """One value. `operands` are places in the program, and a uniform value has no element's data.

    `detail` is an input's place among the arguments, a constant's bytes, or a power.
    """

    name: str
    operands: tuple[int, ...]
    dtype: Any
    is_uniform: bool
    detail: Any = None


@dataclasses.dataclass(frozen=True)
class Program:
    """Leaves with equal programs share their machine code, whatever their shapes."""

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]

    def inputs(self, name: str) -> list[Op]:
        """The "scalar" or "array" arguments that are read."""
        return [op for op in self.ops if op.name == name]

    def with_arrays(self, places: Mapping[Op, int]) -> "Program":
        """The program with some of its inputs read from the arrays at these places instead."""
        ops: list[Op] = []
        for op in self.ops:
            is_uniform = op.is_uniform and all(ops[i].is_uniform for i in op.operands)
            array = Op("array", (), op.dtype, False, places.get(op))
            ops.append(array if op in places else op._replace(is_uniform=is_uniform))
        return Program(tuple(ops), self.outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A pass's function, traced for one shape of leaf. `dtype` is that of its first output."""

    jaxpr: Any = dataclasses.field(repr=False)
    program: Any = dataclasses.field(repr=False)
    shape: tuple[int, ...]
    dtype: np.dtype


class _Reader:
    """Inlines a jaxpr. Whatever mixes elements becomes an op named "mixing"."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.ops: list[Op] = []

    def add(self, op: Op) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def constant(self, value: Any, aval: Any) -> int:
        if aval.shape or not isinstance(aval.dtype, np.dtype):
            return self.add(Op("mixing", (), aval.dtype, False))
        return self.add(Op("constant", (), aval.dtype, True, np.array(value, aval.dtype).tobytes()))

    def call(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        places = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            places[var] = self.constant(value, var.aval)

        def read(var: Any) -> int:
            return self.constant(var.val, var.aval) if isinstance(var, Literal) else places[var]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, tuple(map(read, eqn.invars)))
            places.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: Any, operands: tuple[int, ...]) -> list[int]:
        if (body := _jaxprs.body(eqn)) is not None:
            return self.call(body, operands)
        name, avals = _jaxprs.name(eqn), [var.aval for var in eqn.outvars]
        is_uniform = all(self.ops[i].is_uniform for i in operands)
        if name in _COPIES or (name in _RESHAPES and is_uniform):
            return [operands[0]]
        if not all(hasattr(aval, "dtype") for aval in avals):
            # A token orders effects, and has no value.
            return [self.add(Op("mixing", (), None, False)) for _ in avals]
        if is_uniform:
            shapes = [getattr(var.aval, "shape", None) for var in (*eqn.invars, *eqn.outvars)]
            is_known = name in _ELEMENTWISE or all(shape == () for shape in shapes)
        else:
            is_known = name in _ELEMENTWISE and avals[0].shape == self.shape
        for var, place in zip(eqn.invars, operands, strict=True):
            # The equation may write to a mutable array, which later reads would then show.
            if not is_known and isinstance(var.aval, jax.ref.AbstractRef):
                self.ops[place] = Op("mixing", (), None, False)
        name, is_uniform = (name, is_uniform) if is_known else ("mixing", False)
        return [
            self.add(Op(name, operands, x.dtype, is_uniform, eqn.params.get("y"))) for x in avals
        ]


def read(closed: Any, scalars: int, outputs: Sequence[int]) -> Program | None:
    """The program for some outputs of `f(*scalars, *arrays, index)`; None unless elementwise."""
    *avals, index = (var.aval for var in closed.jaxpr.invars)
    reader = _Reader(index.shape)
    for place, aval in enumerate(avals):
        if place < scalars:
            reader.add(Op("scalar", (), aval.dtype, True, place))
        else:
            name = "array" if aval.shape == index.shape else "mixing"
            reader.add(Op(name, (), aval.dtype, False, place - scalars))
    reader.add(Op("index", (), index.dtype, False))
    results = reader.call(closed, range(len(reader.ops)))
    program = _pruned(reader.ops, [results[i] for i in outputs])
    has_shape = all(closed.jaxpr.outvars[i].aval.shape == index.shape for i in outputs)
    return program if has_shape and all(op.name != "mixing" for op in program.ops) else None


def _pruned(ops: list[Op], outputs: list[int]) -> Program:
    needed = set(outputs)
    for place in reversed(range(len(ops))):
        if place in needed:
            needed.update(ops[place].operands)
    new = {old: place for place, old in enumerate(sorted(needed))}
    kept = (ops[i]._replace(operands=tuple(new[j] for j in ops[i].operands)) for i in new)
    return Program(tuple(kept), tuple(new[i] for i in outputs))
