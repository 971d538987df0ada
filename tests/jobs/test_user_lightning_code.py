"""With a user's Lightning code, a run's scores are of its final weights and of unseen samples."""

import errno
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lightning_bio.tracking import checkpoints
from tests.support import build_spec, create_fruit_table, write_images
from tests.train.sweeps import train_network, train_sweep

pytestmark = pytest.mark.slow

MODULE = "tests.jobs.user_lightning_code"
OPTIONS = {
    "model": f"{MODULE}.PlateauModel",
    "data": f"{MODULE}.SeededLoaders",
    "trainer.max_epochs": 4,
}
ARGS = " ".join(f"--{name}={value}" for name, value in OPTIONS.items())


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A network that was not tested."""
    return train_sweep(OPTIONS, tmp_path_factory.mktemp("fitted"))[0]


@pytest.fixture(scope="module")
def tested(tmp_path_factory):
    return train_sweep(OPTIONS, tmp_path_factory.mktemp("tested"), test=True)[0]


def test_reusing_validation_step_for_testing_keeps_the_validation_scores(fitted, tested):
    assert tested.metrics["val/loss"] == fitted.metrics["val/loss"]
    assert tested.metrics["test/val/loss"] != tested.metrics["val/loss"]


def test_testing_a_search_winner_keeps_its_validation_scores(cli, tested):
    search = {"space": {"model.lr": [0.3]}, "population": 2, "generations": 1, "metric": "val/loss"}
    winner = cli.run("search --workers=1", ARGS, search=search)[0]
    for name in ("val/loss", "test/val/loss"):
        assert winner["metrics"][name] == tested.metrics[name]
    assert cli.load_weights(winner)


def test_best_epoch_is_an_epoch_when_metrics_are_logged_by_step(fitted):
    losses = fitted.get_history("val/loss")
    best_step = min(losses, key=losses.get)
    assert fitted.metrics["best/epoch"] == fitted.get_history("epoch")[best_step] != best_step


def test_weights_that_a_callback_restores_are_validated_again(cli):
    (restored,) = cli.run("fit", ARGS, f"--trainer.callbacks+={MODULE}.RestoreFirstEpoch")
    expected_loss = train_network(OPTIONS | {"trainer.max_epochs": 1}).metrics["val/loss"]
    assert restored["metrics"]["val/loss"] == expected_loss
    assert cli.get_run(restored).data.metrics["val/loss"] == expected_loss


def test_plateau_scheduler_and_loader_generator_resume_exactly(fitted, monkeypatch):
    write_checkpoint = checkpoints.write_checkpoint
    written_paths = []

    def write_two_checkpoints(checkpoint, path):
        if len(written_paths) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_checkpoint(checkpoint, path)
        written_paths.append(path)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.RunCheckpoints, "is_save_due", lambda self: True)
        patch.setattr(checkpoints, "write_checkpoint", write_two_checkpoints)
        with pytest.raises(OSError, match="No space"):
            train_sweep(OPTIONS, "interrupted")
    (resumed,) = train_sweep(OPTIONS, "interrupted")
    assert written_paths[-1] == resumed.checkpoint_path
    assert_close(resumed.load_weights(), fitted.load_weights(), atol=0, rtol=0)


def test_best_checkpoint_is_replaced_only_if_further_training_succeeds(cli):
    callback = build_spec(
        "lightning.pytorch.callbacks.ModelCheckpoint", monitor="countdown", filename="{epoch}"
    )
    (run,) = cli.run("fit", ARGS, trainer={"callbacks": [callback]})
    directory = cli.get_artifact_path(run).parent
    resume_command = f"fit --trainer.max_epochs=7 --ckpt_path {run['run_id']}"

    Path("fail").touch()
    assert cli.invoke(resume_command).exit_code == 1
    assert {path.name for path in directory.iterdir()} == {"epoch=3.ckpt", "last.ckpt"}

    Path("fail").unlink()
    cli.run(resume_command)
    assert {path.name for path in directory.iterdir()} == {"epoch=6.ckpt", "last.ckpt"}


def test_augmentation_does_not_hide_a_leak_into_the_test_set(cli):
    write_images(Path("pictures"), 7)
    (run,) = cli.run(f"fit --model MLP --data {MODULE}.JitteredImages --trainer.max_epochs=1")
    assert re.search(r"\b14\b.*\b14\b", cli.expect_error("test --ckpt_path", run["run_id"]))


def test_random_training_samples_cause_a_notice_in_testing(cli):
    (run,) = cli.run(f"fit --model MLP --data {MODULE}.RandomTrainingData --trainer.max_epochs=1")
    assert "augmented" in cli.invoke("test --ckpt_path", run["run_id"]).stdout


def test_callback_default_that_json_cannot_represent_is_omitted():
    callback = build_spec("lightning.pytorch.callbacks.StochasticWeightAveraging", swa_lrs=0.01)
    options = {"model": "MLP", "data": "XOR", "trainer.max_epochs": 5}
    network = train_network(options | {"trainer.callbacks": [callback]})
    assert "Unable" not in json.dumps(network.config)  # jsonargparse's "Unable to serialize"
    assert all(map(torch.is_tensor, network.load_weights().values()))


@pytest.fixture(scope="module")
def moved_data_run(shared_cli):
    """A run whose table has since moved to `moved.csv`."""
    create_fruit_table().to_csv(shared_cli.directory / "fruit.csv", index=False)
    (run,) = shared_cli.run(
        "fit --model MLP --data Table --data.path=fruit.csv --data.target=kind",
        "--trainer.max_epochs=10",
    )
    shutil.move(shared_cli.directory / "fruit.csv", shared_cli.directory / "moved.csv")
    return run


def test_moved_data_file_is_recognised_in_validation_and_resumption(shared_cli, moved_data_run):
    args = f"--data.path=moved.csv --ckpt_path {moved_data_run['run_id']}"
    (validated,) = shared_cli.run("validate", args)
    assert validated["metrics"] == moved_data_run["metrics"]
    (resumed,) = shared_cli.run("fit --trainer.max_epochs=11", args)
    assert resumed["run_id"] == moved_data_run["run_id"]


@pytest.fixture(scope="module")
def partly_tested_sweep(shared_cli):
    """The command of a sweep of three runs, of which one has been tested."""
    command = "sweep --model MLP --data XOR --trainer.max_epochs=1 --sweep.seeds=3 --sweep.name=s"
    first_run, *_ = shared_cli.run(command)
    shared_cli.run("test --ckpt_path", first_run["run_id"])
    return command


def test_sweep_summary_gives_the_run_count_of_a_partial_mean(shared_cli, partly_tested_sweep):
    assert "(of 1)" in shared_cli.invoke(partly_tested_sweep).stdout


@pytest.mark.usefixtures("partly_tested_sweep")
def test_report_rejects_a_metric_that_only_some_runs_have(shared_cli):
    message = shared_cli.expect_error("report s --metric test/loss")
    assert re.search(r"\b1\b.*\b3\b.*test/loss", message)
