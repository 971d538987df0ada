"""Training branched neurons by particle swarm optimisation, singly or as a population.

A `model` in this module is a `models.branched.Branched`, which `train` cannot import.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities.types import TRAIN_DATALOADERS, OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_bio.declarations import planned_for
from lightning_bio.errors import InputError
from lightning_bio.kernels import synapses
from lightning_bio.migrations import PlainDict
from lightning_bio.nn.neurons import BranchedNeuron, compute_log_products
from lightning_bio.optim.swarm import Objective, ParticleSwarm
from lightning_bio.train.base_population import BasePopulation
from lightning_bio.train.eligibility import find_swarm_obstacle
from lightning_bio.train.steps import Batch, TaskSteps
from lightning_bio.train.tasks import Regression

# Errors are summed in chunks, which bounds the memory. A chunk has a fixed number of rows, so that
# the rounding of a sum does not depend on how many swarms share the pass.
_ROWS_PER_CHUNK = 2048
_PRODUCTS_PER_CHUNK = 1 << 20
# By default, an epoch has as many iterations as give each particle this many synapse evaluations.
_SYNAPSES_PER_EPOCH = 8_000_000
_MIN_DEFAULT_ITERATIONS = 20
_MAX_DEFAULT_ITERATIONS = 800


def build_objective(model: Any, x: Tensor, targets: Tensor) -> Objective:
    """Return the function that gives each candidate neuron's mean error on `x` and `targets`.

    In classification, each neuron of `model` separates its class from the rest.
    """
    neuron = model.network.neuron
    scaled_inputs = model.network.scale_inputs(x)
    if isinstance(model.task, Regression):
        standardized = model.task.standardize_targets(targets[None])[0].to(scaled_inputs)
        return _TorchObjective(neuron, scaled_inputs, standardized, _compute_squared_errors)

    classes = torch.arange(len(neuron.weight), device=x.device)
    if len(classes) == 1:  # a single neuron detects the positive class
        classes += model.network.positive
    # (neurons, samples): positive where the neuron should fire. The magnitude is a sample's weight.
    signs = 2.0 * (targets == classes[:, None]) - 1
    if model.task.summaries[0].get("weights"):
        weights = model.task.compute_sample_weights(targets[None])
        signs = signs * (weights / weights.mean())
    if not find_swarm_obstacle(model, scaled_inputs):
        return _KernelObjective(neuron, model.hparams["smoothing"], scaled_inputs, signs)

    def compute_weighted_errors(margins: Tensor, weighted_signs: Tensor) -> Tensor:
        return model.compute_errors(margins, weighted_signs.sign()).mul_(weighted_signs.abs())

    return _TorchObjective(neuron, scaled_inputs, signs, compute_weighted_errors)


def _compute_squared_errors(margins: Tensor, targets: Tensor) -> Tensor:
    return margins.sub_(targets).square_()


class _KernelObjective:
    """The objective of single-branch neurons on a CPU. `signs` is (neurons, samples)."""

    def __init__(self, neuron: BranchedNeuron, smoothing: float, x: Tensor, signs: Tensor) -> None:
        self._steepness = float(neuron.steepness)
        self._smoothing = float(smoothing)
        self._sample_count = len(x)
        padding = (0, -len(x) % synapses.LANES)
        self._inputs = pad(x.t(), padding).contiguous()
        self._signs = pad(signs, padding).contiguous()

    def __call__(self, candidates: list[Tensor]) -> Tensor:
        totals = candidates[0].new_empty(candidates[0].shape[:2])
        weight, threshold = (tensor.flatten(0, 2).contiguous() for tensor in candidates)
        synapses.sum_firing_errors(
            weight, threshold, self._steepness, self._smoothing, self._inputs, self._signs, totals
        )
        return totals.div_(self._sample_count)


class _TorchObjective:
    """The objective of any branched neuron on any device.

    Args:
        targets: (neurons, samples).
        compute_errors: Maps margins and `targets` to errors. It may overwrite the margins.
    """

    def __init__(
        self,
        neuron: BranchedNeuron,
        x: Tensor,
        targets: Tensor,
        compute_errors: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self._neuron = neuron
        self._compute_errors = compute_errors
        self._neuron_count = len(targets)
        self._sample_count = len(x)
        self._input_chunks = x.split(_ROWS_PER_CHUNK)
        self._target_chunks = targets[:, None].split(_ROWS_PER_CHUNK, 2)

    def __call__(self, candidates: list[Tensor]) -> Tensor:
        # Both are (members, neurons, particles, branches, ...).
        weight, threshold = (tensor.unflatten(0, (-1, self._neuron_count)) for tensor in candidates)
        particle_count = weight.shape[2]
        product_count = weight.shape[:4].numel() * len(self._input_chunks[0])
        particles_per_chunk = max(_PRODUCTS_PER_CHUNK * particle_count // product_count, 1)
        totals = weight.new_zeros(weight.shape[:3])
        for x, targets in zip(self._input_chunks, self._target_chunks, strict=True):
            for start in range(0, particle_count, particles_per_chunk):
                particles = slice(start, start + particles_per_chunk)
                log_products = compute_log_products(
                    weight[:, :, particles], threshold[:, :, particles], self._neuron.steepness, x
                )
                margins = self._neuron.combine_branches(log_products)
                totals[:, :, particles].add_(self._compute_errors(margins, targets).sum(-1))
        return totals.flatten(0, 1) / self._sample_count


@planned_for
class SwarmSteps(TaskSteps):
    """Training by a swarm. An epoch is one optimizer step, of many iterations on all samples."""

    @property
    @abstractmethod
    def swarm_models(self) -> Sequence[Any]:
        """The models that the swarm trains. If there are none, training is by gradients."""

    def build_swarm(self) -> ParticleSwarm:
        """Return an optimizer with one parameter group for each of `swarm_models`."""
        first_model = self.swarm_models[0]
        groups = [
            {"params": list(model.network.parameters()), "seed": int(model.network.seed)}
            for model in self.swarm_models
        ]
        initialize = None
        if first_model.hparams["start"] == "centred":
            initialize = partial(_center_candidates, first_model.swarm.bound)
        return ParticleSwarm(groups, first_model.swarm, initialize)

    def prepare_swarm(self, swarm: Any, batches: TRAIN_DATALOADERS) -> None:
        """Prepare the models on all samples of `batches`, and give `swarm` its objective."""
        self._samples = gather_samples(batches, self.device)
        for model in self.swarm_models:
            model.prepare_training([self._samples])
        first_model = self.swarm_models[0]
        swarm.objective = build_objective(first_model, *self._samples)
        if first_model.hparams["iterations"] is None:
            synapse_count = len(self._samples[0]) * first_model.network.neuron.weight.numel()
            iterations = max(_SYNAPSES_PER_EPOCH // synapse_count, _MIN_DEFAULT_ITERATIONS)
            iterations = min(iterations, _MAX_DEFAULT_ITERATIONS)
            swarm.settings = replace(swarm.settings, iterations=iterations)

    @torch.no_grad()
    def score_training_samples(self) -> None:
        """Add the current weights' scores on all training samples to `train_scores`."""
        self.score_batch(self._samples, self.train_scores)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Return a particle swarm if the models use one, else the gradient optimizer."""
        return self.build_swarm() if self.swarm_models else super().configure_optimizers()

    def setup(self, stage: str) -> None:
        """For a swarm, limit an epoch to one batch and disable half precision."""
        super().setup(stage)
        if not self.swarm_models:
            return
        self.trainer.limit_train_batches = 1
        # Half precision is too coarse to rank particles, and its loss scaler takes no step without
        # a loss. A swarm has no matrix products that it could speed up.
        if isinstance(self.trainer.precision_plugin, HalfPrecision | MixedPrecision):
            self._replaced_precision = self.trainer.precision_plugin
            self.trainer.strategy.precision_plugin = Precision()

    def teardown(self, stage: str) -> None:
        """Restore the precision plugin that `setup` replaced, if any."""
        if precision := vars(self).pop("_replaced_precision", None):
            self.trainer.strategy.precision_plugin = precision
        super().teardown(stage)

    def on_train_start(self) -> None:
        """Prepare the swarm with the training loader, or else prepare gradient training."""
        if self.swarm_models:
            self.prepare_swarm(self.trainer.optimizers[0], self.trainer.train_dataloader)
        else:
            super().on_train_start()

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        """Return the loss of `batch`, or None for a swarm, which needs no gradient."""
        # If this returns no loss, Lightning skips the backward pass and only steps the optimizer.
        return None if self.swarm_models else super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_: object) -> None:
        """Score the training samples after a swarm's step."""
        if self.swarm_models:
            self.score_training_samples()

    def on_train_end(self) -> None:
        """Release the training samples that the swarm used."""
        vars(self).pop("_samples", None)


