import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_bio.nn import ClassicalNeuron, SingleBranchNeuron

# An input that requires a gradient takes the torch code, and any other takes the kernel.
given_sizes = given(
    input_count=st.integers(1, 6),
    branch_count=st.integers(1, 5),
    neuron_count=st.integers(1, 3),
    batch_size=st.integers(0, 70),
    requires_grad=st.booleans(),
)


def compute_branch_products(neuron, x):
    """Return (samples, neurons, branches) for `x`, directly from the synapse's equation."""
    x = x.double()[:, None, None, :, None]
    synapse_outputs = torch.sigmoid(5 * (neuron.weight.double() * x - neuron.threshold.double()))
    return synapse_outputs.flatten(3).prod(3)


@pytest.mark.slow
@given_sizes
def test_single_branch_neuron_follows_its_equations(
    input_count, branch_count, neuron_count, batch_size, requires_grad
):
    torch.manual_seed(batch_size)
    x = torch.rand(batch_size, input_count, requires_grad=requires_grad)
    neuron = SingleBranchNeuron(input_count, branch_count, neuron_count)
    neuron.threshold.data += 0.3
    is_branch_firing = compute_branch_products(neuron, x) > 0.5 ** (2 * input_count)
    assert torch.equal(neuron(x), (is_branch_firing.sum(2) > 0.5).float())


@pytest.mark.slow
@given_sizes
def test_classical_neuron_follows_its_equations(
    input_count, branch_count, neuron_count, batch_size, requires_grad
):
    torch.manual_seed(batch_size)
    x = torch.rand(batch_size, input_count, requires_grad=requires_grad)
    neuron = ClassicalNeuron(input_count, branch_count, neuron_count)
    expected = torch.sigmoid(5 * (compute_branch_products(neuron, x).sum(2) - 0.5))
    assert_close(neuron(x), expected.float())


@pytest.mark.parametrize("input_count", [1, 61, 500])
@pytest.mark.parametrize("scale", [0.01, 1, 20])
def test_kernel_equals_torch_in_float64(input_count, scale):
    neuron = SingleBranchNeuron(input_count, 35)
    x = torch.rand(37, input_count)
    for parameter in neuron.parameters():
        parameter.data.uniform_(-scale, scale)
    grad = torch.randn(1, 35, 37)

    def run_step(dtype):
        log_products = neuron.to(dtype).compute_log_products(x.to(dtype))
        return log_products, torch.autograd.grad(log_products, neuron.parameters(), grad.to(dtype))

    actual = run_step(torch.float32)
    assert_close(actual, run_step(torch.float64), rtol=1e-5, atol=5e-5, check_dtype=False)


@pytest.fixture
def wide_neuron():
    """It fires if its 1,000 equal inputs are above 0.5."""
    neuron = SingleBranchNeuron(1000, 1)
    neuron.weight.data.fill_(1)
    neuron.threshold.data.fill_(0.5)
    return neuron


@pytest.mark.parametrize("requires_grad", [False, True])
def test_product_of_many_synapses_does_not_underflow(wide_neuron, requires_grad):
    x = torch.tensor([[0.499], [0.501]]).repeat(1, 1000).requires_grad_(requires_grad)
    assert wide_neuron(x).flatten().tolist() == [0, 1]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_nan_propagates_only_within_its_sample(wide_neuron, requires_grad):
    x = torch.full((2, 1000), 0.501)
    x[1, 7] = torch.nan
    out = wide_neuron(x.requires_grad_(requires_grad))
    assert_close(out.flatten(), torch.tensor([1, torch.nan]), equal_nan=True)
