"""Multilayer perceptrons: plain, with glia, and with Maxout units."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

from torch import Tensor, nn

from lightning_bio.errors import InputError, check_range
from lightning_bio.nn import DendriticLinear, Glia
from lightning_bio.nn.activations import ActivationName, Gain, create_activation
from lightning_bio.nn.glia import ALPHA, GAMMA, THETA, Coupling
from lightning_bio.train.supervised import Supervised

MAX_WIDTH = 100_000
MAX_DEPTH = 1000
MAX_WEIGHTS = 1_000_000_000
# Plain and biological networks share these, so that their defaults compare fairly.
DEFAULT_HIDDEN = (128,)
DEFAULT_LR = 0.003

# The list has no item type, since jsonargparse takes quadratic time to check typed items.
GliaCounts = int | list  # type: ignore[type-arg]
WIDTH_OPTIONS = ("model.channels", "model.hidden")
Init = Literal["torch", "denn"]

_GLIA_OPTIONS = ("alpha", "gamma", "theta", "coupling", "spread", "learn")
_NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


def build_perceptron(
    input_shape: Sequence[int],
    hidden: Sequence[int],
    num_classes: int,
    build_hidden_layer: Callable[[int, int], list[nn.Module]],
    init: Init = "torch",
    dropout: float = 0.0,
) -> nn.Sequential:
    """Build a network that flattens its input, applies hidden layers, and ends in `nn.Linear`.

    Args:
        input_shape: The shape of one sample.
        hidden: The width of each hidden layer.
        num_classes: The number of outputs.
        build_hidden_layer: Maps a hidden layer's index and input width to its modules.
        init: The weight initialisation.
        dropout: The dropout probability after each hidden layer.
    """
    check_range("the number of hidden layers", len(hidden), 0, MAX_DEPTH)
    for width in hidden:
        check_range("a hidden width", width, 1, MAX_WIDTH)
    widths = [math.prod(input_shape), *hidden, num_classes]
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
    check_range("the number of weights", weight_count, 1, MAX_WEIGHTS)
    check_range("dropout", dropout, 0, 1)

    layers: list[nn.Module] = []
    for index in range(len(hidden)):
        layers += build_hidden_layer(index, widths[index])
        if dropout:
            layers.append(nn.Dropout(dropout))
    network = nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-2], num_classes))
    if init == "denn":
        network.apply(_initialize_denn_weights)
    return network


def build_glia_layer(
    options: Mapping[str, Any],
    widths: Sequence[int],
    index: int,
    activation: ActivationName | nn.Module,
) -> Glia:
    """Build the `Glia` of layer `index`, around `activation`.

    Args:
        options: The model's hyperparameters: `glia`, and any that `Glia` takes by the same name.
        widths: The width of each layer that has glia.
        index: The layer's index in `widths`.
        activation: The layer's activation, as a name or a module.
    """
    glia_options = {name: options[name] for name in _GLIA_OPTIONS if name in options}
    count = split_glia_counts(options["glia"], widths)[index]
    return Glia(widths[index], activation, count=count, **glia_options)


def list_layer_widths(settings: Mapping[str, Any]) -> list[int]:
    """Return the width of each layer that can have glia, from the flattened config `settings`."""
    widths = []
    for name in WIDTH_OPTIONS:
        value = settings.get(name, [])
        widths += value if isinstance(value, list) else [value]
    return widths


def split_glia_counts(glia: GliaCounts, widths: Sequence[int]) -> Sequence[int | list[int]]:
    """Return, for each layer of `widths`, one glia count or a count for each of its neurons.

    `glia` is one count, a list with an entry for each layer, or a flat list over all neurons.
    """
    if isinstance(glia, int):
        return [glia] * len(widths)
    counts = []
    for entry in glia:
        counts += entry if isinstance(entry, list) else [entry]
    for count in counts:
        if type(count) is not int:
            raise InputError(f"a glia count must be a whole number, not {count!r}")
    if len(glia) == len(widths):
        return glia
    if len(glia) == len(counts) == sum(widths):
        return [glia[start:stop] for start, stop in pairwise([0, *accumulate(widths)])]
    raise InputError(
        f"glia has {len(glia)} entries; give one for each layer ({len(widths)})"
        f" or for each neuron ({sum(widths)})"
    )


def _initialize_denn_weights(layer: nn.Module) -> None:
    """Give a dense or dendritic `layer` the small uniform weights of the DENN authors' code."""
    if isinstance(layer, DendriticLinear):
        fan = layer.out_features * layer.branches
    elif isinstance(layer, nn.Linear):
        fan = layer.in_features
    else:
        return
    bound = 0.1 * math.sqrt(3 / fan)
    nn.init.uniform_(layer.weight, -bound, bound)
    nn.init.zeros_(layer.get_parameter("bias"))


