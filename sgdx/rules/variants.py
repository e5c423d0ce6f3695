"""Where other libraries depart from the papers.

Each variant calls a plain rule and states only the difference. Where the whole last line differs,
the plain rule is called for its moments, and XLA drops the step that goes unused.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from sgdx.rules import arithmetic
from sgdx.rules.rule import Decay, Kind, Moments, Rule, call, sqrt, square


def uncorrected(b: Decay) -> Decay:
    return b._replace(correction=jnp.ones_like(b.correction))


def trace(
    g: Array,
    s: Moments,
    lr: Array,
    momentum: Decay,
    nesterov: bool,
    t: Array,
    dampening: Array | None = None,
) -> Array:
    """Momentum with the rate outside the velocity. torch does not dampen the first gradient."""
    rule = arithmetic.nesterov if nesterov else arithmetic.momentum
    share = jnp.ones_like(lr)
    if dampening is not None:
        share = jnp.where((t == 1) | (momentum.value == 0), 1, 1 - dampening)
    return lr * rule(g, s, share, momentum)


def torch_adagrad(g: Array, s: Moments, lr: Array, lr_decay: Array, eps: Array, t: Array) -> Array:
    arithmetic.adagrad(g, s, lr, eps)
    return -lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s.G) + eps)


def general_rmsprop(
    g: Array,
    s: Moments,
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
    decay = decay if bias_correction else uncorrected(decay)
    if hasattr(s, "mean"):
        # E is the variance itself. As the difference of two rounded means it could be negative.
        s.mean = decay.average(s.mean, g)
        arithmetic.rmsprop((g - s.mean) / sqrt(decay.value), s, lr, decay, eps)
        spread = jnp.maximum(decay.debias(s.E - (decay.correction - 1) * square(s.mean)), 0)
    else:
        arithmetic.rmsprop(g, s, lr, decay, eps)
        spread = decay.debias(s.E)
    scaled = g / (sqrt(spread + eps) if eps_in_sqrt else sqrt(spread) + eps)
    if not hasattr(s, "v"):
        return -lr * scaled
    inside, outside = (lr, jnp.ones_like(lr)) if rate_in_velocity else (jnp.ones_like(lr), lr)
    return trace(inside * scaled, s, outside, momentum, nesterov, t)


def optax_trace(g: Array, s: Moments, decay: Array, nesterov: bool) -> Array:
    """A direction: `trace` with any decay."""
    s.v = decay * s.v + g
    return decay * s.v + g if nesterov else s.v


def optax_ema(g: Array, s: Moments, decay: Decay) -> Array:
    """A direction: the gradients' moving average, which is not debiased."""
    s.m = decay.average(s.m, g)
    return s.m


def optax_stddev(
    g: Array, s: Moments, decay: Decay, eps: Array, eps_in_sqrt: bool, bias_correction: bool
) -> Array:
    """The direction of centred RMSprop, in which E is the mean square and not the variance."""
    decay = decay if bias_correction else uncorrected(decay)
    s.mean = decay.average(s.mean, g)
    s.E = decay.average(s.E, square(g))
    spread = jnp.maximum(decay.debias(s.E) - square(decay.debias(s.mean)), 0)
    return g / (sqrt(spread + eps) if eps_in_sqrt else sqrt(spread) + eps)


def general_adam(
    g: Array,
    s: Moments,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    eps_root: Array,
    eps_uncorrected: bool = False,
    nesterov: bool = False,
) -> Array:
    arithmetic.adam(g, s, lr, b1, b2, eps)
    eps = eps * sqrt(b2.correction) if eps_uncorrected else eps
    return -lr * _numerator(g, s, b1, nesterov) / (sqrt(b2.debias(s.v) + eps_root) + eps)


def rooted_nadam(
    g: Array, s: Moments, lr: Array, mu: Decay, b2: Decay, eps: Array, eps_root: Array
) -> Array:
    """Nadam with optax's `eps_root`."""
    return general_adam(g, s, lr, mu, b2, eps, eps_root, nesterov=True)


def _numerator(g: Array, s: Moments, b1: Decay, nesterov: bool) -> Array:
    return arithmetic.look_ahead(g, s.m, b1) if nesterov else b1.debias(s.m)


