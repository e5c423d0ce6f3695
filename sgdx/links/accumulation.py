"""`MultiSteps`: accumulates gradients, and runs the optimizer only on every kth."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from sgdx import _checks, _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.counting import incremented
from sgdx.engine.dependence import Effect
from sgdx.engine.evaluation import Evaluation
from sgdx.engine.link import Link
from sgdx.engine.passes import Bound
from sgdx.engine.scalars import Schedule, as_float, narrowed
from sgdx.engine.settings import static
from sgdx.engine.updates import Updates
from sgdx.kernel.fuse import Arrays
from sgdx.links.foreign import Transformation, as_link
from sgdx.links.wrapper import Wrapper
from sgdx.state.format import zeros_like
from sgdx.state.rounding import Noise, rounded

# The port's default. It is an object of its own because in 0.2 the default was not float32.
OPTAX_ACCUMULATOR = jnp.dtype("float32", copy=True)


class Weighing(NamedTuple):
    """The `skip_state` of a weighted `MultiSteps`: optax's has no other place for the total."""

    total_weight: Array
    skip_state: PyTree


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
        weighted: whether each gradient comes with a `batch_weight=`, such as its number of tokens.
            The mean or the sum is then weighted.

    >>> opt = MultiSteps(sgdx.sgd(1.0), 2)
    >>> state, w = opt.step(1.0, opt.init(0.0), 0.0)
    >>> print(w, opt.step(3.0, state, w)[1])
    0.0 -2.0
    """

    opt: Transformation
    every_k_schedule: int | Schedule
    use_grad_mean: bool = static(default=True)
    should_skip_update_fn: Callable[..., tuple[Array, PyTree]] | None = static(default=None)
    accumulator_dtype: DTypeLike | None = static(default=None)
    weighted: bool = static(default=False)
    state_type, inner_field = optax.MultiStepsState, "inner_opt_state"
    # Whether the accumulators are as in optax: one for each weight, and zero after a step.
    like_optax: ClassVar[bool] = False

    def __post_init__(self) -> None:
        _checks.check_hyperparameters(_checks.COUNTING, every_k_schedule=self.every_k_schedule)
        object.__setattr__(self, "opt", as_link(self.opt))

    @property
    def inner_opt(self) -> Link:
        return self.inner

    def has_updated(self, state: Any) -> Array:
        """Whether the last call was one that took a step."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> Self:
        """Itself, since it is a transformation already."""
        return self

    def frozen(self, params: PyTree, unread: bool = False) -> set[Path]:
        is_read = unread and (self.like_optax or self.should_skip_update_fn is not None)
        return set() if is_read else self.inner.frozen(params, unread)

    def evaluate(self, state: PyTree, params: PyTree, found: Evaluation) -> Evaluation:
        if not (isinstance(self.every_k_schedule, int) and self.every_k_schedule == 1):
            found = found.after(params, Effect.REMEMBERED)
        return super().evaluate(state, params, found)

    def first_state(self, params: PyTree) -> optax.MultiStepsState:
        def accumulator(w: Array) -> Array | None:
            if not _trees.is_trainable(w):
                return None
            dtype = _trees.dtype_of(w)
            if self.accumulator_dtype is not None and dtype.kind != "c":
                return zeros_like(w, jax.dtypes.canonicalize_dtype(self.accumulator_dtype))
            return zeros_like(w, jnp.dtype(jnp.bfloat16) if dtype.itemsize <= 2 else dtype)

        done, steps = (jnp.zeros((), jnp.int32) for _ in range(2))
        sums = jax.tree.map(accumulator, _trees.without(params, self.frozen(params, unread=True)))
        skip_state: PyTree = ()
        if self.should_skip_update_fn is not None:
            dtype = _trees.promoted(jnp.float32, *(x.dtype for x in jax.tree.leaves(sums)))
            with jax.numpy_dtype_promotion("standard"):
                zeros = optax.tree.cast(sums, dtype)
                skip_state = self.should_skip_update_fn(zeros, steps, params)[1]
        skip_state = Weighing(jnp.zeros(()), skip_state) if self.weighted else skip_state
        return optax.MultiStepsState(done, steps, self.inner.first_state(params), sums, skip_state)

    def apply(self, updates: Updates, state: Any) -> tuple[Updates, PyTree]:
        inner_state, done = self.inner_state(state), state.mini_step.astype(jnp.int32)
        updates = updates.with_zeros()
        _check(updates, state.acc_grads)
        weight, taking = self._weight(updates), updates
        total, skip_state = state.skip_state if self.weighted else (done, state.skip_state)
        if self.should_skip_update_fn is not None:
            updates, grads = updates.evaluated()
            with jax.numpy_dtype_promotion("standard"):
                skips, seen = self.should_skip_update_fn(
                    updates.treedef.unflatten(grads), state.gradient_step, updates.params
                )
            taking, skip_state = updates.under(~skips), updates.unless_skipped(seen, skip_state)
        total = jnp.where(done == 0, 0, as_float(total)) + weight
        share = weight / jnp.where(total == 0, 1, total) if self.use_grad_mean else weight
        accumulate = Bound(_accumulate, (self.use_grad_mean, self.weighted))
        kept = as_float(1 if self.like_optax else done)
        taking, sums = taking.stored_in(state.acc_grads, accumulate, (kept, share))
        if self.weighted:
            total = taking.unless_skipped(total, state.skip_state.total_weight)
            skip_state = Weighing(total, skip_state)
            # An accumulator further in weighs each round by its total.
            keywords = {**updates.keywords, "batch_weight": total}
            keywords = keywords if _has_weighted(self.inner) else keywords | {"batch_weight": None}
            taking = dataclasses.replace(taking, keywords=keywords)
        k = self.every_k_schedule
        is_due = done + 1 >= jnp.asarray(k(state.gradient_step) if callable(k) else k).astype("i")
        stepping = taking.under(is_due)
        if self.like_optax:
            stepping, emptied = stepping.add(_emptied, (), {"x": sums})
            sums = emptied["x"]
        stepping, inner_state = self.inner.apply(stepping, inner_state)
        counts = (
            jnp.where(is_due, 0, done + 1),
            jnp.where(is_due, incremented(state.gradient_step), state.gradient_step),
        )
        counts = taking.unless_skipped(counts, state[:2])
        new_state = optax.MultiStepsState(*counts, inner_state, sums, skip_state)
        return updates.with_leaves(stepping.leaves), new_state

    def _weight(self, updates: Updates) -> Array:
        weight = updates.keywords.get("batch_weight")
        if self.weighted == (weight is None):
            raise ValueError(
                "batch_weight= and sgdx.MultiSteps(..., weighted=True) go together: give both, "
                "or neither"
            )
        if weight is not None and jnp.ndim(weight):
            raise ValueError(f"batch_weight must be a scalar, but has shape {jnp.shape(weight)}")
        return as_float(1 if weight is None else weight)


