"""Every architecture through `fit`, `sweep`, `search` and `predict`, on random data of two sizes.

The rivals are the networks and the loop of `plain_torch`. For a sweep or a search they run in one
process per core, and for `fit` on one core or all, whichever is faster. `fit` is also compared with
stock Lightning.
"""

import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from benchmarks import plain_torch, stock_lightning
from benchmarks.harness import (
    GLIA_MLP_OPTIONS,
    WARM_UP_OPTIONS,
    count_cores,
    create_executor,
    run_command,
    time_call,
)

LARGE_SIZE_FACTOR = 10
VALIDATION_FRACTION = 0.1
LINE_LENGTH = 17


@dataclass(frozen=True)
class Workload:
    """A model's `options`, the equivalent rival network, and the size of the job.

    An empty `input_shape` means lines of text. `member_count` is the size of a sweep or a search.
    """

    options: str
    build_rival: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    sample_count: int
    batch_size: int = 48
    epoch_count: int = 2
    member_count: int = 4


WORKLOADS = {
    "GliaMLP 24": Workload(
        f"{GLIA_MLP_OPTIONS} --model.hidden=[24]",
        partial(plain_torch.GliaMLP, 300, [24], 10),
        input_shape=(300,),
        sample_count=5000,
        epoch_count=5,
        member_count=12,
    ),
    "GliaMLP 50-30-20": Workload(
        f"{GLIA_MLP_OPTIONS} --model.hidden=[50,30,20]",
        partial(plain_torch.GliaMLP, 90, [50, 30, 20], 10),
        input_shape=(90,),
        sample_count=10_000,
        batch_size=250,
        epoch_count=5,
        member_count=10,
    ),
    "MLP 40, GELU": Workload(
        "--model MLP --model.hidden=[40] --model.activation=gelu",
        partial(plain_torch.build_mlp, 300, [40], 10, nn.GELU),
        input_shape=(300,),
        sample_count=5000,
        epoch_count=5,
        member_count=12,
    ),
    "MLP 1500-700": Workload(
        "--model MLP --model.hidden=[1500,700] --model.activation=relu",
        partial(plain_torch.build_mlp, 500, [1500, 700], 10),
        input_shape=(500,),
        sample_count=1000,
        batch_size=96,
    ),
    "DENN 96-48": Workload(
        "--model DENN --model.hidden=[96,48] --model.branches=12",
        partial(plain_torch.build_denn, 500, [96, 48], 12, 10),
        input_shape=(500,),
        sample_count=2000,
        batch_size=80,
        member_count=6,
    ),
    "GliaCNN 12": Workload(
        "--model GliaCNN --model.channels=[12] --model.hidden=[64]",
        partial(plain_torch.build_glia_cnn, 20, 12, 64, is_residual=False),
        input_shape=(1, 20, 20),
        sample_count=2000,
    ),
    "GliaResNet 12": Workload(
        "--model GliaResNet --model.channels=[12] --model.hidden=[64]",
        partial(plain_torch.build_glia_cnn, 20, 12, 64, is_residual=True),
        input_shape=(1, 20, 20),
        sample_count=1000,
    ),
    "GliaLSTM 48": Workload(
        "--model GliaLSTM --model.hidden=48",
        partial(plain_torch.GliaLSTM, 20, 48),
        input_shape=(1, 20, 20),
        sample_count=1500,
    ),
    "GliaRNN 48": Workload(
        "--model GliaRNN --model.hidden=48",
        partial(plain_torch.GliaRNN, 29, 32, 48),
        input_shape=(),
        sample_count=2000,
    ),
    "DNM 5": Workload(
        "--model DNM --model.branches=5",
        partial(plain_torch.DNM, 12, 5, 10),
        input_shape=(12,),
        sample_count=3000,
        epoch_count=4,
    ),
}
# The keys of our duration and of the rival's, by column.
_COLUMNS = {
    "sweep": ("sweep", "rival pool"),
    "search": ("search", "rival pool"),
    "fit": ("fit", "rival fit"),
    "fit, stock": ("fit", "stock fit"),
    "predict": ("predict", "rival predict"),
}


def run_suite(repeat_count: int) -> None:
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        create_executor(directory) as command_executor,
        create_executor(directory) as torch_executor,
        create_executor(directory) as stock_executor,
    ):
        for name, workload in WORKLOADS.items():
            for sample_count in (workload.sample_count, LARGE_SIZE_FACTOR * workload.sample_count):
                path = _write_random_data(Path(directory), workload, sample_count)
                repeats = [
                    command_executor.submit(_time_commands, workload, path).result()
                    | torch_executor.submit(_time_plain_torch, workload, path).result()
                    | stock_executor.submit(_time_stock_lightning, workload, path).result()
                    for _ in range(repeat_count)
                ]
                rows.append([name, f"{sample_count:,}", *_format_ratios(repeats)])
    print(tabulate(rows, ["the rival's time over ours", "samples", *_COLUMNS], "github"))


def _format_ratios(repeats: list[dict[str, float]]) -> list[str]:
    """Return each column's cell, from the median of the durations in `repeats`."""
    cells = []
    for key, rival_key in _COLUMNS.values():
        seconds = statistics.median(durations[key] for durations in repeats)
        rival_seconds = statistics.median(durations[rival_key] for durations in repeats)
        cells.append(f"{rival_seconds / seconds:.1f} ({seconds:.2f} s)")
    return cells


