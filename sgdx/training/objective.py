"""How the caller's loss and metrics are called, and what they may return."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdx.training.skeleton import Changes, Skeleton

Scalars = dict[str, jax.Array]
Metrics = Callable[..., Mapping[str, Any]]

_RESERVED = {"loss", "step", "epoch", "learning_rate"}


class Model(NamedTuple):
    """The arrays of a model."""

    weights: Any
    fixed: Any  # the other arrays in `params`; NNX keeps its state among them
    model_state: Any


class Pass(NamedTuple):
    """What a forward pass gives beside the loss's value."""

    outputs: Scalars
    model_state: Any
    changes: Changes


def check_functions(loss: Any, metrics: Any, stateful: bool, validating: bool) -> bool:
    """Raise unless they can be called as `Objective` calls them. Gives whether loss takes a key."""
    if not callable(loss):
        raise TypeError(
            f"loss must be a function, got {loss!r:.80}. The order of the arguments is "
            "loss, params, data, optimizer"
        )
    signature = inspect.signature(loss)
    key = signature.parameters.get("key")
    state = ["model_state"] if stateful else []
    arguments = ", ".join(["params", "batch", *state])
    # An optional key under another name would get no key, and train without its dropout.
    optional = [name for name, p in signature.parameters.items() if p.default is None]
    misnamed = key is None and any(re.search("rng|_key$", name) for name in optional)
    if misnamed or not _accepts(signature, [*state, "key"] if key else state):
        raise TypeError(
            f"loss must take ({arguments}), or ({arguments}, key) for dropout, where the name "
            f"`key` matters and batch is shaped like data; it takes {signature}. It gets "
            "`model_state`, under that name, if and only if you pass model_state="
        )
    if validating and (key.default is key.empty if key else stateful):
        raise TypeError(
            f"validation calls loss without a key: write loss({arguments}, key=None), and when "
            "key is None skip dropout and use the running statistics"
        )
    if metrics is not None and not (
        callable(metrics) and _accepts(inspect.signature(metrics), state)
    ):
        raise TypeError(f"metrics must be a function ({arguments}) -> dict, got {metrics!r}")
    return key is not None


def _accepts(signature: inspect.Signature, keywords: list[str]) -> bool:
    try:
        signature.bind("params", "batch", **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss and the metrics as functions of a `Model`."""

    loss: Callable[..., Any]
    metrics: Metrics | None
    takes_key: bool
    skeleton: Skeleton
    needs_key: bool = False  # whether the loss's `key` has no default

    def train(self, model: Model, batch: Any, key: jax.Array) -> tuple[jax.Array, Pass]:
        """The batch's loss in training mode."""
        keywords = {"key": key} if self.takes_key else {}
        loss = functools.partial(self._loss, batch=batch, state=model.model_state, **keywords)
        (value, outputs, state), changes = self.skeleton.call(loss, model.weights, model.fixed)
        return value, Pass(outputs, state, changes)

    def measure(self, model: Model, batch: Any) -> Scalars:
        """The metrics, in inference mode."""
        if self.metrics is None:
            return {}
        params = self.skeleton.for_inference(model.weights, model.fixed)
        return _scalars("metrics", self.metrics(params, batch, **_keyword(model.model_state)))

    def score(self, model: Model, batch: Any, key: jax.Array | None = None) -> Scalars:
        """The loss and its outputs, in inference mode. It gets `key` only if it must have one."""
        params = self.skeleton.for_inference(model.weights, model.fixed)
        keywords = {"key": key} if self.needs_key else {}
        value, outputs, _ = self._loss(params, batch, model.model_state, **keywords)
        return {"loss": value.astype(float)} | outputs

    def validate(self, model: Model, batch: Any) -> Scalars:
        """The loss, its outputs and the metrics, in inference mode. Any new state is dropped."""
        row = merge(self.score(model, batch), self.measure(model, batch))
        return {f"val_{name}": value for name, value in row.items()}

    def _loss(
        self, params: Any, batch: Any, state: Any, **keywords: Any
    ) -> tuple[jax.Array, Scalars, Any]:
        try:
            returned = self.loss(params, batch, **_keyword(state), **keywords)
        except Exception as error:
            shapes = jax.tree.map(jnp.shape, batch)
            error.add_note(
                f"sgdx calls loss(params, batch); the batch had shapes {shapes!s:.400}. "
                "If data is a list of batches, pass iter(data)"
            )
            raise
        value, *rest = returned if isinstance(returned, tuple) and returned else (returned,)
        needed = int(state is not None)
        is_real = _is_scalar(value) and jnp.issubdtype(jnp.result_type(value), jnp.floating)
        if not is_real or len(rest) not in (needed, needed + 1):
            raise TypeError(
                "loss must return a real floating-point scalar, the mean over the batch, "
                f"{'then the new model_state, ' * needed}and optionally a dict of scalars; "
                f"it returned {_describe(returned)}"
            )
        outputs = _scalars("the loss's extra outputs", rest[-1]) if len(rest) > needed else {}
        return jnp.asarray(value), outputs, _like(state, rest[0]) if needed else None


def merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Two sets of entries for the history."""
    if taken := first.keys() & second.keys():
        raise ValueError(f"the loss's outputs and the metrics both have {sorted(taken)}")
    return first | second


def _keyword(state: Any) -> dict[str, Any]:
    # A new tree for each call, because Equinox invalidates a State once it has been updated.
    return {} if state is None else {"model_state": jax.tree.map(lambda x: x, state)}


def _like(old: Any, new: Any) -> Any:
    def form(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(jnp.shape(x), jnp.result_type(x)) for x in leaves]

    if form(old) != form(new):
        raise TypeError(
            "the model_state that loss returns must have the structure, shapes and dtypes of "
            f"the one it is given: {_describe(old)} became {_describe(new)}"
        )
    return new


def _scalars(what: str, entries: Any) -> Scalars:
    if not isinstance(entries, Mapping) or not all(map(_is_scalar, entries.values())):
        raise TypeError(
            f"{what} must be a dict of scalars, such as {{'accuracy': ...}}, not "
            f"{_describe(entries)}. A model's changing state goes through model_state="
        )
    if taken := _RESERVED & set(entries):
        raise ValueError(f"{what} use a name that the history has already: {sorted(taken)}")
    return {name: jnp.asarray(value, float) for name, value in entries.items()}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _describe(tree: Any) -> str:
    types = jax.tree.map(lambda x: jax.typeof(x) if hasattr(x, "dtype") else x, tree)
    return f"{types!s:.400}"
