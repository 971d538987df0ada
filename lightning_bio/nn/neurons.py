"""Neurons whose branches multiply sigmoid synapses: the single-branch and the classical model."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from lightning_bio.errors import check_range
from lightning_bio.kernels import synapses as kernels
from lightning_bio.kernels.launch import can_use_kernels
from lightning_bio.nn.dispatch import forbid_double_backward

STEEPNESS = 5.0

# This bounds the memory of `_compute_log_products_in_torch`.
_MAX_OUTPUTS_PER_CHUNK = 1 << 24


class BranchedNeuron(nn.Module, ABC):
    """Independent neurons on the same inputs, which should lie in [0, 1].

    `weight` and `threshold` are (out_features, branches, in_features, synapses). A synapse computes

        Y = sigmoid(steepness * (weight * x - threshold))

    Args:
        in_features: The number of inputs.
        branches: Branches per neuron.
        out_features: The number of neurons.
        steepness: The slope k of each synapse's sigmoid.
    """

    synapses: ClassVar[int]
    """The number of synapses that each branch has for each input."""

    def __init__(
        self, in_features: int, branches: int, out_features: int = 1, steepness: float = STEEPNESS
    ) -> None:
        super().__init__()
        check_range("in_features", in_features, 1)
        check_range("branches", branches, 1)
        check_range("out_features", out_features, 1)
        check_range("steepness", steepness, 1e-6)
        self.in_features = in_features
        self.steepness = steepness
        shape = (out_features, branches, in_features, self.synapses)
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-1, 1))
        # Each synapse starts near 1 over most of its range, or a product of many would be 0.
        offset = math.log(in_features) / steepness
        self.threshold = nn.Parameter(self.weight.detach() * torch.rand(shape) - offset)

    @abstractmethod
    def combine_branches(self, log_products: Tensor) -> Tensor:
        """Return the soma's margin (..., samples) for `log_products` (..., branches, samples).

        The margin is positive where a neuron fires.
        """

    @abstractmethod
    def activate_soma(self, margin: Tensor) -> Tensor:
        """Return the neuron's output, in [0, 1], for each value of `margin`."""

    def compute_log_products(self, x: Tensor) -> Tensor:
        """Return log-products (out_features, branches, samples) for `x` (samples, in_features)."""
        if x.shape[-1] != self.in_features:
            raise RuntimeError(
                f"expected {self.in_features} inputs, got the shape {tuple(x.shape)}"
            )
        return compute_log_products(self.weight, self.threshold, self.steepness, x)

    def margin(self, x: Tensor) -> Tensor:
        """Return the margins (..., out_features) for `x` (..., in_features).

        A neuron fires where its margin is positive. Unlike a binary output, it has a gradient.
        """
        log_products = self.compute_log_products(x.reshape(-1, x.shape[-1]))
        margins = self.combine_branches(log_products).t()
        return margins.reshape(*x.shape[:-1], margins.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        return self.activate_soma(self.margin(x))


class SingleBranchNeuron(BranchedNeuron):
    """Song, Yan and Xie's neuron, in which any one branch makes the soma fire. It outputs 0 or 1.

    Z[m] = 1 if the product of Y[m, :, :] > 0.5 ** (2 * in_features) else 0
    O    = 1 if the sum of Z > 0.5 else 0
    """

    synapses = 2

    def combine_branches(self, log_products: Tensor) -> Tensor:
        return log_products.amax(-2)

    def activate_soma(self, margin: Tensor) -> Tensor:
        return (margin > 0).to(margin.dtype).where(~margin.isnan(), torch.nan)


class ClassicalNeuron(BranchedNeuron):
    """The dendritic neuron model (DNM), with one synapse per input on each branch.

    Z[m] = the product of Y[m, :]
    O    = sigmoid(steepness * (the sum of Z - 0.5))
    """

    synapses = 1

    def combine_branches(self, log_products: Tensor) -> Tensor:
        branch_outputs = (log_products - self.in_features * math.log(2)).exp()
        return self.steepness * (branch_outputs.sum(-2) - 0.5)

    def activate_soma(self, margin: Tensor) -> Tensor:
        return margin.sigmoid()


class Neurons(nn.Module):
    """A network that min-max scales its inputs, and returns the margins of `neuron` as logits.

    Args:
        positive: The index of the class, of two, for which a single neuron fires. With None, the
            margins are returned unchanged.

    Attributes:
        low: Each feature's minimum in the training data.
        span: Each feature's range in the training data, or 1 if the feature is constant.
        seed: The seed of the particle swarm that trains `neuron`.
    """

    low: Tensor
    span: Tensor
    seed: Tensor

    def __init__(self, neuron: BranchedNeuron, positive: int | None = 1) -> None:
        super().__init__()
        self.neuron = neuron
        self.positive = positive
        self.register_buffer("low", torch.zeros(neuron.in_features))
        self.register_buffer("span", torch.ones(neuron.in_features))
        self.register_buffer("seed", torch.randint(2**62, ()))

    def fit_range(self, x: Tensor) -> None:
        """Set `low` and `span` from the training samples `x` of all devices."""
        low, high = x.flatten(1).aminmax(dim=0)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(low, dist.ReduceOp.MIN)
            dist.all_reduce(high, dist.ReduceOp.MAX)
        self.low.copy_(low)
        self.span.copy_((high - low).where(high > low, 1))

    def scale_inputs(self, x: Tensor) -> Tensor:
        """Return `x` as (samples, features), with the training data's range mapped to [0, 1]."""
        return (x.flatten(1) - self.low) / self.span

    def forward(self, x: Tensor) -> Tensor:
        margins = self.neuron.margin(self.scale_inputs(x))
        if self.positive is None or margins.shape[1] > 1:
            return margins
        logits = _convert_to_logits(margins.t()).t()
        return logits if self.positive else logits.flip(1)


def predict_classes(margins: Tensor) -> Tensor:
    """Return each sample's class index, that of the largest of `margins` (neurons, samples)."""
    return _convert_to_logits(margins).max(0).indices


def _convert_to_logits(margins: Tensor) -> Tensor:
    """Return logits (classes, samples) for `margins` (neurons, samples).

    A single neuron separates two classes, and fires for the second.
    """
    return margins if margins.shape[0] > 1 else torch.cat([torch.zeros_like(margins), margins])


def compute_log_products(weight: Tensor, threshold: Tensor, steepness: float, x: Tensor) -> Tensor:
    """Return the logarithm of the product of 2 * Y, twice a synapse's output, over each branch.

    With the factor 2, a synapse whose output Y is 0.5 adds 0, so that a sum over many synapses
    stays small and precise.

    Args:
        weight: Shaped (..., inputs, synapses), as is `threshold`.
        x: Shaped (samples, inputs).

    Returns:
        A tensor of shape (..., samples).
    """
    flat_weight = weight.flatten(0, -3)
    flat_threshold = threshold.flatten(0, -3)
    needs_input_grad = x.requires_grad and torch.is_grad_enabled()
    if can_use_kernels(flat_weight, flat_threshold, x) and not needs_input_grad:
        out = _KernelLogProducts.apply(flat_weight, flat_threshold, float(steepness), x)
    else:
        out = _compute_log_products_in_torch(flat_weight, flat_threshold, steepness, x)
    return out.unflatten(0, weight.shape[:-2])


def compute_log_synapses(weight: Tensor, threshold: Tensor, steepness: float, x: Tensor) -> Tensor:
    """Return the logarithm of twice each synapse's output for `x` (samples, inputs).

    The result is shaped (..., inputs, synapses, samples).
    """
    slope = (steepness * weight)[..., None]
    offset = (-steepness * threshold)[..., None]
    return logsigmoid(torch.addcmul(offset, slope, x.t().contiguous()[:, None])) + math.log(2)


def _compute_log_products_in_torch(
    weight: Tensor, threshold: Tensor, steepness: float, x: Tensor
) -> Tensor:
    if torch.compiler.is_compiling():
        chunks: tuple[Tensor, ...] = (x,)
    else:
        chunks = x.split(max(_MAX_OUTPUTS_PER_CHUNK // weight.numel(), 1))
    log_products = [
        compute_log_synapses(weight, threshold, steepness, chunk).sum((1, 2)) for chunk in chunks
    ]
    return torch.cat(log_products, 1)


class _KernelLogProducts(torch.autograd.Function):
    """`compute_log_products` for float32 on a CPU. The input gets no gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, threshold: Tensor, steepness: float, x: Tensor) -> Tensor:
        """Return the result of `compute_log_products`, computed by the CPU kernel."""
        columns = _pad_to_lanes(x.t())
        out = x.new_empty(len(weight), columns.shape[1])
        kernels.compute_log_products(
            weight.contiguous(), threshold.contiguous(), steepness, columns, out
        )
        ctx.save_for_backward(weight, threshold, columns)
        ctx.steepness = steepness
        return out[:, : len(x)]

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the weight and the threshold, given the output's `grad`."""
        weight, threshold, columns = (tensor.contiguous() for tensor in ctx.saved_tensors)
        grads = weight.new_empty(len(weight), 2, weight[0].numel())
        kernels.compute_gradients(
            weight, threshold, ctx.steepness, columns, _pad_to_lanes(grad), grads
        )
        grad_weight, grad_threshold = grads.unflatten(2, weight.shape[1:]).unbind(1)
        return grad_weight, grad_threshold, None, None


def _pad_to_lanes(rows: Tensor) -> Tensor:
    """Return contiguous `rows`, padded with zeros to a multiple of the kernel's vector width."""
    return pad(rows, (0, -rows.shape[1] % kernels.LANES)).contiguous()
