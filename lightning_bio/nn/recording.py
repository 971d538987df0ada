"""Counting how often a model's glia fire and its branches win, during forward passes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bio.nn.dendritic import Branching
from lightning_bio.nn.dendritic_conv import DendriticConv2d
from lightning_bio.nn.glia import Glia, compute_firing_fraction
from lightning_bio.nn.neurons import BranchedNeuron, Neurons
from lightning_bio.nn.recurrent import GliaRecurrent, Recurrence, RecurrentState
from lightning_bio.nn.scopes import unseen

_MAX_SUMS_PER_CHUNK = 1 << 24


class ActivityRecorder:
    """Accumulates counts for each layer of a model, by the layer's path.

    Attributes:
        glia: Shaped (neurons, 2): how often the cells were silent, and how often they fired.
        branches: Shaped (neurons, branches): how often each branch had the largest output.
    """

    def __init__(self) -> None:
        self.glia: dict[str, Tensor] = {}
        self.branches: dict[str, Tensor] = {}

    @contextmanager
    def attach_to(self, model: nn.Module) -> Iterator[None]:
        """Record the block's calls of `model`, in evaluation mode so that they change nothing."""
        with ExitStack() as stack, torch.no_grad():
            for path, module in model.named_modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if isinstance(module, GliaRecurrent):
                    stack.callback(delattr, module, "recording_hook")
                    module.recording_hook = partial(self._record_recurrent_glia, path)
                elif isinstance(module, Glia):
                    # The hook calls the activation, which a converted model must not count.
                    hook = partial(unseen, self._record_glia, path)
                    stack.callback(module.register_forward_pre_hook(hook).remove)
                elif isinstance(module, Branching | Neurons | BranchedNeuron):
                    hook = partial(self._record_branches, path)
                    stack.callback(module.register_forward_pre_hook(hook).remove)
            yield

    def _record_glia(self, path: str, layer: Glia, args: tuple[Any, ...]) -> None:
        """Count, under `path`, how often each neuron's glia in `layer` are silent or fire."""
        activation = args[1] if len(args) > 1 else layer.activation
        y = activation(args[0].clone())
        y = y.movedim(layer.dim if y.ndim > 1 else 0, -1).reshape(-1, len(layer.theta))
        theta = layer.compute_settings()[0]
        if layer.is_basic:
            firings = y > theta
        else:
            firings = compute_firing_fraction(y, theta, layer.spread, layer.count)
        firing_counts = firings.sum(0).double().cpu()
        counts = torch.stack([len(y) - firing_counts, firing_counts], 1)
        self.glia[path] = self.glia.get(path, 0) + counts

    def _record_recurrent_glia(
        self,
        path: str,
        name: str,
        recurrence: Recurrence,
        outputs: Tensor,
        lengths: Tensor,
        initial_state: RecurrentState,
    ) -> None:
        """Replay the glia from `initial_state` and `outputs`: the kernel stores no firings."""
        h, _, g, steps_since_firing = initial_state
        for step, next_h in enumerate(outputs):
            g, steps_since_firing = recurrence.update_glia(h, g, steps_since_firing)
            has_fired = steps_since_firing[step < lengths] == 0
            _add_counts(self.glia, f"{path}.{name}".lstrip("."), has_fired.long(), 2)
            h = next_h

    def _record_branches(
        self, path: str, layer: Branching | Neurons | BranchedNeuron, args: tuple[Tensor, ...]
    ) -> None:
        """Count, under `path`, how often each branch of `layer` is the largest for `args`."""
        x = args[0]
        if isinstance(layer, Neurons):
            x = layer.scale_inputs(x)
            layer = layer.neuron
        if isinstance(layer, DendriticConv2d):
            x = nn.functional.unfold(x, *layer.geometry).mT
        x = x.reshape(-1, x.shape[-1])
        if isinstance(layer, BranchedNeuron):
            log_products = layer.compute_log_products(x)
            _add_counts(self.branches, path, log_products.argmax(1).t(), log_products.shape[1])
            return
        weight = layer.dense_weight().flatten(2)
        for rows in x.split(max(_MAX_SUMS_PER_CHUNK // weight.shape[:2].numel(), 1)):
            sums = torch.einsum("ri,nbi->rnb", rows, weight)
            _add_counts(self.branches, path, sums.argmax(2), layer.branches)


def _add_counts(counts: dict[str, Tensor], path: str, outcomes: Tensor, outcome_count: int) -> None:
    """Add each neuron's histogram of `outcomes` (samples, neurons) to `counts[path]`."""
    neuron_count = outcomes.shape[1]
    bin_indices = outcomes.cpu() + outcome_count * torch.arange(neuron_count)
    histogram = bin_indices.flatten().bincount(minlength=outcome_count * neuron_count)
    counts[path] = counts.get(path, 0) + histogram.view(neuron_count, outcome_count)
