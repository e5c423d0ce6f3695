"""The pretrained model and the tokenized reviews, and small stand-ins for both.

Hugging Face's libraries are imported where they are used, so that listing the studies needs none.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from experiments import data
from experiments.studies.finetune import bert

FILES = ("config.json", "model.safetensors", "tokenizer.json")
STAND_IN_WORDS = 16
_ADVICE = f"--model takes a BERT model's name on Hugging Face, or a folder with {', '.join(FILES)}."


class Pretrained(NamedTuple):
    config: bert.Config
    weights: bert.Weights
    tokenizer: Any


def load_model(name: str) -> Pretrained:
    """From a folder if there is one of that name, and else from Hugging Face."""
    import huggingface_hub
    import safetensors.flax
    import tokenizers

    folder = Path(name).expanduser()
    try:
        if not folder.is_dir():
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
        settings = json.loads((folder / "config.json").read_bytes())
        stored = safetensors.flax.load_file(folder / "model.safetensors")
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    except Exception as error:  # tokenizers raises plain Exceptions
        raise data.DataError(f"could not load the model {name} ({error}). {_ADVICE}") from error
    config = _config(settings, name)
    weights = {}
    for key, shape in bert.shapes(config).items():
        weight = stored.get(key, stored.get(f"bert.{key}"))
        if weight is None or weight.shape != shape:
            raise data.DataError(f"{name} has no weight {key} of shape {shape}. {_ADVICE}")
        weights[key] = weight.astype(jnp.float32)
    return Pretrained(config, bert.with_classifier(config, weights), tokenizer)


def _config(settings: dict[str, Any], name: str) -> bert.Config:
    needed = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
    for key, value in needed.items():
        if settings.get(key, value) != value:
            raise data.DataError(f"{name} has {key} {settings[key]!r}, not {value!r}. {_ADVICE}")
    try:
        fields = bert.Config.__annotations__.items()
        return bert.Config(*(kind(settings[key]) for key, kind in fields))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise data.DataError(
            f"the config.json of {name} needs a number for each of "
            f"{', '.join(bert.Config._fields)} ({error!r}). {_ADVICE}"
        ) from error


def tokenize(tokenizer: Any, split: data.Split, length: int) -> bert.Batch:
    """The last `length` tokens of each review, since the verdict tends to come at the end."""
    import tokenizers

    texts, labels = split
    encoded = tokenizer.encode_batch(
        [text.replace("<br />", " ") for text in texts],
        padding=tokenizers.Padding(length=length),
        truncation=tokenizers.Truncation(length, direction="left"),
    )
    ids, present = zip(*((x.ids, x.attention_mask) for x in encoded), strict=True)
    return bert.Batch(np.array(ids, np.int32), np.array(present, bool), np.asarray(labels))


def write_stand_in_model(folder: Path) -> None:
    """A random model of two narrow layers, whose words are the numbers below `STAND_IN_WORDS`."""
    import safetensors.numpy
    import tokenizers

    config = bert.Config(STAND_IN_WORDS, 16, 2, 16, 32, 2, 2, 1e-12)
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(name.endswith("LayerNorm.weight"), 0.1, shape).astype(np.float32)
        for name, shape in bert.shapes(config).items()
    }
    words = {str(i): i for i in range(STAND_IN_WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (folder / "config.json").write_text(json.dumps(config._asdict()))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))


def stand_in_reviews() -> tuple[data.Split, data.Split]:
    train, test = (
        (np.array([" ".join(map(str, row)) for row in ids], object), labels)
        for ids, labels in data.imdb_stand_in(STAND_IN_WORDS, length=12)
    )
    return train, test
