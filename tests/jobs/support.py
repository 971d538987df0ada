"""Commands and helpers that the tests of jobs and searches share."""

import errno
from itertools import count

import optuna
import pytest
import torch
from torch.testing import assert_close

from lightning_bio.tracking import checkpoints

XOR_OPTIONS = "--model MLP --data XOR --trainer.max_epochs=2"
XOR_FIT = f"fit {XOR_OPTIONS}"
XOR_SWEEP = f"sweep {XOR_OPTIONS}"
XOR_SEARCH = (
    f"search {XOR_OPTIONS} --search.population=2 --search.generations=1 --search.metric=val/loss"
    ' --search.space={"model.lr":{"low":0.01,"high":0.5}}'
)


def fail_saving(monkeypatch, at):
    """Save after every epoch, and raise ENOSPC at the checkpoint with the 0-based index `at`."""
    write_checkpoint = checkpoints.write_checkpoint
    call_indices = count()

    def write_or_fail(*args):
        if next(call_indices) == at:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_checkpoint(*args)

    monkeypatch.setattr(checkpoints, "write_checkpoint", write_or_fail)
    monkeypatch.setattr(checkpoints, "_MAX_SAVING_TIME_FRACTION", 1e9)


def interrupt_command(cli, *args, save_index, **sections):
    """Run a command whose disk is full at checkpoint `save_index`, and return its result."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        fail_saving(monkeypatch, save_index)
        result = cli.invoke(*args, **sections)
    assert result.exit_code == 1, result.stderr
    return result


def list_run_ids(runs):
    return [run["run_id"] for run in runs]


def get_tags(cli, run):
    return cli.get_run(run).data.tags


def get_parent_run(cli, run):
    """Return the parent of `run`, in the form that the methods of `cli` accept."""
    return {"run_id": get_tags(cli, run)["mlflow.parentRunId"]}


def index_by_trial(cli, runs):
    """Return a search's `runs` by trial number."""
    return {int(get_tags(cli, run)["trial"]): run for run in runs}


def load_checkpoint(cli, run, name="last.ckpt"):
    return torch.load(cli.get_artifact_path(run, f"checkpoints/{name}"), weights_only=True)


def load_study(cli, name):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{cli.directory / 'optuna.db'}")


def assert_equal_weights(cli, actual_runs, expected_runs, tolerance=0):
    actual = [cli.load_weights(run) for run in actual_runs]
    expected = [cli.load_weights(run) for run in expected_runs]
    assert_close(actual, expected, atol=tolerance, rtol=0)
