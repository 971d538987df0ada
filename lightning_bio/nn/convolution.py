"""Convolutional networks and residual blocks, parts of which run as fused CPU kernels."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_bio.kernels import convolution as convolution_kernels
from lightning_bio.kernels import glia as glia_kernels
from lightning_bio.kernels.convolution import LANES, TASK_COUNT
from lightning_bio.kernels.launch import can_use_kernels
from lightning_bio.kernels.simd import FloatArray
from lightning_bio.nn.dispatch import describe_attached_code, forbid_double_backward, may_recompute
from lightning_bio.nn.glia import Glia

# With more input channels torch is faster, since its convolution vectorises over them.
_MAX_FUSED_INPUT_CHANNELS = 4
# The norm kernel processes at least this many values at a time, in whole pixels and whole vectors.
_MIN_CHUNK_SIZE = 256
_EMPTY_ARRAY = np.empty(0, np.float32)


class ConvolutionalChain(nn.Sequential):
    """An `nn.Sequential` whose first convolution, glia and pooling may run as one kernel."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the modules to `x` in order, with the first stage fused where possible."""
        start_index = 0
        if stage := self._find_fusable_stage(x):
            x = _run_fused_stage(x, *stage)
            start_index = 2
        for module in islice(self, start_index, None):
            x = module(x)
            if (
                isinstance(module, nn.MaxPool2d)
                and can_use_kernels(x)
                and x.requires_grad
                and not x.is_contiguous()
                and x.ndim == 4
            ):
                # If this gradient had another layout, pooling would convert the larger gradient of
                # its input twice.
                x.register_hook(_convert_to_channels_last)
        return x

    def _find_fusable_stage(self, x: Tensor) -> tuple[nn.Conv2d, Glia] | None:
        """Return the first convolution and its glia, if the kernel can run and pool them on `x`."""
        if not can_use_kernels(x) or x.ndim != 4 or x.requires_grad or len(self) < 2:
            return None
        stage = self[0]
        pool = self[1]
        if type(stage) is not nn.Sequential or len(stage) != 2 or type(pool) is not nn.MaxPool2d:
            return None
        conv, glia = stage
        if type(conv) is not nn.Conv2d or type(glia) is not Glia:
            return None
        is_supported = (
            _has_fusable_rule(glia)
            and (pool.kernel_size, pool.stride, pool.padding) == (2, 2, 0)
            and (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
            and (conv.dilation, conv.padding_mode) == ((1, 1), "zeros")
            and conv.weight.shape[1] == x.shape[1] <= _MAX_FUSED_INPUT_CHANNELS
            and x.shape[2] % 2 == x.shape[3] % 2 == 0
            and conv.bias is not None
            and can_use_kernels(conv.weight, conv.bias, glia.level)
            and not (torch.is_autocast_enabled("cpu") or may_recompute(glia))
            and not any(map(describe_attached_code, (stage, conv, glia, pool)))
        )
        return (conv, glia) if is_supported else None


def _has_fusable_rule(glia: Glia) -> bool:
    """Return whether `glia` applies the basic rule to the output of an unmodified ReLU."""
    activation = glia.activation
    return (
        type(activation) is nn.ReLU
        and glia.coupling == "output"
        and glia.is_basic
        and not describe_attached_code(activation)
    )


def _run_fused_stage(x: Tensor, conv: nn.Conv2d, glia: Glia) -> Tensor:
    """Return the 2 × 2 max pooling of `glia(conv(x))`, and update the level of `glia`."""
    settings = torch.stack(glia.compute_settings())
    out, firing_counts = _FusedFirstStage.apply(x.contiguous(), conv.weight, conv.bias, settings)
    glia.update_level(firing_counts, len(x) * x.shape[2] * x.shape[3])
    return out


def _convert_to_channels_last(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous(memory_format=torch.channels_last)


class _FusedFirstStage(torch.autograd.Function):
    """A 3 × 3 convolution, ReLU, glia and 2 × 2 max pooling. The input gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, glia_settings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the pooled outputs for `x`, and each channel's firing count."""
        out_height = x.shape[2] // 2
        out_width = x.shape[3] // 2
        window_count = out_height * out_width
        out = x.new_empty(len(x), len(bias), out_height, out_width)
        max_indices = x.new_empty(len(x), len(bias), window_count + -window_count % LANES)
        partial_counts = x.new_zeros(TASK_COUNT, len(bias), LANES)
        convolution_kernels.forward(
            x, weight.contiguous(), bias, glia_settings, out.flatten(2), max_indices, partial_counts
        )
        firing_counts = partial_counts.sum((0, 2))
        ctx.save_for_backward(x, max_indices)
        ctx.mark_non_differentiable(firing_counts)
        return out, firing_counts

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the weight and the bias, given the output's `grad`."""
        x, max_indices = ctx.saved_tensors
        # The kernel accumulates a partial sum for each task and each vector lane.
        grad_weight = x.new_zeros(TASK_COUNT, grad.shape[1], x.shape[1], 3, 3, LANES)
        grad_bias = x.new_zeros(TASK_COUNT, grad.shape[1], LANES)
        convolution_kernels.backward(
            x, grad.contiguous().flatten(2), max_indices, grad_weight, grad_bias
        )
        return None, grad_weight.sum((0, -1)), grad_bias.sum((0, -1)), None


class BasicBlock(nn.Module):
    """He et al.'s basic residual block. `activation` is called to create each of its two."""

    def __init__(self, inputs: int, channels: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_create_conv_and_norm(inputs, channels, 3),
            activation(),
            *_create_conv_and_norm(channels, channels, 3),
        )
        self.shortcut = nn.Sequential()
        if inputs != channels:
            self.shortcut.extend(_create_conv_and_norm(inputs, channels, 1))
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        """Return `activation(body(x) + shortcut(x))`, by fused kernels where possible."""
        if not self._can_use_kernel(x):
            return self.activation(self.body(x).add_(self.shortcut(x)))
        # Unlike `contiguous`, `to` also changes the strides of a single channel, without which
        # the convolution's output would not be channels-last.
        x = x.to(memory_format=torch.channels_last)
        first_conv, first_norm, glia, second_conv, second_norm = self.body
        residual = second_conv(_run_fused_norm(glia, [first_conv(x)], [first_norm]))
        if not self.shortcut:
            return _run_fused_norm(self.activation, [residual, x], [second_norm])
        projection, projection_norm = self.shortcut
        terms = [residual, projection(x)]
        return _run_fused_norm(self.activation, terms, [second_norm, projection_norm])

    def _can_use_kernel(self, x: Tensor) -> bool:
        """Return whether the fused kernel supports `x` and the block's current layers."""
        if not can_use_kernels(x) or x.ndim != 4:
            return False
        layers = [*self.body, self.activation, *self.shortcut]
        expected_types = [nn.Conv2d, nn.BatchNorm2d, Glia] * 2
        if self.shortcut:
            expected_types += [nn.Conv2d, nn.BatchNorm2d]
        if list(map(type, layers)) != expected_types:
            return False
        norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d)]
        glia_layers = [layer for layer in layers if isinstance(layer, Glia)]
        bypassed_modules = (self.body, self.shortcut, *norms, *glia_layers)
        return (
            x[:, 0].numel() > 1
            and all(norm.affine and norm.track_running_stats and norm.momentum for norm in norms)
            and all(map(_has_fusable_rule, glia_layers))
            and can_use_kernels(*(norm.weight for norm in norms))
            and can_use_kernels(*(glia.level for glia in glia_layers))
            and not (torch.is_autocast_enabled("cpu") or may_recompute(self))
            and not any(map(describe_attached_code, bypassed_modules))
        )