def _has_weighted(link: Link) -> bool:
    return getattr(link, "weighted", False) or any(map(_has_weighted, link.children))


def _check(updates: Updates, sums: PyTree) -> None:
    stored = updates.by_leaf({"x": sums})
    for leaf in updates.leaves:
        # A Python float with no gradient is a setting, as in an Equinox module.
        is_setting = getattr(leaf.w, "weak_type", False) and not leaf.w.shape
        if stored[leaf.position] and leaf.x is None and not is_setting:
            raise ValueError(
                f"MultiSteps has no gradient to accumulate at {_trees.name(leaf.path)}. Pass "
                "zeros, or freeze that weight inside it: sgdx.partition with optax.set_to_zero()"
            )
    updates.require_dense("MultiSteps")


def _emptied(
    x: Array, w: Array, stored: Arrays, scalars: None, noise: Noise
) -> tuple[Array, Arrays]:
    """Reads the accumulator in place of `x`, which is the same array, and leaves zeros in it."""
    return stored["x"].astype(x.dtype), {"x": jnp.zeros_like(stored["x"])}


def _accumulate(
    takes_mean: bool,
    is_weighted: bool,
    g: Array,
    w: Array,
    stored: Arrays,
    scalars: tuple[Array, Array],
    noise: Noise,
) -> tuple[Array, Arrays]:
    if not stored:
        return g, stored
    kept, share = narrowed(scalars, g.dtype)
    # The first gradient overwrites the last round's, so no pass is needed to zero that.
    old = jnp.where(kept == 0, 0, stored["x"].astype(g.dtype))
    new = old + (g - old if takes_mean else g) * share.astype(g.dtype)
    if is_weighted:
        # A batch that is all padding has a weight of 0, and its mean gradient may be NaN.
        new = jnp.where(share == 0, old, new)
    return g, {"x": rounded(new, stored["x"].dtype, noise.independent())}
