"""The options of `SupervisedData`, and the built-in data sets that need no download."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_bio.data import Arrays, Digits, GaussianNoise, Spirals


def get_inputs(data, stage):
    samples = data.samples[stage]
    return samples.x[samples.rows]


def get_labels(data, stage):
    samples = data.samples[stage]
    return samples.y[samples.rows]


def get_rows(data, stage):
    return data.samples[stage].rows.tolist()


def read_epoch_labels(loader):
    return torch.cat([labels for _, labels in loader])


@pytest.fixture(scope="module")
def digits():
    return Digits()


def test_splits_partition_the_samples(digits):
    rows = get_rows(digits, "train") + get_rows(digits, "val")
    assert len(set(rows)) == len(rows)
    assert len(rows) + len(digits.samples["test"]) == 1797


def test_split_depends_only_on_the_data_seed(digits):
    expected = get_rows(digits, "val")
    torch.manual_seed(5)
    assert get_rows(Digits(), "val") == expected
    assert get_rows(Digits(seed=1), "val") != expected


def test_val_split_last_takes_the_last_rows():
    assert get_rows(Digits(val_size=2, val_split="last"), "val") == [1436, 1437]


def test_each_epoch_is_a_new_permutation(digits):
    loader = digits.train_dataloader()
    first = read_epoch_labels(loader)
    second = read_epoch_labels(loader)
    assert not torch.equal(first, second)
    expected_counts = get_labels(digits, "train").bincount().tolist()
    assert first.bincount().tolist() == second.bincount().tolist() == expected_counts


def test_set_epoch_reproduces_that_epochs_order(digits):
    loader = digits.train_dataloader()
    read_epoch_labels(loader)
    expected = read_epoch_labels(loader)
    loader.sampler.set_epoch(1)
    assert torch.equal(read_epoch_labels(loader), expected)


def test_sample_scaling_standardizes_each_sample():
    x = get_inputs(Digits(scaling="sample"), "test").flatten(1)
    deviations, means = torch.std_mean(x, 1, correction=0)
    assert_close(deviations, torch.ones(len(x)), atol=1e-3, rtol=0)
    assert_close(means, torch.zeros(len(x)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("fraction", [True, 0.3])
def test_random_labels_permute_a_fraction_of_the_training_labels(digits, fraction):
    labels = get_labels(digits, "train")
    shuffled = get_labels(Digits(random_labels=fraction), "train")
    # With 10 classes, a tenth of the shuffled labels stay correct.
    assert (labels != shuffled).float().mean().item() == pytest.approx(0.9 * fraction, abs=0.03)
    assert torch.equal(labels.bincount(), shuffled.bincount())


def test_random_labels_are_deterministic():
    first = get_labels(Digits(random_labels=0.3), "train")
    assert torch.equal(get_labels(Digits(random_labels=0.3), "train"), first)


def test_random_labels_leave_validation_and_test_labels_unchanged(digits):
    data = Digits(random_labels=True)
    for stage in ("val", "test"):
        assert torch.equal(get_labels(data, stage), get_labels(digits, stage))


def test_input_noise_has_the_requested_deviation_and_is_clipped(digits):
    clean = get_inputs(digits, "test")
    noisy = get_inputs(Digits(input_noise=0.1), "test")
    is_far_from_bounds = (clean - 0.5).abs() < 0.2
    assert (noisy - clean)[is_far_from_bounds].std() == pytest.approx(0.1, rel=0.1)
    assert (noisy.min(), noisy.max()) == (0, 1)


def test_train_size_takes_stratified_training_and_validation_subsets():
    data = Digits(input_noise=0.1, train_size=50)
    assert get_labels(data, "train").bincount().tolist() == [5] * 10
    assert len(data.samples["val"]) == 50


def test_train_size_keeps_one_sample_of_a_rare_class():
    data = Arrays(np.random.default_rng(0).random((200, 2)), np.arange(200) < 11, train_size=4)
    assert get_labels(data, "train").bincount().tolist() == [3, 1]


def test_gaussian_noise_is_standard_normal_with_all_classes():
    data = GaussianNoise(600, 50)
    x = get_inputs(data, "train")
    assert (x.mean().item(), x.std().item()) == pytest.approx((0, 1), abs=0.03)
    assert get_labels(data, "train").unique().tolist() == list(range(10))


def test_gaussian_noise_is_deterministic():
    first = get_inputs(GaussianNoise(60, 5), "train")
    assert torch.equal(get_inputs(GaussianNoise(60, 5), "train"), first)


def test_spirals_match_their_formula():
    points = get_inputs(Spirals(turns=0.5, points=3), "train")
    assert_close(points[:4], torch.tensor([[0.55, 0.5], [0.5, 0.775], [0, 0.5], [0.45, 0.5]]))


def test_spiral_validation_points_differ_from_training_points():
    data = Spirals(turns=0.5, points=3)
    assert torch.cdist(get_inputs(data, "train"), get_inputs(data, "val")).min() > 0.01
