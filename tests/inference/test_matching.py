"""Each column of new samples is matched to its trained column, or an error names it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_bio.data import Arrays, Table
from lightning_bio.errors import InputError
from tests.data.table_support import encode_source, write_csv, write_text
from tests.inference.prediction_support import (
    assert_same_predictions,
    export_model,
    fit_model,
)

RNG = np.random.default_rng(0)
ROWS = np.arange(60)
# The values of the last feature are also valid labels.
X = pd.DataFrame({"a": RNG.normal(size=60).round(2), "b": RNG.normal(size=60), "c": ROWS // 7 % 2})
Y = ROWS % 2
LABELLED = X.assign(y=Y)


def prepare_table(frame, has_header=True, **options):
    """Return a `Table` that is set up on `frame`, whose last column is the target."""
    data = Table(write_csv(frame, "train.csv", header=has_header), -1, **options)
    data.setup("fit")
    return data


def assert_encodes_as(data, source, expected):
    assert encode_source(data, source).numpy() == pytest.approx(np.asarray(expected))


def format_with_index(frame, style):
    """Return `frame` as CSV with an index, and with default column names or none."""
    unnamed = frame.set_axis(range(frame.shape[1]), axis=1)
    match style:
        case "pandas":
            return unnamed.to_csv()
        case "resampled":
            return unnamed.set_axis(ROWS // 3).to_csv()
        case "R":
            renamed = unnamed.rename(columns=lambda index: f"V{index + 1}")
            return renamed.set_axis(ROWS + 1).to_csv(quoting=2)
        case "no header":
            return frame.to_csv(header=False)
        case "shuffled":
            return frame.set_axis(ROWS * 7 % 60).to_csv(header=False)


@pytest.mark.slow
@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("style", ["pandas", "resampled", "R", "no header", "shuffled"])
def test_index_column_is_skipped_in_prediction_and_testing(style, has_header):
    data = prepare_table(LABELLED, has_header)
    assert_encodes_as(data, write_text(format_with_index(X, style)), X)

    data.path.write_text(format_with_index(LABELLED, style))
    rows, y = data.read_test_samples()
    assert data.encode(rows).numpy() == pytest.approx(X.to_numpy())
    assert y.tolist() == list(Y)


@pytest.mark.slow
@pytest.mark.parametrize("has_header", [True, False])
def test_unnamed_index_column_of_a_frame_is_skipped(has_header):
    frame = pd.read_csv(write_text(format_with_index(X, "pandas")))
    assert_encodes_as(prepare_table(LABELLED, has_header), frame, X)


def test_position_of_the_target_must_hold_trained_classes():
    data = prepare_table(LABELLED, has_header=False)
    with pytest.raises(InputError, match=r"column 3 .*target '3'"):
        encode_source(data, LABELLED.to_numpy()[:, ::-1])


@pytest.mark.slow
@pytest.mark.parametrize("index", [ROWS[:4], ROWS**3], ids=["short", "sparse"])
def test_first_column_that_may_be_an_index_or_a_feature_is_an_error(index):
    data = prepare_table(LABELLED, has_header=False)
    with pytest.raises(InputError, match=r"'0'.*column 0 or 1"):
        encode_source(data, np.column_stack([index, X[: len(index)]]))


def test_position_of_an_ignored_column_must_hold_values_of_its_kind():
    data = prepare_table(X.assign(note=["u", "v"] * 30, y=Y), ignore="note")
    assert_encodes_as(data, LABELLED.to_numpy(), X)
    with pytest.raises(InputError, match=r"column 3 .*'note'"):
        encode_source(data, X.assign(other=0.5).to_numpy())


def test_kept_row_counter_is_not_an_index():
    features = X.assign(a=ROWS)
    data = prepare_table(features.assign(y=Y), has_header=False, keep=0)
    assert_encodes_as(data, data.path, features)


@pytest.mark.slow
@pytest.mark.parametrize(("symbol", "other_symbol"), [("T", "t"), ("CO", "Co")])
def test_column_names_are_case_insensitive_except_for_symbols(symbol, other_symbol):
    frame = X.set_axis([symbol, other_symbol, "size"], axis=1)
    data = prepare_table(frame.assign(y=Y))

    assert_encodes_as(data, frame.rename(columns={"size": "SIZE"}), X)
    with pytest.raises(InputError, match=f"no column '{symbol}'"):
        encode_source(data, write_csv(frame.drop(columns=symbol)))


def test_format_1_encoding_reads_an_index_as_a_feature():
    data = prepare_table(LABELLED, has_header=False)
    data.load_state_dict({**data.state_dict(), "format": 2, "reads_as_format_1": True})
    X[["a", "b"]].to_csv("new.csv", header=False)
    assert_encodes_as(data, "new.csv", np.column_stack([ROWS, X.a, X.b]))


def test_arrays_with_one_feature_accept_a_frame_and_a_csv_with_an_index():
    np.savez("set.npz", x=X.b, y=Y)
    data = Arrays("set.npz")
    frame = pd.DataFrame(X.b.to_numpy())
    frame.to_csv("new.csv")
    for source in (frame, "new.csv"):
        assert encode_source(data, source).flatten().numpy() == pytest.approx(X.b.to_numpy())


class TestPaddedHeader:
    """A model whose training file has a space after each comma."""

    @pytest.fixture(scope="class")
    @classmethod
    def path(cls, shared_cli):
        text = LABELLED.to_csv(index=False).replace(",", ", ")
        return Path(write_text(text, shared_cli.directory / "padded.csv"))

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, shared_cli, path):
        return fit_model(shared_cli, f"Table --data.path={path} --data.target=y")

    @pytest.fixture(scope="class")
    @classmethod
    def mlflow_model(cls, shared_cli, model):
        from mlflow import pyfunc

        return pyfunc.load_model(export_model(shared_cli, model) / "mlflow_model")

    @pytest.mark.parametrize("index", ["a", ["a", "c"]])
    def test_named_index_is_a_column(self, model, index):
        assert_same_predictions(model.predict(X.set_index(index)), model.predict(X))

    def test_mlflow_model_accepts_names_with_or_without_spaces(self, mlflow_model, model, path):
        for frame in (pd.read_csv(path), X):
            assert_same_predictions(mlflow_model.predict(frame), model.predict(path))

    def test_mlflow_model_names_a_missing_column(self, mlflow_model):
        from mlflow import MlflowException

        with pytest.raises(MlflowException, match="no column 'b'"):
            mlflow_model.predict(X.drop(columns="b"))
