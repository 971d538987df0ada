import os
import subprocess
import sys
from itertools import count

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from lightning_bio.tracking.backends import DirectWriter
from lightning_bio.tracking.run import sanitize_name
from lightning_bio.train.steps import TaskSteps
from tests.support import THIRD_PARTY_MODEL, build_spec, strip_compile_notice

FIT = "fit --model GliaMLP --data XOR --trainer.max_epochs=3"
FLUSH_INTERVAL = "lightning_bio.tracking.run._FLUSH_INTERVAL_SECONDS"
STORE_ERROR = "the store is down"
LONG_TEXT = "θ" * 900


def read_model_options(cli, run):
    config = yaml.safe_load(cli.get_artifact_path(run, "config.yaml").read_text())
    return config["model"]["init_args"]


@pytest.fixture(scope="module")
def fit_run(shared_cli):
    (run,) = shared_cli.run(FIT, "--seed_everything=7 --model.hidden=[6]")
    return run


def test_finished_run_has_its_status_and_library_versions(shared_cli, fit_run):
    record = shared_cli.get_run(fit_run)
    assert record.info.status == "FINISHED"
    assert record.data.tags["version.torch"] == torch.__version__.partition("+")[0]


def test_options_and_seed_are_parameters(shared_cli, fit_run):
    expected = {"seed_everything": "7", "model.hidden": "[6]", "model": "GliaMLP"}
    assert shared_cli.get_run(fit_run).data.params.items() >= expected.items()


@pytest.mark.parametrize("metric", ["train/loss", "train/accuracy", "val/loss", "val/accuracy"])
def test_metric_is_logged_for_each_epoch(shared_cli, fit_run, metric):
    steps, values = zip(*shared_cli.get_history(fit_run, metric), strict=True)
    assert steps == (0, 1, 2)
    assert values[-1] == fit_run["metrics"][metric]


def test_stored_config_includes_defaults(shared_cli, fit_run):
    assert read_model_options(shared_cli, fit_run)["gamma"] == 0.269


def test_run_writes_only_to_the_database_and_mlruns(shared_cli, fit_run):
    assert shared_cli.get_artifact_path(fit_run).is_relative_to(shared_cli.directory / "mlruns")
    names = {path.name for path in shared_cli.directory.iterdir()}
    assert names <= {"mlflow.db", "mlflow.db.lock", "mlruns"}


def test_recorded_random_seed_reproduces_the_run(cli):
    (run,) = cli.run(FIT, "--seed_everything=true")
    (repeated_run,) = cli.run(FIT, f"--seed_everything={run['params']['seed_everything']}")
    assert repeated_run["metrics"] == run["metrics"]


def test_model_checkpoint_callback_writes_to_the_run(cli):
    callback = build_spec(
        "lightning.pytorch.callbacks.ModelCheckpoint", monitor="val/loss", filename="best"
    )
    (run,) = cli.run(FIT, trainer={"callbacks": [callback]})
    path = cli.get_artifact_path(run, "checkpoints/best.ckpt")
    (tested_run,) = cli.run("test --ckpt_path", path)
    assert tested_run["metrics"]["test/loss"] > 0


def test_metrics_are_written_in_one_batch(cli, monkeypatch):
    calls = []
    log = DirectWriter.log
    monkeypatch.setattr(DirectWriter, "log", lambda *args: calls.append(log(*args)))
    monkeypatch.setattr(FLUSH_INTERVAL, 1e9)
    cli.run(FIT)
    assert len(calls) == 3  # the first call has the tags, and the last marks the run as reported


def inject_write_failures(monkeypatch, failure_count):
    """Flush after each logging call, and make the first `failure_count` writes of metrics fail."""
    attempts = count()
    insert_rows = DirectWriter._insert_rows

    def insert_or_fail(writer, table, rows, *args):
        if table == "latest_metrics" and rows and next(attempts) < failure_count:
            raise OSError(STORE_ERROR)
        insert_rows(writer, table, rows, *args)

    monkeypatch.setattr(DirectWriter, "_insert_rows", insert_or_fail)
    monkeypatch.setattr(FLUSH_INTERVAL, 0)


def assert_one_complete_run(cli):
    (record,) = cli.list_runs()
    assert record.info.status == "FINISHED"
    assert record.data.params["model"] == "GliaMLP"
    assert len(cli.get_history({"run_id": record.info.run_id}, "val/loss")) == 3


def test_transient_store_failure_loses_no_metrics(cli, monkeypatch):
    inject_write_failures(monkeypatch, 3)
    result = cli.invoke(FIT)
    assert result.exit_code == 0
    assert STORE_ERROR not in result.stderr
    assert_one_complete_run(cli)


def test_metrics_are_stored_without_retraining_after_a_permanent_store_failure(cli, monkeypatch):
    with monkeypatch.context() as patch:
        inject_write_failures(patch, float("inf"))
        result = cli.invoke(FIT)
    assert result.exit_code == 1
    assert STORE_ERROR in result.stderr
    monkeypatch.delattr(TaskSteps, "compute_training_loss")  # so that training would raise
    cli.run(FIT)
    assert_one_complete_run(cli)


