"""`chain`: links one after another."""

from typing import Any

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.links.averaging import AverageWeights
from sgdx.links.foreign import as_link


class Chain(Link):
    settings: tuple[Link, ...]

    @property
    def rounds(self) -> bool:
        return any(link.rounds for link in self.settings)

    @property
    def only_watches(self) -> bool:
        return all(link.only_watches for link in self.settings)

    def start(self, params: PyTree) -> tuple[Any, ...]:
        frozen = self.frozen(params) if any(map(_is_average, self.settings)) else ()
        moving = _trees.without(params, frozen)
        return tuple(link.start(moving if _is_average(link) else params) for link in self.settings)

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        paths: set[Path] = set()
        for link in self.settings:
            # An optimizer may move what an earlier link has frozen.
            paths = (set() if link.rounds else paths) | link.frozen(params)
        return paths & self.settings[0].frozen(params, unread) if unread and paths else paths

    def _with_states(self, state: Any) -> list[tuple[Link, Any]]:
        if (
            not isinstance(state, tuple | list)
            or hasattr(state, "_fields")
            or len(state) != len(self.settings)
        ):
            raise TypeError(
                f"state must be what this chain's init returned: a tuple for {len(self.settings)} "
                "links. The arguments are (grads, state, params), and sgdx.convert_state takes "
                "over another state"
            )
        return list(zip(self.settings, state, strict=True))

    def apply(self, flow: Flow, state: Any) -> Finish:
        finishes = [link.apply(flow, own) for link, own in self._with_states(state)]
        return lambda: tuple(finish() for finish in finishes)

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        for link, own in self._with_states(state):
            found = link.evaluate(own, params, found)
        return found


def _is_average(link: Link) -> bool:
    return isinstance(link, AverageWeights)


def chain(*links: Any) -> Link:
    """`optax.chain`, with `step` and `eval_params`, and right in 16 bits.

    Arithmetic between the links is float32, and the weights are rounded once, at the end. Links of
    sgdx that follow one another run as one pass over memory.

    Args:
        links: any transformations of sgdx or optax, in the order in which they apply.

    >>> opt = chain(sgdx.clip_by_global_norm(1.0), sgdx.sgd(1.0), optax.scale(0.5))
    >>> print(opt.step(4.0, opt.init(1.0), 1.0)[1])
    0.5
    """
    return Chain(tuple(map(as_link, links)))
