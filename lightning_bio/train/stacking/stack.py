"""`Stack`, which runs networks of different widths and depths as one, and its optimizer state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_bio.migrations import PlainDict
from lightning_bio.train.stacking.chain import Chain
from lightning_bio.train.stacking.layer import Layer
from lightning_bio.train.stacking.stacked import Stacked, TensorSlice


class Stack(nn.Module):
    """Computes copies of all `chains` at once: (batch, ...) -> (members, outputs, batch).

    Internally the members are sorted from deepest to shallowest. The members that end at a layer
    are then the last rows of its activations, and are split off while the others continue.

    Attributes:
        order: The member at each position of that internal order.
        positions: The position of each member; the inverse of `order`.
        member_slices: For each member, the location of each tensor, by its path in the network.
    """

    order_tensor: Tensor
    positions_tensor: Tensor

    def __init__(self, chains: Sequence[Chain]) -> None:
        super().__init__()
        self.chains = chains
        members = range(len(chains))
        self.order = sorted(members, key=lambda member: -len(chains[member].layers))
        self.positions = sorted(members, key=self.order.__getitem__)
        self._is_reordered = self.order != list(members)
        self.register_buffer("positions_tensor", torch.tensor(self.positions), persistent=False)
        self.register_buffer("order_tensor", torch.tensor(self.order), persistent=False)
        sorted_chains = [chains[member] for member in self.order]
        self.layers = nn.ModuleList(
            build_stacked_layer(list_layers_at_depth(sorted_chains, depth), is_first=depth == 0)
            for depth in range(len(sorted_chains[0].layers))
        )
        self._input_counts = [sum(layer.inputs) for layer in self.stacked_layers]
        self.member_slices: list[dict[str, TensorSlice]] = []
        for chain, position in zip(chains, self.positions, strict=True):
            slices = {}
            for layer, stacked_layer in zip(chain.layers, self.stacked_layers, strict=False):
                for path, tensor_slice in stacked_layer.member_slices[position].items():
                    slices[layer.prefix + path] = tensor_slice
            self.member_slices.append(slices)

    @property
    def stacked_layers(self) -> list[Stacked]:
        return cast(list[Stacked], list(self.layers))

    def forward(self, x: Tensor, has_member_axis: bool = False) -> Tensor:
        """Return all members' outputs. With `has_member_axis`, `x` is (members, batch, ...)."""
        x = self.forward_first(x, has_member_axis)
        shallow_outputs: list[Tensor] = []
        for layer, input_count in zip(self.stacked_layers[1:], self._input_counts[1:], strict=True):
            if input_count < len(x):
                x, ended_rows = x.unsafe_split_with_sizes([input_count, len(x) - input_count])
                shallow_outputs.insert(0, ended_rows)
            x = layer(x.contiguous())
        if shallow_outputs:
            x = torch.cat([x, *shallow_outputs])
        outputs = x.reshape(len(self.chains), -1, x.shape[1])
        return outputs.index_select(0, self.positions_tensor) if self._is_reordered else outputs

    def forward_first(self, x: Tensor, has_member_axis: bool) -> Tensor:
        """Apply only the first layer to `x`, and return (all members' units, batch)."""
        if not has_member_axis:
            x = x.unsqueeze(0)
        elif self._is_reordered:
            x = x.index_select(0, self.order_tensor)
        if self.chains[0].is_input_flattened:
            x = x.flatten(2)
        return self.stacked_layers[0].forward_first(x)

    def expand_member_values(self, values: Sequence[float]) -> dict[Tensor, Tensor]:
        """Map each parameter to a tensor of its shape, with `values[member]` in each slice."""
        expanded: dict[Tensor, Tensor] = {
            parameter: torch.zeros_like(parameter) for parameter in self.parameters()
        }
        for slices, value in zip(self.member_slices, values, strict=True):
            for tensor_slice in slices.values():
                if tensor_slice.stacked_tensor in expanded:
                    expanded[tensor_slice.stacked_tensor][tensor_slice.index] = value
        return expanded

    def write_back(self, member: int) -> None:
        """Copy the current state of `member` to the network from which its chain was built."""
        layers = self.chains[member].layers
        for layer, stacked_layer in zip(layers, self.stacked_layers, strict=False):
            stacked_layer.write_back(self.positions[member], layer.module)


