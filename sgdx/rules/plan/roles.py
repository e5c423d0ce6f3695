"""Reads a weight's role from the way in which the model uses it."""

import math

from sgdx._trees import Path
from sgdx.rules.plan.matrix import Matrix, Reading
from sgdx.rules.plan.names import Names, is_expert, mentions
from sgdx.rules.plan.tracing import Product, Uses
from sgdx.rules.rule import Shape


def read(uses: Uses, names: Names, path: Path) -> Reading | None:
    """None if neither the weight's uses nor its name settle it."""
    shape, facts = names.shapes[path], uses.facts
    if sum(size > 1 for size in shape) < 2:
        return "adamw", "vector"
    if "table" in facts or _is_looked_up(uses.products):
        # Each token looks up its expert's bias, too.
        return "adamw", "vector" if names.is_bias(path) or names.is_gain(path) else "embedding"
    if not uses.products and ("lost" in facts or "used" not in facts):
        return names.read(path)
    products = [
        x for x in uses.products if x.kind != "one-hot" and any(x.inputs) and any(x.outputs)
    ]
    if not products or "added" in facts:
        return "adamw", "embedding" if names.is_table(path) else "vector"
    if products[0].kind == "depthwise":
        return "adamw", "depthwise"
    if "followed" not in facts:
        return "adamw", "head"
    readings = [_as_matrix(product, uses, path, shape) for product in products]
    # A weight may be used again transposed, as in a tied autoencoder.
    sides = {x and frozenset(x[0].axes(shape)[1:]) for x in readings}
    return readings[0] if len(sides) == 1 and readings[0] else names.read(path)


def _is_looked_up(products: list[Product]) -> bool:
    """Whether one-hot vectors pick rows, and are not just a Jacobian's basis beside real inputs."""
    of_data = {x.inputs for x in products if x.kind != "one-hot"}
    return any(x.inputs not in of_data for x in products)


def _as_matrix(product: Product, uses: Uses, path: Path, shape: Shape) -> tuple[Matrix, str] | None:
    inputs, outputs = (sorted({*sum(side, ())}) for side in product[:2])
    if {*inputs} & {*outputs}:
        return None
    role, dims = product.kind, [len(product.inputs), len(product.outputs)]
    if len(outputs) > 1 and uses.batched & {*outputs} and {*outputs} - uses.batched:
        outputs, role, dims[1] = (
            [axis for axis in outputs if axis not in uses.batched],
            "experts",
            1,
        )
    axis, sizes = _parts(uses, outputs, shape)
    if len(outputs) > 1 and sizes and sizes == [1] * shape[axis]:
        # An axis that only counts the parts is a stack.
        outputs, sizes, dims[1] = [x for x in outputs if x != axis], [], dims[1] - 1
    if max(dims) > 1:
        # Experts that all see every token have the same product as attention's heads.
        side = inputs if dims[0] > 1 else outputs
        if is_expert(path) and len(side) > 1:
            side.pop(0)
            role = "experts"
        elif "attention" in uses.facts or mentions(path, "attention", "attn"):
            role = "attention"
        else:
            return None
    elif is_expert(path) and Matrix(inputs, outputs).shape(shape)[0] > 1:
        role = "experts"
    split = [size * math.prod(shape[x] for x in outputs if x > axis) for size in sizes]
    if split and axis in outputs and min(split) > 1:
        return Matrix(inputs, outputs, split), "fused"
    return Matrix(inputs, outputs), role


def _parts(uses: Uses, outputs: list[int], shape: Shape) -> tuple[int, list[int]]:
    """The axis along which the outputs are cut into separate parts, and their lengths, if any."""
    cuts = sorted(cut for cut in uses.cuts if cut.axis in outputs)
    if len(cuts) < 2 or "whole" in uses.facts or len({cut[:2] for cut in cuts}) > 1:
        return 0, []
    axis, period = cuts[0][:2]
    is_tiling = [0, *(cut.stop for cut in cuts)] == [*(cut.start for cut in cuts), period]
    sizes = [cut.stop - cut.start for cut in cuts]
    return axis, sizes if is_tiling and shape[axis] % period == 0 else []
