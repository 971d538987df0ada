"""The dendritic layer (Wu et al., 2018; Liu, Li and Ge, 2019).

Three integer tables describe which inputs are on which branch:

    order    (units, inputs)  a permutation of the inputs for each unit
    starts   (branches + 1,)  the index in that permutation at which each branch starts
    blocks   each input's branch, in the kernels' layout (see `pack_branch_blocks`)
"""

import math
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear, pad

from lightning_bio.errors import check_range
from lightning_bio.kernels import dendrite_gradients, dendrites
from lightning_bio.kernels.dendrite_gradients import LANES, SPARSE_GRADIENT_MIN_BRANCHES
from lightning_bio.nn import dispatch
from lightning_bio.nn.dispatch import is_fast_gpu_enabled
from lightning_bio.nn.wiring import (
    Wired,
    compute_branch_indices,
    compute_branch_starts,
    compute_input_order,
)

# This bounds the memory of `compute_maxima_in_torch`.
_MAX_SUMS_PER_CHUNK = 1 << 21


class Branching(Wired):
    """A layer whose neurons each split their weights at random into `branches` branches.

    `shape` is that of the corresponding dense layer's weights, with the neurons first.
    """

    order: Tensor
    starts: Tensor
    branch_blocks: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        branches: int,
        bias: bool,
        seed: int | None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_range("branches", branches, 1)
        self.branches = branches
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = (
            nn.Parameter(torch.empty(shape[0], device=device, dtype=dtype)) if bias else None
        )
        self._initialize_weights()
        self.initialize_wiring(seed)

    def reset_parameters(self) -> None:
        """Draw new weights, as torch's layers do. The assignment to branches is unchanged."""
        self._initialize_weights()
        self.rewire()

    def compute_index_tables(self) -> dict[str, Tensor]:
        input_count = self.weight.shape[1:].numel()
        order = compute_input_order(self.seed, len(self.weight), input_count)
        starts = compute_branch_starts(input_count, self.branches)
        blocks = pack_branch_blocks(order, starts)
        return {"order": order, "starts": starts, "branch_blocks": blocks}

    def dense_weight(self) -> Tensor:
        """Return the weights as (neurons, branches, ...), with zeros for other branches' inputs."""
        self.sync_wiring()
        return self._expand_to_branches(self.weight, self.branches)

    def _expand_to_branches(self, weight: Tensor, branch_count: int) -> Tensor:
        """Scatter `weight` (neurons, ...) into zeros of shape (neurons, `branch_count`, ...)."""
        weight = weight.flatten(1).unsqueeze(1)
        branch_indices = unpack_branch_blocks(self.branch_blocks, weight.shape[2])[:, None]
        zeros = weight.new_zeros(len(weight), branch_count, weight.shape[2])
        return zeros.scatter(1, branch_indices.long(), weight).unflatten(2, self.weight.shape[1:])

    def _initialize_weights(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1:].numel())
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)


