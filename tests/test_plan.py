import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import sgdx
from sgdx import Matrix

KEY = jax.random.key(0)


def shaped(tree):
    is_shape = lambda x: isinstance(x, tuple) and not isinstance(x, optax.MaskedNode)  # noqa: E731
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, "float32"), tree, is_leaf=is_shape)


def matrices(params, overrides=None):
    """(count, inputs, outputs) of each weight that is not left to AdamW."""
    entries = sgdx.plan(params, overrides).items()
    return {path: e.treatment.shape(e.shape) for path, e in entries if e.treatment != "adamw"}


def linen(module, *inputs):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.eval_shape(module.init, KEY, *inputs)["params"]


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(2, use_bias=self.use_bias, name="mha")(nn.RMSNorm()(x))
        return nn.Dense(8, self.use_bias)(nn.Dense(32, self.use_bias)(x)), None


class Transformer(nn.Module):
    use_bias: bool
    layers: int

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(50, 8)(ids) + self.param("pos_embedding", nn.initializers.zeros, (1, 5, 8))
        scanned = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers
        )
        x, _ = (scanned if self.layers > 1 else Block)(self.use_bias, name="blocks")(x, None)
        return nn.Dense(50)(nn.LayerNorm()(x))


@pytest.mark.parametrize("layers", [1, 3, 8])  # 8 is also the width
@pytest.mark.parametrize("use_bias", [True, False])
def test_a_flax_transformer(use_bias, layers):
    params = linen(Transformer(use_bias, layers), jnp.zeros((1, 5), int))
    expected = {f"blocks/mha/{x}/kernel": (layers, 8, 8) for x in ("query", "key", "value", "out")}
    expected |= {"blocks/Dense_0/kernel": (layers, 8, 32), "blocks/Dense_1/kernel": (layers, 32, 8)}
    found = matrices(params)
    assert {k: (v[0], *sorted(v[1:])) for k, v in found.items()} == {
        k: (v[0], *sorted(v[1:])) for k, v in expected.items()
    }
    assert sgdx.plan(params)["Dense_0/kernel"].role == "head"


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(
    ("window", "inputs"), [((5,), 20), ((3, 3), 36), ((1, 7), 28), ((1, 1), 4)]
)
def test_a_flax_convolution(window, inputs, use_bias):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.GroupNorm(2)(nn.Conv(6, window, use_bias=use_bias)(x))
            return nn.Dense(10)(nn.Dense(7)(x)[..., :7])

    found = matrices(linen(Net(), jnp.zeros((1, *[8] * len(window), 4))))
    assert found.pop("Conv_0/kernel") == (1, inputs, 6)
    assert found == {"Dense_1/kernel": (1, 6, 7)}  # Dense_0 is built first, and runs last


def test_an_nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.tokens = nnx.Embed(50, 8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, use_bias=False, rngs=rngs)
            self.conv = nnx.Conv(8, 6, (3, 3), rngs=rngs)
            self.fc1, self.fc2 = nnx.Linear(6, 7, rngs=rngs), nnx.Linear(7, 5, rngs=rngs)

    params = nnx.state(nnx.eval_shape(lambda: Net(nnx.Rngs(0))), nnx.Param)
    expected = {f"attention/{x}/kernel": (1, 8, 8) for x in ("query", "key", "value", "out")}
    assert matrices(params) == expected | {"conv/kernel": (1, 72, 6), "fc1/kernel": (1, 6, 7)}


