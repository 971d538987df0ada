import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from lightning_bio.errors import InputError
from lightning_bio.nn import DendriticLinear, Glia, add_dendrites, add_glia
from tests.nn.retrofit_models import GatedNetwork, TransposingNetwork, create_resnet, list_glia


class FunctionalNetwork(nn.Module):
    """Calls an activation as a function, as a tensor's method, and as a module in a list."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 5)
        self.second = nn.Linear(5, 4)
        self.tail = nn.ModuleList([nn.Tanh()])

    def forward(self, x):
        return self.tail[0](self.second(functional.leaky_relu(self.first(x), 0.5)).sigmoid())


class UnrolledNetwork(nn.Module):
    """Has a loop over time, and a shared method that discards an in-place activation's result."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(3, 3)
        self.layers = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2)])

    def encode_sequence(self, x, activation=torch.tanh):
        h = 0
        for step in x.unbind(1):
            h = activation(self.cell(step + h))
        return h

    def apply_layer(self, layer, x):
        x = layer(x)
        functional.relu(x, inplace=True)
        return x

    def forward(self, x):
        h = self.apply_layer(self.layers[0], self.encode_sequence(x))
        return self.apply_layer(self.layers[1], h)


@pytest.mark.slow
class TestResNetWithGlia:
    """Each block calls one in-place ReLU module after each of its two convolutions."""

    @pytest.fixture(scope="class", params=["output", "input"])
    @classmethod
    def coupling(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, coupling):
        """The converted model in evaluation mode, after one forward and backward pass."""
        torch.manual_seed(0)
        model = add_glia(create_resnet(), count=2, coupling=coupling)
        model(torch.randn(4, 3, 32, 32)).sum().backward()
        return model.eval()

    def test_each_call_of_a_relu_gets_glia(self, model):
        assert [len(glia.level) for glia in list_glia(model)] == [64, 64, 64, 128, 128]

    def test_gradients_are_finite(self, model):
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())

    def test_parameters_keep_their_names(self, model):
        expected = dict(create_resnet().named_parameters())
        assert dict(model.named_parameters()).keys() == expected.keys()

    def test_block_equals_one_with_two_separate_glia_layers(self, model, coupling):
        block = model.layer1[0]
        first, second = (Glia(64, nn.ReLU(), count=2, coupling=coupling).eval() for _ in range(2))
        for glia, source in zip((first, second), list_glia(block), strict=True):
            glia.load_state_dict(source.state_dict())
        assert not torch.equal(first.level, second.level)
        x = torch.randn(2, 64, 4, 4)
        hidden = first(block.bn1(block.conv1(x)))
        assert_close(block(x), second(block.bn2(block.conv2(hidden)) + x))

    def test_state_dict_copy_and_pickle_preserve_the_output(self, model, coupling):
        reloaded = add_glia(create_resnet(), count=2, coupling=coupling).eval()
        reloaded.load_state_dict(model.state_dict())
        x = torch.randn(2, 3, 32, 32)
        for model_copy in reloaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert torch.equal(model_copy(x), model(x))


def test_zero_glia_preserve_the_output_without_a_sample():
    original = create_resnet().eval()
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(add_glia(copy.deepcopy(original), count=0)(x), original(x))


def test_activation_functions_get_glia():
    model = add_glia(FunctionalNetwork(), theta=0.3)
    first = Glia(5, nn.LeakyReLU(0.5), theta=0.3, dim=-1)
    second = Glia(4, nn.Sigmoid(), theta=0.3, dim=-1)
    third = Glia(4, nn.Tanh(), theta=0.3, dim=-1)
    x = torch.randn(6, 2, 3)
    for call_model in model, model.forward:
        assert_close(call_model(x), third(second(model.second(first(model.first(x))))))


def test_level_is_updated_after_a_first_call_in_inference_mode():
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1), nn.Sigmoid())
    add_glia(model, skip=["2"], theta=0)
    with torch.inference_mode():
        model.eval()(torch.randn(9, 3))
    model.train()(torch.randn(9, 3))
    (glia,) = list_glia(model)
    assert glia.level.any()


def test_adding_glia_twice_raises():
    model = add_glia(nn.Sequential(nn.Linear(3, 2), nn.ReLU()))
    with pytest.raises(InputError, match="no activation"):
        add_glia(model)


