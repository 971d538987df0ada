"""The engine that runs training steps in the Numba kernel, with torch for unsupported layers."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_bio.batches import Batches, EpochIterator
from lightning_bio.internals import get_mersenne_twister_views
from lightning_bio.kernels import training, unitwise
from lightning_bio.kernels.training import RecordArray
from lightning_bio.train.base_population import BasePopulation, MemberBatch
from lightning_bio.train.engines.cost_model import (
    assign_bundles,
    estimate_cost,
    estimate_step_times,
)
from lightning_bio.train.engines.program import (
    ExchangeBuffers,
    KernelMember,
    KernelProgram,
    build_updates,
)
from lightning_bio.train.engines.torch_engines import Engine
from lightning_bio.train.population import Population
from lightning_bio.train.stacking.chain import Chain
from lightning_bio.train.stacking.stacked import collect_tensor_slices

# Python handles signals only between kernel calls, so a call is limited to about half a second.
_MAX_MULTIPLICATIONS_PER_CALL = 20_000_000_000
_MAX_MASK_BYTES = 4_000_000


class _TorchLayerPass(NamedTuple):
    """The forward pass of a layer that torch runs. Both tensors are (units, batch)."""

    exchange: ExchangeBuffers
    input: Tensor
    output: Tensor


class KernelEngine(Engine):
    """Trains in the kernel, after `optimizer` has taken at least one step in torch.

    Args:
        chains: The chain of each row of `model`.
        torch_depths: The depths of the layers that torch runs.
        batch_size: The size of every batch that this engine gets.
    """

    def __init__(
        self,
        model: BasePopulation,
        optimizer: Optimizer,
        batches: Batches,
        chains: Sequence[Chain],
        torch_depths: Sequence[int],
        batch_size: int,
    ) -> None:
        super().__init__(model, optimizer, batches)
        self._stack = model.stack if isinstance(model, Population) else None
        self._stacked_layers = self._stack.stacked_layers if self._stack else []
        members = _describe_members(model, chains, batches)
        self._members = members
        self._exchanges: dict[int, ExchangeBuffers] = {}
        for depth in torch_depths:
            member_layers = (member.chain.layers for member in members)
            layers = [layers[depth] for layers in member_layers if depth < len(layers)]
            self._exchanges[depth] = ExchangeBuffers(layers, batch_size, is_first=depth == 0)
        self._chunk_size = min(_compute_max_step_count(members, batch_size), len(batches))
        self._program = _build_program(
            model, members, batches, self._exchanges, optimizer, batch_size, self._chunk_size
        )
        self._totals = torch.zeros(len(members), model.task.total_count, dtype=torch.float64)
        # NumPy views, since on a scalar a torch operation takes several times as long.
        self._step_counters = [
            [counter.numpy() for counter in counters] for counters in self._program.step_counters
        ]

    def mask_rows(self, rows: Set[int]) -> None:
        self._program.mask_rows(rows)

    def run_steps(self, epoch: EpochIterator, rates: Sequence[float]) -> None:
        self._totals.zero_()
        for start in range(0, len(rates), self._chunk_size):
            self._run_chunk(epoch, rates[start : start + self._chunk_size])
        self.model.train_scores.update(self._totals)

    def _run_chunk(self, epoch: EpochIterator, rates: Sequence[float]) -> None:
        """Take a step for each of `rates`, in one kernel call unless torch runs some layers."""
        program = self._program
        indices, labels = epoch.take_batches(len(rates))
        step_counts = [int(counters[0]) if counters else 0 for counters in self._step_counters]
        updates = build_updates(self.optimizer_step.optimizer, rates, step_counts[-1])
        self._draw_dropout_masks(len(rates), indices.shape[2])
        program.skip_to_step(0)
        program.set_batches(indices, labels, self._totals)
        # As in torch, a stage skips the steps in which no gradient reaches it.
        skipped_counts = [0] * len(step_counts)
        if self._exchanges:
            for step, rate in enumerate(rates):
                passes = self._run_forward(updates, indices, labels, step)
                base_count = step_counts[-1]  # the count from which `updates[step]` was computed
                for stage in reversed(range(len(passes))):
                    program.run(updates)
                    if not _backpropagate_in_torch(passes[stage]):
                        for skipped_stage in range(stage + 1):
                            skipped_counts[skipped_stage] += 1
                        program.skip_to_step(step + 1)
                        break
                    # Adam's bias corrections depend on the stage's own number of steps.
                    stage_count = step_counts[stage] - skipped_counts[stage]
                    if self._step_counters[stage] and stage_count != base_count:
                        base_count = stage_count
                        optimizer = self.optimizer_step.optimizer
                        updates[step] = build_updates(optimizer, [rate], base_count + step)[0]
                self.optimizer_step(rate)  # only the layers in torch have gradients
        program.run(updates)
        for batch_counter in program.batch_counters:
            batch_counter += len(rates)
        for counters, skipped_count in zip(self._step_counters, skipped_counts, strict=True):
            for counter in counters:
                counter += len(rates) - skipped_count

    def _run_forward(
        self, updates: RecordArray, indices: Tensor, labels: Tensor, step: int
    ) -> list[_TorchLayerPass]:
        """Run the forward pass of `step` through the last layer that torch runs."""
        passes = []
        for depth, exchange in self._exchanges.items():
            self._program.run(updates)
            x = exchange.input.detach().requires_grad_()
            if depth == 0:
                output = self._run_first_layer(indices[:, step], labels[:, step])
            else:
                output = self._run_hidden_layer(depth, x)
            exchange.output.copy_(output.detach())
            passes.append(_TorchLayerPass(exchange, x, output))
        self.optimizer_step.zero_grad()  # after the forward pass, as in Lightning
        for layer_pass in passes:
            layer_pass.input.grad = None
        return passes

    def _run_first_layer(self, indices: Tensor, labels: Tensor) -> Tensor:
        """Return the first layer's output, (units, batch), for the samples at `indices`."""
        batch = self.batches.gather_batch(indices, labels)
        x = batch[0]
        if self._stack:
            return self._stack.forward_first(x, isinstance(batch, MemberBatch))
        chain = self._members[0].chain
        if chain.is_input_flattened:
            x = x.flatten(1)
        return chain.layers[0].module(x).t()

    def _run_hidden_layer(self, depth: int, x: Tensor) -> Tensor:
        """Run the layer at `depth` on a copy of `x`, since it may modify or keep its input."""
        if self._stack:
            return self._stacked_layers[depth](x.clone())
        module = self._members[0].chain.layers[depth].module
        return module(x.t().clone(memory_format=torch.contiguous_format)).t()

    def _draw_dropout_masks(self, step_count: int, batch_size: int) -> None:
        """Draw the masks of `step_count` steps, and advance each member's random stream."""
        dropout_masks = self._program.dropout_masks
        if not any(dropout_masks):
            return
        streams = [member.chain.layers[0].stream for member in self._members]
        if self._stack:
            member_states = [stream.states["cpu"] for stream in streams]
        else:
            member_states = [torch.get_rng_state()]
        # With the extra row, one member's views have the same layout, so Numba compiles once.
        states = torch.stack([*member_states, member_states[0]])
        mask_table = [
            (layer.outputs, unitwise.compute_keep_threshold(cast(float, layer.module.p)), address)
            for member_masks in dropout_masks
            for layer, address in member_masks
        ]
        member_starts = np.cumsum([0, *map(len, dropout_masks)])
        views = get_mersenne_twister_views(states)
        unitwise.draw_masks(*views, np.array(mask_table), member_starts, step_count, batch_size)
        if self._stack:
            for stream, state in zip(streams, states, strict=False):
                stream.states["cpu"] = state.clone()
        else:
            torch.set_rng_state(states[0].clone())


