"""Loading a million rows of 50 columns, ready for training, against `pandas.read_csv`."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import csv
from tabulate import tabulate

from benchmarks.harness import time_interleaved

ROW_COUNT = 1_000_000


def run_suite(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "large.csv")
        _write_random_table(path)
        loaders = [partial(_load_table, path), partial(pd.read_csv, path)]
        seconds, pandas_seconds = time_interleaved(loaders, repeat_count)
    rows = [["Table", seconds, seconds / pandas_seconds], ["pandas.read_csv", pandas_seconds, 1]]
    print(tabulate(rows, ["", "seconds", "over pandas"], floatfmt=".2f"))


def _write_random_table(path: Path) -> None:
    rng = np.random.default_rng(0)
    numeric = {f"number {index}": rng.normal(size=ROW_COUNT).round(4) for index in range(46)}
    categorical = {
        name: rng.choice(["red", "green", "blue"], ROW_COUNT) for name in ("a", "b", "c", "label")
    }
    csv.write_csv(pyarrow.table({**numeric, **categorical}), path)


def _load_table(path: Path) -> None:
    from lightning_bio.data import Table

    path.touch()  # invalidates the cached table
    Table(path, "label").setup("fit")
