"""The forward pass of the dendritic layer on the CPU.

It costs as much as a dense layer for any number of branches. Vectors run along the batch, so that
each weight scales one *strip* of samples.

The wiring is given by `order`, (units, inputs), and `starts`, (branches + 1,): branch j of a unit
has the inputs `order[unit, starts[j] : starts[j + 1]]`. A unit's *winner* is its largest branch.
"""

import numpy as np
from numba import prange

from lightning_bio.kernels.launch import Kernel, njit_internal
from lightning_bio.kernels.simd import (
    HAS_AVX512,
    FloatArray,
    IntArray,
    Vector,
    allocate_aligned,
    define_load_and_splat,
    divide_up,
    store,
    transpose_rows,
    where,
)

# Four registers of float32, which are enough independent sums to hide the latency of an addition.
STRIP_SIZE = 64 if HAS_AVX512 else 32
load_strip, splat_strip = define_load_and_splat(STRIP_SIZE)
REGISTER_LANES = STRIP_SIZE // 4
load_register, _ = define_load_and_splat(REGISTER_LANES)

_UNITS_PER_TASK = 16
_MAX_CACHED_INPUTS = 2048
_ZERO = np.float32(0)


@Kernel
def forward(
    x: FloatArray,
    weight: FloatArray,
    order: IntArray,
    starts: IntArray,
    out: FloatArray,
    winners: IntArray,
) -> None:
    """Write each unit's largest branch sum to `out`, and that branch's index to `winners`.

    `x` is (batch, inputs), `weight` is (units, inputs), and both results are (batch, units).
    """
    batch_size, input_count = x.shape
    strip_count = divide_up(batch_size, STRIP_SIZE)
    strips = allocate_aligned(strip_count * input_count * STRIP_SIZE).reshape(-1, STRIP_SIZE)
    for strip in prange(strip_count):
        strip_inputs = strips[strip * input_count : (strip + 1) * input_count]
        _transpose_strip(x, strip * STRIP_SIZE, strip_inputs)
    chunk_count = divide_up(len(weight), _UNITS_PER_TASK)
    # Strips that fit in the cache together share one pass over the weights.
    group_size = max(_MAX_CACHED_INPUTS // input_count, 1)
    group_count = divide_up(strip_count, group_size)
    for task in prange(group_count * chunk_count):
        group, chunk = divmod(np.int64(task), chunk_count)
        for strip in range(group * group_size, min((group + 1) * group_size, strip_count)):
            inputs = strips[strip * input_count : (strip + 1) * input_count]
            first_sample = strip * STRIP_SIZE
            first_unit = chunk * _UNITS_PER_TASK
            _compute_tile(inputs, weight, order, starts, out, winners, first_sample, first_unit)


@njit_internal
def _transpose_strip(x: FloatArray, first_sample: int, out: FloatArray) -> None:
    """Copy a strip of `x` from `first_sample` on to `out`, (inputs, STRIP_SIZE), zero-padded."""
    if len(x) - first_sample < STRIP_SIZE:
        out[:] = 0
    samples = np.arange(first_sample, min(first_sample + STRIP_SIZE, len(x)))
    transpose_rows(x, samples, len(out), out)


@njit_internal
def compute_branch_maxima(
    x: FloatArray,
    first_sample: int,
    weight: FloatArray,
    order: IntArray,
    starts: IntArray,
    out: FloatArray,
    winners: IntArray,
) -> None:
    """Compute each unit's largest branch sum and its index, for the strip from `first_sample` on.

    `x` is (inputs, samples), and `out` and `winners` are (units, samples). Units are processed in
    pairs, to hide the latency of the additions.
    """
    for unit0 in range(np.uint64(0), np.uint64(len(weight)), np.uint64(2)):
        # An odd last unit is paired with itself. Adding a comparison avoids a branch.
        unit1 = unit0 + np.uint64(unit0 + np.uint64(1) < len(weight))
        maximum0 = maximum1 = splat_strip(np.float32(-np.inf))
        winner0 = winner1 = splat_strip(np.int32(0))
        for branch in range(len(starts) - 1):
            sum0 = sum1 = splat_strip(_ZERO)
            for index in range(np.uint64(starts[branch]), np.uint64(starts[branch + 1])):
                input0 = np.uint32(order[unit0, index])
                input1 = np.uint32(order[unit1, index])
                sum0 = sum0 + weight[unit0, input0] * load_strip(x, (input0, first_sample))
                sum1 = sum1 + weight[unit1, input1] * load_strip(x, (input1, first_sample))
            maximum0, winner0 = _update_maximum(sum0, branch, maximum0, winner0)
            maximum1, winner1 = _update_maximum(sum1, branch, maximum1, winner1)
        store(out, (unit0, first_sample), maximum0)
        store(winners, (unit0, first_sample), winner0)
        store(out, (unit1, first_sample), maximum1)
        store(winners, (unit1, first_sample), winner1)


@njit_internal(inline="always")
def _update_maximum(
    branch_sum: Vector, branch: int, maximum: Vector, winner: Vector
) -> tuple[Vector, Vector]:
    """Return `maximum` and `winner` after `branch`. A NaN propagates, as in `torch.max`."""
    is_larger = (branch_sum > maximum) | (branch_sum != branch_sum)
    return where(is_larger, branch_sum, maximum), where(is_larger, branch, winner)


@njit_internal
def _compute_tile(
    strip_inputs: FloatArray,
    weight: FloatArray,
    order: IntArray,
    starts: IntArray,
    out: FloatArray,
    winners: IntArray,
    first_sample: int,
    first_unit: int,
) -> None:
    """Fill `out` and `winners` for one strip of samples and one task's units."""
    unit_count = min(_UNITS_PER_TASK, len(weight) - first_unit)
    tile_maxima = np.empty((unit_count, STRIP_SIZE), np.float32)
    tile_winners = np.empty((unit_count, STRIP_SIZE), np.int32)
    units = slice(first_unit, first_unit + unit_count)
    compute_branch_maxima(
        strip_inputs, np.int64(0), weight[units], order[units], starts, tile_maxima, tile_winners
    )
    for lane in range(min(STRIP_SIZE, len(out) - first_sample)):
        out_row = out[first_sample + lane, first_unit:]
        winner_row = winners[first_sample + lane, first_unit:]
        for unit in range(unit_count):
            out_row[unit] = tile_maxima[unit, lane]
            winner_row[unit] = tile_winners[unit, lane]
