"""`Table.get_feature_frame` returns the original columns for the rows of each stage."""

import numpy as np
import pandas as pd
import pytest

from lightning_bio.data import Table


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"test_folds": 3, "test_fold": 1}])
@pytest.mark.parametrize("stage", ["train", "val", "test"])
def test_feature_frame_holds_unencoded_columns_in_sample_order(stage, options):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "row": np.arange(60),
            "weight": np.where(rng.random(60) < 0.2, np.nan, rng.normal(70, 9, 60)),
            "colour": pd.array(rng.choice(["red", "green", None], 60), dtype="str"),
            "clinic": rng.choice([10, 20, 30], 60),
            "note": "unused",
            "patient": np.arange(60) // 2,
            "outcome": rng.permutation(60) / 4,
        }
    )
    data = Table(frame, "outcome", categorical="clinic", ignore="note", group="patient", **options)

    samples = data.samples[stage]
    outcomes = samples.y[samples.rows, 0].tolist()
    expected = frame.set_index("outcome").loc[outcomes, ["weight", "colour", "clinic"]]
    pd.testing.assert_frame_equal(data.get_feature_frame(stage), expected.reset_index(drop=True))


def test_booleans_and_integer_categories_keep_their_types():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "smoker": rng.random(60) < 0.5,
            "stage": pd.Categorical(rng.choice([1, 2, 3], 60)),
            "outcome": rng.permutation(60) / 4,
        }
    )
    data = Table(frame, "outcome")

    samples = data.samples["train"]
    expected = frame.set_index("outcome").loc[samples.y[samples.rows, 0].tolist()]
    pd.testing.assert_frame_equal(data.get_feature_frame("train"), expected.reset_index(drop=True))
    assert sum(name.startswith("stage") for name in data.feature_names) == 3
