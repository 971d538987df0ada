"""Glia RNNs and LSTMs on the CPU.

A task runs some sequences through all their time steps, so cores never synchronize and a step's
values stay in the cache. The weights multiply z = [h, x, 1], and so include the bias. Units are
padded to a multiple of `LANES`, and a matrix is stored in *panels*: (columns / LANES, rows, LANES).
"""

import numpy as np
from numba import njit, prange

from lightning_bio.kernels.launch import Kernel
from lightning_bio.kernels.simd import (
    HAS_AVX512,
    FloatArray,
    IntArray,
    Vector,
    allocate_aligned,
    define_load_and_splat,
    divide_up,
    sigmoid,
    store,
    tanh,
    where,
)

LANES = 32 if HAS_AVX512 else 16
_load, _splat = define_load_and_splat(LANES)

# Values of `cell`.
TANH, RELU, LSTM = range(3)
# Indices in `state`, in `glia_parameters` and in `saved`.
_HIDDEN, _CELL, _GLIA_LEVEL, _STEPS_SINCE_FIRING = range(4)
_STRENGTH, _GAMMA, _THETA = range(3)
_INPUT_GATE, _FORGET_GATE, _CANDIDATE, _OUTPUT_GATE, _SAVED_CELL = range(5)

_ROWS_PER_TILE = 4  # with `LANES` columns, a product has eight registers of accumulators
_ZERO = np.float32(0)


@njit
def _allocate_zeros(*shape: int) -> FloatArray:
    size = 1
    for length in shape:
        size *= length
    buffer = allocate_aligned(size)
    buffer[:] = 0
    return buffer.reshape(shape)


@njit
def _multiply_panels(a: FloatArray, panels: FloatArray, out: FloatArray, accumulate: bool) -> None:
    """Write `a @ panels` to the panels `out`, or add it to them if `accumulate`.

    The number of rows of `a` is a multiple of `_ROWS_PER_TILE`.
    """
    for panel in range(len(out)):
        b = panels[panel].ravel()
        for row in range(0, out.shape[1], _ROWS_PER_TILE):
            sum0 = sum1 = sum2 = sum3 = _splat(_ZERO)
            a0 = a[row]
            a1 = a[row + 1]
            a2 = a[row + 2]
            a3 = a[row + 3]
            for term in range(panels.shape[1]):
                b_row = _load(b, (term * LANES,))
                sum0 = sum0 + a0[term] * b_row
                sum1 = sum1 + a1[term] * b_row
                sum2 = sum2 + a2[term] * b_row
                sum3 = sum3 + a3[term] * b_row
            for offset, total in ((0, sum0), (1, sum1), (2, sum2), (3, sum3)):
                index = panel, row + offset, 0
                store(out, index, _load(out, index) + total if accumulate else total)


@njit
def _concatenate_inputs(z: FloatArray, h: FloatArray, x: FloatArray) -> None:
    """Set each row of `z` to the row of `h`, the row of `x` and a 1."""
    unit_count = h.shape[1]
    input_count = x.shape[1]
    for row in range(len(x)):
        for unit in range(0, unit_count, LANES):
            store(z, (row, unit), _load(h, (row, unit)))
        target = z[row, unit_count:]
        source = x[row]
        for index in range(input_count):
            target[index] = source[index]
        target[input_count] = 1


@Kernel
def forward(
    cell: int,
    task_count: int,
    x: FloatArray,
    lengths: IntArray,
    weights: FloatArray,
    glia_parameters: FloatArray,
    tau: float,
    state: FloatArray,
    out: FloatArray,
    saved: FloatArray,
) -> None:
    """Fill `out`, and advance `state` to the end of each sequence.

    Args:
        cell: `TANH`, `RELU` or `LSTM`.
        task_count: The number of parts into which the batch is divided.
        x: (steps, batch, inputs).
        lengths: (batch,). Later outputs of a sequence are 0.
        weights: The panels of the (z, gates * units) matrix.
        glia_parameters: (3, units), whose rows are the strength, gamma and theta.
        tau: The refractory period of a glial cell, in steps.
        state: (4, batch, units): h, c, the glia level, and the steps since each cell fired.
        out: (steps, batch, units).
        saved: (steps, batch, 5, units), the four gates and c, for an LSTM's backward pass. If it
            has only one step, it is a scratch buffer.
    """
    for task in prange(task_count):
        index = np.int64(task)
        rows = len(lengths) * index // task_count, len(lengths) * (index + 1) // task_count
        _run_forward(cell, rows, x, lengths, weights, glia_parameters, tau, state, out, saved)


