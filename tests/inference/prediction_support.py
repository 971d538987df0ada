"""Helpers for the tests that compare a model's predictions across input formats and exports."""

from contextlib import chdir

import pandas as pd

import lightning_bio


def fit_model(cli, data_arguments):
    """Train an MLP for one epoch on the data of `data_arguments`, and load its `Predictor`."""
    (run,) = cli.run("fit --model MLP --trainer.max_epochs=1 --data", data_arguments)
    return load_model(cli, run)


def load_model(cli, run):
    with chdir(cli.directory):
        return lightning_bio.load(run["run_id"])


def fit_table_model(cli, frame, data_arguments="--data.target=y", **csv_options):
    """Train as `fit_model` does on `frame`, which is written to `train.csv` in `cli.directory`."""
    path = cli.directory / "train.csv"
    frame.to_csv(path, index=False, **csv_options)
    return fit_model(cli, f"Table --data.path={path} {data_arguments}")


def export_model(cli, model, export_format="mlflow"):
    """Export `model`, and return the directory that holds `model.onnx` or `mlflow_model`."""
    output_directory = cli.directory / f"export-{model.run_id}-{export_format}"
    cli.run(
        f"export --format={export_format} --ckpt_path", model.run_id, "--output", output_directory
    )
    return output_directory


def assert_same_predictions(actual, expected):
    pd.testing.assert_frame_equal(
        actual.reset_index(drop=True), expected.reset_index(drop=True), check_dtype=False, atol=1e-6
    )


def get_probabilities(predictions):
    return predictions.drop(columns="label").to_numpy()
