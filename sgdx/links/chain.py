"""`chain`: links one after another."""

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.updates import Updates
from sgdx.links.averaging import AverageWeights
from sgdx.links.foreign import Transformation, as_link


class Chain(Link):
    links: tuple[Link, ...]

    @property
    def keeps_updates(self) -> bool:
        return all(link.keeps_updates for link in self.links)

    def first_state(self, params: PyTree) -> tuple[PyTree, ...]:
        # A weight that never moves needs no average.
        frozen = self.frozen(params) if any(map(_is_average, self.links)) else ()
        moving = _trees.without(params, frozen)
        return tuple(
            link.first_state(moving if _is_average(link) else params) for link in self.links
        )

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        paths: set[Path] = set()
        for link in self.links:
            # An optimizer may move what an earlier link has frozen.
            paths = (set() if link.rounds else paths) | link.frozen(params)
        return paths & self.links[0].frozen(params, unread) if unread and paths else paths

    def _with_states(self, state: PyTree) -> list[tuple[Link, PyTree]]:
        if (
            not isinstance(state, tuple | list)
            or hasattr(state, "_fields")
            or len(state) != len(self.links)
        ):
            raise TypeError(
                f"state must be what this chain's init returned: a tuple for {len(self.links)} "
                "links. The arguments are (grads, state, params), and sgdx.convert_state takes "
                "over another state"
            )
        return list(zip(self.links, state, strict=True))

    def apply(self, updates: Updates, state: PyTree) -> tuple[Updates, PyTree]:
        states = []
        for link, own in self._with_states(state):
            updates, own = link.apply(updates, own)
            states.append(own)
        return updates, tuple(states)

    def like_weights(self, state: PyTree) -> PyTree:
        trees = (link.like_weights(own) for link, own in self._with_states(state))
        return next((tree for tree in trees if tree is not None), None)

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        for link, own in self._with_states(state):
            found = link.evaluate(own, params, found)
        return found


def _is_average(link: Link) -> bool:
    return isinstance(link, AverageWeights)


def chain(*links: Transformation) -> Link:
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
