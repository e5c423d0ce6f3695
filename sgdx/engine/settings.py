"""A rule with all that one optimizer sets for it, and the state that those settings call for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _checks, _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.plateau import Plateau
from sgdx.engine.scalars import as_float, value_at, with_products
from sgdx.kernel.fuse import Arrays
from sgdx.kernel.portable import flat_index
from sgdx.rules.plan import Matrix
from sgdx.rules.rule import Rule, Shape
from sgdx.state import storage
from sgdx.state.format import State, zeros_like
from sgdx.state.moments import Moments, stored_moments
from sgdx.state.rounding import Noise, salts
from sgdx.state.storage import CODES, Precision


class Settings(NamedTuple):
    """The arguments of `from_rule`, and what the ports add.

    Attributes:
        learning_rate: None for a `scale_by_*` transformation.
        keys: the state's name for each moment that it does not hold under the rule's own.
        dtypes: the name of a type for each moment that does not follow `precision`.
        counts_each_leaf: whether `t` leaves out the steps at which a leaf had no gradient.
        axes: for a rule of matrix scope, a function from a weight's path and shape to its `Matrix`.
        masks: parameters of the rule that are 1 or 0 for each leaf, each in the forms of `mask`.
        state_type: `State`, or a subclass that also reads as another library's state.
        may_ascend: whether the learning rate may be negative.
    """

    rule: Rule
    hyperparameters: dict[str, Any]
    precision: Precision
    learning_rate: Any
    weight_decay: Any
    mask: PyTree
    multipliers: PyTree
    initial: dict[str, Any]
    keys: dict[str, str]
    dtypes: dict[str, str]
    counts_each_leaf: bool = False
    axes: Callable[[Path, Shape], Any] | None = None
    masks: dict[str, PyTree] | None = None
    state_type: type[State] = State
    may_ascend: bool = False

    @property
    def plateau(self) -> Any:
        return self.learning_rate if isinstance(self.learning_rate, Plateau) else None

    def rate(self, count: Array, plateau: Any) -> Any:
        if self.plateau:
            return self.plateau.rate(plateau)
        return (
            None
            if self.learning_rate is None
            else value_at(self.learning_rate, count, "learning_rate")
        )

    def multipliers_by_leaf(self, params: PyTree) -> Array:
        what = "a tree of rates (if it is a schedule, wrap it in a function)"
        found = _trees.setting_by_leaf(self.multipliers, params, what)
        check_multipliers(dict(zip(_trees.by_path(params), found, strict=True)))
        return jnp.stack([as_float(0 if x is None else x) for x in found] or [0.0])

    def layout(self, weight: np.dtype, shape: Shape | None = None) -> dict[str, np.dtype]:
        layout = storage.layout(self.rule, self.precision, weight)
        for name, own in self.rule.shapes.items():
            if shape is not None and self.rule.scope == "leaf" and own(shape) is None:
                alone = dataclasses.replace(
                    self.rule, moments={name: self.rule.moments[name]}, shapes={}
                )
                layout |= storage.layout(alone, self.precision, weight)
        for name, dtype in self.dtypes.items():
            is_lost = weight.kind == "c" and jnp.dtype(dtype).kind != "c"
            layout[name] = layout[name] if is_lost else jax.dtypes.canonicalize_dtype(dtype)
        return layout

    def matrix(self, path: Path, weight: Shape) -> Matrix:
        """How a rule of matrix scope reads a weight."""
        if matrix := self.axes and self.axes(path, weight):
            return matrix
        if len(weight) != 2:
            raise ValueError(
                f"{self.rule.name} works on matrices, but the weight at {_trees.name(path)} has "
                f"shape {weight}; sgdx.by_plan gives such weights to another optimizer"
            )
        return Matrix()

    def _shape(self, name: str, weight: Shape, path: Path) -> Shape:
        own = self.rule.shapes.get(name)
        if self.rule.scope == "leaf":
            shape = own(weight) if own else None
            return weight if shape is None else tuple(shape)
        matrix = self.matrix(path, weight)
        stack = [weight[axis] for axis in matrix.axes(weight)[0]]
        shape = own(matrix.shape(weight)[1:]) if own else None
        if own and shape is None:
            raise ValueError(f'with scope="matrix", shapes must give {name} a shape, not None')
        return weight if shape is None else (*stack, *shape)

    def first_moments(self, w: Any, path: Path) -> Arrays:
        dtype = _trees.dtype_of(w)
        if dtype.itemsize < 2:
            raise TypeError(
                f"the weight at {_trees.name(path)} is {dtype}; sgdx trains 16 bits and wider"
            )
        shape = getattr(w, "shape", ())
        layout = self.layout(dtype, shape)
        zeros = {k: zeros_like(w, x, self._shape(k, shape, path)) for k, x in layout.items()}
        return self.assigned(zeros, self.initial, path) if self.initial else zeros

    def assigned(self, stored: Arrays, values: Mapping[str, Any], path: Path) -> Arrays:
        """A leaf's arrays with these moments set, rounded as a step would round them."""
        return _assigned(self.rule, stored, dict(values), salts([(*path, "assigned")])[0])

    def key(self, name: str) -> str:
        """What the state calls a moment, or the codes."""
        return "_".join([*self.rule.moments, CODES]) if name == CODES else self.keys.get(name, name)

    def as_stored(self, moments: Mapping[str, PyTree]) -> dict[str, PyTree]:
        return {self.key(name): tree for name, tree in moments.items()}

    def moment_trees(self, state: Any) -> dict[str, PyTree]:
        """The state's trees under the rule's names, once it is seen to fit these settings."""
        if not isinstance(state, State):
            raise TypeError(
                f"state must be what init returned, not {type(state).__name__}. The arguments are "
                "(grads, state, params), step returns (state, params), and sgdx.convert_state "
                "takes over a state from optax or sgdx 0.1, or one restored without a template"
            )
        own, codes = {self.key(name): name for name in self.rule.moments}, self.key(CODES)
        coded = [{codes}, {codes, *own}] if storage.has_codes(self.rule) else []
        if set(state.moments) not in [set(own), *coded]:
            raise ValueError(
                f"this state holds the moments {sorted(state.moments)}, but the optimizer is "
                f"{self.rule.name}, with the moments {sorted(own)}"
            )
        needed = {
            "a learning rate": (state.last_rate, self.learning_rate is not None),
            "on_plateau": (state.plateau, self.plateau),
            "products of decay rates": (
                state.log_products,
                with_products(self.rule, self.hyperparameters),
            ),
            "a count for each leaf": (state.missed, self.counts_each_leaf),
        }
        for what, (field, is_needed) in needed.items():
            if (field is not None) != bool(is_needed):
                raise ValueError(
                    f"this state is that of an optimizer {'without' if is_needed else 'with'} "
                    f"{what}; sgdx.convert_state makes one for this optimizer"
                )
        return {own.get(key, CODES): tree for key, tree in sorted(state.moments.items())}

    def check_stored(self, stored: Arrays, like: Array, path: Path, is_weight: bool) -> None:
        """Raise unless a leaf's arrays suit these settings and its weight, or else its gradient."""
        where, found = _trees.name(path), {name: x.dtype for name, x in stored.items()}
        is_sound = found == {CODES: np.uint16} or (
            found.keys() == self.rule.moments.keys()
            and all(map(_trees.is_trainable, stored.values()))
        )
        weights = [like.dtype] if is_weight else map(np.dtype, "fdFD")
        layouts = (self.layout(weight, like.shape) for weight in weights)
        if not is_sound or (self.precision != "auto" and found not in layouts):
            held = {name: dtype.name for name, dtype in found.items()} or "nothing"
            raise ValueError(
                f"the state holds {held} for {where}, "
                f"which is not state_precision={self.precision!r}. sgdx.convert_state changes a "
                "state's precision; 8-bit codes cannot be cast or averaged"
            )
        for name, x in stored.items():
            if x.shape != self._shape(name, like.shape, path):
                raise ValueError(
                    f"the {'weight' if is_weight else 'gradient'} at {where} has shape "
                    f"{like.shape}, but its state has shape {x.shape}"
                )
            if x.dtype == jnp.float16 and not storage.is_signed(self.rule.moments[name]):
                raise ValueError(
                    f"the moment {name} at {where} is float16, whose range is too small for it; "
                    "use bfloat16 or float32"
                )


