"""Listing jobs reads no more runs from the store than it needs."""

import pytest

import lightning_bio
from lightning_bio.tracking import store as store_module
from lightning_bio.tracking.run import Run


@pytest.fixture
def read_run_names(client, monkeypatch):
    """Store four jobs with one member each, and collect the names of the runs that are read."""
    store = store_module.Store()
    for index in range(4):
        parent = client.create_run(store._experiment.id, index + 1, run_name=f"job {index}")
        store.start_run("member", {}, store.find_run(parent.info.run_id))
    names = []

    def read_run(backend, record):
        names.append(record.name)
        return Run(backend, record)

    monkeypatch.setattr(store_module, "Run", read_run)
    return names


def test_limit_reads_only_listed_jobs(read_run_names):
    assert lightning_bio.runs(limit=2)["name"].tolist() == ["job 3", "job 2"]
    assert sorted(read_run_names) == ["job 2", "job 3"]


def test_sorting_reads_all_jobs_and_no_members(read_run_names):
    assert lightning_bio.runs(limit=1, sort="name")["name"].tolist() == ["job 0"]
    assert "member" not in read_run_names
