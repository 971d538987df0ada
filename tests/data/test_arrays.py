"""The DataModule `Arrays`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_bio.data import Arrays
from lightning_bio.errors import InputError

STAGES = ("train", "val", "test")
IMAGES = np.random.default_rng(0).integers(256, size=(9, 5, 6, 3), dtype=np.uint8)


def write_arrays(**arrays):
    np.savez("set.npz", **arrays)
    return "set.npz"


def get_inputs(data, stage):
    samples = data.samples[stage]
    return samples.x[samples.rows]


def get_labels(data, stage):
    samples = data.samples[stage]
    return samples.y[samples.rows]


@pytest.fixture
def unsplit_data():
    """The values 0 to 99, of which the first 80 are pears."""
    return Arrays(write_arrays(X=np.arange(100.0), y=np.repeat(["pear", "apple"], [80, 20])))


@pytest.fixture
def presplit_images():
    y = np.array([[3], [7], [3]] * 3)
    path = write_arrays(
        x_train=IMAGES[:4],
        y_train=y[:4],
        x_val=IMAGES[4:6],
        y_val=y[4:6],
        x_test=IMAGES[6:],
        y_test=y[6:],
    )
    return Arrays(path)


def test_splits_are_stratified(unsplit_data):
    class_counts = [get_labels(unsplit_data, stage).bincount().tolist() for stage in STAGES]
    assert class_counts == [[14, 58], [2, 6], [4, 16]]


def test_splits_partition_the_samples(unsplit_data):
    values = torch.cat([get_inputs(unsplit_data, stage) for stage in STAGES])
    assert sorted(values.flatten().tolist()) == list(range(100))


def test_labels_index_the_sorted_class_names(unsplit_data):
    assert unsplit_data.splits.class_names == ["apple", "pear"]
    for stage in STAGES:
        is_pear = get_inputs(unsplit_data, stage).flatten() < 80
        assert torch.equal(get_labels(unsplit_data, stage) == 1, is_pear)


def test_predefined_splits_are_kept(presplit_images):
    labels = [get_labels(presplit_images, stage).tolist() for stage in STAGES]
    assert labels == [[0, 1, 0, 0], [1, 0], [0, 1, 0]]
    assert presplit_images.num_classes == 2


def test_uint8_images_are_scaled_with_channels_first(presplit_images):
    assert presplit_images.input_shape == (3, 5, 6)
    expected = torch.from_numpy(IMAGES[4:6]).permute(0, 3, 1, 2) / 255
    assert_close(get_inputs(presplit_images, "val"), expected)


@pytest.mark.slow
def test_real_cifar100_sample_has_the_expected_sizes(find_real_data):
    data = Arrays(find_real_data("cifar100-sample.npz"))
    assert data.input_shape == (3, 32, 32)
    assert data.num_classes == 100
    assert len(data.samples["test"]) == 1000


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        pytest.param({"images": np.zeros(4)}, "no array x; it has images", id="no_x"),
        pytest.param({"x": np.zeros((4, 2)), "y": np.eye(4)}, "4 columns", id="one_hot_y"),
        pytest.param({"x": np.zeros((2, 2)), "y": [np.nan, 1]}, "y of set.npz", id="nan_y"),
        pytest.param({"x": np.zeros((2, 2)), "y": [1, 1]}, r"classes.*\b1\b", id="one_class"),
        pytest.param({"x": [np.nan, 1], "y": [0, 1]}, "x of set.npz.*NaN", id="nan_x"),
        pytest.param({"x": np.array([{}, {}]), "y": [0, 1]}, "allow_pickle", id="pickled_x"),
        pytest.param({"x": [0, 1], "y": [0, 1], "x_test": [1]}, "no array y_test", id="no_y_test"),
    ],
)
def test_invalid_file_raises(arrays, message):
    with pytest.raises(InputError, match=message):
        Arrays(write_arrays(**arrays)).load()


def test_feature_scaling_uses_only_training_rows():
    x_train = np.array([[1.0, 5], [3, 5], [100, 7]])  # column 1 is constant in training
    path = write_arrays(x_train=x_train, y_train=[0, 1, 0], x_test=[[-8.0, 5]], y_test=[1])
    data = Arrays(path, scaling="feature", val_size=1, val_split="last")
    inputs = [get_inputs(data, stage).round().tolist() for stage in STAGES]
    assert inputs == [[[-1, 0], [1, 0]], [[98, 0]], [[-10, 0]]]
