"""Selecting the engine for a model's training steps, and describing that choice."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_bio.batches import BagOfWordsInputs, Batches, IndexableInputs
from lightning_bio.kernels import training
from lightning_bio.nn.dispatch import is_fast_gpu_enabled
from lightning_bio.optim.stepping import is_fused_adamw
from lightning_bio.train.base_population import BasePopulation
from lightning_bio.train.eligibility import find_swarm_obstacle, has_convolution_or_recurrence
from lightning_bio.train.engines.cost_model import is_kernel_faster
from lightning_bio.train.engines.kernel import KernelEngine, KernelEvaluator
from lightning_bio.train.engines.program import has_update_rule
from lightning_bio.train.engines.torch_engines import Engine, GraphEngine
from lightning_bio.train.population import Population
from lightning_bio.train.stacking.chain import (
    FORMS,
    Chain,
    build_chain,
    build_convolutional_chain,
    iterate_leaves,
)
from lightning_bio.train.stacking.layer import Layer, UnstackableError, collect_tensors
from lightning_bio.train.tasks import TASKS

# Each core has its own copies of a batch, which should not greatly exceed its cache.
_MAX_INPUTS_PER_BATCH = 1_000_000
# With more samples, arithmetic outweighs the overhead of an evaluation in torch.
_MAX_KERNEL_EVALUATION_SAMPLES = 512
_PRODUCT_KINDS = training.DENSE, training.DENDRITES, training.NEURONS, training.SPARSE

EngineBuilder = Callable[[int], Engine | None]
"""Builds an engine for batches of a size, or returns None to leave those to a `TorchEngine`."""


class EngineKind(Enum):
    """What takes the training steps. Each value is its description in a run's tag `plan`."""

    KERNEL = "in the kernel"
    CUDA_GRAPH = "in a CUDA graph"
    TORCH = "in torch"
    SWARM_KERNEL = "by a swarm, in a kernel"
    SWARM_TORCH = "by a swarm, in torch"
    LIGHTNING = "in Lightning's loop"
    NONE = "from its final checkpoint"


@dataclass(frozen=True)
class TrainingPlan:
    """How a group trains, and why.

    Args:
        reason: What rules out a faster engine, if anything does.
        torch_layers: The layers that torch runs between the kernel's operations.
        grouping_reason: Why a network trains alone, if it is one of several.
    """

    engine: EngineKind
    reason: str = ""
    torch_layers: tuple[str, ...] = ()
    device_count: int = 1
    member_count: int = 1
    grouping_reason: str = ""

    @property
    def has_obstacle(self) -> bool:
        """Whether something kept the group from a faster way of training."""
        return bool(self.reason or (self.grouping_reason and self.member_count == 1))

    def __str__(self) -> str:
        description = self.engine.value
        if self.torch_layers:
            description += f", with {', '.join(self.torch_layers)} in torch"
        if self.device_count > 1:
            description += f", on {self.device_count} devices"
        if self.reason and (self.member_count > 1 or self.reason != self.grouping_reason):
            description += f": {self.reason}"
        if self.member_count > 1:
            return f"trains as a population, {description}"
        if self.grouping_reason:
            return f"trains alone: {self.grouping_reason}; {description}"
        return f"trains {description}"


def plan_swarm(model: Any) -> TrainingPlan:
    """Return the plan of a swarm that trains `model`, a `Branched`."""
    if reason := find_swarm_obstacle(model, model.network.low):
        return TrainingPlan(EngineKind.SWARM_TORCH, reason)
    return TrainingPlan(EngineKind.SWARM_KERNEL)


def select_engine(
    population: BasePopulation, optimizer: Optimizer, batches: Batches, precision: Precision
) -> tuple[TrainingPlan, EngineBuilder | None]:
    """Return the fastest engine for `population`, with no builder if that is a `TorchEngine`."""
    chains = _get_chains(population)
    if not chains:
        if has_convolution_or_recurrence(population):  # for these, torch is no obstacle
            return TrainingPlan(EngineKind.TORCH), None
        return TrainingPlan(EngineKind.TORCH, "the network is not a sequence of layers"), None

    def build_graph_engine(batch_size: int) -> Engine | None:
        if batch_size != batches.sizes[0]:
            return None
        return GraphEngine(population, optimizer, batches, precision)

    if not batches.samples.y.is_cpu:
        if is_fast_gpu_enabled() and _can_capture_graph(chains, batches, optimizer, precision):
            return TrainingPlan(EngineKind.CUDA_GRAPH), build_graph_engine
        return TrainingPlan(EngineKind.TORCH), None
    torch_depths = _find_torch_depths(chains, batches)
    obstacle = _find_kernel_obstacle(
        population, optimizer, batches, precision.precision, chains, torch_depths
    )
    if obstacle:
        return TrainingPlan(EngineKind.TORCH, obstacle), None

    def build_kernel_engine(batch_size: int) -> Engine:
        return KernelEngine(population, optimizer, batches, chains, torch_depths, batch_size)

    deepest_layers = max(chains, key=lambda chain: len(chain.layers)).layers
    torch_layers = tuple(str(deepest_layers[depth]) for depth in torch_depths)
    return TrainingPlan(EngineKind.KERNEL, torch_layers=torch_layers), build_kernel_engine


def build_kernel_evaluator(population: BasePopulation, batches: Batches) -> KernelEvaluator | None:
    """Return an evaluator of `batches`, if one applies, for a population that the kernel trains."""
    if len(batches) != 1 or batches.sizes[0] > _MAX_KERNEL_EVALUATION_SAMPLES:
        return None
    chains = _get_chains(population)
    modules = (layer.module for chain in chains for layer in chain.layers)
    if any(type(module) is nn.BatchNorm1d for module in modules):
        return None
    if _find_torch_depths(chains, batches) or not _has_kernel_loss(population, batches, chains):
        return None
    return KernelEvaluator(population, batches, chains)


