"""Where a state's arrays lie on a mesh."""

import collections
import contextlib
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, NamedSharding, P

from sgdx import _trees
from sgdx._propagation import is_shared
from sgdx._trees import PyTree
from sgdx.rules.rule import Shape
from sgdx.state.format import State, records, zeros_like

_KeyPath: TypeAlias = tuple[Hashable, ...]


def state_shardings(
    opt: optax.GradientTransformation, params: PyTree, *, over: str | Sequence[str] | None = None
) -> Any:
    """A sharding for each array of `opt.init(params)`, for `out_shardings` or a checkpoint.

    An array shaped like its weight, or like a part of a fused kernel, is sharded like that weight.
    A matrix rule's arrays of other shapes, such as SOAP's bases, are split over the whole mesh. So
    are its other moments, for a stack of matrices that the devices divide evenly. The rest are
    replicated. Nothing is allocated.

    Args:
        opt: a transformation of sgdx or optax.
        params: the weights, or `jax.ShapeDtypeStruct`s that have their shardings.
        over: an axis of the mesh, or several, over which to split each weight's state as well
            (ZeRO-1). The first of three or more dimensions, which may be scanned layers, is split
            only if no other will do. An array that the axis does not divide stays as it was.

    >>> mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    >>> w = jax.ShapeDtypeStruct((8, 4), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    >>> shardings = state_shardings(sgdx.adam(), w, over="data")
    >>> tuple(shardings.moments["m"].spec), tuple(shardings.count.spec)
    (('data',), ())
    """
    names = (over,) if isinstance(over, str) else tuple(over or ())
    weights = dict(jax.tree.leaves_with_path(params))
    given = [w.sharding for w in weights.values() if getattr(w, "sharding", None)]
    if not given:
        raise ValueError(
            "state_shardings needs weights that have shardings: arrays outside jit, or "
            "jax.ShapeDtypeStruct(shape, dtype, sharding=...)"
        )
    mesh = next((x.mesh for x in given if isinstance(x, NamedSharding)), None)
    axes = mesh.axis_names if mesh else ()
    if not set(names) <= set(axes):
        raise ValueError(f"over={over!r} must name axes of the weights' mesh, which has {axes}")
    state, spread_out, parts, stacks = _shapes_of_state(opt, params)
    if mesh is None:
        return jax.tree.map(lambda _: given[0], state)
    replicated = NamedSharding(mesh, P())

    def sharding(path: _KeyPath, x: jax.ShapeDtypeStruct) -> NamedSharding:
        if path in spread_out:
            return spread(mesh, x.shape)
        if divided := moments_by_matrix(mesh, x.shape, stacks.get(path, ())):
            return divided
        is_part = path in parts
        path = path[:-1] if is_part else path
        # A state holds trees like the weights, so an array's path ends with that of its weight.
        for w in (weights[path[i:]] for i in range(len(path) + 1) if path[i:] in weights):
            # L-BFGS keeps a history, with an axis before those of the weight.
            extra = x.ndim - np.ndim(w)
            if (is_part and not extra) or x.shape[extra:] == np.shape(w):
                own = getattr(w, "sharding", None)
                own = own if isinstance(own, NamedSharding) else replicated
                own = _fitted(own.update(spec=P(*[None] * extra, *own.spec)), x.shape)
                leading = extra + (np.ndim(w) > 2)
                return _split(own, x.shape, names, [*range(leading, x.ndim), *range(leading)])
        return replicated

    found = jax.tree.map_with_path(sharding, state)
    return jax.tree.map(_with_scales_placed, state, found, is_leaf=lambda x: isinstance(x, State))


def _shapes_of_state(
    opt: optax.GradientTransformation, params: PyTree
) -> tuple[PyTree, set[_KeyPath], set[_KeyPath], dict[_KeyPath, Shape]]:
    """The state's shapes, and what their paths alone do not show of matrix rules' moments.

    That is which have shapes of their own, which belong to a part of a fused kernel, and the axes
    along which the others may be divided by matrix.
    """
    weights = dict(jax.tree.leaves_with_path(params))
    own_shaped, parts, stacks = set[_KeyPath](), set[_KeyPath](), dict[_KeyPath, Shape]()

    def init(params: PyTree) -> PyTree:
        state = opt.init(params)
        paths = collections.defaultdict(list)
        for path, x in jax.tree.leaves_with_path(state):
            paths[id(x)].append(path)
        for record in (x for x in records(state) if isinstance(x, State)):
            layout = getattr(record.made_by, "layout", None)
            if layout is None or layout.rule.scope != "matrix":
                continue
            for name, tree in layout.under_names(record.moments).items():
                own_paths = {id(x): path for path, x in _trees.by_path(tree).items()}
                for path, x in jax.tree.leaves_with_path(tree):
                    if name in layout.rule.shapes:
                        own_shaped.update(paths[id(x)])
                        continue
                    stack = layout.divided_axes(own_paths[id(x)], x.shape)
                    stacks.update(dict.fromkeys(paths[id(x)], stack))
                    if path not in weights and path[:-1] in weights:
                        parts.update(paths[id(x)])
        return state

    return jax.eval_shape(init, params), own_shaped, parts, stacks


def spread(mesh: Any, shape: Shape, dimensions: Shape | None = None) -> NamedSharding:
    """Over as much of the mesh as divides these dimensions, or any. The first are preferred."""
    names = (name for name, size in mesh.shape.items() if size > 1)
    return _split(NamedSharding(mesh, P()), shape, names, dimensions or range(len(shape)))


