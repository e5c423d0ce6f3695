"""Problems whose constants are known exactly, and SGD's mean path on them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sgdx
from sgdx import theory

SIZE, EXAMPLES = 16, 128
START = np.full(SIZE, 2.0, np.float32)
# The least second derivative of each shape in `loss`. The greatest is 1.
SHAPES = {"quadratic": 1.0, "convex": 0.0, "nonconvex": -1 / 8}


def loss(w: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    """Each example weights the three shapes, and adds a tilt whose mean is zero."""
    shapes = jnp.stack([w**2 / 2, w**2 / (1 + jnp.sqrt(1 + w**2)), jnp.log1p(w**2) / 2])
    return jnp.sum(batch["weights"].mean(0) * shapes) + batch["tilt"].mean(0) @ w


def metrics(w: jax.Array, whole: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {"squared_gradient": jnp.sum(jax.grad(loss)(w, whole) ** 2)}


@dataclasses.dataclass(frozen=True)
class Bowl:
    """Σᵢ λᵢ·shape(wᵢ), with λ from 1 down to 1/`spread`. Its minimum is 0, at the origin."""

    shape: str
    spread: float
    M: float = 0.0

    @property
    def constants(self) -> theory.Constants:
        least = SHAPES[self.shape]
        return theory.Constants(1, min(least, least / self.spread), self.M, 0)

    @functools.cached_property
    def data(self) -> dict[str, np.ndarray]:
        weights = np.zeros((EXAMPLES, len(SHAPES), SIZE), np.float32)
        weights[:, list(SHAPES).index(self.shape)] = np.geomspace(1, 1 / self.spread, SIZE)
        tilt = np.random.default_rng(0).normal(size=(EXAMPLES, SIZE))
        tilt = (tilt - tilt.mean(0)) * np.sqrt(self.M / tilt.var(0).sum())
        return {"weights": weights, "tilt": tilt.astype(np.float32)}

    def descend(
        self,
        rate: float,
        steps: int,
        runs: int,
        k: float = 0.0,
        batch_size: int = 1,
        rule: str = "sgd",
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean gap and ‖∇f‖² after 0, ..., `steps` updates of size rate/(1 + kn)."""
        whole = {"weights": self.data["weights"][:1], "tilt": np.zeros((1, SIZE), np.float32)}
        history = sgdx.sweep(
            loss,
            START,
            self.data,
            _RULES[rule],
            {"rate": [float(rate)], "k": [float(k)]},
            batch_size=batch_size,
            epochs=-(-steps // -(-EXAMPLES // batch_size)),
            key=range(runs),
            sampling="independent",
            validation=whole,
            metrics=metrics,
            record_every=1,
        ).history
        gaps, squares = (
            history[name][0, 0, :, :steps].mean(0) for name in ("val_loss", "val_squared_gradient")
        )
        start = jnp.asarray(START), whole
        return np.r_[_loss(*start), gaps], np.r_[_metrics(*start)["squared_gradient"], squares]


_loss, _metrics = jax.jit(loss), jax.jit(metrics)


def _sgd(rate: Any, k: Any) -> Any:
    return sgdx.sgd(sgdx.schedules.inverse_time(rate, k))


def _nesterov(rate: Any, k: Any) -> Any:
    return sgdx.nesterov(sgdx.schedules.inverse_time(rate, k), sgdx.schedules.accelerated())


_RULES = {"sgd": _sgd, "nesterov": _nesterov}
