"""`plan`: each weight's entry, from the overrides, a trace of the model, or its name."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sgdx._trees import Path, PyTree
from sgdx.rules.plan import roles, tracing
from sgdx.rules.plan.matrix import Matrix, Treatment
from sgdx.rules.plan.names import Names
from sgdx.rules.rule import Shape


class Entry(NamedTuple):
    """One weight in a plan: its shape, its treatment, and the reason for that."""

    shape: Shape
    treatment: Treatment
    role: str


Overrides = Mapping[str, Treatment | Entry]
Model = Callable[[PyTree], object]


class PlanTable(dict[str, Entry]):
    """Each trainable weight's `Entry`, by its path. It prints as a table."""

    def __str__(self) -> str:
        rows = [(path, str(e.shape), e.role, _describe(e)) for path, e in self.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _describe(entry: Entry) -> str:
    if not isinstance(matrix := entry.treatment, Matrix):
        return "AdamW"
    count, inputs, _ = matrix.shape(entry.shape)
    parts = [str(matrix.shape(shape)[2]) for shape in matrix.part_shapes(entry.shape)]
    outputs = f"({' + '.join(parts)})" if matrix.split else parts[0]
    return f"{'matrix' if count == 1 else f'{count} matrices'} of {inputs} x {outputs}"


def plan(
    params: PyTree, overrides: Overrides | None = None, *, model: Model | None = None
) -> PlanTable:
    """How `soap`, `muon` and other rules of matrix scope treat each weight. `plan=` takes it.

    Hidden kernels are matrices. Embeddings, the head, gains and biases are left to AdamW. One error
    lists all the weights that can be read in more than one way.

    Args:
        params: the weights, or their `jax.ShapeDtypeStruct`s.
        overrides: maps patterns of paths, in which `*` stands for anything, to "adamw" or a
            `Matrix`. The first pattern that matches a path holds.
        model: a function of the weights, such as `lambda p: loss(p, batch)`. It is traced, not run,
            to see how each weight is used. Without it, roles are read from names, from Equinox's
            layer types and from the shapes of a kernel's neighbours.

    >>> params = {"a": jnp.ones((50, 8)), "b": jnp.ones((8, 24)), "c": jnp.ones((8, 50))}
    >>> def model(p):
    ...     q, k, v = jnp.split(p["a"][jnp.arange(5)] @ p["b"], 3, axis=-1)
    ...     return jax.nn.softmax(q @ k.T) @ v @ p["c"]
    >>> print(plan(params, model=model))
    a  (50, 8)  embedding  AdamW
    b  (8, 24)  fused      matrix of 8 x (8 + 8 + 8)
    c  (8, 50)  head       AdamW
    """
    return PlanTable((path, entry) for path, entry in entries(params, overrides, model) if entry)


def entries(
    params: PyTree, overrides: Overrides | None, model: Model | None = None
) -> list[tuple[str, Entry | None]]:
    """Each leaf's path and entry, in order. A leaf that is not trained has no entry."""
    check_overrides(overrides)
    if model is not None and not callable(model):
        raise TypeError("model must be a function of the weights, as in lambda p: loss(p, batch)")
    names, given = Names(params), dict(overrides or {})
    earlier = {name: x for name, x in given.items() if isinstance(x, Entry)}
    patterns = {name: x for name, x in given.items() if not isinstance(x, Entry)}
    known = [*names.spelt, *map("/".join, names.masked)]
    for pattern in patterns:
        if not fnmatch.filter(known, pattern) and names.shapes:
            raise ValueError(
                f"the plan's pattern {pattern!r} matches no weight; paths look like "
                f"{names.spelt[-1]!r}"
            )
    uses = None if model is None else tracing.uses(model, params)
    doubtful = {}

    def entry(index: int, name: str) -> Entry | None:
        if (shape := names.shapes.get(path := names.paths[index])) is None:
            return None
        for pattern, treatment in patterns.items():
            if fnmatch.fnmatchcase(name, pattern):
                return _override(name, shape, treatment)
        if name in earlier and earlier[name].shape == shape:
            return earlier[name]
        if earlier and model is None:
            raise ValueError(
                f"the plan has no weight of shape {shape} at {name!r}; make it with sgdx.plan "
                "from the tree that the optimizer gets"
            )
        reading = names.read(path) if uses is None else roles.read(uses[index], names, path)
        if reading is None:
            doubtful[name] = shape
        return reading and Entry(shape, *reading)

    found = [(name, entry(index, name)) for index, name in enumerate(names.spelt)]
    if doubtful:
        raise ValueError(_doubts(doubtful, names, was_traced=model is not None))
    return found


def transposed_as_named(params: PyTree, found: list[Entry | None]) -> list[Entry | None]:
    """The entries, but where tracing and names differ only by a transposition, as names have it."""
    names = Names(params)

    def one(path: Path, entry: Entry | None) -> Entry | None:
        if not entry or entry.role == "override" or not isinstance(entry.treatment, Matrix):
            return entry
        named = (names.read(path) or [None])[0]
        if entry.treatment.split or not isinstance(named, Matrix):
            return entry
        is_transposed = named.transposed.axes(entry.shape) == entry.treatment.axes(entry.shape)
        return entry._replace(treatment=named.unsplit) if is_transposed else entry

    return [*map(one, names.paths, found)]


def vectors(params: PyTree, overrides: Overrides) -> list[bool]:
    """For each leaf in order, whether it is a gain, a bias or another vector."""
    names = Names(params)
    known = {
        k: x.role for k, x in overrides.items() if isinstance(x, Entry) and x.role != "override"
    }
    return [
        known[name] == "vector" if name in known else path in names.shapes and names.is_vector(path)
        for name, path in zip(names.spelt, names.paths, strict=True)
    ]


def check_overrides(overrides: Overrides | None) -> None:
    if overrides is not None and not (
        isinstance(overrides, Mapping)
        and all(isinstance(pattern, str) for pattern in overrides)
        and all(isinstance(t, Matrix | Entry) or t == "adamw" for t in overrides.values())
    ):
        raise TypeError(
            'plan must map patterns of paths to "adamw" or a sgdx.Matrix, as in '
            f'{{"*/output/kernel": "adamw"}}, or be a result of sgdx.plan, not {overrides!r}'
        )


def _override(name: str, shape: Shape, treatment: Treatment) -> Entry:
    if isinstance(treatment, Matrix):
        try:
            treatment.axes(shape)
            treatment.part_shapes(shape)
        except ValueError as error:
            raise ValueError(f"{error}, of the weight at {name!r}") from None
    return Entry(shape, treatment, "override")


def _doubts(shapes: Mapping[str, Shape], names: Names, was_traced: bool) -> str:
    spelt = dict(zip(names.paths, names.spelt, strict=True))
    heads = [spelt[path] for path in names.last_layers if path in spelt]
    heads = heads if heads and heads[-1] in shapes else []
    lines = []
    if others := [name for name in shapes if name not in heads]:
        evidence = "neither its use nor its name" if was_traced else "nothing beside it"
        lines += [
            f"for each of these weights, {evidence} tells which axes are inputs, outputs or a "
            "stack:",
            *(f"  {name!r} of shape {shapes[name]}" for name in others),
        ]
    if heads:
        lines += [
            "any of these layers may be the head, since their shapes fit in more than one order:",
            *(f"  {spelt[path]!r} of shape {names.shapes[path]}" for path in names.last_layers),
        ]
    if not was_traced:
        lines.append(
            "Pass plan=sgdx.plan(params, model=lambda p: loss(p, batch)) to read them by tracing."
        )
    if others:
        lines.append(
            f"To set one by hand, use the override {{{others[0]!r}: sgdx.Matrix(inputs=..., "
            'outputs=...)}, where any other axis is a stack, or "adamw" in place of the Matrix.'
        )
    if heads:
        lines.append(
            f'If {heads[-1]!r} is the head, pass plan={{{heads[-1]!r}: "adamw"}}. '
            'Otherwise map it to sgdx.Matrix(), and the head to "adamw".'
        )
    return "\n".join(lines)
