"""Moving a vector of elements between memory and registers."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir

from sgdx.kernel.instructions import HIGH_HALVES, UINT32, Instructions, llvm_type, vector
from sgdx.kernel.memory import Builder


class Lanes(Instructions):
    """`order` says which element each lane holds.

    If every array is 16 bits wide, the even elements come first and then the odd ones. Each pair is
    then taken apart by a shift and a mask, which is cheaper than a shuffle.
    """

    builder: Builder

    def __init__(self, builder: Builder, lanes: int, dtypes: Iterable[np.dtype] = ()) -> None:
        super().__init__(builder, lanes)
        self._in_pairs = lanes > 1 and all(dtype in HIGH_HALVES for dtype in dtypes)
        self._pairs = Instructions(builder, lanes // 2)
        self.order = sorted(range(lanes), key=lambda i: i % 2 if self._in_pairs else 0)

    def _halves(self) -> ir.Type:
        return ir.IntType(16) if self.lanes == 1 else ir.VectorType(ir.IntType(16), self.lanes)

    def _picked(self, first: Any, second: Any, places: range) -> ir.Value:
        return self.builder.shuffle_vector(first, second, vector(32, tuple(places)))

    def load(self, address: ir.Value, dtype: np.dtype) -> ir.Value:
        b = self.builder
        if dtype not in HIGH_HALVES:
            return b.get(address, llvm_type(dtype, self.lanes))
        if not self._in_pairs:
            low = b.zext(b.get(address, self._halves()), llvm_type(UINT32, self.lanes))
            return b.shl(low, self.constant(16, UINT32))
        pairs = b.get(address, llvm_type(UINT32, self.lanes // 2))
        even = b.shl(pairs, self._pairs.constant(16, UINT32))
        odd = b.and_(pairs, self._pairs.constant(0xFFFF0000, UINT32))
        return self._picked(even, odd, range(self.lanes))

    def store(self, address: ir.Value, x: ir.Value, dtype: np.dtype) -> None:
        b, half = self.builder, self.lanes // 2
        if dtype in HIGH_HALVES and self._in_pairs:
            even, odd = (self._picked(x, x, range(i, i + half)) for i in (0, half))
            x = b.or_(b.lshr(even, self._pairs.constant(16, UINT32)), odd)
        elif dtype in HIGH_HALVES:
            x = b.trunc(b.lshr(x, self.constant(16, UINT32)), self._halves())
        b.put(address, x)
