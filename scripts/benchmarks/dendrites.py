"""The dendritic layer against `nn.Linear`, and an epoch of `fit` against the masked product.

The masked product is how the paper's authors compute the layer: a dense layer with one row for
each branch, times a mask of zeros and ones.
"""

import statistics
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import torch
from tabulate import tabulate
from torch import nn
from torch.nn.functional import cross_entropy, layer_norm

from benchmarks.harness import Timing, time_benchmarks, time_command, time_interleaved
from benchmarks.mnist_file import TRAIN_SIZE, load_mnist, write_mnist
from benchmarks.plain_torch import MaskedDendrites

INPUT_COUNTS = (512, 784, 3072)
UNIT_COUNTS = (64, 200, 512)
BRANCH_COUNTS = (2, 7, 16, 128)
BATCH_SIZES = (100, 128)
_FIT_COMMAND = """fit --config configs/denn/fit_fashion.yaml --data MNIST --model.hidden=[256,256]
    --model.branches=16 --trainer.max_epochs=1"""
_FIT_BATCH_SIZE = 100  # that of the config


def run_suite(repeat_count: int) -> None:
    _compare_layers()
    _compare_epochs(repeat_count)


def _compare_layers() -> None:
    rows = []
    for needs_input_gradient in (True, False):
        ratios = {
            shape: _measure_layer_ratio(*shape, needs_input_gradient)
            for shape in product(INPUT_COUNTS, UNIT_COUNTS, BRANCH_COUNTS, BATCH_SIZES)
        }
        worst_shape = max(ratios, key=ratios.__getitem__)
        name = "both gradients" if needs_input_gradient else "weight gradient only"
        mean_ratio = statistics.geometric_mean(ratios.values())
        rows.append([name, mean_ratio, ratios[worst_shape], str(worst_shape)])
    headers = ["time over nn.Linear's", "geometric mean", "worst", "at (inputs, units, d, batch)"]
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n")


def _compare_epochs(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        benchmarks = {
            "lightning-bio fit": partial(time_command, _FIT_COMMAND.split(), "train/loss"),
            "masked product": partial(_time_masked_epoch, write_mnist(directory)),
        }
        timings = time_benchmarks(benchmarks, repeat_count)
    reference_seconds = timings["lightning-bio fit"].seconds
    rows = [
        [name, timing.seconds, timing.seconds / reference_seconds, timing.score]
        for name, timing in timings.items()
    ]
    print(tabulate(rows, ["one epoch", "seconds", "ratio", "loss"], floatfmt=".2f"))


def _measure_layer_ratio(
    input_count: int,
    unit_count: int,
    branch_count: int,
    batch_size: int,
    needs_input_gradient: bool,
) -> float:
    """Return the time of both passes of `DendriticLinear` over that of `nn.Linear`."""
    from lightning_bio.nn import DendriticLinear

    x = torch.randn(batch_size, input_count, requires_grad=needs_input_gradient)
    output_gradient = torch.randn(batch_size, unit_count)

    def run_passes(layer: nn.Module) -> None:
        layer.zero_grad()
        x.grad = None
        layer(x).backward(output_gradient)

    layers = [
        DendriticLinear(input_count, unit_count, branch_count),
        nn.Linear(input_count, unit_count),
    ]
    seconds, linear_seconds = time_interleaved([partial(run_passes, layer) for layer in layers])
    return seconds / linear_seconds


def _time_masked_epoch(mnist_path: Path) -> Timing:
    x, y = load_mnist(mnist_path)
    x = layer_norm(x[:TRAIN_SIZE], (784,))
    y = y[:TRAIN_SIZE]
    step_count = TRAIN_SIZE // _FIT_BATCH_SIZE
    output = nn.Linear(256, 10)
    bound = 0.1 * (3 / 256) ** 0.5
    nn.init.uniform_(output.weight, -bound, bound)
    nn.init.zeros_(output.bias)
    network = nn.Sequential(MaskedDendrites(784, 256, 16), MaskedDendrites(256, 256, 16), output)
    optimizer = torch.optim.Adam(network.parameters(), 1e-2, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1e-3 ** (1 / step_count))
    start_time = time.perf_counter()
    total_loss = 0.0
    for rows in torch.randperm(len(x)).split(_FIT_BATCH_SIZE):
        loss = cross_entropy(network(x.index_select(0, rows)), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        total_loss += loss.item()
    return Timing(time.perf_counter() - start_time, total_loss / step_count)
