"""`BioClassifier.fit` against scikit-learn's `MLPClassifier`, once both are imported.

Both get the same float32 rows, width, batch size and epochs, and neither stops early.
"""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier
from tabulate import tabulate

from benchmarks.harness import time_interleaved
from lightning_bio.estimators import BioClassifier


class Case(NamedTuple):
    row_count: int
    feature_count: int
    width: int
    batch_size: int
    epoch_count: int


CASES = [
    Case(5000, 20, 100, 200, 100),
    Case(5000, 20, 64, 32, 20),
    Case(5000, 100, 64, 128, 50),
    Case(5000, 784, 128, 200, 20),
    Case(300, 10, 32, 32, 100),
    Case(100_000, 50, 256, 256, 3),
]


def run_suite(repeat_count: int) -> None:
    warnings.simplefilter("ignore")
    rows = [[*case, *_measure_case(case, repeat_count)] for case in CASES]
    case_headers = ["rows", "features", "width", "batch", "epochs"]
    time_headers = ["scikit-learn, s", "MLP, times as fast", "DENN"]
    score_headers = ["its accuracy", "MLP's", "DENN's"]
    print(tabulate(rows, [*case_headers, *time_headers, *score_headers], floatfmt=".2f"))


def _measure_case(case: Case, repeat_count: int) -> list[float]:
    """Return the rival's seconds on `case`, our two speed-ups, and the three accuracies."""
    x, y = make_classification(
        case.row_count, case.feature_count, n_informative=8, n_classes=3, random_state=0
    )
    rival = MLPClassifier(
        (case.width,),
        batch_size=case.batch_size,
        max_iter=case.epoch_count,
        n_iter_no_change=case.epoch_count,
        random_state=0,
    )
    build_classifier = partial(
        BioClassifier,
        hidden=[case.width],
        batch_size=case.batch_size,
        max_epochs=case.epoch_count,
        lr=0.001,
        random_state=0,
    )
    estimators = [rival, build_classifier("MLP"), build_classifier("DENN")]
    fits = [partial(estimator.fit, x.astype(np.float32), y) for estimator in estimators]
    rival_seconds, *durations = time_interleaved(fits, repeat_count)
    speedups = [rival_seconds / seconds for seconds in durations]
    accuracies = [estimator.score(x, y) for estimator in estimators]
    return [rival_seconds, *speedups, *accuracies]
