"""Refuses the chains and wrappers of optax that would lose a link's steps on 16-bit weights.

An update that is rounded for its weight is right only if it reaches `apply_updates` as it is. optax
tells a link nothing of what comes next, so this reads the frames of the optax functions that are
calling it, and traces the later links of each chain to see what they do to each leaf.
"""

import enum
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from sgdx import _trees
from sgdx._trees import Path, PyTree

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
# Primitives whose result is one of their operands, each with how many come first only to choose.
_COPIES = {"select_n": 1, "convert_element_type": 0, "copy": 0, "stop_gradient": 0}
_REASONS = {
    "chain": "it changes the updates after the sgdx link, and nothing rounds the result. Write "
    "sgdx.chain in place of optax.chain",
    "named_chain": "it changes the updates after the sgdx link, and nothing rounds the result. "
    "Wrap it in sgdx.chain, as in sgdx.chain(optax.named_chain(...))",
    "flatten": "it hides them in a wider vector. Wrap it in sgdx.chain, or leave it out",
    "lookahead": "nothing rounds the slow weights. Write "
    "optax.chain(optax.lookahead(...), sgdx.round_stochastically())",
}
_MARK = "sgdx rounds"

# Part of `jit`'s key, so that a trace with stand-ins for links is never run. Its value is what
# the trace is for: "rounding" or "average".
probe = jax.make_user_context(None)


class _Fate(enum.IntEnum):
    """How an array depends on the link's updates. Where several meet, the greatest holds."""

    UNRELATED = 0
    ROUNDED_LATER = 1
    KEPT = 2
    CHANGED = 3


Fates: TypeAlias = dict[Path, _Fate]


class Caller(NamedTuple):
    """A running function of optax, and the name of the transformation that it belongs to."""

    name: str
    frame: FrameType


def stand_in(updates: PyTree, rounds: bool, only_watches: bool) -> PyTree:
    """What a link of sgdx gives during a `probe`, without doing its work."""
    if rounds and probe.value == "rounding":
        return jax.tree.map(lambda x: checkpoint_name(x, _MARK), updates)
    return updates if only_watches else jax.tree.map(lambda x: x * x, updates)


def callers() -> list[Caller]:
    """The `init`s and `update`s of optax that are running, innermost first."""
    found, frame = [], inspect.currentframe()
    # Inside a link of sgdx the weights are float32, and that link answers for the rounding.
    while frame and (module := str(frame.f_globals.get("__name__"))) != "sgdx.links.foreign":
        if module.startswith("optax.") and re.search("init|update", frame.f_code.co_name):
            found.append(Caller(frame.f_code.co_qualname.partition(".")[0], frame))
        frame = frame.f_back
    return found


def weight_types(params: PyTree) -> list[np.dtype]:
    """The types of the weights that `init` is given, and of those that `optax.flatten` joined."""
    if getattr(params, "ndim", None) == 1:
        params = [params, *(x.frame.f_locals["params"] for x in callers() if x.name == "flatten")]
    return [_trees.dtype_of(w) for w in jax.tree.leaves(params) if _trees.is_trainable(w)]


def rounded_later(
    stack: Sequence[Caller], grads: PyTree, params: PyTree, has_16_bits: Callable[[], bool]
) -> frozenset[Path]:
    """A link's 16-bit leaves that a later link rounds. Raises if another would lose its steps.

    Args:
        stack: from `callers`.
        grads: as the link was given them.
        params: likewise.
        has_16_bits: whether `init` saw 16-bit weights, for when `params` does not tell.
    """
    fates, culprit = dict.fromkeys(_narrow(params), _Fate.KEPT), ""
    if params is None and has_16_bits():
        fates = dict.fromkeys(_trees.by_path(grads), _Fate.KEPT)
    elif not fates and any(x.name == "flatten" for x in stack) and has_16_bits():
        # One wider leaf has made the whole vector wide, so the link will not round it.
        stack = list(itertools.dropwhile(lambda x: x.name != "flatten", stack))
        fates, culprit = {(): _Fate.CHANGED}, "flatten"
    own, later = list(fates), None
    for name, frame in stack if fates else ():
        if name == "monitor":
            return frozenset(own)
        if name in ("chain", "named_chain"):
            culprit = culprit if _Fate.CHANGED in fates.values() else name
            fates = _after_followers(frame.f_locals, fates, "rounding")
        elif name == "lookahead":
            # It adds the updates to the fast weights itself, so they must be rounded by now.
            _refuse_changes(fates, culprit)
            later = _rounded(own, fates) if later is None else later
            fates, culprit = {(): _Fate.CHANGED}, name
        elif name not in _TRANSPARENT:
            fates, culprit = dict.fromkeys(fates, _Fate.CHANGED), name
            if not _only_rescales(name, frame.f_locals):
                _refuse_changes(fates, culprit)
    _refuse_changes(fates, culprit)
    return _rounded(own, fates) if later is None else later


