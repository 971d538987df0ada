"""Reading and writing a store's rows: through MLflow's client, or directly in its SQLite file.

Importing MLflow and opening its client take 3 s, and the client spends 30 ms on each run, which is
longer than a small network takes to train. The rows themselves take 1 ms. So MLflow is imported
only for a server, another database, or a schema that differs from `_COLUMNS`. Tests check that both
paths store the same rows and return the same results.
"""

import math
import os
import sqlite3
import sys
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_bio.errors import StorageError
from lightning_bio.tracking.database import (
    BUSY_TIMEOUT_SECONDS,
    DATABASE_DIRECTORY_TAG,
    format_artifact_location,
    format_sqlite_url,
)

if TYPE_CHECKING:
    import mlflow.entities
    from mlflow import MlflowClient

# MLflow's limits and tag names, repeated here to avoid its import.
MAX_NAME_LENGTH = 250
MAX_PARAM_LENGTH = 6000
MAX_TAG_LENGTH = 8000
DESCRIPTION_TAG = "mlflow.note.content"
PARENT_TAG = "mlflow.parentRunId"
RUN_NAME_TAG = "mlflow.runName"

_PAGE_SIZE = 1000
_COLUMNS = {
    "experiments": "experiment_id name artifact_location lifecycle_stage creation_time"
    " last_update_time workspace",
    "experiment_tags": "experiment_id key value",
    "runs": "run_uuid name experiment_id artifact_uri start_time status lifecycle_stage user_id"
    " source_type source_name source_version entry_point_name end_time deleted_time",
    "tags": "run_uuid key value",
    "params": "run_uuid key value",
    "metrics": "run_uuid key step timestamp value is_nan",
    "latest_metrics": "run_uuid key step timestamp value is_nan",
}
_SKIP_DUPLICATE = "ON CONFLICT DO NOTHING"
_REPLACE_VALUE = "ON CONFLICT DO UPDATE SET value = excluded.value"
_REPLACE_IF_NEWER = """ON CONFLICT DO UPDATE
    SET (step, timestamp, value, is_nan) = (excluded.step, excluded.timestamp, excluded.value,
        excluded.is_nan)
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"""


class MetricValue(NamedTuple):
    """One row of a metric. `timestamp` is in milliseconds."""

    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True)
class ExperimentRecord:
    id: str
    artifact_location: str
    is_deleted: bool = False


@dataclass(frozen=True)
class RunRecord:
    """A run as it is stored. `metrics` has the latest value of each metric."""

    id: str
    experiment_id: str
    name: str
    status: str
    start_time: int
    artifact_uri: str
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


