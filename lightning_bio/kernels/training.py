"""The training kernel, which runs whole training steps of chains of layers on the CPU.

A step is a list of calls, each to an *operation* with a layer: gathering the batch, the forward and
backward passes, and the optimizer's update. `train.engines.program` builds that list. It describes
tensors by NumPy records that hold their addresses, so the kernel updates them in place. Each
operation is compiled separately when a network first needs it, and is called by its address.

A *bundle* is a set of members that read the same samples. One core runs a bundle through all steps.
For a large network the cores share each matrix product instead, which gives the same results.

A bundle's *workspace* is a float32 matrix of activations, (rows, samples), with one row for each
input and unit. A matrix of their gradients follows it.

At a *pause* the kernel returns, so that torch can run a layer. The next call resumes from there.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
from llvmlite import ir
from numba import carray, prange, types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context, Signature
from numba.extending import intrinsic
from numpy.typing import NDArray

from lightning_bio.kernels.launch import Kernel, compile_cfunc, njit_internal
from lightning_bio.kernels.simd import FloatArray, IntArray, IRValues, Lowering, divide_up

# Values of a layer's `kind`.
DENSE = 0
DENDRITES = 1
BATCH_NORM = 2
LAYER_NORM = 3
ACTIVATION = 4
GLIA = 5
GAIN = 6
NEURONS = 7
DROPOUT = 8
SPARSE = 9
# A layer that runs in torch is a SEND for each member, a pause, and a RECEIVE for each member.
SEND = 10
RECEIVE = 11
CROSS_ENTROPY = 12
SQUARED_ERROR = 13

# Values of `option` for the kinds ACTIVATION and GLIA.
IDENTITY, SIGMOID, TANH, RELU, GELU, SILU, LEAKY_RELU = range(7)

LAYER_DTYPE = np.dtype(
    [
        ("kind", np.int64),
        ("input_count", np.int64),
        ("unit_count", np.int64),
        # The first workspace rows of the layer's input and output. A first layer's input is row 0.
        # Values that are saved for the backward pass follow the output.
        ("input_row", np.int64),
        ("output_row", np.int64),
        # The addresses of a parameter and of up to two of its optimizer state tensors.
        ("weight", np.int64, 3),
        ("bias", np.int64, 3),
        ("weight_stride", np.int64),
        ("buffers", np.int64, 4),  # addresses
        # The activation function, the number of branches or synapses, or a loss's row in `totals`.
        ("option", np.int64),
        # The gain, the steepness, a leaky ReLU's negative slope, or a normalization's epsilon.
        ("constant", np.float32),
        # BatchNorm's momentum. For one neuron and two classes, 1 if it fires for class 0.
        ("momentum", np.float32),
    ]
)

BUNDLE_DTYPE = np.dtype(
    [
        # The range of the calls that make up one step.
        ("first_call", np.int64),
        ("end_call", np.int64),
        ("completed_call_count", np.int64),  # over all steps
        ("step", np.int64),
        ("batch_size", np.int64),
        ("feed", np.int64),  # the index of the samples that it reads, in `Batches.feeds`
        # The addresses of the sample indices and labels of all steps.
        ("sample_indices", np.int64),
        ("labels", np.int64),
        ("labels_per_step", np.int64),
        # The address and shape of the inputs.
        ("x", np.int64),
        ("sample_count", np.int64),
        ("input_count", np.int64),
        # For bags of words `x` holds tokens, and `offsets` is the address of each sample's start.
        ("offsets", np.int64),
        ("token_count", np.int64),
        # The address and capacity of a buffer for a batch's nonzero inputs.
        ("entries", np.int64),
        ("max_entry_count", np.int64),
        # The address and shape of the workspace.
        ("workspace", np.int64),
        ("row_count", np.int64),
        ("row_stride", np.int64),
        ("lr_factors", np.int64),  # the address of a learning rate factor for each workspace row
        # The address and width of the task's totals, (members, totals).
        ("totals", np.int64),
        ("totals_per_member", np.int64),
        # The address and width of a matrix with a row per sample, then SCRATCH_ROWS per core.
        ("scratch", np.int64),
        ("scratch_width", np.int64),
        ("arange", np.int64),  # the address of the integers 0, 1, 2, …
        ("core_count", np.int64),  # the number of cores that share each product
    ]
)
SCRATCH_ROWS = 24

# A call to a compiled operation, on all of a bundle's cores if `is_shared`. Address 0 is a pause.
CALL_DTYPE = np.dtype([("address", np.int64), ("is_shared", np.int64)])

# Values of an update's `rule`.
ADAM, SGD, MOMENTUM = range(3)

# The constants of one optimizer step.
UPDATE_DTYPE = np.dtype(
    [
        ("rule", np.int32),
        ("step_size", np.float32),  # the learning rate; for Adam, divided by 1 - beta1 ** step
        ("decay", np.float32),  # the learning rate times the decoupled weight decay
        ("l2", np.float32),  # the weight decay that is added to the gradient
        # For ADAM.
        ("rms_correction", np.float32),  # (1 - beta2 ** step) ** -0.5
        ("eps", np.float32),
        ("one_minus_beta1", np.float32),
        ("one_minus_beta2", np.float32),
        # For MOMENTUM. The step is a weighted sum of the gradient and the velocity.
        ("momentum", np.float32),
        ("one_minus_dampening", np.float32),
        ("grad_factor", np.float32),
        ("velocity_factor", np.float32),
    ]
)

# Records of the dtypes above. Numba exposes their fields as attributes.
LayerRecord = np.record
BundleRecord = np.record
UpdateRecord = np.record
RecordArray = NDArray[np.void]

OperationFunction = Callable[[LayerRecord, BundleRecord, UpdateRecord, int], None]
"""An operation's arguments are its layer, its bundle, the step's update and its core's index."""

