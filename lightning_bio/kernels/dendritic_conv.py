"""The dendritic convolution on the CPU, at a plain convolution's cost for any number of branches.

Vectors run along the batch. A task computes one strip of samples at all output positions, or at one
partition of them if there are too few strips to occupy the cores. Samples are flattened, and
`order`, `starts` and `winners` are as in `dendrites`. Both passes also take:

- `taps`, (positions, filter size): the index in a sample of each input of the filter. Padding has
  the index just past the sample's end.
- `strides`: an output's index in its sample is `position * strides[0] + unit * strides[1]`.
"""

import numpy as np
from numba import njit, prange

from lightning_bio.kernels.dendrites import (
    REGISTER_LANES,
    STRIP_SIZE,
    compute_branch_maxima,
    load_register,
    load_strip,
    splat_strip,
)
from lightning_bio.kernels.launch import Kernel, njit_internal
from lightning_bio.kernels.simd import (
    FloatArray,
    IntArray,
    allocate_aligned,
    erase_layout,
    store,
    transpose_rows,
    where,
)

_ZERO = np.float32(0)


@njit(inline="always")
def count_partitions(strip_count: int) -> int:
    """Return the number of tasks per strip, from `strip_count` and not from the number of cores."""
    return 2 if strip_count in (1, 3) else 1


@Kernel
def forward(
    x: FloatArray,
    taps: IntArray,
    weight: FloatArray,
    bias: FloatArray,
    order: IntArray,
    starts: IntArray,
    strides: IntArray,
    out: FloatArray,
    winners: IntArray,
) -> None:
    """Fill `out`, (batch, outputs), and `winners`, (strips, positions, units, STRIP_SIZE).

    `x` is (batch, inputs), and `weight` is (units, filter size).
    """
    strip_count = len(winners)
    output_count = out.shape[1]
    partition_count = count_partitions(strip_count)
    # The partitions of a strip write to one buffer, which is transposed when all have finished.
    shared_outputs = _allocate_strips(strip_count * output_count if partition_count > 1 else 0)
    for task in prange(strip_count * partition_count):
        strip, partition = divmod(np.int64(task), partition_count)
        samples = slice(strip * STRIP_SIZE, (strip + 1) * STRIP_SIZE)
        inputs = _transpose_to_strips(x[samples])
        window = _allocate_strips(taps.shape[1])
        if partition_count > 1:
            outputs = shared_outputs[strip * output_count : (strip + 1) * output_count]
        else:
            outputs = _allocate_strips(output_count)
        maxima = _allocate_strips(len(weight))
        window_winners = _allocate_strips(len(weight)).view(np.int32)
        first_position = len(taps) * partition // partition_count
        end_position = len(taps) * (partition + 1) // partition_count
        for position in range(first_position, end_position):
            _gather_window(inputs, taps[position], window)
            compute_branch_maxima(
                window, np.int64(0), weight, order, starts, maxima, window_winners
            )
            for unit in range(len(weight)):
                output = position * strides[0] + unit * strides[1]
                store(outputs, (output, 0), load_strip(maxima, (unit, 0)) + bias[unit])
            _copy_integers(window_winners.ravel(), winners[strip, position].ravel())
        if partition_count == 1:  # while the outputs are in the cache
            _transpose_to_samples(outputs, out[samples])
    if partition_count > 1:
        for strip in range(strip_count):
            strip_out = out[strip * STRIP_SIZE : (strip + 1) * STRIP_SIZE]
            _transpose_to_samples(shared_outputs[strip * output_count :], strip_out)


@Kernel
def backward(
    x: FloatArray,
    taps: IntArray,
    transposed_weight: FloatArray,
    branch_indices: IntArray,
    order: IntArray,
    starts: IntArray,
    strides: IntArray,
    grad: FloatArray,
    winners: IntArray,
    grad_x: FloatArray,
    grad_weight: FloatArray,
) -> None:
    """Fill `grad_x` and add to `grad_weight`, given the gradient `grad` of the output.

    Args:
        transposed_weight: (filter size, units).
        branch_indices: (filter size, units), each weight's `unit * branch count + branch`.
        grad_x: (partitions, batch, inputs), partial sums. With an empty batch it is not computed.
        grad_weight: (tasks, units, filter size, REGISTER_LANES), partial sums. Each unit's weights
            are in its `order`.
    """
    unit_count = len(order)
    branch_count = len(starts) - 1
    for task in prange(len(grad_weight)):
        strip, partition = divmod(np.int64(task), len(grad_x))
        samples = slice(strip * STRIP_SIZE, (strip + 1) * STRIP_SIZE)
        needs_grad_x = grad_x.shape[1] > 0
        inputs = _transpose_to_strips(x[samples])
        output_grads = _transpose_to_strips(grad[samples])
        window = _allocate_strips(taps.shape[1])
        branch_grads = _allocate_strips(unit_count * branch_count)
        window_winners = _allocate_strips(unit_count).view(np.int32)
        input_grads = _allocate_strips(len(inputs) if needs_grad_x else 0)
        for row in range(len(input_grads)):
            store(input_grads, (row, 0), splat_strip(_ZERO))
        first_position = len(taps) * partition // len(grad_x)
        end_position = len(taps) * (partition + 1) // len(grad_x)
        for position in range(first_position, end_position):
            _gather_window(inputs, taps[position], window)
            _copy_integers(winners[strip, position].ravel(), window_winners.ravel())
            for unit in range(unit_count):
                unit_grad = load_strip(output_grads, (position * strides[0] + unit * strides[1], 0))
                for branch in range(branch_count):
                    is_winner = load_strip(window_winners, (unit, 0)) == branch
                    branch_grad = where(is_winner, unit_grad, _ZERO)
                    store(branch_grads, (unit * branch_count + branch, 0), branch_grad)
            _add_weight_gradient(branch_grads, window, order, starts, grad_weight[task])
            if needs_grad_x:
                _add_input_gradient(
                    branch_grads, transposed_weight, branch_indices, taps[position], input_grads
                )
        if needs_grad_x:
            _transpose_to_samples(input_grads, grad_x[partition][samples])