class Swarms(SwarmSteps, BasePopulation):
    """Trains built swarm models that differ only in their seeds, all in one pass.

    Args:
        members: The models, which must have the same class and hyperparameters.
        stopping: Each member stops by its own copy of this, and ends with its best weights.
    """

    def __init__(self, members: Sequence[Any], stopping: EarlyStopping | None = None) -> None:
        super().__init__(members, stopping)
        for member in members:
            is_equal = type(member) is type(members[0]) and member.hparams == members[0].hparams
            if not (member.swarm_models and is_equal):
                raise InputError(
                    "all members must train by a swarm, with the same class and hyperparameters"
                )
        self.networks = nn.ModuleList(member.network for member in members)
        self._reset_members()

    @property
    def swarm_models(self) -> Sequence[Any]:
        return [self.members[member] for member in self.row_members]

    def compute_outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        outputs = torch.stack([model.network(batch[0]).t() for model in self.swarm_models])
        return self.task.transform_outputs(outputs), batch[1][None]

    def build_optimizer(self, step_count: float) -> PlainDict:
        return {"optimizer": self.build_swarm()}

    def prepare_members(self, optimizer: Optimizer, batches: TRAIN_DATALOADERS) -> None:
        self.prepare_swarm(optimizer, batches)
        self._set_row_members(self.row_members)  # `prepare_training` may replace a member's task

    def get_optimizer_entries(
        self, member: int, optimizer: Optimizer, schedulers: Sequence[LRScheduler]
    ) -> PlainDict:
        group = optimizer.param_groups[self.row_members.index(member)]
        state = {0: optimizer.state[group["params"][0]]} if optimizer.state else {}
        member_state = {"state": state, "param_groups": [{**group, "params": [0, 1]}]}
        return {"optimizer_states": [member_state], "lr_schedulers": []}

    def remove_ended_members(self, optimizer: Optimizer) -> None:
        groups = dict(zip(self.row_members, optimizer.param_groups, strict=True))
        for member in groups.keys() & self.ended_members.keys():
            del optimizer.state[groups.pop(member)["params"][0]]
        optimizer.param_groups[:] = groups.values()
        self._set_row_members(self.active_members)

    def on_train_start(self) -> None:
        """Call `prepare_members` with the trainer's optimizer and training loader."""
        self.prepare_members(self.trainer.optimizers[0], self.trainer.train_dataloader)


def gather_samples(
    loader: Iterable[Batch], device: torch.device, limit: float = math.inf
) -> tuple[Tensor, Tensor]:
    """Return the inputs and labels of `loader` on `device`, in the order of its first epoch.

    Args:
        limit: No further batch is read once there are this many samples.
    """
    sampler = getattr(loader, "sampler", None)
    if sampler is not None and hasattr(sampler, "set_epoch"):
        sampler.set_epoch(0)
    inputs = [torch.empty(0, device=device)]
    labels = [torch.empty(0, dtype=torch.long, device=device)]
    sample_count = 0
    for x, y in loader:
        inputs.append(x.to(device))
        labels.append(y.to(device))
        sample_count += len(y)
        if sample_count >= limit:
            break
    return torch.cat(inputs), torch.cat(labels)


def _center_candidates(bound: float, candidates: list[Tensor]) -> list[Tensor]:
    """Map `candidates`, uniform in ±`bound`, to shallow synapses that switch within [0, 1].

    With the uniform values, few branches would ever fire.
    """
    weight, threshold = (tensor / bound for tensor in candidates)
    weight = weight * min(1, 2 / weight.shape[-2]) ** 0.5
    return [weight, weight * (threshold + 1) / 2]
