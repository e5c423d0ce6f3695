"""The plan on other libraries' own models. A case is skipped if its library is not installed.

docs/matrix.md has the commands that install them and run this.

Each case maps patterns of paths to the right `Matrix`, or to the role of a weight that gets AdamW.
The first pattern that is found in a path holds, and all other weights are vectors.
"""

import re
from functools import partial

import jax
import numpy as np
import pytest

import sgdx
from sgdx import Matrix
from tests.plan_libraries import (
    IDS,
    D,
    G,
    H,
    K,
    gemma,
    haiku,
    hugging_face,
    keras_hub,
    maxtext,
    penzai,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

DENSE, CONV_1D, CONV_2D = Matrix(0, 1), Matrix((0, 1), 2), Matrix((0, 1, 2), 3)
PIXELS, IMAGES = np.zeros((2, 3, 32, 32), "f"), np.zeros((2, 32, 32, 3), "f")
PATCHES = {"image_size": 32, "patch_size": 8}
TOWER = {"hidden_size": D, "num_attention_heads": H, "num_hidden_layers": 2}
FLAX = {"/embedding$": "embedding", "^(lm_head|classifier).*kernel": "head", "kernel": DENSE}
SEQ_2_SEQ = {"d_model": D, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
# MaxText scans its layers on axis 1.
MAXTEXT = {
    "token_embedder": "embedding",
    "logits_dense": "head",
    "(query|key|value|wq_b)/kernel": Matrix(0, (2, 3)),
    "out/kernel": Matrix((0, 2), 3),
    "kernel": Matrix(0, 2),
    "/(wi_0|wi_1|wo)$": Matrix(2, 3),
}
KERAS = {
    "reverse_embeddings": "head",
    "embeddings": "embedding",
    "attention_output/kernel": Matrix((0, 1), 2),
    "(query|key|value)/kernel": Matrix(0, (1, 2)),
    "kernel": DENSE,
}
GEMMA = {
    "input_embedding": "embedding",
    "/q_einsum": Matrix(1, (0, 2)),
    "kv_einsum": Matrix(2, (1, 3)),
    "attn_vec_einsum": Matrix((0, 1), 2),
    "linear": DENSE,
}

CASES = {
    "transformers-gpt2": (
        partial(hugging_face, "GPT2LMHeadModel"),
        {"c_attn/kernel": Matrix(1, 0, (D, D, D)), "kernel": Matrix(1, 0), "wte|wpe": "embedding"},
    ),
    "transformers-llama": (partial(hugging_face, "LlamaForCausalLM", num_key_value_heads=G), FLAX),
    "transformers-gptj": (partial(hugging_face, "GPTJForCausalLM", rotary_dim=4), FLAX),
    "transformers-bloom": (
        partial(hugging_face, "BloomForCausalLM"),
        {"query_key_value/kernel": Matrix(0, 1, (K, K, K))} | FLAX,
    ),
    "transformers-bert": (
        partial(hugging_face, "BertForPreTraining"),
        {"seq_relationship/kernel": "head"} | FLAX,
    ),
    "transformers-vit": (
        partial(hugging_face, "ViTForImageClassification", PIXELS, **PATCHES),
        {"projection/kernel": CONV_2D, "position_embeddings": "embedding"} | FLAX,
    ),
    "transformers-whisper": (
        partial(
            hugging_face,
            "WhisperForConditionalGeneration",
            *(np.zeros((2, 80, 16), "f"), IDS),
            max_source_positions=8,
            **SEQ_2_SEQ,
        ),
        {"conv./kernel": CONV_1D} | FLAX,
    ),
    "transformers-resnet": (
        partial(hugging_face, "ResNetForImageClassification", PIXELS, depths=[1, 1, 1, 1]),
        {"classifier.*kernel": "head", "kernel": CONV_2D},
    ),
    "transformers-wav2vec2": (
        partial(
            hugging_face,
            "Wav2Vec2ForCTC",
            np.zeros((2, 1024), "f"),
            do_stable_layer_norm=True,
            feat_extract_norm="layer",
            num_conv_pos_embedding_groups=2,
        ),
        {"conv/kernel": CONV_1D, "weight_v": Matrix((1, 2), 0)} | FLAX,
    ),
    "transformers-clip": (
        partial(
            hugging_face, "CLIPModel", IDS, PIXELS, vision_config=PATCHES | TOWER, text_config=TOWER
        ),
        {"projection/kernel": "head", "patch_embedding/kernel": CONV_2D} | FLAX,
    ),
    "transformers-dinov2": (
        partial(
            hugging_face, "Dinov2ForImageClassification", PIXELS, use_swiglu_ffn=True, **PATCHES
        ),
        {
            "projection/kernel": CONV_2D,
            "position_embeddings": "embedding",
            "weights_in/kernel": Matrix(0, 1, (64, 64)),
        }
        | FLAX,
    ),
    "maxtext-llama4": (partial(maxtext, "llama4-17b-16e", megablox=False), MAXTEXT),
    "maxtext-qwen3-next": (
        partial(maxtext, "qwen3-next-80b-a3b", megablox=False),
        {
            "shared_expert_gate": "vector",
            "conv1d": "depthwise",
            "in_proj_qkvz": Matrix(0, 3, (128, 128, 256, 256)),
            "in_proj_ba": Matrix(0, 3, (2, 2)),
            "local_layers.*kernel": Matrix(0, 3),
            "local_layers.*routed_experts": Matrix(3, 4),
            "attention/query/kernel": Matrix(0, (2, 3), (256, 256)),
            "attention/out/kernel": Matrix(0, 2),
        }
        | MAXTEXT,
    ),
    "maxtext-llama3": (partial(maxtext, "llama3.1-8b"), MAXTEXT),
    "maxtext-qwen3-moe": (partial(maxtext, "qwen3-30b-a3b"), MAXTEXT),
    "maxtext-gpt-oss": (partial(maxtext, "gpt-oss-20b", megablox=False), MAXTEXT),
    "maxtext-deepseek3": (
        partial(maxtext, "deepseek3-tiny", sparse_matmul=False),
        {"wkv_a": Matrix(0, 2, (16, 64)), "wkv_b": Matrix(0, (2, 3), (128, 128))} | MAXTEXT,
    ),
    "gemma-3": (partial(gemma, G, True), GEMMA | {"gating_einsum": Matrix(2, 1)}),
    "gemma-1": (partial(gemma, H, False), GEMMA | {"gating_einsum": Matrix(1, 2)}),
    "keras_hub-gemma": (
        partial(keras_hub, "Gemma", num_query_heads=H, num_key_value_heads=G, head_dim=K),
        {"(query|key|value)/kernel": Matrix(1, (0, 2))}
        | {k: x for k, x in KERAS.items() if "query" not in k},
    ),
    "keras_hub-mixtral": (
        partial(keras_hub, "Mixtral", num_query_heads=H, num_key_value_heads=G, num_experts=3),
        KERAS | {"experts/": Matrix(1, 2)},
    ),
    "keras_hub-qwen3-moe": (
        partial(
            keras_hub,
            "Qwen3Moe",
            num_query_heads=H,
            num_key_value_heads=G,
            head_dim=K,
            moe_intermediate_dim=10,
            num_experts=3,
            top_k=2,
        ),
        KERAS | {"experts/.*gate": Matrix(1, 2, (10, 10)), "experts/": Matrix(1, 2)},
    ),
    "keras_hub-falcon": (
        partial(keras_hub, "Falcon", num_attention_heads=H),
        {"(query|key|value)_dense/kernel": Matrix(0, (1, 2))} | KERAS,
    ),
    "keras_hub-gpt-neox": (
        partial(keras_hub, "GPTNeoX", num_heads=2, rotary_percentage=0.5),
        {"query_key_value/kernel": Matrix(0, (1, 2), (12, 12, 12)), "output/kernel": DENSE} | KERAS,
    ),
    "haiku-mobilenet": (
        partial(haiku, lambda hk, x: hk.nets.MobileNetV1((1, 2), (16, 24), 10)(x, True), IMAGES),
        {"depthwise_conv": "depthwise", "logits/w": "head", "/w$": CONV_2D},
    ),
    "haiku-resnet": (
        partial(haiku, lambda hk, x: hk.nets.ResNet18(10)(x, True), IMAGES),
        {"logits/w": "head", "/w$": CONV_2D},
    ),
    "penzai-llama": (
        penzai,
        {
            "embedder": "embedding",
            "lm_head": "head",
            "query": Matrix(0, (1, 2, 3)),
            "key|attention/value": Matrix(0, (1, 2)),
            "attention/output": Matrix((0, 1, 2), 3),
            "mlp/": DENSE,
        },
    ),
}


def reading(shape, treatment, role=None):
    """The long axes of a matrix's inputs and outputs, and its split; or else the role."""
    if not isinstance(treatment, Matrix):
        return role or treatment
    sides = ([axis for axis in side if shape[axis] > 1] for side in treatment.axes(shape)[1:])
    return *sides, treatment.split


def expected(patterns, name, shape):
    found = next((x for pattern, x in patterns.items() if re.search(pattern, name)), "vector")
    return reading(shape, found) if sum(size > 1 for size in shape) > 1 else "vector"


@pytest.fixture(scope="module", params=CASES)
def case(request):
    build, patterns = CASES[request.param]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield *build(), partial(expected, patterns)


def test_by_tracing(case):
    params, model, right = case
    table = sgdx.plan(params, model=model)
    found = {name: (reading(*x), right(name, x.shape)) for name, x in table.items()}
    assert not [(name, *pair) for name, pair in found.items() if pair[0] != pair[1]]


def test_names_give_the_right_reading_or_an_error(case):
    """Names may give a matrix transposed, or a fused one whole."""
    params, _, right = case
    try:
        table = sgdx.plan(params)
    except ValueError as error:
        doubtful = re.findall(r"'(.*)' of shape", str(error))
        table = sgdx.plan(params, dict.fromkeys(doubtful, "adamw"))

    def loosely(x):
        return "adamw" if isinstance(x, str) else sorted(x[:2])

    read = {name: x for name, x in table.items() if x.role != "override"}
    found = {name: (reading(*x), right(name, x.shape)) for name, x in read.items()}
    assert not [(name, a, b) for name, (a, b) in found.items() if loosely(a) != loosely(b)]
