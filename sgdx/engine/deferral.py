"""Lets `train_step` take over the engine's work on the leaves, to run it one layer at a time."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sgdx._jaxprs import current_trace


class Deferral(NamedTuple):
    """Stand-ins that only record their work in the trace.

    Attributes:
        fused: for the class `kernel.fuse.Fused`.
        advance: for `engine.matrices.advance`.
    """

    fused: Callable[..., Any]
    advance: Callable[..., Any]


_active: contextvars.ContextVar[tuple[Deferral, object]] = contextvars.ContextVar("deferral")


@contextlib.contextmanager
def deferring(deferral: Deferral) -> Iterator[None]:
    token = _active.set((deferral, current_trace()))
    try:
        yield
    finally:
        _active.reset(token)


def current() -> Deferral | None:
    """None inside a nested trace, such as a `jit` or a `cond`, which JAX may cache and reuse."""
    found = _active.get(None)
    return found[0] if found and found[1] == current_trace() else None
