"""XLA's foreign function interface: the handler that it calls, and its thread pool.

Offsets count 8-byte words into the structs of jaxlib's include/xla/ffi/api/c_api.h.
"""

from typing import Any

from llvmlite import ir

from sgdx.kernel import support
from sgdx.kernel.instructions import external
from sgdx.kernel.memory import WORD, Builder
from sgdx.kernel.plan import PLAN, Header

# XLA_FFI_CallFrame, XLA_FFI_Buffer, XLA_FFI_Metadata_Extension and XLA_FFI_Api.
_EXTENSION, _API, _CONTEXT, _OPERANDS, _RESULTS = 1, 2, 3, 9, 14
_DATA = 3
_EXTENSION_TYPE, _METADATA, _IS_METADATA = 1, 3, 1
_DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = 8, 17, 18
# A job, which the threads share. It is on the heap, since a thread may start after the call ends.
_FRAME, _TASKS, _TAKEN, _DONE, _HOLDERS = range(5)
_INT32 = ir.IntType(32)


def operand(b: Builder, frame: ir.Value, place: Any) -> ir.Value:
    return b.word(b.word(b.word(frame, _OPERANDS), place), _DATA)


def result(b: Builder, frame: ir.Value, place: Any) -> ir.Value:
    return b.word(b.word(b.word(frame, _RESULTS), place), _DATA)


def add_handler(module: ir.Module, task: ir.Function) -> None:
    """Define `handler(frame)`, which calls `task(frame, number)` for each task of the plan."""
    task.attributes.add("noinline")
    work, helper = _workers(module, task)
    b = Builder.of(module, "handler", 1)
    (frame,) = b.function.args
    _answer_metadata_query(b, frame)
    header = Header(*(b.word(operand(b, frame, PLAN), i) for i in range(len(Header._fields))))
    tasks = b.mul(header.pieces, header.runs)
    with b.when(header.threads, ">", 1):
        pool = b.variable(WORD(0))
        _call_api(b, frame, _COUNT_THREADS, b.word(frame, _CONTEXT), b.ptrtoint(pool, WORD))
        threads = b.load(pool)
        threads = b.select(b.icmp_unsigned("<", threads, header.threads), threads, header.threads)
        job = external(b, "malloc", WORD, WORD(8 * 5))
        with b.when(job, "!=", 0):
            for field, value in enumerate([frame, tasks, WORD(0), WORD(0), WORD(1)]):
                b.put(b.offset(job, field), value)
            with b.counting(b.variable(WORD(1)), threads):
                _add(b, job, _HOLDERS, 1)
                arguments = b.word(frame, _CONTEXT), b.ptrtoint(helper, WORD), job
                with b.when(_call_api(b, frame, _SCHEDULE, *arguments), "!=", 0):
                    _add(b, job, _HOLDERS, -1)
            # This thread works too, and then waits only for tasks that are under way. So a busy
            # pool delays nothing, and cannot deadlock.
            b.call(work, [job])
            with b.forever() as finished:
                done = b.load_atomic(b.pointer(b.offset(job, _DONE)), "acquire", 8)
                with b.when(done, "==", tasks):
                    b.branch(finished)
                external(b, "sched_yield", _INT32)
            _let_go(b, job)
            b.ret(WORD(0))
    with b.counting(b.variable(WORD(0)), tasks) as number:
        b.call(task, [frame, number])
    b.ret(WORD(0))


def _answer_metadata_query(b: Builder, frame: ir.Value) -> None:
    """XLA asks a new handler for the version of the interface that it was written to."""
    extension = b.word(frame, _EXTENSION)
    with b.when(extension, "!=", 0):
        kind = b.get(b.offset(extension, _EXTENSION_TYPE), _INT32)
        with b.when(kind, "==", _IS_METADATA):
            version = b.offset(b.word(extension, _METADATA), 3)
            traits = 0
            for place, value in enumerate([*support.ffi_version(), traits]):
                b.put(b.offset(version, place, 4), _INT32(value))
            b.ret(WORD(0))


def _workers(module: ir.Module, task: ir.Function) -> tuple[ir.Function, ir.Function]:
    """`work(job)` takes tasks until none is left. A thread of the pool runs `helper(job)`."""
    b = Builder.of(module, "work", 1)
    work, (job,) = b.function, b.function.args
    with b.forever() as end:
        number = _add(b, job, _TAKEN, 1)
        with b.when(number, ">=", b.word(job, _TASKS)):
            b.branch(end)
        b.call(task, [b.word(job, _FRAME), number])
        _add(b, job, _DONE, 1)
    b.ret(WORD(0))

    b = Builder.of(module, "helper", 1)
    b.call(work, b.function.args)
    _let_go(b, b.function.args[0])
    b.ret(WORD(0))
    return work, b.function


def _add(b: Builder, job: ir.Value, field: int, amount: int) -> ir.Value:
    """Add atomically, and give the value before."""
    return b.atomic_rmw("add", b.pointer(b.offset(job, field)), WORD(amount), "acq_rel")


def _let_go(b: Builder, job: ir.Value) -> None:
    with b.when(_add(b, job, _HOLDERS, -1), "==", 1):
        external(b, "free", ir.VoidType(), job)


def _call_api(b: Builder, frame: ir.Value, function: int, *fields: ir.Value) -> ir.Value:
    """Call one of XLA's functions with its struct of arguments; not zero if it failed."""
    words = [WORD(8 * (len(fields) + 2)), WORD(0), *fields]
    struct = b.ptrtoint(b.variable(ir.ArrayType(WORD, len(words))(None)), WORD)
    for place, word in enumerate(words):
        b.put(b.offset(struct, place), word)
    address = b.word(b.word(frame, _API), function)
    error = b.call(b.pointer(address, ir.FunctionType(WORD, [WORD])), [struct])
    if function != _DESTROY_ERROR:
        with b.when(error, "!=", 0):
            _call_api(b, frame, _DESTROY_ERROR, error)
    return error
