"""Check every model on a GPU against its result on the CPU, and time the GPU's fast paths.

It needs only torch, Lightning, torchmetrics, Numba and Triton, and uses synthetic data. Run it from
a clone; the package need not be installed. `--device cpu` is a smoke test of the script itself.
"""

import argparse
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import torch
from benchmarks import plain_torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lightning_bio import models
from lightning_bio.batches import Batches, IndexableInputs, Samples, compute_permutation
from lightning_bio.declarations import planned_for
from lightning_bio.nn import DendriticLinear
from lightning_bio.nn.dispatch import FAST_GPU_VARIABLE
from lightning_bio.train.base_population import BasePopulation, SingleNetwork
from lightning_bio.train.loop import LoopOptions, TrainingLoop
from lightning_bio.train.optimizer_config import OptimizerConfig

IMAGES: dict[str, Any] = {"input_shape": (1, 12, 12), "num_classes": 3}
TEXT: dict[str, Any] = {"input_shape": (9,), "num_classes": 3, "vocabulary": list("_?\nabcde")}
POINTS: dict[str, Any] = {"input_shape": (2,), "num_classes": 3}
BAGS_OF_WORDS: dict[str, Any] = {"input_shape": (20,), "num_classes": 3}
REGRESSION_SUMMARY = {"kind": "regression", "mean": [1.0] * 3, "deviation": [0.8, 1.0, 2.0]}
REGRESSION = {**IMAGES, "target_summary": REGRESSION_SUMMARY}
WEIGHTED = {**IMAGES, "target_summary": {"kind": "classification", "weights": [1.0, 4.0, 2.0]}}
STOPPING = EarlyStopping("train/loss", min_delta=1e-4, patience=1)
# The largest allowed difference in a metric, by precision. Rounding can flip a glial cell at its
# threshold, or a prediction between two nearly tied classes.
TOLERANCES = {"32-true": 0.02, "bf16-mixed": 0.08}

Model = models.Supervised | BasePopulation


class Gate(nn.Module):
    """A custom layer with a parameter, a buffer, and a float `slope` that differs by member."""

    floor: Tensor

    def __init__(self, unit_count: int, slope: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(unit_count))
        self.slope = slope
        self.register_buffer("floor", torch.linspace(0, 1, unit_count))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.slope * self.gain * x - self.floor)


def build_classifier(*layers: nn.Module, **options: Any) -> models.Classifier:
    """Return an image classifier with `layers`, of 8 units, between two dense layers."""
    network = [nn.Flatten(), nn.Linear(144, 8), *layers, nn.Linear(8, 3)]
    return models.Classifier(network, **IMAGES, **options)


def use_sgd(model: models.Supervised, lr: float) -> models.Supervised:
    """Make `model` train by SGD with momentum at the learning rate `lr`, and return it."""
    model.chosen_recipe = OptimizerConfig(torch.optim.SGD, {"lr": lr, "momentum": 0.9})
    return model


