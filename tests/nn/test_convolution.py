import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lightning_bio.models import GliaCNN


def create_network(shape, channels=(5,), **options):
    return GliaCNN(channels, [], input_shape=shape, num_classes=3, **options).network


def run_step(network, x, grad):
    out = network(x)
    return out, torch.autograd.grad(out, network.parameters(), grad), network.state_dict()


@pytest.mark.slow
@given(
    input_channels=st.integers(1, 4),
    pooled_size=st.tuples(st.integers(2, 7), st.integers(2, 7)),
    batch_size=st.integers(1, 40),
    stage_count=st.integers(1, 2),
)
def test_fused_kernel_equals_separate_modules(input_channels, pooled_size, batch_size, stage_count):
    torch.manual_seed(batch_size)
    shape = (input_channels, 2 * pooled_size[0], 2 * pooled_size[1])
    glia_counts = [[0, 1, 2, 3, 4], 1][:stage_count]
    network = create_network(shape, [5, 3][:stage_count], glia=glia_counts, theta=0.2)
    reference = nn.Sequential(*copy.deepcopy(network))
    for is_training in (True, True, False):
        x = torch.randn(batch_size, *shape)
        x[:, :, :3] = 0  # on a blank background, the values in a pooling window tie
        grad = torch.randn(batch_size, 3)
        assert network._find_fusable_stage(x)
        actual = run_step(network.train(is_training), x, grad)
        expected = run_step(reference.train(is_training), x, grad)
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_nan_propagates_only_within_its_sample():
    x = torch.randn(2, 1, 6, 6)
    x[1, 0, 5, 5] = torch.nan
    assert create_network((1, 6, 6))(x).isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 7, 6), {}), ((1, 6, 6), {"coupling": "input"}), ((1, 6, 6), {"activation": "tanh"})],
)
def test_unsupported_stage_falls_back_to_the_modules(shape, options):
    network = create_network(shape, **options).eval()
    x = torch.randn(4, *shape)
    assert torch.equal(network(x), nn.Sequential(*network)(x))


def test_input_gets_its_gradient():
    x = torch.randn(2, 1, 6, 6, requires_grad=True)
    create_network((1, 6, 6))(x).sum().backward()
    assert x.grad.any()


def test_forward_hook_on_the_first_convolution_is_called():
    network = create_network((1, 6, 6))
    shapes = []
    network[0][0].register_forward_hook(lambda module, args, out: shapes.append(out.shape))
    network(torch.randn(2, 1, 6, 6))
    assert shapes == [(2, 5, 6, 6)]
