"""Keeps convolutions fast inside a compiled loop on a CPU.

XLA's fast CPU kernel needs channels-last operands. XLA transposes other layouts into that one, but
not inside a loop. A backward pass always has other layouts, and runs 4 to 6 times slower there.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from sgdx import _jaxprs

T = TypeVar("T")

_CONVOLUTION = core.primitives.conv_general_dilated_p


def with_channels_last(function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, with each of its convolutions transposed to XLA's fast layout."""
    if jax.default_backend() != "cpu":
        return function(*args)
    jitted = jax.jit(function)  # so that it is traced once either way
    jaxpr, shapes = jax.make_jaxpr(jitted, return_shape=True)(*args)
    rewritten = _jaxprs.rewrite(jaxpr, _transposed)
    if rewritten is jaxpr:
        return jitted(*args)
    outputs = core.jaxpr_as_fun(rewritten)(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _transposed(eqn: Any) -> core.JaxprEqn:
    """A convolution as a call of `_convolve`. Any other equation is left alone."""
    if eqn.primitive is not _CONVOLUTION:
        return eqn
    if eqn.outvars[0].aval.sharding.mesh.explicit_axes:  # its shardings would need transposing too
        return eqn
    convolve = jax.jit(functools.partial(_convolve, eqn.params))
    operands = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
    (call,) = jax.make_jaxpr(convolve)(*operands).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _convolve(params: dict[str, Any], images: jax.Array, kernel: jax.Array) -> jax.Array:
    # Each layout lists the axis of the batch (or of the kernel's outputs), of the channels, and
    # of each spatial dimension.
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    last = images.ndim - 1
    channels_last = (0, last, *range(1, last))
    layout = jax.lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )
    output = _CONVOLUTION.bind(
        images.transpose(image_axes[0], *image_axes[2:], image_axes[1]),
        kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0]),
        **params | {"dimension_numbers": layout},
    )
    return output.transpose(np.argsort([output_axes[0], *output_axes[2:], output_axes[1]]))
