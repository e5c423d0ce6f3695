"""XLA's foreign function interface: the handler that it calls, and its thread pool."""

from typing import Any

from llvmlite import ir

from sgdx.kernel import header
from sgdx.kernel.instructions import external
from sgdx.kernel.memory import WORD, Builder
from sgdx.kernel.plan import PLAN, Header

# A job, which the threads share. It is on the heap, since a thread may start after the call ends.
_FRAME, _TASKS, _TAKEN, _DONE, _HOLDERS = range(5)
_INT32 = ir.IntType(32)


def operand(b: Builder, frame: ir.Value, place: Any) -> ir.Value:
    return _read(b, b.word(_read(b, frame, "CallFrame.args.args"), place), "Buffer.data")


def result(b: Builder, frame: ir.Value, place: Any) -> ir.Value:
    return _read(b, b.word(_read(b, frame, "CallFrame.rets.rets"), place), "Buffer.data")


def _address(b: Builder, struct: ir.Value, field: str) -> ir.Value:
    return b.add(struct, WORD(header.OFFSETS[field]))


def _read(b: Builder, struct: ir.Value, field: str, kind: ir.Type = WORD) -> ir.Value:
    return b.get(_address(b, struct, field), kind)


def add_handler(module: ir.Module, task: ir.Function) -> None:
    """Define `handler(frame)`, which calls `task(frame, number)` for each task of the plan."""
    task.attributes.add("noinline")
    work, helper = _workers(module, task)
    b = Builder.of(module, "handler", 1)
    (frame,) = b.function.args
    _answer_metadata_query(b, frame)
    sizes = Header(*(b.word(operand(b, frame, PLAN), i) for i in range(len(Header._fields))))
    tasks = b.mul(sizes.pieces, sizes.runs)
    with b.when(sizes.threads, ">", 1):
        pool, context = b.variable(WORD(0)), _read(b, frame, "CallFrame.ctx")
        _call_api(
            b, frame, "ThreadPool_NumThreads", ctx=context, num_threads=b.ptrtoint(pool, WORD)
        )
        threads = b.load(pool)
        threads = b.select(b.icmp_unsigned("<", threads, sizes.threads), threads, sizes.threads)
        job = external(b, "malloc", WORD, WORD(8 * 5))
        with b.when(job, "!=", 0):
            for field, value in enumerate([frame, tasks, WORD(0), WORD(0), WORD(1)]):
                b.put(b.offset(job, field), value)
            with b.counting(b.variable(WORD(1)), threads):
                _add(b, job, _HOLDERS, 1)
                arguments = {"ctx": context, "task": b.ptrtoint(helper, WORD), "data": job}
                with b.when(_call_api(b, frame, "ThreadPool_Schedule", **arguments), "!=", 0):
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
    extension = _read(b, frame, "CallFrame.extension_start")
    with b.when(extension, "!=", 0):
        kind = _read(b, extension, "Metadata_Extension.extension_base.type", _INT32)
        with b.when(kind, "==", header.METADATA_QUERY):
            metadata = _read(b, extension, "Metadata_Extension.metadata")
            major, minor = header.version(header.installed())
            b.put(_address(b, metadata, "Metadata.api_version.major_version"), _INT32(major))
            b.put(_address(b, metadata, "Metadata.api_version.minor_version"), _INT32(minor))
            b.put(_address(b, metadata, "Metadata.traits"), _INT32(0))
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


def _call_api(b: Builder, frame: ir.Value, function: str, **fields: ir.Value) -> ir.Value:
    """Call one of XLA's functions with its struct of arguments; not zero if it failed."""
    # Every such struct starts with its size and a null pointer to extensions.
    words = 2 + len(fields)
    struct = b.ptrtoint(b.variable(ir.ArrayType(WORD, words)(None)), WORD)
    b.put(struct, WORD(8 * words))
    for name, value in fields.items():
        b.put(_address(b, struct, f"{function}_Args.{name}"), value)
    address = _read(b, _read(b, frame, "CallFrame.api"), f"Api.{function}")
    error = b.call(b.pointer(address, ir.FunctionType(WORD, [WORD])), [struct])
    if function != "Error_Destroy":
        with b.when(error, "!=", 0):
            _call_api(b, frame, "Error_Destroy", error=error)
    return error
