"""`train_step`, and its report of the gradients that it cannot free early."""

import dataclasses
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgdx import _frameworks, _trees
from sgdx._static import Frame, Static
from sgdx._trees import PyTree
from sgdx.links.foreign import Transformation, as_link
from sgdx.release.program import Program, size
from sgdx.release.schedule import Schedule
from sgdx.state.format import State


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What a `train_step` does with one model's gradients.

    Attributes:
        backward_passes: 1, and one more for each norm that must be known before any weight moves.
        held: for each weight whose gradient is not freed as it appears, the reason. Largest first.
        held_share: the part of the model's elements that those weights have.
    """

    backward_passes: int
    held: Mapping[str, str]
    held_share: float

    def __str__(self) -> str:
        lines = [f"backward passes: {self.backward_passes}", f"held: {self.held_share:.1%}"]
        for reason in dict.fromkeys(self.held.values()):
            names = ", ".join(name for name, own in self.held.items() if own == reason)
            lines.append(f"  {reason}: {names or 'params'}")
        return "\n".join(lines)


class _Rest(NamedTuple):
    """The leaves of `params` that are not trained. Each list has None at the others' places."""

    arrays: list[Array | None]
    settings: Static

    def joined(self, weights: PyTree) -> PyTree:
        leaves, treedef = _trees.flatten(weights)
        places = zip(leaves, self.arrays, self.settings.value, strict=True)
        return treedef.unflatten(next((x for x in own if x is not None), None) for own in places)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Setting:
    """A leaf of `aux` that JAX cannot trace, such as a string or an Equinox module's function."""

    leaf: Static


def _with_settings_boxed(aux: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: x if hasattr(x, "dtype") or isinstance(x, Number) else _Setting(Static(x)), aux
    )


def _with_settings_unboxed(tree: PyTree) -> PyTree:
    def is_boxed(x: object) -> bool:
        return isinstance(x, _Setting)

    return jax.tree.map(lambda x: x.leaf.value if is_boxed(x) else x, tree, is_leaf=is_boxed)


class TrainStep:
    """The result of `train_step`."""

    def __init__(self, loss: Callable[..., Any], opt: Transformation, has_aux: bool) -> None:
        self._loss, self._opt, self._has_aux = loss, opt, has_aux
        self._offers_loss = as_link(opt).calls_keywords
        self.__name__ = "train_step"

        def train_step(frame: Frame, numbers: list[Array]) -> Any:
            return self._schedule(*frame.fill(numbers)).run()

        self._compiled = jax.jit(train_step, static_argnums=0)

    def __call__(
        self, state: PyTree, params: PyTree, *args: PyTree, **extra_args: object
    ) -> tuple[Any, Any, Any]:
        """`(state, params, value)`, or `(state, params, (value, aux))` with `has_aux`."""
        weights, rest = _split(params)
        given = state, weights, rest, args, extra_args
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given)):
            state, weights, returned = self._schedule(*given).run()
        else:
            state, weights, returned = self._compiled(*Frame.of(given))
        return state, rest.joined(weights), _with_settings_unboxed(returned)

    def explain(
        self, state: PyTree, params: PyTree, *args: PyTree, **extra_args: object
    ) -> Explanation:
        """What a call with these arguments does. It runs nothing, so shapes will do for arrays."""
        frame, numbers = Frame.of((state, *_split(params), args, extra_args))
        found: list[Explanation] = []
        jax.eval_shape(lambda x: found.append(_explained(self._schedule(*frame.fill(x)))), numbers)
        return found[0]

    def _schedule(
        self,
        state: PyTree,
        weights: PyTree,
        rest: _Rest,
        args: tuple[PyTree, ...],
        extra_args: dict[str, Any],
    ) -> Schedule:
        def loss(weights: PyTree) -> tuple[Array, PyTree]:
            return _checked(self._loss(rest.joined(weights), *args), self._has_aux)

        def step(returned: Any, grads: PyTree, state: PyTree, weights: PyTree) -> Any:
            keywords = extra_args
            if self._offers_loss:
                # A line search reads these, but `on_plateau` is to see only the caller's metric.
                keywords = {
                    "value": returned[0],
                    "grad": grads,
                    "value_fn": lambda weights, metric=None: loss(weights)[0],
                    "metric": extra_args.get("value"),
                } | extra_args
            if hasattr(self._opt, "step"):
                state, new = self._opt.step(grads, state, rest.joined(weights), **keywords)
                new = _split(new)[0]
            else:
                opt = optax.with_extra_args_support(self._opt)
                updates, state = opt.update(grads, state, weights, **keywords)
                new = optax.apply_updates(weights, updates)
            new = jax.tree.map(_gathered, weights, new)
            return state, new, returned if self._has_aux else returned[0]

        return Schedule(Program(loss, step, state, weights))


