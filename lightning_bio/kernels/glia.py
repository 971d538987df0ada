"""Feed-forward glia on the CPU: the rule of `nn.Glia`, its kernel, and a fusion with BatchNorm.

All kernels share the four functions of the rule, which accept scalars and vectors.
"""

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from lightning_bio.kernels.launch import Kernel, njit_internal
from lightning_bio.kernels.simd import FloatArray, IntArray, Vector, divide_up, where

_ONE = np.float32(1)
_TASK_COUNT = 16
_CHUNK_SIZE = 512


@njit(inline="always")
def is_firing(y: Vector | float, theta: float) -> Vector | bool:
    return y > theta


@njit(inline="always")
def compute_response(
    y: Vector | float, theta: float, silent_level: float, strength: Vector | float
) -> Vector | float:
    """Return `strength` * g, where g is 1 if `y` exceeds `theta`, and `silent_level` otherwise."""
    return where(is_firing(y, theta), strength, strength * silent_level)


@njit(inline="always")
def compute_silent_level(gamma: float, level: float) -> float:
    """Return g for a cell that does not fire: its previous `level`, decayed by `gamma`."""
    return gamma * level


@njit(inline="always")
def compute_next_level(silent_level: np.float32, firing_rate: np.float32) -> np.float32:
    """Return the mean of g over a batch in which a cell fired for the fraction `firing_rate`."""
    return silent_level + firing_rate * (_ONE - silent_level)


@Kernel
def apply_glia(
    base: FloatArray,
    y: FloatArray,
    out: FloatArray,
    theta: FloatArray,
    silent_level: FloatArray,
    strength: FloatArray,
    firing_counts: FloatArray,
) -> None:
    """Write `base` plus the glial response to `y` into `out`, and fill `firing_counts`.

    `base`, `y` and `out` are (outer, neurons, inner), and the other arrays are (neurons,).
    """
    outer_size, neuron_count, inner_size = y.shape
    counts = np.empty((_TASK_COUNT, neuron_count), np.int64)
    for task in prange(_TASK_COUNT):
        row_count = outer_size if inner_size == 1 else outer_size * neuron_count
        index = np.int64(task)
        rows = row_count * index // _TASK_COUNT, row_count * (index + 1) // _TASK_COUNT
        if inner_size == 1:
            _apply_along_neurons(base, y, out, theta, silent_level, strength, counts[task], rows)
        else:
            _apply_along_positions(base, y, out, theta, silent_level, strength, counts[task], rows)
    _sum_over_tasks(counts, firing_counts)


