"""A layer that stores and computes only its synapses (after Chavlis and Poirazi, 2025)."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bio.errors import InputError, check_range
from lightning_bio.internals import is_functorch_active
from lightning_bio.nn.wiring import Wired, generate_random_keys

Sampling = Literal["random", "local", "consecutive"]


class SparseLinear(Wired):
    """Like `nn.Linear`, but each unit reads only a few inputs.

        out[u] = sum over k of weight[u, k] * x[sources[u, k]] + bias[u]

    Args:
        input_shape: The shape of a sample before it was flattened. If it has three axes, the first
            is the channels.
        out_features: The number of units.
        synapses: Inputs per unit. If the layer has fewer inputs, each unit reads them all.
        sampling: "random" draws any inputs. "local" takes the positions nearest a random centre,
            ring by ring, in every channel. "consecutive" gives each unit its own block of inputs.
        seed: Determines the sources. By default it is drawn from torch's generator.
    """

    sources: Tensor

    def __init__(
        self,
        input_shape: int | Sequence[int],
        out_features: int,
        synapses: int,
        sampling: Sampling = "random",
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        shape = (input_shape,) if isinstance(input_shape, int) else tuple(input_shape)
        self.in_features = math.prod(shape)
        self.out_features = out_features
        check_range("the number of inputs", self.in_features, 1)
        check_range("out_features", out_features, 1)
        check_range("synapses", synapses, 1)
        if sampling not in get_args(Sampling):
            choices = ", ".join(get_args(Sampling))
            raise InputError(f"sampling must be one of {choices}, not {sampling!r}")
        if sampling == "consecutive" and self.in_features != out_features * synapses:
            raise InputError(
                f"consecutive sampling needs {out_features * synapses} inputs"
                f" (out_features × synapses), not {self.in_features}"
            )
        self.sampling = sampling
        self.places: tuple[int, ...] = (self.in_features,)
        """The shape of the grid of positions that are sampled, which has no channel axis."""
        if sampling == "local":
            self.places = shape[1:] if len(shape) > 2 else shape
        position_count = math.prod(self.places)
        channel_count = self.in_features // position_count
        source_count = min(synapses, position_count) * channel_count
        self.weight = nn.Parameter(torch.empty(out_features, source_count))
        self.bias = nn.Parameter(torch.zeros(out_features))
        bound = math.sqrt(6 / (self.in_features + out_features))  # Glorot's, for the dense shape
        nn.init.uniform_(self.weight, -bound, bound)
        self.initialize_wiring(seed)

    def compute_index_tables(self) -> dict[str, Tensor]:
        """Return `sources`, the indices of the inputs that each unit reads under `sampling`."""
        position_count = math.prod(self.places)
        if self.sampling == "consecutive":
            positions = torch.arange(position_count, dtype=torch.int32, device="cpu")
            return {"sources": positions.view(self.out_features, -1)}
        # Each unit reads the positions with the smallest keys.
        keys = generate_random_keys(self.seed, self.out_features, position_count)
        if self.sampling == "local":
            coordinates = np.indices(self.places, np.int32).reshape(len(self.places), 1, -1)
            centres = coordinates[:, 0, keys.argmin(1), None]
            distances = np.abs(coordinates - centres).max(0).astype(np.uint64)
            keys = distances << np.uint64(44) | keys >> np.uint64(20)  # random bits break ties
        channel_count = self.in_features // position_count
        synapse_count = self.weight.shape[1] // channel_count
        selected = np.sort(keys.argpartition(synapse_count - 1, 1)[:, :synapse_count])
        sources = np.hstack(
            [selected + channel * position_count for channel in range(channel_count)]
        )
        return {"sources": torch.from_numpy(sources.astype(np.int32))}

    def forward(self, x: Tensor) -> Tensor:
        """Return each unit's weighted sum of its `sources` in `x`, plus its bias."""
        if x.shape[-1] != self.in_features:
            raise RuntimeError(
                f"expected {self.in_features} inputs, got the shape {tuple(x.shape)}"
            )
        self.sync_wiring()
        if torch.compiler.is_compiling() or is_functorch_active() or not x.numel():
            return (x[..., self.sources.long()] * self.weight).sum(-1) + self.bias
        # This computes the same without a copy of the batch for each synapse. An input's values
        # over the batch are its embedding.
        embeddings = x.reshape(-1, self.in_features).t().to(self.weight.dtype).contiguous()
        sums = nn.functional.embedding_bag(
            self.sources, embeddings, mode="sum", per_sample_weights=self.weight
        )
        return (sums + self.bias[:, None]).t().reshape(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.weight.shape[1]}, {self.sampling!r}"
