"""Where the native loop can run. It imports no LLVM, so that other back ends never load it."""

import functools
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

# The versions of XLA's FFI whose structs are known to be laid out as ffi.py says.
_KNOWN_VERSIONS = {(0, minor) for minor in range(2, 7)}
_MACHINES = ("x86_64", "aarch64", "arm64")


@functools.cache
def ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text, re.M)))


def copies_weights(gradients: Sequence[Any]) -> bool:
    """Whether a native write would make XLA copy the weights twice, where its own loop copies once.

    That is so before jax 0.12 if the backward pass, which reads them too, is in the same program.
    """
    is_computed = any(getattr(g, "parent", None) is not None for g in gradients)
    return is_computed and jax.version.__version_info__ < (0, 12) and jax.default_backend() == "cpu"


def is_supported(module: Any) -> bool:
    """Whether the MLIR module being built is for one CPU device of this process."""
    return (
        not module.lowering_parameters.for_export
        and getattr(module.axis_context, "num_devices", None) == 1
        and sys.platform in ("linux", "darwin")
        and platform.machine() in _MACHINES
        and ffi_version() in _KNOWN_VERSIONS
    )
