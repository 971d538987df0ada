"""`fit --ckpt_path` on a finished run, which changes only if the further training succeeds."""

import pytest

from tests.jobs.support import XOR_FIT, get_tags, interrupt_command, load_checkpoint
from tests.support import build_spec

FIT = f"{XOR_FIT} --data.points=5 --data.noise=0.2"
EXTEND = "fit --trainer.max_epochs=5 --ckpt_path"


def read_run_state(cli, run):
    """Return the status, the logged values and the files of `run`."""
    record = cli.get_run(run)
    paths = cli.get_artifact_path(run, "").rglob("*")
    files = {path: path.read_bytes() for path in paths if path.is_file()}
    return record.info.status, record.data.to_dictionary(), files


@pytest.fixture(scope="module")
def finished_run(shared_cli):
    """A run of 2 epochs, which no test may change."""
    (run,) = shared_cli.run(FIT)
    return run


@pytest.fixture(scope="module")
def reference_run(shared_cli):
    """A run of 5 epochs without interruption."""
    (run,) = shared_cli.run(FIT, "--trainer.max_epochs=5")
    return run


def test_epoch_limit_below_the_checkpoint_is_rejected(shared_cli, finished_run):
    state = read_run_state(shared_cli, finished_run)
    error = shared_cli.expect_error(EXTEND, finished_run["run_id"], "--trainer.max_epochs=1")
    assert "trainer.max_epochs is 1" in error
    assert read_run_state(shared_cli, finished_run) == state


def test_failed_extension_is_a_separate_run(shared_cli, finished_run):
    state = read_run_state(shared_cli, finished_run)
    stopping = build_spec("lightning.pytorch.callbacks.EarlyStopping", monitor="missing")
    result = shared_cli.invoke(EXTEND, finished_run["run_id"], trainer={"callbacks": [stopping]})
    assert result.exit_code == 1
    assert shared_cli.list_runs()[-1].info.status == "FAILED"
    assert read_run_state(shared_cli, finished_run) == state


def test_changed_model_option_fine_tunes_in_a_new_run(shared_cli, finished_run):
    state = read_run_state(shared_cli, finished_run)
    path = shared_cli.get_artifact_path(finished_run)
    result = shared_cli.invoke("fit --json --model.lr=0.5 --ckpt_path", path)
    assert result.exit_code == 0, result.stderr
    (run,) = result.runs
    assert "model.lr" in result.stderr
    assert run["run_id"] != finished_run["run_id"]
    assert run["params"]["model.lr"] == 0.5
    assert [step for step, _ in shared_cli.get_history(run, "train/loss")] == [0, 1]
    assert read_run_state(shared_cli, finished_run) == state


def test_extended_run_equals_an_uninterrupted_one(shared_cli, reference_run):
    (run,) = shared_cli.run(FIT)
    (extended,) = shared_cli.run(EXTEND, shared_cli.get_artifact_path(run))
    record = shared_cli.get_run(run)
    assert extended["run_id"] == run["run_id"]
    assert record.data.params["resumed.1.trainer.max_epochs"] == "5"
    assert record.data.metrics["best/epoch"] == reference_run["metrics"]["best/epoch"]
    expected_history = shared_cli.get_history(reference_run, "val/loss")
    assert shared_cli.get_history(extended, "val/loss") == expected_history


def test_interrupted_extension_changes_the_run_only_once_it_finishes(cli, reference_run):
    (run,) = cli.run(FIT)
    state = read_run_state(cli, run)
    interrupt_command(cli, EXTEND, run["run_id"], save_index=1)
    assert read_run_state(cli, run) == state

    (extended,) = cli.run(EXTEND, run["run_id"])
    assert [record.info.run_id for record in cli.list_runs()] == [run["run_id"]]
    assert get_tags(cli, extended)["outcome"] == "finished"
    assert extended["metrics"] == reference_run["metrics"]


class TestMonitoredMetricThatNeverImproves:
    @pytest.fixture(scope="class")
    def run(self, shared_cli):
        callback = build_spec(
            "lightning.pytorch.callbacks.ModelCheckpoint", monitor="step", filename="best"
        )
        (run,) = shared_cli.run(XOR_FIT, trainer={"callbacks": [callback]})
        return run

    def test_last_checkpoint_is_current(self, shared_cli, run):
        epoch_count = len(shared_cli.get_history(run, "train/loss"))
        assert load_checkpoint(shared_cli, run)["global_step"] == epoch_count >= 2

    def test_extension_keeps_the_best_checkpoint(self, shared_cli, run):
        shared_cli.run(EXTEND, run["run_id"])
        assert load_checkpoint(shared_cli, run, "best.ckpt")["epoch"] == 0
