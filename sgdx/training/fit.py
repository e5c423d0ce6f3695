"""`fit`: full-batch, single-sample and mini-batch descent as one compiled loop."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sgdx.training import driver
from sgdx.training.batches import Batches, Sampling, check_count
from sgdx.training.driver import History
from sgdx.training.loop import Inputs, Loop, Metrics, takes_key
from sgdx.training.skeleton import split
from sgdx.training.stepping import Carry, check_optimizer, eval_params


class Checkpoint(NamedTuple):
    """Where a run stands. Give it to `fit` in place of `params` to carry on.

    `Checkpoint(params, state)` takes over from a loop of your own.

    Attributes:
        params: the parameters that the optimizer steps from (for Nesterov, the look-ahead point).
        state: the optimizer's state.
        epoch: the number of epochs done, which decides the next shuffle and dropout keys.
        metric: the monitored value that the plateau rule has yet to see, or NaN.
    """

    params: Any
    state: Any
    epoch: int = 0
    metric: float = math.nan


@dataclasses.dataclass(frozen=True)
class FitResult:
    """What `fit` returns.

    Attributes:
        params: the trained parameters, to predict with (`optimizer.eval_params` has been applied).
        history: NumPy arrays with an entry for each record: `"step"` (updates so far), `"loss"`
            (the mean training loss since the last record), `"learning_rate"` if the state has
            one, `"val_loss"` with validation data, and the metrics.
        checkpoint: all that is needed to carry on exactly.
    """

    params: Any
    history: History
    checkpoint: Checkpoint = dataclasses.field(repr=False)

    @property
    def state(self) -> Any:
        """The optimizer's state."""
        return self.checkpoint.state


class DivergenceError(FloatingPointError):
    """The training loss or a weight stopped being finite.

    Attributes:
        step: the step, counted from 1, at which that was first seen.
        history: the records before that step.
        recover: `error.recover()` trains again up to the last sound epoch, and gives its
            `FitResult`. Runs repeat exactly, so no spare copy of the weights has to be kept.
    """

    step: int
    history: History
    recover: Callable[[], FitResult]


def fit(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    optimizer: Any,
    *,
    batch_size: int | None = None,
    epochs: int = 1,
    key: jax.Array | int | None = None,
    sampling: Sampling = "shuffle",
    validation: Any = None,
    metrics: Metrics | None = None,
    monitor: str | None = None,
    record_every: int | None = None,
    progress: bool = True,
) -> FitResult:
    """Minimise `loss` over `data` with any optax-style optimizer.

    >>> import jax.numpy as jnp, optax, sgdx
    >>> x = jnp.linspace(-1, 1, 50)
    >>> def loss(w, batch):
    ...     return jnp.mean((w * batch["x"] - batch["y"]) ** 2)
    >>> data = {"x": x, "y": 3 * x}
    >>> result = sgdx.fit(loss, 0.0, data, optax.sgd(0.3), batch_size=8, epochs=10, key=0)
    >>> print(f"{result.params:.3f}", result.history["step"][-1])
    3.000 70

    Args:
        loss: `loss(params, batch)`, a mean over the batch. If it has a parameter named `key`, it
            gets a fresh key at each step, and none during validation.
        params: a pytree, whose floating-point leaves are trained; or an earlier `FitResult` or
            `Checkpoint`, to carry on. Your arrays are left intact.
        data: a pytree of arrays with one row per example; None if the loss needs no data.
        optimizer: anything with optax's `init` and `update`.
        batch_size: examples per step; None is the full batch. An epoch has ⌈n / batch_size⌉
            steps, and a short last batch counts in proportion to its size.
        epochs: how many more epochs to run.
        key: a random key or a seed, for mini-batches and dropout. Keep it when carrying on.
        sampling: `"shuffle"` uses each example once an epoch; `"independent"` draws with
            replacement.
        validation: data on which the loss and the metrics are evaluated at each record.
        metrics: `metrics(params, data)`, a dict of scalars. With validation data their names
            gain `val_`; without, they are evaluated on the training data.
        monitor: the entry of the history that `schedules.on_plateau` follows: by default
            `"val_loss"`, or `"loss"` without validation data.
        record_every: steps between records within an epoch. Each epoch also ends with one.
        progress: whether a run of more than a second shows a progress bar.

    Raises:
        DivergenceError: if the training loss or a weight stops being finite.
    """
    driver.check_loss(loss)
    check_optimizer(optimizer)
    start = params.checkpoint if isinstance(params, FitResult) else params
    if not isinstance(start, Checkpoint):
        start = Checkpoint(params, None)
    weights, fixed, skeleton = split(start.params)
    batches = Batches.of(data, batch_size, sampling, record_every)
    loop = driver.make_loop(loss, skeleton, batches, validation, metrics, monitor)
    keys = driver.as_keys(key, needed=batches.sampling is not None or takes_key(loss))
    if keys.shape:
        raise ValueError(f"fit takes one key, got {keys.size}; sgdx.sweep runs many seeds")
    weights, inputs = driver.place((weights, Inputs(data, validation, fixed, keys)))
    run = functools.partial(_run, loop, optimizer, start, weights, inputs, progress)
    return run(check_count("epochs", epochs, least=0))