def test_neuron_axis_is_tracked_among_axes_of_equal_size():
    model = add_glia(TransposingNetwork(), torch.randn(5, 3, 5))
    sizes_and_axes = [(len(glia.level), glia.dim) for glia in list_glia(model)]
    assert sizes_and_axes == [(5, -2), (5, -1), (6, -3), (6, -1)]
    assert model(torch.randn(2, 3, 9)).shape == (2, 6)


def test_notice_has_the_counts_and_the_layers(capsys):
    add_glia(TransposingNetwork(), torch.randn(5, 3, 5))
    notice = capsys.readouterr().err
    for expected in "4 activations", "22 neurons", "conv, conv, head, head":
        assert expected in notice


def test_unknown_axis_raises_and_leaves_the_model_unchanged():
    model = nn.Sequential(nn.ReLU(), nn.Linear(3, 2))
    with pytest.raises(InputError, match="`dim`"):
        add_glia(model)
    assert type(model[0]) is nn.ReLU


def test_dim_supplies_an_unknown_axis():
    model = add_glia(nn.Sequential(nn.ReLU(), nn.Linear(3, 2)), dim=-1)
    assert model[0].dim == -1


@pytest.fixture
def unrolled_model():
    return add_glia(UnrolledNetwork(), torch.randn(2, 5, 3), theta=0.1)


def test_loop_over_time_shares_one_glia_layer(unrolled_model):
    x = torch.randn(6, 8, 3)
    expected = UnrolledNetwork.encode_sequence(unrolled_model, x, Glia(3, "tanh", theta=0.1))
    assert_close(unrolled_model.encode_sequence(x), expected)


def test_direct_call_of_a_method_shares_its_glia_level_with_forward(unrolled_model):
    x = torch.randn(6, 8, 3)
    glia = Glia(3, "tanh", theta=0.1)
    unrolled_model(x)
    UnrolledNetwork.encode_sequence(unrolled_model, x, glia)
    expected = UnrolledNetwork.encode_sequence(unrolled_model, x, glia)
    assert_close(unrolled_model.encode_sequence(x), expected)


def test_shared_method_with_an_in_place_function_gets_glia_for_each_layer(unrolled_model):
    x = torch.randn(6, 8, 3)
    expected = UnrolledNetwork.encode_sequence(unrolled_model, x, Glia(3, "tanh", theta=0.1))
    for layer in unrolled_model.layers:
        expected = Glia(layer.out_features, "relu", theta=0.1)(layer(expected))
    assert_close(unrolled_model(x), expected)


def test_direct_call_of_a_shared_method_raises(unrolled_model):
    with pytest.raises(RuntimeError, match="apply_layer"):
        unrolled_model.apply_layer(unrolled_model.layers[0], torch.randn(6, 3))


def test_state_dict_of_an_earlier_release_loads():
    model = add_glia(nn.Sequential(nn.Linear(3, 2), nn.ReLU()))
    level = torch.rand(2)
    model.load_state_dict(
        {"0.weight": torch.ones(2, 3), "0.bias": torch.ones(2), "1.sites.0.level": level}
    )
    assert torch.equal(model[1].level, level)


def test_add_glia_changes_neither_buffers_nor_the_generator():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    rng_state = torch.get_rng_state()
    add_glia(model)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert model[1].num_batches_tracked == 0
    assert not model[2].level.any()


def test_add_dendrites_replaces_hidden_layers_but_not_gates_or_outputs():
    model = add_dendrites(GatedNetwork(), branches=3)
    layers = [model.first, model.gate, model.second, model.output]
    assert list(map(type, layers)) == [DendriticLinear, nn.Linear, DendriticLinear, nn.Linear]


def test_add_dendrites_removes_only_the_activations_of_replaced_layers():
    model = add_dendrites(GatedNetwork(), branches=3)
    x = torch.randn(5, 4)
    h = model.norm(model.first(x))
    assert_close(model(x), model.output(model.second(h * model.gate(h).sigmoid())).relu())


def test_add_dendrites_keeps_the_parameter_objects():
    model = GatedNetwork()
    parameters = dict(model.named_parameters())
    add_dendrites(model, branches=3)
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())


def test_add_dendrites_without_a_hidden_layer_raises():
    with pytest.raises(InputError, match=r"nn\.Linear"):
        add_dendrites(nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()))
