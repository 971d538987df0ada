"""The built-in text data sets."""

import contextlib
import gzip
import hashlib
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_bio.batches import IndexableInputs
from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.download import (
    create_corrupt_file_error,
    download_files,
    get_cache_directory,
    resolve_data_root,
)
from lightning_bio.data.splitting import resolve_split_size, shuffle_stratified
from lightning_bio.data.text import Bags, Sequences, Texts, read_text, read_texts
from lightning_bio.errors import InputError, check_range
from lightning_bio.files import open_atomically

IMDB_MIRROR = "http://ai.stanford.edu/~amaas/data/sentiment/"
IMDB_ARCHIVE = "aclImdb_v1.tar.gz"
IMDB_SHA256 = "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"
DINOSAURS_MIRROR = (
    "https://raw.githubusercontent.com/brunoklein99/deep-learning-notes/"
    "8dcae416c46dc2c24f590399cb5b3137914b24f5/"
)
DINOSAURS_FILE = "dinos.txt"
DINOSAURS_SHA256 = "ad6465621cf56c08f71d4fbb40cf7eab763f9df42c54cc460d6c4d86e9c927fb"
MAX_LINE_LENGTH = 2000

_REVIEW_PATH = re.compile(
    r"(?:^|/)(?P<split>train|test)/(?P<label>neg|pos)/(?P<name>\d+_\d+)\.txt$"
)
_WORD = re.compile(r"\w+(?:'\w+)*")
_MAX_REVIEW_BYTES = 1_000_000
_CACHE_FORMAT = 1