def by_matrix(mesh: Any, shape: Shape, stack: Shape) -> NamedSharding | None:
    """An equal share of a stack's matrices for each device; None if there is no such share."""
    if not stack or not is_shared(mesh):
        return None
    sharding = spread(mesh, shape, stack)
    devices = math.prod(mesh.shape[name] for name in jax.tree.leaves(tuple(sharding.spec)))
    return sharding if devices == mesh.size else None


def moments_by_matrix(mesh: Any, shape: Shape, stack: Shape) -> NamedSharding | None:
    """`by_matrix`, but None on a mesh with both kinds of axis, where `jit(init)` cannot do it."""
    return None if mesh.explicit_axes and mesh.auto_axes else by_matrix(mesh, shape, stack)


def _split(
    sharding: NamedSharding, shape: Shape, names: Iterable[str], dimensions: Sequence[int]
) -> NamedSharding:
    """Adds each unused axis of the mesh to the first of these dimensions that it divides."""
    sizes = sharding.mesh.shape
    for name in names:
        spec = [tuple(jax.tree.leaves(x)) for x in sharding.spec]
        if any(name in axes for axes in spec):
            continue
        for i in dimensions:
            longer = spec + [()] * (i + 1 - len(spec))
            longer[i] += (name,)
            if shape[i] % math.prod(sizes[axis] for axis in longer[i]) == 0:
                sharding = sharding.update(spec=P(*(axes or None for axes in longer)))
                break
    return sharding


def _fitted(sharding: NamedSharding, shape: Shape) -> NamedSharding:
    """A weight's sharding for a part of it: whole along any dimension that it no longer divides."""
    sizes = sharding.mesh.shape
    spec = [
        None if length % math.prod(sizes[axis] for axis in jax.tree.leaves(axes)) else axes
        for axes, length in zip(sharding.spec, shape, strict=False)
    ]
    return sharding.update(spec=P(*spec))


def sharding_of_part(w: Array | jax.ShapeDtypeStruct, shape: Shape) -> NamedSharding | None:
    """For a part of a fused kernel. None off a mesh, and under `jit`, where XLA sees to it."""
    sharding = None if isinstance(w, jax.core.Tracer) else getattr(w, "sharding", None)
    return _fitted(sharding, shape) if isinstance(sharding, NamedSharding) else None


def _shared_mesh(w: Any) -> Any:
    """A weight's mesh; None unless JAX shares arrays out among its devices."""
    is_traced = isinstance(w, jax.core.Tracer)
    sharding = jax.typeof(w).sharding if is_traced else getattr(w, "sharding", None)
    is_on_mesh = isinstance(sharding, NamedSharding) and is_shared(sharding.mesh)
    return sharding.mesh if sharding and is_on_mesh else None


def zeros_by_matrix(w: Any, dtype: np.dtype, shape: Shape, stack: Shape) -> Array:
    """Zeros, divided along these axes if the devices divide them, and else placed like `w`."""
    if stack and (mesh := _shared_mesh(w)) and moments_by_matrix(mesh, shape, stack):
        return spread_zeros(w, dtype, shape, stack)
    return zeros_like(w, dtype, shape)


def spread_zeros(w: Any, dtype: np.dtype, shape: Shape, dimensions: Shape | None = None) -> Array:
    """Zeros of any shape, spread over the mesh of a weight."""
    if (mesh := _shared_mesh(w)) is None:
        return jnp.zeros(shape, dtype)
    sharding = spread(mesh, shape, dimensions)
    if not isinstance(w, jax.core.Tracer):
        return jnp.zeros(shape, dtype, device=sharding)
    # Made from the weight, or `jit` would drop that argument, and with it the mesh's devices.
    zeros = jnp.broadcast_to(zeros_like(w, dtype).sum(), shape)
    if mesh.explicit_axes:
        order = dimensions or range(len(shape))
        explicit = _split(sharding.update(spec=P()), shape, mesh.explicit_axes, order)
        return jax.sharding.reshard(zeros, explicit if mesh.auto_axes else sharding)
    return jax.lax.with_sharding_constraint(zeros, sharding)


def on_mesh_of(params: PyTree) -> contextlib.AbstractContextManager[object]:
    """A context in which new arrays, such as a count, are replicated on the weights' mesh.

    A step returns them so. If they began on one device, the second step would be compiled again.
    """
    arrays = [w for w in jax.tree.leaves(params) if isinstance(w, jax.Array)]
    if any(isinstance(w, jax.core.Tracer) for w in arrays):
        return contextlib.nullcontext()
    meshes = {getattr(w.sharding, "mesh", None) for w in arrays if w.committed}
    mesh = meshes.pop() if len(meshes) == 1 else None
    if mesh is None or mesh.size == 1 or isinstance(jnp.zeros(()), jax.core.Tracer):
        return contextlib.nullcontext()
    return jax.set_mesh(mesh)


def _with_scales_placed(shapes: Any, found: Any) -> PyTree:
    """The shardings found for a `State`, with the scales of 8-bit codes placed like their rows."""
    for name in shapes.moments if isinstance(shapes, State) else ():
        codes, scales = f"{name}_codes", f"{name}_scales"
        if {codes, scales} <= found.moments.keys():
            found.moments[scales] = jax.tree.map(
                lambda x, own: own.update(spec=P(*own.spec[: x.ndim])),
                shapes.moments[scales],
                found.moments[codes],
            )
    return found