def check_average(stack: Sequence[Caller], params: PyTree) -> None:
    """Raise if what an average of the weights takes for their step has yet to be changed."""
    weights = _trees.by_path(params).items()
    fates = {path: _Fate.KEPT for path, w in weights if _trees.is_trainable(w)}
    for name, frame in stack:
        if name in ("chain", "named_chain"):
            fates = _after_followers(frame.f_locals, fates, "average")
    if _Fate.CHANGED in fates.values():
        raise ValueError(
            "in a chain of optax, average_weights cannot see what later links do to the step. "
            "Put it last, or write sgdx.chain in place of optax.chain"
        )


def _narrow(params: PyTree) -> list[Path]:
    weights = _trees.by_path(params).items()
    return [path for path, w in weights if _trees.is_16_bit(getattr(w, "dtype", None))]


def _only_rescales(name: str, local: Mapping[str, Any]) -> bool:
    """Whether a wrapper keeps no 16-bit weights of its own, which no later link could mend."""
    return name == "scale_by_galore" or (name == "schedule_free" and not _narrow(local["state"].z))


def _rounded(own: Sequence[Path], fates: Fates) -> frozenset[Path]:
    worst = max(fates.values(), default=_Fate.KEPT)
    return frozenset(path for path in own if fates.get(path, worst) == _Fate.ROUNDED_LATER)


def _refuse_changes(fates: Fates, culprit: str) -> None:
    for path in (path for path, fate in fates.items() if fate == _Fate.CHANGED):
        where = f", such as the one at {_trees.name(path)}" if path else ""
        wrapped = f"it works in 16 bits. Wrap it in sgdx.chain, as in sgdx.chain({culprit}(...))"
        raise ValueError(
            f"optax's {culprit} would lose the small steps of 16-bit weights{where}: "
            + _REASONS.get(culprit, wrapped)
        )


def _after_followers(local: Mapping[str, Any], fates: Fates, purpose: str) -> Fates:
    """The fates once the rest of a chain has run. `local` holds the chain's variables."""
    state, updates, params = local["state"], local["updates"], local["params"]
    if "update_fns" in local:
        links = list(zip(local["update_fns"], state, strict=True))
    else:
        links = [(link.update, state[name]) for name, link in local["transforms"]]
    followers = links[len(local["new_state"]) + 1 :]
    if not followers or not fates:
        return fates
    leaves, treedef = _trees.flatten(updates if params is None else params)
    paths, gradients = _trees.paths(treedef), _trees.by_path(updates)
    arrays = {path: x for path, x in zip(paths, leaves, strict=True) if hasattr(x, "dtype")}
    narrow = list(arrays) if params is None or purpose == "average" else _narrow(params)
    if not fates.keys() <= arrays.keys():
        # A wrapper has rearranged the tree, so any leaf may be the link's.
        fates = dict.fromkeys(narrow, max(fates.values()))
    watched = [path for path in narrow if path in fates]

    def rest(*given: Array) -> list[Array]:
        found = arrays | dict(zip(watched, given, strict=True))
        tree = treedef.unflatten([_as_update(found.get(x), gradients.get(x)) for x in paths])
        for update, own_state in followers:
            tree = update(tree, own_state, params, **local["extra_args"])[0]
        found = _trees.by_path(tree)
        return [jnp.zeros(()) if found.get(path) is None else found[path] for path in watched]

    with probe(purpose), jax.numpy_dtype_promotion("standard"):
        jaxpr = jax.make_jaxpr(rest)(*(arrays[path] for path in watched))
    return dict(zip(watched, _through(jaxpr, [fates[path] for path in watched]), strict=True))


def _as_update(w: Any, g: Any) -> Any:
    """An array with the type of a weight's update."""
    is_trained = _trees.is_trainable(w) and _trees.is_trainable(g)
    return w.astype(jnp.result_type(w, g)) if is_trained else w


def _through(closed: Any, given: Sequence[_Fate]) -> list[_Fate]:
    """The fates of a jaxpr's results, from those of its arguments."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(map(id, jaxpr.invars), given, strict=True))
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        fates = [known.get(id(x), _Fate.UNRELATED) for x in equation.invars]
        worst = max(fates[_COPIES.get(name, 0) :], default=_Fate.UNRELATED)
        if name == "jit":
            results = _through(params["jaxpr"], fates)
        elif name == "cond":
            branches = [_through(branch, fates[1:]) for branch in params["branches"]]
            results = [max(x) for x in zip(*branches, strict=True)]
        elif name == "name" and params["name"] == _MARK:
            results = [min(worst, _Fate.ROUNDED_LATER)]
        else:
            is_changed = worst == _Fate.KEPT and name not in _COPIES
            results = [_Fate.CHANGED if is_changed else worst] * len(equation.outvars)
        known.update(zip(map(id, equation.outvars), results, strict=True))
    return [known.get(id(x), _Fate.UNRELATED) for x in jaxpr.outvars]
