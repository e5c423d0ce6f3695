"""The Large Movie Review Dataset (Maas et al., ACL 2011), as padded word ids."""

import collections
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.data._files import DataError, Split, download, shuffled, split_at

IMDB_URL = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
IMDB_MD5 = "7c2ac02c03563afcf9b574c7e56c153a"
REVIEWS_PER_GROUP = 12_500
_GROUPS = ("train/neg", "train/pos", "test/neg", "test/pos")
_REVIEW = re.compile(r"(?:^|/)((?:train|test)/(?:neg|pos))/(\d+)_\d+\.txt$")
_ADVICE = f"Fetch {IMDB_URL} again, or leave out --data to download it."


def imdb(
    folder: Path | None = None, words: int = 10_000, length: int | None = None, bag: bool = False
) -> tuple[Split, Split]:
    """25,000 training and 25,000 test reviews, shuffled; label 1 is positive.

    A review is a row of int32 ids, padded with 0. Ids 1 to `words` are the training set's most
    frequent words, and other words are left out. `bag` keeps only each word's first use.
    Rows are cut to `length`, which by default fits the longest.
    """
    groups = _read_groups(folder)
    counts: collections.Counter[str] = collections.Counter()
    for text in groups[0] + groups[1]:
        counts.update(_words(text))
    ids = {word: rank for rank, (word, _) in enumerate(counts.most_common(words), start=1)}
    rows = [[ids[w] for w in _words(text) if w in ids] for group in groups for text in group]
    if bag:
        rows = [list(dict.fromkeys(row)) for row in rows]
    x = np.zeros((len(rows), length or max(map(len, rows))), np.int32)
    for padded, row in zip(x, rows, strict=True):
        padded[: len(row)] = row[: len(padded)]
    labels = np.repeat(np.array([0, 1, 0, 1], np.int32), REVIEWS_PER_GROUP)
    train, test = split_at((x, labels), 2 * REVIEWS_PER_GROUP)
    return shuffled(train), shuffled(test)


def imdb_reviews(folder: Path | None = None) -> tuple[Split, Split]:
    """The training and the test reviews as strings, shuffled."""
    texts = np.array(_read_groups(folder), object).reshape(2, -1)
    labels = np.repeat(np.array([0, 1], np.int32), REVIEWS_PER_GROUP)
    return shuffled((texts[0], labels)), shuffled((texts[1], labels))


def imdb_text(folder: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The training and the test reviews as ASCII codes, a line each. Other characters are "?"."""
    groups = _read_groups(folder)

    def codes(reviews: list[str]) -> np.ndarray:
        text = "\n".join(reviews).replace("<br />", " ")
        return np.frombuffer(text.encode("ascii", "replace"), np.uint8)

    return codes(groups[0] + groups[1]), codes(groups[2] + groups[3])


def imdb_stand_in(words: int = 10_000, length: int = 32) -> tuple[Split, Split]:
    """Made-up reviews for trial runs: Zipf's law, with even ids more common in positive ones."""
    rng = np.random.default_rng(0)
    x = (words ** rng.uniform(size=(512, length))).astype(np.int32)
    return split_at((x, (np.mean(x % 2, axis=1) < 0.5).astype(np.int32)), 384)


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower().replace("<br />", " "))


def _find(folder: Path) -> Path:
    archives = folder / "aclImdb_v1.tar.gz", folder / "aclImdb_v1.tar", folder
    for path in (*archives, folder / "aclImdb"):
        if path.is_file() or (path / "train").is_dir():
            return path
    raise DataError(
        f"there is no aclImdb_v1.tar.gz or aclImdb folder in {folder}. Pass the folder that holds "
        f"{IMDB_URL}, or leave out --data to download it."
    )


def _read_groups(folder: Path | None) -> list[list[str]]:
    """The reviews of each group in the order of their numbers, however they were stored."""
    path = download(IMDB_URL, IMDB_MD5) if folder is None else _find(folder)
    groups: dict[str, dict[int, str]] = {group: {} for group in _GROUPS}
    try:
        for match, content in _folder_files(path) if path.is_dir() else _archive_files(path):
            if not content:
                raise DataError(f"{match.string} in {path} is empty. {_ADVICE}")
            groups[match[1]][int(match[2])] = content.decode()
    except (OSError, EOFError, zlib.error, tarfile.TarError, UnicodeDecodeError) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). {_ADVICE}") from error
    for name, reviews in groups.items():
        if len(reviews) != REVIEWS_PER_GROUP:
            raise DataError(
                f"{path} has {len(reviews)} reviews in {name}, not {REVIEWS_PER_GROUP}. {_ADVICE}"
            )
    return [[reviews[number] for number in sorted(reviews)] for reviews in groups.values()]


def _folder_files(folder: Path) -> Iterator[tuple[re.Match[str], bytes]]:
    for path in folder.glob("*/*/*.txt"):
        if match := _REVIEW.search(path.as_posix()):
            yield match, path.read_bytes()


def _archive_files(path: Path) -> Iterator[tuple[re.Match[str], bytes]]:
    with tarfile.open(path) as archive:
        for member in archive:
            if (match := _REVIEW.search(member.name)) and (file := archive.extractfile(member)):
                yield match, file.read()
