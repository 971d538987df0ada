"""The single-branch neuron and the classical dendritic neuron, as models."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_bio.batches import Feature
from lightning_bio.declarations import planned_for
from lightning_bio.errors import check_range
from lightning_bio.nn.neurons import (
    STEEPNESS,
    BranchedNeuron,
    ClassicalNeuron,
    Neurons,
    SingleBranchNeuron,
)
from lightning_bio.optim.swarm import SwarmSettings
from lightning_bio.train.optimizer_config import ADAM_OPTIONS, reject_changed_options
from lightning_bio.train.steps import gather_from_ranks
from lightning_bio.train.supervised import Supervised, fit_temperature
from lightning_bio.train.swarms import SwarmSteps, gather_samples
from lightning_bio.train.tasks import Classification, Regression, TargetSummary

MAX_SWARM_VALUES = 200_000_000
# Rules are fitted to, and checked on, at most this many samples.
_MAX_RULE_SAMPLES = 10_000
_SWARM_OPTIONS = (*(field.name for field in fields(SwarmSettings)), "start")


class Branched(SwarmSteps, Supervised):
    """Uses one neuron for two classes. With more, each class has one, and the largest margin wins.

    In regression each target has a neuron, whose margin is the standardised prediction.

    Args:
        branches: Branches per neuron.
        steepness: The slope k of each synapse's sigmoid.
        particles: Particles in a swarm.
        iterations: Updates of the swarm in each epoch, each evaluated on all training samples. By
            default 800, or as few as 20 where data and model are large.
        neighbourhood: A particle follows the best of its two neighbours ("ring") or of all.
        inertia: The fraction of its velocity that a particle keeps at each update.
        attraction: The acceleration towards a particle's best position, and its neighbours' best.
        bound: Weights and thresholds stay within plus and minus this.
        start: Initialise particles uniformly, or with their branches centred on the data.
        calibrate: After training, scale the margins to probabilities that fit the validation data.
    """

    neuron: ClassVar[type[BranchedNeuron]]
    network: Neurons

    def __init__(
        self,
        branches: int = 3,
        steepness: float = STEEPNESS,
        particles: int = 150,
        iterations: int | None = None,
        neighbourhood: Literal["ring", "global"] = "ring",
        inertia: float = 0.7298,
        attraction: float = 1.496,
        bound: float = 20.0,
        start: Literal["centred", "uniform"] = "centred",
        calibrate: bool = True,
        **kwargs: Any,
    ) -> None:
        self.swarm = SwarmSettings(
            particles=particles,
            iterations=1 if iterations is None else iterations,
            neighbourhood=neighbourhood,
            inertia=inertia,
            attraction=attraction,
            bound=bound,
        )
        super().__init__(**kwargs)

    @property
    def uses_swarm(self) -> bool:
        return self.hparams.get("method", "swarm") == "swarm"

    @abstractmethod
    def compute_errors(self, margins: Tensor, signs: Tensor) -> Tensor:
        """Return each sample's error, which the swarm minimises. `margins` may be overwritten.

        Args:
            margins: The candidates' margins, (..., samples).
            signs: 1 where the neuron should fire and else -1, broadcastable to `margins`.
        """

    @property
    def swarm_models(self) -> Sequence["Branched"]:
        return [self] if self.uses_swarm else []

    def reject_unused_options(self) -> None:
        """Raise `InputError` if an option of the other training method is not at its default."""
        if self.uses_swarm:
            reject_changed_options(type(self), self.hparams, ADAM_OPTIONS, "on a swarm")
        else:
            reject_changed_options(
                type(self), self.hparams, _SWARM_OPTIONS, "without model.method=swarm"
            )

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build one neuron for two classes, or else a neuron for each of `num_classes`."""
        is_binary = num_classes <= 2 and not isinstance(self.task, Regression)
        input_count = math.prod(input_shape)
        neuron_count = 1 if is_binary else num_classes
        branches = self.hparams["branches"]
        # Each synapse has a weight and a threshold.
        parameter_count = neuron_count * branches * input_count * self.neuron.synapses * 2
        swarm_size = self.swarm.particles * parameter_count
        check_range("branches", branches, 1)
        check_range("particles × parameters", swarm_size, 1, MAX_SWARM_VALUES)
        self.swarm_size = swarm_size if self.uses_swarm else 0
        neuron = self.neuron(input_count, branches, neuron_count, self.hparams["steepness"])
        return Neurons(neuron, self._get_positive_class())

    def apply_target_summary(self, summary: TargetSummary) -> None:
        """Apply `summary`, rebuilding the network if the task changes to or from regression."""
        was_regression = isinstance(self.task, Regression)
        super().apply_target_summary(summary)
        if not hasattr(self, "network"):
            return
        if was_regression != isinstance(self.task, Regression):
            self.build(self.hparams["input_shape"], self.hparams["num_classes"])
        self.network.positive = self._get_positive_class()

    def _get_positive_class(self) -> int | None:
        """Return the class for which a single neuron fires, or None in regression."""
        if isinstance(self.task, Regression):
            return None
        return self.task.summaries[0].get("positive", 1)

    @property
    def is_calibrated_after_training(self) -> bool:
        return self._has_temperature or super().is_calibrated_after_training

    @property
    def _has_temperature(self) -> bool:
        return self.hparams["calibrate"] and type(self.task) is Classification

    @planned_for
    def on_fit_start(self) -> None:
        """Reject options that have no effect, unless training starts from a checkpoint."""
        # Not in the constructor: an old checkpoint may have such options, and must still load.
        if not self.trainer.ckpt_path:
            self.reject_unused_options()

    def prepare_training(self, batches: Any) -> None:
        """Fit the input range to the training `batches`, and remove any earlier temperature."""
        x, _ = gather_samples(batches, self.device)
        self.network.fit_range(x)
        summary = self.task.summaries[0]
        if summary.get("temperature"):
            self.apply_target_summary({**summary, "temperature": None})

    @torch.no_grad()
    def finalize_training(self, batches: Any) -> None:
        """Fit the temperature that calibrates the margins to the validation `batches`."""
        if not (self._has_temperature and batches):
            return
        assert isinstance(self.task, Classification)
        outputs = [(self.network(x.to(self.network.low)).cpu(), y.cpu()) for x, y in batches]
        logits, labels = map(torch.cat, zip(*gather_from_ranks(outputs, batches), strict=True))
        sample_weights = self.task.compute_sample_weights(labels[None])[0]
        temperature = fit_temperature(logits, labels, sample_weights)
        summary = {"kind": "classification", **self.task.summaries[0], "temperature": temperature}
        self.apply_target_summary(summary)

    def build_artifacts(self, data: Any) -> dict[str, Any]:
        """Describe the neuron on `data`: its pruned branches, its rules and its decision regions.

        The regions are drawn only for two inputs.
        """
        from lightning_bio.rules import NeuronDescriber

        if isinstance(self.task, Regression):
            return {}
        network = self.network.cpu()
        input_count = network.neuron.in_features
        train_loader = data.train_dataloader()
        val_loader = data.val_dataloader() if is_overridden("val_dataloader", data) else ()
        train_x, train_y = gather_samples(train_loader, torch.device("cpu"), _MAX_RULE_SAMPLES)
        val_x, val_y = gather_samples(val_loader, torch.device("cpu"), _MAX_RULE_SAMPLES)

        # Rules are stated in the features' original units, so standardisation is undone.
        mean, deviation = _get_feature_statistics(data)

        def restore_units(x: Tensor) -> NDArray[np.float64]:
            return (x.reshape(-1, input_count).double() * deviation + mean).numpy()

        def scale_values(values: NDArray[np.float64]) -> Tensor:
            standardized = (torch.from_numpy(values) - mean) / deviation
            return network.scale_inputs(standardized.to(network.low))

        class_names = getattr(data, "class_names", None)
        if not class_names:
            class_names = [str(index) for index in range(self.hparams["num_classes"])]
        if len(class_names) == 2 and not network.positive:
            # The describer assumes that the neuron fires for class 1.
            class_names = class_names[::-1]
            train_y = 1 - train_y
            val_y = 1 - val_y
        features = _describe_features(data, input_count)
        describer = NeuronDescriber(network.neuron, scale_values, features, class_names)
        return describer.create_artifacts(
            (restore_units(train_x), train_y.numpy()), (restore_units(val_x), val_y.numpy())
        )