class KernelEvaluator:
    """Computes the metrics of one fixed batch by the kernel's forward pass.

    For small networks that takes a fraction of torch's time. Every layer must run in the kernel,
    and none may be a `BatchNorm1d`, for which it has no evaluation mode.
    """

    def __init__(self, model: BasePopulation, batches: Batches, chains: Sequence[Chain]) -> None:
        members = _describe_members(model, chains, batches)
        self._program = _build_program(model, members, batches, {}, None, batches.sizes[0], 1)
        self._totals = torch.zeros(len(members), model.task.total_count, dtype=torch.float64)
        self._program.set_batches(*iter(batches).take_batches(1), self._totals)
        self._updates = np.zeros(1, training.UPDATE_DTYPE)

    def mask_rows(self, rows: Set[int]) -> None:
        """Skip the members in `rows`, whose totals are then undefined."""
        self._program.mask_rows(rows)

    def compute_totals(self) -> Tensor:
        """Return the task's totals, (members, totals), in a tensor that the next call reuses."""
        saved_levels = {level: level.clone() for level in self._program.glia_levels}
        self._totals.zero_()
        self._program.skip_to_step(0)
        self._program.run(self._updates)
        for level, saved_level in saved_levels.items():
            level.copy_(saved_level)
        return self._totals


