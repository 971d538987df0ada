"""How `Batches` shards an epoch between ranks."""

import pytest
import torch

from lightning_bio.batches import Batches, Samples

pytestmark = pytest.mark.parametrize("world_size", [1, 2, 3])


def iterate_epochs(world_size):
    """For several data sizes, yield the row count and the batches of each of `world_size` ranks."""
    for row_count in [*range(2 * world_size, 30), 259]:
        rows = torch.arange(row_count)
        samples = Samples(rows, rows, rows)
        loaders = [Batches(samples, 4, 0, rank, world_size) for rank in range(world_size)]
        yield row_count, [[labels for _, labels in loader] for loader in loaders]


def test_all_ranks_take_the_same_number_of_steps(world_size):
    for _, shards in iterate_epochs(world_size):
        assert len({len(shard) for shard in shards}) == 1


def test_every_batch_has_at_least_two_rows(world_size):
    for _, shards in iterate_epochs(world_size):
        assert min(len(batch) for shard in shards for batch in shard) >= 2


def test_every_row_is_used_exactly_once(world_size):
    for row_count, shards in iterate_epochs(world_size):
        used_rows = torch.cat([batch for shard in shards for batch in shard])
        assert used_rows.sort().values.tolist() == list(range(row_count))
