"""The objects that users hold. They sort a tree's leaves and hand the arrays to the engine."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, TypedDict, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sgdx import _checks, _engine, _hyperparameters, _plateau, _rows, _state, _trees
from sgdx._hyperparameters import Hyperparameter
from sgdx._leaf import Output
from sgdx._recipe import Recipe
from sgdx._rule import Rule
from sgdx._state import DirectionState, State
from sgdx._storage import Precision
from sgdx._transformation import Bundle, Transformation

PyTree: TypeAlias = Any
LearningRate: TypeAlias = Hyperparameter | _plateau.OnPlateau | PyTree


class Extras(TypedDict, total=False):
    """The arguments of `from_rule` that a port offers beside its library's own."""

    mask: PyTree
    multipliers: PyTree
    state_precision: Precision


class Settings(NamedTuple):
    recipe: Recipe
    mask: PyTree
    multipliers: PyTree
    initial: dict[str, Any]


class Direction(Transformation):
    """A rule's direction alone, for the middle of a chain: `init`, `update` and `moments`."""

    settings: Settings
    _update_output: Output = "direction"

    @functools.cached_property
    def _bundle(self) -> Bundle:
        return Bundle.of(self.settings.recipe)

    def _init(self, params: PyTree) -> Any:
        recipe, initial = self.settings.recipe, self.settings.initial
        leaves, treedef = _trees.flatten(params)
        stored: list[_state.Stored] = [
            _state.start(recipe.words(w, path), w, initial) if _trees.is_trainable(w) else {}
            for path, w in zip(_trees.paths(treedef), leaves, strict=True)
        ]
        return DirectionState(
            count=jnp.zeros((), jnp.int32),
            moments={recipe.rule.name: _state.join(recipe.rule, stored, treedef)},
            log_products={name: jnp.zeros(2) for name in recipe.rule.decays},
        )

    def _update(self, updates: Any, state: Any, params: Any, **extra_args: Any) -> Any:
        if extra_args.get("rows") is not None:
            raise ValueError(
                "rows= works with opt.step only: an update is as large as its table, and the "
                "other links of a chain would take the rows for a whole gradient"
            )
        value = extra_args.get("value")
        state, updates = self._advance(updates, state, params, None, value, self._update_output)
        return updates, state

    def moments(self, state: State | DirectionState) -> dict[str, PyTree]:
        """The moments by name, as floating-point trees, however they are stored."""
        rule = self.settings.recipe.rule
        trees = _state.moment_trees(rule, state)
        return _engine.moments(rule, state, _trees.flatten(trees[0])[1]) if trees else {}

    def _advance(
        self, grads: PyTree, state: Any, params: PyTree, rows: PyTree, value: Any, output: Output
    ) -> tuple[Any, PyTree]:
        recipe, mask, multipliers, _ = self.settings
        trees = _state.moment_trees(recipe.rule, state)
        if isinstance(state, DirectionState) and output != "direction":
            raise TypeError("this is a scale_by_* state; sgdx.convert_state makes an optimizer's")
        # Without the weights, the state tells which leaves are trained, or failing that the grads.
        by_state = params is None and bool(trees)
        leaves, treedef = _trees.flatten(
            trees[0] if by_state else grads if params is None else params
        )
        trained = [x is not None if by_state else _trees.is_trainable(x) for x in leaves]
        given = _trees.align(grads, treedef, "grads", "state" if by_state else "params")
        used = _gradients(given, trained, treedef)
        nothing = [None] * len(leaves)
        pairs = zip(used, leaves, strict=True)
        state, outputs = _engine.advance(
            self._bundle,
            state,
            used,
            nothing if params is None else [None if g is None else w for g, w in pairs],
            nothing if multipliers is None else _multipliers(multipliers, params, treedef),
            nothing if rows is None else _rows.ids_by_leaf(rows, leaves, treedef),
            value if isinstance(recipe.learning_rate, _plateau.Plateau) else None,
            treedef,
            _decayed(recipe, mask, params, len(leaves)),
            output,
        )
        for i, x in enumerate(leaves):
            if outputs[i] is None and output == "weight":
                outputs[i] = x
            elif outputs[i] is None:
                like = given[i] if x is None and by_state else x
                outputs[i] = _trees.zero_update(like, is_weight=params is not None)
        return state, treedef.unflatten(outputs)