class IMDB(SupervisedData):
    """25,000 reviews to train on and 25,000 to test on (Maas et al.).

    Args:
        root: The directory of data sets; by default LIGHTNING_BIO_DATA, else the user's cache.
        representation: "bag" is a binary bag of words; "tokens" is the sequence of words.
        vocabulary_size: How many of the most frequent training words get an entry of their own.
        max_length: With "tokens", a review is truncated to this many of its last words.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        representation: Literal["bag", "tokens"] = "bag",
        vocabulary_size: int = 10_000,
        max_length: int = 200,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range("vocabulary_size", vocabulary_size, 3)
        check_range("max_length", max_length, 1)
        self.input_kind = "tokens" if representation == "tokens" else "values"
        if self.input_kind == "tokens" and self.scaler.kind != "none":
            raise InputError(f"tokens cannot be scaled; remove scaling={self.scaler.kind}")
        self.root = resolve_data_root(root)
        self.vocabulary_size = vocabulary_size
        self.max_length = max_length

    @property
    def vocabulary(self) -> list[str]:
        return self.encoding

    def load(self) -> Splits:
        """Return the reviews in their official split, downloading them if necessary."""
        texts, labels, train_count = _load_reviews(self._find_or_download())
        return Splits(
            train_x=texts.select_range(0, train_count),
            train_y=labels[:train_count],
            test_x=texts.select_range(train_count, len(labels)),
            test_y=labels[train_count:],
            num_classes=2,
            class_names=["negative", "positive"],
        )

    def learn_encoding(self, train_rows: Tensor) -> list[str]:
        return self.splits.train_x.build_vocabulary(train_rows, self.vocabulary_size)

    def encode(self, x: Texts) -> IndexableInputs:
        fields = x.map_to_vocabulary(self.vocabulary)
        return Sequences(*fields, self.max_length) if self.input_kind == "tokens" else Bags(*fields)

    def read_inputs(self, source: object, input_shape: Sequence[int]) -> tuple[Texts, list[object]]:
        reviews, names = read_texts(source)
        return Texts.from_tokens(map(tokenize_review, reviews)), names

    def _find_or_download(self) -> Path:
        """Return the archive or the extracted directory in `root`, after any download."""
        paths = [*sorted(self.root.glob("aclImdb*.tar.gz")), *self.root.glob("aclImdb/")]
        if paths:
            return paths[0]
        download_files({IMDB_ARCHIVE: IMDB_SHA256}, [IMDB_MIRROR], self.root)
        return self.root / IMDB_ARCHIVE


def tokenize_review(review: str) -> list[str]:
    """Return the words of `review` in lower case, without its HTML line breaks."""
    return _WORD.findall(review.lower().replace("<br />", " "))


class _Review(NamedTuple):
    """One review. The order of the fields is the order in which reviews are sorted."""

    is_test: bool
    is_positive: bool
    name: str
    text: str


def _load_reviews(source: Path) -> tuple[Texts, Tensor, int]:
    """Return the result of `_tokenize_reviews` for `source`, from the cache if it is there."""
    cache_path = _get_cache_path(source)
    with (
        contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        np.load(cache_path) as cached,
    ):
        lexicon = cached["lexicon"].tobytes().decode().split("\n")
        tokens = torch.from_numpy(cached["tokens"])
        offsets = torch.from_numpy(cached["offsets"])
        labels = torch.from_numpy(cached["labels"])
        return Texts(lexicon, tokens, offsets), labels, int(cached["train"])

    texts, labels, train_count = _tokenize_reviews(source)
    # A cache that cannot be written only costs time.
    with contextlib.suppress(OSError), open_atomically(cache_path) as file:
        np.savez(
            file,
            lexicon=np.frombuffer("\n".join(texts.lexicon).encode(), np.uint8),
            tokens=texts.tokens,
            offsets=texts.offsets,
            labels=labels,
            train=train_count,
        )
    return texts, labels, train_count


def _get_cache_path(source: Path) -> Path:
    """Return the cache file of `source`, whose name changes with its size or modification time."""
    paths = [source, *sorted(source.glob("*/*/"))] if source.is_dir() else [source]
    stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = hashlib.sha256(repr((stats, _CACHE_FORMAT)).encode()).hexdigest()[:16]
    return get_cache_directory() / f"imdb-{key}.npz"


def _tokenize_reviews(source: Path) -> tuple[Texts, Tensor, int]:
    """Tokenise the reviews in `source`, an archive or a directory.

    Returns:
        The texts, training reviews first; their labels; and the number of training reviews.
    """
    try:
        files = _iterate_directory(source) if source.is_dir() else _iterate_archive(source)
        reviews = sorted(
            _Review(match["split"] == "test", match["label"] == "pos", match["name"], raw.decode())
            for match, raw in files
        )
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, UnicodeError) as error:
        raise create_corrupt_file_error(source, str(error).partition("\n")[0]) from error
    if len({(review.is_test, review.is_positive) for review in reviews}) < 4:
        raise create_corrupt_file_error(
            source, "it lacks one of train/pos, train/neg, test/pos and test/neg"
        )
    labels = torch.tensor([review.is_positive for review in reviews]).long()
    train_count = sum(not review.is_test for review in reviews)
    texts = Texts.from_tokens(tokenize_review(review.text) for review in reviews)
    return texts, labels, train_count


def _iterate_archive(archive: Path) -> Iterator[tuple[re.Match[str], bytes]]:
    """Yield the matched path and the contents of each review in `archive`, extracting nothing."""
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for entry in tar:
            match = _REVIEW_PATH.search(entry.name)
            if not (match and entry.isfile()):
                continue
            file = tar.extractfile(entry)
            if entry.size > _MAX_REVIEW_BYTES or not file:
                raise create_corrupt_file_error(archive, f"{entry.name} is not a review")
            yield match, file.read()
        while stream.read(1 << 20):  # gzip verifies its checksum only at the end
            pass


def _iterate_directory(directory: Path) -> Iterator[tuple[re.Match[str], bytes]]:
    """Yield the matched path and the contents of each review in `directory`."""
    for path in directory.glob("*/*/*.txt"):
        if match := _REVIEW_PATH.search(path.as_posix()):
            yield match, path.read_bytes()


class Dinosaurs(SupervisedData):
    """Dinosaur names, or any UTF-8 file with one example per line, as sequences of characters.

    Each sequence begins and ends with a line break. Repeated lines count once, so that none is in
    two splits. It takes only the options below, and not the others of `SupervisedData`.

    Args:
        path: Your own file, in place of the dinosaur names.
        root: The directory of data sets; by default LIGHTNING_BIO_DATA, else the user's cache.
        lowercase: Whether to ignore letter case.
        batch_size: The training batch size, per device.
        val_size: Training lines held out for validation: a count, or a fraction below 1.
        test_size: Lines held out for testing, likewise.
        seed: Fixes the splits and the order of the batches.
        test_folds: Divide the training lines into this many folds, and test on one of them.
        test_fold: The fold to test on, counted from 0.
    """

    input_kind = "lines"

    def __init__(
        self,
        path: str | Path | None = None,
        root: str | Path | None = None,
        *,
        lowercase: bool = True,
        batch_size: int = 32,
        val_size: int | float = 0.1,
        test_size: int | float = 0.1,
        seed: int = 0,
        test_folds: int | None = None,
        test_fold: int | None = None,
    ) -> None:
        super().__init__(
            batch_size=batch_size,
            val_size=val_size,
            seed=seed,
            test_folds=test_folds,
            test_fold=test_fold,
        )
        for inherited_option in ("val_split", "folds", "fold", "scaling", "random_labels"):
            self.hparams.pop(inherited_option, None)
        self.path = Path(path).expanduser().absolute() if path else None
        self.root = resolve_data_root(root)
        self.lowercase = lowercase
        self.test_size = test_size

    @property
    def vocabulary(self) -> list[str]:
        return self.encoding

    def load(self) -> Splits:
        """Shuffle the lines and split off test lines, each tokenised between two newlines."""
        lines = sorted(self._read_lines())
        dummy_labels = torch.zeros(len(lines), dtype=torch.long)
        order = shuffle_stratified(dummy_labels, self.seed).tolist()
        texts = Texts.from_tokens(f"\n{lines[row]}\n" for row in order)
        test_count = resolve_split_size("test_size", self.test_size, len(lines))
        return Splits(
            train_x=texts.select_range(test_count, len(lines)),
            train_y=dummy_labels[test_count:],
            test_x=texts.select_range(0, test_count),
            test_y=dummy_labels[:test_count],
            num_classes=1,
        )

    def read_test_samples(self) -> tuple[Texts, Tensor]:
        """Return all distinct lines in the file's order, with dummy labels."""
        lines = self._read_lines()
        texts = Texts.from_tokens(f"\n{line}\n" for line in lines)
        return texts, torch.zeros(len(lines), dtype=torch.long)

    def learn_encoding(self, train_rows: Tensor) -> list[str]:
        return self.splits.train_x.build_vocabulary(train_rows)

    def encode(self, x: Texts) -> Sequences:
        return Sequences(*x.map_to_vocabulary(self.vocabulary))

    def read_inputs(self, source: object, input_shape: Sequence[int]) -> tuple[Texts, list[object]]:
        """Read the texts in `source` as prefixes of lines, with no final line break."""
        prefixes, names = read_texts(source)
        if self.lowercase:
            prefixes = [prefix.lower() for prefix in prefixes]
        return Texts.from_tokens(f"\n{prefix}" for prefix in prefixes), names

    def _read_lines(self) -> list[str]:
        """Return the file's distinct non-empty lines, stripped and in order."""
        path = self.path or self.root / DINOSAURS_FILE
        if not self.path and not path.exists():
            download_files({DINOSAURS_FILE: DINOSAURS_SHA256}, [DINOSAURS_MIRROR], self.root)
        text = read_text(path)
        if self.lowercase:
            text = text.lower()
        stripped_lines = (line.strip() for line in text.splitlines())
        lines = list(dict.fromkeys(line for line in stripped_lines if line))
        if not lines or "\0" in text or max(map(len, lines)) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path} must be UTF-8, with one example of up to {MAX_LINE_LENGTH:,} characters"
                " per line"
            )
        return lines
