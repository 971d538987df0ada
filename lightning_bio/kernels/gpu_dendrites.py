"""The dendritic layer on a GPU, in Triton.

The arguments are as in the CPU's modules, `dendrites` and `dendrite_gradients`.
"""

import triton
import triton.language as tl
from torch import Tensor

FORWARD_TILE = {"tile_units": 4, "tile_synapses": 8, "tile_samples": 64}
GRADIENT_TILE = {"tile_rows": 16, "tile_terms": 8, "lane_count": 64}


def forward(
    x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, out: Tensor, winners: Tensor
) -> None:
    """Write each unit's largest branch sum to `out`, and that branch's index to `winners`."""
    batch_size, input_count = x.shape
    unit_count = len(weight)
    unit_tile_count = triton.cdiv(unit_count, FORWARD_TILE["tile_units"])
    grid = (unit_tile_count * triton.cdiv(batch_size, FORWARD_TILE["tile_samples"]),)
    # With the samples along a row, each weight scales one coalesced load.
    tensors = x.t().contiguous(), weight, order, starts, out, winners
    sizes = batch_size, input_count, unit_count, len(starts) - 1
    compute_maxima_tile[grid](*tensors, *sizes, **FORWARD_TILE)


def compute_gradient(
    grad: Tensor,
    winners: Tensor,
    branch_blocks: Tensor,
    other: Tensor,
    out: Tensor,
    is_weight_gradient: bool,
) -> None:
    """Write the weight gradient or the input gradient to `out`, by `is_weight_gradient`."""
    row_count, term_count = grad.shape
    grid = (triton.cdiv(row_count, GRADIENT_TILE["tile_rows"]) * len(branch_blocks),)
    tensors = grad, winners, branch_blocks, other, out
    sizes = row_count, term_count, other.shape[1]
    compute_gradient_tile[grid](*tensors, *sizes, is_weight_gradient, **GRADIENT_TILE)


@triton.jit
def compute_maxima_tile(
    transposed_x: tl.tensor,
    weight: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    batch_size: tl.tensor,
    input_count: tl.tensor,
    unit_count: tl.tensor,
    branch_count: tl.tensor,
    tile_units: tl.constexpr,
    tile_synapses: tl.constexpr,
    tile_samples: tl.constexpr,
) -> None:
    """Fill one tile of `out` and `winners`, of `tile_units` units and `tile_samples` samples."""
    tile = tl.program_id(0).to(tl.int64)
    unit_tile_count = tl.cdiv(unit_count, tile_units)
    unit = tile % unit_tile_count * tile_units + tl.arange(0, tile_units)[:, None]
    sample = tile // unit_tile_count * tile_samples + tl.arange(0, tile_samples)[None, :]
    maximum = tl.full((tile_units, tile_samples), float("-inf"), tl.float32)
    winner = tl.zeros((tile_units, tile_samples), tl.int32)
    for branch in range(branch_count):
        end = tl.load(starts + branch + 1)
        sums = tl.zeros((tile_units, tile_synapses, tile_samples), tl.float32)
        for start in range(tl.load(starts + branch), end, tile_synapses):
            synapse = start + tl.arange(0, tile_synapses)[None, :]
            synapse_mask = (unit < unit_count) & (synapse < end)
            source = tl.load(order + unit * input_count + synapse, synapse_mask, 0).to(tl.int64)
            weights = tl.load(weight + unit * input_count + source, synapse_mask, 0.0)
            input_mask = synapse_mask[:, :, None] & (sample < batch_size)[:, None, :]
            pointers = transposed_x + source[:, :, None] * batch_size + sample[:, None, :]
            inputs = tl.load(pointers, input_mask, 0.0)
            sums += weights[:, :, None] * inputs
        branch_sum = tl.sum(sums, 1)
        # A NaN propagates, as in `torch.max`.
        is_larger = (branch_sum > maximum) | (branch_sum != branch_sum)
        maximum = tl.where(is_larger, branch_sum, maximum)
        winner = tl.where(is_larger, branch, winner)
    out_mask = (unit < unit_count) & (sample < batch_size)
    tl.store(out + sample * unit_count + unit, maximum, out_mask)
    tl.store(winners + sample * unit_count + unit, winner, out_mask)


@triton.jit
def compute_gradient_tile(
    grad: tl.tensor,
    winners: tl.tensor,
    branch_blocks: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    term_count: tl.tensor,
    input_count: tl.tensor,
    is_weight_gradient: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_terms: tl.constexpr,
    lane_count: tl.constexpr,
) -> None:
    """Fill one tile of `out`, of `tile_rows` rows and one block of `lane_count` inputs."""
    tile = tl.program_id(0).to(tl.int64)
    row_tile_count = tl.cdiv(row_count, tile_rows)
    row = tile % row_tile_count * tile_rows + tl.arange(0, tile_rows)[:, None]
    block = tile // row_tile_count
    lane = tl.arange(0, lane_count)[None, :]
    column = block * lane_count + lane
    total = tl.zeros((tile_rows, lane_count), tl.float32)
    if is_weight_gradient:
        row_pointers = branch_blocks + (block * row_count + row) * lane_count + lane
        row_branches = tl.load(row_pointers, row < row_count, 0)
    for start in range(0, term_count, tile_terms):
        for offset in tl.static_range(tile_terms):  # unrolled, so that the loads overlap
            term = tl.cast(start + offset, tl.int64)
            # Not `& (term < term_count)`: Triton's interpreter broadcasts a scalar boolean wrongly.
            row_mask = row < tl.where(term < term_count, row_count, 0)
            grad_values = tl.load(grad + row * term_count + term, row_mask, 0.0)
            winner = tl.load(winners + row * term_count + term, row_mask, 0)
            column_mask = column < tl.where(term < term_count, input_count, 0)
            other_values = tl.load(other + term * input_count + column, column_mask, 0.0)
            if is_weight_gradient:
                is_on_winner = row_branches == winner
            else:
                term_pointers = branch_blocks + (block * term_count + term) * lane_count + lane
                is_on_winner = tl.load(term_pointers, column_mask, 0) == winner
            total = tl.where(is_on_winner, total + grad_values * other_values, total)
    tl.store(out + row * input_count + column, total, (row < row_count) & (column < input_count))
