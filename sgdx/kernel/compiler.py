"""Compiles a kernel for this machine, and registers it with XLA."""

import ctypes
import functools
import hashlib
import threading

import jax
import numpy as np
from llvmlite import binding as llvm

from sgdx.kernel import loop
from sgdx.kernel.instructions import UnknownOperation
from sgdx.kernel.plan import Kernel

_lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def target(kernel: Kernel) -> str | None:
    """The name under which XLA can call the kernel; None if it has an unknown operation."""
    try:
        code = str(loop.module(kernel))
    except UnknownOperation:
        return None
    with _lock:
        has_halves = any(op.dtype == np.float16 for op in kernel.program.ops)
        # Without F16C, LLVM would call helpers that this process may not have.
        return None if has_halves and "-f16c" in _features() else _register(code)


@functools.cache
def _features() -> str:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features().flatten()


@functools.cache
def _register(code: str) -> str:
    features = _features()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
    )
    module = llvm.parse_assembly(code)
    module.triple, module.data_layout = llvm.get_process_triple(), str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    handler = ctypes.CFUNCTYPE(None)(engine.get_function_address("handler"))
    # Never freed: XLA may still be running the code while Python shuts down.
    engine.detach()
    # Named by content, so that the persistent compilation cache finds the same code again.
    name = f"sgdx_{hashlib.sha256(code.encode()).hexdigest()[:24]}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name
