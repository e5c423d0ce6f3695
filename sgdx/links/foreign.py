"""Any optax transformation as a link. It sees float32 weights, and so keeps float32 state."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx import _checks, _trees
from sgdx._optax import contrib, is_dropped
from sgdx._optax import optax as lenient
from sgdx._propagation import lying_like
from sgdx._trees import PyTree
from sgdx.engine.dependence import Effect, TracedUpdate
from sgdx.engine.evaluation import Evaluation, Iterate
from sgdx.engine.link import Link
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.links import simple
from sgdx.links.averaging import AverageState
from sgdx.state.format import IterateState, records, zeros_like


class Transformation(Protocol):
    """optax's interface."""

    @property
    def init(self) -> Callable[..., PyTree]: ...
    @property
    def update(self) -> Callable[..., tuple[PyTree, PyTree]]: ...


# The transformations that have a stage, each with an example of its arguments. One is known by the
# code of its `update`, whose closure holds the arguments under the same names.
_EXAMPLES: list[tuple[Callable[..., Transformation], dict[str, object], type[Link]]] = [
    (lenient.identity, {}, simple.Identity),
    (lenient.set_to_zero, {}, simple.Frozen),
    (lenient.scale, {"step_size": 1.0}, simple.Scale),
    (lenient.scale_by_schedule, {"step_size_fn": abs}, simple.Scale),
    (lenient.add_decayed_weights, {"weight_decay": 1.0}, simple.AddDecayedWeights),
]
_SIMPLE = {
    factory(**example).update.__code__: (kind, [*example])
    for factory, example, kind in _EXAMPLES
    if not is_dropped(factory)
}


def as_link(transformation: Transformation) -> Link:
    if isinstance(transformation, Link):
        return transformation
    if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"a link must have init and update, as sgdx.adam(1e-3) has; got {transformation!r:.80}"
        )
    update = transformation.update
    if inspect.isfunction(update) and update.__code__ in _SIMPLE:
        kind, names = _SIMPLE[update.__code__]
        cells = dict(zip(update.__code__.co_freevars, update.__closure__ or (), strict=True))
        settings = [cells[name].cell_contents for name in names if name in cells]
        if len(settings) == len(names) and all(map(is_scalar_or_schedule, settings)):
            return kind(*settings)
    return Foreign(transformation)


def is_scalar_or_schedule(x: object) -> bool:
    return _trees.is_function(x) or (_checks.is_real(x) and jnp.ndim(x) == 0)


def widened(params: PyTree) -> PyTree:
    """The weights in float32 or wider, with None for the leaves that are not trained."""

    def widen(w: Array) -> Array | None:
        if not _trees.is_trainable(w):
            return None
        if _trees.dtype_of(w).itemsize > 2:
            return w
        return (
            w.astype(jnp.float32) if hasattr(w, "astype") else zeros_like(w, jnp.dtype("float32"))
        )

    return jax.tree.map(widen, params)


