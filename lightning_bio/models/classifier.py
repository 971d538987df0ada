"""A user's own network as a LightningModule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_bio.errors import InputError
from lightning_bio.train.supervised import Supervised, collect_layer_state


class Classifier(Supervised):
    """Trains any module that maps a batch to class logits, or to standardised numeric targets.

    Args:
        network: The module, or a list of layers to apply in order.
    """

    def __init__(self, network: nn.Module | list[nn.Module], **kwargs: Any) -> None:
        # The base class would build a network if it were given `input_shape`.
        input_shape = kwargs.pop("input_shape", None)
        super().__init__(**kwargs)
        self._tried_on: tuple[tuple[int, ...], int] | None = None
        """The input shape and class count with which the network was last checked."""
        self.input_shape = None if input_shape is None else tuple(input_shape)
        self.network = nn.Sequential(*network) if isinstance(network, list) else network
        self.as_built = collect_layer_state(self.network)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Return the network, after checking that it maps `input_shape` to `num_classes` outputs.

        The forward pass also initialises any lazy layers.
        """
        training_modes = {module: module.training for module in self.network.modules()}
        parameter = next(self.network.parameters(), torch.empty(0))
        try:
            with torch.no_grad():
                x = torch.zeros(2, *input_shape, dtype=parameter.dtype, device=parameter.device)
                output_shape = tuple(self.network.eval()(x).shape)
        except RuntimeError as error:
            raise InputError(
                f"the network does not take samples of shape {tuple(input_shape)}: {error}"
            ) from error
        finally:
            for module, is_training in training_modes.items():
                module.training = is_training
        if output_shape != (2, num_classes):
            raise InputError(
                f"the network gives outputs of shape {output_shape[1:]}, but the data have"
                f" {num_classes} classes or targets; it must give (batch, {num_classes})"
            )
        return self.network

    def adapt_to(self, data: object) -> None:
        """Adopt the task of `data` and check the network on their sizes, if they declare any."""
        if not (hasattr(data, "input_shape") and hasattr(data, "num_classes")):
            return
        self.adapt_task_to(data)
        input_shape = tuple(data.input_shape)
        # The check runs only once, since a forward pass may draw random numbers.
        if (input_shape, data.num_classes) != self._tried_on:
            self.make_network(input_shape, data.num_classes)
            self.input_shape = input_shape
            self._tried_on = input_shape, data.num_classes
            self.hparams["num_classes"] = data.num_classes
