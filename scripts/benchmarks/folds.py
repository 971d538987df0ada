"""Ten times ten folds of a small MLP on a small table, as whole processes in a new directory.

The rival is scikit-learn on all cores. It gets as many rows as remain after our test split.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from sklearn.datasets import load_breast_cancer
from tabulate import tabulate

from benchmarks.harness import Timing, run_isolated, time_benchmarks, time_call

_SWEEP_ARGUMENTS = """-m lightning_bio sweep --model=MLP --model.hidden=[32] --model.activation=relu
    --data=Table --data.target=target --data.batch_size=32 --trainer.max_epochs=100
    --model.lr=0.001 --sweep.folds=10 --sweep.seeds=10 --sweep.vary_data=true"""
_RIVAL_PROGRAM = """
import sys, warnings
import pandas as pd
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

warnings.simplefilter("ignore")
table = pd.read_csv(sys.argv[1]).sample(455, random_state=0)
network = MLPClassifier((32,), batch_size=32, max_iter=100, n_iter_no_change=100)
x = table.iloc[:, :-1].astype("float32")
folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=10)
cross_val_score(make_pipeline(StandardScaler(), network), x, table["target"], cv=folds, n_jobs=-1)
"""


def run_suite(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "wdbc.csv")
        load_breast_cancer(as_frame=True).frame.to_csv(path, index=False)
        time_sweep = partial(_time_python, *_SWEEP_ARGUMENTS.split(), f"--data.path={path}")
        time_rival = partial(_time_python, "-c", _RIVAL_PROGRAM, str(path))
        run_isolated(time_sweep)  # compiles the kernels
        timings = time_benchmarks(
            {"lightning-bio sweep": time_sweep, "scikit-learn": time_rival}, repeat_count
        )
    reference_seconds = timings["lightning-bio sweep"].seconds
    rows = [
        [name, timing.seconds, timing.seconds / reference_seconds]
        for name, timing in timings.items()
    ]
    print(tabulate(rows, ["", "seconds", "ratio"], floatfmt=".2f"))


def _time_python(*args: str) -> Timing:
    command = [sys.executable, *args]
    return Timing(time_call(lambda: subprocess.run(command, check=True, capture_output=True)))
