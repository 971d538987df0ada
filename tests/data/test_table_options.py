"""`na_values` and `transpose` give the samples of the same table in its plain form."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch.testing import assert_close

import lightning_bio
from lightning_bio.data import Series, Table
from lightning_bio.errors import InputError
from tests.data.table_support import assert_same_table, encode_source
from tests.support import create_fruit_table

SAMPLES = create_fruit_table().rename(index="tree {}".format)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "na_values"),
    [("-200", -200), ("-200.0", [-200]), ("n.d.", ["n.d.", 999]), ("0", {"width": 0})],
)
def test_missing_value_code_applies_in_training_and_prediction(code, na_values):
    create_fruit_table().to_csv("coded.csv", index=False, na_rep=code)
    actual = Table("coded.csv", "kind", na_values=na_values)
    expected = Table(create_fruit_table(), "kind")

    assert_same_table(actual, expected)
    for source in ("coded.csv", pd.read_csv("coded.csv").drop(columns="kind")):
        assert_close(encode_source(actual, source), encode_source(expected, create_fruit_table()))


def test_missing_value_code_matches_targets_categories_and_decimal_commas():
    Path("coded.csv").write_text("x;c;y\n" + "1,5;a;1,5\n-200,0;-200;2,5\n3,5;b;-200,0\n" * 5)
    data = Table("coded.csv", "y", na_values=-200, task="regression", test_size=0, val_size=0)

    expected = pd.DataFrame({"x": [1.5, np.nan] * 5, "c": pd.array(["a", None] * 5, "str")})
    pd.testing.assert_frame_equal(data.get_feature_frame("train"), expected)


def test_code_for_one_column_does_not_affect_the_others():
    frame = pd.DataFrame({"births": [0, 2] * 5, "glucose": [0, 90] * 5, "y": [0, 1] * 5})
    data = Table(frame, "y", na_values={"glucose": 0}, test_size=0, val_size=0)

    assert data.get_feature_frame("train").isna().sum().to_dict() == {"births": 0, "glucose": 5}


def test_code_for_an_unknown_column_is_an_error():
    with pytest.raises(InputError, match="'insulin'"):
        Table(create_fruit_table(), "kind", na_values={"insulin": 0}).setup("fit")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "write"),
    [
        ("wide.csv", lambda frame, path: frame.to_csv(path)),
        ("wide.csv", lambda frame, path: frame.to_csv(path, header=False)),
        ("wide.csv", lambda frame, path: Path(path).write_text("Harvest\n\n" + frame.to_csv())),
        (
            "wide.txt",
            lambda frame, path: frame.to_csv(path, sep=" ", index_label=False, na_rep="NA"),
        ),
        ("wide.xlsx", lambda frame, path: frame.to_excel(path)),
        ("wide.parquet", lambda frame, path: frame.astype(str).to_parquet(path)),
    ],
    ids=["csv", "no sample names", "title", "R", "excel", "parquet"],
)
def test_transposed_file_equals_the_plain_table(path, write):
    write(SAMPLES.T, path)
    actual = Table(path, "kind", transpose=True)
    expected = Table(create_fruit_table(), "kind")

    assert_same_table(actual, expected)
    assert_close(encode_source(actual, path), encode_source(expected, create_fruit_table()))


@pytest.mark.slow
@pytest.mark.parametrize("frame", [SAMPLES.T, SAMPLES.T.reset_index()], ids=["index", "column"])
def test_transposed_frame_equals_the_plain_table_and_reads_either_orientation(frame):
    actual = Table(frame, "kind", transpose=True)
    expected = Table(create_fruit_table(), "kind")

    assert_same_table(actual, expected)
    for source in (frame, create_fruit_table()):
        assert encode_source(actual, source).equal(encode_source(expected, create_fruit_table()))


def test_model_of_a_transposed_frame_predicts_as_that_of_the_plain_table(client):
    plain = create_fruit_table()
    options = {"trainer": {"max_epochs": 1}}
    model = lightning_bio.fit("MLP", Table(SAMPLES.T, "kind", transpose=True), **options).model
    expected = lightning_bio.fit("MLP", Table(plain, "kind"), **options).model.predict(plain)

    for source in (SAMPLES.T, plain):
        assert model.predict(source).to_numpy().tolist() == expected.to_numpy().tolist()


def test_ragged_line_of_a_transposed_file_is_an_error():
    Path("wide.csv").write_text("a,1,2,3,4\nb,1,2,3\nc,5,6,7,8\ny,p,q,p,q\n")
    with pytest.raises(InputError, match="line 2 "):
        Table("wide.csv", "y", transpose=True).setup("fit")


def test_series_accepts_transpose_and_na_values(cli):
    level = np.where(np.arange(80) % 9 == 4, np.nan, np.sin(np.arange(80)))
    frame = pd.DataFrame({"level": level}, pd.date_range("2024-01-01", periods=80, name="day"))
    frame[::-1].T.to_csv("wide.csv", na_rep="-200")

    actual = Series("wide.csv", "level", transpose=True, na_values=-200)
    assert_same_table(actual, Series(frame, "level"))
    (run,) = cli.run(
        "fit --model MLP --trainer.max_epochs=1 --data Series --data.path=wide.csv",
        "--data.target=level --data.transpose=true --data.na_values=-200",
    )
    assert run["metrics"]["last_value/val/rmse"] < 2
