"""An optimizer's state. Users save it, so its layout is a stored format: see docs/state.md."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._plateau import PlateauState
from sgdx._rounding import Noise
from sgdx._rule import Rule
from sgdx._storage import Word

Stored = dict[str, Array]


class State(NamedTuple):
    """The state of an optimizer. Its structure does not depend on which schedules are in use.

    Attributes:
        count: the steps taken, an int32 that stops at its maximum.
        moments: `moments[rule][name]` is a tree like the weights; `opt.moments` decodes it.
        log_products: for each decay rate, the logarithm of the product of its values so far.
        learning_rate: the rate last used.
        plateau: what `schedules.on_plateau` has seen.
    """

    count: Array  # type: ignore[assignment]
    moments: dict[str, dict[str, Any]]
    log_products: dict[str, Array]
    learning_rate: Array
    plateau: PlateauState


class DirectionState(NamedTuple):
    """The state of a `scale_by_*` transformation: a `State` without the learning rate."""

    count: Array  # type: ignore[assignment]
    moments: dict[str, dict[str, Any]]
    log_products: dict[str, Array]


def moment_trees(rule: Rule, state: Any) -> list[Any]:
    """The tree of each moment, once the state is seen to be this rule's."""
    if not isinstance(state, State | DirectionState):
        raise TypeError(
            f"state must be what init returned, not {type(state).__name__}. The arguments are "
            "(grads, state, params), step returns (state, params), and sgdx.convert_state takes "
            "over an optax state"
        )
    found = {name: sorted(moments) for name, moments in state.moments.items()}
    if found != {rule.name: sorted(rule.moments)}:
        raise ValueError(
            f"this state holds the moments {found}, but the optimizer is {rule.name}, "
            f"with the moments {sorted(rule.moments)}"
        )
    return [state.moments[rule.name][name] for name in rule.moments]


def split(rule: Rule, state: Any, treedef: Any) -> list[Stored]:
    """The arrays that the state holds for each leaf."""
    leaves: list[Stored] = [{} for _ in range(treedef.num_leaves)]
    for name, tree in zip(rule.moments, moment_trees(rule, state), strict=True):
        for stored, x in zip(leaves, _trees.align(tree, treedef, "state", "params"), strict=True):
            if x is not None:
                stored[name] = x
    return leaves


def join(rule: Rule, leaves: Sequence[Mapping[str, Array]], treedef: Any) -> dict[str, Any]:
    """The inverse of `split`: a tree for each moment, with None where it has no array."""
    return {name: treedef.unflatten([x.get(name) for x in leaves]) for name in rule.moments}


@jax.jit(static_argnums=0)
def start(words: tuple[Word, ...], w: Array, initial: Mapping[str, Any]) -> Stored:
    """A leaf's first moments: zero, but for those in `initial`."""
    stored = {}
    for word in words:
        # Sharded like `w`, whereas those of `zeros_like` are replicated under `jit`.
        array = jnp.where(False, w, 0).real.astype(word.dtype)
        if initial.keys() & word.names:
            values = [jnp.asarray(initial.get(name, 0), float) for name in word.names]
            array = array + word.encode(values, values, Noise(jnp.uint32(0), array.shape))
        stored[word.names[0]] = array
    return stored