def _has_kernel_loss(model: BasePopulation, batches: Batches, chains: Sequence[Chain]) -> bool:
    output_count = chains[0].layers[-1].outputs
    losses = (model.task.select_kernel_loss(feed.y, output_count) for feed in batches.feeds)
    return type(model.task) in TASKS and None not in losses


def _get_chains(population: BasePopulation) -> Sequence[Chain]:
    """Return the chain of each row of `population`, or none if its network is not sequential."""
    if isinstance(population, Population):
        return population.stack.chains
    model = population.members[0]
    with suppress(UnstackableError):
        if chain := build_convolutional_chain(model.network, model.input_shape):
            return [chain]
        # Building a chain runs its unknown layers, which is pointless if all are unknown.
        if any(type(leaf) in FORMS for _, leaf in iterate_leaves(model.network)):
            return [build_chain(model.network, model.input_shape)]
    return []


def _find_torch_depths(chains: Sequence[Chain], batches: Batches) -> list[int]:
    """Return the depths at which the layers of `chains` must run in torch."""
    layers_by_depth = [
        [chain.layers[depth] for chain in chains if depth < len(chain.layers)]
        for depth in range(max(len(chain.layers) for chain in chains))
    ]

    def find_depths(module_type: type[nn.Module]) -> set[int]:
        types = (type(layers[0].module) for layers in layers_by_depth)
        return {depth for depth, layer_type in enumerate(types) if layer_type is module_type}

    depths = {
        depth for depth, layers in enumerate(layers_by_depth) if not all(map(_has_kernel, layers))
    }
    batch_size = batches.sizes[0]
    if not all(_can_gather_inputs(chains[0], feed.x, batch_size) for feed in batches.feeds):
        depths.add(0)
    # The kernel draws its masks in advance, which would reorder them with torch's other draws.
    has_random_inputs = getattr(batches.samples.x, "draws", False)
    has_random_layer = any(layers_by_depth[depth][0].probe.random_functions for depth in depths)
    if has_random_inputs or has_random_layer:
        depths |= find_depths(nn.Dropout)
    if batch_size == 1:  # so that torch raises its usual error
        depths |= find_depths(nn.BatchNorm1d)
    return sorted(depths)


def _has_kernel(layer: Layer) -> bool:
    """Return whether the kernel can run `layer`. It reads raw memory, and checks nothing itself."""
    if not layer.form.list_kernel_operations(layer.module):
        return False
    return all(
        tensor.is_contiguous() and (tensor.dtype == torch.float32 or not tensor.is_floating_point())
        for tensor in collect_tensors(layer.module).values()
    )


def _can_gather_inputs(chain: Chain, x: IndexableInputs | Tensor, batch_size: int) -> bool:
    """Return whether the kernel can gather batches from `x` for the first layer of `chain`."""
    first_layer = chain.layers[0]
    if isinstance(x, BagOfWordsInputs):
        tokens, _, input_count = x.get_token_table()
        return (
            type(first_layer.module) is nn.Linear
            and first_layer.inputs == input_count
            and tokens.dtype == torch.int32
            and len(tokens) > 0
            and bool(tokens.min() >= 0 and tokens.max() < input_count)
        )
    return (
        isinstance(x, Tensor)
        and x.is_contiguous()
        and x.dtype == torch.float32
        and (chain.is_input_flattened or x.ndim == 2)
        and x.shape[1:].numel() == first_layer.inputs
        and first_layer.inputs <= _MAX_INPUTS_PER_BATCH / batch_size
    )


def _find_kernel_obstacle(
    model: BasePopulation,
    optimizer: Optimizer,
    batches: Batches,
    precision: str,
    chains: Sequence[Chain],
    torch_depths: Sequence[int],
) -> str | None:
    """Return why the kernel should not train `model`, or None if it should."""
    if not _has_kernel_product(chains, torch_depths):
        return "the kernel needs a built-in dense layer directly in an nn.Sequential"
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if precision != "32-true" or dtypes != {torch.float32}:
        return "the kernel needs float32"
    if not has_update_rule(optimizer, may_take_first_step=bool(torch_depths)):
        return f"the kernel does not support this {type(optimizer).__name__} optimizer"
    if not _has_kernel_loss(model, batches, chains):
        return "the kernel has no loss for these targets"
    if not is_kernel_faster(chains, batches.sizes[0]):
        return f"torch is faster than the kernel on {torch.get_num_threads()} threads"
    return None


def _has_kernel_product(chains: Sequence[Chain], torch_depths: Sequence[int]) -> bool:
    """Return whether a layer of `chains` outside `torch_depths` is a product with weights."""
    for chain in chains:
        for depth, layer in enumerate(chain.layers):
            if depth not in torch_depths:
                operations = layer.form.list_kernel_operations(layer.module)
                if operations and operations[0].kind in _PRODUCT_KINDS:
                    return True
    return False


def _can_capture_graph(
    chains: Sequence[Chain], batches: Batches, optimizer: Optimizer, precision: Precision
) -> bool:
    """Return whether a CUDA graph can replay a training step of `chains`.

    A replay runs no Python, and would repeat a member's random numbers.
    """
    layers = [layer for chain in chains for layer in chain.layers]
    x = batches.samples.x
    return (
        all(layer.is_declared and type(layer.module) is not nn.Dropout for layer in layers)
        and type(batches) is Batches
        and isinstance(x, Tensor)
        and x.dtype == torch.float32
        and is_fused_adamw(optimizer)
        and precision.precision != "64-true"
    )
