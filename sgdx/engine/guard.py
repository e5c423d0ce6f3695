"""Refuses the chains and wrappers of optax that would lose a link's steps on 16-bit weights.

An update that is rounded for its weight is right only if it reaches `apply_updates` as it is. optax
tells a link nothing of its neighbours, so this reads the frames of the optax functions that are
calling it, and traces the other links of each chain to see what they do to each leaf. `guarded` is
the only way in, and `_local` is the only place that reads optax's variables.
"""

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.dependence import Effect, TracedUpdate, later_rounding, through
from sgdx.state.format import records

# These hand on the updates of what they wrap as they are, or else zeros.
_TRANSPARENT = {
    "MultiSteps",
    "apply_if_finite",
    "conditionally_mask",
    "conditionally_transform",
    "flatten",
    "inject_hyperparams",
    "masked",
    "partition",
    "process",
    "sam",
    "split_real_and_imaginary",
    "with_extra_args_support",
}
_CHAINS = ("chain", "named_chain")
# These call a user's function, which may hold a whole training step. They are not wrappers.
_HELPERS = ("optax.microbatching", "optax.perturbations", "optax.tree")
_REASONS = {
    "chain": "it changes the updates after the sgdx link, and nothing rounds the result. Write "
    "sgdx.chain in place of optax.chain",
    "named_chain": "it changes the updates after the sgdx link, and nothing rounds the result. "
    "Wrap it in sgdx.chain, as in sgdx.chain(optax.named_chain(...))",
    "flatten": "it hides them in a wider vector. Wrap it in sgdx.chain, or leave it out",
    "lookahead": "nothing rounds the slow weights. Write "
    "optax.chain(optax.lookahead(...), sgdx.round_stochastically())",
}

# Set while the guard traces other links, to what it is checking: "rounding", "moments" or
# "average". Links of sgdx then act as stand-ins. It is part of `jit`'s cache key, so such a trace
# is never run.
_probe = jax.make_user_context(None)

Effects: TypeAlias = dict[Path, Effect]
Update: TypeAlias = Callable[..., tuple[PyTree, PyTree]]


class Guarded(Protocol):
    """What the guard needs to know of a link."""

    @property
    def rounds(self) -> bool: ...
    @property
    def keeps_moments(self) -> bool: ...
    @property
    def keeps_updates(self) -> bool: ...


class _Caller(NamedTuple):
    """A running function of optax, and the name of the transformation that it belongs to."""

    name: str
    frame: FrameType


class _Chain(NamedTuple):
    """A running chain of optax: the links on each side of the one that is running, with states."""

    before: list[tuple[Update, PyTree]]
    after: list[tuple[Update, PyTree]]
    updates: PyTree
    params: PyTree
    keywords: dict[str, object]


class _UnknownOptaxError(RuntimeError):
    """A function of optax lacks a variable that the guard reads."""


def guarded(
    link: Guarded,
    update: Callable[[frozenset[Path]], tuple[PyTree, PyTree]],
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    has_16_bits: bool,
) -> tuple[PyTree, PyTree]:
    """A link's `(updates, state)`, unless the optax functions around it would make them wrong.

    Args:
        link: the link whose `update` has been called.
        update: does its work, given the 16-bit leaves that a later link rounds.
        grads: as the link was given them.
        state: likewise.
        params: likewise.
        has_16_bits: whether some weights seem to be 16-bit, for when `params` does not tell.
    """
    if _probe.value:
        if link.rounds and _probe.value == "rounding":
            return jax.tree.map(later_rounding, grads), state
        return grads if link.keeps_updates else jax.tree.map(lambda x: x * x, grads), state
    stack, unrounded = list(_callers()), frozenset[Path]()
    if stack and any("averaged" in x._fields for x in records(state)):
        _check_average(stack, params)
    if stack and (link.rounds or link.keeps_moments):
        unknown = _trees.by_path(grads) if params is None and has_16_bits else ()
        unrounded = _rounded_later(stack, [*unknown] or _narrow(params))
    return update(unrounded)


def _callers() -> Iterator[_Caller]:
    """The optax transformations that are calling this link, innermost first."""
    frame = inspect.currentframe()
    # An optax link inside an sgdx link sees float32 weights, and the outer link does the rounding.
    while frame and (module := str(frame.f_globals.get("__name__"))) != "sgdx.links.foreign":
        if module.startswith("optax.") and not module.startswith(_HELPERS):
            yield _Caller(frame.f_code.co_qualname.partition(".")[0], frame)
        frame = frame.f_back


