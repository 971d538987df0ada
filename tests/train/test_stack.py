"""A `Stack` of built-in layers computes what its members do."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lightning_bio.nn import DendriticLinear, Glia
from lightning_bio.nn.dispatch import multiply_by_transpose
from lightning_bio.train.stacking.chain import build_chain, count_stacked_weights
from lightning_bio.train.stacking.stack import Stack

LAYERS_AFTER_LINEAR = {
    "glia": lambda width: [Glia(width, count=torch.randint(4, (width,)), theta=width / 10)],
    "input glia": lambda width: [Glia(width, "tanh", coupling="input", alpha=width / 10)],
    "batch norm": lambda width: [nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(inplace=True))],
    "layer norm": lambda width: [nn.LayerNorm(width), nn.ReLU()],
    "dendrites": lambda width: [DendriticLinear(width, width, width // 2 + 1), Glia(width)],
    "in place": lambda width: [nn.LeakyReLU(0.3, inplace=True)],
    "none": lambda width: [],
}


def build_network(widths, kind="glia", has_bias=True):
    """Return a float64 network with 6 inputs, hidden layers of `widths` and 3 outputs."""
    layers = [nn.Flatten()]
    input_count = 6
    for width in widths:
        layers += [nn.Linear(input_count, width, has_bias), *LAYERS_AFTER_LINEAR[kind](width)]
        input_count = width
    return nn.Sequential(*layers, nn.Linear(input_count, 3, has_bias)).double()


@pytest.mark.slow
@given(
    st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=5),
    st.sampled_from(list(LAYERS_AFTER_LINEAR)),
    st.booleans(),
)
def test_outputs_gradients_and_buffers_equal_those_of_each_member(topologies, kind, has_bias):
    references = [build_network(widths, kind, has_bias) for widths in topologies]
    networks = copy.deepcopy(references)
    stack = Stack([build_chain(network) for network in networks])
    x = torch.randn(7, 2, 3, dtype=torch.float64)
    outputs = stack(x)
    outputs.square().sum().backward()
    for member, reference in enumerate(references):
        expected = reference(x)
        expected.square().sum().backward()
        assert_close(outputs[member].t(), expected)
        stack.write_back(member)
        assert_close(networks[member].state_dict(), reference.state_dict())
        grads = {
            path: tensor_slice.stacked_tensor.grad[tensor_slice.index]
            for path, tensor_slice in stack.member_slices[member].items()
            if tensor_slice.stacked_tensor.requires_grad
        }
        assert_close(grads, {path: weight.grad for path, weight in reference.named_parameters()})


def test_activation_module_may_occur_twice():
    tanh = nn.Tanh()
    network = nn.Sequential(nn.Linear(6, 4), tanh, nn.Linear(4, 4), tanh, nn.Linear(4, 3))
    stack = Stack([build_chain(network), build_chain(copy.deepcopy(network))])
    x = torch.randn(5, 6)
    assert_close(stack(x)[1].t(), network(x))


def test_glia_with_different_couplings_do_not_stack():
    chain = build_chain(build_network([4], "glia"))
    assert not chain.can_stack_with(build_chain(build_network([4], "input glia")))


def test_weight_count_includes_the_padding():
    chains = [build_chain(build_network([width])) for width in (1, 9)]
    assert count_stacked_weights(chains) == 6 * (1 + 9) + 2 * 9 * 3


@pytest.mark.parametrize("row_count", [3, 300])
def test_multiply_by_transpose_equals_matmul(row_count):
    a = torch.randn(row_count, 200)
    b = torch.randn(200, 90).t()
    assert_close(multiply_by_transpose(a, b), a @ b.t(), atol=1e-4, rtol=1e-4)
