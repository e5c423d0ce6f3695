"""`fit`: its arguments, and how they become a run."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from sgdx.training import driver
from sgdx.training.arrays import Arrays, Inputs
from sgdx.training.batches import Batches, Sampling, check_count, check_length
from sgdx.training.driver import Mode
from sgdx.training.objective import Metrics
from sgdx.training.records import Position
from sgdx.training.results import Checkpoint, FitResult
from sgdx.training.run import Run
from sgdx.training.stepping import Optimizer, check_optimizer
from sgdx.training.stopping import Snapshot, unpacked
from sgdx.training.stream import Stream, is_stream, length


def fit(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    optimizer: Optimizer,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    key: jax.Array | int | None = None,
    sampling: Sampling = "shuffle",
    model_state: Any = None,
    tables: Any = None,
    validation: Any = None,
    metrics: Metrics | None = None,
    monitor: str | None = None,
    mode: Mode | None = None,
    patience: int | None = None,
    record_every: int | None = None,
    callback: Callable[[FitResult], Any] | None = None,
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
        loss: `loss(params, batch)`, a mean over the batch; or a pair of that and a dict of scalars
            for the history. If it has a parameter named `key`, it gets a fresh key at each step,
            and none during validation.
        params: a pytree, whose floating-point leaves are trained; an NNX module, whose `Param`s are
            trained and whose other variables are carried along; or an earlier `FitResult` or
            `Checkpoint`, to carry on. Your arrays are left intact.
        data: a pytree of arrays with one row per example; an iterator or a loader of batches; or
            None if the loss needs no data.
        optimizer: anything with optax's `init` and `update`.
        batch_size: examples per step, for arrays; None is the full batch. An epoch has
            ⌈n / batch_size⌉ steps, and a short last batch counts in proportion to its size.
        epochs: how many more epochs, or passes over a loader, to run. Arrays default to 1.
        steps: how many more steps to run, in place of `epochs`.
        key: a random key or a seed, for mini-batches and dropout. Keep it when carrying on.
        sampling: `"shuffle"` uses each example once an epoch; `"independent"` draws with
            replacement.
        model_state: the first value of state that the model returns, such as Linen's batch
            statistics or an Equinox `State`. The loss and the metrics then get `model_state=`,
            and the loss returns the new one second. A checkpoint's own takes its place.
        tables: a mask of the embedding tables to update by rows, as for `row_grad`.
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
        record_every: steps between records within an epoch. Each epoch, and the run, also ends
            with one. Data of unknown length default to 100.
        callback: called at each record with the `FitResult` so far, which it may keep. The run
            ends if it returns `"stop"`.
        progress: whether a run of more than a second shows a progress bar.

    Raises:
        DivergenceError: if the training loss, the monitored value or a weight stops being finite.
    """
    start = params.checkpoint if isinstance(params, FitResult) else params
    if not isinstance(start, Checkpoint):
        start = Checkpoint(params, None)
    if start.model_state is not None:
        model_state = start.model_state
    loop, model = driver.prepare(
        loss, start.params, model_state, tables, validation, metrics, monitor, patience is not None
    )
    check_optimizer(optimizer, by_rows=tables is not None)
    check_length(epochs, steps, record_every)
    if patience is not None:
        check_count("patience", patience, least=0)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the result so far, got {callback!r:.60}")

    source: Arrays | Stream
    if is_stream(data):
        _check_stream(data, batch_size, sampling, epochs, steps, validation, metrics)
        if loop.stops_on_training and (record_every or not length(data)):
            raise ValueError(
                f"patience must measure {loop.monitor} at each record's weights, and these data "
                "cannot be read again there. Pass validation= and monitor a val_ entry: some "
                "training examples will do. Or pass a loader that has a len, with no record_every"
            )
        keys = _one_key(key, loop.objective.takes_key)
        held_out = None if validation is None or is_stream(validation) else [validation]
        model, keys, held_out = driver.place((model, keys, held_out))
        source = Stream(loop, optimizer, data, held_out or validation, keys, record_every)
    else:
        batches = Batches.of(data, batch_size, sampling, record_every)
        keys = _one_key(key, batches.sampling is not None or loop.objective.takes_key)
        model, inputs = driver.place((model, Inputs.of(data, validation, keys)))
        source = Arrays(loop, optimizer, batches, inputs)

    metric, best, failures = unpacked(start.metric, model, start.state)
    first = Snapshot.of(model, start.state, metric, Position(start.epoch, start.offset, start.step))
    run = Run(source, validation, mode, patience, callback, progress)
    return run.train(first, epochs, steps, best=best, failures=failures)


def _one_key(key: Any, needed: bool) -> jax.Array:
    keys = driver.as_keys(key, needed)
    if keys.shape:
        raise ValueError(f"fit takes one key, got {keys.size}; sgdx.sweep runs many seeds")
    return keys


def _check_stream(
    data: Any,
    batch_size: int | None,
    sampling: Sampling,
    epochs: int | None,
    steps: int | None,
    validation: Any,
    metrics: Metrics | None,
) -> None:
    if batch_size is not None or sampling != "shuffle":
        raise ValueError(
            "batch_size and sampling are for arrays; an iterator's items are taken as whole batches"
        )
    if epochs is None and steps is None:
        raise ValueError(
            "an iterator may never end: pass steps=, or epochs= for whole passes over the data"
        )
    if isinstance(data, Iterator) and (epochs or 0) > 1:
        raise ValueError(
            f"an iterator can be read only once, not for epochs={epochs}; pass a loader that can "
            "start again, or chain the passes and give steps="
        )
    if metrics is not None and validation is None:
        raise ValueError(
            "metrics need validation= when data is an iterator; to measure the training batches, "
            "let the loss return (value, {'accuracy': ...})"
        )
