"""`fit`: its arguments, and how they become a run."""

from collections.abc import Callable
from typing import Any

import jax

from sgdx._trees import PyTree
from sgdx.links.foreign import Transformation
from sgdx.training.arguments import check_count, check_length, is_stream, to_devices
from sgdx.training.arrays import ArraySource
from sgdx.training.batches import Batches, Sampling
from sgdx.training.loss import Loss, Metrics
from sgdx.training.processes import as_global, check_same, exchange, spanning_mesh
from sgdx.training.results import Checkpoint, FitResult, unpack
from sgdx.training.run import Mode, Run
from sgdx.training.stepping import check_optimizer
from sgdx.training.stream import StreamSource
from sgdx.training.supervisor import Supervisor
from sgdx.training.trainer import GivenOptimizer, prepare


def fit(
    loss: Loss,
    params: PyTree,
    data: Any,
    optimizer: Transformation,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    key: jax.Array | int | None = None,
    sampling: Sampling = "shuffle",
    model_state: PyTree = None,
    tables: PyTree = None,
    release_gradients: bool = False,
    validation: Any = None,
    metrics: Metrics | None = None,
    monitor: str | None = None,
    mode: Mode | None = None,
    patience: int | None = None,
    record_every: int | None = None,
    callback: Callable[[FitResult], object] | None = None,
    progress: bool = True,
) -> FitResult:
    """Minimise `loss` over `data` with any optax-style optimizer.

    >>> x = jnp.linspace(-1, 1, 50)
    >>> def loss(w, batch):
    ...     return jnp.mean((w * batch["x"] - batch["y"]) ** 2)
    >>> data = {"x": x, "y": 3 * x}
    >>> result = sgdx.fit(loss, 0.0, data, optax.sgd(0.3), batch_size=8, epochs=10, key=0)
    >>> print(f"{result.params:.3f}", result.history["step"][-1])
    3.000 70

    Args:
        loss: `loss(params, batch)`, which returns a mean over the batch, and optionally a dict of
            scalars for the history. If it has a parameter named `key`, it gets a fresh key at each
            step, and none during validation.
        params: a pytree, whose floating-point leaves are trained; an NNX module, whose `Param`s are
            trained and whose other variables are carried along; or an earlier `FitResult` or
            `Checkpoint`, to carry on. Your arrays are left intact.
        data: a pytree of arrays with one row per example; an iterator or a loader of batches; or
            None if the loss needs no data. If `params` lie on a mesh that spans processes, each
            process's batches are its share of the global batch, and arrays must be global.
        optimizer: anything with optax's `init` and `update`.
        batch_size: examples per step, for arrays; None is the full batch. An epoch has
            ⌈n / batch_size⌉ steps, and a short last batch counts in proportion to its size.
        epochs: how many more epochs, or passes over a loader, to run. Arrays default to 1.
        steps: how many more steps to run, in place of `epochs`.
        key: a random key or a seed, for mini-batches and dropout. To carry on, pass the same one.
        sampling: `"shuffle"` uses each example once an epoch; `"independent"` draws with
            replacement.
        model_state: the initial value of any state that the model returns, such as Linen's batch
            statistics or an Equinox `State`. The loss and the metrics then get `model_state=`,
            and the loss returns the new state after its value. A checkpoint's state overrides it.
        tables: a mask of the embedding tables to update by rows, as for `row_grad`.
        release_gradients: whether to step each layer as its gradient appears, as `train_step`
            does, which saves the gradient's memory.
        validation: data on which the loss and the metrics are evaluated at each record: arrays,
            or a loader if `data` is an iterator or a loader.
        metrics: `metrics(params, data)`, a dict of scalars. With validation data their names
            gain `val_`; without, they are evaluated on the training data.
        monitor: the entry of the history that `patience` and `schedules.on_plateau` follow: by
            default `"val_loss"`, or `"loss"` without validation data.
        mode: whether that entry should fall (`"min"`) or rise (`"max"`). Not needed for a name
            that ends in `loss` or `error`.
        patience: stop when more than this many records in a row fail to improve on the best.
            The result is then the run at its best record, with the whole history. If it follows
            the training loss, each record measures that at the record's own weights.
        record_every: steps between records (rows of the history) within an epoch. Each epoch, and
            the run, also ends with one. For data of unknown length the default is 100.
        callback: called at each record with the `FitResult` so far, which it may keep. The run
            ends if it returns `"stop"`.
        progress: whether a run of more than a second shows a progress bar.

    Raises:
        DivergenceError: if the training loss, the monitored value or a weight stops being finite.
    """
    saved = params.checkpoint if isinstance(params, FitResult) else params
    if not isinstance(saved, Checkpoint):
        saved = Checkpoint(params, None)
    trainer, model = prepare(
        loss,
        saved.params,
        GivenOptimizer(optimizer),
        key=key,
        model_state=model_state if saved.model_state is None else saved.model_state,
        tables=tables,
        validation=validation,
        metrics=metrics,
        monitor=monitor,
        stopping=patience is not None,
        release_gradients=release_gradients,
    )
    check_optimizer(optimizer, by_rows=tables is not None)
    epochs, steps, record_every = check_length(epochs, steps, record_every)
    if patience is not None:
        patience = check_count("patience", patience, least=0)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the result so far, got {callback!r:.60}")
    if trainer.key.ndim:
        raise ValueError(f"fit takes one key, got {trainer.key.size}; sgdx.sweep runs many seeds")

    if mesh := spanning_mesh((model, data, validation)):
        check_same(mesh, epochs=epochs, steps=steps, record_every=record_every, patience=patience)
        check_same(mesh, batch_size=batch_size, step=saved.step, validation=validation is not None)
        check_same(mesh, sampling=sampling, release_gradients=release_gradients)
        check_same(mesh, key=jax.random.key_data(trainer.key))
        data, validation = as_global(mesh, "data", data), as_global(mesh, "validation", validation)
        # A callback's result takes compiled calls, which every process must make.
        if any(exchange(mesh, callback is not None)) and callback is None:
            callback = _ignore

    source: ArraySource | StreamSource
    if is_stream(data):
        if batch_size is not None or sampling != "shuffle":
            raise ValueError(
                "batch_size and sampling are for arrays; an iterator's items are whole batches"
            )
        if is_stream(validation):
            model, trainer = to_devices((model, trainer))
        else:
            model, trainer, validation = to_devices((model, trainer, validation))
        source = StreamSource(trainer, data, validation, record_every)
        source.check(epochs, steps)
    else:
        batches = Batches.of(data, batch_size, sampling, record_every)
        source = ArraySource(trainer, data, validation, batches)
        source.check(key)
        model, source = to_devices((model, source))

    start, best, failures = unpack(saved, model)
    run = Run(source, start, mode, stopping=patience is not None)
    return Supervisor(run, progress, callback, patience, best, failures).train(epochs, steps)


def _ignore(result: FitResult) -> None:
    """The callback of a process that has none, when another has one."""
