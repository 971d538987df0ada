"""Duplicates of a sample stay in one split, and rows that are equal by chance do not."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.tree import DecisionTreeClassifier

from lightning_bio.data import Arrays, ImageFolder, Table
from lightning_bio.data.copies import find_copies
from lightning_bio.data.fingerprints import hash_splits, mark_new_samples
from lightning_bio.errors import InputError

# 100 distinct samples, each of which occurs three times.
RNG = np.random.default_rng(0)
X = RNG.integers(256, size=(100, 4), dtype=np.uint8)
Y = np.arange(100) % 2
ROWS = RNG.permutation(np.repeat(np.arange(100), 3))


def create_table(**options):
    frame = pd.DataFrame(X[ROWS] / 7).add_prefix("f").assign(y=Y[ROWS], visit=range(300))
    frame.to_csv("t.csv", index=False)
    return Table("t.csv", "y", **options)


def create_arrays(**options):
    np.savez("a.npz", x=X[ROWS] / 7, y=Y[ROWS])
    return Arrays("a.npz", **options)


def create_image_folder(**options):
    for label in (0, 1):
        Path(f"images/{label}").mkdir(parents=True)
    for index, row in enumerate(ROWS):
        Image.fromarray(X[row].reshape(2, 2)).save(f"images/{Y[row]}/{index}.png")
    return ImageFolder("images", size=2, **options)


def create_data(data_class, x, y, **options):
    if data_class is Arrays:
        return Arrays(x, y, **options)
    return Table(pd.DataFrame(x).add_prefix("x").assign(y=y), "y", **options)


@pytest.mark.parametrize(
    "create",
    [create_table, create_arrays, pytest.param(create_image_folder, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("options", [{"val_size": 0.25}, {"folds": 4, "fold": 1}], ids=str)
def test_duplicates_stay_in_one_split(create, options):
    splits = hash_splits(create(**options)).values()
    assert [len(fingerprints) for fingerprints in splits] == [180, 60, 60]
    assert [len(set(fingerprints)) for fingerprints in splits] == [60, 20, 20]


@pytest.mark.parametrize(
    "create",
    [create_table, create_arrays, pytest.param(create_image_folder, marks=pytest.mark.slow)],
)
def test_training_sample_is_recognized_although_training_has_duplicates(create):
    data = create(val_size=0.25)
    splits = hash_splits(data)
    candidates = np.concatenate([splits["test"], splits["train"][:1]])
    assert mark_new_samples(candidates, data.sample_record).tolist() == [True] * 60 + [False]


@pytest.mark.slow
@pytest.mark.parametrize("data_class", [Table, Arrays])
@pytest.mark.parametrize(
    "options", [{}, {"test_folds": 4, "test_size": 0}, {"val_split": "last"}], ids=str
)
@pytest.mark.parametrize(
    ("negative_count", "positive_count", "repeat_count"),
    [(200, 8, 25), (1960, 10, 4), (16, 3, 4), (300, 1, 2)],
)
def test_oversampled_rows_stay_in_one_split(
    data_class, options, negative_count, positive_count, repeat_count
):
    rng = np.random.default_rng(0)
    positive_rows = np.repeat(negative_count + np.arange(positive_count), repeat_count)
    rows = rng.permutation(np.concatenate([np.arange(negative_count), positive_rows]))
    x = rng.normal(size=(negative_count + positive_count, 4))[rows]
    y = (rows >= negative_count).astype(int)
    splits = hash_splits(create_data(data_class, x, y, **options)).values()
    distinct_counts = [len(set(fingerprints)) for fingerprints in splits]
    assert min(distinct_counts) > 0
    assert sum(distinct_counts) == negative_count + positive_count


@pytest.mark.parametrize("cardinalities", [[60, 2, 2, 4], [2] * 9, [2] * 12], ids=str)
def test_oversampled_rows_of_discrete_features_are_duplicates(cardinalities):
    rng = np.random.default_rng(0)
    samples = np.concatenate([np.arange(450), rng.integers(450, 500, 450)])
    x = rng.integers(cardinalities, size=(500, len(cardinalities)))[samples]
    copies = Arrays(x.astype(float), samples >= 450, test_size=0).splits.copies.numpy()
    has_one_original = pd.Series(copies).groupby(samples).transform("nunique") == 1
    assert has_one_original[x.any(1)].all()  # blank rows are never duplicates


@pytest.mark.parametrize("data_class", [Arrays, Table])
def test_many_repeats_of_a_few_samples_are_duplicates(data_class):
    samples = np.arange(180) % 12
    x = np.random.default_rng(0).normal(size=(12, 6))[samples]
    copies = create_data(data_class, x, samples % 2).splits.copies
    assert set(copies.unique(return_counts=True)[1].tolist()) == {15}


def test_val_split_last_raises_if_all_last_rows_are_duplicates():
    x = np.tile(np.random.default_rng(0).normal(size=(50, 4)), (2, 1))
    with pytest.raises(InputError, match="val_split=stratified"):
        Arrays(x, np.arange(100) % 2, val_split="last").setup("fit")


@pytest.mark.parametrize("cardinality", [2, 5, 12])
def test_rows_that_are_equal_by_chance_are_not_duplicates(cardinality):
    columns = list(np.random.default_rng(0).integers(cardinality, size=(3, 900)))
    assert find_copies(columns, "data") is None


@pytest.mark.slow
@pytest.mark.parametrize("data_class", [Table, Arrays])
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_cross_validation_on_categorical_columns_matches_scikit_learn(data_class, is_one_hot):
    codes = np.random.default_rng(0).choice(4, (800, 3), p=[0.4, 0.3, 0.2, 0.1])
    y = codes.sum(1) % 2  # unpredictable for a combination of categories that is held out whole
    x = np.eye(4)[codes].reshape(800, -1) if is_one_hot else codes.astype(float)
    tree = DecisionTreeClassifier(random_state=0)
    scores = []
    for fold in range(5):
        data = create_data(data_class, x, y, test_size=0, folds=5, fold=fold)
        assert data.splits.copies is None
        train, val, _ = data.samples.values()
        tree.fit(train.x[train.rows], train.y[train.rows])
        scores.append(tree.score(val.x[val.rows], val.y[val.rows]))
    expected = cross_val_score(tree, x, y, cv=StratifiedKFold(5, shuffle=True, random_state=0))
    assert np.mean(scores) == pytest.approx(expected.mean(), abs=0.02)


def test_replicates_at_the_levels_of_a_factor_are_not_duplicates():
    doses = np.arange(200) % 5 + 1.5
    x = doses[:, None] ** np.arange(1, 7)
    assert Arrays(x, np.arange(200) % 2).splits.copies is None


@pytest.mark.parametrize("blank_value", [0.0, -9.5, np.nan])
def test_blank_rows_are_not_duplicates(blank_value):
    x = np.random.default_rng(0).normal(size=(300, 4))
    x[::3] = blank_value
    assert create_data(Table, x, np.arange(300) % 2).splits.copies is None