_OPERATION_SIGNATURE = types.void(
    *map(numba.from_dtype, (LAYER_DTYPE, BUNDLE_DTYPE, UPDATE_DTYPE)), types.int64
)
_ZERO = np.float32(0)
# Where an input is always 0, Adam's first moment would decay to subnormal numbers, which are slow.
_MIN_MOMENT = np.float32(1e-30)


@cache
def compile_operation(operation: OperationFunction) -> CFunc:
    """Compile `operation`, or load it from the cache. The result has its `address`."""
    return compile_cfunc(operation, _OPERATION_SIGNATURE)


@intrinsic
def _call_operation(
    _: Context,
    address: types.Integer,
    layer: types.Record,
    bundle: types.Record,
    update: types.Record,
    core: types.Integer,
) -> Lowering:
    """Call the compiled operation at `address` with the remaining arguments."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return types.void(types.int64, *_OPERATION_SIGNATURE.args), generate_code


@intrinsic
def cast_to_pointer(_: Context, address: types.Integer) -> Lowering:
    """Return the integer `address` as a void pointer, for `carray`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: IRValues
    ) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate_code


@njit_internal
def wrap_floats(address: int, count: int) -> FloatArray:
    """Return the memory at `address` as `count` float32 values."""
    return carray(cast_to_pointer(address), count, np.float32)


@njit_internal
def wrap_integers(address: int, count: int) -> IntArray:
    """Return the memory at `address` as `count` int64 values."""
    return carray(cast_to_pointer(address), count, np.int64)


@njit_internal
def wrap_matrix(address: int, row_count: int, column_count: int) -> FloatArray:
    """Return the memory at `address` as a float32 matrix, (`row_count`, `column_count`)."""
    return carray(cast_to_pointer(address), (row_count, column_count), np.float32)


@njit_internal
def get_values(bundle: BundleRecord, first_row: int) -> FloatArray:
    """Return the activations of `bundle` from `first_row` on, (rows, padded batch)."""
    address = bundle.workspace + 4 * first_row * bundle.row_stride
    return wrap_matrix(address, bundle.row_count - first_row, bundle.row_stride)


@njit_internal
def get_grads(bundle: BundleRecord, first_row: int) -> FloatArray:
    """Return the gradients of the activations of `bundle`, from `first_row` on."""
    address = bundle.workspace + 4 * (bundle.row_count + first_row) * bundle.row_stride
    return wrap_matrix(address, bundle.row_count - first_row, bundle.row_stride)


@njit_internal
def get_lr_factors(layer: LayerRecord, bundle: BundleRecord) -> FloatArray:
    """Return the learning rate factor of each unit of `layer`."""
    return wrap_floats(bundle.lr_factors + 4 * layer.output_row, layer.unit_count)


@njit_internal
def get_sample_indices(bundle: BundleRecord) -> IntArray:
    """Return the indices of the samples in the current batch of `bundle`."""
    address = bundle.sample_indices + 8 * bundle.step * bundle.batch_size
    return wrap_integers(address, bundle.batch_size)


