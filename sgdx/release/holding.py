"""Which gradients cannot be freed as they appear, and why."""

import functools
import itertools
import operator
from collections.abc import Container, Sequence

from sgdx._trees import Path
from sgdx.kernel.cost import LARGE
from sgdx.release import loop, slicing
from sgdx.release.graph import Node, Value
from sgdx.release.program import Program, size
from sgdx.release.sweep import Sweep

# The smallest gradients are stepped together at the end, up to this share of the model's.
SMALL_SHARE = 0.01
# In a model with fewer weights than this, all are.
SMALL_MODEL = LARGE
# The backward pass is repeated only to free at least this share of the gradient.
_WORTH_A_PASS = 0.25

SMALL = "too small to be worth a step of its own"
SHARED = "used in several places"
EFFECTS = "a side effect would be repeated by a second backward pass"
WHOLE = "the recipe, or the code around the scan, works on all its layers at once"
JOINT = "the recipe works on it together with other weights"
TOO_FEW = "so much else is held that a second backward pass would save little"


def from_the_start(program: Program) -> dict[Path, str]:
    """The gradients that are held whatever the order of the nodes."""
    gradients = program.gradients
    total, found = size(gradients.values()), dict[Path, str]()
    # Leaves of one size are treated alike, so that the result does not depend on their names.
    by_size = sorted(gradients, key=lambda path: size([gradients[path]]))
    for _, paths in itertools.groupby(by_size, lambda path: size([gradients[path]])):
        small = found | dict.fromkeys(paths, SMALL)
        if size(map(gradients.__getitem__, small)) > SMALL_SHARE * total and total >= SMALL_MODEL:
            break
        found = small
    repeated = [
        *program.backward,
        *(x for x in program.step if not program.bulk.isdisjoint(x.outputs)),
    ]
    if program.waits and any(node.has_effects for node in repeated):
        return dict.fromkeys(gradients, EFFECTS) | found
    return found


def to_save_a_pass(sweeps: Sequence[Sweep], held: Container[Path]) -> dict[Path, str]:
    """All the gradients, if too few are freed to be worth more than one backward pass."""
    gradients = sweeps[0].program.gradients
    # That of a frozen weight is never computed.
    used = {path: g for path, g in gradients.items() if any(g.node in x.times for x in sweeps)}
    freed = size(g for path, g in used.items() if path not in held)
    is_repeated = sum(bool(x.backward) for x in sweeps) > 1
    is_wasteful = is_repeated and freed < _WORTH_A_PASS * size(used.values())
    return dict.fromkeys(used, TOO_FEW) if is_wasteful else {}


def in_sweep(sweep: Sweep) -> dict[Path, str]:
    """The gradients that a sweep computes, and does not free at once."""
    gradients = {path: g for path, g in sweep.program.gradients.items() if g.node in sweep.times}
    sliced = {x for own in sweep.loops.values() for x in own.sliced}
    origins = {path: _origins(sweep, g) for path, g in gradients.items()}
    joint, found = _joint(sweep), {}
    yields = dict.fromkeys((x.node for own in origins.values() for x in own), 0)
    for path, own in origins.items():
        for node in {x.node for x in own}:
            yields[node] += size([gradients[path]])
    for path, own in origins.items():
        nodes = {x.node for x in own if x.node}
        node = next(iter(nodes), None)
        if gradients[path] in sliced:
            # The part from an earlier use waits, whole, to be added layer by layer.
            if any(size([x]) >= size([gradients[path]]) for x in own - sliced):
                found[path] = SHARED
        elif len(nodes) > 1:
            found[path] = SHARED
        elif node and loop.is_loop(node):
            is_stacked = len(own) == 1 and own <= set(loop.Parts.of(node).ys)
            found[path] = WHOLE if is_stacked else SHARED
        elif (
            node and _is_opaque(node) and yields[node] > size(sweep.program.gradients.values()) / 2
        ):
            found[path] = f"its layers are hidden inside one {node.name}"
        elif node and _reads_all_layers(sweep, node, gradients[path]):
            found[path] = WHOLE
        elif gradients[path] in joint:
            found[path] = JOINT
    return found


def _is_opaque(node: Node) -> bool:
    return node.name in ("shard_map", "cond", "while", "jit", "checkpoint", "scan")


def _reads_all_layers(sweep: Sweep, node: Node, gradient: Value) -> bool:
    """Whether a node makes a stack's gradient from a scan's whole result, as for merged LoRA."""
    sources = {x for operand in node.inputs for x in _origins(sweep, operand)}
    return any(
        gradient.shape[:1] == (own.length,) and not sources.isdisjoint(loop.Parts.of(scan).ys)
        for scan, own in sweep.loops.items()
    )


def _origins(sweep: Sweep, gradient: Value) -> set[Value]:
    """The results of the backward pass's heavy nodes that add up to a gradient."""
    seen, waiting, found = set(), [gradient], set()
    while waiting:
        if (value := waiting.pop()) in seen or not value.shape or value.node not in sweep.times:
            continue
        seen.add(value)
        if value.node and slicing.is_light(value.node):
            waiting += value.node.inputs
        else:
            found.add(value)
    return found


def _joint(sweep: Sweep) -> set[Value]:
    """The gradients whose use waits for another's."""
    program = sweep.program
    gradients = [g for g in program.gradients.values() if g.node in sweep.times]
    sources, joint = {g: 1 << i for i, g in enumerate(gradients)}, 0
    for node in (x for x in program.step if x in sweep.times):
        own = functools.reduce(operator.or_, (sources.get(x, 0) for x in node.inputs), 0)
        sources |= dict.fromkeys(node.outputs, own)
        if own.bit_count() > 1 and not program.bulk.isdisjoint(node.inputs):
            joint |= own
    return {g for i, g in enumerate(gradients) if joint >> i & 1}
