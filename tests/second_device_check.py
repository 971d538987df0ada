"""Train the cases of scripts/gpu.py on the CPU and on a simulated device, and compare the metrics.

Usage: `python -m tests.second_device_check [CASE...]`. It prints "ok" or "FAILED" for each check,
and tracebacks to standard error. A device cannot be unregistered, so this needs its own process.
"""

import logging
import os
import sys
import traceback
import warnings
from functools import cache, partial
from unittest import mock

import pytest
import torch
from lightning.fabric.utilities import registry
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_bio import models
from lightning_bio.data import MackeyGlass, Spirals
from lightning_bio.nn.dispatch import FAST_GPU_VARIABLE
from lightning_bio.train.engines.torch_engines import GraphEngine, TorchEngine
from tests.second_device import DEVICE, SimulatedAccelerator

sys.path.insert(0, "scripts")

import gpu

SIZES = {"batch_size": 8, "step_count": 4}
GRAPH_CASES = {"GliaMLP", "Population", "Population with class weights"}
TRAINER_CASES = {"GliaMLP", "SingleBranch", "Swarms", "Population that stops, on separate splits"}


class BuggyLayer(nn.Module):
    """Creates a tensor on the CPU, whatever the device of its input."""

    def forward(self, x):
        return x + torch.ones(x.shape[-1])


def create_device_options():
    return {"accelerator": SimulatedAccelerator(), "strategy": SingleDeviceStrategy(DEVICE)}


def capture_eagerly(step):
    """Replace a graph capture: run `step` once, and "replay" it by running it again."""
    step()
    return step


def train_on_device(name, uses_fast_paths=False):
    """Return the metrics of the case `name` on the device, and the types of the engines built."""
    os.environ[FAST_GPU_VARIABLE] = "1" if uses_fast_paths else "0"
    with (
        mock.patch.object(GraphEngine.__init__, "__defaults__", (capture_eagerly,)),
        mock.patch.object(
            TorchEngine, "__init__", autospec=True, side_effect=TorchEngine.__init__
        ) as initialize,
    ):
        metrics = gpu.compute_metrics(name, str(DEVICE), **SIZES, **create_device_options())
    return metrics, {type(call.args[0]) for call in initialize.call_args_list}


def train_with_trainer(name, device, **trainer_options):
    torch.manual_seed(0)
    model = gpu.MODELS[name]()
    data = gpu.build_data(name, model, device, **SIZES)
    trainer = gpu.build_trainer(device, max_epochs=3, **trainer_options)
    trainer.fit(model, datamodule=data)
    trainer.test(model, datamodule=data, verbose=False)
    return {metric: float(value) for metric, value in trainer.callback_metrics.items()}


def check_case(name):
    # Rounding may swap the ranks of two samples, which changes an AUC by a whole step.
    expected = {
        metric: pytest.approx(value, abs=0.02 if metric.endswith("auc") else 1e-4)
        for metric, value in gpu.compute_metrics(name, "cpu", **SIZES).items()
    }
    if name in GRAPH_CASES:
        metrics, engine_types = train_on_device(name, uses_fast_paths=True)
        assert metrics == expected, (metrics, expected)
        assert GraphEngine in engine_types
    metrics, engine_types = train_on_device(name)
    assert metrics == expected, (metrics, expected)
    assert TorchEngine in engine_types or getattr(gpu.MODELS[name](), "swarm_models", None)
    if "that stops" in name:
        epoch_counts = {value for key, value in metrics.items() if key.endswith("/epochs")}
        assert epoch_counts == {2, 3}, metrics
    if name in TRAINER_CASES:
        expected = pytest.approx(train_with_trainer(name, "cpu"), abs=0.02)
        assert train_with_trainer(name, str(DEVICE), **create_device_options()) == expected


def check_data_modules_move_to_the_device():
    def compute_metrics(build_data, **options):
        torch.manual_seed(0)
        trainer = gpu.build_trainer("cpu", max_epochs=1, limit_train_batches=4, **options)
        data = build_data(batch_size=8)
        model = models.MLP([4])
        model.adapt_to(data)
        loop = gpu.fit_model(model, data, trainer)
        assert data.train_dataloader().samples.y.device == trainer.strategy.root_device
        return loop.population.metrics[0]

    for build_data in MackeyGlass, partial(Spirals, scaling="feature", augment=[torch.square]):
        expected = pytest.approx(compute_metrics(build_data), abs=1e-4)
        assert compute_metrics(build_data, **create_device_options()) == expected


def check_buggy_layer_fails_only_on_the_device():
    with mock.patch.dict(gpu.MODELS, buggy=lambda: gpu.build_classifier(BuggyLayer())):
        gpu.compute_metrics("buggy", "cpu", **SIZES)
        with pytest.raises(RuntimeError, match="same device"):
            train_on_device("buggy")


def check_device_follows_cuda_rules():
    on_cpu = torch.arange(2)
    on_device = torch.arange(2, device=DEVICE)
    for mix_devices in (
        lambda: on_cpu[on_device],
        lambda: on_device.index_select(0, on_cpu),
        lambda: torch.stack([on_device[0], on_cpu[0]]),
        lambda: on_cpu[0].add_(on_device[0]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix_devices()
    with pytest.raises(TypeError, match="to numpy"):
        on_device.numpy()
    assert (on_device[on_cpu] + on_cpu[1]).tolist() == [1, 2]  # a CPU index and a CPU scalar


def check_cases_cover_every_model_class():
    class_names = set()
    for name, build_model in gpu.MODELS.items():
        model = build_model()
        data = gpu.build_data(name, model, "cpu", **SIZES)
        class_names |= {type(model).__name__, type(data).__name__}
    assert set(models.__all__) - class_names == {"Supervised"}  # which is abstract


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    # Each Trainer would search all installed packages for callbacks.
    registry.entry_points = cache(registry.entry_points)
    checks = {f"case {name}": partial(check_case, name) for name in sys.argv[1:] or gpu.MODELS}
    for check in (
        check_data_modules_move_to_the_device,
        check_buggy_layer_fails_only_on_the_device,
        check_device_follows_cuda_rules,
        check_cases_cover_every_model_class,
    ):
        checks[check.__name__] = check
    exit_code = 0
    for label, check in checks.items():
        try:
            check()
        except (Exception, pytest.fail.Exception):
            exit_code = 1
            print(f"{label}: FAILED")
            print(label, traceback.format_exc(-8), sep="\n", file=sys.stderr)
        else:
            print(f"{label}: ok")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
