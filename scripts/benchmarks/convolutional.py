"""A training step of the glia CNN and ResNet against the same networks with plain activations."""

import copy
from itertools import product

import torch
from tabulate import tabulate
from torch import nn

from benchmarks.recurrent import measure_step_ratio

BATCH_SIZE = 128


def run_suite(repeat_count: int) -> None:
    from lightning_bio.hardware import configure_allocator
    from lightning_bio.models import GliaCNN, GliaResNet

    configure_allocator()  # for both networks, or random page faults exceed the difference
    rows = []
    for model_class, channels in product((GliaCNN, GliaResNet), ([8], [32], [16, 32])):
        network = model_class(channels=channels, input_shape=(1, 28, 28), num_classes=10).network
        x = torch.rand(BATCH_SIZE, 1, 28, 28)
        channels_last = copy.deepcopy(network)
        _replace_glia_with_relu(channels_last)
        contiguous = copy.deepcopy(channels_last).to(memory_format=torch.contiguous_format)
        ratios = [
            measure_step_ratio(network, rival, x, BATCH_SIZE)
            for rival in (contiguous, channels_last)
        ]
        rows.append([model_class.__name__, channels, *ratios])
    headers = ["time over the plain network's", "channels", "torch's layout", "channels last"]
    print(tabulate(rows, headers, floatfmt=".2f"))


def _replace_glia_with_relu(module: nn.Module) -> None:
    from lightning_bio.nn import Glia

    for name, child in module.named_children():
        if isinstance(child, Glia):
            setattr(module, name, nn.ReLU(inplace=True))
        else:
            _replace_glia_with_relu(child)
