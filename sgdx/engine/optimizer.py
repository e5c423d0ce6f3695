"""`Optimizer`: the link that runs a rule."""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgdx import _checks, _trees
from sgdx._trees import PyTree, promoted
from sgdx.engine import matrices, norms, scalars
from sgdx.engine.dependence import Effect
from sgdx.engine.evaluation import Evaluation, Iterate
from sgdx.engine.flow import Flow
from sgdx.engine.leaf import Leaf, StageFunction, Stored
from sgdx.engine.link import Finish, Link
from sgdx.engine.rule_on_leaf import advance, decoded, iterate
from sgdx.engine.scalars import as_float, value_at
from sgdx.engine.settings import Settings, mask_by_leaf
from sgdx.kernel.fuse import Arrays
from sgdx.rules.rule import Rule
from sgdx.state.format import IterateState, State


class Origin(NamedTuple):
    """A first state, and what it was made from."""

    state: State
    settings: Settings
    params: PyTree


_origins: ContextVar[dict[int, Origin] | None] = ContextVar("origins", default=None)
_AS_GIVEN = Rule(lambda step, s: step)


def init_with_origins(optimizer: Any, params: PyTree) -> tuple[Any, dict[int, Origin]]:
    """`optimizer.init(params)`, and by `id` the origin of each `State` in it.

    optax's wrappers hide what they wrap, so this is the only way to learn whose a state is.
    """
    origins: dict[int, Origin] = {}
    token = _origins.set(origins)
    try:
        return optimizer.init(params), origins
    finally:
        _origins.reset(token)


class Direction(Link):
    """A rule's direction alone, for the middle of a chain. `moments` reads its state."""

    settings: Settings
    tallies: ClassVar[tuple[str, ...]] = ()

    def changed(self, **settings: Any) -> Self:
        return type(self)(self.settings._replace(**settings))

    def start(self, params: PyTree) -> State:
        settings, count = self.settings, jnp.zeros((), jnp.int32)
        leaves, treedef = _trees.flatten(params)
        pairs = zip(_trees.paths(treedef), leaves, strict=True)
        stored = [
            settings.first_moments(w, path) if _trees.is_trainable(w) else {} for path, w in pairs
        ]
        keys = dict.fromkeys(
            [*settings.layout(np.dtype("float32")), *(k for x in stored for k in x)]
        )
        moments = {key: treedef.unflatten([x.get(key) for x in stored]) for key in keys}
        # Orbax refuses empty arrays.
        own = (max(len(leaves), 1),) if settings.counts_each_leaf else ()
        products = len(scalars.with_products(settings.rule, settings.hyperparameters))
        plateau = settings.plateau and settings.plateau.start()
        rate = settings.rate(count, plateau)
        allowed = _checks.FINITE if settings.may_ascend else _checks.NON_NEGATIVE
        _checks.check_numbers(allowed, **{} if rate is None else {"learning_rate": rate})
        dtypes = [_trees.dtype_of(w) for w in leaves if _trees.is_trainable(w)]
        state = (IterateState if settings.rule.iterate else settings.state_type)(
            count=count,
            moments=settings.as_stored(moments),
            log_products=jnp.zeros((products, 2, *own)) if products else None,
            # A copy, or donating the state would delete a rate that the user passed as an array.
            last_rate=None if rate is None else jnp.copy(rate),
            plateau=plateau,
            narrowest=jnp.zeros((), next(filter(_trees.is_16_bit, dtypes), jnp.float32)),
            missed=jnp.zeros(own, jnp.int32) if own else None,
            tallies={name: jnp.zeros(()) for name in self.tallies} or None,
        )
        if (origins := _origins.get()) is not None:
            origins[id(state)] = Origin(state, settings, params)
        return state

    def like_weights(self, state: Any) -> PyTree:
        trees = self.settings.moment_trees(state)
        alike = [tree for name, tree in trees.items() if name not in self.settings.rule.shapes]
        return (
            alike[0] if alike and len(trees) <= len(self.settings.layout(np.dtype("f"))) else None
        )

    def apply(self, flow: Flow, state: State) -> Finish:
        settings = self.settings
        trees = settings.moment_trees(state)
        stored = flow.split(trees)
        flow.thaw()
        for leaf in flow.moving:
            self._check(leaf, stored[leaf.position])
        if settings.rule.shapes or settings.rule.scope == "matrix":
            flow.require_unsplit(settings.rule.name)
        values, after = self._scalars(flow, state)
        if settings.rule.scope == "matrix":
            self._on_matrices(flow, values, stored)
        elif settings.rule.takes("norm_of") and not settings.rule.shapes:
            flow.require_whole(settings.rule.name)
            flow.add(*norms.measured(flow, self._stage(settings.rule), values, stored), stored)
        else:
            flow.add(self._stage(settings.rule), values, stored if trees else None)
        after = flow.unless_skipped(after._replace(moments={}), state._replace(moments={}))

        def finish() -> State:
            moments = {name: flow.join(stored, name) for name in trees}
            return after._replace(moments=settings.as_stored(moments))

        return finish

    def _stage(self, rule: Rule) -> StageFunction:
        switches = scalars.switches(self.settings.hyperparameters)
        return functools.partial(advance, rule, switches, self.settings.mask is not None)

    def _on_matrices(self, flow: Flow, values: dict[str, Any], stored: Stored) -> None:
        """Runs the rule now. Its decay is elementwise, so that waits for the write."""
        settings, rule = self.settings, self.settings.rule
        for leaf in flow.moving:
            if leaf.ids is not None:
                raise ValueError(
                    f"rows= needs a rule that treats each element alone, but {rule.name} treats "
                    f"{_trees.name(leaf.path)} as a matrix. If it is a table, leave it to AdamW "
                    'with plan={its path: "adamw"}'
                )
        if "weight_decay" in values and not rule.takes("weight_decay"):
            later = {name: values[name] for name in ("count", "lr", "weight_decay")}
            values = {name: x for name, x in values.items() if name != "weight_decay"}
        else:
            later = {}
        axes = {leaf.position: settings.matrix(leaf.path, leaf.x.shape) for leaf in flow.moving}
        matrices.run(flow, self._stage(rule), values, stored, axes, rule.shapes, rule.takes("w"))
        if later:
            flow.add(self._stage(_AS_GIVEN), later)

    def _scalars(self, flow: Flow, state: State) -> tuple[dict[str, Any], State]:
        """What the rule is given at this step, and the state with its scalars moved on."""
        settings, count = self.settings, state.count.astype(jnp.int32)
        own = (
            count
            if state.missed is None
            else count - jnp.minimum(state.missed.astype(jnp.int32), count)
        )
        values, log_products = scalars.evaluate(
            settings.rule, settings.hyperparameters, count, own, state.log_products
        )
        if state.missed is not None and flow.leaves:
            idle = np.array([leaf.x is None for leaf in flow.leaves])
            values = jax.tree.map(lambda x: flow.by_leaf(x) if x.ndim else x, values)
            state = state._replace(missed=count - own + idle.astype(np.int32))
            if log_products is not None and state.log_products is not None:
                log_products = jnp.where(idle[None, None], state.log_products, log_products)
        plateau = settings.plateau and settings.plateau.observe(state.plateau, flow.keywords)
        rate = settings.rate(count, plateau)
        values |= {"count": count, "lr": as_float(-1) if rate is None else rate}
        if settings.multipliers is not None:
            values["lr"] *= flow.by_leaf(settings.multipliers_by_leaf(flow.params))
        if settings.weight_decay is not None:
            decay = value_at(settings.weight_decay, count, "weight_decay")
            if settings.mask is not None:
                decay = jnp.where(flow.by_leaf(mask_by_leaf(settings.mask, flow.params)), decay, 0)
            values["weight_decay"] = decay
        for name, mask in (settings.masks or {}).items():
            values[name] = as_float(flow.by_leaf(mask_by_leaf(mask, flow.params)))
        count = optax.safe_increment(count)
        return values, state._replace(
            count=count, log_products=log_products, last_rate=rate, plateau=plateau
        )

    def _check(self, leaf: Leaf, stored: Arrays) -> None:
        settings, rule, where = self.settings, self.settings.rule, _trees.name(leaf.path)
        if leaf.w is None:
            if rule.moments and not stored:
                leaf.x = None
                return
            only_decays = rule.takes("weight_decay") and not rule.takes("norm_of")
            if settings.weight_decay is not None or (rule.takes("w") and not only_decays):
                reason = rule.name if settings.weight_decay is None else "weight_decay"
                raise ValueError(f"{reason} needs the weights: call update(grads, state, params)")
            floats = [x.dtype for x in stored.values() if _trees.is_trainable(x)]
            signed = [
                x for name, x in stored.items() if rule.moments.get(name) not in ("square", "peak")
            ]
            if leaf.dtype.kind == "c" and any(x.dtype.kind != "c" for x in signed):
                raise TypeError(f"the gradient at {where} is complex, but the weight is real")
            leaf.dtype = promoted(leaf.dtype, *floats)
        settings.check_stored(
            stored, leaf.x if leaf.w is None else leaf.w, leaf.path, leaf.w is not None
        )

    def evaluate(self, state: State, params: PyTree, found: Evaluation) -> Evaluation:
        return found.after(params, Effect.REMEMBERED)

    def moments(self, state: State) -> dict[str, PyTree]:
        """The moments by name, as trees in float32 or wider, however they are stored."""
        rule, trees = self.settings.rule, self.settings.moment_trees(state)
        if not trees:
            return {}
        treedef = _trees.flatten(next(iter(trees.values())))[1]
        found = [decoded(rule, stored) for stored in _by_leaf(trees, treedef)]
        return {name: treedef.unflatten([x.get(name) for x in found]) for name in rule.moments}


