"""A rule with the settings that one optimizer gives it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from sgdx import _hyperparameters, _storage, _trees
from sgdx._hyperparameters import value_at
from sgdx._plateau import Plateau, PlateauState
from sgdx._rule import Rule


class Recipe(NamedTuple):
    """A rule and its settings. A `scale_by_*` transformation has no learning rate."""

    rule: Rule
    hyperparameters: dict[str, Any]
    precision: _storage.Precision
    learning_rate: Any = None
    weight_decay: Any = None
    # For ports: the decay joins the gradient, and a function sees the gradient first.
    coupled: bool = False
    prepare_gradient: Any = None

    def rate(self, count: Array, plateau: PlateauState) -> Array:
        if isinstance(self.learning_rate, Plateau):
            return self.learning_rate.rate(plateau)
        return value_at(self.learning_rate, count, "learning_rate")

    def values(self, state: Any) -> tuple[dict[str, Any], dict[str, Array]]:
        return _hyperparameters.evaluate(
            self.rule, self.hyperparameters, state.count, state.log_products
        )

    def words(self, w: Any, path: _trees.Path) -> tuple[_storage.Word, ...]:
        """The layout in which a weight's moments start."""
        dtype = jnp.result_type(w)
        if dtype.itemsize < 2:
            raise TypeError(
                f"the weight at {_trees.name(path)} is {dtype}; sgdx trains 16 bits and wider"
            )
        return _storage.layout(self.rule, self.precision, dtype)