def _create_conv_and_norm(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels)]


def _run_fused_norm(glia: nn.Module, terms: Sequence[Tensor], norms: Sequence[nn.Module]) -> Tensor:
    """Return `glia` of the sum of one or two `terms`, each (batch, channels, height, width).

    Each of `norms` first normalises the term with its index. A term without one is added as it is.
    """
    parameters = [parameter for norm in norms for parameter in (norm.weight, norm.bias)]
    terms = [term.contiguous(memory_format=torch.channels_last) for term in terms]
    return _FusedNormGlia.apply(glia, norms, len(terms), *terms, *parameters)


class _FusedNormGlia(torch.autograd.Function):
    """BatchNorm, a residual sum, ReLU and glia, in two passes over the data in each direction.

    torch's BatchNorm takes half of a narrow block's time, and each other operation is one more
    pass. The kernel reads its per-channel coefficients from the rows of a table.
    """

    @staticmethod
    def forward(
        ctx: Any, glia: Glia, norms: Sequence[Any], term_count: int, *tensors: Tensor
    ) -> Tensor:
        """`tensors` has the terms, and then the weight and the bias of each of `norms`."""
        terms = tensors[:term_count]
        channel_count = terms[0].shape[1]
        pixel_count = terms[0].numel() // channel_count
        table = np.zeros((glia_kernels.TABLE_ROW_COUNT, channel_count))
        table[glia_kernels.ROW_SCALE + glia_kernels.ROWS_PER_TERM] = 1  # if it has no norm
        ctx.inverse_stds = []
        ctx.training_modes = [norm.training for norm in norms]
        if any(ctx.training_modes):
            sums = _run_norm_pass(glia_kernels.PASS_MOMENTS, table, terms)
            moments = sums.reshape(2, 2, -1) / pixel_count
        for index, norm in enumerate(norms):
            running_mean = norm.running_mean.numpy()
            running_variance = norm.running_var.numpy()
            if norm.training:
                mean, mean_square = moments[index]
                variance = np.maximum(mean_square - mean**2, 0)
                unbiased_variance = variance * pixel_count / (pixel_count - 1)
                running_mean += norm.momentum * (mean - running_mean)
                running_variance += norm.momentum * (unbiased_variance - running_variance)
                norm.num_batches_tracked.add_(1)
            else:
                mean = running_mean
                variance = running_variance
            inverse_std = (variance + norm.eps) ** -0.5
            ctx.inverse_stds.append(inverse_std)
            term_rows = table[index * glia_kernels.ROWS_PER_TERM :]
            term_rows[glia_kernels.ROW_SCALE] = norm.weight.detach().numpy() * inverse_std
            term_rows[glia_kernels.ROW_MEAN] = mean
            shift = norm.bias.detach().numpy() - term_rows[glia_kernels.ROW_SCALE] * mean
            table[glia_kernels.ROW_SHIFT] += shift
        glia_rows = slice(glia_kernels.ROW_THETA, glia_kernels.ROW_STRENGTH + 1)
        table[glia_rows] = [setting.numpy() for setting in glia.compute_settings()]
        out = torch.empty_like(terms[0])
        firing_counts = _run_norm_pass(glia_kernels.PASS_OUTPUT, table, terms, outputs=[out])[0]
        glia.update_level(torch.from_numpy(firing_counts).float(), pixel_count)
        ctx.save_for_backward(*terms)
        ctx.table = table
        ctx.pixel_count = pixel_count
        return out

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the terms and of each batch norm's weight and bias."""
        terms = ctx.saved_tensors
        table = ctx.table
        grad = grad.contiguous(memory_format=torch.channels_last)
        sums = _run_norm_pass(glia_kernels.PASS_GRADIENT_SUMS, table, terms, grad).reshape(2, 2, -1)
        parameter_grads = []
        for index, inverse_std in enumerate(ctx.inverse_stds):
            term_rows = table[index * glia_kernels.ROWS_PER_TERM :]
            grad_bias, grad_dot_term = sums[index]
            mean = term_rows[glia_kernels.ROW_MEAN]
            grad_weight = (grad_dot_term - mean * grad_bias) * inverse_std
            parameter_grads.append(torch.from_numpy(grad_weight).float())
            parameter_grads.append(torch.from_numpy(grad_bias).float())
            if ctx.training_modes[index]:  # the batch's statistics depend on the term too
                scale = term_rows[glia_kernels.ROW_SCALE]
                projection = scale * inverse_std * grad_weight / ctx.pixel_count
                term_rows[glia_kernels.ROW_GRAD_PROJECTION] = projection
                term_rows[glia_kernels.ROW_GRAD_OFFSET] = scale * grad_bias / ctx.pixel_count
        term_grads = [torch.empty_like(term) for term in terms]
        _run_norm_pass(glia_kernels.PASS_GRADIENTS, table, terms, grad, term_grads)
        return None, None, None, *term_grads, *parameter_grads


