"""The gradients of the dendritic layer on the CPU. Only the inputs of a winning branch contribute.

    out[r, t] = sum over k of grad[r, k] * other[k, t], where input t is on the winning branch

For the weight gradient r is a unit, k is a sample and `other` is the input. For the input gradient
r is a sample, k is a unit and `other` is the weight. With few branches this is computed like a
dense product, in vectors along the inputs. With d branches only 1/d of its terms are nonzero, so
with many branches a scalar loop over those terms is faster.

`branch_blocks` has the branch of each input, as (blocks of inputs, units, LANES). `order`, `starts`
and `winners` are as in `dendrites`.
"""

import numpy as np
from numba import prange

from lightning_bio.kernels.launch import Kernel, njit_internal
from lightning_bio.kernels.simd import (
    HAS_AVX512,
    FloatArray,
    IntArray,
    allocate_aligned,
    define_load_and_splat,
    divide_up,
    store,
    where,
)

LANES = 64
SPARSE_GRADIENT_MIN_BRANCHES = 40 if HAS_AVX512 else 24
_load, _splat = define_load_and_splat(LANES)
_ZERO = np.float32(0)
_ONE = np.uint64(1)
_UNITS_PER_TASK = 32
_ROWS_PER_TASK = 16
_VECTORS_IN_L1_CACHE = 96


@Kernel
def compute_weight_gradient(
    grad: FloatArray,
    winners: IntArray,
    branch_blocks: IntArray,
    branch_count: int,
    x: FloatArray,
    out: FloatArray,
) -> None:
    """Write the weight gradient to `out`, (units, inputs). `grad` is (units, batch)."""
    # An even number of equal tasks balances an even number of cores.
    task_count = 2 * divide_up(len(out), 2 * _UNITS_PER_TASK)
    for task in prange(task_count):
        start = len(out) * np.int64(task) // task_count
        end = len(out) * np.int64(task + 1) // task_count
        units = slice(start, end)
        blocks = branch_blocks[:, units]
        compute_weight_gradient_rows(
            grad[units], winners[units], blocks, branch_count, x, out[units], out.shape[1]
        )


@Kernel
def compute_input_gradient(
    grad: FloatArray,
    winners: IntArray,
    branch_blocks: IntArray,
    branch_count: int,
    weight: FloatArray,
    out: FloatArray,
) -> None:
    """Write the input gradient to `out`, (batch, inputs). `grad` is (batch, units)."""
    for block in prange(len(branch_blocks)):
        first_input = np.int64(block) * LANES
        compute_input_gradient_block(
            grad, winners, branch_blocks[block], branch_count, weight, first_input, out
        )


@Kernel
def compute_sparse_gradient(
    grad: FloatArray,
    winners: IntArray,
    order: IntArray,
    starts: IntArray,
    other: FloatArray,
    out: FloatArray,
    is_weight_gradient: bool,
) -> None:
    """Write either gradient to `out` from its nonzero terms, which suits many branches."""
    task_count = divide_up(len(out), _ROWS_PER_TASK)
    for task in prange(task_count):
        rows = slice(task * _ROWS_PER_TASK, (task + 1) * _ROWS_PER_TASK)
        task_order = order[rows] if is_weight_gradient else order
        compute_sparse_gradient_rows(
            grad[rows], winners[rows], task_order, starts, other, out[rows], is_weight_gradient
        )


