"""`Link`: an optax transformation whose work can join that of its neighbours in one pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import numpy as np
import optax

from sgdx import _trees
from sgdx._trees import Frame, Path, PyTree, Static
from sgdx.engine import counting, guard, inputs
from sgdx.engine.dependence import Effect
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.flow import Flow
from sgdx.engine.leaf import Ending
from sgdx.engine.rows import ids_by_leaf
from sgdx.kernel import support
from sgdx.state.format import State, records

# Gives a link's new state, once the flow has been written.
Finish: TypeAlias = Callable[[], Any]


class Link(optax.GradientTransformationExtraArgs):
    """An `optax.GradientTransformationExtraArgs` that also has `step` and `eval_params`.

    `init(params)` gives a state, and `update(grads, state, params)` gives `(updates, state)` for
    `apply_updates`. Keywords meant for other links are ignored. Outside `jit`, `update` and
    `step` compile themselves. Links with equal settings are equal, and can be pickled.
    """

    settings: Any

    def __new__(cls, settings: Any = None) -> Self:
        # A tuple's items are fixed before it exists, so they find it through the closure.
        def init(params: PyTree) -> Any:
            """The state before the first step."""
            return self._init(params)

        def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
            """`(updates, state)`, where the updates are for `optax.apply_updates`."""
            return self._update(updates, state, params, extra_args)

        self = tuple.__new__(cls, (init, update))
        self.settings = settings
        return self

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    # What a subclass defines.

    def start(self, params: PyTree) -> Any:
        """The link's own first state."""
        raise NotImplementedError

    def apply(self, flow: Flow, state: Any) -> Finish:
        """Add the link's work to the flow."""
        raise NotImplementedError

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        """What earlier links have found of the weights to evaluate, and this link's part.

        By default the link is taken to change each update with no memory of others, as a clip does.
        """

        def change(offsets: PyTree) -> PyTree:
            return self._advance(offsets, state, params, None, {}, "direction")[1]

        return found if self.only_watches else found.after(params, Effect.CHANGED, change)

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        """The leaves that it never moves; with `unread`, those whose gradients it never reads."""
        return set()

    @property
    def rounds(self) -> bool:
        """Whether its updates are steps to add to the weights, not directions for another link."""
        return False

    @property
    def only_watches(self) -> bool:
        """Whether it hands on the updates as they came, but for rounding."""
        return False

    def like_weights(self, state: Any) -> PyTree:
        """A tree in the state that tells the weights' structure, if there is one."""
        return None

    # What users call.

    def step(
        self, grads: PyTree, state: Any, params: PyTree, *, rows: PyTree = None, **extra_args: Any
    ) -> tuple[Any, PyTree]:
        """`update` and `optax.apply_updates` in one pass.

        Args:
            grads: the gradients; None leaves a weight as it is.
            state: from `init` or the last step.
            params: the weights.
            rows: an array of ids at the place of each table whose gradient has one row per id.
            extra_args: for the links that want them, such as the plateau rule's `value=`.

        Returns:
            `(state, params)`, in the order in which they went in. Donation pairs buffers by order.

        >>> opt = sgdx.sgd(0.5)
        >>> params = {"table": jnp.zeros((3, 1))}
        >>> grads, rows = {"table": jnp.ones((2, 1))}, {"table": jnp.array([2, 2])}
        >>> state, params = opt.step(grads, opt.init(params), params, rows=rows)
        >>> params["table"].tolist()
        [[0.0], [0.0], [-1.0]]
        """
        if params is None:
            raise ValueError("step needs the weights: call step(grads, state, params)")
        return self._advance(grads, state, params, rows, extra_args, "weight")

    def eval_params(self, state: Any, params: PyTree) -> PyTree:
        """The weights to evaluate: their average, Nesterov's true iterate, or else `params`."""
        return self.evaluate(counting.detach(state)[0], params, Evaluation({}, {})).weights(params)

    def _init(self, params: PyTree) -> Any:
        state = self.start(params)
        return counting.with_counter(state) if self.rounds else state

    def _update(self, grads: PyTree, state: Any, params: PyTree, keywords: dict[str, Any]) -> Any:
        if keywords.pop("rows", None) is not None:
            raise ValueError(
                "rows= works with opt.step only, since an update is as large as its table. "
                "sgdx.chain has step"
            )
        has_16_bits = params is None and _has_16_bit_weights(grads, state)
        if has_16_bits and self.rounds:
            raise ValueError(
                "rounding a 16-bit update needs the weights: call update(grads, state, params)"
            )
        ending: Ending = "update" if self.rounds else "direction"

        def update(unrounded: frozenset[Path]) -> tuple[PyTree, Any]:
            return self._advance(grads, state, params, None, keywords, ending, unrounded)[::-1]

        return guard.guarded(self, update, grads, state, params, has_16_bits)

    def _advance(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree,
        rows: PyTree,
        keywords: Any,
        ending: Ending,
        unrounded: frozenset[Path] = frozenset(),
    ) -> tuple[Any, PyTree]:
        if isinstance(params, State):
            raise TypeError(
                "params is an optimizer's state; the arguments are (grads, state, params)"
            )
        reference = self.like_weights(state) if params is None else params
        leaves, treedef = _trees.flatten(grads if reference is None else reference)
        given = _trees.align(grads, treedef, "grads", "state" if params is None else "params")
        used = inputs.gradients(given, leaves, treedef, has_weights=params is not None)
        ids = None if rows is None else ids_by_leaf(rows, leaves, treedef)
        own_frame, own_numbers = self._frame
        # A function may read anything, so what was traced with it cannot be used again.
        functions = {name for name, x in keywords.items() if any(map(callable, jax.tree.leaves(x)))}
        passes_on = any(isinstance(x, Static) for x in own_frame.others.value.values())
        keywords = {
            k: _traceable(x) for k, x in keywords.items() if passes_on or k not in functions
        }
        frame, numbers = Frame.of((params, keywords))
        compile_step = _compiled.__wrapped__ if functions and passes_on else _compiled
        step = compile_step(
            own_frame, frame, treedef, ending, unrounded, support.copies_weights(used)
        )
        state, outputs = step(own_numbers, numbers, used, state, ids)
        for i, x in enumerate(leaves):
            if outputs[i] is None and ending == "weight":
                outputs[i] = x
            elif outputs[i] is None:
                like = given[i] if x is None and params is None else x
                outputs[i] = _trees.zero_update(like, is_weight=params is not None)
        return state, treedef.unflatten(outputs)

    @functools.cached_property
    def _frame(self) -> tuple[Frame, list[Any]]:
        return Frame.of(_opened(self))

    @functools.cached_property
    def _identity(self) -> Static:
        return Static(_opened(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Link) and self._identity == other._identity

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self.settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.settings})"

    def _replace(self, **functions: Any) -> optax.GradientTransformationExtraArgs:  # type: ignore[override]
        """With another `init` or `update` it is a plain optax transformation."""
        return optax.GradientTransformationExtraArgs(*self)._replace(**functions)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Opened:
    """A link as a tree, so that the numbers in its settings can be traced."""

    kind: type[Link] = dataclasses.field(metadata={"static": True})
    settings: Any


