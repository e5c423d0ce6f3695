"""`inject_hyperparams`: optax keeps the hyperparameters, and the optimizer stays a `Link`."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.links.foreign import Transformation, as_link
from sgdx.ports.optax.widening import Reshaping
from sgdx.state.rounding import unrounded

P = ParamSpec("P")


class Injected(Link):
    """Its fields are the arguments of `inject_hyperparams`, and of the function that it returns."""

    factory: Callable[..., Transformation] = static()
    static_args: tuple[str, ...] = static()
    dtype: DTypeLike | None = static()
    args: tuple[object, ...] = static()
    kwargs: dict[str, object] = static()

    def _theirs(self, weights: PyTree) -> optax.GradientTransformationExtraArgs:
        """optax's wrapper, which keeps the hyperparameters, around a stand-in for the factory.

        The stand-in's first state and its updates are the arguments that it was called with.
        """

        @functools.wraps(self.factory)
        def stand_in(**arguments: object) -> optax.GradientTransformation:
            return optax.GradientTransformation(
                lambda params: arguments, lambda updates, state, params=None: (arguments, None)
            )

        dtypes = [_trees.dtype_of(w) for w in jax.tree.leaves(weights) if _trees.is_trainable(w)]
        dtype = _trees.promoted(jnp.float32, *(dtypes if self.dtype is None else [self.dtype]))
        wrap = optax.inject_hyperparams(stand_in, self.static_args, jnp.finfo(dtype).dtype)
        return wrap(*self.args, **self.kwargs)

    def _first(self, weights: PyTree) -> Any:
        """The first state, with the factory's arguments as its `inner_state`."""
        with jax.numpy_dtype_promotion("standard"):
            return self._theirs(weights).init(None)

    def _link(self, arguments: dict[str, object]) -> Link:
        parameters = inspect.signature(self.factory)
        bound = inspect.BoundArguments(parameters, arguments)  # type: ignore[arg-type]
        return as_link(self.factory(*bound.args, **bound.kwargs))

    @functools.cached_property
    def children(self) -> list[Link]:  # type: ignore[override]
        """The link as it is at the first step."""
        with jax.ensure_compile_time_eval():
            return [self._link(self._first(None).inner_state)]

    def mapped(self, change: Callable[[Link], Link]) -> Link:
        @functools.wraps(self.factory)
        def factory(*args: object, **kwargs: object) -> Link:
            return as_link(self.factory(*args, **kwargs)).mapped(change)

        return change(self.changed(factory=factory))

    @property
    def calls_keywords(self) -> bool:
        return self.runs_user_code or super().calls_keywords

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        return self.children[0].frozen(params, unread)

    def first_state(self, params: PyTree) -> PyTree:
        first = self._first(params)
        # Copies, or donating the state would delete an array that the user passed.
        hyperparams = jax.tree.map(jnp.array, first.hyperparams)
        inner_state = self._link(first.inner_state).first_state(params)
        return first._replace(hyperparams=hyperparams, inner_state=inner_state)

    def apply(self, updates: Updates, state: Any) -> tuple[Updates, PyTree]:
        if isinstance(state, optax.InjectHyperparamsState):
            # Before optax had stateful schedules, each of them read the one count.
            count, schedules = state.count, self._first(None).hyperparams_states
            schedules = jax.tree.map(lambda _: count, schedules)
            state = optax.InjectStatefulHyperparamsState(*state[:2], schedules, state.inner_state)
        if not isinstance(state, optax.InjectStatefulHyperparamsState):
            raise TypeError(
                f"state must be what init returned, not {type(state).__name__}. "
                "sgdx.convert_state takes over another state"
            )
        if _trees.has_16_bits(state.hyperparams):
            # optax gives them the weights' type.
            own = self._first(updates.given()).hyperparams
            wide = {k: unrounded(x, own.get(k, x)) for k, x in state.hyperparams.items()}
            state = state._replace(hyperparams=wide)
        before, theirs = state._replace(inner_state=None), self._theirs(updates.given())
        with jax.numpy_dtype_promotion("standard"):
            arguments, after = theirs.update(None, before, **updates.keywords)
            # A schedule's state may change its type, so this is not `unless_skipped`.
            if updates.when is not None:
                after = jax.tree.map(functools.partial(jnp.where, updates.when), after, before)
        updates, inner_state = self._link(arguments).apply(updates, state.inner_state)
        return updates, after._replace(inner_state=inner_state)

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        link = self._link(self._first(params).inner_state | state.hyperparams)
        return link.evaluate(state.inner_state, params, found)


def inject_hyperparams(
    inner_factory: Callable[P, Transformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: DTypeLike | None = None,
) -> Callable[P, Link]:
    """`optax.inject_hyperparams`, with hyperparameters of at least 32 bits, and with `step`.

    Args:
        inner_factory: a function from hyperparameters to a transformation.
        static_args: its arguments that are to stay out of the state, such as a mask's function.
        hyperparam_dtype: by default float32, or float64 beside float64 weights.

    >>> opt = inject_hyperparams(sgdx.sgd)(learning_rate=1.0)
    >>> state = opt.init(1.0)
    >>> state.hyperparams["learning_rate"] = 0.25
    >>> print(opt.step(2.0, state, 1.0)[1])
    0.5
    """
    names = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    theirs = optax.inject_hyperparams(inner_factory, names, hyperparam_dtype)

    @functools.wraps(inner_factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Link:
        link = Injected(inner_factory, names, hyperparam_dtype, args, kwargs)
        inner = link.children[0]
        return type(inner)(theirs(*args, **kwargs)) if isinstance(inner, Reshaping) else link

    return build
