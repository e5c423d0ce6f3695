"""`MultiSteps`: accumulates gradients, and runs the optimizer only on every kth."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from sgdx import _checks, _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.dependence import Effect
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.flow import Flow
from sgdx.engine.link import Finish, Link
from sgdx.engine.scalars import narrowed
from sgdx.kernel.fuse import Arrays
from sgdx.links.foreign import as_link
from sgdx.links.wrapper import Wrapper
from sgdx.state.format import zeros_like
from sgdx.state.rounding import Noise, rounded


class Accumulation(NamedTuple):
    inner: Link
    every: Any
    takes_mean: bool
    should_skip: Any
    dtype: str | None


class MultiSteps(Wrapper):
    """`optax.MultiSteps`: one step of `opt` for every k gradients, on their mean.

    The steps in between touch only the accumulators. The state is an `optax.MultiStepsState`.

    Args:
        opt: a transformation of sgdx or optax.
        every_k_schedule: k, or a function from the number of real steps so far to k.
        use_grad_mean: whether `opt` gets the mean of the gradients, or their sum.
        should_skip_update_fn: such as `optax.skip_not_finite`: says which gradients to leave out.
        accumulator_dtype: by default the weights' own width, which in 16 bits is bfloat16, rounded
            stochastically.

    >>> opt = MultiSteps(sgdx.sgd(1.0), 2)
    >>> state, w = opt.step(1.0, opt.init(0.0), 0.0)
    >>> print(w, opt.step(3.0, state, w)[1])
    0.0 -2.0
    """

    settings: Accumulation
    state_type, inner_field = optax.MultiStepsState, "inner_opt_state"

    def __new__(
        cls,
        opt: Any,
        every_k_schedule: int | Callable[[Any], Any],
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[..., Any] | None = None,
        accumulator_dtype: DTypeLike | None = None,
    ) -> Self:
        _checks.check_hyperparameters(_checks.COUNTING, every_k_schedule=every_k_schedule)
        dtype = None if accumulator_dtype is None else jnp.dtype(accumulator_dtype).name
        own = Accumulation(
            as_link(opt), every_k_schedule, use_grad_mean, should_skip_update_fn, dtype
        )
        return super().__new__(cls, own)

    @property
    def inner_opt(self) -> Link:
        return self.settings.inner

    def has_updated(self, state: Any) -> Array:
        """Whether the last call was one that took a step."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> Self:
        """Itself, since it is a transformation already."""
        return self

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        is_read = unread and self.settings.should_skip is not None
        return set() if is_read else self.settings.inner.frozen(params, unread)

    def evaluate(self, state: Any, params: PyTree, found: Evaluation) -> Evaluation:
        if not (isinstance(self.settings.every, int) and self.settings.every == 1):
            found = found.after(params, Effect.REMEMBERED)
        return super().evaluate(state, params, found)

    def start(self, params: PyTree) -> optax.MultiStepsState:
        def accumulator(w: Any) -> Array | None:
            if not _trees.is_trainable(w):
                return None
            dtype = _trees.dtype_of(w)
            if self.settings.dtype and dtype.kind != "c":
                return zeros_like(w, jax.dtypes.canonicalize_dtype(self.settings.dtype))
            return zeros_like(w, jnp.dtype(jnp.bfloat16) if dtype.itemsize <= 2 else dtype)

        inner, steps = self.settings.inner, [jnp.zeros((), jnp.int32) for _ in range(2)]
        sums = jax.tree.map(accumulator, _trees.without(params, self.frozen(params, unread=True)))
        skip_state = ()
        if self.settings.should_skip is not None:
            with jax.numpy_dtype_promotion("standard"):
                zeros = optax.tree.cast(
                    sums, _trees.promoted(jnp.float32, *(x.dtype for x in jax.tree.leaves(sums)))
                )
                skip_state = self.settings.should_skip(zeros, steps[1], params)[1]
        return optax.MultiStepsState(steps[0], steps[1], inner.start(params), sums, skip_state)

    def apply(self, flow: Flow, state: Any) -> Finish:
        inner, every, takes_mean, should_skip, _ = self.settings
        inner_state, done = self.inner_state(state), state.mini_step.astype(jnp.int32)
        stored = flow.split({"sum": state.acc_grads})
        flow.thaw()
        _check(flow, stored)
        taking, skip_state = flow, state.skip_state
        if should_skip is not None:
            with jax.numpy_dtype_promotion("standard"):
                updates = flow.treedef.unflatten(flow.updates())
                skips, seen = should_skip(updates, state.gradient_step, flow.params)
            taking, skip_state = flow.under(~skips), flow.unless_skipped(seen, skip_state)
        stage = taking.add(functools.partial(_accumulate, takes_mean), done.astype(float), stored)
        accumulating = flow.moving
        taking.absorb()
        for leaf in accumulating:
            leaf.x = stage.stored[leaf.position].get("sum")
            leaf.is_zeroed = leaf.x is None
        k = every(state.gradient_step) if callable(every) else every
        emits = done + 1 >= jnp.asarray(k).astype(jnp.int32)
        finish = inner.apply(taking.under(emits), inner_state)
        after = (
            jnp.where(emits, 0, done + 1),
            jnp.where(emits, optax.safe_increment(state.gradient_step), state.gradient_step),
        )
        steps = taking.unless_skipped(after, state[:2])
        return lambda: optax.MultiStepsState(
            *steps, finish(), flow.join(stage.stored, "sum"), skip_state
        )


def _check(flow: Flow, stored: Any) -> None:
    for leaf in flow.leaves:
        # A Python float with no gradient is a setting, as in an Equinox module.
        is_setting = getattr(leaf.w, "weak_type", False) and not leaf.w.shape
        if stored[leaf.position] and leaf.x is None and not is_setting:
            raise ValueError(
                f"MultiSteps has no gradient to accumulate at {_trees.name(leaf.path)}. Pass "
                "zeros, or freeze that weight inside it: sgdx.partition with optax.set_to_zero()"
            )
    flow.require_whole("MultiSteps")


def _accumulate(
    takes_mean: bool, g: Array, w: Any, stored: Arrays, done: Array, noise: Noise
) -> tuple[Array, Arrays]:
    if not stored:
        return g, stored
    old, share = stored["sum"].astype(g.dtype), narrowed(1 / (done + 1), g.dtype).astype(g.dtype)
    # The first gradient overwrites the last round's, which spares a pass to zero it.
    new = jnp.where(done == 0, g, old + (g - old) * share if takes_mean else old + g)
    return g, {"sum": rounded(new, stored["sum"].dtype, noise.independent())}
