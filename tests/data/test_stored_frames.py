"""A job stores no column of a DataFrame that is ignored or only identifies the rows."""

import io
from contextlib import chdir
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch

import lightning_bio
from lightning_bio.api.specs import convert_arguments
from lightning_bio.data import Series, Table
from lightning_bio.errors import InputError


class ClinicTable(Table):
    """A user's subclass, which a job stores as a pickle."""


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "name": rng.choice(["private-Ada", "private-Bob"], 60),
            "weight": rng.normal(size=60),
            "height": rng.normal(size=60),
            "y": rng.choice(["healthy", "ill"], 60),
        },
        pd.Index([f"private-{index}@clinic" for index in range(60)], name="email"),
    )


@pytest.fixture(scope="module")
def model(shared_cli, frame):
    with chdir(shared_cli.directory):
        data = Table(frame, "y", ignore=["name"])
        return lightning_bio.fit("MLP", data, trainer={"max_epochs": 1}).model


def test_store_holds_no_private_value(shared_cli, model):
    (stored,) = (shared_cli.directory / "mlruns/inputs").rglob("*.parquet")
    assert list(pd.read_parquet(stored)) == ["weight", "height", "y"]
    files = [path for path in shared_cli.directory.rglob("*") if path.is_file()]
    assert [path for path in files if b"private-" in path.read_bytes()] == []


def test_model_accepts_a_frame_that_has_the_omitted_columns(model, frame):
    expected = model.predict(frame[["weight", "height"]])
    pd.testing.assert_frame_equal(model.predict(frame), expected)


def test_stored_file_gives_the_same_samples_and_encoding(frame):
    original = Table(frame, "y", ignore="name")
    Path("stored.parquet").write_bytes(original.parquet)
    stored = Table("stored.parquet", "y", ignore="name")

    assert torch.equal(stored.samples["test"].x, original.samples["test"].x)
    assert stored.encoding == original.encoding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "column"), [({}, "name"), ({"ignore": "name", "keep": "email"}, "email")]
)
def test_omitted_column_cannot_become_a_feature(frame, options, column):
    Path("stored.parquet").write_bytes(Table(frame, "y", ignore="name").parquet)
    with pytest.raises(InputError, match=f"'{column}'.*`keep`"):
        Table("stored.parquet", "y", **options).setup("fit")


@pytest.mark.slow
@pytest.mark.parametrize("is_set_up", [False, True])
def test_pickle_of_a_subclass_holds_no_private_value(frame, is_set_up):
    data = ClinicTable(frame, "y", ignore="name")
    if is_set_up:
        data.setup("fit")
    pickled = cloudpickle.dumps(data)

    assert b"private-" not in pickled
    restored = cloudpickle.loads(pickled)
    assert restored.sample_record["digests"] == data.sample_record["digests"]
    assert list(pd.read_parquet(io.BytesIO(restored.parquet))) == ["weight", "height", "y"]


def test_group_and_time_are_stored(frame):
    frame = frame.assign(day=pd.date_range("2024-01-01", periods=60), ward=np.arange(60) // 6)
    table = Table(frame, "y", group="ward", ignore=["name", "ward"])
    series = Series(frame, "weight", ignore=["name", "y", "ward"])

    assert list(pd.read_parquet(io.BytesIO(table.parquet))) == ["weight", "height", "y", "ward"]
    assert list(pd.read_parquet(io.BytesIO(series.parquet))) == ["weight", "height", "day"]


def test_column_ignored_by_an_option_of_the_call_is_not_stored():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.normal(size=40), "note": rng.choice(["a", "b"], 40)})
    sections = convert_arguments("fit", None, (x, np.arange(40) % 2), {"data.ignore": "note"})
    assert list(pd.read_parquet(sections["data"]["init_args"]["path"])) == ["dose", "y0"]
    assert Table(**sections["data"]["init_args"], ignore="note").input_shape == (1,)
