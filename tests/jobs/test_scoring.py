"""`test` scores no sample that a network was trained on, and logs to the run of its weights."""

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_bio
from lightning_bio.data import Digits, Table
from lightning_bio.jobs.leakage import DATA_CHANGED
from lightning_bio.models import MLP
from tests.support import create_quiet_trainer

MLP_ON_TABLE = "--model MLP --model.lr=0.05 --data Table --data.path=t.csv --data.target=y"
MLP_ON_USER_DATA = "--model MLP --data user_data.Data"
LEAK_MESSAGE = "trained or selected on"
USER_DATA_SOURCE = """
import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

class Data(lightning.LightningDataModule):
    def setup(self, stage):
        dataset = TensorDataset({inputs}, torch.arange(90) % 2)
        self.splits = random_split(dataset, [50, 20, 20], {generator})

    def train_dataloader(self):
        return DataLoader(self.splits[0], 10, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.splits[1], 10)

    def test_dataloader(self):
        return DataLoader(self.splits[{test_split}], 10)
"""
LEAKS = {
    "tests_on_validation_split": {"test_split": 1},
    "resplits_in_each_stage": {"generator": "torch.Generator().manual_seed(len(stage))"},
}


def create_table(row_count=150, seed=0):
    """Return `row_count` rows of three features and a class `y`, all drawn from `seed`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)).round(4)).add_prefix("f")
    return table.assign(y=rng.choice(["a", "b"], row_count))


def format_user_data(
    inputs="torch.randn(90, 4, generator=torch.Generator().manual_seed(0))",
    generator="torch.default_generator",
    test_split=2,
):
    return USER_DATA_SOURCE.format(inputs=inputs, generator=generator, test_split=test_split)


def compute_loss(checkpoint_path, table):
    """Return the cross-entropy of the checkpoint's predictions for `table`."""
    predictions = lightning_bio.load(checkpoint_path).predict(table.drop(columns="y"))
    return -np.log(np.where(table.y == "a", predictions["p(a)"], predictions["p(b)"])).mean()


def score_table(cli, checkpoint_path, table):
    """Run `test` on `table` as a new file, and return the run."""
    table.to_csv(cli.directory / "new.csv", index=False)
    (run,) = cli.run("test --data.path=new.csv --ckpt_path", checkpoint_path)
    return run


@pytest.fixture(scope="module")
def tested_run(shared_cli):
    """A run that was trained on `create_table()`, and then tested on its held-out rows."""
    create_table().to_csv(shared_cli.directory / "t.csv", index=False)
    (run,) = shared_cli.run("fit", MLP_ON_TABLE, "--trainer.max_epochs=3")
    (tested_run,) = shared_cli.run("test --ckpt_path", run["run_id"])
    return tested_run


@pytest.fixture
def checkpoint_path(shared_cli, tested_run):
    return shared_cli.get_artifact_path(tested_run)


@pytest.fixture
def training_file(shared_cli, tested_run):
    """The path of the table of `tested_run`, which is restored after the test."""
    path = shared_cli.directory / "t.csv"
    contents = path.read_bytes()
    yield path
    path.write_bytes(contents)


@pytest.fixture
def relabelled_training_rows(training_file):
    rows = Table(training_file, "y").splits.train_x.rows[:5]
    return create_table().iloc[rows].assign(y="a")


@pytest.fixture
def format_1_checkpoint(checkpoint_path, tmp_path):
    """A copy of the checkpoint in format 1, which has no hashes of the samples."""
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    metadata = checkpoint["lightning_bio"]
    metadata["format"] = 1
    del metadata["samples"], metadata["code"]
    torch.save(checkpoint, tmp_path / "format_1.ckpt")
    return tmp_path / "format_1.ckpt"


@pytest.mark.parametrize(
    "changed_table",
    [pd.concat([create_table(), create_table(9, seed=1)]), create_table().sort_values("f0")],
    ids=["appended", "sorted"],
)
class TestChangedTrainingFile:
    @pytest.fixture(autouse=True)
    def change_file(self, training_file, changed_table):
        changed_table.to_csv(training_file, index=False)

    def test_held_out_rows_are_still_scored(self, shared_cli, tested_run):
        assert shared_cli.run("test --ckpt_path", tested_run["run_id"]) == [tested_run]

    def test_validate_is_rejected(self, shared_cli, checkpoint_path):
        error = shared_cli.expect_error("validate --ckpt_path", checkpoint_path)
        assert "t.csv has changed" in error

    def test_resuming_is_rejected(self, shared_cli, checkpoint_path):
        error = shared_cli.expect_error("fit --trainer.max_epochs=9 --ckpt_path", checkpoint_path)
        assert DATA_CHANGED in error


def test_file_with_edited_rows_is_rejected(shared_cli, checkpoint_path, training_file):
    create_table().round(2).to_csv(training_file, index=False)
    assert "t.csv has changed" in shared_cli.expect_error("test --ckpt_path", checkpoint_path)