def list_layers_at_depth(chains: Sequence[Chain], depth: int) -> list[Layer]:
    """Return the layer at `depth` of each of `chains` that is deep enough."""
    return [chain.layers[depth] for chain in chains if depth < len(chain.layers)]


def build_stacked_layer(layers: Sequence[Layer], is_first: bool) -> Stacked:
    """Stack `layers` by their form. `is_first` says whether they read the network's input."""
    form = layers[0].form
    if is_first and form.build_first_stacked:
        return form.build_first_stacked(layers)
    return form.build_stacked(layers)


class ParameterState(NamedTuple):
    """An elementwise optimizer's state for one member's parameter.

    Attributes:
        elementwise: Views of the entries that have the parameter's shape, such as `exp_avg`.
        shared: The scalar entries, such as `step`, which are equal for all members.
    """

    elementwise: dict[str, Tensor]
    shared: dict[str, object]


def get_member_optimizer_state(
    optimizer: Optimizer, slices: Mapping[str, TensorSlice]
) -> dict[str, ParameterState]:
    """Return views of the state of `optimizer` for one member's `slices`, by parameter path."""
    member_state = {}
    for path, tensor_slice in slices.items():
        stacked_state = optimizer.state.get(tensor_slice.stacked_tensor)
        if not stacked_state:
            continue
        state = ParameterState({}, {})
        for name, value in stacked_state.items():
            if torch.is_tensor(value) and value.ndim:
                state.elementwise[name] = value[tensor_slice.index]
            else:
                state.shared[name] = value
        member_state[path] = state
    return member_state


def rebind_optimizer(
    optimizer: Optimizer, stack: Stack, member_states: Sequence[Mapping[str, ParameterState]]
) -> None:
    """Make `optimizer` update the parameters of `stack`, with its state from `member_states`."""
    optimizer.param_groups[0]["params"] = list(stack.parameters())
    optimizer.state.clear()
    for slices, member_state in zip(stack.member_slices, member_states, strict=True):
        for path, state in member_state.items():
            tensor_slice = slices[path]
            stacked_state = optimizer.state[tensor_slice.stacked_tensor]
            for name, tensor in state.elementwise.items():
                if name not in stacked_state:
                    stacked_state[name] = torch.zeros_like(tensor_slice.stacked_tensor)
                stacked_state[name][tensor_slice.index] = tensor
            for name, value in state.shared.items():
                if name not in stacked_state:
                    stacked_state[name] = _copy_value(value)


def build_member_optimizer_entries(
    optimizer: Optimizer,
    member_state: Mapping[str, ParameterState],
    network: nn.Module,
    scheduler_states: list[PlainDict],
    rate_factor: float,
) -> PlainDict:
    """Return a checkpoint's `optimizer_states` and `lr_schedulers` as if `network` trained alone.

    Args:
        member_state: The result of `get_member_optimizer_state` for that member.
        scheduler_states: The `state_dict` of each scheduler. They are modified in place.
        rate_factor: The member's learning rate divided by that of `optimizer`.
    """
    paths = [path for path, _ in network.named_parameters()]
    states_by_index = {}
    for index, path in enumerate(paths):
        if path in member_state:
            entries = member_state[path].shared | member_state[path].elementwise
            states_by_index[index] = {name: _copy_value(value) for name, value in entries.items()}
    group = {**optimizer.param_groups[0], "params": list(range(len(paths)))}
    for name in ("lr", "initial_lr"):
        if name in group:
            group[name] = group[name] * rate_factor
    for scheduler_state in scheduler_states:
        for name in ("base_lrs", "_last_lr"):
            if name in scheduler_state:
                scheduler_state[name] = [rate * rate_factor for rate in scheduler_state[name]]
    return {
        "optimizer_states": [{"state": states_by_index, "param_groups": [group]}],
        "lr_schedulers": scheduler_states,
    }


def _copy_value(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value
