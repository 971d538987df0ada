"""Layers and networks in the idioms that researchers use, none of which has a built-in form.

Each layer is created as `layer(units, alpha)`. A layer that changes its behaviour does
so by its tenth step, and after the two steps of the verification that precedes training.
"""

import math
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from lightning_bio.nn import Glia

# Layers that can be stacked


class Gated(nn.Module):
    """Has a parameter that starts at 0, a buffer that it modifies in place, and a float."""

    def __init__(self, units, alpha):
        super().__init__()
        self.alpha = alpha
        self.gate = nn.Parameter(torch.zeros(units))
        self.register_buffer("level", torch.zeros(units))

    def forward(self, z):
        y = z.sigmoid()
        if self.training:
            self.level.copy_(0.5 * self.level + 0.5 * y.detach().mean(0))
        return y + self.alpha * self.gate.sigmoid() * self.level.clone()


class BufferReplacing(nn.Module):
    """Reassigns its buffer, and has a tensor attribute that is not a buffer."""

    def __init__(self, units, alpha):
        super().__init__()
        self.rate = alpha / 10
        self.target = torch.rand(units)
        self.register_buffer("threshold", torch.zeros(units))

    def forward(self, z):
        y = (z - self.threshold).tanh()
        if self.training:
            self.threshold = self.threshold + self.rate * (y.detach().mean(0) - self.target)
        return y


class LateralInhibition(nn.Module):
    """Mixes its units, and needs a contiguous input, which it modifies in place."""

    def __init__(self, units, alpha):
        super().__init__()
        self.strength = nn.Parameter(torch.tensor(alpha))
        self.mix = nn.Linear(units, units)

    def forward(self, z):
        y = z.view(-1).view_as(z).relu_()
        return y - self.strength * y.mean(1, keepdim=True) + self.mix(y.softmax(1))


class StepCounting(nn.Module):
    """Counts its steps in an int, updates a float, and changes its activation at step 8."""

    def __init__(self, units, alpha):
        super().__init__()
        self.step_count = 0
        self.scale = alpha

    def count_step(self):
        if self.training:
            self.step_count += 1

    def forward(self, z):
        self.count_step()
        if self.training:
            self.scale *= 1.01
        return z.tanh() * self.scale if self.step_count < 8 else z.sigmoid()


class TorchNoise(nn.Module):
    def __init__(self, units, alpha):
        super().__init__()
        self.alpha = alpha
        self.dropout = nn.Dropout(0.1)

    def forward(self, z):
        noise = torch.randn_like(z) + torch.empty_like(z).uniform_() * torch.rand(1)
        return self.dropout(z.tanh() + self.alpha / 10 * noise)


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, slope):
        ctx.save_for_backward(z)
        ctx.slope = slope
        return (z * 3).sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (z,) = ctx.saved_tensors
        return grad / (1 + ctx.slope * z.abs()) ** 2, None


class SurrogateGradient(nn.Module):
    def __init__(self, units, alpha):
        super().__init__()
        self.threshold = nn.Parameter(torch.zeros(units))

    def forward(self, z):
        return _Spike.apply(z - self.threshold, 2.0)


class GliaSubclass(Glia):
    def __init__(self, units, alpha):
        super().__init__(units, alpha=alpha, theta=1)

    def forward(self, z):
        return 2 * super().forward(z)


class GradientBlocking(StepCounting):
    """Passes back no gradient in its first three steps, and in every fifth."""

    def forward(self, z):
        self.count_step()
        if self.step_count < 4 or self.step_count % 5 == 0:
            z = z.detach()
        return z.tanh()


class HebbianLinear(nn.Linear):
    """Updates its own weight in `forward`."""

    def __init__(self, units, alpha):
        super().__init__(units, units)

    def forward(self, z):
        if self.training:
            with torch.no_grad():
                self.weight += 1e-3 * (z.T @ z / len(z) - self.weight)
        return super().forward(z).tanh()


def create_frozen_linear(units, alpha):
    return nn.Linear(units, units).requires_grad_(False)


def create_weight_norm_linear(units, alpha):
    return nn.utils.parametrizations.weight_norm(nn.Linear(units, units))


class PythonFloat(Gated):
    """Passes its float to `math`, so it stacks only with layers that have an equal one."""

    def forward(self, z):
        return super().forward(z) * math.exp(self.alpha)


