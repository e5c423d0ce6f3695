"""Where the native loop can run. It imports no LLVM, so that other back ends never load it."""

import functools
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from sgdx.kernel import header

# The environment variable that leaves the native loop out if it is 0.
SWITCH = "SGDX_NATIVE_LOOP"
_SYSTEMS, _MACHINES = ("linux", "darwin"), ("x86_64", "aarch64", "arm64")


def copies_weights(gradients: Sequence[Any]) -> bool:
    """Whether a native write would make XLA copy the weights twice, where its own loop copies once.

    That is so before jax 0.12 if the backward pass, which reads them too, is in the same program.
    """
    is_computed = any(getattr(g, "parent", None) is not None for g in gradients)
    return is_computed and jax.version.__version_info__ < (0, 12) and jax.default_backend() == "cpu"


def is_supported(module: Any) -> bool:
    """Whether the MLIR module being built may call the native loop."""
    # Under `compute_on("device_host")`, a module for a GPU is lowered by the CPU's rules too.
    is_for_one_cpu = (
        tuple(module.platforms) == ("cpu",)
        and not module.lowering_parameters.for_export
        and getattr(module.axis_context, "num_devices", None) == 1
    )
    if not is_for_one_cpu or os.environ.get(SWITCH) == "0":
        return False
    if sys.platform not in _SYSTEMS or platform.machine() not in _MACHINES:
        reason = f"it has not been written for {sys.platform} on {platform.machine()}"
    else:
        reason = header.mismatch(header.installed()) or ""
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
