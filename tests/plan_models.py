"""Small architectures that need only Flax or Equinox, named and laid out as the published ones.

Each function gives the weights' shapes, a function of the weights, and the right plan. That has
(count, inputs, outputs) for each matrix, with a tuple of outputs if it is split.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

KEY = jax.random.key(0)
IDS = np.zeros((2, 5), np.int32)
# Vocabulary, width, hidden width, layers, heads, heads of keys, size of a head, experts.
V, D, F, L, H, G, K, E = 50, 24, 40, 3, 4, 2, 6, 7


def shaped(tree):
    is_shape = lambda x: type(x) is tuple  # noqa: E731
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, "float32"), tree, is_leaf=is_shape)


def linen(module, *inputs):
    params = jax.eval_shape(module.init, KEY, *inputs)["params"]
    return params, lambda p: module.apply({"params": p}, *inputs)


def under(prefix, entries, suffix=""):
    return {f"{prefix}{name}{suffix}": x for name, x in entries.items()}


def rms(x, scale):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def rotary(x):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * 0.6 - second * 0.8, second * 0.6 + first * 0.8], -1)


def attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def heads(x, size=K):
    return x.reshape(*x.shape[:2], -1, size)


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)


def maxtext():
    """Layers scanned on axis 1, boxed weights, a one-hot lookup and rematerialization."""

    def dense(features, name, axis=-1):
        return nn.DenseGeneral(features, axis, use_bias=False, name=name)

    class Attention(nn.Module):
        @nn.compact
        def __call__(self, x):
            q, k, v = (dense((n, K), s)(x) for s, n in (("query", H), ("key", G), ("value", G)))
            return dense(D, "out", (-2, -1))(attend(rotary(q), rotary(k), v))

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += Attention(name="self_attention")(nn.RMSNorm(name="pre_self_attention_norm")(x))
            return x + dense(D, "wo")(nn.silu(dense(F, "wi_0")(x)) * dense(F, "wi_1")(x)), None

    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, ids):
            init = nn.with_partitioning(nn.initializers.zeros, ("vocab", None))
            x = jax.nn.one_hot(ids, V) @ self.param("embedding", init, (V, D))
            axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": L}
            x, _ = nn.scan(nn.remat(Layer), **axes)(name="layers")(x, None)
            return dense(V, "logits_dense")(nn.RMSNorm(name="decoder_norm")(x))

    sizes = {"query": (L, D, H * K), "key": (L, D, G * K), "value": (L, D, G * K)}
    right = under("self_attention/", sizes | {"out": (L, H * K, D)})
    right |= {"wi_0": (L, D, F), "wi_1": (L, D, F), "wo": (L, F, D)}
    return *linen(Decoder(), IDS), under("layers/", right, "/kernel")


def gemma():
    """Einsum weights with the heads first, one head of keys, and a tied head."""
    attn = {"q_einsum": (H, D, K), "kv_einsum": (2, 1, D, K), "attn_vec_einsum": (H, K, D)}
    layer = {
        "attn": {name: {"w": shape} for name, shape in attn.items()},
        "mlp": {"gating_einsum": (2, D, F), "linear": (F, D)},
        "pre_attention_norm": {"scale": (D,)},
    }

    def model(p):
        table, attn, mlp = p["embedder"]["input_embedding"], *map(p["layer_0"].get, ("attn", "mlp"))
        x = table[(IDS,)] * D**0.5
        h = rms(x, 1 + p["layer_0"]["pre_attention_norm"]["scale"])
        q = jnp.einsum("BTD,NDH->BTNH", h, attn["q_einsum"]["w"])
        k, v = jnp.einsum("BSD,CKDH->CBSKH", h, attn["kv_einsum"]["w"])
        x += jnp.einsum(
            "BTNH,NHD->BTD", attend(rotary(q), rotary(k), v), attn["attn_vec_einsum"]["w"]
        )
        gate, up = jnp.dot(x, mlp["gating_einsum"][0]), jnp.dot(x, mlp["gating_einsum"][1])
        return jnp.dot(x + jnp.dot(nn.gelu(gate) * up, mlp["linear"]), table.T)

    sizes = {"q_einsum": (1, D, H * K), "kv_einsum": (2, D, K), "attn_vec_einsum": (1, H * K, D)}
    right = under("attn/", sizes, "/w") | {"mlp/gating_einsum": (2, D, F), "mlp/linear": (1, F, D)}
    params = {"embedder": {"input_embedding": (V, D)}, "layer_0": layer}
    return shaped(params), model, under("layer_0/", right)


def t5():
    """Hugging Face's flat keys, with a shared table and a table of relative positions."""
    attn, mlp = "encoder.block.0.layer.0.SelfAttention.", "encoder.block.0.layer.1.DenseReluDense."
    kernels = under(attn, dict.fromkeys("qkvo", (D, D))) | under(mlp, {"wi": (F, D), "wo": (D, F)})
    others = {"shared": (V, D), f"{attn}relative_attention_bias": (32, H), "lm_head": (V, D)}

    def model(p):
        x = jnp.take(p["shared.weight"], IDS, 0)
        bias = p[f"{attn}relative_attention_bias.weight"][np.zeros((5, 5), int)].transpose(2, 0, 1)
        q, k, v = (heads(linear(p, attn + name, x)) for name in "qkv")
        x += linear(
            p, attn + "o", jax.nn.dot_product_attention(q, k, v, bias[None]).reshape(x.shape)
        )
        return linear(p, "lm_head", x + linear(p, mlp + "wo", nn.relu(linear(p, mlp + "wi", x))))

    right = {name: (1, *shape[::-1]) for name, shape in kernels.items()}
    return shaped(under("", kernels | others, ".weight")), model, under("", right, ".weight")


