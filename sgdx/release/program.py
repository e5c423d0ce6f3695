"""A gradient and a step as one graph, and the part that each of its values plays."""

import functools
import itertools
import math
import operator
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
        given = jax.tree.leaves((state, weights))
        inputs = [Value(jax.typeof(x)) for x in given]
        own = inputs[len(jax.tree.leaves(state)) :]
        graph, self.seed = Graph(hides_layers), Value(jax.typeof(jnp.float32(1)))

        differentiate = functools.partial(_differentiate, loss)
        first, found = jax.make_jaxpr(differentiate, return_shape=True)(jnp.float32(1), weights)
        results = graph.add(first, [self.seed, *own])
        self.value, self.gradients = results[0], _by_path(weights, results[-len(own) :])
        self.forward, self.backward = _split_at_seed(graph.nodes, self.seed)

        def take_step(found: Any, state: PyTree, weights: PyTree) -> PyTree:
            with deferring(Deferral(DeferredFused, matrices.advance)):
                return step(*found, state, weights)

        types = jax.tree.unflatten(jax.tree.structure(found), first.out_avals)
        second, new = jax.make_jaxpr(take_step, return_shape=True)(types, state, weights)
        count = len(graph.nodes)
        self.outputs, self.tree = graph.add(second, [*results, *inputs]), jax.tree.structure(new)
        self.step = graph.nodes[count:]

        self.stored = set(inputs)
        self.arrays = graph.constants | dict(zip(inputs, given, strict=True))
        old, new = (
            jax.tree.unflatten(*x)
            for x in ((jax.tree.structure((state, weights)), inputs), (self.tree, self.outputs))
        )
        self.replaces = _replacements(old, new[:2])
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
    found, before = {}, _trees.by_path(old)
    for path, last in _trees.by_path(new).items():
        if (first := before.get(path)) is None or last is None or last.node is None:
            continue
        if (first.shape, first.aval.dtype) == (last.shape, last.aval.dtype):
            # The engine may write an array twice: it fills an accumulator, and then empties it.
            versions = [last]
            while (earlier := deferred.replaced(versions[-1])) is not None:
                versions.append(earlier)
            found |= dict(itertools.pairwise(versions)) if versions[-1] is first else {last: first}
    return found


def _waits(step: list[Node], gradients: list[Value]) -> tuple[set[Value], list[list[Value]]]:
    bulk = {g for g in gradients if g.shape}
    # A bit for each gradient that a value comes from, other than through the whole model's values.
    sources = {g: 1 << i for i, g in enumerate(gradients)}
    of_model: set[Value] = set()
    passes: dict[Value, int] = {}
    waits: dict[Value, None] = {}
    for node in step:
        is_bulk = not bulk.isdisjoint(node.inputs)
        awaited = [x for x in node.inputs if is_bulk and x in of_model]
        waits |= dict.fromkeys(awaited)
        own = functools.reduce(
            operator.or_, (sources.get(x, 0) for x in node.inputs if x not in awaited), 0
        )
        for y in node.outputs:
            sources[y] = own
            passes[y] = max((passes.get(x, 0) + (x in awaited) for x in node.inputs), default=0)
            if is_bulk and y.shape:
                bulk.add(y)
            elif (not y.shape and own.bit_count() >= min(len(gradients), 2)) or (
                not is_bulk and not of_model.isdisjoint(node.inputs)
            ):
                of_model.add(y)
    count = max((passes.get(x, 0) + 1 for x in waits), default=0)
    return bulk, [[x for x in waits if passes.get(x, 0) == i] for i in range(count)]
