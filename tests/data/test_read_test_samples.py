"""A file that is given to `test` is read whole, and is encoded as the training samples were."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_bio.data import Arrays, Dinosaurs, ImageFolder, Table
from lightning_bio.errors import InputError
from tests.support import create_fruit_table, write_images

PIXELS = np.arange(40, dtype=np.uint8).reshape(20, 2)
TRAIN_ARRAYS = {"x": PIXELS, "y": [3, 7] * 10}
TEST_ARRAYS = {"x_test": PIXELS[1:2], "y_test": [7]}


def read_with_state(data, training_data):
    """Return the encoded test inputs and the labels of `data`, in the state of `training_data`."""
    training_data.setup("fit")
    data.load_state_dict(training_data.state_dict())
    x, labels = data.read_test_samples()
    assert "splits" not in vars(data)  # the file must not have been split
    return data.encode(x).index_select(0, torch.arange(len(labels))), labels.tolist()


@pytest.fixture
def training_table():
    create_fruit_table().to_csv("train.csv", index=False)
    return Table("train.csv", -1, scaling="none", test_size=0)


@pytest.fixture
def training_arrays():
    np.savez("train.npz", **TRAIN_ARRAYS)
    return Arrays("train.npz")


@pytest.fixture
def training_images():
    write_images(Path("train"))
    return ImageFolder("train", size=4, test_size=0)


def test_table_columns_are_matched_by_name(training_table):
    create_fruit_table().iloc[:, ::-1].to_csv("reversed.csv", index=False)
    x, labels = read_with_state(Table("reversed.csv", -1), training_table)
    assert torch.equal(x, training_table.samples["train"].x)
    assert labels == [0, 1, 2] * 40


@pytest.mark.parametrize("has_header", [True, False])
def test_table_may_have_a_single_row(training_table, has_header):
    create_fruit_table().iloc[[5]].to_csv("row.csv", index=False, header=has_header)
    x, labels = read_with_state(Table("row.csv", -1), training_table)
    assert torch.equal(x, training_table.samples["train"].x[5:6])
    assert labels == [2]


def test_table_with_an_unknown_class_raises(training_table):
    create_fruit_table().replace("plum", "fig").to_csv("figs.csv", index=False)
    with pytest.raises(InputError, match="'fig'"):
        read_with_state(Table("figs.csv", -1), training_table)


def test_arrays_without_a_test_split_are_read_whole(training_arrays):
    x, labels = read_with_state(Arrays("train.npz"), training_arrays)
    assert torch.equal(x, torch.tensor(PIXELS) / 255)
    assert labels == [0, 1] * 10


@pytest.mark.parametrize("arrays", [TEST_ARRAYS, TRAIN_ARRAYS | TEST_ARRAYS], ids=["test", "both"])
def test_arrays_with_a_test_split_give_only_that(training_arrays, arrays):
    np.savez("new.npz", **arrays)
    x, labels = read_with_state(Arrays("new.npz"), training_arrays)
    assert torch.equal(x, torch.tensor(PIXELS[1:2]) / 255)
    assert labels == [1]


def test_arrays_report_whether_their_test_split_is_predefined(training_arrays):
    np.savez("both.npz", **TRAIN_ARRAYS, **TEST_ARRAYS)
    assert Arrays("both.npz").splits.has_own_test_part
    assert not training_arrays.splits.has_own_test_part


def test_images_without_a_test_directory_are_read_whole(training_images):
    x, labels = read_with_state(ImageFolder("train"), training_images)
    assert torch.equal(x, training_images.samples["train"].x.index_select(0, torch.arange(20)))
    assert labels == [0] * 10 + [1] * 10


def test_images_of_a_test_directory_keep_the_class_indices_of_training(training_images):
    write_images(Path("new/test"), 1)
    Path("new/test/blue/0.png").unlink()
    x, labels = read_with_state(ImageFolder("new"), training_images)
    assert torch.equal(x, training_images.samples["train"].x.index_select(0, torch.tensor([10])))
    assert labels == [1]


def test_distinct_lines_are_read_in_file_order():
    Path("train.txt").write_text("\n".join("ab" * count for count in range(1, 20)))
    Path("new.txt").write_text("B\nab\nb\n")
    training_data = Dinosaurs("train.txt")
    x, _ = read_with_state(Dinosaurs("new.txt"), training_data)
    lines = ["".join(training_data.vocabulary[token] for token in row if token) for row in x]
    assert lines == ["\nb\n", "\nab\n"]
