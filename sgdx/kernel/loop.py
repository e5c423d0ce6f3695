"""Emits the native loop over one piece: vectors of elements first, and the remainder one by one.

A call's operands are its work list, the pass's condition and ids, the scalars that the program
reads, and then the arrays that it reads of each leaf.
"""

from typing import NamedTuple, TypeAlias

from llvmlite import ir

from sgdx.kernel import ffi
from sgdx.kernel.builder import BYTE, INT32, WORD, Builder
from sgdx.kernel.instructions import Instructions, UnsupportedError, llvm_type, vector
from sgdx.kernel.pieces import Piece, Sizes
from sgdx.kernel.portable import FIRST_SCALAR, IDS, WHEN
from sgdx.kernel.program import Program

# Several registers wide, so that square roots and divisions overlap with other instructions.
_LANES = 32
# How far ahead to prefetch, which keeps memory busy during the arithmetic.
_ELEMENTS_AHEAD, _ROWS_AHEAD = 256, 4
_CACHE_LINE = 64
# An address in each of a leaf's arrays, by the array's number.
_Addresses: TypeAlias = dict[int, ir.Value]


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
        return tuple(sorted(op.argument for op in self.program.inputs("array")))


def module(kernel: Kernel) -> ir.Module:
    """The kernel's FFI handler. Raises `UnsupportedError` if the loop lacks something it needs."""
    if any(op.dtype == bool for op in kernel.program.ops if op.name in ("scalar", "array")):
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
        outputs = [self.ops[i].dtype for i in kernel.program.outputs]
        # Rows are often short, and so are leaves summed under `vmap`, so they get a middle width.
        self.widths = (_LANES, 8, 1) if kernel.tables or not kernel.writes else (_LANES, 1)
        # The outputs that are stored, with their arrays. The others are summed.
        self.stored = {i: x for i, x in enumerate(kernel.writes) if x not in kernel.norms}
        self.sums = {
            i: {n: b.variable(llvm_type(dtype, n)(None)) for n in self.widths}
            for i, dtype in enumerate(outputs)
            if i not in self.stored
        }
        self.dtypes = {op.argument: op.dtype for op in kernel.program.inputs("array")}
        self.dtypes.update((array, outputs[i]) for i, array in self.stored.items())

    def emit(self) -> None:
        b, piece = self.b, self.piece
        with b.if_(b.read(b.add(self._operand(WHEN), self._batch_index(WHEN)), BYTE), "!=", 0):
            uniform, arrays = self._uniform_values(), self._arrays()
            with b.for_(b.variable(piece.start_row), piece.stop_row) as row:
                row_id, starts = self._row(arrays, row)
                # The comparison is unsigned, so a negative id is out of range too.
                with b.if_(row_id, "<", piece.table_rows):
                    column, ahead = b.variable(piece.start_column), self._ahead(arrays, row)
                    for lanes in self.widths:
                        with b.for_(column, piece.stop_column, lanes) as at:
                            self._prefetch(self._advanced(ahead, at), lanes)
                            index = b.offset(at, row_id, piece.width)
                            self._compute(lanes, uniform, self._advanced(starts, at), index)
        self._write_sums()
        b.ret(WORD(0))

    def _operand(self, index: int) -> ir.Value:
        """The address of an operand, counting from the one after the work list."""
        return ffi.operand(self.b, self.frame, 1 + index)

    def _batch_index(self, operand: int) -> ir.Value:
        """This task's index along the batch axes of a pass's operand; 0 if it has none."""
        return self.batch_index if operand in self.kernel.batched else WORD(0)

    def _uniform_values(self) -> dict[int, ir.Value]:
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
        for i, array in self.stored.items():
            addresses[array] = ffi.result(b, self.frame, b.offset(WORD(i), leaf, len(writes)))
        for i, array in enumerate(reads):
            addresses[array] = ffi.operand(b, self.frame, b.add(first, WORD(i)))
        return addresses

    def _advanced(self, starts: _Addresses, elements: ir.Value | int) -> _Addresses:
        return {i: self.b.offset(x, elements, self.dtypes[i].itemsize) for i, x in starts.items()}

    def _row(self, arrays: _Addresses, row: ir.Value) -> tuple[ir.Value, _Addresses]:
        """A row's id, and where the row starts: at its id in a table, at `row` in other arrays."""
        b, piece = self.b, self.piece

        def start(row: ir.Value, rows: ir.Value) -> _Addresses:
            return self._advanced(arrays, b.mul(b.offset(row, self.batch_index, rows), piece.width))

        id_index = b.offset(row, self._batch_index(IDS), piece.rows)
        row_id = b.sext(b.read(b.offset(self._operand(IDS), id_index, 4), INT32), WORD)
        at_row, at_id = start(row, piece.rows), start(row_id, piece.table_rows)
        return row_id, {i: at_id[i] if i in self.kernel.tables else at_row[i] for i in arrays}

    def _ahead(self, arrays: _Addresses, row: ir.Value) -> _Addresses:
        """What to prefetch while working on a row: a later row, or further along a dense leaf."""
        b = self.b
        if self.kernel.tables:
            later = b.add(row, WORD(_ROWS_AHEAD))
            later = b.select(b.icmp_unsigned("<", later, self.piece.rows), later, row)
            return self._row(arrays, later)[1]
        # Only a loop that rounds several 16-bit arrays is bound by its arithmetic. In one that is
        # bound by memory, the hardware's own prefetching does better.
        if len(self.stored) > 2 and all(x.itemsize == 2 for x in self.dtypes.values()):
            return self._advanced(self._row(arrays, row)[1], _ELEMENTS_AHEAD)
        return {}

    def _prefetch(self, addresses: _Addresses, lanes: int) -> None:
        for array, address in addresses.items() if lanes > 1 else ():
            for line in range(0, lanes * self.dtypes[array].itemsize, _CACHE_LINE):
                self.b.prefetch(self.b.add(address, WORD(line)))

    def _compute(
        self, lanes: int, uniform: dict[int, ir.Value], addresses: _Addresses, index: ir.Value
    ) -> None:
        """Runs the program on `lanes` elements, of which the first has this flat index."""
        b, values = self.b, dict(uniform)
        instructions = Instructions(b, lanes, self.dtypes.values())
        for i, op in enumerate(self.ops):
            if op.name == "array":
                values[i] = instructions.load(addresses[op.argument], op.dtype)
            elif op.name == "index":
                offsets = vector(32, instructions.order) if lanes > 1 else INT32(0)
                values[i] = b.add(instructions.splat(b.trunc(index, INT32)), offsets)
            elif not op.is_uniform:
                values[i] = instructions.emit(op, self.ops, values)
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
                total = b.fadd(total, _sum_of_lanes(b, b.load(totals[lanes]), lanes))
            result = b.offset(WORD(i), self.piece.leaf, len(self.kernel.writes))
            size = self.ops[self.kernel.program.outputs[i]].dtype.itemsize
            b.write(b.offset(ffi.result(b, self.frame, result), self.number, size), total)


def _sum_of_lanes(b: Builder, x: ir.Value, lanes: int) -> ir.Value:
    while lanes := lanes // 2:
        halves = (vector(32, range(start, start + lanes)) for start in (0, lanes))
        x = b.fadd(*(b.shuffle_vector(x, x, half) for half in halves))
    return b.extract_element(x, INT32(0))
