"""Reading compressed text, ARFF, MATLAB, Parquet and workbook files."""

import gzip
import zipfile
from decimal import Decimal
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
import torch
from scipy import io, sparse

from lightning_bio.data import Arrays, array_files
from lightning_bio.errors import InputError
from tests.data.table_support import (
    encode_source,
    get_features,
    get_labels,
    load_unsplit_table,
    write_csv,
    write_text,
)

X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32).astype(float)
Y = np.arange(12) % 2
LABELS = ["0", "1"] * 6
FRAME = pd.DataFrame(X, columns=list("abc")).assign(y=Y)
ARFF_TEXT = """% A comment, with commas
@RELATION\t'a b'
@ATTRIBUTE\t'leaf size'\tINTEGER
@attribute code {1, 2}
@attribute day date "yyyy-MM-dd"
@attribute class{'no, never', yes}
@DATA
1.5, 2, 2024-03-01, 'no, never'
% another
{0 4, 2 2024-03-01, 3 yes}
{1 2, 2 2024-03-01}
?,1,2024-03-01,yes
"""


def assert_contents(data, features=X, labels=LABELS):
    assert get_features(data) == features.tolist()
    assert get_labels(data) == labels


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip", "tar.gz"])
def test_compressed_csv_is_read(suffix):
    assert_contents(load_unsplit_table(write_csv(FRAME, f"table.csv.{suffix}")))


def test_zstandard_csv_is_read():
    with pyarrow.output_stream("table.csv.zst") as file:
        file.write(FRAME.to_csv(index=False).encode())
    assert_contents(load_unsplit_table("table.csv.zst"))


def test_truncated_archive_is_an_error():
    Path("truncated.csv.gz").write_bytes(gzip.compress(FRAME.to_csv().encode())[:200])
    with pytest.raises(InputError, match=r"truncated\.csv\.gz.*ended"):
        load_unsplit_table("truncated.csv.gz")


def test_archive_of_several_files_is_an_error_that_lists_them():
    with zipfile.ZipFile("two.zip", "w") as archive:
        for name in ("a.csv", "b.csv", "__MACOSX/._a.csv"):
            archive.writestr(name, "")
    with pytest.raises(InputError, match=r"\b2\b.*a\.csv, b\.csv"):
        load_unsplit_table("two.zip")


def test_archive_above_the_size_limit_is_an_error(monkeypatch):
    monkeypatch.setattr(array_files, "MAX_DECOMPRESSED_BYTES", 100)
    with pytest.raises(InputError, match="100 bytes"):
        load_unsplit_table(write_csv(FRAME, "large.csv.xz"))


def test_compressed_arff_with_sparse_rows_and_quotes_is_read():
    Path("table.arff.gz").write_bytes(gzip.compress(ARFF_TEXT.encode()))
    data = load_unsplit_table("table.arff.gz", "class", ignore="day")

    mean = pytest.approx(5.5 / 3)
    assert data.feature_names == ["leaf size", "code=1", "code=2"]
    assert get_features(data) == [[1.5, 0, 1], [4, 1, 0], [0, 0, 1], [mean, 1, 0]]
    assert get_labels(data) == ["no, never", "yes"] * 2


def test_undeclared_nominal_value_in_arff_is_an_error():
    with pytest.raises(InputError, match="ARFF: Data value 3"):
        load_unsplit_table(write_text(ARFF_TEXT + "1,3,2024-03-01,yes\n", "table.arff"))


@pytest.fixture
def arff_with_null_categories():
    header = "@relation r\n@attribute k {NA,K}\n@attribute y {null,wt}\n@data\n"
    return load_unsplit_table(write_text(header + "NA,null\nK,wt\n?,null\nK,?\n" * 3, "table.arff"))


def test_only_a_question_mark_is_missing_in_arff(arff_with_null_categories):
    data = arff_with_null_categories
    assert data.feature_names == ["k=?", "k=NA", "k=K"]
    assert get_features(data)[:3] == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert get_labels(data) == ["null", "wt", "null"] * 3