def _run(
    loop: Loop,
    optimizer: Any,
    start: Checkpoint,
    weights: Any,
    inputs: Inputs,
    progress: bool,
    epochs: int,
) -> FitResult:
    def advance(carry: Carry, first: int, count: int) -> Any:
        return _advance(loop, optimizer, carry, inputs, first, count)

    span = range(int(start.epoch), int(start.epoch) + epochs)
    carry = _first_carry(optimizer, weights, start)
    with driver.progress_bar(epochs * loop.batches.steps, progress) as bar:
        carry, history, diverged_at = driver.run(advance, carry, loop.batches, span, bar)
    if step := int(diverged_at):
        # The weights after step - 2 updates are the last whose loss is known to be finite.
        sound = max((step - 2) // loop.batches.steps - span.start, 0)
        error = DivergenceError(_explain(step, span.start * loop.batches.steps, sound))
        error.step = step
        error.history = {name: rows[history["step"] < step] for name, rows in history.items()}
        error.recover = functools.partial(
            _run, loop, optimizer, start, weights, inputs, progress, sound
        )
        raise error
    iterate, trained = (
        loop.skeleton.join(tree, inputs.fixed)
        for tree in (carry.weights, eval_params(optimizer, carry.state, carry.weights))
    )
    checkpoint = Checkpoint(iterate, carry.state, span.stop, float(carry.metric))
    return FitResult(trained, history, checkpoint)


_advance = jax.jit(Loop.advance, static_argnums=(0, 1), donate_argnums=2)


def _first_carry(optimizer: Any, weights: Any, start: Checkpoint) -> Carry:
    weights = driver.own_copy(weights)
    if start.state is None:
        state = optimizer.init(weights)
    else:
        state = start.state
        expected: Any = jax.tree.structure(jax.eval_shape(optimizer.init, weights))
        if expected != jax.tree.structure(state):
            raise ValueError(
                "the state to carry on from does not fit this optimizer and these parameters: "
                f"it is {jax.tree.structure(state)}, and they need {expected}"
            )
    # A fresh state is copied too: it may hold the weights, or one array twice.
    return driver.place(Carry(weights, driver.own_copy(state), jnp.array(start.metric, float)))


def _explain(step: int, steps_before: int, sound_epochs: int) -> str:
    advice = "Lower the learning rate, clip the gradients, or look for NaN in the data"
    if step == steps_before + 1:
        advice = "That is the first step: look for NaN in the data, the parameters and the loss"
    return (
        f"training diverged at step {step}: the loss or a weight is not finite. {advice}. This "
        f"error's .history has the records so far, and .recover() gives the run after "
        f"{sound_epochs} epochs"
    )
