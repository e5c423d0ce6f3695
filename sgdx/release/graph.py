"""Jaxprs as one flat graph, whose nodes can be run in another order, or more than once."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from sgdx import _jaxprs


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array of the program. An input or a constant has no `node`."""

    aval: Any
    node: "Node | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An equation. Each node's `index` is greater than those of the nodes that it reads."""

    index: int
    name: str
    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def has_effects(self) -> bool:
        # JAX also lists the axis names of a collective as effects.
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in self.eqn.effects)

    def apply(self, operands: Sequence[object], **params: object) -> Sequence[Array]:
        """The results for these operands, with any changes to the equation's parameters."""
        eqn = self.eqn.replace(params=self.eqn.params | params) if params else self.eqn
        # Errors and profiles keep the user's lines and named scopes.
        scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=scope):
            return _jaxprs.bind(eqn, operands)


class Graph:
    """Nodes in the order of their jaxprs, and the values of their constants.

    Args:
        inlines: whether to put a call's body in its place.
    """

    def __init__(self, inlines: Callable[[JaxprEqn], bool]) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Value, Any] = {}
        self._inlines = inlines

    def add(self, closed: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Append a jaxpr, applied to these values, and return its results."""
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            known[var] = self._constant(var.aval, value)

        def read(var: Var | Literal) -> Value:
            return self._constant(var.aval, var.val) if isinstance(var, Literal) else known[var]

        for eqn in jaxpr.eqns:
            results = self._add_equation(eqn, [*map(read, eqn.invars)])
            known.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _add_equation(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        name = _jaxprs.name(eqn)
        if name == "optimization_barrier":
            return self._add_barrier(eqn, operands)
        if (body := _jaxprs.body(eqn)) is None or not self._inlines(eqn):
            return self._append(eqn, operands, [var.aval for var in eqn.outvars])
        if name == "checkpoint" and _jaxprs.params(eqn).get("differentiated"):
            # As JAX lowers it. Without this, XLA would keep the forward pass's values instead.
            operands = self._add_barrier(
                jax.make_jaxpr(lax.optimization_barrier)(0).eqns[0], operands
            )
        return self.add(body, operands)

    def _add_barrier(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        """Weights go round a barrier, since on its far side they would count as other arrays."""
        tied = [x for x in operands if x.node or x in self.constants]
        results = self._append(eqn, tied, [x.aval for x in tied]) if tied else []
        behind = dict(zip(tied, results, strict=True))
        return [behind.get(x, x) for x in operands]

    def _append(self, eqn: JaxprEqn, operands: list[Value], avals: list[Any]) -> list[Value]:
        node = Node(len(self.nodes), _jaxprs.name(eqn), eqn, operands)
        node.outputs = [Value(aval, node) for aval in avals]
        self.nodes.append(node)
        return node.outputs

    def _constant(self, aval: object, array: object) -> Value:
        value = Value(aval)
        self.constants[value] = array
        return value


def ancestors(nodes: Iterable[Node | None], known: Container[Value]) -> list[Node]:
    """These nodes and all that they need, given the `known` values, in order."""
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [x.node for x in node.inputs if x not in known]
    return sorted(found, key=lambda node: node.index)


def hides_layers(eqn: JaxprEqn) -> bool:
    """Whether a call must be inlined for the layers in it to be seen, and can be."""
    name, params = _jaxprs.name(eqn), _jaxprs.params(eqn)
    if name in _jaxprs.PLAIN_CALLS:
        shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
        return all(type(x).__name__ == "UnspecifiedValue" for x in shardings)
    body = _jaxprs.body(eqn) if name == "checkpoint" else None
    return body is not None and "scan" in _jaxprs.names_in(body)
