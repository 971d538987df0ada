"""The training kernel's operations for activations, glia, normalization, dropout and losses.

They work on rows of the workspace, (units, samples).
"""

import math
from functools import cache

import numpy as np
import torch
from numba import carray, prange
from numpy.typing import NDArray

from lightning_bio.internals import get_mersenne_twister_views
from lightning_bio.kernels.glia import (
    compute_next_level,
    compute_response,
    compute_silent_level,
    is_firing,
)
from lightning_bio.kernels.launch import Kernel, njit_internal
from lightning_bio.kernels.simd import (
    FloatArray,
    IntArray,
    Vector,
    define_load_and_splat,
    exp_negative,
    log,
    store,
    tanh,
    where,
)
from lightning_bio.kernels.training import (
    BATCH_NORM,
    GELU,
    LEAKY_RELU,
    RELU,
    SIGMOID,
    SILU,
    TANH,
    BundleRecord,
    LayerRecord,
    UpdateRecord,
    cast_to_pointer,
    get_grads,
    get_lr_factors,
    get_values,
    update_parameter,
    wrap_floats,
    wrap_matrix,
)

LANES = 16
_load, _splat = define_load_and_splat(LANES)
_ZERO = np.float32(0)
_ONE = np.float32(1)
# Reassociation lets sums be vectorized. Unlike full fast math, it still propagates NaN.
_njit_reassociating = njit_internal(fastmath={"reassoc", "contract"})


