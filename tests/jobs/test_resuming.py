"""When checkpoints are saved, and resuming after a full disk, a signal or a kill."""

import multiprocessing
import os
import signal
import subprocess

import pytest

from lightning_bio.tracking import checkpoints
from scripts import faults
from tests.jobs.support import XOR_FIT, assert_equal_weights, fail_saving, interrupt_command
from tests.support import ROOT, build_spec, strip_compile_notice

LOADER_WITH_WORKERS_SOURCE = """
from torch.utils.data import DataLoader
from tests.support import CustomDataModule

class Data(CustomDataModule):
    def train_dataloader(self):
        return DataLoader(self.train, 50, True, num_workers=1)
"""
SIGNALLING_MODEL_SOURCE = """
import os, signal
from lightning_bio.models import MLP

class Model(MLP):
    def on_train_epoch_start(self):
        if self.current_epoch == 1 and "TEST_SIGNAL" in os.environ:
            signal.raise_signal(int(os.environ["TEST_SIGNAL"]))
"""


@pytest.fixture
def fork_start_method():
    """Fork by default: a loader's worker would otherwise take many seconds to import torch."""
    original_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(original_method, force=True)


@pytest.mark.parametrize(
    ("time_fraction", "callbacks", "expected_epochs"),
    [
        (1e-9, [], [0, 4]),
        (1e9, [], [0, 1, 2, 4]),
        (1e-9, ["tests.support.BatchEndCallback"], [0, 1, 2, 3, 4]),
    ],
    ids=["no time for saving", "unlimited time", "user callback"],
)
def test_saving_is_limited_by_time_unless_user_code_runs(
    cli, monkeypatch, time_fraction, callbacks, expected_epochs
):
    saved_epochs = []

    def record_epoch(checkpoint, _path):
        saved_epochs.append(checkpoint["epoch"])

    monkeypatch.setattr(checkpoints, "write_checkpoint", record_epoch)
    monkeypatch.setattr(checkpoints, "_MAX_SAVING_TIME_FRACTION", time_fraction)
    cli.run(XOR_FIT, trainer={"max_epochs": 4, "callbacks": callbacks})
    assert saved_epochs == expected_epochs


def test_metrics_after_the_last_checkpoint_are_not_stored(cli, monkeypatch):
    with monkeypatch.context() as patch:
        fail_saving(patch, at=1)
        patch.setattr(checkpoints, "_MAX_SAVING_TIME_FRACTION", 1e-9)
        assert cli.invoke(XOR_FIT, "--model.lr_decay=0.1 --trainer.max_epochs=6").exit_code == 1
    (record,) = cli.list_runs()
    run_id = record.info.run_id
    assert len(cli.get_history({"run_id": run_id}, "val/loss")) == 1

    (run,) = cli.run("fit --trainer.max_epochs=3 --ckpt_path", run_id)
    assert run["run_id"] == run_id
    assert cli.get_history(run, "val/loss")[2:] == [(2, run["metrics"]["val/loss"])]


@pytest.mark.parametrize(
    ("name", "size_options", "seed"),  # each seed sends the signal in the middle of the job
    [("fit", "", 10), ("sweep", "--sweep.seeds=2", 7), ("search", "--search.generations=2", 5)],
    ids=["fit", "sweep", "search"],
)
def test_kill_at_a_random_time_changes_no_result(cli, monkeypatch, name, size_options, seed):
    command = (
        f"{faults.COMMANDS[name]} --data XOR --data.points=100 --data.noise=0.3 {size_options}"
    )
    monkeypatch.setitem(faults.COMMANDS, name, command)
    # The commands run in forks of this process, which then inherit the loaded kernels and parsers.
    interrupt_command(cli, command, save_index=0)
    assert faults.count_faults(1, seed, [name]) == 0


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_exits_nonzero_and_leaves_a_resumable_run(
    cli, forked_python, write_module, signal_number
):
    write_module("signalling", SIGNALLING_MODEL_SOURCE)
    command = "fit --model signalling.Model --data XOR --trainer.max_epochs=3"
    process = subprocess.run(
        [*forked_python, "-m", "lightning_bio", *command.split()],
        env={**os.environ, "TEST_SIGNAL": str(int(signal_number)), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 128 + signal_number
    assert len(strip_compile_notice(process.stderr).splitlines()) == 1
    (record,) = cli.list_runs()
    assert record.info.status == "KILLED"
    assert cli.load_weights({"run_id": record.info.run_id})

    (run,) = cli.run(command)
    assert run["run_id"] == record.info.run_id
    assert cli.get_run(run).info.status == "FINISHED"
    assert [step for step, _ in cli.get_history(run, "train/loss")] == [0, 1, 2]


def test_full_disk_error_gives_the_cause_and_the_command_to_resume(cli):
    stderr = interrupt_command(cli, XOR_FIT, "--fresh", save_index=0).stderr
    assert "No space left on device" in stderr
    assert "same command" in stderr
    assert "without --fresh" in stderr


def test_dropout_and_shuffling_resume_to_the_same_weights(cli):
    layers = [
        build_spec("Linear", in_features=2, out_features=9),
        build_spec("Dropout"),
        build_spec("Linear", in_features=9, out_features=2),
    ]
    model = build_spec("lightning_bio.models.Classifier", network=layers)
    command = "fit --data tests.support.CustomDataModule --trainer.max_epochs=4"
    (expected,) = cli.run(command, model=model)
    interrupt_command(cli, command, model=model, save_index=2)
    (resumed,) = cli.run(command, model=model)
    assert len(cli.list_runs()) == 2
    assert_equal_weights(cli, [resumed], [expected])
    assert cli.get_history(resumed, "train/loss") == cli.get_history(expected, "train/loss")


def test_loader_with_workers_resumes_to_the_same_weights(cli, write_module, fork_start_method):
    write_module("loaders", LOADER_WITH_WORKERS_SOURCE)
    command = "fit --model MLP --data loaders.Data --trainer.max_epochs=3"
    (expected,) = cli.run(command)
    interrupt_command(cli, command, save_index=1)
    assert_equal_weights(cli, cli.run(command), [expected])
