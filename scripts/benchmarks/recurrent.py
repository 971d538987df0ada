"""A training step of each recurrent glia layer against its plain torch counterpart."""

from functools import partial
from itertools import product

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.harness import time_interleaved

INPUT_COUNT = 28
BATCH_SIZES = (32, 128)
STEP_COUNTS = (28, 200)
UNIT_COUNTS = (32, 128)


class LastStepClassifier(nn.Module):
    def __init__(self, layer: nn.Module, unit_count: int) -> None:
        super().__init__()
        self.layer = layer
        self.output = nn.Linear(unit_count, 10)

    def forward(self, x: Tensor) -> Tensor:
        hidden_states, _ = self.layer(x)
        return self.output(hidden_states[-1])


def run_suite(repeat_count: int) -> None:
    from lightning_bio.nn import GliaLSTMLayer, GliaRNNLayer

    layer_pairs = [(GliaLSTMLayer, nn.LSTM), (GliaRNNLayer, nn.RNN)]
    shapes = list(product(STEP_COUNTS, UNIT_COUNTS))
    rows = []
    for (layer_class, rival_class), batch_size in product(layer_pairs, BATCH_SIZES):
        ratios = []
        for step_count, unit_count in shapes:
            network = LastStepClassifier(layer_class(INPUT_COUNT, unit_count), unit_count)
            rival = LastStepClassifier(rival_class(INPUT_COUNT, unit_count), unit_count)
            x = torch.randn(step_count, batch_size, INPUT_COUNT)
            ratios.append(measure_step_ratio(network, rival, x, batch_size))
        rows.append([f"{layer_class.__name__}, batch {batch_size}", *ratios])
    headers = [f"{step_count} steps, {unit_count} units" for step_count, unit_count in shapes]
    print(tabulate(rows, ["time over torch's", *headers], floatfmt=".2f"))


def measure_step_ratio(network: nn.Module, rival: nn.Module, x: Tensor, batch_size: int) -> float:
    """Return the time of a training step of `network` on `x` over that of `rival`."""
    labels = torch.randint(10, (batch_size,))

    def run_step(module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        cross_entropy(module(x), labels).backward()
        optimizer.step()

    steps = [
        partial(run_step, module, torch.optim.Adam(module.parameters(), fused=True))
        for module in (network, rival)
    ]
    seconds, rival_seconds = time_interleaved(steps, repeat_count=11)
    return seconds / rival_seconds
