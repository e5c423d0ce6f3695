"""`sweep`: a grid of hyperparameters and seeds, trained by one compiled program."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from sgdx.training import arrays, driver
from sgdx.training.arrays import Call, Inputs
from sgdx.training.batches import Batches, Sampling, check_length
from sgdx.training.driver import Mode
from sgdx.training.loop import Carry, Loop
from sgdx.training.objective import Metrics, Model
from sgdx.training.records import History, Position, Table, progress_bar
from sgdx.training.skeleton import split
from sgdx.training.stacking import stack_trees
from sgdx.training.stepping import Optimizer, check_optimizer, plateau_modes
from sgdx.training.stream import is_stream

# On a CPU, vmap gains while a step is mostly overhead, and is level at about this size.
_MOST_WEIGHTS_FOR_VMAP_ON_CPU = 200_000
# Once every run has diverged, the history is filled with NaN up to this many records.
_MOST_PADDING = 100_000


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns. Arrays start with an axis for each hyperparameter, then the seeds'.

    >>> runs = sgdx.sweep(lambda w, _: w**2, 1.0, None, sgdx.sgd, {"learning_rate": [0.25, 0.5]})
    >>> runs.params.tolist(), runs.history["loss"].shape
    ([0.5, 0.0], (2, 1))

    Attributes:
        params: the trained parameters of every run.
        state: the optimizer's state in every run.
        history: as in `FitResult`, with records on the last axis; `"step"` has that axis alone.
            A run's entries are NaN from its divergence on.
        diverged_at: the step, counted from 1, at which each run diverged; 0 if it did not.
        model_state: the model's state in every run, if `sweep` was given one.
    """

    params: Any
    state: Any
    history: History
    diverged_at: np.ndarray
    model_state: Any = None


def sweep(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    optimizer: Callable[..., Any],
    grid: Mapping[str, Any] | None = None,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    key: Any = None,
    sampling: Sampling = "shuffle",
    model_state: Any = None,
    tables: Any = None,
    validation: Any = None,
    metrics: Metrics | None = None,
    monitor: str | None = None,
    mode: Mode | None = None,
    record_every: int | None = None,
    progress: bool = True,
) -> SweepResult:
    """Run `fit` for every combination of hyperparameters and seeds, compiling once.

    >>> def loss(w, batch):
    ...     return jnp.mean((w - batch) ** 2)
    >>> grid = {"learning_rate": [0.1, 0.5, 100.0]}
    >>> runs = sgdx.sweep(loss, 0.0, jnp.arange(8.0), optax.sgd, grid, epochs=20)
    >>> runs.history["loss"].shape, runs.params[1].item(), runs.diverged_at.tolist()
    ((3, 20), 3.5, [0, 0, 9])

    Args:
        loss: as for `fit`.
        params: the parameters that every run starts from, or a function `init(key)`.
        data: a pytree of arrays with one row per example, or None.
        optimizer: a function such as `sgdx.adam`, called with one traced value for each name.
        grid: the values of each hyperparameter. Each name adds an axis to the results.
        key: one key or seed; or several, such as `range(3)`, which add a last axis of runs.
        batch_size, epochs, steps, sampling, model_state, tables, validation, metrics, monitor,
            mode, record_every, progress: as for `fit`.

    A run that diverges does not stop the others.
    """
    shape, values = _combinations(optimizer, grid or {}, by_rows=tables is not None)
    check_length(epochs, steps, record_every)
    if is_stream(data):
        raise TypeError("sweep needs its data as arrays; with an iterator, call fit for each run")
    batches = Batches.of(data, batch_size, sampling, record_every)
    makes_params = callable(params) and jax.tree_util.all_leaves([params])
    keys = _keys(key, makes_params or batches.sampling is not None)
    shape, keys = shape + keys.shape, keys.ravel()
    starts = [params(key) for key in keys] if makes_params else [params]
    loop, model = driver.prepare(loss, starts[0], model_state, tables, validation, metrics, monitor)
    _keys(key, loop.objective.takes_key)
    models = [model, *(Model(*split(start)[:2], model_state) for start in starts[1:])]
    models, inputs = driver.place((models, Inputs.of(data, validation, keys)))
    steps = batches.steps_in(epochs) if steps is None else int(steps)
    axes = _count_settings(values), len(keys)
    together = _vmap_pays(model.weights) and axes != (1, 1)
    runs = _Runs(loop, batches, driver.hashable(optimizer), axes if together else (1, 1))
    models = models if makes_params else models * len(keys)

    with progress_bar(math.prod(shape) * steps, progress) as bar:
        train = _train_together if together else _train_in_turn
        outcome, ends = train(runs, values, models, inputs, steps, mode, bar)
    run_axes = outcome[-1].ndim
    model, state, history, diverged_at = jax.tree.map(
        lambda x: x.reshape(shape + x.shape[run_axes:]), outcome
    )
    trained = loop.objective.skeleton.join(model.weights, model.fixed)
    return SweepResult(trained, state, history | {"step": ends}, diverged_at, model.model_state)


