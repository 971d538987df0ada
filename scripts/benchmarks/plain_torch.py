"""Each architecture as a careful user would write it in plain PyTorch, and a minimal training loop.

This imports only torch, since importing Lightning alone slows a small step.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

ALPHA = 0.541
GAMMA = 0.269
THETA = 0.663
TAU = 2


def train_network(
    network: nn.Module, x: Tensor, y: Tensor, batch_size: int, epoch_count: int, val_size: int = 0
) -> float:
    """Train `network` with fused Adam and no logging, and return its last validation accuracy.

    The last `val_size` samples are the validation set, which is scored after each epoch.
    """
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    train_size = len(y) - val_size
    accuracy = float("nan")
    for _ in range(epoch_count):
        network.train()
        for rows in torch.randperm(train_size, device=x.device).split(batch_size):
            optimizer.zero_grad()
            cross_entropy(network(x.index_select(0, rows)), y[rows]).backward()
            optimizer.step()
        if val_size:
            predictions = predict_probabilities(network, x[train_size:]).argmax(1)
            accuracy = (predictions == y[train_size:]).float().mean().item()
    return accuracy


@torch.inference_mode()
def predict_probabilities(network: nn.Module, x: Tensor) -> Tensor:
    """Return the class probabilities that `network` gives `x`, shaped (samples, classes, ...)."""
    network.eval()
    return torch.cat([network(batch) for batch in x.split(1000)]).softmax(1)


class Glia(nn.Module):
    """Glia on activations shaped (batch, units) or (batch, channels, height, width)."""

    level: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("level", torch.zeros(shape))

    def forward(self, y: Tensor) -> Tensor:
        glia = torch.where(y.detach() > THETA, 1.0, GAMMA * self.level)
        if self.training:
            self.level = glia.mean(0) if y.ndim == 2 else glia.mean((0, 2, 3))[:, None, None]
        return y + ALPHA * glia


class GliaMLP(nn.Module):
    """A glia MLP that calls functions: calling modules would slow a small network by a tenth."""

    def __init__(self, input_count: int, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        linears = [nn.Linear(*sizes) for sizes in pairwise([input_count, *widths, class_count])]
        glia_layers = [Glia(width) for width in widths]
        self.layers = nn.ModuleList([*linears, *glia_layers])
        self._hidden = [
            (layer.weight, layer.bias, glia.forward)
            for layer, glia in zip(linears[:-1], glia_layers, strict=True)
        ]
        self._output = linears[-1].weight, linears[-1].bias

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for weight, bias, apply_glia in self._hidden:
            x = apply_glia(linear(x, weight, bias).sigmoid())
        return linear(x, *self._output)


def build_mlp(
    input_count: int,
    widths: Sequence[int],
    class_count: int,
    build_activation: Callable[[], nn.Module] = nn.ReLU,
) -> nn.Module:
    network = nn.Sequential(nn.Flatten())
    for sizes in pairwise([input_count, *widths]):
        network.append(nn.Linear(*sizes))
        network.append(build_activation())
    return network.append(nn.Linear(widths[-1], class_count))


class MaskedDendrites(nn.Module):
    """The dendritic layer as the paper's authors compute it: a row per branch, times a mask."""

    mask: Tensor

    def __init__(self, input_count: int, unit_count: int, branch_count: int) -> None:
        super().__init__()
        branch_indices = torch.rand(unit_count, input_count).argsort(1) % branch_count
        mask = branch_indices[:, None] == torch.arange(branch_count)[:, None]
        self.register_buffer("mask", mask.flatten(0, 1).float())
        row_count = unit_count * branch_count
        bound = 0.1 * (3 / row_count) ** 0.5
        self.weight = nn.Parameter(torch.empty(row_count, input_count).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(unit_count))

    def forward(self, x: Tensor) -> Tensor:
        branch_sums = linear(x, self.weight * self.mask).unflatten(1, (len(self.bias), -1))
        return branch_sums.max(2).values + self.bias