def test_trained_category_in_a_csv_is_not_parsed_as_missing(arff_with_null_categories):
    data = arff_with_null_categories
    data.path = Path(write_text("k,y\nNA,null\nK,wt\n,null\n"))
    rows, classes = data.read_test_samples()

    assert data.encode(rows).tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert classes.tolist() == [0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        {"data": np.column_stack([X, Y])},
        {"y": Y[:, None], "X": X, "note": "made up", "classes": 2},
        {"fea": X.T, "gnd": Y},
        {"X": sparse.csc_array(X), "y": Y},
        {"set": {"X": X, "y": Y.astype(str).astype(object), "names": ["u", "v", "w"]}},
        {"u": X[:, 0], "v": X[:, 1], "w": X[:, 2], "y": Y},
    ],
    ids=["one matrix", "labels first", "transposed", "sparse", "struct", "vectors"],
)
def test_matlab_variables_are_joined(variables):
    io.savemat("table.mat", variables, do_compression=True)
    assert_contents(load_unsplit_table("table.mat"))


def test_matlab_one_hot_labels_become_one_column():
    io.savemat("table.mat", {"targets": np.eye(2)[Y].T, "inputs": X.T})
    assert_contents(load_unsplit_table("table.mat"), labels=["1", "2"] * 6)


def test_matlab_version_7_3_is_read():
    with h5py.File("table.mat", "w", userblock_size=512) as file:
        for name, array in {"X": X, "y": Y[:, None].astype(float)}.items():
            file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("double")
    with Path("table.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_contents(load_unsplit_table("table.mat", "y"))


def test_matlab_images_with_a_test_set_are_read_by_arrays_and_not_by_table():
    images = np.random.default_rng(0).integers(256, size=(5, 6, 3, 12), dtype=np.uint8)
    test_images = images[..., :2]
    io.savemat("images.mat", {"Xtrain": images, "ytrain": Y, "Xtest": test_images, "ytest": Y[:2]})

    expected = torch.from_numpy(test_images).permute(3, 2, 0, 1) / 255
    assert torch.equal(Arrays("images.mat").samples["test"].x, expected)
    with pytest.raises(InputError, match="--data Arrays"):
        load_unsplit_table("images.mat")


def test_parquet_decimals_are_numbers():
    prices = [Decimal(index) / 4 for index in range(12)]
    pd.DataFrame({"price": prices, "y": Y}).to_parquet("table.parquet")
    assert get_features(load_unsplit_table("table.parquet")) == [[float(price)] for price in prices]


@pytest.mark.slow
@pytest.mark.parametrize("index", ["y", "a", ["a", "y"]])
def test_named_parquet_index_is_a_column(index):
    FRAME.set_index(index).to_parquet("table.parquet")
    assert_contents(load_unsplit_table("table.parquet", "y"))


@pytest.mark.parametrize("cells", [list(X), [{"k": 1}] * 12], ids=["lists", "structs"])
def test_nested_parquet_column_is_an_error_unless_ignored(cells):
    FRAME.assign(nested=cells).to_parquet("table.parquet")
    with pytest.raises(InputError, match=r"'nested'.*data\.ignore"):
        load_unsplit_table("table.parquet", "y")
    assert_contents(load_unsplit_table("table.parquet", "y", ignore="nested"))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_durations_are_seconds(suffix):
    seconds = np.arange(12) ** 2 / 4
    frame = pd.DataFrame({"duration": pd.to_timedelta(seconds, "s"), "y": Y})
    getattr(frame, f"to_{suffix}")(f"table.{suffix}")
    assert get_features(load_unsplit_table(f"table.{suffix}")) == seconds[:, None].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "shape", "first_values", "class_names"),
    [
        ("abalone.csv", 0, (4177, 8), [0.455, 0.365], "F I M"),
        ("auto_imports.csv", 3, (201, 74), [3, 122], "diesel gas"),
        ("diabetes.arff", "class", (768, 8), [6, 148], "tested_negative tested_positive"),
        ("ecoli.data", -1, (336, 7), [0.49, 0.29], "cp im imL imS imU om omL pp"),
        ("german.csv", -1, (1000, 61), [1, 0], "1 2"),
        ("glass.csv", -1, (214, 9), [1.52101, 13.64], "1 2 3 5 6 7"),
        ("horse-colic.data", 23, (300, 27), [2, 1], "1 2"),
        ("ionosphere.mat", "label", (351, 34), [1, 0], "0 1"),
        ("mammography.csv", -1, (11183, 6), [0.23001961, 5.0725783], "-1 1"),
        ("pima-indians-diabetes.csv", -1, (768, 8), [6, 148], "0 1"),
    ],
)
def test_real_table_is_read_alike_for_training_and_testing(
    find_real_data, name, target, shape, first_values, class_names
):
    data = load_unsplit_table(find_real_data(f"tables/{name}"), target)
    x = data.samples["train"].x

    assert x.shape == shape
    assert data.class_names == class_names.split()
    assert x[0, :2].tolist() == pytest.approx(first_values)
    assert torch.equal(data.encode(data.read_test_samples()[0]), x)


