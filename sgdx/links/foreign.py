"""Any optax transformation as a link. It sees float32 weights, and so keeps float32 state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sgdx import _trees
from sgdx._optax import contrib
from sgdx._trees import Path, PyTree, Static
from sgdx.engine.dependence import Effect, TracedUpdate
from sgdx.engine.evaluation import Evaluation, Iterate
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.links.averaging import AverageState
from sgdx.state.format import IterateState, records, zeros_like


def as_link(transformation: Any) -> Link:
    if isinstance(transformation, Link):
        return transformation
    if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"a link must have init and update, as sgdx.adam(1e-3) has; got {transformation!r:.80}"
        )
    if getattr(transformation.update, "__code__", None) is optax.set_to_zero().update.__code__:
        return Frozen()
    return Foreign(Static(transformation))


def widened(params: PyTree) -> PyTree:
    """The weights in float32 or wider, with None for the leaves that are not trained."""

    def widen(w: Any) -> Any:
        if not _trees.is_trainable(w):
            return None
        if _trees.dtype_of(w).itemsize > 2:
            return w
        return (
            w.astype(jnp.float32) if hasattr(w, "astype") else zeros_like(w, jnp.dtype("float32"))
        )

    return jax.tree.map(widen, params)


class Foreign(Link):
    settings: Static

    @property
    def rounds(self) -> bool:
        return True

    def start(self, params: PyTree) -> Any:
        return self.settings.value.init(widened(params))

    def _run(self, updates: PyTree, state: Any, params: PyTree, keywords: dict[str, Any]) -> Any:
        transformation = self.settings.value
        if not isinstance(transformation, optax.MultiSteps):
            transformation = optax.with_extra_args_support(transformation)
        # optax's own arithmetic mixes types and ranks.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return transformation.update(updates, state, widened(params), **keywords)

    def apply(self, flow: Flow, state: Any) -> Finish:
        flow.require_whole("an optax link")
        flow.thaw()
        given = [
            jnp.zeros_like(leaf.w, leaf.dtype) if x is None and leaf.w is not None else x
            for leaf, x in zip(flow.leaves, flow.updates(), strict=True)
        ]

        def update() -> Any:
            return self._run(flow.treedef.unflatten(given), state, flow.params, flow.keywords)

        updates, new_state = update() if flow.when is None else _if(flow.when, update, state)
        found = _trees.align(updates, flow.treedef, "the updates of an optax link", "params")
        for leaf, x in zip(flow.leaves, found, strict=True):
            if leaf.x is not None and x is not None and x.shape != leaf.x.shape:
                raise ValueError(
                    f"an optax link gave an update of shape {x.shape} at {_trees.name(leaf.path)}, "
                    f"where the weight has shape {leaf.x.shape}"
                )
            leaf.x = None if leaf.x is None else x
        return lambda: new_state

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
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

    def _after_iterates(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        def update(updates: PyTree, state: Any) -> Any:
            # optax's plateau rule needs a metric, and cuts no rate for one that has improved.
            return self._run(updates, state, params, {"value": jnp.float32(-jnp.inf)})

        def change(offsets: PyTree) -> PyTree:
            # What the link adds whatever the step, such as a weight decay, is no part of an offset.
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


def _if(condition: Any, update: Any, state: Any) -> Any:
    """`update()`, or else zeros and the old state."""

    def run() -> Any:
        updates, new = update()
        return updates, jax.tree.map(
            lambda x, old: jnp.asarray(x, jnp.result_type(old)), new, state
        )

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run)[0])
    return jax.lax.cond(condition, run, lambda: (zeros, state))


class Frozen(Link):
    """`optax.set_to_zero`, without the zeros: the weights are neither read nor written."""

    def start(self, params: PyTree) -> Any:
        return optax.EmptyState()

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        return set(_trees.by_path(params))

    def apply(self, flow: Flow, state: Any) -> Finish:
        flow.freeze()
        return lambda: state

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        return found.after(params, Effect.UNRELATED, optax.tree.zeros_like)