def test_equinox_layers_are_known_by_type():
    def block(key):
        return {
            "a": eqx.nn.Linear(8, 32, use_bias=False, key=key),
            "b": eqx.nn.Conv1d(4, 6, 3, use_bias=False, key=key),
            "c": eqx.nn.LayerNorm(8),
        }

    def model():
        return {
            "lookup": eqx.nn.Embedding(50, 8, key=KEY),
            "first": eqx.nn.Conv2d(3, 6, 3, key=KEY),
            "stack": eqx.filter_vmap(block)(jax.random.split(KEY, 5)),
            "mlp": eqx.nn.MLP(8, 9, 16, 1, key=KEY),
            "lm_head": eqx.nn.Linear(8, 50, key=KEY),
        }

    shapes = eqx.filter_eval_shape(model)
    assert matrices(shapes) == {
        "first/weight": (1, 27, 6),
        "stack/a/weight": (5, 8, 32),
        "stack/b/weight": (5, 12, 6),
        "mlp/layers/0/weight": (1, 8, 16),
        "mlp/layers/1/weight": (1, 16, 9),
    }
    assert matrices(shapes["mlp"]) == {"layers/0/weight": (1, 8, 16)}


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"kernel": (3, 8, 16), "bias": (3, 16)}, (3, 8, 16)),
        ({"kernel": (3, 8, 16), "bias": (8, 16)}, (1, 3, 128)),
        ({"kernel": (3, 8, 16), "bias": (16,)}, (1, 24, 16)),
        ({"kernel": (4, 3, 3, 8, 16), "bias": (4, 16)}, (4, 72, 16)),
        ({"weight": (16, 8, 3, 3), "bias": (16,)}, (1, 72, 16)),
        ({"w": (3, 3, 8, 16), "b": (16,)}, (1, 72, 16)),
    ],
)
def test_a_bias_tells_the_axes(layer, expected):
    assert [*matrices(shaped({"layer": layer})).values()] == [expected]


@pytest.mark.parametrize(
    "params",
    [
        {"cube": (4, 8, 16)},
        {"dense": {"kernel": (4, 8, 16)}},
        {"dense": {"kernel": (8, 8, 16), "bias": (8, 16)}},
        {"conv": {"kernel": (3, 3, 3, 8, 16)}},
        {"conv": {"kernel": (6, 3, 8, 16)}},
        {"layers": {"block_0": {"kernel": (3, 3, 8)}, "block_1": {"kernel": (3, 8, 8)}}},
        {"conv": {"weight": (16, 8, 3, 3)}},
        {"conv": {"w": (3, 3, 8, 3), "b": (3,)}},
    ],
)
def test_an_ambiguous_shape_is_refused_until_it_is_overridden(params):
    with pytest.raises(ValueError, match=r"model=.*\n.*\{'.*': sgdx.Matrix"):
        sgdx.plan(shaped(params))
    assert matrices(shaped(params), {"*": "adamw"}) == {}


def test_one_error_lists_every_doubtful_weight():
    params = shaped({"x": {"w1": (3, 8, 16), "u": (3, 16)}, "y": (2, 3, 4), "z": (4, 4)})
    with pytest.raises(ValueError, match=r"'x/u'.*\n.*'x/w1'.*\n.*'y'.*\n.*model="):
        sgdx.plan(params)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (
            {"lm_head.weight": (50, 8), "model.norm.weight": (8,), "h/0/up.weight": (9, 8)},
            ["h/0/up.weight"],
        ),
        ({name: {"weight": (8, 9)} for name in ("output", "score", "shared")}, []),
        ({"layer.0.attention.output.weight": (8, 8)}, ["layer.0.attention.output.weight"]),
        (
            {name: {"kernel": (8, 8)} for name in ("fc1", "fc2", "head")},
            ["fc1/kernel", "fc2/kernel"],
        ),
        ({"mixer": {"kernel": (4, 1, 64), "bias": (64,)}}, []),
        (
            {"blocks": {"ln1_g": (6, 8), "ln1_b": (6, 8), "b1": (6, 9), "w1": (6, 8, 9)}},
            ["blocks/w1"],
        ),
        ({"layers": {"shift": (6, 8), "up": (6, 8, 9)}}, ["layers/up"]),
        (
            {name: {"kernel": (8, 9)} for name in ("logits_dense", "embed_out")}
            | {"A_log": (8, 9)},
            [],
        ),
        ({"head": {"weights": (8, 9)}, "embeddings": {"value": {"data_array": (9, 8)}}}, []),
        (
            {"Conv_0": {"kernel": (3, 3, 1, 8)}, "Conv_1": {"kernel": (3, 3, 8, 9)}},
            ["Conv_0/kernel", "Conv_1/kernel"],
        ),
        (
            {"Conv_0": {"kernel": (3, 3, 1, 8)}, "Conv_1": {"kernel": (1, 1, 8, 9)}},
            ["Conv_1/kernel"],
        ),
    ],
)
def test_names_and_neighbours_tell_the_matrices(params, expected):
    assert [*matrices(shaped(params))] == expected


