"""A group stays in one split, and every split has its share of each class."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import StratifiedGroupKFold

from lightning_bio.data import Arrays, splitting


def create_visits():
    """Return the labels and groups of 60 patients, of whom 10 turn positive at visit 5 of 8."""
    patients, visits = np.divmod(np.arange(480), 8)
    return torch.tensor((patients < 10) & (visits >= 4)).long(), torch.tensor(patients)


def create_uneven_groups():
    """Return the labels and groups of 80 groups, which differ in size and in their class mix."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 1 + np.arange(80) // 2)
    class_probabilities = rng.dirichlet([2, 0.5, 0.2], 80)[groups]
    labels = [rng.choice(3, p=probabilities) for probabilities in class_probabilities]
    return torch.tensor(labels), torch.tensor(groups)


def compute_folds(labels, groups, seed):
    return [splitting.select_fold_rows(labels, 5, fold, seed, groups) for fold in range(5)]


def compute_imbalance(labels, folds):
    """Return the largest deviation from a fifth in any fold's share of any class.

    `labels` holds the class of each row, and `folds` holds the row indices of each fold.
    """
    counts = torch.stack([labels[rows].bincount(minlength=3) for rows in folds])
    return (counts / counts.sum(0) - 0.2).abs().max()


@pytest.mark.parametrize("seed", range(4))
def test_grouped_folds_partition_the_rows(seed):
    folds = compute_folds(*create_visits(), seed)
    assert sorted(torch.cat(folds).tolist()) == list(range(480))


@pytest.mark.parametrize("seed", range(4))
def test_groups_are_stratified_by_all_their_labels(seed):
    labels, groups = create_visits()
    test_rows, _ = splitting.split_test_rows(labels, 0.2, seed, groups)
    val_rows = splitting.select_validation_rows(labels, 0.2, "stratified", seed, groups)
    for rows in (*compute_folds(labels, groups, seed), test_rows, val_rows):
        assert labels[rows].bincount().tolist() == [88, 8]
        assert len(groups[rows].unique()) == 12


@pytest.mark.slow
def test_uneven_groups_are_balanced_as_well_as_by_scikit_learn():
    labels, groups = create_uneven_groups()
    reference_folds = [rows for _, rows in StratifiedGroupKFold(5).split(labels, labels, groups)]
    limit = compute_imbalance(labels, reference_folds) + 0.01
    for seed in range(5):
        assert compute_imbalance(labels, compute_folds(labels, groups, seed)) < limit


@pytest.mark.slow
def test_folds_of_uneven_groups_vary_with_the_seed():
    labels, groups = create_uneven_groups()
    partitions = set()
    for seed in range(5):
        folds = compute_folds(labels, groups, seed)
        partitions.add(frozenset(tuple(rows.tolist()) for rows in folds))
    assert len(partitions) == 5


@pytest.mark.slow
def test_100000_groups_are_stratified():
    rng = np.random.default_rng(0)
    groups = torch.tensor(rng.permutation(np.arange(200_000) // 2))
    labels = torch.tensor(rng.choice(3, 200_000, p=[0.9, 0.0995, 0.0005]))
    test_rows, train_rows = splitting.split_test_rows(labels, 0.2, 0, groups)
    assert not np.isin(groups[test_rows], groups[train_rows]).any()
    expected = (labels.bincount() / 5).tolist()
    assert labels[test_rows].bincount().tolist() == pytest.approx(expected, rel=0.002, abs=1)


def test_test_split_has_its_full_size_if_the_target_is_constant_per_group():
    groups = torch.arange(200) // 10
    test_rows, _ = splitting.split_test_rows(groups[:, None].float(), 0.2, 0, groups)
    assert len(test_rows) == 40


@pytest.mark.parametrize("unit", ["groups", "duplicates"])
def test_test_folds_keep_predefined_validation_rows_with_their_unit(unit):
    subjects = np.arange(120) // 3
    features = np.random.default_rng(0).normal(size=(120, 4))
    arrays = {}
    if unit == "groups":
        arrays = {"groups": subjects[:60], "groups_val": subjects[60:]}
    else:
        features = features[subjects]
    x = np.column_stack([subjects, features])
    y = subjects % 2
    arrays |= {"x": x[:60], "y": y[:60], "x_val": x[60:], "y_val": y[60:]}
    data = Arrays(**arrays, test_size=0, test_folds=4)
    subject_counts = [len(split.x[split.rows, 0].unique()) for split in data.samples.values()]
    assert sum(subject_counts) == 40
