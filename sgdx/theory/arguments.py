"""Arguments that may be numbers, arrays or tracers, and the conditions that they must meet.

Concrete values are computed in NumPy's double precision, and a failed condition raises. A traced
value cannot raise, so there a failed condition turns the result into NaN. (`sgdx._checks` takes
only scalars, and trusts a traced one.)
"""

from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Number: TypeAlias = Any
"""A Python number, a NumPy or JAX array, or a tracer."""


def backend(*values: Number) -> ModuleType:
    """`jax.numpy` if any value is traced, else `numpy`."""
    return jnp if any(isinstance(value, jax.core.Tracer) for value in values) else np


def real(value: Number) -> Number:
    """The value in floating point. Scalars become Python floats, which mix with any dtype."""
    array = backend(value).asarray(value, float)
    return array.item() if isinstance(array, np.ndarray) and array.ndim == 0 else array


def require(holds: Number, message: str, *shown: Number) -> Number:
    """A factor to multiply a result by: 1 where `holds` is true, and NaN where it is false.

    If `holds` is not traced, a false element raises `ValueError(message)` instead. Each `{}` in the
    message is filled from `shown`, at the first element that fails.
    """
    if backend(holds) is jnp:
        return jnp.where(holds, 1.0, jnp.nan)
    if np.all(holds):
        return 1.0
    failed = np.logical_not(holds)
    firsts = (np.broadcast_to(value, failed.shape)[failed][0] for value in shown)
    raise ValueError(message.format(*(f"{first:.7g}" for first in firsts)))


def at_least(lowest: float, name: str, value: Number) -> Number:
    """`real(value)`, required to be finite and no less than `lowest`."""
    value = real(value)
    message = f"{name} must be finite and at least {lowest}, got {{}}"
    return value * require((value >= lowest) & (value < np.inf), message, value)


def positive(name: str, value: Number) -> Number:
    """`real(value)`, required to be finite and above 0."""
    value = real(value)
    message = f"{name} must be finite and positive, got {{}}"
    return value * require((value > 0) & (value < np.inf), message, value)


def within(value: Number, limit: Number) -> Number:
    """`value <= limit`, allowing for a value that is the limit rounded to float32."""
    return value <= limit * (1 + 1e-6)
