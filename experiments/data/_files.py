"""What the loaders share: their error, their option and the download."""

import argparse
from pathlib import Path

import numpy as np

Split = tuple[np.ndarray, np.ndarray]


class DataError(Exception):
    """A data set cannot be read. The message says what to do."""


def add_folder_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=lambda text: Path(text).expanduser(),
        metavar="FOLDER",
        help="the folder with the official files, packed or not (default: download them once)",
    )


def download(url: str, md5: str) -> Path:
    """The file, from the user's cache if it is there and sound."""
    import pooch  # here, so that a machine with no network can do without it

    name = url.rpartition("/")[2]
    try:
        return Path(
            pooch.retrieve(url, f"md5:{md5}", name, pooch.os_cache("sgdx"), progressbar=True)
        )
    except (OSError, ValueError) as error:  # requests' errors are OSErrors; a bad sum, a ValueError
        raise DataError(
            f"could not download {url} ({error}). Try again, or fetch the data set on another "
            "machine and pass its folder with --data. --quick needs no download."
        ) from error


def split_at(split: Split, count: int) -> tuple[Split, Split]:
    """The first `count` examples, and the others."""
    x, y = split
    return (x[:count], y[:count]), (x[count:], y[count:])


def shuffled(split: Split) -> Split:
    order = np.random.default_rng(0).permutation(len(split[1]))
    return split[0][order], split[1][order]
