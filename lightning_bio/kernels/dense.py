"""The training kernel's operations for gathering a batch and for dense layers.

A weight is updated as soon as its gradient is computed, while both are in the cache.
"""

import numpy as np
from numba import carray

from lightning_bio.kernels.launch import njit_internal
from lightning_bio.kernels.simd import (
    HAS_AVX512,
    TILE_SIZE,
    FloatArray,
    IntArray,
    allocate_aligned,
    count_trailing_zeros,
    define_load_and_splat,
    divide_up,
    erase_layout,
    multiply_matrices,
    pack_bits,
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
    get_sample_indices,
    get_values,
    update_parameter,
    wrap_floats,
    wrap_integers,
    wrap_matrix,
)
from lightning_bio.kernels.unitwise import sum_row

# Cores divide a layer in blocks of these sizes. `multiply_matrices` computes six rows at a time.
UNIT_BLOCK_SIZE = 6
_INPUT_BLOCK_SIZE = 64


def gather_batch(layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int) -> None:
    """Copy the current batch to the first workspace rows of `bundle`, as (inputs, batch)."""
    x = erase_layout(wrap_matrix(bundle.x, bundle.sample_count, bundle.input_count))
    out = erase_layout(get_values(bundle, layer.input_row))
    transpose_rows(x, get_sample_indices(bundle), bundle.input_count, out)