@contextmanager
def convert_store_errors() -> Iterator[None]:
    """Raise any exception as a `StorageError`, since each database and network has its own."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        raise StorageError("MLflow", error) from error


def get_timestamp() -> int:
    """Return the current time in milliseconds."""
    return int(time.time() * 1000)


class ClientBackend:
    """Accesses any store through MLflow's client. `database` is a SQLite file or a tracking URI.

    Attributes:
        next_flush_time: After a write has failed or hung, no run attempts an optional write before
            this value of `time.monotonic`.
    """

    def __init__(self, database: Path | str) -> None:
        self._database = database
        self.next_flush_time = 0.0

    @cached_property
    def client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        if isinstance(self._database, Path):
            return MlflowClient(format_sqlite_url(self._database))
        return MlflowClient(self._database)

    @convert_store_errors()
    def find_experiment(self, name: str) -> ExperimentRecord | None:
        experiment = self.client.get_experiment_by_name(name)
        if not experiment:
            return None
        is_deleted = experiment.lifecycle_stage == "deleted"
        return ExperimentRecord(experiment.experiment_id, experiment.artifact_location, is_deleted)

    @convert_store_errors()
    def create_experiment(self, name: str) -> ExperimentRecord:
        from mlflow.entities import ViewType

        location = None
        tags = {}
        if isinstance(self._database, Path):
            existing = self.client.search_experiments(ViewType.ALL)
            last_id = max((int(experiment.experiment_id) for experiment in existing), default=0)
            location = _get_artifact_location(last_id + 1)
            tags[DATABASE_DIRECTORY_TAG] = str(self._database.parent)
        created = self.client.get_experiment(self.client.create_experiment(name, location, tags))
        return ExperimentRecord(created.experiment_id, created.artifact_location)

    @convert_store_errors()
    def find_run(self, run_id: str) -> RunRecord | None:
        """Return the run `run_id` of any experiment, or None if it is missing or deleted."""
        from mlflow.exceptions import MlflowException

        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return _convert_run(run) if run.info.lifecycle_stage == "active" else None

    @convert_store_errors()
    def search_runs(
        self, experiment_id: str, tags: Mapping[str, str | None], limit: int | None
    ) -> list[RunRecord]:
        """Return up to `limit` runs that have `tags`, newest first.

        A value of None selects the runs that lack its tag. `tags` are not escaped, so they must
        never hold a user's text.
        """
        query = " AND ".join(
            f"tags.`{name}` IS NULL" if value is None else f"tags.`{name}` = '{value}'"
            for name, value in tags.items()
        )
        records: list[RunRecord] = []
        page_token = None
        while True:
            page = self.client.search_runs(
                [experiment_id],
                query,
                max_results=min(limit or _PAGE_SIZE, _PAGE_SIZE),
                order_by=["attributes.start_time DESC"],
                page_token=page_token,
            )
            records += map(_convert_run, page)
            page_token = page.token
            if not page_token or (limit and len(records) >= limit):
                return records[:limit]

    @convert_store_errors()
    def read_history(self, run_id: str, key: str) -> dict[int, float]:
        """Return the values of the metric `key` by step. Within a step, the latest counts."""
        rows = self.client.get_metric_history(run_id, key)
        return {
            row.step: row.value for row in sorted(rows, key=lambda row: (row.step, row.timestamp))
        }

    @convert_store_errors()
    def create_run(
        self, experiment: ExperimentRecord, name: str, tags: Mapping[str, str]
    ) -> RunRecord:
        return _convert_run(self.client.create_run(experiment.id, None, dict(tags), name))

    @convert_store_errors()
    def log(
        self,
        run_id: str,
        metrics: Sequence[MetricValue],
        params: Mapping[str, str],
        tags: Mapping[str, str],
    ) -> None:
        """Store `metrics`, `params` and `tags`. The tag `RUN_NAME_TAG` also renames the run."""
        from mlflow.entities import Metric, Param, RunTag

        self.client.log_batch(
            run_id,
            [Metric(*metric) for metric in metrics],
            [Param(*item) for item in params.items()],
            [RunTag(*item) for item in tags.items()],
            synchronous=True,
        )

    @convert_store_errors()
    def set_status(self, run_id: str, status: str) -> None:
        self.client.set_terminated(run_id, status)

    @convert_store_errors()
    def delete_run(self, run_id: str) -> None:
        self.client.delete_run(run_id)

    @contextmanager
    def batch_writes(self) -> Iterator[None]:
        """Allow the writes in the block to be committed at its end, while other processes wait."""
        yield


class DirectReader(ClientBackend):
    """Reads a SQLite file without MLflow. The file must pass `has_known_schema`."""

    _database: Path

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._database,
            timeout=BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        weakref.finalize(self, connection.close)
        # Pages that spill to the file during a transaction would block all readers.
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA cache_spill = OFF")
        return connection

    def find_experiment(self, name: str) -> ExperimentRecord | None:
        rows = self._run_query(
            "SELECT experiment_id, artifact_location, lifecycle_stage FROM experiments"
            " WHERE name = ? AND workspace = 'default'",
            name,
        )
        if not rows:
            return None
        experiment_id, location, stage = rows[0]
        return ExperimentRecord(str(experiment_id), location, stage == "deleted")

    def find_run(self, run_id: str) -> RunRecord | None:
        return next(iter(self._select_runs("run_uuid = ?", [run_id], limit=1)), None)

    def search_runs(
        self, experiment_id: str, tags: Mapping[str, str | None], limit: int | None
    ) -> list[RunRecord]:
        """Return up to `limit` runs that match `tags`, where None means that a tag is absent."""
        conditions = ["experiment_id = ?"]
        arguments = [experiment_id]
        for name, value in tags.items():
            if value is None:
                conditions.append("run_uuid NOT IN (SELECT run_uuid FROM tags WHERE key = ?)")
                arguments.append(name)
            else:
                conditions.append(
                    "run_uuid IN (SELECT run_uuid FROM tags WHERE key = ? AND value = ?)"
                )
                arguments += [name, value]
        return self._select_runs(" AND ".join(conditions), arguments, limit)

    def read_history(self, run_id: str, key: str) -> dict[int, float]:
        rows = self._run_query(
            "SELECT step, value, is_nan FROM metrics WHERE run_uuid = ? AND key = ?"
            " ORDER BY step, timestamp, value",
            run_id,
            key,
        )
        return {step: math.nan if is_nan else value for step, value, is_nan in rows}

    def _select_runs(
        self, condition: str, arguments: Sequence[str], limit: int | None
    ) -> list[RunRecord]:
        """Return up to `limit` active runs that satisfy the SQL `condition`, newest first."""
        # `rowid` orders the runs that were created within one millisecond.
        rows = self._run_query(
            "SELECT run_uuid, experiment_id, name, status, start_time, artifact_uri FROM runs"
            f" WHERE lifecycle_stage = 'active' AND {condition}"
            " ORDER BY start_time DESC, rowid DESC LIMIT ?",
            *arguments,
            limit or -1,
        )
        return [self._read_record(*row) for row in rows]

    def _read_record(
        self, run_id: str, experiment_id: int, name: str, status: str, start_time: int, uri: str
    ) -> RunRecord:
        where = "WHERE run_uuid = ? ORDER BY rowid"
        tags = dict(self._run_query(f"SELECT key, value FROM tags {where}", run_id))
        params = dict(self._run_query(f"SELECT key, value FROM params {where}", run_id))
        rows = self._run_query(f"SELECT key, value, is_nan FROM latest_metrics {where}", run_id)
        metrics = {key: math.nan if is_nan else value for key, value, is_nan in rows}
        name = name or tags.get(RUN_NAME_TAG, "")
        return RunRecord(
            run_id, str(experiment_id), name, status, start_time, uri, tags, params, metrics
        )

    @convert_store_errors()
    def _run_query(self, statement: str, *arguments: object) -> list[Any]:
        return self._connection.execute(statement, arguments).fetchall()


class DirectWriter(DirectReader):
    """Also writes without MLflow. The experiment's artifact location must be local."""

    _is_batching = False

    def create_experiment(self, name: str) -> ExperimentRecord:
        now = get_timestamp()
        with self._write_atomically():
            # The id 0 is reserved for MLflow's default experiment.
            ((experiment_id,),) = self._run_query(
                "SELECT coalesce(max(experiment_id), 0) + 1 FROM experiments"
            )
            location = _get_artifact_location(experiment_id)
            row = (experiment_id, name, location, "active", now, now, "default")
            self._insert_rows("experiments", [row])
            tag = (experiment_id, DATABASE_DIRECTORY_TAG, str(self._database.parent))
            self._insert_rows("experiment_tags", [tag])
        return ExperimentRecord(str(experiment_id), location)

    def create_run(
        self, experiment: ExperimentRecord, name: str, tags: Mapping[str, str]
    ) -> RunRecord:
        run_id = uuid.uuid4().hex
        now = get_timestamp()
        uri = f"{experiment.artifact_location.rstrip('/')}/{run_id}/artifacts"
        all_tags = {**tags, RUN_NAME_TAG: name}
        defaults = ("RUNNING", "active", "unknown", "UNKNOWN", "", "", "", None, None)
        with self._write_atomically():
            self._insert_rows("runs", [(run_id, name, experiment.id, uri, now, *defaults)])
            self.log(run_id, [], {}, all_tags)
        return RunRecord(run_id, experiment.id, name, "RUNNING", now, uri, all_tags)

    def log(
        self,
        run_id: str,
        metrics: Sequence[MetricValue],
        params: Mapping[str, str],
        tags: Mapping[str, str],
    ) -> None:
        """Write `metrics`, `params` and `tags` to the run `run_id` atomically."""
        # The tables' indices have this order, and each metric's latest row comes last.
        metric_rows = sorted(
            (run_id, key, step, timestamp, *_encode_value(value))
            for key, value, timestamp, step in metrics
        )
        rows_by_key = {row[1]: row for row in metric_rows}
        # The UI lists a run's metrics in the order of these rows, so the scores stay ahead of those
        # of trivial predictions.
        latest_rows = [rows_by_key[key] for key in dict.fromkeys(metric.key for metric in metrics)]
        tag_rows = [(run_id, name, text[:MAX_TAG_LENGTH]) for name, text in tags.items()]
        with self._write_atomically():
            self._insert_rows(
                "params", [(run_id, *item) for item in params.items()], _SKIP_DUPLICATE
            )
            self._insert_rows("metrics", metric_rows, _SKIP_DUPLICATE)
            self._insert_rows("latest_metrics", latest_rows, _REPLACE_IF_NEWER)
            self._insert_rows("tags", tag_rows, _REPLACE_VALUE)
            if RUN_NAME_TAG in tags:
                self._update_run(run_id, name=tags[RUN_NAME_TAG])

    def set_status(self, run_id: str, status: str) -> None:
        self._update_run(run_id, status=status, end_time=get_timestamp())

    def delete_run(self, run_id: str) -> None:
        self._update_run(run_id, lifecycle_stage="deleted", deleted_time=get_timestamp())

    @contextmanager
    def batch_writes(self) -> Iterator[None]:
        """Group the block's writes in one transaction, which commits even after an exception."""
        if self._is_batching:
            yield
            return
        try:
            self._is_batching = True
            self._run_query("BEGIN IMMEDIATE")
            yield
        finally:  # also after an exception, since the runs regard their completed writes as stored
            self._is_batching = False
            # The connection's context manager commits, and rolls back if the commit fails.
            with convert_store_errors(), self._connection:
                pass

    @contextmanager
    def _write_atomically(self) -> Iterator[None]:
        """Roll back the block's writes if an exception or a signal interrupts it."""
        savepoint = f"write_{uuid.uuid4().hex}"
        with self.batch_writes(), convert_store_errors():
            self._connection.execute(f"SAVEPOINT {savepoint}")
            try:
                yield
            except BaseException:
                if self._connection.in_transaction:  # a full disk ends the transaction
                    self._connection.execute(f"ROLLBACK TO {savepoint}")
                raise
            self._connection.execute(f"RELEASE {savepoint}")

    def _insert_rows(
        self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = ""
    ) -> None:
        columns = _COLUMNS[table].split()
        placeholders = ", ".join("?" * len(columns))
        self._connection.executemany(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders}) {on_conflict}",
            rows,
        )

    def _update_run(self, run_id: str, **values: object) -> None:
        assignments = ", ".join(f"{column} = ?" for column in values)
        with self._write_atomically():
            self._run_query(
                f"UPDATE runs SET {assignments} WHERE run_uuid = ?", *values.values(), run_id
            )


