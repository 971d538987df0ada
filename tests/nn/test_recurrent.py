import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from lightning_bio.nn import GliaLSTMLayer, GliaRNNLayer

# Our layer and torch's for each kind of cell.
LAYER_TYPES = {
    "lstm": (GliaLSTMLayer, nn.LSTM),
    "tanh": (GliaRNNLayer, nn.RNN),
    "relu": (partial(GliaRNNLayer, nonlinearity="relu"), partial(nn.RNN, nonlinearity="relu")),
}


@pytest.fixture(params=[torch.float32, torch.float64], ids=["kernel", "torch"])
def dtype(request):
    return request.param


def set_input_weights(layer, input_weights):
    """Zero all parameters of the single-neuron `layer`, except for its `input_weights`."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    layer.weight_ih_l0.data[:, 0] = torch.tensor(input_weights)


def map_state(function, state):
    """Apply `function` to an RNN's h, or to an LSTM's h and c."""
    return function(state) if isinstance(state, torch.Tensor) else tuple(map(function, state))


def test_rnn_equals_a_worked_example(dtype):
    layer = GliaRNNLayer(1, 1, nonlinearity="relu", alpha=0.5, count=2, gamma=0.5, theta=0.6, tau=2)
    set_input_weights(layer, [1.0])
    out, h = layer.to(dtype)(torch.tensor([1, 1, 1, 1, 0, 0, 0, 0], dtype=dtype)[:, None])
    # The glia fire at steps 1 and 4, each followed by two refractory steps. Then h is too low.
    g = [0, 1, 0.5, 0.25, 1, 0.5, 0.25, 0.125]
    assert out.flatten().tolist() == [1, 2, 1.5, 1.25, *g[4:]]
    assert [tensor.item() for tensor in (h, *h.carried)] == [0.125, 0.125, 3]


def test_lstm_equals_a_worked_example(dtype):
    layer = GliaLSTMLayer(1, 1, alpha=0.8, gamma=0.5, theta=0.1, tau=1)
    set_input_weights(layer, [0.0, 0, 1, 0])
    out, _ = layer.to(dtype)(torch.ones(4, 1, dtype=dtype))
    c = 0
    expected = []
    for g in (0, 1, 0.5, 1):  # every gate is 1/2, and h stays above theta
        c = c / 2 + math.tanh(1 + 0.8 * g) / 2
        expected.append(math.tanh(c) / 2)
    assert out.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("cell", LAYER_TYPES)
@pytest.mark.parametrize("layout", ["steps first", "batch first", "unbatched", "packed"])
def test_zero_glia_equal_torchs_layer(dtype, cell, layout):
    layer_type, reference_type = LAYER_TYPES[cell]
    torch.manual_seed(1)
    layer = layer_type(5, 7, count=0, batch_first=layout == "batch first").to(dtype)
    torch.manual_seed(1)
    reference = reference_type(5, 7, batch_first=layout == "batch first").to(dtype)
    batch_shape = () if layout == "unbatched" else (6,)
    x = 4 * torch.randn(6, *batch_shape, 5, dtype=dtype)
    h = torch.randn(1, *batch_shape, 7, dtype=dtype)
    if layout == "packed":
        x = pack_padded_sequence(x, [2, 6, 1, 6, 3, 2], enforce_sorted=False)
    state = (h, -h) if cell == "lstm" else h
    assert_close(layer(x, state), reference(x, state))


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("lstm", {"num_layers": 2, "bidirectional": True, "bias": False}),
        ("lstm", {"num_layers": 2, "proj_size": 3, "bidirectional": True}),
        ("relu", {"num_layers": 3, "bidirectional": True}),
    ],
)
def test_torchs_options_give_torchs_outputs_and_gradients(dtype, cell, options):
    layer_type, reference_type = LAYER_TYPES[cell]
    reference = reference_type(5, 7, dtype=dtype, **options)
    layer = layer_type(5, 7, dtype=dtype, count=0, **options)
    layer.load_state_dict(reference.state_dict())
    layer.flatten_parameters()
    x = pack_padded_sequence(torch.randn(6, 3, 5, dtype=dtype), [2, 6, 4], enforce_sorted=False)
    with torch.no_grad():
        _, initial_state = reference(x)

    def run_step(module):
        out, state = module(x, initial_state)
        (out.data.sin().sum() + state[0].sum()).backward()
        return out, state, [[weight.grad for weight in group] for group in module.all_weights]

    assert_close(run_step(layer), run_step(reference), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@given(
    cell=st.sampled_from(list(LAYER_TYPES)),
    input_size=st.integers(1, 40),
    hidden_size=st.integers(1, 70),
    step_count=st.integers(1, 9),
    batch_size=st.integers(1, 19),
    needs_input_grad=st.booleans(),
)
def test_kernel_equals_torch_in_float64(
    cell, input_size, hidden_size, step_count, batch_size, needs_input_grad
):
    torch.manual_seed(hidden_size)
    counts = torch.randint(3, (hidden_size,))
    layer = LAYER_TYPES[cell][0](input_size, hidden_size, theta=0.1, tau=1, count=counts)
    inputs = torch.randn(step_count, batch_size, input_size)
    lengths = torch.randint(step_count + 1, (batch_size,))
    inputs[torch.arange(step_count)[:, None] >= lengths] = torch.nan  # padding must not be read
    initial_h = torch.randn(1, batch_size, hidden_size)

    def run_step(dtype):
        module = copy.deepcopy(layer).to(dtype)
        x = inputs.to(dtype, copy=True).requires_grad_(needs_input_grad)
        h = initial_h.to(dtype, copy=True).requires_grad_()
        if cell == "lstm":
            out, (final_h, final_c) = module(x, (h, 2 * h), lengths)
        else:
            out, final_h = module(x, h, lengths)
            final_c = torch.zeros(())
        (out.sin().sum() + final_h.sum() + final_c.square().sum()).backward()
        grads = [tensor.grad for tensor in (x, h, *module.parameters())]
        return out, final_h, final_c, final_h.carried, grads

    actual = run_step(torch.float32)
    assert_close(actual, run_step(torch.float64), atol=2e-4, rtol=2e-4, check_dtype=False)


@pytest.mark.slow
class TestCarriedState:
    """Two sequences of nine steps, which are interrupted after four."""

    @pytest.fixture(
        params=[GliaRNNLayer, GliaLSTMLayer, partial(GliaLSTMLayer, proj_size=3)],
        ids=["rnn", "lstm", "projected lstm"],
    )
    def layer(self, request, dtype):
        return request.param(3, 8, 2, theta=0.05).to(dtype)

    @pytest.fixture
    def x(self, layer, dtype):
        return torch.randn(9, 2, 3, dtype=dtype)

    @pytest.fixture
    def state(self, layer, x):
        """The state after four steps."""
        return layer(x[:4])[1]

    @pytest.fixture
    def expected(self, layer, x):
        """The outputs of the last five steps, without an interruption."""
        return layer(x)[0][4:]

    def test_detached_state_continues_the_sequences(self, layer, x, state, expected):
        state = map_state(lambda tensor: tensor.detach(), state)
        assert_close(layer(x[4:], state), (expected, layer(x)[1]))

    def test_indexing_reorders_the_glia_state(self, layer, x, state, expected):
        state = map_state(lambda tensor: tensor.data[:, [1, 0]].contiguous(), state)
        assert_close(layer(x[4:].flip(1), state)[0], expected.flip(1))

    def test_addition_drops_the_glia_state(self, layer, x, state, expected):
        state = map_state(lambda tensor: tensor + 0, state)
        assert not torch.allclose(layer(x[4:], state)[0], expected)

    @pytest.mark.parametrize("is_in_place", [False, True])
    def test_masking_resets_only_the_masked_sequence(self, layer, x, state, expected, is_in_place):
        def mask_second_sequence(tensor):
            if not is_in_place:
                return tensor * torch.tensor([[1.0], [0]], dtype=tensor.dtype)
            tensor = tensor.detach().clone()
            tensor[:, 1] = 0
            return tensor

        out, _ = layer(x[4:], map_state(mask_second_sequence, state))
        assert_close(out[:, 0], expected[:, 0])
        assert_close(out[:, 1], layer(x[4:, 1])[0])

    def test_zeroing_in_place_resets_all_sequences(self, layer, x, state):
        state = map_state(lambda tensor: tensor.zero_(), state)
        assert_close(layer(x, state)[0], layer(x)[0])

    def test_padding_outputs_zeros_and_does_not_advance_the_state(self, layer, x, state):
        out, padded_state = layer(x, lengths=[4, 9])
        assert not out[4:, 0].any()
        select_first_sequence = partial(map_state, lambda tensor: tensor[:, 0])
        assert_close(select_first_sequence(padded_state), select_first_sequence(state))


def test_kernel_tanh_is_accurate_and_propagates_nan():
    layer = GliaRNNLayer(1, 1, count=0)
    set_input_weights(layer, [1.0])
    x = torch.cat([torch.linspace(-30, 30, 20_001), torch.tensor([torch.nan, 1e30, 1e-20])])
    out, _ = layer(x[None, :, None])
    assert_close(out.flatten(), x.tanh(), atol=4e-7, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"input": torch.zeros(5, 2, 2)}, r"3 inputs.*\(5, 2, 2\)"),
        ({"hx": torch.zeros(1, 3, 4)}, r"\(1, 2, 4\).*\(1, 3, 4\)"),
        ({"lengths": [1, 2, 3]}, r"2 lengths.*\(3,\)"),
    ],
)
def test_wrong_shape_raises(arguments, pattern):
    with pytest.raises(RuntimeError, match=pattern):
        GliaRNNLayer(3, 4)(**{"input": torch.zeros(5, 2, 3), **arguments})
