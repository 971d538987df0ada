"""The scores of default settings on public tables, against scikit-learn's on the same rows.

In cross-validation the scored fold also selects our networks' best epoch, so their scores are
optimistic. Test scores are unbiased, and there the rival also trains on our validation rows.
"""

import json
import logging
import os
import statistics
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

import pandas as pd
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.neural_network import MLPClassifier
from tabulate import tabulate

from benchmarks.harness import run_command, time_call
from lightning_bio import data

MODELS = ["MLP", "GliaMLP", "DENN"]
# The options of each table that differ from the defaults and `target=-1`, by its relative path.
TABLES: dict[str, dict[str, int | str]] = {
    "uci/iris.data": {},
    "uci/wdbc.data": {"target": 1},
    "uci/ionosphere.data": {},
    "uci/processed.cleveland.data": {},
    "tables/pima-indians-diabetes.csv": {},
    "tables/glass.csv": {},
    "tables/german.csv": {},
    "tables/ecoli.data": {},
    "tables/horse-colic.data": {"target": 23},
    "tables/mammography.csv": {},
    "tables/winequality-red.csv": {"task": "regression"},
    "tables/abalone.csv": {},
    "tables/auto_imports.csv": {},
}
SERIES = "tables/daily-min-temperatures.csv"
FOLD_COUNT = 5
TEST_SPLIT_COUNT = 10


def run_suite(repeat_count: int) -> None:
    root = Path(os.environ["LIGHTNING_BIO_DATA"]).absolute()
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        warnings.catch_warnings(action="ignore"),
    ):
        rows = []
        for file_name, overrides in {**TABLES, SERIES: {}}.items():
            class_name = "Series" if file_name == SERIES else "Table"
            options: dict[str, object] = {"path": str(root / file_name), "target": -1, **overrides}
            fold_scores = _compute_scores(class_name, options, "val")
            test_scores = _compute_scores(class_name, options, "test")
            rows.append([Path(file_name).stem, *fold_scores, *test_scores])
        headers = [f"{split}\n{name}" for split in ("folds", "test") for name in (*MODELS, "rival")]
        print(tabulate(rows, ["accuracy, %\nor RMSE", *headers], floatfmt=".4g"))
        table = ["--data=Table", f"--data.path={root / 'tables/german.csv'}", "--data.target=-1"]
        for model in MODELS:
            seconds = time_call(run_command, ["fit", f"--model={model}", *table])
            print(f"A fit of {model} on 1,000 rows takes {seconds:.1f} s")


def _compute_scores(class_name: str, options: dict[str, object], stage: str) -> list[float]:
    """Return the mean score of each of `MODELS`, and then the rival's.

    Args:
        class_name: The DataModule's class in `lightning_bio.data`.
        options: Its arguments.
        stage: "val" for cross-validation, or "test" for random test splits.
    """
    if stage == "val":
        options = {**options, "test_size": 0}
        sweep = {"folds": FOLD_COUNT}
        splits = [{"folds": FOLD_COUNT, "fold": fold} for fold in range(FOLD_COUNT)]
    else:
        sweep = {"seeds": TEST_SPLIT_COUNT, "vary_data": True, "test": True}
        splits = [{"seed": seed} for seed in range(TEST_SPLIT_COUNT)]
    config = {
        "model": "MLP",
        "data": {"class_path": class_name, "init_args": options},
        "sweep": {**sweep, "grid": {"model": MODELS}},
    }
    runs = run_command(["sweep", "--config", json.dumps(config)])
    metrics = pd.DataFrame(
        [run["metrics"] for run in runs], index=[run["params"]["model"] for run in runs]
    )
    means = metrics.groupby(level=0).mean().loc[MODELS]
    if "mammography" in str(options["path"]):
        print(means[[f"{stage}/auc", f"{stage}/sensitivity"]].round(3).rename_axis("mammography"))
    is_regression = f"{stage}/rmse" in means
    scores = means[f"{stage}/rmse"] if is_regression else 100 * means[f"{stage}/accuracy"]
    data_class = getattr(data, class_name)
    rival_scores = [_score_rival(data_class(**options, **split), stage) for split in splits]
    return [*scores, statistics.fmean(rival_scores)]


def _score_rival(datamodule: data.SupervisedData, stage: str) -> float:
    """Return scikit-learn's RMSE or percent accuracy on the `stage` split of `datamodule`."""
    train = datamodule.samples["train"]
    held_out = datamodule.samples[stage]
    train_rows = train.rows if stage == "val" else torch.arange(len(train.y))
    train_x = train.x.index_select(0, train_rows).flatten(1).numpy()
    train_y = train.y[train_rows].numpy()
    held_out_x = held_out.x.index_select(0, held_out.rows).flatten(1).numpy()
    held_out_y = held_out.y[held_out.rows].numpy()
    if train.y.is_floating_point():
        predictions = Ridge().fit(train_x, train_y).predict(held_out_x)
        return root_mean_squared_error(held_out_y, predictions)
    classifier = MLPClassifier(random_state=datamodule.seed).fit(train_x, train_y)
    return 100 * classifier.score(held_out_x, held_out_y)
