"""Tables, numeric targets, series, comparisons and other layers: by command and from Python.

Each job has random data of two sizes. The rival trains as many networks of the same width, for as
many epochs, with one process per core, on arrays that are already encoded. It is scikit-learn where
that has the model, and a plain PyTorch loop otherwise.
"""

import json
import multiprocessing
import statistics
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.neural_network import MLPClassifier, MLPRegressor
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.harness import count_cores, create_executor, run_command, time_call
from benchmarks.plain_torch import GliaMLP, train_network
from benchmarks.user_layers import Divisive

ROW_COUNTS = (2000, 40_000)
WIDTH = 48
BATCH_SIZE = 64
EPOCH_COUNT = 10
SEED_COUNT = 6
WINDOW = 24
_NUMERIC_COLUMN_COUNT = 20
_CATEGORICAL_COLUMN_COUNT = 6
_CATEGORY_COUNT = 30
_CLASS_COUNT = 4
_INPUT_COUNT = _NUMERIC_COLUMN_COUNT + _CATEGORICAL_COLUMN_COUNT * _CATEGORY_COUNT

type Array = NDArray[np.generic]


class DivisiveNetwork(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Linear(_INPUT_COUNT, WIDTH), Divisive(WIDTH, 1.0), nn.Linear(WIDTH, _CLASS_COUNT)
        )


def _train_scikit_learn(
    estimator_class: type[MLPClassifier | MLPRegressor], x: Array, y: Array
) -> None:
    estimator = estimator_class(
        hidden_layer_sizes=[WIDTH],
        batch_size=BATCH_SIZE,
        max_iter=EPOCH_COUNT,
        n_iter_no_change=EPOCH_COUNT,
    )
    val_size = len(x) // 10
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        estimator.fit(x[val_size:], y[val_size:]).predict(x[:val_size])


def _train_plain_torch(build_network: Callable[[], nn.Module], x: Array, y: Array) -> None:
    inputs = torch.from_numpy(x)
    labels = torch.from_numpy(y)
    train_network(build_network(), inputs, labels, BATCH_SIZE, EPOCH_COUNT, len(y) // 10)


def _build_maxout() -> nn.Module:
    return nn.Sequential(
        nn.Linear(_INPUT_COUNT, 2 * WIDTH),
        nn.Unflatten(1, (1, -1)),
        nn.MaxPool1d(2),
        nn.Flatten(),
        nn.Linear(WIDTH, _CLASS_COUNT),
    )


@dataclass(frozen=True)
class Workload:
    """A `command` with its `options`, which the rival matches by `rival_count` calls."""

    command: str
    options: dict[str, object]
    train_rival: Callable[[Array, Array], None]
    rival_count: int = SEED_COUNT
    target: str = "label"


def _build_sweep_options(model: str, **model_options: object) -> dict[str, object]:
    prefixed_options = {f"model.{name}": value for name, value in model_options.items()}
    return {"model": model, **prefixed_options, "sweep.seeds": SEED_COUNT}


_train_classifier = partial(_train_scikit_learn, MLPClassifier)
_train_regressor = partial(_train_scikit_learn, MLPRegressor)
_MLP_SWEEP = _build_sweep_options("MLP", hidden=[WIDTH])
_COMPARED_MODELS = [
    {"class_path": name, "init_args": {"hidden": [WIDTH]}} for name in ("MLP", "GliaMLP")
]
WORKLOADS = {
    "classes": Workload("sweep", _MLP_SWEEP, _train_classifier),
    "a numeric target": Workload("sweep", _MLP_SWEEP, _train_regressor, target="size"),
    "a series": Workload("sweep", _MLP_SWEEP, _train_regressor, target="wave"),
    "compare": Workload(
        "compare",
        {"compare.models": _COMPARED_MODELS, "compare.repeats": 1},
        _train_classifier,
        rival_count=24,  # each of our 30 networks trains on 0.8 of the rival's rows
    ),
    "a user's layer": Workload(
        "sweep",
        _build_sweep_options("Classifier", network=f"{__name__}.DivisiveNetwork"),
        partial(_train_plain_torch, DivisiveNetwork),
    ),
    "Maxout": Workload(
        "sweep",
        _build_sweep_options("Maxout", hidden=[WIDTH]),
        partial(_train_plain_torch, _build_maxout),
    ),
    "glia as a gain": Workload(
        "sweep",
        _build_sweep_options("GliaMLP", hidden=[WIDTH], coupling="gain"),
        partial(_train_plain_torch, partial(GliaMLP, _INPUT_COUNT, [WIDTH], _CLASS_COUNT)),
    ),
}


def run_suite(repeat_count: int) -> None:
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        create_executor(directory) as command_executor,
        create_executor(directory) as python_executor,
        create_executor(directory) as rival_executor,
    ):
        for row_count in ROW_COUNTS:
            paths = _write_random_tables(Path(directory), row_count)
            for name, workload in WORKLOADS.items():
                path = paths[workload.target]
                repeats = [
                    (
                        command_executor.submit(_time_command_line, workload, path).result(),
                        python_executor.submit(_time_python_call, workload, path).result(),
                        rival_executor.submit(_time_rival, workload, path).result(),
                    )
                    for _ in range(repeat_count)
                ]
                *durations, rival_seconds = map(statistics.median, zip(*repeats, strict=True))
                cells = [
                    f"{rival_seconds / seconds:.1f} ({seconds:.1f} s)" for seconds in durations
                ]
                rows.append([name, row_count, *cells])
    print(tabulate(rows, ["the rival's time over ours", "rows", "command", "Python"], "github"))


