"""Emits a program's ops as LLVM instructions, on one element or on a vector of them."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from sgdx.kernel.builder import INT32, Builder
from sgdx.kernel.program import Op

BFLOAT16, FLOAT16, FLOAT32 = map(np.dtype, (jnp.bfloat16, "float16", "float32"))
INT16, UINT16, UINT32 = map(np.dtype, ("int16", "uint16", "uint32"))
# In registers these types fill the high half of 32 bits, so a bfloat16 has its float32's bits.
_HIGH_HALVES = (BFLOAT16, UINT16)
# A vector of these types always has its elements in the order that they have in memory.
_PACKED = (INT16, np.dtype("uint8"))
_FLOATS = {FLOAT16: ir.HalfType(), FLOAT32: ir.FloatType(), np.dtype("f8"): ir.DoubleType()}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "abs": "fabs"}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
# These come from the C library, which has no vector forms, so they serve only uniform values.
_LIBM = ("pow", "exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "tanh")


class UnsupportedError(Exception):
    """The native loop lacks the operation or type in the message, so XLA will run the pass."""


def llvm_type(dtype: np.dtype, lanes: int = 1) -> ir.Type:
    """The type of `lanes` elements in registers."""
    if dtype in _FLOATS:
        element = _FLOATS[dtype]
    elif dtype in _HIGH_HALVES or (isinstance(dtype, np.dtype) and dtype.kind in "iub"):
        element = ir.IntType(_register_bits(dtype))
    else:
        raise UnsupportedError(f"the type {dtype}")
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _register_bits(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else 32 if dtype in _HIGH_HALVES else 8 * dtype.itemsize


@functools.cache
def vector(bits: int, values: tuple[int, ...] | range) -> ir.Constant:
    """A constant vector of integers. Cached, since llvmlite is slow to make and print one."""
    return ir.VectorType(ir.IntType(bits), len(values))(list(values))


def uses_int16(ops: Sequence[Op]) -> bool:
    return any(op.dtype == INT16 and not op.is_uniform for op in ops)


def gains_from_pairs(ops: Sequence[Op], array_dtypes: Sequence[np.dtype]) -> bool:
    """Whether a program is faster with `Instructions(in_pairs=True)`."""
    return uses_int16(ops) or all(dtype in _HIGH_HALVES for dtype in array_dtypes)


class Instructions:
    """Emits ops on values of `lanes` elements, with XLA's results for NaN and infinity.

    `order` says which element each lane holds. With `in_pairs`, the even elements come first and
    then the odd ones. Each pair of 16-bit elements can then be widened with a shift and a mask,
    which is cheaper than a shuffle.
    """

    def __init__(self, builder: Builder, lanes: int, in_pairs: bool = False) -> None:
        self.builder, self.lanes, self._in_pairs = builder, lanes, in_pairs and lanes > 1
        self.order = (*range(0, lanes, 2), *range(1, lanes, 2)) if self._in_pairs else range(lanes)
        self._splats: dict[ir.Value, ir.Value] = {}

    def splat(self, x: ir.Value) -> ir.Value:
        """`x` in every lane, unless it is a vector already."""
        if self.lanes == 1 or isinstance(x.type, ir.VectorType):
            return x
        if x not in self._splats:
            b, zeros = self.builder, vector(32, (0,) * self.lanes)
            single = b.insert_element(ir.VectorType(x.type, 1)(None), x, INT32(0))
            self._splats[x] = b.shuffle_vector(single, single, zeros)
        return self._splats[x]

    def load(self, address: ir.Value, dtype: np.dtype) -> ir.Value:
        if dtype in _HIGH_HALVES:
            return self._widened(self.builder.read(address, llvm_type(INT16, self.lanes)))
        x = self.builder.read(address, llvm_type(dtype, self.lanes))
        return x if dtype in _PACKED else self._in_lane_order(x)

    def store(self, address: ir.Value, x: ir.Value, dtype: np.dtype) -> None:
        if dtype in _HIGH_HALVES:
            x = self._narrowed(x)
        elif dtype not in _PACKED:
            x = self._in_memory_order(x)
        self.builder.write(address, x)

    def _widened(self, packed: ir.Value) -> ir.Value:
        """int16s as the high halves of 32 bits."""
        b, half = self.builder, self.lanes // 2
        if not self._in_pairs:
            return b.shl(b.zext(packed, llvm_type(UINT32, self.lanes)), self._uint32(16))
        pairs = b.bitcast(packed, llvm_type(UINT32, half))
        even = b.shl(pairs, vector(32, (16,) * half))
        odd = b.and_(pairs, vector(32, (0xFFFF0000,) * half))
        return b.shuffle_vector(even, odd, vector(32, range(self.lanes)))

    def _narrowed(self, x: ir.Value) -> ir.Value:
        """The reverse of `_widened`."""
        b, half, packed = self.builder, self.lanes // 2, llvm_type(INT16, self.lanes)
        if not self._in_pairs:
            return b.trunc(b.lshr(x, self._uint32(16)), packed)
        even, odd = (b.shuffle_vector(x, x, vector(32, range(i, i + half))) for i in (0, half))
        return b.bitcast(b.or_(b.lshr(even, vector(32, (16,) * half)), odd), packed)

    def _in_lane_order(self, x: ir.Value) -> ir.Value:
        return self.builder.shuffle_vector(x, x, vector(32, self.order)) if self._in_pairs else x

    def _in_memory_order(self, x: ir.Value) -> ir.Value:
        lanes = tuple(map(self.order.index, range(self.lanes)))
        return self.builder.shuffle_vector(x, x, vector(32, lanes)) if self._in_pairs else x

    def _constant(self, value: float | np.generic, dtype: np.dtype) -> ir.Value:
        kind, width = llvm_type(dtype, self.lanes), _register_bits(dtype)
        bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
        bits = bits << 16 if dtype in _HIGH_HALVES else bits
        integer = vector(width, (bits,) * self.lanes) if self.lanes > 1 else ir.IntType(width)(bits)
        return self.builder.bitcast(integer, kind)

    def _uint32(self, value: int) -> ir.Value:
        return self._constant(value, UINT32)

    def emit(self, op: Op, ops: Sequence[Op], known: Mapping[int, ir.Value]) -> ir.Value:
        """The value of `op`, given the program's ops and the values of the earlier ones."""
        if op.name == "constant":
            return self._constant(np.frombuffer(op.value, op.dtype)[0], op.dtype)
        if not op.operands:
            raise UnsupportedError(op.name)
        sources, values = [ops[i] for i in op.operands], [self.splat(known[i]) for i in op.operands]
        dtypes = sources[0].dtype, op.dtype
        if op.name == "bitcast_convert_type" and dtypes in ((INT16, UINT16), (UINT16, INT16)):
            return (self._narrowed if op.dtype == INT16 else self._widened)(values[0])
        if all(x.dtype in _PACKED for x in (op, *sources)):
            return self._lane_by_lane(op, sources, values)
        pairs = zip(sources, values, strict=True)
        values = [self._in_lane_order(y) if x.dtype in _PACKED else y for x, y in pairs]
        result = self._lane_by_lane(op, sources, values)
        return self._in_memory_order(result) if op.dtype in _PACKED else result

    def _lane_by_lane(self, op: Op, sources: Sequence[Op], values: Sequence[ir.Value]) -> ir.Value:
        b, dtype = self.builder, sources[-1].dtype
        if op.name == "convert_element_type":
            return self._convert(values[0], dtype, op.dtype)
        if op.name == "select_n" and sources[0].dtype == bool and len(values) == 3:
            return b.select(values[0], values[2], values[1])
        is_alike = (dtype in _HIGH_HALVES) == (op.dtype in _HIGH_HALVES)
        if op.name == "bitcast_convert_type" and dtype.itemsize == op.dtype.itemsize and is_alike:
            return b.bitcast(values[0], llvm_type(op.dtype, self.lanes))
        if all(x.dtype == dtype for x in sources) and op.dtype in (dtype, bool):
            if dtype in _FLOATS and dtype != FLOAT16:
                return self._on_floats(op, dtype, *values)
            if dtype.kind in "iub" and dtype not in _HIGH_HALVES:
                return self._on_integers(op, sources[-1], *values)
        raise UnsupportedError(f"{op.name} of {dtype}")

    def _on_floats(self, op: Op, dtype: np.dtype, *values: ir.Value) -> ir.Value:
        b, name, x = self.builder, op.name, values[0]

        def number(value: float) -> ir.Value:
            return self._constant(value, dtype)

        def intrinsic(name: str) -> ir.Value:
            lanes = f"v{self.lanes}" if self.lanes > 1 else ""
            return b.call_external(f"llvm.{name}.{lanes}f{8 * dtype.itemsize}", x.type, x)

        def pick(test: str, first: ir.Value, second: ir.Value) -> ir.Value:
            """`first if first <test> second else second`, but NaN if either is NaN."""
            chosen = b.select(b.fcmp_ordered(test, first, second), first, second)
            return b.select(b.fcmp_unordered("uno", first, first), first, chosen)

        if name in ("add", "sub", "mul", "div"):
            return getattr(b, f"f{name}")(*values, flags=("contract",))
        if name in _COMPARISONS:
            compare = b.fcmp_unordered if name == "ne" else b.fcmp_ordered
            return compare(_COMPARISONS[name], *values)
        if name in _INTRINSICS:
            return intrinsic(_INTRINSICS[name])
        if name in _LIBM and op.is_uniform:
            return b.call_external(name + "f" * (dtype == FLOAT32), x.type, *values)
        if name in ("max", "min"):
            return pick(">" if name == "max" else "<", *values)
        if name in ("integer_pow", "square"):
            # By squaring, over the exponent's binary digits.
            power, product = 2 if name == "square" else op.exponent, number(1)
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
            raise UnsupportedError(f"{name} of {dtype}")
        return others[name]()

    def _on_integers(self, op: Op, last: Op, *values: ir.Value) -> ir.Value:
        """Leaves out division, which can trap, and shifts that LLVM may leave undefined."""
        b, name, dtype = self.builder, op.name, last.dtype
        compare = b.icmp_signed if dtype.kind == "i" else b.icmp_unsigned
        if name in _COMPARISONS:
            return compare(_COMPARISONS[name], *values)
        if name in ("max", "min"):
            return b.select(compare(">" if name == "max" else "<", *values), *values)
        if name in _BITWISE or (name in ("add", "sub", "mul") and dtype.kind != "b"):
            return getattr(b, _BITWISE.get(name, name))(*values)
        if name in _SHIFTS and last.name == "constant":
            amount = np.frombuffer(last.value, dtype)[0]
            if 0 <= amount < 8 * dtype.itemsize:
                return getattr(b, _SHIFTS[name])(*values)
        raise UnsupportedError(f"{name} of {dtype}")

    def _convert(self, x: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        b, result = self.builder, llvm_type(target, self.lanes)
        if source == target:
            return x
        if source == UINT16:
            return self._convert(b.lshr(x, self._uint32(16)), UINT32, target)
        if target == UINT16:
            return b.shl(self._convert(x, source, UINT32), self._uint32(16))
        if source in (BFLOAT16, FLOAT16):
            wide = (b.fpext if source == FLOAT16 else b.bitcast)(x, llvm_type(FLOAT32, self.lanes))
            return self._convert(wide, FLOAT32, target)
        if (source, target) == (FLOAT32, BFLOAT16):
            return self._round_to_bfloat16(x)
        # Through float32, a float64 or an integer would be rounded twice on its way to 16 bits.
        is_two_roundings = target in (BFLOAT16, FLOAT16) and source != FLOAT32
        if is_two_roundings or (source.kind == "f" and target.kind != "f"):
            raise UnsupportedError(f"conversion from {source} to {target}")
        if source.kind == "f":
            return (b.fpext if target.itemsize > source.itemsize else b.fptrunc)(x, result)
        if target.kind == "f":
            return (b.sitofp if source.kind == "i" else b.uitofp)(x, result)
        if target.kind == "b":
            return b.icmp_unsigned("!=", x, self._constant(0, source))
        if target.itemsize < source.itemsize:
            return b.trunc(x, result)
        return (b.sext if source.kind == "i" else b.zext)(x, result)

    def _round_to_bfloat16(self, x: ir.Value) -> ir.Value:
        """To nearest, with ties to even. A NaN stays a NaN."""
        b, uint32 = self.builder, self._uint32
        bits = b.bitcast(x, llvm_type(UINT32, self.lanes))
        half = b.add(uint32(0x7FFF), b.and_(b.lshr(bits, uint32(16)), uint32(1)))
        bits = b.select(b.fcmp_unordered("uno", x, x), uint32(0x7FC00000), b.add(bits, half))
        return b.and_(bits, uint32(0xFFFF0000))
