"""`sweep`: a grid of hyperparameters and seeds, trained by one compiled program."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sgdx.training import driver
from sgdx.training.batches import Batches, Sampling, check_count
from sgdx.training.driver import History
from sgdx.training.loop import Inputs, Loop, Metrics, takes_key
from sgdx.training.skeleton import split
from sgdx.training.stepping import Carry, check_optimizer, eval_params

# On a CPU, vmap gains while a step is mostly overhead, and is level at about this size.
_MOST_WEIGHTS_FOR_VMAP_ON_CPU = 200_000


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns. Arrays start with an axis for each hyperparameter, then the seeds'.

    Attributes:
        params: the trained parameters of every run.
        state: the optimizer's state in every run.
        history: as in `FitResult`, with records on the last axis; `"step"` has that axis alone.
            A run's entries are NaN from its divergence on.
        diverged_at: the step, counted from 1, at which each run diverged; 0 if it did not.
    """

    params: Any
    state: Any
    history: History
    diverged_at: np.ndarray


def sweep(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    optimizer: Callable[..., Any],
    grid: Mapping[str, Any] | None = None,
    *,
    batch_size: int | None = None,
    epochs: int = 1,
    key: Any = None,
    sampling: Sampling = "shuffle",
    validation: Any = None,
    metrics: Metrics | None = None,
    monitor: str | None = None,
    record_every: int | None = None,
    progress: bool = True,
) -> SweepResult:
    """Run `fit` for every combination of hyperparameters and seeds, compiling once.

    >>> import jax.numpy as jnp, optax, sgdx
    >>> def loss(w, batch):
    ...     return jnp.mean((w - batch) ** 2)
    >>> grid = {"learning_rate": [0.1, 0.5, 100.0]}
    >>> runs = sgdx.sweep(loss, 0.0, jnp.arange(8.0), optax.sgd, grid, epochs=20)
    >>> runs.history["loss"].shape, runs.params[1].item(), runs.diverged_at.tolist()
    ((3, 20), 3.5, [0, 0, 9])

    Args:
        params: the parameters that every run starts from, or a function `init(key)`.
        optimizer: a function such as `sgdx.adam`, called with one traced value for each name.
        grid: the values of each hyperparameter. Each name adds an axis to the results.
        key: one key or seed; or several, such as `range(3)`, which add a last axis of runs.

    The other arguments are those of `fit`. A run that diverges does not stop the others.
    """
    driver.check_loss(loss)
    shape, values = _combinations(optimizer, grid or {})
    batches = Batches.of(data, batch_size, sampling, record_every)
    makes_params = callable(params) and jax.tree_util.all_leaves([params])
    keys = driver.as_keys(key, makes_params or batches.sampling is not None or takes_key(loss))
    shape, keys = shape + keys.shape, keys.ravel()
    starts = [split(params(key)) for key in keys] if makes_params else [split(params)]
    skeleton = starts[0][2]
    loop = driver.make_loop(loss, skeleton, batches, validation, metrics, monitor)
    weights, fixed = _stack([start[:2] for start in starts])
    if not makes_params:
        weights, fixed = jax.tree.map(lambda x: x.repeat(len(keys), axis=0), (weights, fixed))
    weights, inputs = driver.place((weights, Inputs(data, validation, fixed, keys)))
    span = range(check_count("epochs", epochs, least=0))
    make = driver.hashable(optimizer)

    with driver.progress_bar(math.prod(shape) * len(span) * batches.steps, progress) as bar:
        train = _train if _vmap_pays(loop, *starts[0][:2], inputs) else _train_in_turn
        outcome = train(loop, make, values, weights, inputs, span, bar)
    weights, state, history, diverged_at = outcome
    fixed = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(diverged_at), *x.shape)), fixed)
    weights, fixed, state, history, diverged_at = jax.tree.map(
        lambda x: x.reshape(shape + x.shape[2:]), (weights, fixed, state, history, diverged_at)
    )
    history["step"] = batches.steps_before(np.arange(len(span) * batches.records) + 1)
    return SweepResult(skeleton.join(weights, fixed), state, history, diverged_at)


