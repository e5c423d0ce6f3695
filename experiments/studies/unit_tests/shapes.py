"""One-dimensional shapes, made of pieces joined end to end. Each falls to the right of x = 0."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MOST_PIECES = 3


class Piece(NamedTuple):
    """level + au + bu² + c·exp(pu + qu²), where u = x − start. One form, so that vmap is cheap."""

    start: Any
    a: Any = 0.0
    b: Any = 0.0
    c: Any = 0.0
    p: Any = 0.0
    q: Any = 0.0
    level: Any = 0.0

    def at(self, x: Any, exp: Any = math.exp) -> Any:
        u = x - self.start
        return self.level + u * (self.a + self.b * u) + self.c * exp(u * (self.p + self.q * u))


def line(start: float, slope: float) -> Piece:
    return Piece(start, a=slope)


def quadratic(start: float) -> Piece:
    """Falls with slope −1 to a minimum one unit on."""
    return Piece(start, a=-1, b=0.5)


def exponential(start: float, slope: float, growth: float) -> Piece:
    return Piece(start, c=slope / growth, p=growth)


def gaussian(start: float) -> Piece:
    """−exp(−(u − 2)²/2)."""
    return Piece(start, c=-math.exp(-2), p=2, q=-0.5)


def join(*pieces: Piece) -> np.ndarray:
    """A table of the pieces, raised to meet each other. The first also covers x < 0."""
    joined: list[Piece] = []
    for piece in pieces:
        level = joined[-1].at(piece.start) if joined else 0.0
        joined.append(piece._replace(level=level - piece.at(piece.start)))
    return np.array(joined + joined[-1:] * (_MOST_PIECES - len(joined)), np.float32)


SHAPES = {
    "line": join(line(0, -1)),
    "ReLU": join(line(0, -1), line(1, 0)),
    "abs": join(line(0, -1), line(1, 1)),
    "bend": join(line(0, -1), line(1, -0.1)),
    "cliff": join(line(0, -1), line(1, -10), line(1.2, -1)),
    "ridge": join(line(0, -1), line(1, 1), line(1.2, -1)),
    "exponential": join(exponential(0, -1, -1)),
    "quadratic bowl": join(quadratic(0)),
    "Gaussian bowl": join(gaussian(0)),
    "Laplace bowl": join(exponential(0, -1 / math.e, 1), exponential(1, 1, -1)),
    "line, bowl, wall": join(line(0, -1), quadratic(1), exponential(3, 1, 2)),
    "plateau, cliff, bowl": join(line(0, -0.1), line(0.5, -10), quadratic(0.7)),
}


def heights(tables: jax.Array, x: jax.Array) -> jax.Array:
    """The height of shape `tables[i]` at `x[i]`."""
    chosen = tables[:, 0]
    for index in range(1, _MOST_PIECES):
        chosen = jnp.where((x >= tables[:, index, 0])[:, None], tables[:, index], chosen)
    return Piece(*chosen.T).at(x, jnp.exp)
