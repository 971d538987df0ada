"""The text data sets `IMDB` and `Dinosaurs`."""

import hashlib
import tarfile
from pathlib import Path

import pytest

from lightning_bio.data import IMDB, Dinosaurs, corpora
from lightning_bio.errors import InputError
from tests.support import write_imdb

STAGES = ("train", "val", "test")
NAMES = [f"zo\u00eb{index}" for index in range(20)]


def decode_texts(data, stage):
    """Return the tokens of each text of `stage`, without padding."""
    samples = data.samples[stage]
    rows = samples.x.index_select(0, samples.rows).tolist()
    return [[data.vocabulary[token] for token in row if token] for row in rows]


@pytest.fixture
def archive(tmp_path):
    """A small IMDB archive in the working directory."""
    path = tmp_path / corpora.IMDB_ARCHIVE
    write_imdb(path)
    return path


@pytest.fixture
def token_data(archive):
    return IMDB(".", representation="tokens")


@pytest.fixture
def mirror(file_server, monkeypatch):
    """The served directory of both data sets. One archive entry points outside its directory."""
    directory, url = file_server
    write_imdb(directory / corpora.IMDB_ARCHIVE, [("../../escaped.txt", "!")])
    (directory / corpora.DINOSAURS_FILE).write_text("a\nb\nc\n")
    monkeypatch.setattr(corpora, "IMDB_MIRROR", url)
    monkeypatch.setattr(corpora, "DINOSAURS_MIRROR", url)
    return directory


@pytest.fixture
def valid_checksums(mirror, monkeypatch):
    files = {"IMDB_SHA256": corpora.IMDB_ARCHIVE, "DINOSAURS_SHA256": corpora.DINOSAURS_FILE}
    for constant, file_name in files.items():
        checksum = hashlib.sha256((mirror / file_name).read_bytes()).hexdigest()
        monkeypatch.setattr(corpora, constant, checksum)


def test_review_is_tokenized_into_lower_case_words(token_data):
    assert decode_texts(token_data, "train")[0] == ["a", "dull", "dull", "film", "trainneg0"]


@pytest.mark.parametrize("stage", ["val", "test"])
def test_vocabulary_has_only_training_words(token_data, stage):
    # Word 4 of each review occurs in no other.
    assert {review[4] for review in decode_texts(token_data, stage)} == {"<unknown>"}


def test_labels_match_their_reviews(token_data):
    is_positive = [review[1] == "fine" for review in decode_texts(token_data, "test")]
    assert token_data.samples["test"].y.bool().tolist() == is_positive


def test_max_length_keeps_the_last_words(archive):
    data = IMDB(".", representation="tokens", max_length=2)
    assert decode_texts(data, "train")[0] == ["film", "trainneg0"]


def test_bag_is_a_binary_vector_of_the_reviews_words(token_data):
    data = IMDB(".")
    bags, _ = next(iter(data.val_dataloader()))
    word_sets = [{data.vocabulary[index] for index in bag.nonzero()} for bag in bags]
    assert word_sets == [set(review) for review in decode_texts(token_data, "val")]
    assert bags.unique().tolist() == [0, 1]


def test_extracted_directory_equals_its_archive(archive, token_data):
    with tarfile.open(archive) as tar:
        tar.extractall("extracted", filter="data")
    data = IMDB("extracted", representation="tokens")
    assert decode_texts(data, "train") == decode_texts(token_data, "train")


def test_tokens_are_cached(token_data, monkeypatch):
    expected = decode_texts(token_data, "train")
    monkeypatch.delattr(corpora, "tokenize_review")
    assert decode_texts(IMDB(".", representation="tokens"), "train") == expected


@pytest.mark.parametrize("data_class", [IMDB, Dinosaurs])
def test_download_with_a_wrong_checksum_raises(mirror, data_class):
    with pytest.raises(InputError, match="checksum"):
        data_class(root="a/b").load()


@pytest.mark.parametrize("data_class", [IMDB, Dinosaurs])
def test_download_with_a_valid_checksum_loads(valid_checksums, data_class):
    assert len(data_class(root="a/b").load().train_y) > 0


def test_archive_entries_are_never_written_to_disk(valid_checksums, tmp_path):
    IMDB(root="a/b").load()
    assert not list(tmp_path.rglob("escaped.txt"))


def test_truncated_archive_raises(archive):
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"{archive.name} is corrupt"):
        IMDB(".").load()


@pytest.mark.slow
def test_real_imdb_has_12500_reviews_per_class_and_split(find_real_data, monkeypatch):
    # Tokenising the reviews in full would take most of the time, and cannot affect their labels.
    tokenize_review = corpora.tokenize_review
    monkeypatch.setattr(corpora, "tokenize_review", lambda review: tokenize_review(review[:40]))
    splits = IMDB(find_real_data("aclImdb-labelled.tar.gz").parent).splits
    assert splits.train_y.bincount().tolist() == splits.test_y.bincount().tolist() == [12_500] * 2


def test_real_dinosaurs_have_1524_names(find_real_data):
    samples = Dinosaurs(find_real_data("dinos.txt")).samples
    assert sum(len(split) for split in samples.values()) == 1524


def test_splits_partition_the_lines():
    Path("names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    data = Dinosaurs("names.txt")
    lines = ["".join(tokens).strip() for stage in STAGES for tokens in decode_texts(data, stage)]
    assert sorted(lines) == sorted(NAMES)


def test_lines_are_normalized_and_deduplicated():
    Path("clean.txt").write_text("\n".join(NAMES), encoding="utf-8")
    # Leading spaces, capitals, combining accents, repeats, empty lines, CRLF and a byte order mark.
    lines = [f" {name.title()}".replace("\u00eb", "e\u0308") for name in NAMES * 2]
    Path("raw.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    clean = Dinosaurs("clean.txt")
    raw = Dinosaurs("raw.txt")
    for stage in STAGES:
        assert decode_texts(raw, stage) == decode_texts(clean, stage)
