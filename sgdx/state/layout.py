"""`Layout`: the names, shapes and types under which a state holds a rule's moments."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx import _trees
from sgdx._propagation import varying_axes
from sgdx._trees import Path, PyTree, is_16_bit
from sgdx.rules.orthogonal import Orthogonalizing
from sgdx.rules.plan import Matrix
from sgdx.rules.rule import Rule, Shape
from sgdx.state import storage
from sgdx.state.moments import assigned
from sgdx.state.shardings import spread_zeros, zeros_by_matrix
from sgdx.state.storage import CODES, SCALES, Precision

_PAIRED = {CODES: np.dtype("uint16")}
_SCALED: dict[str, np.dtype] = {CODES: np.dtype("uint8"), SCALES: np.dtype("float32")}
# A leaf with shorter rows or fewer elements than these would gain little from scaled codes.
_SHORTEST_ROW, _SMALLEST_LEAF = 32, 4096


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one optimizer stores its rule's moments.

    Attributes:
        rule: the rule.
        precision: the user's `state_precision`.
        keys: the state's name for each moment that it does not hold under the rule's own.
        dtypes: the name of a type for each moment that does not follow `precision`.
        wide: the moments that are never held in fewer than 32 bits.
        axes: for a rule of matrix scope, a function from a weight's path and shape to its `Matrix`.
    """

    rule: Rule
    precision: Precision = "auto"
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    dtypes: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    wide: tuple[str, ...] = ()
    axes: Callable[[Path, Shape], Matrix | None] | None = None

    @property
    def scales_rows(self) -> bool:
        """Whether the moment of each large enough leaf is held as codes with a scale a row."""
        follows_precision = not self.dtypes and not self.wide
        return (
            self.precision == "8bit" and storage.has_scaled_codes(self.rule) and follows_precision
        )

    def key(self, name: str) -> str:
        """What the state calls a moment, or the 8-bit codes, or their scales."""
        if name not in _SCALED:
            return self.keys.get(name, name)
        coded = self.rule.weight_shaped
        names = coded if len(coded) > 1 else map(self.key, coded)
        return "_".join([*names, "codes" if name == CODES else "scales"])

    def under_keys(self, trees: Mapping[str, PyTree]) -> dict[str, PyTree]:
        return {self.key(name): tree for name, tree in trees.items()}

    def under_names(self, moments: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """The reverse of `under_keys`. Raises if these are another rule's moments."""
        own = {self.key(name): name for name in self.rule.moments}
        coded = {self.key(name): name for name in self._coded_dtypes()}
        allowed = [{*own}, {*own, *coded}, *([{*coded}] if storage.has_codes(self.rule) else [])]
        if set(moments) not in allowed:
            raise ValueError(
                f"this state holds the moments {sorted(moments)}, but the optimizer is "
                f"{self.rule.name}, with the moments {sorted(own)}"
            )
        return {(own | coded)[key]: tree for key, tree in sorted(moments.items())}

    def _coded_dtypes(self) -> dict[str, np.dtype]:
        """The types of the arrays that hold the rule's moments in 8 bits, if any can."""
        if storage.has_codes(self.rule):
            return _PAIRED
        return _SCALED if storage.has_scaled_codes(self.rule) else {}

    def dtypes_for(self, weight: np.dtype, shape: Shape | None = None) -> dict[str, np.dtype]:
        """The type of each array that holds the moments of such a weight."""
        rule, is_complex = self.rule, weight.kind == "c"
        if self.precision == "8bit" and storage.has_codes(rule) and not is_complex:
            return _PAIRED
        is_float32 = self.precision == "32bit" or is_16_bit(weight)
        wide = np.dtype("float32") if is_float32 else jnp.finfo(weight).dtype
        is_narrow = is_16_bit(weight) if self.precision == "auto" else self.precision != "32bit"

        def dtype(name: str) -> np.dtype:
            chosen = self.dtypes.get(name)
            if chosen and (not is_complex or jnp.dtype(chosen).kind == "c"):
                return jax.dtypes.canonicalize_dtype(chosen)
            if is_complex:
                is_signed = storage.is_signed(rule.moments[name])
                return np.promote_types(wide, np.complex64) if is_signed else wide
            own = rule.shapes.get(name)
            has_own_shape = own and (
                shape is None or rule.scope != "leaf" or own(shape) is not None
            )
            stays_wide = has_own_shape or name in self.wide
            return np.dtype(jnp.bfloat16) if is_narrow and not stays_wide else wide

        if self.scales_rows and not is_complex and shape and _is_worth_scaling(shape):
            return _SCALED | {name: dtype(name) for name in rule.shapes}
        return {name: dtype(name) for name in rule.moments}

    def matrix(self, path: Path, weight: Shape) -> Matrix:
        """How a rule of matrix scope reads a weight."""
        if self.axes and (matrix := self.axes(path, weight)):
            return matrix
        if len(weight) != 2:
            raise ValueError(
                f"{self.rule.name} works on matrices, but the weight at {_trees.name(path)} has "
                f"shape {weight}; sgdx.by_plan gives such weights to another optimizer"
            )
        return Matrix()

    def divided_axes(self, path: Path, weight: Shape) -> Shape:
        """The axes of a stack along which a mesh may divide all the moments, as it does bases."""
        if isinstance(self.rule.function, Orthogonalizing):
            # Its momentum is updated beside the weight.
            return ()
        # An iterate is worked out from the moments and the weight together.
        is_divided = self.rule.scope == "matrix" and self.rule.shapes and not self.rule.iterate
        return self.matrix(path, weight).axes(weight)[0] if is_divided else ()

    def shape(self, name: str, weight: Shape, path: Path) -> Shape:
        if name == SCALES:
            return weight[:-1]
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

    def first_moments(self, params: PyTree, initial: Mapping[str, ArrayLike]) -> dict[str, PyTree]:
        """The state's trees before the first step: zeros, but for the `initial` values."""
        spread = self.rule.shapes if self.rule.scope == "matrix" else ()

        def arrays(path: Path, w: Array) -> dict[str, Array]:
            dtype, shape = _trees.dtype_of(w), getattr(w, "shape", ())
            if dtype.itemsize < 2:
                raise TypeError(
                    f"the weight at {_trees.name(path)} is {dtype}; sgdx trains 16 bits and wider"
                )
            dtypes = self.dtypes_for(dtype, shape).items()
            alike = functools.partial(zeros_by_matrix, stack=self.divided_axes(path, shape))
            zeros = {
                name: (spread_zeros if name in spread else alike)(
                    w, x, self.shape(name, shape, path)
                )
                for name, x in dtypes
            }
            if SCALES in zeros and jax.typeof(zeros[CODES]).memory_space == jax.memory.Space.Device:
                # Made from the codes, so that they are sharded like the codes' rows.
                zeros[SCALES] = zeros[CODES].max(-1).astype(zeros[SCALES].dtype)
            return assigned(self.rule, zeros, initial, path) if initial else zeros

        leaves, treedef = _trees.flatten(params)
        pairs = zip(_trees.paths(treedef), leaves, strict=True)
        stored = [arrays(path, w) if _trees.is_trainable(w) else {} for path, w in pairs]
        names = [*self.dtypes_for(np.dtype("float32")), *(name for x in stored for name in x)]
        return self.under_keys(_trees.as_trees(stored, treedef, names))

    def check(self, stored: Mapping[str, Array], like: Array, path: Path, is_weight: bool) -> None:
        """Raise unless a leaf's arrays suit this layout and its weight, or else its gradient."""
        where, found = _trees.name(path), {name: x.dtype for name, x in stored.items()}
        codes = {name: x for name, x in found.items() if name not in self.rule.shapes}
        is_coded = bool(codes) and codes == self._coded_dtypes()
        is_sound = is_coded or (
            found.keys() == self.rule.moments.keys()
            and all(map(_trees.is_trainable, stored.values()))
        )
        weights = [like.dtype] if is_weight else map(np.dtype, "fdFD")
        allowed = [self.dtypes_for(weight, like.shape) for weight in weights]
        if self.scales_rows:
            # Earlier releases held a large leaf in 16 bits, and `shard_map` may show a small part.
            allowed += [self.dtypes_for(np.dtype("float32")), _SCALED]
        if not is_sound or (self.precision != "auto" and found not in allowed):
            held = {name: dtype.name for name, dtype in found.items()} or "nothing"
            raise ValueError(
                f"the state holds {held} for {where}, "
                f"which is not state_precision={self.precision!r}. sgdx.convert_state changes a "
                "state's precision; 8-bit codes cannot be cast or averaged"
            )
        if SCALES in stored and (
            axes := varying_axes(stored[CODES]) - varying_axes(stored[SCALES])
        ):
            raise ValueError(
                f"8-bit momentum has one scale for each row, but shard_map has split the last axis "
                f"of {where} over {sorted(axes)}. Take the step outside shard_map, split another "
                'axis, or use state_precision="16bit"'
            )
        for name, x in stored.items():
            if x.shape != self.shape(name, like.shape, path):
                raise ValueError(
                    f"the {'weight' if is_weight else 'gradient'} at {where} has shape "
                    f"{like.shape}, but its state has shape {x.shape}"
                )
            if x.dtype == jnp.float16 and not storage.is_signed(self.rule.moments[name]):
                raise ValueError(
                    f"the moment {name} at {where} is float16, whose range is too small for it; "
                    "use bfloat16 or float32"
                )


def _is_worth_scaling(shape: Shape) -> bool:
    if len(shape) < 2 or not all(isinstance(length, int) for length in shape):
        return False
    return shape[-1] >= _SHORTEST_ROW and math.prod(shape) >= _SMALLEST_LEAF