@njit
def _run_forward(
    cell: int,
    row_range: tuple[int, int],
    x: FloatArray,
    lengths: IntArray,
    weights: FloatArray,
    glia_parameters: FloatArray,
    tau: float,
    state: FloatArray,
    out: FloatArray,
    saved: FloatArray,
) -> None:
    """Run `forward` on the sequences in `row_range`."""
    start, end = row_range
    padded_row_count = divide_up(end - start, _ROWS_PER_TILE) * _ROWS_PER_TILE
    block_count = out.shape[2] // LANES
    z = _allocate_zeros(padded_row_count, weights.shape[1])
    sums = _allocate_zeros(len(weights), padded_row_count, LANES)
    max_length = lengths[start:end].max()
    for t in range(len(x)):
        if t < max_length:
            _concatenate_inputs(z, state[_HIDDEN, start:end], x[t, start:end])
            _multiply_panels(z, weights, sums, False)
        for row in range(start, end):
            if t >= lengths[row]:
                out[t, row] = 0
                continue
            for block in range(block_count):
                unit = block * LANES
                local_row = row - start
                elapsed = _load(state, (_STEPS_SINCE_FIRING, row, unit)) + 1.0
                previous_h = _load(state, (_HIDDEN, row, unit))
                is_firing = (previous_h > _load(glia_parameters, (_THETA, unit))) & (elapsed > tau)
                gamma = _load(glia_parameters, (_GAMMA, unit))
                level = where(is_firing, 1.0, gamma * _load(state, (_GLIA_LEVEL, row, unit)))
                store(state, (_GLIA_LEVEL, row, unit), level)
                store(state, (_STEPS_SINCE_FIRING, row, unit), where(is_firing, 0.0, elapsed))
                response = _load(glia_parameters, (_STRENGTH, unit)) * level
                if cell == LSTM:
                    i = sigmoid(_load(sums, (block, local_row, 0)))
                    f = sigmoid(_load(sums, (block_count + block, local_row, 0)))
                    g = tanh(_load(sums, (2 * block_count + block, local_row, 0)) + response)
                    o = sigmoid(_load(sums, (3 * block_count + block, local_row, 0)))
                    c = f * _load(state, (_CELL, row, unit)) + i * g
                    store(state, (_CELL, row, unit), c)
                    for index, value in (
                        (_INPUT_GATE, i),
                        (_FORGET_GATE, f),
                        (_CANDIDATE, g),
                        (_OUTPUT_GATE, o),
                        (_SAVED_CELL, c),
                    ):
                        store(saved, (min(t, len(saved) - 1), row, index, unit), value)
                    h = o * tanh(c)
                else:
                    total = _load(sums, (block, local_row, 0)) + response
                    h = tanh(total) if cell == TANH else where(total < 0.0, 0.0, total)
                store(state, (_HIDDEN, row, unit), h)
                store(out, (t, row, unit), h)


@Kernel
def backward(
    cell: int,
    x: FloatArray,
    lengths: IntArray,
    transposed_weights: FloatArray,
    initial_state: FloatArray,
    out: FloatArray,
    saved: FloatArray,
    grad_out: FloatArray,
    grad_state: FloatArray,
    grad_x: FloatArray,
    grad_weights: FloatArray,
) -> None:
    """Backpropagate `grad_out` and `grad_state` through the steps of `forward`.

    Args:
        transposed_weights: The panels of the transposed weights. They include the columns for `x`
            only if its gradient is needed.
        initial_state: The `state` before `forward`.
        grad_state: (2, batch, units), for h and c. It holds the gradient of the final state, and is
            overwritten with that of the initial state.
        grad_x: (steps, batch, padded inputs) to fill, or empty.
        grad_weights: (tasks, *the panels' shape), partial sums to add to.
    """
    task_count = len(grad_weights)
    for task in prange(task_count):
        index = np.int64(task)
        rows = len(lengths) * index // task_count, len(lengths) * (index + 1) // task_count
        _run_backward(
            cell,
            rows,
            x,
            lengths,
            transposed_weights,
            initial_state,
            out,
            saved,
            grad_out,
            grad_state,
            grad_x,
            grad_weights[task],
        )