@njit_internal
def _apply_along_neurons(
    base: FloatArray,
    y: FloatArray,
    out: FloatArray,
    theta: FloatArray,
    silent_level: FloatArray,
    strength: FloatArray,
    counts: IntArray,
    row_range: tuple[int, int],
) -> None:
    """Apply glia to `row_range` of (outer, neurons) arrays, vectorized along the neurons."""
    # A chunk spans several rows, since a few neurons would not fill a vector.
    neuron_count = len(counts)
    chunk_size = neuron_count * max(_CHUNK_SIZE // neuron_count, 1)
    chunk_counts = np.zeros(chunk_size, np.int32)
    parameters = np.empty((3, chunk_size), np.float32)
    for index in range(chunk_size):
        neuron = index % neuron_count
        parameters[0, index] = theta[neuron]
        parameters[1, index] = silent_level[neuron]
        parameters[2, index] = strength[neuron]
    end = row_range[1] * neuron_count
    for start in range(row_range[0] * neuron_count, end, chunk_size):
        chunk = slice(start, min(start + chunk_size, end))
        base_chunk = base.ravel()[chunk]
        y_chunk = y.ravel()[chunk]
        out_chunk = out.ravel()[chunk]
        for index in range(len(y_chunk)):
            cell_theta = parameters[0, index]
            cell_level = parameters[1, index]
            cell_strength = parameters[2, index]
            value = y_chunk[index]
            base_value = base_chunk[index]
            response = compute_response(value, cell_theta, cell_level, cell_strength)
            out_chunk[index] = base_value + response
            chunk_counts[index] += is_firing(value, cell_theta)  # adding a boolean avoids a branch
    counts[:] = 0
    for index in range(chunk_size):
        counts[index % neuron_count] += chunk_counts[index]


@njit_internal
def _apply_along_positions(
    base: FloatArray,
    y: FloatArray,
    out: FloatArray,
    theta: FloatArray,
    silent_level: FloatArray,
    strength: FloatArray,
    counts: IntArray,
    row_range: tuple[int, int],
) -> None:
    """Apply glia to `row_range` of (outer * neurons, inner) arrays, vectorized along each row."""
    counts[:] = 0
    for row in range(row_range[0], row_range[1]):
        sample, neuron = divmod(row, len(counts))
        cell_theta = theta[neuron]
        cell_level = silent_level[neuron]
        cell_strength = strength[neuron]
        count = 0
        for position in range(y.shape[2]):
            value = y[sample, neuron, position]
            response = compute_response(value, cell_theta, cell_level, cell_strength)
            out[sample, neuron, position] = base[sample, neuron, position] + response
            count += is_firing(value, cell_theta)  # adding a boolean avoids a branch
        counts[neuron] += count


@njit_internal
def _sum_over_tasks(counts: IntArray, out: FloatArray) -> None:
    for neuron in range(len(out)):
        out[neuron] = counts[:, neuron].sum()


# BatchNorm, a residual sum, ReLU and glia, fused into two forward and two backward passes.

NORM_TASK_COUNT = 8
PASS_MOMENTS, PASS_OUTPUT, PASS_GRADIENT_SUMS, PASS_GRADIENTS = range(4)
# The rows of the table of per-channel constants. The first four are for the term `a`, and the next
# four are the same for `b`.
ROW_SCALE, ROW_MEAN, ROW_GRAD_PROJECTION, ROW_GRAD_OFFSET = range(4)
ROWS_PER_TERM = 4
ROW_SHIFT, ROW_THETA, ROW_SILENT_LEVEL, ROW_STRENGTH = range(8, 12)
TABLE_ROW_COUNT = 12
_njit_with_fma = njit_internal(fastmath={"contract"})


@Kernel
def run_norm_pass(
    pass_kind: int,
    table: FloatArray,
    a: FloatArray,
    b: FloatArray,
    grad: FloatArray,
    out: tuple[FloatArray, FloatArray],
    sums: NDArray[np.float64],
) -> None:
    """Run one pass of glia(relu(z)), where z is the sum of the normalized terms `a` and `b`.

    With dz as the gradient of z:

        pass_kind           adds to the rows of `sums`   writes to `out`
        PASS_MOMENTS        a, a², b, b²
        PASS_OUTPUT         the firing count             the output
        PASS_GRADIENT_SUMS  dz, dz * a, dz, dz * b
        PASS_GRADIENTS                                   the gradients of `a` and `b`

    Args:
        table: (`TABLE_ROW_COUNT`, chunk size). The channels' constants are repeated to the length
            of a chunk of several pixels, since a few channels would not fill a vector.
        a: A flattened tensor in channels-last order.
        b: Like `a`, or empty.
        grad: The gradient of the output, for the last two passes.
        sums: (`NORM_TASK_COUNT`, 4, chunk size), partial sums.
    """
    out_a, out_b = out
    for task in prange(NORM_TASK_COUNT):
        _run_norm_task(pass_kind, table, a, b, grad, out_a, out_b, sums[task], np.int64(task))


@njit_internal
def _run_norm_task(
    pass_kind: int,
    table: FloatArray,
    a: FloatArray,
    b: FloatArray,
    grad: FloatArray,
    out_a: FloatArray,
    out_b: FloatArray,
    sums: NDArray[np.float64],
    task: int,
) -> None:
    chunk_size = table.shape[1]
    chunk_count = divide_up(len(a), chunk_size)
    buffer = np.empty(chunk_size, np.float32)  # holds z, and then dz
    first_chunk = chunk_count * task // NORM_TASK_COUNT
    end_chunk = chunk_count * (task + 1) // NORM_TASK_COUNT
    for index in range(first_chunk, end_chunk):
        chunk = slice(index * chunk_size, (index + 1) * chunk_size)
        a_chunk = a[chunk]
        b_chunk = b[chunk]
        if pass_kind == PASS_MOMENTS:
            _accumulate_products(a_chunk, a_chunk, sums[0], sums[1])
            _accumulate_products(b_chunk, b_chunk, sums[2], sums[3])
            continue
        _sum_normalized_terms(table, a_chunk, b_chunk, buffer)
        if pass_kind == PASS_OUTPUT:
            _apply_relu_and_glia(table, buffer, out_a[chunk], sums[0])
            continue
        _compute_relu_gradient(grad[chunk], buffer)
        if pass_kind == PASS_GRADIENT_SUMS:
            _accumulate_products(buffer, a_chunk, sums[0], sums[1])
            _accumulate_products(buffer, b_chunk, sums[2], sums[3])
        else:
            _compute_term_gradient(table, buffer, a_chunk, out_a[chunk])
            _compute_term_gradient(table[ROWS_PER_TERM:], buffer, b_chunk, out_b[chunk])


@_njit_with_fma
def _accumulate_products(
    x: FloatArray, y: FloatArray, x_sums: NDArray[np.float64], product_sums: NDArray[np.float64]
) -> None:
    """Add `x` to `x_sums` and `x * y` to `product_sums`, over the length of `y`."""
    for index in range(len(y)):
        value = np.float64(x[index])
        x_sums[index] += value
        product_sums[index] += value * y[index]


@_njit_with_fma
def _sum_normalized_terms(table: FloatArray, a: FloatArray, b: FloatArray, z: FloatArray) -> None:
    for index in range(len(a)):
        z[index] = a[index] * table[ROW_SCALE, index] + table[ROW_SHIFT, index]
    for index in range(len(b)):
        z[index] += b[index] * table[ROWS_PER_TERM + ROW_SCALE, index]


@_njit_with_fma
def _apply_relu_and_glia(
    table: FloatArray, z: FloatArray, out: FloatArray, firing_counts: NDArray[np.float64]
) -> None:
    for index in range(len(out)):
        value = z[index]
        theta = table[ROW_THETA, index]
        y = np.float32(0) if value < 0 else value
        silent_level = table[ROW_SILENT_LEVEL, index]
        out[index] = y + compute_response(y, theta, silent_level, table[ROW_STRENGTH, index])
        firing_counts[index] += is_firing(y, theta)  # adding a boolean avoids a branch


@_njit_with_fma
def _compute_relu_gradient(grad: FloatArray, z: FloatArray) -> None:
    """Overwrite `z` with its gradient, given the gradient `grad` of relu(z)."""
    for index in range(len(grad)):
        grad_value = grad[index]  # an unconditional load lets the loop be vectorized
        z[index] = np.float32(0) if z[index] <= 0 else grad_value


@_njit_with_fma
def _compute_term_gradient(
    table: FloatArray, grad_z: FloatArray, term: FloatArray, out: FloatArray
) -> None:
    """Write the gradient of `term`, the input of a BatchNorm, to `out`."""
    for index in range(len(term)):
        projection = table[ROW_GRAD_PROJECTION, index] * (term[index] - table[ROW_MEAN, index])
        scaled_grad = table[ROW_SCALE, index] * grad_z[index]
        out[index] = scaled_grad - projection - table[ROW_GRAD_OFFSET, index]
