"""`sweep`: a grid of hyperparameters and seeds, trained by one compiled program."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from sgdx._trees import PyTree
from sgdx.links.foreign import Transformation
from sgdx.training.arguments import as_keys, check_length, is_stream, require_key, to_devices
from sgdx.training.arrays import ArraySource
from sgdx.training.batches import Batches, Sampling
from sgdx.training.loss import Loss, Metrics, StaticFunction
from sgdx.training.model import Model, split
from sgdx.training.processes import spanning_mesh
from sgdx.training.records import History, Position, Snapshot
from sgdx.training.run import Mode, Run, progress_bar
from sgdx.training.stacking import stack_trees
from sgdx.training.stepping import check_optimizer
from sgdx.training.trainer import Carry, Trainer, prepare

# On a CPU, vmap is faster while a step is mostly overhead, and breaks even at about this size.
_MOST_WEIGHTS_FOR_VMAP_ON_CPU = 200_000
# Once every run has diverged, the history is filled with NaN up to this many records.
_MOST_PADDING = 100_000


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns. Arrays lead with an axis for each hyperparameter, then one of seeds.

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
    loss: Loss,
    params: PyTree,
    data: PyTree,
    optimizer: Callable[..., Transformation],
    grid: Mapping[str, ArrayLike] | None = None,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    key: jax.Array | np.ndarray | int | Sequence[jax.Array | int] | None = None,
    sampling: Sampling = "shuffle",
    model_state: PyTree = None,
    tables: PyTree = None,
    validation: PyTree = None,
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
        optimizer: a function such as `sgdx.adam`, called with traced values from `grid`, by name.
        grid: the values of each hyperparameter. Each name adds an axis to the results.
        key: one key or seed; or several, such as `range(3)`, which add a last axis of runs.
        batch_size, epochs, steps, sampling, model_state, tables, validation, metrics, monitor,
            mode, record_every, progress: as for `fit`.

    A run that diverges does not stop the others.
    """
    grid_shape, settings = _combinations(optimizer, grid or {}, by_rows=tables is not None)
    epochs, steps, record_every = check_length(epochs, steps, record_every)
    if is_stream(data):
        raise TypeError("sweep needs its data as arrays; with an iterator, call fit for each run")
    batches = Batches.of(data, batch_size, sampling, record_every)
    keys = _keys(key)
    shape, keys = grid_shape + keys.shape, keys.ravel()
    all_params = [params]
    if callable(params) and jax.tree_util.all_leaves([params]):
        require_key(key)
        all_params = list(map(params, keys))
    if spanning_mesh((all_params, data, validation)):
        raise ValueError(
            "sweep runs in one process, but these arrays lie on a mesh that spans several; call "
            "fit for each run, or give each process its own arrays and part of the grid"
        )
    trainer, model = prepare(
        loss,
        all_params[0],
        StaticFunction(optimizer),
        key=key,
        model_state=model_state,
        tables=tables,
        validation=validation,
        metrics=metrics,
        monitor=monitor,
    )
    source = ArraySource(dataclasses.replace(trainer, key=keys), data, validation, batches)
    source.check(key)
    models = [model, *(split(other, model_state)[0] for other in all_params[1:])]
    models, source = to_devices((models, source))

    steps = batches.steps_in(epochs) if steps is None else steps
    epochs, rest = divmod(steps, batches.steps)
    records = min(epochs * batches.records + math.ceil(rest / batches.stride), _MOST_PADDING)
    outcomes = []
    with progress_bar(math.prod(shape) * steps, progress) as bar:
        for group, start in _groups(source.trainer, settings, models):
            run = Run(source.with_trainer(group), Snapshot(start, Position()), mode, False, records)
            run.train(None, steps, bar)
            outcomes.append(_outcome(run))

    ends = max((outcome.history.pop("step") for outcome in outcomes), key=len)
    if len(ends) < records:
        ends = batches.record_ends(0, steps, records, one_epoch=False)
    model, state, history, diverged_at = _joined(outcomes, shape, ends)
    trained = trainer.functions.skeleton.join(model)
    return SweepResult(trained, state, history | {"step": ends}, diverged_at, model.model_state)


