"""States that read as optax's do: `state[0].mu`, `state[-1].count`, and `isinstance`.

optax's optimizers are chains, with a record for each link. Ours keep one `State`, which is an
instance of optax's record for the moments, and whose items are copies of the records of that chain.
The classes have optax's names, by which `optax.tree.get` finds a whole record.
"""

import operator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from sgdx import _trees
from sgdx._optax import optax
from sgdx._trees import PyTree
from sgdx.rules.rule import square
from sgdx.state.format import State

# The state of a link that has at most a count: the rate's, or the weight decay's.
_COUNT = optax.ScaleByScheduleState


def _moment(name: str) -> Any:
    def read(state: State) -> PyTree:
        if name not in state.moments:
            raise AttributeError(f"this state has no {name}; opt.moments(state) reads what it has")
        return state.moments[name]

    return property(read)


class OptaxState(State):
    """`links` are the kinds of record in optax's chain. Adafactor's has as many as it may have."""

    __slots__ = ()
    links: ClassVar[tuple[Any, ...]] = (optax.EmptyState, _COUNT)

    mu, nu, nu_max, trace = map(_moment, ["mu", "nu", "nu_max", "trace"])
    sum_of_squares, e_g, e_x = map(_moment, ["sum_of_squares", "e_g", "e_x"])

    def __getitem__(self, index: Any) -> Any:
        if self.last_rate is None:
            # A `scale_by_*` link is one record in optax too.
            return self._record(next(kind for kind in self.links if isinstance(self, kind)))[index]
        kinds = self.links[index]
        return tuple(map(self._record, kinds)) if isinstance(index, slice) else self._record(kinds)

    def _record(self, kind: Any) -> Any:
        return kind(*(getattr(self, name) for name in kind._fields))

    def _replace(self, **fields: Any) -> Self:  # type: ignore[override]
        moments = {name: fields.pop(name) for name in fields.keys() & self.moments.keys()}
        fields.setdefault("moments", self.moments | moments)
        return super()._replace(**fields)


class TraceState(OptaxState, optax.TraceState):
    links = (optax.TraceState, _COUNT)


class ScaleByRssState(OptaxState, optax.ScaleByRssState):
    links = (optax.ScaleByRssState, _COUNT)


class ScaleByAdaDeltaState(OptaxState, optax.ScaleByAdaDeltaState):
    links = (_COUNT, optax.ScaleByAdaDeltaState, _COUNT)


class ScaleByAdamState(OptaxState, optax.ScaleByAdamState):
    links: ClassVar[tuple[Any, ...]] = (optax.ScaleByAdamState, _COUNT)


class AdamwState(ScaleByAdamState):
    links = (optax.ScaleByAdamState, _COUNT, _COUNT)


class LambState(ScaleByAdamState):
    links = (optax.ScaleByAdamState, _COUNT, _COUNT, _COUNT)


AdamwState.__name__ = LambState.__name__ = ScaleByAdamState.__name__


class ScaleByAmsgradState(OptaxState, optax.ScaleByAmsgradState):
    links = (optax.ScaleByAmsgradState, _COUNT)


class ScaleByLionState(OptaxState, optax.ScaleByLionState):
    links = (optax.ScaleByLionState, _COUNT, _COUNT)


class FactoredState(OptaxState, optax.FactoredState):
    links = (optax.FactoredState, *[_COUNT] * 6)
    v_row, v_col, v = map(_moment, ["v_row", "v_col", "v"])


class _LateTrace(OptaxState):
    """For the optimizers in which optax keeps a trace after the rate, with the opposite sign."""

    def _record(self, kind: Any) -> Any:
        if kind is not optax.TraceState:
            return super()._record(kind)
        if "v" not in self.moments:
            return optax.EmptyState()
        return kind(jax.tree.map(operator.neg, self.moments["v"]))


class LarsState(_LateTrace):
    links = (*[_COUNT] * 3, optax.TraceState)


class ScaleByRmsState(_LateTrace, optax.ScaleByRmsState):
    links = (optax.ScaleByRmsState, _COUNT, optax.TraceState)


class ScaleByRStdDevState(_LateTrace, optax.ScaleByRStdDevState):
    links = (optax.ScaleByRStdDevState, _COUNT, optax.TraceState)

    @property
    def nu(self) -> PyTree:
        """The mean square, from the variance that is stored in its place."""

        def mean_square(variance: jax.Array, mean: jax.Array) -> jax.Array:
            dtype = _trees.promoted(jnp.float32, variance.dtype)
            return variance.astype(dtype) + square(mean).astype(dtype)

        return jax.tree.map(mean_square, self.moments["E"], self.mu)