@pytest.mark.slow
@pytest.mark.parametrize("feature_count", [1, 3])
@pytest.mark.parametrize("name", ["table.csv", "table.xlsx"])
def test_default_header_of_pandas_is_not_a_sample(name, feature_count):
    frame = pd.DataFrame(np.column_stack([X[:, :feature_count], Y]))
    if name.endswith(".csv"):
        frame.to_csv(name)
    else:
        frame.to_excel(name)
    assert_contents(load_unsplit_table(name), X[:, :feature_count])


@pytest.mark.slow
@pytest.mark.parametrize("number_format", ["%.18e", "%.3f"])
@pytest.mark.parametrize(("step", "label_type"), [(1, "int"), (0.5, "float")])
def test_labels_in_a_fixed_number_format_are_numbers(number_format, step, label_type):
    np.savetxt("table.txt", np.column_stack([X, Y * step]), number_format)
    data = load_unsplit_table("table.txt")

    assert get_labels(data) == ["0", str(step)] * 6
    assert data.label_type == label_type
    assert data.read_test_samples()[1].tolist() == list(Y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "last_rows",
    [
        [[1, 2, "u", "Total"]],
        [[1, 2, "u", "mean:"], [1, 2, "u", "SD"]],
        [[1, 2, "Sum", "p"]],
        [[1, 2, "u", "Subtotal"], *[[1, 2, "u", "p"]] * 6],
    ],
)
def test_summary_row_is_an_error(last_rows):
    samples = [[1, 2, "u", "p"], [2, 1, "average", "q"]] * 6
    with pytest.raises(InputError, match=r"row 14 .*summary"):
        load_unsplit_table(write_csv(pd.DataFrame(samples + last_rows)))


@pytest.mark.slow
def test_merged_cells_are_filled_except_in_titles_and_notes():
    sites = pd.Index(["n"] * 5 + ["s"] * 7, name="site")
    FRAME.set_index([sites, FRAME.index]).to_excel("table.xlsx", startrow=1, startcol=2)
    workbook = openpyxl.load_workbook("table.xlsx")
    for row in (1, 16):  # a title, and a note
        workbook.active[f"C{row}"] = "n"
        workbook.active.merge_cells(f"C{row}:H{row}")
    workbook.save("table.xlsx")
    data = load_unsplit_table("table.xlsx")

    assert data.feature_names == ["site=n", "site=s", *"abc"]
    assert get_labels(data) == LABELS
    assert [row[0] for row in get_features(data)] == [1] * 5 + [0] * 7


def write_ods(row_span):
    """Write a 2 × 2 table whose top left cell spans `row_span` rows, and return its path."""
    format_cell = '<table:table-cell office:value-type="float" office:value="{}" {}/>'.format
    rows = [
        format_cell(5, f'table:number-rows-spanned="{row_span}"') + format_cell(0, ""),
        "<table:table-cell/>" + format_cell(1, ""),
    ]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile("table.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="s">{body}</table:table>')
    return "table.ods"


def test_ods_without_merged_rows_is_read():
    assert_contents(load_unsplit_table(write_ods(row_span=1)), np.array([[5], [5]]), ["0", "1"])


def test_ods_with_merged_rows_is_an_error():
    with pytest.raises(InputError, match="merged rows"):
        load_unsplit_table(write_ods(row_span=2), header=False)


@pytest.mark.slow
class TestUncalculatedFormulas:
    @pytest.fixture
    def path(self):
        FRAME.assign(b="=1/3").to_excel("table.xlsx", index=False)
        return "table.xlsx"

    @pytest.mark.parametrize("options", [{}, {"categorical": "b"}])
    def test_column_is_an_error_in_training(self, path, options):
        with pytest.raises(InputError, match=r"'b'.*formulas"):
            load_unsplit_table(path, **options)

    def test_column_can_be_ignored(self, path):
        assert_contents(load_unsplit_table(path, ignore="b"), X[:, ::2])

    def test_column_is_an_error_in_prediction(self, path):
        data = load_unsplit_table(write_csv(FRAME))
        with pytest.raises(InputError, match=r"'b'.*formulas"):
            encode_source(data, path)
