"""What the links that run one other link have in common."""

from typing import ClassVar

from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link


class Wrapper(Link):
    """The state of its `inner` link is the `inner_field` of a `state_type`."""

    state_type: ClassVar[type]
    inner_field: ClassVar[str]

    @property
    def inner(self) -> Link:
        return self.children[0]

    def inner_state(self, state: PyTree) -> PyTree:
        if not isinstance(state, self.state_type):
            raise TypeError(
                f"state must be what init returned, a {self.state_type.__name__}, not "
                f"{type(state).__name__}. The arguments are (grads, state, params), and "
                "sgdx.convert_state takes over another state"
            )
        return getattr(state, self.inner_field)

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        return set() if unread else self.inner.frozen(params)

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        return self.inner.evaluate(self.inner_state(state), params, found)