# "bags of words" and "separate splits" in a name select its data, and "dropout" its reference run.
MODELS: dict[str, Callable[[], Model]] = {
    "MLP": partial(models.MLP, [16, 8], "relu", "layer", **IMAGES),
    "GliaMLP": partial(models.GliaMLP, [16], theta=0.5, lr_decay=0.1, **IMAGES),
    "DENN": partial(models.DENN, [70, 16], 16, **IMAGES),
    "GliaMLP, gain coupling": partial(
        models.GliaMLP, [16], 3, coupling="gain", spread=0.2, learn=True, **IMAGES
    ),
    "DANN": partial(models.DANN, [8], 4, sampling="local", **IMAGES),
    "Maxout": partial(models.Maxout, [8], **IMAGES),
    "DendriticCNN": partial(models.DendriticCNN, [4], [8], **IMAGES),
    "Classifier": lambda: models.Classifier([nn.Flatten(), nn.Linear(144, 3)], **IMAGES),
    "GliaCNN": partial(models.GliaCNN, [4], [8], **IMAGES),
    "GliaResNet": partial(models.GliaResNet, [4], [8], **IMAGES),
    "GliaLSTM": partial(models.GliaLSTM, 16, theta=0.1, **IMAGES),
    "GliaLSTM on text": partial(models.GliaLSTM, 16, theta=0.1, **TEXT),
    "GliaRNN": partial(models.GliaRNN, hidden=16, **TEXT),
    "SingleBranch": partial(models.SingleBranch, particles=8, iterations=3, **POINTS),
    "DNM": partial(models.DNM, **POINTS),
    "Population": lambda: models.Population(
        [models.GliaMLP([n, 6][: n % 3], lr=n / 3000, lr_decay=0.1, **IMAGES) for n in range(4, 9)]
    ),
    "Population with a custom layer": lambda: models.Population(
        [build_classifier(nn.Softmin(1), Gate(8, slope)) for slope in (1.0, 2.0)]
    ),
    "MLP for regression": partial(models.MLP, [16], **REGRESSION),
    "Population for regression": lambda: models.Population(
        [models.MLP([n], **REGRESSION) for n in (8, 9)]
    ),
    "Population with class weights": lambda: models.Population(
        [models.GliaMLP([n], **WEIGHTED) for n in (8, 9)]
    ),
    "Population of DENNs": lambda: models.Population(
        [models.DENN([16, 8], branches, **IMAGES) for branches in (2, 20)]
    ),
    "Population of DANNs": lambda: models.Population(
        [models.DANN([n], 4, **IMAGES) for n in (4, 5)]
    ),
    "Population of Maxouts": lambda: models.Population(
        [models.Maxout([8], **IMAGES) for _ in range(2)]
    ),
    "Population of DNMs": lambda: models.Population([models.DNM(**POINTS) for _ in range(2)]),
    "Population with dropout": lambda: models.Population(
        [models.MLP([n], dropout=n / 40, **IMAGES) for n in (8, 9)]
    ),
    "Population with dropout in a custom layer": lambda: models.Population(
        [build_classifier(nn.AlphaDropout(0.2)) for _ in range(2)]
    ),
    "Population by SGD": lambda: models.Population(
        [use_sgd(models.MLP([n], "relu", "batch", **IMAGES), n / 1000) for n in (8, 9)]
    ),
    # The member with a learning rate of 0 stops after the second epoch, and the others continue.
    "Population that stops, on separate splits": lambda: models.Population(
        [models.MLP([8], lr=lr, **IMAGES) for lr in (1e-3, 0, 2e-3)], STOPPING
    ),
    "Population that stops, with a custom layer": lambda: models.Population(
        [build_classifier(Gate(8, 1.0), lr=lr) for lr in (0, 1e-3)], STOPPING
    ),
    "GliaMLP on bags of words": partial(models.GliaMLP, [8], **BAGS_OF_WORDS),
    "Population on bags of words": lambda: models.Population(
        [models.MLP([n], **BAGS_OF_WORDS) for n in (8, 9)]
    ),
    "Swarms": lambda: models.Swarms(
        [models.SingleBranch(particles=8, iterations=3, **POINTS) for _ in range(2)], STOPPING
    ),
    "SingleBranch with class weights": partial(
        models.SingleBranch, particles=8, iterations=3, **WEIGHTED | POINTS
    ),
    "DNM by a swarm": partial(models.DNM, method="swarm", particles=8, iterations=3, **POINTS),
}


def generate_samples(
    options: Mapping[str, Any], sample_count: int, device: str
) -> tuple[Tensor, Tensor]:
    """Return inputs and targets for a model with `options`.

    The targets are learnable, so that a wrong gradient changes the metrics.
    """
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(3, (sample_count,), generator=generator)
    x = torch.rand(sample_count, *options["input_shape"], generator=generator)
    x = (x.transpose(0, -1) + targets / 2).transpose(0, -1).contiguous()
    if options.get("target_summary") == REGRESSION_SUMMARY:
        targets = targets[:, None].expand(-1, 3).float()
    if options.get("vocabulary"):
        x = (x * 2.5 + 3).long()
    return x.to(device), targets.to(device)