def _keys(key: object) -> jax.Array:
    if isinstance(key, jax.Array | np.ndarray) and (key.dtype, key.shape) == (np.uint32, (2,)):
        raise ValueError(
            f"key={key} may be two seeds or one jax.random.PRNGKey. For seeds pass key.tolist(); "
            "for one key pass jax.random.key(seed) or jax.random.wrap_key_data(key)"
        )
    return as_keys(key)


def _combinations(
    optimizer: Callable[..., Transformation], grid: Mapping[str, ArrayLike], by_rows: bool
) -> tuple[tuple[int, ...], dict[str, np.ndarray]]:
    """The grid's shape, and each hyperparameter's value in every combination, or setting."""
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
    settings = {name: column.ravel() for name, column in zip(axes, columns, strict=True)}
    # An optimizer cannot check traced values, so it is first made from plain numbers.
    for chosen in itertools.product(*map(_extremes, axes.values())):
        check_optimizer(optimizer(**dict(zip(axes, chosen, strict=True))), by_rows)
    return tuple(map(len, axes.values())), settings


def _extremes(axis: np.ndarray) -> set[float]:
    """The least, the greatest, and a fractional value: if any fails a check, one of these does."""
    is_fractional = axis != np.floor(axis)
    return {axis[i].item() for i in (axis.argmin(), axis.argmax(), is_fractional.argmax())}


def _groups(
    trainer: Trainer, settings: dict[str, np.ndarray], models: list[Model]
) -> Iterator[tuple[Trainer, Carry]]:
    """A trainer and a starting point for all the runs together, or else for each run in turn.

    `models` has one model for each seed, or one that all seeds share.
    """
    count, seeds = max(map(len, settings.values()), default=1), len(trainer.key)
    starts = [Carry.of(models[seed % len(models)]) for seed in range(seeds)]
    picks: Iterable[tuple[int | slice, int | slice]] = itertools.product(range(count), range(seeds))
    if _vmap_pays(models[0].weights):  # an axis of length 1 is dropped, to save a vmap
        picks = [(slice(None) if count > 1 else 0, slice(None) if seeds > 1 else 0)]
    for setting, seed in picks:
        values = {name: column[setting] for name, column in settings.items()}
        start = starts[seed] if isinstance(seed, int) else stack_trees(starts)
        yield dataclasses.replace(trainer, hyperparameters=values, key=trainer.key[seed]), start


def _vmap_pays(weights: PyTree) -> bool:
    if jax.default_backend() != "cpu":
        return True
    # vmap turns convolutions into grouped ones, which XLA runs at half the speed on a CPU.
    leaves = jax.tree.leaves(weights)
    has_kernels = any(leaf.ndim > 2 for leaf in leaves)
    return not has_kernels and sum(leaf.size for leaf in leaves) <= _MOST_WEIGHTS_FOR_VMAP_ON_CPU


class _Outcome(NamedTuple):
    """How some runs ended. The history's records are on its last axis."""

    model: Model
    state: Any
    history: History
    diverged_at: np.ndarray


def _outcome(run: Run) -> _Outcome:
    history = run.history.read()
    monitored = history[run.source.trainer.monitor]
    if monitored.size and not np.isfinite(monitored[0]).any():
        run.check_validation_is_finite()
    history = {name: np.moveaxis(column, 0, -1) for name, column in history.items()}
    model = run.checked_eval_model(run.now)
    return _Outcome(model, run.now.carry.state, history, run.diverged_at)


def _joined(outcomes: list[_Outcome], shape: tuple[int, ...], ends: np.ndarray) -> _Outcome:
    """All the runs in the grid's shape, with NaN in each one's history from its divergence on."""

    def padded(column: np.ndarray) -> np.ndarray:
        widths = [(0, 0)] * (column.ndim - 1) + [(0, len(ends) - column.shape[-1])]
        return np.pad(column, widths, constant_values=np.nan) if widths[-1][1] else column

    outcomes = [x._replace(history=jax.tree.map(padded, x.history)) for x in outcomes]
    joined = stack_trees(outcomes) if len(outcomes) > 1 else outcomes[0]
    run_axes = joined.diverged_at.ndim
    joined = jax.tree.map(lambda x: x.reshape(shape + x.shape[run_axes:]), joined)
    if not joined.diverged_at.any():
        return joined
    diverged_at = joined.diverged_at[..., None]
    lost = (diverged_at > 0) & (ends >= diverged_at)
    return joined._replace(
        history=jax.tree.map(lambda x: np.where(lost, np.nan, x), joined.history)
    )
