"""A comparison stores one run for each model and split, and resumes its trials."""

import json
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch.testing import assert_close

from lightning_bio.errors import StorageError
from lightning_bio.jobs import scheduling
from lightning_bio.jobs.members import GroupAssignment
from lightning_bio.jobs.training import record_failure
from lightning_bio.tracking.run import Run
from tests.reports.mlflow_server import run_mlflow_server

# Two models on five folds, with three trials each.
COMMAND = (
    "compare --data Digits --data.train_size=100 --trainer.max_epochs=2 --workers=1"
    " --compare.models=[MLP,GliaMLP] --compare.repeats=1"
)
RUN_COUNT = 10
TRIAL_COUNT = 30
DISK_FULL = StorageError("the disk", "it is full")


@pytest.fixture(scope="module")
def reference(shared_cli):
    """The JSON output of an uninterrupted comparison, which is the first job in `shared_cli`."""
    result = shared_cli.invoke(COMMAND, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def assert_equals_reference(cli, shared_cli, reference):
    """A function which asserts that the store of `cli` holds just `runs`, equal to `reference`."""

    def list_files(command_line, run):
        directory = command_line.get_artifact_path(run, "config.yaml").parent
        return {path.relative_to(directory) for path in directory.rglob("*.*")}

    def assert_runs_equal(runs):
        assert len(cli.list_runs()) == 1 + RUN_COUNT
        for run, expected in zip(runs, reference["runs"], strict=True):
            assert run["params"] == expected["params"]
            assert run["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)
            assert_close(
                cli.load_weights(run), shared_cli.load_weights(expected), atol=1e-4, rtol=0
            )
            assert list_files(cli, run) == list_files(shared_cli, expected)

    return assert_runs_equal


def record_trained_configs(monkeypatch):
    """Return a list that collects each trained network's config until `monkeypatch` is undone."""
    configs = []
    train_group = scheduling.train_group

    def train_and_record(group, *args):
        configs.extend(group.configs)
        return train_group(group, *args)

    monkeypatch.setattr(scheduling, "train_group", train_and_record)
    return configs


def disable_grouping(monkeypatch):
    """Make each trial train in a separate group until `monkeypatch` is undone."""

    def group_members(members):
        return [GroupAssignment([index]) for index in range(len(members))]

    monkeypatch.setattr(scheduling, "group_members", group_members)


def invoke_with_error(cli, command, trial_index, error):
    """Run `command` without grouping, and make the trial at `trial_index` raise `error`.

    A `StorageError` aborts the command, and any other error fails only that trial.
    """
    indices = count()
    train_group = scheduling.train_group

    def train_or_fail(group, logs, *args):
        if next(indices) != trial_index:
            return train_group(group, logs, *args)
        if isinstance(error, StorageError):
            raise error
        return [record_failure(logs[0], error)]

    with pytest.MonkeyPatch.context() as monkeypatch:
        disable_grouping(monkeypatch)
        monkeypatch.setattr(scheduling, "train_group", train_or_fail)
        result = cli.invoke(command, "--json")
    assert result.exit_code == 1
    return result


def test_only_selected_trials_are_stored(shared_cli, reference):
    assert len(reference["runs"]) == RUN_COUNT
    assert len(shared_cli.list_runs()) == 1 + RUN_COUNT
    artifact_root = shared_cli.directory / "mlruns"
    assert len(list(artifact_root.rglob("*.ckpt"))) == RUN_COUNT
    assert not list(artifact_root.rglob("trials"))


@pytest.mark.usefixtures("reference")
def test_parent_logs_resolved_options(shared_cli):
    params = shared_cli.list_runs()[0].data.params
    assert json.loads(params["compare.models"]) == ["MLP", "GliaMLP"]
    assert params["compare.trials"] == "3"


def test_parent_logs_mean_scores(shared_cli, reference):
    parent, *children = (run.data for run in shared_cli.list_runs())
    for row in reference["verdicts"]:
        scores = [
            child.metrics["test/accuracy"]
            for child in children
            if child.tags["compare.model"] == row["model"]
        ]
        assert np.mean(scores) == pytest.approx(row["score"])
        assert parent.metrics[f"test/accuracy/{row['model']}"] == pytest.approx(row["score"])


@pytest.mark.parametrize("run_index", [0, -1])
def test_run_has_history_and_config_of_selected_trial(cli, shared_cli, reference, run_index):
    run = reference["runs"][run_index]
    assert [step for step, _ in shared_cli.get_history(run, "train/loss")] == [0, 1]
    (refit_run,) = cli.run("fit --config", shared_cli.get_artifact_path(run, "config.yaml"))
    assert_close(cli.load_weights(refit_run), shared_cli.load_weights(run), atol=1e-4, rtol=0)


def test_further_repeat_trains_only_its_own_trials(cli, monkeypatch):
    first_ids = {run["run_id"] for run in cli.run(COMMAND)}
    trained_configs = record_trained_configs(monkeypatch)
    runs = cli.run(COMMAND, "--compare.repeats=2")
    assert first_ids < {run["run_id"] for run in runs}
    data_seeds = [config["data"]["init_args"]["seed"] for config in trained_configs]
    assert data_seeds == [1] * TRIAL_COUNT


def test_ungrouped_trials_resume_to_same_result(cli, monkeypatch, assert_equals_reference):
    invoke_with_error(cli, COMMAND, trial_index=5, error=DISK_FULL)
    disable_grouping(monkeypatch)
    trained_configs = record_trained_configs(monkeypatch)
    assert_equals_reference(cli.run(COMMAND))
    assert len(trained_configs) == TRIAL_COUNT - 5


def test_only_failed_trial_is_retrained(cli, monkeypatch):
    result = invoke_with_error(cli, COMMAND, trial_index=1, error=ValueError("injected error"))
    assert "injected error" in result.stderr
    failed_run = result.runs[0]
    trials = pd.read_csv(cli.get_artifact_path(failed_run, "trials.csv"))
    assert trials["outcome"].tolist() == ["finished", "failed", "finished"]

    trained_configs = record_trained_configs(monkeypatch)
    run = cli.run(COMMAND)[0]
    assert [config["model"]["init_args"]["lr"] for config in trained_configs] == [0.003]
    assert run["run_id"] == failed_run["run_id"]
    assert float(cli.get_run(run).data.params["model.lr"]) == run["params"]["model.lr"]
    assert not cli.get_artifact_path(run, "error.txt").exists()


@pytest.mark.parametrize("close_count", [3, 9])
def test_error_while_closing_runs_loses_no_result(cli, assert_equals_reference, close_count):
    closed_runs = []
    close = Run.close

    def close_or_fail(run, *args, **kwargs):
        if len(closed_runs) == close_count:
            raise DISK_FULL
        closed_runs.append(run)
        close(run, *args, **kwargs)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Run, "close", close_or_fail)
        assert cli.invoke(COMMAND).exit_code == 1
    assert_equals_reference(cli.run(COMMAND))


def test_earlier_layout_with_run_per_trial_is_resumed(cli, client, monkeypatch):
    original_run = cli.run(COMMAND)[0]
    parent_id = cli.list_runs()[0].info.run_id
    client.delete_run(original_run["run_id"])
    client.set_tag(parent_id, "spans_versions", "lightning-bio")
    config_path = cli.get_artifact_path(original_run, "config.yaml")
    for rate in (0.00095, 0.003, 0.0095):
        (run,) = cli.run("fit --config", config_path, f"--model.lr={rate}")
        client.set_tag(run["run_id"], "mlflow.parentRunId", parent_id)
        client.set_tag(run["run_id"], "resume.member", str(rate))

    trained_configs = record_trained_configs(monkeypatch)
    resumed_run = cli.run(COMMAND, "--resume")[0]
    assert not trained_configs
    assert resumed_run["params"] == original_run["params"]
    assert resumed_run["run_id"] != original_run["run_id"]


def test_server_stores_trials_only_of_failed_run(cli, empty_database, monkeypatch):
    server_directory = Path("server")
    server_directory.mkdir()
    shutil.copy(empty_database, server_directory / "mlflow.db")
    command = f"{COMMAND} --compare.trials=2"
    with run_mlflow_server(server_directory) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        invoke_with_error(cli, command, trial_index=0, error=ValueError("injected error"))
        trained_configs = record_trained_configs(monkeypatch)
        runs = cli.run(command)
    assert len(trained_configs) == 1
    assert len(list(server_directory.rglob("artifacts/checkpoints/last.ckpt"))) == RUN_COUNT
    run_ids = [path.parents[1].name for path in server_directory.rglob("trials")]
    assert run_ids == [runs[0]["run_id"]]
