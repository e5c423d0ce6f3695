"""A leaf's moments as a rule sees them: attributes to read and assign."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx._rounding import Noise
from sgdx._storage import Word, is_signed


class Moments:
    """The `s` of a rule. Once a word's moments are assigned, they read back as stored."""

    _words: tuple[Word, ...]
    _stored: dict[str, Array]
    _old: dict[str, Array]
    _unsaved: set[str]
    _noise: Noise
    _taint: Array
    _dtype: np.dtype

    def __init__(
        self,
        words: tuple[Word, ...],
        stored: Mapping[str, Array],
        dtype: Any,
        noise: Noise | None = None,
        taint: Array | None = None,
    ) -> None:
        vars(self).update(_words=words, _stored={}, _old={}, _unsaved=set())
        vars(self).update(_noise=noise, _taint=taint, _dtype=np.dtype(dtype))
        for word in words:
            self._hold(word, stored[word.names[0]])

    def __setattr__(self, name: str, value: Array) -> None:
        word = next((word for word in self._words if name in word.names), None)
        if word is None:
            raise AttributeError(f"the rule assigns s.{name} but declares only {[*self._old]}")
        vars(self)[name] = jnp.broadcast_to(value, self._old[name].shape)
        self._unsaved.add(name)
        if self._unsaved.issuperset(word.names):
            self._save(word)

    def _hold(self, word: Word, array: Array) -> None:
        self._stored[word.names[0]] = array
        for name, kind, value in zip(word.names, word.kinds, word.decode(array), strict=True):
            dtype = self._dtype if is_signed(kind) else jnp.finfo(self._dtype).dtype
            vars(self)[name] = self._old[name] = value.astype(dtype)

    def _save(self, word: Word) -> None:
        new, old = ([values[name] for name in word.names] for values in (vars(self), self._old))
        if word is self._words[0]:
            # Added here because this loop reads the gradient anyway, and the weight's may not.
            new[-1] = new[-1] + self._taint.astype(new[-1].dtype)
        self._hold(word, word.encode(new, old, self._noise))
        self._unsaved.difference_update(word.names)


def stored_words(s: Moments) -> dict[str, Array]:
    """The arrays to keep in the state. Not a method: a moment may have any name."""
    for word in s._words:
        if s._unsaved.intersection(word.names):
            s._save(word)
    return s._stored
