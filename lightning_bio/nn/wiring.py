"""Layers whose connections are determined by a seed, so that a checkpoint stores only that seed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_bio.errors import check_range
from lightning_bio.internals import get_tensor_version

_SEED_BIT_COUNT = 63


class Wired(nn.Module, ABC):
    """A layer with integer index tables that are computed from `seed`.

    The tables are plain attributes and not buffers, since weight averaging would round them.

    Attributes:
        seed_bits: The bits of `seed` as floats. Through this buffer, the seed reaches each layer
            to which the buffers are copied.
    """

    weight: Tensor
    seed: int
    seed_bits: Tensor
    _bits_version: int
    """The version counter of `seed_bits` when it was last compared with `seed`."""
    _laid_on: torch.device
    """The device of the index tables."""

    @abstractmethod
    def compute_index_tables(self) -> dict[str, Tensor]:
        """Return the index tables for `self.seed`, by attribute name."""

    def initialize_wiring(self, seed: int | None) -> None:
        """Build the tables from `seed`, or a random seed. `self.weight` must already exist."""
        check_range("seed", seed or 0, 0, 2**_SEED_BIT_COUNT - 1)
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self.rewire()
        # Pickled layers refer to these three functions by name.
        self.register_state_dict_post_hook(_save_seed)
        self.register_load_state_dict_pre_hook(_load_seed)
        self.register_load_state_dict_post_hook(Wired.rewire)

    def rewire(self, _: object = None) -> None:
        """Rebuild `seed_bits` and the index tables from `self.seed`."""
        bits = self.weight.new_tensor([self.seed >> index & 1 for index in range(_SEED_BIT_COUNT)])
        self.register_buffer("seed_bits", bits, persistent=False)
        self._bits_version = get_tensor_version(bits)
        self._build_index_tables()

    def sync_wiring(self) -> None:
        """Adopt the seed of another layer whose buffers were copied to this one, as DDP does."""
        if not torch.compiler.is_compiling() or (dist.is_available() and dist.is_initialized()):
            self._read_seed_bits()

    @torch.compiler.disable
    def _read_seed_bits(self) -> None:
        """Decode `seed` from `seed_bits` if they changed, and rebuild the index tables."""
        version = get_tensor_version(self.seed_bits)
        if version == self._bits_version:
            return
        self._bits_version = version
        if self.seed_bits.is_meta:
            return
        bits = (self.seed_bits > 0.5).tolist()
        seed = sum(bit << index for index, bit in enumerate(bits))
        if seed != self.seed:
            self.seed = seed
            self._build_index_tables()

    def _build_index_tables(self) -> None:
        device = self.weight.device
        self._laid_on = device
        with torch.inference_mode(False):
            for name, table in self.compute_index_tables().items():
                vars(self)[name] = table.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Also move the index tables, since torch applies `fn` only to parameters and buffers."""
        self.sync_wiring()
        super()._apply(fn, recurse)
        self._bits_version = get_tensor_version(self.seed_bits)
        if self.weight.is_meta:  # only the tables' shapes matter, so they are not recomputed
            for name, value in list(vars(self).items()):
                if isinstance(value, Tensor):
                    vars(self)[name] = value.to("meta")
            self._laid_on = self.weight.device
        elif self._laid_on != self.weight.device:
            self.rewire()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bits_version = -1  # the copy of `seed_bits` has a new version counter


def _save_seed(layer: Wired, state_dict: dict[str, Tensor], prefix: str, _: object) -> None:
    layer.sync_wiring()
    state_dict[f"{prefix}seed"] = torch.tensor(layer.seed, device="cpu")


def _load_seed(
    layer: Wired,
    state_dict: dict[str, Tensor],
    prefix: str,
    local_metadata: object,
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_messages: list[str],
) -> None:
    """Move the seed from `state_dict` to `layer`, or report it as missing or not int64."""
    key = f"{prefix}seed"
    seed = state_dict.pop(key, None)
    if seed is None:
        missing_keys.append(key)
    elif seed.dtype != torch.int64:
        error_messages.append(f"{key} determines the connections, and cannot be averaged or cast")
    else:
        layer.seed = int(seed)


def generate_random_keys(seed: int, row_count: int, column_count: int) -> NDArray[np.uint64]:
    """Return distinct pseudorandom integers for `seed`, shaped (`row_count`, `column_count`).

    Checkpoints store only the seed, so these values must never change. They therefore come from
    SplitMix64, which is implemented here, and not from a library's generator.
    """
    keys = np.arange(1, row_count * column_count + 1, dtype=np.uint64)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys.reshape(row_count, column_count)


def compute_input_order(seed: int, unit_count: int, input_count: int) -> Tensor:
    """Return a permutation of the inputs for each unit, shaped (`unit_count`, `input_count`)."""
    keys = generate_random_keys(seed, unit_count, input_count)
    return torch.from_numpy(keys.argsort(1).astype(np.int32))


def compute_branch_starts(input_count: int, branch_count: int) -> Tensor:
    """Return the index at which each branch starts in a unit's order, followed by `input_count`.

    If the inputs do not divide evenly, the first branches get one more each. All empty branches
    sum to 0, so only one of them is included.
    """
    branch_size, remainder = divmod(input_count, branch_count)
    indices = torch.arange(min(branch_count, input_count + 1) + 1, device="cpu")
    return (indices * branch_size + indices.clamp(max=remainder)).int()


def compute_branch_indices(order: Tensor, starts: Tensor) -> Tensor:
    """Return the branch of each input under `order` and `starts`, shaped (units, inputs)."""
    positions = torch.arange(order.shape[1], device=order.device)
    branch_by_position = torch.bucketize(positions, starts[1:], right=True).expand(order.shape)
    return torch.empty_like(order, dtype=torch.long).scatter_(1, order.long(), branch_by_position)
