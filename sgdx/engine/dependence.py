"""How the results of a traced link depend on some of its arguments."""

import enum
from collections.abc import Callable, Collection, Sequence

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr

from sgdx import _jaxprs, _trees
from sgdx._trees import Path, PyTree


class Effect(enum.IntEnum):
    """How a result depends on an array. If it does so in several ways, the highest applies.

    Attributes:
        UNRELATED: the result does not depend on it.
        ROUNDED_LATER: it went through `later_rounding`.
        KEPT: it is handed on as it is, or something unrelated is chosen in its place.
        SCALED: the result is a linear function of it, plus something unrelated.
        CHANGED: the result is any other function of it.
        REMEMBERED: it also reaches the results of later steps, through a state.
    """

    UNRELATED = 0
    ROUNDED_LATER = 1
    KEPT = 2
    SCALED = 3
    CHANGED = 4
    REMEMBERED = 5


# Primitives that return one of their operands, each with its number of leading selector operands.
_COPIES = {"select_n": 1, "convert_element_type": 0, "copy": 0, "stop_gradient": 0, "name": 0}
_LINEAR = {"add", "sub", "neg", "reshape", "broadcast_in_dim", "concatenate", "split"}


@jax.jit
def later_rounding(x: Array) -> Array:
    """Stands for a link that rounds, in a trace that is never run. It is known by its name."""
    return x * x


def through(closed: ClosedJaxpr, given: Sequence[Effect]) -> list[Effect]:
    """The effects on a jaxpr's results, from those on its arguments."""
    jaxpr = closed.jaxpr
    known = dict(zip(map(id, jaxpr.invars), given, strict=True))
    for eqn in jaxpr.eqns:
        name, params = _jaxprs.name(eqn), _jaxprs.params(eqn)
        operands = [known.get(id(x), Effect.UNRELATED) for x in eqn.invars]
        worst = max(operands[_COPIES.get(name, 0) :], default=Effect.UNRELATED)
        if name == "jit" and params["name"] == "later_rounding":
            results = [min(worst, Effect.ROUNDED_LATER)]
        elif body := _jaxprs.body(eqn):
            results = through(body, operands)
        elif name == "cond":
            branches = [through(branch, operands[1:]) for branch in params["branches"]]
            results = [max(x) for x in zip(*branches, strict=True)]
        elif worst < Effect.KEPT or name in _COPIES:
            results = [worst] * len(eqn.outvars)
        else:
            is_linear = name in _LINEAR or (name == "mul" and not all(operands))
            is_linear |= name == "div" and not operands[1]
            own = Effect.SCALED if is_linear else Effect.CHANGED
            results = [max(worst, own)] * len(eqn.outvars)
        known.update(zip(map(id, eqn.outvars), results, strict=True))
    return [known.get(id(x), Effect.UNRELATED) for x in jaxpr.outvars]


class TracedUpdate:
    """The jaxpr of a link's update. Updates are named by path, and a state's arrays by index."""

    def __init__(
        self, update: Callable[[PyTree, PyTree], PyTree], updates: PyTree, state: PyTree
    ) -> None:
        self._jaxpr, (new, _) = jax.make_jaxpr(update, return_shape=True)(updates, state)
        self._given, self._returned = (
            [path for path, x in _trees.by_path(tree).items() if x is not None]
            for tree in (updates, new)
        )

    def effects(
        self, updates: Collection[Path] = (), state: Collection[int] = ()
    ) -> tuple[dict[Path, Effect], list[Effect]]:
        """What becomes of these arguments in the new updates, and in the new state."""
        chosen = [path in updates for path in self._given]
        chosen += [i in state for i in range(len(self._jaxpr.in_avals) - len(chosen))]
        found = through(self._jaxpr, [Effect.KEPT if x else Effect.UNRELATED for x in chosen])
        return dict(zip(self._returned, found, strict=False)), found[len(self._returned) :]