@njit
def _run_backward(
    cell: int,
    row_range: tuple[int, int],
    x: FloatArray,
    lengths: IntArray,
    transposed_weights: FloatArray,
    initial_state: FloatArray,
    out: FloatArray,
    saved: FloatArray,
    grad_out: FloatArray,
    grad_state: FloatArray,
    grad_x: FloatArray,
    grad_weights: FloatArray,
) -> None:
    """Run `backward` on the sequences in `row_range`."""
    start, end = row_range
    padded_row_count = divide_up(end - start, _ROWS_PER_TILE) * _ROWS_PER_TILE
    block_count = out.shape[2] // LANES
    z = _allocate_zeros(padded_row_count, grad_weights.shape[1])
    grad_z = _allocate_zeros(len(transposed_weights), padded_row_count, LANES)
    # The gradient of the gates' sums is the left operand of one product and the right operand of
    # another, so it is stored in both layouts.
    grad_rows = _allocate_zeros(padded_row_count, transposed_weights.shape[1])
    grad_panels = _allocate_zeros(len(grad_weights), padded_row_count, LANES)
    for t in range(lengths[start:end].max() - 1, -1, -1):
        previous_h = out[t - 1, start:end] if t else initial_state[_HIDDEN, start:end]
        _concatenate_inputs(z, previous_h, x[t, start:end])
        for row in range(start, end):
            local_row = row - start
            if t >= lengths[row]:
                z[local_row] = 0  # padding may hold any value, even NaN
                continue
            for block in range(block_count):
                unit = block * LANES
                grad_h = _load(grad_state, (_HIDDEN, row, unit)) + _load(grad_out, (t, row, unit))
                if cell == LSTM:
                    i = _load(saved, (t, row, _INPUT_GATE, unit))
                    f = _load(saved, (t, row, _FORGET_GATE, unit))
                    g = _load(saved, (t, row, _CANDIDATE, unit))
                    o = _load(saved, (t, row, _OUTPUT_GATE, unit))
                    tanh_c = tanh(_load(saved, (t, row, _SAVED_CELL, unit)))
                    if t:
                        previous_c = _load(saved, (t - 1, row, _SAVED_CELL, unit))
                    else:
                        previous_c = _load(initial_state, (_CELL, row, unit))
                    grad_c = _load(grad_state, (_CELL, row, unit))
                    grad_c = grad_c + grad_h * o * (1.0 - tanh_c * tanh_c)
                    store(grad_state, (_CELL, row, unit), _flush_to_zero(grad_c * f))
                    for gate, grad in (
                        (_INPUT_GATE, grad_c * g * i * (1.0 - i)),
                        (_FORGET_GATE, grad_c * previous_c * f * (1.0 - f)),
                        (_CANDIDATE, grad_c * i * (1.0 - g * g)),
                        (_OUTPUT_GATE, grad_h * tanh_c * o * (1.0 - o)),
                    ):
                        panel = gate * block_count + block
                        _store_gradient(grad_rows, grad_panels, local_row, panel, grad)
                else:
                    h = _load(out, (t, row, unit))
                    grad = grad_h * (1.0 - h * h) if cell == TANH else where(h > 0.0, grad_h, 0.0)
                    _store_gradient(grad_rows, grad_panels, local_row, block, grad)
        _multiply_panels(z.T, grad_panels, grad_weights, True)
        _multiply_panels(grad_rows, transposed_weights, grad_z, False)
        for row in range(start, end):
            if t < lengths[row]:
                for block in range(block_count):
                    grad_block = _load(grad_z, (block, row - start, 0))
                    store(grad_state, (_HIDDEN, row, block * LANES), grad_block)
                for block in range(block_count, len(grad_z)):
                    grad_block = _load(grad_z, (block, row - start, 0))
                    store(grad_x, (t, row, (block - block_count) * LANES), grad_block)


@njit(inline="always")
def _store_gradient(
    grad_rows: FloatArray, grad_panels: FloatArray, row: int, panel: int, grad: Vector
) -> None:
    grad = _flush_to_zero(grad)
    store(grad_rows, (row, panel * LANES), grad)
    store(grad_panels, (panel, row, 0), grad)


@njit(inline="always")
def _flush_to_zero(x: Vector) -> Vector:
    """Zero the tiny lanes of `x`. A vanishing gradient would become subnormal, and hence slow."""
    return where((x > -1e-30) & (x < 1e-30), 0.0, x)
