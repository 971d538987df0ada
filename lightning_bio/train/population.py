"""Several gradient-trained models as one stacked network."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.types import TRAIN_DATALOADERS, OptimizerLRScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_bio.errors import InputError
from lightning_bio.migrations import PlainDict
from lightning_bio.optim.stepping import MemberRates
from lightning_bio.train.base_population import BasePopulation, MemberBatch
from lightning_bio.train.engines.cost_model import estimate_cost
from lightning_bio.train.grouping import build_population_chains
from lightning_bio.train.stacking.layer import RandomStream, UnstackableError, call_with_streams
from lightning_bio.train.stacking.stack import (
    Stack,
    build_member_optimizer_entries,
    get_member_optimizer_state,
    rebind_optimizer,
)
from lightning_bio.train.stacking.verification import check_stacking, select_representative_members
from lightning_bio.train.steps import Batch
from lightning_bio.train.stopping import Snapshot, take_snapshot
from lightning_bio.train.supervised import LAYER_STATE, Supervised, load_layer_state

_FULLY_VERIFIED_EPOCHS = {8**power for power in range(1, 7)}
# The time to restack one member and describe it to the kernel, in forward multiplications.
_RESTACK_COST_PER_MEMBER = 10_000_000


class Population(BasePopulation):
    """Trains built models as one network, each to the weights that it would reach alone.

    Members may differ in width, depth, initial weights, learning rate and their layers' numeric
    settings. With `MemberData`, each also has its own rows.

    Args:
        members: The models. They receive their trained weights when `fit` ends.
        stopping: Each member stops by its own copy of this, and ends with its best weights.
        streams: Each member's random stream. By default, torch's global generator seeds them.
    """

    def __init__(
        self,
        members: Sequence[Supervised],
        stopping: EarlyStopping | None = None,
        streams: Sequence[RandomStream] | None = None,
    ) -> None:
        super().__init__(members, stopping)
        self.streams = streams or [RandomStream(int(torch.randint(2**62, ()))) for _ in members]
        self._reset_members()

    def compute_outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the members' outputs for `batch` and its targets, each with a member axis."""
        has_member_axis = isinstance(batch, MemberBatch)
        inputs, targets = self.task.split_batch(batch)
        if not has_member_axis:
            targets = targets.unsqueeze(0)
        if not (self._has_user_layers and self._has_ended_in_different_epochs):
            return self.task.transform_outputs(self.stack(inputs, has_member_axis)), targets

        # Each member's layers have the attributes of its own final epoch, such as a step count,
        # whereas the members of a stack share those attributes.
        def compute_member_outputs(member: int) -> Tensor:
            x = inputs[member] if has_member_axis else inputs
            with torch.inference_mode(False), torch.no_grad():
                network = copy.deepcopy(self.members[member].network)
                return network.to(self.device).eval()(x.clone()).t()

        outputs = torch.stack(call_with_streams(self.streams, self.device, compute_member_outputs))
        return self.task.transform_outputs(outputs), targets

    def get_rate_factors(self) -> list[float]:
        """Return each row's factor on the optimizer's learning rate."""
        return [self._rates[member] if self._rates else 1.0 for member in self.row_members]

    def build_optimizer(self, step_count: float, allows_fused: bool = True) -> Any:
        self._update_member_rates()
        # With different rates, the optimizer steps at rate 1 and `member_rates` scales each update.
        overrides = {"lr": 1.0} if self._rates else {}
        config = self.members[0].get_optimizer_config()
        parameters = self.stack.parameters()
        return config.build_optimizer(parameters, step_count, allows_fused, **overrides)

    def prepare_members(self, optimizer: Optimizer, batches: TRAIN_DATALOADERS) -> None:
        """Call each active member's overridden `prepare_training`, then restack."""
        methods = {type(member).prepare_training for member in self.members}
        if methods == {Supervised.prepare_training}:  # which does nothing
            return
        for member in self.active_members:
            self._write_back(member)
            if self._member_data:
                batches = self._member_data.sets[member].train_dataloader()
            self.members[member].prepare_training(batches)
        self._rebuild_stack_and_optimizer(self.row_members, optimizer)

    def get_optimizer_entries(
        self, member: int, optimizer: Optimizer, schedulers: Sequence[LRScheduler]
    ) -> PlainDict:
        """Return the optimizer and scheduler entries for a checkpoint of `member` alone."""
        row = self.row_members.index(member)
        state = get_member_optimizer_state(optimizer, self.stack.member_slices[row])
        scheduler_states = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
        factor = self._rates[member] if self._rates else 1.0
        network = self.members[member].network
        return build_member_optimizer_entries(optimizer, state, network, scheduler_states, factor)

    def get_rng_states(self, member: int) -> dict[str, Tensor]:
        # A masked member's stream keeps advancing.
        return self.ended_members.get(member, {}).get("rng_states") or self.streams[member].states

    def clip_member_gradients(self, max_norm: float) -> None:
        """Scale each member's gradients in place to a total norm of at most `max_norm`."""
        for slices in self.stack.member_slices:
            # A tied parameter has several paths, and must count once.
            indices = {each.stacked_tensor: each.index for each in slices.values()}
            grads = [
                tensor.grad[index]
                for tensor, index in indices.items()
                if tensor.requires_grad and tensor.grad is not None
            ]
            scale = max_norm / (torch.nn.utils.get_total_norm(grads) + 1e-6)
            for grad in grads:
                grad.mul_(scale.clamp(max=1))

    def verify_members(self, epoch_count: int | None) -> None:
        """Raise UnstackableError if a user's layer no longer stacks after `epoch_count` epochs."""
        # Late in training, a user's layer may start to do something that a stack gets wrong.
        if not self._has_user_layers:
            return
        layers = self.stack.chains[0].layers
        for layer, stacked_layer in zip(layers, self.stack.stacked_layers, strict=False):
            if stacked_layer.has_changed():
                raise UnstackableError(f"{layer} gained a module, a tensor or a hook in training")
        if epoch_count is None or epoch_count in _FULLY_VERIFIED_EPOCHS:
            rows = select_representative_members(self.stack.chains)
            for row in rows:
                self._write_back(self.row_members[row])
            check_stacking([self.stack.chains[row] for row in rows])

    def end_member(self, member: int, entries: Mapping[str, object]) -> None:
        self._write_back(member)
        super().end_member(member, {**entries, "rng_states": dict(self.streams[member].states)})

    def should_remove_ended_members(self, epoch_count: int, sample_count: int) -> bool:
        # Restack once the masked rows will have cost as much time as restacking does. The rule
        # reads no clock, so that a resumed run restacks at the same epochs.
        masked = [member for member in self.row_members if member in self.ended_members]
        if self._has_user_layers or self.device.type != "cpu":
            return bool(masked)
        wasted_cost = sample_count * sum(
            (epoch_count + 1 - self.ended_members[member]["epoch"]) * self._costs[member]
            for member in masked
        )
        return wasted_cost > _RESTACK_COST_PER_MEMBER * len(self.row_members)

    def remove_ended_members(self, optimizer: Optimizer) -> None:
        for member in self.active_members:
            self._write_back(member)
        self._rebuild_stack_and_optimizer(self.active_members, optimizer)

    @property
    def _has_ended_in_different_epochs(self) -> bool:
        """Whether all members have ended, and their final weights may be of different epochs."""
        if not len(self.ended_members) == len(self.row_members) == len(self.members):
            return False
        return bool(self.stopping) or len(self._collect_end_epochs()) > 1

    def _collect_end_epochs(self) -> set[int]:
        return {entries["epoch"] for entries in self.ended_members.values()}

    def _reset_members(self) -> None:
        """Rebuild the chains, cost estimates, learning rates and stack from `members`."""
        try:
            chains = build_population_chains(self.members)
        except UnstackableError as error:
            raise InputError(f"these models cannot train as a population: {error}") from None
        pairs = zip(chains, self.streams, strict=True)
        self.chains = [chain.bind_stream(stream) for chain, stream in pairs]
        self._costs = list(map(estimate_cost, chains))
        self._state_dict_paths = [set(member.network.state_dict()) for member in self.members]
        self._has_user_layers = not all(layer.is_declared for layer in chains[0].layers)
        rates: list[Any] = [member.get_optimizer_config().lr for member in self.members]
        self._rates = rates if len(set(rates)) > 1 else None
        self.member_rates = MemberRates()
        super()._reset_members()
        self._rebuild_stack()

    def _take_snapshot(self, member: int) -> Snapshot:
        if self._has_user_layers:
            self._write_back(member)
            return take_snapshot(self.members[member])
        slices = self.stack.member_slices[self.row_members.index(member)]
        state_dict = {
            f"network.{path}": tensor_slice.member_tensor.clone()
            for path, tensor_slice in slices.items()
            if path in self._state_dict_paths[member]
        }
        return {"state_dict": state_dict, LAYER_STATE: {}}

    def _load_final_members(self) -> None:
        """Load the members' final weights, and restack unless the stack already holds them."""
        is_stack_final = (
            not self.stopping
            and len(self.row_members) == len(self.members)
            and len(self._collect_end_epochs()) == 1
        )
        super()._load_final_members()
        if not is_stack_final:
            self._rebuild_stack()

    def _write_back(self, member: int) -> None:
        """Copy the stack's weights to the network of `member`, unless it has ended."""
        if member in self.ended_members:
            return
        if self.dtype != torch.float32:
            self.members[member].network.to(self.dtype)
        self.stack.write_back(self.row_members.index(member))

    def _rebuild_stack_and_optimizer(self, members: Sequence[int], optimizer: Optimizer) -> None:
        """Stack the networks of `members`, and move their optimizer state to the new stack."""
        rows = map(self.row_members.index, members)
        states = [
            get_member_optimizer_state(optimizer, self.stack.member_slices[row]) for row in rows
        ]
        self._set_row_members(members)
        self._rebuild_stack()
        rebind_optimizer(optimizer, self.stack, states)
        self._update_member_rates()

    def _rebuild_stack(self) -> None:
        self.stack = Stack([self.chains[member] for member in self.row_members]).to(self.device)
        if self.dtype != torch.float32:
            self.stack.to(self.dtype)

    def _update_member_rates(self) -> None:
        if self._rates:
            weight_rates = self.stack.expand_member_values(self.get_rate_factors())
            self.member_rates = MemberRates(weight_rates)

    # Lightning's hooks

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Return the stack's optimizer and schedule, from the first member's config."""
        config = self.members[0].get_optimizer_config()
        return self.build_optimizer(*config.read_trainer(self.attached_trainer))

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Optimizer | LightningOptimizer,
        optimizer_closure: Callable[[], object] | None = None,
    ) -> None:
        """Scale the optimizer's update by each member's learning rate.

        Scaling starts after `optimizer_closure`, since a layer may update its own parameters in
        the forward pass, and that update does not depend on the learning rate.
        """
        with ExitStack() as scaling:

            def compute_gradients() -> object:
                loss = optimizer_closure() if optimizer_closure else None
                scaling.enter_context(self.member_rates.scale_updates(self.stack.parameters()))
                return loss

            super().optimizer_step(epoch, batch_idx, optimizer, compute_gradients)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip the gradients by each member's own norm, or else by value."""
        if gradient_clip_val and gradient_clip_algorithm != "value":
            self.clip_member_gradients(gradient_clip_val)
        else:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: PlainDict) -> None:
        """Add each member's layer state and RNG states to the population's `checkpoint`."""
        if self._has_user_layers:
            for member in self.active_members:
                self._write_back(member)
        super().on_save_checkpoint(checkpoint)
        checkpoint["population"] |= {
            "layer_states": [member.get_changed_layer_state() for member in self.members],
            "streams": [stream.states for stream in self.streams],
        }

    def on_load_checkpoint(self, checkpoint: PlainDict) -> None:
        """Restore each member's RNG states and layer state from `checkpoint`, and restack."""
        if not (state := checkpoint.get("population")):
            return
        super().on_load_checkpoint(checkpoint)
        for stream, rng_states in zip(self.streams, state["streams"], strict=True):
            stream.states = rng_states
        for member, layer_state in zip(self.members, state["layer_states"], strict=True):
            load_layer_state(member.network, layer_state)
        self._rebuild_stack()
