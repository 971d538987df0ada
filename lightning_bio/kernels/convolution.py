"""A fused 3 × 3 convolution, ReLU, glia and 2 × 2 max pooling on the CPU.

The activation is non-decreasing, so pooling can precede it, and only the maximum of each pooling
window gets a gradient. Vectors run along the windows, which suits images with few channels.
"""

import numpy as np
from numba import prange

from lightning_bio.kernels.glia import compute_response, is_firing
from lightning_bio.kernels.launch import Kernel, njit_internal
from lightning_bio.kernels.simd import FloatArray, define_load_and_splat, store, where

LANES = 8
TASK_COUNT = 16
_load, _splat = define_load_and_splat(LANES)


@Kernel
def forward(
    x: FloatArray,
    weight: FloatArray,
    bias: FloatArray,
    glia_parameters: FloatArray,
    out: FloatArray,
    winners: FloatArray,
    firing_counts: FloatArray,
) -> None:
    """Fill `out` and `winners`, and add to `firing_counts`.

    Args:
        x: (batch, in_channels, height, width).
        weight: (channels, in_channels, 3, 3).
        bias: (channels,).
        glia_parameters: (3, channels), whose rows are theta, the silent level and the strength.
        out: (batch, channels, windows).
        winners: Like `out`, but padded to a multiple of `LANES` windows. An element is the corner
            of its window's maximum, from 1 to 4, or 0 if the ReLU's output is 0.
        firing_counts: (`TASK_COUNT`, channels, `LANES`), partial sums.
    """
    for task in prange(TASK_COUNT):
        samples = _get_sample_range(np.int64(task), len(x))
        _run_forward(x, weight, bias, glia_parameters, out, winners, firing_counts[task], samples)


@Kernel
def backward(
    x: FloatArray,
    grad: FloatArray,
    winners: FloatArray,
    grad_weight: FloatArray,
    grad_bias: FloatArray,
) -> None:
    """Add to `grad_weight` and `grad_bias`, given the gradient `grad` of the output of `forward`.

    Both hold partial sums, in the shape (`TASK_COUNT`, *the parameter's shape, `LANES`).
    """
    for task in prange(TASK_COUNT):
        samples = _get_sample_range(np.int64(task), len(x))
        _run_backward(x, grad, winners, grad_weight[task], grad_bias[task], samples)


@njit_internal
def _get_sample_range(task: int, batch_size: int) -> tuple[int, int]:
    return batch_size * task // TASK_COUNT, batch_size * (task + 1) // TASK_COUNT


@njit_internal
def _run_forward(
    x: FloatArray,
    weight: FloatArray,
    bias: FloatArray,
    glia_parameters: FloatArray,
    out: FloatArray,
    winners: FloatArray,
    firing_counts: FloatArray,
    sample_range: tuple[int, int],
) -> None:
    window_count = out.shape[2]
    padded_count = winners.shape[2]
    patches = np.zeros((x.shape[1], 4, 4, padded_count), np.float32)
    padded_out = np.empty(padded_count, np.float32)
    window_mask = np.zeros(padded_count, np.float32)
    for window in range(window_count):
        window_mask[window] = 1
    for sample in range(sample_range[0], sample_range[1]):
        _gather_patches(x[sample], patches)
        for channel in range(len(bias)):
            theta = glia_parameters[0, channel]
            silent_level = glia_parameters[1, channel]
            strength = _splat(glia_parameters[2, channel])
            count = _load(firing_counts, (channel, 0))
            for start in range(0, padded_count, LANES):
                # The convolution at the four corners of each window.
                z1 = z2 = z3 = z4 = _splat(bias[channel])
                for in_channel in range(len(patches)):
                    for i in range(3):
                        for j in range(3):
                            w = weight[channel, in_channel, i, j]
                            z1 = z1 + _load(patches, (in_channel, i, j, start)) * w
                            z2 = z2 + _load(patches, (in_channel, i, j + 1, start)) * w
                            z3 = z3 + _load(patches, (in_channel, i + 1, j, start)) * w
                            z4 = z4 + _load(patches, (in_channel, i + 1, j + 1, start)) * w
                maximum = winner = _splat(np.float32(0))
                increment = _load(window_mask, (start,))
                for corner, z in enumerate((z1, z2, z3, z4)):
                    is_larger = (z > maximum) | (z != z)  # a NaN propagates
                    maximum = where(is_larger, z, maximum)
                    winner = where(is_larger, corner + 1, winner)
                    count = count + where(is_firing(z, theta), increment, 0.0)
                response = compute_response(maximum, theta, silent_level, strength)
                store(padded_out, (start,), maximum + response)
                store(winners, (sample, channel, start), winner)
            store(firing_counts, (channel, 0), count)
            for window in range(window_count):
                out[sample, channel, window] = padded_out[window]


@njit_internal
def _run_backward(
    x: FloatArray,
    grad: FloatArray,
    winners: FloatArray,
    grad_weight: FloatArray,
    grad_bias: FloatArray,
    sample_range: tuple[int, int],
) -> None:
    padded_count = winners.shape[2]
    patches = np.zeros((x.shape[1], 4, 4, padded_count), np.float32)
    padded_grad = np.zeros(padded_count, np.float32)
    corner_grads = np.empty((4, padded_count), np.float32)
    for sample in range(sample_range[0], sample_range[1]):
        _gather_patches(x[sample], patches)
        for channel in range(len(grad_bias)):
            for window in range(grad.shape[2]):
                padded_grad[window] = grad[sample, channel, window]
            total = _load(grad_bias, (channel, 0))
            for start in range(0, padded_count, LANES):
                window_grad = _load(padded_grad, (start,))
                winner = _load(winners, (sample, channel, start))
                total = total + where(winner > 0.0, window_grad, 0.0)
                for corner in range(4):
                    corner_grad = where(winner != corner + 1.0, 0.0, window_grad)
                    store(corner_grads, (corner, start), corner_grad)
            store(grad_bias, (channel, 0), total)
            for in_channel in range(len(patches)):
                for i in range(3):
                    for j in range(3):
                        total = _load(grad_weight, (channel, in_channel, i, j, 0))
                        for start in range(0, padded_count, LANES):
                            x1 = _load(patches, (in_channel, i, j, start))
                            x2 = _load(patches, (in_channel, i, j + 1, start))
                            x3 = _load(patches, (in_channel, i + 1, j, start))
                            x4 = _load(patches, (in_channel, i + 1, j + 1, start))
                            total = total + (
                                _load(corner_grads, (0, start)) * x1
                                + _load(corner_grads, (1, start)) * x2
                                + _load(corner_grads, (2, start)) * x3
                                + _load(corner_grads, (3, start)) * x4
                            )
                        store(grad_weight, (channel, in_channel, i, j, 0), total)


@njit_internal
def _gather_patches(image: FloatArray, patches: FloatArray) -> None:
    """Copy each window's receptive field from `image` to `patches`, (in_channels, 4, 4, windows).

    Elements outside the image are not written, and so stay 0.
    """
    out_height = image.shape[1] // 2
    out_width = image.shape[2] // 2
    for in_channel in range(len(image)):
        for i in range(4):
            for row in range(int(i == 0), out_height - int(i == 3)):
                pixels = image[in_channel, 2 * row + i - 1]
                for j in range(4):
                    for column in range(int(j == 0), out_width - int(j == 3)):
                        window = np.uint64(row * out_width + column)
                        patches[in_channel, i, j, window] = pixels[np.uint64(2 * column + j - 1)]
