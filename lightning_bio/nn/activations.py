"""Activations by the names that options and checkpoints use, and a constant gain."""

from typing import Literal

from torch import Tensor, nn

from lightning_bio.errors import InputError

ActivationName = Literal["sigmoid", "tanh", "relu", "gelu", "silu"]

_ACTIVATIONS = {
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}


def create_activation(name: str) -> nn.Module:
    """Create the activation module for `name`, which must be an `ActivationName`."""
    if name not in _ACTIVATIONS:
        raise InputError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {name!r}")
    return _ACTIVATIONS[name]()


class Gain(nn.Module):
    """Multiplies its input by `factor`. It is a control for glia, which also increase outputs."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor

    def extra_repr(self) -> str:
        return repr(self.factor)
