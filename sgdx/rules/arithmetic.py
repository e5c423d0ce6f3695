"""The rules: each is its paper's arithmetic on one array.

`g` is the gradient and `s` holds the moments.
"""

import jax.numpy as jnp
from jax import Array

from sgdx.rules.rule import Decay, Moments, Rule, sqrt, square


def with_decay(x: Array, w: Array, weight_decay: Array | None, is_cautious: bool = False) -> Array:
    """x + λw. A weight that does not decay may be infinite, as in an attention mask."""
    if weight_decay is None:
        return x
    return jnp.where(weight_decay == 0, x, x + weight_decay * decaying(w, -x, is_cautious))


def decaying(w: Array, step: Array, is_cautious: bool) -> Array:
    """The weight or, for cautious decay, those of its elements that the step does not grow."""
    if not is_cautious:
        return w
    if jnp.iscomplexobj(w):
        return jnp.where((step * jnp.sign(w).conj()).real > 0, 0, w)
    # Not the sign of their product, which may underflow.
    return jnp.where(jnp.where(w < 0, -step, step) > 0, 0, w)


def sgd(g: Array, s: Moments, lr: Array) -> Array:
    return -lr * g


def momentum(g: Array, s: Moments, lr: Array, momentum: Decay) -> Array:
    s.v = momentum.value * s.v + lr * g
    return -s.v


def nesterov(g: Array, s: Moments, lr: Array, momentum: Decay) -> Array:
    s.v = momentum.value * s.v + lr * g
    return -(lr * g + momentum.next.value * s.v)


def behind_look_ahead(w: Array, s: Moments, momentum: Decay) -> Array:
    return w + momentum.value * s.v


def adagrad(g: Array, s: Moments, lr: Array, eps: Array) -> Array:
    s.G = s.G + square(g)
    return -lr * g / sqrt(s.G + eps)


def adadelta(g: Array, s: Moments, lr: Array, rho: Decay, eps: Array) -> Array:
    s.E = rho.average(s.E, square(g))
    delta = -g * sqrt(s.D + eps) / sqrt(s.E + eps)
    s.D = rho.average(s.D, square(delta))
    return lr * delta


def rmsprop(g: Array, s: Moments, lr: Array, decay: Decay, eps: Array) -> Array:
    s.E = decay.average(s.E, square(g))
    return -lr * g / sqrt(s.E + eps)


def adam(g: Array, s: Moments, lr: Array, b1: Decay, b2: Decay, eps: Array) -> Array:
    s.m = b1.average(s.m, g)
    s.v = b2.average(s.v, square(g))
    return b1.debias(-lr) * s.m / (sqrt(b2.debias(s.v)) + eps)


def adamax(g: Array, s: Moments, lr: Array, b1: Decay, b2: Decay, eps: Array) -> Array:
    s.m = b1.average(s.m, g)
    s.u = jnp.maximum(b2.value * s.u, abs(g))
    return b1.debias(-lr) * (s.m / (s.u + eps))


def look_ahead(g: Array, m: Array, mu: Decay) -> Array:
    """Nadam's numerator: this step's gradient and the coming step's momentum."""
    return mu.debias(mu.rest) * g + mu.next.debias(mu.next.value) * m


def nadam(g: Array, s: Moments, lr: Array, mu: Decay, b2: Decay, eps: Array) -> Array:
    s.m = mu.average(s.m, g)
    s.v = b2.average(s.v, square(g))
    return -lr * look_ahead(g, s.m, mu) / (sqrt(b2.debias(s.v)) + eps)


def amsgrad(g: Array, s: Moments, lr: Array, b1: Decay, b2: Decay, eps: Array) -> Array:
    adam(g, s, lr, b1, b2, eps)
    s.v_max = jnp.maximum(s.v_max, b2.debias(s.v))
    return -lr * b1.debias(s.m) / (sqrt(s.v_max) + eps)


def rectifier(b2: Decay, t: Array) -> tuple[Array, Array]:
    """RAdam's ρₜ, the length of v's window so far, and the factor rₜ that it calls for."""
    limit = 2 / b2.rest - 1
    length = limit - 2 * t * (b2.correction - 1)
    ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return length, sqrt(jnp.where(length > 4, ratio, 0))


def radam(g: Array, s: Moments, lr: Array, b1: Decay, b2: Decay, eps: Array, t: Array) -> Array:
    length, r = rectifier(b2, t)
    rectified = adam(g, s, r * lr, b1, b2, eps)
    return jnp.where(length >= 5, rectified, -lr * b1.debias(s.m))


def lion(g: Array, s: Moments, lr: Array, b1: Decay, b2: Decay) -> Array:
    c = b1.average(s.m, g)
    s.m = b2.average(s.m, g)
    return -lr * jnp.sign(c)


SGD = Rule(sgd)
MOMENTUM = Rule(momentum, {"v": "signed"}, ("momentum",), is_linear=True)
NESTEROV = Rule(nesterov, {"v": "signed"}, ("momentum",), behind_look_ahead, is_linear=True)
ADAGRAD = Rule(adagrad, {"G": "square"})
ADADELTA = Rule(adadelta, {"E": "square", "D": "square"}, ("rho",))
RMSPROP = Rule(rmsprop, {"E": "square"}, ("decay",))
ADAM = Rule(adam, {"m": "mean", "v": "square"}, ("b1", "b2"))
ADAMAX = Rule(adamax, {"m": "mean", "u": "peak"}, ("b1", "b2"))
NADAM = Rule(nadam, {"m": "mean", "v": "square"}, ("mu", "b2"))
AMSGRAD = Rule(amsgrad, {"m": "mean", "v": "square", "v_max": "peak"}, ("b1", "b2"))
RADAM = Rule(radam, {"m": "mean", "v": "square"}, ("b1", "b2"))
LION = Rule(lion, {"m": "signed"}, ("b1", "b2"))