@convert_store_errors()
def has_known_schema(database: Path) -> bool:
    """Return whether `DirectReader` and `DirectWriter` can access the SQLite file `database`."""
    # Upserts without a conflict target need SQLite 3.35, and only MLflow selects a workspace.
    if sqlite3.sqlite_version_info < (3, 35) or "MLFLOW_ENABLE_WORKSPACES" in os.environ:
        return False
    with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
        for table, columns in _COLUMNS.items():
            rows = connection.execute("SELECT name FROM pragma_table_info(?)", [table])
            if {name for (name,) in rows} != set(columns.split()):
                return False
    return True


def _get_artifact_location(experiment_id: int) -> str:
    return format_artifact_location(Path("mlruns", str(experiment_id)).absolute())


def _convert_run(run: "mlflow.entities.Run") -> RunRecord:
    return RunRecord(
        id=run.info.run_id,
        experiment_id=run.info.experiment_id,
        name=run.info.run_name or "",
        status=run.info.status,
        start_time=run.info.start_time,
        artifact_uri=run.info.artifact_uri,
        tags=dict(run.data.tags),
        params=dict(run.data.params),
        metrics=dict(run.data.metrics),
    )


def _encode_value(value: float) -> tuple[float, bool]:
    """Return the columns `value` and `is_nan` as MLflow fills them. `value` is always finite."""
    if math.isfinite(value):
        return value, False
    if math.isnan(value):
        return 0, True
    return math.copysign(sys.float_info.max, value), False