def mamba():
    """Hugging Face's flat keys, with a depthwise convolution and a scan over time."""
    at, state, rank = "backbone.layers.0.mixer.", 16, 3
    kernels = {"in_proj": (2 * F, D), "x_proj": (rank + 2 * state, F), "dt_proj": (F, rank)}
    mixer = under("", kernels | {"out_proj": (D, F), "conv1d": (F, 1, 4)}, ".weight")
    mixer |= {"A_log": (F, state), "D": (F,), "conv1d.bias": (F,), "dt_proj.bias": (F,)}

    def model(p):
        table = p["backbone.embeddings.weight"]
        x, gate = jnp.split(linear(p, at + "in_proj", table[IDS]), 2, -1)
        options = {"dimension_numbers": ("NWC", "OIW", "NWC"), "feature_group_count": F}
        x = lax.conv_general_dilated(x, p[at + "conv1d.weight"], [1], [(3, 0)], **options)
        x = nn.silu(x + p[at + "conv1d.bias"])
        dt, b, c = jnp.split(linear(p, at + "x_proj", x), [rank, rank + state], -1)
        dt = nn.softplus(linear(p, at + "dt_proj", dt))
        decay = jnp.exp(jnp.einsum("btd,dn->tbdn", dt, -jnp.exp(p[at + "A_log"])))
        drive = jnp.einsum("btd,btn->tbdn", dt * x, b)
        h = lax.scan(lambda h, u: (u[0] * h + u[1],) * 2, drive[0], (decay, drive))[1]
        y = jnp.einsum("tbdn,btn->btd", h, c) + x * p[at + "D"]
        return linear(p, at + "out_proj", y * nn.silu(gate)) @ table.T

    right = {"in_proj": (1, D, (F, F)), "x_proj": (1, F, (rank, state, state))}
    right |= {"dt_proj": (1, rank, F), "out_proj": (1, F, D)}
    params = under(at, mixer) | {"backbone.embeddings.weight": (V, D)}
    return shaped(params), model, under(at, right, ".weight")


def gpt_neox():
    """Hugging Face's flat keys. The fused kernel has one head's query, key and value at a time."""
    at = "gpt_neox.layers.0.attention."
    params = {"gpt_neox.embed_in.weight": (V, D), "embed_out.weight": (V, D)}
    params |= under(at, {"query_key_value.weight": (3 * D, D), "query_key_value.bias": (3 * D,)})

    def model(p):
        x = p["gpt_neox.embed_in.weight"][IDS]
        qkv = heads(linear(p, at + "query_key_value", x), 3 * K)
        q, k, v = qkv[..., :K], qkv[..., K : 2 * K], qkv[..., 2 * K :]
        y = attend(rotary(q), rotary(k), v).reshape(x.shape)
        return linear(p, "embed_out", x + linear(p, at + "dense", y))

    right = under(at, {"query_key_value": (1, D, (D, D, D)), "dense": (1, D, D)}, ".weight")
    return shaped(params | {at + "dense.weight": (D, D)}), model, right


