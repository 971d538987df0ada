"""The `predict` command: how it reads its input, and what it writes."""

import io
from pathlib import Path

import pandas as pd
import pytest
import torch

import lightning_bio
from lightning_bio.data import Digits
from tests.support import create_fruit_table, write_images

NEW_ROWS = create_fruit_table(seed=1)


@pytest.fixture(scope="module")
def checkpoint_path(shared_cli):
    """A classifier whose training file is deleted. One of its classes looks like a formula."""
    table_path = shared_cli.directory / "fruit.csv"
    create_fruit_table().replace("plum", "=plum()").to_csv(table_path, index=False)
    (run,) = shared_cli.run(
        "fit --model GliaMLP --model.lr=0.03 --trainer.max_epochs=20",
        "--data Table --data.path=fruit.csv --data.target=kind",
    )
    table_path.unlink()
    return shared_cli.get_artifact_path(run)


def run_predict(cli, *args):
    result = cli.invoke("predict", *args)
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.fixture
def predictions(cli, checkpoint_path):
    """Those for new.csv, which has other separators, and reordered, upper-case and extra columns."""
    table = NEW_ROWS.assign(note="x")[["colour", "note", "width", "grams"]]
    table.rename(columns=str.upper).to_csv("new.csv", sep=";", decimal=",", index=False)
    return run_predict(cli, "--input new.csv --ckpt_path", checkpoint_path)


def test_columns_are_matched_by_name_and_formulas_are_escaped(predictions):
    assert (predictions["label"] == NEW_ROWS["kind"].replace("plum", "'=plum()")).mean() > 0.9


def test_samples_are_named_by_line_number(predictions):
    assert predictions["sample"].tolist() == list(range(2, 122))


def test_probabilities_sum_to_1(predictions):
    assert predictions.filter(like="p(").sum(axis=1).tolist() == pytest.approx([1] * 120, abs=1e-5)


def test_data_path_is_the_default_input(cli, checkpoint_path, predictions):
    assert predictions.equals(run_predict(cli, "--data.path=new.csv --ckpt_path", checkpoint_path))


def test_single_row_in_python_equals_its_row_in_a_file(checkpoint_path, predictions):
    row = lightning_bio.load(checkpoint_path).predict(NEW_ROWS.iloc[[7]])
    assert row["p(pear)"].item() == pytest.approx(predictions["p(pear)"][7], abs=1e-5)


def test_missing_column_is_named(cli, checkpoint_path):
    NEW_ROWS.drop(columns="width").to_csv("new.csv", index=False)
    assert "'width'" in cli.expect_error("predict --input new.csv --ckpt_path", checkpoint_path)


def test_output_may_not_be_the_input(cli, checkpoint_path):
    NEW_ROWS.to_csv("new.csv", index=False)
    message = cli.expect_error(
        "predict --input new.csv --output new.csv --ckpt_path", checkpoint_path
    )
    assert "--output new.csv" in message


def test_earlier_tsv_output_is_replaced(cli, checkpoint_path):
    NEW_ROWS.to_csv("new.csv", index=False)
    for _ in range(2):
        cli.run("predict --input new.csv --output out/labels.tsv --ckpt_path", checkpoint_path)
    assert len(pd.read_csv("out/labels.tsv", sep="\t")) == 120


def test_headerless_file_is_matched_by_position_with_or_without_its_target(cli):
    table = create_fruit_table()[["kind", "grams", "width", "colour"]]
    table.to_csv("train.csv", header=False, index=False)
    table.drop(columns="kind").to_csv("new.csv", header=False, index=False)
    (run,) = cli.run(
        "fit --model MLP --data Table --data.path=train.csv --data.target=0 --trainer.max_epochs=1"
    )
    expected = run_predict(cli, "--ckpt_path", run["run_id"])
    assert run_predict(cli, "--input new.csv --ckpt_path", run["run_id"]).equals(expected)


def test_images_in_a_directory_are_named_by_path(cli):
    write_images(Path("images"))
    (run,) = cli.run(
        "fit --model GliaCNN --model.channels=[4] --model.lr=0.05 --trainer.max_epochs=20",
        "--data ImageFolder --data.path=images --data.size=8",
    )
    table = run_predict(cli, "--input images --ckpt_path", run["run_id"])
    assert [Path(name).parent.name for name in table["sample"]] == table["label"].tolist()


def test_without_an_input_the_test_data_are_predicted(cli):
    (run,) = cli.run("fit --model MLP --data Digits --data.scaling=feature --trainer.max_epochs=1")
    labels = run_predict(cli, "--ckpt_path", run["run_id"])["label"]
    accuracy = (torch.tensor(labels) == Digits().splits.test_y).float().mean().item()
    assert accuracy == cli.run("test --ckpt_path", run["run_id"])[0]["metrics"]["test/accuracy"]