def test_new_split_of_the_training_file_is_rejected(shared_cli, checkpoint_path):
    error = shared_cli.expect_error("test --data.seed=1 --ckpt_path", checkpoint_path)
    assert "split t.csv" in error


@pytest.mark.parametrize("row_count", [1, 37])
def test_new_file_is_scored_whole_in_a_new_run(shared_cli, tested_run, checkpoint_path, row_count):
    table = create_table(row_count, seed=1)
    run = score_table(shared_cli, checkpoint_path, table[["y", "f2", "f1", "f0"]])
    loss = run["metrics"]["test/loss"]
    assert loss == pytest.approx(compute_loss(checkpoint_path, table), rel=1e-5)
    assert shared_cli.get_run(run).data.metrics["test/loss"] == loss
    history = shared_cli.get_history(tested_run, "test/loss")
    assert history == [(3, tested_run["metrics"]["test/loss"])]


def test_training_rows_in_a_new_file_are_excluded_whatever_their_labels(
    shared_cli, checkpoint_path, relabelled_training_rows
):
    new_rows = create_table(20, seed=1)
    run = score_table(shared_cli, checkpoint_path, pd.concat([relabelled_training_rows, new_rows]))
    expected = compute_loss(checkpoint_path, new_rows)
    assert run["metrics"]["test/loss"] == pytest.approx(expected, rel=1e-5)


def test_file_of_only_training_rows_is_rejected(
    shared_cli, checkpoint_path, relabelled_training_rows
):
    relabelled_training_rows.to_csv(shared_cli.directory / "new.csv", index=False)
    error = shared_cli.expect_error("test --data.path=new.csv --ckpt_path", checkpoint_path)
    assert "new.csv has no sample" in error


def test_copy_of_the_training_file_gives_the_held_out_score(
    shared_cli, tested_run, checkpoint_path
):
    run = score_table(shared_cli, checkpoint_path, create_table())
    assert run["metrics"]["test/loss"] == pytest.approx(tested_run["metrics"]["test/loss"])


@pytest.mark.parametrize("path", ["t.csv", "copy.csv"])
def test_format_1_checkpoint_is_scored_on_its_held_out_rows(
    shared_cli, tested_run, format_1_checkpoint, path
):
    create_table().to_csv(shared_cli.directory / "copy.csv", index=False)
    (run,) = shared_cli.run(f"test --data.path={path} --ckpt_path", format_1_checkpoint)
    assert run["metrics"]["test/loss"] == pytest.approx(tested_run["metrics"]["test/loss"])


def test_format_1_checkpoint_detects_changed_data_by_its_validation_loss(
    shared_cli, format_1_checkpoint, training_file
):
    pd.concat([create_table(), create_table(1, seed=1)]).to_csv(training_file, index=False)
    assert DATA_CHANGED in shared_cli.expect_error("test --ckpt_path", format_1_checkpoint)


def test_export_has_no_fingerprints(shared_cli, checkpoint_path):
    shared_cli.run("export --format=mlflow --ckpt_path", checkpoint_path)
    (path,) = (shared_cli.directory / "export").rglob("*.ckpt")
    assert torch.load(path, weights_only=True)["lightning_bio"]["samples"] is None


def test_checkpoint_of_a_users_trainer_finds_its_held_out_rows_in_a_changed_file(cli):
    create_table().to_csv("t.csv", index=False)
    data = Table("t.csv", "y")
    trainer = create_quiet_trainer(max_epochs=1)
    trainer.fit(MLP(), data)
    trainer.save_checkpoint("user.ckpt")
    (expected,) = trainer.test(trainer.lightning_module, data, verbose=False)
    pd.concat([create_table(9, seed=1), create_table()]).to_csv("t.csv", index=False)
    (run,) = cli.run("test --ckpt_path user.ckpt")
    for metric in ("test/loss", "test/accuracy"):
        assert run["metrics"][metric] == expected[metric]


def test_predefined_test_split_excludes_training_samples_in_sweep_and_test(cli):
    x = np.random.default_rng(0).normal(size=(70, 3))
    y = np.arange(70) % 2
    np.savez("overlapping.npz", x_train=x[:50], y_train=y[:50], x_test=x[40:], y_test=y[40:])
    options = "--model MLP --data Arrays --data.path=overlapping.npz --trainer.max_epochs=2"
    (run,) = cli.run("sweep --sweep.test=true", options)
    predictions = lightning_bio.load(run["run_id"]).predict(x[50:])
    expected = -np.log(np.where(y[50:], predictions["p(1)"], predictions["p(0)"])).mean()
    assert run["metrics"]["test/loss"] == pytest.approx(expected)
    assert cli.run("test --ckpt_path", run["run_id"]) == [run]