def gather_batch_to_scratch(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Copy the current batch to the batch scratch of `bundle`, for a first layer's update."""
    sample_indices = get_sample_indices(bundle)
    out = get_batch_scratch(bundle)
    for sample in range(bundle.batch_size):
        address = bundle.x + 4 * sample_indices[sample] * bundle.input_count
        x = wrap_floats(address, bundle.input_count)
        for column in range(bundle.input_count):
            out[sample, column] = x[column]


def forward(layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int) -> None:
    """Compute the outputs of the units of `layer` that belong to `core`."""
    start, end = get_core_range(layer.unit_count, UNIT_BLOCK_SIZE, bundle, core)
    weights = get_weights(layer)[start:end, : layer.input_count]
    x = get_values(bundle, layer.input_row)
    multiply_matrices(weights, x, get_values(bundle, layer.output_row + start), bundle.batch_size)
    add_bias(layer, bundle, start, end)


def compute_input_gradient(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute the gradient of the inputs of `layer` that belong to `core`.

    Those inputs are also copied to the batch scratch, for `update_parameters`.
    """
    start, end = get_core_range(layer.input_count, _INPUT_BLOCK_SIZE, bundle, core)
    grad = get_grads(bundle, layer.output_row)
    out = get_grads(bundle, layer.input_row + start)
    multiply_matrices(get_weights(layer)[:, start:end].T, grad, out, bundle.batch_size)
    transpose_inputs_to_scratch(layer, bundle, start, end)


def update_parameters(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Update the units of `layer` that belong to `core`. The batch scratch must hold its inputs."""
    start, end = get_core_range(layer.unit_count, UNIT_BLOCK_SIZE, bundle, core)
    grad = get_grads(bundle, layer.output_row)
    grad_weight = get_core_scratch(bundle, core)
    for chunk_start in range(start, end, SCRATCH_ROWS):
        chunk_end = min(chunk_start + SCRATCH_ROWS, end)
        chunk_grad = grad[chunk_start:chunk_end, : bundle.batch_size]
        multiply_matrices(chunk_grad, get_batch_scratch(bundle), grad_weight, layer.input_count)
        update_units(layer, bundle, update, grad_weight, chunk_start, chunk_end)


@njit_internal
def get_weights(layer: LayerRecord) -> FloatArray:
    """Return the weights of `layer`, (units, weight stride)."""
    return wrap_matrix(layer.weight[0], layer.unit_count, layer.weight_stride)


@njit_internal
def get_batch_scratch(bundle: BundleRecord) -> FloatArray:
    """Return the buffer of `bundle` for a layer's input, (batch, padded inputs)."""
    return wrap_matrix(bundle.scratch, bundle.batch_size, bundle.scratch_width)


@njit_internal
def get_core_scratch(bundle: BundleRecord, core: int) -> FloatArray:
    """Return the buffer of `core` for weight gradients, (SCRATCH_ROWS, padded inputs)."""
    address = bundle.scratch + 4 * (bundle.batch_size + core * SCRATCH_ROWS) * bundle.scratch_width
    return wrap_matrix(address, SCRATCH_ROWS, bundle.scratch_width)


@njit_internal
def get_index_range(bundle: BundleRecord, start: int, end: int) -> IntArray:
    """Return the integers from `start` up to `end`, with no allocation."""
    return wrap_integers(bundle.arange + 8 * start, end - start)


@njit_internal
def add_bias(layer: LayerRecord, bundle: BundleRecord, start: int, end: int) -> None:
    """Add the bias of `layer` to the outputs of its units from `start` up to `end`."""
    bias = wrap_floats(layer.bias[0], layer.unit_count)
    out = get_values(bundle, layer.output_row)
    for unit in range(start, end):
        unit_bias = bias[unit]
        for sample in range(bundle.batch_size):
            out[unit, sample] += unit_bias


@njit_internal
def transpose_inputs_to_scratch(
    layer: LayerRecord, bundle: BundleRecord, start: int, end: int
) -> None:
    """Copy the inputs of `layer` from `start` up to `end` to the batch scratch, in whole tiles."""
    x = erase_layout(get_values(bundle, layer.input_row))
    out = get_batch_scratch(bundle)[:, start:]
    rows = get_index_range(bundle, start, divide_up(end, TILE_SIZE) * TILE_SIZE)
    transpose_rows(x, rows, bundle.batch_size, out)


@njit_internal
def update_units(
    layer: LayerRecord,
    bundle: BundleRecord,
    update: UpdateRecord,
    grad_weight: FloatArray,
    start: int,
    end: int,
) -> None:
    """Update the weights and biases of the units from `start` up to `end`.

    Row 0 of `grad_weight` is the gradient for unit `start`, and is overwritten.
    """
    lr_factors = get_lr_factors(layer, bundle)
    for unit in range(start, end):
        row = grad_weight[unit - start][: layer.input_count]
        update_parameter(layer.weight, unit * layer.weight_stride, row, lr_factors[unit], update)
    _update_biases(layer, bundle, update, grad_weight[0], start, end)


@njit_internal
def _update_biases(
    layer: LayerRecord,
    bundle: BundleRecord,
    update: UpdateRecord,
    scratch: FloatArray,
    start: int,
    end: int,
) -> None:
    grad = get_grads(bundle, layer.output_row)
    lr_factors = get_lr_factors(layer, bundle)
    grad_bias = scratch[:1]
    for unit in range(start, end):
        grad_bias[0] = sum_row(grad[unit], bundle.batch_size)
        update_parameter(layer.bias, unit, grad_bias, lr_factors[unit], update)


# A first dense layer on sparse inputs, such as pixels, one-hot columns and bags of words.
#
# The batch is compressed by groups of four adjacent inputs, which in an image tend to be 0
# together. A group has an *entry* for each sample in which it is not all 0: the sample's index and
# the four values. The nonzero terms are summed in the dense product's order, so the results are
# identical.

INPUT_GROUP_SIZE = 4
UNIT_LANES = 2 * TILE_SIZE if HAS_AVX512 else TILE_SIZE
"""The number of units in a vector."""
_load, _splat = define_load_and_splat(UNIT_LANES)
_SAMPLE_LANES = 64
_load_samples, _ = define_load_and_splat(_SAMPLE_LANES)
_INPUTS_PER_CHUNK = 17 * TILE_SIZE  # rows a power of two apart would evict each other from cache
_ZERO = np.float32(0)
_ONE = np.uint64(1)


def compress_batch(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Fill the entries of `bundle` from its first workspace rows, which end on a whole group."""
    group_starts, entry_samples, entry_values = _get_entries(bundle)
    x = get_values(bundle, layer.input_row)
    entry = np.uint64(0)
    for group in range(len(group_starts) - 1):
        group_starts[group] = entry
        first_input = np.uint64(INPUT_GROUP_SIZE * group)
        for first_sample in range(0, bundle.batch_size, _SAMPLE_LANES):
            nonzero_bits = np.uint64(0)
            for offset in range(INPUT_GROUP_SIZE):
                inputs = _load_samples(x, (INPUT_GROUP_SIZE * group + offset, first_sample))
                nonzero_bits |= pack_bits(inputs != 0.0)
            while nonzero_bits:
                sample = np.uint64(first_sample) + count_trailing_zeros(nonzero_bits)
                entry_samples[entry] = sample
                for offset in range(np.uint64(INPUT_GROUP_SIZE)):
                    entry_values[entry, offset] = x[first_input + offset, sample]
                entry = entry + _ONE
                nonzero_bits = nonzero_bits & (nonzero_bits - _ONE)  # clears the lowest set bit
    group_starts[-1] = entry


def compress_bags_of_words(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Fill the entries of `bundle` from the tokens of its batch, by a counting sort.

    A token counts once per sample, and token 0 is padding. Booleans are used as numbers to avoid
    unpredictable branches.
    """
    group_starts, entry_samples, entry_values = _get_entries(bundle)
    sample_indices = get_sample_indices(bundle)
    tokens = carray(cast_to_pointer(bundle.x), bundle.token_count, np.uint32)
    offsets = wrap_integers(bundle.offsets, bundle.sample_count + 1)
    # The last sample with a token in each group: sample + 1 in the first pass, then -1 - sample.
    last_samples = np.zeros(len(group_starts), np.int64)
    entry_counts = np.zeros(len(group_starts), np.uint32)
    for sample in range(bundle.batch_size):
        row = sample_indices[sample]
        for token in tokens[offsets[row] : offsets[row + 1]]:
            group = token // np.uint32(INPUT_GROUP_SIZE)
            entry_counts[group] += last_samples[group] != sample + 1
            last_samples[group] = sample + 1
    end = 0
    for group in range(len(group_starts)):
        end = end + entry_counts[group]
        group_starts[group] = end
    for entry in range(end):
        for offset in range(INPUT_GROUP_SIZE):
            entry_values[entry, offset] = 0
    # Filling each group from its end moves its element of `group_starts` back to its start.
    for sample in range(bundle.batch_size - 1, -1, -1):
        row = sample_indices[sample]
        for token in tokens[offsets[row] : offsets[row + 1]]:
            group = token // np.uint32(INPUT_GROUP_SIZE)
            group_starts[group] -= last_samples[group] != -1 - sample
            entry_samples[group_starts[group]] = sample
            last_samples[group] = -1 - sample
            entry_values[group_starts[group], token % np.uint32(INPUT_GROUP_SIZE)] = token != 0


def run_forward_on_entries(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute what `forward` does, from the entries of `bundle`."""
    group_starts, entry_samples, x = _get_entries(bundle)
    weights = get_weights(layer)
    sums = _allocate_zero_vectors(bundle.batch_size)
    weight_tile = _allocate_zero_vectors(np.int64(TILE_SIZE))  # (inputs, units)
    samples = get_index_range(bundle, np.int64(0), bundle.batch_size)
    start, end = get_core_range(layer.unit_count, np.int64(UNIT_LANES), bundle, core)
    for first_unit in range(start, end, UNIT_LANES):
        units = get_index_range(bundle, first_unit, min(first_unit + UNIT_LANES, end))
        _clear_vectors(sums)
        for first_input in range(0, layer.input_count, TILE_SIZE):
            width = min(TILE_SIZE, layer.input_count - first_input)
            if width < TILE_SIZE:
                _clear_vectors(weight_tile)
            transpose_rows(weights[:, first_input:], units, width, erase_layout(weight_tile))
            for offset in range(0, width, INPUT_GROUP_SIZE):
                w0 = _load(weight_tile, (offset, 0))
                w1 = _load(weight_tile, (offset + 1, 0))
                w2 = _load(weight_tile, (offset + 2, 0))
                w3 = _load(weight_tile, (offset + 3, 0))
                group = np.uint64((first_input + offset) // INPUT_GROUP_SIZE)
                first_entry = np.uint64(group_starts[group])
                for entry in range(first_entry, np.uint64(group_starts[group + _ONE])):
                    index = entry_samples[entry], 0
                    total = _load(sums, index) + x[entry, 0] * w0 + x[entry, 1] * w1
                    store(sums, index, total + x[entry, 2] * w2 + x[entry, 3] * w3)
        out = erase_layout(get_values(bundle, layer.output_row + first_unit))
        transpose_rows(erase_layout(sums), samples, len(units), out)
    add_bias(layer, bundle, start, end)


def update_parameters_on_entries(
    layer: LayerRecord, bundle: BundleRecord, update: UpdateRecord, core: int
) -> None:
    """Compute what `update_parameters` does, from the entries of `bundle`."""
    group_starts, entry_samples, x = _get_entries(bundle)
    lr_factors = get_lr_factors(layer, bundle)
    grad = _allocate_zero_vectors(bundle.batch_size)  # (batch, units)
    grad_tile = _allocate_zero_vectors(np.int64(TILE_SIZE))  # (inputs, units)
    buffer = allocate_aligned(UNIT_LANES * _INPUTS_PER_CHUNK)
    grad_weight = buffer.reshape(UNIT_LANES, _INPUTS_PER_CHUNK)
    tile_rows = get_index_range(bundle, np.int64(0), np.int64(TILE_SIZE))
    start, end = get_core_range(layer.unit_count, np.int64(UNIT_LANES), bundle, core)
    for first_unit in range(start, end, UNIT_LANES):
        units = get_index_range(bundle, first_unit, min(first_unit + UNIT_LANES, end))
        layer_grad = erase_layout(get_grads(bundle, layer.output_row))
        transpose_rows(layer_grad, units, bundle.batch_size, erase_layout(grad))
        for chunk_start in range(0, layer.input_count, _INPUTS_PER_CHUNK):
            chunk_size = min(_INPUTS_PER_CHUNK, layer.input_count - chunk_start)
            for first_input in range(chunk_start, chunk_start + chunk_size, TILE_SIZE):
                width = min(TILE_SIZE, layer.input_count - first_input)
                for offset in range(0, width, INPUT_GROUP_SIZE):
                    sum0 = sum1 = sum2 = sum3 = _splat(_ZERO)
                    group = np.uint64((first_input + offset) // INPUT_GROUP_SIZE)
                    first_entry = np.uint64(group_starts[group])
                    for entry in range(first_entry, np.uint64(group_starts[group + _ONE])):
                        sample_grad = _load(grad, (entry_samples[entry], 0))
                        sum0 = sum0 + x[entry, 0] * sample_grad
                        sum1 = sum1 + x[entry, 1] * sample_grad
                        sum2 = sum2 + x[entry, 2] * sample_grad
                        sum3 = sum3 + x[entry, 3] * sample_grad
                    store(grad_tile, (offset, 0), sum0)
                    store(grad_tile, (offset + 1, 0), sum1)
                    store(grad_tile, (offset + 2, 0), sum2)
                    store(grad_tile, (offset + 3, 0), sum3)
                out = grad_weight[:, first_input - chunk_start :]
                transpose_rows(erase_layout(grad_tile), tile_rows, np.int64(UNIT_LANES), out)
            for unit in units:
                row = grad_weight[unit - first_unit][:chunk_size]
                first_weight = unit * layer.weight_stride + chunk_start
                update_parameter(layer.weight, first_weight, row, lr_factors[unit], update)
    _update_biases(layer, bundle, update, grad_weight[0], start, end)


@njit_internal(inline="always")
def _get_entries(bundle: BundleRecord) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the compressed batch of `bundle`.

    Returns:
        The index of each group's first entry, (groups + 1,), each entry's sample, (entries,), and
        each entry's values, (entries, INPUT_GROUP_SIZE).
    """
    group_count = divide_up(bundle.input_count, INPUT_GROUP_SIZE)
    capacity = bundle.max_entry_count
    samples_address = bundle.entries + 4 * (group_count + 1)
    values_address = samples_address + 4 * capacity
    return (
        carray(cast_to_pointer(bundle.entries), group_count + 1, np.uint32),
        carray(cast_to_pointer(samples_address), capacity, np.uint32),
        carray(cast_to_pointer(values_address), (capacity, INPUT_GROUP_SIZE), np.float32),
    )


@njit_internal
def _allocate_zero_vectors(count: int) -> FloatArray:
    """Return `count` vectors of zeros. An uninitialized lane could be subnormal, and hence slow."""
    vectors = allocate_aligned(count * UNIT_LANES).reshape(count, UNIT_LANES)
    _clear_vectors(vectors)
    return vectors


@njit_internal
def _clear_vectors(vectors: FloatArray) -> None:
    for row in range(len(vectors)):
        store(vectors, (row, 0), _splat(_ZERO))
