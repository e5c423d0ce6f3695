"""Checks on the numbers that users pass. A traced value cannot be read, so it is trusted."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from sgdx._trees import is_16_bit


class Range(NamedTuple):
    description: str
    holds: Callable[[float], bool]


FINITE = Range("finite", math.isfinite)
NON_NEGATIVE = Range("finite and at least 0", lambda x: 0 <= x < math.inf)
NON_POSITIVE = Range("finite and at most 0", lambda x: -math.inf < x <= 0)
LIMIT = Range("at least 0", lambda x: x >= 0)
POSITIVE = Range("finite and above 0", lambda x: 0 < x < math.inf)
DECAY = Range("at least 0 and below 1", lambda x: 0 <= x < 1)
FRACTION = Range("above 0 and below 1", lambda x: 0 < x < 1)
WHOLE = Range("a whole number, at least 0", lambda x: 0 <= x < 2**31 and x == int(x))
COUNTING = Range("a whole number, at least 1", lambda x: 1 <= x < 2**31 and x == int(x))


def is_real(x: object) -> TypeGuard[ArrayLike]:
    """Whether this is a real number, or an array of them."""
    if not isinstance(x, int | float | np.number | np.ndarray | jax.Array):
        return False
    return not isinstance(x, bool) and not np.iscomplexobj(x)


def check_numbers(allowed: Range, **values: object) -> None:
    """Raise unless each value is a real scalar in the range."""
    for name, value in values.items():
        if isinstance(value, optax.GradientTransformation):
            raise TypeError(
                f"{name} must be a real number; on_plateau works only as the learning_rate"
            )
        if not is_real(value):
            raise TypeError(f"{name} must be a real number, not {value!r}")
        if np.ndim(value) != 0:
            raise ValueError(f"{name} must be a scalar, but has shape {np.shape(value)}")
        if is_16_bit(getattr(value, "dtype", None)):
            raise ValueError(
                f"{name} is {jnp.result_type(value)}, in which 0.999 or 1e-8 may become 1 or 0; "
                "pass a float32, or give optax.inject_hyperparams hyperparam_dtype=jnp.float32"
            )
        if not isinstance(value, jax.core.Tracer) and not allowed.holds(np.asarray(value).item()):
            raise ValueError(f"{name} must be {allowed.description}, not {value}")


def check_hyperparameters(allowed: Range, **values: object) -> None:
    """As `check_numbers`, for values that may also be schedules."""
    check_numbers(allowed, **{name: x for name, x in values.items() if not callable(x)})
