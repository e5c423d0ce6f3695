"""What reads jaxprs finds its way through JAX's calls, as they are today and as they will be."""

import re

import chex
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxpr_as_fun

import sgdx
from sgdx.training.convolutions import with_channels_last
from tests.common import normal, through_xla
from tests.test_kernel import assert_agree, native_calls
from tests.test_row_grad import IDS, PARAMS, assert_matches_dense, loss_of

pytestmark = pytest.mark.usefixtures("on_a_cpu")


def with_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


def with_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x: (wrapped(x), x), lambda x, g: jax.vjp(f, x)[1](g))
    return wrapped


def in_every_call(f):
    return jax.jit(jax.checkpoint(with_jvp(with_vjp(lambda x: checkpoint_name(f(x), "kept")))))


def check_the_native_loop():
    rule = sgdx.Rule(lambda g, s, lr: -lr * in_every_call(jax.nn.relu)(g))
    opt, w = sgdx.chain(sgdx.from_rule(rule, 1.0), sgdx.adam(0.1)), normal(1400, 0, "bfloat16")
    found = opt.step(w, opt.init(w), w)
    assert native_calls(opt.step, w, opt.init(w), w)
    with through_xla():
        assert_agree(found, opt.step(w, opt.init(w), w))


def check_row_grad():
    def read(t, ids):
        return jax.checkpoint(lambda t: jax.nn.relu(checkpoint_name(t, "table")[ids]))(t)

    assert assert_matches_dense(loss_of(read), PARAMS, {"table": True}, IDS) == [[*IDS.flat]]
    whole = sgdx.row_grad(loss_of(lambda t, ids: jax.nn.relu(t)[ids]), {"table": True})
    with pytest.raises(ValueError, match="used whole, by custom_jvp_call"):
        jax.eval_shape(whole, PARAMS, IDS)


def check_convolutions():
    def convolve(x):
        return lax.conv(x, normal((2, 2, 3, 3)), (1, 1), "SAME")

    def model(x):
        x = lax.scan(lambda x, _: (in_every_call(convolve)(x), None), x, length=2)[0]
        return lax.cond(x.sum() > 0, convolve, jnp.sin, x)

    rewritten, x = jax.jit(lambda x: with_channels_last(model, x)), normal((1, 2, 4, 4))
    layouts = re.findall(r"dim_numbers = (\[.*?\])x", rewritten.lower(x).as_text())
    assert set(layouts) == {"[b, 0, 1, f]"}
    chex.assert_trees_all_close(rewritten(x), jax.jit(model)(x), atol=1e-4)


def test_the_default_calls():
    check_the_native_loop()
    check_row_grad()
    check_convolutions()


def test_the_coming_calls(future_jax):
    future_jax()
    check_the_native_loop()
    check_row_grad()
    future_jax(scan=True)
    check_the_native_loop()
    check_convolutions()


def test_row_grad_finds_lookups_in_the_coming_scan(future_jax):
    """JAX cannot differentiate that scan yet, so the loss is only traced with it."""

    def read(t, ids):
        return lax.scan(lambda h, i: (jnp.tanh(h + t[i].sum(0)), None), t[2], ids)[0]

    wanted = sgdx.row_grad(loss_of(read), {"table": True})(PARAMS, IDS)
    future_jax(scan=True)
    traced = jaxpr_as_fun(jax.make_jaxpr(loss_of(read))(PARAMS, IDS))
    future_jax()
    grad = sgdx.row_grad(lambda *x: traced(*jax.tree.leaves(x))[0], {"table": True})
    chex.assert_trees_all_close(jax.jit(grad)(PARAMS, IDS), wanted, atol=1e-6)
