"""The estimates by which the training kernel skips zeros and assigns members to cores."""

import torch
from torch import nn

from lightning_bio.train.engines.cost_model import assign_bundles, is_skipping_zeros_faster


def test_zeros_are_skipped_in_one_hot_inputs():
    x = nn.functional.one_hot(torch.randint(50, (500, 8)), 50).flatten(1).float()
    assert is_skipping_zeros_faster(x, [64], batch_size=128)


def test_zeros_are_not_skipped_in_dense_inputs():
    assert not is_skipping_zeros_faster(torch.ones(500, 400), [64], batch_size=128)


def test_zeros_are_not_skipped_in_half_sparse_inputs():
    assert not is_skipping_zeros_faster(torch.randn(500, 400).relu(), [64], batch_size=128)


def test_bundles_balance_the_cores(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert sorted(assign_bundles([30, 10, 10, 10], feeds=[0] * 4)) == [[[0]], [[1, 2, 3]]]


def test_members_of_a_bundle_share_a_feed():
    (bundles,) = assign_bundles([10] * 4, feeds=[0, 1, 0, 1])
    assert sorted(bundles) == [[0, 2], [1, 3]]
