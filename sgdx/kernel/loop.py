"""The machine code for one piece of a plan: a vector loop, and a scalar one for what is left."""

from typing import Any

from llvmlite import ir

from sgdx.kernel import ffi
from sgdx.kernel.instructions import UINT32, Instructions, UnknownOperation, llvm_type
from sgdx.kernel.lanes import Lanes
from sgdx.kernel.memory import WORD, Builder
from sgdx.kernel.plan import FIRST_SCALAR, IDS, PLAN, WHEN, Header, Kernel, Piece

# Several registers wide, so that square roots and divisions overlap with the rest.
_LANES = 32
# How many elements ahead to prefetch, so that memory stays busy during the arithmetic.
_AHEAD, _CACHE_LINE = 256, 64
_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)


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
        outputs = (self.ops[i].dtype for i in kernel.program.outputs)
        self.dtypes = {op.detail: op.dtype for op in kernel.program.inputs("array")}
        self.dtypes.update(zip(kernel.writes, outputs, strict=False))

    def _operand(self, place: Any) -> ir.Value:
        return ffi.operand(self.b, self.frame, place)

    def emit(self) -> None:
        b, kernel, piece = self.b, self.kernel, self.piece
        dtype = self.ops[kernel.program.outputs[0]].dtype
        sums = (
            {} if kernel.writes else {n: b.variable(llvm_type(dtype, n)(None)) for n in (_LANES, 1)}
        )
        with b.when(b.get(b.add(self._operand(WHEN), self.run), _BYTE), "!=", 0):
            uniform = self._uniform_values()
            first = b.offset(
                WORD(FIRST_SCALAR + len(kernel.scalars)), piece.leaf, len(kernel.arrays)
            )
            # A result shares its operand's buffer, so the one address serves for both.
            arrays = {x: self._operand(b.add(first, WORD(i))) for i, x in enumerate(kernel.arrays)}
            with b.counting(b.variable(piece.first_row), piece.last_row) as row:
                row = b.offset(row, self.run, piece.rows)
                row_id = b.sext(b.get(b.offset(self._operand(IDS), row, 4), _INT32), WORD)
                # Unsigned, so that a negative id is outside the table too.
                with b.when(row_id, "<", piece.table_rows):
                    starts = self._row_starts(arrays, row, row_id)
                    column = b.variable(piece.first_column)
                    for lanes in (_LANES, 1):
                        with b.counting(column, piece.last_column, lanes) as at:
                            index = b.offset(at, row_id, piece.width)
                            self._elements(lanes, uniform, starts, at, index, sums.get(lanes))
        if sums:
            total, vector = b.load(sums[1]), b.load(sums[_LANES])
            for lane in range(_LANES):
                total = b.fadd(total, b.extract_element(vector, _INT32(lane)))
            b.put(b.offset(ffi.result(b, self.frame, 0), self.number, dtype.itemsize), total)
        b.ret(WORD(0))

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

    def _row_starts(self, arrays: dict[int, Any], row: Any, row_id: Any) -> dict[int, ir.Value]:
        b, starts = self.b, {}
        table_row = b.offset(row_id, self.run, self.piece.table_rows)
        for place, array in arrays.items():
            first = b.mul(table_row if place in self.kernel.tables else row, self.piece.width)
            starts[place] = b.offset(array, first, self.dtypes[place].itemsize)
        return starts

    def _elements(
        self,
        lanes: int,
        uniform: dict[int, Any],
        starts: dict[int, Any],
        at: Any,
        index: Any,
        total: Any,
    ) -> None:
        b, instructions, values = self.b, Lanes(self.b, lanes, self.dtypes.values()), dict(uniform)
        addresses = {x: b.offset(start, at, self.dtypes[x].itemsize) for x, start in starts.items()}
        for place, address in addresses.items() if lanes > 1 else ():
            for line in range(0, lanes * self.dtypes[place].itemsize, _CACHE_LINE):
                b.prefetch(b.add(address, WORD(line + _AHEAD * self.dtypes[place].itemsize)))
        for place, op in enumerate(self.ops):
            if op.name == "array":
                values[place] = instructions.load(addresses[op.detail], op.dtype)
            elif op.name == "index":
                ahead = llvm_type(UINT32, lanes)(instructions.order if lanes > 1 else 0)
                values[place] = b.add(instructions.splat(b.trunc(index, _INT32)), ahead)
            elif not op.is_uniform:
                values[place] = self._emit(instructions, place, values)
        outputs = [instructions.splat(values[i]) for i in self.kernel.program.outputs]
        if total is not None:
            b.store(b.fadd(b.load(total), outputs[0], flags=("contract",)), total)
        for place, output in zip(self.kernel.writes, outputs, strict=False):
            instructions.store(addresses[place], output, self.dtypes[place])