class Optimizer(Direction):
    """An `optax.GradientTransformationExtraArgs` with `step`, `eval_params` and `moments`.

    `init(params)` gives a `State`, and `update(grads, state, params)` gives `(updates, state)`
    for `optax.apply_updates`. Both `update` and `step` take the plateau rule's metric as `value=`
    and ignore keywords meant for other transformations. Optimizers with equal settings are equal.
    """

    _update_output: Output = "update"

    def _init(self, params: PyTree) -> State:
        count, moments, log_products = super()._init(params)
        plateau = _plateau.start()
        rate = self.settings.recipe.rate(count, plateau)
        _checks.check_numbers(_checks.NON_NEGATIVE, learning_rate=rate)
        # A copy, or donating the state would delete a rate that the user passed as an array.
        return State(count, moments, log_products, jnp.copy(rate), plateau)

    def step(
        self,
        grads: PyTree,
        state: State,
        params: PyTree,
        *,
        rows: PyTree = None,
        value: Any = None,
        **extra_args: Any,
    ) -> tuple[State, PyTree]:
        """`update` and `optax.apply_updates` in one pass; returns `(state, params)`.

        They come back in the order in which they went in, which is how donation pairs buffers.
        `rows` has an array of ids at the place of each table whose gradient has one row per id.

        >>> opt = sgdx.sgd(0.5)
        >>> params = {"table": jnp.zeros((3, 1))}
        >>> grads, rows = {"table": jnp.ones((2, 1))}, {"table": jnp.array([2, 2])}
        >>> state, params = opt.step(grads, opt.init(params), params, rows=rows)
        >>> params["table"].tolist()
        [[0.0], [0.0], [-1.0]]
        """
        if params is None:
            raise ValueError("step needs the weights: call step(grads, state, params)")
        return self._advance(grads, state, params, rows, value, "weight")

    def eval_params(self, state: State, params: PyTree) -> PyTree:
        """The weights to evaluate: Nesterov's true iterate, and `params` for the other rules."""
        rule = self.settings.recipe.rule
        _state.moment_trees(rule, state)
        if rule.iterate is None:
            return params
        leaves, treedef = _trees.flatten(params)
        weights = [x if _trees.is_trainable(x) else None for x in leaves]
        pairs = zip(leaves, _engine.iterates(self._bundle, state, weights, treedef), strict=True)
        return treedef.unflatten([x if point is None else point for x, point in pairs])


def _gradients(given: list[Any], trained: list[bool], treedef: Any) -> list[Any]:
    """The gradients, with None for each leaf that is to stay as it is."""
    for i, g in enumerate(given):
        if _trees.is_sparse(g):
            raise TypeError(
                f"the gradient at {_trees.name(_trees.paths(treedef)[i])} is a sparse "
                f"{type(g).__name__}; pass its rows as a dense array, with opt.step(..., rows=ids)"
            )
    pairs = zip(given, trained, strict=True)
    return [
        g if ok and getattr(g, "dtype", 0) is not jax.dtypes.float0 else None for g, ok in pairs
    ]


def _multipliers(multipliers: PyTree, params: PyTree, treedef: Any) -> list[Any]:
    what = "a tree of rates (if it is a schedule, wrap it in a function)"
    found = _trees.setting_by_leaf(multipliers, params, what)
    for path, x in zip(_trees.paths(treedef), found, strict=True):
        if x is not None:
            _checks.check_numbers(_checks.NON_NEGATIVE, **{f"the rate at {_trees.name(path)}": x})
    return found


def _decayed(recipe: Recipe, mask: PyTree, params: PyTree, size: int) -> tuple[bool, ...]:
    if recipe.weight_decay is None or mask is None:
        return (recipe.weight_decay is not None,) * size
    return tuple(map(bool, _trees.setting_by_leaf(mask, params, "mask")))


def from_rule(
    rule: Rule,
    learning_rate: LearningRate,
    weight_decay: Hyperparameter | None = None,
    mask: PyTree = None,
    multipliers: PyTree = None,
    state_precision: Precision = "auto",
    initial: Mapping[str, ArrayLike] | None = None,
    **hyperparameters: Hyperparameter,
) -> Optimizer:
    """The optimizer for a `Rule`. Every optimizer in sgdx is made here.

    Args:
        rule: the arithmetic.
        learning_rate: a number, a schedule, `schedules.on_plateau`, or a tree of numbers.
        weight_decay: λ; adds −ηλw to each step, apart from the moments.
        mask: which weights decay, as a tree of bools.
        multipliers: a tree of numbers that multiply the learning rate, leaf by leaf. Like `mask`,
            it may be a prefix of the weights, or a function from the weights to such a tree.
        state_precision: "auto" keeps float32 and float64 moments exact and gives 16-bit weights
            16-bit moments; "32bit", "16bit" and "8bit" apply to all real weights.
        initial: the first value of each moment that does not start at zero.
        hyperparameters: those of the rule, each a number or a schedule. A bool stays a bool.
    """
    if isinstance(learning_rate, _plateau.OnPlateau):
        learning_rate = learning_rate.settings
    elif _trees.is_function(learning_rate) or _trees.is_single(learning_rate):
        _checks.check_hyperparameters(_checks.NON_NEGATIVE, learning_rate=learning_rate)
    elif any(_trees.is_trainable(x) and jnp.ndim(x) for x in jax.tree.leaves(learning_rate)):
        raise TypeError("learning_rate is a tree of arrays, not rates; the weights go to opt.init")
    elif multipliers is None:
        learning_rate, multipliers = 1.0, learning_rate
    else:
        raise ValueError("give a tree as learning_rate or as multipliers, not as both")
    if weight_decay is not None:
        _checks.check_hyperparameters(_checks.NON_NEGATIVE, weight_decay=weight_decay)
    elif mask is not None:
        raise ValueError("mask picks the weights that decay, but there is no weight_decay")
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        weight_decay = None
    if state_precision not in get_args(Precision):
        raise ValueError(
            f"state_precision must be one of {get_args(Precision)}, not {state_precision!r}"
        )
    for name, value in (initial or {}).items():
        if name not in rule.moments:
            raise ValueError(f"initial has {name!r}, but the moments are {list(rule.moments)}")
        _checks.check_numbers(_checks.NON_NEGATIVE, **{f"the initial value of {name}": value})
    prepared = _hyperparameters.prepare(rule, hyperparameters)
    recipe = Recipe(rule, prepared, state_precision, learning_rate, weight_decay)
    return Optimizer(Settings(recipe, mask, multipliers, dict(initial or {})))
