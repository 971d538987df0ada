"""`Stacked`, the interface of a stacked layer, and the implementations that need no `vmap`."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_bio.nn.dispatch import describe_attached_code, multiply_by_transpose
from lightning_bio.train.stacking.layer import (
    Layer,
    call_with_streams,
    collect_attributes,
    collect_floats,
    collect_tensors,
    resolve_attribute_path,
)

type TensorIndex = int | slice | EllipsisType | tuple[int | slice, ...]


class TensorSlice(NamedTuple):
    """The location of one member's tensor: `getattr(owner, name)[index]`."""

    owner: nn.Module
    name: str
    index: TensorIndex = ...  # type: ignore[assignment]  # it hides the method `tuple.index`

    @property
    def stacked_tensor(self) -> Tensor:
        """The tensor that holds the values of all members."""
        return getattr(self.owner, self.name)

    @property
    def member_tensor(self) -> Tensor:
        """A detached view of the member's values."""
        return self.stacked_tensor.detach()[self.index]


def collect_tensor_slices(module: nn.Module) -> dict[str, TensorSlice]:
    """Return a slice over the whole of each tensor in `module`, which is not stacked, by path."""
    return {
        path: TensorSlice(*resolve_attribute_path(module, path)) for path in collect_tensors(module)
    }


def collect_member_tensors(layers: Sequence[Layer]) -> dict[str, list[Tensor]]:
    """Return, for each path of a tensor in `layers`, that tensor of every member."""
    member_tensors = [collect_tensors(layer.module) for layer in layers]
    return {path: [tensors[path] for tensors in member_tensors] for path in member_tensors[0]}


class Stacked(nn.Module):
    """One module that computes the `layers` of all members at one depth.

    Its input and output are (units, batch), with the members' units concatenated. Each member's
    block is then contiguous, and each unit is one vector along the batch.

    Attributes:
        inputs: The number of input units of each member.
        member_slices: For each member, the location of each tensor, by its path within the layer.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.inputs = [layer.inputs for layer in layers]
        self.member_slices: list[dict[str, TensorSlice]] = [{} for _ in layers]

    def forward_first(self, x: Tensor) -> Tensor:
        """Run as a network's first layer. `x` is (members, batch, ...), or (1, batch, ...)."""
        member_inputs = x.flatten(2).mT.expand(len(self.member_slices), -1, -1)
        return self(member_inputs.flatten(0, 1).clone())

    def join(self, owner: nn.Module, path: str, tensors: Sequence[Tensor]) -> None:
        """Concatenate the members' `tensors` on axis 0, and store that at `path` in `owner`."""
        stops = accumulate(map(len, tensors))
        indices = [
            slice(stop - len(tensor), stop) for stop, tensor in zip(stops, tensors, strict=True)
        ]
        self.register_stacked_tensor(owner, path, torch.cat(list(tensors)), tensors[0], indices)

    def register_stacked_tensor(
        self,
        owner: nn.Module,
        path: str,
        tensor: Tensor,
        like: Tensor | None,
        indices: Sequence[TensorIndex],
    ) -> None:
        """Store `tensor` at `path` in `owner`, and record the members' slices of it.

        Args:
            like: One member's original tensor. If that is a parameter, `tensor` becomes one.
            indices: Each member's index into `tensor`.
        """
        owner, name = resolve_attribute_path(owner, path)
        if isinstance(like, nn.Parameter):
            if not isinstance(tensor, nn.Parameter):  # a tied parameter must stay the same object
                tensor = nn.Parameter(tensor.detach(), like.requires_grad)
            setattr(owner, name, tensor)
        elif name in vars(owner):  # `Module.to` would not move a plain attribute
            delattr(owner, name)
            owner.register_buffer(name, tensor, persistent=False)
        else:
            setattr(owner, name, tensor)
        for slices, index in zip(self.member_slices, indices, strict=True):
            slices[path] = TensorSlice(owner, name, index)

    def has_changed(self) -> bool:
        """Return whether training added modules, tensors or hooks that `write_back` cannot copy."""
        return False

    def write_back(self, member: int, module: nn.Module) -> None:
        """Copy the current state of `member` to `module`, that member's unstacked layer."""
        for path, tensor_slice in self.member_slices[member].items():
            owner, name = resolve_attribute_path(module, path)
            original = getattr(owner, name)
            trained = tensor_slice.member_tensor
            if isinstance(original, nn.Parameter):
                original.data = trained.to(original.device, copy=True)
            elif isinstance(original, Tensor):
                setattr(owner, name, trained.to(original.device, copy=True))
            else:  # a float, which keeps its double precision unless it has changed
                value = trained.flatten()[0].float()
                if value != original:
                    setattr(owner, name, value.item())


