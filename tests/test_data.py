import gzip
import hashlib
import struct
import tarfile

import numpy as np
import pytest

from experiments import data
from experiments.data import _images, _imdb

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
LABELS = np.array([7, 0, 9], np.uint8)
REVIEWS = {
    "train/neg": ["Bad, bad film.<br /><br />BAD!", "A bad film"],
    "train/pos": ["Good film", "good café"],
    "test/neg": ["unseen bad", "bad"],
    "test/pos": ["good film", "good"],
}


@pytest.fixture
def mnist_folder(tmp_path, monkeypatch):
    """Three images in MNIST's format, with their checksums in place of the official ones."""
    folder = tmp_path / "mnist"
    folder.mkdir()
    for name in _images.MNIST_FILES:
        array = IMAGES if "images" in name else LABELS
        content = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        content += array.tobytes()
        packed = gzip.compress(content)
        (folder / f"{name}.gz").write_bytes(packed)
        sums = tuple(hashlib.md5(x).hexdigest() for x in (packed, content))
        monkeypatch.setitem(_images.MNIST_FILES, name, sums)
    return folder


@pytest.fixture
def imdb_folder(tmp_path, monkeypatch):
    """Eight reviews, unpacked in `aclImdb` and packed in `packed`."""
    monkeypatch.setattr(_imdb, "REVIEWS_PER_GROUP", 2)
    for group, texts in (REVIEWS | {"train/unsup": ["ignored " * 9]}).items():
        (tmp_path / "aclImdb" / group).mkdir(parents=True)
        for number, text in enumerate(texts):
            (tmp_path / "aclImdb" / group / f"{number}_5.txt").write_text(text, encoding="utf-8")
    (tmp_path / "packed").mkdir()
    with tarfile.open(tmp_path / "packed/aclImdb_v1.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "aclImdb", "aclImdb")
    return tmp_path


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Replaces pooch's downloader with a function from a file's name to its bytes."""
    pooch = pytest.importorskip("pooch")

    def serve(content_of):
        def downloader(url, target, _pooch):
            with open(target, "wb") as file:
                file.write(content_of(url.rpartition("/")[2]))

        monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: downloader)

    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
    return serve


def offline(name):
    raise ConnectionError("no route")


def assert_is_our_mnist(splits):
    for images, labels in splits:
        np.testing.assert_allclose(images, IMAGES / 255, rtol=1e-6)
        assert (images.dtype, labels.tolist()) == (np.float32, [7, 0, 9])


@pytest.mark.parametrize("unpacked", [None, "-idx", ".idx"])
def test_mnist_packed_or_unpacked(mnist_folder, unpacked):
    for path in list(mnist_folder.iterdir()) if unpacked else []:
        content = gzip.decompress(path.read_bytes())
        path.with_name(path.stem.replace("-idx", unpacked)).write_bytes(content)
        path.unlink()
    assert_is_our_mnist(data.mnist(mnist_folder))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "there is no t10k-images"),
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("<html>Not found</html>"), "damaged"),
        (lambda path: path.write_bytes(gzip.compress(b"other images")), "is not MNIST's"),
    ],
)
def test_a_bad_mnist_file_is_named(mnist_folder, damage, message):
    damage(mnist_folder / "t10k-images-idx3-ubyte.gz")
    with pytest.raises(data.DataError, match=f"{message}.*leave out --data"):
        data.mnist(mnist_folder)


def test_a_download_is_checked_and_kept(mnist_folder, serve):
    serve(offline)
    with pytest.raises(data.DataError, match=r"no route.*--data"):
        data.mnist()
    serve(lambda name: b"something else")
    with pytest.raises(data.DataError, match="does not match the known hash"):
        data.mnist()
    serve(lambda name: (mnist_folder / name).read_bytes())
    assert_is_our_mnist(data.mnist())
    serve(offline)
    assert_is_our_mnist(data.mnist())


def reviews(split):
    return sorted((label, *row) for row, label in zip(*split, strict=True))


@pytest.mark.parametrize("where", ["packed", ".", "aclImdb"])
def test_imdb_packed_or_unpacked(imdb_folder, where):
    train, test = data.imdb(imdb_folder / where, words=3)  # bad, film, good
    assert reviews(train) == [(0, 1, 1, 2, 1), (0, 1, 2, 0, 0), (1, 3, 0, 0, 0), (1, 3, 2, 0, 0)]
    assert reviews(test) == [(0, 1, 0, 0, 0), (0, 1, 0, 0, 0), (1, 3, 0, 0, 0), (1, 3, 2, 0, 0)]
    assert list(train[1]) != sorted(train[1])


def test_imdb_downloaded_as_short_bags(imdb_folder, serve, monkeypatch):
    packed = (imdb_folder / "packed/aclImdb_v1.tar.gz").read_bytes()
    monkeypatch.setattr(_imdb, "IMDB_MD5", hashlib.md5(packed).hexdigest())
    serve(lambda name: packed)
    train, _ = data.imdb(words=3, length=2, bag=True)
    assert reviews(train) == [(0, 1, 2), (0, 1, 2), (1, 3, 0), (1, 3, 2)]


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("packed/aclImdb_v1.tar.gz", None, "there is no aclImdb_v1.tar.gz"),
        ("packed/aclImdb_v1.tar.gz", 300, "truncated"),
        ("aclImdb/test/pos/1_5.txt", None, "has 1 reviews in test/pos"),
        ("aclImdb/test/pos/1_5.txt", 0, "is empty"),
    ],
)
def test_a_bad_imdb_file_is_named(imdb_folder, file, keep, message):
    path = imdb_folder / file
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(data.DataError, match=f"{message}.*leave out --data"):
        data.imdb(imdb_folder / file.partition("/")[0])