def general_radam(
    g: Array,
    s: Moments,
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
    length, r = arithmetic.rectifier(b2, t)
    rectified = general_adam(g, s, r * lr, b1, b2, eps, eps_root, eps_uncorrected, nesterov)
    return jnp.where(length >= threshold, rectified, -lr * _numerator(g, s, b1, nesterov))


def optax_amsgrad(
    g: Array,
    s: Moments,
    lr: Array,
    b1: Decay,
    b2: Decay,
    eps: Array,
    eps_root: Array,
    debias_m: bool,
    debias_v: bool,
) -> Array:
    b1 = b1 if debias_m else uncorrected(b1)
    arithmetic.amsgrad(g, s, lr, b1, b2 if debias_v else uncorrected(b2), eps)
    return -lr * b1.debias(s.m) / (sqrt(s.v_max + eps_root) + eps)


def late_amsgrad(
    g: Array, s: Moments, lr: Array, b1: Decay, b2: Decay, eps: Array, eps_uncorrected: bool
) -> Array:
    """torch and Keras take the maximum of v, and correct its bias afterwards."""
    shrink = 1 / sqrt(b2.correction)
    eps = eps if eps_uncorrected else eps * shrink
    return arithmetic.amsgrad(g, s, lr * shrink, b1, uncorrected(b2), eps)


def inner_eps_adamax(g: Array, s: Moments, lr: Array, b1: Decay, b2: Decay, eps: Array) -> Array:
    s.m = b1.average(s.m, g)
    s.u = jnp.maximum(b2.value * s.u, abs(g) + eps)
    return -lr * b1.debias(s.m / s.u)


def steady_nadam(
    g: Array, s: Moments, lr: Array, b1: Decay, mu: Decay, b2: Decay, eps: Array
) -> Array:
    """torch and Keras average m with β₁ itself, and keep the schedule μ for the look-ahead."""
    arithmetic.adam(g, s, lr, b1, b2, eps)
    return -lr * arithmetic.look_ahead(g, s.m, mu) / (sqrt(b2.debias(s.v)) + eps)


_BETAS = ("b1", "b2")
TRACE = Rule(trace, arithmetic.MOMENTUM.moments, ("momentum",), is_linear=True)
# Without `iterate`, because Keras evaluates the look-ahead point itself.
KERAS_NESTEROV = dataclasses.replace(arithmetic.NESTEROV, iterate=None)
OPTAX_TRACE = Rule(optax_trace, arithmetic.MOMENTUM.moments, is_linear=True)
OPTAX_EMA = Rule(optax_ema, {"m": "signed"}, ("decay",))
OPTAX_STDDEV = Rule(optax_stddev, {"mean": "signed", "E": "square"}, ("decay",))
TORCH_ADAGRAD = Rule(torch_adagrad, arithmetic.ADAGRAD.moments)
ADAM = Rule(general_adam, arithmetic.ADAM.moments, _BETAS)
ROOTED_NADAM = dataclasses.replace(arithmetic.NADAM, function=rooted_nadam)
RADAM = Rule(general_radam, arithmetic.RADAM.moments, _BETAS)
OPTAX_AMSGRAD = Rule(optax_amsgrad, arithmetic.AMSGRAD.moments, _BETAS)
LATE_AMSGRAD = Rule(late_amsgrad, arithmetic.AMSGRAD.moments, _BETAS)
INNER_EPS_ADAMAX = Rule(inner_eps_adamax, arithmetic.ADAMAX.moments, _BETAS)
STEADY_NADAM = Rule(steady_nadam, arithmetic.NADAM.moments, (*_BETAS, "mu"))


def rmsprop(
    decay: object,
    eps: object,
    momentum: object,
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


def is_zero(x: object) -> bool:
    """Whether an option is off. An array or a schedule may yet turn it on."""
    return x is None or (isinstance(x, int | float) and x == 0)


@dataclasses.dataclass(frozen=True)
class _OnGradient:
    """A rule's function, on `prepare(g)` plus, if coupled, the weight decay."""

    func: Callable[..., Array]
    prepare: Callable[[Array], Array] | None
    is_coupled: bool

    @property
    def __signature__(self) -> inspect.Signature:
        own = dict(inspect.signature(self.func).parameters)
        for name in ("w", "weight_decay") if self.is_coupled else ():
            own[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        return inspect.Signature(list(own.values()))

    def __call__(self, g: Array, s: Moments, **values: Any) -> Array:
        g = self.prepare(g) if self.prepare else g
        if values.get("weight_decay") is not None:
            g = g + values["weight_decay"] * values["w"]
        return call(self.func, g, s, **values)


def on_gradient(rule: Rule, coupled: bool, prepare: Callable[[Array], Array] | None = None) -> Rule:
    """The rule, fed `prepare(g)`, with the weight decay added to that if `coupled`."""
    return dataclasses.replace(rule, function=_OnGradient(rule.function, prepare, coupled))