@njit_internal
def _add_weight_gradient(
    branch_grads: FloatArray, window: FloatArray, order: IntArray, starts: IntArray, out: FloatArray
) -> None:
    """Add one position's weight gradient to `out`, reducing each strip to one register."""
    row = 0
    for unit in range(len(order)):
        for branch in range(len(starts) - 1):
            grad0 = load_register(branch_grads, (row, 0))
            grad1 = load_register(branch_grads, (row, REGISTER_LANES))
            grad2 = load_register(branch_grads, (row, 2 * REGISTER_LANES))
            grad3 = load_register(branch_grads, (row, 3 * REGISTER_LANES))
            for index in range(np.uint64(starts[branch]), np.uint64(starts[branch + 1])):
                tap = np.uint32(order[unit, index])
                total = load_register(out, (unit, index, 0))
                total = total + grad0 * load_register(window, (tap, 0))
                total = total + grad1 * load_register(window, (tap, REGISTER_LANES))
                total = total + grad2 * load_register(window, (tap, 2 * REGISTER_LANES))
                total = total + grad3 * load_register(window, (tap, 3 * REGISTER_LANES))
                store(out, (unit, index, 0), total)
            row += 1


@njit_internal
def _add_input_gradient(
    branch_grads: FloatArray,
    transposed_weight: FloatArray,
    branch_indices: IntArray,
    taps: IntArray,
    out: FloatArray,
) -> None:
    """Add one position's input gradient to the rows `taps` of `out`."""
    for tap0 in range(0, len(taps), 2):  # pairs hide the latency of the additions
        tap1 = min(tap0 + 1, len(taps) - 1)
        sum0 = sum1 = splat_strip(_ZERO)
        for unit in range(transposed_weight.shape[1]):
            grad0 = load_strip(branch_grads, (np.uint32(branch_indices[tap0, unit]), 0))
            sum0 = sum0 + transposed_weight[tap0, unit] * grad0
            grad1 = load_strip(branch_grads, (np.uint32(branch_indices[tap1, unit]), 0))
            sum1 = sum1 + transposed_weight[tap1, unit] * grad1
        store(out, (taps[tap0], 0), load_strip(out, (taps[tap0], 0)) + sum0)
        if tap1 > tap0:
            store(out, (taps[tap1], 0), load_strip(out, (taps[tap1], 0)) + sum1)


@njit_internal
def _allocate_strips(count: int) -> FloatArray:
    return allocate_aligned(count * STRIP_SIZE).reshape(count, STRIP_SIZE)


@njit_internal
def _transpose_to_strips(samples: FloatArray) -> FloatArray:
    """Return `samples`, (count, size), as (size + 1, STRIP_SIZE), padded with zeros."""
    sample_count, size = samples.shape
    strips = _allocate_strips(size + 1)
    first_padded_row = size if sample_count == STRIP_SIZE else 0
    for row in range(first_padded_row, size + 1):
        store(strips, (row, 0), splat_strip(_ZERO))
    transpose_rows(erase_layout(samples), np.arange(sample_count), size, erase_layout(strips))
    return strips


@njit_internal
def _transpose_to_samples(strips: FloatArray, out: FloatArray) -> None:
    """Copy `strips`, (size, STRIP_SIZE), to `out`, (samples, size)."""
    transpose_rows(erase_layout(strips), np.arange(out.shape[1]), len(out), erase_layout(out))


@njit_internal
def _gather_window(inputs: FloatArray, taps: IntArray, window: FloatArray) -> None:
    """Copy the rows `taps` of `inputs` to `window`."""
    for tap in range(len(taps)):
        store(window, (tap, 0), load_strip(inputs, (taps[tap], 0)))


@njit_internal
def _copy_integers(source: IntArray, out: IntArray) -> None:
    for index in range(len(source)):
        out[index] = source[index]