def _get_feature_statistics(data: object) -> tuple[Tensor | int, Tensor | int]:
    """Return the flat mean and deviation by which `data` standardise features, or else 0 and 1."""
    scaler = getattr(data, "scaler", None)
    if scaler is None or scaler.kind != "feature":
        return 0, 1
    return scaler.mean.flatten(), scaler.deviation.flatten()


def _describe_features(data: object, input_count: int) -> list[Feature]:
    """Return how rules name each of the `input_count` inputs of `data`."""
    names = getattr(data, "feature_names", None) or [f"x{index}" for index in range(input_count)]
    features = getattr(data, "described_features", None) or [Feature(name) for name in names]
    scaler = getattr(data, "scaler", None)
    if scaler is not None and scaler.kind == "sample":  # which cannot be undone feature by feature
        features = [Feature(f"standardised {name}") for name in names]
    return [feature._replace(column=_format_column_name(feature.column)) for feature in features]


def _format_column_name(name: str) -> str:
    """Prefix `name` if it starts with a digit, so that a rule does not read it as a value."""
    return f"column {name}" if name[:1].isdigit() else name


class SingleBranch(Branched):
    """Song, Yan and Xie's neuron. Its thresholds have no gradient, so a swarm trains it.

    Args:
        smoothing: The swarm counts a sample whose margin is about this small as partly wrong, which
            smooths the error. At 0 it is the paper's mean squared error.
    """

    neuron = SingleBranchNeuron

    def __init__(self, *, smoothing: float = 0.02, **kwargs: Any) -> None:
        check_range("smoothing", smoothing, 0)
        super().__init__(**kwargs)
        self.reject_unused_options()

    @planned_for  # the swarm's kernel computes the same errors
    def compute_errors(self, margins: Tensor, signs: Tensor) -> Tensor:
        smoothing = self.hparams["smoothing"]
        if not smoothing:
            return margins.gt_(0).ne_(signs > 0)
        # A softsign's slope decays slowly, so even a branch far from the data affects the error.
        return margins.div_(margins.abs().add_(smoothing)).mul_(signs * -0.5).add_(0.5)


class DNM(Branched):
    """The classical dendritic neuron model: the baseline of this field.

    Args:
        method: Adam on the cross-entropy, or the swarm on the mean squared error.
        lr: Adam's learning rate.
    """

    neuron = ClassicalNeuron

    def __init__(
        self, *, method: Literal["gradient", "swarm"] = "gradient", lr: float = 0.03, **kwargs: Any
    ) -> None:
        super().__init__(lr=lr, **kwargs)

    def compute_errors(self, margins: Tensor, signs: Tensor) -> Tensor:
        return margins.mul_(-signs).sigmoid_().square_()