def apply_activation(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the outputs of `layer`, whose `option` is an activation function."""
    z = get_values(bundle, layer.input_row)
    y = get_values(bundle, layer.output_row)
    batch_size = bundle.batch_size
    function = layer.option
    negative_slope = layer.constant
    for unit in range(layer.unit_count):
        for sample in range(0, batch_size, LANES):
            value = _load(z, (unit, sample))
            if function == SIGMOID:
                value = _compute_sigmoid(value)
            elif function == SILU:
                value = _compute_sigmoid(value) * value
            elif function == TANH:
                value = tanh(value)
            elif function == RELU:
                value = where(value < 0.0, 0.0, value)
            elif function == LEAKY_RELU:
                value = where(value < 0.0, value * negative_slope, value)
            elif function == GELU:
                value = value * _compute_normal_cdf_and_pdf(value)[0]
            store(y, (unit, sample), value)


def compute_activation_gradient(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the input gradient of `layer`, after `apply_activation`."""
    z = get_values(bundle, layer.input_row)
    y = get_values(bundle, layer.output_row)
    grad_y = get_grads(bundle, layer.output_row)
    grad_z = get_grads(bundle, layer.input_row)
    batch_size = bundle.batch_size
    function = layer.option
    negative_slope = layer.constant
    for unit in range(layer.unit_count):
        for sample in range(0, batch_size, LANES):
            output = _load(y, (unit, sample))
            grad = _load(grad_y, (unit, sample))
            if function == SIGMOID:
                grad = grad * output * (1.0 - output)
            elif function == TANH:
                grad = grad * (1.0 - output * output)
            elif function == RELU:
                grad = where(output > 0.0, grad, 0.0)
            elif function == LEAKY_RELU:  # `negative_slope` >= 0, so the output has the sign of z
                grad = where(output > 0.0, grad, grad * negative_slope)
            elif function == SILU:
                gate = _compute_sigmoid(_load(z, (unit, sample)))
                grad = grad * (gate + output * (1.0 - gate))
            elif function == GELU:
                cdf, pdf = _compute_normal_cdf_and_pdf(_load(z, (unit, sample)))
                grad = grad * (cdf + _load(z, (unit, sample)) * pdf)
            store(grad_z, (unit, sample), grad)


@njit_internal
def _compute_sigmoid(z: Vector) -> Vector:
    """Return the sigmoid of `z`. Unlike `simd.sigmoid`, it has a small relative error near 0."""
    exponential = exp_negative(where(z > 0.0, z, 0.0 - z))
    return where(z > 0.0, 1.0, exponential) / (exponential + 1.0)


@njit_internal
def _compute_normal_cdf_and_pdf(z: Vector) -> tuple[Vector, Vector]:
    """Return the standard normal distribution function and density at `z`.

    The first is within 1e-7, by Abramowitz and Stegun's formula 26.2.17.
    """
    pdf = exp_negative(z * z * 0.5) * (2 * math.pi) ** -0.5
    t = 1.0 / (where(z > 0.0, z, 0.0 - z) * 0.2316419 + 1.0)
    series = (((t * 1.330274429 - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t
    tail = (series + 0.319381530) * t * pdf
    return where(z > 0.0, 1.0 - tail, tail), pdf


def add_glial_response(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Set the outputs of `layer` to its inputs plus the glial response, and update its levels.

    The output rows must hold the activations that trigger the glia.
    """
    base = get_values(bundle, layer.input_row)
    _add_response(layer, base, get_values(bundle, layer.output_row), bundle.batch_size)


@_njit_reassociating
def _add_response(layer: LayerRecord, base: FloatArray, out: FloatArray, batch_size: int) -> None:
    unit_count = layer.unit_count
    strength = wrap_floats(layer.buffers[0], unit_count)
    gamma = wrap_floats(layer.buffers[1], unit_count)
    theta = wrap_floats(layer.buffers[2], unit_count)
    level = wrap_floats(layer.buffers[3], unit_count)
    for unit in range(unit_count):
        silent_level = compute_silent_level(gamma[unit], level[unit])
        unit_theta = theta[unit]
        unit_strength = strength[unit]
        firing_count = _ZERO
        for sample in range(batch_size):
            y = out[unit, sample]
            response = compute_response(y, unit_theta, silent_level, unit_strength)
            out[unit, sample] = base[unit, sample] + response
            firing_count += _ONE if is_firing(y, unit_theta) else _ZERO
        level[unit] = compute_next_level(silent_level, firing_count / np.float32(batch_size))


def run_norm_forward(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the outputs of `layer`, a LayerNorm or a BatchNorm in training mode.

    The rows after the outputs save the standardized inputs, and then the inverse standard
    deviations: in column 0 for BatchNorm, and in row 0 for LayerNorm. One scratch row follows.
    """
    x = get_values(bundle, layer.input_row)
    out = get_values(bundle, layer.output_row)
    batch_size = bundle.batch_size
    unit_count = layer.unit_count
    eps = layer.constant
    x_hat = out[unit_count:]
    inverse_std = out[2 * unit_count :]
    _subtract_mean(layer, x, x_hat, inverse_std[unit_count], batch_size)
    if layer.kind == BATCH_NORM:
        running_mean = wrap_floats(layer.buffers[0], unit_count)
        running_var = wrap_floats(layer.buffers[1], unit_count)
        for unit in range(unit_count):
            square_sum = sum_products(x_hat[unit], x_hat[unit], batch_size)
            mean = x[unit, 0] - x_hat[unit, 0]
            unbiased_var = square_sum / (batch_size - 1)
            running_mean[unit] += layer.momentum * (mean - running_mean[unit])
            running_var[unit] += layer.momentum * (unbiased_var - running_var[unit])
            inverse_std[unit, 0] = 1 / math.sqrt(square_sum / batch_size + eps)
    else:
        _compute_mean_products(x_hat, x_hat, inverse_std[0], unit_count, batch_size)
        for sample in range(batch_size):
            inverse_std[0, sample] = _ONE / np.sqrt(inverse_std[0, sample] + eps)
    _divide_by_std(layer, x_hat, inverse_std, batch_size)
    weight = wrap_floats(layer.weight[0], unit_count)
    bias = wrap_floats(layer.bias[0], unit_count)
    for unit in range(unit_count):
        unit_weight = weight[unit]
        unit_bias = bias[unit]
        for sample in range(batch_size):
            out[unit, sample] = x_hat[unit, sample] * unit_weight + unit_bias


def run_norm_backward(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Update `layer` and compute its input gradient, after `run_norm_forward`."""
    grad = get_grads(bundle, layer.output_row)
    grad_x = get_grads(bundle, layer.input_row)
    batch_size = bundle.batch_size
    saved = get_values(bundle, layer.output_row)
    lr_factors = get_lr_factors(layer, bundle)
    unit_count = layer.unit_count
    x_hat = saved[unit_count:]
    inverse_std = saved[2 * unit_count :]
    weight = wrap_floats(layer.weight[0], unit_count)
    scratch = inverse_std[unit_count]
    for unit in range(unit_count):
        scratch[0] = sum_products(grad[unit], x_hat[unit], batch_size)
        scratch[1] = sum_row(grad[unit], batch_size)
        _scale_row(weight[unit], grad[unit], batch_size)
        update_parameter(layer.weight, unit, scratch[:1], lr_factors[unit], update)
        update_parameter(layer.bias, unit, scratch[1:2], lr_factors[unit], update)
    _subtract_mean(layer, grad, grad_x, scratch, batch_size)
    if layer.kind == BATCH_NORM:
        for unit in range(unit_count):
            projection = sum_products(grad[unit], x_hat[unit], batch_size) / np.float32(batch_size)
            for sample in range(batch_size):
                grad_x[unit, sample] -= projection * x_hat[unit, sample]
    else:
        _compute_mean_products(grad, x_hat, scratch, unit_count, batch_size)
        for unit in range(unit_count):
            for sample in range(batch_size):
                grad_x[unit, sample] -= scratch[sample] * x_hat[unit, sample]
    _divide_by_std(layer, grad_x, inverse_std, batch_size)


@_njit_reassociating
def sum_row(row: FloatArray, count: int) -> np.float32:
    """Return the sum of the first `count` elements of `row`."""
    total = _ZERO
    for index in range(count):
        total += row[index]
    return total


@_njit_reassociating
def sum_products(a: FloatArray, b: FloatArray, count: int) -> np.float32:
    """Return the dot product of the first `count` elements of `a` and `b`."""
    total = _ZERO
    for index in range(count):
        total += a[index] * b[index]
    return total


@_njit_reassociating
def _subtract_mean(
    layer: LayerRecord, x: FloatArray, out: FloatArray, scratch: FloatArray, batch_size: int
) -> None:
    """Write `x` minus its mean to `out`: per unit for BatchNorm, and per sample for LayerNorm."""
    if layer.kind == BATCH_NORM:
        for unit in range(layer.unit_count):
            mean = sum_row(x[unit], batch_size) / np.float32(batch_size)
            for sample in range(batch_size):
                out[unit, sample] = x[unit, sample] - mean
        return
    for sample in range(batch_size):
        scratch[sample] = 0
    for unit in range(layer.unit_count):
        for sample in range(batch_size):
            scratch[sample] += x[unit, sample]
    inverse_count = _ONE / np.float32(layer.unit_count)
    for unit in range(layer.unit_count):
        for sample in range(batch_size):
            out[unit, sample] = x[unit, sample] - scratch[sample] * inverse_count


@_njit_reassociating
def _divide_by_std(
    layer: LayerRecord, x: FloatArray, inverse_std: FloatArray, batch_size: int
) -> None:
    """Multiply `x` in place by `inverse_std`, which is laid out as `run_norm_forward` saves it."""
    for unit in range(layer.unit_count):
        if layer.kind == BATCH_NORM:
            _scale_row(inverse_std[unit, 0], x[unit], batch_size)
        else:
            for sample in range(batch_size):
                x[unit, sample] *= inverse_std[0, sample]


@_njit_reassociating
def _scale_row(factor: np.float32, row: FloatArray, batch_size: int) -> None:
    for sample in range(batch_size):
        row[sample] *= factor


@_njit_reassociating
def _compute_mean_products(
    a: FloatArray, b: FloatArray, out: FloatArray, unit_count: int, batch_size: int
) -> None:
    """Write the mean of `a * b` over the units to `out`, (samples,)."""
    for sample in range(batch_size):
        out[sample] = 0
    inverse_count = _ONE / np.float32(unit_count)
    for unit in range(unit_count):
        for sample in range(batch_size):
            out[sample] += a[unit, sample] * b[unit, sample] * inverse_count


def apply_gain(layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int) -> None:
    """Set the outputs of `layer` to its inputs times its `constant`."""
    x = get_values(bundle, layer.input_row)
    _copy_scaled(layer, bundle, x, get_values(bundle, layer.output_row), layer.constant)


def compute_gain_gradient(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Set the input gradient of `layer` to its output gradient times its `constant`."""
    grad = get_grads(bundle, layer.output_row)
    _copy_scaled(layer, bundle, grad, get_grads(bundle, layer.input_row), layer.constant)


def send_input(layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int) -> None:
    """Copy the input of `layer` to the tensor from which torch reads it."""
    x = get_values(bundle, layer.input_row)
    _copy_scaled(layer, bundle, x, _get_torch_buffer(layer, bundle, 0), _ONE)


def receive_input_gradient(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Copy the input gradient of `layer` from the tensor to which torch wrote it."""
    grad = _get_torch_buffer(layer, bundle, 1)
    _copy_scaled(layer, bundle, grad, get_grads(bundle, layer.input_row), _ONE)


def receive_output(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Copy the output of `layer` from the tensor to which torch wrote it."""
    y = _get_torch_buffer(layer, bundle, 0)
    _copy_scaled(layer, bundle, y, get_values(bundle, layer.output_row), _ONE)


def send_output_gradient(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Copy the output gradient of `layer` to the tensor from which torch reads it."""
    grad = get_grads(bundle, layer.output_row)
    _copy_scaled(layer, bundle, grad, _get_torch_buffer(layer, bundle, 1), _ONE)


@njit_internal
def _get_torch_buffer(layer: LayerRecord, bundle: BundleRecord, index: int) -> FloatArray:
    """Return a member's rows of the values (`index` 0) or gradients (1) shared with torch."""
    return wrap_matrix(layer.buffers[index], layer.unit_count, bundle.batch_size)


@njit_internal
def _copy_scaled(
    layer: LayerRecord, bundle: BundleRecord, x: FloatArray, out: FloatArray, factor: np.float32
) -> None:
    for unit in range(layer.unit_count):
        for sample in range(bundle.batch_size):
            out[unit, sample] = factor * x[unit, sample]


# Dropout, with exactly the masks that torch would draw from each member's generator.
#
# On the CPU torch takes two words of its Mersenne Twister (MT19937) per element, and keeps the
# element if their low 53 bits, as a fraction, are below 1 − p. torch generates one word at a time,
# whereas this code generates all 624 words of a state in vectorized loops.

_STATE_SIZE = 624
_TWIST_OFFSET = 397
_u32 = np.uint32


def compute_keep_threshold(p: float) -> int:
    """Return the 53-bit integer below which a draw keeps its element, for the dropout rate `p`."""
    return math.ceil((1 - p) * 2**53)


@Kernel
def draw_masks(
    words_left: IntArray,
    next_indices: IntArray,
    states: IntArray,
    mask_table: IntArray,
    member_starts: IntArray,
    step_count: int,
    batch_size: int,
) -> None:
    """Draw the dropout masks of `step_count` steps, and advance each member's generator.

    Args:
        words_left: (members, 1), a view of the generators' states, as the next two are.
        next_indices: (members, 1).
        states: (members, 624).
        mask_table: A row for each dropout layer: its number of units, its keep threshold, and the
            address of its masks, which are (steps, units, batch) bytes.
        member_starts: Member n has the rows `member_starts[n] : member_starts[n + 1]`.
    """
    for member in prange(len(member_starts) - 1):
        member_table = mask_table[member_starts[member] : member_starts[member + 1]]
        if len(member_table):
            unused_before = np.int64(words_left[member, 0]) - 1
            unused_count = _draw_member_masks(
                states[member], unused_before, member_table, step_count, batch_size
            )
            words_left[member, 0] = unused_count + 1
            next_indices[member, 0] = _STATE_SIZE - unused_count


@cache
def matches_torch_rng() -> bool:
    """Return whether `draw_masks` agrees with this build of torch. If not, torch runs dropout."""
    generator = torch.Generator().manual_seed(1)
    mask = np.empty((20, 30), np.uint8)
    # With two rows the views have the same layout as in training, so that Numba compiles once.
    states = generator.get_state().repeat(2, 1)
    mask_table = np.array([[20, compute_keep_threshold(0.3), mask.ctypes.data]])
    draw_masks(*get_mersenne_twister_views(states), mask_table, np.arange(2), 1, 30)
    expected = torch.empty(30, 20).bernoulli_(0.7, generator=generator)
    return bool((mask == expected.numpy().T).all()) and states[0].equal(generator.get_state())


def apply_dropout(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the outputs of `layer`, with this step's mask from `draw_masks`."""
    x = get_values(bundle, layer.input_row)
    _apply_mask(layer, bundle, x, get_values(bundle, layer.output_row))


def compute_dropout_gradient(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the input gradient of `layer`, with the mask of `apply_dropout`."""
    grad = get_grads(bundle, layer.output_row)
    _apply_mask(layer, bundle, grad, get_grads(bundle, layer.input_row))


@njit_internal
def _apply_mask(layer: LayerRecord, bundle: BundleRecord, x: FloatArray, out: FloatArray) -> None:
    batch_size = bundle.batch_size
    scale = layer.constant
    address = layer.buffers[0] + bundle.step * layer.unit_count * batch_size
    mask = carray(cast_to_pointer(address), (layer.unit_count, batch_size), np.uint8)
    for unit in range(layer.unit_count):
        for sample in range(batch_size):
            out[unit, sample] = x[unit, sample] * (np.float32(mask[unit, sample]) * scale)


@njit_internal
def _draw_member_masks(
    torch_state: IntArray, unused_count: int, mask_table: IntArray, step_count: int, batch_size: int
) -> int:
    """Draw the masks in `mask_table` from `torch_state`, whose last `unused_count` words are new.

    Returns:
        The number of unused words in the advanced state.
    """
    state = np.empty(_STATE_SIZE, _u32)
    for index in range(_STATE_SIZE):
        state[index] = torch_state[index]
    max_size = 0
    for row in mask_table:
        max_size = max(max_size, row[0] * batch_size)
    words = np.empty(2 * max_size + 2 * _STATE_SIZE, _u32)
    flat_mask = np.empty(max_size, np.uint8)
    _temper_words(state[_STATE_SIZE - unused_count :], words)
    for step in range(step_count):
        for row in mask_table:
            unit_count = row[0]
            threshold = row[1]
            size = unit_count * batch_size
            while unused_count < 2 * size:
                _twist_state(state)
                _temper_words(state, words[unused_count:])
                unused_count += _STATE_SIZE
            _compare_to_threshold(words, threshold, flat_mask[:size])
            out = carray(cast_to_pointer(row[2] + step * size), (unit_count, batch_size), np.uint8)
            torch_mask = flat_mask[:size].reshape(batch_size, unit_count)
            for unit in range(unit_count):
                for sample in range(batch_size):
                    out[unit, sample] = torch_mask[sample, unit]
            unused_count -= 2 * size
            for index in range(unused_count):
                words[index] = words[2 * size + index]
    for index in range(_STATE_SIZE):
        torch_state[index] = state[index]
    return unused_count


@njit_internal
def _compare_to_threshold(words: IntArray, threshold: int, out: NDArray[np.uint8]) -> None:
    """Set each element of `out` to whether 53 bits of two `words` are below `threshold`."""
    for index in range(len(out)):
        high = np.int64(words[2 * index] & _u32(2**21 - 1))
        low = np.int64(words[2 * index + 1])
        out[index] = (high << 32 | low) < threshold


@njit_internal
def _twist_state(state: IntArray) -> None:
    """Advance `state` to the Mersenne Twister's next 624 words."""
    for index in range(_STATE_SIZE - _TWIST_OFFSET):
        state[index] = _twist_word(state[index], state[index + 1], state[index + _TWIST_OFFSET])
    for index in range(_STATE_SIZE - _TWIST_OFFSET, _STATE_SIZE - 1):
        offset_word = state[index + _TWIST_OFFSET - _STATE_SIZE]
        state[index] = _twist_word(state[index], state[index + 1], offset_word)
    state[_STATE_SIZE - 1] = _twist_word(state[_STATE_SIZE - 1], state[0], state[_TWIST_OFFSET - 1])


@njit_internal
def _twist_word(word: np.uint32, next_word: np.uint32, offset_word: np.uint32) -> np.uint32:
    bits = _u32(word & _u32(0x80000000) | next_word & _u32(0x7FFFFFFF))
    # Multiplying by the lowest bit avoids a branch.
    return _u32(offset_word ^ _u32(bits >> _u32(1)) ^ _u32((bits & _u32(1)) * _u32(0x9908B0DF)))


@njit_internal
def _temper_words(state: IntArray, out: IntArray) -> None:
    """Write the Mersenne Twister's output for each word of `state` to `out`."""
    for index in range(len(state)):
        word = _u32(state[index] ^ state[index] >> _u32(11))
        word = _u32(word ^ word << _u32(7) & _u32(0x9D2C5680))
        word = _u32(word ^ word << _u32(15) & _u32(0xEFC60000))
        out[index] = word ^ word >> _u32(18)


def compute_cross_entropy(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the gradient of the mean cross-entropy of the inputs of `layer`, which are logits.

    This adds the summed loss, the number of correct predictions, the batch size and the summed
    class weights to the member's totals. Two gradient rows after the logits are scratch.
    """
    logits = get_values(bundle, layer.input_row)
    grad = get_grads(bundle, layer.input_row)
    batch_size = bundle.batch_size
    labels, totals = _get_labels_and_totals(layer, bundle)
    class_count = layer.unit_count
    loss_row = class_count
    prediction_row = class_count + 1
    for sample in range(0, batch_size, LANES):
        label = _load(labels, (sample,))
        max_logit = _load(logits, (0, sample))
        prediction = exp_sum = label_gap = _splat(_ZERO)
        for index in range(1, class_count):
            logit = _load(logits, (index, sample))
            is_larger = (logit > max_logit) | (logit != logit)  # a NaN propagates
            max_logit = where(is_larger, logit, max_logit)
            prediction = where(is_larger, index, prediction)
        for index in range(class_count):
            gap = max_logit - _load(logits, (index, sample))
            store(grad, (index, sample), exp_negative(gap))
            exp_sum = exp_sum + _load(grad, (index, sample))
            label_gap = where(label != index, label_gap, gap)
        for index in range(class_count):
            probability = _load(grad, (index, sample)) / exp_sum
            logit_grad = where(label != index, probability, probability - 1.0)
            store(grad, (index, sample), logit_grad / batch_size)
        store(grad, (loss_row, sample), log(exp_sum) + label_gap)
        store(grad, (prediction_row, sample), where(max_logit != max_logit, -1.0, prediction))
    is_weighted = layer.buffers[0] != 0
    class_weights = wrap_floats(layer.buffers[0], class_count)
    loss_sum = 0.0
    correct_count = 0
    weight_sum = 0.0
    for sample in range(batch_size):
        weight = float(class_weights[np.int64(labels[sample])]) if is_weighted else 1.0
        loss_sum = loss_sum + weight * grad[loss_row, sample]
        weight_sum = weight_sum + weight
        # Adding a boolean avoids a branch.
        correct_count += grad[prediction_row, sample] == labels[sample]
    if is_weighted:
        for sample in range(batch_size):
            factor = np.float32(class_weights[np.int64(labels[sample])] * batch_size / weight_sum)
            for index in range(class_count):
                grad[index, sample] *= factor
    totals[0] += loss_sum
    totals[1] += correct_count
    totals[2] += batch_size
    totals[3] += weight_sum


def compute_squared_error(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the gradient of the mean squared error of the inputs of `layer`.

    Targets are standardized first. This adds the summed loss and the batch size to the totals.
    """
    predictions = get_values(bundle, layer.input_row)
    grad = get_grads(bundle, layer.input_row)
    batch_size = bundle.batch_size
    targets, totals = _get_labels_and_totals(layer, bundle)
    target_count = layer.unit_count
    mean = wrap_floats(layer.buffers[0], target_count)
    std = wrap_floats(layer.buffers[1], target_count)
    target_stride = len(targets) // target_count
    grad_scale = np.float32(2 / (target_count * batch_size))
    loss_sum = 0.0
    for index in range(target_count):
        for sample in range(batch_size):
            target = (targets[index * target_stride + sample] - mean[index]) / std[index]
            error = predictions[index, sample] - target
            loss_sum += error * error
            grad[index, sample] = grad_scale * error
    totals[0] += loss_sum / target_count
    totals[1] += batch_size


@njit_internal
def _get_labels_and_totals(
    layer: LayerRecord, bundle: BundleRecord
) -> tuple[FloatArray, NDArray[np.float64]]:
    """Return this step's labels, flattened (targets, padded batch), and the totals of `layer`."""
    label_count = bundle.labels_per_step
    labels = wrap_floats(bundle.labels + 4 * bundle.step * label_count, label_count)
    totals_address = bundle.totals + 8 * layer.option * bundle.totals_per_member
    return labels, carray(cast_to_pointer(totals_address), bundle.totals_per_member, np.float64)
