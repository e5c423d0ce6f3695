"""An LLVM IR builder with shorthands for memory, calls and loops. Addresses are 64-bit integers."""

import contextlib
from collections.abc import Iterator

from llvmlite import ir

BYTE, INT32, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Builder(ir.IRBuilder):
    @classmethod
    def new_function(cls, module: ir.Module, name: str, arguments: int) -> "Builder":
        """A builder at the start of a new function, whose arguments and result are words."""
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arguments), name)
        return cls(function.append_basic_block())

    def call_external(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic, or a function of the C library."""
        signature = ir.FunctionType(result, [x.type for x in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments)

    def offset(self, base: ir.Value, index: ir.Value | int, stride: ir.Value | int = 8) -> ir.Value:
        """`base + index * stride`."""
        index, stride = (WORD(x) if isinstance(x, int) else x for x in (index, stride))
        return self.add(base, self.mul(index, stride))

    def pointer(self, address: ir.Value, kind: ir.Type = WORD) -> ir.Value:
        return self.inttoptr(address, kind.as_pointer())

    def read(self, address: ir.Value, kind: ir.Type = WORD) -> ir.Value:
        return self.load(self.pointer(address, kind), align=1)

    def read_word(self, base: ir.Value, index: ir.Value | int) -> ir.Value:
        return self.read(self.offset(base, index))

    def write(self, address: ir.Value, value: ir.Value) -> None:
        self.store(value, self.pointer(address, value.type), align=1)

    def prefetch(self, address: ir.Value) -> None:
        """Only a hint to the cache, so it is harmless at any address."""
        for_reading, into_every_cache, as_data = map(INT32, (0, 3, 1))
        arguments = self.pointer(address, BYTE), for_reading, into_every_cache, as_data
        self.call_external("llvm.prefetch.p0i8", ir.VoidType(), *arguments)

    def variable(self, value: ir.Value) -> ir.Value:
        """A pointer to a new local variable, which starts with this value."""
        with self.goto_entry_block():
            slot = self.alloca(value.type)
        self.store(value, slot)
        return slot

    @contextlib.contextmanager
    def if_(self, left: ir.Value, test: str, right: ir.Value | int) -> Iterator[None]:
        """`if left <test> right`, comparing unsigned integers."""
        right = left.type(right) if isinstance(right, int) else right
        with self.if_then(self.icmp_unsigned(test, left, right)):
            yield

    @contextlib.contextmanager
    def while_true(self) -> Iterator[ir.Block]:
        """An endless loop. To break out of it, branch to the block that it yields."""
        start, end = self.append_basic_block(), self.append_basic_block()
        self.branch(start)
        self.position_at_end(start)
        yield end
        self.branch(start)
        self.position_at_end(end)

    @contextlib.contextmanager
    def for_(self, counter: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """`for (; counter + step <= stop; counter += step)`, yielding the variable's value."""
        with self.while_true() as end:
            current = self.load(counter)
            following = self.add(current, WORD(step))
            with self.if_(following, ">", stop):
                self.branch(end)
            yield current
            self.store(following, counter)
