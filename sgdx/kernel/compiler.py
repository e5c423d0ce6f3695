"""Compiles a native loop for this machine with LLVM, and registers it as an FFI target of XLA."""

import ctypes
import functools
import hashlib
import logging
import threading

import jax
import numpy as np
from llvmlite import binding as llvm

from sgdx.kernel import loop, support
from sgdx.kernel.instructions import UnsupportedError

# XLA cannot unregister a handler, so machine code is never freed, and its amount needs a limit.
MOST_KERNELS = 2048
_registered: set[str] = set()
_lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def target(kernel: loop.Kernel) -> str | None:
    """The name by which XLA can call the kernel; None if it cannot be compiled."""
    try:
        code = str(loop.module(kernel))
    except UnsupportedError as error:
        logging.getLogger("sgdx").info("A step runs through XLA: the native loop lacks %s", error)
        return None
    # A hash is the same in every process, which JAX's persistent compilation cache relies on.
    name = f"sgdx_{hashlib.sha256(code.encode()).hexdigest()[:24]}"
    has_float16 = any(op.dtype == np.float16 for op in kernel.program.ops)
    with _lock:
        if name in _registered:
            return name
        if len(_registered) >= MOST_KERNELS:
            support.warn_once(
                f"it has compiled {MOST_KERNELS} different rules, its limit for one process. If "
                "your rules differ only in a constant, pass it to from_rule as a setting instead"
            )
        elif has_float16 and "-f16c" in _cpu_features():
            # LLVM would call conversion routines that may not be linked into this process.
            support.warn_once("this processor has no instructions for float16")
        else:
            _register(name, code)
            return name
    return None


@functools.cache
def _cpu_features() -> str:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features().flatten()


@functools.cache
def _compiler() -> tuple[llvm.TargetMachine, llvm.ExecutionEngine]:
    """All kernels share these, which take about a megabyte. The engine holds the machine code."""
    features = _cpu_features()
    llvm.check_jit_execution()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
    )
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def _register(name: str, code: str) -> None:
    machine, engine = _compiler()
    # An LLVM context never frees its constants, so each kernel gets a temporary one.
    with llvm.create_context() as context, llvm.parse_assembly(code, context) as module:
        module.triple, module.data_layout = llvm.get_process_triple(), str(machine.target_data)
        # The engine has one namespace for all kernels.
        for function in module.functions:
            if not function.is_declaration:
                function.name = f"{name}_{function.name}"
        module.verify()
        passes = llvm.create_pass_builder(
            machine, llvm.create_pipeline_tuning_options(speed_level=1)
        )
        passes.getModulePassManager().run(module, passes)
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
    engine.finalize_object()
    handler = ctypes.CFUNCTYPE(None)(engine.get_function_address(f"{name}_handler"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    _registered.add(name)
