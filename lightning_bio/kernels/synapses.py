"""Products of sigmoid synapses on the CPU, computed as sums of logarithms.

`weight` and `threshold` are (branches, inputs, synapses per input). `x` is (inputs, samples), with
the samples padded to a multiple of `LANES`.
"""

import math

import numpy as np
from numba import carray, njit, prange

from lightning_bio.kernels.launch import Kernel, njit_internal
from lightning_bio.kernels.simd import (
    FloatArray,
    Vector,
    define_load_and_splat,
    divide_up,
    exp2_negative,
    exp_negative,
    log,
    store,
    where,
)
from lightning_bio.kernels.training import (
    BundleRecord,
    LayerRecord,
    UpdateRecord,
    cast_to_pointer,
    get_grads,
    get_lr_factors,
    get_values,
    update_parameter,
    wrap_floats,
)

LANES = 32
_load, _splat = define_load_and_splat(LANES)

# Each factor is in [1/2, 1], so a product of this many cannot underflow.
_FACTORS_PER_LOG = 120
_BRANCHES_PER_TASK = 32


@Kernel
def compute_log_products(
    weight: FloatArray, threshold: FloatArray, steepness: float, x: FloatArray, out: FloatArray
) -> None:
    """Write the logarithm of each branch's product to `out`, (branches, samples).

    out[m, n] = sum over i and s of log(2 sigmoid(k (w[m, i, s] x[i, n] - theta[m, i, s]))), where
    k is `steepness`.
    """
    task_count = divide_up(len(out), _BRANCHES_PER_TASK)
    for task in prange(task_count):
        first_branch = np.int64(task) * _BRANCHES_PER_TASK
        end_branch = min(first_branch + _BRANCHES_PER_TASK, np.int64(len(out)))
        for branch in range(first_branch, end_branch):
            for sample in range(0, out.shape[1], LANES):
                log_product = _compute_log_product(weight, threshold, branch, steepness, x, sample)
                store(out, (branch, sample), log_product)


@Kernel
def compute_gradients(
    weight: FloatArray,
    threshold: FloatArray,
    steepness: float,
    x: FloatArray,
    grad: FloatArray,
    out: FloatArray,
) -> None:
    """Write the gradients of `weight` and `threshold` to `out`, (branches, 2, inputs * synapses).

    `grad` is the gradient of the output of `compute_log_products`.
    """
    for branch in prange(len(grad)):
        _compute_branch_gradients(
            weight[branch], threshold[branch], steepness, x, grad[branch], x.shape[1], out[branch]
        )


@njit_internal
def _compute_branch_gradients(
    weight: FloatArray,
    threshold: FloatArray,
    steepness: float,
    x: FloatArray,
    grad: FloatArray,
    sample_count: int,
    out: FloatArray,
) -> None:
    """Write one branch's gradient of `weight` to `out[0]`, and of `threshold` to `out[1]`."""
    base2_steepness = np.float32(steepness / math.log(2))
    partial_sums = np.empty((2, LANES), np.float32)
    for index in range(len(x)):
        for synapse in range(weight.shape[1]):
            w = weight[index, synapse]
            theta = threshold[index, synapse]
            grad_weight = grad_threshold = _splat(np.float32(0))
            for sample in range(0, sample_count, LANES):
                inputs = _load(x, (index, sample))
                u = (inputs * w - theta) * base2_steepness
                exponential = exp2_negative(where(u > 0.0, u, 0.0 - u))
                # The derivative of log sigmoid(u) is sigmoid(-u).
                derivative = where(u > 0.0, exponential, 1.0) / (exponential + 1.0)
                grad_u = derivative * _load(grad, (sample,))
                grad_weight = grad_weight + grad_u * inputs
                grad_threshold = grad_threshold - grad_u
            store(partial_sums, (0, 0), grad_weight)
            store(partial_sums, (1, 0), grad_threshold)
            for row in range(2):
                total = _sum_lanes(partial_sums[row])
                out[row, index * weight.shape[1] + synapse] = steepness * total


@njit_internal(fastmath={"reassoc"})
def _sum_lanes(lanes: FloatArray) -> np.float32:
    total = np.float32(0)
    for lane in range(LANES):
        total += lanes[lane]
    return total


@Kernel
def sum_firing_errors(
    weight: FloatArray,
    threshold: FloatArray,
    steepness: float,
    smoothing: float,
    x: FloatArray,
    signed_weights: FloatArray,
    out: FloatArray,
) -> None:
    """Write the weighted error count of each particle, a single-branch neuron, to `out`.

    No margin is stored. The branches of all particles are concatenated in `weight` and `threshold`.

    Args:
        smoothing: If not 0, the sign of a margin m is replaced by m / (|m| + smoothing).
        signed_weights: (rows, samples). Each is a sample's weight, negated if the neuron should not
            fire for it, or 0 for padding. Swarm s uses row `s % rows`.
        out: (swarms, particles).
    """
    for task in prange(out.size):
        neuron = np.int64(task)
        swarm, particle = divmod(neuron, out.shape[1])
        branch_count = len(weight) // out.size
        targets = signed_weights[swarm % len(signed_weights)]
        start = neuron * branch_count
        out[swarm, particle] = _sum_neuron_errors(
            weight, threshold, start, start + branch_count, steepness, smoothing, x, targets
        )