@njit_internal
def compute_weight_gradient_rows(
    grad: FloatArray,
    winners: IntArray,
    branch_blocks: IntArray,
    branch_count: int,
    x: FloatArray,
    out: FloatArray,
    input_count: int,
) -> None:
    """Write the weight gradient of the units in `grad`, (units, batch), to `out`.

    For each branch, the samples that it wins are summed over all inputs of `x`, (batch, inputs).
    Each weight then takes the sum of its branch.
    """
    unit_count, batch_size = grad.shape
    branch_ends = np.zeros((unit_count, branch_count + 1), np.uint32)
    sorted_samples = np.empty((unit_count, batch_size), np.uint32)
    sorted_grads = np.empty((unit_count, batch_size), np.float32)
    for unit in range(unit_count):  # a counting sort of the samples by their winner
        for sample in range(batch_size):
            branch_ends[unit, np.uint32(winners[unit, sample]) + 1] += 1
        for branch in range(branch_count):
            branch_ends[unit, branch + 1] += branch_ends[unit, branch]
        for sample in range(batch_size):
            winner = np.uint32(winners[unit, sample])
            slot = branch_ends[unit, winner]
            sorted_samples[unit, slot] = sample
            sorted_grads[unit, slot] = grad[unit, sample]
            branch_ends[unit, winner] += 1
    # `x` is packed, because rows that are a power of two apart evict each other from the cache.
    packed_x = _allocate_zero_vectors(batch_size)
    branch_sums = _allocate_zero_vectors(branch_count)
    for first_input in range(0, input_count, LANES):
        width = min(LANES, input_count - first_input)
        for sample in range(batch_size):
            _copy_lanes(x, sample, first_input, packed_x, sample, 0, width)
        for unit in range(unit_count):
            index = np.uint64(0)
            for branch in range(branch_count):
                total = _splat(_ZERO)
                end = np.uint64(branch_ends[unit, branch])
                while index < end:
                    inputs = _load(packed_x, (sorted_samples[unit, index], 0))
                    total = total + sorted_grads[unit, index] * inputs
                    index += _ONE
                store(branch_sums, (branch, 0), total)
            for lane in range(np.uint64(width)):
                input_branch = branch_blocks[first_input // LANES, unit, lane]
                out[unit, np.uint64(first_input) + lane] = branch_sums[input_branch, lane]


@njit_internal
def compute_input_gradient_block(
    grad: FloatArray,
    winners: IntArray,
    branch_block: IntArray,
    branch_count: int,
    weight: FloatArray,
    first_input: int,
    out: FloatArray,
) -> None:
    """Write the gradient of `LANES` inputs from `first_input` on to `out`, (batch, inputs).

    `grad` is (batch, units). Each branch gets a vector of its unit's weights, in which those of
    other branches are 0.
    """
    batch_size, unit_count = grad.shape
    width = min(LANES, weight.shape[1] - first_input)
    units_per_chunk = max(_VECTORS_IN_L1_CACHE // branch_count, 8)
    sums = _allocate_zero_vectors(batch_size)
    masked_weights = _allocate_zero_vectors(units_per_chunk * branch_count)
    unit_weights = _allocate_zero_vectors(np.int64(1))
    for first_unit in range(0, unit_count, units_per_chunk):
        chunk_size = min(units_per_chunk, unit_count - first_unit)
        for offset in range(chunk_size):
            _copy_lanes(weight, first_unit + offset, first_input, unit_weights, 0, 0, width)
            for branch in range(branch_count):
                is_on_branch = _load(branch_block, (first_unit + offset, 0)) == branch
                branch_weights = where(is_on_branch, _load(unit_weights, (0, 0)), 0.0)
                store(masked_weights, (offset * branch_count + branch, 0), branch_weights)
        for sample in range(batch_size):
            total = _load(sums, (sample, 0))
            for offset in range(np.uint64(chunk_size)):
                unit = np.uint64(first_unit) + offset
                row = offset * np.uint64(branch_count) + np.uint64(winners[sample, unit])
                total = total + grad[sample, unit] * _load(masked_weights, (row, 0))
            store(sums, (sample, 0), total)
    for sample in range(batch_size):
        _copy_lanes(sums, sample, 0, out, sample, first_input, width)


@njit_internal(fastmath={"contract"})
def compute_sparse_gradient_rows(
    grad: FloatArray,
    winners: IntArray,
    order: IntArray,
    starts: IntArray,
    other: FloatArray,
    out: FloatArray,
    is_weight_gradient: bool,
) -> None:
    """Fill a row of `out` for each row of `grad`, term by term. Arrays may have any strides."""
    row_count = np.uint64(len(grad))
    term_count = np.uint64(grad.shape[1])
    for row in range(row_count):
        for column in range(order.shape[1]):
            out[row, column] = 0
    for term in range(term_count):
        for row in range(row_count):
            unit = row if is_weight_gradient else term
            branch = np.uint64(winners[row, term])
            grad_value = grad[row, term]
            for index in range(np.uint64(starts[branch]), np.uint64(starts[branch + _ONE])):
                input_index = np.uint32(order[unit, index])
                out[row, input_index] += grad_value * other[term, input_index]


@njit_internal
def _allocate_zero_vectors(count: int) -> FloatArray:
    vectors = allocate_aligned(count * LANES).reshape(count, LANES)
    for row in range(count):
        store(vectors, (row, 0), _splat(_ZERO))
    return vectors


@njit_internal(inline="always")
def _copy_lanes(
    source: FloatArray,
    row: int,
    column: int,
    out: FloatArray,
    out_row: int,
    out_column: int,
    width: int,
) -> None:
    """Copy `width` elements, at most `LANES`, from a row of `source` to a row of `out`."""
    if width == LANES:
        store(out, (out_row, out_column), _load(source, (row, column)))
    else:
        for lane in range(width):
            out[out_row, out_column + lane] = source[row, column + lane]
