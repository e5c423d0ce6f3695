"""Emits the native loop over one piece: vectors of elements first, and the remainder one by one.

A call's operands are its work list, the pass's condition and ids, the scalars that the program
reads, and then the arrays that it reads of each leaf.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from llvmlite import ir

from sgdx.kernel import ffi, sweeps
from sgdx.kernel.builder import BYTE, INT32, WORD, Builder
from sgdx.kernel.instructions import (
    UINT32,
    Instructions,
    UnsupportedError,
    gains_from_pairs,
    llvm_type,
    uses_int16,
    vector,
)
from sgdx.kernel.pieces import Piece, Sizes
from sgdx.kernel.portable import FIRST_SCALAR, IDS, WHEN
from sgdx.kernel.program import Op, Program

# Several registers wide, so that square roots and divisions overlap with other instructions.
_LANES = 32
# How far ahead to prefetch, which keeps memory busy during the arithmetic.
_ELEMENTS_AHEAD, _ROWS_AHEAD = 256, 4
_CACHE_LINE = 64
# An address in each of a leaf's arrays, by the array's number.
_Addresses: TypeAlias = dict[int, ir.Value]
# The values of a program's ops, by their indices.
_Values: TypeAlias = dict[int, ir.Value]


class Kernel(NamedTuple):
    """Everything that the machine code depends on. Sizes are not: the work list has them."""

    program: Program
    writes: tuple[int, ...]  # as in `PassSpec`
    tables: frozenset[int]  # as in `PassSpec`
    norms: frozenset[int]  # as in `PassSpec`
    per_leaf: frozenset[int]  # the scalars that have a value per leaf
    batched: frozenset[int]  # as in `BatchAxes`

    @property
    def scalars(self) -> tuple[int, ...]:
        return tuple(op.argument for op in self.program.inputs("scalar"))

    @property
    def arrays(self) -> tuple[int, ...]:
        inputs = self.program.inputs("array") + self.program.inputs("row_array")
        return tuple(sorted(op.argument for op in inputs))


def module(kernel: Kernel) -> ir.Module:
    """The kernel's FFI handler. Raises `UnsupportedError` if the loop lacks something it needs."""
    if any(
        op.dtype == bool for op in kernel.program.ops if op.name in ("scalar", "array", "row_array")
    ):
        # XLA stores a bool as a byte, and LLVM packs a vector of them into bits.
        raise UnsupportedError("boolean inputs")
    code = ir.Module()
    builder = Builder.new_function(code, "task", 2)
    _Task(builder, kernel).emit()
    ffi.add_handler(code, builder.function)
    return code


