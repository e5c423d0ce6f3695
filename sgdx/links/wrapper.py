"""What the links that run another link on a condition have in common."""

from typing import Any, ClassVar

from sgdx._trees import Path, PyTree
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link


class Wrapper(Link):
    """Its settings have an `inner` link, whose state is the `inner_field` of a `state_type`."""

    state_type: ClassVar[type]
    inner_field: ClassVar[str]

    @property
    def rounds(self) -> bool:
        return self.settings.inner.rounds

    def inner_state(self, state: Any) -> Any:
        if not isinstance(state, self.state_type):
            raise TypeError(
                f"state must be what init returned, a {self.state_type.__name__}, not "
                f"{type(state).__name__}. The arguments are (grads, state, params), and "
                "sgdx.convert_state takes over another state"
            )
        return getattr(state, self.inner_field)

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        return set() if unread else self.settings.inner.frozen(params)

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        return self.settings.inner.evaluate(self.inner_state(state), params, found)