def mixtral():
    """Scanned layers of stacked experts, which take their tokens by `ragged_dot`."""
    moe = {"gate": {"kernel": (L, D, E)}, "wi_0": (L, E, D, F), "wo": (L, E, F, D)}

    def layer(x, p):
        moe, h = p["MoeBlock_0"], rms(x, p["norm"]["scale"])
        share, chosen = lax.top_k(nn.softmax(h @ moe["gate"]["kernel"]), 1)
        order, sizes = jnp.argsort(chosen[:, 0]), jnp.bincount(chosen[:, 0], length=E)
        y = lax.ragged_dot(nn.silu(lax.ragged_dot(h[order], moe["wi_0"], sizes)), moe["wo"], sizes)
        return x + share * y[jnp.argsort(order)], None

    def model(p):
        return lax.scan(layer, p["embedding"][IDS.ravel()], p["layers"])[0] @ p["output"]

    layers = {"MoeBlock_0": moe, "norm": {"scale": (L, D)}}
    right = {"gate/kernel": (L, D, E), "wi_0": (L * E, D, F), "wo": (L * E, F, D)}
    params = {"embedding": (V, D), "layers": layers, "output": (D, V)}
    return shaped(params), model, under("layers/MoeBlock_0/", right)


def nnx_lora():
    """Only the scanned adapters are trained. The head is frozen."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Net(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(
                lambda key: nnx.LoRALinear(D, D, lora_rank=2, rngs=nnx.Rngs(key))
            )(jax.random.split(KEY, L))
            self.head = nnx.Linear(D, V, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(nnx.scan(lambda x, f: f(x), out_axes=nnx.Carry)(x, self.layers))

    graph, adapters, rest = nnx.split(nnx.eval_shape(Net), nnx.LoRAParam, ...)

    def model(p):
        return nnx.merge(graph, p, jax.tree.map(jnp.zeros_like, rest))(jnp.zeros((2, D)))

    return adapters, model, under("layers/lora/", {"lora_a": (L, D, 2), "lora_b": (L, 2, D)})


def equinox_transformer():
    """Equinox's own layers, and a field that is named like the inside of a Flax box."""

    class Net(eqx.Module):
        tokens: eqx.nn.Embedding
        attention: eqx.nn.MultiheadAttention
        value: jax.Array
        mlp: eqx.nn.MLP

        def __call__(self, ids):
            x = jax.vmap(self.tokens)(ids)
            return jax.vmap(self.mlp)((x + self.attention(x, x, x)) @ self.value)

    def build():
        attention, mlp = eqx.nn.MultiheadAttention(H, D, key=KEY), eqx.nn.MLP(F, V, 9, 1, key=KEY)
        return Net(eqx.nn.Embedding(V, D, key=KEY), attention, jnp.zeros((D, F)), mlp)

    names = "query", "key", "value", "output"
    right = under("attention/", dict.fromkeys(names, (1, D, D)), "_proj/weight")
    right |= {"value": (1, D, F), "mlp/layers/0/weight": (1, F, 9)}
    return eqx.filter_eval_shape(build), lambda net: jax.vmap(net)(IDS), right


def convnext():
    """Linen's plain, depthwise and grouped convolutions, with a learned scale on the branch."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(D, (4, 4), 4, name="stem")(x)
            y = nn.LayerNorm()(nn.Conv(D, (7, 7), feature_group_count=D, name="dwconv")(x))
            y = nn.Dense(D, name="pwconv2")(nn.gelu(nn.Dense(F, name="pwconv1")(y)))
            x += self.param("gamma", nn.initializers.zeros, (D,)) * y
            x = nn.Conv(F, (3, 3), feature_group_count=4, use_bias=False)(x)
            return nn.Dense(10, name="head")(nn.max_pool(x, (2, 2)).mean((1, 2)))

    right = {"stem": (1, 48, D), "pwconv1": (1, D, F), "pwconv2": (1, F, D)}
    right |= {"Conv_0": (1, 9 * D // 4, F)}
    return *linen(Net(), np.zeros((2, 16, 16, 3), "f")), under("", right, "/kernel")


def lstm():
    """Linen's cell joins its gates' kernels for one product, in a scan over time."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.RNN(nn.OptimizedLSTMCell(F, name="cell"))(nn.Embed(V, D)(ids))
            return nn.Dense(V)(x)

    right = {side + gate: (1, n, F) for side, n in (("i", D), ("h", F)) for gate in "ifgo"}
    return *linen(Net(), IDS), under("cell/", right, "/kernel")


