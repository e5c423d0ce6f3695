"""The compiled training loop that `fit` and `sweep` share."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sgdx.training.batches import Batches
from sgdx.training.skeleton import Skeleton
from sgdx.training.stepping import Carry, eval_params, find, take_step

# A call fills up to this many rows of history. Its length is an argument and not a shape,
# so one compilation serves any number of epochs.
MAX_RECORDS = 1024
# Tags keep our random streams apart from keys that the caller splits off the same key.
_ORDER_TAG, _LOSS_TAG = 0x5D6_0001, 0x5D6_0002

Metrics = Callable[[Any, Any], Mapping[str, Any]]


class Inputs(NamedTuple):
    data: Any
    validation: Any
    fixed: Any
    key: jax.Array


class _Tally(NamedTuple):
    total: jax.Array  # of the batch losses, each times its share of a whole batch
    bad_step: jax.Array  # the epoch's first step, from 1, with a loss that is not finite; or 0


def takes_key(loss: Callable[..., Any]) -> bool:
    return "key" in inspect.signature(loss).parameters


@dataclasses.dataclass(frozen=True)
class Loop:
    """All that is static in a run, apart from the optimizer."""

    loss: Callable[..., Any]
    metrics: Metrics | None
    monitor: str
    batches: Batches
    skeleton: Skeleton

    def advance(
        self, optimizer: Any, carry: Carry, inputs: Inputs, first: Any, count: Any
    ) -> tuple[Carry, dict[str, jax.Array]]:
        """Train through `count` records from number `first`, and give their rows of history."""
        order_key = jax.random.fold_in(inputs.key, _ORDER_TAG)

        def one_record(index: Any, loop_state: Any) -> Any:
            carry, order, rows = loop_state
            epoch, part = divmod(first + index, self.batches.records)

            def draw() -> jax.Array:
                return self.batches.draw(jax.random.fold_in(order_key, epoch))

            if self.batches.records == 1:
                order, part = draw(), 0
            else:
                order = jax.lax.cond((index == 0) | (part == 0), draw, lambda: order)
            carry, row = self._train(optimizer, carry, inputs, order, epoch, part)
            row |= self._evaluate(optimizer, carry, inputs)
            carry = carry._replace(metric=row[self.monitor])
            return carry, order, {name: rows[name].at[index].set(row[name]) for name in rows}

        names = jax.eval_shape(lambda: self._evaluate(optimizer, carry, inputs))
        if self.monitor not in (known := ["loss", *names]):
            raise ValueError(f"monitor={self.monitor!r} is not in the history, which has {known}")
        rows = {name: jnp.zeros(MAX_RECORDS, float) for name in known}
        rows["bad_step"] = jnp.zeros(MAX_RECORDS, int)
        order = jnp.zeros_like(jax.eval_shape(self.batches.draw, order_key))
        carry, _, rows = jax.lax.fori_loop(0, count, one_record, (carry, order, rows))
        return carry, rows

    def _train(
        self, optimizer: Any, carry: Carry, inputs: Inputs, order: jax.Array, epoch: Any, part: Any
    ) -> tuple[Carry, dict[str, jax.Array]]:
        """The steps of one record."""
        batches = self.batches
        epoch_key = jax.random.fold_in(jax.random.fold_in(inputs.key, _LOSS_TAG), epoch)

        def steps(start: Any, stop: Any, size: int, loop_state: Any) -> Any:
            def step(index: Any, loop_state: tuple[Carry, _Tally]) -> tuple[Carry, _Tally]:
                carry, tally = loop_state
                batch = batches.take(inputs.data, order, index, size)
                key = jax.random.fold_in(epoch_key, index)

                # A short batch's mean gives each example more weight; its share undoes that.
                def objective(weights: Any) -> jax.Array:
                    params = self.skeleton.join(weights, inputs.fixed)
                    return self.batch_loss(params, batch, key) * (size / batches.size)

                carry, value = _descend(optimizer, carry, objective)
                return carry, _count(tally, value, index, carry.state)

            return jax.lax.fori_loop(start, stop, step, loop_state)

        start = part * batches.stride
        least: Any = min if batches.records == 1 else jnp.minimum
        stop = least(start + batches.stride, batches.whole)
        tally = _Tally(jnp.zeros((), float), jnp.zeros((), int))
        carry, tally = steps(start, stop, batches.size, (carry, tally))
        shares = jnp.asarray(stop - start, float)
        if batches.rest:
            end = least(start + batches.stride, batches.steps)
            carry, tally = steps(stop, end, batches.rest, (carry, tally))
            shares += jnp.asarray(end - stop, float) * (batches.rest / batches.size)
        return carry, {"loss": tally.total / shares, "bad_step": tally.bad_step}

    def _evaluate(self, optimizer: Any, carry: Carry, inputs: Inputs) -> dict[str, jax.Array]:
        weights = eval_params(optimizer, carry.state, carry.weights)
        params = self.skeleton.join(weights, inputs.fixed)
        validating = inputs.validation is not None
        row = {}
        if self.metrics is not None:
            row = _checked(self.metrics(params, inputs.validation if validating else inputs.data))
        if validating:
            row["loss"] = self.batch_loss(params, inputs.validation)
            row = {f"val_{name}": value for name, value in row.items()}
        rates = optax.tree.get_all_with_path(carry.state, "last_rate", _is_scalar)
        rates = rates or optax.tree.get_all_with_path(carry.state, "learning_rate", _is_scalar)
        if len(rates) == 1:
            row["learning_rate"] = rates[0][1]
        return {name: jnp.asarray(value, float) for name, value in row.items()}

    def batch_loss(self, params: Any, batch: Any, key: jax.Array | None = None) -> jax.Array:
        keywords = {"key": key} if key is not None and takes_key(self.loss) else {}
        try:
            value = self.loss(params, batch, **keywords)
        except Exception as error:
            shapes = jax.tree.map(lambda x: x.shape, batch)
            error.add_note(f"sgdx calls loss(params, batch); the batch had shapes {shapes}")
            raise
        if not _is_scalar(None, value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(
                "loss must return a real floating-point scalar, the mean over the batch; "
                f"it returned {jax.tree.map(jax.typeof, value)}"
            )
        return jnp.asarray(value)


def _descend(
    optimizer: Any, carry: Carry, objective: Callable[[Any], jax.Array]
) -> tuple[Carry, jax.Array]:
    value, grads = jax.value_and_grad(objective)(carry.weights)
    grads = jax.tree.map(jnp.conj, grads)  # JAX gives the conjugate of the steepest ascent
    return take_step(optimizer, grads, carry, value, objective), value


def _count(tally: _Tally, value: jax.Array, index: Any, state: Any) -> _Tally:
    total = tally.total + value.astype(float)
    if find(state, optax.ApplyIfFiniteState):  # the caller wants bad batches skipped
        return _Tally(total, tally.bad_step)
    first_bad = (tally.bad_step == 0) & ~jnp.isfinite(value)
    return _Tally(total, jnp.where(first_bad, index + 1, tally.bad_step))


def _is_scalar(_path: Any, value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _checked(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, Mapping) or not all(_is_scalar(None, x) for x in metrics.values()):
        raise TypeError(
            "metrics must return a dict of scalars, such as {'accuracy': ...}; "
            f"it returned {jax.tree.map(jax.typeof, metrics)}"
        )
    if taken := {"loss", "step", "epoch", "learning_rate", "bad_step"} & set(metrics):
        raise ValueError(f"metrics uses a name that the history has already: {sorted(taken)}")
    return dict(metrics)
