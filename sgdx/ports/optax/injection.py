"""`inject_hyperparams`: optax keeps the hyperparameters, and the optimizer stays a `Link`."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from sgdx import _trees
from sgdx._trees import Path, PyTree, Static
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.links.foreign import as_link
from sgdx.ports.optax.widening import Reshaping

P = ParamSpec("P")


class Call(NamedTuple):
    """The arguments of `inject_hyperparams`, and those of the function that it returns."""

    factory: Callable[..., Any]
    static_args: tuple[str, ...]
    dtype: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def keeper(self, weights: PyTree) -> optax.GradientTransformationExtraArgs:
        """optax's wrapper around a stand-in, whose first state and updates are its arguments."""

        @functools.wraps(self.factory)
        def stand_in(**arguments: Any) -> optax.GradientTransformation:
            return optax.GradientTransformation(
                lambda params: arguments, lambda updates, state, params=None: (arguments, None)
            )

        dtypes = [_trees.dtype_of(w) for w in jax.tree.leaves(weights) if _trees.is_trainable(w)]
        dtype = _trees.promoted(jnp.float32, *([self.dtype] if self.dtype else dtypes))
        wrap = optax.inject_hyperparams(stand_in, self.static_args, jnp.finfo(dtype).dtype)
        return wrap(*self.args, **self.kwargs)

    def first(self, weights: PyTree) -> Any:
        """The first state, with the factory's arguments as its `inner_state`."""
        with jax.numpy_dtype_promotion("standard"):
            return self.keeper(weights).init(None)

    def link(self, arguments: dict[str, Any]) -> Link:
        parameters = inspect.signature(self.factory)
        bound = inspect.BoundArguments(parameters, arguments)  # type: ignore[arg-type]
        return as_link(self.factory(*bound.args, **bound.kwargs))


class Injected(Link):
    settings: Static

    @functools.cached_property
    def _first_link(self) -> Link:
        call = self.settings.value
        return call.link(call.first(None).inner_state)

    @property
    def rounds(self) -> bool:
        return self._first_link.rounds

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        return self._first_link.frozen(params, unread)

    def start(self, params: PyTree) -> Any:
        call = self.settings.value
        first = call.first(params)
        # Copies, or donating the state would delete an array that the user passed.
        hyperparams = jax.tree.map(jnp.array, first.hyperparams)
        inner_state = call.link(first.inner_state).start(params)
        return first._replace(hyperparams=hyperparams, inner_state=inner_state)

    def apply(self, flow: Flow, state: Any) -> Finish:
        if not isinstance(state, optax.InjectStatefulHyperparamsState):
            raise TypeError(
                f"state must be what init returned, not {type(state).__name__}. "
                "sgdx.convert_state takes over another state"
            )
        call, before = self.settings.value, state._replace(inner_state=None)
        keeper = call.keeper([leaf.given for leaf in flow.leaves])
        with jax.numpy_dtype_promotion("standard"):
            arguments, after = keeper.update(None, before, **flow.keywords)
        finish = call.link(arguments).apply(flow, state.inner_state)
        after = flow.unless_skipped(after, before)
        return lambda: after._replace(inner_state=finish())

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        call = self.settings.value
        link = call.link(call.first(params).inner_state | state.hyperparams)
        return link.evaluate(state.inner_state, params, found)


def inject_hyperparams(
    inner_factory: Callable[P, Any],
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
    static = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    dtype = None if hyperparam_dtype is None else jnp.dtype(hyperparam_dtype).name
    theirs = optax.inject_hyperparams(inner_factory, static, hyperparam_dtype)

    @functools.wraps(inner_factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> Link:
        link = Injected(Static(Call(inner_factory, static, dtype, args, kwargs)))
        inner = link._first_link
        if isinstance(inner, Reshaping):
            return type(inner)(Static(theirs(*args, **kwargs)))
        return link

    return build