def _local(caller: _Caller, name: str) -> Any:
    if name not in caller.frame.f_locals:
        raise _UnknownOptaxError(
            f"sgdx cannot tell whether {caller.name} of optax {optax.__version__} keeps the small "
            f"steps of 16-bit weights, since it has no variable {name!r}. Write sgdx.chain in "
            "place of optax.chain, or wrap the whole optimizer in sgdx.chain"
        )
    return caller.frame.f_locals[name]


def _chain(caller: _Caller) -> _Chain:
    state, done = _local(caller, "state"), _local(caller, "new_state")
    if caller.name == "chain":
        functions = _local(caller, "update_fns")
    else:
        named = dict(_local(caller, "transforms"))
        functions = [link.update for link in named.values()]
        state, done = [state[name] for name in named], [*done.values()]
    before = list(zip(functions, done, strict=False))
    after = list(zip(functions, state, strict=True))[len(done) + 1 :]
    return _Chain(before, after, *(_local(caller, x) for x in ("updates", "params", "extra_args")))


def _rounded_later(stack: Sequence[_Caller], own: Sequence[Path]) -> frozenset[Path]:
    """Those of a link's 16-bit leaves that a later link rounds. Raises if steps would be lost."""
    effects, culprit, later = dict.fromkeys(own, Effect.KEPT), "", None
    if not own and _flatten_hides_16_bits(stack):
        stack = list(itertools.dropwhile(lambda x: x.name != "flatten", stack))
        effects, culprit = {(): Effect.CHANGED}, "flatten"
    for caller in stack if effects else ():
        name = caller.name
        if name == "monitor":
            return frozenset(own)
        if name in _CHAINS:
            culprit = culprit if _changed(effects) else name
            _check_moments(name, chain := _chain(caller), effects)
            effects = _after_followers(chain, effects, "rounding")
        elif name == "lookahead":
            # It adds the updates to the fast weights itself, so they must be rounded by now.
            _refuse_changes(effects, culprit)
            later = _rounded(own, effects) if later is None else later
            effects, culprit = {(): Effect.CHANGED}, name
        elif name not in _TRANSPARENT:
            effects, culprit = dict.fromkeys(effects, Effect.CHANGED), name
            if not _only_rescales(caller):
                _refuse_changes(effects, culprit)
    _refuse_changes(effects, culprit)
    return _rounded(own, effects) if later is None else later


def _flatten_hides_16_bits(stack: Sequence[_Caller]) -> bool:
    """Whether `flatten` has joined 16-bit and wider leaves into a vector that will not be rounded.

    It reads the weights' types from an outer chain if there is one, and else from the gradients.
    """
    outer = list(itertools.dropwhile(lambda x: x.name != "flatten", stack))
    try:
        weights = [_local(x, "params") for x in outer if x.name in _CHAINS]
        trees = [x for x in weights if x is not None] or [_local(x, "updates") for x in outer[:1]]
    except _UnknownOptaxError:
        return False
    return bool(trees) and 0 < len(_narrow(trees[0])) < len(jax.tree.leaves(trees[0]))


def _check_average(stack: Sequence[_Caller], params: PyTree) -> None:
    """Raise if a later link changes the step that `average_weights` has already taken in."""
    weights = _trees.by_path(params).items()
    effects = {path: Effect.KEPT for path, w in weights if _trees.is_trainable(w)}
    try:
        for caller in stack:
            if caller.name in _CHAINS:
                effects = _after_followers(_chain(caller), effects, "average")
    except _UnknownOptaxError:
        # A new release of optax must not stop a float32 program.
        if _narrow(params):
            raise
    if _changed(effects):
        raise ValueError(
            "in a chain of optax, average_weights cannot see what later links do to the step. "
            "Put it last, or write sgdx.chain in place of optax.chain"
        )