def _keys(key: Any, needed: bool) -> jax.Array:
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        raise ValueError(
            f"key={key} may be two seeds or one jax.random.PRNGKey. For seeds pass key.tolist(); "
            "for one key pass jax.random.key(seed) or jax.random.wrap_key_data(key)"
        )
    return driver.as_keys(key, needed)


def _combinations(
    optimizer: Any, grid: Mapping[str, Any], by_rows: bool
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
    # Traced values cannot be checked, so optimizers are first made from plain numbers.
    for chosen in itertools.product(*map(_least_likely, axes.values())):
        check_optimizer(optimizer(**dict(zip(axes, chosen, strict=True))), by_rows)
    return shape, values


def _least_likely(axis: np.ndarray) -> set[float]:
    """The values that would fail a check on their range, or on being whole, if any would."""
    return {axis[place].item() for place in (axis.argmin(), axis.argmax(), (axis % 1).argmax())}


def _vmap_pays(weights: Any) -> bool:
    if jax.default_backend() != "cpu":
        return True
    # vmap makes convolutions grouped, and XLA runs those at half the speed on a CPU.
    leaves = jax.tree.leaves(weights)
    has_kernels = any(leaf.ndim > 2 for leaf in leaves)
    return not has_kernels and sum(leaf.size for leaf in leaves) <= _MOST_WEIGHTS_FOR_VMAP_ON_CPU


class _Runs(NamedTuple):
    """All that is static in a sweep."""

    loop: Loop
    batches: Batches
    make: Callable[..., Optimizer]
    shape: tuple[int, int]  # how many settings and seeds run together. A count of 1 has no axis

    def map(self, function: Any, setting_axes: tuple, seed_axes: tuple) -> Any:
        """`function(values, ...)` for every setting and seed. Settings share a seed's batches."""
        settings, seeds = self.shape
        function = jax.vmap(function, (None, *seed_axes)) if seeds > 1 else function
        return jax.vmap(function, (0, *setting_axes)) if settings > 1 else function


def _train(
    runs: _Runs, values: Any, model: Model, inputs: Inputs, steps: int, mode: Any, bar: tqdm
) -> tuple[tuple[Model, Any, History, np.ndarray], np.ndarray]:
    """The models, states, history and steps of divergence; and the step of each record."""

    def compiled(carry: Carry, call: Call) -> Any:
        return _advance(runs, values, carry, inputs, call)

    monitor, batches = runs.loop.monitor, runs.batches
    epochs, rest = divmod(steps, batches.steps)
    planned = min(epochs * batches.records - (-rest // batches.stride), _MOST_PADDING)
    carry, plateaus = _begin(runs, values, model)
    driver.maximises(monitor, mode, plateaus, stopping=False)
    carry, diverged_at = driver.place(carry), np.zeros(carry.metric.shape, np.int64)
    start, table = Position(0, 0, 0), Table(expected=planned)
    for records in arrays.run(compiled, batches, inputs.key, carry, start, steps, False, bar):
        table.extend(records.rows)
        diverged_at = np.where(diverged_at == 0, records.diverged_at, diverged_at)
        if diverged_at.all():
            break
    carry, history = records.carry, table.history()
    if history[monitor].size and not np.isfinite(history[monitor][0]).any():
        driver.blame_validation(inputs.validation, monitor)
    # No loss comes after the last update to show that it went wrong.
    broken = driver.is_broken(carry.model, model, carry.metric.ndim, inputs.key.ndim)
    diverged_at = np.where((diverged_at == 0) & broken, steps, diverged_at)
    ends = history.pop("step")
    ends = ends if len(ends) >= planned else batches.ends(0, steps, planned, one_epoch=False)
    history = {name: _padded(np.moveaxis(x, 0, -1), len(ends)) for name, x in history.items()}
    if diverged_at.any():
        lost = (diverged_at[..., None] > 0) & (ends >= diverged_at[..., None])
        history = {name: np.where(lost, np.nan, x) for name, x in history.items()}
    return (_end(runs, values, carry, inputs), carry.state, history, diverged_at), ends


def _padded(column: np.ndarray, size: int) -> np.ndarray:
    widths = [(0, 0)] * (column.ndim - 1) + [(0, size - column.shape[-1])]
    return np.pad(column, widths, constant_values=np.nan) if widths[-1][1] else column


def _train_together(
    runs: _Runs, values: Any, models: list[Model], inputs: Inputs, *rest: Any
) -> tuple[Any, np.ndarray]:
    settings, seeds = runs.shape
    values = values if settings > 1 else {name: column[0] for name, column in values.items()}
    model, key = (stack_trees(models), inputs.key) if seeds > 1 else (models[0], inputs.key[0])
    return _train(runs, values, model, inputs._replace(key=key), *rest)


def _train_in_turn(
    runs: _Runs, values: Any, models: list[Model], inputs: Inputs, *rest: Any
) -> tuple[Any, np.ndarray]:
    def train(setting: int, seed: int) -> Any:
        chosen = {name: column[setting] for name, column in values.items()}
        return _train(runs, chosen, models[seed], inputs._replace(key=inputs.key[seed]), *rest)

    shape = _count_settings(values), len(models)
    outcomes, all_ends = zip(*(train(*index) for index in np.ndindex(shape)), strict=True)
    ends = max(all_ends, key=len)
    for _, _, history, _ in outcomes:
        history |= {name: _padded(column, len(ends)) for name, column in history.items()}
    return stack_trees(outcomes) if len(outcomes) > 1 else outcomes[0], ends


def _count_settings(values: Any) -> int:
    return max(map(len, values.values()), default=1)


@functools.partial(jax.jit, static_argnums=0)
def _begin(runs: _Runs, values: Any, model: Model) -> tuple[Carry, list[jax.Array]]:
    def begin(values: Any, model: Model) -> tuple[Carry, list[jax.Array]]:
        model = driver.own_copy(model)
        state = runs.make(**values).init(model.weights)
        return driver.own_copy(Carry(model, state, 0.0, False)), plateau_modes(state)

    return runs.map(begin, (None,), (0,))(values, model)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(runs: _Runs, values: Any, carry: Carry, inputs: Inputs, call: Call) -> Any:
    def one(values: Any, key: jax.Array, order: Any, carry: Carry, span: Any) -> Any:
        own = runs.make(**values), inputs._replace(key=key)
        return arrays.record(runs.loop, runs.batches, *own, order, carry, span)

    # Inside the loop, so that the runs' values lie side by side in each record.
    record = runs.map(one, (None, None, 0, None), (0, 0, 0, None))
    record = functools.partial(record, values, inputs.key, call.order)
    return arrays.advance(record, runs.batches, carry, call.extent)


@functools.partial(jax.jit, static_argnums=0)
def _end(runs: _Runs, values: Any, carry: Carry, inputs: Inputs) -> Model:
    def end(values: Any, carry: Carry, key: jax.Array) -> Model:
        own = inputs._replace(key=key)
        return arrays.predict(runs.loop, runs.batches, runs.make(**values), carry, own)

    return runs.map(end, (0, None), (0, 0))(values, carry, inputs.key)
