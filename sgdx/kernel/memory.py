"""Loads, stores and loops in LLVM. Addresses are 64-bit integers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from sgdx.kernel.instructions import external

WORD = ir.IntType(64)


class Builder(ir.IRBuilder):
    @classmethod
    def of(cls, module: ir.Module, name: str, arguments: int) -> "Builder":
        """At the start of a new function from words to a word."""
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arguments), name)
        return cls(function.append_basic_block())

    def offset(self, base: ir.Value, index: Any, stride: Any = 8) -> ir.Value:
        """base + index · stride, where either factor may be a Python integer."""
        index, stride = (WORD(x) if isinstance(x, int) else x for x in (index, stride))
        return self.add(base, self.mul(index, stride))

    def pointer(self, address: ir.Value, kind: ir.Type = WORD) -> ir.Value:
        return self.inttoptr(address, kind.as_pointer())

    def get(self, address: ir.Value, kind: ir.Type = WORD) -> ir.Value:
        return self.load(self.pointer(address, kind), align=1)

    def put(self, address: ir.Value, value: ir.Value) -> None:
        self.store(value, self.pointer(address, value.type), align=1)

    def prefetch(self, address: ir.Value) -> None:
        """A hint, which is harmless at any address."""
        to_read, into_every_cache, data = map(ir.IntType(32), (0, 3, 1))
        pointer = self.pointer(address, ir.IntType(8))
        external(
            self, "llvm.prefetch.p0i8", ir.VoidType(), pointer, to_read, into_every_cache, data
        )

    def word(self, base: ir.Value, index: Any) -> ir.Value:
        return self.get(self.offset(base, index))

    def variable(self, value: ir.Value) -> ir.Value:
        with self.goto_entry_block():
            slot = self.alloca(value.type)
        self.store(value, slot)
        return slot

    def when(self, left: ir.Value, test: str, right: Any) -> Any:
        right = left.type(right) if isinstance(right, int) else right
        return self.if_then(self.icmp_unsigned(test, left, right))

    @contextlib.contextmanager
    def forever(self) -> Iterator[ir.Block]:
        """Repeats its body, which leaves by a branch to the block that it is given."""
        start, end = self.append_basic_block(), self.append_basic_block()
        self.branch(start)
        self.position_at_end(start)
        yield end
        self.branch(start)
        self.position_at_end(end)

    @contextlib.contextmanager
    def counting(self, counter: ir.Value, stop: ir.Value, stride: int = 1) -> Iterator[ir.Value]:
        """Moves a variable on for as long as a whole stride fits before `stop`."""
        with self.forever() as end:
            now = self.load(counter)
            following = self.add(now, WORD(stride))
            with self.when(following, ">", stop):
                self.branch(end)
            yield now
            self.store(following, counter)