def _check_moments(name: str, chain: _Chain, own: Collection[Path]) -> None:
    """Raise if an earlier link's updates rest on a 16-bit array that it adds to at each step."""
    for update, state in chain.before:
        narrow = [i for i, x in enumerate(jax.tree.leaves(state)) if _is_narrow(x)]
        if narrow and _has_stuck_moments(update, state, chain, narrow, own):
            raise ValueError(
                f"optax's {name} would lose the small steps of 16-bit weights: a link before the "
                "sgdx link keeps its moments in 16 bits, where they stop following the gradients. "
                "Write sgdx.chain in place of optax.chain, or wrap that link in sgdx.chain"
            )


def _has_stuck_moments(
    update: Update, state: PyTree, chain: _Chain, narrow: Sequence[int], own: Collection[Path]
) -> bool:
    def step(updates: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        return update(updates, state, chain.params, **chain.keywords)

    # `lookahead` takes the gradients of the fast weights, and gives updates for both.
    given = getattr(chain.updates, "fast", chain.updates)
    try:
        with _probe("moments"), jax.numpy_dtype_promotion("standard"):
            traced = TracedUpdate(step, given, state)
    except (TypeError, ValueError):
        # Its input and output are different trees, so it cannot be checked.
        return True
    in_state = traced.effects(state=narrow)[1]
    in_updates = traced.effects(state={i for i in narrow if in_state[i] > Effect.KEPT})[0]
    return any(in_updates.get(path, any(in_updates.values())) for path in own)


def _is_narrow(x: object) -> bool:
    return _trees.is_16_bit(getattr(x, "dtype", None))


def _narrow(params: PyTree) -> list[Path]:
    return [path for path, w in _trees.by_path(params).items() if _is_narrow(w)]


def _only_rescales(caller: _Caller) -> bool:
    """Whether a wrapper only rescales updates. One that stores 16-bit weights loses steps."""
    if caller.name == "schedule_free":
        return not _narrow(_local(caller, "state").z)
    return caller.name == "scale_by_galore"


def _rounded(own: Sequence[Path], effects: Effects) -> frozenset[Path]:
    worst = max(effects.values(), default=Effect.KEPT)
    return frozenset(path for path in own if effects.get(path, worst) == Effect.ROUNDED_LATER)


def _changed(effects: Effects) -> list[Path]:
    return [path for path, effect in effects.items() if effect > Effect.KEPT]


def _refuse_changes(effects: Effects, culprit: str) -> None:
    for path in _changed(effects):
        where = f", such as the one at {_trees.name(path)}" if path else ""
        wrapped = f"it works in 16 bits. Wrap it in sgdx.chain, as in sgdx.chain({culprit}(...))"
        raise ValueError(
            f"optax's {culprit} would lose the small steps of 16-bit weights{where}: "
            + _REASONS.get(culprit, wrapped)
        )


def _after_followers(chain: _Chain, effects: Effects, purpose: str) -> Effects:
    """The effects once the rest of a chain has run."""
    _, followers, updates, params, keywords = chain
    if not followers or not effects:
        return effects
    leaves, treedef = _trees.flatten(updates if params is None else params)
    paths, gradients = _trees.paths(treedef), _trees.by_path(updates)
    arrays = {path: x for path, x in zip(paths, leaves, strict=True) if hasattr(x, "dtype")}
    narrow = list(arrays) if params is None or purpose == "average" else _narrow(params)
    if not effects.keys() <= arrays.keys():
        # A wrapper has rearranged the tree, so any leaf may be the link's.
        effects = dict.fromkeys(narrow, max(effects.values()))
    watched = [path for path in narrow if path in effects]

    def rest(*given: Array) -> list[Array]:
        found = arrays | dict(zip(watched, given, strict=True))
        tree = treedef.unflatten([_as_update(found.get(x), gradients.get(x)) for x in paths])
        for update, own_state in followers:
            tree = update(tree, own_state, params, **keywords)[0]
        found = _trees.by_path(tree)
        return [jnp.zeros(()) if found.get(path) is None else found[path] for path in watched]

    with _probe(purpose), jax.numpy_dtype_promotion("standard"):
        jaxpr = jax.make_jaxpr(rest)(*(arrays[path] for path in watched))
    return dict(zip(watched, through(jaxpr, [effects[path] for path in watched]), strict=True))


def _as_update(w: Any, g: Any) -> PyTree:
    """An array with the type of a weight's update."""
    is_trained = _trees.is_trainable(w) and _trees.is_trainable(g)
    return w.astype(jnp.result_type(w, g)) if is_trained else w