def _write_random_tables(directory: Path, row_count: int) -> dict[str, Path]:
    """Write a CSV file in `directory` for each kind of target, and return the paths by target."""
    rng = np.random.default_rng(0)
    features = pd.DataFrame()
    for index in range(_NUMERIC_COLUMN_COUNT):
        features[f"x{index}"] = rng.normal(size=row_count).round(4)
    for index in range(_CATEGORICAL_COLUMN_COUNT):
        codes = rng.integers(_CATEGORY_COUNT, size=row_count)
        features[f"c{index}"] = [f"k{code}" for code in codes]
    labels = [f"class{code}" for code in rng.integers(_CLASS_COUNT, size=row_count)]
    sizes = features["x0"] * features["x1"] + rng.normal(size=row_count)
    wave = np.sin(np.arange(row_count) / 7) + rng.normal(size=row_count) / 5
    tables = {
        "label": features.assign(label=labels),
        "size": features.assign(size=sizes),
        "wave": pd.DataFrame({"wave": wave}),
    }
    paths = {target: directory / f"{row_count}-{target}.csv" for target in tables}
    for target, table in tables.items():
        table.to_csv(paths[target], index=False)
    return paths


def _build_options(workload: Workload, path: Path) -> dict[str, object]:
    init_args = {"path": str(path), "target": workload.target, "batch_size": BATCH_SIZE}
    if workload.target == "wave":
        data = {"class_path": "Series", "init_args": {**init_args, "window": WINDOW}}
    else:
        data = {"class_path": "Table", "init_args": init_args}
    return {"data": data, **workload.options}


def _time_command_line(workload: Workload, path: Path) -> float:
    args = [workload.command, "--fresh"]
    for name, value in _build_options(workload, path).items():
        args.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    run_command([*args, "--trainer.max_epochs=1"])  # warms up
    return time_call(run_command, [*args, f"--trainer.max_epochs={EPOCH_COUNT}"])


def _time_python_call(workload: Workload, path: Path) -> float:
    import lightning_bio

    function = getattr(lightning_bio, workload.command)
    run_job = partial(function, fresh=True, **_build_options(workload, path))
    run_job(trainer={"max_epochs": 1})  # warms up
    return time_call(run_job, trainer={"max_epochs": EPOCH_COUNT})


def _time_rival(workload: Workload, path: Path) -> float:
    frame = pd.read_csv(path)
    targets = frame.pop(workload.target)
    y = targets.factorize()[0] if workload.target == "label" else targets.to_numpy(np.float32)
    if workload.target == "wave":
        x = np.lib.stride_tricks.sliding_window_view(y[:-1], WINDOW).copy()
        y = y[WINDOW:]
    else:
        x = np.ascontiguousarray(pd.get_dummies(frame).to_numpy(np.float32))
    if workload.command != "compare":  # a fifth of the rows are our test set
        x = x[len(x) // 5 :]
        y = y[len(y) // 5 :]
    torch.set_num_threads(1)
    workload.train_rival(x[:200], y[:200])  # triggers the lazy imports
    with multiprocessing.get_context("fork").Pool(count_cores()) as pool:
        arguments = [(x, y)] * workload.rival_count
        return time_call(pool.starmap, workload.train_rival, arguments, chunksize=1)
