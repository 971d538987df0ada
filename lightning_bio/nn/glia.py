"""Glial cells coupled to a layer of neurons (the glia paper's equations 7 to 9)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_bio.errors import InputError, check_range
from lightning_bio.kernels import glia as kernels
from lightning_bio.kernels.launch import can_use_kernels
from lightning_bio.nn.activations import ActivationName, create_activation
from lightning_bio.nn.dispatch import get_original_state, may_recompute

Coupling = Literal["output", "input", "gain"]
Activation = Callable[[Tensor], Tensor]

# The best values that the paper's search found on MNIST.
ALPHA = 0.541
GAMMA = 0.269
THETA = 0.663

# The slope of the sigmoid that supplies a surrogate gradient for a cell's threshold.
_SURROGATE_STEEPNESS = 10.0
# For fewer values, torch's five passes take less time than a call of the kernel.
_MIN_KERNEL_SIZE = 20_000


class Glia(nn.Module):
    """An activation whose neurons each drive `count` glial cells. It replaces the plain activation.

        y  = f(z)
        g  = 1 if y > theta else gamma * level      no gradient flows through g
        y' = y + alpha * count * g                  coupling "output"
        y' = f(z + alpha * count * g)               coupling "input"
        y' = y * (1 + alpha * count * g)            coupling "gain"

    z is the input, y the neuron's output, g a glial cell's output and y' the layer's output.

    `level` is a buffer with one value per neuron. A training step sets it to the mean of g, and
    evaluation does not change it, so a prediction never depends on the rest of its batch.

    Args:
        features: The number of neurons, or of channels after a convolution.
        activation: f, as a module, a function or a name.
        alpha: The strength of one glial cell, in [0, 1].
        gamma: The decay factor: the fraction of its level that a cell keeps when it does not fire,
            in [0, 1].
        theta: The threshold: a neuron's glia fire when its output is above this, in [0, 1].
        count: Glia per neuron: one number for all, or `features` numbers.
        coupling: Whether the cells add to the neuron's output or to its input, or scale its output.
        spread: Space the thresholds of a neuron's glia evenly within theta ± spread. Then g is the
            mean over its glia.
        learn: Train each neuron's alpha, gamma and theta by gradient descent, starting from the
            specified values. An alpha of 0 stays 0.
        dim: The input's dimension that holds the neurons; -1 for (batch, time, features).
    """

    strength: Tensor
    gamma: Tensor
    theta: Tensor
    level: Tensor
    count: Tensor
    spread: Tensor

    def __init__(
        self,
        features: int,
        activation: ActivationName | nn.Module | Activation = "sigmoid",
        *,
        alpha: float = ALPHA,
        gamma: float = GAMMA,
        theta: float = THETA,
        count: int | Sequence[int] | Tensor = 1,
        coupling: Coupling = "output",
        dim: int = 1,
        spread: float = 0.0,
        learn: bool = False,
    ) -> None:
        super().__init__()
        check_range("features", features, 1)
        if coupling not in get_args(Coupling):
            raise InputError(f"coupling must be 'output', 'input' or 'gain', not {coupling!r}")
        self.activation = (
            create_activation(activation) if isinstance(activation, str) else activation
        )
        self.coupling = coupling
        self.dim = dim
        # The settings are stored per neuron, so that a population is this same module, only wider.
        for name, values in create_glia_buffers(features, alpha, gamma, theta, count).items():
            self.register_buffer(name, values, persistent=False)
        self.register_buffer("level", torch.zeros(features))
        check_range("spread", spread, 0, 1)
        self.learns = learn
        self.is_basic = not (spread or learn or coupling == "gain")
        """Whether the layer uses none of the rule's variants. The kernels support only that."""
        if not self.is_basic:
            counts = torch.as_tensor(count, dtype=self.level.dtype).expand(features).clone()
            if not alpha:  # a learned alpha is never exactly 0
                counts.zero_()
            self.register_buffer("count", counts, persistent=False)
            self.register_buffer("spread", torch.full((features,), float(spread)), persistent=False)
        if learn:  # logits keep the three values within [0, 1]
            logits = torch.tensor([alpha, gamma, theta], dtype=self.level.dtype).logit(1e-3)
            self.logits = nn.Parameter(logits.repeat(features, 1))

    def forward(self, z: Tensor, activation: Activation | None = None) -> Tensor:
        """Return the coupled output for `z`. `activation` overrides the layer's for this call."""
        activation = activation or self.activation
        if z.ndim == 1:
            return self._compute_output(z.unsqueeze(0), 1, activation).squeeze(0)
        if z.shape[self.dim] != len(self.level):
            raise InputError(
                f"Glia has {len(self.level)} features, but dimension {self.dim} of its input"
                f" {tuple(z.shape)} has {z.shape[self.dim]}; set `features` or `dim`"
            )
        return self._compute_output(z, self.dim % z.ndim, activation)

    def compute_settings(self, level: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the threshold, a silent cell's output and the strength, each per neuron.

        `level` defaults to the layer's current level.
        """
        if level is None:
            level = self.level
        if not self.learns:
            return self.theta, self.gamma * level, self.strength
        alpha, gamma, theta = self.logits.sigmoid().unbind(1)
        return theta, gamma * level.clone(), alpha * self.count

    def update_level(
        self, firing_counts: Tensor, sample_count: int, should_update: Tensor | None = None
    ) -> None:
        """In training mode, set `level` to the glia's mean output over all devices' batches.

        Args:
            firing_counts: How often each neuron's cells fired on this device.
            sample_count: The number of outputs of each neuron on this device.
            should_update: A boolean scalar. If it is false, `level` keeps its value.
        """
        if not self.training:
            return
        if dist.is_available() and dist.is_initialized():
            totals = torch.cat([firing_counts, firing_counts.new_full((1,), sample_count)])
            dist.all_reduce(totals)
            firing_counts = totals[:-1] / totals[-1]
            sample_count = 1
        if not sample_count:
            return
        silent_level = self.compute_settings()[1].detach()
        # Each firing raises g from `silent_level` to 1.
        total_increase = torch.addcmul(firing_counts, firing_counts, silent_level, value=-1)
        level = silent_level.add(total_increase, alpha=1 / sample_count)
        if should_update is not None:
            level = level.where(should_update, self.level)
        self.level.copy_(level)

    def extra_repr(self) -> str:
        return f"{len(self.level)}, coupling={self.coupling!r}"

    def _compute_output(self, z: Tensor, dim: int, activation: Activation) -> Tensor:
        """Return `activation` of the pre-activations `z` with the glia's effect; update `level`.

        `dim` is the non-negative dimension of `z` that holds the neurons.
        """
        level = self.level
        is_original_call = None
        if may_recompute(self):
            level, is_original_call = get_original_state(self.gamma, z, level)
        is_coupled_to_input = self.coupling == "input"
        # An in-place activation would overwrite `z`, which input coupling needs again.
        y = activation(z.clone() if is_coupled_to_input else z)
        base = z if is_coupled_to_input else y
        apply_rule = _apply_basic_rule if self.is_basic else self._apply_general_rule
        out, firing_counts = apply_rule(base, y, dim, *self.compute_settings(level))
        self.update_level(firing_counts, z.numel() // len(firing_counts), is_original_call)
        return activation(out) if is_coupled_to_input else out

    def _apply_general_rule(
        self,
        base: Tensor,
        y: Tensor,
        dim: int,
        theta: Tensor,
        silent_level: Tensor,
        strength: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Do the same to `base` as `_apply_basic_rule`, but with spread, learning or gain."""
        shape = _get_broadcast_shape(y, dim)
        silent_level = silent_level.view(shape)
        strength = strength.view(shape)
        fraction = compute_firing_fraction(
            y, theta.view(shape), self.spread.view(shape), self.count.view(shape)
        )
        response = strength * silent_level + fraction * (strength * (1 - silent_level))
        response = response.to(y.dtype)
        firing_counts = fraction.detach().sum([axis for axis in range(y.ndim) if axis != dim])
        if self.coupling == "gain":
            return base * (1 + response), firing_counts
        return base + response, firing_counts


def create_glia_buffers(
    features: int, alpha: float, gamma: float, theta: float, count: int | Sequence[int] | Tensor
) -> dict[str, Tensor]:
    """Return `strength` (`alpha` · `count`), `gamma` and `theta`, each shaped (`features`,).

    Raises:
        InputError: If a setting is out of range, or `count` has the wrong length.
    """
    check_range("alpha", alpha, 0, 1)
    check_range("gamma", gamma, 0, 1)
    check_range("theta", theta, 0, 1)
    counts = torch.as_tensor(count, dtype=torch.get_default_dtype())
    if counts.ndim and counts.shape != (features,):
        raise InputError(f"{features} neurons need {features} glia counts, not {counts.numel()}")
    check_range("a glia count", counts.min().item(), 0)
    return {
        "strength": (alpha * counts).expand(features).clone(),
        "gamma": torch.full((features,), float(gamma)),
        "theta": torch.full((features,), float(theta)),
    }


def compute_firing_fraction(y: Tensor, theta: Tensor, spread: Tensor, count: Tensor) -> Tensor:
    """Return the fraction of a neuron's `count` cells whose threshold its output `y` exceeds.

        theta[c] = theta + spread * ((2 * c + 1) / count - 1)        c = 0 … count - 1

    Only `theta` gets a gradient, which is that of a sigmoid in place of the step functions.
    """
    excess = y.detach() - theta
    cell_count = count.clamp_min(1)
    with torch.no_grad():
        firing_count = ((excess / spread + 1) * cell_count / 2 - 0.5).ceil()
        firing_count = firing_count.clamp_min(0).minimum(cell_count)
        fraction = torch.where(spread > 0, firing_count / cell_count, excess > 0)
    if not theta.requires_grad:
        return fraction
    surrogate = torch.sigmoid(excess / (spread / 2 + 1 / _SURROGATE_STEEPNESS))
    return fraction + (surrogate - surrogate.detach())


def _apply_basic_rule(
    base: Tensor, y: Tensor, dim: int, theta: Tensor, silent_level: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `base + strength * (1 if y > theta else silent_level)`, and the firing counts.

    `theta`, `silent_level`, `strength` and the counts have a value for each index of dimension
    `dim`. Only `base` gets a gradient.
    """
    settings = (theta, silent_level, strength)
    if (
        can_use_kernels(base, y, theta)
        and y.numel() >= _MIN_KERNEL_SIZE
        and base.stride() == y.stride()
    ):
        if y.is_contiguous():
            return _KernelBasicRule.apply(base, y.detach(), dim, *settings)
        if y.movedim(dim, -1).is_contiguous():  # channels-last
            out, firing_counts = _KernelBasicRule.apply(
                base.movedim(dim, -1), y.detach().movedim(dim, -1), y.ndim - 1, *settings
            )
            return out.movedim(-1, dim), firing_counts
    return _apply_basic_rule_in_torch(base, y, dim, *settings)


def _apply_basic_rule_in_torch(
    base: Tensor, y: Tensor, dim: int, theta: Tensor, silent_level: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the result of `_apply_basic_rule`, computed by torch operations."""
    shape = _get_broadcast_shape(y, dim)
    # A comparison with a float result is vectorised, and `where` is not. Since `silent_level` is
    # in [0, 1], g is the maximum of it and that result.
    g = y.detach().clone().gt_(theta.view(shape))
    count_dtype = torch.promote_types(g.dtype, torch.float32)
    firing_counts = g.sum([axis for axis in range(y.ndim) if axis != dim], dtype=count_dtype)
    g = g.clamp_min_(silent_level.view(shape).to(g.dtype))
    return torch.addcmul(base, strength.view(shape).to(g.dtype), g), firing_counts


def _get_broadcast_shape(y: Tensor, dim: int) -> tuple[int, ...]:
    """Return the shape in which a vector broadcasts along dimension `dim` of `y`."""
    return (-1,) + (1,) * (y.ndim - dim - 1)


class _KernelBasicRule(torch.autograd.Function):
    """`_apply_basic_rule` for contiguous float32 tensors on a CPU."""

    @staticmethod
    def forward(
        ctx: Any,
        base: Tensor,
        y: Tensor,
        dim: int,
        theta: Tensor,
        silent_level: Tensor,
        strength: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `_apply_basic_rule`, computed by the CPU kernel."""
        shape = (-1, y.shape[dim], math.prod(y.shape[dim + 1 :]))
        out = torch.empty_like(y)
        firing_counts = torch.empty_like(theta)
        arrays = [tensor.detach().numpy().reshape(shape) for tensor in (base, y, out)]
        kernels.apply_glia(*arrays, theta, silent_level, strength, firing_counts)
        ctx.mark_non_differentiable(firing_counts)
        ctx.set_materialize_grads(False)
        return out, firing_counts

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        """Pass `grad` unchanged to `base`; the glia's term has no gradient."""
        return grad, None, None, None, None, None
