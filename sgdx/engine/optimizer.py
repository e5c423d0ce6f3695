"""`Direction` and `Optimizer`: the links that run a rule."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from sgdx import _checks, _trees
from sgdx._trees import PyTree, promoted
from sgdx.engine import matrices, norms, rule_stage, scalars
from sgdx.engine.counting import incremented
from sgdx.engine.dependence import Effect
from sgdx.engine.evaluation import Evaluation, Iterate
from sgdx.engine.link import Link
from sgdx.engine.passes import Bound, Leaf
from sgdx.engine.plateau import Plateau
from sgdx.engine.scalars import Hyperparameter, Prepared, Values, as_float, value_at
from sgdx.engine.settings import static
from sgdx.engine.updates import Trees, Updates
from sgdx.kernel.fuse import Arrays
from sgdx.rules.rule import Decay, Rule
from sgdx.state.format import IterateState, PlateauState, State
from sgdx.state.layout import Layout
from sgdx.state.moments import decoded
from sgdx.state.paired_codes import PeakDecay
from sgdx.state.storage import CODES

# The rule whose step is its gradient. As a stage it only adds the weight decay.
_IDENTITY = Rule(lambda step, s: step)


class Direction(Link):
    """A rule's direction alone, for the middle of a chain. `moments` reads its state.

    Attributes:
        layout: the rule, and how its moments are stored.
        hyperparameters: the rule's own.
        learning_rate: None for a direction.
        weight_decay, mask, multipliers, initial, cautious_decay: as for `from_rule`.
        masks: parameters of the rule that are 1 or 0 for each leaf, each in the forms of `mask`.
        counts_each_leaf: whether `t` leaves out the steps at which a leaf had no gradient.
    """

    layout: Layout = static()
    hyperparameters: Mapping[str, Prepared]
    learning_rate: Hyperparameter | Plateau | None = None
    weight_decay: Hyperparameter | None = None
    mask: PyTree = None
    multipliers: PyTree = None
    initial: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    masks: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    counts_each_leaf: bool = static(default=False)
    cautious_decay: bool = static(default=False)
    # The names of the scalars that a subclass keeps in `State.tallies`.
    tallies: ClassVar[tuple[str, ...]] = ()

    @property
    def rule(self) -> Rule:
        return self.layout.rule

    @property
    def keeps_moments(self) -> bool:
        return True

    def with_layout(self, **fields: object) -> Self:
        return self.changed(layout=dataclasses.replace(self.layout, **fields))  # type: ignore[arg-type]

    def rate(self, count: Array, plateau: PlateauState | None) -> Array | None:
        """The learning rate after `count` steps."""
        if isinstance(self.learning_rate, Plateau):
            assert plateau is not None
            return self.learning_rate.rate(plateau)
        if self.learning_rate is None:
            return None
        return value_at(self.learning_rate, count, "learning_rate")

    def first_state(self, params: PyTree) -> State:
        count, leaves = jnp.zeros((), jnp.int32), _trees.flatten(params)[0]
        # Orbax refuses empty arrays.
        counts = (max(len(leaves), 1),) if self.counts_each_leaf else ()
        products = len(scalars.with_products(self.rule, self.hyperparameters))
        plateau = self.learning_rate.start() if isinstance(self.learning_rate, Plateau) else None
        if (rate := self.rate(count, plateau)) is not None:
            _checks.check_numbers(_checks.NON_NEGATIVE, learning_rate=rate)
        dtypes = [_trees.dtype_of(w) for w in leaves if _trees.is_trainable(w)]
        state = (IterateState if self.rule.iterate else State)(
            count=count,
            moments=self.layout.first_moments(params, self.initial),
            log_products=jnp.zeros((products, 2, *counts)) if products else None,
            # A copy, or donating the state would delete a rate that the user passed as an array.
            last_rate=None if rate is None else jnp.copy(rate),
            plateau=plateau,
            narrowest=jnp.zeros((), next(filter(_trees.is_16_bit, dtypes), jnp.float32)),
            missed=jnp.zeros(counts, jnp.int32) if counts else None,
            tallies={name: jnp.zeros(()) for name in self.tallies} or None,
        )
        state.made_by = self
        return state

    def like_weights(self, state: State) -> PyTree:
        trees = self._moment_trees(state)
        alike = [tree for name, tree in trees.items() if name not in self.rule.shapes]
        # Leaves with and without 8-bit codes are in separate trees, so none has them all.
        is_whole = len(trees) <= len(self.layout.dtypes_for(np.dtype("float32")))
        return alike[0] if alike and is_whole else None

    def apply(self, updates: Updates, state: State) -> tuple[Updates, State]:
        trees, rule = self._moment_trees(state), self.rule
        updates, stored = updates.with_zeros(), updates.by_leaf(trees)
        updates = updates.with_leaves(self._checked(x, stored[x.position]) for x in updates.moving)
        if rule.shapes or rule.scope == "matrix":
            updates.require_unsplit(rule.name)
        values, after = self.next_scalars(updates, state)
        if CODES in trees and "peak" in rule.moments.values() and "b2" in rule.decays:
            # Its rounding is unbiased only if every element decays at every step.
            updates.require_dense(f"{rule.name} with 8-bit moments")
            values[rule_stage.PEAK_DECAY] = self._peak_decay(values["b2"], after)
        after = updates.unless_skipped(after._replace(moments={}), state._replace(moments={}))
        moments: Trees
        if rule.scope == "matrix":
            updates, moments = self._on_matrices(updates, values, trees)
        elif rule.takes("norm_of") and not rule.shapes:
            updates.require_dense(rule.name)
            updates, moments = norms.add_measured(updates, self._stage(rule), values, trees)
        else:
            updates, moments = updates.add(self._stage(rule), values, trees)
        return updates, after._replace(moments=self.layout.under_keys(moments))

    def next_scalars(self, updates: Updates, state: State) -> tuple[Values, State]:
        """This step's scalars, and the state with its count, rate and decay products advanced."""
        count = own = state.count.astype(jnp.int32)
        if state.missed is not None:
            own = count - jnp.minimum(state.missed.astype(jnp.int32), count)
        values, log_products = scalars.evaluate(
            self.rule, self.hyperparameters, count, own, state.log_products
        )
        if state.missed is not None and updates.leaves:
            idle = np.array([leaf.x is None for leaf in updates.leaves])
            values = jax.tree.map(lambda x: updates.per_leaf(x) if x.ndim else x, values)
            state = state._replace(missed=count - own + idle.astype(np.int32))
            if log_products is not None and state.log_products is not None:
                log_products = jnp.where(idle[None, None], state.log_products, log_products)
        plateau = state.plateau
        if isinstance(self.learning_rate, Plateau) and plateau is not None:
            plateau = self.learning_rate.observe(plateau, updates.keywords)
        rate = self.rate(count, plateau)
        values |= {"count": count, "lr": as_float(-1) if rate is None else rate}
        if self.multipliers is not None:
            values["lr"] *= updates.per_leaf(scalars.multipliers(self.multipliers, updates.params))
        if self.weight_decay is not None:
            decay = value_at(self.weight_decay, count, "weight_decay")
            if self.mask is not None:
                decays = updates.per_leaf(scalars.mask(self.mask, updates.params))
                decay = jnp.where(decays, decay, 0)
            values["weight_decay"] = decay
        for name, mask in self.masks.items():
            values[name] = as_float(updates.per_leaf(scalars.mask(mask, updates.params)))
        return values, state._replace(
            count=incremented(count), log_products=log_products, last_rate=rate, plateau=plateau
        )

    def moments(self, state: State) -> dict[str, Any]:
        """The moments by name, as trees in float32 or wider, however they are stored."""
        if not (trees := self._moment_trees(state)):
            return {}
        treedef = _trees.flatten(next(iter(trees.values())))[1]
        found = [decoded(self.rule, stored) for stored in _trees.by_leaf(trees, treedef)]
        return {name: treedef.unflatten([x.get(name) for x in found]) for name in self.rule.moments}

    def _peak_decay(self, b2: Decay, after: State) -> PeakDecay:
        """For a rule like Adamax, whose peak decays by b2."""
        given, log_product = self.hyperparameters["b2"], None
        if isinstance(given, scalars.Held) and callable(given.beta):
            raise ValueError(
                "with a schedule for β₂, a port's Adamax cannot round 8-bit moments without bias; "
                'use sgdx.adamax, or state_precision="16bit" and sgdx.convert_state'
            )
        if callable(given) and after.log_products is not None:
            place = scalars.with_products(self.rule, self.hyperparameters).index("b2")
            log_product = after.log_products[place, 0]
        return PeakDecay.of(b2.value, scalars.log_decay(b2.rest), after.count, log_product)

    def _stage(self, rule: Rule) -> Bound:
        switches = scalars.switches(self.hyperparameters)
        switches += (("cautious_decay", True),) if self.cautious_decay else ()
        return Bound(rule_stage.step, (rule, switches, self.mask is not None))

    def _on_matrices(self, updates: Updates, values: Values, trees: Trees) -> tuple[Updates, Trees]:
        """Runs the rule now. Its weight decay is elementwise, so that waits for the write."""
        for leaf in updates.moving:
            if leaf.ids is not None:
                raise ValueError(
                    f"rows= needs a rule that treats each element alone, but {self.rule.name} "
                    f"treats {_trees.name(leaf.path)} as a matrix. If it is a table, leave it to "
                    'AdamW with plan={its path: "adamw"}'
                )
        decays_later = "weight_decay" in values and not self.rule.takes("weight_decay")
        now = {k: x for k, x in values.items() if k != "weight_decay" or not decays_later}
        updates, trees = matrices.run(updates, self.layout, self._stage(self.rule), now, trees)
        if decays_later:
            later = {name: values[name] for name in ("count", "lr", "weight_decay")}
            updates = updates.add(self._stage(_IDENTITY), later)[0]
        return updates, trees

    def _moment_trees(self, state: State) -> dict[str, PyTree]:
        """The state's trees under the rule's names. Raises unless the state fits this link."""
        if not isinstance(state, State):
            raise TypeError(
                f"state must be what init returned, not {type(state).__name__}. The arguments are "
                "(grads, state, params), step returns (state, params), and sgdx.convert_state "
                "takes over a state from optax or sgdx 0.1, or one restored without a template"
            )
        trees = self.layout.under_names(state.moments)
        products = scalars.with_products(self.rule, self.hyperparameters)
        needed = {
            "a learning rate": (state.last_rate, self.learning_rate is not None),
            "on_plateau": (state.plateau, isinstance(self.learning_rate, Plateau)),
            "products of decay rates": (state.log_products, bool(products)),
            "a count for each leaf": (state.missed, self.counts_each_leaf),
        }
        for what, (field, is_needed) in needed.items():
            if (field is not None) != is_needed:
                raise ValueError(
                    f"this state is that of an optimizer {'without' if is_needed else 'with'} "
                    f"{what}; sgdx.convert_state makes one for this optimizer"
                )
        return trees

    def _checked(self, leaf: Leaf, stored: Arrays) -> Leaf:
        """The leaf, if its arrays fit together. Without its weight, its moments tell its type."""
        rule = self.rule
        if leaf.w is not None:
            self.layout.check(stored, leaf.w, leaf.path, is_weight=True)
            return leaf
        if rule.moments and not stored:
            return leaf.changed(x=None)
        only_decays = rule.takes("weight_decay") and not rule.takes("norm_of")
        if self.weight_decay is not None or (rule.takes("w") and not only_decays):
            reason = rule.name if self.weight_decay is None else "weight_decay"
            raise ValueError(f"{reason} needs the weights: call update(grads, state, params)")
        signed = [x for k, x in stored.items() if rule.moments.get(k) not in ("square", "peak")]
        if leaf.dtype.kind == "c" and any(x.dtype.kind != "c" for x in signed):
            where = _trees.name(leaf.path)
            raise TypeError(f"the gradient at {where} is complex, but the weight is real")
        self.layout.check(stored, leaf.x, leaf.path, is_weight=False)
        floats = [x.dtype for x in stored.values() if _trees.is_trainable(x)]
        return leaf.changed(dtype=promoted(leaf.dtype, *floats))


class Optimizer(Direction):
    """A rule with its learning rate: a `Link` whose updates are steps. Its state is a `State`."""

    # The strongest effect of a later link under which `eval_params` can still find the iterate.
    # Nesterov's look-ahead is part of one step, so even a clip applies to it as to the step.
    iterate_allows: ClassVar[Effect] = Effect.CHANGED

    @property
    def rounds(self) -> bool:
        return True

    def evaluate(self, state: State, params: PyTree, found: Evaluation) -> Evaluation:
        found, trees = super().evaluate(state, params, found), self._moment_trees(state)
        if self.rule.iterate is None:
            return found
        count = state.count.astype(jnp.int32)
        values, _ = scalars.evaluate(
            self.rule, self.hyperparameters, count, count, state.log_products
        )
        switches, iterates = scalars.switches(self.hyperparameters), {}
        stored = _trees.by_leaf(trees, _trees.flatten(params)[1])
        for (path, w), own in zip(_trees.by_path(params).items(), stored, strict=True):
            if own or (not trees and _trees.is_trainable(w)):
                point = rule_stage.iterate(self.rule, switches, w, own, values)
                iterates[path] = Iterate(point, self.iterate_allows, self.rule.name)
        return found.with_iterates(iterates)
