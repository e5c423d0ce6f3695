"""The constants in which every result is stated."""

import dataclasses
from typing import Self

import jax
import numpy as np

from sgdx.theory.arguments import Number, at_least, positive, real, require, within


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Constants:
    """What the theorems need to know about a loss f and a random direction g. A pytree.

    Attributes:
        L: smoothness, ‖∇f(x) − ∇f(y)‖ ≤ L‖x − y‖.
        c: least curvature. Positive if f is strongly convex, 0 if convex, negative otherwise.
        M, M_V: noise, E‖g − E[g]‖² ≤ M + M_V‖∇f‖².
        mu, mu_G: bias, ∇fᵀE[g] ≥ μ‖∇f‖² and ‖E[g]‖ ≤ μ_G‖∇f‖. Both are 1 if g is unbiased.

    >>> Constants(L=10, c=1, M=8, M_V=4).batched(4)
    Constants(L=10.0, c=1.0, M=2.0, M_V=1.0, mu=1.0, mu_G=1.0)
    """

    L: Number
    c: Number
    M: Number
    M_V: Number
    mu: Number = 1.0
    mu_G: Number = 1.0

    def __post_init__(self) -> None:
        L, c = positive("L", self.L), real(self.c)
        mu, mu_G = positive("mu", self.mu), positive("mu_G", self.mu_G)
        checked = {
            "L": L,
            "c": c * require(within(c, L) & (c > -np.inf), "need c <= L, got c = {}, L = {}", c, L),
            "M": at_least(0, "M", self.M),
            "M_V": at_least(0, "M_V", self.M_V),
            "mu": mu * require(within(mu, mu_G), "need mu <= mu_G, got {} and {}", mu, mu_G),
            "mu_G": mu_G,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def M_G(self) -> Number:
        """M_V + μ_G², so that E‖g‖² ≤ M + M_G‖∇f‖²."""
        return self.M_V + self.mu_G**2

    def batched(self, batch_size: Number) -> "Constants":
        """The constants for the mean of `batch_size` independent draws: M/b and M_V/b."""
        b = at_least(1, "batch_size", batch_size)
        return Constants(self.L, self.c, self.M / b, self.M_V / b, self.mu, self.mu_G)

    def preconditioned(self, least: Number, greatest: Number) -> "Constants":
        """The constants for Hg, where g is unbiased and H has eigenvalues in [least, greatest].

        μ and μ_G become those eigenvalues, and M and M_V grow by `greatest`².
        """
        message = "only an unbiased direction can be preconditioned, got mu = {}, mu_G = {}"
        unbiased = require((self.mu == 1) & (self.mu_G == 1), message, self.mu, self.mu_G)
        least, greatest = positive("least", least) * unbiased, positive("greatest", greatest)
        gain = greatest**2
        return Constants(self.L, self.c, gain * self.M, gain * self.M_V, least, greatest)

    def tree_flatten(self) -> tuple[list[Number], None]:
        """Every field is a child."""
        return [getattr(self, field.name) for field in dataclasses.fields(self)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: list[Number]) -> Self:
        """Skips the checks, because JAX rebuilds trees around placeholders."""
        self = object.__new__(cls)
        for field, child in zip(dataclasses.fields(cls), children, strict=True):
            object.__setattr__(self, field.name, child)
        return self


def strong_convexity(constants: Constants) -> Number:
    """c, required to be positive."""
    message = "this result needs a strongly convex loss (c > 0), got c = {}"
    return constants.c * require(constants.c > 0, message, constants.c)