class Optimizer(Direction):
    """A rule with its learning rate: a `Link` whose updates are steps. Its state is a `State`."""

    # What a later link may do to the steps. A look-ahead is part of one step, so it clips like one.
    iterate_allows: ClassVar[Effect] = Effect.CHANGED

    @property
    def rounds(self) -> bool:
        return True

    def evaluate(self, state: State, params: PyTree, found: Evaluation) -> Evaluation:
        found = super().evaluate(state, params, found)
        settings, trees = self.settings, self.settings.moment_trees(state)
        if settings.rule.iterate is None:
            return found
        count = state.count.astype(jnp.int32)
        values, _ = scalars.evaluate(
            settings.rule, settings.hyperparameters, count, count, state.log_products
        )
        switches = tuple(scalars.switches(settings.hyperparameters).items())
        leaves, treedef = _trees.flatten(params)
        iterates = {}
        for path, w, stored in zip(
            _trees.paths(treedef), leaves, _by_leaf(trees, treedef), strict=True
        ):
            if stored or (not trees and _trees.is_trainable(w)):
                point = iterate(settings.rule, switches, w, stored, values)
                iterates[path] = Iterate(point, self.iterate_allows, settings.rule.name)
        return found.with_iterates(iterates)


def _by_leaf(trees: Mapping[str, PyTree], treedef: Any) -> list[Arrays]:
    columns = {name: _trees.align(tree, treedef, "state", "params") for name, tree in trees.items()}
    return [
        {name: column[i] for name, column in columns.items() if column[i] is not None}
        for i in range(treedef.num_leaves)
    ]
