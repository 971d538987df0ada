import math
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow.entities import Metric, Param
from mlflow.utils import mlflow_tags, validation
from mlflow.utils.file_utils import local_file_uri_to_path

from lightning_bio.errors import StorageError
from lightning_bio.tracking import backends
from lightning_bio.tracking.backends import ClientBackend, DirectWriter, MetricValue
from lightning_bio.tracking.run import parse_local_path
from lightning_bio.tracking.store import Store

TIME_COLUMNS = ("start_time", "end_time", "deleted_time", "creation_time", "last_update_time")


def read_rows(database, run_id=""):
    """Return the rows of all tables that mention `run_id`, without that id and without times."""
    rows_by_table = {}
    with closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            texts = []
            for row in map(dict, connection.execute(f'SELECT * FROM "{table}"')):
                texts.append(str(row | {c: bool(row[c]) for c in TIME_COLUMNS if c in row}))
            rows_by_table[table] = sorted(
                text.replace(run_id or "\0", "id") for text in texts if run_id in text
            )
    return rows_by_table


@pytest.fixture
def database(client):
    return Path("mlflow.db").absolute()


@pytest.fixture
def experiment(database):
    return ClientBackend(database).create_experiment("both")


def test_both_backends_store_the_same_rows(database, experiment):
    assert backends.has_known_schema(database)
    values = [0.5, math.nan, math.inf, -math.inf, -0.0, 1e-320]
    first_batch = [MetricValue(f"m{index}", value, 5, 1) for index, value in enumerate(values)]
    first_batch += [MetricValue("loss", *row) for row in [(3.0, 5, 2), (4.0, 9, 0), (3.0, 5, 2)]]
    second_batch = [
        MetricValue("m0", math.nan, 6, 1),
        MetricValue("m1", 2.0, 4, 2),
        MetricValue("loss", 1.0, 9, 1),
    ]
    states_by_backend = []
    for backend in ClientBackend(database), DirectWriter(database):
        record = backend.create_run(experiment, "θ'; DROP TABLE runs; --", {"kind": "fit"})
        assert record == ClientBackend(database).find_run(record.id)
        states = [read_rows(database, record.id)]
        with backend.batch_writes():
            backend.log(
                record.id, first_batch, {"a": "1", "b": ""}, {"outcome": "", "x": "x" * 9000}
            )
            backend.log(
                record.id,
                second_batch + first_batch[:1],
                {"a": "1", "c": "é"},
                {"outcome": "failed"},
            )
            backend.log(record.id, [], {}, {backends.RUN_NAME_TAG: "renamed"})
            backend.set_status(record.id, "FAILED")
        states.append(read_rows(database, record.id))
        backend.delete_run(record.id)
        states.append(read_rows(database, record.id))
        states_by_backend.append(states)
    assert states_by_backend[0] == states_by_backend[1]
    assert len(states_by_backend[1][1]["metrics"]) == 11


def test_both_backends_create_the_same_experiment(database):
    database_copy = database.with_name("copy.db")
    database_copy.write_bytes(database.read_bytes())
    expected = ClientBackend(database).create_experiment("θ")
    assert DirectWriter(database_copy).create_experiment("θ") == expected
    assert read_rows(database_copy) == read_rows(database)


def test_both_backends_read_the_same_runs(database, experiment, client, monkeypatch):
    monkeypatch.setattr(backends, "_PAGE_SIZE", 2)
    run_ids = []
    points = [(1.0, 9, 0), (2.0, 5, 0), (math.inf, 5, 1), (math.nan, 5, 2)]
    for index in range(5):
        tags = {backends.PARENT_TAG: run_ids[0]} if index % 2 else {}
        run_id = client.create_run(experiment.id, index + 1, tags, f"run {index}").info.run_id
        metrics = [Metric("loss", *point) for point in points]
        client.log_batch(run_id, metrics, [Param("index", str(index))])
        run_ids.append(run_id)
    client.delete_run(run_ids[4])

    def read_all(backend):
        records = [backend.find_run(run_id) for run_id in [*run_ids, "0" * 32]]
        for tags in {}, {backends.PARENT_TAG: None}, {backends.PARENT_TAG: run_ids[0]}:
            for limit in None, 1, 3:
                records += backend.search_runs(experiment.id, tags, limit)
        # Metrics are compared as text, since NaN differs from itself.
        return [
            [record and replace(record, metrics=str(record.metrics)) for record in records],
            str(backend.read_history(run_ids[0], "loss")),
            backend.find_experiment("both"),
            backend.find_experiment("missing"),
        ]

    assert read_all(DirectWriter(database)) == read_all(ClientBackend(database))


def test_copied_constants_equal_mlflows():
    assert backends.MAX_NAME_LENGTH == validation.MAX_ENTITY_KEY_LENGTH
    assert backends.MAX_PARAM_LENGTH == validation.MAX_PARAM_VAL_LENGTH
    assert backends.MAX_TAG_LENGTH == validation.MAX_TAG_VAL_LENGTH
    assert backends.DESCRIPTION_TAG == mlflow_tags.MLFLOW_RUN_NOTE
    assert backends.PARENT_TAG == mlflow_tags.MLFLOW_PARENT_RUN_ID


@pytest.mark.parametrize(
    "uri", ["/a b/c", "/a%20b", "/what?/no#1", "file:///a%2520b/c%3F", "mlruns/1"]
)
def test_local_uri_is_parsed_as_by_mlflow(uri):
    assert parse_local_path(uri) == Path(local_file_uri_to_path(uri))


@pytest.mark.parametrize("uri", ["mlflow-artifacts:/1/2/artifacts", "s3://bucket/1"])
def test_remote_uri_has_no_local_path(uri):
    assert parse_local_path(uri) is None


def test_error_in_a_batch_rolls_back_only_the_failed_write(database, experiment, client):
    writer = DirectWriter(database)
    run_id = writer.create_run(experiment, "run", {}).id

    def write_batch():
        with writer.batch_writes():
            writer.log(run_id, [MetricValue("committed", 1.0, 0, 0)], {}, {})
            writer.log(
                run_id, [MetricValue("rolled_back", 1.0, 0, 0)], {}, {"unstorable": [object()]}
            )

    with pytest.raises(StorageError, match="MLflow"):
        write_batch()
    assert client.get_run(run_id).data.metrics == {"committed": 1.0}


def test_changed_schema_falls_back_to_the_client(cli, database):
    assert isinstance(Store()._backend, DirectWriter)
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("ALTER TABLE metrics ADD COLUMN newer TEXT")
    assert type(Store()._backend) is ClientBackend
    (run,) = cli.run("fit --model MLP --data XOR --trainer.max_epochs=2")
    assert len(cli.get_history(run, "val/loss")) == 2


def test_sqlite_store_imports_no_large_library(database):
    program = """
import sys
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.store import Store
run = Store().start_run("run", {})
run.log_metrics({"loss": 1.0})
run.close()
assert RunResult.from_run(Store().list_jobs()[0], {"model": None}).metrics == {"loss": 1.0}
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"torch", "lightning", "mlflow", "sqlalchemy"}.isdisjoint(modules)
