"""The last link of a chain that trains 16-bit weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx import _trees
from sgdx._leaf import promoted
from sgdx._rounding import Noise, as_update, leaf_key, leaf_salts, salt, step_key
from sgdx._transformation import Transformation
from sgdx._trees import is_16_bit


class RoundingState(NamedTuple):
    """The steps taken. It is not called `count`, so that `optax.tree.get` finds the optimizer's."""

    roundings: Array


@jax.jit
def _round_leaf(u: Array, w: Array, key: Array, salts: Any) -> Array:
    noise = Noise(leaf_key(key, salts), w.shape)
    return as_update(w, u.astype(jnp.float32), noise, promoted(u, w))


@jax.jit
def _round(pairs: dict[_trees.Path, tuple[Array, Array]], count: Array) -> tuple[Any, Array]:
    # Salted apart from the noise of an sgdx optimizer earlier in the chain.
    key = step_key(count) ^ salt("round_stochastically")
    for path, (u, w) in pairs.items():
        if u.shape != w.shape:
            raise ValueError(
                f"the update at {_trees.name(path)} has shape {u.shape}, not the weight's {w.shape}"
            )
    rounded = {path: _round_leaf(u, w, key, leaf_salts(path)) for path, (u, w) in pairs.items()}
    return rounded, optax.safe_increment(count)


class RoundStochastically(Transformation):
    def _init(self, params: Any) -> RoundingState:
        return RoundingState(jnp.zeros((), jnp.int32))

    def _update(self, updates: Any, state: Any, params: Any, **extra_args: Any) -> Any:
        if params is None:
            raise ValueError(
                "round_stochastically needs the weights: call update(grads, state, params)"
            )
        leaves, treedef = _trees.flatten(updates)
        weights = _trees.by_path(params)
        paths = _trees.paths(treedef)
        pairs = {}
        for path, u in zip(paths, leaves, strict=True):
            if u is not None and path not in weights:
                raise ValueError(f"there is an update at {_trees.name(path)}, but no weight")
            if u is not None and is_16_bit(getattr(weights[path], "dtype", None)):
                pairs[path] = (u, weights[path])
        rounded, count = _round(pairs, state.roundings)
        leaves = [rounded.get(path, u) for path, u in zip(paths, leaves, strict=True)]
        return treedef.unflatten(leaves), RoundingState(count)


def round_stochastically() -> optax.GradientTransformationExtraArgs:
    """Make `optax.apply_updates` round 16-bit weights stochastically, so small updates count.

    Put it last in any chain, optax's own too. Wider weights are left alone, and an sgdx optimizer
    at the end of a chain does not need it.

    >>> opt = optax.chain(optax.sgd(1e-3), round_stochastically())
    >>> w = jnp.ones(10_000, jnp.bfloat16)
    >>> updates, _ = opt.update(jnp.ones_like(w), opt.init(w), w)
    >>> print(f"{optax.apply_updates(w, updates).astype(float).mean():.3f}")
    0.999
    """
    return RoundStochastically()