@planned_for
class SyntheticData(LightningDataModule):
    """Trains on half of the samples, and validates and tests on the other half."""

    def __init__(self, x: IndexableInputs, y: Tensor, batch_size: int, seed: int = 0) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.seed = seed
        train_rows, held_out_rows = compute_permutation(len(y), seed, 0).chunk(2)
        self.train_samples = Samples(x, y, train_rows)
        self.held_out_samples = Samples(x, y, held_out_rows)

    def train_dataloader(self) -> Batches:
        return Batches(self.train_samples, self.batch_size, self.seed)

    def val_dataloader(self) -> Batches:
        return Batches(self.held_out_samples, len(self.held_out_samples) // 2 + 1)

    test_dataloader = val_dataloader


def build_data(
    name: str, model: Model, device: str, batch_size: int, step_count: int
) -> SyntheticData | models.MemberData:
    """Return data on `device` for the case `name`, with `step_count` batches per epoch."""
    members = model.members if isinstance(model, BasePopulation) else [model]
    options = {**members[0].hparams, "input_shape": members[0].input_shape}
    x, y = generate_samples(options, 2 * batch_size * step_count, device)
    inputs: IndexableInputs = x
    if "bags of words" in name:
        inputs = build_bags(x.cpu() > 1).to(torch.device(device))
    if "separate splits" in name:  # the first and last members share one
        splits = [SyntheticData(inputs, y, batch_size, seed) for seed in range(len(members) - 1)]
        return models.MemberData([*splits, splits[0]])
    return SyntheticData(inputs, y, batch_size)


def build_bags(has_word: Tensor) -> IndexableInputs:
    """Return bags of words from the boolean matrix `has_word`, (samples, vocabulary)."""
    # This bypasses the package's __init__, which imports every file reader and its dependencies.
    if "lightning_bio.data" not in sys.modules:
        spec = find_spec("lightning_bio.data")
        assert spec
        sys.modules[spec.name] = module_from_spec(spec)
    from lightning_bio.data.text import Bags

    offsets = nn.functional.pad(has_word.sum(1).cumsum(0), (1, 0))
    return Bags([""] * has_word.shape[1], has_word.nonzero()[:, 1].int(), offsets)


def build_trainer(device: str, **options: Any) -> Trainer:
    """Return a Trainer with `options` that prints and saves nothing, on one `device`."""
    defaults: dict[str, Any] = {
        "accelerator": device,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
    }
    return Trainer(devices=1, num_sanity_val_steps=0, **defaults | options)


def fit_model(model: Any, data: LightningDataModule, trainer: Trainer) -> TrainingLoop:
    """Train `model` as a job would, with the options and the device of `trainer`."""
    if not isinstance(model, BasePopulation):
        model = models.Swarms([model]) if model.swarm_size else SingleNetwork(model)
    data.trainer = trainer
    loop = TrainingLoop(model, data, LoopOptions.from_trainer(trainer))
    loop.fit()
    return loop


def compute_metrics(
    name: str,
    device: str,
    batch_size: int = 32,
    step_count: int = 12,
    trains_separately: bool = False,
    **trainer_options: Any,
) -> dict[str, float]:
    """Train and test the case `name` on `device`, and return metrics keyed "member/metric".

    If `trains_separately`, the members of its population train one at a time.
    """
    torch.manual_seed(0)
    model = MODELS[name]()
    data = build_data(name, model, device, batch_size, step_count)
    seeded_models: list[tuple[Model, int]] = [(model, 0)]
    if trains_separately:
        assert isinstance(model, models.Population)
        seeds = [stream.seed for stream in model.streams]
        seeded_models = list(zip(model.members, seeds, strict=True))
    member_metrics: list[dict[str, float]] = []
    for seeded_model, seed in seeded_models:
        torch.manual_seed(seed)
        epoch_count = 3 if seeded_model.stopping else 2
        trainer = build_trainer(device, max_epochs=epoch_count, **trainer_options)
        loop = fit_model(seeded_model, data, trainer)
        evaluation = loop.test()
        assert evaluation
        for member, training_metrics in enumerate(loop.population.metrics):
            test_metrics = evaluation.compute_details(member)[1]
            member_metrics.append(
                training_metrics
                | {f"test/{key}": value for key, value in test_metrics.items()}
                | {"epochs": loop.population.get_epoch_count(member)}
            )
    return {
        f"{member}/{key}": value
        for member, metrics in enumerate(member_metrics)
        for key, value in metrics.items()
    }


def iterate_differences(device: str) -> Iterator[tuple[str, float, float]]:
    """Yield each run on `device` as (label, largest difference from its reference, tolerance)."""
    for name in MODELS:
        os.environ[FAST_GPU_VARIABLE] = "0"
        # A GPU's random numbers differ from a CPU's, but a member draws the same ones alone.
        has_dropout = "dropout" in name
        if has_dropout:
            expected = compute_metrics(name, device, trains_separately=True)
        else:
            expected = compute_metrics(name, "cpu")
        stable_keys = [key for key in expected if is_stable_metric(key)]
        for path, variable_value in get_code_paths(device).items():
            os.environ[FAST_GPU_VARIABLE] = variable_value
            for precision, tolerance in TOLERANCES.items():
                if device == "cpu" and precision == "32-true" and not has_dropout:
                    continue  # this is the reference run
                actual = compute_metrics(name, device, precision=precision)
                differences = torch.tensor([actual[key] - expected[key] for key in stable_keys])
                # Unlike Python's `max`, torch's propagates NaN.
                yield f"{name}, {path}, {precision}", differences.abs().max().item(), tolerance


def is_stable_metric(metric: str) -> bool:
    """Return whether `metric` is robust to rounding.

    After so few steps, rounding can move many held-out samples to another class at once.
    """
    return "train/" in metric or metric.endswith("loss")


def get_code_paths(device: str) -> dict[str, str]:
    """Return the value of `FAST_GPU_VARIABLE` for each code path that exists on `device`."""
    return {"portable": "0"} if device == "cpu" else {"portable": "0", "fast": "1"}


def measure_seconds(function: Callable[[], object], device: str, repeat_count: int = 1) -> float:
    """Return the mean time of `repeat_count` calls of `function`, after one warm-up call."""
    synchronize = torch.get_device_module(device).synchronize
    function()
    synchronize()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    synchronize()
    return (time.perf_counter() - start_time) / repeat_count


def measure_population_speedup(
    device: str, network_count: int, sample_count: int, epoch_count: int
) -> float:
    """Return the speedup of a population of `network_count` glia MLPs over a tuned loop.

    The loop trains one network at a time, and its time is extrapolated from four networks.
    """
    sizes: dict[str, Any] = {"input_shape": (784,), "num_classes": 10}
    widths = [5 + index % 28 for index in range(network_count)]
    x, y = generate_samples(sizes, sample_count, device)

    def train_population() -> None:
        members = [models.GliaMLP([width], activation="sigmoid", **sizes) for width in widths]
        data = SyntheticData(x, y, 128)
        data.train_samples = Samples(x, y, torch.arange(sample_count))
        trainer = build_trainer(device, max_epochs=epoch_count, limit_val_batches=0)
        fit_model(models.Population(members), data, trainer)

    def train_four_networks() -> None:
        for width in (8, 15, 22, 29):
            plain_torch.train_network(
                plain_torch.GliaMLP(784, [width], 10).to(device), x, y, 128, epoch_count
            )

    loop_seconds = measure_seconds(train_four_networks, device) * network_count / 4
    return loop_seconds / measure_seconds(train_population, device)


def measure_dendrite_speedup(
    device: str, input_count: int, unit_count: int, branch_count: int, repeat_count: int
) -> float:
    """Return the speedup of `DendriticLinear` on `device` over a masked product, in both passes."""
    x = torch.randn(128, input_count, device=device, requires_grad=True)
    grad = torch.randn(128, unit_count, device=device)

    def measure_layer(layer_type: Callable[[int, int, int], nn.Module]) -> float:
        layer = layer_type(input_count, unit_count, branch_count).to(device)

        def run_passes() -> None:
            layer.zero_grad()
            layer(x).backward(grad)

        return measure_seconds(run_passes, device, repeat_count)

    return measure_layer(plain_torch.MaskedDendrites) / measure_layer(DendriticLinear)


def print_speedups(device: str) -> None:
    """Print the speedups of each code path on `device`. On a CPU the workloads are tiny."""
    dendrite_shapes = [(784, 256, 16)]
    if device == "cuda":
        workload = 200, 55_000, 10
        dendrite_shapes += [(3072, 512, 16), (3072, 512, 64), (512, 512, 128)]
        repeat_count = 50
    else:
        workload = 4, 500, 1
        repeat_count = 1
    for path, variable_value in get_code_paths(device).items():
        os.environ[FAST_GPU_VARIABLE] = variable_value
        speedup = measure_population_speedup(device, *workload)
        print(f"{path}: {workload[0]} glia MLPs, {speedup:.1f} times a tuned loop (target 30)")
        for shape in dendrite_shapes:
            speedup = measure_dendrite_speedup(device, *shape, repeat_count)
            print(f"{path}: dendrites {shape}, {speedup:.1f} times the masked product (target 3)")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    device_name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(device_name, "with torch", torch.__version__)
    exit_code = 0
    for label, difference, tolerance in iterate_differences(device):
        is_within_tolerance = difference <= tolerance  # False for NaN
        print(
            f"{label:<64} differs by {difference:.5f}  {'ok' if is_within_tolerance else 'WRONG'}"
        )
        if not is_within_tolerance:
            exit_code = 1
    print_speedups(device)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
