"""Handwritten digits, as float32 images in [0, 1] with int32 labels.

MNIST is by LeCun, Cortes and Burges (CC BY-SA 3.0); the small set is by Alpaydin and Kaynak.
"""

import argparse
import gzip
import hashlib
import zlib
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from experiments.data._files import DataError, Split, download, shuffled, split_at

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
# The md5 of each download, and of its content: people unpack and repack these files.
MNIST_FILES = {
    "train-images-idx3-ubyte": (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "6bbc9ace898e44ae57da46a324031adb",
    ),
    "train-labels-idx1-ubyte": (
        "d53e105ee54ea40749a09fcbcd1e9432",
        "a25bea736e30d166cdddb491f175f624",
    ),
    "t10k-images-idx3-ubyte": (
        "9fb629c4189551a2d022fa330f9573f3",
        "2646ac647ad5339dbf082846283269ea",
    ),
    "t10k-labels-idx1-ubyte": (
        "ec29112dd5afa0611ce80d1b7f02629c",
        "27ae3e4e09519cfbb04c329615203637",
    ),
}


def digits() -> tuple[Split, Split]:
    """The 8 x 8 digits that ship with scikit-learn: 1,400 to train on and 397 to test."""
    bunch = load_digits()
    images, labels = (bunch.images / 16).astype(np.float32), bunch.target.astype(np.int32)
    return split_at(shuffled((images, labels)), 1400)


def mnist_stand_in() -> tuple[Split, Split]:
    """A few of scikit-learn's digits enlarged to 28 x 28, for trial runs."""
    (images, labels), _ = digits()
    images = np.pad(images[:512].repeat(3, axis=1).repeat(3, axis=2), ((0, 0), (2, 2), (2, 2)))
    return split_at((images, labels[:512]), 384)


def mnist(folder: Path | None = None) -> tuple[Split, Split]:
    """MNIST's 60,000 and 10,000 images of 28 x 28, from `folder` or else downloaded."""
    x, y, test_x, test_y = (_read(name, folder) for name in MNIST_FILES)
    return (
        (x.astype(np.float32) / 255, y.astype(np.int32)),
        (test_x.astype(np.float32) / 255, test_y.astype(np.int32)),
    )


def mnist_for(options: argparse.Namespace) -> tuple[Split, Split]:
    """MNIST as the command line asks: from `--data`, or its stand-in under `--quick`."""
    return mnist_stand_in() if options.quick else mnist(options.data)


def _read(name: str, folder: Path | None) -> np.ndarray:
    url, (download_md5, content_md5) = f"{MNIST_URL}{name}.gz", MNIST_FILES[name]
    path = download(url, download_md5) if folder is None else _find(name, folder)
    advice = f"Replace it with {url}, or leave out --data to download it."
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). {advice}") from error
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != content_md5:
        raise DataError(f"{path} is truncated, or is not MNIST's: its checksum differs. {advice}")
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def _find(name: str, folder: Path) -> Path:
    # The archives store the name with a dot, and some unpackers restore it.
    for path in (folder / f"{name}.gz", folder / name, folder / name.replace("-idx", ".idx")):
        if path.is_file():
            return path
    raise DataError(
        f"there is no {name}.gz or {name} in {folder}. Pass the folder that holds MNIST's four "
        f"files, from {MNIST_URL}, or leave out --data to download them."
    )
