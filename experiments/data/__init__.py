"""The data sets of the studies. Each loader gives (train, test), and each of those is (x, y)."""

from experiments.data._files import DataError, Split, add_folder_argument, split_at
from experiments.data._images import digits, mnist, mnist_for, mnist_stand_in
from experiments.data._imdb import imdb, imdb_reviews, imdb_stand_in, imdb_text

__all__ = [
    "DataError",
    "Split",
    "add_folder_argument",
    "digits",
    "imdb",
    "imdb_reviews",
    "imdb_stand_in",
    "imdb_text",
    "mnist",
    "mnist_for",
    "mnist_stand_in",
    "split_at",
]
