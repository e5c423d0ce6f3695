"""The reviews that a study trains and validates on, and the options that say how many."""

import argparse
from typing import NamedTuple

import numpy as np

from experiments import data

STAND_IN_WORDS = 16


class Batch(NamedTuple):
    ids: np.ndarray
    present: np.ndarray  # False at padding
    labels: np.ndarray


class Size(NamedTuple):
    """The values of `--train`, `--validate` or `--length`."""

    default: int
    quick: int
    least: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data.add_folder_argument(parser)
    parser.add_argument("--train", type=int, metavar="N", help="reviews to train on, once each")
    parser.add_argument("--validate", type=int, metavar="N", help="test reviews to validate on")
    parser.add_argument("--length", type=int, metavar="N", help="tokens kept of each review")


def choose(
    options: argparse.Namespace, sizes: dict[str, Size], positions: int
) -> tuple[data.Split, data.Split, int]:
    """The reviews to train and to validate on, and their length of at most `positions` tokens."""
    train, test = _stand_in() if options.quick else data.imdb_reviews(options.data)

    def size(name: str, most: int) -> int:
        value, allowed = getattr(options, name), sizes[name]
        if value is None:
            value = allowed.quick if options.quick else allowed.default
        if not allowed.least <= value <= most:
            raise data.DataError(f"--{name} must be from {allowed.least} to {most}, not {value}")
        return value

    return (
        data.split_at(train, size("train", len(train[1])))[0],
        data.split_at(test, size("validate", len(test[1])))[0],
        size("length", positions),
    )


def batches(split: Batch, size: int) -> list[Batch]:
    starts = range(0, len(split.labels) - size + 1, size)
    return [Batch(*(x[i : i + size] for x in split)) for i in starts]


def _stand_in() -> tuple[data.Split, data.Split]:
    train, test = (
        (np.array([" ".join(map(str, row)) for row in ids], object), labels)
        for ids, labels in data.imdb_stand_in(STAND_IN_WORDS, length=12)
    )
    return train, test