def build_denn(
    input_count: int, widths: Sequence[int], branch_count: int, class_count: int
) -> nn.Module:
    layers = [MaskedDendrites(*sizes, branch_count) for sizes in pairwise([input_count, *widths])]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], class_count))


def _build_normalized_convolution(in_channels: int, channels: int, size: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, channels, size, padding=size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(channels)]


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_build_normalized_convolution(1, channels, 3),
            nn.ReLU(inplace=True),
            Glia(channels, 1, 1),
            *_build_normalized_convolution(channels, channels, 3),
        )
        self.shortcut = nn.Sequential(*_build_normalized_convolution(1, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x))


def build_glia_cnn(image_size: int, channels: int, width: int, is_residual: bool) -> nn.Module:
    """Build one convolutional stage and a dense layer of `width` units, for square grey images."""
    network = nn.Sequential(
        _ResidualBlock(channels) if is_residual else nn.Conv2d(1, channels, 3, padding=1),
        nn.ReLU(inplace=True),
        Glia(channels, 1, 1),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(channels * (image_size // 2) ** 2, width),
        nn.ReLU(inplace=True),
        Glia(width),
        nn.Linear(width, 10),
    )
    return network.to(memory_format=torch.channels_last)


class GliaLSTM(nn.Module):
    """A glia LSTM over an image's rows. It projects the inputs of all time steps at once."""

    def __init__(self, input_count: int, unit_count: int) -> None:
        super().__init__()
        self.projection = nn.Linear(input_count, 4 * unit_count)
        self.recurrence = nn.Linear(unit_count, 4 * unit_count, bias=False)
        self.output = nn.Linear(unit_count, 10)

    def forward(self, x: Tensor) -> Tensor:
        hidden = x.new_zeros(len(x), self.output.in_features)
        cell = hidden
        glia = hidden
        steps_since_firing = hidden + torch.inf
        for projected in self.projection(x[:, 0].transpose(0, 1)).unbind():
            glia, steps_since_firing = _update_glia(hidden, glia, steps_since_firing)
            gates = projected.addmm(hidden, self.recurrence.weight.t())
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
            candidate = candidate.add(glia, alpha=ALPHA).tanh()
            cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate)
            hidden = output_gate.sigmoid() * cell.tanh()
        return self.output(hidden)


class GliaRNN(nn.Module):
    """A glia RNN from tokens (batch, steps) to next-token logits (batch, tokens, steps)."""

    def __init__(self, token_count: int, embedding_size: int, unit_count: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            nn.Embedding(token_count, embedding_size), nn.Linear(embedding_size, unit_count)
        )
        self.recurrence = nn.Linear(unit_count, unit_count, bias=False)
        self.output = nn.Linear(unit_count, token_count)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.zeros(len(x), self.output.in_features)
        glia = hidden
        steps_since_firing = hidden + torch.inf
        hidden_states = []
        for projected in self.projection(x.t()).unbind():
            glia, steps_since_firing = _update_glia(hidden, glia, steps_since_firing)
            preactivation = projected.addmm(hidden, self.recurrence.weight.t())
            hidden = preactivation.add(glia, alpha=ALPHA).tanh()
            hidden_states.append(hidden)
        return self.output(torch.stack(hidden_states, 1)).transpose(1, 2)


def _update_glia(hidden: Tensor, glia: Tensor, steps_since_firing: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next `glia` and `steps_since_firing`, with a refractory period of `TAU` steps."""
    is_firing = (hidden > THETA) & (steps_since_firing >= TAU)
    next_glia = torch.where(is_firing, 1, GAMMA * glia)
    return next_glia, torch.where(is_firing, 0, steps_since_firing + 1)


class DNM(nn.Module):
    """A classical dendritic neuron for each class."""

    def __init__(self, input_count: int, branch_count: int, class_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(class_count, branch_count, input_count, 1))
        self.threshold = nn.Parameter(torch.randn(class_count, branch_count, input_count, 1))

    def forward(self, x: Tensor) -> Tensor:
        synapses = torch.addcmul(-5 * self.threshold, 5 * self.weight, x.t().contiguous()).sigmoid()
        return 5 * (synapses.prod(2).sum(1).t() - 0.5)