@pytest.fixture(scope="module")
def third_party_run(shared_cli):
    """The run of a model with a long option, unusual hyperparameters and unusual metric names."""
    model = THIRD_PARTY_MODEL | {"init_args": THIRD_PARTY_MODEL["init_args"] | {"note": LONG_TEXT}}
    (run,) = shared_cli.run("fit --data Digits --trainer.max_epochs=1", model=model)
    return run


def test_long_parameter_is_not_truncated(shared_cli, third_party_run):
    assert shared_cli.get_run(third_party_run).data.params["model.note"] == LONG_TEXT


def test_metric_names_with_special_characters_are_not_merged(shared_cli, third_party_run):
    metrics = shared_cli.get_run(third_party_run).data.metrics
    assert (metrics["α"], metrics["γ"]) == (1, 2)
    assert sorted(value for name, value in metrics.items() if name.startswith("top")) == [3, 4]


def test_checkpoint_with_paths_enums_and_modules_loads_safely(shared_cli, third_party_run):
    checkpoint = torch.load(shared_cli.get_artifact_path(third_party_run), weights_only=True)
    options = checkpoint["hyper_parameters"]
    assert options == {"directory": "somewhere", "colour": "RED", "note": LONG_TEXT}


def test_testing_a_third_party_checkpoint_continues_its_run(shared_cli, third_party_run):
    (run,) = shared_cli.run("test --ckpt_path", shared_cli.get_artifact_path(third_party_run))
    assert run["run_id"] == third_party_run["run_id"]


def test_value_that_exceeds_the_parameter_limit_is_in_the_config_file(cli):
    glia_counts = [10 + index % 6 for index in range(1600)]  # 6,400 characters
    (run,) = cli.run(
        FIT,
        "--model.hidden=[1600] --trainer.max_steps=1",
        f"--model.glia={glia_counts}".replace(" ", ""),
    )
    assert cli.get_run(run).data.params["model.glia"].startswith("in config.yaml")
    assert read_model_options(cli, run)["glia"] == glia_counts


@pytest.mark.slow
@given(st.lists(st.text("aα@#/. ", min_size=1) | st.text("ab", min_size=251), unique=True))
def test_sanitized_names_are_valid_and_distinct(names):
    sanitized_names = set(map(sanitize_name, names))
    assert len(sanitized_names) == len(names)
    for name in sanitized_names:
        _validate_metric_name(name)


@pytest.fixture(scope="module")
def sweep_runs(shared_cli):
    """A sweep whose learning rate is so high that the last epoch is not always the best."""
    command = "sweep --model GliaMLP --data Digits --trainer.max_epochs=6 --model.lr=0.5"
    return shared_cli.run(command, sweep={"grid": {"model.glia": [10, 2, 9]}})


@pytest.mark.usefixtures("sweep_runs")
def test_numeric_settings_sort_as_numbers(shared_cli):
    records = shared_cli.client.search_runs(
        ["1"],
        "tags.outcome = 'finished' and tags.setting LIKE 'glia%'",
        order_by=["metrics.`setting/model.glia`"],
    )
    assert [record.data.params["model.glia"] for record in records] == ["2", "9", "10"]


def test_best_epoch_and_its_score_are_logged(shared_cli, sweep_runs):
    for run in sweep_runs:
        expected = max(shared_cli.get_history(run, "val/accuracy"), key=lambda point: point[1])
        assert (run["metrics"]["best/epoch"], run["metrics"]["best/val/accuracy"]) == expected
    assert any(run["metrics"]["best/epoch"] < 5 for run in sweep_runs)


def test_nan_loss_marks_the_run_as_diverged(cli):
    result = cli.invoke(FIT, "--model.lr=1e38 --model.activation=relu --json")
    assert result.exit_code == 1
    (run,) = result.runs
    assert run["metrics"]["train/loss"] is None
    record = cli.get_run(run)
    assert record.info.status == "FAILED"
    assert record.data.tags["outcome"] == "diverged"


@pytest.mark.slow
@pytest.mark.parametrize(("user_value", "expected"), [(None, "true"), ("false", "false")])
def test_telemetry_is_disabled_unless_the_user_enables_it(user_value, expected):
    environment = dict(os.environ)
    del environment["MLFLOW_DISABLE_TELEMETRY"]
    if user_value:
        environment["MLFLOW_DISABLE_TELEMETRY"] = user_value
    code = """
import lightning_bio.tracking, os, sys
assert "mlflow" not in sys.modules
print(os.environ["MLFLOW_DISABLE_TELEMETRY"])
"""
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == expected


def test_concurrent_processes_can_create_the_databases(forked_python):
    # Each process reports that it is ready, and waits for a line of input.
    code = """
import sys
from lightning_bio.cli.main import run_cli
print(flush=True)
input()
sys.exit(run_cli(sys.argv[1:]))
"""
    arguments = [
        *["search", "--model=MLP", "--data=XOR", "--trainer.max_epochs=1"],
        *["--search.generations=1", "--search.population=2"],
        '--search.space={"model.lr": {"low": 0.01, "high": 0.1}}',
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [
        subprocess.Popen(
            [*forked_python, "-c", code, *arguments, f"--search.name={name}"], text=True, **pipes
        )
        for name in ("a", "a", "b")
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    errors = [strip_compile_notice(process.communicate()[1]) for process in processes]
    assert errors == [""] * 3
    assert [process.returncode for process in processes] == [0] * 3
