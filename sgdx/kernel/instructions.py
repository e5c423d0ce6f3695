"""JAX's elementwise primitives as LLVM instructions, on one element or a vector of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from sgdx.kernel.program import Op

BFLOAT16, FLOAT16, FLOAT32, UINT16, UINT32 = map(np.dtype, (jnp.bfloat16, "f2", "f4", "u2", "u4"))
# In a register these are the high half of 32 bits, so a bfloat16 is its own float32.
HIGH_HALVES = (BFLOAT16, UINT16)
_FLOATS = {FLOAT16: ir.HalfType(), FLOAT32: ir.FloatType(), np.dtype("f8"): ir.DoubleType()}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "abs": "fabs"}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
# The C library has no vector forms, so these serve uniform values only.
LIBM = ("pow", "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tanh")


class UnknownOperation(Exception):
    """The kernel cannot do this, so XLA will."""


def llvm_type(dtype: Any, lanes: int = 1) -> ir.Type:
    if dtype in _FLOATS:
        element = _FLOATS[dtype]
    elif dtype in HIGH_HALVES:
        element = ir.IntType(32)
    elif isinstance(dtype, np.dtype) and dtype.kind in "iub":
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    else:
        raise UnknownOperation(dtype)
    return element if lanes == 1 else ir.VectorType(element, lanes)


@functools.cache
def vector(width: int, values: tuple[int, ...]) -> ir.Constant:
    """A constant vector of integers. Cached, since llvmlite is slow to make and print one."""
    return ir.VectorType(ir.IntType(width), len(values))(list(values))


def external(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an intrinsic, or a function of the C library."""
    signature = ir.FunctionType(result, [x.type for x in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


class Instructions:
    """Emits ops on values of `lanes` elements, with XLA's results for NaN and infinity."""

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self._splats: dict[ir.Value, ir.Value] = {}

    def splat(self, x: ir.Value) -> ir.Value:
        if self.lanes == 1 or isinstance(x.type, ir.VectorType):
            return x
        if x not in self._splats:
            b, zeros = self.builder, vector(32, (0,) * self.lanes)
            single = b.insert_element(ir.VectorType(x.type, 1)(None), x, ir.IntType(32)(0))
            self._splats[x] = b.shuffle_vector(single, single, zeros)
        return self._splats[x]

    def constant(self, value: Any, dtype: np.dtype) -> ir.Value:
        kind, bits = (
            llvm_type(dtype, self.lanes),
            int(np.array(value, dtype).view(f"u{dtype.itemsize}")),
        )
        width = 1 if dtype.kind == "b" else 32 if dtype in HIGH_HALVES else 8 * dtype.itemsize
        bits <<= 16 * (dtype in HIGH_HALVES)
        integer = vector(width, (bits,) * self.lanes) if self.lanes > 1 else ir.IntType(width)(bits)
        return self.builder.bitcast(integer, kind)

    def emit(self, op: Op, sources: Sequence[Op], values: Sequence[ir.Value]) -> ir.Value:
        """The value of `op`, given the ops of its operands and their values."""
        if op.name == "constant":
            return self.constant(np.frombuffer(op.detail, op.dtype)[0], op.dtype)
        if not sources:
            raise UnknownOperation(op)
        b, values = self.builder, [self.splat(x) for x in values]
        dtype = sources[-1].dtype
        if op.name == "convert_element_type":
            return self._convert(values[0], dtype, op.dtype)
        is_alike = (dtype in HIGH_HALVES) == (op.dtype in HIGH_HALVES)
        if op.name == "bitcast_convert_type" and dtype.itemsize == op.dtype.itemsize and is_alike:
            return b.bitcast(values[0], llvm_type(op.dtype, self.lanes))
        if op.name == "select_n" and sources[0].dtype == bool and len(values) == 3:
            return b.select(values[0], values[2], values[1])
        if any(x.dtype != dtype for x in sources) or op.dtype not in (dtype, bool):
            raise UnknownOperation(op)
        if dtype in _FLOATS and dtype != FLOAT16:
            return self._on_floats(op, dtype, *values)
        if dtype.kind in "iub" and dtype not in HIGH_HALVES:
            return self._on_integers(op, sources[-1], *values)
        raise UnknownOperation(op)

    def _on_floats(self, op: Op, dtype: np.dtype, *values: ir.Value) -> ir.Value:
        b, name, x = self.builder, op.name, values[0]

        def number(value: float) -> ir.Value:
            return self.constant(value, dtype)

        def intrinsic(name: str) -> ir.Value:
            vector = f"v{self.lanes}" if self.lanes > 1 else ""
            return external(b, f"llvm.{name}.{vector}f{8 * dtype.itemsize}", x.type, x)

        def pick(test: str, first: ir.Value, second: ir.Value) -> ir.Value:
            """`first` if it passes the test against `second`, and NaN if either is NaN."""
            chosen = b.select(b.fcmp_ordered(test, first, second), first, second)
            return b.select(b.fcmp_unordered("uno", first, first), first, chosen)

        if name in ("add", "sub", "mul", "div"):
            return getattr(b, f"f{name}")(*values, flags=("contract",))
        if name in _COMPARISONS:
            compare = b.fcmp_unordered if name == "ne" else b.fcmp_ordered
            return compare(_COMPARISONS[name], *values)
        if name in _INTRINSICS:
            return intrinsic(_INTRINSICS[name])
        if name in LIBM and op.is_uniform:
            return external(b, name + "f" * (dtype == FLOAT32), x.type, *values)
        if name in ("max", "min"):
            return pick(">" if name == "max" else "<", *values)
        if name in ("integer_pow", "square"):
            power, product = 2 if name == "square" else op.detail, number(1)
            for digit in f"{abs(power):b}":
                product = b.fmul(product, product)
                product = b.fmul(product, x) if digit == "1" else product
            return product if power >= 0 else b.fdiv(number(1), product)
        others: dict[str, Callable[[], ir.Value]] = {
            "neg": lambda: b.fneg(x),
            "rsqrt": lambda: b.fdiv(number(1), intrinsic("sqrt")),
            "clamp": lambda: pick("<", values[2], pick(">", x, values[1])),
            "is_finite": lambda: b.fcmp_ordered("<", intrinsic("fabs"), number(np.inf)),
            "sign": lambda: b.select(
                b.fcmp_ordered(">", x, number(0)),
                number(1),
                b.select(b.fcmp_ordered("<", x, number(0)), number(-1), x),
            ),
        }
        if name not in others:
            raise UnknownOperation(op)
        return others[name]()

    def _on_integers(self, op: Op, last: Op, *values: ir.Value) -> ir.Value:
        """No division, which traps, and no shift that might be wider than its type."""
        b, name, dtype = self.builder, op.name, last.dtype
        compare = b.icmp_signed if dtype.kind == "i" else b.icmp_unsigned
        if name in _COMPARISONS:
            return compare(_COMPARISONS[name], *values)
        if name in ("max", "min"):
            return b.select(compare(">" if name == "max" else "<", *values), *values)
        if name in _BITWISE or (name in ("add", "sub", "mul") and dtype.kind != "b"):
            return getattr(b, _BITWISE.get(name, name))(*values)
        is_constant = last.name == "constant"
        if (
            name in _SHIFTS
            and is_constant
            and np.frombuffer(last.detail, dtype)[0] in range(8 * dtype.itemsize)
        ):
            return getattr(b, _SHIFTS[name])(*values)
        raise UnknownOperation(op)

    def _convert(self, x: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        b, result = self.builder, llvm_type(target, self.lanes)
        floats, words = llvm_type(FLOAT32, self.lanes), llvm_type(UINT32, self.lanes)

        def word(value: int) -> ir.Value:
            return self.constant(value, UINT32)

        if source == target:
            return x
        if source == UINT16:
            return self._convert(b.lshr(x, word(16)), UINT32, target)
        if target == UINT16:
            return b.shl(self._convert(x, source, UINT32), word(16))
        if source in (BFLOAT16, FLOAT16):
            wide = (b.fpext if source == FLOAT16 else b.bitcast)(x, floats)
            return self._convert(wide, FLOAT32, target)
        if (source, target) == (FLOAT32, BFLOAT16):
            bits = b.bitcast(x, words)
            half = b.add(word(0x7FFF), b.and_(b.lshr(bits, word(16)), word(1)))
            bits = b.select(b.fcmp_unordered("uno", x, x), word(0x7FC00000), b.add(bits, half))
            return b.and_(bits, word(0xFFFF0000))
        if target in (BFLOAT16, FLOAT16) and source != FLOAT32:
            raise UnknownOperation(source, target)
        if source.kind == target.kind == "f":
            return (b.fpext if target.itemsize > source.itemsize else b.fptrunc)(x, result)
        if source.kind == "f":
            raise UnknownOperation(source, target)
        if target.kind == "f":
            return (b.sitofp if source.kind == "i" else b.uitofp)(x, result)
        if target.kind == "b":
            return b.icmp_unsigned("!=", x, self.constant(0, source))
        if target.itemsize < source.itemsize:
            return b.trunc(x, result)
        return (b.sext if source.kind == "i" else b.zext)(x, result)