@njit_internal
def get_core_range(count: int, block_size: int, bundle: BundleRecord, core: int) -> tuple[int, int]:
    """Return the start and end of the part of `range(count)` for `core`, in whole blocks."""
    block_count = divide_up(count, block_size)
    start = block_count * core // bundle.core_count * block_size
    end = block_count * (core + 1) // bundle.core_count * block_size
    return start, end if end < count else count


@njit_internal(fastmath={"contract"})
def update_parameter(
    addresses: IntArray, offset: int, grad: FloatArray, lr_factor: np.float32, update: UpdateRecord
) -> None:
    """Apply one optimizer step to consecutive elements of a parameter.

    Args:
        addresses: A layer's `weight` or `bias` field.
        offset: The flat index of the first element.
        grad: The gradient of the elements to update.
        lr_factor: The factor of their member on the learning rate.
        update: The constants of this step.
    """
    weights = wrap_floats(addresses[0] + 4 * offset, len(grad))
    first_moments = wrap_floats(addresses[1] + 4 * offset, len(grad))
    step_size = lr_factor * update.step_size
    l2 = update.l2
    if update.rule == ADAM:
        second_moments = wrap_floats(addresses[2] + 4 * offset, len(grad))
        decay_factor = np.float32(1) - lr_factor * update.decay
        rms_correction = update.rms_correction
        eps = update.eps
        one_minus_beta1 = update.one_minus_beta1
        one_minus_beta2 = update.one_minus_beta2
        for index in range(len(grad)):
            weight = weights[index]
            mean = first_moments[index]
            mean_square = second_moments[index]
            gradient = grad[index] + l2 * weight
            mean += (gradient - mean) * one_minus_beta1
            mean = _ZERO if abs(mean) < _MIN_MOMENT else mean
            mean_square += (gradient * gradient - mean_square) * one_minus_beta2
            first_moments[index] = mean
            second_moments[index] = mean_square
            denominator = np.sqrt(mean_square) * rms_correction + eps
            weights[index] = weight * decay_factor - step_size * mean / denominator
    elif update.rule == SGD:
        for index in range(len(grad)):
            weights[index] -= step_size * (grad[index] + l2 * weights[index])
    else:
        momentum = update.momentum
        one_minus_dampening = update.one_minus_dampening
        grad_factor = update.grad_factor
        velocity_factor = update.velocity_factor
        for index in range(len(grad)):
            gradient = grad[index] + l2 * weights[index]
            velocity = momentum * first_moments[index] + one_minus_dampening * gradient
            first_moments[index] = velocity
            weights[index] -= step_size * (grad_factor * gradient + velocity_factor * velocity)


@Kernel
def train_bundles(
    bundles: RecordArray,
    core_starts: IntArray,
    calls: RecordArray,
    layers: RecordArray,
    updates: RecordArray,
) -> None:
    """Run `bundles` in parallel, to their next pause or through one step for each of `updates`.

    Core n runs `bundles[core_starts[n] : core_starts[n + 1]]`. `layers` has the argument for each
    of `calls`.
    """
    for core in prange(len(core_starts) - 1):
        for index in range(core_starts[core], core_starts[core + 1]):
            _train_bundle_serially(bundles, index, calls, layers, updates)


def _train_bundle(
    bundles: RecordArray, index: int, calls: RecordArray, layers: RecordArray, updates: RecordArray
) -> None:
    """Run `bundles[index]` to its next pause, or through one step for each of `updates`."""
    bundle = bundles[index]
    calls_per_step = bundle.end_call - bundle.first_call
    if not bundle.completed_call_count:
        # Vector loads read past the end of the batch, so that padding must be initialized.
        workspace = wrap_floats(bundle.workspace, 2 * bundle.row_count * bundle.row_stride)
        for element in range(len(workspace)):
            workspace[element] = 0
    for position in range(bundle.completed_call_count, calls_per_step * len(updates)):
        step = position // calls_per_step
        call = bundle.first_call + position % calls_per_step
        address = calls[call].address
        bundle.step = step
        bundle.completed_call_count = position + 1
        if not address:
            break
        if calls[call].is_shared:
            for core in prange(bundle.core_count):
                _call_operation(address, layers[call], bundles[index], updates[step], core)
        else:
            _call_operation(address, layers[call], bundle, updates[step], 0)


_train_bundle_serially = njit_internal(_train_bundle)
train_bundle_on_all_cores = Kernel(_train_bundle)
"""Run one bundle, whose cores share each matrix product."""
