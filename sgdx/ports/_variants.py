"""Where other libraries depart from the papers.

Each variant calls a plain rule and states only the difference. Where the whole last line differs,
the plain rule is called for its moments, and XLA drops the step that goes unused.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from sgdx import _rules
from sgdx._optimizer import Optimizer
from sgdx._rule import Decay, Kind, Rule, sqrt, square


def held(b: Decay, t: Array) -> Decay:
    """β as the other libraries take it: as if it always had, and will have, its present value."""

    def at(t: Array) -> Decay:
        return Decay(b.value, b.rest, -1 / jnp.expm1(t * jnp.log1p(-b.rest)))

    return at(t)._replace(next=at(t + 1))


def uncorrected(b: Decay) -> Decay:
    return b._replace(correction=jnp.ones_like(b.correction))


def trace(
    g: Array, s: Any, lr: Array, momentum: Decay, dampening: Any, nesterov: bool, t: Array
) -> Array:
    """Momentum with the rate outside the velocity. torch does not dampen the first gradient."""
    rule = _rules.nesterov if nesterov else _rules.momentum
    return lr * rule(g, s, jnp.where(t == 1, 1, 1 - dampening), held(momentum, t))


def keras_nesterov(g: Array, s: Any, lr: Array, momentum: Decay, t: Array) -> Array:
    """A rule of its own, because Keras evaluates the look-ahead point itself."""
    return _rules.nesterov(g, s, lr, held(momentum, t))


def torch_adagrad(g: Array, s: Any, lr: Array, lr_decay: Array, eps: Array, t: Array) -> Array:
    _rules.adagrad(g, s, lr, eps)
    return -lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s.G) + eps)


def general_rmsprop(
    g: Array,
    s: Any,
    lr: Array,
    decay: Decay,
    eps: Array,
    momentum: Decay,
    eps_in_sqrt: bool,
    bias_correction: bool,
    nesterov: bool,
    rate_in_velocity: bool,
    t: Array,
) -> Array:
    """RMSprop, centred if `s` has a mean, and with momentum if it has a velocity."""
    decay = held(decay, t) if bias_correction else uncorrected(decay)
    if hasattr(s, "mean"):
        # E is the variance itself. As the difference of two rounded means it could be negative.
        s.mean = decay.average(s.mean, g)
        _rules.rmsprop((g - s.mean) / sqrt(decay.value), s, lr, decay, eps)
        spread = jnp.maximum(decay.debias(s.E - (decay.correction - 1) * square(s.mean)), 0)
    else:
        _rules.rmsprop(g, s, lr, decay, eps)
        spread = decay.debias(s.E)
    scaled = g / (sqrt(spread + eps) if eps_in_sqrt else sqrt(spread) + eps)
    if not hasattr(s, "v"):
        return -lr * scaled
    inside, outside = (lr, jnp.ones_like(lr)) if rate_in_velocity else (jnp.ones_like(lr), lr)
    return trace(inside * scaled, s, outside, momentum, 0.0, nesterov, t)


def general_adam(
    g: Array,
    s: Any,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    eps_root: Array,
    eps_uncorrected: bool,
    nesterov: bool,
    t: Array,
) -> Array:
    b1, b2 = held(b1, t), held(b2, t)
    _rules.adam(g, s, lr, b1, b2, eps)
    eps = eps * sqrt(b2.correction) if eps_uncorrected else eps
    return -lr * _numerator(g, s, b1, nesterov) / (sqrt(b2.debias(s.v) + eps_root) + eps)


def _numerator(g: Array, s: Any, b1: Decay, nesterov: bool) -> Array:
    return _rules.look_ahead(g, s.m, b1) if nesterov else b1.debias(s.m)


def general_radam(
    g: Array,
    s: Any,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    eps_root: Array,
    eps_uncorrected: bool,
    nesterov: bool,
    threshold: Array,
    t: Array,
) -> Array:
    length, r = _rules.rectifier(held(b2, t), t)
    rectified = general_adam(g, s, r * lr, b1, b2, eps, eps_root, eps_uncorrected, nesterov, t)
    return jnp.where(length >= threshold, rectified, -lr * _numerator(g, s, held(b1, t), nesterov))


def optax_amsgrad(
    g: Array,
    s: Any,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    eps_root: Array,
    debias_m: bool,
    debias_v: bool,
    t: Array,
) -> Array:
    b1 = held(b1, t) if debias_m else uncorrected(b1)
    _rules.amsgrad(g, s, lr, b1, held(b2, t) if debias_v else uncorrected(b2), eps)
    return -lr * b1.debias(s.m) / (sqrt(s.v_max + eps_root) + eps)


def late_amsgrad(
    g: Array, s: Any, lr: Array, b1: Decay, b2: Decay, eps: Array, eps_uncorrected: bool, t: Array
) -> Array:
    """torch and Keras take the maximum of v, and correct its bias afterwards."""
    shrink = 1 / sqrt(held(b2, t).correction)
    eps = eps if eps_uncorrected else eps * shrink
    return _rules.amsgrad(g, s, lr * shrink, held(b1, t), uncorrected(b2), eps)


def inner_eps_adamax(
    g: Array, s: Any, lr: Array, b1: Decay, b2: Decay, eps: Array, t: Array
) -> Array:
    s.m = b1.average(s.m, g)
    s.u = jnp.maximum(b2.value * s.u, abs(g) + eps)
    return -lr * held(b1, t).debias(s.m / s.u)


def keras_adamax(g: Array, s: Any, lr: Array, b1: Decay, b2: Decay, eps: Array, t: Array) -> Array:
    return _rules.adamax(g, s, lr, held(b1, t), b2, eps)


def steady_nadam(
    g: Array, s: Any, lr: Array, b1: Decay, mu: Decay, b2: Decay, eps: Array, t: Array
) -> Array:
    """torch and Keras average m with β₁ itself, and keep the schedule μ for the look-ahead."""
    _rules.adam(g, s, lr, b1, b2, eps)
    return -lr * _rules.look_ahead(g, s.m, mu) / (sqrt(held(b2, t).debias(s.v)) + eps)


_BETAS = ("b1", "b2")
TRACE = Rule(trace, _rules.MOMENTUM.moments, ("momentum",))
KERAS_NESTEROV = Rule(keras_nesterov, _rules.NESTEROV.moments, ("momentum",))
TORCH_ADAGRAD = Rule(torch_adagrad, _rules.ADAGRAD.moments)
ADAM = Rule(general_adam, _rules.ADAM.moments, _BETAS)
RADAM = Rule(general_radam, _rules.RADAM.moments, _BETAS)
OPTAX_AMSGRAD = Rule(optax_amsgrad, _rules.AMSGRAD.moments, _BETAS)
LATE_AMSGRAD = Rule(late_amsgrad, _rules.AMSGRAD.moments, _BETAS)
INNER_EPS_ADAMAX = Rule(inner_eps_adamax, _rules.ADAMAX.moments, _BETAS)
KERAS_ADAMAX = Rule(keras_adamax, _rules.ADAMAX.moments, _BETAS)
STEADY_NADAM = Rule(steady_nadam, _rules.NADAM.moments, (*_BETAS, "mu"))


def rmsprop(
    decay: Any,
    eps: Any,
    momentum: Any,
    centered: bool,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    nesterov: bool = False,
    rate_in_velocity: bool = True,
) -> tuple[Rule, dict[str, Any]]:
    """RMSprop with just the moments that these options need, and its hyperparameters."""
    moments: dict[str, Kind] = {"mean": "signed", "E": "square"} if centered else {"E": "square"}
    if not is_zero(momentum):
        moments["v"] = "signed"
    own = {"decay": decay, "eps": eps, "momentum": 0.0 if momentum is None else momentum}
    own |= {"eps_in_sqrt": eps_in_sqrt, "bias_correction": bias_correction}
    own |= {"nesterov": nesterov, "rate_in_velocity": rate_in_velocity}
    return Rule(general_rmsprop, moments, ("decay", "momentum")), own


def adam(amsgrad: bool, eps_uncorrected: bool) -> tuple[Rule, dict[str, Any]]:
    """The Adam of torch or Keras, and the hyperparameters that those do not expose."""
    own: dict[str, Any] = {"eps_uncorrected": eps_uncorrected}
    return (LATE_AMSGRAD, own) if amsgrad else (ADAM, own | {"eps_root": 0.0, "nesterov": False})


def is_zero(x: Any) -> bool:
    """Whether an option is off. An array or a schedule may yet turn it on."""
    return x is None or (isinstance(x, int | float) and x == 0)


def with_gradient(optimizer: Optimizer, coupled: bool, prepare: Any = None) -> Optimizer:
    """The optimizer with its decay added to the gradient if `coupled`, after `prepare(g)`."""
    recipe = optimizer.settings.recipe._replace(coupled=coupled, prepare_gradient=prepare)
    return Optimizer(optimizer.settings._replace(recipe=recipe))
