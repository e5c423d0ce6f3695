"""Emits the handler that XLA calls through its FFI, which shares tasks among XLA's threads.

XLA passes the handler a call frame, which holds the operands, the results and XLA's own functions.
"""

from llvmlite import ir

from sgdx.kernel import header
from sgdx.kernel.builder import INT32, WORD, Builder
from sgdx.kernel.pieces import Sizes

# The words of a job, which the threads share. It is on the heap and counts its references, because
# a thread of the pool may start only after the handler has returned.
_FRAME, _TASKS, _TAKEN, _DONE, _REFERENCES = range(5)


def operand(b: Builder, frame: ir.Value, index: ir.Value | int) -> ir.Value:
    """The address of an operand's data."""
    return _read(b, b.read_word(_read(b, frame, "CallFrame.args.args"), index), "Buffer.data")


def result(b: Builder, frame: ir.Value, index: ir.Value | int) -> ir.Value:
    """The address of a result's data."""
    return _read(b, b.read_word(_read(b, frame, "CallFrame.rets.rets"), index), "Buffer.data")


def add_handler(module: ir.Module, task: ir.Function) -> None:
    """Define `handler(frame)`, which calls `task(frame, number)` for each piece and batch index."""
    task.attributes.add("noinline")
    work = _add_work(module, task)
    helper = _add_helper(module, work)
    b = Builder.new_function(module, "handler", 1)
    (frame,) = b.function.args
    _answer_metadata_query(b, frame)
    sizes = Sizes(*(b.read_word(operand(b, frame, 0), i) for i in range(len(Sizes._fields))))
    tasks = b.mul(sizes.pieces, sizes.batch_size)
    with b.if_(sizes.threads, ">", 1):
        pool, context = b.variable(WORD(0)), _read(b, frame, "CallFrame.ctx")
        _call_xla(
            b, frame, "ThreadPool_NumThreads", ctx=context, num_threads=b.ptrtoint(pool, WORD)
        )
        threads = b.load(pool)
        threads = b.select(b.icmp_unsigned("<", threads, sizes.threads), threads, sizes.threads)
        job = b.call_external("malloc", WORD, WORD(8 * 5))
        with b.if_(job, "!=", 0):
            for field, value in enumerate([frame, tasks, WORD(0), WORD(0), WORD(1)]):
                b.write(b.offset(job, field), value)
            with b.for_(b.variable(WORD(1)), threads):
                _schedule(b, frame, context, helper, job)
            # This thread works too, and then waits only for tasks that have started. So a busy
            # pool delays nothing, and cannot deadlock.
            b.call(work, [job])
            _wait(b, job, tasks)
            _release(b, job)
            b.ret(WORD(0))
    with b.for_(b.variable(WORD(0)), tasks) as number:
        b.call(task, [frame, number])
    b.ret(WORD(0))


def _add_work(module: ir.Module, task: ir.Function) -> ir.Function:
    """Define `work(job)`, which takes tasks until none is left."""
    b = Builder.new_function(module, "work", 1)
    (job,) = b.function.args
    with b.while_true() as end:
        number = _fetch_add(b, job, _TAKEN, 1)
        with b.if_(number, ">=", b.read_word(job, _TASKS)):
            b.branch(end)
        b.call(task, [b.read_word(job, _FRAME), number])
        _fetch_add(b, job, _DONE, 1)
    b.ret(WORD(0))
    return b.function


def _add_helper(module: ir.Module, work: ir.Function) -> ir.Function:
    """Define `helper(job)`, which a thread of the pool runs."""
    b = Builder.new_function(module, "helper", 1)
    b.call(work, b.function.args)
    _release(b, b.function.args[0])
    b.ret(WORD(0))
    return b.function


def _answer_metadata_query(b: Builder, frame: ir.Value) -> None:
    """XLA's first call of a handler only asks which version of the FFI it was written for."""
    extension = _read(b, frame, "CallFrame.extension_start")
    with b.if_(extension, "!=", 0):
        kind = _read(b, extension, "Metadata_Extension.extension_base.type", INT32)
        with b.if_(kind, "==", header.METADATA_QUERY):
            metadata = _read(b, extension, "Metadata_Extension.metadata")
            major, minor = header.version(header.installed())
            b.write(_address(b, metadata, "Metadata.api_version.major_version"), INT32(major))
            b.write(_address(b, metadata, "Metadata.api_version.minor_version"), INT32(minor))
            b.write(_address(b, metadata, "Metadata.traits"), INT32(0))
            b.ret(WORD(0))


def _schedule(
    b: Builder, frame: ir.Value, context: ir.Value, helper: ir.Function, job: ir.Value
) -> None:
    """Ask the pool to run `helper(job)`. The helper owns a reference, unless the pool refuses."""
    _fetch_add(b, job, _REFERENCES, 1)
    task = b.ptrtoint(helper, WORD)
    error = _call_xla(b, frame, "ThreadPool_Schedule", ctx=context, task=task, data=job)
    with b.if_(error, "!=", 0):
        _fetch_add(b, job, _REFERENCES, -1)


def _wait(b: Builder, job: ir.Value, tasks: ir.Value) -> None:
    with b.while_true() as end:
        with b.if_(b.load_atomic(b.pointer(b.offset(job, _DONE)), "acquire", 8), "==", tasks):
            b.branch(end)
        b.call_external("sched_yield", INT32)


def _release(b: Builder, job: ir.Value) -> None:
    with b.if_(_fetch_add(b, job, _REFERENCES, -1), "==", 1):
        b.call_external("free", ir.VoidType(), job)


def _fetch_add(b: Builder, job: ir.Value, field: int, amount: int) -> ir.Value:
    """Add atomically, and return the old value."""
    return b.atomic_rmw("add", b.pointer(b.offset(job, field)), WORD(amount), "acq_rel")


def _call_xla(b: Builder, frame: ir.Value, function: str, **fields: ir.Value) -> ir.Value:
    """Call a function of XLA's with these fields in its struct of arguments. Zero means success."""
    # Every such struct starts with its size and a null pointer to extensions.
    words = 2 + len(fields)
    struct = b.ptrtoint(b.variable(ir.ArrayType(WORD, words)(None)), WORD)
    b.write(struct, WORD(8 * words))
    for name, value in fields.items():
        b.write(_address(b, struct, f"{function}_Args.{name}"), value)
    address = _read(b, _read(b, frame, "CallFrame.api"), f"Api.{function}")
    error = b.call(b.pointer(address, ir.FunctionType(WORD, [WORD])), [struct])
    if function != "Error_Destroy":
        with b.if_(error, "!=", 0):
            _call_xla(b, frame, "Error_Destroy", error=error)
    return error


def _address(b: Builder, struct: ir.Value, field: str) -> ir.Value:
    return b.add(struct, WORD(header.OFFSETS[field]))


def _read(b: Builder, struct: ir.Value, field: str, kind: ir.Type = WORD) -> ir.Value:
    return b.read(_address(b, struct, field), kind)