class Templated(Stacked):
    """The base of forms that run a copy of the first member's module on all members' tensors.

    Attributes:
        wide: That copy, whose tensors a subclass replaces with stacked ones. Checkpoints have this
            name in their `state_dict` keys.
        varying_floats: The members' values of each float attribute in which they differ, by path.
            A subclass converts these to tensors. All other attributes are equal between members.
    """

    wide: nn.Module

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self.wide = copy.deepcopy(layers[0].module)
        member_floats = [collect_floats(layer.module) for layer in layers]
        self.varying_floats: dict[str, list[float]] = {}
        for path in member_floats[0]:
            values = [floats[path] for floats in member_floats]
            if len(set(values)) > 1:
                self.varying_floats[path] = values
        self._is_declared = layers[0].is_declared
        self._initial_structure = None if self._is_declared else self._describe_structure()

    def has_changed(self) -> bool:
        return not self._is_declared and self._initial_structure != self._describe_structure()

    def _describe_structure(self) -> object:
        """Return the template's modules with their hooks, and the paths of its tensors."""
        modules = [(module, describe_attached_code(module)) for module in self.wide.modules()]
        return modules, collect_tensors(self.wide).keys() - self.varying_floats.keys()

    def write_back(self, member: int, module: nn.Module) -> None:
        """Copy the state of `member` to `module`, with a user's layer's other attributes."""
        super().write_back(member, module)
        if self._is_declared:
            return
        # A user's layer may also have changed other attributes, such as a step count.
        attributes = collect_attributes(self.wide).items()
        non_tensors = {path: value for path, value in attributes if not isinstance(value, Tensor)}
        for path, value in copy.deepcopy(non_tensors).items():
            owner, name = resolve_attribute_path(module, path)
            setattr(owner, name, value)


class Unitwise(Templated):
    """Stacks a layer that treats each unit independently, as one wider instance of that layer.

    The first axis of each of its tensors must index the units. Members may differ in width.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        for path, tensors in collect_member_tensors(layers).items():
            if tensors[0].ndim or not layers[0].is_declared:
                self.join(self.wide, path, tensors)
            else:  # BatchNorm's `num_batches_tracked`, which all members share
                self.register_stacked_tensor(
                    self.wide, path, tensors[0].clone(), tensors[0], [...] * len(layers)
                )
        for path, values in self.varying_floats.items():
            unit_values = [
                torch.full((unit_count,), value)
                for value, unit_count in zip(values, self.inputs, strict=True)
            ]
            self.join(self.wide, path, unit_values)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x.t()).t()


class Channels(Unitwise):
    """`Unitwise` for a layer that also accepts (1, units, batch), which suits its kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x.unsqueeze(0)).squeeze(0)