@njit
def _sum_neuron_errors(
    weight: FloatArray,
    threshold: FloatArray,
    first_branch: int,
    end_branch: int,
    steepness: float,
    smoothing: float,
    x: FloatArray,
    signed_weights: FloatArray,
) -> float:
    """Return the error count of the neuron with the branches `first_branch` to `end_branch`."""
    total = _splat(np.float32(0))
    for sample in range(0, len(signed_weights), LANES):
        margin = _splat(np.float32(-np.inf))
        for branch in range(first_branch, end_branch):
            log_product = _compute_log_product(weight, threshold, branch, steepness, x, sample)
            margin = where(log_product > margin, log_product, margin)
        sign = where(margin > 0.0, _splat(np.float32(1)), -1.0)
        target = _load(signed_weights, (sample,))
        prediction = margin / (margin * sign + smoothing) if smoothing else sign
        total = total + (where(target < 0.0, 0.0 - target, target) - target * prediction)
    lanes = np.empty(LANES, np.float32)
    store(lanes, (0,), total)
    return float(lanes.sum()) / 2


@njit(inline="always")
def _compute_log_product(
    weight: FloatArray,
    threshold: FloatArray,
    branch: int,
    steepness: float,
    x: FloatArray,
    first_sample: int,
) -> Vector:
    """Return the log product of `branch` for the `LANES` samples from `first_sample` on."""
    # 2 sigmoid(u) = exp(min(u, 0)) / ((1 + exp(-|u|)) / 2), so many synapses share one logarithm.
    base2_steepness = np.float32(steepness / math.log(2))
    inputs_per_log = _FACTORS_PER_LOG // weight.shape[2]
    total = _splat(np.float32(0))
    for start in range(0, len(x), inputs_per_log):
        log2_numerator = _splat(np.float32(0))
        denominator = _splat(np.float32(1))
        for index in range(start, min(start + inputs_per_log, len(x))):
            inputs = _load(x, (index, first_sample))
            for synapse in range(weight.shape[2]):
                w = weight[branch, index, synapse]
                u = (inputs * w - threshold[branch, index, synapse]) * base2_steepness
                negative_part = where(u > 0.0, 0.0, u)
                log2_numerator = log2_numerator + negative_part
                denominator = denominator * (exp2_negative(u - 2.0 * negative_part) * 0.5 + 0.5)
        total = total + log2_numerator * math.log(2) - log(denominator)
    return total


def run_neurons_forward(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the logits of `layer`, classical dendritic neurons, in the training kernel.

    The rows after the logits save each branch's product, and then the scaled inputs.
    """
    x = get_values(bundle, layer.input_row)
    out = get_values(bundle, layer.output_row)
    batch_size = bundle.batch_size
    weight, threshold, first_logit = _get_neuron_parameters(layer)
    input_count = layer.input_count
    branch_count = layer.option
    steepness = layer.constant
    input_minimum = wrap_floats(layer.buffers[0], input_count)
    input_range = wrap_floats(layer.buffers[1], input_count)
    products = out[layer.unit_count :]
    scaled_x = out[layer.unit_count + len(weight) :][:input_count]
    for index in range(input_count):
        for sample in range(batch_size):
            scaled_x[index, sample] = (x[index, sample] - input_minimum[index]) / input_range[index]
    for neuron in range(len(weight) // branch_count):
        for sample in range(0, batch_size, LANES):
            total = _splat(np.float32(0))
            for branch in range(neuron * branch_count, (neuron + 1) * branch_count):
                log_product = _compute_log_product(
                    weight, threshold, branch, steepness, scaled_x, sample
                )
                product = exp_negative(input_count * math.log(2) - log_product)
                store(products, (branch, sample), product)
                total = total + product
            store(out, (first_logit + neuron, sample), (total - 0.5) * steepness)


def run_neurons_backward(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Update the weights and thresholds of `layer`, after `run_neurons_forward`."""
    saved = get_values(bundle, layer.output_row)
    grad = get_grads(bundle, layer.output_row)
    batch_size = bundle.batch_size
    lr_factor = get_lr_factors(layer, bundle)[0]
    weight, threshold, first_logit = _get_neuron_parameters(layer)
    input_count = layer.input_count
    steepness = layer.constant
    products = saved[layer.unit_count :]
    log_product_grads = grad[layer.unit_count :]
    scaled_x = products[len(weight) :][:input_count]
    gradients = np.empty((2, input_count), np.float32)
    for branch in range(len(weight)):
        logit_grad = grad[first_logit + branch // layer.option]
        log_grad = log_product_grads[branch]
        for sample in range(batch_size):  # the padding after the batch stays 0
            log_grad[sample] = steepness * logit_grad[sample] * products[branch, sample]
        _compute_branch_gradients(
            weight[branch], threshold[branch], steepness, scaled_x, log_grad, batch_size, gradients
        )
        update_parameter(layer.weight, branch * input_count, gradients[0], lr_factor, update)
        update_parameter(layer.bias, branch * input_count, gradients[1], lr_factor, update)


@njit_internal
def _get_neuron_parameters(layer: LayerRecord) -> tuple[FloatArray, FloatArray, int]:
    """Return the weights and thresholds of `layer`, and the index of its first neuron's logit.

    With two classes there is one neuron, and the other class's logit is 0.
    """
    is_binary = layer.unit_count == 2
    first_logit = 1 if is_binary and not layer.momentum else 0
    neuron_count = 1 if is_binary else layer.unit_count
    shape = neuron_count * layer.option, layer.input_count, 1
    weight = carray(cast_to_pointer(layer.weight[0]), shape, np.float32)
    threshold = carray(cast_to_pointer(layer.bias[0]), shape, np.float32)
    return weight, threshold, first_logit
