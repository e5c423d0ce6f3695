"""Muon as torch and optax have it: with the user's coefficients, and their own scales."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from sgdx import _checks
from sgdx._trees import promoted
from sgdx.rules.arithmetic import look_ahead
from sgdx.rules.orthogonal import Orthogonalizing, normalized, orthogonalize
from sgdx.rules.rule import Decay, Moments, Rule


@dataclasses.dataclass(frozen=True)
class Muon(Orthogonalizing):
    """A rule's function. Without `rms`, a step is scaled by √max(1, outputs / inputs)."""

    coefficients: tuple[tuple[float, ...], ...]
    is_torch: bool

    def __call__(
        self,
        g: Array,
        s: Moments,
        beta: Decay,
        eps: Array,
        nesterov: bool,
        rms: Array | None = None,
        repeats: Array | None = None,
    ) -> Array:
        s.m = beta.average(s.m, g)
        if self.is_torch:
            return beta.average(s.m, g) if nesterov else s.m
        return look_ahead(g, s.m, beta) if nesterov else beta.debias(s.m)

    def on_matrix(self, x: Array, s: Moments, values: Mapping[str, Array]) -> Array:
        eps, rms, repeats = values["eps"], values.get("rms"), values.get("repeats")
        x = normalized(x, floor=eps) if self.is_torch else normalized(x, eps=eps)
        if repeats is None:
            x = orthogonalize(x, self.coefficients)
        else:
            x = lax.fori_loop(
                0, repeats.astype(int), lambda _, x: orthogonalize(x, self.coefficients), x
            )
        inputs, outputs = x.shape
        scale = math.sqrt(max(1, outputs / inputs) if rms is None else max(inputs, outputs))
        return scale * (1 if rms is None else rms) * x.astype(promoted(np.float32, x.dtype))

    def iterates_in(self, dtype: np.dtype) -> np.dtype:
        # torch iterates in bfloat16, and optax does not.
        return super().iterates_in(dtype) if self.is_torch else dtype


def muon_rule(
    coefficients: Sequence[object], steps: int | Array, is_torch: bool
) -> tuple[Rule, dict[str, Any]]:
    """The rule for one (a, b, c) or one for each step, and any hyperparameter it then needs."""
    _checks.check_numbers(_checks.COUNTING, ns_steps=steps)
    table = np.asarray(coefficients, float)
    if table.ndim not in (1, 2) or table.shape[-1] != 3:
        raise ValueError(f"Newton-Schulz needs coefficients (a, b, c), not {coefficients}")
    # `optax.inject_hyperparams` makes an array of the count.
    own: dict[str, Any] = {"repeats": steps} if table.ndim == 1 and isinstance(steps, Array) else {}
    if table.ndim == 1:
        table = np.tile(table, (1 if own else int(steps), 1))
    function = Muon(tuple(map(tuple, table.tolist())), is_torch)
    return Rule(function, {"m": "signed"}, ("beta",), scope="matrix"), own