class _Task:
    """Emits `task(frame, number)`, which does one piece at one index along the batch axes."""

    def __init__(self, b: Builder, kernel: Kernel) -> None:
        self.b, self.kernel, self.ops = b, kernel, kernel.program.ops
        self.frame, self.number = b.function.args
        work_list = ffi.operand(b, self.frame, 0)
        self.sizes = Sizes(*(b.read_word(work_list, i) for i in range(len(Sizes._fields))))
        self.batch_index = b.udiv(self.number, self.sizes.pieces)
        start = b.offset(work_list, len(Sizes._fields))
        start = b.offset(start, b.urem(self.number, self.sizes.pieces), 8 * len(Piece._fields))
        self.piece = Piece(*(b.read_word(start, i) for i in range(len(Piece._fields))))
        program = kernel.program
        outputs = [self.ops[i] for i in program.outputs]
        # Rows are often short, and so are leaves summed under `vmap`, so they get a middle width.
        has_rows = bool(kernel.tables) or program.is_by_rows
        self.widths = (_LANES, 8, 1) if has_rows or not kernel.writes else (_LANES, 1)
        # The outputs that are stored, with their arrays. The others are summed.
        writes = {i: x for i, x in enumerate(kernel.writes) if x not in kernel.norms}
        self.stored = {i: x for i, x in writes.items() if outputs[i].name != "row_result"}
        self.stored_by_row = {i: x for i, x in writes.items() if i not in self.stored}
        self.sums = {
            i: {n: b.variable(llvm_type(op.dtype, n)(None)) for n in self.widths}
            for i, op in enumerate(outputs)
            if i not in writes
        }
        if any(outputs[i].name == "row_result" for i in self.sums):
            raise UnsupportedError("a sum over rows")
        self.dtypes = {op.argument: op.dtype for op in program.inputs("array")}
        self.dtypes.update((array, outputs[i].dtype) for i, array in self.stored.items())
        self.in_pairs = gains_from_pairs(self.ops, [*self.dtypes.values()])

    def emit(self) -> None:
        b, piece = self.b, self.piece
        with b.if_(b.read(b.add(self._operand(WHEN), self._batch_index(WHEN)), BYTE), "!=", 0):
            uniform, arrays = self._uniform_values(), self._arrays()
            with b.for_(b.variable(piece.start_row), piece.stop_row) as row:
                row_id = self._row_id(row)
                # The comparison is unsigned, so a negative id is out of range too.
                with b.if_(row_id, "<", piece.table_rows):
                    self._run_row(arrays, row, dict(uniform))
        self._write_sums()
        b.ret(WORD(0))

    def _run_row(self, arrays: _Addresses, row: ir.Value, values: _Values) -> None:
        b, program, piece = self.b, self.kernel.program, self.piece
        starts, first = self._starts(arrays, row), b.mul(self._row_id(row), piece.width)
        single = Instructions(b, 1)

        def of_row(array: int, op: Op) -> ir.Value:
            return b.offset(arrays[array], self._place(array, row), op.dtype.itemsize)

        for i in sweeps.per_row(program):
            op = self.ops[i]
            if op.name == "row_array":
                values[i] = single.load(of_row(op.argument, op), op.dtype)
            elif op.name == "row_max":
                values[i] = self._maximum(op, values, starts, first)
            elif not all(j in values for j in op.operands):
                raise UnsupportedError("a value for each row that varies along it")
            elif op.name == "row_result":
                values[i] = values[op.operands[0]]
            else:
                values[i] = single.emit(op, self.ops, values)
        column, ahead = b.variable(piece.start_column), self._ahead(arrays, row)
        sweep = sweeps.leading_to(program, program.outputs)
        for lanes in self.widths:
            with b.for_(column, piece.stop_column, lanes) as at:
                self._prefetch(self._advanced(ahead, at), lanes)
                here = self._advanced(starts, at)
                computed = self._compute(sweep, lanes, values, here, b.add(first, at))
                self._output(lanes, computed, here)
        for i, array in self.stored_by_row.items():
            op = self.ops[program.outputs[i]]
            single.store(of_row(array, op), values[program.outputs[i]], op.dtype)

    def _maximum(self, op: Op, known: _Values, starts: _Addresses, first: ir.Value) -> ir.Value:
        """The value of a "row_max", by a loop over the row."""
        if op.dtype != UINT32:
            raise UnsupportedError(f"a maximum of {op.dtype} along a row")
        b, sweep = self.b, sweeps.leading_to(self.kernel.program, op.operands)

        def larger(x: ir.Value, y: ir.Value) -> ir.Value:
            return b.select(b.icmp_unsigned(">", x, y), x, y)

        column, largest = b.variable(self.piece.start_column), INT32(0)
        for lanes in self.widths:
            so_far = b.variable(llvm_type(UINT32, lanes)(None))
            with b.for_(column, self.piece.stop_column, lanes) as at:
                here = self._advanced(starts, at)
                x = self._compute(sweep, lanes, known, here, b.add(first, at))[op.operands[0]]
                b.store(larger(b.load(so_far), Instructions(b, lanes).splat(x)), so_far)
            largest = larger(largest, _reduced(b, larger, b.load(so_far), lanes))
        return largest

    def _operand(self, index: int) -> ir.Value:
        """The address of an operand, counting from the one after the work list."""
        return ffi.operand(self.b, self.frame, 1 + index)

    def _batch_index(self, operand: int) -> ir.Value:
        """This task's index along the batch axes of a pass's operand; 0 if it has none."""
        return self.batch_index if operand in self.kernel.batched else WORD(0)

    def _uniform_values(self) -> _Values:
        """Computes the ops that are the same for every element, before the loop."""
        b, instructions, values = self.b, Instructions(self.b, 1), {}
        for i, op in enumerate(self.ops):
            if op.name == "scalar":
                scalar = self._operand(FIRST_SCALAR + self.kernel.scalars.index(op.argument))
                at = self._batch_index(FIRST_SCALAR + op.argument)
                if op.argument in self.kernel.per_leaf:
                    at = b.offset(self.piece.position, at, self.sizes.positions)
                values[i] = instructions.load(b.offset(scalar, at, op.dtype.itemsize), op.dtype)
            elif op.is_uniform:
                values[i] = instructions.emit(op, self.ops, values)
        return values

    def _arrays(self) -> _Addresses:
        """Where the leaf's arrays start. One that is read and written is aliased: one address."""
        b, leaf, reads, writes = self.b, self.piece.leaf, self.kernel.arrays, self.kernel.writes
        first = b.offset(WORD(1 + FIRST_SCALAR + len(self.kernel.scalars)), leaf, len(reads))
        addresses = {}
        for i, array in (self.stored | self.stored_by_row).items():
            addresses[array] = ffi.result(b, self.frame, b.offset(WORD(i), leaf, len(writes)))
        for i, array in enumerate(reads):
            addresses[array] = ffi.operand(b, self.frame, b.add(first, WORD(i)))
        return addresses

    def _advanced(self, starts: _Addresses, elements: ir.Value | int) -> _Addresses:
        return {i: self.b.offset(x, elements, self.dtypes[i].itemsize) for i, x in starts.items()}

    def _row_id(self, row: ir.Value) -> ir.Value:
        """Which row of a table the gradient's row is for."""
        if not self.kernel.tables:
            return row
        b = self.b
        id_index = b.offset(row, self._batch_index(IDS), self.piece.rows)
        return b.sext(b.read(b.offset(self._operand(IDS), id_index, 4), INT32), WORD)

    def _place(self, array: int, row: ir.Value) -> ir.Value:
        """The number of rows before this one in an array, counting those of the batch axes."""
        if array in self.kernel.tables:
            return self.b.offset(self._row_id(row), self.batch_index, self.piece.table_rows)
        return self.b.offset(row, self.batch_index, self.piece.rows)

    def _starts(self, arrays: _Addresses, row: ir.Value) -> _Addresses:
        """Where a row starts in each array that is shaped like the leaf."""
        b, width = self.b, self.piece.width
        return {
            i: b.offset(arrays[i], b.mul(self._place(i, row), width), dtype.itemsize)
            for i, dtype in self.dtypes.items()
        }

    def _ahead(self, arrays: _Addresses, row: ir.Value) -> _Addresses:
        """What to prefetch while working on a row: a later row, or further along a dense leaf."""
        b = self.b
        if self.kernel.tables or self.kernel.program.is_by_rows:
            later = b.add(row, WORD(_ROWS_AHEAD if self.kernel.tables else 1))
            later = b.select(b.icmp_unsigned("<", later, self.piece.rows), later, row)
            return self._starts(arrays, later)
        # Only a loop that works on 8-bit codes or rounds several 16-bit arrays is bound by its
        # arithmetic. In one that is bound by memory, the hardware's own prefetching does better.
        rounds_several = len(self.stored) > 2 and all(x.itemsize == 2 for x in self.dtypes.values())
        if rounds_several or uses_int16(self.ops):
            return self._advanced(self._starts(arrays, row), _ELEMENTS_AHEAD)
        return {}

    def _prefetch(self, addresses: _Addresses, lanes: int) -> None:
        for array, address in addresses.items() if lanes > 1 else ():
            for line in range(0, lanes * self.dtypes[array].itemsize, _CACHE_LINE):
                self.b.prefetch(self.b.add(address, WORD(line)))

    def _compute(
        self, sweep: list[int], lanes: int, known: _Values, here: _Addresses, index: ir.Value
    ) -> _Values:
        """`known` and a sweep's values, on `lanes` elements from this flat index."""
        b, values = self.b, dict(known)
        instructions = Instructions(b, lanes, self.in_pairs)
        for i in sweep:
            op = self.ops[i]
            if op.name == "array":
                values[i] = instructions.load(here[op.argument], op.dtype)
            elif op.name == "index":
                offsets = vector(32, instructions.order) if lanes > 1 else INT32(0)
                values[i] = b.add(instructions.splat(b.trunc(index, INT32)), offsets)
            else:
                values[i] = instructions.emit(op, self.ops, values)
        return values

    def _output(self, lanes: int, values: _Values, addresses: _Addresses) -> None:
        b, instructions = self.b, Instructions(self.b, lanes, self.in_pairs)
        outputs = [instructions.splat(values[i]) for i in self.kernel.program.outputs]
        for i, totals in self.sums.items():
            b.store(b.fadd(b.load(totals[lanes]), outputs[i], flags=("contract",)), totals[lanes])
        for i, array in self.stored.items():
            instructions.store(addresses[array], outputs[i], self.dtypes[array])

    def _write_sums(self) -> None:
        """Each task writes its own sums, so the totals do not depend on the threads' timing."""
        b = self.b
        for i, totals in self.sums.items():
            total = b.load(totals[1])
            for lanes in self.widths[:-1]:
                total = b.fadd(total, _reduced(b, b.fadd, b.load(totals[lanes]), lanes))
            result = b.offset(WORD(i), self.piece.leaf, len(self.kernel.writes))
            size = self.ops[self.kernel.program.outputs[i]].dtype.itemsize
            b.write(b.offset(ffi.result(b, self.frame, result), self.number, size), total)


def _reduced(b: Builder, combine: Callable[..., ir.Value], x: ir.Value, lanes: int) -> ir.Value:
    """All the lanes of `x`, combined into one value."""
    if lanes == 1:
        return x
    while lanes := lanes // 2:
        halves = (vector(32, range(start, start + lanes)) for start in (0, lanes))
        x = combine(*(b.shuffle_vector(x, x, half) for half in halves))
    return b.extract_element(x, INT32(0))
