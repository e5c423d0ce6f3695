import jax
import jax.numpy as jnp
import pytest
from jax import lax

import sgdx
from tests import plan_models as models
from tests.plan_models import shaped

ARCHITECTURES = [
    "maxtext",
    "gemma",
    "t5",
    "mamba",
    "gpt_neox",
    "mixtral",
    "nnx_lora",
    "equinox_transformer",
    "convnext",
    "lstm",
    "nnx_vit",
    "deepseek",
]
X = jnp.ones((5, 8))


@pytest.fixture(autouse=True)
def as_other_libraries_expect():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def matrices(table):
    def sizes(shape, matrix):
        parts = tuple(matrix.shape(part)[2] for part in matrix.part_shapes(shape))
        return *matrix.shape(shape)[:2], parts if matrix.split else parts[0]

    return {k: sizes(e.shape, e.treatment) for k, e in table.items() if e.treatment != "adamw"}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(name):
    params, model, right = getattr(models, name)()
    traced = sgdx.plan(params, model=model)
    assert matrices(traced) == right

    def sides(table):
        chosen = {k: e for k, e in table.items() if e.treatment != "adamw"}
        return {k: sorted(e.treatment.shape(e.shape)) for k, e in chosen.items()}

    # Names give the same matrices, though they may be transposed or left whole.
    unnamed_head = {"mlp/layers/1/*": "adamw"} if name == "equinox_transformer" else None
    assert sides(sgdx.plan(params, unnamed_head)) == sides(traced)


def traced(function, **shapes):
    """The matrices of a function of `X` and of these weights, when a head comes after it."""
    params = shaped(shapes | {"last": (8, 3)})
    model = lambda p: function(*(p[name] for name in shapes)) @ p["last"]  # noqa: E731
    return matrices(sgdx.plan(params, model=model))


def test_grouped_queries_are_split_unequally_but_rotary_halves_are_not():
    def attention(w):
        q, k, v = (x.reshape(1, 5, -1, 2) for x in jnp.split(X @ w, [8, 12], -1))
        return models.attend(q, k, v).reshape(5, 8)

    assert traced(attention, w=(8, 16)) == {"w": (1, 8, (8, 4, 4))}
    assert traced(lambda w: models.rotary(X @ w), w=(8, 8)) == {"w": (1, 8, 8)}


def test_a_kernel_is_split_if_only_some_of_its_parts_are_joined_again():
    def gated(w):
        q, k, gate = jnp.split(X @ w, [4, 8], -1)
        return jnp.concatenate([q, k], -1) * gate

    assert traced(gated, w=(8, 16)) == {"w": (1, 8, (4, 4, 8))}


def test_experts_that_see_every_token_need_a_name_or_a_later_product():
    def batched(up, down):
        return jnp.einsum("tef,efd->ted", jnp.einsum("td,edf->tef", X, up), down).sum(1)

    def summed(up, down):
        return jnp.einsum("tef,efd->td", jnp.einsum("td,edf->tef", X, up), down)

    assert traced(batched, a=(4, 8, 6), b=(4, 6, 8)) == {"a": (4, 8, 6), "b": (4, 6, 8)}
    found = traced(summed, moe_a=(4, 8, 6), moe_b=(4, 6, 8))
    assert found == {"moe_a": (4, 8, 6), "moe_b": (4, 6, 8)}
    with pytest.raises(ValueError, match=r"neither its use nor its name(.|\n)*'a'.*\n.*'b'"):
        traced(summed, a=(4, 8, 6), b=(4, 6, 8))


def test_loops_branches_and_merged_adapters_are_followed():
    loop = lambda w: lax.fori_loop(0, jnp.int32(3), lambda i, x: x @ w[:, i], X)  # noqa: E731
    assert traced(loop, w=(8, 3, 8)) == {"w": (3, 8, 8)}
    branch = lambda w: lax.cond(True, lambda: X @ w.astype("bfloat16").T, lambda: X)  # noqa: E731
    assert traced(branch, w=(8, 8)) == {"w": (1, 8, 8)}
    found = traced(lambda w, a, b: X @ (w + 2 * a @ b), w=(8, 8), a=(8, 2), b=(2, 8))
    assert found == {"w": (1, 8, 8), "a": (1, 8, 2), "b": (1, 2, 8)}


def test_a_weight_that_is_only_added_or_multiplied_is_no_matrix():
    found = traced(lambda a, w, g: (X + a) @ w * g, a=(5, 8), w=(8, 8), g=(5, 8))
    assert found == {"w": (1, 8, 8)}


@pytest.mark.parametrize("x", [X, X[0]], ids=["batch", "example"])
def test_a_norm_on_the_input_is_no_layer(x):
    found = traced(
        lambda g, c, w, b: jnp.tanh((x * g + c) @ w + b), g=(8,), c=(8,), w=(8, 8), b=(8,)
    )
    assert found == {"w": (1, 8, 8)}


