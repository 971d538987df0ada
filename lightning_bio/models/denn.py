"""The dendritic network DENN, and the sparse one of Chavlis and Poirazi (2025), DANN."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from lightning_bio.errors import check_range
from lightning_bio.models.mlp import (
    DEFAULT_HIDDEN,
    DEFAULT_LR,
    MAX_WIDTH,
    GliaCounts,
    Init,
    build_glia_layer,
    build_perceptron,
)
from lightning_bio.nn import DendriticLinear, SparseLinear
from lightning_bio.nn.glia import ALPHA, GAMMA, THETA
from lightning_bio.train.supervised import Supervised

_LEAKY_RELU_SLOPE = 0.1


class DENN(Supervised):
    """Dendritic hidden layers, whose maximum is their only nonlinearity, and a dense output.

    Args:
        hidden: The width of each hidden layer.
        branches: Branches per neuron.
        init: The weight initialisation: torch's, or the small weights of the paper's authors.
        glia: Glial cells on each dendritic neuron's output, as in GliaMLP; by default none.
        alpha: The strength of one glial cell, in [0, 1].
        gamma: The decay factor: the fraction of its level that a cell keeps when it does not fire,
            in [0, 1].
        theta: The threshold: a neuron's glia fire when its output is above this, in [0, 1].
        dropout: The dropout probability after each hidden layer.
        lr: Adam's learning rate.
    """

    def __init__(
        self,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        branches: int = 2,
        init: Init = "torch",
        glia: GliaCounts | None = None,
        alpha: float = ALPHA,
        gamma: float = GAMMA,
        theta: float = THETA,
        dropout: float = 0.0,
        lr: float = DEFAULT_LR,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, **kwargs)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build a perceptron of `DendriticLinear` hidden layers, with glia if `glia` is set."""
        # Without an activation, input coupling and output coupling are equivalent.
        options = {**self.hparams, "coupling": "output"}
        hidden = options["hidden"]

        def build_hidden_layer(index: int, in_features: int) -> list[nn.Module]:
            dendrites = DendriticLinear(in_features, hidden[index], options["branches"])
            if options["glia"] is None:
                return [dendrites]
            return [dendrites, build_glia_layer(options, hidden, index, nn.Identity())]

        return build_perceptron(
            input_shape,
            hidden,
            num_classes,
            build_hidden_layer,
            options["init"],
            options["dropout"],
        )


class DANN(Supervised):
    """Dendrites that each sample a few inputs, somata that sum their own, and a dense output.

        dendrite = leaky_relu(w · x[its synapses] + b, 0.1)
        soma     = leaky_relu(c · its dendrites + b, 0.1)

    Args:
        hidden: The number of somata (neurons) in each hidden layer.
        dendrites: Dendrites per soma.
        synapses: Inputs per dendrite.
        sampling: Whether the first layer's dendrites read random inputs, or those around a random
            position.
        dropout: The dropout probability after each layer's somata.
        lr: Adam's learning rate.
    """

    def __init__(
        self,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        dendrites: int = 8,
        synapses: int = 16,
        sampling: Literal["random", "local"] = "random",
        dropout: float = 0.0,
        lr: float = DEFAULT_LR,
        **kwargs: Any,
    ) -> None:
        check_range("dendrites", dendrites, 1)
        check_range("somata × dendrites", max(hidden, default=1) * dendrites, 1, MAX_WIDTH)
        super().__init__(lr=lr, **kwargs)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build a perceptron whose hidden layers are sparse dendrites followed by somata."""
        options = self.hparams

        def build_hidden_layer(index: int, in_features: int) -> list[nn.Module]:
            """Return the sparse dendrites and somata of layer `index`, with their activations."""
            soma_count = options["hidden"][index]
            dendrites_per_soma = options["dendrites"]
            dendrite_count = soma_count * dendrites_per_soma
            # Only the first layer's inputs have positions, which local sampling needs.
            shape = input_shape if index == 0 else [in_features]
            sampling: Literal["random", "local"] = options["sampling"] if index == 0 else "random"
            return [
                SparseLinear(shape, dendrite_count, options["synapses"], sampling),
                nn.LeakyReLU(_LEAKY_RELU_SLOPE),
                SparseLinear(dendrite_count, soma_count, dendrites_per_soma, "consecutive"),
                nn.LeakyReLU(_LEAKY_RELU_SLOPE),
            ]

        network = build_perceptron(
            input_shape,
            options["hidden"],
            num_classes,
            build_hidden_layer,
            dropout=options["dropout"],
        )
        output_layer = network[-1]
        nn.init.xavier_uniform_(output_layer.get_parameter("weight"))
        nn.init.zeros_(output_layer.get_parameter("bias"))
        return network