def _explained(schedule: Schedule) -> Explanation:
    gradients = schedule.program.gradients
    held = sorted(schedule.held, key=lambda path: (-size([gradients[path]]), path))
    return Explanation(
        sum(bool(sweep.backward) for sweep in schedule.sweeps),
        {"/".join(_frameworks.unboxed(path)): schedule.held[path] for path in held},
        size(gradients[path] for path in held) / max(size(gradients.values()), 1),
    )


def _split(params: PyTree) -> tuple[PyTree, _Rest]:
    """The weights, with None for the other leaves, and those others."""
    leaves, treedef = _trees.flatten(params)
    # A Python float is a weight, as for `jax.grad`, except in Equinox, where it is a setting.
    nodes = jax.tree.leaves(params, _frameworks.is_equinox_module)
    has_settings = any(map(_frameworks.is_equinox_module, nodes))
    kinds = [
        "weight" if _trees.is_trainable(x) and (hasattr(x, "dtype") or not has_settings)
        else "array" if hasattr(x, "dtype")
        else "setting"
        for x in leaves
    ]  # fmt: skip
    weights, arrays, settings = (
        [x if own == kind else None for x, own in zip(leaves, kinds, strict=True)]
        for kind in ("weight", "array", "setting")
    )
    if isinstance(params, State) or "weight" not in kinds:
        raise TypeError(
            f"params has no weights to train, got {params!r:.80}. The arguments of a train_step "
            "are (state, params, *args)"
        )
    return treedef.unflatten(weights), _Rest(arrays, Static(settings))


def _gathered(old: Array, new: Array) -> Array:
    """A state split by `over=` splits the new weight too, which then cannot overwrite the old."""
    sharding = jax.typeof(old).sharding
    is_moved = sharding.mesh.explicit_axes and jax.typeof(new).sharding != sharding
    return jax.sharding.reshard(new, sharding) if is_moved else new


def _checked(returned: Any, has_aux: bool) -> tuple[Array, PyTree]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    value: Any
    value, aux = (returned if is_pair else (None, None)) if has_aux else (returned, None)
    if not _trees.is_trainable(value) or jnp.iscomplexobj(value) or jnp.shape(value):
        wanted = "(a real scalar, aux)" if has_aux else "a real scalar, unless has_aux=True"
        types = jax.tree.map(lambda x: jax.typeof(x) if hasattr(x, "dtype") else x, returned)
        raise TypeError(f"loss must return {wanted}; it returned {types!s:.400}")
    return jnp.asarray(value), _with_settings_boxed(aux)


def train_step(loss: Callable[..., Any], opt: Transformation, has_aux: bool = False) -> TrainStep:
    """`jax.grad` and `opt.step` in one, stepping each layer as soon as its gradient appears.

    The result is called as `step(state, params, *args, **extra_args)`, and gives
    `(state, params, value)`. Each layer's gradient is freed at once. To overwrite the weights
    and the state in place too, call it through `jax.jit(step, donate_argnums=(0, 1))`.
    `step.explain(state, params, *args)` lists the gradients that have to be held.

    Args:
        loss: `loss(params, *args)`, which returns a scalar. Its layers may be scanned or unrolled.
        opt: a transformation of sgdx or optax. It is given the `extra_args`.
        has_aux: whether `loss` returns `(value, aux)`, which the step then gives as its `value`.

    >>> def loss(layers, x):
    ...     return jax.lax.scan(lambda x, w: (w * x, None), x, layers)[0]
    >>> opt, layers = sgdx.sgd(0.5), jnp.array([2.0, 3.0])
    >>> state, layers, value = train_step(loss, opt)(opt.init(layers), layers, 1.0)
    >>> print(value, layers)
    6.0 [0.5 2. ]
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function, got {loss!r:.80}; the order is (loss, opt)")
    return TrainStep(loss, opt, has_aux)