class Separate(Stacked):
    """Runs a copy of each member's layer on that member's units, where joining gains nothing."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self.layers = nn.ModuleList(copy.deepcopy(layer.module) for layer in layers)
        self.member_slices = [collect_tensor_slices(module) for module in self.layers]

    def forward(self, x: Tensor) -> Tensor:
        return self._run_layers(x.t().split(self.inputs, 1))

    def forward_first(self, x: Tensor) -> Tensor:
        return self._run_layers(x.expand(len(self.layers), *x.shape[1:]).unbind())

    def _run_layers(self, member_inputs: Sequence[Tensor]) -> Tensor:
        """Return the (all members' units, batch) outputs for `member_inputs`, each (batch, ...)."""
        pairs = zip(self.layers, member_inputs, strict=True)
        return torch.cat([layer(x).t() for layer, x in pairs])


class Dropouts(Separate):
    """Applies each member's dropout with masks from that member's random stream."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self.streams = [layer.stream for layer in layers]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.training else x

    def _run_layers(self, member_inputs: Sequence[Tensor]) -> Tensor:
        def apply_dropout(member: int) -> Tensor:
            # torch draws in memory order, so the layout must be that of an unstacked network.
            x = member_inputs[member].clone(memory_format=torch.contiguous_format)
            return self.layers[member](x).t()

        return torch.cat(call_with_streams(self.streams, member_inputs[0].device, apply_dropout))


class BlockPadding(nn.Module):
    """Converts between (all members' units, batch) and (members, max_width, batch).

    A narrow member's block is padded with copies of its own first row, never another member's
    row, so that a NaN stays within its member. The caller must give padding rows zero weight.

    Attributes:
        source_rows: For each row of the flattened blocks, its row in the unpadded tensor.
        unpadded_rows: The rows of the flattened blocks that are not padding.
        is_unit: (members, max_width); False for padding.
    """

    source_rows: Tensor
    unpadded_rows: Tensor
    is_unit: Tensor

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.member_count = len(widths)
        self.max_width = max(widths)
        self.has_equal_widths = min(widths) == self.max_width
        member_widths = torch.tensor(widths)[:, None]
        positions = torch.arange(self.max_width)
        is_unit = positions < member_widths
        first_rows = member_widths.cumsum(0) - member_widths
        source_rows = first_rows + positions.where(is_unit, 0)
        unpadded_rows = is_unit.flatten().nonzero().flatten()
        self.register_buffer("source_rows", source_rows.flatten(), persistent=False)
        self.register_buffer("unpadded_rows", unpadded_rows, persistent=False)
        self.register_buffer("is_unit", is_unit, persistent=False)

    def pad_rows(self, rows: Tensor) -> Tensor:
        if not self.has_equal_widths:
            rows = rows.index_select(0, self.source_rows)
        return rows.reshape(self.member_count, self.max_width, -1)

    def unpad_blocks(self, blocks: Tensor) -> Tensor:
        rows = blocks.flatten(0, 1)
        return rows if self.has_equal_widths else rows.index_select(0, self.unpadded_rows)


class _StackedLinear(Stacked):
    """The base of stacked `nn.Linear` layers. A subclass sets `weight`."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self.output_padding = BlockPadding([layer.outputs for layer in layers])
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        if layers[0].module.bias is not None:
            self.join(self, "bias", [layer.module.get_parameter("bias") for layer in layers])


class SharedLinear(_StackedLinear):
    """Stacks first linear layers. If all members read one batch, this is one matrix product."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self.join(self, "weight", [layer.module.get_parameter("weight") for layer in layers])

    def forward_first(self, x: Tensor) -> Tensor:
        if len(x) == 1:
            return _SharedProduct.apply(*_apply_autocast(x[0], self.weight, self.bias))
        padding = self.output_padding
        output = padding.unpad_blocks(torch.bmm(padding.pad_rows(self.weight), x.mT))
        return output if self.bias is None else output + self.bias.to(output.dtype).unsqueeze(1)


class BlockLinear(_StackedLinear):
    """Stacks later linear layers, in which each member reads only its own units.

    `weight` is (members, outputs, inputs), padded with zeros that get no gradient. One masked
    matrix would be simpler, but another member's NaN times zero is NaN.
    """

    mask: Tensor

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        weights = [layer.module.get_parameter("weight") for layer in layers]
        self.input_padding = BlockPadding(self.inputs)
        mask = self.output_padding.is_unit[:, :, None] & self.input_padding.is_unit[:, None, :]
        self.register_buffer("mask", mask.to(weights[0]), persistent=False)
        padded_weight = torch.zeros_like(self.mask)
        indices: list[TensorIndex] = []
        for member, weight in enumerate(weights):
            index = (member, slice(weight.shape[0]), slice(weight.shape[1]))
            padded_weight[index] = weight.detach()
            indices.append(index)
        self.register_stacked_tensor(self, "weight", padded_weight, weights[0], indices)

    def forward(self, x: Tensor) -> Tensor:
        return _BlockProduct.apply(*_apply_autocast(x, self.weight, self.bias), self)


def _apply_autocast(x: Tensor, *others: Tensor | None) -> list[Tensor | None]:
    """Cast `x` and `others` to the autocast dtype, since autocast skips a custom `backward`."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return [x, *others]
    dtype = torch.get_autocast_dtype(x.device.type)
    return [None if tensor is None else tensor.to(dtype) for tensor in (x, *others)]


class _SharedProduct(torch.autograd.Function):
    """Computes `weight @ x.T + bias`, (units, batch), by the fastest matrix product available."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        output = multiply_by_transpose(weight, x)
        return output if bias is None else output.add_(bias.unsqueeze(1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, weight and bias for `grad` (units, batch)."""
        x, weight = ctx.saved_tensors
        needs_input_grad, _, needs_bias_grad = ctx.needs_input_grad
        return (
            grad.t() @ weight if needs_input_grad else None,
            multiply_by_transpose(grad, x.t()),
            grad.sum(1) if needs_bias_grad else None,
        )


class _BlockProduct(torch.autograd.Function):
    """The product of `BlockLinear`. Autograd would invert each gather by a slow scatter."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: BlockLinear
    ) -> Tensor:
        blocks = layer.input_padding.pad_rows(x)
        ctx.save_for_backward(blocks, weight)
        ctx.layer = layer
        output = layer.output_padding.unpad_blocks(torch.bmm(weight, blocks))
        return output.clone() if bias is None else output + bias.unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, the masked weight and the bias for `grad`."""
        blocks, weight = ctx.saved_tensors
        layer: BlockLinear = ctx.layer
        grad_blocks = layer.output_padding.pad_rows(grad)
        return (
            layer.input_padding.unpad_blocks(torch.bmm(weight.mT, grad_blocks)),
            torch.bmm(grad_blocks, blocks.mT).mul_(layer.mask),
            grad.sum(1) if ctx.needs_input_grad[2] else None,
            None,
        )
