"""Commands against a real MLflow server and a real PostgreSQL server, both on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import optuna
import pytest
from mlflow import MlflowClient

from tests.commands import CommandLine
from tests.processes import find_free_port, run_server
from tests.support import CLI_COMMAND

PASSWORD = "hunter2secret"
EXPERIMENT_NAME = "remote"
OPTIONS = "--model MLP --data XOR --trainer.max_epochs=1"
SEARCH = (
    f"search {OPTIONS} --search.population=2 --search.name=shared"
    ' --search.space={"model.lr":{"low":0.01,"high":0.1}}'
)
TRIAL_COUNT = 4


@contextmanager
def serve_ui(program, directory):
    """Run the `ui` command of `program` in `directory` during the block, and yield its URL."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    # Each further worker or job runner would be a process that imports MLflow.
    overrides = {"MLFLOW_WORKERS": "1", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [*program, "ui", f"--port={port}"]
    with run_server(command, f"{url}/health", cwd=directory, env=os.environ | overrides):
        yield url


def download_config(url, run):
    query = f"path=config.yaml&run_uuid={run['run_id']}"
    with urllib.request.urlopen(f"{url}/get-artifact?{query}") as response:
        return response.read().decode()


@pytest.fixture(scope="module")
def local_run(shared_cli):
    (run,) = shared_cli.run("fit", OPTIONS)
    return run


@pytest.fixture(scope="module")
def server_url(shared_cli, local_run):
    """The URL of a plain `mlflow ui` on the store of `local_run`. It is a tracking server too."""
    with serve_ui([sys.executable, "-m", "mlflow"], shared_cli.directory) as url:
        yield url


@pytest.fixture(scope="module")
def postgres_url():
    initdb = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # the server does not run as root
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)

        def run_tool(name, *args):
            command = [Path(initdb).with_name(name), "-D", "data", *args]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_tool("initdb", "--username=bio", "--pwfile=password", "--auth=scram-sha-256", "-N")
        run_tool("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}")
        try:
            yield f"postgresql+psycopg://bio:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_tool("pg_ctl", "stop", "-m", "immediate")


def test_ui_command_serves_the_runs(shared_cli, local_run):
    with serve_ui(CLI_COMMAND, shared_cli.directory) as url:
        assert "MLP" in download_config(url, local_run)


def test_plain_mlflow_ui_serves_the_runs(server_url, local_run):
    assert "MLP" in download_config(server_url, local_run)


def list_files_with_password(*directories):
    paths = [path for directory in directories for path in directory.rglob("*")]
    return [path for path in paths if path.is_file() and PASSWORD.encode() in path.read_bytes()]


class TestRemoteStore:
    """The tracking URI and the study's URL both have a password."""

    @pytest.fixture(scope="class")
    @classmethod
    def remote_cli(cls, postgres_url, server_url, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", server_url.replace("//", f"//bio:{PASSWORD}@"))
            patch.setenv("MLFLOW_EXPERIMENT_NAME", EXPERIMENT_NAME)
            yield CommandLine(tmp_path_factory.mktemp("client"), changes_directory=True)

    @pytest.fixture(scope="class")
    @classmethod
    def first_generation(cls, remote_cli, postgres_url):
        return remote_cli.invoke(SEARCH, f"--search.storage={postgres_url} --search.generations=1")

    @pytest.fixture(scope="class")
    @classmethod
    def trial_runs(cls, remote_cli, postgres_url, first_generation):
        """The runs, best first, after a second command has extended the search."""
        return remote_cli.run(SEARCH, f"--search.storage={postgres_url} --search.generations=2")

    @pytest.fixture
    def parent_run(self, trial_runs):
        client = MlflowClient()
        experiment_id = client.get_experiment_by_name(EXPERIMENT_NAME).experiment_id
        (run,) = client.search_runs([experiment_id], "tags.kind = 'search'")
        return run

    @pytest.fixture
    def artifact_directory(self, shared_cli, parent_run):
        """The server's directory for the files of the experiment."""
        return shared_cli.directory / "mlartifacts" / parent_run.info.experiment_id

    def test_password_is_not_printed(self, first_generation):
        assert first_generation.exit_code == 0
        assert PASSWORD not in first_generation.stdout + first_generation.stderr

    def test_extended_search_has_one_run_per_trial(self, trial_runs, parent_run):
        query = f"tags.`mlflow.parentRunId` = '{parent_run.info.run_id}'"
        children = MlflowClient().search_runs([parent_run.info.experiment_id], query)
        assert len(children) == len(trial_runs) == TRIAL_COUNT
        assert len(MlflowClient().search_runs([parent_run.info.experiment_id])) == TRIAL_COUNT + 1

    def test_study_refers_to_the_run_of_its_best_trial(self, trial_runs, postgres_url):
        study = optuna.load_study(study_name="shared", storage=postgres_url)
        assert study.best_trial.user_attrs["run_id"] == trial_runs[0]["run_id"]

    def test_checkpoints_are_uploaded(self, trial_runs, parent_run, artifact_directory):
        for run_id in parent_run.info.run_id, *(run["run_id"] for run in trial_runs):
            assert len(list((artifact_directory / run_id).rglob("*.ckpt"))) == 1

    def test_predict_downloads_a_checkpoint_by_run_id(self, remote_cli, trial_runs):
        assert remote_cli.invoke("predict --ckpt_path", trial_runs[0]["run_id"]).exit_code == 0

    def test_report_is_uploaded_to_the_parent_run(self, parent_run, artifact_directory):
        assert f"{TRIAL_COUNT} trials" in parent_run.data.tags["mlflow.note.content"]
        assert len(list((artifact_directory / parent_run.info.run_id).rglob("index.html"))) == 1

    @pytest.mark.usefixtures("trial_runs")
    def test_report_command_writes_a_local_copy(self, remote_cli, tmp_path):
        assert len(remote_cli.run("report shared --output", tmp_path / "report")) == TRIAL_COUNT
        assert f"{TRIAL_COUNT} trials" in (tmp_path / "report" / "index.html").read_text()

    def test_report_command_uploads_its_figures(self, remote_cli, shared_cli):
        sweep = {"grid": {"model.lr": [0.01, 0.1]}, "seeds": 2}
        run, *_ = remote_cli.run("sweep", OPTIONS, sweep=sweep)
        parent_id = shared_cli.get_run(run).data.tags["mlflow.parentRunId"]
        assert parent_id in remote_cli.invoke("report").stdout
        pattern = f"mlartifacts/*/{parent_id}/**/curves.pdf"
        assert len(list(shared_cli.directory.glob(pattern))) == 1

    def test_rejected_database_login_fails_without_the_password(self, remote_cli, postgres_url):
        url = postgres_url.replace("bio:", "nobody:")
        result = remote_cli.invoke(SEARCH, f"--search.storage={url}")
        assert result.exit_code == 1
        assert "database" in result.stderr
        assert PASSWORD not in result.stderr

    @pytest.mark.usefixtures("trial_runs")
    def test_password_is_not_stored(self, remote_cli, shared_cli):
        assert list_files_with_password(remote_cli.directory, shared_cli.directory) == []


def test_unreachable_server_fails_without_the_password(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://bio:{PASSWORD}@127.0.0.1:{find_free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    result = cli.invoke(SEARCH)
    assert result.exit_code == 1
    assert "MLflow" in result.stderr
    assert PASSWORD not in result.stderr
    assert list_files_with_password(cli.directory) == []