class Centering(Gated):
    """Mixes its units, so registering it as `Unitwise` is an error."""

    def forward(self, z):
        return z.tanh() - self.gate * z.mean(1, keepdim=True)


# Layers that cannot be stacked


class ValueBranching(Gated):
    def forward(self, z):
        return z.relu() if z.mean().item() > 0 else z.tanh()


class LateItemCall(StepCounting):
    def forward(self, z):
        y = super().forward(z)
        if self.step_count > 9:
            y = y * z.abs().max().item() ** -0.1
        return y


class TensorAdding(Gated):
    def forward(self, z):
        previous_mean = getattr(self, "previous_mean", 0)
        self.previous_mean = z.detach().mean(0) if self.training else previous_mean
        return z.tanh() + 0.1 * previous_mean


class NumpyNoise(Gated):
    def forward(self, z):
        return z.tanh() + 0.1 * np.random.rand() * random.random()


class SelfClosure(Gated):
    def __init__(self, units, alpha):
        super().__init__(units, alpha)
        self.activation = lambda z: z.tanh() + self.gate

    def forward(self, z):
        return self.activation(z)


class HookRegistering(Gated):
    def forward(self, z):
        if z.requires_grad:
            z.register_hook(torch.neg)
        return z.tanh()


class LateFreezing(StepCounting):
    def __init__(self, units, alpha):
        super().__init__(units, alpha)
        self.linear = nn.Linear(units, units)

    def forward(self, z):
        self.count_step()
        if self.step_count == 10:
            self.linear.weight.requires_grad = False
        return self.linear(z).tanh()


class ModuleAdding(StepCounting):
    def forward(self, z):
        self.count_step()
        if self.step_count == 10:
            self.activation = nn.ReLU()
        return getattr(self, "activation", torch.tanh)(z)


class ErrorCatching(StepCounting):
    """Hides the error that `item` raises under `vmap`."""

    def forward(self, z):
        self.count_step()
        try:
            return z.tanh() / (z.abs().max().item() if self.step_count >= 10 else 1)
        except RuntimeError:
            return z.tanh()


class Aliasing(Gated):
    def __init__(self, units, alpha):
        super().__init__(units, alpha)
        self.alias = self.gate.detach()

    def forward(self, z):
        return z.tanh() + self.gate + self.alias


class GradientReading(Gated):
    def forward(self, z):
        return z.tanh() + self.gate + (0 if self.gate.grad is None else self.gate.grad.clone())


# Networks


class Net(nn.Sequential):
    """A network for `Digits` whose layer 2 is created by `layer`, a name in this module."""

    def __init__(
        self, layer: str = "Gated", alpha: float = 0.5, width: int = 9, dropout: float = 0.0
    ):
        user_layer = globals()[layer](width, alpha)
        hidden_layers = [nn.Linear(64, width), user_layer]
        if dropout:
            hidden_layers.append(nn.Dropout(dropout))
        super().__init__(nn.Flatten(), *hidden_layers, nn.Linear(width, 10))


class UserLayersAtBothEnds(nn.Sequential):
    def __init__(self, alpha: float = 0.5):
        super().__init__(nn.Flatten(), Gated(64, alpha), nn.Linear(64, 10), Gated(10, alpha))


class TiedResidual(nn.Module):
    """Is not sequential, and has tied weights and functional dropout."""

    def __init__(self, alpha: float = 0.5):
        super().__init__()
        self.alpha = alpha
        self.input = nn.Linear(64, 8)
        self.output = nn.Linear(8, 10)
        self.first = nn.Linear(8, 8)
        self.second = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.second.weight = self.first.weight

    def forward(self, x):
        y = functional.dropout(self.input(x.view(len(x), -1)).tanh(), 0.1, self.training)
        return self.output(self.norm(y + self.alpha * self.second(self.first(y).tanh())))


class _SharedGain(nn.Module):
    def __init__(self, state, is_writer):
        super().__init__()
        self.state = state
        self.is_writer = is_writer

    def forward(self, z):
        if not self.is_writer:
            return z * self.state["gain"]
        if self.training:
            self.state["gain"] *= 0.99
        return z


class SharedDictionary(nn.Sequential):
    """One layer writes to a dict that the next one reads."""

    def __init__(self, alpha: float = 0.5):
        state = {"gain": 1.0}
        writer = _SharedGain(state, is_writer=True)
        reader = _SharedGain(state, is_writer=False)
        super().__init__(nn.Flatten(), nn.Linear(64, 10), writer, reader)
