"""`Link`: an optax transformation whose work can join that of its neighbours in one pass."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
import optax
from jax import Array

from sgdx import _trees
from sgdx._static import Frame
from sgdx._trees import Path, PyTree, TreeDef
from sgdx.engine import counting, deferral, guard, inputs
from sgdx.engine.dependence import Effect
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.rows import ids_by_leaf
from sgdx.engine.settings import Settings, from_frame
from sgdx.engine.updates import Updates
from sgdx.engine.write import Output, write
from sgdx.kernel import support
from sgdx.state.format import State, records
from sgdx.state.rounding import Seeds, salts
from sgdx.state.shardings import on_mesh_of


class Link(Settings, optax.GradientTransformationExtraArgs):
    """An `optax.GradientTransformationExtraArgs` that also has `step` and `eval_params`.

    `init(params)` gives a state, and `update(grads, state, params)` gives `(updates, state)` for
    `apply_updates`. Keywords meant for other links are ignored. Outside `jit`, `update` and
    `step` compile themselves, but call your own functions as Python at each step. Links with equal
    settings are equal, and can be pickled.
    """

    # Whether its updates depend on no earlier ones, as a clip's do.
    is_memoryless: ClassVar[bool] = False
    # If True, a step counter is added to a state that has none, even with float32 weights.
    always_counts: ClassVar[bool] = True
    # If False, `update` ignores a `params` that is not shaped like the gradients, as optax would.
    reads_weights: ClassVar[bool] = True

    def __new__(cls, *settings: object, **named_settings: object) -> Self:
        if named_settings.keys() == {"init", "update"}:
            # Linen rebuilds a module's attributes that are named tuples.
            return optax.GradientTransformationExtraArgs(**named_settings)

        # `init` and `update` are the tuple's items, so they are built first and close over `self`.
        def init(params: PyTree) -> Any:
            """The state before the first step."""
            with on_mesh_of(params):
                return self._init(params)

        def update(
            updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
        ) -> tuple[Any, Any]:
            """`(updates, state)`, where the updates are for `optax.apply_updates`."""
            return self._update(updates, state, params, extra_args)

        self = tuple.__new__(cls, (init, update))
        return self

    # What every link defines.

    def first_state(self, params: PyTree) -> Any:
        """The link's own state before the first step."""
        raise NotImplementedError

    def apply(self, updates: Updates, state: Any) -> tuple[Updates, Any]:
        """The updates with the link's work added, and its new state."""
        raise NotImplementedError

    # What a link may redefine.

    @property
    def rounds(self) -> bool:
        """Whether its updates are steps to add to the weights, not directions for another link."""
        return any(link.rounds for link in self.children)

    @property
    def keeps_moments(self) -> bool:
        """Whether it holds moments that it rounds stochastically if they are 16-bit."""
        return any(link.keeps_moments for link in self.children)

    @property
    def keeps_updates(self) -> bool:
        """Whether it returns the updates unchanged, apart from rounding."""
        return False

    @property
    def calls_keywords(self) -> bool:
        """Whether it may call a function that it gets as a keyword, as a line search does."""
        return any(link.calls_keywords for link in self.children)

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        """This link's part in `eval_params`, given what the links before it have found.

        By default the link is taken to remember earlier updates, which makes an iterate unknown.
        """

        def change(offsets: PyTree) -> PyTree:
            return self._run(offsets, state, params, None, {}, Output.DIRECTIONS)[1]

        if self.keeps_updates:
            return found
        if self.is_memoryless:
            return found.after(params, Effect.CHANGED, change)
        return found.after(params, Effect.REMEMBERED)

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        """The leaves that it never moves; with `unread`, those whose gradients it never reads."""
        return set()

    def like_weights(self, state: Any) -> PyTree:
        """A tree in the state that is shaped like the weights, or None."""
        return None

    def prepare(
        self, grads: PyTree, state: PyTree, params: PyTree, keywords: Mapping[str, object]
    ) -> tuple[Any, Any]:
        """Change the gradients before they are matched to the weights. Only the outermost may."""
        return grads, state

    # What users call.

    def step(
        self,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        *,
        rows: PyTree = None,
        **extra_args: object,
    ) -> tuple[Any, Any]:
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
        return self._run(grads, state, params, rows, extra_args, Output.WEIGHTS)

    def eval_params(self, state: PyTree, params: PyTree) -> Any:
        """The weights to evaluate: their average, Nesterov's true iterate, or else `params`."""
        return self.evaluate(counting.split(state)[0], params, Evaluation({}, {})).weights(params)

    def _init(self, params: PyTree) -> Any:
        state = self.first_state(params)
        is_needed = (self.rounds and self.always_counts) or self._rounds_16_bits(params)
        return counting.joined(state, counting.first_counter(state) if is_needed else None)

    def _rounds_16_bits(self, params: PyTree) -> bool:
        return (self.rounds or self.keeps_moments) and _trees.has_16_bits(params)

    def _update(
        self, grads: PyTree, state: PyTree, params: PyTree, keywords: dict[str, object]
    ) -> tuple[Any, Any]:
        if keywords.pop("rows", None) is not None:
            raise ValueError(
                "rows= works with opt.step only, since an update is as large as its table. "
                "sgdx.chain has step"
            )
        if not self.reads_weights and _shapes(params) != _shapes(grads):
            params = None
        has_16_bits = params is None and self._implies_16_bit_weights(grads, state)
        if has_16_bits and self.rounds:
            raise ValueError(
                "rounding a 16-bit update needs the weights: call update(grads, state, params)"
            )
        output = Output.UPDATES if self.rounds else Output.DIRECTIONS

        def update(unrounded: frozenset[Path]) -> tuple[PyTree, PyTree]:
            new_state, updates = self._run(grads, state, params, None, keywords, output, unrounded)
            return updates, new_state

        return guard.guarded(self, update, grads, state, params, has_16_bits)

    def _implies_16_bit_weights(self, grads: PyTree, state: PyTree) -> bool:
        """Whether the weights seem to be 16-bit, by the best evidence that there is."""
        own, counter = counting.split(state)
        if known := [x.narrowest for x in records(own) if isinstance(x, State)]:
            return _trees.has_16_bits(known)
        if not self.always_counts and counting.first_counter(own) is not None:
            return counter is not None
        like = self.like_weights(own)
        return _trees.has_16_bits(grads if like is None else like)

    def _run(
        self,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        rows: PyTree,
        keywords: Mapping[str, object],
        output: Output,
        unrounded: frozenset[Path] = frozenset(),
    ) -> tuple[Any, Any]:
        """The new state and the outputs. This part lines up the trees, and is never compiled."""
        if isinstance(params, State):
            raise TypeError(
                "params is an optimizer's state; the arguments are (grads, state, params)"
            )
        state, counter = counting.split(state)
        grads, state = self.prepare(grads, state, params, keywords)
        reference = self.like_weights(state) if params is None else params
        leaves, treedef = _trees.flatten(grads if reference is None else reference)
        given = _trees.align(grads, treedef, "grads", "state" if params is None else "params")
        used = inputs.gradients(given, leaves, treedef, has_weights=params is not None)
        ids = None if rows is None else ids_by_leaf(rows, leaves, treedef)
        step = _Step(treedef, output, unrounded, support.copies_weights(used))
        numbers = {k: x for k, x in keywords.items() if not any(map(callable, jax.tree.leaves(x)))}
        # Such code may read anything, so a trace that was made with it cannot be used again.
        calls_code = self.runs_user_code or (len(numbers) < len(keywords) and self.calls_keywords)
        if calls_code or deferral.current():
            used, counter, ids = jax.tree.map(inputs.as_array, (used, counter, ids))
            state = inputs.as_state(state)
            state, outputs = step.take(self, params, keywords, used, state, counter, ids)
        else:
            numbers = jax.tree.map(lambda x: np.asarray(x) if type(x) is int else x, numbers)
            (own_frame, settings), (frame, arguments) = self.frame, Frame.of((params, numbers))
            compiled = _compiled(step, own_frame, frame)
            with _Lent(own_frame) as lent:
                state, outputs = compiled(lent, settings, arguments, used, state, counter, ids)
        for i, x in enumerate(leaves):
            if outputs[i] is None and output is Output.WEIGHTS:
                outputs[i] = x
            elif outputs[i] is None and params is None:
                # A leaf that has no moments may be an integer, whatever its gradient's type.
                zero = 0.0 if _trees.is_trainable(x) else 0
                outputs[i] = _trees.zero_update(given[i] if x is None else x, zero)
            elif outputs[i] is None:
                outputs[i] = _trees.zero_update(x, None)
        return state, treedef.unflatten(outputs)

    def _replace(self, **functions: Any) -> optax.GradientTransformationExtraArgs:  # type: ignore[override]
        """With another `init` or `update` it is a plain optax transformation."""
        return optax.GradientTransformationExtraArgs(*self)._replace(**functions)


