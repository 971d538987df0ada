"""Parsing delimited text in its common variants, and preprocessing a table's columns."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from lightning_bio.data import Table
from lightning_bio.data.tables.columns import Rows
from lightning_bio.data.tables.features import encode_features
from lightning_bio.data.tables.sheet import Sheet
from lightning_bio.errors import InputError
from tests.data.table_support import (
    assert_same_samples,
    assert_same_table,
    encode_source,
    get_stage_tensors,
    write_csv,
    write_text,
)
from tests.support import create_fruit_table

FRUIT = create_fruit_table()
PLAIN_CSV = FRUIT.to_csv(index=False)
LINES = PLAIN_CSV.splitlines()
TAB_SEPARATED = FRUIT.to_csv(sep="\t", index=False, na_rep="?")
SPACE_SEPARATED = FRUIT.to_csv(sep=" ", index=False, na_rep="nan")
R_OPTIONS = {"sep": " ", "index_label": False, "na_rep": "NA"}
VARIANTS = {
    "semicolons and decimal commas": FRUIT.to_csv(sep=";", decimal=",", index=False),
    "tabs": FRUIT.to_csv(sep="\t", index=False),
    "byte-order mark and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "empty rows": "\n".join([*LINES[:5], "", ",,,", *LINES[5:], ",,,", ""]),
    "title": "Harvest, 2024\n\n" + PLAIN_CSV,
    "padded title": "Harvest,,,\n,,,\n" + PLAIN_CSV,
    "Excel's separator line": "sep=;\n" + FRUIT.to_csv(sep=";", index=False),
    "padded cells": PLAIN_CSV.replace(",", " , "),
    "case": PLAIN_CSV.replace("kind", "KIND").replace("pear", "Pear", 3).replace("red", "RED", 2),
    "trailing separators": PLAIN_CSV.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in LINES),
    "spaces": FRUIT.to_csv(sep=" ", index=False, na_rep="?"),
    "aligned with spaces": FRUIT.to_string(index=False),
    "aligned with tabs": TAB_SEPARATED.replace("\tred", "\t\tred", 3),
    "NumPy's header": "# Picked and weighed in the autumn\n# " + SPACE_SEPARATED,
    "R's write.table": FRUIT.rename(str).to_csv(quoting=2, **R_OPTIONS),
    "R's row names": FRUIT.rename("tree, {}".format).to_csv(**R_OPTIONS),
    "R's tabs": FRUIT.to_csv(sep="\t", index_label=False),
    "single quotes": FRUIT.to_csv(index=False, quotechar="'", quoting=2),
    "index column": FRUIT.to_csv(),
    "question marks": FRUIT.to_csv(index=False, na_rep="?"),
    "currency": FRUIT.assign(grams=FRUIT.grams.map("${:,}".format)).to_csv(index=False),
}
WITH_UNITS = FRUIT.assign(note=[f"{index / 8} kg" for index in range(120)])
# The text of a file, the options, and a pattern for what the error must name.
INVALID_FILES = {
    "unknown target": (PLAIN_CSV, {"target": "sort"}, "'sort'.*grams"),
    "continuous classes": (PLAIN_CSV, {"target": "width", "task": "classification"}, "'width'.*89"),
    "no features": (PLAIN_CSV, {"ignore": ["grams", "width", "colour"]}, "no column left"),
    "text among numbers": (PLAIN_CSV + "12 kg,1,red,pear\n", {}, "row 122 .*'12 kg'"),
    "infinity": (PLAIN_CSV + "1,inf,red,pear\n", {}, "row 122 .*'inf'"),
    "long row": (PLAIN_CSV + "1,2,red,pear,extra\n", {}, "line 122"),
    "short row": ("a b kind\n" + "1 2 x\n3 4 y\n" * 9 + "5 y\n", {}, "line 20 .* 3 cells"),
    "summary row": (PLAIN_CSV + "Total,300,,\n", {}, "row 122 .*summary.*'Total'"),
    "duplicate name": (PLAIN_CSV.replace("width", "Grams"), {}, "two columns .*'grams'"),
    "numbers with units": (WITH_UNITS.to_csv(), {}, "'note'.* 120 "),
    "ambiguous decimal": ("a;kind\n" + "1.200;x\n950;y\n" * 9, {}, r"1\.200.*data\.decimal"),
    "ambiguous text header": ("a,b\n" + "x,p\ny,q\n" * 9, {"target": -1}, r"data\.header"),
    "corrupt first row": (
        "3,1,#DIV/0!,2,0\n" + "3,1,4,2,0\n5,1,2,2,1\n" * 9,
        {"target": -1},
        r"data\.header",
    ),
    "empty file": ("", {}, "empty"),
    "only a header": ("a,kind\n", {}, "no rows"),
}
# Three training rows, and two validation rows with an outlier, a new category and missing values.
SMALL_CSV = "n,c,y\n1,a,p\n3,b,q\n,a,p\n100,new,q\n,,p"
SMALL_OPTIONS = {"test_size": 0, "val_size": 2, "val_split": "last"}


@pytest.fixture(scope="module")
def plain_table(tmp_path_factory):
    data = Table(write_text(PLAIN_CSV, tmp_path_factory.mktemp("plain") / "plain.csv"), "kind")
    data.setup("fit")
    return data


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_text_variant_equals_plain_csv(variant, plain_table):
    assert_same_table(Table(write_text(VARIANTS[variant]), "kind"), plain_table)


@pytest.mark.slow
def test_excel_table_at_an_offset_equals_plain_csv(plain_table):
    FRUIT.to_excel("fruit.xlsx", engine="openpyxl", index=False, startrow=2, startcol=1)
    assert_same_samples(Table("fruit.xlsx", "kind"), plain_table)


def test_parquet_equals_plain_csv(plain_table):
    FRUIT.to_parquet("fruit.parquet")
    assert_same_samples(Table("fruit.parquet", 3), plain_table)


@pytest.mark.parametrize("has_header", [False, True])
def test_header_is_detected_if_the_target_is_a_position(has_header, plain_table):
    assert_same_samples(Table(write_csv(FRUIT, header=has_header), -1), plain_table)


def test_means_and_categories_come_from_the_training_rows():
    data = Table(write_text(SMALL_CSV), "y", scaling="none", **SMALL_OPTIONS)
    stages = get_stage_tensors(data)

    assert data.feature_names == ["n", "c=a", "c=b"]
    assert stages["train"][0].tolist() == [[1, 1, 0], [3, 0, 1], [2, 1, 0]]
    assert_close(stages["val"][0], torch.tensor([[100, 2 / 3, 1 / 3], [2, 2 / 3, 1 / 3]]))


def test_scaling_comes_from_the_training_rows():
    val_x, _ = get_stage_tensors(Table(write_text(SMALL_CSV), "y", **SMALL_OPTIONS))["val"]
    assert val_x[0, 0].item() == pytest.approx((100 - 2) / np.std([1, 3, 2]))


def test_folds_are_stratified_and_partition_the_training_rows():
    path = write_text(PLAIN_CSV)
    folds = [Table(path, "kind", folds=4, fold=fold).samples["val"] for fold in range(4)]

    assert sorted(torch.cat([fold.rows for fold in folds]).tolist()) == list(range(96))
    assert all(abs(fold.y[fold.rows].bincount() - 8).max() <= 1 for fold in folds)


def test_labels_keep_their_leading_zeros():
    data = Table(write_text("x,y\n" + "1.5,007\n2.5,10\n3.5,9.0\n4.5,\n" * 5), "y")
    data.setup("fit")
    assert data.class_names == ["007", "9", "10"]


def test_unlabelled_rows_are_counted_in_a_warning(caplog):
    Table(write_text("x,outcome\n" + "1.5,a\n2.5,b\n3.5,c\n4.5,\n" * 5), "outcome").setup("fit")
    assert "5 rows have no 'outcome'" in caplog.text


def test_category_code_matches_without_its_leading_zeros():
    data = Table(write_text("code,y\n" + "007,a\n012,b\n" * 9), "y", categorical="code")
    data.setup("fit")
    assert encode_source(data, write_text("code\n12\n7\n", "new.csv")).tolist() == [[0, 1], [1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_is_an_error_that_names_the_cause(case):
    text, options, pattern = INVALID_FILES[case]
    with pytest.raises(InputError, match=pattern):
        Table(write_text(text), **{"target": "kind", **options}).setup("fit")


def test_cp1252_file_needs_the_encoding_option():
    path = write_text(PLAIN_CSV.replace("red", "ré"), encoding="cp1252")
    with pytest.raises(InputError, match=r"data\.encoding"):
        Table(path, "kind").setup("fit")

    data = Table(path, "kind", encoding="cp1252")
    data.setup("fit")
    assert "colour=ré" in data.feature_names


def test_pickle_is_not_loaded():
    FRUIT.to_pickle("fruit.pkl")
    with pytest.raises(InputError, match=r"fruit\.pkl.*utf-8"):
        Table("fruit.pkl", "kind").setup("fit")


def test_too_many_features_are_an_error():
    column = {"name": "code", "categories": list(map(str, range(1000))), "shares": [1e-3] * 1000}
    rows = Rows.from_sheet(Sheet(pd.DataFrame({"code": ["0"]})))
    with pytest.raises(InputError, match=r"51,000 features.*50,000"):
        encode_features(rows, [column] * 51)


@pytest.mark.parametrize(
    ("name", "target", "row_count", "feature_count", "class_count", "min_accuracy"),
    [
        ("iris.data", -1, 150, 4, 3, 0.85),
        ("wdbc.data", 1, 569, 30, 2, 0.94),
        ("ionosphere.data", -1, 351, 34, 2, 0.84),
        ("processed.cleveland.data", -1, 303, 13, 5, 0.5),
    ],
)
def test_uci_table_reaches_its_usual_accuracy_in_cross_validation(
    cli, find_real_data, name, target, row_count, feature_count, class_count, min_accuracy
):
    data = Table(find_real_data(f"uci/{name}"), target)
    assert sum(map(len, data.samples.values())) == row_count
    assert data.input_shape == (feature_count,)
    assert data.num_classes == class_count

    runs = cli.run(
        "sweep --model MLP --model.lr=0.02 --sweep.folds=3 --data Table",
        f"--data.target={target} --data.path",
        data.path,
    )
    assert [run["params"]["data.fold"] for run in runs] == [0, 1, 2]
    assert np.mean([run["metrics"]["val/accuracy"] for run in runs]) > min_accuracy
