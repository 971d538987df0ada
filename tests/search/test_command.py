"""The `search` command: its runs, its study, its samplers and its failures."""

import sys
import urllib.request
from pathlib import Path

import pytest
import torch

from lightning_bio.train.steps import TaskSteps
from tests.jobs.support import (
    XOR_SEARCH,
    assert_equal_weights,
    get_parent_run,
    get_tags,
    list_run_ids,
    load_study,
)
from tests.processes import find_free_port, run_server

SEARCH = (
    "search --model GliaMLP --data XOR --data.points=20 --data.noise=0.3 --trainer.max_epochs=1"
    " --search.name=study"
)
GLIA_SPACE = {
    "model.alpha": {"low": 0, "high": 1},
    "model.lr": {"low": 0.001, "high": 0.1, "log": True},
    "model.hidden": {"low": 3, "high": 9, "layers": {"low": 1, "high": 2}},
    "model.glia": {"low": 0, "high": 15, "per_neuron": True},
}


def build_section(space=GLIA_SPACE, **options):
    return {"space": space, "population": 4, "generations": 2, **options}


def list_trial_states(cli):
    return [trial.state.name for trial in load_study(cli, "study").trials]


@pytest.fixture(scope="module")
def runs(shared_cli):
    """The runs of a search of 8 trials, the winner first."""
    return shared_cli.run(SEARCH, search=build_section())


@pytest.fixture(scope="module")
def parent(shared_cli, runs):
    return get_parent_run(shared_cli, runs[0])


def test_winner_has_the_best_validation_score(shared_cli, runs, parent):
    winner = runs[0]
    assert winner["metrics"]["val/accuracy"] == max(run["metrics"]["val/accuracy"] for run in runs)
    assert load_study(shared_cli, "study").best_trial.user_attrs["run_id"] == winner["run_id"]
    assert get_tags(shared_cli, parent)["winner"] == winner["run_id"]


def test_each_trial_has_one_run_under_the_parent(shared_cli, runs, parent):
    children = [
        record.info.run_id
        for record in shared_cli.list_runs()
        if record.data.tags.get("mlflow.parentRunId") == parent["run_id"]
    ]
    assert sorted(children) == sorted(list_run_ids(runs))
    assert len(children) == len(load_study(shared_cli, "study").trials) == 8
    assert shared_cli.get_run(parent).info.run_name == "search study"


def test_only_the_winner_is_tested(shared_cli, runs, parent):
    tested_runs = [run for run in runs if "test/accuracy" in shared_cli.get_run(run).data.metrics]
    assert tested_runs == runs[:1]
    metrics = shared_cli.get_run(parent).data.metrics
    assert [name for name in metrics if name.endswith("test/accuracy")] == ["winner/test/accuracy"]
    assert metrics["winner/test/accuracy"] == runs[0]["metrics"]["test/accuracy"]


def test_trials_are_distinct(runs):
    assert len({str(run["params"]) for run in runs}) == 8


def test_integer_bounds_of_a_float_option_sample_floats(runs):
    assert len({run["params"]["model.alpha"] for run in runs[1:]}) > 3


def test_per_neuron_counts_match_the_widths_and_are_not_parameters(shared_cli, runs):
    for run in runs:
        assert list(map(len, run["params"]["model.glia"])) == run["params"]["model.hidden"]
    assert max(len(trial.params) for trial in load_study(shared_cli, "study").trials) <= 5


def test_fit_reproduces_the_winner_from_its_config(shared_cli, runs, parent):
    path = shared_cli.get_artifact_path(parent, "winner/config.yaml")
    assert_equal_weights(shared_cli, shared_cli.run("fit --config", path), runs[:1], tolerance=1e-4)


def test_study_opens_in_optuna_dashboard(shared_cli, runs, forked_python):
    port = find_free_port()
    script = Path(sys.executable).parent / "optuna-dashboard"
    command = [*forked_python, script, "sqlite:///optuna.db", f"--port={port}"]
    url = f"http://127.0.0.1:{port}/api/studies"
    with (
        run_server(command, url, cwd=shared_cli.directory),
        urllib.request.urlopen(f"{url}/1") as response,
    ):
        assert response.read().decode().count('"state": "Complete"') >= 8


@pytest.mark.parametrize("resume_option", ["", "--resume"])
def test_study_name_with_other_settings_is_rejected(shared_cli, runs, resume_option):
    error = shared_cli.expect_error(
        SEARCH, resume_option, "--model.gamma=0.5", search=build_section()
    )
    for text in ("model.gamma", "0.269", "0.5", "--search.name"):
        assert text in error