def mask_by_leaf(mask: PyTree, params: PyTree) -> Array:
    found = _trees.setting_by_leaf(mask, params, "mask")
    for path, x in zip(_trees.by_path(params), found, strict=True):
        is_bool = x is None or np.result_type(x).kind == "b" or (type(x) is int and x in (0, 1))
        if not is_bool:
            raise TypeError(
                f"mask must be True or False at {_trees.name(path)}, not a number; "
                "for a decay of its own, give a group its own optimizer with sgdx.partition"
            )
    return jnp.array([False if x is None else x for x in found] or [False], bool)


def check_multipliers(by_path: Mapping[Path, Any]) -> None:
    rates = {f"the rate at {_trees.name(path)}": x for path, x in by_path.items() if x is not None}
    _checks.check_numbers(_checks.NON_NEGATIVE, **rates)


@functools.partial(jax.jit, static_argnums=0)
def _assigned(rule: Rule, stored: Arrays, values: Mapping[str, Array], salt: Array) -> Arrays:
    if not stored:
        return stored
    if any(jax.typeof(x).memory_space == jax.memory.Space.Host for x in stored.values()):
        on_device = jax.device_put(stored, jax.memory.Space.Device)
        return jax.device_put(_assigned(rule, on_device, values, salt), jax.memory.Space.Host)
    like = next((x for x in stored.values() if x.dtype.itemsize == 2), jnp.zeros(()))
    floats = [x.dtype for x in (*stored.values(), *values.values()) if _trees.is_trainable(x)]
    noise = Noise(flat_index(like.shape), salt, jnp.uint32(0))
    s = Moments(rule, stored, _trees.promoted(jnp.float32, *floats), (noise, jnp.int32(0)))
    for name, value in values.items():
        old = getattr(s, name)
        # Added to zeros, so that it is sharded like them.
        setattr(s, name, jnp.where(False, old, 0) + value.astype(old.dtype))
    return stored_moments(s)