class TestBuiltInData:
    @pytest.fixture(scope="class")
    def digits_run(self, shared_cli):
        """A network that was trained and tested on `Digits`."""
        options = "--model MLP --data Digits --trainer.max_epochs=1"
        (run,) = shared_cli.run("sweep --sweep.test=true", options)
        return run

    def test_validating_on_another_split_is_rejected(self, shared_cli, digits_run):
        error = shared_cli.expect_error("validate --data.seed=1 --ckpt_path", digits_run["run_id"])
        assert LEAK_MESSAGE in error

    def test_test_score_does_not_depend_on_the_split(self, shared_cli, digits_run):
        (run,) = shared_cli.run("test --data.seed=1 --ckpt_path", digits_run["run_id"])
        assert run["metrics"]["test/loss"] == pytest.approx(digits_run["metrics"]["test/loss"])

    def test_training_samples_in_an_array_file_are_excluded(self, shared_cli, digits_run):
        splits = Digits().splits
        x = torch.cat([splits.test_x, splits.train_x[:9]])
        y = torch.cat([splits.test_y, splits.train_y[:9]])
        np.savez(shared_cli.directory / "digits.npz", x=x, y=y)
        command = "test --data Arrays --data.path=digits.npz --ckpt_path"
        (run,) = shared_cli.run(command, digits_run["run_id"])
        assert run["metrics"]["test/loss"] == pytest.approx(digits_run["metrics"]["test/loss"])


def test_users_random_split_is_the_same_in_every_command(cli, write_module):
    write_module("user_data", format_user_data())
    options = f"{MLP_ON_USER_DATA} --trainer.max_steps=7"
    (sweep_run,) = cli.run("sweep --sweep.test=true", options)
    (fit_run,) = cli.run("fit", options)
    (test_run,) = cli.run("test --ckpt_path", fit_run["run_id"])
    assert test_run["metrics"] == sweep_run["metrics"]
    assert cli.run("validate --ckpt_path", fit_run["run_id"]) == [test_run]


@pytest.mark.parametrize("leak", LEAKS)
class TestLeakingUserLoader:
    @pytest.fixture
    def options(self, write_module, leak):
        write_module("user_data", format_user_data(**LEAKS[leak]))
        return f"{MLP_ON_USER_DATA} --trainer.max_epochs=1"

    def test_sweep_is_rejected_before_training(self, cli, options):
        assert LEAK_MESSAGE in cli.expect_error("sweep --sweep.test=true", options)

    def test_test_command_is_rejected(self, cli, options):
        (run,) = cli.run("fit", options)
        assert LEAK_MESSAGE in cli.expect_error("test --ckpt_path", run["run_id"])

    def test_search_does_not_test_its_winner(self, cli, options):
        search = {"space": {"model.lr": [0.1]}, "population": 2, "generations": 1}
        winner = cli.run("search", options, search=search)[0]
        assert "test/loss" not in winner["metrics"]


def test_user_data_whose_values_all_changed_are_rejected(cli, write_module):
    inputs = "torch.load('x.pt')[:90] - torch.load('x.pt').mean(0)"
    write_module("user_data", format_user_data(inputs))
    x = torch.randn(90, 4)
    torch.save(x, "x.pt")
    (run,) = cli.run("fit --trainer.max_epochs=1", MLP_ON_USER_DATA)
    assert "test/loss" in cli.run("test --ckpt_path", run["run_id"])[0]["metrics"]
    torch.save(torch.cat([torch.ones(1, 4), x]), "x.pt")  # one more row changes the mean
    assert DATA_CHANGED in cli.expect_error("test --ckpt_path", run["run_id"])


def test_resuming_a_tested_run_updates_its_test_scores(cli):
    create_table().to_csv("t.csv", index=False)
    (run,) = cli.run("fit", MLP_ON_TABLE, "--trainer.max_epochs=3")
    (first_test,) = cli.run("test --ckpt_path", run["run_id"])
    (resumed,) = cli.run("fit --trainer.max_epochs=9 --ckpt_path", run["run_id"])
    assert cli.run("test --ckpt_path", run["run_id"]) == [resumed]
    assert len(cli.list_runs()) == 1
    assert cli.get_history(run, "test/loss") == [
        (3, first_test["metrics"]["test/loss"]),
        (9, resumed["metrics"]["test/loss"]),
    ]


@pytest.mark.parametrize("flush_interval", [30, 0])
def test_printed_scores_equal_stored_ones_with_several_validations_per_epoch(
    cli, monkeypatch, flush_interval
):
    monkeypatch.setattr("lightning_bio.tracking.run._FLUSH_INTERVAL_SECONDS", flush_interval)
    create_table().to_csv("t.csv", index=False)
    options = "--data.batch_size=8 --trainer.max_epochs=1 --trainer.val_check_interval=0.25"
    (run,) = cli.run("fit", MLP_ON_TABLE, options)
    assert cli.get_run(run).data.metrics.items() >= run["metrics"].items()
    assert cli.run("validate --ckpt_path", run["run_id"]) == [run]
