"""One step of one leaf: gather rows, decode, widen, rule, encode, round, scatter rows."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sgdx import _rows
from sgdx._moments import Moments, stored_words
from sgdx._recipe import Recipe
from sgdx._rounding import Noise, add_to_weight, as_update, leaf_key
from sgdx._rule import call
from sgdx._state import Stored
from sgdx._storage import Word
from sgdx._trees import is_16_bit, is_trainable

Output = Literal["weight", "update", "direction"]


class Leaf(NamedTuple):
    """The arrays of one leaf."""

    g: Array
    stored: Stored
    w: Array | None
    multiplier: Array | None
    ids: Array | None

    @property
    def dtype(self) -> np.dtype:
        """The type of its arithmetic: the weight's, or else what gradient and moments need."""
        if self.w is not None:
            return working_dtype(self.w)
        return working_dtype(*filter(is_trainable, [self.g, *self.stored.values()]))


class Step(NamedTuple):
    """What all leaves share at one step."""

    recipe: Recipe
    values: Mapping[str, Any]
    weight_decay: Array | None
    key: Array
    output: Output

    def advance(
        self, leaf: Leaf, salts: Array, words: tuple[Word, ...], decayed: bool
    ) -> tuple[Stored, Array]:
        """The leaf's new arrays of state, and its output."""
        key = leaf_key(self.key, salts)
        if leaf.ids is None:
            return self._dense(leaf, Noise(key, leaf.g.shape), words, decayed)
        assert leaf.w is not None
        g = leaf.g.astype(leaf.dtype)
        ids, g = _rows.sum_duplicates(leaf.ids, g, leaf.w)
        tables = (leaf.stored, leaf.w)
        # XLA scatters rows shaped (n, 1, ...). Working in that shape spares it two temporaries.
        g = g[:, None]
        stored, w = jax.tree.map(lambda table: _rows.take(table, ids)[:, None], tables)
        rows = leaf._replace(g=g, stored=stored, w=w)
        new = self._dense(rows, Noise(key, g.shape, ids), words, decayed)
        return jax.tree.map(lambda table, x: _rows.put(table, ids, x[:, 0]), tables, new)

    def _dense(
        self, leaf: Leaf, noise: Noise, words: tuple[Word, ...], decayed: bool
    ) -> tuple[Stored, Array]:
        w, dtype = leaf.w, leaf.dtype
        g = leaf.g.astype(dtype)
        values = narrowed(self.values, dtype)
        if leaf.multiplier is not None:
            values["lr"] = values["lr"] * leaf.multiplier.astype(values["lr"].dtype)
        if w is not None:
            values["w"] = w.astype(dtype)
        if self.recipe.prepare_gradient:
            g = self.recipe.prepare_gradient(g)
        decay = narrowed(self.weight_decay, dtype).astype(dtype) if decayed else None
        if decay is not None and self.recipe.coupled:
            g, decay = g + decay * values["w"], None
        # NaN where g is not finite, which a limit or a sign could otherwise hide.
        taint = 0 * g.real + 0 * g.imag if jnp.iscomplexobj(g) else 0 * g
        s = Moments(words, leaf.stored, dtype, noise, taint)
        step = call(self.recipe.rule.function, _limited(g, words), s, **values).astype(dtype)
        if decay is not None:
            step = step - values["lr"].astype(dtype) * decay * values["w"]
        return stored_words(s), self._output(leaf, step, noise)

    def _output(self, leaf: Leaf, step: Array, noise: Noise) -> Array:
        if leaf.w is None:
            return step.astype(leaf.g.dtype) if is_16_bit(leaf.g.dtype) else step
        if self.output == "weight":
            return add_to_weight(leaf.w, step, noise)
        if self.output == "update":
            return as_update(leaf.w, step, noise, promoted(leaf.g, leaf.w))
        return step.astype(promoted(leaf.g, leaf.w))


def promoted(*arrays: Array | np.generic) -> np.dtype:
    # By dtype, or a weight made from a Python float would take on a narrower gradient's.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(x.dtype for x in arrays))


def working_dtype(*arrays: Array) -> np.dtype:
    return promoted(np.float32(0), *arrays)


def narrowed(values: Any, dtype: np.dtype) -> Any:
    """Scalars at the width of a leaf's arithmetic."""
    real = jnp.finfo(dtype).dtype
    return jax.tree.map(lambda x: x if isinstance(x, bool) else x.astype(real), values)


def _limited(g: Array, words: tuple[Word, ...]) -> Array:
    """The gradient, held to a size whose square (2⁶² in float32) or peak can be stored.

    All moments see the same limited gradient, so a rule that divides by its size is unaffected.
    """
    unsigned = {k: w.dtype for w in words for k in w.kinds if k in ("square", "peak")}
    if not unsigned:
        return g
    real = jnp.finfo(g.dtype).dtype
    is_double = real == np.float64 and np.float64 in unsigned.values()
    exponent = 1020 if is_double else 124
    limit = np.asarray(2.0 ** (exponent // 2 if "square" in unsigned else exponent), real)
    if jnp.iscomplexobj(g):
        return lax.complex(lax.clamp(-limit, g.real, limit), lax.clamp(-limit, g.imag, limit))
    return lax.clamp(-limit, g, limit)
