import math

import pytest

from lightning_bio.tracking.results import RunResult, format_failures
from lightning_bio.tracking.run_log import PRUNED_METRIC, Outcome
from lightning_bio.tracking.store import Store


@pytest.fixture
def store(client):
    return Store()


@pytest.fixture(params=["buffered", "partly stored"])
def pruned_run(request, store):
    run = store.start_run("trial 3", {})
    run.log_params({"model.lr": 0.1}, sortable=True)
    run.log_metrics({"val/accuracy": 0.25}, 0)
    if request.param == "partly stored":
        run.flush()
    run.log_metrics({"val/accuracy": 0.5, PRUNED_METRIC: 2}, 1)
    run.close(Outcome.PRUNED)
    return run


def test_pruned_run_is_marked_in_its_name_and_status(pruned_run, client):
    info = client.get_run(pruned_run.id).info
    assert (info.run_name, info.status) == ("trial 3 (pruned)", "KILLED")


def test_pruned_run_stores_its_scores_only_under_a_prefix(pruned_run, client):
    metrics = client.get_run(pruned_run.id).data.metrics
    finite_metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    assert finite_metrics == {"pruned/val/accuracy": 0.5, PRUNED_METRIC: 2, "setting/model.lr": 0.1}


def test_pruned_run_is_read_without_the_mark_and_the_prefix(pruned_run, store):
    for trial in pruned_run, store.find_run(pruned_run.id):
        assert (trial.title, trial.is_complete) == ("trial 3", True)
        assert trial.latest_metrics == {"val/accuracy": 0.5, PRUNED_METRIC: 2}
        assert trial.read_history("val/accuracy") == {0: 0.25, 1: 0.5}


def test_pruned_run_is_not_a_failure(pruned_run, store):
    for trial in pruned_run, store.find_run(pruned_run.id):
        result = RunResult.from_run(trial, {"model": None})
        assert result.is_pruned
        assert list(format_failures([result])) == []


def test_links_open_the_pages_for_model_training(store):
    run = store.start_run("run", {})
    page = f"#/experiments/1/runs/{run.id}"
    query = "workflowType=machine_learning"
    assert run.ui_link == f"{page}?{query}"
    assert run.format_file_link("a b/c.html") == f"{page}/artifacts/a%20b/c.html?{query}"


def test_winner_mark_is_in_the_name_but_not_in_the_title(store, client):
    run = store.start_run("trial 3", {})
    for is_winner, expected in (True, "trial 3 (winner)"), (False, "trial 3"):
        store.find_run(run.id).mark_winner(is_winner)
        assert client.get_run(run.id).info.run_name == expected
        assert store.find_run(run.id).title == "trial 3"


def test_closing_deletes_scratch_files_and_directories(store):
    run = store.start_run("run", {})
    for name in "trials/0/a.txt", "trials.tmp", "result.txt":
        run.write_file(name, "")
    run.close(Outcome.FINISHED, scratch="trials*")
    assert [path.name for path in run.directory.iterdir()] == ["result.txt"]


def test_metrics_are_listed_in_the_order_in_which_they_were_logged(store, client):
    run = store.start_run("run", {})
    names = ["test/accuracy", "constant/test/accuracy"]
    run.log_metrics(dict.fromkeys(names, 0.5))
    run.close(Outcome.FINISHED)
    assert list(client.get_run(run.id).data.metrics) == names
    assert list(store.find_run(run.id).latest_metrics) == names