class MLP(Supervised):
    """A plain multilayer perceptron: the baseline.

    Args:
        hidden: The width of each hidden layer.
        activation: The hidden layers' activation.
        norm: BatchNorm or LayerNorm, before each activation.
        gain: Multiplies the hidden outputs: a control for the larger outputs that glia give.
        init: The weight initialisation: torch's, or the small weights of the DENN's authors.
        dropout: The dropout probability after each hidden layer.
        lr: Adam's learning rate.
    """

    def __init__(
        self,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        activation: ActivationName = "relu",
        norm: Literal["batch", "layer"] | None = None,
        gain: float = 1.0,
        init: Init = "torch",
        dropout: float = 0.0,
        lr: float = DEFAULT_LR,
        **kwargs: Any,
    ) -> None:
        check_range("gain", gain, 0)
        super().__init__(lr=lr, **kwargs)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build a perceptron whose hidden layers have an optional normalisation and gain."""
        options = self.hparams

        def build_hidden_layer(index: int, in_features: int) -> list[nn.Module]:
            width = options["hidden"][index]
            layers: list[nn.Module] = [nn.Linear(in_features, width)]
            if options["norm"]:
                layers.append(_NORMS[options["norm"]](width))
            layers.append(create_activation(options["activation"]))
            if options["gain"] != 1:
                layers.append(Gain(options["gain"]))
            return layers

        return build_perceptron(
            input_shape,
            options["hidden"],
            num_classes,
            build_hidden_layer,
            options["init"],
            options["dropout"],
        )


class GliaMLP(Supervised):
    """A multilayer perceptron whose hidden neurons drive glial cells.

    Args:
        hidden: The width of each hidden layer.
        glia: Glia per neuron: one count for all, or a list with an entry for each layer. An entry
            is a count, or a list with a count for each neuron.
        alpha: The strength of one glial cell, in [0, 1]. Without `spread`, only the product of
            alpha and glia matters.
        gamma: The decay factor: the fraction of its level that a cell keeps when it does not fire,
            in [0, 1].
        theta: The threshold: a neuron's glia fire when its output is above this, in [0, 1].
        coupling: Whether the cells add to a neuron's output or to its input, or scale its output.
        spread: Space the thresholds of a neuron's glia evenly within theta ± this.
        learn: Train each neuron's alpha, gamma and theta by gradient, from the values given.
        activation: The hidden layers' activation. The paper names none; our configs of its
            experiments use the sigmoid.
        dropout: The dropout probability after each hidden layer.
        lr: Adam's learning rate.
    """

    def __init__(
        self,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        glia: GliaCounts = 1,
        alpha: float = ALPHA,
        gamma: float = GAMMA,
        theta: float = THETA,
        coupling: Coupling = "output",
        activation: ActivationName = "relu",
        dropout: float = 0.0,
        lr: float = DEFAULT_LR,
        spread: float = 0.0,
        learn: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, **kwargs)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build a perceptron whose hidden activations have glia."""
        hidden = self.hparams["hidden"]

        def build_hidden_layer(index: int, in_features: int) -> list[nn.Module]:
            glia = build_glia_layer(self.hparams, hidden, index, self.hparams["activation"])
            return [nn.Linear(in_features, hidden[index]), glia]

        return build_perceptron(
            input_shape, hidden, num_classes, build_hidden_layer, dropout=self.hparams["dropout"]
        )


class Maxout(Supervised):
    """Each hidden unit outputs the largest of several dense weighted sums.

    This is the network of Goodfellow et al. (2013): the control for a dendritic layer's maximum.

    Args:
        hidden: The width of each hidden layer. The default gives about as many weights as a default
            DENN has.
        pieces: The number of weighted sums per unit.
        dropout: The dropout probability after each hidden layer.
        lr: Adam's learning rate.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (64,),
        pieces: int = 2,
        dropout: float = 0.0,
        lr: float = DEFAULT_LR,
        **kwargs: Any,
    ) -> None:
        check_range("pieces", pieces, 1)
        check_range("units × pieces", max(hidden, default=1) * pieces, 1, MAX_WIDTH)
        super().__init__(lr=lr, **kwargs)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build a perceptron whose hidden units each take the maximum of `pieces` sums."""
        hidden = self.hparams["hidden"]
        pieces = self.hparams["pieces"]

        def build_hidden_layer(index: int, in_features: int) -> list[nn.Module]:
            return [nn.Linear(in_features, hidden[index] * pieces), Largest(pieces)]

        return build_perceptron(
            input_shape, hidden, num_classes, build_hidden_layer, dropout=self.hparams["dropout"]
        )


class Largest(nn.Module):
    """The maximum of each `pieces` consecutive inputs: (..., units * pieces) to (..., units)."""

    def __init__(self, pieces: int) -> None:
        super().__init__()
        self.pieces = pieces

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.pieces)).amax(-1)
