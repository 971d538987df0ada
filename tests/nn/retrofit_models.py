"""Small models that the tests of `add_glia` and `add_dendrites` convert."""

import torch
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock, ResNet

from lightning_bio.nn import Glia


class TransposingNetwork(nn.Module):
    """Its neurons move between axes, and its attributes are not in the order of their calls."""

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()
        self.head = nn.Linear(5, 6)
        self.conv = nn.Conv1d(3, 5, 1)

    def forward(self, x):
        x = self.relu(self.conv(x)).transpose(1, 2)
        x = self.head(torch.tanh(x)).permute(2, 0, 1)
        return functional.gelu(x).mean(2).t().sigmoid()


class GatedNetwork(nn.Module):
    """Two hidden layers and a gate. The first layer shares its activation with the output."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.gate = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4)
        self.output = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)
        self.activation = nn.ReLU()

    def forward(self, x):
        x = self.activation(self.norm(self.first(x)))
        x = x * torch.sigmoid(self.gate(x))
        return self.activation(self.output(functional.gelu(self.second(x))))


def create_resnet(block_count=2):
    """Return torchvision's ResNet with `block_count` blocks (1 or 2). The second downsamples."""
    with torch.device("meta"):  # initialising the omitted stages would take most of the time
        model = ResNet(BasicBlock, [1, 1, 1, 1])
    if block_count == 1:
        model.layer2 = nn.Identity()
    model.layer3 = nn.Identity()
    model.layer4 = nn.Identity()
    model.fc = nn.Linear(64 * block_count, 5)
    for module in model.to_empty(device="cpu").modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def list_glia(model):
    return [module for module in model.modules() if isinstance(module, Glia)]