def _run_norm_pass(
    pass_kind: int,
    table: NDArray[np.float64],
    terms: Sequence[Tensor],
    grad: Tensor | None = None,
    outputs: Sequence[Tensor] = (),
) -> NDArray[np.float64]:
    """Run the norm kernel's pass `pass_kind`, which may fill `outputs`.

    Returns:
        The sums of that pass, shaped (4, channels).
    """
    channel_count = table.shape[1]
    alignment = math.lcm(channel_count, 32)
    pixels_per_chunk = math.ceil(_MIN_CHUNK_SIZE / alignment) * alignment // channel_count
    sums = np.zeros((glia_kernels.NORM_TASK_COUNT, 4, pixels_per_chunk * channel_count))
    tiled_table = np.tile(table.astype(np.float32), pixels_per_chunk)
    flat_grad = _EMPTY_ARRAY if grad is None else _flatten_channels_last(grad)
    glia_kernels.run_norm_pass(
        pass_kind, tiled_table, *_flatten_pair(terms), flat_grad, _flatten_pair(outputs), sums
    )
    return sums.sum(0).reshape(4, pixels_per_chunk, channel_count).sum(1)


def _flatten_pair(tensors: Sequence[Tensor]) -> tuple[FloatArray, ...]:
    """Return flat views of up to two `tensors`, with an empty array for each missing one."""
    return (*map(_flatten_channels_last, tensors), _EMPTY_ARRAY, _EMPTY_ARRAY)[:2]


def _flatten_channels_last(images: Tensor) -> FloatArray:
    return images.detach().numpy().transpose(0, 2, 3, 1).reshape(-1)
