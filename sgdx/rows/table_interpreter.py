"""Runs a jaxpr, and records the lookups into its tables.

An array of zeros, called a probe, is added to the result of each lookup. The gradient with respect
to the probe is that of the result, so nothing as large as a table is ever differentiated.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, primitives
from jax.interpreters.ad import zeros_like_aval
from jax.typing import DTypeLike

from sgdx import _jaxprs
from sgdx.rows.lookups import Lookup, describe, is_lookup

T = TypeVar("T")

# The lookups in a jaxpr, and their probes. Both are nested as the jaxpr is, and keyed by the
# position of an equation or a branch.
Found: TypeAlias = dict[int, "Lookup | Found"]
Probes: TypeAlias = Mapping[int, Any]

# Operations that copy, name or move an array, and leave its values alone.
_PLACEMENTS = {"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TableRef:
    """Stands in for a table. Casts wait until after a lookup, so only the rows read are cast."""

    index: int
    placements: tuple[JaxprEqn, ...] = ()
    casts: tuple[DTypeLike, ...] = ()


Value: TypeAlias = Array | TableRef
_Results: TypeAlias = tuple[Sequence[Value], Found]


@dataclasses.dataclass(frozen=True)
class TableInterpreter:
    """Interprets jaxprs in which some values are tables.

    `guard` is a zero that is added to a table wherever all of it is used. If a gradient reaches
    that zero, the table's gradient is dense, and an error names the line.
    """

    tables: Mapping[int, Array]
    names: Mapping[int, str]
    guard: Array

    def run(self, closed: Any, args: Sequence[Value], probes: Probes) -> _Results:
        """A closed jaxpr's outputs, and the lookups that it makes."""
        jaxpr, consts = closed.jaxpr, closed.consts
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        found: Found = {}
        for i, eqn in enumerate(jaxpr.eqns):
            scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=scope):
                outputs, lookups = self._equation(eqn, read(eqn.invars), probes.get(i))
            values.update(zip(eqn.outvars, outputs, strict=True))
            if lookups:
                found[i] = lookups
        return read(jaxpr.outvars), found

    def array(self, x: Value) -> Array:
        """The array that a value stands for."""
        return _cast(self._placed(x), x) if isinstance(x, TableRef) else x

    def _placed(self, table: TableRef) -> Array:
        array = self.tables[table.index]
        for eqn in table.placements:
            (array,) = _jaxprs.bind(eqn, [array])
        return array

    def _equation(
        self, eqn: JaxprEqn, args: list[Any], probes: Any
    ) -> tuple[Sequence[Value], Lookup | Found | None]:
        if not any(isinstance(x, TableRef) for x in args):
            return _jaxprs.bind(eqn, args), None
        first, name = args[0], _jaxprs.name(eqn)
        if is_lookup(eqn):
            return self._lookup(eqn, first, args[1:], probes)
        if _is_float_cast(eqn):
            return [dataclasses.replace(first, casts=(*first.casts, eqn.params["new_dtype"]))], None
        if name in _PLACEMENTS and len(args) == 1:
            return [dataclasses.replace(first, placements=(*first.placements, eqn))], None
        if name in _jaxprs.PLAIN_CALLS:
            return self.run(_jaxprs.body(eqn), args, probes or {})
        nested = {"checkpoint": self._checkpoint, "scan": self._scan, "cond": self._cond}
        if name in nested:
            return nested[name](eqn, args, probes or {})
        return _jaxprs.bind(eqn, self._whole(eqn, args)), None

    def _lookup(
        self, eqn: JaxprEqn, table: TableRef, indices: list[Array], probe: Array | None
    ) -> tuple[list[Array], Lookup]:
        array = self._placed(table)
        (picked,) = _jaxprs.bind(eqn, [array, *indices])
        with eqn.ctx.manager:
            result = _cast(picked, table)
            lookup = describe(eqn, indices, result, table.index, array.shape)
            return [result if probe is None else result + probe], lookup

    def _whole(self, eqn: JaxprEqn, values: Sequence[Value]) -> list[Array]:
        """Arrays for an equation that uses a whole table. Any gradient for it is an error."""

        def whole(table: TableRef) -> Array:
            place = source_info_util.summarize(eqn.source_info) or "a line of JAX's"
            message = (
                f"the table at {self.names[table.index]} is used whole, by {_jaxprs.name(eqn)} at "
                f"{place}, so its gradient is dense. Leave it out of `tables`, or compute on the "
                "rows after looking them up, or use jax.lax.stop_gradient(table) there"
            )
            array = self.array(table)
            return array + _refuse_gradient(message, self.guard).astype(array.dtype)

        return [whole(x) if isinstance(x, TableRef) else x for x in values]

    def _checkpoint(self, eqn: JaxprEqn, args: list[Value], probes: Probes) -> _Results:
        run, params = functools.partial(self.run, _jaxprs.body(eqn)), _jaxprs.params(eqn)
        prevent_cse = params.get("prevent_cse") is not False
        return jax.checkpoint(run, policy=params["policy"], prevent_cse=prevent_cse)(args, probes)

    def _scan(self, eqn: JaxprEqn, args: list[Value], probes: Probes) -> _Results:
        params = _jaxprs.params(eqn)
        body = params["jaxpr"]
        carried = _jaxprs.count_unstacked(eqn.outvars, body.out_avals)
        fixed = _jaxprs.count_unstacked(eqn.invars, body.in_avals) - carried
        varying = self._whole(eqn, args[fixed:])

        def step(carry: list[Array], sliced: tuple[list[Array], Probes]) -> Any:
            outputs, found = self.run(body, [*args[:fixed], *carry, *sliced[0]], sliced[1])
            arrays = self._whole(eqn, outputs)
            return arrays[:carried], (arrays[carried:], found)

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, (ys, found) = lax.scan(
            step, varying[:carried], (varying[carried:], probes), **options
        )
        return [*carry, *ys], found

    def _cond(self, eqn: JaxprEqn, args: list[Value], probes: Probes) -> _Results:
        index, *operands = args
        branches = eqn.params["branches"]

        def run(i: int) -> _Results:
            outputs, found = self.run(branches[i], operands, probes.get(i, {}))
            return self._whole(eqn, outputs), found

        # Branches must return the same types, so each gives zeros for the lookups of the others.
        # A lookup of zeros has `kept` False throughout, so it adds no gradient.
        blank: Found = {i: zeros_like_output(lambda i=i: run(i)[1]) for i in range(len(branches))}

        def branch(i: int) -> _Results:
            outputs, found = run(i)
            return outputs, blank | {i: found}

        return lax.switch(index, [functools.partial(branch, i) for i in blank])


def zeros_like_output(function: Callable[..., T]) -> T:
    """Zeros with the types of `function()`, shardings included. It is traced and not run."""
    jaxpr, output = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(output), map(_zeros, jaxpr.out_avals))


def _zeros(aval: Any) -> Array:
    # A value made inside `jax.sharding.auto_axes` has another mesh than the caller's.
    with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
        return zeros_like_aval(aval)


def _cast(x: Array, table: TableRef) -> Array:
    return functools.reduce(lax.convert_element_type, table.casts, x)


def _is_float_cast(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not primitives.convert_element_type_p:
        return False
    atoms: list[Any] = [*eqn.invars, *eqn.outvars]
    return all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in atoms)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _refuse_gradient(message: str, x: Array) -> Array:
    return x


def _refuse_gradient_backward(message: str, residuals: None, grad: object) -> tuple[None]:
    if not isinstance(grad, SymbolicZero):
        raise ValueError(message)
    return (None,)


_refuse_gradient.defvjp(
    lambda message, x: (x.value, None), _refuse_gradient_backward, symbolic_zeros=True
)
