"""A pretrained model and its tokenizer, read from the files that transformers writes.

Hugging Face's libraries are imported where they are used, so that listing the studies needs none.
"""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments.data import DataError, Split
from experiments.studies.finetune import bert
from experiments.studies.finetune.reviews import STAND_IN_WORDS, Batch

FILES = ("config.json", "model.safetensors", "tokenizer.json")
SHARDS = "model-*-of-*.safetensors"


class Architecture(NamedTuple):
    """What a model's files must hold.

    Attributes:
        name: for messages.
        prefix: what a model with a head puts before the names of its weights.
        fixed: settings of `config.json` for which only one value is implemented.
        stand_in: a tiny model's config. Its class names the numbers to read from `config.json`.
        shapes: the weights that a config calls for. It raises ValueError for an impossible one.
    """

    name: str
    prefix: str
    fixed: Mapping[str, object]
    stand_in: Any
    shapes: Callable[[Any], dict[str, tuple[int, ...]]]


BERT = Architecture(
    name="BERT",
    prefix="bert.",
    fixed={"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"},
    stand_in=bert.Config(STAND_IN_WORDS, 16, 2, 16, 32, 2, 2, 1e-12),
    shapes=bert.shapes,
)


class Pretrained(NamedTuple):
    config: Any
    weights: dict[str, Array]
    tokenizer: Any


def load_model(name: str | None, architecture: Architecture = BERT) -> Pretrained:
    """From a folder of that name if there is one, else from Hugging Face. None is the stand-in."""
    if name is None:
        with tempfile.TemporaryDirectory() as folder:
            write_stand_in_model(Path(folder), architecture)
            return load_model(folder, architecture)
    try:
        return _read(architecture, _find(name))
    except DataError as error:
        raise DataError(
            f"could not load the model {name}: {error}. --model takes a {architecture.name} "
            f"model's name on Hugging Face, or a folder with {', '.join(FILES)}."
        ) from error


def _find(name: str) -> Path:
    import huggingface_hub

    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*FILES, SHARDS]))
    except Exception as error:  # the hub's errors and its HTTP client's have no common class
        raise DataError(f"it is not a folder, and the download failed ({error})") from error


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    if not path.is_file():
        raise DataError(f"it has no {path.name}")
    try:
        yield path
    except Exception as error:  # tokenizers raises plain Exceptions
        raise DataError(f"its {path.name} cannot be read ({error})") from error


def _read(architecture: Architecture, folder: Path) -> Pretrained:
    import tokenizers

    with _reading(folder / "config.json") as path:
        settings = {**json.loads(path.read_bytes())}
    config = _config(architecture, settings)
    with _reading(folder / "tokenizer.json") as path:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")).compile()
    if (words := tokenizer.get_vocab_size()) > config.vocab_size:
        raise DataError(f"its tokenizer has {words} tokens, but vocab_size is {config.vocab_size}")
    return Pretrained(config, _weights(architecture, config, folder), tokenizer)


def _config(architecture: Architecture, settings: dict[str, Any]) -> Any:
    for key, wanted in architecture.fixed.items():
        if settings.get(key, wanted) != wanted:
            raise DataError(f"it has {key} {settings[key]!r}, not {wanted!r}")
    config_class, numbers = type(architecture.stand_in), {}
    for key, kind in config_class.__annotations__.items():
        value: Any = settings.get(key)
        if value is None and key in config_class._field_defaults:
            continue
        if type(value) not in (int, float) or not 0 < value < np.inf or kind(value) != value:
            raise DataError(f"{key} in config.json must be a positive {kind.__name__}: {value!r}")
        numbers[key] = kind(value)
    return config_class(**numbers)


def _weights(architecture: Architecture, config: Any, folder: Path) -> dict[str, Array]:
    import safetensors.flax

    try:
        shapes = architecture.shapes(config)
    except ValueError as error:
        raise DataError(error) from error
    whole, shards = folder / "model.safetensors", sorted(folder.glob(SHARDS))
    stored: dict[str, Array] = {}
    for path in [whole] if whole.exists() or not shards else shards:
        with _reading(path):
            stored |= safetensors.flax.load_file(path)
    weights = {}
    for key, shape in shapes.items():
        weight = stored.get(key, stored.get(architecture.prefix + key))
        if weight is None:
            raise DataError(f"it has no weight {key}")
        if weight.shape != shape:
            raise DataError(f"config.json asks for a {key} of shape {shape}, not {weight.shape}")
        if not jnp.issubdtype(weight.dtype, jnp.floating) or weight.dtype.itemsize < 2:
            raise DataError(f"its weight {key} is quantized to {weight.dtype}")
        weights[key] = weight.astype(jnp.float32)
    return weights


def tokenize(
    tokenizer: Any, split: Split, length: int, cut: Literal["left", "right"] = "left"
) -> Batch:
    """Each review as `length` tokens: padded at its end, or shortened on the side `cut`."""
    import tokenizers

    texts, labels = split
    encoded = tokenizer.encode_batch(
        [text.replace("<br />", " ") for text in texts],
        padding=tokenizers.Padding(length=length),
        truncation=tokenizers.Truncation(length, direction=cut),
    )
    ids, present = zip(*((x.ids, x.attention_mask) for x in encoded), strict=True)
    return Batch(np.array(ids, np.int32), np.array(present, bool), np.asarray(labels))


def write_stand_in_model(folder: Path, architecture: Architecture = BERT) -> None:
    """A tiny random model, whose words are the numbers below `STAND_IN_WORDS`."""
    import safetensors.numpy
    import tokenizers

    rng, weights = np.random.default_rng(0), {}
    for name, shape in architecture.shapes(architecture.stand_in).items():
        is_gain = name.endswith("weight") and len(shape) == 1
        weights[name] = rng.normal(is_gain, 0.1, shape).astype(np.float32)
    words = {str(i): i for i in range(STAND_IN_WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (folder / "config.json").write_text(json.dumps(architecture.stand_in._asdict()))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
