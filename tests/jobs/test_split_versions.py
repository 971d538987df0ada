"""A checkpoint keeps the rows that it was trained with, although the rules of splitting change."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_bio.config import builders
from lightning_bio.data import Arrays, Series, SupervisedData, Table
from tests.jobs.test_resuming import fail_saving

DATA_OPTIONS = {
    "grouped": (Table, {"target": "y", "group": "patient"}),
    "duplicated": (Table, {"target": "y", "folds": 3}),
    "oversampled": (Arrays, {}),
    "series": (Series, {"target": "x0", "window": 3}),
}
# The digests of the training and test samples that checkpoint format 4 recorded.
VERSION_1_DIGESTS = {
    "grouped": ("1ab241667806330d", "e62c6bcb76b99db4"),
    "duplicated": ("f7ecced3bf19b0a1", "042d9eb5c76edf93"),
    "oversampled": ("354a5cb571b5184f", "5315a8cc15bd215d"),
    "series": ("e135a9855bdc8600", "663f40a2335c06c0"),
}


def write_data(case, directory):
    """Write the data of `case`, which split versions 1 and 2 split differently."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(10**6, size=(120, 3)) / 8).add_prefix("x")
    frame["y"] = rng.integers(2, size=120)
    if case == "oversampled":
        frame = frame.iloc[[*range(120), *list(range(4)) * 15]]
        np.savez(directory / "data.npz", x=frame.drop(columns="y"), y=frame.y)
        return directory / "data.npz"
    if case == "grouped":
        frame["patient"] = rng.integers(30, size=120)
    elif case == "duplicated":
        frame = frame.iloc[rng.integers(120, size=200)]
    else:
        frame["date"] = pd.date_range("2020-01-01", periods=130).delete(range(50, 60))
    frame.to_csv(directory / "data.csv", index=False)
    return directory / "data.csv"


def format_data_options(case, path):
    data_class, options = DATA_OPTIONS[case]
    flags = [f"--data.{name}={value}" for name, value in options.items()]
    return " ".join([f"--data {data_class.__name__} --data.path={path.name}", *flags])


@contextmanager
def use_split_version_1():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(SupervisedData, "split_version", 1)
        monkeypatch.setattr(builders, "_data_cache", {})
        yield monkeypatch


def downgrade_to_format_4(state):
    """Remove the split version from a DataModule's `state`, in place."""
    del state["split_version"], state["format"]
    state["reads_as_format_1"] = False


def get_digests(record):
    return record["digests"]["train"], record["digests"]["test"]


def load_metadata(cli, run):
    return torch.load(cli.get_artifact_path(run), weights_only=True)["lightning_bio"]


@pytest.mark.slow
@pytest.mark.parametrize("case", DATA_OPTIONS)
def test_state_without_a_split_version_restores_the_version_1_split(case, tmp_path):
    data_class, options = DATA_OPTIONS[case]
    path = write_data(case, tmp_path)
    with use_split_version_1():
        training_data = data_class(path, **options)
        assert get_digests(training_data.sample_record) == VERSION_1_DIGESTS[case]
        state = training_data.state_dict()
    downgrade_to_format_4(state)

    data = data_class(path, **options)
    assert get_digests(data.sample_record) != VERSION_1_DIGESTS[case]
    data.load_state_dict(state)
    assert data.sample_record["digests"] == training_data.sample_record["digests"]
    assert data.target_summary == training_data.target_summary


@pytest.mark.parametrize("case", ["grouped", "series"])
def test_format_4_checkpoint_validates_tests_and_resumes_on_its_own_split(cli, case):
    data_options = format_data_options(case, write_data(case, cli.directory))
    with use_split_version_1():
        (run,) = cli.run("fit --model MLP --trainer.max_epochs=1", data_options)
    checkpoint = torch.load(cli.get_artifact_path(run), weights_only=True)
    downgrade_to_format_4(checkpoint[DATA_OPTIONS[case][0].__name__])
    torch.save(checkpoint, cli.get_artifact_path(run))
    run_id = run["run_id"]

    # Scores are logged to the checkpoint's run only if they are of the samples that it held out.
    assert cli.run("validate --ckpt_path", run_id) == [run]
    assert cli.run("test --ckpt_path", run_id)[0]["run_id"] == run_id
    (resumed,) = cli.run("fit --trainer.max_epochs=2 --ckpt_path", run_id)
    assert resumed["run_id"] == run_id
    assert cli.run("validate --ckpt_path", run_id) == [resumed]
    metadata = load_metadata(cli, resumed)
    assert get_digests(metadata["samples"]) == VERSION_1_DIGESTS[case]
    assert metadata["samples"]["digests"] == checkpoint["lightning_bio"]["samples"]["digests"]
    assert metadata["sizes"] == checkpoint["lightning_bio"]["sizes"]


def test_interrupted_population_restarts_if_its_split_has_changed(cli):
    data_options = format_data_options("grouped", write_data("grouped", cli.directory))
    command = f"sweep --model MLP {data_options} --sweep.seeds=3 --sweep.vary_data=false"
    command += " --trainer.max_epochs=4"
    with use_split_version_1() as monkeypatch:
        fail_saving(monkeypatch, at=2)
        assert cli.invoke(command).exit_code == 1
    resumed_runs = cli.run(command, "--resume")
    for run, expected in zip(resumed_runs, cli.run(command, "--fresh"), strict=True):
        assert run["metrics"] == pytest.approx(expected["metrics"])
        train_digest, _ = get_digests(load_metadata(cli, run)["samples"])
        assert train_digest != VERSION_1_DIGESTS["grouped"][0]
