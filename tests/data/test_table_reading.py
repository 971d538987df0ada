"""Files as the field's tools and archives write them load with no option but `target`."""

import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from lightning_bio.data import Series, Table
from lightning_bio.errors import InputError
from tests.data.table_support import encode_source, load_unsplit_table

MEASUREMENTS = pd.DataFrame(np.random.default_rng(0).random((30, 3)).round(3), columns=list("abc"))
LABELS = np.arange(30) % 2


def test_file_replaced_with_equal_size_and_mtime_is_read_again():
    for labels in (["cat", "dog"], ["ant", "bee"]):
        MEASUREMENTS.assign(y=labels * 15).to_csv("current.csv", index=False)
        os.utime("current.csv", (1_700_000_000,) * 2)
        assert load_unsplit_table("current.csv", "y").class_names == labels


def test_keel_file_is_detected_and_read():
    header = (
        "@relation example\n@attribute a real [0.0, 1.0]\n@attribute b real[0.0,1.0]\n"
        "@attribute c real\n@attribute Class{0, 1}\n@inputs a, b, c\n@outputs Class\n@data\n"
    )
    expected = MEASUREMENTS.mask(MEASUREMENTS > 0.9)
    rows = expected.assign(y=LABELS).to_csv(header=False, index=False, na_rep="<null>")
    Path("example.dat").write_text(header + rows.replace(",", ", "))

    data = load_unsplit_table("example.dat", "Class")
    pd.testing.assert_frame_equal(data.get_feature_frame("train"), expected)
    assert data.samples["train"].y.tolist() == LABELS.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_features_that_a_file_does_not_list_are_zero(zero_based):
    x = MEASUREMENTS.mask(MEASUREMENTS > 0.6, 0).to_numpy()
    with gzip.open("sparse.gz", "wb") as file:
        dump_svmlight_file(x, 2 * LABELS - 1, file, zero_based=zero_based, comment="example")
    dump_svmlight_file([[0, 0.5]], [1], "new.txt", zero_based=zero_based)

    data = load_unsplit_table("sparse.gz", 0)
    assert data.samples["train"].x.numpy() == pytest.approx(x)
    assert data.class_names == ["-1", "1"]
    assert encode_source(data, "new.txt").tolist() == [[0, 0.5, 0]]


def test_earlier_checkpoint_still_reads_a_libsvm_file_as_text():
    Path("dense.txt").write_text("1 1:5 2:7\n-1 1:6 2:8\n" * 10)
    trained = load_unsplit_table("dense.txt", 0, separator=" ")
    restored = Table("dense.txt", 0, test_size=0, val_size=0, scaling="none")
    restored.load_state_dict({**trained.state_dict(), "split_version": 1})

    assert restored.samples["train"].x.tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]] * 10


def test_stata_value_labels_are_categories():
    sex = pd.Categorical(["female", "male", "male"] * 10, ordered=True)
    expected = MEASUREMENTS.assign(sex=sex)
    expected.assign(y=LABELS).to_stata("survey.dta")

    data = load_unsplit_table("survey.dta", "y")
    pd.testing.assert_frame_equal(data.get_feature_frame("train"), expected)


def test_truncated_stata_file_is_an_error():
    MEASUREMENTS.assign(y=LABELS).to_stata("survey.dta")
    Path("truncated.dta").write_bytes(Path("survey.dta").read_bytes()[:50])
    with pytest.raises(InputError, match="Stata"):
        load_unsplit_table("truncated.dta", "y")


@pytest.mark.slow
@pytest.mark.parametrize("notes", [[["Study", "Example"], ["Version", "Second"]], []])
def test_error_names_the_worksheet_that_has_the_target(notes):
    with pd.ExcelWriter("study.xlsx") as writer:
        pd.DataFrame(notes).to_excel(writer, sheet_name="Notes", header=False, index=False)
        MEASUREMENTS.assign(y=LABELS).to_excel(writer, sheet_name="Samples", index=False)

    with pytest.raises(InputError, match=r"'Samples'.*--data\.sheet"):
        load_unsplit_table("study.xlsx", "y")
    assert load_unsplit_table("study.xlsx", "y", sheet="Samples").feature_names == list("abc")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["prices.csv", "prices.xlsx"])
@pytest.mark.parametrize(
    ("levels", "names"),
    [
        ([["Close", "Open"], ["EX"]], ["Close", "Open"]),
        ([["EX"], ["Close", "Open"]], ["Close", "Open"]),
        ([["Close", "Open"], ["EX", "MP"]], ["Close EX", "Close MP", "Open EX", "Open MP"]),
    ],
)
def test_multilevel_header_gives_names_from_the_levels_that_vary(path, levels, names):
    prices = np.random.default_rng(0).normal(size=(60, len(names)))
    dates = pd.date_range("2023-01-02", periods=60, name="Date")
    frame = pd.DataFrame(
        prices, dates, pd.MultiIndex.from_product(levels, names=["Price", "Ticker"])
    )
    if path.endswith(".csv"):
        frame.to_csv(path)
    else:
        frame.to_excel(path)

    actual = Series(path, names[0])
    expected = Series(pd.DataFrame(prices, dates, names), names[0])
    assert actual.samples["test"].x.numpy() == pytest.approx(expected.samples["test"].x.numpy())
    assert actual.feature_names == names
    assert actual.encoding["time"] == ["Date"]


@pytest.mark.parametrize("has_header", [False, True])
def test_column_with_no_values_is_dropped_with_a_warning(has_header, caplog):
    frame = MEASUREMENTS.assign(b="?", y=LABELS)
    frame.to_csv("steel.data", header=has_header, index=False)

    data = load_unsplit_table("steel.data", -1)
    expected = pytest.approx(MEASUREMENTS[["a", "c"]].to_numpy())
    assert data.samples["train"].x.numpy() == expected
    assert encode_source(data, "steel.data").numpy() == expected
    assert ("'b'" if has_header else "'1'") in caplog.text


def write_car_table():
    """Write a table like UCI's car evaluation data to `car.data`, and return it."""
    levels = [["2", "3", "4", "5more"], ["2", "4", "more"], ["low", "high"]]
    frame = pd.concat([pd.MultiIndex.from_product(levels).to_frame()] * 2)
    frame.to_csv("car.data", header=False, index=False)
    return frame


def test_recurring_word_among_few_numbers_is_a_category():
    frame = write_car_table()
    data = load_unsplit_table("car.data", -1)
    assert data.get_feature_frame("train").to_numpy().tolist() == frame[[0, 1]].to_numpy().tolist()


def test_word_that_occurs_once_among_numbers_is_an_error():
    write_car_table()
    with Path("car.data").open("a") as file:
        file.write("3x,2,low\n")
    with pytest.raises(InputError, match=r"column '0'.*data\.categorical"):
        load_unsplit_table("car.data", -1)
