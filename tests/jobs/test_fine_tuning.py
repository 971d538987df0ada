"""Training from a checkpoint's weights, with other options or on other data."""

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_bio
from lightning_bio.analysis.statistics import Flaw, VerdictBlocker
from tests.support import create_fruit_table

TABLE = "--data Table --data.path=fruit.csv --data.target=kind"
HEAD_FIRST_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes: int):
        super().__init__()
        self.head = nn.Linear(7, num_classes)
        self.body = nn.Linear(4, 7)

    def forward(self, x):
        return self.head(self.body(x).relu())
"""


@pytest.fixture(scope="module")
def pretrained_run(shared_cli):
    create_fruit_table().to_csv(shared_cli.directory / "fruit.csv", index=False)
    return shared_cli.run("fit --model MLP --trainer.max_epochs=20", TABLE)[0]


def count_tested_samples(cli, run):
    return (
        pd.read_csv(cli.get_artifact_path(run, "test/confusion_matrix.csv"), index_col=0)
        .sum()
        .sum()
    )


class TestOtherOptions:
    @pytest.fixture(scope="class")
    def original_checkpoint(self, shared_cli, pretrained_run):
        return shared_cli.get_artifact_path(pretrained_run).read_bytes()

    @pytest.fixture(scope="class")
    def tuned_run(self, shared_cli, pretrained_run, original_checkpoint):
        options = "--model.lr=0 --model.dropout=0.1 --trainer.max_epochs=2"
        return shared_cli.run("fit", options, "--ckpt_path", pretrained_run["run_id"])[0]

    def test_original_run_is_unchanged(
        self, shared_cli, pretrained_run, original_checkpoint, tuned_run
    ):
        assert tuned_run["run_id"] != pretrained_run["run_id"]
        assert shared_cli.get_artifact_path(pretrained_run).read_bytes() == original_checkpoint

    def test_weights_are_loaded_although_dropout_renumbers_layers(
        self, shared_cli, pretrained_run, tuned_run
    ):
        expected = shared_cli.load_weights(pretrained_run)["network.3.weight"]
        assert torch.equal(shared_cli.load_weights(tuned_run)["network.4.weight"], expected)

    def test_tuned_run_counts_its_own_epochs_and_resumes(self, shared_cli, tuned_run):
        assert len(shared_cli.get_history(tuned_run, "train/loss")) == 2
        (resumed,) = shared_cli.run("fit --trainer.max_epochs=3 --ckpt_path", tuned_run["run_id"])
        assert resumed["run_id"] == tuned_run["run_id"]


def test_other_table_is_encoded_as_the_original(shared_cli, pretrained_run, monkeypatch):
    monkeypatch.chdir(shared_cli.directory)
    table = create_fruit_table(1).query("kind != 'apple'")
    table[table.columns[::-1]].to_csv("reordered.csv", index=False)
    options = "--data.path=reordered.csv --model.lr=0 --trainer.max_epochs=1"
    (tuned_run,) = shared_cli.run("fit", options, "--ckpt_path", pretrained_run["run_id"])
    expected = lightning_bio.load(pretrained_run["run_id"]).predict(table)
    predictions = lightning_bio.load(tuned_run["run_id"]).predict(table)
    assert predictions["label"].equals(expected["label"])
    assert list(predictions) == list(expected)


def test_table_that_lacks_a_feature_is_rejected(shared_cli, pretrained_run):
    table = create_fruit_table(1).drop(columns="width")
    table.to_csv(shared_cli.directory / "narrow.csv", index=False)
    message = shared_cli.expect_error(
        "fit --data.path=narrow.csv --ckpt_path", pretrained_run["run_id"]
    )
    assert "'width'" in message


def test_other_hidden_width_is_rejected(shared_cli, pretrained_run):
    assert "network." in shared_cli.expect_error(
        "fit --model.hidden=[7] --ckpt_path", pretrained_run["run_id"]
    )


def test_other_targets_get_a_new_last_layer_in_each_member_of_a_sweep(shared_cli, pretrained_run):
    table = create_fruit_table(1)
    table.assign(kind=np.log(table["grams"])).to_csv(
        shared_cli.directory / "numeric.csv", index=False
    )
    frozen_run, trained_run = shared_cli.run(
        "sweep --model MLP --trainer.max_epochs=20",
        TABLE.replace("fruit", "numeric"),
        f"--start_from {pretrained_run['run_id']}",
        sweep={"grid": {"model.lr": [0, 0.01]}},
    )
    expected = shared_cli.load_weights(pretrained_run)["network.1.weight"]
    assert torch.equal(shared_cli.load_weights(frozen_run)["network.1.weight"], expected)
    assert trained_run["metrics"]["val/r2"] > 0.8


def fine_tune_on_another_split(cli, options):
    """Fit with `options`, fine-tune with another seed for the data, and return the tested run."""
    (pretrained_run,) = cli.run("fit --model MLP", options)
    result = cli.invoke(
        "fit --json --data.seed=1 --trainer.max_epochs=1 --ckpt_path", pretrained_run["run_id"]
    )
    assert "val samples" in result.stderr
    cli.get_artifact_path(pretrained_run).unlink()
    return cli.run("test --ckpt_path", result.runs[0]["run_id"])[0]


def test_published_test_set_is_scored_in_full_after_fine_tuning(cli):
    run = fine_tune_on_another_split(cli, "--data Digits --trainer.max_epochs=1")
    assert count_tested_samples(cli, run) == 359


def test_scores_exclude_the_samples_that_the_starting_weights_memorized(cli):
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 30))).add_prefix("x")
    features.assign(y=np.arange(600) % 2).to_csv("noise.csv", index=False)
    run = fine_tune_on_another_split(
        cli, "--data Table --data.path=noise.csv --data.target=y --trainer.max_epochs=60"
    )
    assert 10 < count_tested_samples(cli, run) < 45
    assert cli.get_run(run).data.metrics["val/accuracy"] < 0.7


class TestGroupsInAnotherFile:
    """Patients 25 to 49 are in both files, and 50 to 74 only in b.csv."""

    @pytest.fixture(scope="class")
    def run_id(self, shared_cli):
        rng = np.random.default_rng(0)
        for name, first_patient in {"a.csv": 0, "b.csv": 25}.items():
            patients = first_patient + np.arange(200) % 50
            columns = {
                "patient": [f"P{number}" for number in patients],
                "x": rng.normal(size=200),
                "y": patients % 2,
            }
            pd.DataFrame(columns).to_csv(shared_cli.directory / name, index=False)
        (run,) = shared_cli.run(
            "fit --model MLP --trainer.max_epochs=1 --data Table --data.path=a.csv",
            "--data.target=y --data.group=patient --data.test_size=0",
        )
        return run["run_id"]

    def test_test_excludes_the_training_groups(self, shared_cli, run_id):
        (run,) = shared_cli.run("test --data.path=b.csv --ckpt_path", run_id)
        assert count_tested_samples(shared_cli, run) == 100

    def test_fine_tuning_reports_the_excluded_groups(self, shared_cli, run_id):
        result = shared_cli.invoke("fit --data.path=b.csv --data.test_size=0.2 --ckpt_path", run_id)
        assert any(
            "test samples" in line and "group" in line for line in result.stdout.splitlines()
        )


def test_reinitialized_layer_is_the_last_one_called(cli, write_module):
    write_module("nets", HEAD_FIRST_SOURCE)
    create_fruit_table().to_csv("fruit.csv", index=False)
    create_fruit_table(1).replace({"kind": {"apple": "fig"}}).to_csv("new.csv", index=False)
    (run,) = cli.run(
        "fit --model Classifier --model.network nets.Net --trainer.max_epochs=1", TABLE
    )
    (tuned_run,) = cli.run("fit --data.path=new.csv --model.lr=0 --ckpt_path", run["run_id"])
    original = cli.load_weights(run)
    tuned = cli.load_weights(tuned_run)
    unchanged_names = [name for name in original if torch.equal(original[name], tuned[name])]
    assert unchanged_names == ["network.body.weight", "network.body.bias"]


def test_seeds_with_one_split_and_the_same_starting_weights_give_no_verdict(
    shared_cli, pretrained_run, monkeypatch
):
    flaws = []

    def record_flaws(*args, **kwargs):
        blocker = VerdictBlocker(*args, **kwargs)
        flaws.append(blocker.flaw)
        return blocker

    monkeypatch.setattr("lightning_bio.analysis.designs.VerdictBlocker", record_flaws)
    monkeypatch.chdir(shared_cli.directory)
    sweep = {"grid": {"model.lr": [0.003, 0.00301]}, "seeds": 8, "vary_data": False}
    shared_cli.run(
        "sweep --model MLP --trainer.max_epochs=1",
        TABLE,
        "--start_from",
        pretrained_run["run_id"],
        sweep=sweep,
    )
    assert lightning_bio.report(metric="val/loss").verdicts["verdict"].iloc[-1] == "inconclusive"
    assert Flaw.SHARED_SPLITS in flaws