def test_resume_takes_omitted_options_from_the_named_study(cli):
    command = f"{XOR_SEARCH} --search.name=study"
    first_runs = cli.run(command, "--model.hidden=[3]")
    result = cli.invoke(command, "--search.generations=2 --resume --json")
    assert "'study'" in result.stderr
    assert set(list_run_ids(first_runs)) < set(list_run_ids(result.runs))
    assert [run["params"]["model.hidden"] for run in result.runs] == [[3]] * 4


def test_more_generations_extend_the_study_without_repeats(cli):
    command = f"{XOR_SEARCH} --search.sampler=TPESampler"
    cli.run(command)
    runs = cli.run(command, "--search.generations=2")
    assert len(cli.list_runs()) == 1 + 4
    assert len({run["params"]["model.lr"] for run in runs}) == 4


def test_exhausted_sampler_ends_the_search(cli):
    search = build_section({"model.glia": [0, 1, 2, 3]}, generations=5)
    runs = cli.run(SEARCH, "--search.sampler=BruteForceSampler", search=search)
    assert sorted(run["params"]["model.glia"] for run in runs) == [0, 1, 2, 3]


def test_options_of_every_section_can_be_searched(cli):
    space = {
        "data.batch_size": [64, 200],
        "trainer.max_epochs": {"low": 1, "high": 2},
        "model.hidden": [[4], [3, 3]],
        "model": ["MLP", "GliaMLP"],
    }
    search = build_section(space, metric="val/loss", population=8, generations=1)
    runs = cli.run(SEARCH, search=search)
    assert runs[0]["metrics"]["val/loss"] == min(run["metrics"]["val/loss"] for run in runs)
    for option in space:
        assert len({str(run["params"][option]) for run in runs}) == 2
    for run in runs:
        assert len(cli.get_history(run, "val/loss")) == run["params"]["trainer.max_epochs"]


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({"population": 4}, "search.space"),
        (build_section({"model.theta": {"low": 0, "high": 2}}), "theta"),
        (build_section({"model.thta": {"low": 0, "high": 1}}), "model.thta"),
        (build_section({"model.hidden": {"low": 0, "high": 4}}), "hidden"),
        (build_section(metric="test/accuracy"), "search.metric=test/accuracy"),
        (build_section(metric="val/acc"), "search.metric"),
        (build_section(generations=0), "search.generations"),
        (build_section(seeds=2, pruner="MedianPruner"), "search.pruner"),
    ],
)
def test_invalid_search_option_is_named(cli, search, expected):
    assert expected in cli.expect_error(SEARCH, search=search)


def test_search_continues_after_failed_and_diverged_trials(cli):
    search = build_section({"model.hidden": [[4], [20]], "model.lr": [0.01, 1e38]})
    options = "--model tests.support.FailingMLP --search.sampler=BruteForceSampler"
    winner, *other_runs = cli.run(SEARCH, options, search=search)
    assert get_tags(cli, winner)["outcome"] == "finished"
    outcomes = sorted(get_tags(cli, run)["outcome"] for run in other_runs)
    assert outcomes == ["diverged", "failed", "failed"]
    assert sorted(list_trial_states(cli)) == ["COMPLETE", "FAIL", "FAIL", "FAIL"]


def test_search_in_which_every_trial_failed_is_not_reused(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(TaskSteps, "score_batch")
        result = cli.invoke(XOR_SEARCH)
    assert result.exit_code != 0
    assert "val/loss" in result.stderr
    assert [get_tags(cli, run)["outcome"] for run in cli.run(XOR_SEARCH)] == ["finished"] * 2


def test_device_fault_stops_a_search_without_failing_a_trial(cli, monkeypatch):
    command = f"{XOR_SEARCH} --search.generations=2"
    expected_runs = cli.run(command, "--search.name=uninterrupted")
    # The earlier search, and this one's parent and first generation.
    run_count_before_fault = len(cli.list_runs()) + 3
    score_batch = TaskSteps.score_batch
    faults = [
        RuntimeError("CUDA error: unspecified launch failure"),
        torch.OutOfMemoryError("another program holds all the memory"),
    ]
    for fault in faults:

        def fail_in_second_generation(*args, fault=fault):
            if len(cli.list_runs()) > run_count_before_fault:
                raise fault
            return score_batch(*args)

        with monkeypatch.context() as patch:
            patch.setattr(TaskSteps, "score_batch", fail_in_second_generation)
            result = cli.invoke(command, "--search.name=study")
        assert result.exit_code == 1
        assert str(fault) in result.stderr
        assert "same command" in result.stderr

    runs = cli.run(command, "--search.name=study")
    assert [run["params"] for run in runs] == [run["params"] for run in expected_runs]
    assert list_trial_states(cli) == ["COMPLETE"] * 4
