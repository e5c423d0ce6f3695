"""The fine-tuning study, on a tiny random model read from a folder."""

import json
import socket

import jax
import numpy as np
import pytest

pytest.importorskip("tokenizers")

from experiments.__main__ import main
from experiments.data import DataError
from experiments.studies.finetune import bert, inputs

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax"),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # Orbax's event loop needs a local pair of sockets, so only connecting is taken away.
    monkeypatch.setattr(socket.socket, "connect", None)
    inputs.write_stand_in_model(tmp_path)
    with jax.numpy_dtype_promotion("standard"):
        yield tmp_path


def test_the_recipe_in_16_and_8_bits_follows_optax_through_a_checkpoint(folder, capsys):
    runs = ["--runs", "optax-float32", "bfloat16-8bit"]
    main(["finetune", "--quick", "--model", str(folder), "--out", str(folder), *runs])
    theirs, ours = json.loads((folder / "finetune-quick/results.json").read_text()).values()
    for weights in ("last", "averaged"):
        gain = np.log(2) - theirs[weights]["loss"]
        assert gain > 0.02
        assert ours[weights]["loss"] == pytest.approx(theirs[weights]["loss"], abs=0.05 * gain)
    assert ours["state_bytes"] < 0.4 * theirs["state_bytes"]
    assert "| bfloat16-8bit" in capsys.readouterr().out


def test_the_encoder_matches_torchs(folder):
    torch = pytest.importorskip("torch")
    config, weights, tokenizer = inputs.load_model(str(folder))
    batch = inputs.tokenize(tokenizer, (["1 2 3 4 5 6 7", "9<br />8"], [0, 1]), length=5)
    assert batch.ids.tolist() == [[3, 4, 5, 6, 7], [9, 8, 0, 0, 0]]
    found = jax.jit(bert.encode, static_argnums=0)(config, weights, batch.ids, batch.present)

    w = {name: torch.tensor(np.array(x)) for name, x in weights.items()}
    ids, present = torch.tensor(np.array(batch.ids)), torch.tensor(np.array(batch.present))
    word, place, kind = (
        w[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    norm = w["embeddings.LayerNorm.weight"], w["embeddings.LayerNorm.bias"]
    x = torch.nn.functional.layer_norm(word[ids] + place[:5] + kind[0], [16], *norm, 1e-12)
    names = {
        "self_attn.in_proj_": [f"attention.self.{part}" for part in ("query", "key", "value")],
        "self_attn.out_proj.": ["attention.output.dense"],
        "norm1.": ["attention.output.LayerNorm"],
        "linear1.": ["intermediate.dense"],
        "linear2.": ["output.dense"],
        "norm2.": ["output.LayerNorm"],
    }
    for i in range(2):
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", 1e-12, batch_first=True)
        layer.load_state_dict(
            {
                theirs + kind: torch.cat([w[f"encoder.layer.{i}.{name}.{kind}"] for name in ours])
                for theirs, ours in names.items()
                for kind in ("weight", "bias")
            }
        )
        x = layer(x, src_key_padding_mask=~present)
    np.testing.assert_allclose(np.array(found)[present], x.detach()[present], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "roberta"}, "model_type 'roberta', not 'bert'"),
        ({"num_hidden_layers": 3}, "has no weight encoder.layer.2"),
        ({"hidden_size": 32}, r"of shape \(16, 32\)"),
    ],
)
def test_another_kind_of_model_is_refused(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(DataError, match=message):
        inputs.load_model(str(folder))


@pytest.mark.parametrize("name", inputs.FILES)
def test_a_truncated_file_is_explained(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(DataError, match="could not load the model"):
        inputs.load_model(str(folder))


def test_more_tokens_than_the_model_has_places_for_are_refused(folder):
    with pytest.raises(SystemExit, match="--length must be from 3 to 16"):
        main(["finetune", "--quick", "--length", "17", "--out", str(folder)])
