"""The training kernel's operations for `DendriticLinear` and `SparseLinear`.

A layer's `option` is its number of branches or synapses per unit. The rows after a dendritic
layer's outputs save the winning branches.
"""

import numpy as np
from numba import carray

from lightning_bio.kernels import dense
from lightning_bio.kernels.dendrite_gradients import (
    LANES,
    compute_input_gradient_block,
    compute_sparse_gradient_rows,
    compute_weight_gradient_rows,
)
from lightning_bio.kernels.dendrites import (
    STRIP_SIZE,
    compute_branch_maxima,
    load_strip,
    splat_strip,
)
from lightning_bio.kernels.launch import njit_internal
from lightning_bio.kernels.simd import (
    FloatArray,
    IntArray,
    divide_up,
    erase_layout,
    store,
    transpose_rows,
)
from lightning_bio.kernels.training import (
    SCRATCH_ROWS,
    BundleRecord,
    LayerRecord,
    UpdateRecord,
    cast_to_pointer,
    get_core_range,
    get_grads,
    get_lr_factors,
    get_values,
    update_parameter,
    wrap_floats,
)
from lightning_bio.kernels.unitwise import sum_products, sum_row

_SAMPLE_BLOCK_SIZE = 16


def forward(layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int) -> None:
    """Compute the outputs and winners of the units of `layer` that belong to `core`."""
    start, end = get_core_range(layer.unit_count, dense.UNIT_BLOCK_SIZE, bundle, core)
    order, starts = _get_wiring(layer)
    weights = dense.get_weights(layer)[start:end]
    winners = _get_winners(layer, bundle)[start:]
    x = get_values(bundle, layer.input_row)
    out = get_values(bundle, layer.output_row + start)
    for sample in range(0, bundle.batch_size, STRIP_SIZE):
        compute_branch_maxima(x, sample, weights, order[start:end], starts, out, winners)
    dense.add_bias(layer, bundle, start, end)


