"""Batching by indexing in-memory tensors, which avoids a DataLoader's per-sample overhead."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor


class IndexableInputs(Protocol):
    """A tensor of samples, or a compact representation that creates a batch on demand."""

    def index_select(self, dim: int, index: Tensor) -> Tensor: ...

    def to(self, device: torch.device) -> Self: ...


@runtime_checkable
class BagOfWordsInputs(Protocol):
    """Multi-hot inputs: 1 at each token of a sample, except the padding token, and 0 elsewhere."""

    def get_token_table(self) -> tuple[Tensor, Tensor, int]:
        """Return the concatenated tokens, the samples' offsets into them, and the input width."""


@dataclass(frozen=True)
class Samples:
    """A split: the indices `rows` into inputs `x` and targets `y`, which splits can share."""

    x: IndexableInputs
    y: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)


class RowOrder:
    """The sampler of `Batches`: a permutation of `size` rows for each epoch.

    The permutation depends only on `seed` and the epoch. A member of a population therefore gets
    the order that it would get alone, and a resumed run gets that of an uninterrupted one.
    """

    def __init__(self, size: int, seed: int | None) -> None:
        self.size = size
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Select the `epoch` of the next pass. Lightning calls this on a loader's `sampler`."""
        self.epoch = epoch

    def draw_permutation(self) -> Tensor:
        """Return the permutation of the current epoch, and advance to the next epoch."""
        permutation = compute_permutation(self.size, self.seed, self.epoch)
        if self.seed is not None:
            self.epoch += 1
        return permutation


def compute_permutation(size: int, seed: int | None, epoch: int) -> Tensor:
    """Return the order of `size` rows in `epoch`, which is the identity if `seed` is None."""
    if seed is None:
        return torch.arange(size)
    return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(size))


class Batches:
    """A data loader that yields (inputs, labels), reshuffled each epoch unless `seed` is None.

    In distributed training, each rank takes its shard of the batch that a single device would get
    with `batch_size * world_size`. Shards are not padded with repeated samples, so the last ones
    may differ in size. A last batch with fewer than two samples per rank is merged into the
    previous batch.

    Attributes:
        sizes: The size of each batch, over all ranks.
        ranks: The number of ranks.
    """

    batch_sampler = None  # Lightning reads this attribute of every loader that has a `sampler`

    def __init__(
        self,
        samples: Samples,
        batch_size: int,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.rank = rank
        self.ranks = world_size
        self.samples = samples
        self.sampler = RowOrder(len(samples), seed)
        global_batch_size = batch_size * world_size
        full_batch_count, remainder = divmod(len(samples), global_batch_size)
        self.sizes = [global_batch_size] * full_batch_count
        if full_batch_count and remainder < 2 * world_size:
            self.sizes[-1] += remainder  # BatchNorm needs two samples on every rank
        elif remainder:
            self.sizes.append(remainder)

    @property
    def feeds(self) -> list[Samples]:
        """The distinct sets of samples that the members of a population read."""
        return [self.samples]

    def get_feed_index(self, member: int) -> int:
        """Return the index in `feeds` of the samples that `member` reads."""
        return 0

    def draw_epoch_order(self) -> tuple[Tensor, Tensor]:
        """Return the next epoch's row indices and their labels, each (feeds, samples, ...)."""
        rows = self.samples.rows[self.sampler.draw_permutation()].to(self.samples.y.device)
        return rows[None], self.samples.y[rows][None]

    def gather_batch(self, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels of one batch, given its (feeds, batch) `rows`."""
        return self.samples.x.index_select(0, rows[0]), labels[0]

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> "EpochIterator":
        return EpochIterator(self)


class EpochIterator(Iterator[tuple[Tensor, Tensor]]):
    """One pass over `batches`.

    The order is drawn at the first batch, because Lightning sets the epoch after it calls `iter`.

    Args:
        start: The index of the first batch.
        stop: The index after the last batch; by default, the number of batches.
    """

    def __init__(self, batches: Batches, start: int = 0, stop: int | None = None) -> None:
        self.batches = batches
        self.next_index = start
        self._stop = len(batches) if stop is None else stop

    def __next__(self) -> tuple[Tensor, Tensor]:
        if self.next_index == self._stop:
            raise StopIteration
        offset, batch_size = self._consume_batches(1)
        shard = slice(offset + self.batches.rank, offset + batch_size, self.batches.ranks)
        rows, labels = self._order
        return self.batches.gather_batch(rows[:, shard], labels[:, shard])

    def take_batches(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the row indices and labels of the next `count` batches, (feeds, count, batch).

        These batches must have equal sizes.
        """
        offset, batch_size = self._consume_batches(count)
        rows, labels = (tensor.narrow(1, offset, count * batch_size) for tensor in self._order)
        shape = (len(rows), count, batch_size)
        return rows.view(shape), labels.view(*shape, *labels.shape[2:])

    def _consume_batches(self, count: int) -> tuple[int, int]:
        """Advance by `count` batches, and return the first one's offset in the order and size."""
        index = self.next_index
        self.next_index += count
        return index * self.batches.sizes[0], self.batches.sizes[index]

    @cached_property
    def _order(self) -> tuple[Tensor, Tensor]:
        return self.batches.draw_epoch_order()


class Feature(NamedTuple):
    """The meaning of one network input, in terms of the table column that it encodes.

    Attributes:
        category: The category that a one-hot input indicates; "" stands for a missing value.
        offset: The number that was subtracted from a numeric column.
        gap: The value imputed for a missing number, if the training rows had any.
    """

    column: str
    category: str | None = None
    offset: float = 0.0
    gap: float | None = None
