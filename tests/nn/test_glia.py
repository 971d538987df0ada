import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lightning_bio.errors import InputError
from lightning_bio.nn import Glia


def test_batch_size_one_follows_the_papers_rule():
    glia = Glia(1, nn.Identity(), alpha=0.5, gamma=0.25, theta=0.6, count=2)
    outputs = [glia(torch.tensor([[z]])).item() for z in (0.1, 0.9, 0.2, 0.5, 0.7)]
    # g is 0, 1, 1/4, 1/16, 1.
    assert outputs == pytest.approx([0.1, 1.9, 0.45, 0.5625, 1.7])


@pytest.fixture
def batch():
    return torch.tensor([[1.0, 0.0], [0.5, 0.0], [1.0, 1.0], [0.0, 0.0]])


@pytest.fixture
def trained_glia(batch):
    """A layer in evaluation mode, after one training step on `batch`."""
    glia = Glia(2, nn.Identity(), alpha=1, gamma=0.5, theta=0.5, count=[1, 3])
    glia(batch)
    return glia.eval()


def test_level_is_the_batch_mean_of_g(trained_glia):
    assert trained_glia.level.tolist() == [0.5, 0.25]


def test_each_neuron_uses_its_count_and_level(trained_glia, batch):
    assert trained_glia(batch).tolist() == [[2, 0.375], [0.75, 0.375], [2, 4], [0.25, 0.375]]


def test_evaluation_does_not_change_the_level(trained_glia, batch):
    expected = trained_glia.level.clone()
    trained_glia(batch)
    assert torch.equal(trained_glia.level, expected)


def test_empty_batch_does_not_change_the_level():
    glia = Glia(2)
    glia(torch.empty(0, 2))
    assert glia.level.tolist() == [0, 0]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.5, inplace=True), torch.tanh])
def test_input_coupling_adds_inside_the_activation(activation):
    glia = Glia(3, activation, alpha=0.5, gamma=0.5, theta=0.3, count=2, coupling="input").eval()
    glia.level.fill_(0.5)
    z = torch.randn(6, 3)
    g = torch.where(activation(z.clone()) > 0.3, 1, 0.25)
    assert_close(glia(z.clone()), activation(z + g))


@pytest.mark.parametrize("coupling", ["output", "input"])
@pytest.mark.parametrize("options", [{"count": 0}, {"alpha": 0}])
def test_zero_strength_equals_the_plain_activation(coupling, options):
    z = torch.randn(5, 4)
    assert torch.equal(Glia(4, coupling=coupling, **options)(z), z.sigmoid())


def test_no_gradient_flows_through_the_cells():
    z = torch.randn(5, 4, requires_grad=True)
    Glia(4, count=7)(z).sum().backward()
    assert_close(z.grad, z.sigmoid() * (1 - z.sigmoid()))


@pytest.mark.parametrize(("shape", "dim"), [((3, 4, 5, 2), 1), ((3, 5, 4), -1), ((4,), 1)])
def test_each_position_counts_as_a_sample(shape, dim):
    def flatten_positions(tensor):
        return tensor.movedim(dim if tensor.ndim > 1 else 0, -1).reshape(-1, 4)

    z = torch.randn(shape)
    glia = Glia(4, count=[0, 1, 2, 3], dim=dim)
    reference = Glia(4, count=[0, 1, 2, 3])
    assert_close(flatten_positions(glia(z)), reference(flatten_positions(z)))
    assert_close(glia.level, reference.level)


@pytest.mark.slow
@given(st.integers(1, 20), st.sampled_from(["output", "input"]), st.integers(0, 99))
def test_prediction_is_independent_of_its_batch(batch_size, coupling, seed):
    torch.manual_seed(seed)
    glia = Glia(6, count=5, coupling=coupling)
    glia(3 * torch.randn(8, 6))
    glia.eval()
    z = 3 * torch.randn(batch_size, 6)
    assert_close(glia(z), torch.cat([glia(row[None]) for row in z.flip(0)]).flip(0))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("theta", 1.5),
        ("alpha", float("nan")),
        ("gamma", -0.1),
        ("count", [1, 2]),
        ("count", [1, -2, 1]),
        ("coupling", "both"),
    ],
)
def test_invalid_option_is_named_in_the_error(option, value):
    with pytest.raises(InputError, match=option):
        Glia(3, **{option: value})


def test_wrong_feature_count_raises_instead_of_broadcasting():
    with pytest.raises(InputError, match="dimension 1"):
        Glia(1)(torch.zeros(2, 5))


@pytest.mark.parametrize("coupling", ["output", "input"])
@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((3001, 7), torch.contiguous_format),
        ((5, 7, 25, 25), torch.contiguous_format),
        ((5, 7, 25, 25), torch.channels_last),
    ],
)
def test_kernel_equals_torch_in_float64(coupling, shape, memory_format):
    z = torch.randn(shape).contiguous(memory_format=memory_format)

    def run_two_steps(dtype):
        glia = Glia(7, "relu", count=range(7), coupling=coupling).to(dtype)
        inputs = z.to(dtype, copy=True).requires_grad_()
        glia(inputs)
        out = glia(inputs)
        out.square().sum().backward()
        return out, inputs.grad, glia.level

    assert_close(run_two_steps(torch.float32), run_two_steps(torch.float64), check_dtype=False)
