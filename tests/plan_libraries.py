"""Published architectures, built by their own libraries. Each gives the weights and the model."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

KEY = jax.random.key(0)
IDS = np.ones((2, 8), np.int32)
POSITIONS = np.cumsum(IDS, 1) - 1
# Vocabulary, width, hidden width, layers, heads, heads of keys, size of a head.
V, D, F, L, H, G, K = 50, 24, 40, 2, 4, 2, 6

library = functools.partial(pytest.importorskip, exc_type=ImportError)


def hugging_face(name, *inputs, **options):
    library("transformers.modeling_flax_utils")
    build = getattr(library("transformers"), f"Flax{name}")
    sizes = {"vocab_size": V, "hidden_size": D, "intermediate_size": F}
    sizes |= {"num_hidden_layers": L, "num_attention_heads": H}
    model = build(build.config_class(**sizes | options), _do_init=False)
    return model.params_shape_tree, lambda p: model(*inputs or [IDS], params=p)


def maxtext(name, **options):
    """At the published sizes."""
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText then leaves Google's services alone.
    pyconfig = library("maxtext.configs.pyconfig")
    models, nnx = library("maxtext.models.models"), library("flax.nnx")
    config = pyconfig.initialize(
        ["", pyconfig.__file__.replace("pyconfig.py", "decoupled_base_test.yml")],
        model_name=name,
        skip_jax_distributed_system=True,
        max_target_length=128,
        **options,
    )
    devices = np.reshape(jax.devices()[:1], [1] * len(config.mesh_axes))
    mesh = jax.sharding.Mesh(devices, config.mesh_axes)
    net = nnx.eval_shape(lambda: models.Transformer(config, mesh, None, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(net, nnx.Param, ...)
    ids = np.ones((1, 128), np.int32)

    def model(p):
        others = jax.tree.map(jnp.zeros_like, rest)
        return nnx.merge(graph, p, others)(ids, ids, ids, enable_dropout=False)

    return params, model


def keras_hub(name, **options):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    models = library("keras_hub").models
    sizes = {"vocabulary_size": V, "num_layers": L, "hidden_dim": D, "intermediate_dim": F}
    backbone = getattr(models, f"{name}Backbone")(**sizes | options)
    net = getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=None)
    params = {x.path: jax.ShapeDtypeStruct(x.shape, x.dtype) for x in net.trainable_variables}

    def model(p):
        others = [jnp.zeros(x.shape, x.dtype) for x in net.non_trainable_variables]
        inputs = {"token_ids": IDS, "padding_mask": IDS}
        return net.stateless_call([p[path] for path in params], others, inputs)[0]

    return params, model


def gemma(heads_of_keys, is_transposed):
    """The package's `Transformer` imports TensorFlow, so this joins its layers."""
    nn, modules = library("flax.linen"), library("gemma.modules")
    options = True, True, modules.AttentionType.GLOBAL, 1.0, is_transposed

    class Net(nn.Module):
        @nn.compact
        def __call__(self):
            embedder = modules.Embedder(V, D, name="embedder")
            block = modules.Block(H, heads_of_keys, D, K, F, *options, name="layer_0")
            x = block(embedder.encode(IDS), POSITIONS, None, np.ones((2, 8, 8), bool))[1]
            return embedder.decode(x)

    return jax.eval_shape(Net().init, KEY), Net().apply


def penzai():
    pz = library("penzai.pz")
    llama = library("penzai.models.transformer.variants.llamalike_common")
    config = llama.LlamalikeTransformerConfig(
        num_kv_heads=G,
        query_head_multiplier=3,
        embedding_dim=D,
        projection_dim=K,
        mlp_hidden_dim=F,
        num_decoder_blocks=L,
        vocab_size=V,
        mlp_variant="swiglu",
        tie_embedder_and_logits=False,
    )
    net, variables = pz.unbind_params(llama.build_llamalike_transformer(config, KEY), freeze=True)
    ids = pz.nx.wrap(IDS, "batch", "seq")
    return {x.label: x for x in variables}, lambda p: pz.bind_variables(net, [*p.values()])(ids)


def haiku(function, x):
    hk = library("haiku")
    net = hk.transform_with_state(lambda x: function(hk, x))
    params, state = jax.eval_shape(net.init, KEY, x)
    return params, lambda p: net.apply(p, jax.tree.map(jnp.zeros_like, state), KEY, x)
