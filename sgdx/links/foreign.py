"""Any optax transformation as a link. It sees float32 weights, and so keeps float32 state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sgdx import _trees
from sgdx._optax import contrib
from sgdx._trees import Path, PyTree, Static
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

    def apply(self, flow: Flow, state: Any) -> Finish:
        transformation = self.settings.value
        flow.require_whole("an optax link")
        flow.thaw()
        if not isinstance(transformation, optax.MultiSteps):
            transformation = optax.with_extra_args_support(transformation)
        given = [
            jnp.zeros_like(leaf.w, leaf.dtype) if x is None and leaf.w is not None else x
            for leaf, x in zip(flow.leaves, flow.updates(), strict=True)
        ]

        def update() -> Any:
            # optax's own arithmetic mixes types and ranks.
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                updates = flow.treedef.unflatten(given)
                return transformation.update(updates, state, widened(flow.params), **flow.keywords)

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

    def evaluate(self, state: Any, params: PyTree) -> PyTree:
        if any(isinstance(x, IterateState | AverageState) for x in records(state)):
            raise ValueError(
                "the weights to evaluate are hidden inside an optax chain or wrapper, which has no "
                "eval_params; write sgdx.chain, sgdx.partition, sgdx.MultiSteps or "
                "sgdx.apply_if_finite"
            )
        for own in records(state):
            if isinstance(own, contrib.ScheduleFreeState):
                leaves, treedef = _trees.flatten(params)
                with jax.numpy_dtype_promotion("standard"):
                    found = contrib.schedule_free_eval_params(own, widened(params))
                pairs = zip(leaves, _trees.flatten(found)[0], strict=True)
                params = treedef.unflatten(
                    [w if x is None else x.astype(_trees.dtype_of(w)) for w, x in pairs]
                )
        return params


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
