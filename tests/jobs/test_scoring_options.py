"""`test` and `validate` either apply an option or reject it."""

import pytest

from tests.support import create_fruit_table

OPTIONS = "--model MLP --model.lr=0.02 --data Table --data.path=fruit.csv --data.target=kind"


@pytest.fixture(scope="module")
def run(shared_cli):
    """A run that was trained with `data.random_labels`, and tested."""
    create_fruit_table().to_csv(shared_cli.directory / "fruit.csv", index=False)
    create_fruit_table(seed=1).to_csv(shared_cli.directory / "new.csv", index=False)
    command = "sweep --sweep.test=true --trainer.max_epochs=3"
    (run,) = shared_cli.run(command, OPTIONS, "--data.random_labels=0.1")
    return run


@pytest.mark.parametrize(
    ("command", "option", "value"),
    [
        ("test", "data.augment", '["RandomHorizontalFlip"]'),
        ("validate", "data.random_labels", "true"),
        ("test", "data.ignore", "width"),
        ("test", "data.val_size", "0.5"),
        ("validate", "model.lr", "0.5"),
        ("test", "optimizer", "SGD"),
        ("test --data.path=new.csv", "data.test_size", "0.5"),
    ],
)
def test_option_without_effect_is_rejected(shared_cli, run, command, option, value):
    error = shared_cli.expect_error(command, "--ckpt_path", run["run_id"], f"--{option}={value}")
    assert f"{option} has no effect" in error


def test_option_at_its_default_or_training_value_is_accepted(shared_cli, run):
    options = f"{OPTIONS} --data.random_labels=0 --data.batch_size=7"
    (tested,) = shared_cli.run("test --ckpt_path", run["run_id"], options)
    assert tested["metrics"]["test/accuracy"] == run["metrics"]["test/accuracy"]


def test_input_noise_applies_to_a_new_file(shared_cli, run):
    command = f"test --ckpt_path {run['run_id']} --data.path=new.csv"
    (clean,) = shared_cli.run(command)
    (noisy,) = shared_cli.run(command, "--data.input_noise=5")
    assert clean["metrics"]["test/accuracy"] > 0.9
    assert noisy["metrics"]["test/accuracy"] < 0.7
