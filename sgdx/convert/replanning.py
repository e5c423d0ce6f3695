"""Carries the state of `muon`, `soap` or `by_plan` over to a plan that reads the weights anew."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.convert import importers
from sgdx.convert.records import fields_of, in_order
from sgdx.links.fused import part_paths
from sgdx.links.planned import PlannedState
from sgdx.rules.matrix import soap
from sgdx.rules.plan import Matrix
from sgdx.rules.plan.names import Names
from sgdx.rules.rule import Rule, Shape
from sgdx.state.format import State
from sgdx.state.moments import decoded

# One weight's moments, by name.
Moments = dict[str, Array]
# With a momentum of 0.9, noisy gradients have this many times the mean square of their average.
_NOISE_RATIO = 19


def replanned(fresh: PlannedState, saved: Mapping[str, PyTree], params: PyTree) -> PyTree:
    """The saved groups, with each weight's moments where and how `fresh` has them."""
    states = {name: x.inner_state for name, x in fresh.inner_states.items()}
    records = {name: in_order(x) for name, x in (fields_of(saved) or {}).items()}
    for name, state in states.items():
        is_one_rule = ["moments" in x.fields for x in records.get(name, ())] == [True]
        if not is_one_rule or not isinstance(state, State) or state.made_by is None:
            return saved
    layouts = {name: state.made_by.layout for name, state in states.items()}
    held = {name: _by_weight(records[name][0], layouts[name].rule) for name in states}
    rule, matrices = layouts["matrices"].rule, fresh.matrices or {}
    shapes = {path: np.shape(w) for path, w in _trees.by_path(params).items()}
    before = _earlier_axes(held["matrices"], matrices, rule, params)
    is_soap = rule.function is soap

    def in_weights_axes(path: Path) -> Moments:
        group = "matrices" if path in held["matrices"] else "others"
        own = layouts[group].rule
        moments = decoded(own, held[group].pop(path))
        if own.function is soap:
            return _unrotated(moments, before[path])
        return {name: x for name, x in moments.items() if name not in own.shapes}

    for path in [*held["matrices"], *held["others"]]:
        matrix, was_matrix = matrices.get(path), path in held["matrices"]
        if path not in shapes or (matrix is None and not was_matrix):
            continue
        if matrix is None:
            held["others"][path] = _with_second_moment(in_weights_axes(path))
        elif (
            is_soap
            and not matrix.split
            and before.get(path) == matrix.transposed.axes(shapes[path])
        ):
            held["matrices"][path] = _with_sides_exchanged(held["matrices"][path])
            continue
        elif matrix.split or not was_matrix or before[path] != matrix.axes(shapes[path]):
            moments = in_weights_axes(path)
            parts = {k: matrix.parts(x) if matrix.split else [x] for k, x in moments.items()}
            for i, part in enumerate(part_paths(path, matrix)):
                held["matrices"][part] = {name: x[i] for name, x in parts.items()}
        else:
            continue
        group = "others" if matrix is None else "matrices"
        for part in [path] if matrix is None else part_paths(path, matrix):
            held[group][part] = _completed(held[group][part], states[group], part)

    def fields(name: str) -> dict[str, PyTree]:
        layout, trees = layouts[name], [*states[name].moments.values()]
        treedef = _trees.flatten(trees[0] if trees else None)[1]
        stored = [held[name].get(path, {}) for path in _trees.paths(treedef)]
        keys = [*layout.rule.moments, *(key for x in stored for key in x)]
        moments = layout.under_keys(_trees.as_trees(stored, treedef, keys))
        return records[name][0].fields | {"moments": moments}

    return {name: fields(name) for name in states}


def _by_weight(record: Any, rule: Rule) -> dict[Path, Moments]:
    found: dict[Path, Moments] = {}
    for name, column in importers.from_sgdx(record, rule).moments.items():
        for path, x in column.items():
            found.setdefault(path, {})[name] = x
    return found


