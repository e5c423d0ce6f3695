"""Makes XLA keep to an order that the flow of data alone does not force."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from sgdx._propagation import varying_axes
from sgdx.kernel.portable import is_plain


def always(after: Iterable[Array]) -> Array:
    """True, but XLA cannot know that until it has computed these arrays."""
    # Inside `shard_map`, the result must not vary over the devices.
    after = (x for x in after if _is_array(x, jnp.number, jnp.bool) and not varying_axes(x))
    firsts = [x[(0,) * x.ndim] for x in after if x.size]
    wide = (jnp.real(x).astype(jnp.float32) for x in firsts)
    total = functools.reduce(jnp.add, wide, jnp.float32(0))
    return ~(jnp.isnan(total) & (total > 0))


def gate(after: Sequence[Array]) -> Array | None:
    """A condition for a write, where XLA would otherwise copy the weights that these read."""
    return always(after) if _ignores_barriers(after) else None


def behind(arrays: Sequence[Array], first: Sequence[Array]) -> list[Array]:
    """Both lists in one, such that no use of `arrays` begins before `first` are computed."""
    if _ignores_barriers([*arrays, *first]):
        is_done = always(first)
        return [*(jnp.where(is_done, x, 0) if _is_numeric(x) else x for x in arrays), *first]
    both = [*arrays, *first]
    # Inside `shard_map`, a barrier would make all its arrays vary over the devices if one does.
    if len({varying_axes(x) for x in both if _is_numeric(x)}) > 1:
        return both
    tied = iter(lax.optimization_barrier([x for x in both if _is_numeric(x)]))
    return [next(tied) if _is_numeric(x) else x for x in both]


def _ignores_barriers(arrays: Sequence[Array]) -> bool:
    """Before jax 0.12, XLA's CPU back end drops them before it schedules and places its buffers."""
    is_old = jax.default_backend() == "cpu" and jax.version.__version_info__ < (0, 12)
    return is_old and all(is_plain(x) for x in arrays if _is_numeric(x))


def _is_array(x: object, *kinds: type) -> bool:
    return isinstance(x, Array) and any(jnp.issubdtype(x.dtype, kind) for kind in kinds)


def _is_numeric(x: object) -> bool:
    """A cotangent may also be a float0, and a residual a key."""
    return _is_array(x, jnp.number)
