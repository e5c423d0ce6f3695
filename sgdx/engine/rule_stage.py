"""A rule on one leaf: the stage that takes its step, and the point that it evaluates."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sgdx._trees import promoted
from sgdx.engine import norms
from sgdx.engine.scalars import Switches, Values, narrowed
from sgdx.kernel.fuse import Arrays
from sgdx.rules.arithmetic import decaying
from sgdx.rules.orthogonal import Orthogonalizing
from sgdx.rules.rule import Rule, call
from sgdx.state.moments import Rounding, StoredMoments, stored_moments
from sgdx.state.rounding import Noise

# The key of `Rounding.peak_decay` among a stage's values. No parameter of a rule has such a name.
PEAK_DECAY = "peak decay"


def step(
    rule: Rule,
    switches: Switches,
    is_masked: bool,
    g: Array,
    w: Array,
    stored: Arrays,
    values: Values,
    noise: Noise,
    norm_of: Callable[[Array], Array] = norms.within_pass,
) -> tuple[Array, Arrays]:
    """The stage of an optimizer: the rule on one leaf, and the decoupled weight decay."""
    rounding = Rounding(noise, values["count"], values.get(PEAK_DECAY))
    s = StoredMoments(rule, stored, g.dtype, rounding)
    values = narrowed({"weight_decay": None} | values, g.dtype)
    step = call(
        rule.function,
        _limited(g, rule, stored),
        s,
        w=w,
        norm_of=norm_of,
        **values,
        **dict(switches),
    )
    step = jnp.broadcast_to(step, g.shape).astype(g.dtype)
    decay = values["weight_decay"]
    if decay is not None and not rule.takes("weight_decay"):
        w = decaying(w, step, ("cautious_decay", True) in switches)
        decayed = step - (values["lr"] * decay).astype(g.dtype) * w
        # A weight that does not decay may be infinite, as in an attention mask.
        step = jnp.where(decay == 0, step, decayed) if is_masked else decayed
    return step, stored_moments(s)


def _limited(g: Array, rule: Rule, stored: Arrays) -> Array:
    """The gradient, held to a size whose square (2⁶² in float32) or peak can be stored.

    All moments see the same limited gradient, so a rule that divides by its size is unaffected.
    An infinite gradient is made NaN, by adding 0·g, so that the limit or a sign cannot hide it.
    """
    if rule.scope == "leaf" and any(rule.moments[name] == "square" for name in rule.shapes):
        # Adafactor sums squares, which could overflow even if each were limited.
        return g
    # The other moments of an orthogonalizing rule see only a normalized direction.
    sees_g = rule.weight_shaped if isinstance(rule.function, Orthogonalizing) else rule.moments
    kinds = set(sees_g.values())
    if not kinds & {"square", "peak"}:
        return g + 0 * g if kinds and not rule.is_linear else g
    real = jnp.finfo(g.dtype).dtype
    is_double = real == np.float64 and all(
        x.dtype in (np.float64, np.complex128) for x in stored.values()
    )
    exponent = 1020 if is_double else 124
    limit = np.asarray(2.0 ** (exponent // 2 if "square" in kinds else exponent), real)
    if rule.scope == "matrix":
        # Such a rule sums squares along rows and columns, so the limit is on the whole norm.
        largest = lax.stop_gradient(abs(g).max(initial=0))
        room = limit / np.asarray(math.sqrt(max(g.size, 1)), real)
        return g * (room / jnp.maximum(largest, room)).astype(g.dtype) + 0 * g

    def clamped(x: Array) -> Array:
        # Unlike `lax.clamp`, each of these is one instruction on a CPU.
        ceiling = limit + 0 * x
        x = jnp.where(x > -limit, x, -limit)
        return jnp.where(x < ceiling, x, ceiling)

    return lax.complex(clamped(g.real), clamped(g.imag)) if jnp.iscomplexobj(g) else clamped(g)


@functools.partial(jax.jit, static_argnums=(0, 1))
def iterate(rule: Rule, switches: Switches, w: Array, stored: Arrays, values: Values) -> Array:
    assert rule.iterate is not None
    dtype = promoted(jnp.float32, w.dtype)
    s, values = StoredMoments(rule, stored, dtype), narrowed(values, dtype)
    return call(rule.iterate, w.astype(dtype), s, **values, **dict(switches)).astype(dtype)
