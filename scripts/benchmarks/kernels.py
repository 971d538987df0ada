"""Each kernel against its portable form in torch. A kernel must be 1.2 times as fast to be kept."""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypedDict
from unittest import mock

import torch
from lightning.pytorch.plugins import Precision
from tabulate import tabulate
from torch import Tensor, nn

from benchmarks.harness import time_interleaved
from lightning_bio import models
from lightning_bio.batches import Batches, Samples
from lightning_bio.nn import DendriticConv2d, DendriticLinear, Glia, GliaLSTMLayer, GliaRNNLayer
from lightning_bio.nn.dendritic import compute_maxima_in_torch
from lightning_bio.train.base_population import SingleNetwork
from lightning_bio.train.engines.selection import select_engine
from lightning_bio.train.engines.torch_engines import Engine, TorchEngine

type FunctionPair = tuple[Callable[[], object], Callable[[], object]]
"""The same work, by the kernel and by the portable form."""


class _DataShape(TypedDict):
    input_shape: tuple[int, ...]
    num_classes: int


class _LayerCase(NamedTuple):
    """A layer, and the module of `lightning_bio.nn` that dispatches it to the kernel."""

    module_name: str
    build_layer: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]


_IMAGES = _DataShape(input_shape=(1, 28, 28), num_classes=10)
_TABLE = _DataShape(input_shape=(30,), num_classes=4)
_BATCH_SIZE = 128
_STEP_COUNT = 20
_LAYER_CASES = {
    "glia": _LayerCase("glia", partial(Glia, 32, nn.ReLU()), (64, 32, 14, 14)),
    "a CNN's first stage": _LayerCase(
        "convolution", partial(models.GliaCNN, **_IMAGES), (128, 1, 28, 28)
    ),
    "a residual block": _LayerCase(
        "convolution", partial(models.GliaResNet, [16], **_IMAGES), (64, 1, 28, 28)
    ),
    "dendritic convolution": _LayerCase(
        "dendritic_conv", partial(DendriticConv2d, 16, 32, 3, 4), (64, 16, 14, 14)
    ),
    "RNN": _LayerCase("recurrent", partial(GliaRNNLayer, 32, 64), (28, 64, 32)),
    "LSTM": _LayerCase("recurrent", partial(GliaLSTMLayer, 32, 64), (28, 64, 32)),
    "synapses": _LayerCase("neurons", partial(models.DNM, **_TABLE), (128, 30)),
}
_MODEL_CASES: dict[str, Callable[[], models.Supervised]] = {
    "dense layers and glia": partial(models.GliaMLP, [32], **_IMAGES),
    "dropout": partial(models.MLP, [64], dropout=0.3, **_IMAGES),
    "norms": partial(models.MLP, [64], norm="batch", **_IMAGES),
    "dendrites": partial(models.DENN, [64, 64], 8, **_IMAGES),
    "sparse dendrites": partial(models.DANN, **_IMAGES),
    "classical neurons": partial(models.DNM, **_TABLE),
}


def run_suite(repeat_count: int) -> None:
    pairs = {name: _build_layer_pair(case) for name, case in _LAYER_CASES.items()}
    for branch_count in (4, 64):
        pairs[f"DendriticLinear, {branch_count} branches"] = _build_dendritic_pair(branch_count)
    for name, build_model in _MODEL_CASES.items():
        pairs[f"whole steps: {name}"] = _build_engine_pair(build_model())
    rows = []
    for name, pair in pairs.items():
        kernel_seconds, portable_seconds = time_interleaved(pair, 3 * repeat_count)
        rows.append([name, portable_seconds / kernel_seconds])
    print(tabulate(rows, ["", "the portable form's time over the kernel's"], floatfmt=".2f"))


def _run_passes(layer: Callable[[Tensor], Tensor | tuple[Tensor, ...]], x: Tensor) -> None:
    output = layer(x)
    if isinstance(output, tuple):  # a recurrent layer also returns its state
        output = output[0]
    output.sum().backward()


def _build_layer_pair(case: _LayerCase) -> FunctionPair:
    layer = case.build_layer()
    x = torch.rand(case.batch_shape, requires_grad=not list(layer.parameters()))

    def run_portable_form() -> None:
        with mock.patch(f"lightning_bio.nn.{case.module_name}.can_use_kernels", return_value=False):
            _run_passes(layer, x)

    return partial(_run_passes, layer, x), run_portable_form


def _build_dendritic_pair(branch_count: int) -> FunctionPair:
    layer = DendriticLinear(784, 128, branch_count)
    x = torch.rand(_BATCH_SIZE, 784, requires_grad=True)
    portable_form = partial(
        compute_maxima_in_torch, weight=layer.weight, order=layer.order, starts=layer.starts
    )
    return partial(_run_passes, layer, x), partial(_run_passes, portable_form, x)


def _build_engine_pair(model: models.Supervised) -> FunctionPair:
    sample_count = _BATCH_SIZE * (_STEP_COUNT + 1)
    learning_rates = [1e-3] * _STEP_COUNT
    assert model.input_shape is not None
    x = torch.rand(sample_count, *model.input_shape)
    y = torch.randint(4, (sample_count,))
    batches = Batches(Samples(x, y, torch.arange(sample_count)), _BATCH_SIZE)

    def create_engine(model: models.Supervised, uses_kernel: bool) -> Engine:
        config = model.get_optimizer_config()
        optimizer = config.build_optimizer(model.get_trained_parameters())["optimizer"]
        population = SingleNetwork(model)
        torch_engine = TorchEngine(population, optimizer, batches, Precision())
        # The kernel needs the optimizer's state, which the first step creates.
        torch_engine.run_steps(iter(batches), learning_rates[:1])
        _, build_engine = select_engine(population, optimizer, batches, Precision())
        if uses_kernel and build_engine:
            return build_engine(_BATCH_SIZE) or torch_engine
        return torch_engine

    def run_epoch(engine: Engine) -> None:
        engine.run_steps(iter(batches), learning_rates)

    portable_engine = create_engine(copy.deepcopy(model), uses_kernel=False)
    kernel_engine = create_engine(model, uses_kernel=True)
    return partial(run_epoch, kernel_engine), partial(run_epoch, portable_engine)