def _backpropagate_in_torch(layer_pass: _TorchLayerPass) -> bool:
    """Run the backward pass of `layer_pass`, and return whether its input got a gradient."""
    exchange, x, output = layer_pass
    if output.requires_grad:
        output.backward(torch.empty_like(output).copy_(exchange.output_grad))
    if x.grad is None:
        return False
    exchange.input_grad.copy_(x.grad)
    return True


def _compute_max_step_count(members: Sequence[KernelMember], batch_size: int) -> int:
    """Return the most steps of `members` that one kernel call may take, which is at least 1."""
    total_cost = sum(estimate_cost(member.chain) for member in members)
    max_sample_count = _MAX_MULTIPLICATIONS_PER_CALL / total_cost
    layers = (layer for member in members for layer in member.chain.layers)
    mask_width = sum(layer.outputs for layer in layers if isinstance(layer.module, nn.Dropout))
    if mask_width:
        max_sample_count = min(max_sample_count, _MAX_MASK_BYTES / mask_width)
    return max(int(max_sample_count / batch_size), 1)


def _build_program(
    model: BasePopulation,
    members: Sequence[KernelMember],
    batches: Batches,
    exchanges: Mapping[int, ExchangeBuffers],
    optimizer: Optimizer | None,
    batch_size: int,
    max_step_count: int,
) -> KernelProgram:
    """Return the program for `members`, divided between the cores in the faster way."""
    costs = [estimate_cost(member.chain) for member in members]
    core_bundles = assign_bundles(costs, [member.feed for member in members])
    separate_time, shared_time = estimate_step_times(costs, core_bundles, batch_size)
    output_count = members[0].chain.layers[-1].outputs
    loss_kind = model.task.select_kernel_loss(batches.samples.y, output_count)
    assert loss_kind is not None
    return KernelProgram(
        members,
        core_bundles,
        batches.feeds,
        exchanges,
        optimizer,
        loss_kind,
        batch_size,
        max_step_count,
        shared_core_count=torch.get_num_threads() if shared_time < separate_time else 0,
    )


def _describe_members(
    model: BasePopulation, chains: Sequence[Chain], batches: Batches
) -> list[KernelMember]:
    """Return the members of `model`, in the order of their units in its stack."""
    if not isinstance(model, Population):
        member = KernelMember(
            chains[0],
            collect_tensor_slices(model.members[0].network),
            lr_factor=1.0,
            population_row=0,
            feed=0,
            loss_constants=model.task.get_kernel_constants(0),
        )
        return [member]
    lr_factors = model.get_rate_factors()
    return [
        KernelMember(
            chains[row],
            model.stack.member_slices[row],
            lr_factor=lr_factors[row],
            population_row=row,
            feed=batches.get_feed_index(row),
            loss_constants=model.task.get_kernel_constants(row),
        )
        for row in model.stack.order
    ]
