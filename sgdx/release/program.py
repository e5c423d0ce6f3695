"""A gradient and a step as one graph, and the part that each of its values plays."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from sgdx import _trees
from sgdx._trees import Path, PyTree
from sgdx.engine.deferral import Deferral, deferring
from sgdx.release import deferred, matrices
from sgdx.release.graph import Graph, Node, Value, hides_layers
from sgdx.release.passes import DeferredFused

# From the weights to the loss's value and anything else.
Loss: TypeAlias = Callable[[Any], tuple[Array, PyTree]]
# From (value, aux), the gradients, the state and the weights to (state, weights, anything else).
Step: TypeAlias = Callable[[Any, Any, Any, Any], tuple[PyTree, PyTree, PyTree]]


class Program:
    """The traced work of one training step.

    Attributes:
        arrays: the inputs and constants.
        stored: the inputs that are weights or state.
        seed: the cotangent of the loss, which is 1.
        value: the loss.
        gradients: by the weight's path.
        outputs, tree: the step's results, flattened.
        forward, backward, step: the nodes of each part. The backward ones depend on the seed.
        replaces: for a new weight, moment or accumulator, the array whose memory it can take.
        bulk: the gradients, and the arrays that come from them without passing through a scalar.
        waits: the values of the whole model, such as its norm, that bulk values wait for. Each is
            in the list of the first backward pass that can give it.
    """

    def __init__(self, loss: Loss, step: Step, state: PyTree, weights: PyTree) -> None:
        given, treedef = jax.tree.flatten((state, weights))
        inputs = [Value(jax.typeof(x)) for x in given]
        own = inputs[len(jax.tree.leaves(state)) :]
        graph, self.seed = Graph(hides_layers), Value(jax.typeof(jnp.float32(1)))

        differentiate = functools.partial(_differentiate, loss)
        first, found = jax.make_jaxpr(differentiate, return_shape=True)(jnp.float32(1), weights)
        results = graph.add(first, [self.seed, *own])
        self.value, self.gradients = results[0], _by_path(weights, results[-len(own) :])
        self.forward, self.backward = _split_at_seed(graph.nodes, self.seed)

        def take_step(found: Any, state: PyTree, weights: PyTree) -> PyTree:
            returned, grads = found
            with deferring(Deferral(DeferredFused, matrices.advance)):
                return step(returned, grads, state, weights)

        types = jax.tree.unflatten(jax.tree.structure(found), first.out_avals)
        second, new = jax.make_jaxpr(take_step, return_shape=True)(types, state, weights)
        count = len(graph.nodes)
        self.outputs, self.tree = graph.add(second, [*results, *inputs]), jax.tree.structure(new)
        self.step = graph.nodes[count:]

        self.stored = set(inputs)
        self.arrays = graph.constants | dict(zip(inputs, given, strict=True))
        after = jax.tree.unflatten(self.tree, self.outputs)[:2]
        self.replaces = _replacements(jax.tree.unflatten(treedef, inputs), after)
        self.bulk, self.waits = _waits(self.step, [*self.gradients.values()])


def size(values: Iterable[Value]) -> int:
    return sum(math.prod(x.shape) for x in values)


def _differentiate(loss: Loss, seed: Array, weights: PyTree) -> PyTree:
    def seeded(weights: PyTree) -> tuple[Array, PyTree]:
        value, aux = loss(weights)
        return value * seed.astype(value.dtype), (value, aux)

    grads, returned = jax.grad(seeded, has_aux=True)(weights)
    # For a complex weight, JAX gives the conjugate of the direction of steepest ascent. The copy
    # gives each gradient a node of its own, even if two are the same array.
    return returned, jax.tree.map(lambda g: jnp.copy(jnp.conj(g)), grads)


def _by_path(tree: PyTree, values: list[Value]) -> dict[Path, Value]:
    paths = [path for path, x in _trees.by_path(tree).items() if x is not None]
    return dict(zip(paths, values, strict=True))


def _split_at_seed(nodes: list[Node], seed: Value) -> tuple[list[Node], list[Node]]:
    """Side effects keep their order, so once the backward pass has begun they are part of it."""
    forward, backward, later = list[Node](), list[Node](), {seed}
    for node in nodes:
        is_later = (backward and node.has_effects) or not later.isdisjoint(node.inputs)
        (backward if is_later else forward).append(node)
        later.update(node.outputs if is_later else ())
    return forward, backward


def _replacements(old: PyTree, new: PyTree) -> dict[Value, Value]:
    found, before = dict[Value, Value](), _trees.by_path(old)
    for path, last in _trees.by_path(new).items():
        if (first := before.get(path)) is None or last is None or last.node is None:
            continue
        if _type_in_a_carry(first) == _type_in_a_carry(last):
            # The engine may write an array twice: it fills an accumulator, and then empties it.
            versions = [last]
            while (earlier := deferred.replaced(versions[-1])) is not None:
                versions.append(earlier)
            found |= dict(itertools.pairwise(versions if versions[-1] is first else [last, first]))
    return found


def _type_in_a_carry(value: Value) -> object:
    """The part of a type that a loop must keep. An array may come onto an automatic mesh."""
    aval = value.aval.update(weak_type=False)
    mesh = aval.sharding.mesh
    return aval if mesh.explicit_axes or mesh.manual_axes else (aval.shape, aval.dtype)


def _waits(step: list[Node], gradients: list[Value]) -> tuple[set[Value], list[list[Value]]]:
    """`Program.bulk` and `Program.waits`.

    A scalar that comes from one gradient, such as LAMB's norm, is not worth a backward pass.
    """
    bulk, of_model, awaited = {g for g in gradients if g.shape}, set[Value](), set[Value]()
    # A bit for each gradient that a value comes from, other than through an awaited value.
    sources = defaultdict(int, {g: 1 << i for i, g in enumerate(gradients)})
    # How many backward passes must have ended before a value can be computed.
    passes = defaultdict[Value, int](int)
    for node in step:
        is_bulk = not bulk.isdisjoint(node.inputs)
        waits = of_model.intersection(node.inputs)
        late = waits if is_bulk else set()
        own = functools.reduce(operator.or_, (sources[x] for x in {*node.inputs} - late), 0)
        is_of_many = own.bit_count() >= min(len(gradients), 2)
        awaited |= late
        for y in node.outputs:
            sources[y] = own
            passes[y] = max((passes[x] + (x in late) for x in node.inputs), default=0)
            if is_bulk and y.shape:
                bulk.add(y)
            elif (is_of_many and not y.shape) or (waits and not is_bulk):
                of_model.add(y)
    count = max((passes[x] + 1 for x in awaited), default=0)
    in_order = [y for node in step for y in node.outputs if y in awaited]
    return bulk, [[x for x in in_order if passes[x] == i] for i in range(count)]
