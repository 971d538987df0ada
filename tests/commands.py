"""The real command line, run in the test's process, and the runs that it stores."""

import io
import json
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from lightning_bio.cli.main import run_cli


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def runs(self):
        """The runs that a command with `--json` printed."""
        return json.loads(self.stdout)["runs"]


class CommandLine:
    """Runs commands, and reads the store in `directory` through MLflow's own client.

    A string argument of a command is split at spaces, and any other, such as a `Path`, is one
    word. Keyword arguments are the sections of a config. A `run` is an entry of the JSON output.

    Args:
        directory: The directory that holds `mlflow.db`.
        changes_directory: Whether commands run in `directory`, or else in the current one.
    """

    def __init__(self, directory, changes_directory=False):
        self.directory = directory
        self.changes_directory = changes_directory

    @cached_property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.directory / 'mlflow.db'}")

    def invoke(self, *args, **sections):
        """Run a command and return its `CommandResult`, whatever the exit code."""
        words = []
        for arg in args:
            words += arg.split() if isinstance(arg, str) else [str(arg)]
        if sections:
            words += ["--config", json.dumps(sections)]
        with (
            chdir(self.directory) if self.changes_directory else nullcontext(),
            redirect_stdout(io.StringIO()) as stdout,
            redirect_stderr(io.StringIO()) as stderr,
        ):
            exit_code = run_cli(words)
        return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())

    def run(self, *args, **sections):
        """Run a command that must succeed, and return its runs."""
        result = self.invoke(*args, "--json", **sections)
        assert result.exit_code == 0, result.stderr
        return result.runs

    def expect_error(self, *args, **sections):
        """Run a command that must reject its input and create no run, and return the message."""
        run_count = len(self.list_runs())
        result = self.invoke(*args, **sections)
        assert result.exit_code == 2, result.stderr
        assert result.stdout == ""
        assert len(self.list_runs()) == run_count
        assert len(result.stderr.splitlines()) <= 2, result.stderr
        return result.stderr

    def list_runs(self):
        """Return MLflow's records of all stored runs, the oldest first."""
        experiments = self.client.search_experiments()
        experiment_ids = [experiment.experiment_id for experiment in experiments]
        return self.client.search_runs(experiment_ids, order_by=["attributes.start_time ASC"])

    def get_run(self, run):
        """Return MLflow's record of `run`."""
        return self.client.get_run(run["run_id"])

    def get_artifact_path(self, run, name="checkpoints/last.ckpt"):
        """Return the path of the artifact `name` of `run`."""
        return Path(self.get_run(run).info.artifact_uri.removeprefix("file://"), name)

    def load_weights(self, run):
        """Return the `state_dict` in the last checkpoint of `run`."""
        return torch.load(self.get_artifact_path(run), weights_only=True)["state_dict"]

    def get_history(self, run, metric):
        """Return the (step, value) pairs that `run` logged for `metric`, in order."""
        points = self.client.get_metric_history(run["run_id"], metric)
        points = sorted(points, key=lambda point: (point.step, point.timestamp))
        return [(point.step, point.value) for point in points]
