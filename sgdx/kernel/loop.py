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


def _sum_of_lanes(b: Builder, x: ir.Value, lanes: int) -> ir.Value:
    while lanes := lanes // 2:
        halves = (vector(32, tuple(range(start, start + lanes))) for start in (0, lanes))
        x = b.fadd(*(b.shuffle_vector(x, x, half) for half in halves))
    return b.extract_element(x, _INT32(0))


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
        # Rows are often narrow, and so are the leaves of a sum that is taken for each run.
        self.widths = (_LANES, 8, 1) if kernel.tables or not kernel.writes else (_LANES, 1)
        summed = () if kernel.writes else self.widths
        self.sums = {n: [b.variable(llvm_type(x, n)(None)) for x in outputs] for n in summed}
        self.dtypes = {op.detail: op.dtype for op in kernel.program.inputs("array")}
        self.dtypes.update(zip(kernel.writes, outputs, strict=False))

    def _operand(self, place: Any) -> ir.Value:
        return ffi.operand(self.b, self.frame, place)

    def _own_run(self, place: int) -> ir.Value:
        """Which run's values to read from `when`, the ids or a scalar; 0 if the runs share it."""
        return self.run if place - WHEN in self.kernel.mapped else WORD(0)

    def emit(self) -> None:
        b, piece = self.b, self.piece
        with b.when(b.get(b.add(self._operand(WHEN), self._own_run(WHEN)), _BYTE), "!=", 0):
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
            self._write_sums()
        b.ret(WORD(0))

    def _write_sums(self) -> None:
        """Each task has sums of its own, so the totals do not depend on the threads' timing."""
        b = self.b
        for i, output in enumerate(self.kernel.program.outputs):
            total = b.load(self.sums[1][i])
            for lanes in self.widths[:-1]:
                total = b.fadd(total, _sum_of_lanes(b, b.load(self.sums[lanes][i]), lanes))
            size = self.ops[output].dtype.itemsize
            b.put(b.offset(ffi.result(b, self.frame, i), self.number, size), total)

    def _uniform_values(self) -> dict[int, ir.Value]:
        b, single, values = self.b, Lanes(self.b, 1), {}
        for place, op in enumerate(self.ops):
            if op.name == "scalar":
                scalar = self._operand(FIRST_SCALAR + self.kernel.scalars.index(op.detail))
                at = self._own_run(FIRST_SCALAR + op.detail)
                if op.detail in self.kernel.vectors:
                    at = b.offset(self.piece.position, at, self.header.leaves)
                values[place] = single.load(b.offset(scalar, at, op.dtype.itemsize), op.dtype)
            elif op.is_uniform:
                values[place] = self._emit(single, place, values)
        return values

    def _emit(self, instructions: Instructions, place: int, values: dict[int, ir.Value]) -> Any:
        operands = self.ops[place].operands
        sources = [self.ops[i] for i in operands]
        return instructions.emit(self.ops[place], sources, [values[i] for i in operands])

    def _arrays(self) -> Addresses:
        """A result that replaces an array which is read shares its buffer, and so its address."""
        b, leaf, read, writes = self.b, self.piece.leaf, self.kernel.arrays, self.kernel.writes
        first = b.offset(WORD(FIRST_SCALAR + len(self.kernel.scalars)), leaf, len(read))
        results = {
            place: ffi.result(b, self.frame, b.offset(WORD(i), leaf, len(writes)))
            for i, place in enumerate(writes)
        }
        return results | {x: self._operand(b.add(first, WORD(i))) for i, x in enumerate(read)}

    def _at(self, starts: Addresses, index: Any) -> Addresses:
        return {
            x: self.b.offset(start, index, self.dtypes[x].itemsize) for x, start in starts.items()
        }

    def _row(self, arrays: Addresses, row: ir.Value) -> tuple[ir.Value, Addresses]:
        """A row's id, and where it starts in each array."""
        b, piece = self.b, self.piece
        in_ids = b.offset(row, self._own_run(IDS), piece.rows)
        row_id = b.sext(b.get(b.offset(self._operand(IDS), in_ids, 4), _INT32), WORD)
        in_rows = self._at(arrays, b.mul(b.offset(row, self.run, piece.rows), piece.width))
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
        for total, output in zip(self.sums.get(lanes, ()), outputs, strict=False):
            b.store(b.fadd(b.load(total), output, flags=("contract",)), total)
        for place, output in zip(self.kernel.writes, outputs, strict=False):
            instructions.store(addresses[place], output, self.dtypes[place])
