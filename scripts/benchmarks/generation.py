"""One generation: 20 glia MLPs of 5 to 32 units, 10 epochs each, on MNIST.

tuned: a plain loop on tensors in memory, with fused Adam and no logging, one process per core.
JAX: all networks at once, with their first layers as one product, by `scan`.
scikit-learn: `MLPClassifier`, which has no glia, one process per core.
stock: Lightning, a torchvision DataLoader and MLFlowLogger, one network after another.
"""

import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from sklearn.neural_network import MLPClassifier
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.data import Subset

from benchmarks.harness import (
    GLIA_MLP_OPTIONS,
    Timing,
    count_cores,
    run_isolated,
    time_benchmarks,
    time_command,
)
from benchmarks.mnist_file import TRAIN_SIZE, load_mnist, write_mnist
from benchmarks.plain_torch import GliaMLP, train_network
from benchmarks.stock_lightning import fit_network

WIDTHS = [5, 6, 8, 9, 11, 12, 14, 15, 16, 18, 19, 21, 22, 23, 25, 26, 28, 29, 31, 32]
EPOCH_COUNT = 10
BATCH_SIZE = 128
# Stock Lightning is too slow to run in full, so its time is extrapolated from this much work.
STOCK_WIDTHS = WIDTHS[2::5]
STOCK_EPOCH_COUNT = 2
_SWEEP_COMMAND = "sweep --config configs/glia/sweep_generation.yaml"
_FIT_COMMAND = f"""fit {GLIA_MLP_OPTIONS} --model.hidden=[18] --data MNIST --data.val_split=last
    --trainer.max_epochs={EPOCH_COUNT}"""


def run_suite(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = write_mnist(directory)
        generation_benchmarks = {
            "lightning-bio sweep": partial(time_command, _SWEEP_COMMAND.split(), "val/accuracy"),
            "JAX": partial(_time_jax, path),
            "scikit-learn": partial(_time_process_pool, path, WIDTHS, _train_scikit_learn),
            "tuned": partial(_time_process_pool, path, WIDTHS, _train_plain_torch),
        }
        single_benchmarks = {
            "lightning-bio fit": partial(time_command, _FIT_COMMAND.split(), "val/accuracy"),
            "tuned, one network": partial(_time_process_pool, path, [18], _train_plain_torch),
        }
        generation_timings = time_benchmarks(generation_benchmarks, repeat_count)
        single_timings = time_benchmarks(single_benchmarks, repeat_count)
    stock_timing = run_isolated(_time_stock_lightning)
    generation_timings["stock"] = stock_timing
    single_timings["stock, one network"] = Timing(stock_timing.seconds / len(WIDTHS))
    rows = []
    for timings in (generation_timings, single_timings):
        reference, *_ = timings.values()
        for name, timing in timings.items():
            ratio = timing.seconds / reference.seconds
            rows.append([name, timing.seconds, ratio, 100 * timing.score, timing.peak_gb])
    print(tabulate(rows, ["", "seconds", "ratio", "accuracy, %", "peak GB"], floatfmt=".2f"))


def _time_jax(mnist_path: Path) -> Timing:
    from benchmarks.jax_rival import train_generation

    x, y = load_mnist(mnist_path)
    val_size = len(y) - TRAIN_SIZE
    return train_generation(x.numpy(), y.numpy(), WIDTHS, BATCH_SIZE, EPOCH_COUNT, val_size)


def _time_process_pool(
    mnist_path: Path, widths: list[int], train: Callable[[Tensor, Tensor, int], float]
) -> Timing:
    """Time `train(x, y, width)` for each of `widths`, with one process per core."""
    torch.set_num_threads(1)
    x, y = load_mnist(mnist_path)
    train_width = partial(train, x.share_memory_(), y.share_memory_())
    torch.optim.Adam([torch.zeros(1)])  # triggers a lazy import before the timing starts
    with multiprocessing.get_context("fork").Pool(count_cores()) as pool:
        start_time = time.perf_counter()
        accuracies = pool.map(train_width, widths, chunksize=1)
        return Timing(time.perf_counter() - start_time, statistics.fmean(accuracies))


def _train_plain_torch(x: Tensor, y: Tensor, width: int) -> float:
    torch.manual_seed(width)
    network = GliaMLP(784, [width], 10)
    return train_network(network, x, y, BATCH_SIZE, EPOCH_COUNT, len(y) - TRAIN_SIZE)


def _train_scikit_learn(x: Tensor, y: Tensor, width: int) -> float:
    model = MLPClassifier(
        [width], "logistic", batch_size=BATCH_SIZE, max_iter=EPOCH_COUNT, random_state=0
    )
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        model.fit(x[:TRAIN_SIZE].numpy(), y[:TRAIN_SIZE].numpy())
        return model.score(x[TRAIN_SIZE:].numpy(), y[TRAIN_SIZE:].numpy())


def _time_stock_lightning() -> Timing:
    from torchvision import datasets, transforms

    from lightning_bio.data import MNIST

    class InMemoryMNIST(datasets.MNIST):
        """torchvision's data set, on images that need not be extracted to disk."""

        def _check_exists(self) -> bool:
            return True

        def _load_data(self) -> tuple[Tensor, Tensor]:
            splits = MNIST().splits
            return (splits.train_x[:, 0] * 255).round().byte(), splits.train_y

    dataset = InMemoryMNIST(".", transform=transforms.ToTensor())
    # An untimed fit creates the database.
    fit_network(GliaMLP(784, [5], 10), Subset(dataset, [0, 1]), 1, BATCH_SIZE, 1)
    start_time = time.perf_counter()
    for width in STOCK_WIDTHS:
        fit_network(GliaMLP(784, [width], 10), dataset, TRAIN_SIZE, BATCH_SIZE, STOCK_EPOCH_COUNT)
    timed_fraction = len(STOCK_WIDTHS) * STOCK_EPOCH_COUNT / (len(WIDTHS) * EPOCH_COUNT)
    return Timing((time.perf_counter() - start_time) / timed_fraction)