def _opened(tree: Any) -> Any:
    def one(x: Any) -> Any:
        return _Opened(type(x), _opened(x.settings)) if isinstance(x, Link) else x

    return jax.tree.map(one, tree, is_leaf=lambda x: isinstance(x, Link))


def _closed(tree: Any) -> Any:
    def one(x: Any) -> Any:
        return _rebuilt(x.kind, _closed(x.settings)) if isinstance(x, _Opened) else x

    return jax.tree.map(one, tree, is_leaf=lambda x: isinstance(x, _Opened))


def _rebuilt(kind: type[Link], settings: Any) -> Link:
    return Link.__new__(kind, settings)


def _has_16_bit_weights(grads: PyTree, state: Any) -> bool:
    """The state of optax's own links does not tell, so with only those the gradients must."""
    known = [x.narrowest for x in records(state) if isinstance(x, State)]
    return any(_trees.is_16_bit(getattr(x, "dtype", None)) for x in known or jax.tree.leaves(grads))


def _traceable(keyword: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x) if type(x) is int else x, keyword)


# Bounded, since an optimizer with a newly made schedule is a new key each time.
@functools.lru_cache(maxsize=32)
def _compiled(
    own_frame: Frame,
    frame: Frame,
    treedef: Any,
    ending: Ending,
    unrounded: frozenset[Path],
    adds_apart: bool,
) -> Any:
    @jax.jit
    def sgdx_step(own_numbers: Any, numbers: Any, grads: Any, state: Any, ids: Any) -> Any:
        link: Link = _closed(own_frame.fill(own_numbers))
        params, keywords = frame.fill(numbers)
        leaves = inputs.leaves(treedef, grads, params, ids)
        flow = Flow(treedef, leaves, params, keywords, counting.noise_key(state))
        own_state, restore_counter = counting.detach(state)
        finish = link.apply(flow, own_state)
        if ending != "direction":
            inputs.check_writable(flow.moving)
        outputs = flow.write(ending, unrounded, adds_apart)
        return restore_counter(finish()), outputs

    return sgdx_step
