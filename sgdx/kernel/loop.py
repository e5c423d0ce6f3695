"""The machine code for one piece of a plan: a vector loop, and a scalar one for what is left."""

from typing import Any, TypeAlias

from llvmlite import ir

from sgdx.kernel import ffi
from sgdx.kernel.instructions import Instructions, UnknownOperation, llvm_type, vector
from sgdx.kernel.lanes import Lanes
from sgdx.kernel.memory import WORD, Builder
from sgdx.kernel.plan import FIRST_SCALAR, IDS, PLAN, WHEN, Header, Kernel, Piece

# Several registers wide, so that square roots and divisions overlap with the rest.
_LANES = 32
# Prefetching keeps memory busy during the arithmetic.
_ELEMENTS_AHEAD, _ROWS_AHEAD, _CACHE_LINE = 256, 4, 64
_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)
# By the place of an array among its leaf's.
Addresses: TypeAlias = dict[int, ir.Value]


def module(kernel: Kernel) -> ir.Module:
    """An FFI handler for the kernel. Raises `UnknownOperation` if there can be none."""
    if any(op.dtype == bool for op in kernel.program.ops if op.name in ("scalar", "array")):
        raise UnknownOperation("bools are bytes in memory")
    code = ir.Module()
    task = _Task(Builder.of(code, "task", 2), kernel)
    task.emit()
    ffi.add_handler(code, task.b.function)
    return code