def nnx_vit():
    """A class token and positions that are added to a batch of one, and scanned attention."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Block(nnx.Module):
        def __init__(self, key):
            self.norm = nnx.LayerNorm(D, rngs=nnx.Rngs(key))
            self.mix = nnx.MultiHeadAttention(H, D, decode=False, rngs=nnx.Rngs(key))

    class Net(nnx.Module):
        def __init__(self):
            self.embedding = nnx.Conv(3, D, (4, 4), 4, rngs=nnx.Rngs(0))
            self.cls, self.pos_embedding = (nnx.Param(jnp.zeros((1, n, D))) for n in (1, 5))
            self.encoder = nnx.vmap(Block)(jax.random.split(KEY, L))
            self.head = nnx.Linear(D, 10, rngs=nnx.Rngs(0))

        def __call__(self, x):
            x = self.embedding(x).reshape(1, -1, D)
            x = jnp.concatenate([self.cls[...], x], 1) + self.pos_embedding[...]
            x = nnx.scan(lambda x, f: x + f.mix(f.norm(x)), out_axes=nnx.Carry)(x, self.encoder)
            return self.head(x[:, 0])

    graph, params = nnx.split(nnx.eval_shape(Net))
    right = under("encoder/mix/", dict.fromkeys(("query", "key", "value", "out"), (L, D, D)))
    right = under("", right | {"embedding": (1, 48, D)}, "/kernel")
    return params, lambda p: nnx.merge(graph, p)(jnp.zeros((1, 8, 8, 3))), right


def deepseek():
    """Latent attention, a shared expert, and routed experts under `nn.vmap`."""

    def dense(features, name):
        return nn.Dense(features, use_bias=False, name=name)

    class Expert(nn.Module):
        @nn.compact
        def __call__(self, x):
            gate, up = jnp.split(dense(2 * F, "gate_up_proj")(x), 2, -1)
            return dense(D, "down_proj")(nn.silu(gate) * up)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.Embed(V, D, name="embed_tokens")(ids)
            plain, turned = jnp.split(heads(dense(H * 10, "q_proj")(x), 10), [K], -1)
            q = jnp.concatenate([plain, rotary(turned)], -1)
            latent, turned = jnp.split(dense(16 + 4, "kv_a_proj")(x), [16], -1)
            kv = dense(H * (K + 10), "kv_b_proj")(nn.RMSNorm(name="kv_a_layernorm")(latent))
            k, v = jnp.split(heads(kv, K + 10), [K], -1)
            k = jnp.concatenate([k, jnp.repeat(rotary(turned)[:, :, None], H, 2)], -1)
            x += dense(D, "o_proj")(attend(q, k, v).reshape(2, 5, -1))
            scores = nn.softmax(dense(E, "gate")(x))
            chosen = jax.nn.one_hot(scores.argmax(-1), E)
            experts = nn.vmap(Expert, variable_axes={"params": 0}, split_rngs={"params": True})
            y = experts(name="experts")(jnp.einsum("btd,bte->ebtd", x, chosen))
            x += jnp.einsum("ebtd,bte->btd", y, chosen * scores) + Expert(name="shared_experts")(x)
            return dense(V, "lm_head")(x)

    right = {"q_proj": (1, D, H * 10), "kv_a_proj": (1, D, (16, 4)), "gate": (1, D, E)}
    right |= {"kv_b_proj": (1, 16, (H * K, H * 10)), "o_proj": (1, H * 10, D)}
    for name, n in ("experts/", E), ("shared_experts/", 1):
        right |= under(name, {"gate_up_proj": (n, D, (F, F)), "down_proj": (n, F, D)})
    return *linen(Net(), IDS), under("", right, "/kernel")
