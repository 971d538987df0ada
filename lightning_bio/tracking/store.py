"""The MLflow store: starting runs, finding them, and serving the UI."""

import os
import platform
import re
import sqlite3
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from filelock import BaseFileLock

from lightning_bio.errors import InputError
from lightning_bio.files import is_writable_directory
from lightning_bio.tracking.backends import (
    PARENT_TAG,
    ClientBackend,
    DirectReader,
    DirectWriter,
    convert_store_errors,
    has_known_schema,
)
from lightning_bio.tracking.database import (
    compute_relocated_uri,
    get_database_path,
    get_experiment_name,
    get_named_lock,
    get_tracking_uri,
    lock_for_opening,
    parse_sqlite_path,
    relocate_artifacts,
)
from lightning_bio.tracking.run import UI_QUERY, Run, parse_local_path, sanitize_name
from lightning_bio.tracking.run_log import LAST_CHECKPOINT

_LIBRARIES = ("lightning-bio", "torch", "lightning", "torchmetrics", "mlflow", "optuna", "numpy")

get_installed_version = cache(version)


class Store:
    """The runs of one experiment. The database and the experiment are created if necessary."""

    def __init__(self) -> None:
        path = get_database_path()
        if path and not is_writable_directory(path.parent):
            raise InputError(f"{path.parent} is read-only; work in a directory that can hold runs")
        self._database = path or get_tracking_uri()
        name = get_experiment_name()
        cache_key = f"mlflow-{get_installed_version('mlflow')}"
        with convert_store_errors(), lock_for_opening(self._database, _create_tables, cache_key):
            backend = ClientBackend(self._database)
            if path and has_known_schema(path):
                backend = DirectWriter(path)
            experiment = backend.find_experiment(name) or backend.create_experiment(name)
            if path:
                relocate_artifacts(path)
                experiment = backend.find_experiment(name) or experiment
        if experiment.is_deleted:
            raise InputError(
                f"the MLflow experiment {name!r} is deleted; restore it with `mlflow experiments"
                f" restore -x {experiment.id}`, or set MLFLOW_EXPERIMENT_NAME"
            )
        if path and not parse_local_path(experiment.artifact_location):
            backend = ClientBackend(path)
        self._backend = backend
        self._experiment = experiment

    def get_lock(self, name: str) -> BaseFileLock:
        """Return the lock `name`, which the processes that use this store share."""
        return get_named_lock(self._database, name)

    def batch_writes(self) -> AbstractContextManager[None]:
        """Return a context in which the writes of many runs take little longer than one run's."""
        return self._backend.batch_writes()

    def start_run(self, title: str, tags: Mapping[str, str], parent: Run | None = None) -> Run:
        """Create a run with `tags` and the library versions, nested under `parent` if given."""
        versions = {name: get_installed_version(name) for name in _LIBRARIES}
        versions["python"] = platform.python_version()
        all_tags = dict(tags)  # the UI lists tags in this order
        for name, installed_version in versions.items():
            all_tags.setdefault(f"version.{name}", installed_version)
        if parent:
            all_tags[PARENT_TAG] = parent.id
        run = Run(self._backend, self._backend.create_run(self._experiment, title, all_tags))
        run.stage_files()
        return run

    def find_run(self, run_id: str) -> Run | None:
        """Return the run `run_id`, or None if it is missing or deleted."""
        record = self._backend.find_run(run_id)
        return Run(self._backend, record) if record else None

    def list_runs(self) -> list[Run]:
        """Return all runs, oldest first."""
        return self._search_runs({})

    def list_runs_with_tag(self, tag: str, value: str, latest: int | None = None) -> list[Run]:
        """Return the runs whose `tag` is `value`, or only the `latest` of them, oldest first.

        `tag` and `value` become part of a query, so they must never be a user's text.
        """
        return self._search_runs({tag: value}, latest)

    def list_jobs(self, latest: int | None = None) -> list[Run]:
        """Return the runs that have no parent, or only the `latest` of them, oldest first."""
        return self._search_runs({PARENT_TAG: None}, latest)

    def list_children(self, parent: Run) -> list[Run]:
        """Return the runs that are nested under `parent`, oldest first."""
        return self._search_runs({PARENT_TAG: parent.id})

    def read_history(self, run_id: str, name: str) -> dict[int, float]:
        """Return the stored values of the metric `name` by step."""
        return self._backend.read_history(run_id, sanitize_name(name))

    def _search_runs(self, tags: Mapping[str, str | None], limit: int | None = None) -> list[Run]:
        records = self._backend.search_runs(self._experiment.id, tags, limit)
        return [Run(self._backend, record) for record in reversed(records)]


def read_run(run_id: str) -> Run | None:
    """Return the run `run_id` without creating or changing anything in a local store."""
    path = get_database_path()
    if path and not path.exists():
        return None
    backend = _open_for_reading(path)
    record = backend.find_run(run_id)
    if not record:
        return None
    if path:
        with convert_store_errors():
            record = replace(record, artifact_uri=compute_relocated_uri(record.artifact_uri, path))
    return Run(backend, record)


def resolve_checkpoint_path(path_or_run_id: str) -> Path:
    """Return `path_or_run_id` as a path or, for a run id, the path of the run's checkpoint."""
    path = Path(path_or_run_id).expanduser()
    if path.exists() or not re.fullmatch(r"[0-9a-f]{32}", path_or_run_id):
        return path
    run = read_run(path_or_run_id)
    if not run:
        raise InputError(f"there is no run {path_or_run_id} in this MLflow store")
    return run.fetch_file(LAST_CHECKPOINT)


def serve_ui(host: str, port: int) -> NoReturn:
    """Replace this process by `mlflow ui`, so that signals reach the server directly."""
    uri = get_tracking_uri()
    if uri.startswith(("http:", "https:")):
        raise InputError("MLFLOW_TRACKING_URI names a server, which has its own UI at that address")
    path = get_database_path()
    if path and not path.exists():
        raise InputError(f"there are no runs here: {path} does not exist")
    experiment = _open_for_reading(path).find_experiment(get_experiment_name())
    if path:
        relocate_artifacts(path)
    page = f"experiments/{experiment.id}/runs" if experiment else "experiments"
    print(f"Open http://{host}:{port}/#/{page}?{UI_QUERY}", flush=True)
    # Browsing needs neither more workers nor the job runner, each of which is a process.
    options = ["--host", host, "--port", str(port), "--workers", "1"]
    options += ["--uvicorn-opts", "--log-level warning"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONWARNINGS": "ignore",
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": uri,  # in an argument, other users could read its password
    }
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "ui", *options], environment)


def _open_for_reading(path: Path | None) -> ClientBackend:
    if path and has_known_schema(path):
        return DirectReader(path)
    return ClientBackend(path or get_tracking_uri())


def _create_tables(url: str) -> None:
    """Create MLflow's tables at the SQLite `url`, without any rows.

    The default experiment is deleted, since it holds the path of the working directory. Each
    client creates it again.
    """
    ClientBackend(url).client.search_experiments()
    with closing(sqlite3.connect(parse_sqlite_path(url) or "")) as connection, connection:
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("DELETE FROM experiments")