def _earlier_axes(
    held: Mapping[Path, Moments], matrices: Mapping[Path, Matrix], rule: Rule, params: PyTree
) -> dict[Path, tuple[Shape, ...]]:
    """The axes along which each saved matrix was read, as far as its moments' shapes show them."""
    names = Names(params)
    weights = {k: x for k, x in _trees.by_path(params).items() if x is not None}
    shapes = {path: np.shape(weights[path]) for path in held if path in weights}
    paths = dict(zip(weights, names.paths, strict=True))
    by_name = {path: matrix for path in shapes for matrix, _ in names.as_kernel(paths[path])}
    transposed = {path: matrix.transposed for path, matrix in matrices.items()}

    def fits(path: Path, matrix: object) -> bool:
        if not isinstance(matrix, Matrix):
            return False
        shape = shapes[path]
        stack, sides = [shape[axis] for axis in matrix.axes(shape)[0]], matrix.shape(shape)[1:]
        return all(
            np.shape(held[path][name]) == (*stack, *(own(sides) or ()))
            for name, own in rule.shapes.items()
        )

    # Only a matrix that is not square shows whether the state has this plan's transpositions.
    turned = [
        path
        for path, named in by_name.items()
        if isinstance(named, Matrix) and path in matrices and not matrices[path].split
        if rule.function is soap and named.axes(shapes[path]) == transposed[path].axes(shapes[path])
    ]
    if turned and all(fits(path, by_name[path]) and fits(path, matrices[path]) for path in turned):
        raise ValueError(
            f"the plan transposes the square matrices at {', '.join(map(_trees.name, turned))}, "
            "and SOAP's state cannot show whether it was saved that way. SOAP steps a matrix and "
            "its transpose alike, so convert the state without that override, and step with the "
            "override only if the state was saved with it"
        )
    # A square matrix fits either way round, so the plan that fits more weights is tried first.
    plans: list[Mapping[Path, object]] = [matrices, by_name, transposed]
    plans.sort(key=lambda plan: -sum(fits(path, plan.get(path)) for path in shapes))
    found: dict[Path, tuple[Shape, ...]] = {}
    for path, shape in shapes.items():
        readings = itertools.chain((plan.get(path) for plan in plans), _readings(len(shape)))
        matrix = next((x for x in readings if fits(path, x)), None)
        if not isinstance(matrix, Matrix):
            raise ValueError(f"the state's moments at {_trees.name(path)} do not fit its shape")
        found[path] = matrix.axes(shape)
    return found


def _readings(ndim: int) -> Iterator[Matrix]:
    """Every reading of a weight. Those with the stack first and the outputs last come first."""
    for sides in itertools.product(("stack", "inputs", "outputs"), repeat=ndim):
        if "inputs" in sides and "outputs" in sides:
            inputs, outputs = (
                [i for i in range(ndim) if sides[i] == x] for x in ("inputs", "outputs")
            )
            yield Matrix(inputs, outputs)


def _unrotated(moments: Moments, axes: tuple[Shape, ...]) -> Moments:
    """SOAP's m and v, taken out of its bases."""
    order, like = sum(axes, ()), moments["m"]
    stacked = Matrix(*axes[1:]).shape(like.shape)

    def turned(x: Array, left: Array, right: Array) -> Array:
        x = x.transpose(order).reshape(stacked)
        left, right = (side.reshape(-1, *side.shape[-2:]) for side in (left, right))
        # A side that was not rotated has a 1 x 1 placeholder.
        x = jnp.matmul(left, x, precision="highest") if left.shape[-1] > 1 else x
        x = jnp.matmul(x, right.conj().mT, precision="highest") if right.shape[-1] > 1 else x
        return x.reshape([like.shape[axis] for axis in order]).transpose(np.argsort(order))

    a, b = moments["A"], moments["B"]
    return {"m": turned(like, a, b), "v": turned(moments["v"], abs(a) ** 2, abs(b) ** 2)}


def _with_sides_exchanged(moments: Moments) -> Moments:
    """SOAP's moments for the transposed matrix. m and v have the weight's axes, so they stay."""
    return moments | {new: moments[old].conj() for new, old in zip("LRAB", "RLBA", strict=True)}


def _with_second_moment(moments: Moments) -> Moments:
    """Muon has no v, and from zero Adam would step too far. This estimate errs on the high side."""
    if "v" in moments or "m" not in moments:
        return moments
    square = abs(moments["m"]) ** 2
    return moments | {"v": square + _NOISE_RATIO * square.mean()}


def _completed(moments: Moments, fresh: Any, path: Path) -> Moments:
    """The moments that the rule has: those given, and first values for the rest."""
    layout = fresh.made_by.layout
    columns = {k: _trees.by_path(x)[path] for k, x in layout.under_names(fresh.moments).items()}
    first = decoded(layout.rule, {k: x for k, x in columns.items() if x is not None})
    if layout.rule.function is soap:
        # A basis of zeros stands for the identity only at a refresh.
        for name in "AB":
            basis = first[name]
            first[name] = jnp.broadcast_to(jnp.eye(basis.shape[-1], dtype=basis.dtype), basis.shape)
    kept = {name: x for name, x in moments.items() if name not in layout.rule.shapes}
    return {name: kept.get(name, x) for name, x in first.items()}
