"""Estimates of the training kernel's time, and the assignment of members to cores.

Times are in units of one multiplication in a dense layer's forward pass.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_bio.kernels.dense import INPUT_GROUP_SIZE, UNIT_LANES
from lightning_bio.nn import DendriticLinear, SparseLinear
from lightning_bio.nn.neurons import Neurons
from lightning_bio.train.stacking.chain import Chain

# A small bundle keeps its weights and optimizer state in its core's cache, but each bundle has to
# gather the batch again.
_WEIGHTS_PER_BUNDLE = 300_000
_COST_PER_WEIGHT = {nn.Linear: 1, DendriticLinear: 2.2, SparseLinear: 5}
_COST_PER_SIGMOID_SYNAPSE = 20
_TORCH_OVERHEAD_PER_STEP = 30_000_000
# When cores share each product: the fraction of a step that stays serial, and a member's barriers.
_SERIAL_FRACTION = 0.15
_SYNCHRONIZATION_COST = 4_000_000
# When zero inputs are skipped: a remaining product, transposing a weight, and compressing an input.
_NONZERO_PRODUCT_COST = 1.3
_WEIGHT_TRANSPOSE_COST = 12
_COMPRESSION_COST = 20
_SPARSITY_SAMPLE_COUNT = 200

Bundle = list[int]
"""The indices of members that read the same samples, and that one core trains together."""


def estimate_cost(chain: Chain) -> float:
    """Return the cost of `chain` per sample, as an equivalent number of dense weights."""
    return 1 + sum(_estimate_layer_cost(layer.module) for layer in chain.layers)


def _estimate_layer_cost(module: nn.Module) -> float:
    if isinstance(module, Neurons):
        return _COST_PER_SIGMOID_SYNAPSE * module.neuron.weight.numel()
    if type(module) in _COST_PER_WEIGHT:
        return _COST_PER_WEIGHT[type(module)] * module.get_parameter("weight").numel()
    return 0


def is_kernel_faster(chains: Sequence[Chain], batch_size: int) -> bool:
    """Return whether the kernel is expected to train `chains` faster than torch."""
    first_module = chains[0].layers[0].module
    if isinstance(first_module, SparseLinear):  # it has no fast implementation in torch
        return True
    costs = [estimate_cost(chain) for chain in chains]
    core_bundles = assign_bundles(costs, [0] * len(costs))
    separate_time, shared_time = estimate_step_times(costs, core_bundles, batch_size)
    torch_time = batch_size * sum(costs) / torch.get_num_threads()
    if isinstance(first_module, Neurons):  # under torch, its own kernel uses all cores
        return separate_time < torch_time + _TORCH_OVERHEAD_PER_STEP * len(chains)
    return min(separate_time, shared_time) < 2 * torch_time + _TORCH_OVERHEAD_PER_STEP


def is_skipping_zeros_faster(x: Tensor, widths: Sequence[int], batch_size: int) -> bool:
    """Return whether dense first layers of `widths` gain by skipping the zeros in the inputs `x`.

    The sparsity is estimated from a subsample of `x`, (samples, ...).
    """
    subsample = x[:: len(x) // _SPARSITY_SAMPLE_COUNT + 1].flatten(1)
    padded = nn.functional.pad(subsample, (0, -subsample.shape[1] % INPUT_GROUP_SIZE))
    groups = padded.unflatten(1, (-1, INPUT_GROUP_SIZE))
    entries_per_group = batch_size * float(groups.any(2).float().mean())
    padded_unit_count = sum(math.ceil(width / UNIT_LANES) * UNIT_LANES for width in widths)
    cost_per_weight = _NONZERO_PRODUCT_COST * entries_per_group + _WEIGHT_TRANSPOSE_COST
    sparse_cost = cost_per_weight * padded_unit_count + _COMPRESSION_COST * entries_per_group
    return sparse_cost < batch_size * sum(widths)


def estimate_step_times(
    costs: Sequence[float], core_bundles: Sequence[Sequence[Bundle]], batch_size: int
) -> tuple[float, float]:
    """Return the time of one step for members of `costs`, in each way of using the cores.

    Returns:
        The time if each core trains its `core_bundles`, and that if all cores share each product.
    """
    core_costs = [
        sum(costs[member] for bundle in bundles for member in bundle) for bundles in core_bundles
    ]
    speedup = 1 / (_SERIAL_FRACTION + (1 - _SERIAL_FRACTION) / torch.get_num_threads())
    shared_time = batch_size * sum(costs) / speedup + _SYNCHRONIZATION_COST * len(costs)
    return batch_size * max(core_costs), shared_time


def assign_bundles(costs: Sequence[float], feeds: Sequence[int]) -> list[list[Bundle]]:
    """Return each core's bundles, balanced by the members' `costs`.

    A bundle holds consecutive members that have the same index in `feeds`.
    """
    thread_count = torch.get_num_threads()
    total_cost = sum(costs)
    slot_count = thread_count * math.ceil(total_cost / (thread_count * _WEIGHTS_PER_BUNDLE))
    bundles: dict[tuple[int, int], Bundle] = {}
    cumulative_cost = 0.0
    for member in sorted(range(len(costs)), key=feeds.__getitem__):
        slot = int((cumulative_cost + costs[member] / 2) * slot_count / total_cost)
        bundles.setdefault((feeds[member], slot), []).append(member)
        cumulative_cost += costs[member]
    # Greedily, the most expensive remaining bundle goes to the core with the lowest load.
    core_bundles: list[list[Bundle]] = [[] for _ in range(min(thread_count, len(bundles)))]
    loads = [0.0] * len(core_bundles)
    bundle_costs = [sum(costs[member] for member in bundle) for bundle in bundles.values()]
    for cost, bundle in sorted(zip(bundle_costs, bundles.values(), strict=True), reverse=True):
        core = loads.index(min(loads))
        core_bundles[core].append(bundle)
        loads[core] += cost
    return core_bundles
