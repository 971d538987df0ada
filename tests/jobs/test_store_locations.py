"""Runs in a store that is moved, copied, read-only, unresponsive or on a server."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch

import lightning_bio
from lightning_bio.errors import StorageError
from lightning_bio.tracking.backends import DirectWriter
from lightning_bio.tracking.database import get_named_lock, get_tracking_uri
from lightning_bio.tracking.store import Store
from tests.jobs.support import XOR_FIT, interrupt_command, list_run_ids
from tests.processes import find_free_port, run_server

# The application that `mlflow server` runs, without the interpreters that it starts for that.
MLFLOW_SERVER_SCRIPT = """
import os, sys
from mlflow.server import constants
os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = "sqlite:///mlflow.db"
os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = "mlflow-artifacts:/"
os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = "artifacts"
os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
from mlflow.server import app
app.run("127.0.0.1", int(sys.argv[1]))
"""


@pytest.fixture
def copied_run(cli, monkeypatch, tmp_path_factory):
    """A run whose store was copied to the new working directory, and whose original is deleted."""
    (run,) = cli.run(XOR_FIT)
    directory = shutil.copytree(Path.cwd(), tmp_path_factory.mktemp("copies") / "100% copy")
    shutil.rmtree("mlruns")
    monkeypatch.chdir(directory)
    return run


@pytest.fixture
def server_directory(tmp_path, empty_database, forked_python, monkeypatch):
    """The directory of a tracking server, which `MLFLOW_TRACKING_URI` names during the test."""
    directory = tmp_path / "server"
    directory.mkdir()
    shutil.copy(empty_database, directory)
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*forked_python, "-c", MLFLOW_SERVER_SCRIPT, str(port)]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with run_server(command, f"{url}/health", cwd=directory, env=environment):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        yield directory


def read_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_store_with_url_characters_in_its_path_can_be_moved(cli, monkeypatch, tmp_path):
    name = "a%20b what? no#1"
    directory = tmp_path / "original" / name
    directory.mkdir(parents=True)
    monkeypatch.chdir(directory)
    (run,) = cli.run(XOR_FIT)
    assert list(directory.parent.iterdir()) == [directory]
    assert len(list(directory.rglob("last.ckpt"))) == 1

    monkeypatch.chdir(shutil.move(directory, tmp_path / f"{name} moved"))
    assert lightning_bio.load(run["run_id"]).run_id == run["run_id"]
    assert list_run_ids(cli.run("test --ckpt_path", run["run_id"])) == [run["run_id"]]


def test_copied_store_finds_its_runs_and_stores_new_ones(cli, copied_run):
    run_id = copied_run["run_id"]
    assert list_run_ids(cli.run("test --ckpt_path", run_id)) == [run_id]
    cli.run(XOR_FIT)
    assert len(list(Path().rglob("last.ckpt"))) == 2


def test_predicting_from_a_copied_store_writes_nothing(cli, copied_run):
    modification_times = read_modification_times()
    assert cli.invoke("predict --ckpt_path", copied_run["run_id"]).exit_code == 0
    assert read_modification_times() == modification_times


def test_read_only_directory_is_rejected(cli, monkeypatch):
    monkeypatch.setattr("lightning_bio.tracking.store.is_writable_directory", lambda _: False)
    assert "read-only" in cli.expect_error(XOR_FIT)


@pytest.mark.parametrize("is_server", [False, True])
def test_lock_path_is_independent_of_the_temporary_directory(monkeypatch, tmp_path, is_server):
    uri = "http://127.0.0.1:1" if is_server else get_tracking_uri()  # only names the lock file
    expected = get_named_lock(uri, "job").lock_file
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert get_named_lock(uri, "job").lock_file == expected


def test_logging_backs_off_after_the_store_times_out(client, monkeypatch):
    store = Store()
    runs = [store.start_run("run", {}) for _ in range(3)]
    now = time.monotonic()
    timeout_count = 0

    def time_out(*_):
        nonlocal now, timeout_count
        timeout_count += 1
        now += 120
        raise StorageError("MLflow", "timed out")

    monkeypatch.setattr(DirectWriter, "log", time_out)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    for step in range(1500):
        now += 1
        for run in runs:
            run.log_metrics({"loss": 1.0}, step)
    assert timeout_count == 2


def test_stale_staged_checkpoint_is_neither_scored_nor_uploaded(
    cli, server_directory, monkeypatch, tmp_path
):
    stale_client = tmp_path / "stale"
    other_client = tmp_path / "other"
    stale_client.mkdir()
    other_client.mkdir()
    monkeypatch.chdir(stale_client)
    interrupt_command(cli, XOR_FIT, save_index=1)
    (staged_path,) = Path("mlruns/staging").glob("*/checkpoints/last.ckpt")
    run_id = staged_path.parent.parent.name

    for epoch_count in (3, 4):  # the first resumes the run, and the second extends it
        lightning_bio.load(run_id)
        monkeypatch.chdir(other_client)
        (run,) = cli.run(f"fit --trainer.max_epochs={epoch_count} --ckpt_path", run_id)
        assert run["run_id"] == run_id
        monkeypatch.chdir(stale_client)
        assert cli.run("validate --ckpt_path", run_id) == [run]
    (uploaded_path,) = server_directory.rglob(f"{run_id}/**/last.ckpt")
    assert torch.load(uploaded_path, weights_only=True)["epoch"] == 4
