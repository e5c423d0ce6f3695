"""The study that fine-tunes GPT-2, on a tiny random model."""

import json
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tokenizers")

import safetensors.flax

from experiments.__main__ import main
from experiments.data import DataError
from experiments.studies.finetune import inputs
from experiments.studies.finetune_decoder import gpt2

pytestmark = pytest.mark.usefixtures("quick_compilation", "standard_promotion")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    inputs.write_stand_in_model(tmp_path, gpt2.ARCHITECTURE)
    return tmp_path


def load(folder):
    return inputs.load_model(str(folder), gpt2.ARCHITECTURE)


def test_train_step_in_16_and_8_bits_follows_optax(folder, capsys):
    runs = ["--runs", "optax-float32", "bfloat16-8bit"]
    main(["finetune-decoder", "--quick", "--out", str(folder), *runs])
    results = json.loads((folder / "finetune-decoder-quick/results.json").read_text())
    theirs, ours = results["runs"].values()
    assert theirs["loss"] < 0.9 * results["before"]
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
    assert ours["kept"] < 0.4 * theirs["kept"]
    assert "| bfloat16-8bit" in capsys.readouterr().out


def test_the_decoder_matches_torchs(folder):
    torch = pytest.importorskip("torch")
    config, stored, _ = load(folder)
    ids = np.random.default_rng(0).integers(16, size=(2, 7))
    found = jax.jit(gpt2.logits, static_argnums=0)(config, gpt2.stacked(config, stored), ids)

    w = {name: torch.tensor(np.array(x)) for name, x in stored.items()}
    names = {
        "self_attn.in_proj_": "attn.c_attn",
        "self_attn.out_proj.": "attn.c_proj",
        "norm1.": "ln_1",
        "linear1.": "mlp.c_fc",
        "linear2.": "mlp.c_proj",
        "norm2.": "ln_2",
    }
    x, gelu = w["wte.weight"][torch.tensor(ids)] + w["wpe.weight"][:7], torch.nn.GELU("tanh")
    for i in range(2):
        layer = torch.nn.TransformerEncoderLayer(
            16, 2, 32, 0.0, gelu, batch_first=True, norm_first=True
        )
        layer.load_state_dict(
            {
                theirs + kind: w[f"h.{i}.{ours}.{kind}"].t()
                for theirs, ours in names.items()
                for kind in ("weight", "bias")
            }
        )
        x = layer(x, src_mask=torch.ones(7, 7, dtype=bool).triu(1))
    x = torch.nn.functional.layer_norm(x, [16], w["ln_f.weight"], w["ln_f.bias"])
    np.testing.assert_allclose(found, (x @ w["wte.weight"].T).detach(), atol=1e-5)


def test_prefixes_16_bits_shards_and_byte_order_marks_are_read(folder):
    weights = {name: x.astype(jnp.bfloat16) for name, x in load(folder).weights.items()}
    (folder / "model.safetensors").unlink()
    for i in range(2):
        shard = {f"transformer.{name}": weights[name] for name in list(weights)[i::2]}
        safetensors.flax.save_file(shard, folder / f"model-0000{i + 1}-of-00002.safetensors")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    jax.tree.map(np.testing.assert_array_equal, load(folder).weights, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type 'llama', not 'gpt2'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings False"),
        ({"n_layer": 3}, "has no weight h.2"),
        ({"n_layer": None}, "n_layer in config.json must be a positive int"),
        ({"n_head": 3}, "n_head 3 does not divide n_embd 16"),
        ({"vocab_size": 8}, "tokenizer has 16 tokens"),
    ],
)
def test_another_kind_of_model_is_refused(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(DataError, match=message):
        load(folder)
