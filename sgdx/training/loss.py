"""How the user's loss and metrics are called, and what they may return."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sgdx._static import Static
from sgdx._trees import PyTree
from sgdx.training.model import ARGUMENT_ORDER, Changes, Model, Skeleton, split

Scalars = dict[str, Array]
Loss = Callable[..., object]
Metrics = Callable[..., Mapping[str, ArrayLike]]

_RESERVED = {"loss", "step", "epoch", "learning_rate"}


class StaticFunction(Static):
    """A function that can be static under `jit`, even if it is a module that holds arrays."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.value(*args, **kwargs)


class Auxiliary(NamedTuple):
    """What a forward pass in training mode gives besides the loss's value."""

    outputs: Scalars
    changes: Changes
    model_state: PyTree


@dataclasses.dataclass(frozen=True)
class LossAndMetrics:
    """The user's loss and metrics, as functions of a `Model`."""

    loss: StaticFunction
    metrics: StaticFunction | None
    skeleton: Skeleton
    takes_key: bool  # whether the loss has a parameter named `key`
    needs_key: bool  # whether that parameter has no default

    def train(self, model: Model, batch: PyTree, key: Array) -> tuple[Array, Auxiliary]:
        """The batch's loss in training mode."""
        given = key if self.takes_key else None
        (value, outputs, state), changes = self.skeleton.call(
            lambda params: self._call_loss(params, batch, model.model_state, given), model
        )
        return value, Auxiliary(outputs, changes, state)

    def score(self, model: Model, batch: PyTree, key: Array | None = None) -> Scalars:
        """The loss and its outputs, in inference mode. It gets `key` only if it must have one."""
        params, given = self.skeleton.for_inference(model), key if self.needs_key else None
        value, outputs, _ = self._call_loss(params, batch, model.model_state, given)
        return {"loss": value.astype(float)} | outputs

    def measure(self, model: Model, batch: PyTree) -> Scalars:
        """The metrics, in inference mode."""
        if self.metrics is None:
            return {}
        params = self.skeleton.for_inference(model)
        return _scalars("metrics", self.metrics(params, batch, **_keywords(model.model_state)))

    def validate(self, model: Model, batch: PyTree) -> Scalars:
        """The loss, its outputs and the metrics, in inference mode. Any new state is dropped."""
        row = merge(self.score(model, batch), self.measure(model, batch))
        return {f"val_{name}": value for name, value in row.items()}

    def _call_loss(
        self, params: PyTree, batch: PyTree, state: PyTree, key: Array | None
    ) -> tuple[Array, Scalars, PyTree]:
        """The loss's value, its extra outputs, and the model's new state."""
        try:
            returned = self.loss(params, batch, **_keywords(state, key))
        except Exception as error:
            shapes = jax.tree.map(jnp.shape, batch)
            error.add_note(
                f"sgdx calls loss(params, batch); the batch had shapes {shapes!s:.400}. "
                "If data is a list of batches, pass iter(data)"
            )
            raise
        value, *rest = returned if isinstance(returned, tuple) and returned else (returned,)
        states = int(state is not None)
        is_real = _is_scalar(value) and jnp.issubdtype(jnp.result_type(value), jnp.floating)
        if not is_real or len(rest) not in (states, states + 1):
            raise TypeError(
                "loss must return a real floating-point scalar, the mean over the batch, "
                f"{'then the new model_state, ' * states}and optionally a dict of scalars; "
                f"it returned {_describe(returned)}"
            )
        outputs = _scalars("the loss's extra outputs", rest[-1]) if len(rest) > states else {}
        return jnp.asarray(value), outputs, _checked_state(state, rest[0]) if states else None


def wrap(
    loss: Loss,
    params: PyTree,
    model_state: PyTree,
    metrics: Metrics | None = None,
    validating: bool = False,
) -> tuple[LossAndMetrics, Model]:
    """The user's functions and the model's arrays. Raises if a function's signature is wrong."""
    if not callable(loss):
        raise TypeError(f"loss must be a function, got {loss!r:.80}. The {ARGUMENT_ORDER}")
    signature = inspect.signature(loss)
    key = signature.parameters.get("key")
    needs_key = key is not None and key.default is key.empty
    state = [] if model_state is None else ["model_state"]
    arguments = ", ".join(["params", "batch", *state])
    # An optional key under another name would get no key, and train without its dropout.
    optional = [name for name, p in signature.parameters.items() if p.default is None]
    misnamed = key is None and any(re.search("rng|_key$", name) for name in optional)
    if misnamed or not _accepts(loss, [*state, "key"] if key else state):
        raise TypeError(
            f"loss must take ({arguments}), or ({arguments}, key) for dropout, but it takes "
            f"{signature}. batch is shaped like data, and the name `key` matters. So does the "
            "name `model_state`, which the loss gets if and only if you pass model_state="
        )
    if validating and (needs_key or (state and key is None)):
        raise TypeError(
            f"validation calls loss without a key: write loss({arguments}, key=None), and when "
            "key is None skip dropout and use the running statistics"
        )
    if metrics is not None and not (callable(metrics) and _accepts(metrics, state)):
        raise TypeError(f"metrics must be a function ({arguments}) -> dict, got {metrics!r}")
    model, skeleton = split(params, model_state)
    measure = None if metrics is None else StaticFunction(metrics)
    return LossAndMetrics(StaticFunction(loss), measure, skeleton, bool(key), needs_key), model


def merge(outputs: Scalars, metrics: Scalars) -> Scalars:
    """Both sets of entries for the history, which must not share a name."""
    if taken := outputs.keys() & metrics.keys():
        raise ValueError(f"the loss's outputs and the metrics both have {sorted(taken)}")
    return outputs | metrics


def _accepts(function: Callable[..., object], keywords: list[str]) -> bool:
    signature = inspect.signature(function)
    try:
        signature.bind("params", "batch", **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _keywords(state: PyTree, key: Array | None = None) -> dict[str, object]:
    # Each call gets a new tree, because Equinox invalidates a State once it has been updated.
    keywords = {"model_state": jax.tree.map(lambda x: x, state), "key": key}
    return {name: value for name, value in keywords.items() if value is not None}


def _checked_state(old: PyTree, new: PyTree) -> PyTree:
    def form(tree: PyTree) -> object:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(jnp.shape(x), jnp.result_type(x)) for x in leaves]

    if form(old) != form(new):
        raise TypeError(
            "the model_state that loss returns must have the structure, shapes and dtypes of "
            f"the one it is given: {_describe(old)} became {_describe(new)}"
        )
    return new


def _scalars(what: str, entries: object) -> Scalars:
    if not isinstance(entries, Mapping) or not all(map(_is_scalar, entries.values())):
        raise TypeError(
            f"{what} must be a dict of scalars, such as {{'accuracy': ...}}, not "
            f"{_describe(entries)}. A model's changing state goes through model_state="
        )
    if taken := _RESERVED & set(entries):
        raise ValueError(f"{what} use a name that the history has already: {sorted(taken)}")
    return {name: jnp.asarray(value, float) for name, value in entries.items()}


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _describe(tree: object) -> str:
    types = jax.tree.map(lambda x: jax.typeof(x) if hasattr(x, "dtype") else x, tree)
    return f"{types!s:.400}"