def _write_random_data(directory: Path, workload: Workload, sample_count: int) -> Path:
    """Write an .npz file under `directory`, with its inputs beside it as .npy and any text."""
    rng = np.random.default_rng(0)
    path = Path(tempfile.mkdtemp(dir=directory), "data.npz")
    if workload.input_shape:
        x = rng.random((sample_count, *workload.input_shape), np.float32)
        y = rng.integers(10, size=sample_count)
        np.savez(path, x_train=x, y_train=y, x_test=x[:100], y_test=y[:100])
        np.save(path.with_suffix(".npy"), x)
    else:
        letters = rng.integers(26, size=(sample_count, LINE_LENGTH + 1))
        tokens = letters[:, :-1]
        np.savez(path, x_train=tokens, y_train=letters[:, 1:])
        np.save(path.with_suffix(".npy"), tokens)
        lines = ["".join(chr(ord("a") + letter) for letter in line[1:]) for line in tokens]
        path.with_suffix(".txt").write_text("\n".join(lines))
    return path


def _build_commands(workload: Workload, path: Path, job_name: str) -> dict[str, list[str]]:
    """Return the command lines that train `workload` on the data at `path`, by command."""
    if workload.input_shape:
        data = f"--data Arrays --data.path={path}"
    else:
        data = f"--data Dinosaurs --data.path={path.with_suffix('.txt')} --data.test_size=1"
    options = [
        *workload.options.split(),
        *data.split(),
        f"--data.batch_size={workload.batch_size}",
        f"--data.val_size={VALIDATION_FRACTION}",
        f"--trainer.max_epochs={workload.epoch_count}",
    ]
    sweep_options = [f"--sweep.seeds={workload.member_count}", f"--sweep.name={job_name}"]
    search_options = [
        f"--search.space={json.dumps({'model.lr': {'low': 0.0005, 'high': 0.002}})}",
        f"--search.population={workload.member_count}",
        "--search.generations=1",
        f"--search.name={job_name}",
    ]
    return {
        "sweep": ["sweep", *options, *sweep_options],
        "search": ["search", *options, *search_options],
        "fit": ["fit", *options],
    }


def _time_commands(workload: Workload, path: Path) -> dict[str, float]:
    warm_up_commands = _build_commands(workload, path, f"warm{time.time_ns()}")
    durations = {}
    for name, args in _build_commands(workload, path, str(time.time_ns())).items():
        warm_up_runs = run_command([*warm_up_commands[name], *WARM_UP_OPTIONS])
        durations[name] = time_call(run_command, args)
    input_path = path.with_suffix(".npy" if workload.input_shape else ".txt")
    run_id = warm_up_runs[0]["run_id"]
    args = ["predict", f"--ckpt_path={run_id}", f"--input={input_path}", "--output=labels.csv"]
    run_command(args)
    durations["predict"] = time_call(run_command, args)
    return durations


def _time_plain_torch(workload: Workload, path: Path) -> dict[str, float]:
    x, y = _load_tensors(path)
    torch.set_num_threads(1)
    _train_rival(workload, x[:200], y[:200])  # triggers the lazy imports
    with multiprocessing.get_context("fork").Pool(count_cores()) as pool:
        arguments = [(workload, x.share_memory_(), y.share_memory_())] * workload.member_count
        pool_seconds = time_call(pool.starmap, _train_rival, arguments, chunksize=1)
    fit_durations = []
    predict_durations = []
    for thread_count in (1, count_cores()):
        torch.set_num_threads(thread_count)
        fit_durations.append(time_call(_train_rival, workload, x, y))
        predict_durations.append(time_call(_write_rival_predictions, workload, path))
    return {
        "rival pool": pool_seconds,
        "rival fit": min(fit_durations),
        "rival predict": min(predict_durations),
    }


def _time_stock_lightning(workload: Workload, path: Path) -> dict[str, float]:
    dataset = TensorDataset(*_load_tensors(path))
    train_size = int(len(dataset) * (1 - VALIDATION_FRACTION))
    fit = partial(stock_lightning.fit_network, batch_size=workload.batch_size)
    fit(workload.build_rival(), Subset(dataset, range(20)), 10, epoch_count=1)  # warms up
    network = workload.build_rival()
    seconds = time_call(fit, network, dataset, train_size, epoch_count=workload.epoch_count)
    return {"stock fit": seconds}


def _train_rival(workload: Workload, x: Tensor, y: Tensor) -> None:
    val_size = int(len(y) * VALIDATION_FRACTION)
    network = workload.build_rival()
    plain_torch.train_network(network, x, y, workload.batch_size, workload.epoch_count, val_size)


def _write_rival_predictions(workload: Workload, path: Path) -> None:
    x = torch.from_numpy(np.load(path.with_suffix(".npy")))
    probabilities = plain_torch.predict_probabilities(workload.build_rival(), x)
    if not workload.input_shape:
        probabilities = probabilities[..., -1]
    table = torch.column_stack([torch.arange(len(x)), probabilities.argmax(1), probabilities])
    np.savetxt("rival.csv", table.numpy(), "%.6g", ",")


def _load_tensors(path: Path) -> tuple[Tensor, Tensor]:
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x_train"]), torch.from_numpy(arrays["y_train"])