class DendriticLinear(Branching):
    """Like `nn.Linear`, but each neuron splits its inputs into branches and takes the largest sum.

        z[i, j] = sum of weight[i, t] * x[t] over the inputs t of neuron i's branch j
        out[i]  = max over j of z[i, j] + bias[i]

    Each neuron has its own random split. The state dict holds a dense layer's weights and the seed
    that determines the splits. The sum of a branch with no inputs is 0.

    Args:
        in_features: The number of inputs.
        out_features: The number of neurons.
        branches: Branches per neuron. With 1, the layer is linear.
        bias: Whether to add a bias.
        seed: Determines the splits. By default it is drawn from torch's generator.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        branches: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        check_range("in_features", in_features, 1)
        check_range("out_features", out_features, 1)
        super().__init__((out_features, in_features), branches, bias, seed, device, dtype)
        self.in_features = in_features
        self.out_features = out_features

    def forward(self, x: Tensor) -> Tensor:
        """Return each neuron's largest branch sum of `x` (..., in_features), plus its bias."""
        if x.shape[-1] != self.in_features:
            raise RuntimeError(
                f"expected {self.in_features} inputs, got the shape {tuple(x.shape)}"
            )
        if self.branches == 1:
            return linear(x, self.weight, self.bias)
        self.sync_wiring()
        output_dtype = self._get_output_dtype(x)
        # Sums in half precision would select the wrong branch too often.
        compute_dtype = torch.promote_types(output_dtype, torch.float32)
        rows = x.reshape(-1, self.in_features).to(compute_dtype)
        weight = self.weight.to(compute_dtype)
        if torch.compiler.is_exporting():  # other runtimes support only dense products
            dense_weight = self._expand_to_branches(self.weight, self.starts.shape[0] - 1)
            sums = linear(rows, dense_weight.flatten(0, 1).to(compute_dtype))
            out = sums.unflatten(1, (self.out_features, -1)).amax(2)
        elif compute_dtype == torch.float32 and (x.is_cpu or (x.is_cuda and is_fast_gpu_enabled())):
            out = _KernelMaxima.apply(
                rows.contiguous(), weight.contiguous(), self.order, self.starts, self.branch_blocks
            )
        else:
            out = compute_maxima_in_torch(rows, weight, self.order, self.starts)
        if self.bias is not None:
            out = out + self.bias
        return out.to(output_dtype).reshape(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, branches={self.branches}, bias={self.bias is not None}"

    def _get_output_dtype(self, x: Tensor) -> torch.dtype:
        """Return the dtype of autocast if it applies, or else the weights', which `x` must have."""
        dtype = self.weight.dtype
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
            return torch.get_autocast_dtype(device)
        if x.dtype != dtype:
            raise RuntimeError(f"the input is {x.dtype}, but the weights are {dtype}")
        return dtype


def compute_maxima_in_torch(x: Tensor, weight: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """Return each unit's largest branch sum (batch, units) for `x` (batch, inputs).

    The sums are an `embedding_bag`: a branch is a bag of inputs, and an input's values over the
    batch are its embedding.
    """
    if not len(x):
        return x @ weight.t()
    branch_count = len(starts) - 1
    input_count = x.shape[1]
    embeddings = x.t().contiguous()
    units_per_chunk = max(_MAX_SUMS_PER_CHUNK // (branch_count * len(x)), 1)
    chunks = zip(weight.split(units_per_chunk), order.split(units_per_chunk), strict=True)
    maxima = []
    for chunk_weight, chunk_order in chunks:
        unit_indices = torch.arange(len(chunk_weight), device=x.device, dtype=starts.dtype)
        offsets = (unit_indices[:, None] * input_count + starts[:-1]).flatten()
        ordered_weight = chunk_weight.gather(1, chunk_order.long()).flatten()
        sums = embedding_bag(
            chunk_order.flatten(),
            embeddings,
            offsets,
            mode="sum",
            per_sample_weights=ordered_weight,
        )
        maxima.append(sums.view(len(chunk_weight), branch_count, -1).max(1).values.t())
    return torch.cat(maxima, 1)


def pack_branch_blocks(order: Tensor, starts: Tensor) -> Tensor:
    """Return each input's branch under `order` and `starts`, as (input blocks, units, LANES)."""
    dtype = torch.uint8 if len(starts) <= 257 else torch.int32
    branch_indices = compute_branch_indices(order, starts).to(dtype)
    padded_indices = pad(branch_indices, (0, -branch_indices.shape[1] % LANES))
    blocks = padded_indices.unflatten(1, (-1, LANES)).transpose(0, 1)
    return blocks.clone(memory_format=torch.contiguous_format)


def unpack_branch_blocks(blocks: Tensor, input_count: int) -> Tensor:
    """Return the branch of each input in `blocks`, shaped (units, `input_count`)."""
    return blocks.transpose(0, 1).flatten(1)[:, :input_count]


def _import_gpu_kernels() -> ModuleType:
    # The module needs Triton, which comes only with torch's GPU builds.
    return import_module("lightning_bio.kernels.gpu_dendrites")


def _allocate_maxima(
    x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, blocks: Tensor
) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], weight.shape[0])
    return x.new_empty(shape), blocks.new_empty(shape)


def _compute_maxima(
    x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, blocks: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the largest branch sums for `x`, and their branches. Both are (batch, units)."""
    out, winners = _allocate_maxima(x, weight, order, starts, blocks)
    kernels = dendrites if x.is_cpu else _import_gpu_kernels()
    kernels.forward(x, weight, order, starts, out, winners)
    return out, winners


def _allocate_gradient(
    grad: Tensor,
    winners: Tensor,
    order: Tensor,
    starts: Tensor,
    blocks: Tensor,
    factor: Tensor,
    is_for_weight: bool,
) -> Tensor:
    """Return an uninitialised tensor with the gradient's shape, for tracing."""
    return factor.new_empty(grad.shape[0], factor.shape[1])


def _compute_gradient(
    grad: Tensor,
    winners: Tensor,
    order: Tensor,
    starts: Tensor,
    blocks: Tensor,
    factor: Tensor,
    is_for_weight: bool,
) -> Tensor:
    """Return `grad @ factor`, summed only over the inputs on the winning branches.

    For the input's gradient, `factor` is the weights, and `grad` and `winners` are (batch, units).
    For the weights' gradient, `factor` is the input, and both are transposed.
    """
    out = _allocate_gradient(grad, winners, order, starts, blocks, factor, is_for_weight)
    branch_count = len(starts) - 1
    if not grad.is_cpu:
        _import_gpu_kernels().compute_gradient(
            grad.contiguous(), winners.contiguous(), blocks, factor, out, is_for_weight
        )
    elif branch_count >= SPARSE_GRADIENT_MIN_BRANCHES:
        dendrite_gradients.compute_sparse_gradient(
            grad, winners, order, starts, factor, out, is_for_weight
        )
    elif is_for_weight:
        dendrite_gradients.compute_weight_gradient(grad, winners, blocks, branch_count, factor, out)
    else:
        dendrite_gradients.compute_input_gradient(grad, winners, blocks, branch_count, factor, out)
    return out


# `torch.compile` needs the kernels as operators. Eager code bypasses these, to avoid the overhead.
_maxima_op = torch.library.custom_op(
    "lightning_bio::branch_maxima", _compute_maxima, mutates_args=()
)
_maxima_op.register_fake(_allocate_maxima)
_gradient_op = torch.library.custom_op(
    "lightning_bio::branch_gradient", _compute_gradient, mutates_args=()
)
_gradient_op.register_fake(_allocate_gradient)


class _KernelMaxima(torch.autograd.Function):
    """`compute_maxima_in_torch` for contiguous float32 tensors on a CPU or an NVIDIA GPU."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, order: Tensor, starts: Tensor, blocks: Tensor
    ) -> Tensor:
        compute_maxima = _maxima_op if torch.compiler.is_compiling() else _compute_maxima
        out, winners = compute_maxima(x, weight, order, starts, blocks)
        ctx.save_for_backward(x, weight, winners, order, starts, blocks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Propagate `grad` to the input and the weights through the winning branches only."""
        x, weight, winners, order, starts, blocks = ctx.saved_tensors
        if dispatch.is_creating_graph():
            x, weight = dispatch.create_aliases(x, weight)
            is_on_winner = unpack_branch_blocks(blocks, x.shape[1]) == winners[..., None]
            out = (is_on_winner * weight * x[:, None]).sum(2)
            grads = dispatch.compute_differentiable_gradients([out], [grad], [x, weight])
            return *grads, None, None, None
        compute_gradient = _gradient_op if torch.compiler.is_compiling() else _compute_gradient
        grad = grad.contiguous()
        grad_x = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = compute_gradient(grad, winners, order, starts, blocks, weight, False)
        if ctx.needs_input_grad[1]:
            grad_weight = compute_gradient(grad.t(), winners.t(), order, starts, blocks, x, True)
        return grad_x, grad_weight, None, None, None
