"""Convolutional and residual networks with glia or dendrites."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_bio.errors import InputError, check_range
from lightning_bio.models.mlp import (
    DEFAULT_HIDDEN,
    MAX_DEPTH,
    GliaCounts,
    build_glia_layer,
    build_perceptron,
)
from lightning_bio.nn import DendriticConv2d, DendriticLinear
from lightning_bio.nn.activations import ActivationName
from lightning_bio.nn.convolution import BasicBlock, ConvolutionalChain
from lightning_bio.nn.glia import ALPHA, GAMMA, THETA, Coupling
from lightning_bio.train.supervised import Supervised

MAX_CHANNELS = 4096
# Smaller feature maps are not pooled, so that any depth fits any image.
_MIN_POOLED_SIDE = 4


def check_channels(channels: Sequence[int]) -> None:
    """Raise `InputError` if `channels` has too few or too many stages, or an invalid count."""
    check_range("the number of stages", len(channels), 1, MAX_DEPTH)
    for channel_count in channels:
        check_range("a number of channels", channel_count, 1, MAX_CHANNELS)


def build_convolutional_network(
    model: Supervised,
    input_shape: Sequence[int],
    num_classes: int,
    build_stage: Callable[[int, int], nn.Module],
    build_hidden_layer: Callable[[int, int], list[nn.Module]],
) -> nn.Module:
    """Build a stage and 2 × 2 max pooling for each of the `channels` of `model`, then a perceptron.

    Args:
        model: The model, whose `hparams` have `channels`, `hidden` and `dropout`.
        input_shape: (channels, height, width).
        num_classes: The number of outputs.
        build_stage: Maps a stage's index and input channels to a module that keeps the image size.
        build_hidden_layer: As for `build_perceptron`.
    """
    if len(input_shape) != 3:
        raise InputError(
            f"{type(model).__name__} takes images, not samples of shape {tuple(input_shape)}"
        )
    options = model.hparams
    in_channels, height, width = input_shape
    layers = []
    for index, out_channels in enumerate(options["channels"]):
        layers.append(build_stage(index, in_channels))
        in_channels = out_channels
        if min(height, width) >= _MIN_POOLED_SIDE:
            layers.append(nn.MaxPool2d(2))
            height //= 2
            width //= 2
    head = build_perceptron(
        (in_channels, height, width),
        options["hidden"],
        num_classes,
        build_hidden_layer,
        dropout=options["dropout"],
    )
    # With channels last, pooling and convolutions vectorise.
    return ConvolutionalChain(*layers, *head).to(memory_format=torch.channels_last)


class _Convolutional(Supervised):
    """Stages that each end in 2 × 2 max pooling, then dense layers. With glia=0 it is plain.

    Args:
        channels: The channels of each stage.
        hidden: The width of each hidden dense layer.
        glia: Glia per neuron: one count for all, or a list with an entry for each stage and then
            each hidden layer. An entry is a count, or a list with a count for each neuron.
        alpha: The strength of one glial cell, in [0, 1]. Without `spread`, only the product of
            alpha and glia matters.
        gamma: The decay factor: the fraction of its level that a cell keeps when it does not fire,
            in [0, 1].
        theta: The threshold: a neuron's glia fire when its output is above this, in [0, 1].
        coupling: Whether the cells add to a neuron's output or to its input, or scale its output.
        spread: Space the thresholds of a neuron's glia evenly within theta ± this.
        learn: Train each neuron's alpha, gamma and theta by gradient, from the values given.
        activation: The activation of all layers but the last.
        dropout: The dropout probability after each hidden dense layer.
    """

    def __init__(
        self,
        channels: Sequence[int] = (32,),
        hidden: Sequence[int] = (128,),
        glia: GliaCounts = 1,
        alpha: float = ALPHA,
        gamma: float = GAMMA,
        theta: float = THETA,
        coupling: Coupling = "output",
        activation: ActivationName = "relu",
        dropout: float = 0.0,
        spread: float = 0.0,
        learn: bool = False,
        **kwargs: Any,
    ) -> None:
        check_channels(channels)
        super().__init__(**kwargs)

    @abstractmethod
    def build_stage(
        self, in_channels: int, out_channels: int, build_activation: Callable[[], nn.Module]
    ) -> nn.Module:
        """Build one stage, which keeps the image size. `build_activation` returns a new `Glia`."""

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build the convolutional stages and dense hidden layers, with glial activations."""
        channels = self.hparams["channels"]
        hidden = self.hparams["hidden"]

        def build_activation(index: int) -> nn.Module:
            name = self.hparams["activation"]
            activation = nn.ReLU(inplace=True) if name == "relu" else name
            return build_glia_layer(self.hparams, [*channels, *hidden], index, activation)

        def build_stage(index: int, in_channels: int) -> nn.Module:
            return self.build_stage(in_channels, channels[index], partial(build_activation, index))

        def build_hidden_layer(index: int, in_features: int) -> list[nn.Module]:
            return [nn.Linear(in_features, hidden[index]), build_activation(len(channels) + index)]

        return build_convolutional_network(
            self, input_shape, num_classes, build_stage, build_hidden_layer
        )


class GliaCNN(_Convolutional):
    """Each stage is one 3 × 3 convolution."""

    def build_stage(
        self, in_channels: int, out_channels: int, build_activation: Callable[[], nn.Module]
    ) -> nn.Module:
        return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, padding=1), build_activation())


class GliaResNet(_Convolutional):
    """Each stage is one basic residual block."""

    def build_stage(
        self, in_channels: int, out_channels: int, build_activation: Callable[[], nn.Module]
    ) -> nn.Module:
        return BasicBlock(in_channels, out_channels, build_activation)


class DendriticCNN(Supervised):
    """`GliaCNN`'s layout, with dendritic layers, whose maximum replaces the activation.

    Args:
        channels: The channels of each 3 × 3 convolution, which 2 × 2 max pooling follows.
        hidden: The width of each hidden layer after them.
        branches: Branches per filter and per neuron.
        dropout: The dropout probability after each hidden layer.
    """

    def __init__(
        self,
        channels: Sequence[int] = (32,),
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        branches: int = 2,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_channels(channels)
        super().__init__(**kwargs)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build a dendritic 3 × 3 convolution per stage, then dendritic hidden layers."""
        channels = self.hparams["channels"]
        hidden = self.hparams["hidden"]
        branches = self.hparams["branches"]

        def build_stage(index: int, in_channels: int) -> nn.Module:
            return DendriticConv2d(in_channels, channels[index], 3, branches, padding=1)

        def build_hidden_layer(index: int, in_features: int) -> list[nn.Module]:
            return [DendriticLinear(in_features, hidden[index], branches)]

        return build_convolutional_network(
            self, input_shape, num_classes, build_stage, build_hidden_layer
        )
