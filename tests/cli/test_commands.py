"""`fit`, `validate` and `test` through the command line, and its errors for invalid input."""

from pathlib import Path

import pytest

from lightning_bio.data import XOR
from lightning_bio.models import GliaMLP
from tests.support import create_quiet_trainer, write_idx

FIT = "fit --model GliaMLP --data XOR --trainer.max_epochs=2"


@pytest.fixture(scope="module")
def trained_run(shared_cli):
    noisy_data = "--data.points=5 --data.noise=0.3 --data.seed=3"  # so that the seed matters
    (run,) = shared_cli.run(FIT, "--model.glia=4 --model.theta=0.1", noisy_data)
    return run


def test_validate_reproduces_the_scores_from_the_checkpoint_alone(shared_cli, trained_run):
    (run,) = shared_cli.run("validate --ckpt_path", shared_cli.get_artifact_path(trained_run))
    assert run["run_id"] == trained_run["run_id"]
    assert run["metrics"] == pytest.approx(trained_run["metrics"])


def test_test_scores_are_added_to_the_training_run(shared_cli, trained_run):
    run_count = len(shared_cli.list_runs())
    (run,) = shared_cli.run("test --ckpt_path", trained_run["run_id"])
    assert len(shared_cli.list_runs()) == run_count
    stored_metrics = shared_cli.get_run(trained_run).data.metrics
    assert stored_metrics["test/accuracy"] == run["metrics"]["test/accuracy"]


def test_scores_under_other_options_get_a_new_run(shared_cli, trained_run):
    checkpoint_path = shared_cli.get_artifact_path(trained_run)
    (run,) = shared_cli.run("validate --model.glia=0 --ckpt_path", checkpoint_path)
    assert run["run_id"] != trained_run["run_id"]
    assert run["metrics"]["val/loss"] != trained_run["metrics"]["val/loss"]


def test_checkpoint_of_another_shape_is_rejected(shared_cli, trained_run):
    checkpoint_path = shared_cli.get_artifact_path(trained_run)
    assert "network." in shared_cli.expect_error(
        "test --model.hidden=[3] --ckpt_path", checkpoint_path
    )


def test_final_scores_are_of_the_final_weights_if_training_stops_within_an_epoch(cli):
    (run,) = cli.run(
        "fit --model GliaMLP --data XOR --data.batch_size=1 --trainer.max_epochs=2 --trainer.max_steps=6"
    )
    (validation,) = cli.run("validate --ckpt_path", cli.get_artifact_path(run))
    assert validation["metrics"]["val/loss"] == pytest.approx(run["metrics"]["val/loss"])


def test_checkpoint_of_a_users_trainer_is_validated(cli):
    trainer = create_quiet_trainer(max_epochs=1)
    trainer.fit(GliaMLP([7], alpha=0.9, theta=0.2), XOR(points=5, noise=0.3, seed=4))
    trainer.save_checkpoint("user.ckpt")
    (run,) = cli.run("validate --ckpt_path user.ckpt")
    assert run["metrics"]["val/loss"] == pytest.approx(trainer.callback_metrics["val/loss"].item())


def test_optimizer_options_replace_the_models_optimizer(cli):
    (run,) = cli.run(FIT, "--optimizer SGD --optimizer.lr=0 --model.glia=0")
    (_, first_loss), (_, second_loss) = cli.get_history(run, "val/loss")
    assert first_loss == second_loss


@pytest.mark.parametrize("command", ["fit", "sweep --sweep.seeds=2"])
@pytest.mark.parametrize(
    "options",
    [
        "--trainer.fast_dev_run=true",
        "--data.val_size=0",
        "--trainer.precision=bf16-mixed",
        "--trainer.precision=64",
    ],
)
def test_common_trainer_option_trains(cli, command, options):
    runs = cli.run(command, "--model GliaMLP --data Digits --trainer.max_epochs=1", options)
    assert runs
    for run in runs:
        assert 0 < run["metrics"]["train/loss"] < 3


@pytest.mark.parametrize(
    ("args", "expected_texts"),
    [
        (f"{FIT} --model.thta=1", ["unknown option model.thta"]),
        (f"{FIT} --colour=red", ["--colour"]),
        (f"{FIT} --model.theta=1.5", ["theta", "between 0 and 1", "1.5"]),
        (f"{FIT} --model.theta=high", ["model.theta", "float", "high"]),
        (f"{FIT} --model.hidden=[0]", ["hidden", "not 0"]),
        (f"{FIT} --model.hidden=[90000,90000]", ["weight", "1,000,000,000"]),
        (f"{FIT} --model.glia=[1,2]", ["glia", "2"]),
        (f"{FIT} --data.batch_size=0", ["batch_size"]),
        (f"{FIT} --data Digits --data.val_size=5000", ["val_size"]),
        (f"{FIT} --trainer.max_epochs=-5", ["max_epochs"]),
        (f"{FIT} --data Digits --model.num_classes=3", ["3", "10"]),
        (f"{FIT} --optimizer SGD --model.lr=0.5", ["model.lr", "--optimizer"]),
        ("fit --model Glial --data XOR", ["model", "Glial"]),
        ("fit --model MLP", ["--data"]),
        ("fit --data XOR", ["--model"]),
        ("fit --config none.yaml", ["none.yaml"]),
        ("test --model MLP --data XOR", ["--ckpt_path"]),
        ("test --ckpt_path mlflow.db", ["mlflow.db"]),
    ],
)
def test_invalid_option_is_named_before_any_run(shared_cli, args, expected_texts):
    message = shared_cli.expect_error(args)
    for text in expected_texts:
        assert text in message


def test_corrupt_data_file_is_named_before_any_run(cli):
    write_idx(Path())
    Path("t10k-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b")
    assert "t10k-images-idx3-ubyte.gz" in cli.expect_error(
        "fit --model MLP --data MNIST --data.root=."
    )


def test_data_file_in_place_of_a_class_is_rejected_without_its_contents(cli, tmp_path):
    (tmp_path / "table.csv").write_text("size,label\n0.125,ill\n")
    message = cli.expect_error("fit --model MLP --data table.csv")
    assert "--data.path" in message
    assert "0.125" not in message


def test_type_error_ends_with_the_value(cli):
    message = cli.expect_error('sweep --model MLP --data XOR --sweep.grid={"model.lr":0.1}')
    assert message.endswith("not 0.1\n")