def test_layers_on_axis_1_may_outnumber_a_gains_elements():
    params = shaped({"moe": {"norm": {"scale": (4, 6)}, "kernel": (8, 6, 9)}})
    assert matrices(params) == {"moe/kernel": (6, 8, 9)}


def numbered(*shapes):
    return shaped({f"Dense_{i}": {"kernel": shape} for i, shape in enumerate(shapes)})


@pytest.mark.parametrize(
    ("params", "head"),
    [
        (numbered((16, 100), (8, 16)), "Dense_0/kernel"),  # Dense(100)(relu(Dense(16)(x)))
        (numbered((8, 16), (16, 100)), "Dense_1/kernel"),
        (numbered((16, 100), (16, 16), (16, 16)), "Dense_0/kernel"),
        (numbered((50, 32), (16, 100), (32, 16)), "Dense_1/kernel"),
        (numbered((100, 32), (32, 8), (8, 32), (32, 100)), "Dense_3/kernel"),
        (numbered((8, 16), (16, 32), (32, 16)), "Dense_2/kernel"),
        (shaped({"linear": {"w": (16, 100)}, "linear_1": {"w": (8, 16)}}), "linear/w"),
        (shaped({"linear_0": {"w": (8, 16)}, "linear_1": {"w": (16, 8)}}), "linear_1/w"),
    ],
)
def test_shapes_tell_which_numbered_layer_is_the_head(params, head):
    assert [name for name, x in sgdx.plan(params).items() if x.role == "head"] == [head]


def test_a_head_is_not_guessed_if_the_layers_fit_in_either_order():
    params = numbered((16, 100), (100, 16))
    with pytest.raises(ValueError, match=r"the head.*\n.*'Dense_0/k.*\n.*'Dense_1/k.*\n.*model="):
        sgdx.plan(params)
    assert [*matrices(params, {"Dense_1/kernel": "adamw"})] == ["Dense_0/kernel"]
    assert [*matrices(params, {"Dense_0/*": "adamw", "Dense_1/*": Matrix()})] == ["Dense_1/kernel"]
    traced = sgdx.plan(
        params, model=lambda p: jnp.ones(100) @ p["Dense_1"]["kernel"] @ p["Dense_0"]["kernel"]
    )
    assert [*matrices(params, traced)] == ["Dense_1/kernel"]


def test_the_first_matching_override_holds():
    params = shaped({"a": {"x": (2, 3, 4), "y": (2, 3, 4)}, "head": (5, 6)})
    overrides = {"a/y": Matrix((0, 1), 2), "a/*": Matrix(0, -1), "head": Matrix()}
    assert matrices(params, overrides) == {"a/x": (3, 2, 4), "a/y": (1, 6, 4), "head": (1, 5, 6)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kernal": "adamw"}, "matches no weight"),
        ({"kernel": "adam"}, "must map patterns"),
        (["kernel"], "must map patterns"),
        ({"kernel": Matrix(0, 2)}, "different axes.*'kernel'"),
        ({"kernel": Matrix(1, -1)}, "different axes"),
        ({"kernel": Matrix(split=(2, 1))}, "does not divide.*'kernel'"),
    ],
)
def test_a_bad_override_is_explained(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sgdx.plan(shaped({"kernel": (3, 4)}), overrides)


def test_masking_the_head_does_not_make_another():
    hidden = {"kernel": (4, 4), "bias": (4,)}
    params = shaped({"Dense_0": hidden, "Dense_1": hidden})
    for masked in optax.MaskedNode(), dict.fromkeys(hidden, optax.MaskedNode()):
        assert len(matrices(params | {"Dense_2": masked})) == 2
