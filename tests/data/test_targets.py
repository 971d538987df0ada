"""Task inference, class weights and the positive class; groups and augmentation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_bio.data import Arrays, Digits, ImageFolder, Table
from lightning_bio.errors import InputError
from tests.data.table_support import get_stage_tensors, write_csv
from tests.support import write_images

RNG = np.random.default_rng(0)
CLASS_TARGETS = {
    "two numbers": RNG.choice([2, 4], 200),
    "few codes": RNG.choice([1, 2, 3, 5, 6, 7], 200),
    "many balanced codes": np.arange(1000) % 100,
}
REGRESSION_TARGETS = {
    "floats": RNG.normal(size=200),
    "rarely repeated integers": RNG.integers(25, 346, 442),
    "bell-shaped integers": RNG.binomial(120, 0.5, 4000),
}
AMBIGUOUS_TARGETS = {
    "ratings": RNG.integers(3, 9, 300),
    "few fractions": RNG.choice([0.5, 1, 1.5, 2, 2.5], 300),
    "counts": RNG.geometric(0.15, 3000),
}


def create_table(y, **options):
    x = np.random.default_rng(1).normal(size=(len(y), 2))
    return Table(write_csv(pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y})), "y", **options)


def create_arrays(y):
    np.savez("set.npz", x=np.random.default_rng(1).normal(size=(len(y), 2)), y=y)
    return Arrays("set.npz")


@pytest.mark.slow
@pytest.mark.parametrize("create_data", [create_table, create_arrays])
class TestTaskInference:
    @pytest.mark.parametrize("name", CLASS_TARGETS)
    def test_class_codes_give_classification(self, create_data, name):
        assert create_data(CLASS_TARGETS[name]).target_summary["kind"] == "classification"

    @pytest.mark.parametrize("name", REGRESSION_TARGETS)
    def test_measurements_give_regression(self, create_data, name):
        assert create_data(REGRESSION_TARGETS[name]).target_summary["kind"] == "regression"

    @pytest.mark.parametrize("name", AMBIGUOUS_TARGETS)
    def test_ambiguous_target_is_an_error(self, create_data, name):
        with pytest.raises(InputError, match=r"--data\.task"):
            create_data(AMBIGUOUS_TARGETS[name]).setup("fit")


def test_row_without_a_regression_target_is_dropped():
    data = create_table([*REGRESSION_TARGETS["floats"][:99], None])
    assert sum(map(len, data.samples.values())) == 99


def test_regression_target_is_standardised_by_the_training_rows():
    data = create_table(50 + 9 * REGRESSION_TARGETS["floats"])
    _, train_y = get_stage_tensors(data)["train"]
    assert data.target_summary["mean"] == pytest.approx([train_y.mean().item()])


def test_text_in_a_regression_target_is_an_error():
    with pytest.raises(InputError, match=r"row 51 .*'3o'"):
        create_table([*REGRESSION_TARGETS["floats"][:49], "3o"]).setup("fit")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("majority", "minority", "positive", "expected"),
    [
        (1, 0, "auto", "1"),
        ("yes", "no", "auto", "yes"),
        ("sick", "healthy", "auto", "sick"),
        ("valid", "fraud", "auto", "fraud"),
        ("cancer", "not cancer", "auto", "cancer"),
        ("HIV+", "HIV-", "auto", "HIV+"),
        ("valid", "fraud", None, "valid"),
        (1, 0, 0, "0"),
        ("yes", "no", False, "no"),
    ],
)
def test_positive_class_follows_the_option_the_labels_or_the_counts(
    majority, minority, positive, expected
):
    data = create_table([majority] * 70 + [minority] * 30, positive=positive)
    index = data.target_summary["positive"]
    assert data.class_names[index] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_weights", "expected"),
    [("auto", [1, 1, 5]), ("balanced", [1, 2, 20]), ("none", None), ({"B": 3}, [1, 3, 1])],
)
def test_class_weights_follow_the_option(class_weights, expected):
    y = ["A"] * 200 + ["B"] * 100 + ["C"] * 10
    data = create_table(y, class_weights=class_weights, val_size=0, test_size=0)
    assert data.target_summary["weights"] == expected


@pytest.mark.slow
def test_unlabelled_samples_do_not_affect_class_weights():
    class HalfLabelledDigits(Digits):
        def load(self):
            splits = super().load()
            is_labelled = torch.arange(len(splits.train_y)) % 2 == 0
            return replace(splits, train_y=splits.train_y.where(is_labelled, -100))

    assert HalfLabelledDigits().target_summary["weights"] is None


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"val_split": "last"}, {"folds": 3, "fold": 1}])
@pytest.mark.parametrize("data_class", [Table, Arrays])
def test_each_group_is_in_exactly_one_stage(data_class, options):
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(40), 5)
    x = np.stack([patients + 0.25, rng.normal(size=200)], 1)  # feature 0 identifies the group
    y = rng.normal(size=200)
    if data_class is Table:
        names = [f"P{patient}" for patient in patients]
        frame = pd.DataFrame({"patient": names, "a": x[:, 0], "b": x[:, 1], "y": y})
        data = Table(write_csv(frame), "y", group="patient", scaling="none", **options)
    else:
        np.savez("set.npz", x=x, y=y, groups=patients)
        data = Arrays("set.npz", **options)
    group_counts = [len(inputs[:, 0].unique()) for inputs, _ in get_stage_tensors(data).values()]

    assert data.input_shape == (2,)
    assert all(group_counts)
    assert sum(group_counts) == 40


def test_images_are_grouped_by_a_regex_on_their_paths(tmp_path):
    write_images(tmp_path / "images", 20)
    splits = ImageFolder("images", group=r"\d(?=\.png)").splits
    train_groups = {path[-5] for path in splits.train_x.paths}
    test_groups = {path[-5] for path in splits.test_x.paths}

    assert len(train_groups) == 8
    assert len(test_groups) == 2
    assert train_groups.isdisjoint(test_groups)


def get_first_inputs(loader):
    return next(iter(loader))[0]


@pytest.mark.slow
class TestAugmentation:
    def test_each_training_sample_is_transformed_independently_before_scaling(self):
        plain = Digits(scaling="feature")
        augmented = Digits(scaling="feature", augment=["RandomHorizontalFlip"])

        def unscale_inputs(x):
            return x * plain.scaler.deviation + plain.scaler.mean

        original = unscale_inputs(get_first_inputs(plain.train_dataloader()))
        actual = unscale_inputs(get_first_inputs(augmented.train_dataloader()))
        is_unchanged = (actual - original).abs().flatten(1).amax(1) < 1e-4
        is_flipped = (actual - original.flip(3)).abs().flatten(1).amax(1) < 1e-4

        assert (is_unchanged ^ is_flipped).all()
        assert 4 < is_flipped.sum() < 28

    def test_validation_samples_are_not_transformed(self):
        plain = Digits(scaling="feature")
        augmented = Digits(scaling="feature", augment=["RandomHorizontalFlip"])
        expected = get_first_inputs(plain.val_dataloader())
        assert torch.equal(get_first_inputs(augmented.val_dataloader()), expected)

    @pytest.mark.parametrize(
        ("transform", "pattern"),
        [
            ("Flip", "Flip"),
            ({"RandomCrop": {"size": 4}}, "shape"),
            ("RandomRotation", "degrees"),
        ],
    )
    def test_unusable_transform_is_an_error(self, transform, pattern):
        with pytest.raises(InputError, match=pattern):
            Digits(augment=[transform]).setup("fit")

    def test_transform_that_clips_the_features_is_an_error(self):
        with pytest.raises(InputError, match="clip"):
            create_table([0, 1] * 20, augment=["GaussianNoise"]).setup("fit")
        create_table([0, 1] * 20, augment=[{"GaussianNoise": {"clip": False}}]).setup("fit")