class Foreign(Link):
    transformation: Transformation = static()

    def built(self) -> Transformation:
        """The transformation to run."""
        return self.transformation

    @property
    def rounds(self) -> bool:
        return True

    @property
    def calls_keywords(self) -> bool:
        return True

    def first_state(self, params: PyTree) -> PyTree:
        return self.built().init(widened(params))

    def their_update(
        self, updates: PyTree, state: PyTree, params: PyTree, keywords: Mapping[str, object]
    ) -> tuple[PyTree, PyTree]:
        """The transformation's own `update`, with weights and state in float32 or wider."""
        theirs: Any = self.built()
        if not isinstance(theirs, optax.MultiSteps):
            theirs = optax.with_extra_args_support(theirs)
        # optax's own arithmetic mixes types and ranks.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return theirs.update(updates, state, widened(params), **keywords)

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        updates.require_dense("an optax link")
        updates, arrays = updates.with_zeros().evaluated()
        given = updates.treedef.unflatten(
            jnp.zeros_like(leaf.w, leaf.dtype) if x is None and leaf.w is not None else x
            for leaf, x in zip(updates.leaves, arrays, strict=True)
        )
        state = self.widened_state(state, updates.params)
        update = functools.partial(
            self.their_update, given, state, updates.params, updates.keywords
        )
        new, state = _if(updates.when, update, given, state)
        found = _trees.align(new, updates.treedef, "the updates of an optax link", "params")
        return updates.replaced(found, "an optax link"), state

    def widened_state(self, state: PyTree, params: PyTree) -> PyTree:
        """A state that optax began on 16-bit weights, in the types that `first_state` gives."""
        if not (_trees.has_16_bits(params) and _trees.has_16_bits(state)):
            return state
        like = jax.eval_shape(lambda: self.first_state(params))
        if jax.tree.structure(like) != jax.tree.structure(state):  # type: ignore[operator]
            return state
        return jax.tree.map(
            lambda x, y: x.astype(y.dtype) if _trees.has_16_bits(x) else x, state, like
        )

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        if any(isinstance(x, IterateState | AverageState) for x in records(state)):
            raise ValueError(
                "the weights to evaluate are hidden inside an optax chain or wrapper, which has no "
                "eval_params; write sgdx.chain, sgdx.partition, sgdx.MultiSteps or "
                "sgdx.apply_if_finite"
            )
        if found.pending(params):
            found = self._after_iterates(state, params, found)
        for own in records(state):
            if isinstance(own, contrib.ScheduleFreeState):
                with jax.numpy_dtype_promotion("standard"):
                    points = _trees.by_path(contrib.schedule_free_eval_params(own, widened(params)))
                # Its z moves at the full rate, whatever a later link does to the weights' steps.
                found = found.with_iterates(
                    {
                        path: Iterate(x, Effect.KEPT, "schedule_free")
                        for path, x in points.items()
                        if x is not None
                    }
                )
        return found

    def _after_iterates(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        def update(updates: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
            # optax's plateau rule needs a metric. This one is an improvement, so it cuts no rate.
            return self.their_update(updates, state, params, {"value": jnp.float32(-jnp.inf)})

        def change(offsets: PyTree) -> PyTree:
            # Subtract what the link would add to a step of zero, such as a weight decay.
            moved, still = (update(x, state)[0] for x in (offsets, optax.tree.zeros_like(offsets)))
            return jax.tree.map(lambda x, y: jnp.where(jnp.isfinite(y), x - y, 0), moved, still)

        try:
            traced = TracedUpdate(update, found.offsets(params), state)
        except TypeError:
            # It needs other keywords, as a line search does.
            return found.after(params, Effect.REMEMBERED)
        effects, in_state = traced.effects(updates=found.pending(params))
        recalled = traced.effects(state={i for i, effect in enumerate(in_state) if effect})[0]
        effects |= {path: Effect.REMEMBERED for path, effect in recalled.items() if effect}
        return found.after(params, effects, change)


def _if(
    condition: Array | None, update: Callable[[], Any], given: Any, state: Any
) -> tuple[PyTree, PyTree]:
    """`update()` if the condition holds, and else zeros and the old state."""
    if not isinstance(condition, jax.core.Tracer):
        is_due = condition is None or condition
        return update() if is_due else (optax.tree.zeros_like(given), state)

    def run() -> tuple[PyTree, PyTree]:
        updates, new = update()
        return updates, jax.tree.map(lambda x, y: jnp.asarray(x, jnp.result_type(y)), new, state)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run)[0])
    updates, new = jax.lax.cond(condition, run, lambda: (zeros, state))
    if jax.tree.structure(updates) == jax.tree.structure(given):  # type: ignore[operator]
        updates = jax.tree.map(
            lambda x, y: lying_like(x, y) if x.shape == y.shape else y, given, updates
        )
    return updates, jax.tree.map(lying_like, state, new)
