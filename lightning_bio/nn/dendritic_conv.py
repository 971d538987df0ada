"""The dendritic layer as a convolution, which its paper proposes as future work."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import conv2d, unfold

from lightning_bio.errors import check_range
from lightning_bio.kernels import dendritic_conv as kernels
from lightning_bio.kernels.dendrites import REGISTER_LANES, STRIP_SIZE
from lightning_bio.kernels.launch import can_use_kernels
from lightning_bio.nn import dispatch
from lightning_bio.nn.dendritic import Branching, unpack_branch_blocks

Pair = tuple[int, int]
Geometry = tuple[Pair, Pair, Pair, Pair]
"""The kernel size, dilation, padding and stride, in the order of `unfold`'s arguments."""


class DendriticConv2d(Branching):
    """Like `nn.Conv2d`, but each filter splits its weights into branches and takes the largest sum.

        z[i, j] = the convolution of x with those weights of filter i that are on its branch j
        out[i]  = max over j of z[i, j] + bias[i]                    at each position

    A filter's (channel, row, column) weights are split as a `DendriticLinear` splits its inputs,
    and `branches` and `seed` have the same meaning. The other arguments are `nn.Conv2d`'s.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        branches: int = 2,
        *,
        stride: int | Pair = 1,
        padding: int | Pair = 0,
        dilation: int | Pair = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        seed: int | None = None,
    ) -> None:
        kernel_size = _convert_to_pair(kernel_size)
        dilation = _convert_to_pair(dilation)
        padding = _convert_to_pair(padding)
        stride = _convert_to_pair(stride)
        check_range("in_channels", in_channels, 1)
        check_range("out_channels", out_channels, 1)
        check_range("kernel_size", min(kernel_size), 1)
        check_range("dilation", min(dilation), 1)
        check_range("stride", min(stride), 1)
        check_range("padding", min(padding), 0)
        shape = (out_channels, in_channels, *kernel_size)
        super().__init__(shape, branches, bias, seed, device, dtype)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.geometry: Geometry = (kernel_size, dilation, padding, stride)

    def forward(self, x: Tensor) -> Tensor:
        """Return each filter's largest branch sum at each position of `x`, plus its bias."""
        if x.ndim == 3:
            return self.forward(x[None])[0]
        if x.ndim != 4 or x.shape[1] != self.in_channels:
            raise RuntimeError(
                f"expected {self.in_channels} channels, got the shape {tuple(x.shape)}"
            )
        self.sync_wiring()
        if self._should_use_kernel(x):
            bias = x.new_zeros(self.out_channels) if self.bias is None else self.bias
            return _KernelConvolution.apply(x, self.weight, bias, self)
        out = self.compute_maxima_in_torch(x, self.weight)
        return out if self.bias is None else out + self.bias.to(out.dtype)[:, None, None]

    def compute_maxima_in_torch(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return the output for `x` without the bias, by one masked copy of `weight` per branch."""
        _, dilation, padding, stride = self.geometry
        filters = self._expand_to_branches(weight, self.starts.shape[0] - 1).flatten(0, 1)
        sums = conv2d(x, filters, None, stride, padding, dilation)
        return sums.unflatten(1, (self.out_channels, -1)).max(2).values

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {self.geometry[0]}, {self.branches}"

    def _should_use_kernel(self, x: Tensor) -> bool:
        return (
            can_use_kernels(x, self.weight)
            and not torch.is_autocast_enabled("cpu")
            and 1 < self.branches < 256
            # The kernel processes a whole strip of samples, however small the batch is.
            and len(x) * self.branches >= STRIP_SIZE
        )


def _convert_to_pair(size: int | Pair) -> Pair:
    if isinstance(size, int):
        return size, size
    height, width = size  # a config gives a list, which is not hashable
    return height, width


class _KernelConvolution(torch.autograd.Function):
    """The output of a `DendriticConv2d`, for float32 on a CPU."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: DendriticConv2d
    ) -> Tensor:
        """Return the output of `layer` for `x` by the kernel, and save the winning branches."""
        # As in torch, the output is channels-last if the input or the weights are.
        is_channels_last = _is_channels_last(x) or _is_channels_last(weight)
        indices, output_size = _compute_patch_indices(x.shape[1:], layer.geometry, is_channels_last)
        position_count = len(indices)
        filter_count = len(weight)
        strip_count = -(-len(x) // STRIP_SIZE)
        out = x.new_empty(len(x), position_count * filter_count)
        winners = x.new_empty(
            strip_count, position_count, filter_count, STRIP_SIZE, dtype=torch.uint8
        )
        # The distances between positions and between filters within a row of `out`.
        output_strides = np.array([filter_count, 1] if is_channels_last else [1, position_count])
        kernels.forward(
            _flatten_images(x, is_channels_last),
            indices,
            weight.flatten(1).contiguous(),
            bias,
            layer.order,
            layer.starts,
            output_strides,
            out,
            winners,
        )
        ctx.save_for_backward(x, weight, winners)
        ctx.layer = layer
        ctx.index_tables = (layer.order, layer.starts, layer.branch_blocks)
        ctx.patch_indices = indices
        ctx.output_strides = output_strides
        ctx.is_channels_last = is_channels_last
        return _unflatten_images(out, (filter_count, *output_size), is_channels_last).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Propagate `grad` to the bias, and by the winning branches to the input and weights."""
        x, weight, winners = ctx.saved_tensors
        if dispatch.is_creating_graph():
            x, weight = dispatch.create_aliases(x, weight)
            out = ctx.layer.compute_maxima_in_torch(x, weight)
            grads = dispatch.compute_differentiable_gradients([out], [grad], [x, weight])
            return *grads, grad.sum((0, 2, 3)), None
        order, starts, blocks = ctx.index_tables
        rows = _flatten_images(x, ctx.is_channels_last)
        # The index of each weight's branch among the branches of all filters.
        filter_offsets = torch.arange(len(order), dtype=torch.int32) * (len(starts) - 1)
        branch_indices = unpack_branch_blocks(blocks, order.shape[1]).t() + filter_offsets
        partition_count = kernels.count_partitions.py_func(len(winners))
        # Without rows to fill, the kernel skips the input's gradient.
        grad_row_count = len(x) if ctx.needs_input_grad[0] else 0
        partial_grad_x = rows.new_empty(partition_count, grad_row_count, rows.shape[1])
        task_count = len(winners) * partition_count
        partial_grad_weight = x.new_zeros(task_count, *order.shape, REGISTER_LANES)
        kernels.backward(
            rows,
            ctx.patch_indices,
            weight.flatten(1).t().contiguous(),
            branch_indices.contiguous(),
            order,
            starts,
            ctx.output_strides,
            _flatten_images(grad, ctx.is_channels_last),
            winners,
            partial_grad_x,
            partial_grad_weight,
        )
        ordered_grad_weight = partial_grad_weight.sum(0).sum(2)
        grad_weight = x.new_empty(order.shape).scatter_(1, order.long(), ordered_grad_weight)
        grad_x = None
        if grad_row_count:
            grad_rows = partial_grad_x.sum(0) if partition_count > 1 else partial_grad_x[0]
            grad_x = _unflatten_images(grad_rows, x.shape[1:], ctx.is_channels_last)
        return grad_x, grad_weight.view(weight.shape), grad.sum((0, 2, 3)), None


def _is_channels_last(images: Tensor) -> bool:
    return images.stride(1) == 1 and images.shape[2:].numel() > 1


def _flatten_images(images: Tensor, is_channels_last: bool) -> Tensor:
    """Return `images` (batch, channels, height, width) as contiguous rows, one per image."""
    return (images.movedim(1, -1) if is_channels_last else images).contiguous().flatten(1)


def _unflatten_images(rows: Tensor, shape: tuple[int, ...], is_channels_last: bool) -> Tensor:
    """Return a view of `rows` as images of `shape`, which is (channels, height, width)."""
    if is_channels_last:
        return rows.unflatten(1, (*shape[1:], shape[0])).movedim(-1, 1)
    return rows.unflatten(1, shape)


@lru_cache(maxsize=32)
def _compute_patch_indices(
    shape: torch.Size, geometry: Geometry, is_channels_last: bool
) -> tuple[NDArray[np.int32], list[int]]:
    """Locate each output position's inputs within a flattened image of `shape`.

    Returns:
        The indices (positions, weights per filter), and the output's height and width. Padding has
        the index that follows the image's last.
    """
    image_size = shape.numel()
    # The indices are shifted below 0, so that they differ from the zeros that `unfold` pads with.
    shifted_indices = torch.arange(-image_size, 0, dtype=torch.float64, device="cpu")
    index_image = _unflatten_images(shifted_indices[None], shape, is_channels_last)
    indices = unfold(index_image, *geometry)[0].t() + image_size
    output_size = [
        (length + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
        for length, kernel_size, dilation, padding, stride in zip(shape[1:], *geometry, strict=True)
    ]
    return indices.int().contiguous().numpy(), output_size
