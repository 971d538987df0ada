"""Planning a comparison: its splits, its units of evidence, and the input that it rejects."""

import numpy as np
import pytest
import torch

from lightning_bio.data import Digits, Series, Table
from lightning_bio.data.base import compute_evidence
from lightning_bio.errors import InputError
from lightning_bio.metrics import Evidence
from tests.compare.support import build_plan, create_noise_frame, create_product_frame

REGRESSORS = ["sklearn.dummy.DummyRegressor", "sklearn.linear_model.LinearRegression"]
CLASSIFIERS = ["sklearn.dummy.DummyClassifier", "sklearn.naive_bayes.GaussianNB"]


def list_fold_rows(data_class):
    """Return the (train, val, test) rows of each of four test folds of a `data_class` instance."""
    frame = create_product_frame(is_regression=True)
    folds = []
    for fold in range(4):
        data = data_class(frame, "y", test_size=0, test_folds=4, test_fold=fold)
        folds.append([samples.rows for samples in data.samples.values()])
    return folds


@pytest.mark.parametrize("data_class", [Table, Series])
def test_stages_of_each_fold_are_disjoint(data_class):
    for stage_rows in list_fold_rows(data_class):
        rows = torch.cat(stage_rows)
        assert len(rows.unique()) == len(rows)


@pytest.mark.parametrize(("data_class", "expected_count"), [(Table, 150), (Series, 120)])
def test_test_folds_are_disjoint(data_class, expected_count):
    rows = torch.cat([test for _, _, test in list_fold_rows(data_class)])
    assert len(rows.unique()) == len(rows) == expected_count


def test_series_folds_are_in_time_order():
    for train, val, test in list_fold_rows(Series):
        assert train.max() < val.min()
        assert val.max() < test.min()


def test_evidence_counts_groups_and_rarest_class():
    frame = create_noise_frame(120).assign(patient=np.arange(120) // 6, y=np.arange(120) < 20)
    evidence = compute_evidence(Table(frame, "y", group="patient", test_size=0))
    assert evidence == Evidence(120, unit_count=20, rarest_class_unit_count=4, class_count=2)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "expected_count"), [(None, 15), ("hospital", 5)])
def test_repeated_test_folds_share_test_set_id(group, expected_count):
    frame = create_product_frame(is_regression=True).assign(hospital=np.arange(150) % 5)
    plan = build_plan(Table(frame, "y", group=group), REGRESSORS, repeats=3)
    assert len(set(plan.test_set_ids.values())) == expected_count


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"models": ["MLP"]}, "compare.models", id="one model"),
        pytest.param({"models": ["MLP", "Unknown"]}, "compare.models.*Unknown", id="unknown model"),
        pytest.param({"models": REGRESSORS}, "DummyRegressor.*classification", id="regressor"),
        pytest.param({"metric": "rmse"}, "compare.metric.*rmse", id="metric of other task"),
        pytest.param(
            {"models": CLASSIFIERS, "space": {"model.widht": [1, 2]}},
            "compare.space.*model.widht",
            id="unknown option",
        ),
    ],
)
def test_invalid_options_are_rejected(options, expected):
    with pytest.raises(InputError, match=expected):
        build_plan(Table(create_product_frame(), "y"), **options)


@pytest.mark.slow
def test_fold_without_rare_class_is_rejected():
    frame = create_noise_frame().assign(y=np.arange(100) < 4)
    data = Table(frame, "y", class_weights="balanced")
    with pytest.raises(InputError, match=r"compare\.folds"):
        build_plan(data, CLASSIFIERS, folds=6)


@pytest.mark.slow
def test_model_limit_counts_every_level():
    # Each level has 20,000 models.
    with pytest.raises(InputError, match="100,000"):
        build_plan(Digits(), ["MLP", "DENN"], repeats=200, trials=10, noise=list(range(30)))
