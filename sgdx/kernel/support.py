"""Where the native loop can run. This module does not import LLVM, so a GPU job never loads it."""

import functools
import os
import platform
import sys
import warnings
from collections.abc import Sequence

import jax
from jax.interpreters import mlir

from sgdx.kernel import header

# The environment variable that turns the native loop off if it is 0.
SWITCH = "SGDX_NATIVE_LOOP"
_SYSTEMS, _MACHINES = ("linux", "darwin"), ("x86_64", "aarch64", "arm64")


def copies_weights(gradients: Sequence[object]) -> bool:
    """Whether XLA would copy the weights twice if the native loop wrote them, and else only once.

    That happens before jax 0.12 if the same program computes the gradients, from those weights.
    """
    # A tracer has a parent if an earlier equation produced it, and none if it is an argument.
    is_computed = any(getattr(g, "parent", None) is not None for g in gradients)
    return is_computed and jax.version.__version_info__ < (0, 12) and jax.default_backend() == "cpu"


def is_supported(module: mlir.ModuleContext) -> bool:
    """Whether the MLIR module being built may call the native loop."""
    # Under `compute_on("device_host")`, a module for a GPU is lowered by the CPU's rules too.
    is_for_one_cpu = (
        tuple(module.platforms) == ("cpu",)
        and not module.lowering_parameters.for_export
        and getattr(module.axis_context, "num_devices", None) == 1
    )
    if not is_for_one_cpu or os.environ.get(SWITCH) == "0":
        return False
    if sys.platform in _SYSTEMS and platform.machine() in _MACHINES:
        reason = header.mismatch(header.installed())
    else:
        reason = f"it does not support {sys.platform} on {platform.machine()}"
    if reason:
        warn_once(reason)
    return not reason


@functools.cache
def warn_once(reason: str) -> None:
    """Tell the user that a step which should have run in the native loop will not."""
    warnings.warn(
        f"sgdx cannot use its native CPU loop: {reason}. Steps run through XLA, which can be "
        f"several times slower. Set {SWITCH}=0 to choose XLA and hide this warning",
        RuntimeWarning,
        stacklevel=1,
    )
