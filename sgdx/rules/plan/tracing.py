"""Follows each weight through a model's jaxpr, and notes how it is used."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from sgdx import _jaxprs
from sgdx._trees import PyTree, TreeDef, is_trainable
from sgdx.rules.plan.views import Cut, View, cut, whole
from sgdx.rules.rule import Shape


class Product(NamedTuple):
    """One multiplication by a weight. Each side has the weight's axes in each of its dimensions.

    Its kind is "dense", "convolution", "depthwise", or "one-hot" if the other factor is.
    """

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    kind: str


@dataclasses.dataclass
class Uses:
    """What a model does with one weight.

    Attributes:
        products: the multiplications by it.
        cuts: the slices that are taken of it, or of its layer's output.
        batched: its axes over which a later layer has a matrix for each index.
        facts: any of
            "used"       some operation reads it
            "lost"       it enters an operation that cannot be followed
            "table"      rows are looked up in it by index
            "added"      it is added to activations
            "followed"   another matrix comes after it
            "attention"  its output enters attention, or its input comes from there
            "whole"      its output is used uncut, or parts are added, or all are joined again
    """

    products: list[Product] = dataclasses.field(default_factory=list)
    cuts: set[Cut] = dataclasses.field(default_factory=set)
    batched: set[int] = dataclasses.field(default_factory=set)
    facts: set[str] = dataclasses.field(default_factory=set)


class _Value(NamedTuple):
    """What is known of an array.

    Attributes:
        views: the weights that it is, and the layers whose output it is.
        layers: the weights whose products reach it with no other matrix between.
        parts: the cuts of those products that it was computed from.
        kinds: "weights" if it depends on any, "activation" if on a layer's output for the data,
            "attended" if on a product of two activations since the last layer, "shifted" if it is a
            weight plus a constant array, and "one-hot".
        refs: for a mutable array, the variables that may have created it.
    """

    views: frozenset[View] = frozenset()
    layers: frozenset[int] = frozenset()
    parts: frozenset[tuple[int, Cut]] = frozenset()
    kinds: frozenset[str] = frozenset()
    refs: frozenset[Var] = frozenset()

    @property
    def weights(self) -> list[View]:
        return [view for view in self.views if not view.is_product]

    @property
    def products(self) -> list[View]:
        return [view for view in self.views if view.is_product]

    def having(self, views: Iterable[View | None]) -> "_Value":
        return self._replace(views=frozenset(view for view in views if view))

    def without(self, kind: str) -> "_Value":
        return self._replace(kinds=self.kinds - {kind})


def _merged(values: Sequence[_Value]) -> _Value:
    return _Value(*(frozenset().union(*field) for field in zip(*values, strict=True)))


def _without_modified_data(left: _Value, right: _Value) -> list[_Value]:
    """A product's operands, less the weights that only scale or shift its data.

    After a norm on the model's input, for one, the data holds a gain but is not a layer's factor.
    """

    def likeness_to_a_kernel(x: _Value, may_be_data: bool) -> int:
        if "shifted" not in x.kinds:
            return max((2 * v.is_matrix + (not v.has_data_axes) for v in x.weights), default=0)
        # Either a change to a frozen kernel, or an offset to the data, such as learned positions.
        return 2 * any(v.is_matrix and not v.has_data_axes and not may_be_data for v in x.weights)

    scores = (
        likeness_to_a_kernel(left, may_be_data="activation" not in right.kinds),
        likeness_to_a_kernel(right, may_be_data=False),
    )
    pairs = zip((left, right), scores, strict=True)
    return [x if score == max(scores) > 0 else x.having(x.products) for x, score in pairs]


class _Dot(NamedTuple):
    """The dimensions of each operand of a product, and the shape of its result."""

    summed: Sequence[Shape]
    batch: Sequence[Shape]
    free: Sequence[Shape]
    shape: Shape

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "_Dot":
        ragged = eqn.params.get("ragged_dot_dimension_numbers")
        summed, batch = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
        groups = (), ragged.rhs_group_dimensions if ragged else ()
        free = [
            tuple(
                d for d in range(len(_shape(var))) if d not in (*summed[i], *batch[i], *groups[i])
            )
            for i, var in enumerate(eqn.invars[:2])
        ]
        return cls(summed, batch, free, _shape(eqn.outvars[0]))

    def outputs(self, i: int, views: Iterable[View]) -> list[View]:
        """Where the axes of these views of operand `i` lie in the result."""
        dims = [*self.batch[i], *(d if j == i else None for j in (0, 1) for d in self.free[j])]
        if len(dims) != len(self.shape):
            return []
        return [view.picked(dims, self.shape)._replace(is_product=True) for view in views]


_ACTIVATION = frozenset({"weights", "activation"})
# The calls are here for those whose body cannot be found.
_OPAQUE = {"pallas_call", "ffi_call", "pure_callback", "custom_partitioning", *_jaxprs.CALLS}
# Other operations that compute a body, and the parameter that holds it.
_BODIES = {"shard_map": "jaxpr", "custom_vmap_call": "call"}
_RESIZING = {"concatenate", "pad", "dynamic_slice", "all_gather"}


def uses(model: Callable[[PyTree], object], params: PyTree) -> dict[int, Uses]:
    """The uses of each leaf of `params`, by its position."""
    treedef: TreeDef
    leaves, treedef = jax.tree.flatten(params)
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape") and hasattr(x, "dtype")}

    def call(traced: dict[int, jax.Array]) -> None:
        model(treedef.unflatten([traced.get(i, x) for i, x in enumerate(leaves)]))

    def start(i: int, shape: Shape) -> _Value:
        view = View(i, tuple(whole(size, axis) for axis, size in enumerate(shape)))
        return _Value(frozenset({view}), kinds=frozenset({"weights"}))

    walk = _Walk()
    values = [start(i, x.shape) if is_trainable(x) else _Value() for i, x in arrays.items()]
    walk.run(jax.make_jaxpr(call)(arrays), values)
    return walk.uses


def _shape(var: Any) -> Shape:
    return getattr(var.aval, "shape", ())


def _fitted(value: _Value, var: Any) -> _Value:
    """A value as it enters or leaves a body, which may see one layer of a stack, or one shard."""
    shape = _shape(var)
    views = [view for view in value.views if len(view.dims) >= len(shape)]
    return value.having(view.picked(range(-len(shape), 0), shape) for view in views)


class _Walk:
    def __init__(self) -> None:
        self.uses: dict[int, Uses] = defaultdict(Uses)
        # All that has been written to each mutable array. JAX's coming `scan` keeps its carry so.
        self.contents: dict[Var, _Value] = {}

    def note(self, fact: str, weights: Iterable[int | View]) -> None:
        for weight in weights:
            self.uses[weight.weight if isinstance(weight, View) else weight].facts.add(fact)

    def run(self, jaxpr: Any, operands: Sequence[_Value]) -> list[_Value]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = {var: _fitted(x, var) for var, x in zip(jaxpr.invars, operands, strict=True)}

        def read(var: Any) -> _Value:
            return _Value() if isinstance(var, Literal) else known.get(var, _Value())

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, [*map(read, eqn.invars)])
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def equation(self, eqn: JaxprEqn, xs: list[_Value]) -> list[_Value]:
        name, params = _jaxprs.name(eqn), _jaxprs.params(eqn)
        if (results := self.nested(eqn, xs)) is not None:
            return [*map(_fitted, results, eqn.outvars)]
        if name == "new_ref":
            self.contents[eqn.outvars[0]] = xs[0]
            return [_Value(refs=frozenset(eqn.outvars))]
        if name in ("get", "swap", "freeze") and xs[0].refs:
            held = _merged([self.contents[ref] for ref in xs[0].refs])
            if name == "swap":
                self.contents.update(dict.fromkeys(xs[0].refs, _merged([held, xs[1]])))
            return [_fitted(held, eqn.outvars[0])]
        self.note("used", _merged(xs).weights)
        if name in ("dot_general", "ragged_dot_general"):
            return [self.dot(eqn, *xs[:2])]
        if name == "conv_general_dilated":
            return [self.convolution(eqn, *xs)]
        if name == "gather":
            return [self.gather(eqn, *xs)]
        if name == "split":
            ends = itertools.pairwise([0, *itertools.accumulate(map(int, params["sizes"]))])
            pairs = zip(ends, eqn.outvars, strict=True)
            return [self.sliced(xs[0], {params["axis"]: x}, _shape(var)) for x, var in pairs]
        if name == "slice" and set(params["strides"] or ()) <= {1}:
            ends = zip(params["start_indices"], params["limit_indices"], strict=True)  # type: ignore[assignment]
            ranges = {i: x for i, x in enumerate(ends) if x != (0, _shape(eqn.invars[0])[i])}
            return [self.sliced(xs[0], ranges, _shape(eqn.outvars[0]))]
        if name == "unstack":
            axis, shape = params["axis"], _shape(eqn.outvars[0])
            one = (*shape[:axis], 1, *shape[axis:])
            rows = [self.sliced(xs[0], {axis: (i, i + 1)}, one) for i in range(len(eqn.outvars))]
            return [x.having(view.reshaped(shape) for view in x.views) for x in rows]
        if name in ("add", "sub", "concatenate", "stack"):
            self.note_joins(xs, is_sum=name in ("add", "sub"))
        result = _merged(xs)
        arrays = [x for x, var in zip(xs, eqn.invars, strict=True) if _shape(var)]
        if name == "eq":
            result = result._replace(kinds=result.kinds | {"one-hot"})
        elif len(arrays) != 1 or "one-hot" not in arrays[0].kinds:
            result = result.without("one-hot")
        if name in ("add", "sub") and any("weights" not in x.kinds for x in arrays):
            result = result._replace(kinds=result.kinds | {"shifted"})
        return [result.having(self.moved(eqn, xs, _shape(var))) for var in eqn.outvars]

    def nested(self, eqn: JaxprEqn, xs: list[_Value]) -> list[_Value] | None:
        """The results of a call, a branch or a loop; None for any other equation."""
        name, params = _jaxprs.name(eqn), _jaxprs.params(eqn)
        if name == "optimization_barrier":
            return xs
        if body := params[_BODIES[name]] if name in _BODIES else _jaxprs.body(eqn):
            return self.run(body, xs)
        if name == "cond":
            branches = [self.run(branch, xs[1:]) for branch in params["branches"]]
            return [*map(_merged, zip(*branches, strict=True))]
        if name == "while":
            body, xs, first = (
                params["body_jaxpr"],
                xs[params["cond_nconsts"] :],
                params["body_nconsts"],
            )
            carried = len(eqn.outvars)
        elif name == "scan":
            body = params["jaxpr"]
            carried = _jaxprs.count_unstacked(eqn.outvars, body.out_avals)
            first = _jaxprs.count_unstacked(eqn.invars, body.in_avals) - carried
        else:
            return None
        # A second turn shows what comes after the body's last layer.
        carry = map(_merged, zip(xs[first:], self.run(body, xs)[:carried], strict=False))
        return self.run(body, [*xs[:first], *carry, *xs[first + carried :]])

    def moved(self, eqn: JaxprEqn, xs: list[_Value], shape: Shape) -> list[View | None]:
        """The views in the result of an operation that is no product, lookup or slice."""
        name, params = _jaxprs.name(eqn), _jaxprs.params(eqn)
        views, operands = [view for x in xs for view in x.views], _merged(xs)
        if not views or (name.startswith(("reduce_", "arg")) and "axes" in params):
            return []
        if name == "transpose":
            return [view.picked(params["permutation"], shape) for view in views]
        if name in ("reshape", "squeeze", "expand_dims") and not (
            name == "reshape" and params["dimensions"]
        ):
            reshaped = [view.reshaped(shape) for view in views]
            lost = [old for old, new in zip(views, reshaped, strict=True) if not new]
            self.note("lost", [view for view in lost if not view.is_product])
            return reshaped
        if name == "broadcast_in_dim":
            old = {new: i for i, new in enumerate(params["broadcast_dimensions"])}
            return [view.picked(map(old.get, range(len(shape))), shape) for view in views]
        if name == "stack":
            dims: list[int | None] = [*range(len(shape) - 1)]
            dims.insert(params["axis"], None)
            return [view.picked(dims, shape) for view in views]
        is_elementwise = all(
            size in (1, new)
            for var in eqn.invars
            for size, new in zip(_shape(var), shape, strict=False)
        )
        if name in _OPAQUE or not (is_elementwise or name in _RESIZING or name == "slice"):
            self.note("lost", operands.weights)
            is_layer = name in _OPAQUE and any(view.is_matrix for view in operands.weights)
            self.note("followed", operands.layers if is_layer else ())
            return []
        if "activation" in operands.kinds and name != "dynamic_slice":
            # A gain or a bias ends here: the result is no longer a weight.
            self.note("added", operands.weights if name == "add" else ())
            views = [view for view in views if view.is_product]
        elif name == "concatenate" and any("weights" not in x.kinds for x in xs):
            # Likewise if it is joined to the data itself, as a soft prompt is.
            views = []
        return [view.resized(shape) for view in views if len(view.dims) == len(shape)]

    def sliced(self, x: _Value, ranges: dict[int, tuple[int, int]], shape: Shape) -> _Value:
        parts, views = set(x.parts), []
        for view in x.views:
            cuts = [c for dim, ends in ranges.items() if (c := cut(view.dims[dim], *ends))]
            self.uses[view.weight].cuts.update(cuts)
            if cuts and view.is_product:
                parts.update((view.weight, c) for c in cuts)
            else:
                views.append(view.resized(shape))
        return x.having(views)._replace(parts=frozenset(parts))

    def note_joins(self, xs: list[_Value], is_sum: bool) -> None:
        """Parts that meet again, as the halves of a rotary embedding do, are not fused layers."""
        for weight in {weight for x in xs for weight, _ in x.parts}:
            each = {frozenset(c for own, c in x.parts if own == weight) for x in xs} - {frozenset()}
            # Some may be put side by side for one operation, while others go their own way.
            are_all_joined = self.uses[weight].cuts <= frozenset().union(*each)
            self.note("whole", [weight] if len(each) > 1 and (is_sum or are_all_joined) else ())

    def gather(self, eqn: JaxprEqn, x: _Value, indices: _Value) -> _Value:
        numbers, shape = eqn.params["dimension_numbers"], _shape(eqn.outvars[0])
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [dim for dim in range(len(_shape(eqn.invars[0]))) if dim not in dropped]
        old = dict(zip(numbers.offset_dims, kept, strict=True))
        views = [view.picked(map(old.get, range(len(shape))), shape) for view in x.weights]
        # Whole matrices may be picked from a stack, as experts are.
        tables = [view for view in views if not view.is_matrix]
        self.note("table", tables)
        # The layer that chose a table's rows may be a head whose tokens are fed back.
        chosen_by = _Value() if tables else indices._replace(kinds=frozenset())
        result = _merged([x, chosen_by]).having(set(views) - set(tables))
        return result._replace(kinds=result.kinds | _ACTIVATION) if tables else result

    def convolution(self, eqn: JaxprEqn, x: _Value, kernel: _Value) -> _Value:
        numbers, shape = eqn.params["dimension_numbers"], _shape(eqn.outvars[0])
        outputs, channels, *window = numbers.rhs_spec
        has_one_channel = _shape(eqn.invars[1])[channels] == 1
        is_depthwise = eqn.params["feature_group_count"] > 1 and has_one_channel
        for view in kernel.weights:
            sides = (view.axes([channels, *window]),), (view.axes([outputs]),)
            kind = "depthwise" if is_depthwise else "convolution"
            self.uses[view.weight].products.append(Product(*sides, kind))
        if not kernel.weights and "activation" in kernel.kinds:
            # As in StyleGAN, any weight that has scaled an activation so far may be this kernel.
            self.note("lost", [*self.uses])
        # A convolution is never split.
        self.note("whole", kernel.weights)
        dims = [outputs if dim == numbers.out_spec[1] else None for dim in range(len(shape))]
        views = [view.picked(dims, shape)._replace(is_product=True) for view in kernel.weights]
        return self.layer_output(x, kernel, views)

    def dot(self, eqn: JaxprEqn, *operands: _Value) -> _Value:
        dot, xs = _Dot.of(eqn), _without_modified_data(*operands)
        if not dot.summed[0]:
            return _merged(xs).having(()).without("one-hot")
        self.note("whole", [view for x in xs for view in x.products])
        for i, x in enumerate(xs):
            for view in x.weights:
                self.note_product(dot, i, view, xs[1 - i])
        both = _merged(xs)
        if all(x.weights for x in xs):
            layers = both.layers | {view.weight for view in both.weights}
            return _Value(layers=layers, kinds=frozenset({"weights"}))
        for i in 1, 0:
            if xs[i].weights:
                return self.layer_output(xs[1 - i], xs[i], dot.outputs(i, xs[i].weights))
        for i in 1, 0:
            # A frozen matrix is a layer too, but the labels in a loss are not.
            if not xs[i].kinds & {"activation", "one-hot"} and dot.free[i]:
                views = xs[1 - i].products
                if views and not any(view.axes(dot.summed[1 - i]) for view in views):
                    # Nor is one that mixes positions, as resizing or a graph's adjacency does.
                    return xs[1 - i].having(dot.outputs(1 - i, views))
                return self.layer_output(xs[1 - i], xs[i], [])
        if not all("activation" in x.kinds for x in xs):
            return _Value(layers=both.layers, kinds=both.kinds - {"one-hot"})
        self.note("attention", both.layers)
        return _Value(layers=both.layers, kinds=_ACTIVATION | {"attended"})

    def note_product(self, dot: _Dot, i: int, view: View, other: _Value) -> None:
        """Notes that a weight is operand `i` of a product with `other`."""
        sides = [
            tuple(filter(None, (view.axes([d]) for d in s[i]))) for s in (dot.summed, dot.free)
        ]
        # In x @ (a @ b), the inputs of a are those that are not summed here.
        inputs, outputs = sides[::-1] if other.weights and i == 0 else sides
        kind = "one-hot" if "one-hot" in other.kinds else "dense"
        self.uses[view.weight].products.append(Product(inputs, outputs, kind))
        self.note("attention", [view] if "attended" in other.kinds else ())
        for earlier in other.products if view.axes(dot.batch[i]) else ():
            self.uses[earlier.weight].batched.update(earlier.axes(dot.batch[1 - i]))

    def layer_output(self, x: _Value, matrix: _Value, views: list[View]) -> _Value:
        self.note("followed", () if "one-hot" in x.kinds else x.layers)
        # A loss that holds derivatives uses the head again, transposed, and other layers after it.
        used = {view.weight: self.uses[view.weight].products for view in matrix.weights}
        forward = {weight for weight, own in used.items() if own[-1].inputs != own[0].outputs}
        return _Value(frozenset(views), matrix.layers | forward, kinds=_ACTIVATION)