def _combinations(
    optimizer: Any, grid: Mapping[str, Any]
) -> tuple[tuple[int, ...], dict[str, np.ndarray]]:
    """The grid's shape, and each hyperparameter's value in every combination."""
    if not callable(optimizer):
        raise TypeError(
            "sweep needs a function that makes the optimizer, such as sgdx.adam or "
            f"lambda: sgdx.adam(1e-3); got {optimizer!r:.80}"
        )
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict such as {{'learning_rate': [...]}}, got {grid!r}")
    axes = {name: np.asarray(values) for name, values in grid.items()}
    for name, axis in axes.items():
        if axis.ndim != 1 or not axis.size or axis.dtype.kind not in "iuf":
            raise ValueError(f"grid[{name!r}] must be a list of numbers, got {grid[name]!r}")
    columns = np.meshgrid(*axes.values(), indexing="ij")
    values = {name: column.ravel() for name, column in zip(axes, columns, strict=True)}
    shape = tuple(len(axis) for axis in axes.values())
    # Traced values cannot be checked, so each optimizer is first made from plain numbers.
    for index in range(math.prod(shape)):
        check_optimizer(optimizer(**{name: x[index].item() for name, x in values.items()}))
    return shape, values


def _vmap_pays(loop: Loop, weights: Any, fixed: Any, inputs: Inputs) -> bool:
    if jax.default_backend() != "cpu":
        return True
    if sum(leaf.size for leaf in jax.tree.leaves(weights)) > _MOST_WEIGHTS_FOR_VMAP_ON_CPU:
        return False
    # vmap makes convolutions grouped, and XLA runs those at half the speed on a CPU.
    traced = _first_loss.trace(loop, weights, inputs._replace(fixed=fixed, key=inputs.key[0]))
    return "conv_general_dilated" not in str(traced.jaxpr)


@functools.partial(jax.jit, static_argnums=0)
def _first_loss(loop: Loop, weights: Any, inputs: Inputs) -> jax.Array:
    batch = loop.batches.take(inputs.data, loop.batches.draw(inputs.key), 0, loop.batches.size)
    return loop.batch_loss(loop.skeleton.join(weights, inputs.fixed), batch, inputs.key)


def _train(
    loop: Loop,
    make: Any,
    values: Any,
    weights: Any,
    inputs: Inputs,
    span: range,
    bar: Any,
    together: bool = True,
) -> Any:
    def advance(carry: Carry, first: int, count: int) -> Any:
        return _advance(loop, make, together, values, carry, inputs, first, count)

    carry = driver.place(driver.own_copy(_begin(make, together, values, weights)))
    carry, history, diverged_at = driver.run(advance, carry, loop.batches, span, bar)
    del history["step"]
    return _end(make, together, values, carry), carry.state, history, diverged_at


def _train_in_turn(
    loop: Loop, make: Any, values: Any, weights: Any, inputs: Inputs, span: range, bar: Any
) -> Any:
    def train(setting: int, seed: int) -> Any:
        own, fixed, key = jax.tree.map(lambda x: x[seed], (weights, inputs.fixed, inputs.key))
        chosen = {name: column[setting] for name, column in values.items()}
        own_inputs = inputs._replace(fixed=fixed, key=key)
        return _train(loop, make, chosen, own, own_inputs, span, bar, together=False)

    settings, seeds = range(_count_settings(values)), range(len(inputs.key))
    return _stack([_stack([train(setting, seed) for seed in seeds]) for setting in settings])


def _count_settings(values: Any) -> int:
    return max(map(len, values.values()), default=1)


def _stack(trees: list[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        return jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.stack(leaves)

    return jax.tree.map(stack, *trees)


def _over_runs(
    function: Any, together: bool, values: Any, setting_axes: tuple, seed_axes: tuple
) -> Any:
    """`function(values, ...)` for every setting and seed. Settings share a seed's batches."""
    if not together:
        return function
    over_seeds = jax.vmap(function, (None, *seed_axes))
    return jax.vmap(over_seeds, (0, *setting_axes), axis_size=_count_settings(values))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _begin(make: Any, together: bool, values: Any, weights: Any) -> Carry:
    def begin(values: Any, weights: Any) -> Carry:
        return Carry(weights, make(**values).init(weights), jnp.array(jnp.nan, float))

    return _over_runs(begin, together, values, (None,), (0,))(values, weights)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _advance(
    loop: Loop,
    make: Any,
    together: bool,
    values: Any,
    carry: Carry,
    inputs: Inputs,
    first: int,
    count: int,
) -> Any:
    def advance(values: Any, carry: Carry, fixed: Any, key: jax.Array) -> Any:
        own_inputs = inputs._replace(fixed=fixed, key=key)
        return loop.advance(make(**values), carry, own_inputs, first, count)

    mapped = _over_runs(advance, together, values, (0, None, None), (0, 0, 0))
    return mapped(values, carry, inputs.fixed, inputs.key)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _end(make: Any, together: bool, values: Any, carry: Carry) -> Any:
    def end(values: Any, carry: Carry) -> Any:
        return eval_params(make(**values), carry.state, carry.weights)

    return _over_runs(end, together, values, (0,), (0,))(values, carry)