def compute_input_gradient(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the gradient of the inputs of `layer` that belong to `core`.

    Those inputs are also copied to the batch scratch, for `update_parameters`.
    """
    start, end = get_core_range(layer.input_count, LANES, bundle, core)
    batch_size = bundle.batch_size
    scratch = dense.get_batch_scratch(bundle)
    grad = get_grads(bundle, layer.output_row)[: layer.unit_count, :batch_size]
    winners = _get_winners(layer, bundle)[:, :batch_size]
    for first_input in range(start, end, LANES):
        block = _get_branch_blocks(layer)[first_input // LANES]
        compute_input_gradient_block(
            grad.T, winners.T, block, layer.option, dense.get_weights(layer), first_input, scratch
        )
    samples = dense.get_index_range(bundle, np.int64(0), batch_size)
    out = get_grads(bundle, layer.input_row + start)
    transpose_rows(scratch[:, start:], samples, end - start, erase_layout(out))
    dense.transpose_inputs_to_scratch(layer, bundle, start, end)


def update_parameters(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Update the units of `layer` that belong to `core`. The batch scratch must hold its inputs."""
    start, end = get_core_range(layer.unit_count, dense.UNIT_BLOCK_SIZE, bundle, core)
    grad = get_grads(bundle, layer.output_row)
    winners = _get_winners(layer, bundle)
    grad_weight = dense.get_core_scratch(bundle, core)
    batch_size = bundle.batch_size
    for chunk_start in range(start, end, SCRATCH_ROWS):
        chunk_end = min(chunk_start + SCRATCH_ROWS, end)
        compute_weight_gradient_rows(
            grad[chunk_start:chunk_end, :batch_size],
            winners[chunk_start:chunk_end, :batch_size],
            _get_branch_blocks(layer)[:, chunk_start:chunk_end],
            layer.option,
            dense.get_batch_scratch(bundle),
            grad_weight,
            layer.input_count,
        )
        dense.update_units(layer, bundle, update, grad_weight, chunk_start, chunk_end)


def compute_input_gradient_by_terms(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the input gradient of a `layer` with many branches, for the samples of `core`."""
    start, end = get_core_range(bundle.batch_size, _SAMPLE_BLOCK_SIZE, bundle, core)
    order, starts = _get_wiring(layer)
    grad = get_grads(bundle, layer.output_row)[: layer.unit_count]
    winners = _get_winners(layer, bundle)
    weights = erase_layout(dense.get_weights(layer))
    out = get_grads(bundle, layer.input_row)
    for first_sample in range(start, end, _SAMPLE_BLOCK_SIZE):
        samples = slice(first_sample, min(first_sample + _SAMPLE_BLOCK_SIZE, end))
        compute_sparse_gradient_rows(
            grad[:, samples].T,
            winners[:, samples].T,
            order,
            starts,
            weights,
            out[:, samples].T,
            np.bool_(False),
        )


def update_parameters_by_terms(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Update the units that belong to `core`, of a `layer` with many branches."""
    start, end = get_core_range(layer.unit_count, dense.UNIT_BLOCK_SIZE, bundle, core)
    order, starts = _get_wiring(layer)
    winners = _get_winners(layer, bundle)
    batch_size = bundle.batch_size
    x = erase_layout(get_values(bundle, layer.input_row).T)
    grad = get_grads(bundle, layer.output_row)
    grad_weight = dense.get_core_scratch(bundle, core)
    for unit in range(start, end):
        rows = slice(unit, unit + 1)
        compute_sparse_gradient_rows(
            grad[rows, :batch_size],
            winners[rows, :batch_size],
            order[rows],
            starts,
            x,
            erase_layout(grad_weight),
            np.bool_(True),
        )
        dense.update_units(layer, bundle, update, grad_weight, unit, unit + 1)


@njit_internal
def _get_wiring(layer: LayerRecord) -> tuple[IntArray, IntArray]:
    """Return the arrays `order` and `starts` of `layer`, as `dendrites` describes them."""
    shape = layer.unit_count, layer.input_count
    order = carray(cast_to_pointer(layer.buffers[0]), shape, np.int32)
    starts = carray(cast_to_pointer(layer.buffers[1]), layer.option + 1, np.int32)
    return order, starts


@njit_internal
def _get_branch_blocks(layer: LayerRecord) -> IntArray:
    shape = divide_up(layer.input_count, LANES), layer.unit_count, LANES
    return carray(cast_to_pointer(layer.buffers[2]), shape, np.uint8)


@njit_internal
def _get_winners(layer: LayerRecord, bundle: BundleRecord) -> IntArray:
    address = bundle.workspace + 4 * (layer.output_row + layer.unit_count) * bundle.row_stride
    return carray(cast_to_pointer(address), (layer.unit_count, bundle.row_stride), np.int32)


def run_sparse_linear_forward(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the outputs of `layer`, a `SparseLinear`."""
    x = get_values(bundle, layer.input_row)
    out = get_values(bundle, layer.output_row)
    batch_size = bundle.batch_size
    weights, sources = _get_synapses(layer)
    bias = wrap_floats(layer.bias[0], layer.unit_count)
    for unit in range(layer.unit_count):
        for sample in range(0, batch_size, STRIP_SIZE):
            total = splat_strip(bias[unit])
            for synapse in range(layer.option):
                inputs = load_strip(x, (sources[unit, synapse], sample))
                total = total + weights[unit, synapse] * inputs
            store(out, (unit, sample), total)


def run_sparse_linear_backward(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Update `layer`, a `SparseLinear`, and compute its input gradient unless it is first."""
    grad = get_grads(bundle, layer.output_row)
    grad_x = get_grads(bundle, layer.input_row)
    batch_size = bundle.batch_size
    x = get_values(bundle, layer.input_row)
    lr_factors = get_lr_factors(layer, bundle)
    weights, sources = _get_synapses(layer)
    gradients = np.empty(layer.option, np.float32)
    needs_grad_x = layer.input_row != 0
    if needs_grad_x:
        for row in range(layer.input_count):
            for sample in range(0, batch_size, STRIP_SIZE):
                store(grad_x, (row, sample), splat_strip(np.float32(0)))
    for unit in range(layer.unit_count):
        for synapse in range(layer.option):
            source = sources[unit, synapse]
            gradients[synapse] = sum_products(grad[unit], x[source], batch_size)
            if needs_grad_x:
                for sample in range(0, batch_size, STRIP_SIZE):
                    term = weights[unit, synapse] * load_strip(grad, (unit, sample))
                    store(grad_x, (source, sample), load_strip(grad_x, (source, sample)) + term)
        update_parameter(layer.weight, unit * layer.option, gradients, lr_factors[unit], update)
        gradients[0] = sum_row(grad[unit], batch_size)
        update_parameter(layer.bias, unit, gradients[:1], lr_factors[unit], update)


@njit_internal
def _get_synapses(layer: LayerRecord) -> tuple[FloatArray, IntArray]:
    """Return the weight and the input index of each synapse of `layer`, (units, synapses)."""
    shape = layer.unit_count, layer.option
    weights = carray(cast_to_pointer(layer.weight[0]), shape, np.float32)
    sources = carray(cast_to_pointer(layer.buffers[0]), shape, np.uint32)
    return weights, sources
