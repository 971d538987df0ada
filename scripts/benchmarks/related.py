"""`DANN` against its masked form, and `DendriticConv2d` against `nn.Conv2d`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn

from benchmarks.harness import Timing, time_benchmarks, time_command, time_interleaved
from benchmarks.mnist_file import TRAIN_SIZE, load_mnist, write_mnist


class ConvolutionShape(NamedTuple):
    batch_size: int
    in_channels: int
    out_channels: int
    image_size: int


DANN_SIZES = [(32, 8), (128, 8), (256, 16), (512, 16)]  # somata, and dendrites per soma
CONVOLUTION_SHAPES = [
    ConvolutionShape(128, 1, 32, 28),
    ConvolutionShape(128, 16, 32, 14),
    ConvolutionShape(128, 32, 64, 14),
    ConvolutionShape(64, 3, 16, 32),
    ConvolutionShape(32, 64, 128, 8),
]
BRANCH_COUNTS = (2, 4, 8)


class MaskedLinear(nn.Linear):
    def __init__(self, mask: Tensor) -> None:
        super().__init__(mask.shape[1], mask.shape[0])
        self.mask = mask

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight * self.mask, self.bias)


def run_suite(repeat_count: int) -> None:
    _compare_dann(repeat_count)
    _compare_convolutions()


def _compare_dann(repeat_count: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = write_mnist(directory)
        for soma_count, dendrites_per_soma in DANN_SIZES:
            dendrite_count = soma_count * dendrites_per_soma
            epoch_count = 1 + 1024 // dendrite_count
            args = [
                "fit",
                "--model=DANN",
                f"--model.hidden=[{soma_count}]",
                f"--model.dendrites={dendrites_per_soma}",
                "--model.lr=0.001",
                "--data=MNIST",
                f"--trainer.max_epochs={epoch_count}",
            ]
            benchmarks = {
                "fit": partial(time_command, args, "train/loss"),
                "masked": partial(_time_masked, path, soma_count, dendrites_per_soma, epoch_count),
            }
            timings = time_benchmarks(benchmarks, repeat_count)
            seconds = timings["fit"].seconds
            speedup = timings["masked"].seconds / seconds
            rows.append([dendrite_count, seconds / epoch_count, speedup])
    headers = ["dendrites", "seconds an epoch", "times as fast"]
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n")


def _compare_convolutions() -> None:
    ratios = {
        shape: [_measure_convolution_ratio(shape, count) for count in BRANCH_COUNTS]
        for shape in CONVOLUTION_SHAPES
    }
    rows = [[tuple(shape), *shape_ratios] for shape, shape_ratios in ratios.items()]
    headers = ["time over nn.Conv2d's", *(f"{count} branches" for count in BRANCH_COUNTS)]
    print(tabulate(rows, headers, floatfmt=".2f"))
    print(f"geometric mean {statistics.geometric_mean(chain(*ratios.values())):.2f}")


def _time_masked(
    mnist_path: Path, soma_count: int, dendrites_per_soma: int, epoch_count: int
) -> Timing:
    """Time `epoch_count` epochs of the DANN as its authors compute it, without validation."""
    x, y = load_mnist(mnist_path)
    dendrite_count = soma_count * dendrites_per_soma
    input_indices = torch.rand(dendrite_count, 784).topk(16).indices
    network = nn.Sequential(
        MaskedLinear(torch.zeros(dendrite_count, 784).scatter_(1, input_indices, 1)),
        nn.LeakyReLU(0.1),
        MaskedLinear(torch.eye(soma_count).repeat_interleave(dendrites_per_soma, 1)),
        nn.LeakyReLU(0.1),
        nn.Linear(soma_count, 10),
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    start_time = time.perf_counter()
    for _ in range(epoch_count):
        for rows in torch.randperm(TRAIN_SIZE).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x.index_select(0, rows)), y[rows]).backward()
            optimizer.step()
    return Timing(time.perf_counter() - start_time)


def _measure_convolution_ratio(shape: ConvolutionShape, branch_count: int) -> float:
    """Return the time of both passes on `shape` over that of `nn.Conv2d` in its faster layout."""
    from lightning_bio.hardware import configure_allocator
    from lightning_bio.nn import DendriticConv2d

    configure_allocator()
    batch_size, in_channels, out_channels, size = shape

    def prepare_passes(layer: nn.Module, layout: torch.memory_format) -> Callable[[], object]:
        x = torch.randn(batch_size, in_channels, size, size).to(memory_format=layout)
        gradient = torch.randn(batch_size, out_channels, size, size).to(memory_format=layout)
        layer = layer.to(memory_format=layout)
        leaves: list[Tensor] = list(layer.parameters())
        if in_channels > 3:  # an image needs no gradient
            leaves.append(x.requires_grad_())
        return lambda: torch.autograd.grad(layer(x), leaves, gradient)

    rival_passes = [
        prepare_passes(nn.Conv2d(in_channels, out_channels, 3, padding=1), layout)
        for layout in (torch.contiguous_format, torch.channels_last)
    ]
    layer = DendriticConv2d(in_channels, out_channels, 3, branch_count, padding=1)
    passes = prepare_passes(layer, torch.channels_last)
    seconds, *rival_durations = time_interleaved([passes, *rival_passes], 7)
    return seconds / min(rival_durations)