class _Task:
    """`task(frame, number)` does one piece for one run of `vmap`."""

    def __init__(self, b: Builder, kernel: Kernel) -> None:
        self.b, self.kernel, self.ops = b, kernel, kernel.program.ops
        self.frame, self.number = b.function.args
        plan = self._operand(PLAN)
        self.header = Header(*(b.word(plan, i) for i in range(len(Header._fields))))
        self.run = b.udiv(self.number, self.header.pieces)
        start = b.offset(plan, len(Header._fields))
        start = b.offset(start, b.urem(self.number, self.header.pieces), 8 * len(Piece._fields))
        self.piece = Piece(*(b.word(start, i) for i in range(len(Piece._fields))))
        outputs = [self.ops[i].dtype for i in kernel.program.outputs]
        # Rows are often narrow.
        self.widths = (_LANES, 8, 1) if kernel.tables else (_LANES, 1)
        summed = () if kernel.writes else self.widths
        self.sums = {lanes: b.variable(llvm_type(outputs[0], lanes)(None)) for lanes in summed}
        self.dtypes = {op.detail: op.dtype for op in kernel.program.inputs("array")}
        self.dtypes.update(zip(kernel.writes, outputs, strict=False))

    def _operand(self, place: Any) -> ir.Value:
        return ffi.operand(self.b, self.frame, place)

    def emit(self) -> None:
        b, piece = self.b, self.piece
        with b.when(b.get(b.add(self._operand(WHEN), self.run), _BYTE), "!=", 0):
            uniform, arrays = self._uniform_values(), self._arrays()
            with b.counting(b.variable(piece.first_row), piece.last_row) as row:
                row_id, starts = self._row(arrays, row)
                # Unsigned, so that a negative id is outside the table too.
                with b.when(row_id, "<", piece.table_rows):
                    column, coming = b.variable(piece.first_column), self._coming(arrays, row)
                    for lanes in self.widths:
                        with b.counting(column, piece.last_column, lanes) as at:
                            self._prefetch(self._at(coming, at), lanes)
                            index = b.offset(at, row_id, piece.width)
                            self._elements(lanes, uniform, self._at(starts, at), index)
        if self.sums:
            self._write_sum()
        b.ret(WORD(0))

    def _write_sum(self) -> None:
        """Each task has a sum of its own, so the total does not depend on the threads' timing."""
        b, total = self.b, self.b.load(self.sums[1])
        for lanes in self.widths[:-1]:
            for lane in range(lanes):
                total = b.fadd(total, b.extract_element(b.load(self.sums[lanes]), _INT32(lane)))
        size = self.ops[self.kernel.program.outputs[0]].dtype.itemsize
        b.put(b.offset(ffi.result(b, self.frame, 0), self.number, size), total)

    def _uniform_values(self) -> dict[int, ir.Value]:
        b, single, values = self.b, Lanes(self.b, 1), {}
        own = b.offset(self.piece.position, self.run, self.header.leaves)
        for place, op in enumerate(self.ops):
            if op.name == "scalar":
                scalar = self._operand(FIRST_SCALAR + self.kernel.scalars.index(op.detail))
                at = own if op.detail in self.kernel.vectors else self.run
                values[place] = single.load(b.offset(scalar, at, op.dtype.itemsize), op.dtype)
            elif op.is_uniform:
                values[place] = self._emit(single, place, values)
        return values

    def _emit(self, instructions: Instructions, place: int, values: dict[int, ir.Value]) -> Any:
        operands = self.ops[place].operands
        sources = [self.ops[i] for i in operands]
        return instructions.emit(self.ops[place], sources, [values[i] for i in operands])

    def _arrays(self) -> Addresses:
        """A result shares its operand's buffer, so the one address serves for both."""
        b, places = self.b, self.kernel.arrays
        first = b.offset(
            WORD(FIRST_SCALAR + len(self.kernel.scalars)), self.piece.leaf, len(places)
        )
        return {place: self._operand(b.add(first, WORD(i))) for i, place in enumerate(places)}

    def _at(self, starts: Addresses, index: Any) -> Addresses:
        return {
            x: self.b.offset(start, index, self.dtypes[x].itemsize) for x, start in starts.items()
        }

    def _row(self, arrays: Addresses, row: ir.Value) -> tuple[ir.Value, Addresses]:
        """A row's id, and where it starts in each array."""
        b, piece = self.b, self.piece
        row = b.offset(row, self.run, piece.rows)
        row_id = b.sext(b.get(b.offset(self._operand(IDS), row, 4), _INT32), WORD)
        in_rows = self._at(arrays, b.mul(row, piece.width))
        in_table = self._at(
            arrays, b.mul(b.offset(row_id, self.run, piece.table_rows), piece.width)
        )
        return row_id, in_rows | {
            place: in_table[place] for place in self.kernel.tables & {*arrays}
        }

    def _coming(self, arrays: Addresses, row: ir.Value) -> Addresses:
        """What to prefetch while working on a row: a later row, or further along a dense leaf."""
        b = self.b
        if not self.kernel.tables:
            # Where memory is the limit already, the hardware's own prefetching does better.
            is_long = len(self.kernel.writes) > 2 and all(
                x.itemsize == 2 for x in self.dtypes.values()
            )
            return self._at(self._row(arrays, row)[1], _ELEMENTS_AHEAD) if is_long else {}
        later = b.add(row, WORD(_ROWS_AHEAD))
        return self._row(
            arrays, b.select(b.icmp_unsigned("<", later, self.piece.rows), later, row)
        )[1]

    def _prefetch(self, addresses: Addresses, lanes: int) -> None:
        for place, address in addresses.items() if lanes > 1 else ():
            for line in range(0, lanes * self.dtypes[place].itemsize, _CACHE_LINE):
                self.b.prefetch(self.b.add(address, WORD(line)))

    def _elements(
        self, lanes: int, uniform: dict[int, Any], addresses: Addresses, index: Any
    ) -> None:
        b, instructions, values = self.b, Lanes(self.b, lanes, self.dtypes.values()), dict(uniform)
        for place, op in enumerate(self.ops):
            if op.name == "array":
                values[place] = instructions.load(addresses[op.detail], op.dtype)
            elif op.name == "index":
                ahead = vector(32, tuple(instructions.order)) if lanes > 1 else _INT32(0)
                values[place] = b.add(instructions.splat(b.trunc(index, _INT32)), ahead)
            elif not op.is_uniform:
                values[place] = self._emit(instructions, place, values)
        outputs = [instructions.splat(values[i]) for i in self.kernel.program.outputs]
        if total := self.sums.get(lanes):
            b.store(b.fadd(b.load(total), outputs[0], flags=("contract",)), total)
        for place, output in zip(self.kernel.writes, outputs, strict=False):
            instructions.store(addresses[place], output, self.dtypes[place])