class _Step(NamedTuple):
    """What is static in a step, besides the link. The fields are as for `write`."""

    treedef: TreeDef
    output: Output
    unrounded: frozenset[Path]
    xla_adds: bool

    def take(
        self,
        link: Link,
        params: PyTree,
        keywords: Mapping[str, object],
        grads: list[Array | None],
        state: PyTree,
        counter: Array | None,
        ids: list[Array | None] | None,
    ) -> tuple[PyTree, list[Any]]:
        if counter is None and link._rounds_16_bits(params):
            # A run that optax began may have no count.
            counter = counting.first_counter(state)
        leaves = inputs.leaves(self.treedef, grads, params, ids)
        seeds = Seeds(counting.noise_key(state, counter), salts(leaf.path for leaf in leaves))
        updates, state = link.apply(Updates(self.treedef, leaves, params, keywords, seeds), state)
        state, outputs = write(updates, state, self.output, self.unrounded, self.xla_adds)
        counter = None if counter is None else counting.incremented(counter)
        return counting.joined(state, counter), outputs


@dataclasses.dataclass(unsafe_hash=True, repr=False)
class _Lent:
    """A static argument for one call. All are equal, and JAX's caches keep only an empty one."""

    frame: Frame = dataclasses.field(compare=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        del self.frame


@functools.lru_cache(maxsize=32)
def _compiled(step: _Step, own_frame: Frame, frame: Frame) -> Callable[..., Any]:
    # The link's frame is an argument too, so that a new shape is traced with the caller's own
    # closures. Those in the cache's key may have captured something that has since changed.
    @functools.partial(jax.jit, static_argnums=0)
    def sgdx_step(
        own: _Lent, settings: list[Array], arguments: list[Array], *operands: Any
    ) -> PyTree:
        params, keywords = frame.fill(arguments)
        return step.take(from_frame(own.frame, settings), params, keywords, *operands)

    return sgdx_step


def _shapes(tree: PyTree) -> dict[Path, object]:
    return {path: getattr(x, "shape", None) for path, x in _trees.by_path(tree).items()}