def test_data_that_a_comparison_only_scales_is_not_one_hot():
    assert traced(lambda w: (X / (X == 1).sum()) @ w, w=(8, 8)) == {"w": (1, 8, 8)}


def test_a_change_to_a_frozen_kernel_is_a_matrix_but_an_offset_to_the_data_is_not():
    frozen = jnp.ones((8, 8))
    assert traced(lambda w: X @ (frozen + w), w=(8, 8)) == {"w": (1, 8, 8)}
    assert traced(lambda a: (X + a) @ frozen, a=(5, 8)) == {}


def roles(model, **shapes):
    return [x.role for x in sgdx.plan(shaped(shapes), model=model).values()]


def test_the_head_is_found_before_resizing_and_in_a_loss_with_derivatives():
    def network(p, x=X):
        return jnp.tanh(x @ p["a"]) @ p["b"]

    def resized(p):
        return jax.image.resize(network(p, X[:4].reshape(2, 2, 8)), (4, 4, 3), "linear")

    def slopes(p):
        return jax.grad(lambda x: network(p, x).sum())(X)

    def jacobian(p):
        return jax.jacfwd(lambda x: network(p, x))(X[0])

    for model in resized, slopes, jacobian:
        assert roles(model, a=(8, 8), b=(8, 3)) == ["dense", "head"]


@pytest.mark.parametrize("look_up", [lambda t, i: t[i], lambda t, i: jax.nn.one_hot(i, 9) @ t])
def test_a_head_whose_tokens_are_fed_back_is_still_the_head(look_up):
    def rollout(p):
        def next_tokens(ids, _):
            return (jnp.tanh(look_up(p["a"], ids) @ p["b"]) @ p["c"]).argmax(-1), None

        return lax.scan(next_tokens, jnp.arange(5), length=3)

    assert roles(rollout, a=(9, 8), b=(8, 8), c=(8, 9)) == ["embedding", "dense", "head"]


def test_a_weight_that_cannot_be_followed_is_read_by_name():
    def foreign(p):
        return jax.pure_callback(jnp.matmul, X, X @ p["a"], p["head"])

    def modulated(p):
        kernel = p["kernel"] * (X[0] @ p["a"])[:, None]
        return lax.conv(jnp.ones((1, 8, 3)), kernel, [1], "SAME") @ p["head"]

    assert roles(foreign, a=(8, 8), head=(8, 8)) == ["dense", "head"]
    with pytest.raises(ValueError, match="'kernel' of shape"):
        roles(modulated, a=(8, 8), kernel=(4, 8, 3), head=(3, 2))


def test_jaxs_coming_scan_is_followed(future_jax):
    future_jax(scan=True)

    def layer(x, w):
        gate, up = jnp.split(x @ w, 2, -1)
        return gate * up, None

    found = traced(lambda a, w: lax.scan(layer, X @ a, w)[0], a=(8, 8), w=(3, 8, 16))
    assert found == {"a": (1, 8, 8), "w": (3, 8, (8, 8))}


def test_a_mutable_array_is_followed():
    def through_a_ref(w):
        ref = jax.new_ref(X)
        ref[...] = ref[...] @ w
        return ref[...]

    assert traced(through_a_ref, w=(8, 8)) == {"w": (1, 8, 8)}


def test_names_tell_attention_from_experts_and_their_biases_from_tables():
    def block(p):
        q = jnp.einsum("td,dhk->thk", X, p["moe_layers/attention/q"])
        x = jnp.einsum("thk,shk->ts", q, q) @ X + p["moe_layers/mlp/bias"][jnp.arange(5)]
        return x @ p["out"]

    shapes = {"moe_layers/attention/q": (8, 2, 4), "moe_layers/mlp/bias": (6, 8), "out": (8, 3)}
    assert roles(block, **shapes) == ["attention", "vector", "head"]


def test_an_optimizer_takes_the_plan_and_refuses_that_of_other_weights():
    params = {"a": jnp.ones((8, 8)), "b": jnp.ones((5, 8)), "c": jnp.ones((8, 3))}
    table = sgdx.plan(params, model=lambda p: (X @ p["a"] * p["b"]) @ p["c"])
    assert sgdx.plan(params, table) == table
    assert sgdx.plan(params, table | {"a*": "adamw"})["a"].treatment == "adamw"
    opt = sgdx.muon(0.5, plan=table)
    assert opt == sgdx.muon(0.5, plan=dict(table))
    found = opt.step(jax.tree.map(jnp.zeros_like, params), opt.init(params), params)[1]
    assert [x.max() for x in found.values()] == pytest.approx([0.95, 1, 0.95])
    with pytest.raises(ValueError, match=r"no weight of shape \(4, 4\) at 'a'"):
        opt.init(params | {"a": jnp.ones((4, 4))})
