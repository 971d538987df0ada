"""Layers as a researcher would write them, which the package has no special code for."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx


class GatedGlia(nn.Module):
    """Glia with a learned gate."""

    level: Tensor

    def __init__(self, unit_count: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.gate = nn.Parameter(torch.zeros(unit_count))
        self.register_buffer("level", torch.zeros(unit_count))

    def forward(self, z: Tensor) -> Tensor:
        y = z.sigmoid()
        glia = torch.where(y.detach() > 0.66, 1.0, 0.27 * self.level)
        if self.training:
            self.level.copy_(glia.mean(0))
        return y + self.alpha * self.gate.sigmoid() * glia


class Divisive(nn.Module):
    """Divisive normalization: each unit is divided by a learned sum over the layer."""

    def __init__(self, unit_count: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.pool = nn.Parameter(torch.full((unit_count, unit_count), 1 / unit_count))

    def forward(self, z: Tensor) -> Tensor:
        y = z.relu()
        return y / (self.alpha + y @ self.pool.abs())


class Homeostatic(nn.Module):
    """Thresholds that adapt, without gradients, until each unit is active a third of the time."""

    threshold: Tensor

    def __init__(self, unit_count: int, alpha: float) -> None:
        super().__init__()
        self.rate = alpha / 100
        self.register_buffer("threshold", torch.zeros(unit_count))

    def forward(self, z: Tensor) -> Tensor:
        y = (z - self.threshold).relu()
        if self.training:
            self.threshold += self.rate * (y.detach().sign().mean(0) - 1 / 3)
        return y


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return (z > 0).float()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        return output_gradient / (1 + z.abs()) ** 2


class Spiking(nn.Module):
    """A step function, with a surrogate gradient."""

    def __init__(self, unit_count: int, alpha: float) -> None:
        super().__init__()
        self.threshold = nn.Parameter(torch.full((unit_count,), alpha))

    def forward(self, z: Tensor) -> Tensor:
        return _Spike.apply(z - self.threshold)


class Noisy(nn.Module):
    """Synaptic noise in training."""

    def __init__(self, unit_count: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, z: Tensor) -> Tensor:
        return (z + self.alpha * torch.randn_like(z) if self.training else z).sigmoid()


LAYERS = {
    layer_class.__name__: layer_class
    for layer_class in (GatedGlia, Divisive, Homeostatic, Spiking, Noisy)
}


class UserNetwork(nn.Sequential):
    def __init__(self, layer: str, width: int = 18, alpha: float = 0.5) -> None:
        user_layer = LAYERS[layer](width, alpha)
        super().__init__(nn.Flatten(), nn.Linear(784, width), user_layer, nn.Linear(width, 10))
